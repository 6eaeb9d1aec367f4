"""MeasureCallback in a Trainer of two processes."""

import numpy as np
import peft
import pytest
import transformers
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

from phasetrace import Accuracy, Geometry, Loss, MeasureCallback, Problems, Run, trace

from support import beside_trl, tiny
from support import training as small
from support.launch import in_two_processes

pytestmark = pytest.mark.filterwarnings("ignore::phasetrace.PhasetraceWarning")

KINDS = ("ddp", "fsdp", "fsdp with lora")


def measures():
    task = Problems([{**row, "answer": "w7"} for row in small.prompts()], test_size=8)
    return [Geometry(tiny.texts(40)), Accuracy(task, samples=3, max_new_tokens=5), Loss(small.pairs())]


def model_of(kind):
    model = small.lm("llama", tie_word_embeddings=True).model
    return peft.get_peft_model(model, peft.LoraConfig(r=2, task_type="CAUSAL_LM")) if "lora" in kind else model


def trained(kind, folder, callbacks):
    settings = {"max_steps": 3, "learning_rate": 1e-2, "per_device_train_batch_size": 2, "save_strategy": "no"}
    arguments = transformers.TrainingArguments(folder / "out", ddp_backend="gloo", **settings, **beside_trl.PLAIN)
    rows = [{"input_ids": ids, "labels": ids} for ids in np.random.default_rng(0).integers(3, 90, (12, 9)).tolist()]
    parts = {"train_dataset": rows, "processing_class": small.lm().tokenizer, "callbacks": callbacks}
    trainer = transformers.Trainer(model := model_of(kind), arguments, **parts)
    if "fsdp" in kind:
        # accelerate shards only on a GPU, so its calls are made here.
        blocks = [module for module in model.modules() if type(module).__name__.endswith("DecoderLayer")]
        for module in [*blocks, model]:
            fully_shard(module, mesh=init_device_mesh("cpu", (2,)))
        trainer.accelerator.prepare_model = lambda model, **_: model
    trainer.train()
    return {name: weight.full_tensor() if "fsdp" in kind else weight for name, weight in model.state_dict().items()}


def every_kind(folder):
    return {
        kind: [
            trained(kind, folder, callbacks) for callbacks in ([MeasureCallback(measures(), 2, out=folder / kind)], [])
        ]
        for kind in KINDS
    }


def test_the_rows_are_a_sweeps_of_the_same_weights_and_the_training_is_unchanged(tmp_path):
    for kind, (weights, without) in in_two_processes(every_kind, tmp_path)[0].items():
        assert small.same_weights(weights, without)
        (model := model_of(kind)).load_state_dict(weights)
        folder = tiny.save(tmp_path / f"{kind} saved", built=model.merge_and_unload() if "lora" in kind else model)
        live = [row for row in Run.open(tmp_path / kind).rows() if row["measure"] != "training"]
        values = {step: [row["value"] for row in live if row["step"] == step] for step in (0, 2, 3)}
        swept = [row["value"] for row in trace(folder, measures(), tmp_path / f"{kind} swept").rows()]
        assert values[3] == pytest.approx(swept, rel=1e-4) and values[0] != values[2] != values[3]
