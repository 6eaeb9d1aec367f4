"""The steps at which a training is saved or measured."""

import re
from collections.abc import Iterable, Sequence
from numbers import Integral

from phasetrace.errors import InputError

MAX_SCHEDULED_STEPS = 10_000


def scheduled_steps(spacing: int | str | Sequence[int], steps: int, name: str) -> frozenset[int]:
    """Return the chosen steps of a training, which always include step 0 and the last.

    Args:
        spacing: A number of steps between them, a list of steps, or `"linear:N"` or `"log:N"` for N of them.
        steps: The length of the training.
        name: The name of the setting, for messages.
    """
    match = re.fullmatch(r"(linear|log):([1-9]\d{0,8})", str(spacing).replace(" ", "").lower())
    values = list(spacing) if isinstance(spacing, Iterable) and not isinstance(spacing, str) else None
    chosen: Iterable[int]
    if match:
        count = min(int(match[2]), steps)
        chosen = _log_steps(count, steps) if match[1] == "log" else (round(steps * n / count) for n in range(count))
    elif isinstance(spacing, Integral) and int(spacing) >= 1:
        count, chosen = steps // int(spacing), range(0, steps, int(spacing))
    elif values is not None and all(isinstance(value, Integral) and int(value) >= 0 for value in values):
        count, chosen = len(values), (int(value) for value in values if value <= steps)
    else:
        raise InputError(f'{name} is a number of steps, "linear:N", "log:N" or a list of steps; not {spacing!r:.60}.')
    if count > MAX_SCHEDULED_STEPS:
        raise InputError(f"{name} gives {count:,} steps, and the limit is {MAX_SCHEDULED_STEPS:,}.")
    return frozenset([0, *chosen, steps])


def _log_steps(count: int, steps: int) -> Iterable[int]:
    """Yield all but the last of `count` steps that are evenly spaced on a log axis from 1 to `steps`."""
    step = 1
    for remaining in range(count - 1, 0, -1):
        yield step
        # Spaced anew after each, since the first few would otherwise round to the same step.
        step = max(step + 1, round(step * (steps / step) ** (1 / remaining)))
