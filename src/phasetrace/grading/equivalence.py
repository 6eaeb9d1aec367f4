"""Grading a mathematical answer, by whether it has the same value as the reference.

In doubt it does not, since RL exploits whatever is wrongly accepted.
"""

import re
from dataclasses import dataclass
from itertools import accumulate

from phasetrace.grading.algebra import TooCostly, same_expression
from phasetrace.grading.final_answer import ANSWER_MARKER, answer_of_solution, final_answer, has_box
from phasetrace.grading.normalization import exact_value, normalize_math
from phasetrace.grading.value_in_sentence import has_value, is_prose, without_working

MAX_CHARACTERS = 1000
MAX_DEPTH = 20
_MAX_ITEMS = 50
# Towers of powers, huge exponents and factorials of factorials, which are not even tried.
_COSTLY = re.compile(
    r"(?:\^\{[^{}]*){3}|\^\{-?\d{5}|\^\{\d+\^\{\d\d|[\d.][eE][-+]?\d{4}|\d{5}!|\^[^!]*[)}]!|![)}]*!!|!\)!"
)
# The `x =`, `f(x) =` or `x \in` before a value.
_VARIABLE_NAME = re.compile(r"(?:[a-zA-Z]|\\[a-zA-Z]+)(?:_\{\w+\})?(?:\([a-z]\))?(?:=|\\in(?![a-zA-Z]) ?)")
_OPERATION, _BARE = re.compile(r"[-+^!(]|\\(?:cdot|sqrt|binom)"), re.compile(r"\\cdot|[{} ]")
# Words, times, inequalities and numbers in other bases are equal only if they are spelled alike.
_COMPARED_BY_SPELLING = re.compile(r"(?<![\\a-zA-Z])[a-zA-Z]{4}|[:<>&¶,]|\\(?:[lgn]e(?![a-z])|approx|sim)|\d_|\d \d")
_SAME_UNITS = [
    {"cm", "centimeter", "centimetre"},
    {"m", "meter", "metre"},
    {"km", "kilometer", "kilometre"},
    {"ft", "feet", "foot"},
    {"in", "inch", "inche"},
]


@dataclass(frozen=True)
class Verdict:
    """A grader's decision on one completion.

    Attributes:
        correct: Whether the answer is right.
        answer: The answer that was found, in one standard spelling for majority votes. None if there is none.
        gave_up: Whether the answer was too costly to compare with the reference.
        exact: The decision of a stricter rule, where the grader has one.
    """

    correct: bool
    answer: str | None = None
    gave_up: bool = False
    exact: bool | None = None


def answers_match(completion: str, reference: str | float) -> bool:
    """Check a mathematical answer against a reference, by value and not by spelling.

    Args:
        completion: A model's text, in which the final answer is looked for. docs/methods/behaviour.md gives the rules.
        reference: The right answer, or a whole worked solution that ends in it.

    Returns:
        Whether the completion's final answer equals the reference.
    """
    return judge_math(str(completion), reference).correct


def reference_answer(reference: str | float) -> str:
    """Return the bare answer in a reference, which may be a worked solution or a calculation such as `9 * 2 = 18`."""
    text = str(reference).strip()
    is_in_words = len(text.split()) > 4 and is_prose(text) and has_value(text)
    is_worked_solution = ANSWER_MARKER in text or has_box(text) or is_in_words
    return (answer_of_solution(text) or text) if is_worked_solution else without_working(text) or text


def judge_math(completion: str, reference: str | float, *, finished: bool = True, question: str = "") -> Verdict:
    """Judge whether a completion's final answer has the value of the reference.

    `finished` is false for a completion that was cut off. An expression that the `question` asks to work out is no
    answer to it, though it has the same value.
    """
    expected = reference_answer(reference)
    answer = expected if finished and completion.strip() == expected else final_answer(completion, finished=finished)
    if not answer:
        return Verdict(False)
    if any(len(text) > MAX_CHARACTERS or _depth(text) > MAX_DEPTH for text in (answer, expected)):
        return Verdict(answer == expected, None, gave_up=answer != expected)
    (given, given_unit), (wanted, wanted_unit) = normalize_math(answer), normalize_math(expected)
    vote = given if (value := exact_value(given)) is None else str(value)
    units = {given_unit, wanted_unit} - {""}
    units_differ = len(units) == 2 and not any(units <= group for group in _SAME_UNITS)
    if not given or _repeats_the_question(given, wanted, question) or units_differ:
        return Verdict(False, vote or None)
    try:
        return Verdict(_AnswerComparison().same(given, wanted), vote)
    except TooCostly:
        return Verdict(False, vote, gave_up=True)


def _repeats_the_question(answer: str, reference: str, question: str) -> bool:
    """Whether the answer merely repeats an expression that the question asks to evaluate or to multiply out."""
    if answer == reference or exact_value(answer) is not None or not question or not _OPERATION.search(answer[1:]):
        return False
    question = normalize_math(question[-MAX_CHARACTERS:])[0]
    asked, written, wanted = (_BARE.sub("", text) for text in (question, answer, reference))
    is_product = ")(" in written and ")(" in asked and "(" not in wanted
    return is_product or (written in asked and wanted not in asked and exact_value(reference) is not None)


