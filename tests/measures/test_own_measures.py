"""Measures that users write: plain functions, declared features, and comparisons with a reference checkpoint."""

import json
import runpy
import shutil
import sys
from collections import deque
from functools import partial
from pathlib import Path

import numpy as np
import pandas
import pytest

from phasetrace import (
    LM,
    Examples,
    FeatureRequest,
    Geometry,
    Loss,
    Measurement,
    PhasetraceError,
    PhasetraceWarning,
    Run,
    trace,
    train,
)
from phasetrace.analysis.behaviour_curves import leading_curves
from phasetrace.analysis.traces import read_behaviour
from phasetrace.report.charts.vega_lite import axis_title

from support import tiny
from support import training as small

TEXTS = tiny.texts(40)


def values(run, measure, metric=None):
    return [row["value"] for row in run.rows() if row["measure"] == measure and metric in (None, row["metric"])]


def plain_features(folder, layer=-1):
    lm = LM.load(folder)
    return np.stack([tiny.plain_states(lm.model, ids)[layer][-1] for ids in lm.tokenizer(TEXTS)["input_ids"]])


def distance(first, second):
    return np.linalg.norm(plain_features(first) - plain_features(second))


def mean_norm(lm, texts=TEXTS):
    return np.linalg.norm(lm.features(texts), axis=1).mean()


class Shift:
    def __init__(self, reference):
        self.feature_request, self.reference_checkpoint = FeatureRequest(TEXTS), reference

    def __call__(self, lm, features, reference):
        return np.linalg.norm(features["last"] - reference.features["last"])


class Keep:
    """Stores the features that it is given, and then overwrites them."""

    def __init__(self, **options):
        self.feature_request = FeatureRequest(TEXTS, **options)

    def __call__(self, lm, features):
        arrays = {layer: matrix.copy() for layer, matrix in features.items()}
        for matrix in features.values():
            matrix[:] = 0
        return Measurement([{"variant": "all", "metric": "layers", "value": len(arrays)}], arrays)


@pytest.fixture
def passes(monkeypatch):
    calls, extract = [], LM.extract_features
    monkeypatch.setattr(LM, "extract_features", lambda *given, **named: calls.append(1) or extract(*given, **named))
    return calls


def test_a_plain_function_is_measured_once_and_again_when_its_data_change(work, loads):
    run = trace(work.series, mean_norm, out=work.out)
    expected = [np.linalg.norm(plain_features(folder), axis=1).mean() for folder in work.folders]
    assert values(run, "mean_norm", "mean_norm") == pytest.approx(expected)
    trace(work.series, mean_norm, out=work.out)
    assert len(loads) == 3
    for texts in (TEXTS[:5], TEXTS[:6], TEXTS[:6]):
        trace(work.series, partial(mean_norm, texts=texts), out=work.out)
    assert len(loads) == 9


def test_an_array_that_a_measure_holds_counts_in_full(work):
    class Weighted:
        def __init__(self, weights):
            self.weights = weights

        def __call__(self, lm):
            return {"sum": self.weights.sum()}

    # Its repr leaves the middle out.
    weights = np.zeros(5000)
    trace(work.folders[0], Weighted(weights), out=work.out)
    weights[2500] = 3
    assert values(trace(work.folders[0], Weighted(weights), out=work.out), "Weighted")[-1] == 3


@pytest.mark.parametrize("kind", ["examples", "series", "frame", "deque"])
def test_any_object_that_a_measure_reads_counts_by_its_content(work, loads, kind):
    holders = {
        "examples": (Examples, lambda held: held.texts()),
        "series": (pandas.Series, list),
        "frame": (lambda texts: pandas.DataFrame({"text": texts}), lambda held: list(held["text"])),
        "deque": (deque, list),
    }
    hold, read = holders[kind]
    texts = tiny.texts(200)
    for middle in ("w1 w2", "w1 w2", "w3 w4 w5"):
        held = hold([*texts[:100], middle, *texts[100:]])
        run = trace(work.folders[0], partial(lambda lm, held: len("".join(read(held))), held=held), out=work.out)
        assert values(run, "lambda") == [len("".join(texts) + middle)]
    assert len(loads) == 2


