"""The process behind `algebra.py`: a pair of LaTeX expressions in, one word out.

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
_MEMORY = 2 * 2**30
# Of both signs, and in the last two of mixed signs, so that |x| is not taken for x, nor |xy| for xy.
_POINTS = [(13, 7), (-23, 11), (5, 17), (-3, 19)]
_WARM_UP = [r"\frac{1+2\sqrt{3}}{4\pi}", r"3x^{2}-(x+1)(y-2)\cdot5", r"\sqrt[3]{2}+6-5i", r"\sin x+\log_{2}3"]


class _OutOfTime(BaseException):
    """Not an Exception, which the parser would swallow."""


@lru_cache(maxsize=10_000)
def _parsed(text: str) -> Any:
    # As fractions, since a float would make 0.1 inexact.
    text = re.sub(
        r"(\d*)\.(\d+)", lambda found: f"(\\frac{{{int(found[1] + found[2])}}}{{{10 ** len(found[2])}}})", text
    )
    # The parser reads any whole number beside a rational as a mixed number, so that 3(4) would be 7.
    text = re.sub(
        r"(?<=[\d)\]!])(?=[(\[{]|\\(?:sqrt|binom|log|ln|sin|cos|tan))|(?<=[)\]])(?=\d|\\frac)", r"\\cdot ", text
    )
    text = re.sub(r"(?<=\d)(?=\\frac(?!\{\d+\}\{\d+\}))", r"\\cdot ", text).replace("]\\cdot {", "]{")
    if not re.search(r"\\(?:log|sin|cos|tan|cot|sec|csc|sum|prod)", text):
        text = re.sub(r"(?<=\})(?=[(\[\d]|\\(?:frac|sqrt|binom))", r"\\cdot ", text)
    settings = ConversionConfig(lowercase_symbols=False)
    found = latex2sympy(text, normalization_config=None, conversion_config=settings)
    return found.xreplace({symbol: sympy.I for symbol in found.free_symbols if symbol.name == "i"})


def _same(first: str, second: str) -> bool:
    pair = [_parsed(text) for text in (first, second)]
    if all(re.search(r"\+[cC]$", text) for text in (first, second)):
        # Antiderivatives, which are equal if they differ by a constant.
        variables = {one for one in pair[0].free_symbols | pair[1].free_symbols if one.name not in ("c", "C")}
        pair = [one.diff(*variables) for one in pair] if len(variables) == 1 else pair
    symbols = sorted(pair[0].free_symbols | pair[1].free_symbols, key=str)
    for turn, (above, below) in enumerate(_POINTS if symbols else _POINTS[:1]):
        point = {symbol: sympy.Rational(above * (at + 2) + at * at, below) for at, symbol in enumerate(symbols)}
        point = {symbol: -value if turn >= 2 and at % 2 else value for at, (symbol, value) in enumerate(point.items())}
        ours, theirs = (expression.xreplace(point).doit() for expression in pair)
        if ours.has(sympy.nan, sympy.zoo):
            return False
        if ours != theirs:
            if (ours.is_Rational and theirs.is_Rational) or ours.is_infinite or theirs.is_infinite:
                return False
            first_value, second_value = (sympy.N(value, _DIGITS, chop=False) for value in (ours, theirs))
            if not abs(first_value - second_value) <= abs(second_value) * sympy.Float(10) ** (10 - _DIGITS):
                return False
    return True


def _reply(first: str, second: str, seconds: float) -> str:
    try:
        try:
            _set_timer(seconds)
            return "same" if _same(first, second) else "different"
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
    with suppress(ImportError, ValueError, OSError):
        import resource

        signal.signal(signal.SIGPROF, _expire)
        resource.setrlimit(resource.RLIMIT_AS, (_MEMORY, _MEMORY))
    # The parser learns its grammar as it goes, which the first real answers should not pay for.
    for text in _WARM_UP:
        _same(text, "1")
    print("ready", flush=True)
    for line in sys.stdin:
        print(_reply(*json.loads(line)), flush=True)


if __name__ == "__main__":
    main()
