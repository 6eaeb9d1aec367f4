"""Tables of answers as spreadsheets save them, and our own tables read back."""

import csv
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from phasetrace import PhasetraceError, PhasetraceWarning, Problems, grade, load_task
from phasetrace.ingest.grade import Grading
from phasetrace.ingest.rollouts.options import RolloutOptions
from phasetrace.outputs.output_file import OutputFile
from phasetrace.outputs.tables import write_table


def verdicts_of(source, task=None):
    grading = Grading(source, RolloutOptions(task=task), keeps_cells=True)
    grading.run()
    return grading.verdicts(plain_cells=True)


def table(tmp_path, cells, delimiter=";", header=("question", "answer", "completion"), end=()):
    with (path := tmp_path / "a.csv").open("w", encoding="utf-8", newline="") as stream:
        rows = [[f"q{index}", *row] for index, row in enumerate(cells)]
        csv.writer(stream, delimiter=delimiter).writerows([header, *rows, *end])
    return path


def accuracy(path, task=None, **options):
    return next((row["value"], row["n"]) for row in grade(path, task, **options) if row["metric"] == "accuracy")


@pytest.mark.parametrize("task", ["math-answer", "short-answer"])
@pytest.mark.parametrize(
    ("delimiter", "pairs"),
    [
        (";", {"0,25": "0.25", "1.234": "1234", "1,234": "1.234", "-1.234,5": "-1234.5", "7": "7"}),
        (";", {"0.25": "0.25", "1.234": "1.234", "2,125": "2125"}),
        (",", {"70 000": "70000", "1\u00a0000\u00a0000": "1000000", "2,125": "2125", "1.234": "1.234"}),
        (",", {"1969.0": "1969", "2.5": "2.5"}),
        ("\t", {"'-3": "-3", '="007"': "007"}),
    ],
)
def test_numbers_give_the_clean_files_result(tmp_path, task, delimiter, pairs):
    path = table(tmp_path, [(cell, f"The answer is {right}") for cell, right in pairs.items()], delimiter)
    assert accuracy(path, task) == (1, len(pairs))
    asked = load_task(task, path)
    for problem, right in zip(asked.test_problems, pairs.values(), strict=True):
        assert asked.grade(problem, f"The answer is {right}").correct
        assert not asked.grade(problem, f"The answer is {right}1").correct


def test_bare_completions_went_through_the_same_spreadsheet(tmp_path):
    assert accuracy(table(tmp_path, [("0,25", "0,25"), ("1.234", "1.234"), ("1,5", "2,5"), ("2", "2,0")])) == (0.75, 4)


def test_lists_beside_formulas_stay_lists(tmp_path):
    assert accuracy(table(tmp_path, [("1,2", r"\boxed{2, 1}"), (r"\frac12", "0.5")], ",")) == (1, 2)


def test_a_task_of_exact_answers_keeps_its_sequences(tmp_path):
    def answers(*cells):
        return [
            problem.answer for problem in Problems(table(tmp_path, [(cell, "") for cell in cells]), test_size=0)._rows
        ]

    assert answers("12 345", "1 2 3") == ["12 345", "1 2 3"]
    assert answers("1969.0", "2001.0") == ["1969", "2001"]
    assert answers("2.0", "2.5") == ["2.0", "2.5"]


@pytest.mark.parametrize(
    ("delimiter", "cells", "cause"),
    [
        (";", ["7", "1.234"], "line 3: the answer '1.234' could be 1234 or 1.234"),
        (";", ["0.5", "0,25"], "line 3: the answer '0,25' could have a decimal comma, or be a list"),
        (",", ["0,25"], "could have a decimal comma"),
        (",", ["2-Jan"], "a fraction made a date"),
        (",", ["#NAME?"], "a spreadsheet's error"),
        (",", ["1.23457E+11"], "has rounded"),
    ],
)
def test_what_is_ambiguous_is_named(tmp_path, delimiter, cells, cause):
    path = table(tmp_path, [(cell, "1") for cell in cells], delimiter)
    for read in (grade, lambda path: load_task("math-answer", path)):
        with pytest.raises(PhasetraceError, match=cause):
            read(path)


@pytest.mark.parametrize(
    "end", [[["Total", "3", ""]], [["TOTAL:", "3"], ["Average", "1,5"]], [["", "3", "Summe"][::-1]]]
)
def test_rows_of_totals_are_no_questions(tmp_path, end):
    path = table(tmp_path, [("1", "1"), ("2", "2")], end=end)
    with pytest.warns(PhasetraceWarning, match="row of totals"):
        assert (accuracy(path), len(load_task("math-answer", path).test_problems)) == ((1, 2), 2)


def test_a_total_with_no_label_is_named_and_left_out(tmp_path):
    with pytest.warns(PhasetraceWarning, match=r"row of totals.*line 3"):
        assert accuracy(table(tmp_path, [("1", "1")], end=[["", "1", ""]])) == (1, 1)


@pytest.mark.parametrize("name", ["Correct Answer", "target", "solution"])
def test_a_label_gives_way_to_any_column_of_answers(tmp_path, name):
    path = table(tmp_path, [("algebra", r"\boxed{4}", "4")], header=("question", "label", name, "completion"))
    assert (accuracy(path), load_task("math-answer", path).test_problems[0].answer) == ((1, 1), "4")


