"""Rows in TensorBoard, Weights & Biases and pandas, each read back by its own library."""

import json
import time
from types import SimpleNamespace

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from phasetrace import Geometry, Mirror, PhasetraceError, PhasetraceWarning, trace, train
from phasetrace.runs import tracker_sync, trackers
from phasetrace.runs.run import open_or_create
from phasetrace.runs.storage.step_log import append_steps, rewind_steps

from support import tiny
from support import training as small

pytestmark = pytest.mark.filterwarnings("ignore::phasetrace.PhasetraceWarning")

RANKME = "geometry/last/rankme"


def curve(folder, tag=RANKME):
    events = EventAccumulator(str(folder), purge_orphaned_data=False).Reload()
    return [(event.step, event.value) for event in events.Scalars(tag)] if tag in events.Tags()["scalars"] else []


def rankmes(run):
    return [(row["step"], pytest.approx(row["value"])) for row in run.rows() if row["metric"] == "rankme"]


@pytest.fixture
def training(tmp_path):
    settings = {"steps": 4, "measure_at": 2, "measures": Geometry(tiny.texts())}
    return train(small.lm(), small.objective("sft"), out=tmp_path / "run", **settings)


def test_tensorboard_gets_each_row_and_step_once_however_often_it_is_copied(cli, training):
    for _ in range(2):
        assert cli("export", training.path, "--mirror", "tensorboard").status == 0
    folder = training.path / "tensorboard" / "sft"
    assert curve(folder) == rankmes(training) != []
    assert curve(folder, "training/loss") == [(step["step"], pytest.approx(step["loss"])) for step in training.steps()]


def test_a_live_copy_stays_in_order_and_drops_what_is_measured_again(tmp_path, monkeypatch):
    monkeypatch.setattr(tracker_sync, "_SECONDS_BETWEEN_COPIES", 0.02)
    folders, board = tiny.save_series(tmp_path / "sft", [1, 2, 3]), tmp_path / "board" / "run" / "sft"
    with Mirror(tmp_path / "run", f"tensorboard:{tmp_path / 'board'}"):
        trace(folders[1:], Geometry(tiny.texts()), tmp_path / "run")
        for _ in range(600):
            if board.exists() and len(curve(board)) == 2:
                break
            time.sleep(0.05)
        assert [step for step, _ in curve(board)] == [2, 3]
        tiny.save(folders[2], seed=9)
        run = trace(folders, Geometry(tiny.texts()), tmp_path / "run")
    assert curve(board) == rankmes(run)


def test_a_command_mirrors_stages_with_no_steps_and_keeps_odd_names_inside_the_folder(cli, tmp_path):
    models = [
        f"..={tiny.save(tmp_path / 'checkpoint-7')}",
        tiny.save(tmp_path / "sft", 1),
        tiny.save(tmp_path / "dpo", 2),
    ]
    probe = tiny.write_texts(tmp_path / "probe.jsonl")
    assert cli("trace", *models, "--texts", probe, "--out", tmp_path / "run", "--mirror", "tensorboard").status == 0
    steps = sorted([step for step, _ in curve(folder)] for folder in (tmp_path / "run" / "tensorboard").iterdir())
    assert steps == [[1, 2], [7]]


def test_weights_and_biases_gets_the_rows_by_their_own_steps(training, tmp_path, monkeypatch):
    settings = {"MODE": "offline", "ERROR_REPORTING": "false", "SILENT": "true"}
    for name, value in (settings | dict.fromkeys(("CONFIG_DIR", "CACHE_DIR", "DATA_DIR"), str(tmp_path))).items():
        monkeypatch.setenv(f"WANDB_{name}", value)
    import wandb
    from wandb.proto.wandb_internal_pb2 import Record

    Mirror(training, "wandb:lab").copy()
    wandb.teardown()
    # Its log is LevelDB's: after a header, records of a checksum, a length and a kind. This one fits a block.
    content, offset, records = next(training.path.glob("wandb/offline-*/*.wandb")).read_bytes(), 7, []
    while offset < len(content):
        size = int.from_bytes(content[offset + 4 : offset + 6], "little")
        records.append(Record.FromString(content[offset + 7 : (offset := offset + 7 + size)]))
    logged = [
        {item.key or item.nested_key[0]: json.loads(item.value_json) for item in record.history.item}
        for record in records
    ]
    assert [(entry["step/sft"], entry[f"sft/{RANKME}"]) for entry in logged if f"sft/{RANKME}" in entry] == rankmes(
        training
    )
    assert {record.run.project for record in records if record.HasField("run")} == {"lab"}


def test_a_tracker_that_fails_costs_a_warning_and_an_unknown_one_is_refused_at_once(training, monkeypatch):
    monkeypatch.setattr(trackers._TensorBoard, "write", lambda *_: 1 / 0)
    with pytest.warns(PhasetraceWarning, match="has stopped: division by zero"), Mirror(training, "tensorboard"):
        pass
    with pytest.raises(PhasetraceError, match="A tracker is"):
        Mirror(training, "mlflow")
    monkeypatch.setattr(trackers, "find_spec", lambda _: None)
    with pytest.raises(PhasetraceError, match="pip install wandb"):
        Mirror(training, "wandb")


def test_the_frame_holds_the_rows_with_whole_steps(training, tmp_path):
    frame = training.frame()
    assert frame.astype(object).where(frame.notna(), None).to_dict("records") == training.rows()
    assert (str(frame["step"].dtype), str(frame["low"].dtype)) == ("Int64", "float64")
    assert trace(tiny.save(tmp_path / "model"), Geometry(tiny.texts()), tmp_path / "one").frame()["step"].isna().all()


def test_a_live_copy_reads_only_the_steps_that_are_new(tmp_path, monkeypatch):
    run, parsed, loads = open_or_create(tmp_path / "run"), [], json.loads
    written = []
    tracker = SimpleNamespace(in_order=True, start=written.clear, write=written.extend, close=lambda: None)
    session = tracker_sync._TrackerSession(tracker, "list")
    monkeypatch.setattr(json, "loads", lambda text: parsed.append(text) or loads(text))
    for start in (0, 50):
        append_steps(run.path, [{"step": step, "loss": 1.0} for step in range(start, start + 50)])
        session.update(run)
    assert [point.step for point in written] == list(range(100)) and sum(b'"loss"' in text for text in parsed) == 100
    rewind_steps(run.path, 9)
    session.update(run)
    assert [point.step for point in written] == list(range(10))
