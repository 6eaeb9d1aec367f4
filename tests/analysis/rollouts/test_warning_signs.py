import pytest

from phasetrace.analysis.imported_scores import imported_in
from phasetrace.analysis.rollouts.run_warnings import named_signs, signs_by_training
from phasetrace.analysis.rollouts.warning_signs import warning_signs
from phasetrace.data.logs.sources import read_scores

from support.simulated_rl import FAULTS, simulated_run, steady_run


def test_at_most_one_healthy_run_in_ten_is_flagged():
    assert sum(bool(warning_signs(simulated_run(seed)[0])) for seed in range(5000, 5100)) <= 10


@pytest.mark.parametrize("length", [1000, 10_000])
def test_a_long_noisy_log_is_flagged_no_more_often(length):
    assert sum(bool(warning_signs(steady_run(seed, length))) for seed in range(5000, 5020)) <= 1


def test_a_late_fall_is_found_and_a_reward_that_falls_with_it_is_not_blamed():
    curves = steady_run(5000, 3000)
    curves["accuracy"] |= dict.fromkeys(range(2990, 3000), 0.0)
    assert [(sign.kind, sign.step >= 2990) for sign in warning_signs(curves)] == [("accuracy falls", True)]


@pytest.mark.parametrize("fault", FAULTS)
def test_a_fault_is_named_and_no_warning_rests_on_a_later_step(fault):
    named = 0
    for seed in range(6000, 6006):
        curves, onset = simulated_run(seed, fault)
        signs = warning_signs(curves)
        named += any(sign.kind == fault and sign.step > onset for sign in signs)
        for end in {*(sign.step for sign in signs), onset}:
            so_far = {name: {step: curve[step] for step in curve if step <= end} for name, curve in curves.items()}
            assert warning_signs(so_far) == [sign for sign in signs if sign.step <= end]
    assert named >= 4


def test_a_log_that_is_not_of_rl_has_no_signs():
    assert not warning_signs({"eval_accuracy": {0: 0.9, 1: 0.9, 2: 0.1}, "loss": {0: 1, 1: 2}})


@pytest.mark.parametrize(
    "name", ["val-core/openai/gsm8k/acc/mean@1", "eval/accuracy", "eval_reward", "val/test_score/math"]
)
def test_held_out_scores_are_known_by_their_usual_names(name):
    assert [
        sign.step for sign in warning_signs({"critic/rewards/mean": {0: 0.4}, name: {0: 0.213, 50: 0.607, 100: 0.011}})
    ] == [100]


def flagged(folder):
    return named_signs(signs_by_training(imported_in(None, read_scores(folder)).current))


@pytest.mark.filterwarnings("ignore::phasetrace.PhasetraceWarning")
def test_public_runs(public_data):
    runs = public_data / "runs"
    assert not flagged(runs / "rl_curves_countdown") + flagged(runs / "trainer_state_grpo")
    first = {message[:3]: message for message in reversed(flagged(runs / "grpo_logs"))}
    assert "7_4" not in first and "At step 59, entropy has exploded" in first["7_5"]


@pytest.mark.parametrize(
    ("curves", "kinds"),
    [
        ({"eval_rewards/accuracy/std": lambda step: 0.5 - step / 250}, []),
        ({"eval/toxicity_score": lambda step: 0.5 - step / 250}, []),
        ({"entropy_loss": lambda step: -0.8}, []),
        ({"length": lambda step: 900 if step < 30 else 150, "eval_acc": lambda step: 0.8}, []),
        ({"length": lambda step: min(1020, 200 + 12 * step) + step % 3}, ["length hits the limit"]),
        ({"reward": lambda step: 0.6 if step < 50 else 0.05}, ["reward falls"]),
        (
            {"rewards/accuracy_reward/mean": lambda step: 0.613 if step < 50 else 0.011},
            ["reward rises while accuracy falls"],
        ),
    ],
)
def test_curves_beside_a_rising_reward(curves, kinds):
    curves = {"reward": lambda step: step / 100 + step % 2 / 100} | curves
    signs = warning_signs({name: {step: curve(step) for step in range(100)} for name, curve in curves.items()})
    assert [sign.kind for sign in signs] == kinds
