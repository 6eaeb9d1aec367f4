"""The closed-form predictions for the share of long answers."""

from phasetrace.theory import recurrence


def test_the_recurrence_has_the_papers_values():
    assert recurrence.ideal_shares(0.25, 1) == [0.25, 0.4]
    assert [recurrence.rounds_to_switch(p_long) for p_long in (0.5, 0.25, 0.05, 0.01)] == [0, 1, 4, 6]
