"""Counts a checkpoint's graded samples by problem, stratum and answer format."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from phasetrace.analysis.forecast.bootstrap import Array, ratio, resampled_sums
from phasetrace.runs.storage.rollouts import Rollouts

_STRATA = 5


@dataclass(frozen=True)
class SampleCounts:
    """Totals over samples, each of shape (problems, strata, formats). The last format is that of cut-off answers.

    A sample's stratum is how often the problem's other samples are long. Without strata, a model that reasons on the
    hard problems alone would seem to be the worse for reasoning.

    Attributes:
        count: The number of samples.
        kept: The number that a round of STaR would train on.
        correct: The number that are right.
        length: The sum of their lengths.
    """

    count: Array
    kept: Array
    correct: Array
    length: Array

    def adjusted_for_difficulty(self) -> Iterator[Array]:
        """Yield `kept` and then `correct`, resampled, with formats differing only as they do on the same problem.

        Strata are noisy, so inside one a format still hints at a problem's difficulty. With two formats, the difference
        is Mantel and Haenszel's. Where no problem compares them, they are taken to be equal. Each array has the shape
        (1 + RESAMPLES, strata, formats).
        """
        count, counts = self.count.sum(axis=1)[:, :-1], resampled_sums(self.count)[..., :-1]
        shares = ratio(count, count.sum(axis=1, keepdims=True))
        information = count[:, :, None] * (np.eye(count.shape[1]) - shares[:, None])
        in_stratum = ratio(self.count.sum(axis=2), self.count.sum(axis=(1, 2))[:, None])[..., None]
        inverse = np.linalg.pinv(resampled_sums(in_stratum[..., None] * information[:, None]), 1e-9, hermitian=True)
        for hits in (self.kept, self.correct):
            right, sums = hits.sum(axis=1)[:, :-1], resampled_sums(hits)
            excess = right - shares * right.sum(axis=1, keepdims=True)
            effects = (inverse @ resampled_sums(in_stratum * excess[:, None])[..., None])[..., 0]
            rest = (sums[..., :-1] - counts * effects).sum(axis=2, keepdims=True)
            sums[..., :-1] = counts * np.clip(ratio(rest, counts.sum(axis=2, keepdims=True)) + effects, 0, 1)
            yield sums


def count_samples(rollouts: Rollouts, formats: Array, format_count: int, rewarded: Array, used: Array) -> SampleCounts:
    """Count the rollouts that are `used`. `formats` has the index of each one's format, and `rewarded` its reward."""
    problems, formats = np.unique(rollouts.problem[used], return_inverse=True)[1], formats[used]
    is_long, drawn = formats > 0, np.bincount(problems)[problems]
    long_among_others = (np.bincount(problems, is_long)[problems] - is_long) / np.maximum(1, drawn - 1)
    strata = np.minimum(long_among_others * _STRATA, _STRATA - 1).astype(int)
    summed = [used, rewarded & (rollouts.finished != 0), rollouts.correct, rollouts.length]
    totals = np.zeros((len(summed), problems.max() + 1, _STRATA, format_count))
    for total, values in zip(totals, summed, strict=True):
        np.add.at(total, (problems, strata, formats), values[used].astype(float))
    return SampleCounts(*totals)
