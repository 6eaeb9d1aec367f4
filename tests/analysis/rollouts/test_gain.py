import numpy as np
import pytest
from scipy import stats

from phasetrace import forecast_rollouts
from phasetrace.analysis.rollouts.gain import split_gain
from phasetrace.analysis.rollouts.reward_audit import audit_reward
from phasetrace.ingest.rollouts.options import RolloutOptions
from phasetrace.ingest.rollouts.reader import read_rollouts
from phasetrace.stats.beta_binomial import Counts

from support.simulated_rl import simulated_counts


@pytest.mark.parametrize(
    ("log_factor", "learned", "verdict"),
    [
        (0, 0, "no different"),
        (-1, 0, "worse"),
        (1.4, 0, "amplified"),
        (0, 0.2, "something new"),
        (1, 0.2, "something new"),
    ],
)
def test_amplifying_is_told_from_learning(log_factor, learned, verdict):
    split = split_gain(*simulated_counts(0, log_factor, learned))
    assert split.verdict == verdict and np.log(split.odds_factor["value"]) == pytest.approx(log_factor, abs=0.2)
    assert split.rest["value"] == pytest.approx(learned * 0.82, abs=0.025)
    assert (split.gained > split.gained_by_noise["high"]) == (log_factor > 0 or learned > 0)


@pytest.mark.parametrize(
    ("before", "after", "samples", "verdict"),
    [
        ((0, 0.9), (0.1, 0.9), 16, "something new"),
        ((0, 0.9), (0.1, 0.9), 8, "something new"),
        ((0, 0), (0.2, 0), 64, "something new"),
        ((0.5, 0.5, 0.5, 0.5), (0.95, 0.5, 0.5, 0.5), 16, "amplified"),
        ((0.02, 0.3), (0.17, 0.81), 8, "amplified"),
    ],
)
def test_only_a_gain_on_unsolved_problems_is_new(before, after, samples, verdict):
    chances = np.repeat([before, after], 800 // len(before), axis=1)
    split = split_gain(np.full(chances.shape, samples), np.random.default_rng(0).binomial(samples, chances))
    assert split.verdict == verdict


def test_a_gain_from_answers_that_now_end_is_not_called_new():
    assert split_gain(*simulated_counts(0, 0, 0.2), fewer_cut_off=0.2).verdict == "cannot tell"


def test_problems_gained_by_noise_are_those_of_shuffled_samples():
    drawn, right = simulated_counts(1, 0, 0, samples=4)
    total, rng = right.sum(axis=0), np.random.default_rng(0)
    shuffled = [((rng.hypergeometric(total, 8 - total, 4) == 0) & (total > 0)).sum() for _ in range(500)]
    assert split_gain(drawn, right).gained_by_noise["value"] == pytest.approx(np.mean(shuffled), rel=0.03)


def test_the_beta_fit_is_scipys():
    right = stats.betabinom(16, 0.4, 1.5).rvs(3000, random_state=0)
    likelihood = stats.betabinom(16, *Counts.of(np.full(3000, 16), right).beta).logpmf(right).sum()
    nearby = [
        stats.betabinom(16, a, b).logpmf(right).sum()
        for a in np.linspace(0.3, 0.5, 9)
        for b in np.linspace(1.2, 1.8, 9)
    ]
    assert likelihood >= max(nearby) - 0.01


@pytest.mark.parametrize(
    "chances",
    [
        lambda rng: rng.beta(0.3, 2, 300),
        lambda rng: rng.beta(2, 5, 300) * (rng.random(300) < 0.5),
        lambda rng: np.where(rng.random(300) < 0.8, 0.004, 0.5),
        lambda rng: np.exp(rng.normal(-7, 2, 300)).clip(0, 1),
    ],
)
def test_pass_at_k_beyond_the_samples_is_covered_whatever_the_distribution(chances):
    rng = np.random.default_rng(0)
    truth = np.mean([(1 - chances(rng)) ** 128 for _ in range(200)])
    found = [Counts.of(np.full(300, 16), rng.binomial(16, chances(rng))).miss_beyond(128) for _ in range(40)]
    assert sum(low <= truth <= high for _, low, high in found) >= 36


@pytest.mark.parametrize(
    ("counts", "verdict", "reason"),
    [
        ([(1, 1), (1, 0)] * 50, "too few samples to say", "Draw 8 of each"),
        ([(8, 4)] * 5, "too few samples to say", "15 more problems"),
        ([(8, 0)] * 50, "too few samples to say", "341 more"),
        ([(16, 0)] * 200, "nothing to amplify", "partial rewards"),
        ([(16, 0), (16, 16)] * 200, "nothing to amplify", "always right or always wrong"),
        ([(16, 16), (16, 15)] * 100, "already saturated", "97%"),
        ([(16, 0)] * 92 + [(16, 5)] * 8, "too few samples to say", "more samples would settle it"),
    ],
)
def test_where_there_is_no_forecast_the_reason_says_what_would_help(counts, verdict, reason):
    result = forecast_rollouts([{"n": n, "correct": right} for n, right in counts])[0]
    assert result.verdict == verdict and reason in result.reason and not result.row("forecast_accuracy")


@pytest.mark.parametrize("slope", [-1, 0, 1])
def test_the_audit_finds_a_reward_that_follows_length_within_groups_only(slope):
    rng, rows = np.random.default_rng(0), []
    for problem in range(100):
        # Harder problems get longer answers, which is no fault of the reward.
        hard = problem % 2
        for size in rng.integers(100, 200, 8):
            reward = (rng.random() < 0.8 - 0.6 * hard) + slope * size / 1000 + rng.normal(0, 0.001)
            rows.append({"prompt": str(problem), "completion": "a" * size * (1 + 3 * hard), "reward": reward})
    found = audit_reward(read_rollouts(rows, RolloutOptions())).with_length_alike
    assert (found["low"] > 0) - (found["high"] < 0) == slope
