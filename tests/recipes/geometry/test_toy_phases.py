"""The recipe `toy-phases` at full size, and its verdicts on data that ought to fail."""

import copy

from phasetrace.recipes.framework.workspace import Workspace
from phasetrace.recipes.geometry import toy_phases
from phasetrace.theory.toy_model import train_toy_model


def test_the_toy_recipe_from_the_command_line(tmp_path, cli):
    result = cli("reproduce", "toy-phases", "--out", tmp_path / "run", "--json")
    verdicts = {row["claim"]: row["verdict"] for row in result.json()}
    assert result.status == 0 and all({"claim", "paper", "measured", "verdict"} <= row.keys() for row in result.json())
    assert [claim for claim, verdict in verdicts.items() if verdict != "reproduced"] == [
        "That holds from random starts too",
        "With uniform classes there is no such compression",
        "From random starts, each control falls less often than the model",
        "They do from random starts too",
    ]
    assert cli("report", tmp_path / "run", "--charts", tmp_path / "charts", "--format", "svg").status == 0
    assert "squared error" in (tmp_path / "charts" / "toy-phases-1.svg").read_text()


def test_each_toy_verdict_can_go_the_other_way(tmp_path):
    settings = toy_phases.ToyPhasesSettings()
    results = toy_phases.run(Workspace(tmp_path, (0, 1, 2), {}), settings)
    swapped = copy.copy(results)
    for start in ("figure", "random"):
        swapped[start, "skewed classes"] = results["figure", "squared error"]
        swapped[start, "no bottleneck"] = swapped[start, "squared error"] = results["figure", "skewed classes"]
        swapped[start, "uniform classes"] = results["figure", "no bottleneck"]
    swapped["balanced", "skewed classes"] = [train_toy_model(0, "random", steps=1, learning_rate=0.5)]
    holds = [item.holds for item in toy_phases.judge(swapped, settings)]
    assert holds[:6] + holds[9:] == [False, False, True] + [False] * 7
    swapped = results | {("random", name): results["figure", name] for name in toy_phases.CONDITIONS}
    swapped["random", "uniform classes"] = results["figure", "no bottleneck"]
    swapped["figure", "skewed classes"] = [train_toy_model(0, steps=1)]
    swapped["figure", "squared error"] = [train_toy_model(0, learning_rate=1e-9)]
    holds = [item.holds for item in toy_phases.judge(swapped, settings)]
    assert [holds[1], *holds[4:9]] == [True, False, True, False, True, False]


def test_a_rate_that_diverges_is_named(tmp_path, cli):
    result = cli("reproduce", "toy-phases", "--set", "rate=1000", "--out", tmp_path)
    assert result.status == 2 and "diverges at a rate of 1000" in result.err
