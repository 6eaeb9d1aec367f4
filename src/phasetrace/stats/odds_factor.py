"""Fit the one factor by which a training multiplied every problem's odds, from counts of right samples on both sides.

Given a problem's total of right samples, how they divide between the sides depends on the factor alone, and not on the
problem's unknown chance. So nothing regresses to the mean. The factor is fitted to the problems that were solved
before, which leaves the others as a test of it: each solved problem stands for so many unsolved ones of the same total,
as in Horvitz and Thompson's estimator.
"""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy.special import gammaln, logsumexp

Array = NDArray[Any]

_LOG_FACTORS = np.linspace(-8, 8, 401)
_RESAMPLES = 400


class OddsFactor(NamedTuple):
    """Each array has the estimate, and then its value in each resample of a Bayesian bootstrap of the problems.

    Attributes:
        log_factor: The logarithm of the factor.
        common: The gain in mean accuracy on the problems solved before, and what the factor should give on the others.
        rest: The gain on those others beyond that.
    """

    log_factor: Array
    common: Array
    rest: Array


def fit_odds_factor(drawn: Array, right: Array) -> OddsFactor:
    """Fit the factor to counts of shape (2, problems): before the training, and after it."""
    cells, problems = np.unique(np.vstack([drawn, right]).astype(int), axis=1, return_counts=True)
    generator, is_solved = np.random.default_rng(0), cells[2] > 0
    weights = np.vstack([problems, generator.gamma(problems, size=(_RESAMPLES, len(problems)))])
    weights /= weights.sum(axis=1, keepdims=True)
    gains = cells[3] / cells[1] - cells[2] / cells[0]
    likelihoods, stands_for = np.stack([_given_total(*cell) for cell in cells.T[is_solved]], axis=1)
    # The slight pull to no change settles the fit where every solved problem is always right.
    best = (weights[:, is_solved] @ likelihoods - 0.02 * _LOG_FACTORS**2 / problems.sum()).argmax(axis=1)
    expected = (weights[:, is_solved] * stands_for[:, best].T).sum(axis=1)
    if (gained := right[1][(right[0] == 0) & (right[1] > 0)]).size:
        # Half a problem like the gained ones but solved once before, since having seen none proves little.
        usual = np.median(drawn, axis=1).astype(int)
        like = _given_total(usual[0], usual[1], 1, int(np.median(gained)) - 1)[1]
        expected[1:] += generator.gamma(0.5, size=_RESAMPLES) / problems.sum() * like[best[1:]]
    expected = np.minimum(expected, weights[:, ~is_solved].sum(axis=1))
    on_solved, on_others = (weights[:, chosen] @ gains[chosen] for chosen in (is_solved, ~is_solved))
    return OddsFactor(_LOG_FACTORS[best], on_solved + expected, on_others - expected)


def _given_total(drawn_before: int, drawn_after: int, right_before: int, right_after: int) -> tuple[Array, Array]:
    """Return two things for each factor, about a problem that was solved before.

    They are the log-likelihood of its counts, and the gain that it implies among unsolved problems of the same total.
    """
    total = right_before + min(right_after, drawn_after)
    before = np.arange(max(0, total - drawn_after), min(drawn_before, total) + 1)
    ways = -sum(
        gammaln(count + 1) for count in (before, drawn_before - before, total - before, drawn_after - total + before)
    )
    terms = ways - np.outer(_LOG_FACTORS, before)
    solved = logsumexp(terms[:, before > 0], axis=1)
    implied = np.exp(terms[:, 0] - solved) * total / drawn_after if before[0] == 0 else np.zeros(len(_LOG_FACTORS))
    return terms[:, right_before - before[0]] - solved, implied
