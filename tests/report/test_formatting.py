"""Digits and verdicts."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from phasetrace.analysis.paired_change import PairedChange
from phasetrace.console import rounded
from phasetrace.report.formatting import describe_change, with_interval
from phasetrace.report.key_findings import key_findings


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ((29.56, 31.75, 0.905, 3.529), "rises from 29.6 to 31.8: +2.2 (95% interval +0.9 to +3.5)"),
        ((0.84, 0.79, -0.098, -0.001), "falls from 0.84 to 0.79: -0.05 (95% interval -0.10 to -0.001)"),
        ((0.09, 0.06, -0.065, 0.005), "shows no clear change from 0.09: -0.03 (95% interval -0.07 to +0.01)"),
        (
            (0.503, 0.504, -0.0018, 0.0038),
            "shows no clear change from 0.503: +0.001 (95% interval -0.002 to +0.004)",
        ),
        ((10, 12.2, 0.004, 4.4), "rises from 10 to 12: +2 (95% interval +0.004 to +4)"),
        ((670, 930, 140, 380), "rises from 670 to 930: +260 (95% interval +140 to +380)"),
        ((14.0, 14.0, -1e-13, 1e-13), "stays at 14.00"),
        ((14.0, 14.0 + 1e-9, 5e-10, 2e-9), "stays at 14.00"),
        ((2.37, 2.126, None, None), "goes from 2.370 to 2.126"),
    ],
)
def test_a_change_is_put_in_words(change, words):
    assert describe_change("it", PairedChange(*change)) == f"it {words}"


@pytest.mark.parametrize(
    ("row", "text"),
    [
        ((243.7, 236.1, 251.6), "244 (236 to 252)"),
        ((17.61, 17.40, 17.81), "17.6 (17.4 to 17.8)"),
        ((0.5, 0.4, 0.6), "0.50 (0.40 to 0.60)"),
        ((1234.5, 1101, 1388), "1,230 (1,100 to 1,390)"),
        ((0.001, -0.004, 0.4), "0.0 (0.0 to 0.4)"),
        ((50, 50, 50), "50.00 (50.00 to 50.00)"),
    ],
)
def test_a_value_has_the_digits_that_its_interval_supports(row, text):
    assert with_interval(dict(zip(("value", "low", "high"), row, strict=True))) == text


@settings(derandomize=True, max_examples=200)
@given(st.floats(-1e4, 1e4), st.floats(1e-4, 1e4))
def test_rounding_moves_a_bound_by_at_most_an_eighth_of_its_interval(low, width):
    for bound, text in zip((low, low + width), rounded([low, low + width], low, low + width), strict=True):
        assert abs(float(text.replace(",", "")) - bound) <= width / 7.9


def test_every_subject_is_heard_before_any_says_more():
    subjects = [["a1", "a2", "a3", "a4"], [], ["b1"], ["c1", "c2", "c3"]]
    assert key_findings(subjects) == ["a1", "a2", "b1", "c1", "c2"]