class _AnswerComparison:
    """Compares a normalized answer with a reference, part by part. All parts share a single allowance of time."""

    def __init__(self) -> None:
        self._seconds_spent = [0.0]

    def same(self, answer: str, reference: str) -> bool:
        if answer == reference:
            return True
        (kind, items), (reference_kind, reference_items) = _split_compound(answer), _split_compound(reference)
        if not kind and not reference_kind:
            return self._same_single(answer, reference)
        if kind == reference_kind and len(items) == len(reference_items) <= _MAX_ITEMS:
            if kind in ("list", "union"):
                return self._same_in_any_order(items, reference_items)
            orders = [items, items[::-1]] if kind == "equation" else [items]
            return any(all(map(self.same, order, reference_items)) for order in orders)
        return self._same_without_name(answer, reference)

    def _same_without_name(self, answer: str, reference: str) -> bool:
        """Compare where only one side names its variable: `x = 5` is 5, but it is not `y = 5`."""
        names = [_VARIABLE_NAME.match(text) for text in (answer, reference)]
        if bool(names[0]) == bool(names[1]):
            return False
        bare = [text[name.end() :] if name else text for text, name in zip((answer, reference), names, strict=True)]
        # The line `y = 2x + 3` is no mere expression, if the reference is the one that says so.
        needs_name = names[1] and re.search(r"(?<![\\a-zA-Z])[a-hj-z](?![a-zA-Z])", bare[1]) and reference[0] in "xy"
        return "=" not in "".join(bare) and not needs_name and self.same(*bare)

    def _same_in_any_order(self, answer: list[str], reference: list[str]) -> bool:
        unmatched = list(reference)
        for item in answer:
            match = item if item in unmatched else next((other for other in unmatched if self.same(item, other)), None)
            if match is None:
                return False
            unmatched.remove(match)
        return True

    def _same_single(self, answer: str, reference: str) -> bool:
        """Compare two single values: exactly if they are numbers, by spelling if words, and otherwise by algebra."""
        values = exact_value(answer), exact_value(reference)
        if None not in values:
            return values[0] == values[1]
        if any(_VARIABLE_NAME.match(text) for text in (answer, reference)):
            return self._same_without_name(answer, reference)
        words = [re.fullmatch(r"\(?([a-zA-Z]+)\)?", text) for text in (answer, reference)]
        if words[0] and words[1]:
            return words[0][1] == words[1][1] or (len(words[0][1]) > 2 and words[0][1].lower() == words[1][1].lower())
        if any(map(_COSTLY.search, (answer, reference))):
            raise TooCostly
        if any(map(_COMPARED_BY_SPELLING.search, (answer, reference))):
            return False
        return same_expression(_as_fraction(answer), _as_fraction(reference), self._seconds_spent)


def _as_fraction(text: str) -> str:
    """Rewrite a plain number as an exact LaTeX fraction, and leave any other expression as it is."""
    return text if (value := exact_value(text)) is None else f"\\frac{{{value.numerator}}}{{{value.denominator}}}"


def _split_compound(text: str) -> tuple[str, list[str]]:
    """Return the kind of a compound answer (list, equation, union, matrix or its brackets) and its parts.

    A single value has an empty kind and no parts.
    """
    if len(items := _split(text, ",")) > 1:
        return "list", [value for item in items for value in _both_signs(item)]
    if len(items := _split(text, "=")) > 1:
        return "equation", items
    if len(items := _split(text, "\\cup")) > 1:
        return "union", items
    if matrix := re.fullmatch(r"\\begin\{pmatrix\}(.*?)¶?\\end\{pmatrix\}", text):
        return "matrix " + re.sub(r"[^&¶]", "", matrix[1]), re.split("[&¶]", matrix[1])
    if text.startswith("\\{") and text.endswith("\\}") and _encloses(text):
        return "list", [value for item in _split(text[2:-2], ",") for value in _both_signs(item)]
    is_bracketed = text.startswith(("(", "[")) and text.endswith((")", "]")) and _encloses(text)
    if is_bracketed and len(items := _split(text[1:-1], ",")) > 1:
        return text[0] + text[-1], items
    return ("list", both) if len(both := _both_signs(text)) > 1 else ("", [])


def _both_signs(text: str) -> list[str]:
    """Expand an expression with one ± into its two values."""
    return [re.sub(r"\\pm ?", sign, text) for sign in "+-"] if text.count("\\pm") == 1 else [text]


def _depths(text: str) -> list[int]:
    """Return the depth of brackets after each character. Any bracket closes any other, as in `[2,5)`."""
    return list(accumulate((character in "([{") - (character in ")]}") for character in text))


def _depth(text: str) -> int:
    return max(_depths(text), default=0)


def _encloses(text: str) -> bool:
    """Whether the text's first bracket stays open until its last character."""
    return all(depth > 0 for depth in _depths(text)[1:-1])


def _split(text: str, separator: str) -> list[str]:
    """Split at each separator that stands outside all brackets."""
    depths = _depths(text)
    cuts = [match for match in re.finditer(re.escape(separator), text) if depths[match.start()] == 0]
    starts, ends = [0, *(cut.end() for cut in cuts)], [*(cut.start() for cut in cuts), len(text)]
    return [text[start:end].strip() for start, end in zip(starts, ends, strict=True)]
