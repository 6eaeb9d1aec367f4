"""In float32, the device gives the CPU's results."""

import numpy as np
import pytest
import torch
import transformers

from phasetrace import (
    LM,
    Ablation,
    Accuracy,
    Change,
    Geometry,
    LoRA,
    Loss,
    MeasureCallback,
    Monitor,
    load_task,
    trace,
    train,
)

from support import plain, tiny
from support import training as small

pytestmark = pytest.mark.filterwarnings("ignore::phasetrace.PhasetraceWarning")

QUESTIONS = [{"question": text, "answer": "w7"} for text in tiny.texts(12, longest=6)]
CHOICES = [row | {"choices": ["w7", "w8 w9", "w10"]} for row in QUESTIONS]


def assert_same(ours, theirs, tolerance=2e-4):
    def numbers(run):
        rows = [row for row in run.rows() if row["measure"] != "training"]
        assert rows and not run.failures()
        parts = ("value", "low", "high")
        return {
            (row["step"], row["measure"], row["variant"], row["metric"], part): row[part]
            for row in rows
            for part in parts
            if row[part] is not None
        }

    assert numbers(ours) == pytest.approx(numbers(theirs), rel=tolerance, abs=tolerance)


def traced_on_both(tmp_path, device, measures):
    tiny.save_series(tmp_path / "series", [0, 10])
    return [
        trace(tmp_path / "series", measures(), tmp_path / place, device=place, dtype="float32")
        for place in (device, "cpu")
    ]


def test_a_series_with_all_layers(tmp_path, device):
    def measures():
        texts = tiny.texts(150)
        return [
            Geometry(texts, layers="all", robustness=True, other_texts=[tiny.texts(20, 1)]),
            Geometry(texts, pooling="tokens"),
            Change(texts, layers=[1, "last"]),
        ]

    assert_same(*traced_on_both(tmp_path, device, measures))


@pytest.mark.slow
@pytest.mark.parametrize(
    "settings", [{"pooling": "mean"}, {"convention": "garrido"}, {"convention": "garrido", "pooling": "tokens"}]
)
def test_other_poolings_and_conventions(tmp_path, device, settings):
    assert_same(*traced_on_both(tmp_path, device, lambda: Geometry(tiny.texts(150), **settings)))


@pytest.mark.slow
def test_evaluate(tmp_path, device):
    def measures():
        written = Accuracy(load_task("short-answer", QUESTIONS, stop=["w3"]), samples=4, max_new_tokens=6)
        return [written, Accuracy(load_task("multiple-choice", CHOICES), name="choices"), Loss(small.pairs())]

    assert_same(*traced_on_both(tmp_path, device, measures))


@pytest.mark.slow
@pytest.mark.parametrize("layer", ["last", 1])
def test_ablate(tmp_path, device, layer):
    def measures():
        tasks = load_task("multiple-choice", CHOICES), load_task("short-answer", QUESTIONS)
        how = {"top": [3], "layer": layer, "max_new_tokens": 4}
        return [Ablation(task, tiny.texts(), name=f"ablation-{index}", **how) for index, task in enumerate(tasks)]

    assert_same(*traced_on_both(tmp_path, device, measures))


@pytest.mark.parametrize(
    ("name", "steps"),
    [
        ("grpo", 1),
        *(pytest.param(name, 3, marks=pytest.mark.slow) for name in ("ntp", "sft", "dpo", "star", "reinforce", "grpo")),
    ],
)
def test_an_objective(tmp_path, device, name, steps):
    start = tiny.save(tmp_path / "start", built=small.lm("llama").model)
    settings = {"steps": steps, "learning_rate": 1e-4, "precision": "float32", "dtype": "float32"}
    ours, theirs = (
        train(
            start, small.objective(name), measures=Loss(small.answers()), out=tmp_path / place, device=place, **settings
        )
        for place in (device, "cpu")
    )
    assert_same(ours, theirs)
    assert theirs.steps()[0]["grad_norm"] > 0
    for our_step, their_step in zip(ours.steps(), theirs.steps(), strict=True):
        assert our_step == pytest.approx(their_step, rel=1e-3, abs=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["sft", "dpo", "grpo"])
