"""A measurement is never forgotten, since its weights may be gone."""

import json
import shutil

import pytest

from phasetrace import Geometry, trace

from support import tiny

pytestmark = pytest.mark.filterwarnings("ignore::phasetrace.PhasetraceWarning")


def curves(run):
    found = {}
    for row in run.rows(all_series=True):
        if row["metric"] == "rankme":
            curve = found.setdefault(row["series"].partition("-")[2] or "current", {})
            assert curve.setdefault(row["step"], row["value"]) is row["value"]
    return found


@pytest.fixture
def sweep(work):
    return lambda: trace(work.series, Geometry(work.probe), work.out)


def test_rotated_checkpoints_stay_on_the_curve_when_a_sibling_is_resharded(work, sweep):
    before = curves(sweep())
    for folder in (work.folders[0], work.folders[2]):
        shutil.rmtree(folder)
    tiny.save(work.folders[2], seed=270, max_shard_size="20KB")
    assert curves(sweep()) == before == curves(sweep())


def test_each_training_in_a_folder_keeps_its_whole_curve(work, sweep, cli):
    trainings = [curves(sweep())["current"]]
    for seed in (1, 2):
        shutil.rmtree(work.series)
        for step in (30, 30 + seed):
            tiny.save(work.series / f"checkpoint-{step}", seed=100 * seed + step)
        trainings.append(curves(run := sweep())["current"])
        assert list(trainings[-1]) == [30, 30 + seed] and run.status == "finished" and not run.failures()
    assert curves(run) == dict(zip(("earlier-1", "earlier-2", "current"), trainings, strict=True))
    assert "--all-series" in cli("export", work.out).err
    assert cli("export", work.out, "--all-series", "--json").json() == run.rows(all_series=True)
    assert "weights that have been replaced" in (work.out / "report.html").read_text()


def test_rows_outlast_weights_that_break(work, sweep):
    before = curves(sweep())["current"]
    (work.folders[1] / "config.json").unlink()
    (work.folders[1] / "model.safetensors").write_bytes(b"cut short")
    assert curves(trace(work.folders, Geometry(work.probe), work.out))["earlier-1"] == {30: before[30]}


def test_rows_that_the_manifest_no_longer_lists_are_reached(work, sweep):
    before, manifest = curves(run := sweep())["current"], json.loads((work.out / "run.json").read_text())
    manifest["checkpoints"][0]["weights"] = None
    (work.out / "run.json").write_text(json.dumps(manifest))
    assert curves(run) == {"earlier": {0: before.pop(0)}, "current": before}
