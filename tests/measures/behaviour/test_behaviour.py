"""Accuracy and held-out loss, and their intervals."""

import numpy as np
import pytest
import torch
from scipy import stats

from phasetrace import LM, Accuracy, Loss, Parity, Problems, Scratch
from phasetrace.analysis.training.answer_length_checks import hidden_skill, nothing_to_amplify
from phasetrace.measures.behaviour import answers
from phasetrace.models.from_scratch import new_model, new_tokenizer
from phasetrace.models.generation.decoders import NoCacheDecoder
from phasetrace.stats.mean_intervals import mean_estimate, share_estimate

from support import training as small

BITS = 12


def ideal_learner(p_long, *, skilled=True):
    """The predictor that parity's theory describes: it copies the mixture, and can only guess a short answer."""
    tokenizer = new_tokenizer(Scratch(), Parity.vocabulary, list)
    model = new_model(Scratch(layers=1, width=4, heads=1), tokenizer, 40, 0)

    def chances(ids):
        bits, generated = [token - 1 for token in ids[:BITS]], [token - 1 for token in ids[BITS + 1 :]]
        if len(ids) <= BITS or len(generated) >= BITS or (len(generated) == 1 and generated[0] != bits[0]):
            return [1, 0, 0, 0]
        going = 2 * p_long / (1 + p_long) if len(generated) == 1 else 1
        sure = (1 + p_long) / 2 if not generated else 1 if skilled else 0.5
        right = sum([*generated[-1:], bits[len(generated)]]) % 2
        return [1 - going, going * (1 - sure if right else sure), going * (sure if right else 1 - sure), 0]

    def replace(_, __, inputs, output):
        output.logits = torch.tensor([[chances(ids)] for ids in inputs["input_ids"].tolist()]).clamp(min=1e-30).log()

    model.register_forward_hook(replace, with_kwargs=True)
    lm = LM(model, tokenizer)
    lm.sampler.decoder = NoCacheDecoder
    return lm


def measured(lm, samples):
    result = Accuracy(Parity(BITS, test_size=150), samples=samples)(lm)
    rows = [{**row, "measure": "accuracy"} for row in result.rows]
    return rows, {(row["variant"], row["metric"]): row for row in rows}, result.samples


def test_the_ideal_learner_gives_the_theorys_numbers():
    rows, by_name, samples = measured(ideal_learner(0.25), 4)
    expected = {
        ("sampled", "accuracy"): 0.625,
        ("sampled", "length"): 0.75 + 0.25 * BITS,
        ("sampled:long", "share"): 0.25,
        ("sampled:long", "accuracy"): 1,
        ("sampled:short", "accuracy"): 0.5,
        ("greedy", "accuracy"): 0.5,
        ("greedy", "length"): 1,
        ("sampled", "truncated"): 0,
    }
    assert [key for key, value in expected.items() if not by_name[key]["low"] <= value <= by_name[key]["high"]] == []
    assert (
        np.mean([sample["correct"] for sample in samples if sample["variant"] == "sampled"])
        == by_name["sampled", "accuracy"]["value"]
    )
    assert "100% of those are right" in hidden_skill(rows) and nothing_to_amplify(rows) is None


def test_past_a_third_greedy_turns_long():
    rows, by_name, _ = measured(ideal_learner(0.35), 1)
    assert (by_name["greedy", "accuracy"]["value"], by_name["greedy", "length"]["value"]) == (1, BITS)
    assert hidden_skill(rows) is None


@pytest.mark.parametrize(
    ("p_long", "words"), [(0.25, "not measurably better"), (0, "none of 150 sampled answers is long")]
)
def test_a_model_without_the_skill_has_nothing_to_amplify(p_long, words):
    assert words in nothing_to_amplify(measured(ideal_learner(p_long, skilled=False), 1)[0])


def test_the_held_out_loss_is_transformers_own_and_the_margin_is_of_whole_answers():
    lm, rows = small.lm(), small.pairs()

    def total(row, side):
        prompt, answer = (lm.tokenizer(row[part])["input_ids"] for part in ("prompt", side))
        loss = lm.model(
            torch.tensor([[*prompt, *answer, 0]]), labels=torch.tensor([[-100] * len(prompt) + [*answer, 0]])
        ).loss
        return loss.item() * (len(answer) + 1), len(answer) + 1

    chosen, rejected = (np.array([total(row, side) for row in rows]) for side in ("chosen", "rejected"))
    margins = rejected[:, 0] - chosen[:, 0]
    expected = {
        "loss": chosen[:, 0].sum() / chosen[:, 1].sum(),
        "bits_per_byte": chosen[:, 0].sum() / np.log(2) / sum(len(row["chosen"].encode()) for row in rows),
        "margin": margins.mean(),
        "preferred": (margins > 0).mean(),
    }
    assert {row["metric"]: row["value"] for row in Loss(rows)(lm).rows} == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize("hits", [0, 1, 17, 40])
def test_with_one_value_a_unit_the_intervals_are_wilsons_and_students(hits):
    values = np.arange(40) < hits
    found, wilson = share_estimate(values, np.ones(40)), stats.binomtest(hits, 40).proportion_ci(method="wilson")
    assert (found["low"], found["high"]) == pytest.approx(wilson, abs=1e-9)
    spread = values + np.arange(40.0)
    found = mean_estimate(spread, np.ones(40))
    assert (found["low"], found["high"]) == pytest.approx(stats.ttest_1samp(spread, 0).confidence_interval())


@pytest.mark.parametrize("concentration", [0.2, 2, 1000])
def test_a_shares_interval_covers_however_much_problems_differ(concentration):
    rng = np.random.default_rng(0)
    hits = rng.binomial(8, rng.beta(0.3 * concentration, 0.7 * concentration, (1000, 100)))
    found = [share_estimate(row, np.full(100, 8)) for row in hits]
    assert 0.93 <= np.mean([row["low"] <= 0.3 <= row["high"] for row in found]) <= 0.975


@pytest.mark.parametrize("size", [3, 11])
def test_sampling_in_parts_changes_nothing(monkeypatch, size):
    task = Problems([{**row, "answer": "w7"} for row in small.prompts()], test_size=6)
    whole = Accuracy(task, samples=5, max_new_tokens=6)(small.lm())
    monkeypatch.setattr(answers, "_MIN_CHUNK_SAMPLES", size)
    monkeypatch.setattr(answers, "_MAX_CHUNK_SAMPLES", size)
    monkeypatch.setattr("phasetrace.runs.storage.samples._BYTES_IN_MEMORY", 100)
    parts = Accuracy(task, samples=5, max_new_tokens=6)(small.lm())
    assert (parts.rows, parts.samples, len(parts.samples)) == (whole.rows, whole.samples, 36)
    assert [parts.samples[-1], *parts.samples[2:4]] == [list(whole.samples)[index] for index in (-1, 2, 3)]
