"""The text of a sampled completion: its first space, its special tokens, its reasoning and where it stops."""

import numpy as np
import pytest

from phasetrace import GRPO, LM, Accuracy, Problems, load_task, train

from support import letters
from support.letters import CHAT, MARKS, THINKING, say

TAGS = ["<answer>", "</answer>", "<think>", "</think>"]
QUESTION = [say("user", "Go.")]


def saying(script, template=None):
    words = letters.tokenizer(template, special=MARKS + TAGS, words=["seven", "eight", "more"])
    return LM(letters.saying(words, script), words)


def greedy(lm, prompt, **options):
    return lm.sample([prompt], n=1, temperature=0, **options)[0][0]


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
    text = greedy(saying(["seven", "<|end|>", "more"], CHAT), QUESTION)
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
