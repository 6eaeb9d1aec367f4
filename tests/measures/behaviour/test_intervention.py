import json

import numpy as np
import pytest
import torch

from phasetrace import Intervention, PhasetraceError, load_task
from phasetrace.stats.geometry.spectrum import decompose

from support import tiny
from support import training as small

pytestmark = pytest.mark.filterwarnings("ignore::phasetrace.PhasetraceWarning")

PROBE = tiny.texts(120)
ROWS = [
    {"question": text, "choices": tiny.texts(3, index, 3), "answer": 0}
    for index, text in enumerate(tiny.texts(8, 1, 9))
]
TASK = load_task("multiple-choice", ROWS, prompt="{question}")


def logprobs(result, variant):
    return [value for sample in result.samples if sample["variant"] == variant for value in sample["logprobs"]]


@pytest.mark.parametrize("count", [4000, 12])
def test_each_edit_moves_its_own_part_and_its_control_moves_every_state_as_far(count):
    states = np.random.default_rng(0).normal(size=(count, 16)) / np.arange(1, 17) + 5
    spectrum, measure = decompose(states, vectors=True), Intervention(TASK, PROBE, head=3)
    moves = {name: edit(torch.tensor(states)).numpy() - states for name, edit, _ in measure._edits(spectrum)}
    head = np.linalg.svd(states - states.mean(axis=0))[2][:3].T
    assert len(moves) == 16 and moves["head-remove"] == pytest.approx((states.mean(axis=0) - states) @ head @ head.T)
    assert moves["head-remove"] + moves["tail-remove"] + states == pytest.approx(
        np.tile(states.mean(axis=0), (count, 1))
    )
    assert moves["tail-scale-2"] == pytest.approx(-2 * moves["tail-scale-0.5"])
    for name, reported in {name: moved for name, _, moved in measure._edits(spectrum) if moved}.items():
        edited, control = (np.square(moves[variant]).sum(axis=1) for variant in (name, f"{name}-random"))
        assert control == pytest.approx(edited) and not np.allclose(moves[name], moves[f"{name}-random"])
        assert np.square(moves[name] @ head).sum(axis=1) == pytest.approx(edited * name.startswith("head"), abs=1e-12)
        assert edited.mean() / states.var(axis=0).sum() == pytest.approx(reported, rel=0.03 if count > 100 else 0.4)


def test_noise_is_white_and_unrelated_to_the_state():
    states = np.random.default_rng(0).normal(size=(8000, 12)) / np.arange(1, 13)
    edits = Intervention(TASK, PROBE, head=4)._edits(decompose(states, vectors=True))
    edit = next(edit for name, edit, _ in edits if name == "tail-noise-0.25")
    noise = edit(torch.tensor(states)).numpy() - states
    spread = np.linalg.eigvalsh(np.cov(noise.T))[4:]
    assert spread.max() < 1.2 * spread.min() and np.abs(np.corrcoef(noise.T, states.T)[:12, 12:]).max() < 0.05


@pytest.mark.parametrize("layer", ["last", 0, 2])
def test_any_layer_is_edited_and_the_batch_changes_nothing(layer):
    lm, measure = small.lm("llama"), Intervention(TASK, PROBE, head=3, scales=[0.5], layer=layer)
    result, features = measure(lm), lm.features(PROBE, layer=layer).astype(float)
    mean = torch.tensor(features.mean(axis=0)).float()
    head = torch.tensor(np.linalg.svd(features - features.mean(axis=0))[2][:3].T).float()
    inner = lm.model.model
    before = inner.norm if layer == "last" else [inner.embed_tokens, *inner.layers][layer]
    with before.register_forward_hook(lambda _, __, states: states - 0.5 * (states - mean) @ head @ head.T):
        pairs = [
            lm.logprobs([problem.prompt] * 3, [f" {choice}" for choice in problem.choices])
            for problem in TASK.test_problems
        ]
    assert logprobs(result, "head-scale-0.5") == pytest.approx(
        [logprobs[:-1].sum() for by_choice in pairs for logprobs in by_choice], abs=1e-3
    )
    noisy, apart = logprobs(result, "tail-noise-0.25"), measure(type(lm)(lm.model, lm.tokenizer, batch_tokens=12))
    assert noisy == pytest.approx(logprobs(apart, "tail-noise-0.25"), abs=0.02)
    assert noisy != pytest.approx(logprobs(result, "original"), abs=0.1)


def test_the_command_compares_each_edit_with_its_control(cli, tmp_path):
    (tmp_path / "questions.jsonl").write_text("".join(json.dumps(row) + "\n" for row in ROWS))
    call = ["intervene", tiny.save(tmp_path / "model"), "--task", "multiple-choice", "--out", tmp_path / "run"]
    call += ["--data", tmp_path / "questions.jsonl", "--texts", tiny.write_texts(tmp_path / "probe.jsonl")]
    values = {(row["variant"], row["metric"]): row["value"] for row in cli(*call, "--layer", 1, "--json").json()}
    gap = values["tail-remove", "accuracy"] - values["tail-remove-random", "accuracy"]
    assert values["tail-remove", "beyond_control"] == pytest.approx(gap)
    assert values["head-remove", "moved"] + values["tail-remove", "moved"] == pytest.approx(1)
    assert "random directions" in cli(*call, "--layer", 1).out
    assert "past the" in cli(*call, "--head", 32).err
    with pytest.raises(PhasetraceError, match="changes nothing"):
        Intervention(TASK, PROBE, scales=[1])
