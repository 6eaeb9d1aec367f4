"""Whether two answers are the same value. In doubt they are not, since RL exploits whatever is wrongly accepted."""

import re
from dataclasses import dataclass

from phasetrace.grading.algebra import TooCostly, same_expression
from phasetrace.grading.final_answer import MARKER, final_answer, has_box, solutions_answer
from phasetrace.grading.normalization import number_of, respelled
from phasetrace.grading.value_in_sentence import has_value, is_prose, without_working

MAX_CHARACTERS = 1000
MAX_DEPTH = 20
_MOST_ITEMS = 50
_COSTLY = re.compile(
    r"(?:\^\{[^{}]*){3}|\^\{-?\d{5}|\^\{\d+\^\{\d\d|[\d.][eE][-+]?\d{4}|\d{5}!|\^[^!]*[)}]!|![)}]*!!|!\)!"
)
_NAMED = re.compile(r"(?:[a-zA-Z]|\\[a-zA-Z]+)(?:_\{\w+\})?(?:\([a-z]\))?(?:=|\\in(?![a-zA-Z]) ?)")
_OPERATION, _BARE = re.compile(r"[-+^!(]|\\(?:cdot|sqrt|binom)"), re.compile(r"\\cdot|[{} ]")
_SAME_UNITS = [
    {"cm", "centimeter", "centimetre"},
    {"m", "meter", "metre"},
    {"km", "kilometer", "kilometre"},
    {"ft", "feet", "foot"},
    {"in", "inch", "inche"},
]


@dataclass(frozen=True)
class Verdict:
    """`answer` is one spelling of what was found, to vote by. `gave_up` says that it was too costly to judge.

    `exact` is the verdict of a stricter rule, where a grader has one.
    """

    correct: bool
    answer: str | None = None
    gave_up: bool = False
    exact: bool | None = None


def answers_match(completion: str, reference: str | float) -> bool:
    """Whether a completion's final answer is mathematically the reference, which may be a whole worked solution."""
    return judge(str(completion), reference).correct


def reference_answer(reference: str | float) -> str:
    text = str(reference).strip()
    worked = MARKER in text or has_box(text) or (len(text.split()) > 4 and is_prose(text) and has_value(text))
    return (solutions_answer(text) or text) if worked else without_working(text) or text


def judge(completion: str, reference: str | float, *, finished: bool = True, question: str = "") -> Verdict:
    """An expression that the `question` asks to work out is no answer to it, though it has the same value."""
    expected = reference_answer(reference)
    answer = expected if finished and completion.strip() == expected else final_answer(completion, finished=finished)
    if not answer:
        return Verdict(False)
    if any(len(text) > MAX_CHARACTERS or _depth(text) > MAX_DEPTH for text in (answer, expected)):
        return Verdict(answer == expected, None, gave_up=answer != expected)
    (ours, our_unit), (theirs, their_unit) = respelled(answer), respelled(expected)
    vote = ours if (value := number_of(ours)) is None else str(value)
    units = {our_unit, their_unit} - {""}
    if (
        not ours
        or _is_left_undone(ours, theirs, question)
        or (len(units) == 2 and not any(units <= group for group in _SAME_UNITS))
    ):
        return Verdict(False, vote or None)
    try:
        return Verdict(_Comparison().same(ours, theirs), vote)
    except TooCostly:
        return Verdict(False, vote, gave_up=True)


def _is_left_undone(ours: str, theirs: str, question: str) -> bool:
    if ours == theirs or number_of(ours) is not None or not question or not _OPERATION.search(ours[1:]):
        return False
    asked, written, wanted = (_BARE.sub("", text) for text in (respelled(question[-MAX_CHARACTERS:])[0], ours, theirs))
    is_product = ")(" in written and ")(" in asked and "(" not in wanted
    return is_product or (written in asked and wanted not in asked and number_of(theirs) is not None)


