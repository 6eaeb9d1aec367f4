"""A task's problems as numbered rows, and its grades as rewards, for an RL library that is not ours."""

from dataclasses import KW_ONLY, dataclass
from functools import cached_property
from typing import Any, Literal

from phasetrace.data.seeding import seed_of
from phasetrace.errors import InputError
from phasetrace.models.tokenization.detokenizer import StopStrings
from phasetrace.settings import Count, Seed, ValidatedSettings
from phasetrace.tasks.fingerprint import describe_task
from phasetrace.tasks.problem import Problem, graded

_FROM_AN_ENDLESS_TASK = 10_000


@dataclass(eq=False)
class Handover(ValidatedSettings):
    task: Any
    _: KW_ONLY
    size: Count | None = None
    reward: Literal["answer", "trace"] = "answer"
    seed: Seed = 0

    def __post_init__(self) -> None:
        super().__post_init__()
        describe_task(self.task, training=False)

    @cached_property
    def _training(self) -> list[Problem]:
        # Not the stream that supervised training reads with this seed, whose answers the model may have seen.
        seed = seed_of("rollouts", self.seed)
        # A task of questions learns its size when it first reads them.
        graded(self.task, self.task.training_problems(0, 1, seed)[0], "", finished=True)
        problems: list[Problem] = self.task.training_problems(
            0, self.size or self.task.train_size or _FROM_AN_ENDLESS_TASK, seed
        )
        return problems

    def _problems(self, split: str) -> list[Problem]:
        problems: list[Problem] = self._training if split == "train" else self.task.test_problems
        return problems

    def _named(self, split: str) -> list[tuple[str, Problem]]:
        """A name holds a hash of its prompt, so that a row can never be graded by another problem's answer."""
        return [(f"{split}-{at}-{_mark(one)}", one) for at, one in enumerate(self._problems(split))]

    def _problem(self, name: Any) -> Problem:
        split, place, mark = [*str(name).split("-"), "", ""][:3]
        problems = self._problems(split)
        if not (place.isdecimal() and int(place) < len(problems) and _mark(problems[int(place)]) == mark):
            raise InputError(
                f"The row {name!r:.60} is not one of this task's. Make the rows and the reward with the same task, "
                "size and seed."
            )
        return problems[int(place)]

    def _score(self, problem: Problem, completion: str, finished: bool, opening: str = "") -> float:
        end = StopStrings(self.task._stops(problem), after_reasoning=True).start_in(completion, opening)
        grade = graded(self.task, problem, opening + completion[:end], finished or end is not None)._strictly()
        return float(grade.correct if self.reward == "answer" else grade.trace_correct)


def _mark(problem: Problem) -> str:
    return f"{seed_of(problem.prompt, str(problem.answer)):016x}"[-8:]
