"""How evidence becomes a verdict."""

import pytest

from phasetrace.recipes.framework.recipe import Evidence


@pytest.mark.parametrize(
    ("holding", "needs_paper_scale", "scale", "unmodified", "expected"),
    [
        (True, False, "laptop", True, ("reproduced", None)),
        (False, False, "laptop", True, ("not reproduced", None)),
        (True, True, "laptop", True, ("not run", "agrees")),
        (False, True, "laptop", True, ("not run", "disagrees")),
        (True, True, "paper", True, ("reproduced", None)),
        (False, True, "paper", True, ("not reproduced", None)),
        (True, True, "paper", False, ("not run", "agrees")),
        (None, False, "paper", True, ("not run", None)),
    ],
)
def test_a_small_analogue_never_counts_as_the_papers_result(holding, needs_paper_scale, scale, unmodified, expected):
    claim = Evidence("", "", "", "", holding, needs_paper_scale).to_claim(scale, unmodified=unmodified)
    assert (claim.verdict, claim.analogue) == expected
