"""Tasks, their demonstrations, and rewards."""

import json
import math
import random
from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st

from phasetrace import Multiplication, Parity, PhasetraceError, PhasetraceWarning, Problem, Problems, Task
from phasetrace.models.generation.sampler import Completion
from phasetrace.tasks.rewards import Rewards


def number(spelled):
    return int(spelled.replace(" ", "")[::-1])


def completion(text, finished=True):
    sampled = Completion(text)
    sampled.ids, sampled.finished = [1, 2], finished
    return sampled


@pytest.mark.parametrize("digits", [4, 5, 7])
def test_multiplication_writes_every_published_line(public_data, digits):
    lines = (public_data / "multiplication" / f"{digits}x{digits}.txt").read_text().splitlines()
    problems = [Multiplication(digits).problem(*map(number, line.partition("||")[0].split("*"))) for line in lines]
    assert [problem.prompt + problem.long for problem in problems] == lines and len(lines) == 1000


def test_a_worked_product():
    problem = Multiplication(4).problem(4827, 3065)
    assert problem.prompt + problem.short == "7 2 8 4 * 5 6 0 3||#### 5 5 7 4 9 7 4 1"
    assert problem.long.startswith(
        "5 3 1 4 2 + 0 2 6 9 8 2 ( 5 5 7 3 1 3 ) + 0 0 0 0 0 0 0 ( 5 5 7 3 1 3 0 ) + 0 0 0 1"
    )


@given(st.integers(3, 60), st.integers(0, 10**6))
def test_every_demonstration_is_right_and_of_its_own_format(size, seed):
    for task in (Parity(size), Multiplication(size)):
        problem = task.draw(random.Random(seed))
        for format in ("short", "partial", "long"):
            grade = task.grade(problem, problem.demonstration(format))
            assert (grade.correct, grade.trace_correct, grade.format) == (True, True, format)
    assert number(problem.answer) == math.prod(map(number, problem.prompt[:-2].split("*")))
    parity = Parity(size).draw(random.Random(seed))
    assert parity.long.split() == [str(parity.prompt.split()[:end].count("1") % 2) for end in range(1, size + 1)]


def test_the_trace_reward_takes_a_short_answer_and_no_lucky_long_one():
    problem = Problem("1 0 1 1 =", "1", long="1 1 0 1", partial="1 1")
    texts = [*map(completion, ["1", "1 1 0 1", "0 0 0 1", "0", ""]), completion("1 1 0 1", finished=False)]
    rewards = {
        name: Rewards(Parity(4), name, None)([problem] * 6, texts, 0, 1).rewards.tolist()
        for name in ("answer", "trace")
    }
    assert rewards == {"answer": [1, 1, 1, 0, 0, 0], "trace": [1, 1, 0, 0, 0, 0]}


@pytest.mark.parametrize("train_size", [None, 150])
def test_no_test_problem_is_ever_trained_on(train_size):
    task = Parity(8, train_size=train_size)
    tested, trained = (
        {problem.prompt for problem in some} for some in (task.test_problems, task.training_problems(0, 4000, 3))
    )
    assert (len(tested), len(trained)) == (64, train_size or 192) and not tested & trained


def test_a_fixed_set_keeps_its_demonstrations_and_is_shuffled_anew_each_epoch():
    shown = Parity(20, train_size=50).demonstrations(p_long=0.5)
    first, second = ([example.text() for example in shown.examples(start, 50, seed=1)] for start in (0, 50))
    assert first != second and sorted(first) == sorted(second) and len(set(first)) == 50


def test_formats_come_at_their_rates():
    lengths = Counter(
        len(example.completion.split()) for example in Parity(10).demonstrations(0.25, 0.1).examples(0, 8000, 0)
    )
    assert [lengths[size] / 8000 for size in (10, 5, 1)] == pytest.approx([0.25, 0.1, 0.65], abs=0.015)


