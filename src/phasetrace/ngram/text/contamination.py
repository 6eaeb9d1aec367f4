"""Decide which test questions a corpus holds, whole or for the most part, and in which documents.

docs/corpus.md gives the rule. It compares words, so white space, case and punctuation do not matter.
"""

import re
import unicodedata
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from difflib import SequenceMatcher
from itertools import chain, dropwhile, groupby
from operator import itemgetter
from typing import TYPE_CHECKING

import numpy as np

from phasetrace.data.formats.text_files import UNSPACED
from phasetrace.ngram.text.documents import Source, documents_at, sources_of
from phasetrace.ngram.text.passages import likely_passages

if TYPE_CHECKING:
    from phasetrace.ngram.index import NgramIndex

# Fewer words in a row turn up in a large corpus by chance.
MIN_WORDS = 6
# A question of as few as this counts if it is there to the letter, with its capitals and its punctuation.
_MIN_EXACT_WORDS = 3
# A part counts if it has this share of the question's own words and this many, in runs of at least `_RUN`.
_MIN_SHARE, _MIN_SHARED_WORDS, _RUN = 0.7, 10, 5
# What this many different questions share is boilerplate.
_MANY = 5
# A short question's answer must come within this many words.
_ANSWER_DISTANCE = 4
_MOST_DOCUMENTS = 5
_QUESTIONS_AT_ONCE = 10_000

# Signs of arithmetic count, since 2 + 3 is another question than 2 * 3.
_WORD = re.compile(rf"[{UNSPACED}]|[^\W_{UNSPACED}]+|[+*/^=<>×÷−]|-(?=\s*\d)")
_SPACED_WORD = re.compile(rf"(?<= )[^\W_{UNSPACED}]+(?=[ ?.,!]|$)")
_SENTENCE_END = re.compile(r"(?<=[.?!:])\s+|(?<=[。？！：])\s*|\s*\n\s*")


@dataclass(frozen=True)
class Question:
    """A text to look for.

    Attributes:
        text: The question.
        answers: Its right answers, if it has any.
        prompt: The question within its prompt. That shows a short question to be there, as its answer does.
    """

    text: str
    answers: Sequence[str] = ()
    prompt: str | None = None


@dataclass(frozen=True)
class Overlap:
    """How a corpus holds one question.

    Attributes:
        share: The largest share of its words that one passage has. It is 1 for a whole question.
        with_answer: Whether its answer follows it in any of the documents.
        documents: Up to five documents that hold it, the best first.
    """

    share: float
    with_answer: bool
    documents: list[Source]


@dataclass
class _Sought:
    """A question without the boilerplate at its ends.

    `is_shared` says that many problems ask it, and `own` has the positions of the words that few others have.
    """

    question: Question
    text: str
    words: list[str]
    is_shared: bool
    own: list[int] = field(default_factory=list)

    @property
    def needs_answer(self) -> bool:
        return self.is_shared or len(self.words) < MIN_WORDS

    def overlap(self, text: str) -> tuple[float, bool] | None:
        """Return the share of it that a passage holds and whether the answer follows, or None for too little."""
        passage = words_of(text)
        joined, whole = _joined(passage), _joined(self.words)
        if whole in joined:
            following = [rest.split() for rest in re.findall(f"(?={re.escape(whole)}(.*))", joined)]
            distance = _ANSWER_DISTANCE if self.needs_answer else len(passage)
            with_answer = any(self._is_answered(rest, distance) for rest in following)
            prompt = words_of(self.question.prompt or "")
            in_prompt = len(prompt) > len(words_of(self.question.text)) and _joined(prompt) in joined
            is_enough = with_answer or in_prompt or not self.needs_answer or self._is_exactly_in(text)
            return (1.0, with_answer) if is_enough else None
        if self.needs_answer or len(self.own) < _MIN_SHARED_WORDS:
            return None
        # Most passages share no run at all, which is far quicker to see.
        if set(_runs(self.words)).isdisjoint(_runs(passage)):
            return None
        blocks = SequenceMatcher(None, self.words, passage, autojunk=False).get_matching_blocks()
        runs = [block for block in blocks if block.size >= _RUN]
        count = len({run.a + step for run in runs for step in range(run.size)}.intersection(self.own))
        if count < max(_MIN_SHARED_WORDS, _MIN_SHARE * len(self.own)):
            return None
        return min(0.99, count / len(self.own)), self._is_answered(passage[runs[-1].b + runs[-1].size :], len(passage))

    def _is_exactly_in(self, text: str) -> bool:
        may_count = bool(self.question.answers) and len(self.words) >= _MIN_EXACT_WORDS and not self.is_shared
        return may_count and "".join(self.text.split()) in "".join(text.split())

    def _is_answered(self, following: list[str], distance: int) -> bool:
        answers = [words for answer in self.question.answers if (words := words_of(answer))]
        return any(_joined(words) in _joined(following[: distance + len(words)]) for words in answers)


