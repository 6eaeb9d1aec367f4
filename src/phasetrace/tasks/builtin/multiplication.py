"""The built-in task `multiplication`: long multiplication, in the format of Deng et al. (arXiv:2405.14838)."""

import random
from dataclasses import dataclass
from itertools import accumulate
from typing import Annotated

from pydantic import Field

from phasetrace.errors import InputError
from phasetrace.grading.final_answer import ANSWER_MARKER
from phasetrace.tasks.problem import Problem
from phasetrace.tasks.task import Task


@dataclass(eq=False)
class Multiplication(Task):
    """The task of multiplying two numbers, which are written with their least significant digit first.

    A long answer has a term for each digit of the second number, with running sums in brackets. A partial one leaves
    out the sums, and a short one is the product alone.

    Args:
        digits: The number of digits in each of the two numbers.
        train_size: The number of distinct training problems. By default they are drawn without end.
        test_size: The number of test problems: by default 1,000, but at most a quarter of all problems.
        seed: Chooses the test problems, and the training problems if they are a fixed set.
    """

    digits: Annotated[int, Field(ge=1, le=100)] = 4

    vocabulary = (*"0123456789*+()", "||", ANSWER_MARKER)
    separator = ""

    def draw(self, rng: random.Random) -> Problem:
        return self.problem(*(rng.randrange(10 ** (self.digits - 1), 10**self.digits) for _ in range(2)))

    def problem(self, first: int, second: int) -> Problem:
        """Make the problem of multiplying two given numbers.

        Args:
            first: A whole number of at most `digits` digits.
            second: Another, each of whose digits gives one term of the long answer.

        Returns:
            The problem, with its three demonstrations.
        """
        n = self.digits
        if not (0 <= first < 10**n and 0 <= second < 10**n):
            raise InputError(f"{first} and {second} are not both whole numbers of at most {n} digits.")
        terms = [first * (second // 10**place % 10) * 10**place for place in range(n)]
        product = _reversed_digits(first * second, 2 * n)
        long, partial = (self._write_working(terms, terms, with_sums=with_sums) for with_sums in (True, False))
        prompt = f"{_reversed_digits(first, n)} * {_reversed_digits(second, n)}||"
        return Problem(prompt, product, long, f"{ANSWER_MARKER} {product}", partial)

    def with_slip(self, problem: Problem, rng: random.Random, carried: bool) -> str:
        """Change one digit of one term. It is neither the leading digit nor one of the zeros that shift the term."""
        parts = (problem.partial or "").partition(ANSWER_MARKER)[0].split("+")
        terms = [int("".join(reversed(part.split()))) for part in parts]
        shown, index = list(terms), rng.randrange(self.digits)
        place = 10 ** rng.randrange(index, self.digits + index)
        digit = terms[index] // place % 10
        shown[index] += (rng.choice([other for other in range(10) if other != digit]) - digit) * place
        return self._write_working(shown, shown if carried else terms, with_sums=True)

    def _write_working(self, shown: list[int], summed: list[int], *, with_sums: bool) -> str:
        """Write an answer that shows the terms `shown`, with the running sums and total of the terms `summed`."""
        n, sums, steps = self.digits, list(accumulate(summed)), []
        for index, term in enumerate(shown):
            steps.append(_reversed_digits(term, n + 1 + index))
            if with_sums and 0 < index < n - 1:
                steps[-1] += f" ( {_reversed_digits(sums[index], n + 1 + index)} )"
        return f"{' + '.join(steps)} {ANSWER_MARKER} {_reversed_digits(sums[-1], 2 * n)}"

    def format_of(self, problem: Problem, completion: str) -> str:
        working, marked, _ = completion.partition(ANSWER_MARKER)
        if not marked:
            return "other"
        return "short" if not working.strip() else "long" if "(" in working or self.digits < 3 else "partial"


def _reversed_digits(number: int, digits: int) -> str:
    """Write a number with this many digits, least significant first and with spaces between them."""
    return " ".join(reversed(f"{number:0{digits}d}"))
