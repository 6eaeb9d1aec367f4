"""The options that say how to read and score a source of rollouts."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

from phasetrace.settings import ValidatedSettings


@dataclass(kw_only=True)
class RolloutOptions(ValidatedSettings):
    """How to read and score rollouts.

    Attributes:
        task: The grader: `math-answer`, `short-answer` or `multiple-choice`. By default the answers decide.
        columns: The source's own names for columns, as in `{"completion": "text"}`.
        score_by: Whether the `file`'s own scores or the `grader` decide what is right. By default the command does.
        right_from: The least stored score that counts as right. By default the scores must make that plain.
        answers: A file of reference answers, for rollouts that have none. It shares a column of ids or questions.
    """

    task: str | None = None
    columns: Mapping[str, str] | None = None
    score_by: Literal["file", "grader"] | None = None
    right_from: float | None = None
    answers: Any = None
