"""Each recipe's verdicts on made-up results that agree with the paper, and on ones that do not."""

import math
from dataclasses import replace

import numpy as np
import pytest

from phasetrace.analysis.forecast.readiness import Readiness
from phasetrace.analysis.robustness import Variation
from phasetrace.keys import format_variant
from phasetrace.recipes.framework.curves import RunCurves
from phasetrace.recipes.geometry import (
    ablation,
    compression_causes,
    geometry_intervention,
    post_training,
    pretraining_phases,
)
from phasetrace.recipes.geometry.support.compression_runs import CONDITIONS, CompressionCurves, peak_of
from phasetrace.recipes.geometry.support.echo_task import LAGS
from phasetrace.recipes.geometry.support.post_training_runs import ChainCurves
from phasetrace.recipes.geometry.support.pretraining_claims import judge_correlations
from phasetrace.recipes.geometry.support.pretraining_series import PretrainingSeries
from phasetrace.recipes.rl import math_rl, multiplication, noisy_traces, parity, parity_protocols, parity_threshold
from phasetrace.recipes.rl.support.forecast_trials import ForecastTrial
from phasetrace.recipes.rl.support.math_rl_runs import MathRLCurves
from phasetrace.stats.curves.phases import detect_phases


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
    return [None if item.holds is None else bool(item.holds) for item in module.judge(measured, settings)]


def test_parity():
    def trained_long(seeds):
        return [replace(run, sequences=[10**7, 10**7 + 1]) for run in seeds]

    chance, solved = greedy([0.5, 0.5], sampled=[0, 0.62]), greedy([0.5, 1], [1, 50])
    longer = greedy([0.5, 0.5], [1, 40])
    agreeing = dict.fromkeys(("pretrain", "more", "random", "no-long-grpo"), chance) | {
        "mature": solved,
        "early": longer,
    }
    assert holds(parity, agreeing | {"more": trained_long(chance)}) == [True] * 8
    assert holds(parity, dict.fromkeys(agreeing, trained_long(solved)) | {"mature": chance}) == [False] * 8
    assert holds(parity, agreeing) == [True, None] + [True] * 6
    assert holds(parity, agreeing | {"early": [*longer[:1], *chance[:2]]})[4] is False
    assert holds(parity, agreeing | {"more": solved})[7] is False
    no_gain = holds(parity, agreeing | {"mature": greedy([1, 0.95])})
    assert (no_gain[2], no_gain[6], no_gain[7]) == (False, False, False)


@pytest.mark.parametrize(
    ("long_accuracy", "expected"),
    [([1, 0.5, 0.6, 0.9], 100), ([math.nan, 0.5, 0.8, 0.7], 10), ([0.5, 0.8, 1, 1], 0), ([0.5] * 4, 1000)],
)
def test_the_early_branch_starts_before_long_answers_are_half_learned(long_accuracy, expected):
    curves = run_curves({f"{format_variant('sampled', 'long')} accuracy": long_accuracy})
    assert parity.last_step_before_learning(replace(curves, steps=[0, 10, 100, 1000]), [10, 100, 1000]) == expected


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
    agreeing["partial", "late", 0.4] = greedy([0.5, 1], [1, 13])
    assert holds(parity_protocols, agreeing, "paper") == [True] * 7
    assert holds(parity_protocols, dict.fromkeys(keys, failed), "paper") == [False] * 7
    assert holds(parity_protocols, agreeing) == [True] * 4 + [None] * 3
    nearly = dict.fromkeys([("STaR", "answer", 2), ("rare", "early"), ("partial", "early", 0.4)], greedy([0.5, 0.89]))
    barely = dict.fromkeys([("STaR", "answer", 1), ("rare", "late")], greedy([0.5, 0.91]))
    assert holds(parity_protocols, agreeing | nearly | barely, "paper")[3:] == [False, False, True, False]


def test_multiplication():
    def verdicts(learnable, too_hard, scale="paper"):
        cases = {"learnable": learnable, "too-hard": too_hard}
        return holds(multiplication, {case: list(zip(*stages, strict=True)) for case, stages in cases.items()}, scale)

    nothing, latent, solved = greedy([0, 0]), greedy([0, 0], sampled=[0, 0.25]), greedy([0, 1])
    assert verdicts((latent, solved), (nothing, nothing)) == [True] * 3
    assert verdicts((latent, nothing), (nothing, solved)) == [False] * 3
    assert verdicts((nothing, nothing), (nothing, nothing)) == [False, True, None]
    assert verdicts((latent, solved), (nothing, nothing), "laptop") == [True, None, True]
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
    def seeds(branch, overlap, bare=0.1):
        sft = [greedy([0, accuracy], [1, 80])[0] for accuracy in (0.1, 0.5, bare)]
        return [MathRLCurves(*sft, "ready", branch[:1], overlap, 0.8)]

    def both(*arguments):
        return dict.fromkeys(("gsm8k", "math"), seeds(*arguments))

    assert holds(math_rl, both(greedy([0.1, 0.6], [4, 90]), [0.1, 0.6])) == [True] * 10
    for overlap in ([0.8, 0.8], [0, 0], [math.nan, math.nan]):
        assert holds(math_rl, both(greedy([0.1, 0.1], [4, 4]), overlap, 0.4)) == [False] * 10
    assert holds(math_rl, {"word-problems": seeds(greedy([0.1, 0.45], [4, 90]), ())}) == [True] * 4 + [None] * 6
    assert holds(math_rl, {"word-problems": seeds(greedy([0.1, 0.35], [4, 90]), ())})[1] is False


