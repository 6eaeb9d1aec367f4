"""Each problem's chance of a right answer, as a draw from one beta distribution that is fitted to the counts.

Raw counts regress to the mean: a problem with 0 of 8 right is seldom hopeless. The fit gives each problem a
distribution for its chance, and pass@k beyond the samples that were drawn (Kazdan et al., arXiv:2510.05197).
"""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray
from scipy import optimize
from scipy.special import betainc, betaln, digamma, expit, ndtr

from phasetrace.stats.pass_at_k import largest_k_of, pass_curves

Array = NDArray[Any]

RESAMPLES = 1000
# The log-odds at which a chance is tabulated. The two ends also hold all that lies beyond them.
LOG_ODDS = np.linspace(-12, 12, 97)


@dataclass(frozen=True)
class Counts:
    """The distinct pairs of counts among some problems, which are few however many the problems are.

    Attributes:
        drawn: Each pair's number of samples.
        right: How many of them were right.
        problems: How many problems have that pair.
        index: For each problem, the index of its pair.
    """

    drawn: Array
    right: Array
    problems: Array
    index: Array

    @classmethod
    def of(cls, drawn: ArrayLike, right: ArrayLike) -> Self:
        """Gather each problem's number of samples, and of right ones."""
        base = int(np.max(drawn)) + 1
        codes = np.rint(drawn).astype(np.int64) * base + np.rint(right).astype(np.int64)
        pairs, index, problems = np.unique(codes, return_inverse=True, return_counts=True)
        return cls(pairs // base, pairs % base, problems, index)

    @cached_property
    def most(self) -> int:
        """The largest k at which pass@k needs no model."""
        return largest_k_of(self.drawn[self.index])

    @cached_property
    def beta(self) -> tuple[float, float]:
        """The two parameters of the likeliest beta distribution."""

        def cost(logs: Array) -> tuple[float, Array]:
            (a, b), wrong = np.exp(logs), self.drawn - self.right
            shared = digamma(a + b) - digamma(a + b + self.drawn)
            slopes = [digamma(a + self.right) - digamma(a) + shared, digamma(b + wrong) - digamma(b) + shared]
            likelihood = betaln(a + self.right, b + wrong) - betaln(a, b)
            # The slight pull towards 1 settles the fit where no answer is right, or all the problems are alike.
            return float(0.01 * logs @ logs - self.problems @ likelihood), 0.02 * logs - np.exp(logs) * (
                slopes @ self.problems
            )

        a, b = np.exp(optimize.minimize(cost, np.zeros(2), jac=True, method="L-BFGS-B", bounds=[(-12, 12)] * 2).x)
        return float(a), float(b)

    def amplified(self, log_factor: float = 0.0) -> Array:
        """Return each problem's expected chance once its odds have been multiplied by exp(`log_factor`)."""
        return np.asarray((self._posterior @ expit(LOG_ODDS + log_factor))[self.index])

    def mixed(self, size: int) -> Array:
        """Return each problem's chance that this many new samples hold both right and wrong ones."""
        a, b = self.beta[0] + self.right, self.beta[1] + self.drawn - self.right
        return np.asarray(
            (1 - np.exp(betaln(a + size, b) - betaln(a, b)) - np.exp(betaln(a, b + size) - betaln(a, b)))[self.index]
        )

    @cached_property
    def _posterior(self) -> Array:
        (a, b), edges = self.beta, expit(np.r_[-np.inf, (LOG_ODDS[1:] + LOG_ODDS[:-1]) / 2, np.inf])
        return np.asarray(np.diff(betainc(a + self.right[:, None], b + (self.drawn - self.right)[:, None], edges)))

    def misses(self, *, of_right: bool = True) -> Array:
        """Return the chance that k samples hold no right answer, or else no wrong one, for k from 0 to `most`.

        The first row is the estimate, and the others come from a Bayesian bootstrap of the problems.
        """
        enough = self.drawn >= self.most
        drawn, hits, problems = (part[enough] for part in (self.drawn, self.right, self.problems))
        weights = np.vstack([problems, np.random.default_rng(0).gamma(problems, size=(RESAMPLES, len(problems)))])
        curves = 1 - pass_curves(drawn, hits if of_right else drawn - hits, self.most)
        return np.asarray(weights @ np.column_stack([np.ones(len(drawn)), curves]) / weights.sum(axis=1, keepdims=True))

    def miss_beyond(self, k: int, *, of_right: bool = True) -> tuple[float, float, float]:
        """Return that chance for a k past `most`, which must be at least 2, with the bounds of its 95% interval.

        The value is by the beta distribution. The bounds hold for any distribution of chances, since the samples cannot
        tell rarely solved problems from hopeless ones. Both the chance and its fall from one k to the next are
        log-convex in k: so the chance falls at most by its last ratio, and its falls shrink at most by theirs.
        """
        n, more, (a, b) = self.most, k - self.most, self.beta if of_right else self.beta[::-1]
        misses = self.misses(of_right=of_right)
        value = misses[0, n] * np.exp(betaln(a, b + k) - betaln(a, b + n))
        # Problems with no hit, one and two are added in part, so that having seen few of a kind proves nothing.
        added = np.random.default_rng(1).gamma([[0.5], [0.5], [1.0]], size=(3, RESAMPLES)) / self.problems.sum()
        left = (misses[1:, n] + added[0]) / (1 + added[:2].sum(axis=0))
        fall, earlier = (misses[1:, at - 1] - misses[1:, at] for at in (n, n - 1))
        least = left * (left / np.maximum(left + fall + added[1] / n, 1e-300)) ** more
        ratio = np.clip(fall / (earlier + added[2] * 2 / (n * (n - 1))), 0, 1 - 1e-12)
        most = np.maximum(least, left - fall * ratio * (1 - ratio**more) / (1 - ratio))
        # Imbens and Manski's interval: the wider the bounds lie apart, the nearer each is to a one-sided one.
        apart = np.median(most - least) / max(least.std(), most.std(), 1e-12)
        tail = ndtr(-optimize.brentq(lambda z: ndtr(z + apart) - ndtr(-z) - 0.95, 1, 3))
        return float(value), float(min(value, np.quantile(least, tail))), float(max(value, np.quantile(most, 1 - tail)))
