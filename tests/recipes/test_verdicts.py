"""Each rule, and each recipe's verdicts on made-up results that agree with the paper and on ones that do not."""

import math
from dataclasses import replace

import numpy as np
import pytest

from phasetrace.analysis.robustness import Variation
from phasetrace.recipes.framework import claim_rules
from phasetrace.recipes.framework.curves import Results
from phasetrace.recipes.framework.recipe import Evidence
from phasetrace.recipes.framework.reproduce import attempt_of
from phasetrace.recipes.geometry import ablation, geometry_intervention, post_training, pretraining_phases
from phasetrace.recipes.geometry.echo_task import LAGS
from phasetrace.recipes.geometry.phase_sweeps import Swept
from phasetrace.recipes.geometry.post_training_runs import Stages
from phasetrace.recipes.rl import math_rl, multiplication, noisy_traces, parity, parity_protocols, parity_threshold
from phasetrace.recipes.rl.forecast_trials import Trial
from phasetrace.report.sections.forecasts import Readiness
from phasetrace.stats.curves.phases import detect_phases

AT_THE_PAPERS_SIZE = {parity: [0, 2, 3, 4, 5, 6], parity_threshold: [0, 1, 2, 3], post_training: [7]}
AT_THE_PAPERS_SIZE |= {noisy_traces: list(range(7)), geometry_intervention: list(range(6))}


def results(values):
    """Keys are `measure variant metric`, and the measure may be left out."""
    keyed = {tuple(["accuracy", *key.split()][-3:]): list(curve) for key, curve in values.items()}
    places = [10**at for at in range(len(next(iter(keyed.values()))))]
    return Results(places, [1000 + one for one in places], places, keyed)


def greedy(accuracy, length=(1, 1), sampled=(0, 0)):
    return [results({"greedy accuracy": accuracy, "greedy length": length, "sampled accuracy": sampled})] * 3


def holds(module, found, scale="laptop"):
    settings = module.RECIPE.settings[scale]
    assert module.draw(found, settings)
    judged = module.judge(found, settings)
    # Only these may get a verdict on a laptop.
    small = [at for at, one in enumerate(judged) if not (one.large or one.stand_in)]
    assert small == AT_THE_PAPERS_SIZE.get(module, [20, 21, 22] * (module is pretraining_phases and scale == "laptop"))
    return [None if one.holds is None else bool(one.holds) for one in judged]


@pytest.mark.parametrize(
    ("holding", "large", "scale", "as_written", "expected"),
    [
        (True, False, "laptop", True, ("reproduced", None)),
        (False, False, "laptop", True, ("not reproduced", None)),
        (True, True, "laptop", True, ("not run", "agrees")),
        (False, True, "laptop", True, ("not run", "disagrees")),
        (True, True, "paper", True, ("reproduced", None)),
        (False, True, "paper", True, ("not reproduced", None)),
        (True, True, "paper", False, ("not run", "agrees")),
        (None, False, "paper", True, ("not run", None)),
    ],
)
def test_a_small_analogue_never_counts_as_the_papers_result(holding, large, scale, as_written, expected):
    claim = Evidence("", "", "", "", holding, large).judged(scale, as_written=as_written)
    assert (claim.verdict, claim.analogue) == expected


def test_a_verdict_on_the_users_data_says_so():
    attempt = attempt_of("ablation", "paper", None, {"probe": "builtin"}, None)
    assert "given for probe" in attempt.judged(Evidence("", "", "", "rule", True, large=True)).rule
    assert attempt.judged(Evidence("", "", "", "rule", True, stand_in=True)).verdict == "not run"


def test_nothing_passes_on_missing_data():
    assert not any(
        [claim_rules.most([]), claim_rules.every([]), claim_rules.within([], 0, 1), claim_rules.most([True, False])]
    )
    assert not any(
        [
            claim_rules.within(math.nan, 0, 1),
            claim_rules.most_above([math.nan], 0),
            claim_rules.most_below([math.nan], 0),
        ]
    )
    assert claim_rules.crossing([1, 2, 3], [0, 0, 1], 0.5) == (2, 3)
    for curve in ([0, 0, 0], [1, 1, 1], [0, 1, 0], [1, 0, 1], [math.nan, 0, 1]):
        assert claim_rules.crossing([1, 2, 3], curve, 0.5) is None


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
        ("partial", when, one) for when in ("early", "late") for one in (0, 0.05, 0.15, 0.4)
    ]
    keys.append(("partial",))
    agreeing = dict.fromkeys(keys, solved) | dict.fromkeys(
        [("STaR", "answer", 2), ("rare", "early"), ("partial", "early", 0.4)], failed
    )
    assert holds(parity_protocols, agreeing | {("partial", "late", 0.4): greedy([0.5, 1], [1, 13])}) == [True] * 7
    assert holds(parity_protocols, dict.fromkeys(keys, failed) | {("partial", "early", 0.4): solved}) == [False] * 7


