"""MeasureCallback in real trainers."""

import random
from types import SimpleNamespace

import datasets
import numpy as np
import peft
import pytest
import torch
import transformers
import trl

from phasetrace import LM, Accuracy, Geometry, Loss, MeasureCallback, PhasetraceError, Problems, Run, trace, train
from phasetrace.runs.records import Measurement

from support import beside_trl, tiny
from support import training as small

pytestmark = pytest.mark.filterwarnings("ignore::phasetrace.PhasetraceWarning")


def measures():
    task = Problems([{**row, "answer": "w7"} for row in small.prompts()], test_size=8)
    return [Geometry(tiny.texts(40)), Accuracy(task, samples=3, max_new_tokens=5), Loss(small.pairs())]


class Careless:
    """A user's measure that draws from every generator."""

    name = "careless"

    def prepare(self, inputs):
        return {}

    def __call__(self, lm):
        value = float(torch.rand(())) + random.random() + np.random.rand()
        return Measurement([{"variant": "any", "metric": "noise", "value": value}])


def trainer_of(kind, folder, callbacks=(), **settings):
    lm = small.lm(resid_pdrop=0.1)
    shared = {"output_dir": folder, "max_steps": 5, "learning_rate": 1e-2, "per_device_train_batch_size": 4}
    shared = shared | {"logging_steps": 1, "save_steps": 2} | beside_trl.PLAIN | settings
    parts = {"model": lm.model, "processing_class": lm.tokenizer, "callbacks": list(callbacks)}
    if kind == "trainer":
        rows = [{"input_ids": ids, "labels": ids} for ids in np.random.default_rng(0).integers(3, 90, (12, 9)).tolist()]
        return transformers.Trainer(args=transformers.TrainingArguments(**shared), train_dataset=rows, **parts)
    if kind == "sft":
        lora = peft.LoraConfig(r=2, lora_dropout=0.1, task_type="CAUSAL_LM", fan_in_fan_out=True)
        rows, config = (
            datasets.Dataset.from_list(small.answers()),
            trl.SFTConfig(**shared | {"gradient_checkpointing": True}),
        )
        return trl.SFTTrainer(args=config, train_dataset=rows, peft_config=lora, **parts)
    config = trl.GRPOConfig(num_generations=4, max_completion_length=6, **shared)
    rows = datasets.Dataset.from_list(small.prompts())
    return trl.GRPOTrainer(args=config, train_dataset=rows, reward_funcs=small.low_words, **parts)


def values(run, step):
    found = [row for row in run.rows() if row["step"] == step and row["measure"] != "training"]
    return {
        (row["measure"], row["variant"], row["metric"], part): row[part]
        for row in found
        for part in ("value", "low", "n")
    }


@pytest.mark.parametrize("kind", ["trainer", "sft", "grpo"])
def test_a_trainer_ends_with_the_same_weights_and_logs_with_the_callback_as_without(tmp_path, kind):
    callback = MeasureCallback([*measures(), Careless()], every=2, out=tmp_path / "run")
    ends = []
    for callbacks in ([], [callback]):
        trainer = trainer_of(kind, tmp_path / f"out-{len(callbacks)}", callbacks)
        trainer.train()
        ends.append((trainer.model.state_dict(), [entry.get("loss") for entry in trainer.state.log_history]))
    assert small.same_weights(ends[0][0], ends[1][0]) and ends[0][1] == ends[1][1]
    run = callback.run
    assert [row["step"] for row in run.rows() if row["metric"] == "rankme"] == [0, 2, 4, 5] and run.status == "finished"
    assert [step["loss"] for step in run.steps()] == ends[0][1][:5] and values(run, 0) != values(run, 5)
    assert '"Curve": "run"' in (run.path / "report.html").read_text()


@pytest.mark.parametrize("bf16", [False, True])
def test_a_sweep_the_loop_and_the_callback_give_the_same_numbers_for_the_same_weights(tmp_path, bf16):
    callback = MeasureCallback(measures(), every=2, out=tmp_path / "callback")
    trainer_of("trainer", tmp_path / "out", [callback], bf16=bf16).train()
    sweep = trace(tmp_path / "out" / "checkpoint-4", measures(), tmp_path / "sweep")
    settings = {"steps": 2, "precision": "bfloat16" if bf16 else "float32", "measures": measures()}
    loop = train(tmp_path / "out" / "checkpoint-4", small.objective("sft"), out=tmp_path / "loop", **settings)
    assert values(callback.run, 4) == values(sweep, 4) == values(loop, 0) and len(values(sweep, 4)) > 60
    assert values(trace(loop, measures(), tmp_path / "again"), 2) == values(loop, 2)


def test_rows_reach_the_trainers_trackers_beside_its_own_logs(tmp_path):
    class Tracker(transformers.TrainerCallback):
        def on_log(self, args, state, control, logs, **_):
            seen.append((state.global_step, logs))

    seen = []
    trainer = trainer_of("trainer", tmp_path / "out", [Tracker()])
    trainer.add_callback(callback := MeasureCallback(measures()[0], every=4, out=tmp_path / "run", forward_to=trainer))
    trainer.train()
    forwarded = [(step, logs["geometry/last/rankme"]) for step, logs in seen if "geometry/last/rankme" in logs]
    assert forwarded == [(row["step"], row["value"]) for row in callback.run.rows() if row["metric"] == "rankme"]
    assert (
        [step for step, logs in seen if "loss" in logs] == [1, 2, 3, 4, 5] == [s["step"] for s in callback.run.steps()]
    )


