"""Branches, seeds and samples in the report."""

import json
import re
import shutil
from statistics import fmean

import pytest

from phasetrace import GRPO, NTP, Accuracy, Geometry, Parity, PhasetraceError, Problems, Scratch, train, write_report

from support import training as small

pytestmark = pytest.mark.filterwarnings("ignore::phasetrace.PhasetraceWarning")


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    """Three seeds of pretraining, each with a branch from its step 4."""
    folder, task = tmp_path_factory.mktemp("seeds"), Parity(8)
    watch = [Geometry(task.probe()), Accuracy(task)]
    for seed in range(3):
        shared = {"measures": watch, "measure_at": 2, "seed": seed}
        objective = NTP(task.demonstrations(0.5), batch_size=10)
        pre = train(Scratch(width=16), objective, out=folder / f"pre-seed{seed}", steps=6, save_at=[4], **shared)
        train(pre.checkpoints()[1], GRPO(task, prompts=2), out=folder / f"grpo-seed{seed}", steps=2, **shared)
    return folder


def panel(page, title, name="training"):
    specs = json.loads(re.search(r'id="specs">(.*?)</script>', page.read_text())[1])
    cell = next(cell for cell in specs[name]["vconcat"][0]["concat"] if cell["title"]["text"] == [title])
    return next(layer["data"]["values"] for layer in cell["layer"] if layer["mark"]["type"] == "line")


def test_a_branch_leaves_its_parents_curve_where_it_started(runs):
    points = panel(runs / "grpo-seed0" / "report.html", "RankMe")
    parent, branch = ([row for row in points if row["Curve"] == name] for name in ("pre-seed0", "grpo-seed0"))
    assert [row["x"] for row in parent] == [0, 20, 40, 60] and [row["x"] for row in branch] == [40, 56]
    assert branch[0]["leaves"] and branch[0]["value"] == parent[2]["value"]


@pytest.mark.parametrize("axis", ["step", "tokens"])
def test_steps_and_tokens_can_be_the_axis(runs, tmp_path, axis):
    points = panel(write_report(runs / "grpo-seed0", tmp_path / "r.html", axis=axis), "Sampled accuracy")
    logs = [[json.loads(line) for line in (runs / name / "steps.jsonl").open()] for name in ("pre-seed0", "grpo-seed0")]
    assert points[-1]["x"] == logs[0][3][axis] + logs[1][-1][axis]
    with pytest.raises(PhasetraceError, match="step, sequences or tokens"):
        write_report(runs / "grpo-seed0", tmp_path / "r.html", axis="time")


def test_seeds_become_a_mean_and_a_range(runs, tmp_path):
    page = write_report(sorted(runs.glob("grpo-*")), tmp_path / "r.html")
    ends = [panel(runs / f"grpo-seed{seed}" / "report.html", "RankMe")[-1]["value"] for seed in range(3)]
    points = panel(page, "RankMe")
    assert {row["Curve"] for row in points} == {"pre (3 seeds)", "grpo (3 seeds)"}
    assert [points[-1][part] for part in ("value", "low", "high")] == pytest.approx([fmean(ends), min(ends), max(ends)])
    assert "over the seeds" in page.read_text()


def test_other_settings_are_never_taken_for_another_seed(runs, tmp_path):
    task = Parity(8)
    shared = {"measures": [Geometry(task.probe()), Accuracy(task)], "measure_at": 2, "steps": 2, "seed": 1}
    start = runs / "pre-seed1" / "checkpoints"
    faster = train(start / "step-4", GRPO(task, prompts=2), out=tmp_path / "faster", learning_rate=1e-2, **shared)
    later = train(start / "step-6", GRPO(task, prompts=2), out=tmp_path / "later", **shared)
    points = panel(write_report([runs / "grpo-seed0", faster, later], tmp_path / "r.html"), "RankMe")
    assert {row["Curve"] for row in points} == {"pre (2 seeds)", "grpo-seed0", "faster", "later"}


def test_runs_that_are_copied_together_find_each_other_and_a_lost_parent_is_named(runs, tmp_path):
    for name in ("pre-seed0", "grpo-seed0"):
        shutil.copytree(runs / name, tmp_path / name)
    manifest = tmp_path / "grpo-seed0" / "run.json"
    manifest.write_text(manifest.read_text().replace(f'"run": "{runs}', '"run": "/gone'))
    assert len(panel(write_report(tmp_path / "grpo-seed0"), "RankMe")) == 6
    shutil.rmtree(tmp_path / "pre-seed0")
    page = write_report(tmp_path / "grpo-seed0")
    assert [row["x"] for row in panel(page, "RankMe")] == [40, 56] and "is gone or replaced" in page.read_text()


def test_the_page_draws_and_shows_samples(runs, visit, tmp_path):
    with visit(write_report(sorted(runs.iterdir()), tmp_path / "r.html", charts=tmp_path, with_texts=True)) as page:
        assert "2 steps of GRPO from step 4 of pre" in page.locator("#findings").inner_text()
        drawn = {
            name: page.locator(f'[data-chart="{name}"] svg').text_content() for name in ("training", "formats", "steps")
        }
        assert (
            "Sequences seen" in drawn["training"]
            and "Share of short answers" in drawn["formats"]
            and "Entropy" in drawn["steps"]
        )
        assert Parity(8).test_problems[0].prompt in page.locator("#samples").inner_text()
    assert (tmp_path / "training.png").read_bytes().startswith(b"\x89PNG")


def test_a_short_branch_gets_a_fair_share_of_its_parents_axis_and_a_paired_verdict(tmp_path):
    task = Parity(8)
    shared = {"measures": [Geometry(task.probe()), Accuracy(task)], "save_at": [], "measure_at": "linear:2"}
    objective = NTP(task.demonstrations(0.5), batch_size=40)
    parent = train(Scratch(width=16, layers=1), objective, out=tmp_path / "long", steps=10, **shared)
    branch = train(parent, GRPO(task, prompts=2), out=tmp_path / "brief", steps=1, learning_rate=1e-9, **shared)
    page = branch.path / "report.html"
    places = [row["x"] for row in panel(page, "RankMe") if row["Curve"] == "brief"]
    assert places[-1] == 1 and 0.25 < places[-1] - places[0] < 0.35, "its 8 sequences are 2% of all"
    assert "Greedy accuracy shows no clear change" in page.read_text() and "+8" in page.read_text()


def test_prompts_and_names_stay_text(visit, tmp_path):
    hostile = "</td><img src=x onerror=alert(1)> \x1b[2J"
    task = Problems([{"prompt": f"w{index} {hostile}", "answer": hostile} for index in range(9)], test_size=4)
    watch = Accuracy(task, max_new_tokens=3)
    run = train(
        small.lm(), GRPO(task, max_new_tokens=3), measures=watch, out=tmp_path / "<b>'\"", steps=1, stage=hostile
    )
    with visit(run.path / "report.html") as page:
        assert "<img src=x onerror=alert(1)> \\x1b[2J" in page.locator("#samples").inner_text()
        assert page.locator("main img, main b").count() == 0
