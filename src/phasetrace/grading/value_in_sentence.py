"""Finding the number or formula that a sentence gives as its answer."""

import re

from phasetrace.grading.normalization import FUNCTIONS, exact_value, normalize_math

SENTENCE_END = re.compile(r"(?<![ap]\.m)[.!?](?:\s|$)|\n", re.IGNORECASE)
# Words after a number that change its value.
SCALE = re.compile(
    r"[$\s]{1,4}((?:hundred|thousand|[mb]illion|trillion|dozen)s?|squared|cubed|factorial|pi|halves|thirds|fourths"
    r"|tenths|and an? \w+)\b",
    re.IGNORECASE,
)
_FORMULA = re.compile(
    r"\$\$(.+?)\$\$|(?<!\\)\$(?=\S)((?:\\.|[^$\\\n])+?)(?<=\S)\$(?!\d)|\\\((.+?)\\\)|\\\[(.+?)\\\]", re.DOTALL
)
# A run of characters with a digit in it, so that `1/2^{99}` and `2 2/3` are taken whole.
_AMOUNT = re.compile(r"(?<![^\s=])(?:(?:minus|negative|\\pm|±) )?[^\s=]*\d[^\s=]*(?: \d+/\d+)?")
_ATTACHED_UNIT = re.compile(r"(?<=\d)(?:/[a-z]{2,}|k[mg]|[cm]m|ml|lbs?|oz|ft|mph)$")
_WORD = re.compile(r"(?<![\\a-zA-Z])[a-zA-Z]{2,}")
_LATEX_TEXT = re.compile(r"\\(?:text\w*|mbox|math\w+|operatorname|begin|end)\s?\{[^{}]*\}")
_FUNCTIONS = {*FUNCTIONS, "sqrt", "pi", "asin", "acos", "atan"}
_BEFORE_A_VALUE = re.compile(
    r"\W*(?:(?:approximately|about|exactly|therefore|indeed|equal to|just|simply|[a-z] ?=)\W*)*"
)
_WORKING = re.compile(
    r"=|\b(?:so|thus|hence|therefore|gives?|giving|makes?|making|leav(?:es|ing)|equals|minus|plus|total of)\b"
)
_OPERATION = re.compile(
    r"(?: \w+)? (?:times|(?:divided|multiplied) by|(?:added|raised) to|(?:more|less|fewer) than|\w+s of|of) [$\d]"
)
_HEDGE = re.compile(r"\b(?:or|maybe|perhaps|possibly)\b", re.IGNORECASE)
_QUALIFIED_BEFORE = re.compile(
    r"(?:\d\S*(?: \w+)?,? (?:and|to)|\d[^\s.:]*|(?:^|\s)[-−+*/×÷^<>≠≤≥]|\\[a-z]+"
    r"|\b(?:not|than|least|most|\w+n't)(?: be| equal(?: to)?)?) $|[<>!]= ?$",
    re.IGNORECASE,
)
_QUALIFIED_AFTER = re.compile(r"(?: \w+)?,? or (?:more|less|fewer|so)\b| (?:\\[a-z]|[-−+*/×÷^=] ?[\d$(]|\d)|, \d", re.I)


def is_prose(text: str) -> bool:
    """Whether a text has words in it, other than LaTeX's commands and the names of functions."""
    words = [word for word in _WORD.findall(_LATEX_TEXT.sub("", text[:2000])) if word not in _FUNCTIONS]
    return any(len(word) > 2 or word.lower() in ("is", "or", "it", "so") for word in words)


def has_value(text: str) -> bool:
    """Whether a text has a digit or a formula in it."""
    return bool(re.search(r"\d", text) or _FORMULA.search(text))


def same_number(first: str, second: str) -> bool:
    """Whether two texts are spelled alike, or are plain numbers of the same value."""
    values = [exact_value(normalize_math(text)[0]) if len(text) < 100 else None for text in (first, second)]
    return first == second or (values[0] is not None and values[0] == values[1])


def value_in(text: str, *, stated: bool = False) -> str | None:
    """Return the value that a text gives, or None if it has none or hedges it.

    That is the text itself if it is one expression or a few words, and otherwise its last amount or formula. `stated`
    says that the text follows `the answer is` or the like. A value that opens it then counts, unless working goes on
    from there.
    """
    text = text.strip()
    if not is_prose(text) and ("\n" not in text or "\\begin" in text):
        return None if re.match(r"[<>!]=", text) else without_working(text) or None
    values = _find_values(text)
    if not values:
        return text if len(text.split()) <= 3 else None
    first = values[0][0]
    opens = stated and _BEFORE_A_VALUE.fullmatch(text, 0, first.start())
    goes_on = _WORKING.search(_FORMULA.sub("", text), first.start()) or _OPERATION.match(text, first.end())
    match, value = values[0] if opens and not goes_on else values[-1]
    start = max((end.end() for end in SENTENCE_END.finditer(text, 0, match.start())), default=0)
    end = following.start() if (following := SENTENCE_END.search(text, match.end() - 1)) else len(text)
    others = [other for mention, other in values if start <= mention.start() < end and not same_number(other, value)]
    lines = [line for line in text.split("\n") if line.strip()][-2:]
    if others and _HEDGE.search(text[start:end]):
        return None
    if len(lines) == 2 and all(_AMOUNT.fullmatch(line.strip()) for line in lines) and not same_number(*lines):
        return None
    if _QUALIFIED_BEFORE.search(text[max(start, match.start() - 60) : match.start()]):
        return None
    if match[0][-1] not in ".!" and _QUALIFIED_AFTER.match(text, match.end() - match[0].endswith(",")):
        return None
    return value + (f" {scale[1]}" if (scale := SCALE.match(text, match.end())) and match[0][-1] not in ".," else "")


def without_working(text: str) -> str:
    """Return the result of a calculation such as `9 * 2 = 18`. An equation such as `y = 2x + 3` is left whole."""
    has_letters = re.search(r"[a-zA-Z]", re.sub(r"\\[a-zA-Z]+", "", _LATEX_TEXT.sub("", text)))
    return text if has_letters or re.search(r"[<>!]=|, ", text) else text.rpartition("=")[2].strip()


def _find_values(text: str) -> list[tuple[re.Match[str], str]]:
    """Return each formula, and each amount outside a formula, in order: its match and its text."""
    formulas = list(_FORMULA.finditer(text))
    outside = _FORMULA.sub(lambda formula: "x" * len(formula[0]), text)
    values = []
    for match in formulas:
        formula = next(filter(None, match.groups())).strip()
        values.append((match, formula.rpartition("=")[2] if formula.count("=") > 1 else without_working(formula)))
    for match in _AMOUNT.finditer(outside):
        amount = match[0].rstrip(".,;:!?")
        amount = amount.strip("()") if amount.count("(") != amount.count(")") else amount
        values.append((match, _ATTACHED_UNIT.sub("", amount)))
    return sorted(values, key=lambda pair: pair[0].start())
