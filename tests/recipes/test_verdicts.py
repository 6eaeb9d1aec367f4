"""Each recipe's verdicts on made-up results that agree with the paper, and on ones that do not."""

import math
from dataclasses import replace

import numpy as np

from phasetrace.analysis.forecast.readiness import Readiness
from phasetrace.analysis.robustness import Variation
from phasetrace.recipes.framework.curves import RunCurves
from phasetrace.recipes.geometry import ablation, geometry_intervention, post_training, pretraining_phases
from phasetrace.recipes.geometry.support.echo_task import LAGS
from phasetrace.recipes.geometry.support.post_training_runs import ChainCurves
from phasetrace.recipes.geometry.support.pretraining_claims import judge_correlations
from phasetrace.recipes.geometry.support.pretraining_series import PretrainingSeries
from phasetrace.recipes.rl import math_rl, multiplication, noisy_traces, parity, parity_protocols, parity_threshold
from phasetrace.recipes.rl.support.forecast_trials import ForecastTrial
from phasetrace.recipes.rl.support.math_rl_runs import MathRLCurves
from phasetrace.stats.curves.phases import detect_phases

TESTABLE_ON_A_LAPTOP = {parity: [0, 2, 3, 4, 5, 6], parity_threshold: [0, 1, 2, 3], post_training: [7]}


TESTABLE_ON_A_LAPTOP |= {noisy_traces: list(range(7)), geometry_intervention: list(range(6))}


def run_curves(values):
    """Keys are `measure variant metric`, and the measure may be left out."""
    keyed = {tuple(["accuracy", *key.split()][-3:]): list(curve) for key, curve in values.items()}
    steps = [10**power for power in range(len(next(iter(keyed.values()))))]
    return RunCurves(steps, [1000 + step for step in steps], steps, keyed)


def greedy(accuracy, length=(1, 1), sampled=(0, 0)):
    return [run_curves({"greedy accuracy": accuracy, "greedy length": length, "sampled accuracy": sampled})] * 3


def holds(module, measured, scale="laptop"):
    settings = module.RECIPE.settings[scale]
    assert module.draw(measured, settings)
    judged = module.judge(measured, settings)
    # Only these may get a verdict on a laptop.
    testable = [index for index, item in enumerate(judged) if not (item.needs_paper_scale or item.uses_stand_in)]
    has_small_models = module is pretraining_phases and scale == "laptop"
    assert testable == TESTABLE_ON_A_LAPTOP.get(module, [20, 21, 22] if has_small_models else [])
    return [None if item.holds is None else bool(item.holds) for item in judged]


def test_parity():
    chance, solved, early = (
        greedy([0.5, 0.5], sampled=[0, 0.62]),
        greedy([0.5, 1], [1, 50]),
        ["GRPO from step 100", "GRPO from step 200", "GRPO from step 300"],
    )
    agreeing = dict.fromkeys(("pretrain", "more", "random", "no-long-grpo"), chance) | {"mature": solved}
    assert holds(parity, agreeing | dict.fromkeys(early, greedy([0.5, 0.5], [1, 40]))) == [True] * 7
    assert holds(parity, dict.fromkeys([*agreeing, *early], solved) | {"mature": chance}) == [False] * 7
    no_gain = holds(parity, agreeing | dict.fromkeys(early, chance) | {"mature": greedy([1, 0.95])})
    assert (no_gain[2], no_gain[6]) == (False, False)


def test_parity_threshold():
    p = np.array([parity_threshold.RECIPE.settings["laptop"].shares] * 3)
    ideal = {
        "greedy": 0.5 + (p > 1 / 3) / 2,
        "sampled": (1 + p) / 2,
        "long": p**0,
        "going_on": 2 * p / (1 + p),
        "first_bit": p**0,
    }
    assert holds(parity_threshold, ideal) == [True] * 4
    assert (
        holds(parity_threshold, ideal | {"greedy": 0.5 + (p > 0.5) / 2, "sampled": p, "going_on": p, "first_bit": p})
        == [False] * 4
    )
    assert holds(parity_threshold, ideal | {"long": 1.0 * (p > 0.5)})[::2] == [False, False]


def test_parity_protocols():
    solved, failed = greedy([0.5, 1], [1, 25]), greedy([0.5, 0.5])
    keys = [
        (name, reward, heat)
        for name in ("STaR", "REINFORCE", "GRPO")
        for reward in ("answer", "trace")
        for heat in (1, 2)
    ]
    keys += [("rare", when) for when in ("early", "late")] + [
        ("partial", when, penalty) for when in ("early", "late") for penalty in (0, 0.05, 0.15, 0.4)
    ]
    keys.append(("partial",))
    agreeing = dict.fromkeys(keys, solved) | dict.fromkeys(
        [("STaR", "answer", 2), ("rare", "early"), ("partial", "early", 0.4)], failed
    )
    assert holds(parity_protocols, agreeing | {("partial", "late", 0.4): greedy([0.5, 1], [1, 13])}) == [True] * 7
    assert holds(parity_protocols, dict.fromkeys(keys, failed) | {("partial", "early", 0.4): solved}) == [False] * 7


