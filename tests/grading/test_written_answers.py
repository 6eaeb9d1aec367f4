"""Answers as chat models write them: after reasoning, in sentences, and as the letter of a choice."""

import gzip
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from phasetrace import answers_match, grade
from phasetrace.grading.equivalence import judge_math
from phasetrace.grading.multiple_choice import judge_choice
from phasetrace.grading.reasoning import REASONING_TAGS
from phasetrace.grading.short_answers import judge_short_answer

TWAIN = ["Mark Twain", "Samuel Clemens"]
CITIES = ["Lyon", "Paris", "Nice", "Lille"]
# Each grader, with a right and a wrong answer as it would be written.
GRADERS = {
    "mathematics": (lambda text, **how: judge_math(text, "18", **how), r"\boxed{18}", r"\boxed{3}"),
    "short": (lambda text, **how: judge_short_answer(text, TWAIN, **how), "Mark Twain", "Jane Austen"),
    "choice": (lambda text, **how: judge_choice(text, "B", CITIES, **how), "The answer is B.", "The answer is C."),
}


def values(rows):
    return {row["metric"]: row["value"] for row in rows}


@pytest.mark.parametrize("kind", GRADERS)
@pytest.mark.parametrize(("opening", "closing"), REASONING_TAGS)
def test_only_what_follows_the_reasoning_counts(kind, opening, closing):
    verdict, right, wrong = GRADERS[kind]
    for start in (opening, ""):
        assert verdict(f"{start}\n{wrong}\n{closing}\n\n{right}").correct
        assert not verdict(f"{start}\n{right}\n{closing}\n\n{wrong}").correct
        assert not verdict(f"{start}\n{right}\n{closing}").correct
    for finished in (True, False):
        assert verdict(f"{opening}\n{right}\nBut wait", finished=finished).answer is None
    assert not verdict(f"{opening}a{closing}{right}{opening}On second thought").correct


@given(
    st.sampled_from(list(GRADERS)),
    st.lists(st.sampled_from(["18", r"\boxed{18}", "Mark Twain", "(B)", "\n", "#### 18"])),
)
def test_nothing_that_is_thought_changes_a_verdict(kind, thoughts):
    verdict, right, wrong = GRADERS[kind]
    for answer in (right, wrong, ""):
        assert verdict(f"<think>{' '.join(thoughts)}</think>{answer}") == verdict(answer)


@pytest.mark.parametrize(
    ("completion", "is_right"),
    [
        ("<answer>18</answer>", True),
        ("<answer> 18 </answer> So, <answer>18</answer>", True),
        ("<answer>3</answer><answer>18</answer>", False),
        ("<answer>18</answer><answer>3</answer>", False),
        ("<answer>3</answer> Not 18", False),
        ("The answer is 18 apples.", True),
        ("The answer is that 18 boxes leave 3 apples.", False),
        ("The answer is 18 times 2, which is 36.", False),
        ("The answer is 3 boxes of 6, which is 18.", True),
        ("The answer is 18, which is 3 more than 15.", True),
        ("The answer is 18 or 3.", False),
    ],
)
def test_several_guesses_at_a_number_earn_nothing(completion, is_right):
    assert answers_match(completion, "18") is is_right


def test_a_question_that_is_only_copied_is_not_answered():
    assert judge_math(r"\boxed{12 \cdot 7}", "84").correct
    assert not judge_math(r"\boxed{12 \cdot 7}", "84", question=r"What is $12 \cdot 7$?").correct
    asked = "Multiply out (x + 1)(x + 2)."
    assert not judge_math(r"\boxed{(x+1)(x+2)}", "x^2+3x+2", question=asked).correct
    assert judge_math(r"\boxed{2+3x+x^2}", "x^2+3x+2", question=asked).correct


