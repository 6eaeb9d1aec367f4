"""The records that every reader of logs and results returns."""

import math
from pathlib import Path
from typing import Any, NamedTuple

from phasetrace.data.step_names import model_and_step, stage_and_step
from phasetrace.errors import InputError


class NotALogError(InputError):
    """A file can be read, but holds no scores over training. In a folder, such a file is skipped."""


class Score(NamedTuple):
    """One value that another tool logged or computed.

    Attributes:
        run: The training that it is about. The name may be a path, of which only the end is shown.
        metric: The value's name, such as `train/loss` or `acc`.
        task: The benchmark or split that it was taken on, if the source names one.
        stage: The stage that the user says it belongs to.
        low: With `high`, the bounds of its 95% interval.
        n: The number of examples behind it.
        setup: The settings under which it cannot be compared with the same task's other values, such as `5-shot`.
    """

    run: str
    metric: str
    value: float
    step: float | None = None
    tokens: float | None = None
    task: str | None = None
    stage: str | None = None
    low: float | None = None
    high: float | None = None
    n: int | None = None
    setup: str | None = None


class ScoreFile(NamedTuple):
    """The scores of one source, in the order in which they were logged.

    Attributes:
        time: When they were logged, if the source says so.
        part: What tells them from other scores that the same path has held, such as the step of an evaluation.
        order: For results with no step, their place among those that a run has imported, from 1.
    """

    source: str
    scores: list[Score]
    time: float = 0.0
    part: str = ""
    order: int = 0


def is_finite(value: Any) -> bool:
    """Return whether a value is a number other than NaN or infinity. True and False are not numbers here."""
    return type(value) in (int, float) and abs(value) < 1e308 and math.isfinite(value)


def interval(value: float, standard_error: Any) -> dict[str, Any]:
    """Return `low` and `high` by the normal approximation, or nothing if the standard error is missing or zero."""
    if not (is_finite(standard_error) and standard_error > 0):
        return {}
    return {"low": value - 1.96 * standard_error, "high": value + 1.96 * standard_error}


def evaluated_checkpoint(model: str, path: Path) -> tuple[str, int | None]:
    """Return the run and the step of an evaluation: from the model's name, or else the file's or its folders'."""
    run, step = model_and_step(model)
    if step is not None:
        return run or str(path.resolve().parent), step
    # A folder that is only a number is more often a seed or a job than a step.
    names = [name for name in (path.name.partition(".json")[0], *path.resolve().parts[-2:-4:-1]) if not name.isdigit()]
    steps = (stage_and_step(name.rpartition("__")[2])[1] for name in names)
    return model or str(path.resolve().parent), next((step for step in steps if step is not None), None)
