import numpy as np
import pytest
from scipy import stats

from phasetrace.analysis.forecast.grpo_groups import signal_share
from phasetrace.stats.beta_binomial import Counts
from phasetrace.theory.recurrence import ideal_shares

from support.mixtures import forecast, marked, parity


def value(found, name):
    return found[name]["value"]


@pytest.mark.parametrize(("p_long", "switch"), [(0.5, 0), (0.25, 1), (0.045, 4), (0.011, 6)])
def test_parity_doubles_its_odds_and_switches_at_a_third(p_long, switch):
    found = forecast(parity(p_long), 1000)
    ideal = ideal_shares(value(found, "format:long format_share"), 8)
    assert [value(found, f"round:{index} share_long") for index in range(9)] == pytest.approx(ideal, abs=0.03)
    assert value(found, "round:3 accuracy") == pytest.approx((1 + ideal[3]) / 2, abs=0.02)
    assert value(found, "round:3 length") == pytest.approx(1 + 8 * ideal[3], abs=0.2)
    assert value(found, "forecast switch_share") == pytest.approx(1 / 3, abs=0.03) and found["parting_word"] == 2
    assert (found["verdict"], value(found, "forecast switch_round")) == ("ready", switch)
    assert value(found, "forecast better_format_accuracy") == pytest.approx(1, abs=0.01)


def test_odds_are_multiplied_by_the_ratio_of_acceptance():
    found = forecast(marked(0.1, 0.9, 0.3))
    share, long, short = (
        value(found, f"format:{name}") for name in ("long format_share", "long format_kept", "short format_kept")
    )
    odds = share / (1 - share) * (long / short) ** 2
    assert value(found, "round:2 share_long") == pytest.approx(odds / (1 + odds), abs=0.005)
    assert value(found, "round:0 accuracy") == pytest.approx(value(found, "sampled accuracy"))
    assert value(found, "forecast better_format_accuracy") == pytest.approx(0.9, abs=0.03)


@pytest.mark.parametrize("openings", [1, 3, 10])
def test_the_threshold_is_the_likeliest_short_opening_and_not_all_of_them(openings):
    found = forecast(marked(0.05, 0.9, 0.3, openings), 600)
    assert value(found, "forecast switch_share") == pytest.approx(1 / (1 + openings), abs=0.03)
    assert found["parting_word"] == 1


@pytest.mark.slow
def test_intervals_cover_the_truth():
    truth, names = ideal_shares(0.05, 3)[3], ("round:3 share_long", "round:3 accuracy", "forecast lead")
    runs = [forecast(parity(0.05), 100, 8, seed=seed, round_samples=10**9) for seed in range(40)]
    for name, true, width in zip(names, (truth, (1 + truth) / 2, 0.5), (0.2, 0.12, 0.4), strict=True):
        assert sum(forecast[name]["low"] <= true <= forecast[name]["high"] for forecast in runs) >= 34
        assert np.median([forecast[name]["high"] - forecast[name]["low"] for forecast in runs]) < width


@pytest.mark.parametrize(
    ("policy", "problems", "verdict"),
    [
        (parity(0.25, 0.5), 200, "too early"),
        (marked(0.5, 0.1, 0.6), 200, "too early"),
        (marked(0.25, 0.03, 0.0), 400, "too early"),
        (parity(0), 200, "nothing to amplify"),
        (marked(0.25, 0, 0), 200, "nothing to amplify"),
        (marked(0.25, 0, 0.3), 200, "nothing to amplify"),
        (parity(1, 0.5), 200, "cannot tell"),
        (parity(1), 200, "already saturated"),
        (marked(0.004, 1, 0), 100, "too few samples to say"),
        (parity(0), 10, "too few samples to say"),
        (marked(0.25, 0, 0), 10, "too few samples to say"),
        (parity(0.25, 0.55), 6, "too few samples to say"),
        (lambda *_: ([1] * 9, False, "truncated"), 200, "cannot tell"),
    ],
)
def test_verdicts(policy, problems, verdict):
    found = forecast(policy, problems)
    assert found["verdict"] == verdict and value(found, f"verdict:{verdict} ready") == 0


def test_formats_that_are_never_right_are_not_surely_equal():
    assert 0.02 < forecast(marked(0.25, 0, 0), 20, 8)["forecast lead"]["high"] < 0.2


def test_equal_formats_are_seldom_called_ready():
    assert sum(forecast(parity(0.2, 0.5), 12, 8, seed=seed)["verdict"] == "ready" for seed in range(40)) <= 1


def by_difficulty(gain, names=("long", "short")):
    """It reasons on the hard problems, so that over all problems long answers look the worse."""

    def policy(problem, rng):
        hard = problem % 2
        long = rng is not None and rng.random() < (0.9 if hard else 0.1)
        right = rng is not None and rng.random() < (0.1 if hard else 0.7) + gain * long
        return ["so"] * (20 if long else 2), right, names[not long]

    return policy