class _Comparison:
    """All of one answer's parts share a single allowance of time."""

    def __init__(self) -> None:
        self._seconds = [0.0]

    def same(self, ours: str, theirs: str) -> bool:
        if ours == theirs:
            return True
        (our_kind, our_items), (their_kind, their_items) = _structure(ours), _structure(theirs)
        if not our_kind and not their_kind:
            return self._same_single(ours, theirs)
        if our_kind == their_kind and len(our_items) == len(their_items) <= _MOST_ITEMS:
            if our_kind in ("list", "union"):
                return self._same_in_any_order(our_items, their_items)
            orders = [our_items, our_items[::-1]] if our_kind == "equation" else [our_items]
            return any(all(map(self.same, order, their_items)) for order in orders)
        return self._same_without_name(ours, theirs)

    def _same_without_name(self, ours: str, theirs: str) -> bool:
        """`x = 5` is 5, but it is not `y = 5`."""
        names = [_NAMED.match(text) for text in (ours, theirs)]
        if bool(names[0]) == bool(names[1]):
            return False
        bare = [text[name.end() :] if name else text for text, name in zip((ours, theirs), names, strict=True)]
        # The line `y = 2x + 3` is no mere expression, if the reference is the one that says so.
        needs_name = names[1] and re.search(r"(?<![\\a-zA-Z])[a-hj-z](?![a-zA-Z])", bare[1]) and theirs[0] in "xy"
        return "=" not in "".join(bare) and not needs_name and self.same(*bare)

    def _same_in_any_order(self, ours: list[str], theirs: list[str]) -> bool:
        left = list(theirs)
        for item in ours:
            match = item if item in left else next((other for other in left if self.same(item, other)), None)
            if match is None:
                return False
            left.remove(match)
        return True

    def _same_single(self, ours: str, theirs: str) -> bool:
        values = number_of(ours), number_of(theirs)
        if None not in values:
            return values[0] == values[1]
        if any(_NAMED.match(text) for text in (ours, theirs)):
            return self._same_without_name(ours, theirs)
        words = [re.fullmatch(r"\(?([a-zA-Z]+)\)?", text) for text in (ours, theirs)]
        if words[0] and words[1]:
            return words[0][1] == words[1][1] or (len(words[0][1]) > 2 and words[0][1].lower() == words[1][1].lower())
        if any(map(_COSTLY.search, (ours, theirs))):
            raise TooCostly
        # Words, times, inequalities and numbers in other bases are equal only if they are spelled alike.
        if any(
            re.search(r"(?<![\\a-zA-Z])[a-zA-Z]{4}|[:<>&¶,]|\\(?:[lgn]e(?![a-z])|approx|sim)|\d_|\d \d", text)
            for text in (ours, theirs)
        ):
            return False
        exact = [
            text if value is None else f"\\frac{{{value.numerator}}}{{{value.denominator}}}"
            for text, value in zip((ours, theirs), values, strict=True)
        ]
        return same_expression(exact[0], exact[1], self._seconds)


def _structure(text: str) -> tuple[str, list[str]]:
    """The kind of a compound answer and its parts; no kind for a single value."""
    if len(items := _split(text, ",")) > 1:
        return "list", [one for item in items for one in _both_signs(item)]
    if len(items := _split(text, "=")) > 1:
        return "equation", items
    if len(items := _split(text, "\\cup")) > 1:
        return "union", items
    if matrix := re.fullmatch(r"\\begin\{pmatrix\}(.*?)¶?\\end\{pmatrix\}", text):
        return "matrix " + re.sub(r"[^&¶]", "", matrix[1]), re.split("[&¶]", matrix[1])
    if text.startswith("\\{") and text.endswith("\\}") and _encloses(text):
        return "list", [one for item in _split(text[2:-2], ",") for one in _both_signs(item)]
    if (
        text[:1] in ("(", "[")
        and text[-1:] in (")", "]")
        and _encloses(text)
        and len(items := _split(text[1:-1], ",")) > 1
    ):
        return text[0] + text[-1], items
    return ("list", both) if len(both := _both_signs(text)) > 1 else ("", [])


def _both_signs(text: str) -> list[str]:
    return [re.sub(r"\\pm ?", sign, text) for sign in "+-"] if text.count("\\pm") == 1 else [text]


def _depths(text: str) -> list[int]:
    """After each character. Any bracket closes any other, as in `[2,5)`."""
    depths = [0]
    for character in text:
        depths.append(depths[-1] + (character in "([{") - (character in ")]}"))
    return depths[1:]


def _depth(text: str) -> int:
    return max(_depths(text), default=0)


def _encloses(text: str) -> bool:
    return all(depth > 0 for depth in _depths(text)[1:-1])


def _split(text: str, separator: str) -> list[str]:
    depths = _depths(text)
    cuts = [found for found in re.finditer(re.escape(separator), text) if depths[found.start()] == 0]
    starts, ends = [0, *(cut.end() for cut in cuts)], [*(cut.start() for cut in cuts), len(text)]
    return [text[start:end].strip() for start, end in zip(starts, ends, strict=True)]
