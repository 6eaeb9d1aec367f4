"""Turning a task's problems into examples for supervised training, with short, partial and long answers mixed."""

import random
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from phasetrace.data.seeded_random import seed_of
from phasetrace.data.training_rows import Example
from phasetrace.errors import InputError
from phasetrace.grading.final_answer import ANSWER_MARKER
from phasetrace.settings import Share, ValidatedSettings
from phasetrace.tasks.flawed_demonstrations import Flaws, SlipMixin
from phasetrace.tasks.problem import FORMATS, Problem, grade_completion, require_demonstration


class DemonstrationsMixin(SlipMixin):
    """Gives every `Task` its method `demonstrations`."""

    def demonstrations(
        self,
        p_long: float = 1.0,
        p_partial: float = 0.0,
        *,
        slips: float = 0.0,
        carried_slips: float = 0.0,
        mismatched: float = 0.0,
        other_task: Any = None,
    ) -> "Demonstrations":
        """Pair each training problem with a worked answer, as data for `NTP`, `SFT` or `Loss`.

        Args:
            p_long: The chance that an answer is the problem's long demonstration.
            p_partial: The chance that it is the partial one. All others are short.
            slips: The share of the long ones that have one wrong step, and are otherwise right.
            carried_slips: The share of the long ones that go on from a wrong step, to a wrong answer.
            mismatched: The share of the long ones that are replaced by a problem of `other_task` with its long answer.
            other_task: The `Task` that those come from.

        Returns:
            The demonstrations, which are drawn as training asks for them.
        """
        return Demonstrations(self, p_long, p_partial, Flaws(slips, carried_slips, mismatched, other_task))


@dataclass(eq=False)
class Demonstrations(ValidatedSettings):
    """A task's problems, each with one worked answer in a format chosen at random. `Task.demonstrations` makes it."""

    task: Any
    p_long: Share
    p_partial: Share
    flawed: Flaws

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.p_long + self.p_partial > 1 + 1e-9:
            raise InputError(f"p_long and p_partial add up to {self.p_long + self.p_partial:g}, which is over 1.")
        chances = {"long": self.p_long, "partial": self.p_partial, "short": 1 - self.p_long - self.p_partial}
        for problem in self.task.training_problems(0, 16):
            for format in (name for name, chance in chances.items() if chance > 1e-9):
                text = require_demonstration(problem, format)
                if problem.answer is not None and not grade_completion(self.task, problem, text, finished=True).correct:
                    raise InputError(
                        f"The task grades its own {format} demonstration {text[-80:]!r} as wrong. End it with "
                        f"`{ANSWER_MARKER} answer`, or override final_answer."
                    )
        self.flawed.check(self.task, self.p_long)
        self.other_task = self.flawed.other_task

    def flaws(self) -> dict[str, float]:
        """Return the share of each flaw that is in use, by its keyword."""
        return self.flawed.shares()

    def examples(self, start: int, count: int, seed: int, chat: bool = False) -> list[Example]:
        """Return `count` training examples from position `start` of the seed's stream. `chat` is for chat models."""
        examples = []
        for position, problem in enumerate(self.task.training_problems(start, count, seed), start):
            # In a fixed set, a problem keeps its demonstration from one epoch to the next.
            key = (seed, position) if self.task.train_size is None else (self.task.seed, problem.prompt)
            examples.append(self._example(problem, key, chat))
        return examples

    def held_out(self, chat: bool = False) -> list[Example]:
        """Return the task's test problems as examples, in the same mixture of formats."""
        return [self._example(problem, ("test", index), chat) for index, problem in enumerate(self.task.test_problems)]

    def _example(self, problem: Problem, key: tuple[Any, ...], chat: bool) -> Example:
        """Give a problem the demonstration that the hash of `key` chooses."""
        roll = seed_of("format", *key) / 2**63
        format = "long" if roll < self.p_long else "partial" if roll < self.p_long + self.p_partial else "short"
        task, text = self.task, require_demonstration(problem, format)
        if format == "long" and self.flaws():
            flawed = self.flawed.draw(task, problem, random.Random(seed_of("flaw", *key)))
            task, problem, text = flawed or (task, problem, text)
        return example_for(task, problem.with_chat_prompt() if chat else problem, text)


def example_for(task: Any, problem: Problem, completion: str) -> Example:
    """Join a problem and an answer into an example: as the assistant's turn, or after the task's separator."""
    if not isinstance(problem.prompt, str):
        answer, options = [{"role": "assistant", "content": completion}], problem.chat_template_options
        return Example(problem.prompt, answer, tools=options.pop("tools", None), template_kwargs=options or None)
    is_spaced = problem.prompt[-1:].isspace() or completion[:1].isspace()
    return Example(problem.prompt, completion if is_spaced else task.separator + completion)


def every_demonstration(task: Any, problems: Sequence[Problem]) -> list[Example]:
    """Return an example for each of these problems in each format that it has."""
    pairs = [(problem, problem.demonstration(format)) for problem in problems for format in FORMATS]
    return [example_for(task, problem, text) for problem, text in pairs if text is not None]
