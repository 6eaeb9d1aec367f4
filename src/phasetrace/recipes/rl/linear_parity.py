"""Theorems 1 and 2 of Tsilivis et al., on the linear model that they are about, trained by SGD."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated, Any

import numpy as np
from pydantic import Field

from phasetrace.console import amount, number
from phasetrace.recipes.framework.claim_rules import crossing, every, within
from phasetrace.recipes.framework.curves import each_of, line
from phasetrace.recipes.framework.recipe import SCALES, Evidence, Recipe
from phasetrace.recipes.framework.workspace import Workspace
from phasetrace.runs.claims import Figure, Panel
from phasetrace.settings import Count, ValidatedSettings
from phasetrace.theory.linear_parity import BATCH, LinearModel, demonstrations, random_bits
from phasetrace.theory.recurrence import GREEDY_THRESHOLD, ideal_shares, rounds_to_switch, sampled_accuracy

# For each quantity, an array whose first axis is the seeds.
Tables = dict[str, Any]

_SHARES = (0.01, 0.05, 0.1, 0.2, 0.25, 0.3, 0.32, 0.35, 0.4, 0.6, 0.9)
_STARTS = (0.25, 0.05, 0.01, 0.1, 0.02, 0.005)
_FOLLOWED, _ROUNDS = 3, 8
_PASSES, _TEST_SIZE, _FEWEST_SAMPLES = 2, 2000, 500


@dataclass(kw_only=True)
class Settings(ValidatedSettings):
    bits: Annotated[int, Field(ge=4, le=1000)] = 50
    samples: Count = 200_000
    cost_bits: Annotated[Sequence[Annotated[int, Field(ge=4, le=1000)]], Field(min_length=2)] = (10, 20, 40, 80, 160)


def describe(s: Settings) -> list[str]:
    return [
        f"A logistic head for each of {s.bits} positions is fitted by SGD to {s.samples:,} demonstrations. Each STaR "
        "round samples as many answers, and fits new heads to those whose whole trace is right.",
        f"The cost is the fewest samples a round, doubling, that solve {list(s.cost_bits)} bits from p_long = 1 / "
        "bits.",
    ]


def star(seed: int, bits: int, p_long: float, samples: int, rounds: int, *, until_solved: bool = False) -> Tables:
    """What the model does after pretraining, and after each round."""
    generator, history = np.random.default_rng([seed, bits, round(p_long * 1e6)]), []
    tests = random_bits(_TEST_SIZE, bits, generator)
    data = demonstrations(random_bits(samples, bits, generator), p_long, generator)
    for _ in range(rounds + 1):
        model = LinearModel.fit(data, math.ceil(_PASSES * samples / BATCH), generator)
        sampled, greedy = model.answer(random_bits(samples, bits, generator), generator), model.answer(tests)
        right = sampled.correct()
        shares = [
            right & sampled.long,
            right & ~sampled.long,
            greedy.correct(),
            ~greedy.long & (greedy.tokens[:, 0] == tests[:, 0]),
        ]
        history.append([one.mean() for one in shares])
        data = sampled[right]
        if until_solved and history[-1][2] == 1:
            break
    return dict(zip(("long", "short", "greedy", "first_bit"), np.transpose(history), strict=True))


def solved_at(history: Tables) -> float:
    return float(min(np.flatnonzero(history["greedy"] == 1), default=math.nan))


def cost(seed: int, bits: int, most_samples: int) -> float:
    """Examples that SGD sees until greedy decoding is perfect, which it must be within a round of the recurrence."""
    samples = _FEWEST_SAMPLES
    while samples <= 4 * most_samples:
        rounds = solved_at(star(seed, bits, 1 / bits, samples, rounds_to_switch(1 / bits) + 1, until_solved=True))
        if not math.isnan(rounds):
            return (rounds + 1) * samples * _PASSES
        samples *= 2
    return math.nan


def one_seed(_: Workspace, s: Settings, seed: int) -> Tables:
    pretrained = [star(seed, s.bits, share, s.samples, 0) for share in _SHARES]
    followed = [star(seed, s.bits, share, s.samples, _ROUNDS) for share in _STARTS[:_FOLLOWED]]
    others = [star(seed, s.bits, share, s.samples, _ROUNDS + 2, until_solved=True) for share in _STARTS[_FOLLOWED:]]
    return {name: [one[name][0] for one in pretrained] for name in pretrained[0]} | {
        "shares": [one["long"] for one in followed],
        "rounds": list(map(solved_at, followed + others)),
        "cost": [cost(seed, bits, s.samples) for bits in s.cost_bits],
    }


def run(lab: Workspace, s: Settings) -> Tables:
    found = lab.each(one_seed, [(s, seed) for seed in lab.seeds])
    return {name: np.array([one[name] for one in found]) for name in found[0]}


def judge(t: Tables, s: Settings) -> list[Evidence]:
    shares, starts = np.array(_SHARES), np.array(_STARTS)
    calibration = max(np.abs(t["long"] - shares).max(), np.abs(t["short"] - (1 - shares) / 2).max())
    switches, below = [crossing(_SHARES, row, 0.75) for row in t["greedy"]], (shares >= 0.2) & (shares <= 0.3)
    errors = np.abs(t["shares"] - [ideal_shares(start, _ROUNDS) for start in _STARTS[:_FOLLOWED]])
    of_bound = (errors / (calibration * 2.0 ** np.arange(_ROUNDS + 1))).max()
    ideal = [rounds_to_switch(start) for start in _STARTS]
    growth = _slope(np.log2((1 - starts) / starts), np.median(t["rounds"], axis=0))
    power = _slope(np.log(s.cost_bits), np.log(np.median(t["cost"], axis=0)))
    rounds = "; ".join(", ".join(f"{one:.0f}" for one in seeds) for seeds in t["rounds"].T[:_FOLLOWED])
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
            f"on at least {t['first_bit'][:, below].min():.1%} of problems at p_long 0.2 to 0.3; over all shares "
            f"below 1/3, on at least {t['first_bit'][:, shares < GREEDY_THRESHOLD].min():.1%}",
            "on over 99% from 0.2 to 0.3",
            every(t["first_bit"][:, below].ravel() > 0.99),
        ),
        Evidence(
            "Theorem 1: greedy decoding switches at p_long 1/3",
            "1/3",
            "; ".join(
                dict.fromkeys(f"between {one[0]} and {one[1]}" if one else "no single switch" for one in switches)
            ),
            "between the two shares nearest 1/3, in every seed",
            every(one and one[0] < GREEDY_THRESHOLD < one[1] for one in switches),
        ),
        Evidence(
            "One round takes a long share of 0.25 past the threshold",
            "0.40",
            each_of(t["shares"][:, 0, 1]),
            "within 0.03",
            within(t["shares"][:, 0, 1], 0.4, 0.03),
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
            f"at most {of_bound:.2f} of that, with Theorem 1's largest error as ε",
            "at most 1",
            bool(of_bound <= 1),
        ),
        Evidence(
            "Theorem 2: STaR makes greedy decoding perfect",
            "by its recurrence, after 1, 4 and 6 rounds from 0.25, 0.05 and 0.01",
            rounds,
            "within one round, in every seed",
            within(t["rounds"][:, :_FOLLOWED], ideal[:_FOLLOWED], 1),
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
            f"as bits^{power:.1f}, up to {amount(np.nan_to_num(np.median(t['cost'][:, -1])))} examples at "
            f"{s.cost_bits[-1]} bits",
            "every size is solved, and the fitted power is under 3",
            bool(power < 3 and np.isfinite(t["cost"]).all()),
        ),
    ]


def _slope(x: Any, y: Any) -> float:
    return float(np.polyfit(x, y, 1)[0]) if np.isfinite(y).all() else math.nan


def draw(t: Tables, s: Settings) -> list[Figure]:
    ends, rounds, order = [0, GREEDY_THRESHOLD, GREEDY_THRESHOLD, 1], range(_ROUNDS + 1), np.argsort(_STARTS)
    pretrained = [
        line("greedy", _SHARES, t["greedy"], dots=True),
        line("sampled", _SHARES, t["long"] + t["short"], dots=True),
    ]
    pretrained += [
        line("theory", ends, curve, guide=True) for curve in ([0.5, 0.5, 1, 1], list(map(sampled_accuracy, ends)))
    ]
    shares = [
        line(f"from {start}", rounds, t["shares"][:, at], dots=True) for at, start in enumerate(_STARTS[:_FOLLOWED])
    ]
    shares += [line("theory", rounds, ideal_shares(start, _ROUNDS), guide=True) for start in _STARTS[:_FOLLOWED]]
    needed = [line("STaR", sorted(_STARTS), t["rounds"][:, order], dots=True)]
    needed.append(line("theory", sorted(_STARTS), list(map(rounds_to_switch, sorted(_STARTS))), guide=True))
    panels = [
        Panel("p_long", "Accuracy after pretraining", pretrained),
        Panel("STaR round", "Share of correct long answers", shares),
        Panel("p_long", "Rounds until greedy is perfect", needed, log_x=True),
        Panel(
            "Bits, with p_long = 1 / bits",
            "Examples seen by SGD",
            [line("STaR", s.cost_bits, t["cost"], dots=True)],
            True,
            True,
        ),
    ]
    return [
        Figure("The linear model against the theorems", "Dots are medians over seeds, and bands span them.", panels)
    ]


RECIPE = Recipe(dict.fromkeys(SCALES, Settings()), describe, run, judge, draw)
