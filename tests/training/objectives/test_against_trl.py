"""Whole trainings, here and in TRL, from the same rows: each step's loss and gradient must agree.

Most use Llama, because GPT-2 meets two faults on the other side: TRL's GRPO lets padding shift its positions, and the
Trainer divides by one token too many for each text that is scored from its start.
"""

import inspect
from contextlib import nullcontext

import pytest
import transformers
import trl

from phasetrace import DPO, GRPO, SFT, Problems, train

from support import beside_trl
from support import training as small

RATE = 3e-3


def both(tmp_path, objective, trainer, config, rows, steps, *, architecture="llama", chat=False, **extra):
    """Each side's losses and gradients."""
    ours, theirs = small.lm(architecture), small.lm(architecture)
    ours.tokenizer.chat_template = theirs.tokenizer.chat_template = small.CHAT if chat else None
    with small.gradients_of(ours.model) as our_gradients:
        settings = {"steps": steps, "learning_rate": RATE, "schedule": "constant", "max_grad_norm": 0}
        run = train(ours, objective, out=tmp_path / "ours", **settings)
    if sampled := isinstance(objective, GRPO):
        beside_trl.use_our_random_numbers(theirs.model, objective.prompts, objective.group_size)
    # TRL loads its reference from the model's folder.
    theirs.model.config.name_or_path = run.checkpoints()[0].source
    shared = {"max_steps": steps, "learning_rate": RATE, "lr_scheduler_type": "constant", "max_grad_norm": 0}
    arguments = config(output_dir=tmp_path / "trl", logging_steps=1, save_strategy="no", **shared, **beside_trl.PLAIN)
    data = beside_trl.in_our_order(rows, 8 * steps, sampled=sampled)
    built = trainer(model=theirs.model, args=arguments, train_dataset=data, processing_class=theirs.tokenizer, **extra)
    # Adam would blow rounding up where a gradient is near 0, so both take the same steps.
    with small.gradients_of(theirs.model, then_apply=our_gradients) as their_gradients:
        built.train()
    small.assert_close(our_gradients, their_gradients, 5e-5)
    return run.steps(), [entry for entry in built.state.log_history if "loss" in entry]


def agree(ours, theirs, our_name="loss", their_name="loss"):
    assert [step[our_name] for step in ours] == pytest.approx([step[their_name] for step in theirs], abs=2e-5)


def offline(config, **settings):
    shared = {"per_device_train_batch_size": 8, "train_sampling_strategy": "sequential"}
    return lambda **more: config(**shared, **settings, **more)


def as_chat(rows):
    roles = {"prompt": "user"}
    return [
        {name: [{"role": roles.get(name, "assistant"), "content": text.strip()}] for name, text in row.items()}
        for row in rows
    ]


@pytest.mark.parametrize("shape", ["completion", "chat", "text", "messages", "cut"])
def test_sft(tmp_path, shape):
    if shape in ("text", "messages") and "1:]" not in inspect.getsource(transformers.Trainer._get_num_items_in_batch):
        pytest.skip("this Trainer counts each text's first token, which nothing predicts, in its mean")
    rows = {
        "chat": as_chat(small.answers()),
        "text": [{"text": row["prompt"]} for row in small.answers()],
        "messages": [{"messages": row["prompt"] + row["completion"]} for row in as_chat(small.answers())],
    }.get(shape, small.answers())
    limit = 14 if shape == "cut" else 64
    objective = SFT(rows, score_prompts=shape == "messages", max_tokens=limit)
    config = offline(trl.SFTConfig, max_length=limit)
    with pytest.warns(UserWarning, match="cut at 14") if shape == "cut" else nullcontext():
        agree(*both(tmp_path, objective, trl.SFTTrainer, config, rows, 3, chat=shape in ("chat", "messages")))


@pytest.mark.parametrize("shape", ["explicit", "implicit", "chat"])
def test_dpo(tmp_path, shape):
    implicit = [{name: row["prompt"] + row[name] for name in ("chosen", "rejected")} for row in small.pairs()]
    rows = {"implicit": implicit, "chat": as_chat(small.pairs())}.get(shape, small.pairs())
    # TRL cuts an implicit prompt inside a word, which a tokenizer of whole words cannot read.
    theirs = small.pairs() if shape == "implicit" else rows
    config = offline(trl.DPOConfig, beta=0.3)
    found = both(
        tmp_path, DPO(rows, beta=0.3), trl.DPOTrainer, config, theirs, 3, architecture="gpt2", chat=shape == "chat"
    )
    agree(*found)
    agree(*found, "reward_margin", "rewards/margins")


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        ({}, {}),
        ({"variant": "grpo"}, {"loss_type": "grpo"}),
        ({"variant": "dr_grpo"}, {"loss_type": "dr_grpo", "scale_rewards": "none"}),
        ({"variant": "grpo", "beta": 0.5, "temperature": 0.7}, {"loss_type": "grpo", "beta": 0.5, "temperature": 0.7}),
        (
            {"beta": 0.5, "kl_ratio": False, "updates": 2, "scale_rewards": "batch"},
            {"beta": 0.5, "use_bias_correction_kl": False, "num_iterations": 2, "scale_rewards": "batch"},
        ),
        (
            {"variant": "dapo", "resample": 0, "updates": 4},
            {"epsilon_high": 0.28, "mask_truncated_completions": True, "num_iterations": 4},
        ),
    ],
    ids=["defaults", "grpo", "dr_grpo", "kl", "plain kl and two updates", "dapo"],
)
def test_grpo(tmp_path, ours, theirs):
    found = sampled_on_both_sides(tmp_path, ours, trl.GRPOTrainer, trl.GRPOConfig, theirs)
    agree(*found)
    if "beta" in ours:
        assert found[0][0]["kl"] == 0 < found[0][-1]["kl"]
    if ours.get("variant") == "dapo":
        assert found[0][-1]["clipped"] > 0 and 0 < found[0][0]["truncated"] < 1


def test_grpo_on_gpt2_with_prompts_of_one_length(tmp_path):
    rows = [{"prompt": f"w{index} w{2 * index} w5"} for index in range(12)]
    agree(*sampled_on_both_sides(tmp_path, {}, trl.GRPOTrainer, trl.GRPOConfig, {}, rows, architecture="gpt2"))


def test_rloo(tmp_path):
    ours, theirs = sampled_on_both_sides(tmp_path, {"variant": "rloo"}, trl.RLOOTrainer, trl.RLOOConfig, {"beta": 0})
    agree(ours, theirs, "reward", "reward")


def sampled_on_both_sides(tmp_path, ours, trainer, config, theirs, rows=None, **model):
    def gappy(completion_ids, **_):
        return [None if ids[-1] % 7 == 3 else len(ids) / 8 for ids in completion_ids]

    def arguments(**more):
        sampling = {"num_generations": 4, "max_completion_length": 8, "shuffle_dataset": False}
        return config(per_device_train_batch_size=16, reward_weights=[1, 0.5], **sampling, **theirs, **more)

    rewards, rows = [small.low_words, gappy], rows or small.prompts()
    objective = GRPO(
        Problems(rows, test_size=0), prompts=4, max_new_tokens=8, reward=rewards, reward_weights=[1, 0.5], **ours
    )
    return both(tmp_path, objective, trainer, arguments, rows, 4, reward_funcs=rewards, **model)
