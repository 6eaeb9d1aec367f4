"""Each loss against its definition, written out with the plain forward pass."""

import logging
import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from phasetrace import (
    DPO,
    GRPO,
    REINFORCE,
    SFT,
    Parity,
    PhasetraceError,
    PhasetraceWarning,
    Problems,
    Scratch,
    STaR,
    train,
)
from phasetrace.models.scoring import lm_head
from phasetrace.models.tokenization.tokens import Tokens
from phasetrace.training.objectives.advantages import compute_advantages
from phasetrace.training.objectives.base import mean_token_loss
from phasetrace.training.objectives.on_policy import kl_estimate

from support import training as small


def summed_logprob(lm, prompt, answer_ids, temperature=1):
    start = lm.tokenizer(prompt)["input_ids"]
    logits = lm.model(torch.tensor([start + answer_ids])).logits[0, len(start) - 1 : -1]
    return (logits / temperature).log_softmax(-1)[range(len(answer_ids)), answer_ids].sum()


def gradient(lm, loss):
    return torch.cat([part.flatten() for part in torch.autograd.grad(loss, list(lm.model.parameters()))])


def gradients(tmp_path, objective, lm=None, **settings):
    lm = lm or small.lm()
    with small.gradients_of(lm.model) as found:
        out = tmp_path / f"run-{len(list(tmp_path.iterdir()))}"
        run = train(lm, objective, out=out, **{"steps": 1, "max_grad_norm": 0} | settings)
    return found, run.steps()


def test_the_loss_is_a_mean_over_tokens_and_not_over_answers():
    loss = mean_token_loss([Tokens([5, 6], [1]), Tokens([5] * 10, range(1, 10))])
    assert loss(-torch.tensor([4.0] + [1.0] * 9), None) == pytest.approx(1.3)


@pytest.mark.parametrize("name", small.NAMES)
def test_gradients_do_not_depend_on_how_a_batch_is_split(tmp_path, name, monkeypatch):
    whole, _ = gradients(tmp_path, small.objective(name), steps=2)
    for settings in ({"micro_batch_size": 3}, {"micro_batch_size": 1}, {"activation_checkpointing": True}):
        small.assert_close(gradients(tmp_path, small.objective(name), steps=2, **settings)[0], whole)
    monkeypatch.setattr(lm_head, "CHUNK_LOGITS", 96 * 7)
    small.assert_close(gradients(tmp_path, small.objective(name), steps=2)[0], whole)


@pytest.mark.parametrize("architecture", ["gemma2", "opt", "bloom", "mixtral"])
def test_activation_checkpointing_recomputes_each_block_and_changes_nothing(tmp_path, architecture):
    lm, calls = small.lm(architecture), []
    norm = next(module for name, module in lm.model.named_modules() if ".1." in name and "norm" in name)
    norm.register_forward_hook(lambda *_: calls.append(torch.is_grad_enabled()))
    found, _ = gradients(tmp_path, small.objective("dpo"), lm, activation_checkpointing=True)
    small.assert_close(found, gradients(tmp_path, small.objective("dpo"), small.lm(architecture))[0])
    assert sum(calls) == 2


def test_dpo_is_a_two_way_softmax_over_implicit_rewards(tmp_path):
    rows, policy, reference = small.pairs(4), small.lm(), small.lm()
    settings = {"learning_rate": 1e-2, "schedule": "constant"}
    gradients(tmp_path, DPO(rows, batch_size=4, beta=0.5), policy, **settings)
    found, steps = gradients(tmp_path, DPO(rows, batch_size=4, beta=0.5), steps=2, **settings)

    def reward(row, side):
        ids = [*policy.tokenizer(row[side])["input_ids"], 0]
        return 0.5 * (summed_logprob(policy, row["prompt"], ids) - summed_logprob(reference, row["prompt"], ids))

    logits = torch.stack([torch.stack([reward(row, "chosen"), reward(row, "rejected")]) for row in rows])
    loss = torch.nn.functional.cross_entropy(logits, torch.zeros(4, dtype=torch.long))
    assert steps[1]["loss"] == pytest.approx(loss.item(), abs=1e-5) and steps[1]["loss"] < 0.6
    small.assert_close(found[1:], [gradient(policy, loss)])


def spying():
    seen = []

    def reward(prompts, completion_ids, **_):
        seen.extend(zip(prompts, completion_ids, small.low_words(completion_ids), strict=True))
        return small.low_words(completion_ids)

    return reward, seen


