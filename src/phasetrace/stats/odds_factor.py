"""Fit the one factor by which a training multiplied every problem's odds, from counts of right samples on both sides.

Raw counts regress to the mean, so the chances are latent, with whatever distribution fits best (Kiefer and Wolfowitz,
1956). Some problems are allowed to end at any chance at all, so that a few which are newly learned do not drag the
factor along.
"""

from functools import cache
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy import optimize
from scipy.special import expit, gammaln, log_expit

Array = NDArray[Any]

_WIDEST, _STEPS = 8.0, 150
# Half the 95% point of chi-squared with one degree of freedom.
_DROP = 1.92


class OddsFactor(NamedTuple):
    """Three values each: the estimate, and the bounds of its 95% profile-likelihood interval.

    Attributes:
        log_factor: The logarithm of the factor.
        gain: The gain in mean accuracy that the factor alone gives.
        noise: The standard error of the mean change that sampling gives, apart from the factor.
    """

    log_factor: tuple[float, float, float]
    gain: tuple[float, float, float]
    noise: float


def fit_odds_factor(drawn: Array, right: Array) -> OddsFactor:
    """Fit the factor to counts of shape (2, problems): before the training, and after it."""
    cells, problems = np.unique(np.vstack([drawn, right]), axis=1, return_counts=True)
    spacing = min(0.25, 2 / np.sqrt(drawn.max()))
    log_odds, shares = np.arange(-12, 12 + spacing, spacing), problems / problems.sum()
    before = _binomial(cells[0], cells[2], log_odds)

    @cache
    def fit(log_factor: float) -> tuple[float, float]:
        """Return the log-likelihood and the gain, after expectation-maximisation of all but the factor."""
        following, free = (
            before * _binomial(cells[1], cells[3], log_odds + log_factor),
            before / (cells[1, :, None] + 1),
        )
        weights, share_free = np.full(len(log_odds), 1 / len(log_odds)), 0.1
        for _ in range(_STEPS):
            each = shares / np.maximum((1 - share_free) * (following @ weights) + share_free * (free @ weights), 1e-300)
            of_free = share_free * (each @ free) * weights
            weights, share_free = (1 - share_free) * (each @ following) * weights + of_free, of_free.sum()
        return float(problems @ np.log(shares / each)), float(
            weights @ (expit(log_odds + log_factor) - expit(log_odds))
        )

    coarse = np.arange(-_WIDEST, _WIDEST + 1)
    start = max(coarse, key=lambda value: (round(fit(value)[0], 3), -abs(value)))
    near = (max(start - 1, -_WIDEST), min(start + 1, _WIDEST))
    best = optimize.minimize_scalar(lambda value: -fit(value)[0], bounds=near, options={"xatol": 0.01}).x
    best = best if fit(best)[0] > fit(start)[0] + 1e-3 else start

    def excess(value: float) -> float:
        return fit(value)[0] - fit(best)[0] + _DROP

    inside = [best, *(value for value in coarse if excess(value) > 0)]
    factors = [float(best)]
    for end, way in ((min(inside), -1), (max(inside), 1)):
        outside = [value for value in coarse[::way] if way * (value - end) > 0]
        factors.append(float(optimize.brentq(excess, end, outside[0], xtol=0.005) if outside else end))
    gains = [fit(value)[1] for value in factors]
    rates = right / drawn
    noise = np.sqrt((rates * (1 - rates) / np.maximum(1, drawn - 1)).sum()) / drawn.shape[1]
    return OddsFactor((factors[0], factors[1], factors[2]), (gains[0], min(gains), max(gains)), float(noise))


def _binomial(drawn: Array, right: Array, log_odds: Array) -> Array:
    ways = gammaln(drawn + 1) - gammaln(right + 1) - gammaln(drawn - right + 1)
    return np.asarray(
        np.exp(ways[:, None] + np.outer(right, log_expit(log_odds)) + np.outer(drawn - right, log_expit(-log_odds)))
    )
