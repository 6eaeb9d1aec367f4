"""The two recipes that are quick enough to run whole, and their verdicts on data that ought to fail."""

import copy
import json

import numpy as np
import pytest

from phasetrace import reproduce
from phasetrace.recipes.framework.workspace import Workspace
from phasetrace.recipes.geometry import toy_phases
from phasetrace.recipes.rl import linear_parity
from phasetrace.theory.recurrence import ideal_shares
from phasetrace.theory.toy_model import descend


@pytest.fixture(scope="module")
def linear(tmp_path_factory):
    return linear_parity.run(Workspace(tmp_path_factory.mktemp("linear"), (0,), {}), linear_parity.Settings())


def test_the_linear_model_follows_both_theorems(linear):
    assert np.abs(linear["shares"] - [ideal_shares(start, 8) for start in (0.25, 0.05, 0.01)]).max() < 0.03
    assert np.abs(linear["rounds"][:, :3] - [1, 4, 6]).max() <= 1
    assert [one.holds for one in linear_parity.judge(linear, linear_parity.Settings())] == [True] * 9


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
    found = linear_parity.judge(linear | {name: spoil(linear[name])}, linear_parity.Settings())
    assert {at for at, one in enumerate(found) if not one.holds} == failing


def test_the_toy_recipe_from_the_command_line(tmp_path, cli):
    done = cli("reproduce", "toy-phases", "--out", tmp_path / "run", "--json")
    verdicts = {row["claim"]: row["verdict"] for row in done.json()}
    assert done.status == 0 and all({"claim", "paper", "measured", "verdict"} <= row.keys() for row in done.json())
    assert [claim for claim, verdict in verdicts.items() if verdict != "reproduced"] == [
        "That holds from random starts too",
        "With uniform classes there is no such compression",
        "From random starts, each control falls less often than the model",
        "They do from random starts too",
    ]
    assert cli("report", tmp_path / "run", "--charts", tmp_path / "charts", "--format", "svg").status == 0
    assert "squared error" in (tmp_path / "charts" / "toy-phases-1.svg").read_text()


def test_each_toy_verdict_can_go_the_other_way(tmp_path):
    settings = toy_phases.Settings()
    found = toy_phases.run(Workspace(tmp_path, (0, 1, 2), {}), settings)
    swapped = copy.copy(found)
    for start in ("figure", "random"):
        swapped[start, "skewed classes"] = found["figure", "squared error"]
        swapped[start, "no bottleneck"] = swapped[start, "squared error"] = found["figure", "skewed classes"]
        swapped[start, "uniform classes"] = found["figure", "no bottleneck"]
    swapped["balanced", "skewed classes"] = [descend(0, "random", steps=1, rate=0.5)]
    holds = [one.holds for one in toy_phases.judge(swapped, settings)]
    assert holds[:6] + holds[9:] == [False, False, True] + [False] * 7
    swapped = found | {("random", name): found["figure", name] for name in toy_phases._VARIANTS}
    swapped["random", "uniform classes"] = found["figure", "no bottleneck"]
    swapped["figure", "skewed classes"] = [descend(0, steps=1)]
    swapped["figure", "squared error"] = [descend(0, rate=1e-9)]
    holds = [one.holds for one in toy_phases.judge(swapped, settings)]
    assert [holds[1], *holds[4:9]] == [True, False, True, False, True, False]


def test_changed_settings_or_fewer_seeds_make_an_analogue_that_is_kept_apart(tmp_path):
    changed = reproduce("toy-phases", tmp_path, settings={"steps": 40})
    picked = reproduce("toy-phases", tmp_path, seeds=[2])
    reproduce("toy-phases", tmp_path, seeds=[3])
    assert {one.verdict for one in changed + picked} == {"not run"}
    assert (changed[0].analogue, changed[9].analogue, picked[1].analogue) == ("disagrees", "agrees", "agrees")
    stored = [json.loads(path.read_text()) for path in (tmp_path / "claims").iterdir()]
    assert sorted((one["settings"]["steps"], one["seeds"][0]) for one in stored) == [(40, 0), (300, 2), (300, 3)]


def test_a_rate_that_diverges_is_named(tmp_path, cli):
    done = cli("reproduce", "toy-phases", "--set", "rate=1000", "--out", tmp_path)
    assert done.status == 2 and "diverges at a rate of 1000" in done.err
