import random
from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st

from phasetrace import NTP, Multiplication, Parity, PhasetraceError, Problems, Scratch, train
from phasetrace.recipes.rl.noisy_traces import Changes


def differences(first, other):
    return [index for index, (a, b) in enumerate(zip(first.split(), other.split(), strict=True)) if a != b]


def number(text):
    return int("".join(reversed(text.split())))


@given(st.integers(2, 30), st.randoms(use_true_random=False), st.booleans())
def test_a_slip_in_parity_breaks_one_step_of_the_rule(bits, rng, carried):
    task = Parity(bits)
    problem = task.draw(rng)
    text = task.with_slip(problem, rng, carried)
    wrong, grade = differences(text, problem.long), task.grade(problem, text)
    assert wrong == (list(range(wrong[0], bits)) if carried else wrong[:1])
    assert (grade.correct, grade.trace_correct, grade.format) == (not carried, False, "long")


@given(st.integers(1, 7), st.integers(0, 10**6), st.booleans())
def test_a_slip_in_multiplication_is_one_digit_of_a_term(digits, seed, carried):
    task, rng = Multiplication(digits), random.Random(seed)
    problem = task.draw(rng)
    text = task.with_slip(problem, rng, carried)
    working, product = text.split("####")
    terms = [part.partition("(")[0] for part in working.split("+")]
    assert len(differences(" + ".join(terms), problem.partial.partition("####")[0])) == 1
    assert (sum(map(number, terms)) == number(product)) == carried == (not task.grade(problem, text).correct)
    assert carried or len(differences(text, problem.long)) == 1


def test_each_flaw_comes_at_its_rate_and_leaves_the_rest_as_it_was():
    task, other = Parity(20), Parity(9)
    clean = task.demonstrations(0.5).examples(0, 4000, 0)
    flawed = task.demonstrations(0.5, slips=0.1, carried_slips=0.2, mismatched=0.3, other_task=other).examples(
        0, 4000, 0
    )

    def kind(before, after):
        if before.prompt != after.prompt:
            return "mismatched"
        return ("same", "slip", "carried")[min(2, len(differences(before.text(), after.text())))]

    counts = Counter(map(kind, clean, flawed))
    assert [counts[name] / 4000 for name in ("slip", "carried", "mismatched")] == pytest.approx(
        [0.05, 0.1, 0.15], abs=0.015
    )


def test_another_task_never_shows_a_test_prompt():
    task = Parity(5)
    shown = task.demonstrations(mismatched=1, other_task=Changes(5, test_size=0)).examples(0, 300, 0)
    assert {row.prompt for row in shown}.isdisjoint(row.prompt for row in task.test_problems) and task.test_problems


def test_a_file_of_worked_answers_gets_slips_in_its_working_alone():
    rows = [{"question": f"{n} + 1?", "answer": f"{n} + 1 = {n + 1}\n#### {n + 1}"} for n in range(30)]
    task = Problems(rows, test_size=0)
    clean, flawed = (task.demonstrations(slips=rate).examples(0, 30, 0) for rate in (0, 1))
    for before, after in zip(clean, flawed, strict=True):
        assert len(differences(before.text(), after.text())) == 1 and before.text()[-5:] == after.text()[-5:]
    with pytest.raises(PhasetraceError, match="needs a with_slip"):
        task.demonstrations(carried_slips=0.5)


@pytest.mark.parametrize(
    ("shares", "message"),
    [
        ({"slips": 0.6, "carried_slips": 0.6}, "over 1"),
        ({"mismatched": 0.5}, "needs an other_task"),
        ({"other_task": Parity(5)}, "needs the share"),
        ({"p_long": 0, "slips": 0.5}, "Raise p_long"),
    ],
)
def test_shares_that_make_no_sense_are_refused(shares, message):
    with pytest.raises(PhasetraceError, match=message):
        Parity(8).demonstrations(**shares)


def test_a_model_from_scratch_reads_both_tasks_and_a_changed_rate_is_another_training(tmp_path, cli):
    (tmp_path / "ntp.toml").write_text(
        'steps = 2\n[model]\nwidth = 16\n[task]\nname = "parity:6"\n[objective]\nname = "ntp"\nmismatched = 0.5\n'
        '[objective.other_task]\nname = "multiplication:2"\n'
    )
    assert cli("train", tmp_path / "ntp.toml", "--out", tmp_path / "mixed").status == 0
    train(Scratch(width=16), NTP(Parity(6).demonstrations()), steps=1, out=tmp_path / "run")
    with pytest.raises(PhasetraceError, match=r"slips was None and is now 0\.5"):
        train(Scratch(width=16), NTP(Parity(6).demonstrations(slips=0.5)), steps=1, out=tmp_path / "run")
