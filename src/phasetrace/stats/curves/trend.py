"""Fit a curve's trend as straight segments that meet at knots, under correlated noise and with outliers set aside.

This is joinpoint regression by generalised least squares. Knots and outliers are chosen by marginal likelihood, with
the noise's size and correlation integrated out, so a wiggle that noise explains gets no knot.
"""

import numpy as np
from numpy.typing import NDArray
from scipy.ndimage import median_filter
from scipy.special import ndtr

from phasetrace.stats.arrays import Floats
from phasetrace.stats.curves import noise

# What a knot and an outlier cost in log-likelihood, beside the logarithm of the number of places for them.
_KNOT_COST, _OUTLIER_COST = 0.5, -1.0
# A curve that has bent is likely to bend again, so a knot's prior grows with the square of their number, up to this.
_CHEAPEST_KNOT = 5
# A bin's misfit equals the noise where the curve moves this much from bin to bin, and is at most this many times it.
_STEEP, _LOOSEST = 0.04, 3.0
_MIN_FOR_PAIRS = 50
# A curve often steepens towards an end, by up to this factor from one step to the next, but seldom turns there.
_CLEAR_STEP, STEEPENING = 0.1, 6.0
_MAX_TERMS = 30
# A step takes two knots and a dip three, and the first of them may gain nothing alone.
_PATIENCE = 4
MIN_FOR_OUTLIERS, _POINTS_PER_OUTLIER = 7, 12
# The logarithms of the squared errors at which the evidence is tabulated.
_LOG_ERRORS = np.linspace(-14, 12, 261)


class Trend:
    """The piecewise linear trend of a curve's means over the bins between `edges`. Every index is that of a bin.

    Attributes:
        places: The middle of each bin, counted in checkpoints.
        knots: The bins at which segments meet, and both ends.
        outliers: The bins that the fit sets aside.
        fitted: The trend's value at each bin.
    """

    def __init__(self, means: Floats, edges: noise.Indices, usual_noise: float) -> None:
        size = len(means)
        self._regression = regression = _Regression(means, edges, usual_noise)
        self._terms = terms = _search_terms(regression)
        self.places = regression.places
        self.knots = [0, *sorted(term for term in terms if term < size), size - 1]
        self.outliers = sorted(term - size for term in terms if term >= size)
        columns = [0, size - 1, *terms]
        coefficients, self._covariance, evidence = regression.solve(columns)
        self._weights = np.exp(evidence - evidence.max())
        self._weights /= self._weights.sum()
        self._basis = regression.design[:, columns] * (np.array(columns) < size)
        self._fits = coefficients @ self._basis.T + means.mean()
        self.fitted: Floats = self._weights.sum(axis=1) @ self._fits

    def p_wrong_sign(self, start: int, end: int) -> float:
        """Return the probability that the trend from `start` to `end` does not go the way that it seems to."""
        contrast = self._basis[end] - self._basis[start]
        errors = np.sqrt(contrast @ self._covariance @ contrast)[:, None] * noise.SIZES
        changes = (self._fits[:, end] - self._fits[:, start]) * np.sign(self.fitted[end] - self.fitted[start])
        return float((self._weights * ndtr(-changes[:, None] / errors)).sum())

    def knot_interval(self, knot: int) -> tuple[int, int]:
        """Return the first and the last bin of a 95% interval for the place of an inner knot."""
        index = self.knots.index(knot)
        first, last = self.knots[index - 1] + 1, self.knots[index + 1]
        scores = self._regression.scores([term for term in self._terms if term != knot])[1][first:last]
        plausible = first + np.flatnonzero(scores >= scores[knot - first] - 2)
        return int(plausible[0]), int(plausible[-1])


def _noise_scales(means: Floats) -> Floats:
    """Return how many times the noise each bin may be off the trend, which is more where the curve is steep.

    Straight segments fit a steep, curved stretch badly. Counted as noise, that would hide a small phase elsewhere.
    """
    slopes = np.gradient(median_filter(means, 3, mode="nearest"))
    return np.asarray(np.minimum(np.hypot(1, slopes / _STEEP), _LOOSEST))


def continues_move(means: Floats) -> bool:
    """Return whether the last bin continues a clear rise or fall that the bin before it began."""
    step, jump = np.diff(means[-3:])
    return bool(abs(step) >= _CLEAR_STEP and 0 < jump / step <= STEEPENING)


