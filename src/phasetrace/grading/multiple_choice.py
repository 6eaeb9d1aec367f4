"""Grading a written answer to a multiple-choice question, by finding the one choice that it names."""

import re
from collections.abc import Sequence
from string import ascii_uppercase

from phasetrace.grading.equivalence import Verdict
from phasetrace.grading.final_answer import answer_section, boxed_answer, has_box
from phasetrace.grading.short_answers import normalize_text
from phasetrace.grading.value_in_sentence import SENTENCE_END

# The number of choices assumed where a row lists none. MMLU-Pro has ten.
_USUAL_COUNT = 10
# A statement such as `The answer is B` is looked for in this many characters at the end.
_TAIL_CHARACTERS = 3000
_DECORATION = re.compile(r"\\(?:text\w*|math\w+|mbox|boxed)(?![a-z])|\\[()\[\] ,]|[*_$`{}]")
_STATED = re.compile(
    # `Option C is Jupiter` describes a choice, and does not choose it.
    r"(?:\b(?:answers?(?! choices| options)|choice|option|statement)\b(?! \(?(?-i:[A-Z])\b)"
    r"(?:[^.:?\n]{0,80}?\b(?:is|are|be|was)\b(?! (?:not|in)?correct)|\"? ?[:=\n])"
    r"|####|\b(?:choose|select|pick|go with))\s{0,9}:?\s{0,9}",
    re.IGNORECASE,
)
_OPTION = r"(?:(?i:option|choice|letter|answer) )"
# A and I are words too, so before other words they count only with a bracket or a mark.
_LETTER = (
    r"(?:[(\[\"']([A-Za-z])[)\]\"']"
    r"|(?<![\w'])([A-Z])(?=[.):,;/]|\s*$|\s*\n| (?:is|or|and|because|since|as)\b| [-–(])|([B-HJ-Z])(?= ))"
)
_LEADING = re.compile(rf"(?:(?:therefore|then|most likely|probably),? |the )*{_OPTION}?{_LETTER}")
_JOINING = r"(?i:[,;/&]|\(?\b(?:and|or|maybe|perhaps|possibly|also|as well as|plus)\b)"
_ANOTHER = re.compile(rf"[.)]?\s*(?:{_JOINING}\s*){{0,6}}{_OPTION}?{_LETTER}")
_SEVERAL = re.compile(rf"\b[A-Z]\)?\s*(?:{_JOINING}\s*){{1,6}}{_OPTION}?\(?[A-Z]\b")
_SET_ASIDE = re.compile(r"\b(?:wrong|incorrect|second\W?\w*|next best|other|another|alternative|tempting) $", re.I)
_CONCLUDING = re.compile(r"(?:^|\b(?:is|are|was|be|say|so|thus|therefore|hence)\b[,:]? |: )(?=\S)", re.IGNORECASE)
_ALTERNATIVE = re.compile(
    r"(?:,|\b(?:or|and))\s+(?:maybe |perhaps |possibly )?" rf"(?:{_OPTION}\(?([A-Z])\b|\(([A-Z])\)|([A-Z])[.)] )"
)
_MENTIONED = re.compile(
    rf"(?<![\w)])\(([A-Z])\)|{_OPTION}\(?([A-Z])\b|^([A-Z])[.)] |\b([A-Z]) is (?:the )?(?:correct|right|best)\b"
)
_DENIED = re.compile(r"\b(?:not|incorrect|wrong|none|neither|eliminate|rule out|\w+n't)\b", re.IGNORECASE)


def judge_choice(completion: str, letter: str, choices: Sequence[str] = (), *, finished: bool = True) -> Verdict:
    """Judge whether a completion names the right choice, whose `letter` is counted from A.

    `choices` are the choices' texts, where they are known. `finished` is false for a completion that was cut off.
    """
    text, finished = answer_section(completion, finished)
    named = _ChoiceFinder(choices).choice_in(text, finished)
    return Verdict(named == letter.upper(), named)


