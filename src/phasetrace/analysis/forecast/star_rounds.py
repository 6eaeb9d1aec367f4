"""Simulates rounds of STaR. Each multiplies a format's odds by one factor on all problems, and changes nothing else."""

from dataclasses import dataclass

import numpy as np

from phasetrace.analysis.forecast.bootstrap import Array, ratio, resampled_sums
from phasetrace.analysis.forecast.sample_counts import SampleCounts

_FITTING_STEPS = 40


@dataclass(frozen=True)
class Rounds:
    """The forecast for each round, where round 0 is the checkpoint as it is.

    Attributes:
        shares: The share of each format, in shape (1 + RESAMPLES, rounds + 1, formats).
        accuracy: The sampled accuracy, in shape (1 + RESAMPLES, rounds + 1).
        length: The mean length of a sample, in the same shape.
        format_accuracy: Each format's accuracy if it were used on every problem, in shape (1 + RESAMPLES, formats).
    """

    shares: Array
    accuracy: Array
    length: Array
    format_accuracy: Array


def simulate_rounds(counts: SampleCounts, rounds: int, samples_a_round: int) -> Rounds:
    """Return the forecast for this many rounds, each of which trains on the rewarded among its samples."""
    generator, count = np.random.default_rng(1), resampled_sums(counts.count)
    kept, correct = (_smoothed_rates(hits, count, generator) for hits in counts.adjusted_for_difficulty())
    # An answer that was cut off is never kept, however few were seen.
    kept[..., -1] = 0
    length = ratio(resampled_sums(counts.length), count)
    stratum_share = count.sum(axis=2, keepdims=True) / count.sum(axis=(1, 2), keepdims=True)
    history = [_normalised(count)]
    for _ in range(rounds):
        trained_on = stratum_share * history[-1] * kept
        expected = samples_a_round * trained_on.sum(axis=1, keepdims=True)
        # A round's own samples are a random draw too.
        trained_on[1:] *= ratio(generator.gamma(expected[1:]), expected[1:], 1)
        history.append(_refit_shares(history[-1], trained_on))
    weights = np.stack(history, axis=1) * stratum_share[:, None]
    accuracy, mean_length = ((weights * means[:, None]).sum(axis=(2, 3)) for means in (correct, length))
    return Rounds(weights.sum(axis=2), accuracy, mean_length, (stratum_share * correct).sum(axis=1))


def _refit_shares(shares: Array, trained_on: Array) -> Array:
    """Return the shares after a round, with the likeliest factor for each format found by proportional fitting.

    With one stratum, the factors are the rates of acceptance.
    """
    wanted, problems = trained_on.sum(axis=1, keepdims=True), trained_on.sum(axis=2, keepdims=True)
    for _ in range(_FITTING_STEPS):
        moved = shares * ratio(wanted, (problems * shares).sum(axis=1, keepdims=True))
        # Problems with no format that is ever kept stay as they are.
        shares = np.where(moved.sum(axis=2, keepdims=True) > 0, _normalised(moved), shares)
    return shares


def _smoothed_rates(hits: Array, count: Array, generator: np.random.Generator) -> Array:
    """Return `hits / count`, with one random answer added to each cell of each resample.

    A few answers that are all right, or all wrong, then leave some doubt. A format that a stratum never uses gets the
    rate of the stratum's other formats.
    """
    pooled = ratio(hits.sum(axis=2, keepdims=True), count.sum(axis=2, keepdims=True))
    usual = np.broadcast_to((hits[0].sum(axis=0) + 0.5) / (count[0].sum(axis=0) + 1), hits.shape)
    right, wrong = generator.gamma(usual), generator.gamma(1 - usual)
    right[0] = wrong[0] = 0
    return np.where(count > 0, ratio(hits + right, count + right + wrong), pooled)


def _normalised(values: Array) -> Array:
    return ratio(values, values.sum(axis=2, keepdims=True))
