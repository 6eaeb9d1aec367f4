"""Which series count as one curve."""

import pytest

from phasetrace.runs.records import Series


@pytest.mark.parametrize("examples", ["probe", "task", "data"])
def test_a_builtin_measure_is_one_curve_under_any_name_and_a_users_is_not(examples):
    builtin, users = {examples: "abc"}, {examples: "abc", "code": "fingerprint"}
    assert Series("first", builtin).curve == Series("second", builtin).curve
    assert Series("first", users).curve != Series("second", users).curve
    assert Series("first", users).curve == Series("first", dict(users)).curve
