"""pass@k and paired changes."""

from itertools import combinations

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from phasetrace import PhasetraceError, pass_at_k
from phasetrace.stats.mean_intervals import paired_estimate
from phasetrace.stats.pass_at_k import pass_curves
from phasetrace.tasks.scores import score_samples


@pytest.mark.parametrize(
    ("n", "c", "k", "expected"),
    [
        (4, 1, 4, 1),
        (512, 1, 256, 0.5),
        (512, 2, 256, 0.750489),
        (512, 5, 16, 0.147325),
        (2048, 1, 1024, 0.5),
        (9, 0, 9, 0),
    ],
)
def test_known_values_of_pass_at_k(n, c, k, expected):
    assert pass_at_k(n, c, k) == pytest.approx(expected, abs=1e-6)


@pytest.mark.parametrize("arguments", [(4, 1, 5), (4, 5, 1), (4, 1, 0), (4, 0.5, 1)])
def test_an_impossible_pass_at_k_is_an_error(arguments):
    with pytest.raises(PhasetraceError, match="1 <= k <= n"):
        pass_at_k(*arguments)


@given(st.lists(st.booleans(), min_size=1, max_size=9), st.data())
def test_pass_at_k_is_the_mean_over_all_subsets(right, data):
    k = data.draw(st.integers(1, len(right)))
    assert pass_at_k(len(right), sum(right), k) == pytest.approx(
        np.mean([any(some) for some in combinations(right, k)])
    )


@pytest.mark.parametrize("k", [1, 4, 16])
def test_the_intervals_of_pass_at_k_and_of_its_change_cover(k):
    rng, alone, paired = np.random.default_rng(0), [], []
    many = rng.beta(0.3, 1.5, 400_000)
    truth, change = np.mean(1 - (1 - many) ** k), np.mean((1 - many) ** k - (1 - many**0.8) ** k)
    for _ in range(200):
        chances = rng.beta(0.3, 1.5, 40)
        right = rng.random((40, 16)) < chances[:, None]
        samples = [
            {"variant": "s", "problem": index, "correct": correct} for index, row in enumerate(right) for correct in row
        ]
        row = next(row for row in score_samples(samples).rows if row["metric"] == f"pass@{k}")
        estimate = paired_estimate(
            *(pass_curves([16] * 40, c, k)[:, -1] for c in (right.sum(1), rng.binomial(16, chances**0.8)))
        )
        alone.append(row["low"] <= truth <= row["high"])
        paired.append(estimate["low"] <= change <= estimate["high"])
    assert 0.9 <= np.mean(alone) <= 0.99 and 0.9 <= np.mean(paired) <= 0.995


def test_no_change_among_few_problems_is_not_certain():
    for scores in (np.zeros(10), np.arange(10) % 2):
        estimate = paired_estimate(scores, scores)
        assert estimate["value"] == 0 and estimate["low"] < -0.1 and estimate["high"] > 0.1


def test_the_majority_ignores_blanks_and_ties_share_the_credit():
    votes = [
        ["7", "7", "3", None, None, None],
        ["7", "3", "3", "7", "1", "2"],
        ["3", "3", "7", "1", "2", "4"],
        [None] * 6,
    ]
    samples = [
        {"variant": "s", "problem": index, "given": vote, "correct": vote == "7"}
        for index, row in enumerate(votes)
        for vote in row
    ]
    assert next(row["value"] for row in score_samples(samples).rows if row["metric"] == "majority@6") == (1 + 0.5) / 4
