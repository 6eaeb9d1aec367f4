import numpy as np
import pytest
from scipy import stats

from phasetrace.stats.spearman import correlation_estimate, resampled_spearman


def answers(generator, size, shared):
    """Two sums that both fall with length, and have `shared` of a cause in common besides."""
    lengths, cause = generator.integers(1, 7, size), generator.normal(size=size)
    first, second = (-3 * lengths + shared * cause + generator.normal(size=size) for _ in range(2))
    return first, second.round(), lengths


def test_it_equals_scipy_with_ties_and_the_textbook_partial_correlation():
    first, second, lengths = answers(np.random.default_rng(0), 300, 1)
    xy, xz, yz = stats.spearmanr(np.c_[first, second, lengths]).statistic[[0, 0, 1], [1, 2, 2]]
    assert resampled_spearman(first, second)[0] == pytest.approx(xy)
    partial = (xy - xz * yz) / np.sqrt((1 - xz**2) * (1 - yz**2))
    assert resampled_spearman(first, second, [lengths, 2 * lengths, np.ones(300)])[0] == pytest.approx(partial)


def test_length_alone_correlates_until_it_is_held_fixed():
    first, second, lengths = answers(np.random.default_rng(1), 2000, 0)
    assert resampled_spearman(first, second)[0] > 0.9
    assert abs(resampled_spearman(first, second, [lengths])[0]) < 0.06


@pytest.mark.parametrize("controlled", [False, True])
def test_the_interval_covers_the_true_value(controlled):
    generator = np.random.default_rng(2)

    def estimate(size):
        first, second, lengths = answers(generator, size, 1)
        return correlation_estimate(*resampled_spearman(first, second, [lengths] if controlled else []), size)

    truth = estimate(20_000)["value"]
    assert 0.88 <= np.mean([(row := estimate(200))["low"] <= truth <= row["high"] for _ in range(100)]) < 1


def test_what_does_not_vary_has_no_correlation():
    assert np.isnan(resampled_spearman(np.ones(20), np.arange(20))[0])
    assert np.isnan(resampled_spearman(np.arange(20), np.arange(20) % 7, [np.arange(20)])[0])
    assert correlation_estimate(*resampled_spearman(np.arange(20) == 0, np.arange(20)), 20)["low"] is None