def test_rows_may_hold_numpys_numbers_and_leave_out_the_variant(work):
    run = trace(work.folders[0], lambda lm: Measurement([{"metric": "m", "value": np.float32(2)}]), out=work.out)
    assert [(row["variant"], row["value"]) for row in run.rows()] == [("all", 2)]


def test_a_measure_that_raises_is_named_and_the_others_are_taken(work):
    def broken(lm):
        return {}["k"]

    with pytest.warns(PhasetraceWarning, match="broken: KeyError"):
        run = trace(work.folders[0], [broken, mean_norm], out=work.out)
    assert len(values(run, "mean_norm")) == 1


def test_a_request_without_a_parameter_for_it_is_refused(work):
    class Forgetful(Keep):
        def __call__(self, lm):
            return 0

    with pytest.raises(PhasetraceError, match="parameter named `features`"):
        trace(work.series, Forgetful(), out=work.out)


def test_a_function_gives_the_same_number_in_a_training(tmp_path):
    run = train(small.lm(), small.objective("sft"), measures=[mean_norm], steps=2, out=tmp_path / "run")
    assert values(run, "mean_norm")[-1] == pytest.approx(mean_norm(LM.load(run.checkpoints()[-1])))


@pytest.mark.parametrize("returned", [None, "high", {}, {"a": "b"}, [1.0], np.ones(3), Measurement()], ids=repr)
def test_a_result_that_is_no_number_is_refused(work, returned):
    with pytest.raises(PhasetraceError, match="must return a number"):
        trace(work.series, lambda lm: returned, out=work.out)


@pytest.mark.parametrize("wrap", [float, lambda nan: Measurement([{"variant": "v", "metric": "m", "value": nan}])])
def test_nan_fails_one_checkpoint(work, wrap):
    results = iter([1.0, np.nan, 2.0])
    with pytest.warns(PhasetraceWarning):
        run = trace(work.series, lambda lm: wrap(next(results)), out=work.out)
    assert values(run, "lambda") == [1, 2] and len(run.failures()) == 1


def test_requests_share_a_pass_with_geometry_and_get_rows_in_their_own_order(work, passes):
    alone = trace(work.folders[0], Geometry(TEXTS), out=work.out.with_name("alone"))
    passes.clear()
    run = trace(work.folders[0], [Keep(layers=[1, "last"]), Geometry(TEXTS), Keep(layers=2)], out=work.out)
    assert len(passes) == 1
    assert values(run, "geometry") == values(alone, "geometry")
    (checkpoint,) = run.checkpoints()
    found = {**run.arrays(checkpoint, "Keep"), **run.arrays(checkpoint, "Keep-2")}
    for name, layer in {"layer-1": 1, "layer-2": 2, "last": -1}.items():
        assert found[name] == pytest.approx(plain_features(work.folders[0], layer), abs=1e-4)


@pytest.mark.parametrize("options", [{"max_tokens": 3}, {"pooling": "mean"}, {"pooling": "tokens"}], ids=str)
def test_other_options_get_a_pass_of_their_own(work, passes, options):
    run = trace(work.folders[0], [Geometry(TEXTS), Keep(**options)], out=work.out)
    assert len(passes) == 2
    expected = LM.load(work.folders[0]).features(TEXTS, **options)
    assert run.arrays(run.checkpoints()[0], "Keep")["last"] == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize(
    "reference, pairs", [("first", [(0, 0), (1, 0), (2, 0)]), ("previous", [(1, 0), (2, 1)])], ids=["first", "previous"]
)
def test_a_reference_costs_no_second_load_or_pass(work, loads, passes, reference, pairs):
    run = trace(work.series, [Geometry(TEXTS), Shift(reference)], out=work.out)
    assert (len(loads), len(passes)) == (3, 3)
    trace(work.series, [Geometry(TEXTS), Shift(reference)], out=work.out)
    assert len(loads) == 3
    expected = [distance(work.folders[now], work.folders[then]) for now, then in pairs]
    assert values(run, "Shift") == pytest.approx(expected, abs=1e-3)


