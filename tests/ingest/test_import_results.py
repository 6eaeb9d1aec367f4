import json
import shutil
from pathlib import Path

import pandas
import pytest
from torch.utils.tensorboard import SummaryWriter

from phasetrace import (
    Checkpoint,
    PhasetraceError,
    PhasetraceWarning,
    Run,
    correlate,
    export_rows,
    find_phases,
    import_results,
    write_report,
)
from phasetrace.data.logs.inspect_logs import zipfile

from support.runs import STEPS, THREE_PHASES, features, pretraining, simulated_run

CURVE = [30, 12, 5, 14, 40, 60, 45, 30]


@pytest.fixture
def run(tmp_path):
    return simulated_run(tmp_path / "run", pretraining(THREE_PHASES))


def imported(run, *columns, **options):
    return [tuple(row[name] for name in columns) for row in run.rows(**options) if row["measure"] == "imported"]


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def lm_eval_file(path, model, value, shots=0, **more):
    metrics = {"alias": "gsm8k", "sample_len": 9, "exact_match,strict": value, "exact_match_stderr,strict": 0.01}
    content = {"results": {"gsm8k": metrics}, "n-shot": {"gsm8k": shots}, "config": {"model_args": model}}
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(content | {"n-samples": {"gsm8k": {"effective": 1319}}} | more))
    return path


def test_rows_are_joined_to_the_checkpoints_at_their_steps(run, tmp_path):
    (tmp_path / "evals.csv").write_text("step,sciq\n16,0.3\n17,0.4\n")
    import_results(tmp_path / "evals.csv", run.path)
    at_16 = run.checkpoints()[2]
    assert imported(run, "checkpoint", "stage", "step", "metric", "value") == [
        (at_16.address, at_16.stage, 16, "sciq", 0.3),
        (None, at_16.stage, 17, "sciq", 0.4),
    ]


def test_importing_again_or_a_copy_or_a_bad_file_changes_nothing(run, tmp_path, cli):
    for folder in ("logs", "copy"):
        (tmp_path / folder).mkdir()
        (tmp_path / folder / "a.csv").write_text("step,loss\n4,3\n16,2\n")
    assert len(cli("import", tmp_path / "logs", "--out", run.path, "--json").json()) == 2
    before, rows = contents(run.path), run.rows()
    assert cli("import", tmp_path / "logs" / "a.csv", "--out", run.path).status == 0
    (tmp_path / "logs" / "a.csv").write_text("step,loss\n4,9\n")
    (tmp_path / "logs" / "b.json").write_text('{"log_history": [{"step": 1')
    for out in (run.path, tmp_path / "new"):
        refused = cli("import", tmp_path / "logs", "--out", out)
        assert refused.status == 2 and "b.json" in refused.err
    assert contents(run.path) == before and not (tmp_path / "new").exists()
    assert import_results(tmp_path / "copy", run.path).rows() == rows


def test_a_restart_keeps_the_last_values_across_event_files(tmp_path):
    for name, steps, offset in [("b", range(1, 7), 0), ("a", range(4, 6), 100)]:
        with SummaryWriter(tmp_path / "scratch" / name) as writer:
            writer.add_text("config", "lr=1")
            for step in steps:
                writer.add_scalar("train/loss", step + offset, step, new_style=bool(offset))
        (tmp_path / "tb").mkdir(exist_ok=True)
        # Named against their order in time.
        shutil.move(next((tmp_path / "scratch" / name).iterdir()), tmp_path / "tb" / f"events.out.tfevents.{name}")
    with pytest.warns(PhasetraceWarning, match=r"more than once \(step 4 to 6\)"):
        run = import_results(tmp_path / "tb", tmp_path / "run")
    assert imported(run, "value") == [(value,) for value in (1, 2, 3, 104, 105)]
    assert imported(run, "series", "value", all_series=True)[:3] == [("imported-earlier", step) for step in (4, 5, 6)]
    events = tmp_path / "tb" / "events.out.tfevents.b"
    events.write_bytes(events.read_bytes()[:-5])
    with pytest.warns(PhasetraceWarning, match="damaged or still being written"):
        assert len(import_results(events, tmp_path / "cut").rows()) == 5
    events.write_bytes(b"not events" * 9)
    with pytest.raises(PhasetraceError, match="not a TensorBoard event file"):
        import_results(events, tmp_path / "none")


@pytest.mark.parametrize(
    ("name", "model", "step"),
    [
        ("results.json", "pretrained=org/model,revision=step16,dtype=float32", 16),
        ("results.json", {"pretrained": "/out/checkpoint-16/"}, 16),
        ("results.json", "pretrained=org/base,peft=out/global_step_16/actor/huggingface", 16),
        ("step_16/org__model/results_2026-01-21T03-44-18.458309.json", "pretrained=org/model", 16),
        ("model_step16.json", "pretrained=org/model", 16),
        ("42/results_2026-01-21T03-44-18.458309.json", "pretrained=org/model-7b,revision=main", None),
    ],
)
def test_the_step_of_an_evaluation_is_found_where_people_put_it(tmp_path, name, model, step):
    run = import_results(lm_eval_file(tmp_path / "a" / "b" / name, model, 0.5), tmp_path / "run")
    assert imported(run, "step", "variant", "metric", "low", "n") == [
        (step, "gsm8k", "exact_match,strict", 0.4804, 1319)
    ]