def words_of(text: str) -> list[str]:
    """Return a text's words, numbers and signs of arithmetic, in lower case."""
    return _WORD.findall(unicodedata.normalize("NFKC", text).casefold())


def find_overlaps(index: "NgramIndex", questions: Sequence[Question]) -> list[Overlap | None]:
    """Return how the corpus holds each question, or None where it does not. What many of them share is ignored."""
    sought, overlaps = _without_boilerplate(questions), dict[int, Overlap]()
    numbers = [number for number, item in enumerate(sought) if item.words]
    for start in range(0, len(numbers), _QUESTIONS_AT_ONCE):
        part = numbers[start : start + _QUESTIONS_AT_ONCE]
        overlaps |= {part[at]: overlap for at, overlap in _search(index, [sought[number] for number in part]).items()}
    return [overlaps.get(number) for number in range(len(questions))]


def _without_boilerplate(questions: Sequence[Question]) -> list[_Sought]:
    sentences = {question.text: _SENTENCE_END.split(question.text.strip()) for question in questions}
    uses = Counter(chain.from_iterable(map(set, sentences.values())))
    # One stem, such as "Which of these is true?", may stand for many problems.
    askers = Counter(text for text, _ in {(question.text, tuple(question.answers)) for question in questions})

    def is_shared(sentence: str) -> bool:
        return uses[sentence] >= _MANY

    sought = []
    for question in questions:
        inner = list(dropwhile(is_shared, reversed(list(dropwhile(is_shared, sentences[question.text])))))[::-1]
        text = " ".join(" ".join(inner).split())
        if len(words := words_of(text)) < MIN_WORDS:
            # Too little is left to go by, so only the whole question will do.
            words = words_of(text := " ".join(question.text.split()))
        sought.append(_Sought(question, text, words, askers[question.text] >= _MANY))
    runs = {item.text: _runs(item.words) for item in sought}
    run_uses = Counter(chain.from_iterable(map(set, runs.values())))
    for item in sought:
        starts = [start for start, run in enumerate(runs[item.text]) if run_uses[run] >= _MANY]
        shared = {start + step for start in starts for step in range(_RUN)}
        item.own = [position for position in range(len(item.words)) if position not in shared]
    return sought


def _search(index: "NgramIndex", sought: list[_Sought]) -> dict[int, Overlap]:
    spaced = [_SPACED_WORD.findall(item.text) for item in sought]
    telling = [_telling_words(item, words) for item, words in zip(sought, spaced, strict=True)]
    passages = list(likely_passages(index, [item.text for item in sought], spaced, telling))
    places = np.array(passages, np.int64).reshape(-1, 4)
    documents = documents_at(index.shards, places[:, 1], places[:, 2]).tolist()
    found: dict[int, dict[int, tuple[float, bool]]] = {}
    for number, group in groupby(zip(passages, documents, strict=True), lambda pair: pair[0][0]):
        held: dict[int, tuple[float, bool]] = {}
        for (_, shard, start, end), document in dict.fromkeys(group):
            if len(held) >= _MOST_DOCUMENTS and document not in held:
                break
            if held.get(document) != (1, True):
                text = index.token_bytes.text(index.shards[shard].tokens[start:end].tolist())
                if overlap := sought[number].overlap(text):
                    held[document] = max(overlap, held.get(document, overlap))
        if held:
            found[number] = dict(sorted(held.items(), key=itemgetter(1), reverse=True))
    named = sorted(set(chain.from_iterable(found.values())))
    sources = dict(zip(named, sources_of(index.shards, named), strict=True))
    return {
        number: Overlap(
            max(held.values())[0], any(answered for _, answered in held.values()), [sources[n] for n in held]
        )
        for number, held in found.items()
    }


def _telling_words(item: _Sought, spaced: list[str]) -> list[str]:
    """Return the words of which any copy has most: its own if a part can count, and otherwise all."""
    if len(item.own) < _MIN_SHARED_WORDS or len(item.own) == len(item.words):
        return spaced
    own = {item.words[position] for position in item.own}
    return [word for word in spaced if word.casefold() in own]


def _runs(words: list[str]) -> list[tuple[str, ...]]:
    return list(zip(*(words[start:] for start in range(_RUN)), strict=False))


def _joined(words: list[str]) -> str:
    return f" {' '.join(words)} "
