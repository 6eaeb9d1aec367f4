"""Rewards for RL rollouts: a task's own grades, and users' functions with TRL's signature."""

import asyncio
import inspect
import math
import traceback
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from phasetrace.errors import InputError, PhasetraceError, first_line
from phasetrace.tasks.problem import Grade, Problem, grade_completion
from phasetrace.tasks.task import Task
from phasetrace.user_code.fingerprint import code_fingerprint

Reward = str | Callable[..., Any]
BUILT_IN = ("answer", "trace")


@dataclass
class BatchRewards:
    """The rewards of a batch of completions.

    Attributes:
        rewards: Each completion's weighted sum of rewards, or NaN where no function gave one.
        grades: Each completion's grade. It is empty unless the task's own grading is one of the rewards.
        logged: Values for the training's log: the mean of each of several rewards, and what functions logged.
    """

    rewards: NDArray[np.float64]
    grades: list[Grade]
    logged: dict[str, float]


class Rewards:
    """A weighted sum of rewards, each of which is `answer`, `trace` or a user's function. Call it on a batch."""

    def __init__(self, task: Task, rewards: Reward | Sequence[Reward], weights: Sequence[float] | None) -> None:
        self._task = task
        self._parts: list[Any] = list(rewards) if isinstance(rewards, list | tuple) else [rewards]
        self._weights = [1.0] * len(self._parts) if weights is None else list(weights)
        if not self._parts or not all(callable(part) or part in BUILT_IN for part in self._parts):
            raise InputError(f"A reward is answer, trace, a function, or a list of those; not {rewards!r:.80}.")
        if len(self._weights) != len(self._parts):
            raise InputError(f"There are {len(self._parts)} rewards but {len(self._weights)} reward_weights.")
        self._uses_grades = any(isinstance(part, str) for part in self._parts)
        if self._uses_grades:
            grade_completion(task, task.training_problems(0, 1)[0], "", finished=True)

    def names(self) -> list[str]:
        """Return each reward's name, for logs and for the record of the training."""
        return [_reward_name(part) for part in self._parts]

    def code(self) -> str | None:
        """Return a fingerprint that changes when the code of a reward function, or of the user's task, does."""
        return code_fingerprint(type(self._task), *filter(callable, self._parts))

    def __call__(self, problems: Sequence[Problem], completions: Sequence[Any], step: int, steps: int) -> BatchRewards:
        """Score each completion as an answer to the problem at the same index, at `step` of a training's `steps`.

        A completion is a string that also has `ids` and `finished`.
        """
        pairs = list(zip(problems, completions, strict=True))
        to_grade = pairs if self._uses_grades else []
        grades = [grade_completion(self._task, problem, text, text.finished).for_reward() for problem, text in to_grade]
        rows, logged = [], dict[str, float]()
        for part in self._parts:
            if isinstance(part, str):
                rows.append([float(grade.correct if part == "answer" else grade.trace_correct) for grade in grades])
            else:
                state = SimpleNamespace(global_step=step, max_steps=steps)
                rows.append(_call_reward(part, {**_reward_keywords(pairs, logged), "trainer_state": state}))
        table = np.array(rows)
        for name, values in zip(self.names(), table, strict=True):
            if len(table) > 1 and not np.isnan(values).all():
                logged[f"reward_{name}"] = float(np.nanmean(values))
        total = np.nansum(table * np.array(self._weights)[:, None], axis=0)
        return BatchRewards(np.where(np.isnan(table).all(axis=0), np.nan, total), grades, logged)


def _reward_name(part: Any) -> str:
    part = getattr(part, "func", part)
    return part if isinstance(part, str) else getattr(part, "__name__", type(part).__name__)


def _reward_keywords(pairs: list[tuple[Problem, Any]], logged: dict[str, float]) -> dict[str, Any]:
    """Return the keywords that TRL gives a reward function. What it passes to `log_metric` goes into `logged`."""
    rows = [({} if asked.answer is None else {"answer": asked.answer}) | dict(asked.columns) for asked, _ in pairs]
    return {
        **{name: [row.get(name) for row in rows] for name in {name for row in rows for name in row}},
        "prompts": [problem.prompt for problem, _ in pairs],
        "completions": [
            str(text) if isinstance(problem.prompt, str) else [{"role": "assistant", "content": str(text)}]
            for problem, text in pairs
        ],
        "completion_ids": [list(text.ids) for _, text in pairs],
        "log_metric": lambda name, value: logged.update({str(name): float(value)}),
        # TRL's adds a column to its table of completions. A run has no such table.
        "log_extra": lambda name, values: None,
    }


def _call_reward(function: Callable[..., Any], keywords: dict[str, Any]) -> list[float]:
    """Call a reward function with those keywords that it takes, and return its rewards with NaN for None."""
    name, count = _reward_name(function), len(keywords["prompts"])
    parameters = inspect.signature(function).parameters
    if not any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values()):
        keywords = {key: value for key, value in keywords.items() if key in parameters}
    try:
        returned = function(**keywords)
        if inspect.iscoroutine(returned):
            # In a thread, because a notebook's own event loop is already running in this one.
            with ThreadPoolExecutor(1) as pool:
                returned = pool.submit(asyncio.run, returned).result()
    except Exception as error:
        frame = traceback.extract_tb(error.__traceback__)[-1]
        where = "" if frame.filename == __file__ else f" ({frame.filename}, line {frame.lineno})"
        raise PhasetraceError(
            f"The reward function {name} raised {type(error).__name__}: {first_line(error)}{where}. "
            "Mend it, or return None for what it cannot score."
        ) from error
    try:
        values = [math.nan if value is None else float(value) for value in returned]
    except (TypeError, ValueError):
        values = []
    if len(values) != count or any(map(math.isinf, values)) or isinstance(returned, str | dict):
        raise InputError(
            f"The reward function {name} must return a finite number or None for each of the {count} completions, "
            f"not {returned!r:.80}."
        )
    return values
