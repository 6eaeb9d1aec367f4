"""The subprocess of `algebra.py`. It reads pairs of LaTeX expressions, and prints whether they are equal.

It parses with math-verify's grammar, and never evaluates text as code. It does not use math-verify's comparison, which
rounds to six decimals and so takes 1/2^99 for 1/2^98.
"""

import json
import re
import signal
import sys
from contextlib import suppress
from functools import lru_cache
from typing import Any

import sympy
from latex2sympy2_extended.latex2sympy2 import ConversionConfig, latex2sympy

_DIGITS = 60
_MAX_MEMORY = 2 * 2**30
# The fractions from which variables get their values. They have both signs, and in the last two the variables' signs
# are mixed, so that |x| is not taken for x, nor |xy| for xy.
_POINTS = [(13, 7), (-23, 11), (5, 17), (-3, 19)]
_WARM_UP = [r"\frac{1+2\sqrt{3}}{4\pi}", r"3x^{2}-(x+1)(y-2)\cdot5", r"\sqrt[3]{2}+6-5i", r"\sin x+\log_{2}3"]


class _OutOfTime(BaseException):
    """Raised by the CPU timer. It is not an Exception, since the parser would swallow that."""


@lru_cache(maxsize=10_000)
def _parse(text: str) -> Any:
    """Parse LaTeX into a sympy expression, in which `i` is the imaginary unit."""
    # As fractions, since a float would make 0.1 inexact.
    text = re.sub(
        r"(\d*)\.(\d+)", lambda match: f"(\\frac{{{int(match[1] + match[2])}}}{{{10 ** len(match[2])}}})", text
    )
    # The parser reads any whole number beside a rational as a mixed number, so that 3(4) would be 7.
    text = re.sub(
        r"(?<=[\d)\]!])(?=[(\[{]|\\(?:sqrt|binom|log|ln|sin|cos|tan))|(?<=[)\]])(?=\d|\\frac)", r"\\cdot ", text
    )
    text = re.sub(r"(?<=\d)(?=\\frac(?!\{\d+\}\{\d+\}))", r"\\cdot ", text).replace("]\\cdot {", "]{")
    if not re.search(r"\\(?:log|sin|cos|tan|cot|sec|csc|sum|prod)", text):
        text = re.sub(r"(?<=\})(?=[(\[\d]|\\(?:frac|sqrt|binom))", r"\\cdot ", text)
    settings = ConversionConfig(lowercase_symbols=False)
    expression = latex2sympy(text, normalization_config=None, conversion_config=settings)
    return expression.xreplace({symbol: sympy.I for symbol in expression.free_symbols if symbol.name == "i"})


def _are_equal(first: str, second: str) -> bool:
    """Whether two expressions agree to 50 digits, at four points if they have variables."""
    pair = [_parse(text) for text in (first, second)]
    if all(re.search(r"\+[cC]$", text) for text in (first, second)):
        # Antiderivatives, which are equal if they differ by a constant.
        variables = {symbol for symbol in pair[0].free_symbols | pair[1].free_symbols if symbol.name not in ("c", "C")}
        pair = [expression.diff(*variables) for expression in pair] if len(variables) == 1 else pair
    symbols = sorted(pair[0].free_symbols | pair[1].free_symbols, key=str)
    for trial, (numerator, denominator) in enumerate(_POINTS if symbols else _POINTS[:1]):
        point = {}
        for index, symbol in enumerate(symbols):
            value = sympy.Rational(numerator * (index + 2) + index * index, denominator)
            point[symbol] = -value if trial >= 2 and index % 2 else value
        left, right = (expression.xreplace(point).doit() for expression in pair)
        if left.has(sympy.nan, sympy.zoo):
            return False
        if left != right:
            if (left.is_Rational and right.is_Rational) or left.is_infinite or right.is_infinite:
                return False
            first_value, second_value = (sympy.N(value, _DIGITS, chop=False) for value in (left, right))
            if not abs(first_value - second_value) <= abs(second_value) * sympy.Float(10) ** (10 - _DIGITS):
                return False
    return True


def _reply(first: str, second: str, seconds: float) -> str:
    """Compare two expressions within some seconds of CPU time, and return `same`, `different` or `costly`."""
    try:
        try:
            _set_timer(seconds)
            return "same" if _are_equal(first, second) else "different"
        finally:
            _set_timer(0)
    except (_OutOfTime, MemoryError, RecursionError, OverflowError):
        return "costly"
    except Exception:
        return "different"


def _set_timer(seconds: float) -> None:
    if hasattr(signal, "setitimer"):
        signal.setitimer(signal.ITIMER_PROF, seconds)


def _expire(*_: Any) -> None:
    raise _OutOfTime


def main() -> None:
    """Answer each line of standard input, a JSON list `[first, second, seconds]`, until the input ends."""
    with suppress(ImportError, ValueError, OSError):
        import resource

        signal.signal(signal.SIGPROF, _expire)
        resource.setrlimit(resource.RLIMIT_AS, (_MAX_MEMORY, _MAX_MEMORY))
    # The parser learns its grammar as it goes, which the first real answers should not pay for.
    for text in _WARM_UP:
        _are_equal(text, "1")
    print("ready", flush=True)
    for line in sys.stdin:
        print(_reply(*json.loads(line)), flush=True)


if __name__ == "__main__":
    main()
