"""Rewriting a mathematical answer in one standard spelling, and reading plain numbers exactly."""

import re
import unicodedata
from fractions import Fraction

_SYMBOLS = str.maketrans(
    {"−": "-", "–": "-", "—": "-", "×": "\\cdot ", "·": "\\cdot ", "÷": "/", "⁄": "/", "π": "\\pi ", "∞": "\\infty "}
    | {"±": "\\pm ", "≤": "\\le ", "≥": "\\ge ", "∪": "\\cup ", "√": "\\sqrt", "°": "^\\circ ", "²": "^2", "³": "^3"}
    | {fraction: " " + unicodedata.normalize("NFKC", fraction).replace("⁄", "/") for fraction in "½⅓⅔¼¾⅕⅛"}
)
FUNCTIONS = (
    "sin",
    "cos",
    "tan",
    "cot",
    "sec",
    "csc",
    "log",
    "ln",
    "exp",
    "sinh",
    "cosh",
    "tanh",
    "arcsin",
    "arccos",
    "arctan",
)
_SCALES = {"dozen": 12, "hundred": 100, "thousand": 10**3, "million": 10**6, "billion": 10**9, "trillion": 10**12}
_TEXT = r"\\(?:text(?:bf|it|rm|normal)?|mbox|mathrm|mathbf|operatorname)\s*\{([^{}]*)\}"
# Words that change a value, and so are no unit.
_NO_UNIT = re.compile(
    r"\b(?:or|and|not|to|plus|minus|over|squared|cubed|root|factorial|pi|(?![mgslh]\b)[a-z]|[ap]\.?m|"
    r"hal(?:f|ves)|thirds?|quarters?|\w+ths?(?<!month)(?<!months)|[a-z]*illions?|hundreds?|thousands?|dozens?)\b"
)
# Words that go with a unit, but do not say which it is.
_VAGUE = ("square", "sq", "cubic", "unit", "units", "more", "fewer", "less")
# Patterns and their replacements, applied in this order.
_REWRITES = [
    (r"^\*\*(.+)\*\*$|^__(.+)__$|^`(.+)`$|^\\\((.+)\\\)$|^\\\[(.+)\\\]$", r"\1\2\3\4\5"),
    (r"(?<=\d)(?:\{,\}|,\\!|\\,)\s*(?=\d{3}(?!\d))", ""),
    (r"\\\\(?:\[\w+\])?", " ¶ "),
    (r"\\(?:left|right|[bB]igg?[lr]?|displaystyle)(?![a-zA-Z])|\\!|\\?\$|[€£]", ""),
    (r"\\[,;: ]|\\q?quad|~", " "),
    (r"Integral\((.+), ([a-zA-Z])\)", r"(\\int \1 d\2)"),
    (r"\\[dtc]frac", r"\\frac"),
    (r"\\[dt]binom", r"\\binom"),
    (r"\\times|(?<!\*)\*(?!\*)", r"\\cdot "),
    (r"\*\*", "^"),
    (r"\\(le|ge|ne)q(?![a-z])", r"\\\1 "),
    (r"(?<![\\a-zA-Z])(sqrt|pi)(?![a-zA-Z])", r"\\\1"),
    (r"(?<![\\a-zA-Z])a(?=(?:sin|cos|tan)\()", "arc"),
    (rf"(?<![\\a-zA-Z])({'|'.join(FUNCTIONS)})(?=\s*[(^])", r"\\\1"),
    (r"\^\s*\(([^()]*)\)", r"^{\1}"),
    (r"\\sqrt\s*\(([^()]*)\)", r"\\sqrt{\1}"),
    (r"\\sqrt\s*(\d+|[a-zA-Z])", r"\\sqrt{\1}"),
    (r"\\frac\s*(\w)", r"\\frac{\1}"),
    (r"(\\frac\{[^{}]*\})\s*(\w)", r"\1{\2}"),
    (r"([\^_])\s*(\d+|[a-zA-Z])", r"\1{\2}"),
    (r"\^\s*\{?\\circ\}?|\\degree", r"\\text{degree}"),
    (r"\\?%", r"\\text{percent}"),
    (r"^(?:minus|negative) ", "-"),
    (r"\{([bB]matrix)\}", "{pmatrix}"),
]
_DECIMAL = r"(?:\d+\.?\d*|\.\d+)"
_GROUPED = re.compile(r"[-+]?[1-9]\d{0,2}(?:,\d{3})+(?:\.\d+)?")
_FRACTION = re.compile(
    rf"(?:(\d+)(?: |(?=\\frac)))?(?:\\frac\{{(-?{_DECIMAL})\}}\{{(-?{_DECIMAL})\}}|({_DECIMAL})/({_DECIMAL}))"
)


