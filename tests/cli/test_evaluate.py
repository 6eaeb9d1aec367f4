"""evaluate, ablate, grade, compare and correlate."""

import csv
import json
import re
import subprocess
import sys
from types import SimpleNamespace

import numpy as np
import pytest
from scipy import stats

from phasetrace import LM, NTP, Parity, Run, Scratch, compare_checkpoints, pass_at_k, train
from phasetrace.models.generation import sampler
from phasetrace.runs.records import COLUMNS

from support import tiny


@pytest.fixture
def work(tmp_path):
    """Five checkpoints, and questions whose answers are any of a third of the words."""
    tiny.save_series(tmp_path / "sft", [0, 10, 100, 1000, 10000])
    texts = tiny.texts(12, longest=6)
    files = {
        "words": [{"question": text, "answer": tiny.WORDS[index % 3 :: 3]} for index, text in enumerate(texts)],
        "quiz": [
            {"question": text, "choices": tiny.texts(4, index, 3), "answer": index % 4}
            for index, text in enumerate(texts)
        ],
        "pairs": [{"prompt": text, "completion": " w1 w2"} for text in texts],
    }
    for name, rows in files.items():
        (tmp_path / f"{name}.jsonl").write_text("\n".join(map(json.dumps, rows)))
    paths = {name: tmp_path / f"{name}.jsonl" for name in files}
    words = [
        "--task",
        "short-answer",
        "--data",
        paths["words"],
        "--max-new-tokens",
        3,
        "--stop",
        " ",
        "--out",
        tmp_path / "run",
    ]
    probe = tiny.write_texts(tmp_path / "probe.jsonl")
    return SimpleNamespace(
        series=tmp_path / "sft",
        model=tmp_path / "sft" / "checkpoint-0",
        out=tmp_path / "run",
        probe=probe,
        word_task=words,
        **paths,
    )


def test_every_score_follows_from_the_stored_samples(cli, work):
    rows = cli("evaluate", work.model, *work.word_task, "--samples", 6, "--json").json()
    assert {tuple(row) for row in rows} == {COLUMNS} and {row["measure"] for row in rows} == {"words"}
    values = {(row["variant"], row["metric"]): row["value"] for row in rows}
    samples = [
        sample for sample in Run.open(work.out).samples(str(work.model), "words") if sample["variant"] == "sampled"
    ]
    right = np.array([sample["finished"] and sample["completion"] in sample["answer"] for sample in samples]).reshape(
        12, 6
    )
    assert 0 < right.mean() == values["sampled", "accuracy"] and ("greedy", "accuracy") in values
    assert [values["sampled", f"pass@{k}"] for k in range(1, 7)] == pytest.approx(
        [np.mean([pass_at_k(6, c, k) for c in right.sum(axis=1)]) for k in range(1, 7)]
    )
    lengths = np.array([sample["length"] for sample in samples])
    assert values["sampled", "length_wrong"] == pytest.approx(lengths[~right.ravel()].mean())


def test_more_samples_are_added_to_those_stored(cli, work, monkeypatch, tmp_path):
    drawn, decode = [], sampler._decode
    monkeypatch.setattr(sampler, "_decode", lambda lm, batch, *rest: drawn.extend(batch) or decode(lm, batch, *rest))
    counts = []
    for samples in (3, 8, 8, 5, 8):
        rows = cli("evaluate", work.model, *work.word_task, "--samples", samples, "--json").json()
        counts.append(len(drawn))
    assert counts == [12 * 4, 12 * 9, 12 * 9, 12 * 9, 12 * 9]
    assert (
        rows
        == cli("evaluate", work.model, *work.word_task, "--samples", 8, "--out", tmp_path / "whole", "--json").json()
    )
    drawn.clear()
    cli("evaluate", work.model, *work.word_task, "--samples", 8, "--seed", 1)
    assert len(drawn) == 12 * 9, "another seed shares nothing"