def test_multiplication():
    def verdicts(learnable, too_hard):
        cases = {"learnable": learnable, "too-hard": too_hard}
        return holds(multiplication, {case: list(zip(*stages, strict=True)) for case, stages in cases.items()})

    nothing, latent, solved = greedy([0, 0]), greedy([0, 0], sampled=[0, 0.25]), greedy([0, 1])
    assert verdicts((latent, solved), (nothing, nothing)) == [True] * 3
    assert verdicts((latent, nothing), (nothing, solved)) == [False] * 3
    assert verdicts((nothing, nothing), (nothing, nothing)) == [False, True, None]
    half_found = greedy([0, 0], sampled=[0, 0.045])
    assert verdicts((latent, solved), (half_found, nothing))[1] is False


def test_ablation():
    def table(values):
        return run_curves(
            {f"ablation {name} accuracy": [value] for name, value in zip(ablation.VARIANTS, values, strict=True)}
        )

    assert holds(ablation, {model: table(values) for model, values in ablation.PAPER_ACCURACIES.items()}) == [True] * 7
    assert holds(ablation, {"EleutherAI/pythia-1b": table([0.8, 0.5, 0.2, 0.5, 0.3])}) == [False, False] + [None] * 5


def test_math_rl():
    def both(branch, overlap):
        seed = MathRLCurves(greedy([0, 0.1])[0], greedy([0, 0.5], [1, 80])[0], branch[:1], overlap, 0.8)
        return {"gsm8k": [seed], "math": [seed]}

    assert holds(math_rl, both(greedy([0.1, 0.6], [4, 90]), [0.1, 0.6])) == [True] * 7
    assert holds(math_rl, both(greedy([0.1, 0.1], [4, 4]), [0.8, 0.8])) == [False] * 7
    for too_short in ([0, 0], [math.nan, math.nan]):
        assert holds(math_rl, both(greedy([0.1, 0.1], [4, 4]), too_short)) == [False] * 7


def test_post_training(monkeypatch):
    def outcome(rankme, inside, outside, wins, small, large, agreeing=0.8):
        geometry = run_curves({"geometry last rankme": rankme, "geometry last alpha": [1 / value for value in rankme]})
        chain = ChainCurves(
            geometry, ["base", "sft", "dpo", "rl"], run_curves({"sampled pass@16": small, "sampled pass@256": large})
        )
        losses = run_curves({"loss-id held-out loss": inside, "loss-ood held-out loss": outside})
        judged = run_curves({"win-rate judged win_rate": wins, "win-rate judged orders_agree": [agreeing] * len(wins)})
        return post_training.PostTrainingResults([chain], [losses], [judged])

    up, down = [1, 2, 3], [3, 2, 1]
    assert (
        holds(post_training, outcome([670, 930, 1190, 1100], down, [3, 2, 2], [0.14, 0.09], up, down), "paper")
        == [True] * 10
    )
    judged_by_place = outcome([670, 930, 1190, 1100], down, [3, 2, 2], [0.14, 0.09], up, down, agreeing=0.1)
    assert holds(post_training, judged_by_place, "paper")[6] is None
    near_a_draw = outcome([670, 930, 1190, 1100], down, [3, 2, 2], [0.52, 0.49], up, down)
    assert holds(post_training, near_a_draw, "paper")[6] is False
    monkeypatch.setattr(post_training, "dpo_losses", lambda chosen, rejected: (1 - chosen + rejected).relu())
    assert holds(post_training, outcome([900, 800, 700, 800], up, down, [0.14, 0.2], down, up), "paper") == [False] * 10


