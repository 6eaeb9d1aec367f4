import gc
import json
import os
import re
import shutil
import weakref

import pytest
import torch

from phasetrace import LM, Geometry, PhasetraceError, PhasetraceWarning, Run, Spectrum, checkpoints, plan_trace, trace
from phasetrace.analysis.traces import read_traces
from phasetrace.checkpoints import file_digests
from phasetrace.runs.records import COLUMNS
from phasetrace.sweep import runner

from support import tiny

pytestmark = pytest.mark.filterwarnings("ignore::phasetrace.PhasetraceWarning")


def sweep_of(work, **options):
    return trace(work.series, Geometry(work.probe, **options), work.out)


def curve(run, **filters):
    return {row["step"]: row["value"] for row in run.rows(**filters) if row["metric"] == "rankme"}


def test_rows_are_the_spectra_of_the_checkpoints(work):
    run = trace(checkpoints(work.series), [Geometry(tiny.texts())], out=work.out)
    spectra = [Spectrum.from_features(LM.load(folder).features(tiny.texts())) for folder in work.folders]
    assert curve(run) == pytest.approx(
        {step: spectrum.rankme() for step, spectrum in zip((0, 30, 270), spectra, strict=True)}
    )
    assert {tuple(row) for row in run.rows()} == {COLUMNS}
    assert run.arrays(run.checkpoints()[1])["last/eigenvalues"] == pytest.approx(spectra[1].eigenvalues)
    assert (run.status, (run.path / "report.html").is_file()) == ("finished", True)


def test_results_of_a_load_that_dropped_tensors_are_measured_again_once(work, loads):
    sweep_of(work)
    details = sorted((work.out / "details").iterdir())[0]
    stored = json.loads(details.read_text())
    details.write_text(json.dumps(stored | {"notes": ["It has tensors that its config does not use: weight_scale."]}))
    for _ in range(2):
        assert (len(curve(sweep_of(work))), len(loads)) == (3, 4)


def test_a_second_run_loads_only_what_is_new_whatever_the_batch_size(work, loads):
    rows = sweep_of(work).rows()
    assert trace(work.series, Geometry(work.probe), work.out, batch_tokens=50).rows() == rows
    assert len(loads) == 3
    run = trace(tiny.save(work.series / "checkpoint-100", seed=9), Geometry(work.probe), work.out)
    assert (list(curve(run)), len(loads)) == ([0, 30, 100, 270], 4)


def test_several_measures_share_one_load(work, loads):
    run = trace(work.series, [Geometry(work.probe), Geometry(work.probe, pooling="mean")], work.out)
    assert ({row["measure"] for row in run.rows()}, len(loads)) == ({"geometry", "geometry-2"}, 3)


def test_changed_weights_are_measured_again_even_with_the_old_size_and_time(work, loads, monkeypatch, hub):
    monkeypatch.setattr(file_digests, "_WORTH_REMEMBERING", 0)
    monkeypatch.setattr(file_digests, "_SETTLED_NS", 0)
    before, file = curve(sweep_of(work)), work.folders[1] / "model.safetensors"
    stat = file.stat()
    file.write_bytes((tiny.save(work.out.parent / "other", seed=5) / "model.safetensors").read_bytes())
    os.utime(file, ns=(stat.st_atime_ns, stat.st_mtime_ns))
    after = curve(sweep_of(work), all_series=True)
    assert (after[0], after[270], len(loads)) == (before[0], before[270], 4)
    assert after[30] != pytest.approx(before[30])


def test_the_old_number_goes_even_if_the_new_weights_fail(work):
    sweep_of(work)
    (work.folders[1] / "model.safetensors").write_bytes(b"cut short")
    (work.folders[2] / "model.safetensors").unlink()
    assert list(curve(sweep_of(work))) == [0]


def test_deleted_checkpoints_stay_unless_their_folder_was_trained_into_again(work):
    sweep_of(work)
    shutil.rmtree(work.folders[0])
    with pytest.warns(PhasetraceWarning, match="earlier measurements of checkpoint-0"):
        assert list(curve(sweep_of(work))) == [0, 30, 270]
    tiny.save(work.folders[1], seed=5)
    assert list(curve(sweep_of(work))) == [30, 270]


def test_the_kept_probe_remembers_its_column_and_its_size(work):
    rows = zip(tiny.texts(), tiny.texts(seed=1), strict=True)
    work.probe.write_text("".join(json.dumps({"text": a, "prompt": b}) + "\n" for a, b in rows))
    expected = curve(sweep_of(work, column="prompt"))
    sweep_of(work, column="prompt", limit=40)
    for limit in (80, 20, None):
        found = curve(trace(work.series, Geometry(limit=limit), work.out))
    assert found == expected


def test_two_trainings_of_one_name_each_get_their_own_loss(tmp_path):
    for name, loss in (("a", 4), ("b", 1)):
        last = tiny.save_series(tmp_path / name / "out", [10, 20 + loss])[-1]
        (last / "trainer_state.json").write_text(json.dumps({"log_history": [{"step": 15, "loss": loss}]}))
    run = trace([tmp_path / "a" / "out", tmp_path / "b" / "out"], Geometry(tiny.texts()), tmp_path / "run")
    assert {(stage.name, row["value"]) for stage, row in read_traces([run])[0].scores} == {
        ("out (a/out)", 4),
        ("out (b/out)", 1),
    }


