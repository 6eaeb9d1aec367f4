"""The recipe `linear-parity`: Theorems 1 and 2 of Tsilivis et al., tested by SGD on the linear model they are about."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated, Any

import numpy as np
from pydantic import Field

from phasetrace.console import amount, number
from phasetrace.recipes.framework.claim_rules import crossing, describe_crossing, every, within
from phasetrace.recipes.framework.curves import list_values
from phasetrace.recipes.framework.figures import DOTS_CAPTION, median_line
from phasetrace.recipes.framework.recipe import SCALES, Evidence, Recipe
from phasetrace.recipes.framework.workspace import Workspace
from phasetrace.runs.claims import Figure, Panel
from phasetrace.settings import Count, ValidatedSettings
from phasetrace.theory.linear_parity import BATCH_SIZE, LinearParityModel, demonstrations, random_bits
from phasetrace.theory.recurrence import GREEDY_THRESHOLD, ideal_shares, rounds_to_switch, sampled_accuracy

# The values of p_long at which pretraining is checked, and those from which STaR starts.
_SHARES = (0.01, 0.05, 0.1, 0.2, 0.25, 0.3, 0.32, 0.35, 0.4, 0.6, 0.9)
_STARTS = (0.25, 0.05, 0.01, 0.1, 0.02, 0.005)
# The first few starts are followed for a fixed number of rounds, and the others only until they are solved.
_FOLLOWED, _ROUNDS = 3, 8
_EPOCHS, _TEST_SIZE, _MIN_SAMPLES = 2, 2000, 500


@dataclass(kw_only=True)
class LinearParitySettings(ValidatedSettings):
    """The problem's size in bits, the samples in each round, and the sizes at which STaR's cost is measured."""

    bits: Annotated[int, Field(ge=4, le=1000)] = 50
    samples: Count = 200_000
    cost_bits: Annotated[Sequence[Annotated[int, Field(ge=4, le=1000)]], Field(min_length=2)] = (10, 20, 40, 80, 160)


def describe(settings: LinearParitySettings) -> list[str]:
    return [
        f"A logistic head for each of {settings.bits} positions is fitted by SGD to {settings.samples:,} "
        "demonstrations. Each STaR round samples as many answers, and fits new heads to those whose whole trace is "
        "right.",
        f"The cost is the fewest samples a round, doubling, that solve {list(settings.cost_bits)} bits from p_long = 1 "
        "/ bits.",
    ]


def _run_star(seed: int, bits: int, p_long: float, samples: int, rounds: int, *, until_solved: bool = False) -> Any:
    """Pretrain the linear model and run rounds of STaR. Return four curves, from pretraining through each round.

    `long` and `short` are the shares of sampled answers that are right and of that form, `greedy` is greedy accuracy,
    and `first_bit` is the share of greedy answers that copy the first bit and stop.
    """
    generator, history = np.random.default_rng([seed, bits, round(p_long * 1e6)]), []
    tests = random_bits(_TEST_SIZE, bits, generator)
    data = demonstrations(random_bits(samples, bits, generator), p_long, generator)
    for _ in range(rounds + 1):
        model = LinearParityModel.fit(data, math.ceil(_EPOCHS * samples / BATCH_SIZE), generator)
        sampled, greedy = model.answer(random_bits(samples, bits, generator), generator), model.answer(tests)
        right, copies = sampled.correct(), ~greedy.long & (greedy.tokens[:, 0] == tests[:, 0])
        history.append(
            [mask.mean() for mask in (right & sampled.long, right & ~sampled.long, greedy.correct(), copies)]
        )
        data = sampled[right]
        if until_solved and history[-1][2] == 1:
            break
    return dict(zip(("long", "short", "greedy", "first_bit"), np.transpose(history), strict=True))


def _rounds_to_solve(curves: dict[str, Any]) -> float:
    """Return the first round after which greedy decoding was perfect, or NaN if it never was."""
    return float(min(np.flatnonzero(curves["greedy"] == 1), default=math.nan))


def _cost_to_solve(seed: int, bits: int, usual_samples: int) -> float:
    """Return how many examples SGD sees until greedy decoding is perfect, with the smallest rounds that get there.

    They must get there within one round of what theory predicts. If rounds of four times `usual_samples` do not, the
    cost is NaN.
    """
    samples, max_rounds = _MIN_SAMPLES, rounds_to_switch(1 / bits) + 1
    while samples <= 4 * usual_samples:
        rounds = _rounds_to_solve(_run_star(seed, bits, 1 / bits, samples, max_rounds, until_solved=True))
        if not math.isnan(rounds):
            return (rounds + 1) * samples * _EPOCHS
        samples *= 2
    return math.nan


def _run_seed(_: Workspace, settings: LinearParitySettings, seed: int) -> dict[str, Any]:
    bits, samples = settings.bits, settings.samples
    pretrained = [_run_star(seed, bits, share, samples, 0) for share in _SHARES]
    followed = [_run_star(seed, bits, share, samples, _ROUNDS) for share in _STARTS[:_FOLLOWED]]
    others = [_run_star(seed, bits, share, samples, _ROUNDS + 2, until_solved=True) for share in _STARTS[_FOLLOWED:]]
    return {name: [curves[name][0] for curves in pretrained] for name in pretrained[0]} | {
        "shares": [curves["long"] for curves in followed],
        "rounds": list(map(_rounds_to_solve, followed + others)),
        "cost": [_cost_to_solve(seed, size, samples) for size in settings.cost_bits],
    }


def run(workspace: Workspace, settings: LinearParitySettings) -> dict[str, Any]:
    """Return each measured quantity as an array whose first axis is the seeds."""
    seeds = workspace.map_jobs(_run_seed, [(settings, seed) for seed in workspace.seeds])
    return {name: np.array([values[name] for values in seeds]) for name in seeds[0]}


def judge(results: dict[str, Any], settings: LinearParitySettings) -> list[Evidence]:
    shares, starts = np.array(_SHARES), np.array(_STARTS)
    calibration = max(np.abs(results["long"] - shares).max(), np.abs(results["short"] - (1 - shares) / 2).max())
    switches = [crossing(_SHARES, accuracies, 0.75) for accuracies in results["greedy"]]
    copied_just_below = results["first_bit"][:, (shares >= 0.2) & (shares <= 0.3)]
    errors = np.abs(results["shares"] - [ideal_shares(start, _ROUNDS) for start in _STARTS[:_FOLLOWED]])
    share_of_bound = (errors / (calibration * 2.0 ** np.arange(_ROUNDS + 1))).max()
    rounds, cost = results["rounds"][:, :_FOLLOWED], results["cost"]
    growth = _slope(np.log2((1 - starts) / starts), np.median(results["rounds"], axis=0))
    power = _slope(np.log(settings.cost_bits), np.log(np.median(cost, axis=0)))
    return [
        Evidence(
            "Theorem 1: pretraining is calibrated",
            "correct long p_long, correct short (1 - p_long) / 2",
            f"at most {number(calibration)} off",
            "within 0.02 at every share and seed",
            bool(calibration <= 0.02),
        ),
        Evidence(
            "Theorem 1: below the threshold, greedy decoding gives the first bit and stops",
            "always, so accuracy 0.5",
            f"on at least {copied_just_below.min():.1%} of problems at p_long 0.2 to 0.3; over all shares below 1/3, "
            f"on at least {results['first_bit'][:, shares < GREEDY_THRESHOLD].min():.1%}",
            "on over 99% from 0.2 to 0.3",
            every(copied_just_below.ravel() > 0.99),
        ),
        Evidence(
            "Theorem 1: greedy decoding switches at p_long 1/3",
            "1/3",
            "; ".join(dict.fromkeys(map(describe_crossing, switches))),
            "between the two shares nearest 1/3, in every seed",
            every(switch and switch[0] < GREEDY_THRESHOLD < switch[1] for switch in switches),
        ),
        Evidence(
            "One round takes a long share of 0.25 past the threshold",
            "0.40",
            list_values(results["shares"][:, 0, 1]),
            "within 0.03",
            within(results["shares"][:, 0, 1], 0.4, 0.03),
        ),
        Evidence(
            "Filtering doubles the odds of a long answer each round",
            "p becomes 2p / (1 + p)",
            f"at most {number(errors.max())} off, over {_ROUNDS} rounds from 0.25, 0.05 and 0.01",
            "within 0.03 throughout",
            within(errors, 0, 0.03),
        ),
        Evidence(
            "Theorem 2: the error grows no faster than 2ⁿε",
            "at most about 2ⁿε",
            f"at most {share_of_bound:.2f} of that, with Theorem 1's largest error as ε",
            "at most 1",
            bool(share_of_bound <= 1),
        ),
        Evidence(
            "Theorem 2: STaR makes greedy decoding perfect",
            "by its recurrence, after 1, 4 and 6 rounds from 0.25, 0.05 and 0.01",
            "; ".join(", ".join(f"{count:.0f}" for count in seeds) for seeds in rounds.T),
            "within one round, in every seed",
            within(rounds, list(map(rounds_to_switch, _STARTS[:_FOLLOWED])), 1),
        ),
        Evidence(
            "Theorem 2: the rounds grow as log((1 - p) / p)",
            "by its recurrence, one for each doubling of the odds",
            f"{growth:.2f} for each, from 0.25 down to 0.005",
            "within 0.25 of 1",
            within(growth, 1, 0.25),
        ),
        Evidence(
            "Theorem 2: the cost is polynomial in the bits",
            "if p_long is no rarer than a power of them",
            f"as bits^{power:.1f}, up to {amount(np.nan_to_num(np.median(cost[:, -1])))} examples at "
            f"{settings.cost_bits[-1]} bits",
            "every size is solved, and the fitted power is under 3",
            bool(power < 3 and np.isfinite(cost).all()),
        ),
    ]


def _slope(x: Any, y: Any) -> float:
    """Return the slope of the least-squares line, or NaN if any `y` is missing."""
    return float(np.polyfit(x, y, 1)[0]) if np.isfinite(y).all() else math.nan


def draw(results: dict[str, Any], settings: LinearParitySettings) -> list[Figure]:
    corners = [0, GREEDY_THRESHOLD, GREEDY_THRESHOLD, 1]
    pretrained = [
        median_line("greedy", _SHARES, results["greedy"], dots=True),
        median_line("sampled", _SHARES, results["long"] + results["short"], dots=True),
        median_line("theory", corners, [0.5, 0.5, 1, 1], guide=True),
        median_line("theory", corners, list(map(sampled_accuracy, corners)), guide=True),
    ]
    rounds, followed = range(_ROUNDS + 1), dict(enumerate(_STARTS[:_FOLLOWED]))
    shares = [median_line(f"from {p}", rounds, results["shares"][:, index], dots=True) for index, p in followed.items()]
    shares += [median_line("theory", rounds, ideal_shares(p, _ROUNDS), guide=True) for p in followed.values()]
    needed = [median_line("STaR", sorted(_STARTS), results["rounds"][:, np.argsort(_STARTS)], dots=True)]
    needed.append(median_line("theory", sorted(_STARTS), list(map(rounds_to_switch, sorted(_STARTS))), guide=True))
    cost = median_line("STaR", settings.cost_bits, results["cost"], dots=True)
    panels = [
        Panel("p_long", "Accuracy after pretraining", pretrained),
        Panel("STaR round", "Share of correct long answers", shares),
        Panel("p_long", "Rounds until greedy is perfect", needed, log_x=True),
        Panel("Bits, with p_long = 1 / bits", "Examples seen by SGD", [cost], log_x=True, log_y=True),
    ]
    return [Figure("The linear model against the theorems", DOTS_CAPTION, panels)]


RECIPE = Recipe(dict.fromkeys(SCALES, LinearParitySettings()), describe, run, judge, draw)
