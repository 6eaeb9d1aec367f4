"""How evidence becomes a verdict."""

import pytest

from phasetrace.recipes.framework.recipe import Evidence


@pytest.mark.parametrize(
    ("holding", "unmodified", "expected"),
    [
        (True, True, ("reproduced", None)),
        (False, True, ("not reproduced", None)),
        (True, False, ("not run", "agrees")),
        (False, False, ("not run", "disagrees")),
        (None, True, ("not run", None)),
        (None, False, ("not run", None)),
    ],
)
def test_a_changed_experiment_never_counts_as_the_recipes_result(holding, unmodified, expected):
    claim = Evidence("", "", "", "", holding).to_claim(unmodified=unmodified)
    assert (claim.verdict, claim.analogue) == expected
