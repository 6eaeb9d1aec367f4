import json
import shutil
import threading
import time

import pytest
import torch
from transformers import Trainer, TrainerCallback, TrainingArguments, default_data_collator

from phasetrace import Geometry, PhasetraceWarning, follow, trace
from phasetrace.checkpoints import watcher as watcher_module
from phasetrace.checkpoints.load_options import LoadOptions
from phasetrace.checkpoints.watcher import Watcher

from support import plain, tiny

pytestmark = pytest.mark.filterwarnings("ignore::phasetrace.PhasetraceWarning")
TEXTS = tiny.texts(40)


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def test_beside_a_trainer_that_keeps_two_the_rows_are_those_of_all_its_checkpoints(tmp_path):
    out, has_trained = tmp_path / "out", threading.Event()

    class KeepCopies(TrainerCallback):
        def on_save(self, args, state, control, **_):
            shutil.copytree(
                out / f"checkpoint-{state.global_step}", tmp_path / "all" / f"checkpoint-{state.global_step}"
            )
            # A real step takes longer than the watcher's pause.
            wait_until(lambda: (out / f"checkpoint-{state.global_step}" / "model.safetensors").stat().st_nlink > 1)

    class Slow(Geometry):
        def __call__(self, lm, features=None):
            has_trained.wait(60)
            return super().__call__(lm, features)

    def train():
        try:
            trainer.train()
        finally:
            has_trained.set()

    arguments = TrainingArguments(out, max_steps=6, save_steps=1, save_total_limit=2, learning_rate=0.01, use_cpu=True)
    rows = [{"input_ids": row, "labels": row} for row in plain.IDS.tolist()]
    trainer = Trainer(
        tiny.model(),
        arguments,
        train_dataset=rows,
        processing_class=tiny.tokenizer(),
        data_collator=default_data_collator,
    )
    trainer.add_callback(KeepCopies())
    (thread := threading.Thread(target=train)).start()
    run = follow(out, Slow(TEXTS), tmp_path / "run", stop_after=60)
    thread.join()
    assert len(list(out.glob("checkpoint-*"))) == 2 and run.status == "finished"
    assert plain.curve(run) == plain.curve(trace(tmp_path / "all", Geometry(TEXTS), tmp_path / "whole"))
    assert list(plain.curve(run)) == [1, 2, 3, 4, 5, 6] and not list((run.path / "cache").rglob("*.safetensors"))


def test_a_half_written_checkpoint_is_never_taken_however_long_it_rests(tmp_path, monkeypatch):
    monkeypatch.setattr(watcher_module, "_QUIET_SECONDS", 0)
    whole, out = tiny.save(tmp_path / "whole"), tmp_path / "out"
    watcher = Watcher(out, tmp_path / "held", LoadOptions())

    def taken():
        watcher._look()
        return [held.checkpoint.step for held in watcher.take()[0]]

    for step in (1, 2):
        (folder := out / f"checkpoint-{step}").mkdir(parents=True)
        for file in sorted(whole.iterdir(), key=lambda file: file.suffix == ".safetensors"):
            (folder / file.name).write_bytes(file.read_bytes()[:-9])
            assert taken() == []
            shutil.copy(file, folder)
        if step == 2:
            assert taken() == []
        (folder / "trainer_state.json").write_text(json.dumps({"global_step": step, "max_steps": 2}))
        assert taken() == [step] and taken() == [] and watcher.take()[1] == (step == 2)


def test_a_loops_own_files_are_followed_and_a_collapse_is_announced(tmp_path, cli):
    (out := tmp_path / "out").mkdir()
    model = plain.model()
    for step in (100, 200, 300, 400):
        plain.train(model, [step])
        model.norm.weight.data[1:] *= 0.01 if step == 400 else 1
        torch.save(model.state_dict(), out / f"ckpt_{step}.pt")
    (out / "ckpt_500.pt").write_bytes((out / "ckpt_400.pt").read_bytes()[:-30])

    def deleting(path):
        for file in out.glob("ckpt_[123]00.pt"):
            file.unlink()
        return plain.load(path)

    with pytest.warns(PhasetraceWarning, match="RankMe has collapsed at step 400"):
        run = follow(out, Geometry(plain.IDS), tmp_path / "run", stop_after=0, loader=deleting, scores=out / "log.csv")
    assert list(plain.curve(run)) == [100, 200, 300, 400] and not run.failures()
    tiny.save_series(tmp_path / "series", [1, 2])
    result = cli(
        "trace",
        tmp_path / "series",
        "--follow",
        "--stop-after",
        4,
        "--texts",
        "builtin",
        "--limit",
        9,
        "--out",
        tmp_path / "b",
    )
    assert result.status == 0 and "checkpoint-2" in result.out
