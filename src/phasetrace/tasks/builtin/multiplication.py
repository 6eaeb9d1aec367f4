"""Long multiplication, in the format of Deng et al. (arXiv:2405.14838)."""

import random
from dataclasses import dataclass
from itertools import accumulate
from typing import Annotated

from pydantic import Field

from phasetrace.errors import InputError
from phasetrace.tasks.problem import MARKER, Problem
from phasetrace.tasks.task import Task


@dataclass(eq=False)
class Multiplication(Task):
    """Two numbers of `digits` digits, each written least significant digit first.

    A long answer has a term for each digit of the second number, with running sums in brackets. A partial one leaves
    out the sums, and a short one is the product alone.
    """

    digits: Annotated[int, Field(ge=1, le=100)] = 4

    vocabulary = (*"0123456789*+()", "||", MARKER)
    separator = ""

    def draw(self, rng: random.Random) -> Problem:
        return self.problem(*(rng.randrange(10 ** (self.digits - 1), 10**self.digits) for _ in range(2)))

    def problem(self, first: int, second: int) -> Problem:
        n = self.digits
        if not (0 <= first < 10**n and 0 <= second < 10**n):
            raise InputError(f"{first} and {second} are not both whole numbers of at most {n} digits.")
        terms, product = [first * (second // 10**at % 10) * 10**at for at in range(n)], _spelled(first * second, 2 * n)
        long, partial = (self._worked(terms, terms, with_sums=with_sums) for with_sums in (True, False))
        return Problem(f"{_spelled(first, n)} * {_spelled(second, n)}||", product, long, f"{MARKER} {product}", partial)

    def with_slip(self, problem: Problem, rng: random.Random, carried: bool) -> str:
        """One digit of one term is wrong. It is neither the leading one nor one of the zeros that shift it."""
        parts = (problem.partial or "").partition(MARKER)[0].split("+")
        terms = [int("".join(reversed(part.split()))) for part in parts]
        shown, at = list(terms), rng.randrange(self.digits)
        place = 10 ** rng.randrange(at, self.digits + at)
        digit = terms[at] // place % 10
        shown[at] += (rng.choice([other for other in range(10) if other != digit]) - digit) * place
        return self._worked(shown, shown if carried else terms, with_sums=True)

    def _worked(self, shown: list[int], summed: list[int], *, with_sums: bool) -> str:
        n, sums = self.digits, list(accumulate(summed))
        steps = [
            _spelled(term, n + 1 + at) + f" ( {_spelled(sums[at], n + 1 + at)} )" * (with_sums and 0 < at < n - 1)
            for at, term in enumerate(shown)
        ]
        return f"{' + '.join(steps)} {MARKER} {_spelled(sums[-1], 2 * n)}"

    def format_of(self, problem: Problem, completion: str) -> str:
        working, marked, _ = completion.partition(MARKER)
        if not marked:
            return "other"
        return "short" if not working.strip() else "long" if "(" in working or self.digits < 3 else "partial"


def _spelled(number: int, digits: int) -> str:
    return " ".join(reversed(f"{number:0{digits}d}"))
