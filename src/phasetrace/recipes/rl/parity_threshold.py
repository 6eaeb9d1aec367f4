"""Sampled accuracy follows the share of long demonstrations smoothly, and greedy accuracy jumps at one third."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated, Any

import numpy as np
from pydantic import Field

from phasetrace.console import number
from phasetrace.recipes.framework.claim_rules import crossing, every, most, within
from phasetrace.recipes.framework.curves import Results, line
from phasetrace.recipes.framework.recipe import Evidence, Recipe
from phasetrace.recipes.framework.workspace import Workspace
from phasetrace.recipes.rl.parity_training import PAPER_SIZE, ParitySettings, pretrain
from phasetrace.runs.claims import Figure, Panel
from phasetrace.settings import Share
from phasetrace.theory.recurrence import GREEDY_THRESHOLD, next_share, sampled_accuracy

# For each quantity, a row a seed and a column a share.
Table = dict[str, Any]

_LEARNED = 0.9


@dataclass(kw_only=True)
class Settings(ParitySettings):
    shares: Annotated[Sequence[Share], Field(min_length=2)] = (0.1, 0.25, 0.3, 0.37, 0.42, 0.6)


def describe(s: Settings) -> list[str]:
    return [f"{s.model()} is pretrained for {s.steps:,} steps of {s.batch_size}, at each p_long of {list(s.shares)}."]


def at_one_share(lab: Workspace, s: Settings, seed: int, p_long: float) -> dict[str, float]:
    trained = pretrain(lab, s, seed, f"p-{p_long}", p_long=p_long)
    results, samples = Results.of(trained), trained.samples(trained.checkpoints()[-1])
    copying = [one for one in samples if one["completion"].split()[:1] == one["prompt"].split()[:1]]
    return {
        "greedy": results.last("greedy"),
        "sampled": results.last("sampled"),
        "long": results.last("sampled:long"),
        "going_on": float(np.mean([one["length"] > 1 for one in copying if one["variant"] == "sampled"] or np.nan)),
        "first_bit": sum(one["variant"] == "greedy" and one["length"] == 1 for one in copying) / s.test_size,
    }


def run(lab: Workspace, s: Settings) -> Table:
    found = lab.each(at_one_share, [(s, seed, share) for seed in lab.seeds for share in sorted(s.shares)])
    return {name: np.reshape([one[name] for one in found], (len(lab.seeds), -1)) for name in found[0]}


def judge(table: Table, s: Settings) -> list[Evidence]:
    shares: Any = np.broadcast_to(sorted(s.shares), table["greedy"].shape)
    learned, rare = table["long"] > _LEARNED, (shares > 0) & (shares <= 0.25)
    switches = [crossing(sorted(s.shares), row, 0.75) for row in table["greedy"]]
    errors = (table["sampled"] - sampled_accuracy(shares))[learned]
    going_on = (table["going_on"] - next_share(shares))[learned]
    among = f"in the {learned.sum()} of {learned.size} runs that learned the long solution"
    copied = table["first_bit"][rare]
    return [
        Evidence(
            "Pretraining learns a calibrated mixture",
            "sampled accuracy (1 + p_long) / 2",
            f"at most {number(np.abs(errors).max(initial=0))} off, {among}" if learned.any() else "no run learned it",
            f"within 0.04 wherever over {_LEARNED} of long answers are right, as in most runs",
            most(learned.flat) and within(errors, 0, 0.04),
        ),
        Evidence(
            "A transformer's greedy decoding switches at p_long 1/3",
            "1/3",
            "; ".join(f"between {one[0]} and {one[1]}" if one else "no single switch" for one in switches),
            "accuracy passes 0.75 once, between 0.25 and 0.42, in every seed",
            every(one and one[0] >= 0.25 and one[1] <= 0.42 for one in switches),
        ),
        Evidence(
            "The threshold is a decision at the second token",
            "after the first bit, it goes on with chance 2p / (1 + p)",
            f"at most {number(np.abs(going_on).max(initial=0))} off, {among}" if learned.any() else "no run learned it",
            "within 0.06 in all of those",
            most(learned.flat) and within(going_on, 0, 0.06),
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


def draw(table: Table, s: Settings) -> list[Figure]:
    ends = [0, GREEDY_THRESHOLD, GREEDY_THRESHOLD, 1]
    lines = [line(name, sorted(s.shares), table[name], dots=True) for name in ("greedy", "sampled")]
    lines.append(line("greedy, in theory", ends, [0.5, 0.5, 1, 1], guide=True))
    lines.append(line("sampled, in theory", ends, list(map(sampled_accuracy, ends)), guide=True))
    caption = "Dots are medians over seeds, and bands span them."
    return [Figure(f"Accuracy after pretraining on {s.bits} bits", caption, [Panel("p_long", "Accuracy", lines)])]


_PAPER_SHARES = (0.05, 0.1, 0.2, 0.25, 0.3, 0.37, 0.42, 0.5, 0.75, 1.0)
RECIPE = Recipe(
    {"laptop": Settings(bits=25), "paper": Settings(bits=25, shares=_PAPER_SHARES, **PAPER_SIZE)},
    describe,
    run,
    judge,
    draw,
)
