"""Long demonstrations with a wrong step in them, or taken from another task, for experiments on noisy traces."""

import random
import string
from dataclasses import dataclass
from typing import Any

from phasetrace.errors import InputError
from phasetrace.grading.final_answer import ANSWER_MARKER
from phasetrace.settings import Share, ValidatedSettings
from phasetrace.tasks.problem import Problem, require_demonstration

_MAX_DRAWS = 1000


class SlipMixin:
    """Gives every `Task` the method that writes a demonstration with a slip, which is one wrong step."""

    def with_slip(self, problem: Problem, rng: random.Random, carried: bool) -> str:
        """Write a problem's long demonstration with one wrong step.

        By default one digit before the final answer is changed. To use `carried_slips`, override this.

        Args:
            problem: The problem, whose `long` is the right demonstration.
            rng: The source of all randomness.
            carried: Whether the later steps, and so the answer, go on from the wrong one.

        Returns:
            The flawed demonstration, or the right one if it has no digit to change.
        """
        if carried:
            raise InputError(f"For carried_slips, {type(self).__name__} needs a with_slip that works on from a slip.")
        text = problem.long or ""
        end = max(text.rfind(mark) for mark in (ANSWER_MARKER, "\\boxed"))
        end = end if end >= 0 else text.rstrip().rfind("\n")
        if not (digits := [index for index in range(end) if text[index] in string.digits]):
            return text
        index = rng.choice(digits)
        return text[:index] + rng.choice(string.digits.replace(text[index], "")) + text[index + 1 :]


@dataclass(eq=False)
class Flaws(ValidatedSettings):
    """The shares of a task's long demonstrations that have each flaw. `Task.demonstrations` explains the fields."""

    slips: Share
    carried_slips: Share
    mismatched: Share
    other_task: Any

    def shares(self) -> dict[str, float]:
        """Return the shares above 0 by name, so that a training stored without flaws keeps its description."""
        return {name: share for name in ("slips", "carried_slips", "mismatched") if (share := getattr(self, name))}

    def check(self, task: Any, p_long: float) -> None:
        """Refuse shares that make no sense, or that the task cannot supply."""
        if (total := sum(self.shares().values())) > 1 + 1e-9:
            raise InputError(f"slips, carried_slips and mismatched add up to {total:g}, which is over 1.")
        if bool(self.mismatched) != hasattr(self.other_task, "training_problems"):
            raise InputError("mismatched needs an other_task, which is a Task, and that needs the share. Give both.")
        if total and not p_long:
            raise InputError("slips, carried_slips and mismatched are shares of the long demonstrations. Raise p_long.")
        for carried, share in ((False, self.slips), (True, self.carried_slips)):
            trials = task.training_problems(0, 16) if share else []
            if trials and all(task.with_slip(trial, random.Random(0), carried) == trial.long for trial in trials):
                raise InputError("The task's long demonstrations have no digit to get wrong. Override its with_slip.")
        if self.mismatched:
            # Making them checks that the other task's long demonstrations exist and are right.
            self.other_task.demonstrations()

    def draw(self, task: Any, problem: Problem, rng: random.Random) -> tuple[Any, Problem, str] | None:
        """Decide whether a problem's long demonstration is flawed. If so, return the task, problem and text to show."""
        if (roll := rng.random()) < self.slips + self.carried_slips:
            return task, problem, task.with_slip(problem, rng, roll >= self.slips)
        if roll >= self.slips + self.carried_slips + self.mismatched:
            return None
        for _ in range(_MAX_DRAWS):
            other = self.other_task.training_problems(rng.randrange(self.other_task.train_size or 10**9), 1)[0]
            # The other task may have the very same prompts, and this one's test problems must stay unseen.
            if repr(other.prompt) not in task.test_prompt_reprs:
                return self.other_task, other, require_demonstration(other, "long")
        raise InputError("The other task's problems are all test problems of this one.")
