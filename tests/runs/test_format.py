"""A stored run of each format version must open, whole, in every later release. Never rewrite these fixtures."""

import html
import json
import shutil
from pathlib import Path

import pytest

from phasetrace import (
    GRPO,
    NTP,
    Geometry,
    Parity,
    PhasetraceError,
    PhasetraceWarning,
    Run,
    Scratch,
    compare_stages,
    find_phases,
    train,
    write_report,
)
from phasetrace.runs.storage.manifest import FORMAT

FIXTURES = Path(__file__).parents[1] / "fixtures"


@pytest.fixture(params=range(1, FORMAT + 1))
def stored(request, tmp_path):
    return shutil.copytree(FIXTURES / f"run-format-{request.param}", tmp_path / "run")


def test_a_stored_run_opens_whole(stored):
    run = Run.open(stored)
    written = [json.loads(line) for file in (stored / "metrics").iterdir() for line in file.read_text().splitlines()]
    assert sorted(row["value"] for row in run.rows(all_series=True)) == sorted(row["value"] for row in written)
    assert [checkpoint.stage for checkpoint in run.checkpoints()] == ["pretrain"] * 4 + ["sft"]
    assert run.arrays(run.checkpoints()[0])["last/eigenvalues"].shape == (32,)
    assert [phase.name for phase in find_phases(run)] == ["warmup", "expansion"]
    assert all(shift.low < shift.after - shift.before < shift.high for shift in compare_stages(run)[:1])
    assert '"Score": "training loss"' in write_report(run).read_text()


def test_a_later_format_asks_for_an_upgrade(stored):
    (stored / "run.json").write_text(json.dumps({"format": FORMAT + 1}))
    with pytest.raises(PhasetraceError, match="from a later phasetrace"):
        Run.open(stored)


def test_rows_that_two_writers_both_made_count_once(stored):
    rows = Run.open(stored).rows()
    shutil.copy(next((stored / "metrics").iterdir()), stored / "metrics" / "second-writer.jsonl")
    assert Run.open(stored).rows() == rows


def test_a_damaged_line_costs_its_own_measurement_and_says_so(stored):
    before, log = Run.open(stored).rows(), next((stored / "metrics").iterdir())
    log.write_text("{" + log.read_text())
    with pytest.warns(PhasetraceWarning, match="damaged line"):
        assert Run.open(stored).rows() == [row for row in before if row["step"] != 0]


@pytest.mark.parametrize("format", range(1, FORMAT + 1))
def test_a_stored_training_opens_with_its_parent_and_goes_on(tmp_path, format):
    folder = shutil.copytree(FIXTURES / f"training-format-{format}", tmp_path / "runs")
    parent, branch = Run.open(folder / "pretrain"), Run.open(folder / "grpo")
    assert [(step["step"], step["sequences"]) for step in parent.steps()] == [(1, 4), (2, 8)]
    assert {row["measure"] for row in parent.rows()} == {"geometry", "accuracy", "loss", "training"}
    assert len(branch.samples(branch.checkpoints()[-1])) == 4 * 3
    assert "1 step of GRPO from step 2 of pretrain" in write_report(branch).read_text()
    longer = train(parent, GRPO(Parity(4), prompts=4, updates=2, beta=0.1), steps=2, out=branch)
    assert [step["sequences"] for step in longer.steps()] == [16, 16] and "clipped" in longer.steps()[1]


def test_a_training_under_earlier_methods_keeps_its_curves(tmp_path):
    run = Run.open(shutil.copytree(FIXTURES / "training-format-1", tmp_path / "runs") / "pretrain")
    task, before = Parity(4), run.rows()

    def go_on(steps):
        objective, model = NTP(task.demonstrations(p_long=0.5), batch_size=4), Scratch(layers=1, width=4, heads=1)
        settings = {"steps": steps, "measure_at": 1, "schedule": "constant", "out": run.path}
        return train(model, objective, measures=[Geometry(task.probe())], **settings)

    assert go_on(2).rows() == before
    longer = go_on(4)
    assert {row["step"] for row in longer.rows() if row["metric"] == "rankme"} == {2, 3, 4}
    assert "RankMe (earlier settings)" in write_report(longer).read_text()


@pytest.mark.parametrize("format", range(1, FORMAT + 1))
def test_a_stored_reproduction_opens_whole(tmp_path, format):
    folder = shutil.copytree(FIXTURES / f"reproduction-format-{format}", tmp_path / "run")
    written, page = json.loads(next((folder / "claims").iterdir()).read_text()), write_report(folder).read_text()
    assert len(written["claims"]) == 13 and all(html.escape(claim["claim"]) in page for claim in written["claims"])
    assert page.count("<figure") == len(written["figures"]) == 2
