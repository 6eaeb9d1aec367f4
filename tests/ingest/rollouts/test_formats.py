"""Rollouts as each tool saves them, and as people leave them."""

import json

import pandas
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from phasetrace import (
    PhasetraceError,
    PhasetraceWarning,
    compare_runs,
    forecast_rollouts,
    grade,
    import_results,
    pass_at_k,
)
from phasetrace.ingest.rollouts import text_sample
from phasetrace.ingest.rollouts.options import RolloutOptions
from phasetrace.ingest.rollouts.reader import read_rollouts

# Three problems, whose answers are 0, 1 and 2, with four rollouts each.
RIGHT = [[1, 1, 0, 1], [0, 0, 0, 0], [0, 1, 0, 0]]


def text(problem, right):
    return f"\\boxed{{{problem if right else 9}}}"


def each(make):
    return [make(problem, right) for problem, rights in enumerate(RIGHT) for right in rights]


def listed(make):
    return [make(problem, rights) for problem, rights in enumerate(RIGHT)]


def verl(step=1):
    return each(lambda p, r: {"input": f"q{p}", "output": text(p, r), "gts": str(p), "score": float(r), "step": step})


def saved(path, rows):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def values(rows, metric):
    return [row["value"] for row in rows if row["metric"] == metric]


def choice(problem, right):
    return {"message": {"role": "assistant", "content": text(problem, right)}, "finish_reason": "stop"}


SHAPES = {
    "verl": verl(),
    "verl with -1 for wrong": [row | {"score": 2 * row["score"] - 1} for row in verl()],
    "verl with a reward for form": [
        row | {"score": row["score"] + 0.1 * (index % 2)} for index, row in enumerate(verl())
    ],
    "verl with acc": [row | {"score": index / 7, "acc": bool(row["score"])} for index, row in enumerate(verl())],
    "verl with references that no grader reads": [row | {"gts": {"numbers": [1], "target": 2}} for row in verl()],
    "TRL": each(
        lambda p, r: {
            "step": 1,
            "prompt": f"q{p}",
            "completion": "a",
            "format_reward": 0.5,
            "correctness_reward_func": 2.0 * r,
            "advantage": 0.0,
        }
    ),
    "lists": listed(lambda p, rs: {"question": f"q{p}", "answer": p, "completions": [text(p, r) for r in rs]}),
    "lists with rewards": listed(lambda p, rs: {"prompt": f"q{p}", "responses": ["a"] * 4, "rewards": rs}),
    "lists beside their mean": listed(
        lambda p, rs: {"id": p, "answer": p, "outputs": [text(p, r) for r in rs], "accuracy": sum(rs) / 4}
    ),
    "vLLM": listed(
        lambda p, rs: {
            "prompt": f"q{p}",
            "answer": p,
            "outputs": [{"text": text(p, r), "token_ids": [5, 6], "finish_reason": "stop"} for r in rs],
        }
    ),
    "API responses": listed(lambda p, rs: {"id": p, "answer": p, "choices": [choice(p, r) for r in rs]}),
    "lm-eval with repeats": [
        {
            "doc_id": p,
            "doc": {"question": f"q{p}"},
            "target": str(p),
            "resps": [[text(p, r) for r in rs]],
            "filtered_resps": ["0"],
            "filter": name,
            "metrics": ["exact_match"],
            "exact_match": 1.0,
        }
        for name in ("first", "vote")
        for p, rs in enumerate(RIGHT)
    ],
    "TRL with whole numbers": each(
        lambda p, r: {
            "step": 1,
            "prompt": f"q{p}",
            "completion": text(196 + p, r),
            "format_reward_func": 1,
            "equation_reward_func": r,
            "ground_truth": 196 + p,
            "advantage": 0.0,
        }
    ),
    "SGLang": each(
        lambda p, r: {"prompt": f"q{p}", "answer": p, "output": text(p, r), "finish_reason": {"type": "stop"}}
    ),
    "ids that start again": each(lambda p, r: {"data_source": f"set {p}", "problem_id": 0, "score": r}),
    "an id beside one instruction": each(
        lambda p, r: {
            "id": p,
            "input": "Solve.",
            "task_id": "a",
            "index": r,
            "answer": p,
            "output": text(p, r),
            "scores": [0.1, 0.2, 0.3],
        }
    ),
    "lm-eval by likelihoods": [
        {
            "doc_id": p,
            "doc": {},
            "target": 0,
            "resps": [[[-1.0, False]]],
            "filtered_resps": [],
            "metrics": ["perplexity", "acc"],
            "perplexity": -3.5,
            "acc": r,
        }
        for p, rs in enumerate(RIGHT)
        for r in rs
    ],
    "counts": listed(lambda p, rs: {"problem": f"q{p}", "n": 4, "correct": sum(rs)}),
    "shares": listed(lambda p, rs: {"problem_id": p, "num_samples": 4, "accuracy": sum(rs) / 4}),
    "verdicts alone": each(lambda p, r: {"task_id": p, "passed": bool(r)}),
}


