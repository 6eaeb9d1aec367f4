"""Two processes against one, under DDP and FSDP."""

import os
import signal
from contextlib import contextmanager

import pytest
import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook

from phasetrace import Accuracy, Geometry, LoRA, Loss, PhasetraceError, Problems, RankPenalty, Run, train
from phasetrace.report import page

from support import tiny
from support import training as small
from support.launch import in_two_processes

pytestmark = pytest.mark.filterwarnings("ignore::phasetrace.PhasetraceWarning")

CASES = {
    **{name: (name, {}, {}) for name in small.NAMES},
    "one sequence, so that a process has none": ("sft", {"batch_size": 1}, {}),
    "unequal numbers of passes": ("sft", {"batch_size": 7}, {"micro_batch_size": 1, "activation_checkpointing": True}),
    "LoRA": ("dpo", {}, {"lora": LoRA(2)}),
    "a penalty": ("sft", {}, {"rank_penalty": RankPenalty("down", 1.0)}),
}


@contextmanager
def whole_gradients():
    found = []

    def keep(optimizer, *_):
        parts = [weight.grad for group in optimizer.param_groups for weight in group["params"]]
        found.append(
            torch.cat([(part.full_tensor() if hasattr(part, "full_tensor") else part).flatten() for part in parts])
        )

    with register_optimizer_step_pre_hook(keep):
        yield found


def measures():
    task = Problems([{**row, "answer": "w7"} for row in small.prompts()], test_size=8)
    return [Geometry(tiny.texts(40)), Accuracy(task, samples=3, max_new_tokens=5), Loss(small.pairs())]


def trained(folder, how, case, steps=3, **more):
    name, options, settings = CASES[case]
    lm, watched = small.lm("llama" if name == "dpo" else "gpt2"), measures() * (case in ("grpo", "LoRA"))
    settings = settings | {"steps": steps, "save_at": [], "measure_at": [], "schedule": "constant", **more}
    with whole_gradients() as gradients:
        run = train(lm, small.objective(name, **options), out=folder, measures=watched, distributed=how, **settings)
    weights = torch.cat([weight.detach().flatten() for weight in lm.model.parameters()])
    return {"gradients": gradients, "steps": run.steps(), "rows": run.rows(), "weights": weights}


def every_case(folder):
    page._vega = str
    found = {(how, case): trained(folder / how / case, how, case) for how in ("ddp", "fsdp") for case in CASES}
    for how in ("ddp", "fsdp"):
        trained(folder / how / "resumed", how, "grpo", steps=1)
        found[how, "resumed"] = trained(folder / how / "resumed", how, "grpo")
        trained(folder / how / "handed on", how, "grpo", steps=1)
        found[how, "mishaps"] = mishaps(folder / how, how)
    trained(folder / f"its own {os.environ['RANK']}", False, "sft")
    return found


def mishaps(folder, how):
    def failing(trainer_state, **held):
        return 1 / (2 - trainer_state.global_step) and small.low_words(**held)

    def stopping(*_):
        if os.environ["RANK"] == "1":
            # From a scheduler, and again from the launcher.
            signal.raise_signal(signal.SIGTERM)
            signal.raise_signal(signal.SIGTERM)

    def ending(out, objective, **settings):
        try:
            train(lm := small.lm(), objective, out=folder / out, steps=5, save_at=[], distributed=how, **settings)
        except (PhasetraceError, KeyboardInterrupt) as error:
            assert all(weight.isfinite().all() for weight in lm.model.parameters())
            return f"{type(error).__name__}: {error}"

    assert ending("half", small.objective("sft", batch_size=1), precision="float16") is None
    found = [ending("failed", small.objective("grpo", reward=failing, updates=1))]
    with register_optimizer_step_pre_hook(stopping):
        found.append(ending("stopped", small.objective("sft")))
    return [*found, ending("differing", small.objective("sft"), seed=int(os.environ["RANK"]))]


def numbers(records, *names):
    return [
        value for record in records for name, value in record.items() if name in (names or record) and value is not None
    ]


def test_two_processes_train_as_one_does(tmp_path, subtests, monkeypatch):
    monkeypatch.setattr(page, "_vega", str)
    first, second = in_two_processes(every_case, tmp_path)
    for case in CASES:
        alone = trained(tmp_path / "alone" / case, False, case)
        for how in ("ddp", "fsdp"):
            with subtests.test(f"{case} under {how}"):
                two = first[how, case]
                small.assert_close(two["gradients"], alone["gradients"])
                assert torch.equal(two["weights"], second[how, case]["weights"])
                assert (two["weights"] - alone["weights"]).abs().mean() < 1e-5
                assert numbers(two["steps"]) == pytest.approx(numbers(alone["steps"]), rel=1e-3, abs=1e-5)
                assert numbers(two["rows"], "value", "n") == pytest.approx(
                    numbers(alone["rows"], "value", "n"), rel=1e-3, abs=1e-5
                )
    with subtests.test("a training of the second process's own"):
        launched, alone = (Run.open(tmp_path / name).checkpoints()[-1] for name in ("its own 1", "alone/sft"))
        assert small.saved_weights(launched).keys() == small.saved_weights(alone).keys()
    for how in ("ddp", "fsdp"):
        with subtests.test(f"resuming under {how}"):
            assert torch.equal(first[how, "resumed"]["weights"], first[how, "grpo"]["weights"])
            handed_on = trained(tmp_path / how / "handed on", False, "grpo")
            small.assert_close(handed_on["gradients"], first[how, "grpo"]["gradients"][1:])
        with subtests.test(f"failures under {how}"):
            failed, stopped, differing = first[how, "mishaps"]
            assert first[how, "mishaps"] == second[how, "mishaps"]
            assert "ZeroDivisionError" in failed and "saved at step 2" in failed
            assert "KeyboardInterrupt" in stopped and Run.open(tmp_path / how / "stopped").checkpoints()[-1].step == 1
            assert "differ in their model, data or settings" in differing