def test_multiplication():
    nothing, latent, solved = greedy([0, 0]), greedy([0, 0], sampled=[0, 0.25]), greedy([0, 1])
    assert holds(multiplication, {"learnable": (latent, solved), "too-hard": (nothing, nothing)}) == [True] * 3
    assert holds(multiplication, {"learnable": (latent, nothing), "too-hard": (nothing, solved)}) == [False] * 3
    assert holds(multiplication, dict.fromkeys(("learnable", "too-hard"), (nothing, nothing))) == [False, True, None]
    half_found = greedy([0, 0], sampled=[0, 0.045])
    assert holds(multiplication, {"learnable": (latent, solved), "too-hard": (half_found, nothing)})[1] is False


def test_ablation():
    def table(values):
        return results(
            {f"ablation {name} accuracy": [value] for name, value in zip(ablation._VARIANTS, values, strict=True)}
        )

    assert holds(ablation, {model: table(values) for model, values in ablation._IN_THE_PAPER.items()}) == [True] * 7
    assert holds(ablation, {"EleutherAI/pythia-1b": table([0.8, 0.5, 0.2, 0.5, 0.3])}) == [False, False] + [None] * 5


def test_math_rl():
    def both(branch, overlap):
        one = math_rl.Experiment(greedy([0, 0.1])[0], greedy([0, 0.5], [1, 80])[0], branch[:1], overlap, 0.8)
        return {"gsm8k": [one], "math": [one]}

    assert holds(math_rl, both(greedy([0.1, 0.6], [4, 90]), [0.1, 0.6])) == [True] * 7
    assert holds(math_rl, both(greedy([0.1, 0.1], [4, 4]), [0.8, 0.8])) == [False] * 7
    for too_short in ([0, 0], [math.nan, math.nan]):
        assert holds(math_rl, both(greedy([0.1, 0.1], [4, 4]), too_short)) == [False] * 7


def test_post_training(monkeypatch):
    def outcome(rankme, inside, outside, wins, small, large, agreeing=0.8):
        geometry = results({"geometry last rankme": rankme, "geometry last alpha": [1 / one for one in rankme]})
        chain = Stages(
            geometry, ["base", "sft", "dpo", "rl"], results({"sampled pass@16": small, "sampled pass@256": large})
        )
        losses = results({"loss-id held-out loss": inside, "loss-ood held-out loss": outside})
        judged = results({"win-rate judged win_rate": wins, "win-rate judged orders_agree": [agreeing] * len(wins)})
        return post_training.Outcome([chain], [losses], [judged])

    up, down = [1, 2, 3], [3, 2, 1]
    assert (
        holds(post_training, outcome([670, 930, 1190, 1100], down, [3, 2, 2], [0.14, 0.09], up, down), "paper")
        == [True] * 10
    )
    judged_by_place = outcome([670, 930, 1190, 1100], down, [3, 2, 2], [0.14, 0.09], up, down, agreeing=0.1)
    assert holds(post_training, judged_by_place, "paper")[6] is None
    near_a_draw = outcome([670, 930, 1190, 1100], down, [3, 2, 2], [0.52, 0.49], up, down)
    assert holds(post_training, near_a_draw, "paper")[6] is False
    monkeypatch.setattr(post_training, "pair_losses", lambda chosen, rejected: (1 - chosen + rejected).relu())
    assert holds(post_training, outcome([900, 800, 700, 800], up, down, [0.14, 0.2], down, up), "paper") == [False] * 10