@pytest.mark.parametrize("name", SHAPES)
def test_every_shape_gives_the_same_scores_in_every_command(name, tmp_path):
    path = saved(tmp_path / "a.jsonl", SHAPES[name])
    for rows in (grade(path), forecast_rollouts(path)[0].rows, import_results(path, tmp_path / "run").rows()):
        assert values(rows, "accuracy") == [pytest.approx(1 / 3)]
        assert values(rows, "pass@2") == [pytest.approx((1 + 0 + pass_at_k(4, 1, 2)) / 3)]


@pytest.mark.parametrize("name", ["verl", "TRL", "lists with rewards", "counts", "verl with a reward for form"])
def test_a_table_in_any_form(name, tmp_path):
    frame = pandas.DataFrame(SHAPES[name])
    frame.to_csv(tmp_path / "a.csv", sep=";", decimal=",", index=False)
    frame.to_parquet(tmp_path / "a.parquet")
    for source in (frame, SHAPES[name], tmp_path / "a.csv", tmp_path / "a.parquet"):
        assert values(forecast_rollouts(source)[0].rows, "pass@4") == [pytest.approx(2 / 3)]


def test_a_batch_is_joined_to_its_answers_by_id(tmp_path):
    rows = listed(
        lambda p, rs: {"id": "x", "custom_id": f"r{p}", "response": {"body": {"choices": [choice(p, r) for r in rs]}}}
    )
    failed = {"id": "y", "custom_id": "r3", "response": None, "error": {"message": "busy"}}
    answers = saved(tmp_path / "answers.jsonl", [{"custom_id": f"r{p}", "answer": p} for p in range(4)])
    with pytest.warns(PhasetraceWarning, match="1 rollout left out with a null completion: line 1"):
        assert values(grade(saved(tmp_path / "a.jsonl", [failed, *rows[::-1]]), answers=answers), "accuracy") == [1 / 3]


def test_steps_are_kept_apart_in_a_file_and_in_a_folder(tmp_path):
    solved = [row | {"score": 1.0, "output": text(row["gts"], True)} for row in verl(10)]
    saved(tmp_path / "dump" / "10.jsonl", solved), saved(tmp_path / "dump" / "2.jsonl", verl(2))
    for source in (saved(tmp_path / "a.jsonl", solved + verl(2)), tmp_path / "dump"):
        for rows in (grade(source), [row for result in forecast_rollouts(source) for row in result.rows]):
            assert [(row["step"], row["value"]) for row in rows if row["metric"] == "pass@4"] == [(2, 2 / 3), (10, 1)]


def test_shards_are_pooled_and_models_are_not(tmp_path):
    rows = [{name: cell for name, cell in row.items() if name != "step"} for row in verl()]
    for name in ("shards/out_rank0", "shards/out_rank1", "models/qwen_3b", "models/qwen_7b"):
        saved(tmp_path / f"{name}.jsonl", rows)
    saved(tmp_path / "subjects/algebra.jsonl", rows[:4]), saved(tmp_path / "subjects/geometry.jsonl", rows[4:])
    sizes = {
        name: [row["n"] for row in grade(tmp_path / name) if row["metric"] == "accuracy"]
        for name in ("shards", "models", "subjects")
    }
    assert sizes == {"shards": [24], "models": [12, 12], "subjects": [12]}
    assert len(forecast_rollouts([row | {"model": name} for name in "ab" for row in rows])) == 2


@pytest.mark.parametrize(
    "extra",
    [
        {"input": "q0", "output": None, "gts": "0", "score": None, "step": 1},
        {"input": "TOTAL", "output": None, "gts": None, "score": 4, "step": None},
        {"input": "", "output": "", "gts": "", "score": 4, "step": ""},
        {"total": 12, "accuracy": 0.33},
        {"summary": {"right": 4}},
    ],
)
def test_a_null_or_a_row_of_totals_is_named_and_the_rest_is_read(extra, tmp_path):
    path = saved(tmp_path / "a.jsonl", [*verl(), extra])
    for read in (grade, lambda path: forecast_rollouts(path)[0].rows):
        with pytest.warns(PhasetraceWarning, match="left out.*line 13"):
            assert values(read(path), "accuracy") == [1 / 3]


def test_one_failed_request_does_not_take_pass_at_k_from_the_rest():
    rows = [{"question": f"q{p}", "answer": 1, "completions": ["1", "2", "2", "2" if p else None]} for p in range(20)]
    with pytest.warns(PhasetraceWarning, match="null completion"):
        assert [(row["value"], row["n"]) for row in grade(rows) if row["metric"] == "pass@4"] == [(1, 19)]