def test_one_sweep_gives_tasks_losses_and_geometry_and_their_correlations(cli, work):
    tasks = ["--task", "multiple-choice", "--data", work.quiz, *work.word_task]
    losses = ["--loss", f"id={work.pairs}", "--loss", f"ood={work.probe}"]
    sweep = cli("evaluate", work.series, *tasks, *losses, "--texts", work.probe)
    assert (
        sweep.status == 0
        and "accuracy norm" in sweep.out
        and re.search(r"From checkpoint-0 to checkpoint-10000, loss-ood (rises|falls|shows no clear)", sweep.out)
    )
    rows = Run.open(work.out).rows()
    loss, rankme = (
        [row["value"] for row in rows if (row["measure"], row["metric"]) == key]
        for key in (("loss-ood", "loss"), ("geometry", "rankme"))
    )
    correlations = {
        (result["behaviour"], result["geometry"], result["scope"]): result
        for result in cli("correlate", work.out, "--json").json()
    }
    whole = correlations["loss-ood", "rankme", "all"]
    assert (whole["pearson"], whole["pearson_p"]) == pytest.approx((stats.pearsonr(loss, rankme).statistic, 1))
    assert {key[0] for key in correlations} == {"quiz accuracy", "words greedy accuracy", "loss-id", "loss-ood"}
    assert ("loss-id", "alpha", "trend removed") in correlations and "shows no cause" in cli("correlate", work.out).out
    assert "no pass@3 that varies" in cli("correlate", work.out, "--metric", "pass@3").err


def test_two_checkpoints_are_compared_problem_by_problem(cli, work):
    cli("evaluate", work.series, *work.word_task, "--samples", 3)
    run = Run.open(work.out)
    first, second = run.checkpoints()[1:3]
    solved = [
        {
            sample["problem"]
            for sample in run.samples(checkpoint, "words")
            if sample["correct"] and sample["variant"] == "sampled"
        }
        for checkpoint in (first, second)
    ]
    comparison = cli("compare", work.out, "checkpoint-10", second.source, "--json").json()[-1]
    assert (comparison["metric"], comparison["only_before"], comparison["only_after"]) == (
        "pass@3",
        sorted(solved[0] - solved[1]),
        sorted(solved[1] - solved[0]),
    )
    assert (
        comparison["low"] < comparison["after"] - comparison["before"] < comparison["high"] and solved[0] != solved[1]
    )
    assert compare_checkpoints(run, first, second)[-1].after == comparison["after"]
    assert "It has checkpoint-0" in cli("compare", work.out, "checkpoint-10", "absent").err


def test_ablate_uses_the_runs_probe(cli, work):
    cli("trace", work.model, "--texts", work.probe, "--out", work.out)
    arguments = [
        "ablate",
        work.model,
        "--task",
        "multiple-choice",
        "--data",
        work.quiz,
        "--top",
        "2",
        "--bands",
        "3-5",
        "--out",
        work.out,
    ]
    variants = {row["variant"] for row in cli(*arguments, "--json").json()}
    assert variants == {
        "original",
        *(f"{verb}-{ranks}{kind}" for verb in ("keep", "remove") for ranks in ("2", "3-5") for kind in ("", "-random")),
    }
    assert "Paired change" in cli(*arguments, "--layer", "1").out
    assert cli(*arguments, "--top", "ten").status == 2


def test_tasks_are_measures_and_objectives_of_a_training(cli, work, tmp_path):
    sums = [
        {"question": text, "answer": f"w3 w4\n#### {index}"} for index, text in enumerate(tiny.texts(20, longest=5))
    ]
    (tmp_path / "sums.jsonl").write_text("\n".join(map(json.dumps, sums)))
    (config := tmp_path / "c.toml").write_text(
        'steps = 1\n[task]\nname = "gsm8k"\ndata = "sums.jsonl"\ntrain = "sums.jsonl"\nlimit = 5\n'
        '[objective]\nname = "sft"\n[measures.accuracy]\nmax_new_tokens = 3\n'
        '[measures.quiz]\nkind = "multiple-choice"\ndata = "quiz.jsonl"\nlimit = 4\n'
        '[measures.ablation]\ntask = "multiple-choice"\ndata = "quiz.jsonl"\ntexts = "probe.jsonl"\ntop = [2]\n'
    )
    for name, change in (("sft", "objective.p_long=0.5"), ("grpo", "objective.max_new_tokens=3")):
        result = cli(
            "train",
            config,
            "--from",
            work.model,
            "--out",
            tmp_path / f"run-{name}",
            f"--set=objective.name={name}",
            f"--set={change}",
            "--json",
        )
        assert result.status == 0 and {"accuracy", "quiz", "ablation"} <= {row["measure"] for row in result.json()}


