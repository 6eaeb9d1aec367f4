"""The metrics that depend on a spectrum's eigenvalues alone.

To add one, write a function and list it in `SPECTRUM_METRICS`. New measurements store it, and stored runs gain it from
their eigenvalues when they are read. RankMe and alpha are not in the table, since they depend on a convention and have
intervals.
"""

import math
from collections.abc import Callable, Collection
from typing import NamedTuple

import numpy as np

from phasetrace.stats.arrays import Floats
from phasetrace.stats.geometry.conventions import CONVENTIONS

# How many of the largest eigenvalues the tail leaves out.
HEAD = 10
# Eigenvalues below this share of the largest are rounding error in float32 features.
ZERO_SHARE = 1e-12


class SpectrumMetric(NamedTuple):
    """One line of the table of metrics.

    Attributes:
        title: The metric's name in the report.
        compute: A function of the eigenvalues, which are float64, not negative and largest first. It returns None or
            NaN where the metric is undefined.
    """

    title: str
    compute: Callable[[Floats], float | None]


def top_share(eigenvalues: Floats) -> float:
    """Return the share of the variance that lies along the first direction: λ₁ / Σλ."""
    return float(eigenvalues[0] / eigenvalues.sum())


def participation_ratio(eigenvalues: Floats) -> float:
    """Return (Σλ)² / Σλ², an effective rank that weighs the largest eigenvalues more than RankMe does."""
    return float(1 / ((eigenvalues / eigenvalues.sum()) ** 2).sum())


def tail_rankme(eigenvalues: Floats, head: int = HEAD) -> float | None:
    """Return RankMe without the `head` largest eigenvalues, or None if no variance is left without them."""
    if not 0 <= head < len(eigenvalues) or eigenvalues[head] <= ZERO_SHARE * eigenvalues[0]:
        return None
    return float(np.exp(CONVENTIONS["default"].entropy(eigenvalues[head:])))


# By the `metric` of their rows, in the order of those rows.
SPECTRUM_METRICS = {
    "top_share": SpectrumMetric("Top share", top_share),
    "participation_ratio": SpectrumMetric("Participation", participation_ratio),
    "tail_rankme": SpectrumMetric("Tail RankMe", tail_rankme),
}


def compute_metrics(eigenvalues: Floats, skip: Collection[str] = ()) -> dict[str, float]:
    """Return by name each metric of the table that is not in `skip` and is defined for these eigenvalues."""
    # Each function gets a copy, so that one which works in place cannot change what the next one sees.
    values = {name: metric.compute(eigenvalues.copy()) for name, metric in SPECTRUM_METRICS.items() if name not in skip}
    return {name: float(value) for name, value in values.items() if value is not None and math.isfinite(value)}