def normalize_math(answer: str) -> tuple[str, str]:
    """Return an answer in standard LaTeX, without decoration or needless spaces; and apart from it its unit, or ""."""
    text = unicodedata.normalize("NFKC", answer.translate(_SYMBOLS)).strip().rstrip(".").strip()
    for pattern, replacement in _REWRITES:
        text = re.sub(pattern, replacement, text, flags=re.DOTALL).strip()
    text, unit = _split_unit(text.rstrip(". "))
    text = re.sub(r"\\text\{(?:degree|percent)\}", "", text)
    text = re.sub(r"\s*,?\s+and\s+", ", ", re.sub(_TEXT, r"\1", text)).strip()
    if _GROUPED.fullmatch(text.rpartition("=")[2].strip().partition(" ")[0]) and text.count("=") < 2:
        text = text.replace(",", "")
    # A space still matters between two digits, and after the name of a command.
    marked = re.sub(r"(?<=\d)\s+(?=\d)|(\\[a-zA-Z]+)\s+(?=[a-zA-Z])", lambda match: (match[1] or "") + "\0", text)
    return re.sub(r"\s", "", marked).replace("\0", " "), unit


def exact_value(text: str) -> Fraction | None:
    """Return the exact value of a normalized decimal, fraction or mixed number; or None if it is none of those.

    A word such as `million` may follow the number.
    """
    sign, digits = (-1 if text.startswith("-") else 1), re.sub(r"^[-+]", "", text)
    digits = re.sub(r"(?<=[a-z]{5})s$", "", digits.lower())
    scale = next((word for word in _SCALES if digits.endswith(word)), "")
    digits, factor = digits[: len(digits) - len(scale)], sign * _SCALES.get(scale, 1)
    if re.fullmatch(rf"{_DECIMAL}(?:[eE][-+]?\d{{1,3}})?", digits):
        return factor * Fraction(digits)
    if match := _FRACTION.fullmatch(digits):
        numerator, denominator = (Fraction(part) for part in match.groups()[1:] if part)
        return factor * (int(match[1] or 0) + numerator / denominator) if denominator else None
    return None


def _split_unit(text: str) -> tuple[str, str]:
    """Split an answer into its value and its unit, which is "" if it has none."""
    match = re.fullmatch(rf"(.*?[\w}})])\s*((?:{_TEXT}\s*)+)(\^\{{[23]\}})?", text, re.DOTALL)
    words = re.sub(_TEXT, r" \1", match[2]) if match else ""
    if not match and (match := re.fullmatch(r"([^a-zA-Z]*\d) ((?:[a-zA-Z]{2,}[ ./]{0,2}){1,4})()(\^\{[23]\})?", text)):
        words = match[2]
    if not match or not re.fullmatch(r"[a-zA-Z ./]+", words) or _NO_UNIT.search(words.lower()):
        return text, ""
    unit_words = [word for word in words.lower().replace(".", " ").split() if word not in _VAGUE]
    return match[1], unit_words[0].rstrip("s") if unit_words else ""
