import numpy as np
import pytest

from phasetrace.stats.curves.collapse import find_collapses

LOG_STEPS = [0, *(2**power for power in range(18))]
EVEN_STEPS = list(range(0, 20_001, 100))


def three_phases(steps):
    """Level, then a deep warm-up, an expansion, and a compression to a third over a tenfold of steps."""
    return np.exp(
        np.interp(np.log10(np.add(steps, 1)), [0, 1.3, 2.2, 3.6, 4.1, 5.2], np.log([200, 195, 9, 600, 620, 200]))
    )


@pytest.mark.parametrize("steps", [LOG_STEPS, EVEN_STEPS, list(range(400))], ids=["log", "even", "every step"])
def test_the_three_phases_are_no_collapse(steps):
    for seed in range(20):
        noisy = three_phases(steps) * np.exp(np.random.default_rng(seed).normal(0, 0.02, len(steps)))
        assert find_collapses(steps, noisy.tolist(), from_init=True) == []


@pytest.mark.parametrize("start", [10, 60, 150])
def test_a_collapse_is_found_once_and_from_no_later_step(start):
    values = three_phases(EVEN_STEPS)
    values[start:] *= np.maximum(0.3 ** np.arange(1, len(values) - start + 1), 0.01)
    for end in (start, start + 1, start + 5, len(values)):
        found = find_collapses(EVEN_STEPS[:end], values[:end].tolist(), from_init=True)
        assert [index for _, index in found] == ([start] if end > start else [])


def test_a_second_collapse_after_a_recovery_counts_and_a_fine_tune_has_no_warm_up():
    values = [100, 30, 90, 100, 100, 20]
    assert find_collapses(range(0, 600, 100), values, from_init=False) == [(0, 1), (3, 5)]
    assert find_collapses(range(0, 600, 100), values, from_init=True) == [(3, 5)]
