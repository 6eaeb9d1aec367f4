"""The built-in task `parity`: whether a string of bits has an odd number of ones."""

import random
from dataclasses import dataclass
from itertools import accumulate
from operator import xor
from typing import Annotated

from pydantic import Field

from phasetrace.tasks.problem import Grade, Problem
from phasetrace.tasks.task import Task


@dataclass(eq=False)
class Parity(Task):
    """The task of giving the parity of a string of bits, after Tsilivis et al. (arXiv:2510.11495).

    `1 0 1 1 =` is followed by `1` (short), `1 1 0 1` (long: the parity after each bit) or `1 1` (partial: after every
    second bit). Nothing but its length tells an answer's format.

    Args:
        bits: The number of bits in a problem.
        train_size: The number of distinct training problems. By default they are drawn without end.
        test_size: The number of test problems: by default 1,000, but at most a quarter of all problems.
        seed: Chooses the test problems, and the training problems if they are a fixed set.
    """

    bits: Annotated[int, Field(ge=2, le=10_000)] = 50

    vocabulary = ("0", "1", "=")

    def draw(self, rng: random.Random) -> Problem:
        bits = f"{rng.getrandbits(self.bits):0{self.bits}b}"
        steps = ["01"[parity] for parity in accumulate(map(int, bits), xor)]
        partial = steps[(self.bits + 1) % 2 :: 2]
        return Problem(" ".join(bits) + " =", steps[-1], long=" ".join(steps), partial=" ".join(partial))

    def with_slip(self, problem: Problem, rng: random.Random, carried: bool) -> str:
        """Flip one step. It is never the last, so the answer is wrong exactly if the slip is carried."""
        steps, first = (problem.long or "").split(), rng.randrange(self.bits - 1)
        wrong = range(first, self.bits if carried else first + 1)
        return " ".join("10"[int(step)] if index in wrong else step for index, step in enumerate(steps))

    def final_answer(self, completion: str) -> str:
        return "".join(completion.split()[-1:])

    def format_of(self, problem: Problem, completion: str) -> str:
        return {(self.bits + 1) // 2: "partial", 1: "short", self.bits: "long"}.get(len(completion.split()), "other")

    def counts_for_pass_at_k(self, grade: Grade) -> bool:
        """Count only long answers that are right in every step, since guessing alone would reach 1 - 2^-k."""
        return grade.trace_correct and grade.format == "long"
