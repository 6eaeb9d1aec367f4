"""The lines of a recipe's figures, each of which sums up the curves of several seeds."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from phasetrace.recipes.framework.curves import RunCurves
from phasetrace.runs.claims import Line

LINES_CAPTION = "Lines are medians over seeds, and bands span them."
DOTS_CAPTION = "Dots are medians over seeds, and bands span them."
# For the recipes that may have only one seed.
ANY_SEEDS_CAPTION = "With several seeds, lines are medians and bands span them."


def median_line(name: str, x: Iterable[float], curves: Any, *, guide: bool = False, dots: bool = False) -> Line:
    """Return the median of several curves as a line, in a band from the lowest of them to the highest.

    `curves` has the shape (seeds, points), or (points,) for a line with no band. Points at which every curve is NaN
    are left out. A `guide` is dashed, and `dots` marks each point.
    """
    table, positions = np.atleast_2d(np.asarray(curves, float)), np.array(list(x), float)
    known = np.isfinite(table).any(axis=0)
    if not known.any():
        return Line(name, [], [])
    median, low, high = np.nanquantile(table[:, known], [0.5, 0, 1], axis=0).tolist()
    low, high = (low, high) if len(table) > 1 else (None, None)
    return Line(name, positions[known].tolist(), median, low, high, guide, dots)


def runs_line(name: str, runs: Sequence[RunCurves], *key: str, x: str = "sequences", **style: bool) -> Line:
    """Return the median line of one curve over the seeds' runs, against their `sequences`, `steps` or `tokens`.

    `key` is the arguments of `RunCurves.curve`, and `style` the keywords of `median_line`.
    """
    return median_line(name, getattr(runs[0], x), [run.curve(*key) for run in runs], **style)
