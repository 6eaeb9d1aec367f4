"""Rounds of filtering. Each multiplies a format's odds by one factor on all problems, and changes nothing else."""

from dataclasses import dataclass

import numpy as np

from phasetrace.analysis.forecast.sample_counts import Array, Tally, ratio, resampled

_FITTING_STEPS = 40


@dataclass(frozen=True)
class Rounds:
    """The first axis is that of `resampled`, and the next the round, from 0. `shares` then has the formats.

    `everywhere` is each format's accuracy if it were used on every problem.
    """

    shares: Array
    accuracy: Array
    length: Array
    everywhere: Array


def run_rounds(tally: Tally, rounds: int, samples_a_round: int) -> Rounds:
    generator, count = np.random.default_rng(1), resampled(tally.count)
    kept, correct = (_rates(hits, count, generator) for hits in tally.within_problems())
    # An answer that was cut off is never kept, however few were seen.
    kept[..., -1] = 0
    length = ratio(resampled(tally.length), count)
    mass = count.sum(axis=2, keepdims=True) / count.sum(axis=(1, 2), keepdims=True)
    history = [_normalised(count)]
    for _ in range(rounds):
        trained_on = mass * history[-1] * kept
        expected = samples_a_round * trained_on.sum(axis=1, keepdims=True)
        # A round's own samples are a draw too.
        trained_on[1:] *= ratio(generator.gamma(expected[1:]), expected[1:], 1)
        history.append(_refitted(history[-1], trained_on))
    weights = np.stack(history, axis=1) * mass[:, None]
    accuracy, mean_length = ((weights * one[:, None]).sum(axis=(2, 3)) for one in (correct, length))
    return Rounds(weights.sum(axis=2), accuracy, mean_length, (mass * correct).sum(axis=1))


def _refitted(shares: Array, trained_on: Array) -> Array:
    """The likeliest common factors, by proportional fitting. With one stratum, they are the rates of acceptance."""
    wanted, problems = trained_on.sum(axis=1, keepdims=True), trained_on.sum(axis=2, keepdims=True)
    for _ in range(_FITTING_STEPS):
        moved = shares * ratio(wanted, (problems * shares).sum(axis=1, keepdims=True))
        # Problems with no format that is ever kept stay as they are.
        shares = np.where(moved.sum(axis=2, keepdims=True) > 0, _normalised(moved), shares)
    return shares


def _rates(hits: Array, count: Array, generator: np.random.Generator) -> Array:
    """Each resample gets one more answer a cell, so that a few that are all right, or all wrong, leave some doubt.

    A format that a stratum never uses would do as well there as its others.
    """
    pooled = ratio(hits.sum(axis=2, keepdims=True), count.sum(axis=2, keepdims=True))
    usual = np.broadcast_to((hits[0].sum(axis=0) + 0.5) / (count[0].sum(axis=0) + 1), hits.shape)
    right, wrong = generator.gamma(usual), generator.gamma(1 - usual)
    right[0] = wrong[0] = 0
    return np.where(count > 0, ratio(hits + right, count + right + wrong), pooled)


def _normalised(values: Array) -> Array:
    return ratio(values, values.sum(axis=2, keepdims=True))