def test_a_changed_row_or_setting_starts_a_new_series_and_keeps_the_old(work, loads):
    first = curve(sweep_of(work))
    shorter = curve(sweep_of(work, max_tokens=5))
    assert curve(sweep_of(work)) == first != shorter
    assert len(loads) == 6
    work.probe.write_text(work.probe.read_text().replace('"}', ' w9"}', 1))
    run = trace(work.folders[0], Geometry(work.probe), work.out)
    assert list(curve(run)) == [0]
    assert curve(run)[0] != first[0]
    assert len({row["series"] for row in run.rows(all_series=True)}) == 3
    assert (
        curve(trace(work.folders[0], Geometry(work.probe), work.out, dtype="bfloat16"))[0] != curve(sweep_of(work))[0]
    )


def test_the_run_keeps_its_probe(work, loads):
    rows = sweep_of(work).rows()
    work.probe.unlink()
    with pytest.warns(PhasetraceWarning, match="is gone, so the run's own copy"):
        assert sweep_of(work).rows() == rows
    assert trace(work.out, Geometry(), work.out).rows() == rows
    assert len(loads) == 3


def test_a_failed_checkpoint_is_named_the_rest_go_on_and_it_is_retried(work, loads):
    built = tiny.model()
    with torch.no_grad():
        built.gpt_neox.final_layer_norm.bias[0] = torch.inf
    tiny.save(work.folders[0], built=built)
    (work.folders[1] / "model.safetensors").unlink()
    with pytest.warns(PhasetraceWarning) as caught:
        run = sweep_of(work)
    messages = " ".join(str(warning.message) for warning in caught)
    assert "checkpoint-0: Failed. Its features hold NaN or infinity" in messages
    assert "checkpoint-30: Failed. It has a config but no weights" in messages
    assert (list(curve(run)), run.status, len(run.failures())) == ([270], "incomplete", 2)
    tiny.save_series(work.series, [0, 30])
    run = sweep_of(work)
    assert (list(curve(run)), run.status, run.failures(), len(loads)) == ([0, 30, 270], "finished", {}, 4)


def test_the_same_weights_or_a_shared_shard_are_named_and_keep_their_rows(tmp_path):
    series = [tiny.save(tmp_path / f"step{step}", seed=step, max_shard_size="40KB") for step in (0, 1, 2, 3)]
    shutil.copytree(series[0], series[1], dirs_exist_ok=True)
    shutil.copy(next(series[3].glob("model-00002*")), series[2])
    with pytest.warns(PhasetraceWarning) as caught:
        run = trace(series, Geometry(tiny.texts()), tmp_path / "run")
    messages = " ".join(str(warning.message) for warning in caught)
    assert "step0 and step1 have the same weights" in messages
    assert "step3: Some of the same weight files as step2" in messages
    assert {row["step"] for row in run.rows() if row["stale"]} == {3}
    assert (len(curve(run)), run.status) == (4, "finished")


def test_the_same_weights_saved_another_way_are_noticed(tmp_path):
    series = [tiny.save(tmp_path / "step1"), tiny.save(tmp_path / "step2", max_shard_size="40KB")]
    with pytest.warns(PhasetraceWarning, match="step2: The very same spectrum as step1"):
        trace(series, Geometry(tiny.texts()), tmp_path / "run")


def test_a_tokenizer_that_changes_along_a_curve_is_noticed(work):
    tiny.tokenizer("<bos> $A").save_pretrained(work.folders[1])
    with pytest.warns(PhasetraceWarning, match="checkpoint-30: .* both are measured on the same ids"):
        sweep_of(work)


def test_no_model_outlives_its_turn(work, monkeypatch):
    models, load = [], runner.load_from_files

    def watched(*arguments):
        assert not any(reference() for reference in models)
        lm, notes = load(*arguments)
        models.append(weakref.ref(lm.model))
        return lm, notes

    monkeypatch.setattr(runner, "load_from_files", watched)
    gc.disable()
    try:
        assert (sweep_of(work).failures(), len(models)) == ({}, 3)
    finally:
        gc.enable()


def test_the_trainers_loss_is_copied_into_the_run(work):
    history = [{"step": step, "loss": 1000 / step} for step in (10, 100, 250)]
    (work.folders[-1] / "trainer_state.json").write_text(json.dumps({"log_history": history}))
    page = (sweep_of(work).path / "report.html").read_text()
    assert '"At": "step 250", "Curve": "run", "Score": "training loss", "Value": "4.000"' in page


def test_a_dry_run_writes_nothing(work):
    plan = str(plan_trace(work.series, Geometry(), work.out))
    assert re.fullmatch(
        r"3 checkpoints: 3 to measure\. Nothing to download\. It takes about \S+ [MG]B of memory\.", plan
    )
    assert not work.out.exists()
    trace(work.folders[0], Geometry(work.probe), work.out)
    assert [item.done for item in plan_trace(work.series, Geometry(work.probe), work.out).items] == [True, False, False]


def test_a_wrong_call_leaves_no_run_and_never_adopts_other_files(work):
    with pytest.raises(PhasetraceError, match="no file or folder"):
        trace(work.series, Geometry("missing.jsonl"), work.out)
    assert not work.out.exists()
    with pytest.raises(PhasetraceError, match="holds other files"):
        trace(work.series, Geometry(work.probe), work.series)
    with pytest.raises(PhasetraceError, match="not a run"):
        Run.open(work.series)
