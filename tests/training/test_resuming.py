"""Stopping at any moment, and what a run refuses to be mixed with."""

import errno
import itertools
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

from phasetrace import (
    GRPO,
    NTP,
    SFT,
    Geometry,
    LoRA,
    Loss,
    Parity,
    PhasetraceError,
    PhasetraceWarning,
    Run,
    Scratch,
    train,
)
from phasetrace.training import loop
from phasetrace.training.loop import Loop

from support import tiny
from support import training as small

pytestmark = pytest.mark.filterwarnings("ignore::phasetrace.PhasetraceWarning")


def go(out, name="sft", model=None, **settings):
    settings = {"steps": 6, "learning_rate": 1e-2, "schedule": "cosine", "measure_at": 1, "save_at": 2} | settings
    model = model or small.lm(resid_pdrop=0.1)
    return train(model, small.objective(name), measures=Loss(small.answers(4)), out=out, **settings)


def outcome(run):
    return [{**row, "checkpoint": None} for row in run.rows()], run.steps()


def assert_same(run, expected):
    assert outcome(run) == outcome(expected) and run.status == "finished"
    assert small.same_weights(*(small.saved_weights(finished.checkpoints()[-1]) for finished in (run, expected)))


@pytest.fixture
def ctrl_c_in(monkeypatch):
    def arrange(step, presses=1):
        original = Loop._step

        def interrupted(loop):
            if loop.position.step + 1 == step:
                monkeypatch.setattr(Loop, "_step", original)
                for _ in range(presses):
                    signal.raise_signal(signal.SIGINT)
            original(loop)

        monkeypatch.setattr(Loop, "_step", interrupted)
        return pytest.raises(KeyboardInterrupt)

    return arrange


@pytest.mark.parametrize(
    ("name", "lora"), [*((name, None) for name in small.NAMES), ("dpo", LoRA(2)), ("grpo", LoRA(2))]
)
def test_six_steps_equal_three_and_three(tmp_path, ctrl_c_in, name, lora):
    """Step 3 is at an epoch's edge for SFT and DPO, inside a round of STaR, and between GRPO's two updates."""
    with ctrl_c_in(3):
        go(tmp_path / "cut", name, lora=lora)
    cut = Run.open(tmp_path / "cut")
    assert (cut.status, cut.checkpoints()[-1].step) == ("interrupted", 3)
    assert_same(go(cut, name, lora=lora), go(tmp_path / "whole", name, lora=lora))
    assert not small.same_weights(*map(small.saved_weights, (cut.checkpoints()[0], cut.checkpoints()[-1])))


def test_a_second_ctrl_c_costs_only_the_steps_since_the_last_save(tmp_path, ctrl_c_in):
    lm = small.lm(resid_pdrop=0.1)
    with ctrl_c_in(4, presses=2):
        go(tmp_path / "cut", model=lm)
    assert Run.open(tmp_path / "cut").checkpoints()[-1].step == 2
    assert_same(go(tmp_path / "cut", model=lm), go(tmp_path / "whole"))


def test_the_folder_as_it_is_at_every_write_resumes_to_the_same_run(tmp_path, monkeypatch):
    """A kill leaves the folder as it was at that moment. Each moment is put back in place and resumed."""
    out, moments, settings = tmp_path / "run", [], {"steps": 3, "save_at": [2]}

    def copy_the_folder(_):
        moments.append(shutil.copytree(out, tmp_path / f"moment-{len(moments)}"))

    expected = go(tmp_path / "whole", "grpo", **settings)
    with monkeypatch.context() as patched:
        patched.setattr(os, "fsync", copy_the_folder)
        go(out, "grpo", **settings)
    assert any((moment / "checkpoints" / ".unfinished").exists() for moment in moments)
    for moment in moments:
        shutil.rmtree(out)
        moment.rename(out)
        assert_same(go(out, "grpo", **settings), expected)
        assert sum(len(file.read_text().splitlines()) for file in out.glob("metrics/*")) == 4 * 2


@pytest.mark.parametrize("write", [12, 25, 31])
def test_a_full_disk_is_named_and_loses_nothing(tmp_path, monkeypatch, write):
    writes, fsync = itertools.count(), os.fsync

    def filling(descriptor):
        if next(writes) >= write:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        fsync(descriptor)

    with monkeypatch.context() as patched, pytest.raises(PhasetraceError, match="disk is full"):
        patched.setattr(os, "fsync", filling)
        go(tmp_path / "cut")
    assert_same(go(tmp_path / "cut"), go(tmp_path / "whole"))


def test_a_training_can_be_extended_until_its_rate_has_begun_to_fall(tmp_path):
    go(tmp_path / "cut", steps=3, schedule="constant")
    assert_same(go(tmp_path / "cut", schedule="constant"), go(tmp_path / "whole", schedule="constant"))
    go(tmp_path / "decayed", steps=3)
    with pytest.raises(PhasetraceError, match="begun to lower its learning rate towards step 3"):
        go(tmp_path / "decayed")


def test_a_moved_run_goes_on_and_its_checkpoints_load(tmp_path):
    go(tmp_path / "first", steps=3, schedule="constant")
    moved = (tmp_path / "first").rename(tmp_path / "moved")
    run = go(moved, schedule="constant")
    assert_same(run, go(tmp_path / "whole", schedule="constant"))
    assert (
        all(Path(checkpoint.source).is_relative_to(moved) for checkpoint in run.checkpoints())
        and not (tmp_path / "first").exists()
    )
    assert run.arrays(run.checkpoints()[-1], "loss")["held-out/logprobs"].shape == (4, 1)