def test_a_named_reference_is_loaded_once_and_new_weights_under_its_name_count(work, tmp_path, loads):
    for seed in (7, 8):
        base = tiny.save(tmp_path / "base", seed=seed)
        run = trace(work.series, Shift(str(base)), out=work.out)
        assert values(run, "Shift") == pytest.approx([distance(folder, base) for folder in work.folders], abs=1e-3)
    assert len(loads) == 8


def test_a_checkpoint_added_between_two_changes_only_the_comparisons_beside_it(work, loads):
    trace(work.series, Shift("previous"), out=work.out)
    loads.clear()
    folders = [*work.folders[:2], tiny.save(work.series / "checkpoint-100", seed=100), work.folders[2]]
    run = trace(work.series, Shift("previous"), out=work.out)
    assert len(loads) == 3
    assert values(run, "Shift") == pytest.approx(
        [distance(*folders[index : index + 2]) for index in range(3)], abs=1e-3
    )


def test_a_broken_reference_fails_the_comparison_and_never_gives_way_to_another(work):
    (work.folders[1] / "model.safetensors").write_bytes(b"cut")
    with pytest.warns(PhasetraceWarning):
        run = trace(work.series, [Shift("previous"), mean_norm], out=work.out)
    assert not values(run, "Shift") and "Its reference" in list(run.failures().values())[-1]
    assert len(values(run, "mean_norm")) == 2


def test_a_training_refuses_a_reference_before_it_starts(tmp_path):
    with pytest.raises(PhasetraceError, match="trace the saved checkpoints"):
        train(small.lm(), small.objective("sft"), measures=[Shift("first")], steps=1, out=tmp_path / "run")


def test_every_row_is_drawn_and_none_is_read_as_a_built_in_one(work, cli):
    names = [("layer:3", "pass@k"), ("layer-2", "rankme"), ("sampled", "pass@4"), ("round:x", "loss")]
    names += [("held-out", f"metric {number}") for number in range(5)]

    def own(lm):
        value = float(mean_norm(lm))
        rows = [{"variant": variant, "metric": metric, "value": value} for variant, metric in names]
        return Measurement(rows, details={"kind": "accuracy"})

    run = trace(work.series, [own, Loss(TEXTS), Geometry(TEXTS)], out=work.out)
    (read,) = [series for series in read_behaviour([run]) if series.series.measure == "own"]
    curves = leading_curves(read)
    assert [(curve.variant, curve.metric) for curve in curves] == names
    page = (run.path / "report.html").read_text()
    assert all(json.dumps(axis_title(f"own {metric}", 140)) in page for _, metric in names)
    assert [cli(command, run.path).status for command in ("compare", "phases", "export")] == [0] * 3


def test_the_example_gives_the_cosines_of_the_plain_forward_pass(work, tmp_path, monkeypatch, passes):
    (tmp_path / "texts.txt").write_text("\n".join(TEXTS))
    script = shutil.copy(Path(__file__).parents[2] / "examples" / "own_measure.py", tmp_path)
    monkeypatch.setattr(sys, "argv", [script, str(work.series), str(tmp_path / "texts.txt"), str(work.out)])
    runpy.run_path(script, run_name="__main__")
    units = [rows / np.linalg.norm(rows, axis=1, keepdims=True) for rows in map(plain_features, work.folders)]
    expected = [1 - (rows * units[0]).sum(axis=1).mean() for rows in units]
    assert values(Run.open(work.out), "Drift", "mean") == pytest.approx(expected, abs=1e-5)
    assert len(passes) == 3