def _outlier_candidates(means: Floats) -> NDArray[np.bool_]:
    """Mark the bins that may be outliers.

    Those are an end that breaks away, and a bin that is further from both neighbours than they are apart. The bottom of
    a real collapse is not among them. In a long series, two bins may stand out together.
    """
    candidates = np.zeros(len(means), bool)
    candidates[[0, -1]] = [not continues_move(means[::-1]), not continues_move(means)]
    for reach in (1, 2) if len(means) >= _MIN_FOR_PAIRS else (1,):
        before, middle, after = means[: -2 * reach], means[reach:-reach], means[2 * reach :]
        candidates[reach:-reach] |= np.minimum(abs(middle - before), abs(middle - after)) > abs(after - before)
    return candidates


class _Regression:
    """Scores sets of terms, which are the design matrix's columns that are used besides the constant and the line.

    Of n bins, column 0 is the constant, column k < n bends at bin k, and column n + k is 1 at bin k alone. The bend at
    the last bin is the straight line.

    Attributes:
        size: The number of bins.
        places: The middle of each bin, counted in checkpoints.
        design: The design matrix C of every term that may be chosen, of shape (n, 2n).
    """

    def __init__(self, means: Floats, edges: noise.Indices, usual_noise: float) -> None:
        self.size = len(means)
        self.places = (edges[:-1] + edges[1:] - 1) / 2
        bends = np.maximum(self.places - self.places[:, None], 0)
        bends[:, 0] = 1
        self.design = np.hstack([bends, np.eye(self.size)])
        kinds, scales = noise.correlations(edges), _noise_scales(means)
        # Where the steep stretches are straight after all, loosening them would make the noise seem smaller than it is.
        covariances = np.concatenate([kinds, kinds * np.outer(scales, scales)])
        # These are WC and CᵀWC for each kind of noise, where W is the inverse of its covariance.
        weighted = np.linalg.inv(covariances) @ self.design
        self._gram = self.design.T @ weighted
        self._log_determinants = np.linalg.slogdet(covariances)[1]
        centred = means - means.mean()
        self._products = centred @ weighted
        self._total = self._products[:, self.size :] @ centred
        self._diagonal = np.diagonal(self._gram, axis1=1, axis2=2)
        self._log_prior = noise.log_prior_of_sizes(usual_noise)
        self._max_outliers = 0 if self.size < MIN_FOR_OUTLIERS else 1 + self.size // _POINTS_PER_OUTLIER
        self._may_be_outlier = _outlier_candidates(means)
        self._by_freedom: dict[int, Floats] = {}
        self._scored: dict[frozenset[int], tuple[float, Floats]] = {}

    def solve(self, columns: list[int]) -> tuple[Floats, Floats, Floats]:
        """Return by kind of noise the coefficients, their covariance at size 1, and each size's log evidence."""
        coefficients, inverse, error, volume = self._fit(columns)
        return coefficients, inverse, self._evidence_by_size(error, self.size - len(columns)) - volume[:, None] / 2

    def scores(self, terms: list[int]) -> tuple[float, Floats]:
        """Return the log posterior of these terms, and of them with each further column, up to a constant."""
        key = frozenset(terms)
        if key not in self._scored:
            self._scored[key] = self._score(terms)
        return self._scored[key]

    def _score(self, terms: list[int]) -> tuple[float, Floats]:
        columns = [0, self.size - 1, *terms]
        coefficients, inverse, error, volume = self._fit(columns)
        cross = self._gram[:, columns]
        unexplained = self._diagonal - (cross * (inverse @ cross)).sum(axis=1)
        is_new = (unexplained > 1e-9 * self._diagonal).all(axis=0)
        unexplained[:, ~is_new] = 1
        gains = (self._products - (coefficients[:, None] @ cross)[:, 0]) ** 2 / unexplained
        freedom = self.size - len(columns)
        evidence = _log_sum(self._evidence_over_sizes(error, freedom) - volume / 2)
        volumes = volume[:, None] + np.log(unexplained)
        extended = self._evidence_over_sizes(error[:, None] - gains, freedom - 1) - volumes / 2
        prior, further = self._log_priors(terms)
        return float(evidence + prior), np.where(is_new, _log_sum(extended) + prior + further, -np.inf)

    def _fit(self, columns: list[int]) -> tuple[Floats, Floats, Floats, Floats]:
        """Return by kind of noise the coefficients, inverse Gram matrix, squared error and log determinant."""
        gram, products = self._gram[:, np.array(columns)[:, None], columns], self._products[:, columns]
        inverse = np.asarray(np.linalg.inv(gram), float)
        coefficients = (inverse @ products[..., None])[..., 0]
        error = self._total - (coefficients * products).sum(axis=1)
        return coefficients, inverse, error, self._log_determinants + np.linalg.slogdet(gram)[1]

    def _evidence_by_size(self, error: Floats, freedom: int) -> Floats:
        return np.asarray(self._log_prior - freedom * np.log(noise.SIZES) - error[..., None] / (2 * noise.SIZES**2))

    def _evidence_over_sizes(self, error: Floats, freedom: int) -> Floats:
        """Return the log evidence summed over the noise's sizes.

        It is interpolated from a table, because every column needs it.
        """
        if freedom not in self._by_freedom:
            self._by_freedom[freedom] = _log_sum(self._evidence_by_size(np.exp(_LOG_ERRORS), freedom).T)
        return np.asarray(np.interp(np.log(np.maximum(error, 1e-12)), _LOG_ERRORS, self._by_freedom[freedom]))

    def _log_priors(self, terms: list[int]) -> tuple[float, Floats]:
        """Return the log prior of these terms, and what each further column adds to it.

        A segment's change has a flat prior, so its slope has a density in proportion to its length.
        """
        places, size = self.places, self.size
        knots = places[sorted([0, size - 1, *(term for term in terms if term < size)])]
        outliers = len(terms) + 2 - len(knots)
        *paid, knot_cost = _KNOT_COST + np.log(size / np.minimum(np.arange(1, len(knots)), _CHEAPEST_KNOT) ** 2)
        outlier_cost = _OUTLIER_COST + np.log(size)
        prior = np.log(np.diff(knots)).sum() - sum(paid) - outlier_cost * outliers
        after = np.maximum(np.searchsorted(knots, places), 1)
        left, right = places - knots[after - 1], knots[after] - places
        further = np.empty(2 * size)
        further[size:] = np.where(self._may_be_outlier & (outliers < self._max_outliers), -outlier_cost, -np.inf)
        further[:size] = np.log(np.maximum(left * right / (left + right), 1e-300)) - knot_cost
        return float(prior), further


