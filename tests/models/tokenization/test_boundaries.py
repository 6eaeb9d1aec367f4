"""Where a prompt ends and a completion begins, and where that ends."""

import numpy as np
import pytest
import transformers

from phasetrace import GRPO, LM, Accuracy, Problems, load_task, train
from phasetrace.models.context_length import context_length
from phasetrace.models.tokenization.tokens import Tokens

from support import letters, tiny
from support.letters import CHAT, MARKS, THINKING, say

TAGS = ["<answer>", "</answer>", "<think>", "</think>"]
ASKED = [say("user", "Go.")]


def saying(script, template=None):
    words = letters.tokenizer(template, special=MARKS + TAGS, words=["seven", "eight", "more"])
    return LM(letters.saying(words, script), words)


def greedy(lm, prompt, **how):
    return lm.sample([prompt], n=1, temperature=0, **how)[0][0]


def test_a_reward_sees_the_tags_that_the_model_wrote_and_not_its_eos(tmp_path):
    seen = set()

    def reward(completions, **_):
        seen.update(completions)
        return [0.0] * len(completions)

    task = Problems([{"prompt": "Go."}], test_size=0)
    objective = GRPO(task, reward=reward, prompts=1, group_size=2, max_new_tokens=8)
    train(saying(["<answer>", "seven", "</answer>"]), objective, steps=1, out=tmp_path / "run")
    assert seen == {"<answer>seven</answer>"}


def test_sampling_stops_at_the_end_of_a_turn_that_is_not_the_eos():
    text = greedy(saying(["seven", "<|end|>", "more"], CHAT), ASKED)
    assert (text, text.finished, text.length) == ("seven", True, 1)


@pytest.mark.parametrize(
    ("stop", "kept"), [("</answer>", "seven"), ("n</ans", "seve"), ("ermo", None), (">m", "seven</answer")]
)
def test_sampling_stops_at_any_string(stop, kept):
    assert greedy(saying(["seven", "</answer>", "more"]), "Go.", stop=[stop]) == (kept or "seven</answer>more")


def test_a_tasks_stop_waits_for_the_reasoning_and_the_lengths_are_apart():
    lm = saying(["<think>", "eight", "Ċ", "</think>", "seven"])
    task = load_task("short-answer", [{"question": "How many?", "answer": "seven"}])
    found = {
        row["metric"]: row["value"] for row in Accuracy(task, temperatures=[0])(lm).rows if row["variant"] == "greedy"
    }
    assert (found["accuracy"], found["length_reasoning"], found["length_answer"]) == (1, 4, 1)


@pytest.mark.parametrize(
    ("script", "accuracy"),
    [(["eight", "</think>", "seven"], 1), (["seven", "</think>", "eight"], 0), (["seven"], 0)],
)
def test_reasoning_that_the_template_opened_is_no_answer(script, accuracy):
    task = load_task("short-answer", [{"question": "How many?", "answer": "seven"}], chat=True)
    rows = Accuracy(task, temperatures=[0])(saying(script, THINKING)).rows
    assert next(row["value"] for row in rows if row["metric"] == "accuracy") == accuracy


@pytest.mark.parametrize("legacy", [False, True])
@pytest.mark.parametrize("prompt", ["the cat", "the cat "])
@pytest.mark.parametrize(("first", "whole"), [("▁r", "the cat ran"), ("r", "the catran")])
def test_sentencepiece_neither_loses_nor_gains_a_space(legacy, prompt, first, whole):
    words = letters.sentencepiece(legacy)
    lm = LM(letters.saying(words, [first, "n", "d"]), words)
    text = greedy(lm, prompt)
    if first == "▁r" or prompt == "the cat":
        assert prompt + text == whole.replace("ran", "rnd")
        np.testing.assert_allclose(lm.logprobs([prompt], [text])[0], text.logprobs, atol=1e-5)
    else:
        assert text == "rnd"


def test_a_shortened_text_keeps_its_bos():
    lm = LM(tiny.model(), tiny.tokenizer("<bos> $A"))
    cut = lm.fit_to_context(Tokens([1, *range(3, 93)], range(89, 91)))
    assert (cut.ids, list(cut.scored)) == ([1, *range(29, 93)], [63, 64])


def test_a_question_that_is_too_long_costs_only_itself():
    rows = [{"question": "x" * length, "answer": "seven"} for length in (1, 2, 3, 600)]
    result = Accuracy(load_task("short-answer", rows), temperatures=[0])(saying(["seven"]))
    found = {row["metric"]: row["value"] for row in result.rows if row["variant"] == "greedy"}
    assert (found["accuracy"], found["accuracy_at_most"]) == (0.75, 1)
    assert result.notes == ["1 prompt longer than the model's context, and so not answered."]


@pytest.mark.parametrize(
    ("architecture", "settings", "length"),
    [
        ("gpt2", {"n_positions": 48}, 48),
        ("mpt", {"max_seq_len": 48}, 48),
        ("dbrx", {"max_seq_len": 48}, 48),
        ("rwkv", {"context_length": 48}, 48),
        ("whisper", {"max_target_positions": 48}, 48),
        ("gemma3", {"text_config": {"max_position_embeddings": 48}}, 48),
        ("llama", {"max_position_embeddings": 48, "rope_scaling": {"rope_type": "linear", "factor": 2.0}}, 96),
        ("mamba", {}, None),
    ],
)
def test_a_context_is_found_under_any_name(architecture, settings, length):
    assert context_length(transformers.AutoConfig.for_model(architecture, **settings)) == length
