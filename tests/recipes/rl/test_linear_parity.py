"""The recipe `linear-parity` at full size, and its verdicts on data that ought to fail."""

import numpy as np
import pytest

from phasetrace.recipes.framework.workspace import Workspace
from phasetrace.recipes.rl import linear_parity
from phasetrace.theory.recurrence import ideal_shares


@pytest.fixture(scope="module")
def linear(tmp_path_factory):
    return linear_parity.run(
        Workspace(tmp_path_factory.mktemp("linear"), (0,), {}), linear_parity.LinearParitySettings()
    )


def test_the_linear_model_follows_both_theorems(linear):
    assert np.abs(linear["shares"] - [ideal_shares(start, 8) for start in (0.25, 0.05, 0.01)]).max() < 0.03
    assert np.abs(linear["rounds"][:, :3] - [1, 4, 6]).max() <= 1
    assert [item.holds for item in linear_parity.judge(linear, linear_parity.LinearParitySettings())] == [True] * 9


@pytest.mark.parametrize(
    ("name", "spoil", "failing"),
    [
        ("long", lambda values: values + 0.05, {0}),
        ("first_bit", lambda values: values * 0.9, {1}),
        ("greedy", lambda values: np.roll(values, -1) * (np.arange(11) > 0) + (np.arange(11) == 10), {2}),
        ("shares", lambda values: values * 0.9, {3, 4, 5}),
        ("rounds", lambda values: values * 2, {6, 7}),
        ("rounds", lambda values: values * np.nan, {6, 7}),
        ("cost", lambda values: values * 2.0 ** (np.array([10, 20, 40, 80, 160]) / 10), {8}),
    ],
)
def test_each_of_its_verdicts_can_fail(linear, name, spoil, failing):
    evidence = linear_parity.judge(linear | {name: spoil(linear[name])}, linear_parity.LinearParitySettings())
    assert {index for index, item in enumerate(evidence) if not item.holds} == failing