def _log_sum(logs: Floats) -> Floats:
    """Return logsumexp over the first axis. SciPy's spends far longer on its checks than on arrays this small."""
    top = logs.max(axis=0)
    return np.asarray(top + np.log(np.exp(logs - top).sum(axis=0)))


def _search_terms(regression: _Regression) -> list[int]:
    """Return the best knots and outliers: add terms greedily, then move or drop each, until nothing improves."""
    best: list[int] = []
    while True:
        terms, path = best, []
        while len(terms) < _MAX_TERMS and np.isfinite((extended := regression.scores(terms)[1]).max()):
            terms = [*terms, int(extended.argmax())]
            path.append((extended.max(), terms))
            if len(path) - path.index(max(path)) > _PATIENCE:
                break
        starts = [best, *([max(path)[1], terms] if path else [])]
        refined = [_refine_terms(regression, start) for start in starts]
        candidate = max(refined, key=lambda terms: regression.scores(terms)[0])
        if regression.scores(candidate)[0] <= regression.scores(best)[0] + 1e-6:
            return best
        best = candidate


def _refine_terms(regression: _Regression, terms: list[int]) -> list[int]:
    """Drop each term or exchange it for the best other, for as long as that raises the score."""
    score, unchanged = regression.scores(terms)[0], 0
    while unchanged < len(terms):
        *others, term = terms
        without, extended = regression.scores(others)
        if max(without, extended.max()) <= score + 1e-6:
            terms, unchanged = [term, *others], unchanged + 1
        elif without >= extended.max():
            terms, score, unchanged = others, without, 0
        else:
            terms, score, unchanged = [int(extended.argmax()), *others], extended.max(), 1
    return terms