@pytest.mark.parametrize("baseline", ["none", "mean", "leave_one_out"])
def test_reinforce_weights_each_whole_answer_by_its_reward_less_the_baseline(tmp_path, baseline):
    (reward, seen), lm = spying(), small.lm()
    found, _ = gradients(tmp_path, small.objective("reinforce", reward=reward, baseline=baseline, temperature=0.5))
    total = sum(score for _, _, score in seen)
    below = {"none": lambda _: 0, "mean": lambda _: total / 8, "leave_one_out": lambda reward: (total - reward) / 7}[
        baseline
    ]
    loss = -sum((score - below(score)) * summed_logprob(lm, prompt, ids, 0.5) for prompt, ids, score in seen) / 8
    small.assert_close(found, [gradient(lm, loss)])


def test_star_trains_on_the_rewarded_samples_that_ended_with_their_eos(tmp_path):
    (reward, seen), lm = spying(), small.lm()
    gradients(tmp_path, small.objective("star", reward=reward))
    kept = [(prompt, ids) for prompt, ids, score in seen if score and ids[-1] == 0]
    assert 1 < len(kept) < sum(score for _, _, score in seen), "some rewarded samples were cut off"
    found, steps = gradients(tmp_path, small.objective("star", batch_size=len(kept)))
    loss = -sum(summed_logprob(lm, *sample) for sample in kept) / sum(len(ids) for _, ids in kept)
    small.assert_close(found, [gradient(lm, loss)])
    assert (steps[0]["kept"], steps[0]["sequences"]) == (len(kept) / 24, 24)


def test_a_length_penalty_is_taken_off_the_reward(tmp_path):
    reward, seen = spying()
    _, steps = gradients(tmp_path, small.objective("grpo", reward=reward, length_penalty=0.4))
    lengths = [len(ids) - (ids[-1] == 0) for _, ids, _ in seen]
    assert steps[0]["reward"] == pytest.approx(np.mean([score for *_, score in seen]) - 0.4 * np.mean(lengths) / 8)


@pytest.mark.parametrize(
    ("architecture", "dropout"), [("gpt2", {"resid_pdrop": 0.1}), ("llama", {"attention_dropout": 0.1})]
)
def test_dropout_leaves_the_first_step_exact(tmp_path, architecture, dropout):
    def first_steps(name, **settings):
        lm = small.lm(architecture, **dropout)
        lm.model.train()
        return gradients(tmp_path, small.objective(name), lm, activation_checkpointing=True, **settings)[1]

    assert first_steps("dpo")[0]["loss"] == pytest.approx(math.log(2), abs=1e-6)
    still = first_steps("grpo", steps=2, learning_rate=1e-30)
    assert [step["kl"] for step in still] == pytest.approx([0, 0], abs=1e-12) and still[1]["clipped"] == 0


def test_known_advantages():
    def grouped(*rewards):
        return compute_advantages(np.array([rewards], float), "mean", "group")[0].tolist()

    assert grouped(*[0.7] * 8) == grouped(*[math.nan] * 8) == grouped(1, *[math.nan] * 7) == [0] * 8
    assert grouped(1, 0, 0, 0) == pytest.approx([1.5, -0.5, -0.5, -0.5], abs=1e-3)
    assert compute_advantages(np.array([[1, math.nan, 0, math.nan]]), "mean", "none").tolist() == [[0.5, 0, -0.5, 0]]


@given(st.lists(st.none() | st.integers(-5, 5), min_size=2, max_size=9), st.integers(-9, 9))
def test_advantages_sum_to_zero_and_ignore_a_shift(rewards, shift):
    table = np.array([rewards], float)
    for baseline, scale in (("mean", "group"), ("leave_one_out", "none"), ("mean", "batch")):
        found = compute_advantages(table, baseline, scale)
        assert abs(found.sum()) < 1e-9 and compute_advantages(table + shift, baseline, scale) == pytest.approx(found)


def test_a_log_ratio_of_100_gives_a_finite_kl_and_gradient():
    logprobs = torch.tensor([-100.0, 0.0], requires_grad=True)
    kl = kl_estimate(logprobs, torch.tensor([0.0, -100.0]))
    assert kl.isfinite().all() and torch.autograd.grad(kl.sum(), logprobs)[0].isfinite().all()


def test_resampling_fills_the_batch_with_groups_whose_rewards_differ(tmp_path):
    (reward, seen), lm = spying(), small.lm()
    settings = {"prompts": 6, "group_size": 2, "beta": 0, "variant": "rloo", "resample": 5}
    found, steps = gradients(tmp_path, small.objective("grpo", reward=reward, **settings))
    groups = [seen[index : index + 2] for index in range(0, len(seen), 2)]
    mixed = [group for group in groups if group[0][2] != group[1][2]][:6]
    assert len(mixed) == 6 < len(groups) and steps[0]["sequences"] == len(seen)
    loss = -sum((2 * score - 1) * summed_logprob(lm, prompt, ids) for group in mixed for prompt, ids, score in group)
    small.assert_close(found, [gradient(lm, loss / 12)])