def test_scores_that_do_not_show_what_is_right_are_refused():
    rows = [row | {"score": index % 3} for index, row in enumerate(verl())]
    with pytest.raises(PhasetraceError, match=r"score has values such as 0, 1 and 2.*--right-from"):
        forecast_rollouts(rows)
    assert values(forecast_rollouts(rows, right_from=1)[0].rows, "accuracy") == [2 / 3]
    assert values(forecast_rollouts(rows, score_by="grader")[0].rows, "accuracy") == [1 / 3]


def test_each_command_says_what_scored_and_where_the_two_disagree(tmp_path, cli):
    rows = verl()
    rows[4]["score"] = 1.0
    path = saved(tmp_path / "a.jsonl", rows)
    graded, forecast = cli("grade", path), cli("forecast", path, "--json")
    assert "scored by the math-answer grader" in graded.out and "1 right only for the file" in graded.out
    assert "line 5" in graded.out and "scored by the file's 'score'" in forecast.err
    assert (
        values(forecast.json(), "accuracy")
        == values(cli("grade", path, "--score-by", "file", "--json").json(), "accuracy")
        == [5 / 12]
    )


@pytest.mark.parametrize("format", ["csv", "jsonl", "parquet"])
def test_verdicts_keep_the_users_columns_and_grade_the_same(format, tmp_path, cli):
    rows = listed(
        lambda p, rs: {
            "problem": f"q{p}",
            "answer": p,
            "Level": p or "easy",
            "step": 7,
            "responses": [text(p, r) for r in rs],
            "rewards": rs,
        }
    )
    first = cli("grade", saved(tmp_path / "a.jsonl", rows), "--out", out := tmp_path / f"v.{format}", "--json").json()
    frame = pandas.read_json(out, lines=True) if format == "jsonl" else getattr(pandas, f"read_{format}")(out)
    assert frame["rewards"].tolist() == frame["correct"].astype(int).tolist() == [right for rs in RIGHT for right in rs]
    assert (frame["problem_in_file"][4], frame["Level"][0], frame["step"][0]) == ("q1", "easy", 7)
    assert [row["value"] for row in grade(out)] == [row["value"] for row in first]


def test_failures_are_split_into_wrong_wrong_form_and_cut_off():
    kinds = [
        ("so </think> <answer>7</answer>", 1, "stop"),
        ("so \\boxed{7}", 0, "stop"),
        ("so \\boxed{8}", 0, "stop"),
        ("so 7", 0, "length"),
    ]
    rows = [
        {"prompt": f"q{p} <think>", "answer": 7, "response": completion, "reward": reward, "finish_reason": reason}
        for p in range(30)
        for completion, reward, reason in [*kinds, kinds[1]]
    ]
    for score_by in ("file", "grader"):
        result = forecast_rollouts(rows, score_by=score_by)[0]
        assert [result.row(name)["value"] for name in ("wrong", "wrong_form", "cut_off")] == [0.2, 0.4, 0.2]


def test_a_gain_that_is_mostly_form_is_within_the_range_and_is_called_form(cli, tmp_path):
    def rows(tagged, right):
        return [
            {
                "prompt": f"q{p} <think>",
                "answer": p,
                "reward": int(is_right and is_tagged),
                "response": f"a </think> <answer>{p if is_right else -p - 1}</answer>"
                if is_tagged
                else text(p if is_right else -p - 1, True),
            }
            for p in range(100)
            for draw in range(8)
            for is_right, is_tagged in [(draw < right(p), (draw + p) % 8 < tagged)]
        ]

    before, after = (
        saved(tmp_path / "a.jsonl", rows(1, lambda p: p % 7)),
        saved(tmp_path / "b.jsonl", rows(8, lambda p: p % 7 + p % 2)),
    )
    forecast, split = (
        forecast_rollouts(before)[0].row("forecast_accuracy"),
        cli("compare", before, after, "--json").json()[0],
    )
    assert split["before"] < 0.1 and forecast["low"] < split["after"] < forecast["high"]
    assert split["split"]["verdict"] == "mostly form"
    assert sum(split["split"][part]["value"] for part in ("form", "common", "rest")) == pytest.approx(
        split["after"] - split["before"]
    )


@given(st.permutations(range(60)))
@settings(max_examples=10, deadline=None, derandomize=True)
def test_the_order_of_rows_changes_neither_the_counts_nor_the_sample_that_is_checked(order):
    rows = [{"input": f"q{n // 3}", "output": text(1, n % 2), "gts": "1", "score": n % 2} for n in range(60)]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(text_sample, "MOST_ROLLOUTS", 12)
        found = [read_rollouts(source, RolloutOptions())[0] for source in (rows, [rows[index] for index in order])]
    first, second = (sorted(zip(each.keys.tolist(), each.right, each.is_checked, strict=True)) for each in found)
    assert first == second and found[0].is_checked.sum() == 4 and len(found[0].samples) == 12