def test_formats_are_compared_within_a_problem():
    found = forecast(by_difficulty(0.2), 1000)
    assert value(found, "format:long format_accuracy") < value(found, "format:short format_accuracy")
    assert found["verdict"] == "ready" and value(found, "forecast lead") == pytest.approx(0.2, abs=0.04)
    assert value(found, "forecast better_format_accuracy") == pytest.approx(0.6, abs=0.04)
    assert value(found, "round:4 share_long") > value(found, "round:0 share_long") + 0.1
    level = forecast(by_difficulty(0, ("long", "long")), 1000)
    assert level["verdict"] == "too early" and value(level, "round:4 accuracy") == pytest.approx(0.4, abs=0.03)


def test_formats_are_found_from_lengths_where_the_task_has_one():
    found = forecast(marked(0.1, 0.9, 0.3, names=("long", "long")))
    assert (found["found_by"], found["boundary"], found["verdict"]) == ("gap", 11, "ready")
    assert value(found, "forecast switch_round") in (2, 3)


def reasoning(bare, accuracy=0.3):
    """Answers of many lengths to problems that each have their own result, and a share of bare wrong ones."""

    def policy(problem, rng):
        if rng is not None and rng.random() < bare:
            return [-problem], False, "short"
        length = 100 if rng is None else int(rng.lognormal(4.6, 0.4))
        return [*["so"] * length, problem], rng is None or rng.random() < accuracy, "long"

    return policy


@pytest.mark.parametrize("bare", [0, 15 / 2048, 0.05])
def test_answers_that_all_reason_have_no_formats_and_no_rounds(bare):
    found = forecast(reasoning(bare), 128)
    assert (found["verdict"], found["formats"]) == ("ready", [])
    assert not [name for name in found if name.startswith(("round:", "format:")) or "switch" in name]
    assert found["forecast forecast_accuracy"]["high"] > 0.73


def test_a_model_with_a_skill_is_not_too_early_because_its_formats_are_alike():
    def policy(problem, rng):
        long = rng is not None and rng.random() < 0.3
        return [*["so"] * 20 * long, problem], rng is not None and rng.random() < 0.55, "long" if long else "short"

    found = forecast(policy, 200)
    assert found["verdict"] == "ready" and found["forecast lead"]["high"] < 0.1


def test_answers_that_are_cut_off_are_never_kept():
    found = forecast(marked(0.5, 1.0, 0.5, names=("truncated", "short")))
    assert value(found, "round:1 length") == pytest.approx(2) and "of its samples are cut off" in found["reason"]


def test_a_format_that_only_marks_hard_problems_is_not_forecast_to_shrink():
    hardness = np.random.default_rng(1).random(1500)

    def policy(problem, rng):
        long = rng is not None and rng.random() < hardness[problem]
        return (
            ["so"] * (20 if long else 1),
            rng is not None and rng.random() > hardness[problem],
            "long" if long else "short",
        )

    for samples in (4, 16):
        found = forecast(policy, 1500, samples)
        assert found["round:8 share_long"]["low"] < 0.5 < found["round:8 share_long"]["high"]
        assert value(found, "forecast better_format_accuracy") == pytest.approx(0.5, abs=0.03)


def test_the_better_format_keeps_what_easy_problems_get_with_short_answers():
    def policy(problem, rng):
        return (["#", 0], True, "short") if problem % 2 else marked(0.3, 0.4, 0.1)(problem, rng)

    assert value(forecast(policy, 1000), "forecast better_format_accuracy") == pytest.approx(0.7, abs=0.03)


def test_no_switch_is_named_where_the_parting_is_not_seen_or_short_answers_gain():
    def wordy(problem, rng):
        words, right, format = marked(0.1, 0.9, 0.3)(problem, rng)
        return [*(rng.integers(3, size=10) if rng else [0] * 10), *words], right, format

    for policy in (wordy, marked(0.6, 0.2, 0.8, names=("long", "long"))):
        found = forecast(policy)
        assert found["verdict"] == "ready" and "forecast switch_round" not in found


@pytest.mark.parametrize("spread", [(0.3, 2), (50, 50), (0.2, 0.2)])
def test_the_share_of_groups_with_a_signal_allows_for_difficulty(spread):
    rng, sizes = np.random.default_rng(0), [2, 8, 16, 64]
    right = rng.binomial(16, rng.beta(*spread, 20_000))
    truth = [1 - stats.betabinom(size, *spread).pmf([0, size]).sum() for size in sizes]
    found = [signal_share(Counts.of(np.full(20_000, 16), right), size) for size in sizes]
    assert [share["value"] for share in found] == pytest.approx(truth, abs=0.02)
    assert found[-1]["low"] <= truth[-1] <= found[-1]["high"] + 1e-6
