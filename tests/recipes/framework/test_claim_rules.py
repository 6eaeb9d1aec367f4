"""The rules by which claims are judged."""

import math

import numpy as np
import pytest
import scipy.stats

from phasetrace.recipes.framework import claim_rules
from phasetrace.recipes.framework.claim_rules import clearly_above, four_in_five


def test_nothing_passes_on_missing_data():
    assert not any(
        [claim_rules.most([]), claim_rules.every([]), claim_rules.within([], 0, 1), claim_rules.most([True, False])]
    )
    assert not any(
        [
            claim_rules.within(math.nan, 0, 1),
            claim_rules.most_above([math.nan], 0),
            claim_rules.most_below([math.nan], 0),
        ]
    )
    assert claim_rules.crossing([1, 2, 3], [0, 0, 1], 0.5) == (2, 3)
    for curve in ([0, 0, 0], [1, 1, 1], [0, 1, 0], [1, 0, 1], [math.nan, 0, 1]):
        assert claim_rules.crossing([1, 2, 3], curve, 0.5) is None


def test_four_in_five():
    assert [four_in_five(index < passes for index in range(5)) for passes in (3, 4, 5)] == [False, True, True]
    assert not four_in_five([])


@pytest.mark.parametrize("seed", range(20))
def test_a_clear_difference_is_one_that_passes_a_t_test(seed):
    differences = np.random.default_rng(seed).normal(1, 1, 5)
    assert clearly_above(differences, 0) == (scipy.stats.ttest_1samp(differences, 0).confidence_interval().low > 0)
    assert not clearly_above(differences, differences.mean() + 1e-9)
    assert not clearly_above(differences[:1], 0) and not clearly_above([*differences, np.nan], 0)