@pytest.mark.parametrize(
    ("completion", "is_right", "is_exact"),
    [
        ("Mark Twain.", True, True),
        ("The answer is Samuel Clemens", True, True),
        ("It was Mark Twain.", True, False),
        ("**Mark Twain** wrote it in 1876, in Hartford.", True, False),
        ("It was not Jane Austen, but Mark Twain.", True, False),
        ("Mark Twain, or Samuel Clemens, wrote it.", True, False),
        ("Who wrote it? It was Mark Twain.", True, False),
        ("Mark Twain\n\nHope this helps!", True, True),
        ("Mark Twain\n(Samuel Clemens)", True, True),
        ("Sure!\n\nMark Twain", True, False),
        ("There is no doubt that it was Mark Twain.", True, False),
        ("It was Mark Twain. His books:\n- Tom Sawyer\n- Roughing It", True, False),
        ("It was not Mark Twain.", False, False),
        ("Poe, Mark Twain", False, False),
        ("Poe. Mark Twain. Austen.", False, False),
        ("It might be Mark Twain. It might be Poe.", False, False),
        ("Candidates:\n- Poe, a poet from Boston\n- Mark Twain, a pilot from Missouri", False, False),
        ("I do not believe that the author of the book was Mark Twain.", False, False),
        ("Mark Twain never wrote it; Poe did.", False, False),
        ("Many think it was Mark Twain, but it was actually Poe.", False, False),
        ("Some say Mark Twain. Final answer: Poe", False, False),
        ("It wasn't written by Mark Twain.", False, False),
        ("Mark Twain did not write it.", False, False),
        ("Jane Austen rather than Mark Twain", False, False),
        ("Jane Austen or Mark Twain", False, False),
        ("It may be Mark Twain, or perhaps Dickens.", False, False),
        ("Austen, Dickens, Mark Twain, Poe", False, False),
        ("Mark Twain\nJane Austen\nEdgar Poe", False, False),
        ("1. Jane Austen\n2. Mark Twain", False, False),
        ("It was Mark Twain. No, wait, it was Poe.", False, False),
        ("It was Mark Twainsbury.", False, False),
        ("Poe\nQuestion: Who was Mark Twain?", False, False),
    ],
)
def test_an_alias_counts_where_a_sentence_asserts_it(completion, is_right, is_exact):
    verdict = judge_short_answer(completion, TWAIN)
    assert (verdict.correct, verdict.exact) == (is_right, is_exact)


@pytest.mark.parametrize(
    ("completion", "alias"),
    [
        ("It has 14 legs.", "4"),
        ("About 4 million.", "4"),
        ("It is 3.5 m.", "35"),
        ("Tell us more.", "US"),
        ("1968, 1969", "1969"),
        ("No, not yes.", "yes"),
    ],
)
def test_a_short_alias_is_not_found_inside_something_else(completion, alias):
    assert not judge_short_answer(completion, [alias]).correct


@pytest.mark.parametrize(
    ("completion", "alias"),
    [("No, it is not.", "no"), ("Yes, it is.", "yes"), ("The symbol for gold is Au.", "Au"), ("The UK has it.", "UK")],
)
def test_a_short_alias_is_found_where_it_is_the_answer(completion, alias):
    assert judge_short_answer(completion, [alias]).correct


@pytest.mark.parametrize(
    ("completion", "named"),
    [
        ("B", "B"),
        ("b.", "B"),
        ("(B) Paris", "B"),
        ("Paris", "B"),
        ("**Answer: B**", "B"),
        (r"So it is \boxed{\text{B}}.", "B"),
        ("A city on the Seine is wanted. The answer is (B).", "B"),
        ("(A) is a smaller city, and (C) is by the sea. The correct option is B.", "B"),
        ("The answer is A. No: the answer is B.", "B"),
        ("B. A is wrong, since Lyon lies further south.", "B"),
        ("The answer is (B).\n\nQuestion: And of Spain?\nThe answer is (C).", "B"),
        ("The answer is B.\n\nOption A is Lyon. Option C is Nice.", "B"),
        ("The answer is B. A common wrong answer is C.", "B"),
        ("The answer is B. The second best choice would be C.", "B"),
        ("It lies on the Seine.\n\n### Final Answer\nB", "B"),
        ("It lies on the Seine.\n\nB", "B"),
        ("I would say B.", "B"),
        ("It lies on the Seine, so B.", "B"),
        ("The capital is Paris.", "B"),
        ("A city must be chosen.", None),
        ("Either A or B is correct.", None),
        ("The answer is B (or C).", None),
        ("The answer is B. Or C.", None),
        ("The answer is B or possibly also C.", None),
        ("The answer is B as well as C.", None),
        ("It is Nice or Paris.", None),
        ("Take vitamin B.", None),
        ("The answer is B or C.", None),
        ("A B C D", None),
        ("B, C", None),
        (r"\boxed{B} \boxed{C}", None),
        ("A. Lyon\nB. Paris\nC. Nice\nD. Lille", None),
        ("The answer is not B.", None),
        ("The answer is (G).", None),
    ],
)
def test_a_written_answer_names_one_choice_or_none(completion, named):
    assert judge_choice(completion, "B", CITIES).answer == named


