"""Grading mathematical answers by their value, and short answers by their aliases."""

import json
import random
from concurrent.futures import ThreadPoolExecutor
from fractions import Fraction

import pytest
from hypothesis import given
from hypothesis import strategies as st

from phasetrace.grading import algebra
from phasetrace.grading.equivalence import answers_match, judge_math, reference_answer
from phasetrace.grading.final_answer import final_answer
from phasetrace.grading.short_answers import judge_short_answer

EQUAL = [
    *[("$29.00", "29"), ("70,000", "70000"), ("70{,}000", "70000"), ("**73**", "73"), (r"\text{13}", "13")],
    *[("004", "4"), ("27.0", "27"), (r"5\text{ cm}", "5"), ("11 5/6", "71/6"), ("−3", "-3"), (r"10,\!080", "10080")],
    *[(r"\dfrac{9}{7}", "9/7"), (r"\frac12", "0.5"), (r"1\frac{4}{5}", "1.8"), (r"90^\circ", "90"), (r"50\%", "50")],
    *[("5 million", "5000000"), ("18 dollars", "18"), ("x = 5", "5"), ("1e3", "1000"), ("2½", "2.5"), ("-0", "0")],
    *[(r"2\sqrt{2}", r"\sqrt8"), (r"\frac{1}{\sqrt{2}}", r"\frac{\sqrt2}{2}"), ("2^{10}", "1024"), ("2*pi", r"2\pi")],
    *[("(x+1)^2", "x^2+2x+1"), ("y = 3 + 2x", "y=2x+3"), ("6 - 5i", "-5i+6"), (r"0.5\pi", r"\frac{\pi}{2}")],
    *[("1, -2", "-2,1"), (r"1 \pm \sqrt{19}", r"1-\sqrt{19}, 1+\sqrt{19}"), (r"\{1,2\}", r"\{2, 1\}"), ("i^2", "-1")],
    *[(r"\left( 3, \frac{\pi}{2} \right)", r"(3.0, \pi/2)"), (r"x \in [-2,7]", "[-2, 7]"), (r"\text{(C)}", "C")],
    *[
        (r"(-\infty,2) \cup (3,\infty)", r"(3,\infty)\cup(-\infty, 2)"),
        (r"\text{Evelyn}", "evelyn"),
        ("52_8", "52_{8}"),
    ],
    (r"\begin{pmatrix} 1/2 \\ 3 \end{pmatrix}", r"\begin{bmatrix} 0.5 \\ 3 \\ \end{bmatrix}"),
]
EQUAL += [("2(3)", "6"), (r"9 \times 2 = 18", "18"), ("x = 1,000", "1000"), (r"18 \text{ more apples}", "18")]
EQUAL += [(r"3\sqrt{4}", "6"), (r"\frac{4}{2}(3)", "6"), (r"2\sqrt[3]{27}", "6"), (r"2\frac{1+2}{1}", "6")]
EQUAL += [(r"\sqrt{4}\frac{6}{2}", "6"), (r"2\binom{3}{1}", "6"), (r"2\log_{2}(8)", "6"), ("(2)(3)", "6")]
UNEQUAL = [
    *[("3(4)", "7"), (r"\frac{2(3)}{7}", "5/7"), ("2(0.5)", "2.5"), (r"3\approx 18", "3"), ("|xy|", "xy")],
    *[("|x+y|", "|x|+|y|"), (r"5\text{k}", "5"), (r"5\text{ square feet}", r"5\text{ square meters}")],
    *[("1/2^{99}", "1/2^{98}"), ("2 2/3", "2"), (r"\pm 2021", "2021"), ("(1,2)", "(2,1)"), ("[2,5)", "[2,5]")],
    *[("5 million", "5"), ("9007199254740993", "9007199254740992"), ("0.333333333", "1/3"), ("3.14159265", r"\pi")],
    *[(r"5\text{ million}", "5"), (r"5\text{ cm}", r"5\text{ m}"), ("1 8", "18"), ("-4", "4"), ("3, 18", "18")],
    *[("x = 5", "y = 5"), ("|x|", "x"), ("52_8", "52"), ("52_8", "52_9"), ("listen", "silent"), ("1/0", "2/0")],
    *[("2i", "2"), (r"2\text{i}", "2"), ("x < 5", "5"), (r"x \le 5", "x < 5"), ("4:30", "2/15"), ("1,2", "(1,2)")],
    *[(r"4:30 \text{ p.m.}", r"4:30 \text{ a.m.}"), ("10^{70}+1", "10^{70}"), (r"\infty", r"-\infty"), ("5!", "5")],
    *[("3 squared", "3"), ("1,1,2", "1,2,2"), ("x-y", "y-x"), ("0", r"10^{-80}\pi"), ("2 thirds", "2")],
    (r"\begin{pmatrix} 1 \\ 3 \end{pmatrix}", r"\begin{pmatrix} 1 & 3 \end{pmatrix}"),
]