def test_the_probe_is_of_fixed_prefixes_of_test_demonstrations():
    task = Parity(20, test_size=200)
    assert all(
        f"{problem.prompt} {problem.long}".startswith(text)
        for problem, text in zip(task.test_problems, task.probe(), strict=True)
    )
    assert {len(text.split()) - 21 for text in task.probe()} == set(range(21))
    assert task.probe() == Parity(20, test_size=200).probe() != Parity(20, test_size=200, seed=1).probe()


class Doubling(Task):
    def draw(self, rng):
        value = rng.randrange(40)
        return Problem(f"Twice {value} is", 2 * value, long=f"{value} + {value} = {2 * value}")


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda: Parity(4, test_size=16).test_problems, "only about 16 problems"),
        (lambda: Parity(4, train_size=13).training_problems(0, 1), "only about 12 problems beside"),
        (lambda: Parity(1), "bits should be greater than or equal to 2"),
        (lambda: Parity().demonstrations(25), "p_long should be less than or equal to 1"),
        (lambda: Parity().demonstrations(0.6, 0.6), "add up to 1.2"),
        (lambda: Task().test_problems, "needs a method draw"),
        (lambda: Doubling().demonstrations(), "grades its own long demonstration .* as wrong"),
        (lambda: Doubling().demonstrations(0, 0.5), "no partial demonstration"),
        (lambda: Problems([{"prompt": "Q", "answer": None}]), "row 1: the answer is null"),
        (lambda: Problems([{"ask": "Q"}]), "no column 'prompt'. It has 'ask'"),
    ],
)
def test_a_task_that_cannot_work_says_why(make, words):
    with pytest.raises(PhasetraceError, match=words):
        make()


@pytest.mark.parametrize(
    ("text", "right"),
    [
        ("18", True),
        ("9 + 9\n18", True),
        ("So.\n#### 18\nQ: Next?\n#### 3", True),
        ("Maybe 3 or 18", False),
        ("180", False),
    ],
)
def test_the_default_grading(text, right):
    assert Doubling().grade(Problem("Q", 18), text).correct == right


def test_a_file_of_problems(tmp_path):
    rows = [{"Question": f"Q{index}", "answer": answer} for index, answer in enumerate([0, "007", "Work.\n#### 72"])]
    (path := tmp_path / "problems.jsonl").write_text("\n".join(map(json.dumps, rows)))
    with pytest.warns(PhasetraceWarning, match="1 problem .* left out of training"):
        task = Problems(path, test=rows[:1])
    zero, (spy, worked) = (
        task.test_problems[0],
        sorted(task.training_problems(0, 2), key=lambda problem: problem.prompt),
    )
    assert [task.grade(*pair).correct for pair in ((zero, " 0"), (spy, "007"), (spy, "7"))] == [True, True, False]
    assert (worked.answer, worked.long, worked.short) == ("72", "Work.\n#### 72", "#### 72")


def test_reward_functions_get_what_trl_gives_them():
    async def first(prompts, completions, completion_ids, answer, level, trainer_state, log_metric, **_):
        assert prompts[0] == [{"role": "user", "content": "Q"}] and completions[0] == [
            {"role": "assistant", "content": "A"}
        ]
        assert (completion_ids[0], answer[0], level[0], trainer_state.global_step) == ([1, 2], "So #### 3", 2, 7)
        log_metric("own", 0.5)
        return [1, None, None]

    task = Problems([{"prompt": "Q", "answer": "So #### 3", "level": 2}], chat=True)
    rewards = Rewards(task, [first, lambda completions: [True, 0.5, None]], [2, 1])
    scored = rewards(task.training_problems(0, 3), [completion("A")] * 3, 7, 9)
    assert scored.rewards.tolist() == pytest.approx([3, 0.5, math.nan], nan_ok=True) and scored.logged["own"] == 0.5


@pytest.mark.parametrize("returned", [1.0, [1.0], [1, "good"], [1, math.inf], "10", None])
def test_a_reward_of_the_wrong_shape_is_refused(returned):
    with pytest.raises(PhasetraceError, match="for each of the 2 completions"):
        Rewards(Parity(4), lambda **_: returned, None)(Parity(4).test_problems[:2], [completion("1")] * 2, 0, 1)