def test_a_file_gets_exact_match_and_the_two_lengths():
    completions = ["<think>abc</think>It was Mark Twain", "Mark Twain", "<think>Mark Twain", "Poe"]
    rows = [{"question": f"Q{index}", "answer": TWAIN, "completion": text} for index, text in enumerate(completions)]
    scores = values(grade(rows, "short-answer"))
    assert (scores["accuracy"], scores["exact_match"]) == (0.5, 0.25)
    assert (scores["characters_reasoning"], scores["characters_answer"]) == ((18 + 17) / 4, (17 + 10 + 3) / 4)


def test_a_file_whose_prompts_opened_the_reasoning_has_no_answer_where_it_never_closed():
    completions = [r"Hm.</think>\boxed{18}", r"Hm.</think>\boxed{3}", r"It may be \boxed{18}, but"]
    rows = [{"id": index, "answer": "18", "completion": text} for index, text in enumerate(completions)]
    assert values(grade([row | {"prompt": f"{row['id']}<think>\n"} for row in rows]))["accuracy"] == 1 / 3
    with pytest.warns(UserWarning, match="seem to open the reasoning"):
        assert values(grade(rows))["accuracy"] == 1 / 3


def test_reasoning_in_a_field_of_its_own_is_no_answer():
    replies = [{"reasoning_content": "18", "content": "3"}, {"reasoning_content": "18", "content": None}]
    replies.append({"reasoning_content": "3", "content": "18"})
    rows = [
        {"id": index, "answer": "18", "completion": [{"role": "assistant", **reply}]}
        for index, reply in enumerate(replies)
    ]
    assert values(grade(rows))["accuracy"] == 1 / 3


def test_short_answers_agree_with_evounas_annotators(public_data):
    pairs = [
        (
            judge_short_answer(str(row[f"answer_{system}"]), row["golden_answer"].split("/"), question=row["question"]),
            judged,
        )
        for row in json.loads((public_data / "runs/evouna/TQ_first400.json").read_text())
        for system in ("fid", "gpt35", "chatgpt", "gpt4", "newbing")
        if isinstance(judged := row[f"judge_{system}"], bool)
    ]
    rejected = [ours for ours, judged in pairs if not judged]
    assert (len(pairs), len(rejected)) == (1945, 440)
    assert sum(ours.correct == judged for ours, judged in pairs) >= 0.88 * len(pairs)
    assert sum(not ours.correct for ours in rejected) >= 0.75 * len(rejected)


@pytest.mark.parametrize("model", ["Mistral-7B-v0.1", "Mixtral-8x7B-Instruct-v0.1"])
def test_mmlu_pros_outputs_get_their_authors_score_to_within_one_row(public_data, model):
    path = public_data / f"runs/mmlu_pro/model_outputs_{model}_5shots.json.gz"
    rows = json.loads(gzip.decompress(path.read_bytes()))
    right = values(grade(path, "multiple-choice"))["accuracy"] * len(rows)
    assert right == pytest.approx(sum(row["pred"] == row["answer"] for row in rows), abs=1.01)