def test_two_columns_that_could_be_right_must_be_told_apart(tmp_path):
    path = table(tmp_path, [("5", "4", "4")], header=("question", "answer", "correct answer", "completion"))
    with pytest.raises(PhasetraceError, match="--column answer=correct_answer"):
        grade(path)
    assert accuracy(path, columns={"answer": "correct answer"}) == (1, 1)


TEXTS = st.text(st.sampled_from("'=+-@ \t\n\r\0\x1b\",;_x001D3é\ufeff\u2028"), max_size=12)
ANSWERS = st.sampled_from(["-3", "0,25", "1,2", "70 000", "=1", "'-3", "Total", "+5", "2-Jan"])


@given(
    st.lists(st.tuples(ANSWERS, TEXTS | ANSWERS), min_size=1, max_size=5),
    st.sampled_from(["csv", "parquet", "json", "jsonl"]),
    st.booleans(),
)
def test_what_we_write_reads_back_the_same(tmp_path_factory, pairs, format, is_short):
    def verdicts(source):
        samples = verdicts_of(source, "short-answer" if is_short else None)
        return [sample | {"place": ""} for sample in samples]

    first = verdicts([{"answer": answer, "completion": text} for answer, text in pairs])
    path = write_table(first, OutputFile(tmp_path_factory.mktemp("out") / f"v.{format}", "verdicts"))
    assert verdicts(path) == first
    if format == "csv":
        with path.open(encoding="utf-8", newline="") as stream:
            assert not any(cell.lstrip().startswith(tuple("=+-@")) for row in csv.reader(stream) for cell in row)


def test_a_year_that_json_holds_as_a_float_is_the_year(tmp_path):
    (path := tmp_path / "a.jsonl").write_text(json.dumps({"answer": 1969.0, "completion": "1969"}))
    assert accuracy(path, "short-answer") == (1, 1)


@pytest.mark.parametrize("column", ["gold answer", "Expected Answer", "reference answer", "gt"])
def test_a_column_that_says_it_is_right_wins_over_a_label(tmp_path, column):
    path = table(tmp_path, [(1, 5, 5), (0, 7, 7)], ",", ("question", "label", column, "completion"))
    assert accuracy(path) == (1, 2)


@pytest.mark.parametrize(
    "row",
    [
        {"answer": "12", "correct_answer": "120"},
        {"answer": "5", "correct_answer": "-5"},
        {"answer": 3, "correct_answer": 0},
        {"label": 1, "solution": "5"},
        {"A": "x", "B": "y", "answer": "A", "correct answer": "B"},
    ],
)
def test_two_answers_that_differ_are_refused(row):
    with pytest.raises(PhasetraceError, match="could be the right answer"):
        load_task("multiple-choice" if "A" in row else "math-answer", [{"question": "q", **row}])


def test_a_models_own_notation_is_left_alone(tmp_path):
    assert accuracy(table(tmp_path, [("0,25", "0.25"), ("1,125", "1.125"), ("2000", "2,000")])) == (1, 3)


@pytest.mark.parametrize(
    ("place", "row"),
    [
        (3, "Total (n=2),12,"),
        (3, "Total score,12,"),
        (3, "Sum of answers,12,"),
        (2, "Algebra Total,12,"),
        (1, "Total,12,"),
        (2, "Subtotal,5,"),
        (3, "Total,2 questions,"),
    ],
)
def test_totals_are_left_out_wherever_a_spreadsheet_puts_them(tmp_path, place, row):
    lines = ["question,answer,completion", "Sum of 2 and 3,5,5", "Total of 3 and 4,7,7"]
    (path := tmp_path / "a.csv").write_text("\n".join([*lines[:place], row, *lines[place:]]))
    with pytest.warns(PhasetraceWarning, match="row of totals"):
        assert accuracy(path) == (1, 2)


@pytest.mark.parametrize("cell", ["(3)", "3-", "Jan-13", "1/2/2024", "NaN", "n/a"])
def test_what_a_spreadsheet_made_of_a_number_is_named(tmp_path, cell):
    with pytest.raises(PhasetraceError, match="looks like"):
        accuracy(table(tmp_path, [(4, 4), (5, 5), (cell, -3)], ","))


@pytest.mark.parametrize(
    ("cell", "completion"),
    [
        ("['Twain', 'Clemens']", "Clemens"),
        ("['Twain' \"O'Brien\"]", "O'Brien"),
        ("1,00,000", "100000"),
        ("10,000 Maniacs", "10,000 Maniacs"),
    ],
)
def test_lists_and_groupings(tmp_path, cell, completion):
    assert accuracy(table(tmp_path, [(cell, completion), ("Lima", "Lima")]), "short-answer") == (1, 2)


@pytest.mark.parametrize(("index", "encoding", "delimiter"), [(",", "utf-8", ","), ("", "utf-16", "\t")])
def test_verdicts_that_were_saved_again_are_still_no_samples(tmp_path, index, encoding, delimiter):
    path = table(tmp_path, [(4, 4)], ",")
    write_table(verdicts_of(path), OutputFile(saved := tmp_path / "v.csv", "verdicts"), "csv")
    lines = saved.read_text("utf-8-sig").splitlines()
    saved.write_text("".join(f"{index}{line}\n".replace(",", delimiter) for line in lines), encoding)
    assert accuracy(tmp_path) == (1, 1)


def test_verdicts_with_a_column_of_notes_are_not_replaced(tmp_path):
    (path := tmp_path / "v.csv").write_text("variant,problem,place,answer,completion,correct,notes\n")
    with pytest.raises(PhasetraceError, match="--force"):
        OutputFile(path, "verdicts")