@pytest.mark.parametrize(
    ("name", "score", "words"),
    [
        ("grpo", 0.0, "every sample is wrong"),
        ("grpo", 1.0, "every sample is right"),
        ("grpo", 0.7, "do not tell the samples apart"),
        ("reinforce", None, "scored no sample"),
        ("star", 0.0, "no sample was kept, since every sample is wrong"),
    ],
)
def test_with_nothing_to_learn_the_update_is_skipped_and_the_log_says_why(tmp_path, caplog, name, score, words):
    settings = {"reward": lambda prompts: [score] * len(prompts), "max_new_tokens": 50} | (
        {"beta": 0} if name == "grpo" else {}
    )
    with caplog.at_level(logging.INFO, "phasetrace"), pytest.warns(PhasetraceWarning, match=words):
        run = train(small.lm(), small.objective(name, **settings), out=tmp_path, steps=2, weight_decay=0.5)
    assert words in caplog.text and "The update is skipped" in caplog.text
    assert small.same_weights(*map(small.saved_weights, (run.checkpoints()[0], run.checkpoints()[-1])))
    assert "2 of 2 steps had nothing to learn from" in (tmp_path / "report.html").read_text()


def test_samples_that_are_all_cut_off_are_counted_and_named(tmp_path):
    lm = small.lm()
    lm.model.lm_head.register_forward_hook(lambda _, __, logits: logits - 1e4 * (torch.arange(96) == 0))
    task = Problems([{**row, "answer": "w1"} for row in small.prompts()], test_size=0)
    with pytest.warns(PhasetraceWarning, match="cut off before its EOS"):
        step = train(lm, GRPO(task, max_new_tokens=3), out=tmp_path, steps=1).steps()[0]
    assert [step[name] for name in ("truncated", "groups_truncated", "groups_all_wrong", "length")] == [1, 1, 1, 3]


def test_an_update_of_1e_6_survives_bfloat16_weights(tmp_path):
    lm = small.lm("llama")
    before = lm.model.to(torch.bfloat16).model.norm.weight.detach().clone()
    train(lm, small.objective("sft"), out=tmp_path, steps=1, learning_rate=1e-6)
    assert (lm.model.model.norm.weight - before).abs().tolist() == pytest.approx([1e-6] * 32, rel=0.1)


@pytest.mark.parametrize("precision", ["bfloat16", "float16"])
@pytest.mark.parametrize("name", ["sft", "dpo"])
def test_mixed_precision_gives_nearly_the_same_gradient(tmp_path, precision, name):
    objective = small.objective(name)
    exact, _ = gradients(tmp_path, objective, small.lm("llama"))
    mixed, steps = gradients(tmp_path, objective, small.lm("llama"), precision=precision)
    small.assert_close(mixed, exact, 0.15)
    assert not torch.equal(mixed[0], exact[0]) and steps[0].get("reward_margin", 0) == 0


def test_in_mixed_precision_the_kl_starts_at_0_and_then_grows(tmp_path):
    _, steps = gradients(tmp_path, small.objective("grpo"), precision="bfloat16", steps=3, learning_rate=1e-2)
    assert steps[0]["kl"] == 0 and steps[2]["kl"] > 0.01


def test_the_gradient_is_clipped_and_its_norm_logged_before(tmp_path):
    found, steps = gradients(tmp_path, small.objective("sft"), max_grad_norm=0.01)
    assert found[0].norm() == pytest.approx(0.01, rel=1e-3) and steps[0]["grad_norm"] > 0.1


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda task: GRPO(task, group_size=1), "group of one"),
        (lambda task: GRPO(task, temperature=0), "temperature cannot be 0"),
        (lambda task: REINFORCE(task, temperature=0), "temperature cannot be 0"),
        (lambda task: STaR(task, reward="length"), "answer, trace, a function"),
        (lambda task: GRPO(task, reward_weights=[1, 2]), "1 rewards but 2 reward_weights"),
        (lambda task: GRPO(task, beta=-1), "beta should be greater than or equal to 0"),
        (lambda task: GRPO("problems.jsonl"), r"Problems\(file\)"),
        (lambda task: GRPO(Problems(small.prompts())), "no answer to grade by"),
        (lambda task: SFT(task), "demonstrations"),
        (lambda task: DPO(small.answers()), "chosen and rejected"),
        (lambda task: Scratch(width=30), "not a multiple of 4 heads"),
    ],
)
def test_settings_that_cannot_work_are_refused(make, words):
    with pytest.raises(PhasetraceError, match=words):
        make(Parity(8))
