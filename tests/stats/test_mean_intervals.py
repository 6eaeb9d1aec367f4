import pytest

from phasetrace.stats.mean_intervals import mean_estimate, nonnegative_mean_estimate


def test_the_interval_of_a_length_stops_at_zero():
    # Student's t for one degree of freedom is 12.706.
    assert mean_estimate([35, 65], [1, 1])["low"] == pytest.approx(50 - 15 * 12.706, abs=0.01)
    assert nonnegative_mean_estimate([35, 65], [1, 1]) == mean_estimate([35, 65], [1, 1]) | {"low": 0}