@pytest.mark.parametrize(("first", "second"), EQUAL)
def test_equal(first, second):
    for answer, other in ((first, second), (second, first)):
        assert answers_match(answer, other) and answers_match(f"Thus \\boxed{{{answer}}}.", other)
        assert answers_match(f"Work.\n#### {answer}", other)


@pytest.mark.parametrize(("first", "second"), UNEQUAL)
def test_unequal(first, second):
    for answer, other in ((first, second), (second, first)):
        for text in (answer, f"\\boxed{{{answer}}}", f"#### {answer}"):
            assert not answers_match(text, other), text


@pytest.mark.parametrize(
    "completion",
    [
        "She makes 9 * 2 = $18 every day.",
        "9 * 2 = 18",
        "The answer is 18. I checked it 3 times.",
        "**Answer:** 18 dollars",
        "#### Step 1: Add 3\nWe get 9.\n#### Conclusion\nIt costs **$18**.",
        "#### 18\nQuestion: And 2 + 1?\n#### 3",
        "It is 18.\n\nQuestion: What is 1 + 2?\nAnswer: \\boxed{3}",
        "First \\boxed{3}, but that was wrong. Really it is \\boxed{18}.",
        "So $x = 18$.",
        *["**Final Answer: 18**", "**The answer is 18.**", "Janet makes **$18 per day**.", "<answer>18</answer>"],
        *["So she has 9 * 2 = <<9*2=18>>18 eggs.", "It is $18/day", "It is 18km.", "#### 18</s>", "18<|endoftext|>"],
        *["The answer is 18, since she has 3 boxes.", "Answer: 18\n\nExplanation: she began with 3 eggs."],
        *["The answer is 18. Let me know if the answer is unclear!", "\\boxed{18}, as you asked, in \\boxed{}"],
        *["The answer is 18. Question: What is 2+1? Answer: 3", "#### 18\n\nExercise: what is 2+1? \\boxed{3}"],
        *["She has 18.\n\nHow many eggs are in 3 boxes?", "The answer is 9 * 2 = 18 eggs.", "\\boxed{18} or 18.0"],
        "Answer: She has 9 eggs. They sell for $18.",
    ],
)
def test_an_answer_in_prose_is_found(completion):
    assert answers_match(completion, 18) and not answers_match(completion, 3)


@pytest.mark.parametrize(
    "completion",
    [
        *["Maybe 3 or 18", "The answer is 3 or 18.", "#### 3 or 18", "\\boxed{3} or \\boxed{18}", "It is 3, 9, 18"],
        *["It is not 18.", "It is 18 or more.", "It is more than 18", "It is -18.", "It is 1/18.", "It is 2^{18}."],
        *["I give up.\nQuestion: What is 9 * 2?\nAnswer: 18", "It is 18 million.", "It is 20 - 18", "\\boxed{18", ""],
        *["\nQuestion: What is 9 * 2?\nAnswer: 18", "So x = 3 or x = 18.", "So $x=\\boxed{3}$ or $x=\\boxed{18}$."],
        *[
            "\\boxed{3} apples or \\boxed{18} apples",
            "It could be 3, or it could be 18.",
            "Maybe 3 (or 18)",
            "3\n7\n18",
        ],
        *["The answer is not \\boxed{18}", "The answer is >= 18", "\\boxed{18} or 3", "\\boxed{18} million"],
        *[
            "It is 18 Million dollars",
            "It is $18$ million",
            "It is − 18",
            "It is 70 18 dollars",
            "It is 18 and a half.",
        ],
        *["The result is 18 \\pi", "The answer is 18 or 3.", "The answer is 18, 3 and 4"],
        *["It is 18 1/2.", "It is 0.18", "It is minus 18."],
    ],
)
def test_a_hedge_or_an_invented_question_gives_no_credit(completion):
    assert not answers_match(completion, 18)


@pytest.mark.parametrize(
    ("text", "answer"),
    [
        (r"\boxed{840} so $\boxed{840}$", "840"),
        (r"$\boxed{840}$, $\boxed{840}$", "840"),
        (r"$\boxed 2$.", "2"),
        (r"\boxed{\frac{1}{\sqrt{2}}}", r"\frac{1}{\sqrt{2}}"),
        (r"\boxed{\{1\}}", r"\{1\}"),
        (r"\boxed{\frac{1}{2}", None),
    ],
)
def test_boxes(text, answer):
    assert final_answer(text) == answer


