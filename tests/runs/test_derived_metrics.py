"""A metric that is added to the table reaches runs that were stored before it."""

import json
import math
import shutil
from pathlib import Path

import numpy as np
import pytest

from phasetrace import Geometry, Measurement, PhasetraceWarning, Run, trace
from phasetrace.runs import derived_metrics
from phasetrace.stats.geometry.metrics import SPECTRUM_METRICS, SpectrumMetric

from support import tiny


def stable_rank(eigenvalues):
    return eigenvalues.sum() / eigenvalues[0]


@pytest.fixture
def add_metric(monkeypatch):
    def add(compute=stable_rank):
        monkeypatch.setitem(SPECTRUM_METRICS, "stable_rank", SpectrumMetric("Stable rank", compute))

    return add


@pytest.fixture
def stored(tmp_path):
    return shutil.copytree(Path(__file__).parents[1] / "fixtures" / "run-format-1", tmp_path / "run")


@pytest.fixture
def reads(monkeypatch):
    """The keys whose arrays have been read."""
    keys, read_arrays = [], derived_metrics.read_arrays
    monkeypatch.setattr(derived_metrics, "read_arrays", lambda run, key: keys.append(key) or read_arrays(run, key))
    return keys


def added_rows(rows):
    return [row for row in rows if row["metric"] == "stable_rank"]


def file_contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_a_stored_run_gains_the_metric_and_is_not_rewritten(stored, add_metric, cli):
    before, files = Run.open(stored).rows(), file_contents(stored)
    add_metric()
    rows = Run.open(stored).rows()
    assert [row for row in rows if row["metric"] != "stable_rank"] == before
    shares = [row for row in before if row["metric"] == "top_share"]
    expected = [row | {"metric": "stable_rank", "value": pytest.approx(1 / row["value"])} for row in shares]
    assert added_rows(rows) == expected != []
    assert json.loads(cli("export", stored, "--format", "json").out) == rows
    assert file_contents(stored) == files


@pytest.mark.filterwarnings("ignore::phasetrace.PhasetraceWarning")
def test_every_variant_gains_the_rows_that_a_new_run_stores(tmp_path, add_metric, reads):
    model, measure = tiny.save(tmp_path / "model"), Geometry(tiny.texts(), layers="all", name="layers")
    trace(model, measure, tmp_path / "old")
    add_metric()
    fresh = trace(model, measure, tmp_path / "new").rows()
    assert not reads and len(added_rows(fresh)) > 1
    assert Run.open(tmp_path / "old").rows() == fresh


def test_the_spectrum_command_gives_the_metric(tmp_path, add_metric, cli):
    np.save(tmp_path / "features.npy", np.random.default_rng(0).normal(size=(40, 8)))
    add_metric()
    values = {row["metric"]: row["value"] for row in cli("spectrum", tmp_path / "features.npy", "--json").json()}
    assert values["stable_rank"] == pytest.approx(1 / values["top_share"])
    assert "stable_rank" in cli("spectrum", tmp_path / "features.npy").out


def test_a_function_that_works_in_place_changes_no_other_metric(stored, add_metric, monkeypatch):
    monkeypatch.setitem(SPECTRUM_METRICS, "spoiler", SpectrumMetric("Spoiler", lambda values: values.fill(1)))
    add_metric()
    rows = Run.open(stored).rows()
    expected = [1 / row["value"] for row in rows if row["metric"] == "top_share"]
    assert [row["value"] for row in added_rows(rows)] == pytest.approx(expected)


def test_replaced_weights_gain_it_too(stored, add_metric):
    manifest = json.loads((stored / "run.json").read_text())
    manifest["earlier"] = [[manifest["checkpoints"].pop()]]
    del manifest["checkpoints"][-1]
    (stored / "run.json").write_text(json.dumps(manifest))
    add_metric()
    series = [row["series"].partition("-")[2] for row in added_rows(Run.open(stored).rows(all_series=True))]
    assert series == ["earlier", "earlier-1", "", "", ""]


def test_a_run_that_lacks_nothing_reads_no_arrays(stored, reads):
    assert Run.open(stored).rows() and not reads


@pytest.mark.parametrize("undefined", [None, math.nan, math.inf])
def test_an_undefined_metric_is_left_out_and_its_arrays_are_read_once(stored, add_metric, reads, undefined):
    before = Run.open(stored).rows()
    add_metric(lambda _: undefined)
    run = Run.open(stored)
    assert run.rows() == run.rows() == before
    assert len(reads) == len(set(reads)) == 5


def test_missing_arrays_cost_only_the_new_rows_and_say_so(stored, add_metric):
    next((stored / "arrays").iterdir()).unlink()
    add_metric()
    with pytest.warns(PhasetraceWarning, match="cannot be added"):
        rows = Run.open(stored).rows()
    assert (len(added_rows(rows)), len(rows)) == (4, 39)


class Lookalike:
    """A user's measure with Geometry's settings, rows and arrays."""

    name = "geometry"

    def prepare(self, inputs):
        return Geometry(tiny.texts()).prepare(inputs)

    def __call__(self, lm):
        measured = Geometry(tiny.texts())(lm)
        rows = [row for row in measured.rows if row["metric"] != "top_share"]
        return Measurement(rows, measured.arrays)


@pytest.mark.filterwarnings("ignore::phasetrace.PhasetraceWarning")
def test_a_users_measure_gains_nothing(tmp_path, add_metric):
    before = trace(tiny.save(tmp_path / "model"), Lookalike(), tmp_path / "run").rows()
    add_metric()
    assert Run.open(tmp_path / "run").rows() == before != []
    assert all(row["metric"] != "top_share" for row in before)
