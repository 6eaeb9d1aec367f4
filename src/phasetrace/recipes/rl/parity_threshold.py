"""The recipe `parity-threshold`: sampled accuracy follows p_long smoothly, and greedy accuracy jumps at one third."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated, Any

import numpy as np
from pydantic import Field

from phasetrace.console import number
from phasetrace.keys import GREEDY, SAMPLED, format_variant
from phasetrace.recipes.framework.claim_rules import crossing, describe_crossing, every, most, within
from phasetrace.recipes.framework.curves import read_curves
from phasetrace.recipes.framework.figures import DOTS_CAPTION, median_line
from phasetrace.recipes.framework.recipe import Evidence, Recipe
from phasetrace.recipes.framework.workspace import Workspace
from phasetrace.recipes.rl.support.parity_training import PAPER_SIZE, ParityModelSettings, pretrain
from phasetrace.runs.claims import Figure, Panel
from phasetrace.settings import Share
from phasetrace.theory.recurrence import GREEDY_THRESHOLD, next_share, sampled_accuracy

# A model has learned the long solution if more than this share of its long answers are right.
_LEARNED = 0.9


@dataclass(kw_only=True)
class ParityThresholdSettings(ParityModelSettings):
    """The settings of `parity-threshold`. `shares` are the values of p_long, the share of long demonstrations."""

    shares: Annotated[Sequence[Share], Field(min_length=2)] = (0.1, 0.25, 0.3, 0.37, 0.42, 0.6)


def describe(settings: ParityThresholdSettings) -> list[str]:
    return [f"{settings.describe_pretraining()} of {settings.batch_size}, at each p_long of {list(settings.shares)}."]


def _measure_share(workspace: Workspace, settings: ParityThresholdSettings, p_long: float, seed: int) -> dict[str, Any]:
    """Pretrain at one p_long, and return its accuracies and what it does after copying the first bit."""
    run = pretrain(workspace, settings, seed, f"p-{p_long}", p_long=p_long)
    curves, samples = read_curves(run), run.samples(run.checkpoints()[-1])
    copying = [sample for sample in samples if sample["completion"].split()[:1] == sample["prompt"].split()[:1]]
    goes_on = [sample["length"] > 1 for sample in copying if sample["variant"] == SAMPLED]
    stops = [sample["length"] == 1 for sample in copying if sample["variant"] == GREEDY]
    return {
        "greedy": curves.final(GREEDY),
        "sampled": curves.final(SAMPLED),
        "long": curves.final(format_variant(SAMPLED, "long")),
        "going_on": float(np.mean(goes_on or np.nan)),
        "first_bit": sum(stops) / settings.test_size,
    }


def run(workspace: Workspace, settings: ParityThresholdSettings) -> dict[str, Any]:
    """Return each measured quantity as an array of shape (seeds, shares), with the shares in ascending order."""
    shares = sorted(settings.shares)
    results = workspace.map_seeds(_measure_share, settings, shares)
    names = results[shares[0]][0]
    return {name: np.transpose([[values[name] for values in results[share]] for share in shares]) for name in names}


def judge(results: dict[str, Any], settings: ParityThresholdSettings) -> list[Evidence]:
    shares: Any = np.broadcast_to(sorted(settings.shares), results["greedy"].shape)
    learned, rare = results["long"] > _LEARNED, (shares > 0) & (shares <= 0.25)
    switches = [crossing(sorted(settings.shares), accuracies, 0.75) for accuracies in results["greedy"]]
    accuracy_errors = (results["sampled"] - sampled_accuracy(shares))[learned]
    going_on_errors = (results["going_on"] - next_share(shares))[learned]
    copied = results["first_bit"][rare]

    def describe_errors(errors: Any) -> str:
        among = f"in the {learned.sum()} of {learned.size} runs that learned the long solution"
        return f"at most {number(np.abs(errors).max())} off, {among}" if learned.any() else "no run learned it"

    return [
        Evidence(
            "Pretraining learns a calibrated mixture",
            "sampled accuracy (1 + p_long) / 2",
            describe_errors(accuracy_errors),
            f"within 0.04 wherever over {_LEARNED} of long answers are right, as in most runs",
            most(learned.flat) and within(accuracy_errors, 0, 0.04),
        ),
        Evidence(
            "A transformer's greedy decoding switches at p_long 1/3",
            "1/3",
            "; ".join(map(describe_crossing, switches)),
            "accuracy passes 0.75 once, between 0.25 and 0.42, in every seed",
            every(switch and switch[0] >= 0.25 and switch[1] <= 0.42 for switch in switches),
        ),
        Evidence(
            "The threshold is a decision at the second token",
            "after the first bit, it goes on with chance 2p / (1 + p)",
            describe_errors(going_on_errors),
            "within 0.06 in all of those",
            most(learned.flat) and within(going_on_errors, 0, 0.06),
        ),
        Evidence(
            "Below the threshold, the greedy answer is the first bit and then EOS",
            "always",
            f"on {np.median(copied):.0%} of problems (at least {copied.min():.0%}), up to p_long 0.25"
            if rare.any()
            else None,
            "on over 90% in the median run",
            bool(np.median(copied) > 0.9) if rare.any() else None,
        ),
    ]


def draw(results: dict[str, Any], settings: ParityThresholdSettings) -> list[Figure]:
    corners = [0, GREEDY_THRESHOLD, GREEDY_THRESHOLD, 1]
    lines = [median_line(name, sorted(settings.shares), results[name], dots=True) for name in ("greedy", "sampled")]
    lines.append(median_line("greedy, in theory", corners, [0.5, 0.5, 1, 1], guide=True))
    lines.append(median_line("sampled, in theory", corners, list(map(sampled_accuracy, corners)), guide=True))
    panel = Panel("p_long", "Accuracy", lines)
    return [Figure(f"Accuracy after pretraining on {settings.bits} bits", DOTS_CAPTION, [panel])]


_PAPER = ParityThresholdSettings(bits=25, shares=(0.05, 0.1, 0.2, 0.25, 0.3, 0.37, 0.42, 0.5, 0.75, 1.0), **PAPER_SIZE)
RECIPE = Recipe({"laptop": ParityThresholdSettings(bits=25), "paper": _PAPER}, describe, run, judge, draw)