def test_a_stop_string_ends_a_completion_before_it(work):
    lm = LM.load(work.model)
    whole, stopped = (lm.sample(["w1"], 40, max_new_tokens=12, stop=stop)[0] for stop in ((), ["1 w", "w77"]))
    assert stopped == [text.split("1 w")[0].split("w77")[0] for text in whole] != whole
    assert all(
        len(short.ids) < len(full.ids) or len(short.ids) == 12 or full.finished
        for short, full in zip(stopped, whole, strict=True)
        if short != full
    )
    assert all(short.finished for short, full in zip(stopped, whole, strict=True) if short != full)


def test_grade_a_file_with_no_torch(cli, tmp_path):
    rows = [
        {"question": "A", "answer": 0, "completions": ["#### 0", "It is 1.", "=SUM(A1)", "\\boxed{0.0}"]},
        {"question": "B", "answer": "Work.\n#### 1,000", "completions": ["1000", "5^{5^{5^{5^5}}}", "3 or 1000"]},
        {"question": "B", "answer": "Work.\n#### 1,000", "completions": "It is 1000", "finish_reason": "length"},
    ]
    (path := tmp_path / "made.jsonl").write_text("\n".join(map(json.dumps, rows)))
    result = cli("grade", path, "--out", tmp_path / "graded.csv", "--json")
    values = {row["metric"]: row["value"] for row in result.json()}
    assert (values["accuracy"], values["pass@4"], values["gave_up"], values["majority@4"]) == (3 / 8, 1, 1 / 8, 0.75)
    verdicts = list(csv.DictReader((tmp_path / "graded.csv").open()))
    assert verdicts[2]["completion"] == "'=SUM(A1)" and "1 answer too costly" in result.err
    shown = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "phasetrace", "grade", path], capture_output=True, text=True
    )
    assert "pass@2" in shown.stdout and " torch" not in shown.stderr
    path.write_text(json.dumps({"answer": None, "completion": "1"}))
    assert "with no reference answer: line 1" in cli("grade", path).err


def test_a_run_is_graded_again_and_keeps_its_earlier_scores(cli, work):
    trained = train(Scratch(width=16), NTP(Parity(4).demonstrations()), out=work.out.with_name("parity"), steps=1)
    assert cli("evaluate", trained.checkpoints()[-1].source, "--task", "parity:4", "--out", work.out).status == 0
    before = cli("evaluate", work.model, *work.word_task, "--samples", 4, "--json").json()
    again = cli("grade", work.out, "--json")
    assert [
        row for row in again.json() if row["measure"] == "words"
    ] == before and "60 samples graded again, of which 0 changed" in again.err
    assert "parity: 4 samples" in again.err
    other = cli("grade", work.out, "--task", "math-answer", "--json").json()
    accuracy = [
        [row["value"] for row in rows if (row["variant"], row["metric"]) == ("sampled", "accuracy")]
        for rows in (other, before)
    ]
    assert accuracy[0] < accuracy[1] and len(Run.open(work.out).rows(all_series=True)) > len(Run.open(work.out).rows())


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ([], "Name a --task"),
        (["--task", "mmlu"], "no task 'mmlu'. Choose one of: sciq"),
        (["--task", "short-answer"], "Name their file with --data"),
        (["--task", "parity", "--shots", "2"], "parity has no setting 'shots'"),
        (["--task", "parity", "--samples", "0"], "samples should be greater than or equal to 1"),
        (["--task", "parity", "--task", "gsm8k", "--data", "x"], "2 tasks but 1 --data"),
        (["--task", "gsm8k", "--data", "absent.jsonl"], "no file or folder absent.jsonl"),
        (["--task", "gsm8k", "--data", "x.jsonl", "--prompt", "Solve:"], "needs {question}"),
        (["--loss", "ood"], "--loss takes a name"),
    ],
)
def test_a_wrong_call_is_named_and_makes_no_run(cli, work, arguments, words):
    result = cli("evaluate", work.model, "--out", work.out, *arguments)
    assert result.status == 2 and words in result.err and not work.out.exists()