def test_a_completion_that_was_cut_off_counts_only_if_its_answer_was_complete():
    cut = {"#### 18": False, "It is 18": False, "#### 18\nAnd then": True, "\\boxed{18} And": True}
    assert {text: judge_math(text, 18, finished=False).correct for text in cut} == cut


@pytest.mark.parametrize(
    "answer",
    ["5^{5^{5^{5^5}}}", "(10^9)!", "1e999999999", "7" * 5000, "{" * 10_000, r"\binom{999999999}{99999999}", "9^{9^9}"],
    ids=lambda answer: answer[:20],
)
def test_costly_answers_are_wrong_and_counted_also_from_a_thread(answer):
    with ThreadPoolExecutor(1) as pool:
        verdict = pool.submit(judge_math, f"#### {answer}", r"\sqrt{2}").result()
    assert (verdict.correct, verdict.gave_up) == (False, True)
    assert answers_match(r"\frac{4}{\sqrt{8}}", r"\sqrt{2}")


def test_a_worker_that_dies_is_replaced():
    assert answers_match("2^3", 8)
    algebra._workers[0]._process.kill()
    algebra._workers[0]._process.wait()
    assert answers_match("2^4", 16)


def test_text_is_never_run(tmp_path):
    code = f"__import__('pathlib').Path('{tmp_path}/x').touch()"
    assert not any(answers_match(text, "x+1") for text in (code, f"\\boxed{{{code}}}")) and not list(tmp_path.iterdir())


@given(st.fractions(max_denominator=999), st.fractions(max_denominator=999))
def test_fractions_match_exactly_when_they_are_equal(first, second):
    written = f"\\boxed{{\\dfrac{{{3 * first.numerator}}}{{{3 * first.denominator}}}}}"
    assert answers_match(written, str(first)) and answers_match(written, str(second)) == (first == second)


@given(
    st.lists(st.sampled_from([*"{}()[]$\\^_,.=/ -019xe\n", r"\boxed", r"\frac", r"\text", r"\pm", "####", "answer is"]))
)
def test_no_text_crashes_the_grader(parts):
    assert judge_math("".join(parts), "777/13").correct is False


@pytest.mark.parametrize(
    ("completion", "right"),
    [
        *[(" Mark Twain.", True), ("the samuel clemens\nQuestion: Who?", True), ("The answer is Mark Twain", True)],
        *[("not Mark Twain", False), ("Mark", False), ("Poe or Mark Twain", False), ("", False), ("Émile", True)],
        *[("3.5", True), ("35", False), ("-3.5", False), ("C", False), ("c++", True)],
        *[("USA", True), (".5", False), ("-.5", False), ("B-", False), ("Hepatitis", False), ("hepatitis a.", True)],
    ],
)
def test_short_answers_match_whole_against_every_alias(completion, right):
    assert (
        judge_short_answer(
            completion, ["Mark Twain", "Samuel Clemens", "Emile", 3.5, "C++", "U.S.A.", 5, "B", "Hepatitis A"]
        ).correct
        == right
    )


def rows_of(public_data, name):
    return [json.loads(line) for line in (public_data / name).read_text().split("\n") if line]


@pytest.mark.parametrize("name", ["gsm8k/train.jsonl", "gsm8k/test.jsonl", "amc23/test.jsonl", "math500/test.jsonl"])
def test_every_reference_matches_itself_and_its_worked_solution(public_data, name):
    for row in rows_of(public_data, name):
        answer = row["answer"].partition("#### ")[2] if "gsm8k" in name else row["answer"]
        texts = [str(answer), f"\\boxed{{{answer}}}", row.get("solution", str(row["answer"]))]
        assert [text for text in texts if not answers_match(text, answer)] == []


def test_most_of_gsm8k_is_still_read_rightly_without_its_marker(public_data):
    pairs = [row["answer"].split("#### ") for row in rows_of(public_data, "gsm8k/test.jsonl")]
    assert sum(answers_match(working, answer) for working, answer in pairs) > 0.85 * len(pairs)


def test_nearly_all_of_math_matches_its_solution(public_data):
    solutions = [row["solution"] for row in rows_of(public_data, "math/test.jsonl")]
    matched = [
        answer for text in solutions if (answer := reference_answer(text)) and answers_match(text, f"${answer}$")
    ]
    assert len(matched) >= 0.995 * len(solutions)


def test_with_gsm8k_answers_shuffled_only_equal_numbers_match(public_data):
    solutions = [row["answer"] for row in rows_of(public_data, "gsm8k/test.jsonl")]
    others = [reference_answer(text) for text in random.Random(0).sample(solutions, len(solutions))]
    for text, other in zip(solutions, others, strict=True):
        truly = Fraction(text.partition("####")[2].replace(",", "")) == Fraction(other.replace(",", ""))
        assert answers_match(text, other) == truly
