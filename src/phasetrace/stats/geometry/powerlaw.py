"""Fit alpha-ReQ, the slope at which a spectrum falls on log-log axes."""

from dataclasses import dataclass

import numpy as np

from phasetrace.errors import InputError
from phasetrace.stats.arrays import Floats

# The first and the last rank of a fit, counted from 1.
Window = tuple[int, int]
MIN_RANKS = 3


@dataclass(frozen=True)
class PowerLaw:
    """The line ln λᵢ ≈ intercept - alpha ln i, fitted to a spectrum's eigenvalues λ.

    Attributes:
        alpha: The exponent. The larger it is, the faster the eigenvalues fall.
        intercept: The line's ln λ at rank 1.
        r2: The fit's weighted R².
        window: The first and the last rank that were fitted, counted from 1.
    """

    alpha: float
    intercept: float
    r2: float
    window: Window


def fitting_window(usual: Window, size: int) -> Window:
    """Return the ranks over which to fit a spectrum of `size` eigenvalues.

    They are the `usual` ones if the spectrum reaches past those, and otherwise the same proportions of its top 75%.
    """
    first, last = usual
    if size > last:
        return usual
    end = size * 3 // 4
    return max(1, round(end * first / last)), end


def check_window(window: Window) -> None:
    """Raise an `InputError` if the window starts before rank 1 or is too short for a fit."""
    if window[0] < 1 or window[1] - window[0] + 1 < MIN_RANKS:
        raise InputError(
            f"Alpha cannot be fitted over ranks {window[0]} to {window[1]}: "
            f"the window starts at 1 or later and holds at least {MIN_RANKS} ranks."
        )


def fit_power_law(eigenvalues: Floats, window: Window) -> PowerLaw:
    """Fit a power law by least squares, with the squared residual at rank i weighted 1/i, in R² too."""
    ranks = np.arange(window[0], window[1] + 1)
    weights = (1 / ranks) / (1 / ranks).sum()
    x, y = -np.log(ranks), np.log(eigenvalues[ranks - 1])
    dx, dy = x - weights @ x, y - weights @ y
    alpha = float(weights @ (dx * dy) / (weights @ dx**2))
    variance = weights @ dy**2
    r2 = 1 - weights @ (dy - alpha * dx) ** 2 / variance if variance > 1e-24 else 1.0
    return PowerLaw(alpha, float(weights @ (y - alpha * x)), float(r2), window)