def test_a_path_that_is_used_for_each_checkpoint_in_turn_keeps_them_all(tmp_path):
    for step in (1, 2):
        import_results(lm_eval_file(tmp_path / "results.json", "pretrained=org/a", step), tmp_path / "a", step=step)
        import_results(
            lm_eval_file(tmp_path / "results.json", f"pretrained=b/step{step}/lit.pth", step), tmp_path / "b"
        )
    assert [imported(Run.open(tmp_path / name), "step", "value") for name in "ab"] == [[(1, 1), (2, 2)]] * 2


def test_evaluations_with_other_shots_never_share_a_curve(tmp_path):
    for step, shots in [(1, 0), (2, 5)]:
        lm_eval_file(tmp_path / "evals" / f"{step}.json", f"pretrained=out/checkpoint-{step}", 0.5, shots)
    run = import_results(tmp_path / "evals", tmp_path / "run")
    assert imported(run, "variant") == [("gsm8k (0-shot)",), ("gsm8k (5-shot)",)]


def test_an_inspect_archive_with_zstandard_gives_scores_only_if_it_finished(tmp_path, cli):
    scores = [{"name": "match", "metrics": {"accuracy": {"value": 0.25}, "stderr": {"value": 0.05}}}]
    for status in ("success", "cancelled"):
        header = {"status": status, "eval": {"task": "evals/gsm8k", "model": "hf/local"}, "results": {"scores": scores}}
        with zipfile.ZipFile(tmp_path / f"{status}.eval", "w", zipfile.ZIP_ZSTANDARD) as archive:
            archive.writestr("header.json", json.dumps(header))
    result = cli("import", *tmp_path.glob("*.eval"), "--step", 7, "--out", tmp_path / "run", "--json")
    assert [(row["step"], row["variant"], row["value"]) for row in result.json()] == [(7, "gsm8k", 0.25)]
    assert "its status is cancelled" in result.err


def test_of_several_trainings_only_the_one_that_is_named_is_joined(tmp_path):
    def measured(name):
        points = [(Checkpoint("org/pythia-70m", f"step{step}", "pretrain", step), features(step)) for step in (1, 2)]
        return simulated_run(tmp_path / name, points)

    def table(*names):
        return [{"run": name, "step": step, "acc": len(name) + step} for name in names for step in (1, 2)]

    def joined(run):
        return [value for checkpoint, value in imported(run, "checkpoint", "value") if checkpoint]

    assert joined(import_results(table("pythia-410m", "pythia-70m", "pythia-70m-deduped"), measured("a"))) == [11, 12]
    with pytest.warns(PhasetraceWarning, match="so none is joined"):
        run = import_results(table("adam", "muon2"), measured("b"))
    assert not joined(run) and "muon2" in (run.path / "report.html").read_text()
    assert joined(import_results(table("adam", "muon2"), run, only="muon2", stage="pretrain")) == [6, 7]
    with pytest.raises(PhasetraceError, match="They have adam and muon2"):
        import_results(table("adam", "muon2"), run, only="sgd")


def test_a_runs_own_export_reads_back(run, tmp_path):
    export_rows(run.rows(), tmp_path / "rows.csv")
    assert [(phase.name, phase.end) for phase in find_phases(tmp_path / "rows.csv", axis="step")] == [
        (phase.name, phase.end) for phase in find_phases(run, axis="step")
    ]


def test_phases_reports_and_correlations_take_files_and_frames_directly(run, tmp_path, monkeypatch, cli):
    rows = [{"step": step, "rankme": value, "acc": value / 100 + step % 2 / 50} for step, value in enumerate(CURVE)]
    with SummaryWriter(tmp_path / "tb") as writer:
        for row in rows:
            writer.add_scalar("geometry/last/rankme", row["rankme"], row["step"])
    expected = ["warmup", "expansion", "compression"]
    for source in (rows, pandas.DataFrame(rows), tmp_path / "tb", import_results(rows, tmp_path / "imported")):
        assert [phase.name for phase in find_phases(source)] == expected
    frame = pandas.DataFrame(rows)
    assert correlate(frame)[0].pearson == pytest.approx(frame["acc"].corr(frame["rankme"]))
    monkeypatch.chdir(tmp_path)
    assert cli("report", "tb").status == 0 and "then compression" in Path("report.html").read_text()
    assert str(tmp_path) not in write_report(frame, "frame.html").read_text()
    before = contents(run.path)
    found = correlate(run, scores=[{"step": step, "acc": index % 4} for index, step in enumerate(STEPS)])
    assert found[0].n == len(STEPS) and contents(run.path) == before


def test_tokens_in_billions_stay_fractions(tmp_path):
    run = import_results([{"tokens": 0.25, "loss": 4}, {"tokens": 2, "loss": 3}], tmp_path / "run")
    export_rows(run.rows(), tmp_path / "rows.parquet")
    assert list(run.frame()["tokens"]) == list(pandas.read_parquet(tmp_path / "rows.parquet")["tokens"]) == [0.25, 2]