@pytest.mark.parametrize("lora", [None, LoRA(rank=2)])
def test_the_default_mixed_precision_is_near_float32_and_resumes(tmp_path, device, name, lora):
    start = tiny.save(tmp_path / "start", built=small.lm("llama").model)
    settings = {"measures": Loss(small.answers()), "learning_rate": 1e-5, "schedule": "constant", "lora": lora}
    train(start, small.objective(name), steps=1, out=tmp_path / "ours", device=device, **settings)
    ours = train(start, small.objective(name), steps=2, out=tmp_path / "ours", device=device, **settings)
    assert_same(
        ours, train(start, small.objective(name), steps=2, out=tmp_path / "cpu", device="cpu", **settings), 1e-2
    )


@pytest.mark.slow
def test_the_callback(tmp_path, device):
    rows = [{"input_ids": ids, "labels": ids} for ids in np.random.default_rng(0).integers(3, 90, (12, 9)).tolist()]

    def trained(name, **where):
        lm = small.lm()
        callback = MeasureCallback([Geometry(tiny.texts()), Loss(small.pairs())], every=1, out=tmp_path / name)
        quiet = {"report_to": [], "save_strategy": "no", "disable_tqdm": True, "dataloader_pin_memory": False}
        settings = transformers.TrainingArguments(tmp_path / "out", max_steps=2, learning_rate=1e-4, **quiet, **where)
        trainer = transformers.Trainer(
            lm.model, settings, train_dataset=rows, processing_class=lm.tokenizer, callbacks=[callback]
        )
        trainer.train()
        return callback.run, lm.model.device.type

    ours, kind = trained("ours", tf32=True)
    assert kind == device and torch.backends.cuda.matmul.fp32_precision == "tf32"
    # A trainer on a GPU is measured in TF32.
    assert_same(ours, trained("cpu", use_cpu=True)[0], 2e-2)


@pytest.mark.slow
def test_a_monitor_and_a_loader_on_a_plain_model(tmp_path, device):
    def watched(name, place):
        model = plain.model("last only").to(place)
        with Monitor(model, [Geometry(plain.IDS, layers="all"), Loss(plain.IDS)], 1, out=tmp_path / name) as monitor:
            model.norm.weight.data[0] = 2
            monitor.step(1, loss=model.norm.weight[0])
        assert monitor.run.steps()[0]["loss"] == 2
        return monitor.run, model.norm.weight.device.type

    ours, kind = watched("ours", device)
    assert kind == device
    assert_same(ours, watched("cpu", "cpu")[0], 2e-2)
    torch.save(plain.model().state_dict(), tmp_path / "ckpt.pt")
    on_device, on_cpu = (LM.load(tmp_path / "ckpt.pt", loader=plain.load, device=place) for place in (device, "cpu"))
    np.testing.assert_allclose(on_device.features(plain.IDS), on_cpu.features(plain.IDS), atol=2e-2)


@pytest.mark.slow
@pytest.mark.parametrize("architecture", [name for name in tiny.ARCHITECTURES if name not in ("mamba", "qwen2")])
def test_every_architecture(tmp_path, device, architecture):
    folder, texts = tiny.save(tmp_path, built=tiny.model(architecture)), tiny.texts(10)
    ours, theirs = (LM.load(folder, device=place, dtype="float32") for place in (device, "cpu"))
    np.testing.assert_allclose(ours.features(texts), theirs.features(texts), atol=1e-3)
    assert ours.sample(texts, 2, max_new_tokens=5) == theirs.sample(texts, 2, max_new_tokens=5)
    np.testing.assert_allclose(*(np.concatenate(lm.logprobs(texts, texts)) for lm in (ours, theirs)), atol=1e-3)
    assert ours.self_checks.outcomes.keys() == theirs.self_checks.outcomes.keys()
