"""What `ForTRL` and `ForVerl` share: a task's problems as rows with ids, and its grades as rewards."""

from dataclasses import KW_ONLY, dataclass
from functools import cached_property
from typing import Any, Literal

from phasetrace.data.seeded_random import seed_of
from phasetrace.errors import InputError
from phasetrace.models.tokenization.detokenizer import StopStrings
from phasetrace.settings import Count, Seed, ValidatedSettings
from phasetrace.tasks.problem import Problem, grade_completion
from phasetrace.tasks.stored_tasks import describe_task

_ROWS_OF_AN_ENDLESS_TASK = 10_000


@dataclass(eq=False)
class TaskAdapter(ValidatedSettings):
    """The base of the classes that give a task to another RL library. `ForTRL` explains the settings."""

    task: Any
    _: KW_ONLY
    size: Count | None = None
    reward: Literal["answer", "trace"] = "answer"
    seed: Seed = 0

    def __post_init__(self) -> None:
        super().__post_init__()
        # This refuses anything that is not a working task.
        describe_task(self.task, training=False)

    @cached_property
    def _training_problems(self) -> Any:
        # Not the stream that supervised training reads with this seed, whose answers the model may have seen.
        seed = seed_of("rollouts", self.seed)
        # A task of questions learns its size when it first reads them.
        grade_completion(self.task, self.task.training_problems(0, 1, seed)[0], "", finished=True)
        return self.task.training_problems(0, self.size or self.task.train_size or _ROWS_OF_AN_ENDLESS_TASK, seed)

    def _problems(self, split: str) -> Any:
        return self._training_problems if split == "train" else self.task.test_problems

    def _problems_by_id(self, split: str) -> dict[str, Problem]:
        """Return a split's problems. Each id holds a checksum, so that no row is graded by another problem's answer."""
        return {f"{split}-{index}-{_checksum(problem)}": problem for index, problem in enumerate(self._problems(split))}

    def _find_problem(self, row_id: Any) -> Problem:
        split, index, checksum = [*str(row_id).split("-"), "", ""][:3]
        problems: list[Problem] = self._problems(split)
        if not (index.isdecimal() and int(index) < len(problems) and _checksum(problems[int(index)]) == checksum):
            raise InputError(
                f"The row {row_id!r:.60} is not one of this task's. Make the rows and the reward with the same task, "
                "size and seed."
            )
        return problems[int(index)]

    def _reward_for(self, problem: Problem, completion: str, finished: bool, opening: str = "") -> float:
        """Grade a completion up to the task's first stop string. `opening` is a reasoning tag from its prompt."""
        end = StopStrings(self.task.stop_strings_for(problem), after_reasoning=True).find_in(completion, opening)
        grade = grade_completion(
            self.task, problem, opening + completion[:end], finished or end is not None
        ).for_reward()
        return float(grade.correct if self.reward == "answer" else grade.trace_correct)


def _checksum(problem: Problem) -> str:
    return f"{seed_of(problem.prompt, str(problem.answer)):016x}"[-8:]
