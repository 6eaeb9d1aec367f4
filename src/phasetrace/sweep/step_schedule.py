"""The steps at which a training is saved or measured."""

import re
from collections.abc import Iterable, Sequence
from numbers import Integral
from typing import Any

from phasetrace.errors import InputError

MOST_MILESTONES = 10_000


def scheduled_steps(spacing: int | str | Sequence[int], steps: int, name: str) -> frozenset[int]:
    """Every N steps, `linear:N`, `log:N`, or a list. Step 0 and the last are always among them."""
    if not isinstance(spacing, str):
        listed = isinstance(spacing, Iterable)
        values: list[Any] = list(spacing) if isinstance(spacing, Iterable) else [spacing]
        if not all(isinstance(value, Integral) and int(value) >= (not listed) for value in values):
            raise InputError(f'{name} is a whole number of steps, "linear:N", "log:N" or a list; not {spacing!r:.60}.')
        spacing = [int(value) for value in values] if listed else int(values[0])
    if isinstance(spacing, str):
        if not (match := re.fullmatch(r"(linear|log):([1-9]\d{0,8})", spacing.replace(" ", "").lower())):
            raise InputError(
                f'{name} is a number of steps, "linear:N", "log:N" or a list of steps; not {spacing!r:.60}.'
            )
        count = min(int(match[2]), steps)
    else:
        count = steps // spacing if isinstance(spacing, int) else len(spacing)
    if count > MOST_MILESTONES:
        raise InputError(f"{name} gives {count:,} steps, and the limit is {MOST_MILESTONES:,}.")
    if isinstance(spacing, int):
        chosen = list(range(0, steps, spacing))
    elif not isinstance(spacing, str):
        chosen = [step for step in spacing if step <= steps]
    elif "log" in spacing.lower():
        chosen = [1] * (count > 1)
        # Spaced anew after each, since the first few would otherwise round to one step.
        for left in range(count - 1, 1, -1):
            chosen.append(max(chosen[-1] + 1, round(chosen[-1] * (steps / chosen[-1]) ** (1 / left))))
    else:
        chosen = [round(steps * at / count) for at in range(count)]
    return frozenset([0, *chosen, steps])
