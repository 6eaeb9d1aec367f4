"""The rules by which claims are judged."""

import math

from phasetrace.recipes.framework import claim_rules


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
