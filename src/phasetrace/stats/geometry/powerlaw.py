"""Alpha-ReQ: the slope of a spectrum on log-log axes."""

from dataclasses import dataclass

import numpy as np

from phasetrace.errors import InputError
from phasetrace.stats.geometry.conventions import Floats

Window = tuple[int, int]
MIN_RANKS = 3


@dataclass(frozen=True)
class PowerLaw:
    """ln λᵢ ≈ intercept - alpha ln i, over the ranks of `window` (from 1, both ends included)."""

    alpha: float
    intercept: float
    r2: float
    window: Window


def fitting_window(usual: Window, size: int) -> Window:
    """`usual` if a spectrum of `size` eigenvalues reaches past it, else the same proportions within its top 75%."""
    first, last = usual
    if size > last:
        return usual
    end = size * 3 // 4
    return max(1, round(end * first / last)), end


def check_window(window: Window) -> None:
    if window[0] < 1 or window[1] - window[0] + 1 < MIN_RANKS:
        raise InputError(
            f"Alpha cannot be fitted over ranks {window[0]} to {window[1]}: "
            f"the window starts at 1 or later and holds at least {MIN_RANKS} ranks."
        )


def fit_power_law(eigenvalues: Floats, window: Window) -> PowerLaw:
    """Least squares with each squared residual weighted 1/i. R² has the same weights."""
    ranks = np.arange(window[0], window[1] + 1)
    weights = (1 / ranks) / (1 / ranks).sum()
    x, y = -np.log(ranks), np.log(eigenvalues[ranks - 1])
    dx, dy = x - weights @ x, y - weights @ y
    alpha = float(weights @ (dx * dy) / (weights @ dx**2))
    spread = weights @ dy**2
    r2 = 1 - weights @ (dy - alpha * dx) ** 2 / spread if spread > 1e-24 else 1.0
    return PowerLaw(alpha, float(weights @ (y - alpha * x)), float(r2), window)
