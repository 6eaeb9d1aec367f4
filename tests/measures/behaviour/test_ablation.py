"""Ablations against the recipe written out, and multiple choice against lm-eval."""

import numpy as np
import pytest
import torch

from phasetrace import LM, Ablation, Accuracy, PhasetraceError, load_task
from phasetrace.data.records import files_of, records_in
from phasetrace.models.tokenization.tokens import encode

from support import tiny
from support import training as small

pytestmark = pytest.mark.filterwarnings("ignore::phasetrace.PhasetraceWarning")

PROBE = tiny.texts(120)


def choices_task():
    rows = [
        {"question": text, "choices": tiny.texts(3, index, 3), "answer": 0}
        for index, text in enumerate(tiny.texts(8, 1, 9))
    ]
    return load_task("multiple-choice", rows, prompt="{question}")


def by_recipe(lm, layer, first, last, keep):
    """A hook that applies the manual's formula, with directions from NumPy."""
    features = lm.features(PROBE, layer=layer).astype(float)
    mean = torch.tensor(features.mean(axis=0)).float()
    directions = torch.tensor(np.linalg.svd(features - features.mean(axis=0))[2][first - 1 : last].T).float()

    def edit(states):
        inside = (states - mean) @ directions @ directions.T
        return mean + inside if keep else states - inside

    if layer == "last":
        return lm.model.lm_head.register_forward_pre_hook(lambda _, inputs: edit(inputs[0]))
    return lm.model.model.layers[layer].register_forward_pre_hook(lambda _, inputs: (edit(inputs[0]), *inputs[1:]))


@pytest.mark.parametrize("layer", ["last", 0, 2])
def test_each_variant_is_the_recipe(layer):
    lm, task = small.lm("llama"), choices_task()
    samples = Ablation(task, PROBE, top=[3], bands=[(4, 9)], layer=layer)(lm).samples
    for variant, ranks in {"keep-3": (1, 3), "remove-3": (1, 3), "keep-4-9": (4, 9), "remove-4-9": (4, 9)}.items():
        with by_recipe(lm, layer, *ranks, keep="keep" in variant):
            expected = [
                logprobs[:-1].sum()
                for p in task.test_problems
                for logprobs in lm.logprobs([p.prompt] * 3, [f" {c}" for c in p.choices])
            ]
        found = [value for sample in samples if sample["variant"] == variant for value in sample["logprobs"]]
        assert found == pytest.approx(expected, abs=1e-3)


def test_written_answers_under_all_variants_share_each_pass_and_follow_the_recipe():
    lm, passes = small.lm("llama"), []
    task = load_task(
        "short-answer", [{"question": text, "answer": "w1"} for text in tiny.texts(5)], prompt="{question}"
    )
    ablation = Ablation(task, PROBE, top=[3, 8], max_new_tokens=6)
    ablation(lm)
    with lm.model.model.norm.register_forward_hook(lambda *_: passes.append(1)):
        lm.features(PROBE)
        for_the_probe = len(passes)
        samples = ablation(lm).samples
    assert len(passes) - 2 * for_the_probe == 6 and len({sample["variant"] for sample in samples}) == 9
    for variant in ("keep-8", "remove-8"):
        with by_recipe(lm, "last", 1, 8, keep="keep" in variant):
            expected = lm.sample([problem.prompt for problem in task.test_problems], 1, 0, 6)
        assert [[sample["completion"]] for sample in samples if sample["variant"] == variant] == expected


def test_choices_under_all_variants_share_one_pass_and_keeping_everything_changes_nothing():
    lm, task, passes = small.lm("llama"), choices_task(), []
    Accuracy(task)(lm)
    lm.model.model.norm.register_forward_hook(lambda *_: passes.append(1))
    plain = Accuracy(task)(lm), lm.features(PROBE)
    usual = len(passes)
    result = Ablation(task, PROBE, top=[2, 32], controls=3)(lm)
    assert len(passes) == 2 * usual
    rows = {(row["variant"], row["metric"]): row for row in result.rows}
    assert (
        rows["original", "accuracy"]["value"]
        == rows["keep-32-random", "accuracy"]["value"]
        == plain[0].rows[0]["value"]
    )
    assert rows["keep-32", "change"]["value"] == 0 and rows["keep-2-random", "accuracy"]["n"] == 3 * 8
    with pytest.raises(PhasetraceError, match="Rank 50 is past the 32 directions"):
        Ablation(task, PROBE)(lm)


@pytest.fixture(scope="module")
def pythia():
    return LM.load("EleutherAI/pythia-70m", device="cpu")


# pythia-70m's attention scores are so large that float32's rounding reaches the second decimal.
@pytest.mark.parametrize(
    ("count", "dtype", "tolerance"),
    [(12, "float64", 1e-4), pytest.param(1000, "float32", 0.05, marks=pytest.mark.slow)],
)
def test_sciq_log_likelihoods_are_lm_evals_question_by_question(public_data, count, dtype, tolerance):
    from support.lm_eval_reference import sciq_logprobs

    pythia = LM.load("EleutherAI/pythia-70m", device="cpu", dtype=dtype)
    rows = [record.value for record in records_in(files_of(str(public_data / "sciq"), "testing"), [])][:count]
    ours = np.array([sample["logprobs"] for sample in Accuracy(load_task("sciq", rows))(pythia).samples])
    assert ours == pytest.approx(sciq_logprobs(pythia, rows, 1), abs=tolerance)


@pytest.mark.slow
def test_the_published_recipe_on_pythia_70m(pythia, public_data, monkeypatch):
    # The reference figures are from a script that cuts its probe as the paper does, even inside a character.
    monkeypatch.setattr(
        "phasetrace.models.lm.encode_truncated", lambda tokenizer, texts, limit, _: encode(tokenizer, texts, limit)
    )
    task = load_task("sciq", public_data / "sciq", limit=500)
    rows = Ablation(task, public_data / "c4" / "c4_sample.jsonl", max_tokens=64)(pythia).rows
    found = {row["variant"]: row["value"] for row in rows if row["metric"] == "accuracy"}
    expected = {"original": 0.654, "keep-10": 0.220, "remove-10": 0.672, "keep-50": 0.288, "remove-50": 0.608}
    assert {name: found[name] for name in expected} == pytest.approx(expected, abs=0.01) and found[
        "keep-10-random"
    ] < 0.3
