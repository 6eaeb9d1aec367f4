"""The recipe `toy-phases` at full size, and its verdicts on data that ought to fail."""

from dataclasses import replace

import numpy as np
import pytest

from phasetrace.recipes.framework.workspace import Workspace
from phasetrace.recipes.geometry import toy_phases
from phasetrace.recipes.geometry.support.large_toy import judge_large_toy, largest_fall
from phasetrace.theory.toy_model import train_toy_model, weighted_toy_rankme

SETTINGS = toy_phases.ToyPhasesSettings()


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    return toy_phases.run(Workspace(tmp_path_factory.mktemp("toy"), (0, 1, 2), {}), SETTINGS)


@pytest.mark.slow
def test_the_toy_recipe_from_the_command_line(tmp_path, cli):
    result = cli("reproduce", "toy-phases", "--out", tmp_path / "run", "--json")
    verdicts = {row["claim"]: row["verdict"] for row in result.json()}
    assert result.status == 0 and all({"claim", "paper", "measured", "verdict"} <= row.keys() for row in result.json())
    assert [claim for claim, verdict in verdicts.items() if verdict != "reproduced"] == [
        "That holds from random starts too",
        "With uniform classes there is no such compression",
        "From random starts, each control falls less often than the model",
        "They do from random starts too",
        "Nor does a model with no bottleneck",
    ]
    assert cli("report", tmp_path / "run", "--charts", tmp_path / "charts", "--format", "svg").status == 0
    assert "squared error" in (tmp_path / "charts" / "toy-phases-1.svg").read_text()


def test_each_verdict_on_four_classes_can_go_either_way(results):
    def holds(changes):
        judged = toy_phases.judge(replace(results, four_classes=runs | changes), SETTINGS)
        return [bool(item.holds) for item in judged[:13]]

    runs, agreeing, contrary = results.four_classes, {}, {}
    for start in ("figure", "random"):
        agreeing[start, "skewed classes"] = runs["figure", "skewed classes"]
        contrary[start, "skewed classes"] = [train_toy_model(0, steps=1)]
        for control in ("uniform classes", "no bottleneck", "squared error"):
            agreeing[start, control] = runs["figure", "no bottleneck"]
            contrary[start, control] = runs["figure", "skewed classes"]
    contrary["balanced", "skewed classes"] = [train_toy_model(0, "random", steps=1, learning_rate=0.5)]
    assert holds(agreeing) == [True] * 13 and holds(contrary) == [False] * 13
    assert not holds({("figure", "squared error"): [train_toy_model(0, learning_rate=1e-9)]})[4]


def test_each_verdict_on_the_large_model_can_go_either_way(results):
    def holds(main, controls):
        rankme = dict.fromkeys(results.large.rankme, controls) | {"skewed classes": main}
        return [item.holds for item in judge_large_toy(replace(results.large, rankme=rankme))]

    falling, level = results.large.rankme["skewed classes"], results.large.rankme["squared error"]
    assert holds(falling, level) == [True] * 4
    assert holds(falling, falling) == [True] + [False] * 3
    assert holds(level, level) == [False] + [None] * 3
    assert toy_phases.draw(results, SETTINGS)[-1].panels[1].lines[0].name == "no bottleneck"


def test_a_collapse_at_the_start_is_no_compression():
    assert largest_fall(np.array([16, 16.1, 8, 2, 10, 12.0]), after_rise=1.5) == 0
    assert largest_fall(np.array([16, 2, 10, 8, 12.0]), after_rise=1.5) == pytest.approx(0.2)


def test_the_weighted_model_follows_the_gradient_of_its_weighted_loss():
    import torch

    rng, frequencies = np.random.default_rng(0), torch.tensor([4.0, 2, 1, 1, 1])
    features, head = (torch.tensor(rng.normal(0, 1e-6, shape), requires_grad=True) for shape in ((5, 3), (3, 5)))
    optimizer = torch.optim.SGD([features, head], lr=0.5)
    for _ in range(150):
        optimizer.zero_grad()
        (-(features @ head).log_softmax(dim=1).diagonal() * frequencies / 4).sum().backward()
        optimizer.step()
    shares = torch.linalg.svdvals(features.detach()) ** 2 / features.detach().square().sum()
    ours = weighted_toy_rankme(0, frequencies.double().numpy(), width=3, steps=[150])
    assert ours == pytest.approx([float(torch.special.entr(shares).sum().exp())], rel=1e-6)


def test_a_rate_that_diverges_is_named(tmp_path, cli):
    result = cli("reproduce", "toy-phases", "--set", "rate=1000", "--out", tmp_path)
    assert result.status == 2 and "diverges at a rate of 1000" in result.err