def swept(agreeing, shift=0):
    rankme = np.array([400, 100, 20, 100, 400, 800, 500, 300, 200, 400, 800] if agreeing else np.linspace(100, 900, 11))
    sign, at = (1 if agreeing else -1), np.arange(11)
    curves = {
        "geometry last rankme": rankme,
        "geometry last rankme@1000": rankme / 2,
        "geometry last rankme@7500": rankme * (0.95 if agreeing else 0.7),
        "geometry last alpha": 2 - sign * rankme / 1000,
        "loss held-out loss": 5 - sign * at / 10,
        "sciq choices accuracy": 0.2 + at / 20,
        "triviaqa greedy accuracy": np.maximum(0.001, at - 5) / 20 if agreeing else np.full(11, 0.2),
        "alignment zeros-last mem": 0.3 + sign * rankme / 8000,
        "alignment ngram short_suffix_share": np.full(11, 0.89 if agreeing else 0.5),
    }
    found = replace(results(curves), tokens=[2 ** (one + shift) for one in range(11)])
    phases, _ = detect_phases(
        np.array(found.tokens, float), rankme, curves["geometry last alpha"], from_init=True, uncertainty=0
    )
    choices = ("layer", "text count", "text length", "probe")
    return Swept(found, phases, [Variation(one, "", 1, 0.9, phases * agreeing) for one in choices])


def test_pretraining_phases():
    names = pretraining_phases.RECIPE.settings["paper"].series()
    agreeing = {name: swept(True, at) for at, name in enumerate(names)}
    assert holds(pretraining_phases, agreeing, "paper") == [True] * 16 + [None] * 4
    assert holds(pretraining_phases, dict.fromkeys(names, swept(False)), "paper") == [False] * 16 + [None] * 4
    copied = agreeing | {"pythia-2.8b": replace(agreeing["pythia-2.8b"], twins=9)}
    judged = pretraining_phases.judge(copied, pretraining_phases.RECIPE.settings["paper"])
    assert all(one.measured.endswith("weights: 9 of pythia-2.8b") for one in judged)
    small = {"narrow-0": swept(True), "repeated-0": swept(True), "wide-0": swept(False)}
    assert holds(pretraining_phases, small)[-3:] == [True, True, False]
    assert holds(pretraining_phases, small | {"narrow-0": swept(False)})[-3:] == [False, False, True]


def test_only_a_correlation_that_passes_gives_a_verdict():
    def verdict(rankme, sciq):
        curves = {"geometry last rankme": rankme, "geometry last alpha": -rankme, "sciq choices accuracy": sciq}
        found = Swept(replace(results(curves), tokens=list(range(len(sciq)))), [], [])
        r = np.corrcoef(rankme, sciq)[0, 1]
        return [pretraining_phases._correlations("a", (-theirs, theirs), found).holds for theirs in (r, -r)]

    rankme, unrelated = np.random.default_rng(0).normal(1, 1, (2, 30)).cumsum(axis=1)
    assert verdict(rankme, unrelated / 4 - rankme) == [True, False]
    assert verdict(rankme, -unrelated) == [None, None]


def test_noisy_traces():
    def trials(greedy, sampled):
        one = Trial(Readiness(None, "", "ready", "", 1, 1.0), 0.9, [0.5, greedy], [1, 0], sampled, 0.2)
        flaws = ("slips", "carried_slips", "partial", "mismatched")
        return dict.fromkeys([("clean", 0.0), *((flaw, 0.5) for flaw in flaws)], [one] * 3)

    assert holds(noisy_traces, trials(1.0, 0.88)) == [True] * 7
    assert holds(noisy_traces, trials(0.5, 0.5)) == [False] * 7


def test_geometry_intervention():
    def arm(rankme, accuracy=0.8, tail_cost=0.0, noise_cost=0.0, loss=2.0):
        scores = {}
        for lag in LAGS:
            own = dict.fromkeys(("original", "choices", "head-remove"), accuracy)
            own |= {"tail-remove": accuracy - tail_cost * lag, "tail-noise-2": accuracy - noise_cost}
            own |= {f"{name}-random": accuracy for name in ("head-remove", "tail-remove", "tail-noise-2")}
            scores |= {f"lag-{lag} {variant} accuracy": [value] for variant, value in own.items()}
        training = results({"geometry last rankme": [rankme], "loss held-out loss": [loss]})
        return [geometry_intervention.Arm(training, 0, results(scores), results(scores))]

    agreeing = {"up": arm(20, 0.7), "none": arm(10, tail_cost=0.02), "down": arm(5, noise_cost=0.1)}
    assert holds(geometry_intervention, agreeing) == [True] * 6
    assert holds(geometry_intervention, dict.fromkeys(agreeing, arm(10))) == [False] * 6
    unmatched = agreeing | {"up": arm(20, 0.7, loss=3.0)}
    assert holds(geometry_intervention, unmatched) == [False, None, True, True, True, None]
