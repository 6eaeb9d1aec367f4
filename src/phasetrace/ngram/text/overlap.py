"""Decide whether a passage holds a question, whole or for the most part. docs/methods/corpus.md gives the rule."""

import re
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass
from difflib import SequenceMatcher

from phasetrace.data.formats.text_files import UNSPACED

# Fewer words in a row turn up in a large corpus by chance.
MIN_WORDS = 6
# A question of as few as this counts if it is there to the letter, with its capitals and its punctuation.
MIN_EXACT_WORDS = 3
# A part counts if it has this share of the question's own words and this many different ones, in runs of `RUN`.
_MIN_SHARE, MIN_SHARED_WORDS, RUN = 0.7, 10, 5
# An answer vouches for a question only if it comes within this many words.
_ANSWER_DISTANCE = 4

# Python does not count the vowel signs of Indian scripts, or Arabic's, as letters.
_MARKS = "".join(chr(code) for code in range(0x300, 0x2000) if unicodedata.category(chr(code)).startswith("M"))
LETTERS = rf"[^\W_{UNSPACED}]+(?:[{_MARKS}]+[^\W_{UNSPACED}]*)*"
# Signs of arithmetic count, since 2 + 3 is another question than 2 * 3.
_WORD = re.compile(rf"[{UNSPACED}]|{LETTERS}|[+*/^=<>×÷−]|[-(](?=\s*\d)|(?<=\d)!")
_GOES_ON = re.compile(r"[^\S\n]*[-,]?[^\S\n]*\w")


@dataclass(frozen=True)
class Question:
    """A text to look for.

    Attributes:
        text: The question.
        answers: Its right answers, if it has any.
        prompt: The question within its prompt. That shows a short question to be there, as its answer does.
        choices: Its choices, if it has any. Most of them show that too.
    """

    text: str
    answers: Sequence[str] = ()
    prompt: str | None = None
    choices: Sequence[str] = ()


@dataclass
class SoughtQuestion:
    """A question as it is looked for among others.

    Attributes:
        question: The question as it was given.
        text: Its text without the boilerplate at its ends.
        words: The words of that.
        is_shared: Whether another problem asks the same, with another answer.
        own: The positions of the words that few other questions have.
    """

    question: Question
    text: str
    words: list[str]
    is_shared: bool
    own: list[int]

    def overlap(self, text: str) -> tuple[float, bool] | None:
        """Return the share of it that a passage holds and whether the answer follows, or None for too little."""
        is_short, passage = len(self.words) < MIN_WORDS, words_of(text)
        verdicts = [
            self._whole(passage, end, is_exact=is_exact, goes_on=goes_on)
            for end, is_exact, goes_on in self._copies(text, passage)
        ]
        if any(verdicts):
            return max(filter(None, verdicts))
        return None if is_short or self.is_shared else self._part(passage)

    def _copies(self, text: str, passage: list[str]) -> list[tuple[int, bool, bool]]:
        """Return each copy's end among the passage's words, if it is to the letter, and if its sentence goes on."""
        copies = []
        if "".join(self.text.split()) in "".join(text.split()):
            # To the letter, it counts even where a word touches it, as in HTML that has lost its tags.
            exact = re.compile(r"\s*".join(map(re.escape, "".join(self.text.split()))))
            copies += [(len(words_of(text[: match.end()])), True, False) for match in exact.finditer(text)]
        if _joined(self.words) in _joined(passage):
            folded, size = _folded(text), len(self.words)
            ends = [match.end() for match in _WORD.finditer(folded)]
            copies += [
                (end, False, self.text.endswith("?") and bool(_GOES_ON.match(folded, ends[end - 1])))
                for end in range(size, len(passage) + 1)
                if passage[end - size : end] == self.words
            ]
        return copies

    def _whole(self, passage: list[str], end: int, *, is_exact: bool, goes_on: bool) -> tuple[float, bool] | None:
        question, following = self.question, passage[end:]
        prompt = words_of(question.prompt or "")
        is_vouched_for = (
            self._lists_choices(following)
            or self._is_answered(following, _ANSWER_DISTANCE)
            or (len(prompt) > len(words_of(question.text)) and _joined(prompt) in _joined(passage))
        )
        least = MIN_EXACT_WORDS if is_exact and question.answers else MIN_WORDS
        if is_vouched_for or (len(self.words) >= least and not (self.is_shared or goes_on)):
            return 1.0, self._is_answered(following, len(following))
        return None

    def _part(self, passage: list[str]) -> tuple[float, bool] | None:
        # Most passages share no run at all, which is far quicker to see.
        if len(self.own) < MIN_SHARED_WORDS or set(runs_of(self.words)).isdisjoint(runs_of(passage)):
            return None
        blocks = SequenceMatcher(None, self.words, passage, autojunk=False).get_matching_blocks()
        runs = [block for block in blocks if block.size >= RUN]
        shared = {run.a + step for run in runs for step in range(run.size)}.intersection(self.own)
        inserted = max(0, (runs[-1].b - runs[0].b) - (runs[-1].a - runs[0].a))
        share = len(shared) / (len(self.own) + inserted)
        if share < _MIN_SHARE or len({self.words[position] for position in shared}) < MIN_SHARED_WORDS:
            return None
        return min(0.99, share), self._is_answered(passage[runs[-1].b + runs[-1].size :], len(passage))

    def _lists_choices(self, following: list[str]) -> bool:
        choices = self.question.choices
        return 2 * sum(_joined(words_of(choice)) in _joined(following) for choice in choices) > max(2, len(choices))

    def _is_answered(self, following: list[str], distance: int) -> bool:
        answers = [words for answer in self.question.answers if (words := words_of(answer))]
        if self._lists_choices(following):
            # Among the choices, the right one says nothing. It must be named as the answer.
            choices = enumerate(self.question.choices)
            answers += [[chr(ord("a") + number)] for number, choice in choices if choice in self.question.answers]
            named = [f" answer{link}{_joined(words)}" for words in answers for link in ("", " is")]
            return any(text in _joined(following) for text in named)
        return any(_joined(words) in _joined(following[: distance + len(words)]) for words in answers)


def words_of(text: str) -> list[str]:
    """Return a text's words, numbers and signs of arithmetic, in lower case."""
    return _WORD.findall(_folded(text))


def runs_of(words: list[str]) -> list[int]:
    """Return a hash of every `RUN` words in a row, which is much cheaper to keep than those words."""
    return list(map(hash, zip(*(words[start:] for start in range(RUN)), strict=False)))


def _folded(text: str) -> str:
    return unicodedata.normalize("NFKC", text).casefold()


def _joined(words: list[str]) -> str:
    return f" {' '.join(words)} "
