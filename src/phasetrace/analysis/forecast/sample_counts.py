"""Samples counted by problem and format, and reweighted problems for intervals."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]

RESAMPLES = 400
_STRATA = 5


@dataclass(frozen=True)
class Tally:
    """Each array is by problem, stratum and format. `kept` counts the samples that a round would train on.

    A sample's stratum is how often the problem's other samples are long. A model that reasons on the hard problems
    alone would otherwise seem to be the worse for reasoning.
    """

    count: Array
    kept: Array
    correct: Array
    length: Array

    def within_problems(self) -> Iterator[Array]:
        """`kept` and `correct`, resampled and shared out among a stratum's finished formats by how they differ.

        Strata are noisy, so inside one a format still hints at a problem's difficulty. With two formats, the difference
        is Mantel and Haenszel's. Where no problem compares them, they are taken to be equal.
        """
        count, counts = self.count.sum(axis=1)[:, :-1], resampled(self.count)[..., :-1]
        shares = ratio(count, count.sum(axis=1, keepdims=True))
        information = count[:, :, None] * (np.eye(count.shape[1]) - shares[:, None])
        belonging = ratio(self.count.sum(axis=2), self.count.sum(axis=(1, 2))[:, None])[..., None]
        inverse = np.linalg.pinv(resampled(belonging[..., None] * information[:, None]), rcond=1e-9, hermitian=True)
        for hits in (self.kept, self.correct):
            right, found = hits.sum(axis=1)[:, :-1], resampled(hits)
            excess = right - shares * right.sum(axis=1, keepdims=True)
            effects = (inverse @ resampled(belonging * excess[:, None])[..., None])[..., 0]
            rest = (found[..., :-1] - counts * effects).sum(axis=2, keepdims=True)
            found[..., :-1] = counts * np.clip(ratio(rest, counts.sum(axis=2, keepdims=True)) + effects, 0, 1)
            yield found

    @classmethod
    def of(cls, samples: Array, formats: Array, size: int, rewarded: str) -> "Tally":
        owners = np.unique(samples["problem"], return_inverse=True)[1]
        longer, drawn = formats > 0, np.bincount(owners)[owners]
        among_others = (np.bincount(owners, longer)[owners] - longer) / np.maximum(1, drawn - 1)
        strata = np.minimum(among_others * _STRATA, _STRATA - 1).astype(int)

        def total(values: Array) -> Array:
            found = np.zeros((owners.max() + 1, _STRATA, size))
            np.add.at(found, (owners, strata, formats), np.array(values, float))
            return found

        return cls(
            total(np.ones(len(samples))),
            total(samples[rewarded] * samples["finished"]),
            total(samples["correct"]),
            total(samples["length"]),
        )


def resampled(values: Array) -> Array:
    """Sums over the first axis, which is the problems: as they are, and then under the Bayesian bootstrap's weights.

    The weights are the same at every call, so that all parts of one resample belong together.
    """
    generator, flat = np.random.default_rng(0), values.reshape(len(values), -1).astype(float)
    sums = [flat.sum(axis=0), *(generator.exponential(size=len(flat)) @ flat for _ in range(RESAMPLES))]
    return np.reshape(sums, (-1, *values.shape[1:]))


def estimate(values: Array) -> dict[str, Any]:
    """From a value for the samples as they are, and one for each resample. An infinite bound is unknown."""
    low, high = np.quantile(values[1:], [0.025, 0.975], method="inverted_cdf")
    found = {"value": values[0], "low": min(low, values[0]), "high": max(high, values[0])}
    return {name: float(value) if np.isfinite(value) else None for name, value in found.items()}


def ratio(above: Array, below: Array, otherwise: Any = 0.0) -> Array:
    return np.where(below > 0, above / np.where(below > 0, below, 1), otherwise)
