"""The recipe `noisy-traces`: does RL still work if the long demonstrations are wrong, partial or another task's?

Each case also tests whether a forecast tells so beforehand.
"""

import random
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise, product
from typing import Any

import numpy as np

from phasetrace import Parity, Problem
from phasetrace.analysis.forecast.verdict import READY
from phasetrace.console import number
from phasetrace.recipes.framework.claim_rules import most_above
from phasetrace.recipes.framework.curves import list_values
from phasetrace.recipes.framework.figures import LINES_CAPTION, median_line
from phasetrace.recipes.framework.recipe import OPEN_QUESTION, Evidence, Recipe
from phasetrace.recipes.framework.workspace import Workspace
from phasetrace.recipes.rl.support.forecast_trials import MIN_GAIN, ForecastTrial, TrialSettings, run_trial
from phasetrace.recipes.rl.support.parity_training import PAPER_SIZE, SOLVED, ParityModelSettings, pretrain
from phasetrace.runs.claims import Figure, Panel
from phasetrace.settings import Count, Share

# A flaw, and the share of the long demonstrations that have it.
FlawCase = tuple[str, float]

_CLEAN = ("clean", 0.0)
_FLAWS = {
    "slips": "have one wrong step",
    "carried_slips": "go on from a wrong step",
    "partial": "give every second step",
    "mismatched": "solve another task",
}


@dataclass(kw_only=True)
class NoisyTracesSettings(ParityModelSettings, TrialSettings):
    """The settings of `noisy-traces`. `rates` are the shares of the long demonstrations that get each flaw."""

    p_long: Share = 0.25
    rates: Sequence[Share] = (0.5, 1.0)
    rounds: Count = 4


# Runs store the name of a task's class, so this one must keep it.
class Changes(Parity):
    """A task with parity's prompts and answers of the same length, which mark where a bit differs from the one before.

    Its last token says nothing about the parity, so as an answer to parity it is a guess.
    """

    def draw(self, rng: random.Random) -> Problem:
        prompt = super().draw(rng).prompt
        steps = [str(int(previous != bit)) for previous, bit in pairwise(["0", *str(prompt).split()[:-1]])]
        return Problem(prompt, steps[-1], long=" ".join(steps))


def describe(settings: NoisyTracesSettings) -> list[str]:
    return [
        f"{settings.describe_pretraining()} at p_long {settings.p_long}, with each flaw in {list(settings.rates)} of "
        "the long demonstrations. The other task marks where a bit differs from the one before.",
        f"A forecast is made from {settings.samples} samples of {settings.problems} problems. STaR then takes "
        f"{settings.rounds} rounds of {settings.round_samples:,} samples, and keeps those whose final answer is right.",
    ]


def _run_case(workspace: Workspace, settings: NoisyTracesSettings, case: FlawCase, seed: int) -> ForecastTrial:
    """Pretrain on demonstrations with one flaw, make a forecast, and then run STaR."""
    flaw, rate = case
    shares: dict[str, Any] = {"p_long": settings.p_long}
    if flaw == "partial":
        shares = {"p_long": settings.p_long * (1 - rate), "p_partial": settings.p_long * rate}
    elif rate:
        shares |= {flaw: rate, "other_task": Changes(settings.bits, test_size=0) if flaw == "mismatched" else None}
    parent = pretrain(workspace, settings, seed, f"{flaw}-{rate}", **shares)
    return run_trial(workspace, settings, settings.task, parent.checkpoints()[-1], parent.path.name, seed)


def run(workspace: Workspace, settings: NoisyTracesSettings) -> dict[FlawCase, list[ForecastTrial]]:
    return workspace.map_seeds(_run_case, settings, [_CLEAN, *product(_FLAWS, sorted(settings.rates))])


def judge(trials: dict[FlawCase, list[ForecastTrial]], settings: NoisyTracesSettings) -> list[Evidence]:
    def star_solves(flaw: str, rate: float) -> Evidence:
        seeds, is_flawed = trials[flaw, rate], flaw in _FLAWS
        condition = f"{rate:.0%} of long demonstrations {_FLAWS[flaw]}" if is_flawed else "the demonstrations are clean"
        before, after = [trial.greedy[0] for trial in seeds], [trial.greedy[-1] for trial in seeds]
        verdicts = [trial.forecast.verdict for trial in seeds]
        forecast = ", ".join(verdicts) if len(set(verdicts)) > 1 else verdicts[0]
        return Evidence(
            f"STaR solves parity when {condition}",
            OPEN_QUESTION if is_flawed else "usually",
            f"greedy {list_values(before)}, then {list_values(after)}; forecast: {forecast}",
            f"over {SOLVED} in most seeds",
            most_above(after, SOLVED),
        )

    all_trials = [trial for seeds in trials.values() for trial in seeds]
    agreeing = sum((trial.forecast.verdict == READY) == (trial.outcome == READY) for trial in all_trials)
    errors = np.array([trial.sampled - trial.expected for trial in all_trials])
    return [
        *(star_solves(*case) for case in trials),
        Evidence(
            "The forecast says beforehand where it will help",
            OPEN_QUESTION,
            f"in {agreeing} of {len(all_trials)} runs",
            f"ready exactly where greedy accuracy gains {MIN_GAIN} (or, if it cannot, sampled half that), "
            "in 90% of runs",
            agreeing >= 0.9 * len(all_trials),
        ),
        Evidence(
            "It foretells sampled accuracy too",
            OPEN_QUESTION,
            f"within 0.05 in {np.sum(np.abs(errors) <= 0.05)} of {len(all_trials)} runs; STaR less the forecast is "
            f"from {number(errors.min())} to {number(errors.max())}",
            "within 0.05 at the last round's start, in 90% of runs",
            bool(np.mean(np.abs(errors) <= 0.05) >= 0.9),
        ),
    ]


def draw(trials: dict[FlawCase, list[ForecastTrial]], settings: NoisyTracesSettings) -> list[Figure]:
    def panel(flaw: str) -> Panel:
        cases = [_CLEAN, *(case for case in trials if case[0] == flaw)]
        rates = [rate for _, rate in cases]
        by_case = [[(trial.greedy[-1], trial.sampled, trial.expected) for trial in trials[case]] for case in cases]
        # Each of the three has the shape (seeds, rates).
        greedy, sampled, expected = np.transpose(by_case)
        lines = [
            median_line("greedy, after STaR", rates, greedy, dots=True),
            median_line("sampled, in its last round", rates, sampled, dots=True),
            median_line("sampled, as forecast", rates, expected, guide=True),
        ]
        return Panel(f"Share that {_FLAWS[flaw]}", "Accuracy", lines)

    return [Figure("STaR after flawed demonstrations", f"{LINES_CAPTION} Guessing gets 0.5.", list(map(panel, _FLAWS)))]


_LAPTOP = NoisyTracesSettings(bits=16, steps=700, test_size=256)
_PAPER = NoisyTracesSettings(bits=50, rates=(0.1, 0.25, 0.5, 0.75, 1.0), rounds=8, **PAPER_SIZE)
RECIPE = Recipe({"laptop": _LAPTOP, "paper": _PAPER}, describe, run, judge, draw)