def test_a_resumed_trainer_repeats_no_row(tmp_path):
    trainer_of("trainer", tmp_path / "out", [first := MeasureCallback(measures()[0], 1, out=tmp_path / "run")]).train()
    before = first.run.rows(), first.run.steps()
    resumed = trainer_of("trainer", tmp_path / "out", [MeasureCallback(measures()[0], 1, out=tmp_path / "run")])
    resumed.train(resume_from_checkpoint=str(tmp_path / "out" / "checkpoint-2"))
    assert (first.run.rows(), first.run.steps()) == before


def test_a_training_that_stops_early_is_measured_where_it_stopped(tmp_path):
    class Stopper(transformers.TrainerCallback):
        def on_log(self, args, state, control, **_):
            control.should_training_stop = state.global_step == 2

    callback = MeasureCallback(measures()[0], 100, out=tmp_path / "run")
    trainer_of("trainer", tmp_path / "out", [callback, Stopper()]).train()
    assert [row["step"] for row in callback.run.rows() if row["metric"] == "rankme"] == [0, 2]


def test_a_measure_that_fails_costs_its_rows_and_not_the_training(tmp_path):
    class Broken(Careless):
        def __call__(self, lm):
            raise KeyError("gone")

    callback = MeasureCallback([Broken(), measures()[0]], 5, out=tmp_path / "run")
    with pytest.warns(UserWarning, match="Step 5 lacks careless: KeyError"):
        assert trainer_of("trainer", tmp_path / "out", [callback]).train().global_step == 5
    assert callback.run.status == "incomplete" and values(callback.run, 5)


def test_it_says_what_it_lacks_or_cannot_do(tmp_path):
    callback, state = MeasureCallback(measures()[0], out=tmp_path / "run"), transformers.TrainerState()
    arguments = SimpleNamespace(seed=0, learning_rate=0.1)
    with pytest.raises(PhasetraceError, match="no tokenizer"):
        callback.on_train_begin(arguments, state, None, model=small.lm().model)
    partitioned = small.lm()
    next(partitioned.model.parameters()).ds_id = 0
    with pytest.raises(PhasetraceError, match="ZeRO-3"):
        held = {"model": partitioned.model, "processing_class": partitioned.tokenizer}
        callback.on_train_begin(arguments, state, None, **held)
    train(small.lm(), small.objective("sft"), out=tmp_path / "ours", steps=1)
    with pytest.raises(PhasetraceError, match="no Monitor or callback wrote"):
        MeasureCallback(measures()[0], out=tmp_path / "ours")


def test_a_training_that_starts_again_keeps_the_earlier_curve_and_log(tmp_path, cli):
    def trained(**settings):
        callback = MeasureCallback(Loss(small.answers()), every=2, out=tmp_path / "run")
        trainer_of("trainer", tmp_path / "out", [callback], **settings).train()
        return callback.run

    def losses(rows):
        return [(row["step"], row["value"]) for row in rows if (row["measure"], row["metric"]) == ("loss", "loss")]

    first, log = losses(trained().rows()), trained().steps()
    run = trained(learning_rate=1e-3, max_steps=3)
    assert [step for step, _ in losses(run.rows())] == [0, 2, 3]
    exported = cli("export", run.path, "--all-series", "--json").json()
    assert losses(row for row in exported if row["series"].endswith("earlier-1")) == first
    logged = cli("export", run.path, "--steps", "--all-series", "--json").json()
    assert [step["loss"] for step in logged if step["series"] == "earlier-1"] == [step["loss"] for step in log]
    assert [step["step"] for step in logged if step["series"] == "current"] == [1, 2, 3]


class Averaging(torch.optim.SGD):
    """As a schedule-free optimizer: `eval` puts other weights in place, and `train` takes them away."""

    scale = 1

    def scale_to(self, scale):
        for weight in self.param_groups[0]["params"]:
            weight.data *= scale / self.scale
        self.scale = scale

    def eval(self):
        self.scale_to(0.5)

    def train(self):
        self.scale_to(1)


def test_the_weights_measured_are_those_that_the_trainer_would_evaluate(tmp_path):
    callback = MeasureCallback([loss := Loss(small.answers())], every=2, out=tmp_path / "run")
    trainer = trainer_of("trainer", tmp_path / "out", [callback], max_steps=2)
    trainer.optimizer = optimizer = Averaging(trainer.model.parameters(), lr=1e-2)
    trainer.train()
    optimizer.eval()
    expected = loss(LM(trainer.model, trainer.processing_class)).rows[0]["value"]
    assert values(Run.open(tmp_path / "run"), 2)["loss", "held-out", "loss", "value"] == pytest.approx(expected)
