"""Which models are asked in their chat template, and what a dry run shows of it."""

import json

import pytest

from phasetrace import GRPO, LM, Accuracy, Run, load_task, train
from phasetrace.models.tokenization.chat_detection import is_chat_model

from support import letters
from support.letters import CHAT, say

ROWS = [{"question": f"Which is number {index}?", "answer": "seven", "topic": "numbers"} for index in range(3)]


def model(kind):
    """Each has its own way to end, and none answers rightly but after the chat template's last token."""
    words = letters.tokenizer(None if kind == "plain" else CHAT, words=["seven", "eight"], eos=EOS[kind])
    built = letters.saying(words, ["eight"])
    head, embeddings = built.get_output_embeddings().weight.data, built.get_input_embeddings().weight.data
    opening, seven, stop, end = words.convert_tokens_to_ids(["<|assistant|>", "seven", ".", "<|end|>"])
    embeddings[[opening, seven, stop]] = 0
    embeddings[opening, 10] = embeddings[seven, 11] = embeddings[stop, 12] = 1
    head[seven, 10] = head[words.eos_token_id, 11] = head[end if kind == "tuned" else seven, 12] = 8
    return built, words


# A base model with a template, as Qwen's; and one that was tuned in it and saved with the EOS that it had.
EOS = {"chat": "<|end|>", "plain": letters.EOS, "base": letters.EOS, "tuned": letters.EOS}


@pytest.fixture
def questions(tmp_path):
    (path := tmp_path / "numbers.jsonl").write_text("".join(json.dumps(row) + "\n" for row in ROWS))
    return ["--task", "short-answer", "--data", path]


def accuracies(folder):
    return [
        row["value"] for row in Run.open(folder).rows() if (row["variant"], row["metric"]) == ("greedy", "accuracy")
    ]


@pytest.mark.parametrize(("kind", "is_chat"), [("chat", True), ("tuned", True), ("base", False), ("plain", False)])
def test_having_a_template_does_not_make_a_chat_model(kind, is_chat):
    assert is_chat_model(LM(*model(kind))) is is_chat


@pytest.mark.parametrize(
    ("kind", "flags", "accuracy"),
    [("chat", [], 1), ("tuned", [], 1), ("base", [], 0), ("chat", ["--no-chat"], 0), ("base", ["--chat"], 1)],
)
def test_a_chat_model_is_asked_in_its_template_unless_told_otherwise(cli, tmp_path, questions, kind, flags, accuracy):
    folder = letters.save(tmp_path / "model", *model(kind))
    assert cli("evaluate", folder, *questions, *flags, "--out", tmp_path / "run").status == 0
    assert accuracies(tmp_path / "run") == [accuracy]
    assert ("<th>asked in</th>" in (tmp_path / "run" / "report.html").read_text()) == bool(accuracy)


def test_a_stage_keeps_one_format_and_the_next_has_its_own(cli, tmp_path, questions):
    letters.save(tmp_path / "project/pretrain/checkpoint-1", *model("base"))
    letters.save(tmp_path / "project/sft/checkpoint-1", *model("chat"))
    command = ["evaluate", tmp_path / "project", *questions, "--out", tmp_path / "run"]
    assert cli(*command).status == 0
    letters.save(tmp_path / "project/pretrain/checkpoint-2", *model("tuned"))
    later = cli(*command)
    assert accuracies(tmp_path / "run") == [0, 0, 1]
    assert "asked in plain text, as the rest of its stage is" in " ".join(later.err.split())


@pytest.mark.parametrize(("kind", "reward"), [("chat", 1), ("base", 0)])
def test_a_training_asks_as_its_measures_do(tmp_path, kind, reward):
    task = load_task("short-answer", ROWS[:1], train=ROWS[1:])
    objective, measure = GRPO(task, prompts=2, group_size=2), Accuracy(task, temperatures=[0])
    run = train(LM(*model(kind)), objective, steps=1, measures=[measure], out=tmp_path / "run")
    assert run.steps()[0]["reward"] == reward
    assert accuracies(run.path) == [reward] * 2


def test_a_reward_stays_exact_where_the_measure_accepts_a_sentence(tmp_path):
    words = letters.tokenizer(words=["It was ", "seven"])
    lm, task = (
        LM(letters.saying(words, ["It was ", "seven"]), words),
        load_task("short-answer", ROWS[:1], train=ROWS[1:]),
    )
    found = {
        row["metric"]: row["value"] for row in Accuracy(task, temperatures=[0])(lm).rows if row["variant"] == "greedy"
    }
    assert (found["accuracy"], found["exact_match"]) == (1, 0)
    assert train(lm, GRPO(task, prompts=2, group_size=2), steps=1, out=tmp_path / "run").steps()[0]["reward"] == 0


def test_evaluates_dry_run_shows_a_question_and_the_unused_columns(cli, tmp_path, questions):
    folder = letters.save(tmp_path / "model", *model("chat"))
    shown = cli("evaluate", folder, *questions, "--dry-run", "--out", tmp_path / "run").out
    assert "<|user|>Which is number 0?" in shown and "<|assistant|>⟦…⟧" in shown
    assert "Columns not used: topic." in shown
    assert not (tmp_path / "run").exists()


def test_trains_dry_run_marks_the_scored_tokens_and_writes_nothing(cli, tmp_path):
    letters.save(tmp_path / "model", *model("chat"))
    turns = [say("user", "Add."), say("assistant", "No.", weight=0), say("user", "Do."), say("assistant", "Yes.")]
    (tmp_path / "rows.json").write_text(json.dumps([{"messages": turns, "licence": "MIT"}]))
    settings = (
        'steps = 1\n[model]\nsource = "model"\n[objective]\nname = "sft"\n[data]\nsource = "rows.json"\nheld_out = 0'
    )
    (tmp_path / "sft.toml").write_text(settings)
    before = set(tmp_path.rglob("*"))
    shown = cli("train", tmp_path / "sft.toml", "--dry-run").out
    assert "<|assistant|>No.<|end|>" in shown and "<|assistant|>⟦Yes.<|end|>⟧" in shown
    assert "Columns not used: licence." in shown
    assert set(tmp_path.rglob("*")) == before