def test_other_settings_data_or_weights_are_refused_by_name_and_change_nothing(tmp_path):
    before = outcome(go(tmp_path, steps=2))
    other_rows = SFT([*small.answers()[:-1], {"prompt": "w1", "completion": " w2"}])
    for call, words in [
        (lambda: go(tmp_path, steps=2, learning_rate=0.5), "learning_rate was 0.01 and is now 0.5"),
        (lambda: go(tmp_path, steps=1), "already taken 2 steps"),
        (lambda: go(tmp_path, steps=2, model=small.lm(seed=1)), "model.weights differs"),
        (lambda: train(small.lm(), other_rows, out=tmp_path, steps=2), "objective.data differs"),
    ]:
        with pytest.raises(PhasetraceError, match=words):
            call()
    assert outcome(Run.open(tmp_path)) == outcome(go(tmp_path, steps=2, micro_batch_size=2)) == before


def test_a_first_attempt_that_never_took_a_step_does_not_block_the_next(tmp_path):
    task = Parity(6)
    with pytest.raises(PhasetraceError, match="word outside the model's vocabulary"):
        train(Scratch(), NTP(task.demonstrations()), measures=Geometry(tiny.texts()), out=tmp_path, steps=1)
    run = train(Scratch(width=32), NTP(task.demonstrations()), out=tmp_path, steps=1)
    assert small.saved_weights(run.checkpoints()[0])["transformer.ln_f.weight"].shape == (32,)


def test_a_crash_in_a_reward_is_reported_and_saves_and_the_mended_reward_goes_on(tmp_path):
    def reward(completion_ids, trainer_state, **_):
        return [1 / (trainer_state.global_step - 2) * 0 + value for value in small.low_words(completion_ids)]

    def with_reward(out, function):
        return train(small.lm(), small.objective("reinforce", reward=function), out=tmp_path / out, steps=4, save_at=[])

    with pytest.raises(PhasetraceError, match=r"Step 3: .* reward raised ZeroDivisionError.*line \d+.*saved at step 2"):
        with_reward("cut", reward)
    broken = reward

    def reward(completion_ids, **_):
        return small.low_words(completion_ids)

    with pytest.warns(PhasetraceWarning, match="Steps up to 2 used the old code"):
        assert with_reward("cut", reward).steps() == with_reward("whole", reward).steps()
    with pytest.raises(PhasetraceError, match="other code for its reward"):
        with_reward("whole", broken)


def test_a_loss_that_is_not_finite_stops_before_it_reaches_the_weights(tmp_path):
    lm, calls = small.lm(), itertools.count()
    lm.model.transformer.wpe.weight.register_hook(lambda gradient: gradient / (next(calls) < 2))
    with pytest.raises(PhasetraceError, match=r"Step 3: .*not finite.*saved at step 2"):
        go(tmp_path, model=lm)
    assert all(weight.isfinite().all() for weight in lm.model.parameters())


def test_a_real_process_saves_on_sigterm_and_the_command_resumes(tmp_path, cli):
    config = Path(__file__).parents[2] / "examples" / "parity-pretrain.toml"
    changes = ["task.bits=8", "steps=100000", "schedule=constant", "measure_at=[5]", "save_at=[]"]
    arguments = ["train", config, "--out", tmp_path / "run", *(f"--set={change}" for change in changes)]
    process = subprocess.Popen([sys.executable, "-m", "phasetrace", *arguments], stderr=subprocess.PIPE, text=True)
    assert any(line.startswith("[5/") for line in process.stderr)
    process.terminate()
    assert "Saved at step" in process.communicate()[1] and process.returncode == 130
    stopped = Run.open(tmp_path / "run").checkpoints()[-1].step
    resumed = cli(*arguments, f"--set=steps={stopped + 2}")
    assert resumed.status == 0 and f"Resuming from step {stopped}" in resumed.err
    assert [step["step"] for step in Run.open(tmp_path / "run").steps()] == list(range(1, stopped + 3))


def test_seeds_differ_and_repeat(tmp_path):
    def trained(out, seed):
        pre = train(Scratch(width=16), NTP(Parity(6).demonstrations(0.5)), out=tmp_path / out, steps=2, seed=seed)
        return train(pre, GRPO(Parity(6)), out=tmp_path / f"{out}-rl", steps=2, seed=seed).steps()

    assert trained("a", 0) == trained("b", 0) != trained("c", 1)


@pytest.mark.parametrize("name", ["sft", "star", "grpo"])
def test_the_clock_saves_the_state_between_checkpoints(tmp_path, monkeypatch, name):
    """Each step takes 25 s by this clock, so the state is written after every third."""
    now, taken, step = [0.0], [], loop.Loop._step

    def slow(self):
        if taken == list(range(8)):
            taken.append("killed")
            raise KeyboardInterrupt
        taken.append(self.position.step)
        now[0] += 25
        step(self)

    def trained(out):
        return train(small.lm(), small.objective(name), out=out, steps=10, save_at=[], measures=Loss(small.answers()))

    whole = trained(tmp_path / "whole")
    monkeypatch.setattr(loop, "time", SimpleNamespace(monotonic=lambda: now[0]))
    monkeypatch.setattr(loop.Loop, "_step", slow)
    with pytest.raises(KeyboardInterrupt):
        trained(tmp_path / "cut")
    run = trained(tmp_path / "cut")
    assert taken == [*range(8), "killed", 6, 7, 8, 9]
    assert [checkpoint.step for checkpoint in run.checkpoints()] == [0, 10]
    assert small.same_weights(*(small.saved_weights(finished.checkpoints()[-1]) for finished in (run, whole)))
    assert run.steps(all_series=True) == whole.steps(all_series=True)
    assert [row["value"] for row in run.rows(all_series=True)] == [row["value"] for row in whole.rows()]
