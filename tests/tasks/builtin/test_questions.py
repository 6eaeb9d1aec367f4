"""Tasks by name, and files of questions."""

import json

import datasets
import pytest

from phasetrace import PhasetraceError, PhasetraceWarning, load_task
from phasetrace.tasks.scores import choice_sample

SUMS = [
    {"question": f"What is {n} + 1?", "answer": f"{n} + 1 = <<{n}+1={n + 1}>>{n + 1}\n#### {n + 1}"} for n in range(6)
]


@pytest.mark.parametrize(
    "row",
    [
        {"choices": ["red", "blue"], "answer": 1},
        {"choices": '["red", "blue"]', "answer": "1"},
        {"options": ["red", "blue"], "answer": "B"},
        {"choices": ["red", "blue"], "answer": "blue"},
        {"choices": {"text": ["red", "blue"], "label": ["1", "2"]}, "answerKey": "2"},
        {"A": "red", "B": "blue", "C": "", "Answer": "(b)"},
    ],
)
def test_shapes_of_multiple_choice(row):
    (problem,) = load_task("multiple-choice", [{"question": "Sky?", **row}]).test_problems
    assert (problem.prompt, problem.choices, problem.answer) == ("Question: Sky?\nAnswer:", ["red", "blue"], "blue")


@pytest.mark.parametrize(
    ("task", "row", "words"),
    [
        ("multiple-choice", {"choices": ["1", "0"], "answer": "0"}, "both one choice's text and another's label"),
        ("multiple-choice", {"choices": ["a1", "b1"], "answer": 3}, "none of the choices"),
        ("multiple-choice", {"choices": [1, 2, 3, 4], "answer": 2}, "both one choice's text and another's label"),
        ("multiple-choice", {"choices": "red", "answer": 0}, "list of at least two"),
        ("short-answer", {"answer": None}, "answer is null"),
        ("short-answer", {"answer": []}, "answer is null"),
        ("math-answer", {"answer": " "}, "answer is empty"),
        ("math-answer", {"result": 3}, "no column 'answer'. It has 'question' and 'result'"),
    ],
)
def test_a_bad_row_is_named(tmp_path, task, row, words):
    (path := tmp_path / "q.jsonl").write_text(json.dumps({"question": "Q", **row}))
    with pytest.raises(PhasetraceError, match=f"q.jsonl, line 1: .*{words}"):
        load_task(task, path)


def test_zero_is_an_answer_and_007_is_kept_as_written(tmp_path):
    (path := tmp_path / "agents.csv").write_text("Query;Answer\nNone?;0\nBond?;007\n")
    task = load_task("short-answer", path, columns={"question": "query"})
    zero, bond = task.test_problems
    assert [task.grade(*pair).correct for pair in ((zero, " 0"), (bond, "007"), (bond, "7"))] == [True, True, False]
    assert task.name == "agents"


def test_tied_choices_share_the_credit():
    (problem,) = load_task(
        "multiple-choice", [{"question": "Q", "choices": ["aa", "b", "c", "d"], "answer": 3}]
    ).test_problems
    assert [
        choice_sample(problem, scores)["correct"] for scores in ([-1.0] * 4, [-2, -1, -2, -1], [-1, -2, -2, -2])
    ] == [0.25, 0.5, 0]
    assert choice_sample(problem, [-3, -5, -5, -2])["correct_norm"] == 0


def test_shots_are_never_among_the_questions():
    task = load_task("gsm8k", SUMS, shots=2, limit=5)
    assert [problem.answer for problem in task.test_problems] == ["1", "2", "3", "4"]
    assert task.test_problems[0].prompt == (
        "Question: What is 4 + 1?\nAnswer: 4 + 1 = 5\n#### 5\n\nQuestion: What is 5 + 1?\nAnswer: 5 + 1 = 6\n#### 6\n\n"
        "Question: What is 0 + 1?\nAnswer:"
    )
    chat = (
        load_task("gsm8k", SUMS[:2], train=SUMS, shots=1, chat=True, prompt="Solve {question}").test_problems[0].prompt
    )
    assert [(turn["role"], turn["content"][:15]) for turn in chat] == [
        ("user", "Solve What is 2"),
        ("assistant", "2 + 1 = 3\n#### "),
        ("user", "Solve What is 0"),
    ]


def test_a_demonstration_keeps_its_reasoning_with_chance_p_long(public_data):
    task = load_task("gsm8k", public_data / "gsm8k" / "test.jsonl", train=public_data / "gsm8k" / "train.jsonl")
    shown = [example.completion for example in task.demonstrations(p_long=0.05).examples(0, 7473, 0)]
    formats = [task.grade(problem, text) for problem, text in zip(task.training_problems(0, 7473), shown, strict=True)]
    assert all(grade.correct and grade.trace_correct for grade in formats) and not any("<<" in text for text in shown)
    assert [grade.format == "short" for grade in formats] == [text.startswith(" ####") for text in shown]
    assert sum(grade.format == "long" for grade in formats) / 7473 == pytest.approx(0.05, abs=0.01)


def test_training_on_math_leaves_math500_out(public_data):
    task = load_task("math", public_data / "math500" / "test.jsonl", train=public_data / "math" / "test.jsonl")
    with pytest.warns(PhasetraceWarning, match="500 training problems also among the test problems"):
        problems = task.training_problems(0, 300)
    assert task.train_size == 4500
    assert {
        (task.grade(problem, problem.short).format, task.grade(problem, problem.short).correct) for problem in problems
    } == {("short", True)}
    assert sum(task.grade(problem, problem.long).format == "long" for problem in problems) >= 290


@pytest.mark.parametrize(
    ("name", "file", "count", "answer"),
    [
        ("sciq", "sciq", 1000, "darwin"),
        ("amc23", "amc23", 40, "27.0"),
        ("triviaqa", "triviaqa", None, ["David Seville"]),
    ],
)
def test_the_public_files_load(public_data, name, file, count, answer):
    problems = load_task(name, public_data / file).test_problems
    assert problems[0].answer == answer and len(problems) == (count or len(problems))


@pytest.mark.parametrize(
    ("name", "row", "expected"),
    [
        ("gsm8k", SUMS[0], ("openai/gsm8k", "main", "test")),
        ("math", {"problem": "P", "solution": "\\boxed{1}"}, ("DigitalLearningGmbH/MATH-lighteval", "default", "test")),
        ("amc23", {"question": "P", "answer": "27"}, ("math-ai/amc23", None, "test")),
        (
            "triviaqa",
            {"question": "P", "answer": {"value": "A"}},
            ("mandarjoshi/trivia_qa", "rc.nocontext", "validation"),
        ),
        (
            "sciq",
            dict.fromkeys(["question", "distractor1", "distractor2", "distractor3", "correct_answer"], "x"),
            ("allenai/sciq", None, "test"),
        ),
    ],
)
def test_each_named_task_asks_the_hub_for_its_own_set(monkeypatch, name, row, expected):
    asked = []
    monkeypatch.setattr(
        datasets, "load_dataset", lambda repo, config, split, streaming: asked.append((repo, config, split)) or [row]
    )
    assert len(load_task(name).test_problems) == 1 and set(asked) == {expected}


def test_one_stop_string_needs_no_list():
    assert load_task("short-answer", [{"question": "Who?", "answer": "Poe"}], stop="END").stop == ["END"]