def made_up_series(agreeing, shift=0):
    rankme = np.array([400, 100, 20, 100, 400, 800, 500, 300, 200, 400, 800] if agreeing else np.linspace(100, 900, 11))
    sign, index = (1 if agreeing else -1), np.arange(11)
    curves = {
        "geometry last rankme": rankme,
        "geometry last rankme@1000": rankme / 2,
        "geometry last rankme@7500": rankme * (0.95 if agreeing else 0.7),
        "geometry last alpha": 2 - sign * rankme / 1000,
        "loss held-out loss": 5 - sign * index / 10,
        "sciq choices accuracy": 0.2 + index / 20,
        "triviaqa greedy accuracy": np.maximum(0.001, index - 5) / 20 if agreeing else np.full(11, 0.2),
        "alignment zeros-last mem": 0.3 + sign * rankme / 8000,
        "alignment ngram short_suffix_share": np.full(11, 0.89 if agreeing else 0.5),
    }
    run = replace(run_curves(curves), tokens=[2 ** (power + shift) for power in range(11)])
    phases, _ = detect_phases(
        np.array(run.tokens, float), rankme, curves["geometry last alpha"], from_init=True, uncertainty=0
    )
    choices = ("layer", "text count", "text length", "probe")
    return PretrainingSeries(
        run, phases, [Variation(choice, "", 1, 0.9, phases if agreeing else []) for choice in choices]
    )


def test_pretraining_phases():
    names = pretraining_phases.RECIPE.settings["paper"].series()
    agreeing = {name: made_up_series(True, shift) for shift, name in enumerate(names)}
    assert holds(pretraining_phases, agreeing, "paper") == [True] * 16 + [None] * 4
    assert holds(pretraining_phases, dict.fromkeys(names, made_up_series(False)), "paper") == [False] * 16 + [None] * 4
    copied = agreeing | {"pythia-2.8b": replace(agreeing["pythia-2.8b"], duplicates=9)}
    judged = pretraining_phases.judge(copied, pretraining_phases.RECIPE.settings["paper"])
    assert all(item.measured.endswith("weights: 9 of pythia-2.8b") for item in judged)
    small = {
        "narrow-0": made_up_series(True),
        "repeated-0": made_up_series(True),
        "wide-0": made_up_series(False),
    }
    assert holds(pretraining_phases, small)[-3:] == [True, True, False]
    assert holds(pretraining_phases, small | {"narrow-0": made_up_series(False)})[-3:] == [False, False, True]


def test_only_a_correlation_that_passes_gives_a_verdict():
    def verdict(rankme, sciq):
        curves = {"geometry last rankme": rankme, "geometry last alpha": -rankme, "sciq choices accuracy": sciq}
        series = PretrainingSeries(replace(run_curves(curves), tokens=list(range(len(sciq)))), [], [])
        r = np.corrcoef(rankme, sciq)[0, 1]
        return [judge_correlations("a", (-theirs, theirs), series).holds for theirs in (r, -r)]

    rankme, unrelated = np.random.default_rng(0).normal(1, 1, (2, 30)).cumsum(axis=1)
    assert verdict(rankme, unrelated / 4 - rankme) == [True, False]
    assert verdict(rankme, -unrelated) == [None, None]


def test_noisy_traces():
    def trials(greedy, sampled):
        switch = {"variant": "forecast", "metric": "switch_round", "value": 1}
        trial = ForecastTrial(
            Readiness(None, "", "ready", "", "", "", [switch], {}), 0.9, [0.5, greedy], [1, 0], sampled, 0.2
        )
        flaws = ("slips", "carried_slips", "partial", "mismatched")
        return dict.fromkeys([("clean", 0.0), *((flaw, 0.5) for flaw in flaws)], [trial] * 3)

    assert holds(noisy_traces, trials(1.0, 0.88)) == [True] * 7
    assert holds(noisy_traces, trials(0.5, 0.5)) == [False] * 7


def test_geometry_intervention():
    def arm(rankme, accuracy=0.8, tail_cost=0.0, noise_cost=0.0, loss=2.0):
        scores = {}
        for lag in LAGS:
            by_variant = dict.fromkeys(("original", "choices", "head-remove"), accuracy)
            by_variant |= {"tail-remove": accuracy - tail_cost * lag, "tail-noise-2": accuracy - noise_cost}
            by_variant |= {f"{name}-random": accuracy for name in ("head-remove", "tail-remove", "tail-noise-2")}
            scores |= {f"lag-{lag} {variant} accuracy": [value] for variant, value in by_variant.items()}
        training = run_curves({"geometry last rankme": [rankme], "loss held-out loss": [loss]})
        return [geometry_intervention.ArmCurves(training, 0, run_curves(scores), run_curves(scores))]

    agreeing = {"up": arm(20, 0.7), "none": arm(10, tail_cost=0.02), "down": arm(5, noise_cost=0.1)}
    assert holds(geometry_intervention, agreeing) == [True] * 6
    assert holds(geometry_intervention, dict.fromkeys(agreeing, arm(10))) == [False] * 6
    unmatched = agreeing | {"up": arm(20, 0.7, loss=3.0)}
    assert holds(geometry_intervention, unmatched) == [False, None, True, True, True, None]
