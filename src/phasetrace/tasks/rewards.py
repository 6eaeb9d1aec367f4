"""Rewards for sampled completions: a task's grades, users' functions with TRL's signature, and a length penalty."""

import asyncio
import inspect
import math
import traceback
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from types import SimpleNamespace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from phasetrace.errors import InputError, PhasetraceError, first_line
from phasetrace.tasks.code_fingerprint import code_fingerprint
from phasetrace.tasks.problem import Grade, Problem, graded
from phasetrace.tasks.task import Task

Reward = str | Callable[..., Any]
BUILT_IN = ("answer", "trace")


@dataclass
class Scored:
    """`rewards` is NaN where no function gave one. `grades` is empty unless the task's own grading is a reward."""

    rewards: NDArray[np.float64]
    grades: list[Grade]
    logged: dict[str, float] = field(default_factory=dict)


class Rewards:
    def __init__(self, task: Task, rewards: Reward | Sequence[Reward], weights: Sequence[float] | None) -> None:
        self._task = task
        self._parts: list[Any] = list(rewards) if isinstance(rewards, list | tuple) else [rewards]
        self._weights = [1.0] * len(self._parts) if weights is None else list(weights)
        if not self._parts or not all(callable(part) or part in BUILT_IN for part in self._parts):
            raise InputError(f"A reward is answer, trace, a function, or a list of those; not {rewards!r:.80}.")
        if len(self._weights) != len(self._parts):
            raise InputError(f"There are {len(self._parts)} rewards but {len(self._weights)} reward_weights.")
        self._graded = any(isinstance(part, str) for part in self._parts)
        if self._graded:
            graded(task, task.training_problems(0, 1)[0], "", finished=True)

    def names(self) -> list[str]:
        return [_name(part) for part in self._parts]

    def code(self) -> str | None:
        """Changes when the code of a reward function or of the user's task does."""
        return code_fingerprint(type(self._task), *filter(callable, self._parts))

    def __call__(self, problems: Sequence[Problem], completions: Sequence[Any], step: int, steps: int) -> Scored:
        """Each completion is a text with `ids` and `finished`, and belongs to the problem at the same place."""
        pairs = list(zip(problems, completions, strict=True))
        grades = (
            [graded(self._task, problem, text, text.finished)._strictly() for problem, text in pairs]
            if self._graded
            else []
        )
        scored = Scored(np.empty(0), grades)
        columns = []
        for part in self._parts:
            if isinstance(part, str):
                columns.append([float(one.correct if part == "answer" else one.trace_correct) for one in grades])
            else:
                state = SimpleNamespace(global_step=step, max_steps=steps)
                columns.append(_called(part, {**_keywords(pairs, scored.logged), "trainer_state": state}))
        table = np.array(columns)
        for name, values in zip(self.names(), table, strict=True):
            if len(table) > 1 and not np.isnan(values).all():
                scored.logged[f"reward_{name}"] = float(np.nanmean(values))
        total = np.nansum(table * np.array(self._weights)[:, None], axis=0)
        scored.rewards = np.where(np.isnan(table).all(axis=0), np.nan, total)
        return scored


def _name(part: Any) -> str:
    part = getattr(part, "func", part)
    return part if isinstance(part, str) else getattr(part, "__name__", type(part).__name__)


def _keywords(pairs: list[tuple[Problem, Any]], logged: dict[str, float]) -> dict[str, Any]:
    rows = [({} if one.answer is None else {"answer": one.answer}) | dict(one.columns) for one, _ in pairs]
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


def _called(function: Callable[..., Any], keywords: dict[str, Any]) -> list[float]:
    name, count = _name(function), len(keywords["prompts"])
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
        place = traceback.extract_tb(error.__traceback__)[-1]
        where = "" if place.filename == __file__ else f" ({place.filename}, line {place.lineno})"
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
