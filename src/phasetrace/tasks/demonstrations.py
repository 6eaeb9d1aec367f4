"""A task's problems as examples to train on, in a mixture of formats."""

import random
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from phasetrace.data.row_shapes import Example
from phasetrace.data.seeding import seed_of
from phasetrace.errors import InputError
from phasetrace.settings import Share, ValidatedSettings
from phasetrace.tasks.problem import FORMATS, MARKER, Problem, graded

_PATIENCE = 1000


@dataclass(eq=False)
class Demonstrations(ValidatedSettings):
    """A task's training problems, each with one demonstration."""

    task: Any
    p_long: Share
    p_partial: Share
    slips: Share = 0.0
    carried_slips: Share = 0.0
    mismatched: Share = 0.0
    other_task: Any = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.p_long + self.p_partial > 1 + 1e-9:
            raise InputError(f"p_long and p_partial add up to {self.p_long + self.p_partial:g}, which is over 1.")
        chances = {"long": self.p_long, "partial": self.p_partial, "short": 1 - self.p_long - self.p_partial}
        for problem in self.task.training_problems(0, 16):
            for format in (name for name, chance in chances.items() if chance > 1e-9):
                text = self._shown(problem, format)
                if problem.answer is not None and not graded(self.task, problem, text, finished=True).correct:
                    raise InputError(
                        f"The task grades its own {format} demonstration {text[-80:]!r} as wrong. End it with "
                        f"`{MARKER} answer`, or override final_answer."
                    )
        if (flawed := self.slips + self.carried_slips + self.mismatched) > 1 + 1e-9:
            raise InputError(f"slips, carried_slips and mismatched add up to {flawed:g}, which is over 1.")
        if bool(self.mismatched) != hasattr(self.other_task, "training_problems"):
            raise InputError(
                "A share that is mismatched needs an other_task, which is a Task, and that needs the share."
            )
        if flawed and not self.p_long:
            raise InputError("slips, carried_slips and mismatched are shares of the long demonstrations. Raise p_long.")
        for carried in [False] * bool(self.slips) + [True] * bool(self.carried_slips):
            problems = self.task.training_problems(0, 16)
            if all(self.task.with_slip(one, random.Random(0), carried) == one.long for one in problems):
                raise InputError("The task's long demonstrations have no digit to get wrong. Override its with_slip.")
        if self.mismatched:
            self.other_task.demonstrations()

    def flaws(self) -> dict[str, float]:
        """Only those in use, so that a training stored without them keeps its identity."""
        return {name: share for name in ("slips", "carried_slips", "mismatched") if (share := getattr(self, name))}

    def examples(self, start: int, count: int, seed: int, chat: bool = False) -> list[Example]:
        problems = self.task.training_problems(start, count, seed)
        # In a fixed set, a problem keeps its demonstration from one epoch to the next.
        fixed = self.task.train_size is not None
        keys = [(self.task.seed, one.prompt) if fixed else (seed, at) for at, one in enumerate(problems, start)]
        return [self._example(problem, key, chat) for problem, key in zip(problems, keys, strict=True)]

    def held_out(self, chat: bool = False) -> list[Example]:
        return [self._example(problem, ("test", at), chat) for at, problem in enumerate(self.task.test_problems)]

    def _example(self, problem: Problem, key: tuple[Any, ...], chat: bool) -> Example:
        chance = seed_of("format", *key) / 2**63
        format = "long" if chance < self.p_long else "partial" if chance < self.p_long + self.p_partial else "short"
        text = self._shown(problem, format)
        if format == "long" and self.flaws():
            rng = random.Random(seed_of("flaw", *key))
            if (luck := rng.random()) < self.slips + self.carried_slips:
                text = self.task.with_slip(problem, rng, luck >= self.slips)
            elif luck < self.slips + self.carried_slips + self.mismatched:
                other = self._other_problem(rng)
                return example_for(self.other_task, other._in_chat() if chat else other, self._shown(other, "long"))
        return example_for(self.task, problem._in_chat() if chat else problem, text)

    def _other_problem(self, rng: random.Random) -> Problem:
        """It may have the very prompts of the task, whose test problems must stay unseen."""
        for _ in range(_PATIENCE):
            problem: Problem = self.other_task.training_problems(rng.randrange(self.other_task.train_size or 10**9), 1)[
                0
            ]
            if repr(problem.prompt) not in self.task._test_prompts:
                return problem
        raise InputError("The other task's problems are all test problems of this one.")

    def _shown(self, problem: Problem, format: str) -> str:
        if (text := problem.demonstration(format)) is None:
            mend = "Add one." if format == "short" else f"Add one, or set p_{format} to 0."
            raise InputError(f"The problem {problem.prompt!r:.80} has no {format} demonstration. {mend}")
        return text


def example_for(task: Any, problem: Problem, completion: str) -> Example:
    if not isinstance(problem.prompt, str):
        answer, options = [{"role": "assistant", "content": completion}], problem._options
        return Example(problem.prompt, answer, tools=options.pop("tools", None), template_kwargs=options or None)
    spaced = problem.prompt[-1:].isspace() or completion[:1].isspace()
    return Example(problem.prompt, completion if spaced else task.separator + completion)


def every_demonstration(task: Any, problems: Sequence[Problem]) -> list[Example]:
    shown = [(problem, problem.demonstration(format)) for problem in problems for format in FORMATS]
    return [example_for(task, problem, text) for problem, text in shown if text is not None]