class _ChoiceFinder:
    """Finds which of one question's choices a text names, by its letter or by its whole text."""

    def __init__(self, choices: Sequence[str]) -> None:
        self._letters = ascii_uppercase[: len(choices) or _USUAL_COUNT]
        self._texts = [_normalize(choice) for choice in choices]

    def choice_in(self, text: str, finished: bool) -> str | None:
        """Return the chosen letter, or None.

        It is read from the last box; else from the last statement of an answer; else from the start of the text; else
        from its last sentence.
        """
        if has_box(text) and (named := self._first_choice(_DECORATION.sub("", boxed_answer(text) or "").strip())) != "":
            return named
        text = _DECORATION.sub("", text).strip()
        tail = text[-_TAIL_CHARACTERS:]
        for stated in reversed(list(_STATED.finditer(tail))):
            rest = tail[stated.end() :]
            is_complete = finished or SENTENCE_END.search(rest)
            is_denied = _DENIED.search(stated[0]) or _SET_ASIDE.search(tail[: stated.start()][-30:])
            if is_complete and not is_denied and (named := self._first_choice(rest)) != "":
                return named
        lines = [line for line in text.split("\n") if line.strip()]
        if not lines:
            return None
        if not finished and len(lines) > 1 and len(lines[0]) < 5 and not _LEADING.match(lines[1]):
            return self._first_choice(lines[0]) or None
        is_alone = finished and 1 in (len(lines), sum(bool(_LEADING.match(line)) for line in lines))
        if is_alone and not re.match(r"\([a-z]\) \w", text) and (named := self._first_choice(text)) != "":
            return named
        return self._choice_in_last_sentence(lines) if finished else None

    def _first_choice(self, text: str) -> str | None:
        """Return the letter that a text begins with: None if a second choice follows, and "" if it begins with none."""
        line = text.partition("\n")[0]
        by_text = self._letter_of_text(line) or self._letter_of_text(SENTENCE_END.split(line, maxsplit=1)[0])
        if not (match := _LEADING.match(text)) or (letter := _letter_of(match)) not in self._letters:
            if re.fullmatch(r"[a-z]\.?", line) and line[0].upper() in self._letters:
                return line[0].upper()
            return by_text or ""
        if by_text and len(line) > 4:
            return by_text
        rest = text[match.end() :]
        choice_text = self._texts[self._letters.index(letter)] if self._texts else None
        rest_of_line, _, next_lines = rest.partition("\n")
        if choice_text and _normalize(rest_of_line) == choice_text and not _LEADING.match(next_lines.strip()):
            return letter
        other = _ANOTHER.match(rest) or _ALTERNATIVE.search(SENTENCE_END.split(rest.lstrip(".)"), maxsplit=1)[0])
        is_hedged = other and _letter_of(other) in self._letters.replace(letter, "")
        is_denied = re.match(r"\W*is (?:not|wrong|incorrect)\b", rest)
        return "" if is_denied else None if other and is_hedged and not _is_dismissed(other) else letter

    def _choice_in_last_sentence(self, lines: Sequence[str]) -> str | None:
        """Return the only choice that the last sentence names, unless that sentence ends a list of the choices."""
        if len(lines) > 1 and all(_LEADING.match(line.lstrip("- ")) for line in lines[-2:]):
            return None
        last = [sentence for sentence in re.split(r"(?<=[a-z\d)][.!?]) (?=[A-Z])", lines[-1].strip()) if sentence][-1]
        letters = {_letter_of(match) for match in _MENTIONED.finditer(last)} & set(self._letters)
        for match in _CONCLUDING.finditer(last):
            rest = last[match.end() :].rstrip(".! ")
            letters |= {rest} if len(rest) == 1 and rest in self._letters else set(self._letter_of_text(rest) or "")
        is_definite = not (_DENIED.search(last) or _SEVERAL.search(last) or last.endswith("?"))
        return letters.pop() if len(letters) == 1 and is_definite else None

    def _letter_of_text(self, text: str) -> str | None:
        """Return the letter of the one choice that has this text, or None."""
        choices = zip(self._letters, self._texts, strict=False)
        letters = [letter for letter, choice in choices if choice and choice == _normalize(text)]
        return letters[0] if len(letters) == 1 else None


def _is_dismissed(other: re.Match[str]) -> bool:
    """Whether a second letter is only rejected or described, as in `B. A is wrong` and `B. Option A is Venus.`"""
    rest, is_new_sentence = other.string[other.end() :], other[0].startswith(".") and not re.search(_JOINING, other[0])
    is_described = is_new_sentence and re.match(r"\W*(?:is|are) (?!also|correct|right|possible|too\W*$)", rest)
    return bool(is_described or re.match(r"\W*(?:is|are) (?:not|wrong|incorrect)\b", rest))


def _letter_of(match: re.Match[str]) -> str:
    return next(filter(None, match.groups())).upper()


def _normalize(text: str) -> str:
    return normalize_text(_DECORATION.sub("", text))
