"""Data sets in the shapes in which they are published."""

import warnings

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from phasetrace import Examples, PhasetraceError, load_task

from support.letters import call, say

WORDS = ["red", "green", "blue", "grey"]


def parquet(path, rows):
    pq.write_table(pa.Table.from_pylist(rows), path)
    return path


def problems(kind, rows, **settings):
    return load_task(kind, rows, **settings).test_problems


def test_verls_rows_keep_their_messages_and_each_problem_is_asked_once(tmp_path):
    rows = [
        {
            "data_source": "sums",
            "prompt": [say("system", "Think first."), say("user", f"What is {n} + {n}?")],
            "reward_model": {"style": "rule", "ground_truth": str(2 * n)},
            "extra_info": {"index": n},
        }
        for n in (1, 2, 3) * 4
    ]
    path = parquet(tmp_path / "sums.parquet", rows)
    with pytest.warns(UserWarning, match="repeats an earlier question in 9 rows"):
        asked = problems("math-answer", path, chat=True)
    assert [(problem.prompt, problem.answer) for problem in asked] == [
        (rows[index]["prompt"], str(2 * index + 2)) for index in range(3)
    ]
    with pytest.warns(UserWarning, match="repeats"):
        assert problems("math-answer", path, chat=False)[0].prompt.count("Think first.") == 1


def test_a_nested_field_is_named_with_dots():
    rows = [{"item": {"asked": {"text": "Who?"}, "answers": [{"text": "Twain"}]}}]
    (problem,) = problems(
        "short-answer", rows, columns={"question": "item.asked.text", "answer": "item.answers.0.text"}
    )
    assert (problem.prompt, problem.answer) == ("Question: Who?\nAnswer:", ["Twain"])
    with pytest.raises(PhasetraceError, match=r"item\.told"):
        problems("short-answer", rows, columns={"question": "item.told"})


@pytest.mark.parametrize("labels", ["ABCD", "1234"])
def test_arcs_key_is_a_label_though_a_choice_is_spelled_like_it(labels):
    texts = [labels[1], labels[3], labels[0], labels[2]]
    hub = {"question": "Which?", "choices": {"text": texts, "label": list(labels)}, "answerKey": labels[1]}
    labelled = [{"text": text, "label": label} for text, label in zip(texts, labels, strict=True)]
    original = {"question": {"stem": "Which?", "choices": labelled}, "answerKey": labels[1]}
    assert [problems("multiple-choice", [row])[0].answer for row in (hub, original)] == [texts[1]] * 2


@pytest.mark.parametrize("first", [0, 1])
@pytest.mark.parametrize("spelled", [int, str, float])
def test_the_whole_file_shows_where_its_answers_count_from(first, spelled):
    places = [1, 2, 1, 2, 0, 3]
    rows = [
        {"question": f"Q{index}", "choices": WORDS, "answer": spelled(place + first)}
        for index, place in enumerate(places)
    ]
    assert [problem.answer for problem in problems("multiple-choice", rows, limit=2)] == ["green", "blue"]


def test_answers_that_count_both_ways_are_refused():
    rows = [{"question": f"Q{index}", "choices": WORDS, "answer": index} for index in (0, 4)]
    with pytest.raises(PhasetraceError, match="counts from 1, and others count from 0"):
        problems("multiple-choice", rows)


def test_parquets_nulls_are_no_arguments(tmp_path):
    calls = [call("weather", city="Oslo"), call("add", a=1, b=2)]
    rows = [{"messages": [say("user", "Go."), say("assistant", "", tool_calls=[made])]} for made in calls]
    stored = Examples(parquet(tmp_path / "calls.parquet", rows))
    assert [row.completion for row in stored.rows] == [row["messages"] for row in rows]


@pytest.mark.parametrize("name", ["question", "instruction", "query", "problem"])
def test_a_pairs_request_is_its_prompt_under_any_usual_name(name):
    (row,) = Examples([{"system": "Be brief.", name: "Why?", "chosen": "Because.", "rejected": "No."}]).rows
    assert row.prompt == [say("system", "Be brief."), say("user", "Why?")]
    assert (row.completion, row.rejected) == ([say("assistant", "Because.")], [say("assistant", "No.")])


@pytest.mark.parametrize("name", ["context", "passage", "system", "Body", "premise"])
@pytest.mark.parametrize("chat", [False, True])
def test_a_questions_other_columns_reach_the_prompt(name, chat):
    (problem,) = problems("short-answer", [{"question": "Who?", "answer": "Ann", name: "Ann did it."}], chat=chat)
    assert "Ann did it." in str(problem.prompt)


def test_a_column_that_looks_like_part_of_the_prompt_is_never_dropped_in_silence():
    with pytest.warns(UserWarning, match=r"not shown hint \(1 row\)"):
        Examples([{"prompt": "Why?", "completion": " So.", "hint": "Think."}])
    with pytest.warns(UserWarning, match="not shown options"):
        problems("math-answer", [{"question": "Which?", "answer": "2", "options": ["1", "2"]}])
    with pytest.warns(UserWarning, match="not shown setup"):
        problems(
            "math-answer",
            [{"question": "How many?", "answer": "2", "setup": "Ann has one egg, and she buys one more today."}],
        )
    with warnings.catch_warnings(action="error"):
        Examples([{"prompt": "Think. Why?", "completion": " So.", "hint": "Think.", "id": 7}])


@pytest.mark.parametrize(
    "context",
    [["One.", "Two."], {"contexts": ["One.", "Two."], "prediction": "Ann"}, {"sentences": [["One."], [" Two."]]}],
)
def test_a_context_may_be_several_passages(context):
    (problem,) = problems("short-answer", [{"question": "Who?", "answer": "Ann", "context": context}])
    assert problem.prompt == "One.\nTwo.\nQuestion: Who?\nAnswer:"


def test_rows_with_and_without_a_system_message_have_one_format():
    rows = Examples([{"prompt": "Why?", "completion": "So.", "system": system} for system in ("", "Be brief.")]).rows
    assert [row.prompt[-1] for row in rows] == [say("user", "Why?")] * 2


def test_triviaqa_asks_a_question_once_whatever_its_sources():
    rows = [
        {"question_id": "tc_1", "question": "Who?", "answer": {"value": "Ann", "aliases": aliases}}
        for aliases in ([], ["A."])
    ]
    with pytest.warns(UserWarning, match="Each is asked once"):
        assert len(problems("triviaqa", rows)) == 1