@pytest.mark.parametrize(("samples", "right"), [("2,000", "1,000"), ("2.000", "1.000"), ("2.000000", "1.000000")])
def test_counts_with_grouped_digits(samples, right):
    assert values(grade([{"problem_id": 1, "n": samples, "correct": right}]), "accuracy") == [0.5]


def test_stray_spaces_do_not_split_a_problem():
    rows = [{"prompt": prompt, "reward": right} for prompt, right in (("a", 1), ("a\u00a0", 0), (" b", 0), ("b", 0))]
    assert values(grade(rows), "pass@2") == [0.5]


def test_a_score_that_is_no_number_is_not_passed_over_in_silence():
    rows = verl()
    rows[0]["score"] = "oops"
    with pytest.warns(PhasetraceWarning, match="'oops' is not a number. So the grader decides"):
        forecast_rollouts(rows)


def test_a_share_of_one_is_all_the_samples():
    rows = [{"problem_id": p, "n": 16, "accuracy": share} for p, share in enumerate([1.0, 0.5, "100%", 0])]
    assert values(grade(rows), "accuracy") == [2.5 / 4]


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ([{"n": 16, "correct": 0.5}], "no count"),
        ([{"problem_id": 1, "num_correct": 5}], "of how many"),
        ([{"prompt": "a", "reward": -3 + n / 10} for n in range(20)], "do not show what is right"),
        ([{"prompt": "a", "reward": score} for score in (0, 0, 0.6, 0.8, 1)], "do not show what is right"),
    ],
)
def test_numbers_that_are_no_verdicts_are_refused(rows, message):
    with pytest.raises(PhasetraceError, match=message):
        forecast_rollouts(rows)


def test_both_sides_of_a_comparison_have_one_threshold():
    before, after = (
        [{"prompt": str(n // 4), "reward": scores[n % 2]} for n in range(100)] for scores in ((0, 1), (1, 3))
    )
    with pytest.raises(PhasetraceError, match="--right-from"):
        compare_runs(before, after)
    assert (
        compare_runs(before, after, right_from=3)[0].before,
        compare_runs(before, after, right_from=3)[0].after,
    ) == (0, 0.5)


@pytest.mark.parametrize(
    "names", [("llama-3.1", "llama-3.2"), ("temp_0.2", "temp_0.8"), ("epoch_1", "epoch_2"), ("0", "1")]
)
def test_files_whose_names_differ_in_a_number_are_not_pooled(names, tmp_path):
    paths = [saved(tmp_path / f"{name}.jsonl", SHAPES["counts"]) for name in names]
    runs = [import_results(path, tmp_path / "run") for path in paths]
    assert len(forecast_rollouts(paths)) == len(forecast_rollouts(runs[1])) == 2


def test_a_second_shard_does_not_replace_the_first(tmp_path):
    first, second = (saved(tmp_path / f"out_rank{rank}.jsonl", verl()) for rank in (0, 1))
    import_results(first, tmp_path / "run")
    with pytest.raises(PhasetraceError, match="Import them together"):
        import_results(second, tmp_path / "run")
    assert values(import_results([first, second], tmp_path / "run").rows(), "pass@8") == [2 / 3]


def test_verdicts_of_a_folder_keep_its_steps(tmp_path, cli):
    for step in (0, 5):
        saved(tmp_path / "all" / f"step_{step}.jsonl", [{"question": "q", "answer": 0, "completion": str(step)}])
    cli("grade", tmp_path / "all", "--out", tmp_path / "v.csv")
    assert [(row["step"], row["value"]) for row in grade(tmp_path / "v.csv") if row["metric"] == "accuracy"] == [
        (0, 1),
        (5, 0),
    ]


def test_a_counts_row_of_totals_needs_no_label():
    with pytest.warns(PhasetraceWarning, match="1 row left out as a row of totals"):
        assert grade([*[{"n": 8, "correct": 2}] * 5, {"n": 40, "correct": 10}])[0]["n"] == 40


def test_each_problem_gets_its_own_forecast(tmp_path, cli):
    path = saved(tmp_path / "a.jsonl", [{"problem": f"={p}", "n": 8, "correct": p % 9} for p in range(90)])
    rows = cli("forecast", path, "--problems", tmp_path / "p.jsonl", "--json").json()
    frame = pandas.read_json(tmp_path / "p.jsonl", lines=True)[:9]
    assert (
        frame["problem"][1] == "=1"
        and frame["signal"].idxmax() == 4
        and frame["forecast_accuracy"].is_monotonic_increasing
    )
    assert [frame["forecast_accuracy"].mean()] == pytest.approx(values(rows, "forecast_accuracy"))
    assert cli("forecast", tmp_path / "a.jsonl", "--problems", path, "--force").status == 2
