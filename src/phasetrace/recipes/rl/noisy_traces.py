"""Where RL still works when the long demonstrations are noisy, partial or another task's; and what is forecast."""

import random
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise, product
from typing import Any

import numpy as np

from phasetrace.analysis.forecast.verdict import READY
from phasetrace.console import number
from phasetrace.recipes.framework.claim_rules import most_above
from phasetrace.recipes.framework.curves import each_of, line
from phasetrace.recipes.framework.recipe import OPEN_QUESTION, Evidence, Recipe
from phasetrace.recipes.framework.workspace import Workspace
from phasetrace.recipes.rl.forecast_trials import GAIN, Trial, TrialSizes, trial
from phasetrace.recipes.rl.parity_training import PAPER_SIZE, SOLVED, ParitySettings, pretrain
from phasetrace.runs.claims import Figure, Panel
from phasetrace.settings import Count, Share
from phasetrace.tasks.builtin.parity import Parity
from phasetrace.tasks.problem import Problem

# By flaw and rate, a trial for each seed.
Trials = dict[tuple[str, float], list[Trial]]

_CLEAN = ("clean", 0.0)
_FLAWS = {
    "slips": "have one wrong step",
    "carried_slips": "go on from a wrong step",
    "partial": "give every second step",
    "mismatched": "solve another task",
}


@dataclass(kw_only=True)
class Settings(ParitySettings, TrialSizes):
    p_long: Share = 0.25
    rates: Sequence[Share] = (0.5, 1.0)
    rounds: Count = 4


class Changes(Parity):
    """Parity's prompts, and answers as long: whether each bit differs from the one before. It ends in a guess."""

    def draw(self, rng: random.Random) -> Problem:
        prompt = super().draw(rng).prompt
        steps = [str(int(one != other)) for one, other in pairwise(["0", *str(prompt).split()[:-1]])]
        return Problem(prompt, steps[-1], long=" ".join(steps))


def describe(s: Settings) -> list[str]:
    return [
        f"{s.model()} is pretrained for {s.steps:,} steps at p_long {s.p_long}, with each flaw in {list(s.rates)} of "
        "the long demonstrations. The other task marks where a bit differs from the one before.",
        f"A forecast is made from {s.samples} samples of {s.problems} problems. STaR then takes {s.rounds} rounds of "
        f"{s.round_samples:,} samples, and keeps those whose final answer is right.",
    ]


def one_case(lab: Workspace, s: Settings, flaw: str, rate: float, seed: int) -> Trial:
    shares: dict[str, Any] = {"p_long": s.p_long}
    if flaw == "partial":
        shares = {"p_long": s.p_long * (1 - rate), "p_partial": s.p_long * rate}
    elif rate:
        shares |= {flaw: rate, "other_task": Changes(s.bits, test_size=0) if flaw == "mismatched" else None}
    parent = pretrain(lab, s, seed, f"{flaw}-{rate}", **shares)
    return trial(lab, s, s.task, parent.checkpoints()[-1], parent.path.name, seed)


def run(lab: Workspace, s: Settings) -> Trials:
    cases = [_CLEAN, *product(_FLAWS, sorted(set(s.rates)))]
    found = iter(lab.each(one_case, [(s, *case, seed) for case in cases for seed in lab.seeds]))
    return {case: [next(found) for _ in lab.seeds] for case in cases}


def judge(trials: Trials, s: Settings) -> list[Evidence]:
    def works(flaw: str, rate: float) -> Evidence:
        own, when = trials[flaw, rate], f"{rate:.0%} of long demonstrations {_FLAWS[flaw]}" if flaw in _FLAWS else ""
        ends, verdicts = [one.greedy[-1] for one in own], [one.forecast.verdict for one in own]
        return Evidence(
            f"STaR solves parity when {when or 'the demonstrations are clean'}",
            OPEN_QUESTION if when else "usually",
            f"greedy {each_of(one.greedy[0] for one in own)}, then {each_of(ends)}; forecast: "
            + ", ".join(verdicts if len(set(verdicts)) > 1 else verdicts[:1]),
            f"over {SOLVED} in most seeds",
            most_above(ends, SOLVED),
        )

    every = [one for own in trials.values() for one in own]
    agreeing = sum((one.forecast.verdict == READY) == (one.outcome == READY) for one in every)
    errors = np.array([one.sampled - one.expected for one in every])
    return [
        *(works(*case) for case in trials),
        Evidence(
            "The forecast says beforehand where it will help",
            OPEN_QUESTION,
            f"in {agreeing} of {len(every)} runs",
            f"ready exactly where greedy accuracy gains {GAIN} (or, if it cannot, sampled half that), in 90% of runs",
            agreeing >= 0.9 * len(every),
        ),
        Evidence(
            "It foretells sampled accuracy too",
            OPEN_QUESTION,
            f"within 0.05 in {np.sum(np.abs(errors) <= 0.05)} of {len(every)} runs; STaR less the forecast is from "
            f"{number(errors.min())} to {number(errors.max())}",
            "within 0.05 at the last round's start, in 90% of runs",
            bool(np.mean(np.abs(errors) <= 0.05) >= 0.9),
        ),
    ]


def draw(trials: Trials, s: Settings) -> list[Figure]:
    def panel(flaw: str) -> Panel:
        cases = [_CLEAN, *(case for case in trials if case[0] == flaw)]
        rates, seeds = [rate for _, rate in cases], list(zip(*(trials[case] for case in cases), strict=True))
        lines = [
            line("greedy, after STaR", rates, [[one.greedy[-1] for one in own] for own in seeds], dots=True),
            line("sampled, in its last round", rates, [[one.sampled for one in own] for own in seeds], dots=True),
            line("sampled, as forecast", rates, [[one.expected for one in own] for own in seeds], guide=True),
        ]
        return Panel(f"Share that {_FLAWS[flaw]}", "Accuracy", lines)

    caption = "Lines are medians over seeds, and bands span them. Guessing gets 0.5."
    return [Figure("STaR after flawed demonstrations", caption, list(map(panel, _FLAWS)))]


RECIPE = Recipe(
    {
        "laptop": Settings(bits=16, steps=700, test_size=256),
        "paper": Settings(bits=50, rates=(0.1, 0.25, 0.5, 0.75, 1.0), rounds=8, **PAPER_SIZE),
    },
    describe,
    run,
    judge,
    draw,
)