def test_post_training(monkeypatch):
    def outcome(rankme, inside, outside, small, large):
        geometry = run_curves({"geometry last rankme": rankme, "geometry last alpha": [1 / value for value in rankme]})
        chain = ChainCurves(
            geometry, ["base", "sft", "dpo", "rl"], run_curves({"sampled pass@16": small, "sampled pass@256": large})
        )
        losses = run_curves({"loss-id held-out loss": inside, "loss-ood held-out loss": outside})
        return post_training.PostTrainingResults(chain, [losses])

    up, down = [1, 2, 3], [3, 2, 1]
    agreeing = outcome([670, 930, 1190, 1100], down, [3, 2, 2], up, down)
    assert holds(post_training, agreeing, "paper") == [True] * 6 + [None] + [True] * 3
    monkeypatch.setattr(post_training, "dpo_losses", lambda chosen, rejected: (1 - chosen + rejected).relu())
    contrary = outcome([900, 800, 700, 800], up, down, down, up)
    assert holds(post_training, contrary, "paper") == [False] * 6 + [None] + [False] * 3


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
        run, phases, [Variation(choice, "", 1.0, 0.9, phases if agreeing else []) for choice in choices]
    )


def test_pretraining_phases():
    names = pretraining_phases.RECIPE.settings["paper"].series()
    agreeing = {name: made_up_series(True, shift) for shift, name in enumerate(names)}
    assert holds(pretraining_phases, agreeing, "paper") == [True] * 16 + [None] * 4
    assert holds(pretraining_phases, dict.fromkeys(names, made_up_series(False)), "paper") == [False] * 16 + [None] * 4
    copied = agreeing | {"pythia-2.8b": replace(agreeing["pythia-2.8b"], duplicates=9)}
    judged = pretraining_phases.judge(copied, pretraining_phases.RECIPE.settings["paper"])
    assert all(item.measured.endswith("weights: 9 of pythia-2.8b") for item in judged)


def test_pretraining_phases_of_small_models():
    def verdicts(*seeds):
        return holds(pretraining_phases, {f"narrow-seed-{index}": series for index, series in enumerate(seeds)})

    three, one = made_up_series(True), made_up_series(False)
    assert verdicts(*[three] * 4, one) == [True] * 8 + [None] * 13
    assert verdicts(*[one] * 5) == [False] * 8 + [None] * 13
    assert verdicts(*[three] * 3, one, one)[0] is False
    for change in ({"alpha_agrees": False}, {"rankme_end": 760}):
        phases = [replace(phase, **change) if phase.name == "compression" else phase for phase in three.phases]
        assert verdicts(*[replace(three, phases=phases)] * 5)[0] is False


def test_compression_causes():
    def seeds(end, *, lowest=2, top=-1.0, class_share=0.95):
        rankme = np.repeat([20, lowest, 10, end], 3)
        curves = run_curves({"geometry last rankme": rankme, "geometry last alpha": 10 / rankme})
        parts = {"top": top, "2-10": end - 10 - top}
        shares = [0.8] * 11 + [class_share]
        return [CompressionCurves(PretrainingSeries(curves, [], []), shares, peak_of(list(rankme)), parts)] * 5

    removed = dict.fromkeys(CONDITIONS, seeds(9.9)) | {"as it is": seeds(8.5), "weight decay": seeds(8)}
    assert holds(compression_causes, removed) == [True] * 8
    unmoved = dict.fromkeys(CONDITIONS, seeds(8.5, top=-0.1, class_share=0.85))
    assert holds(compression_causes, unmoved) == [True] + [False] * 7
    assert holds(compression_causes, removed | {"as it is": seeds(9.9)}) == [False] + [None] * 7
    never_learned = removed | {"squared error": seeds(9.9, lowest=9)}
    assert holds(compression_causes, never_learned)[3] is False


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
        return [geometry_intervention.ArmCurves(training, 0, run_curves(scores), run_curves(scores))] * 2

    agreeing = {"up": arm(20, 0.7), "none": arm(10, tail_cost=0.02), "down": arm(5, noise_cost=0.1)}
    assert holds(geometry_intervention, agreeing) == [True] * 6
    assert holds(geometry_intervention, dict.fromkeys(agreeing, arm(10))) == [False] * 6
    unmatched = agreeing | {"up": arm(20, 0.7, loss=3.0)}
    assert holds(geometry_intervention, unmatched) == [False, None, True, True, True, None]
    at_the_ceiling = agreeing | {"up": arm(20, 0.99), "down": arm(5, 1.0)}
    assert holds(geometry_intervention, at_the_ceiling)[1:3] == [None, None]
    noisy = agreeing | {"none": [arm(10, tail_cost=cost)[0] for cost in (0.002, 0.005)]}
    assert holds(geometry_intervention, noisy)[4] is False
