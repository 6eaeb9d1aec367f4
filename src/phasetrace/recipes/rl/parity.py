"""The recipe `parity`: pretraining leaves greedy decoding at chance, and GRPO from a mature checkpoint solves it."""

import math
import random
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from phasetrace import GRPO, NTP
from phasetrace.console import amount
from phasetrace.data.seeded_random import seed_of
from phasetrace.keys import GREEDY, SAMPLED, format_variant
from phasetrace.recipes.framework.claim_rules import most, most_below, within
from phasetrace.recipes.framework.curves import RunCurves, final_values, list_values, read_curves
from phasetrace.recipes.framework.figures import LINES_CAPTION, median_line, runs_line
from phasetrace.recipes.framework.recipe import Evidence, Recipe
from phasetrace.recipes.framework.workspace import Workspace
from phasetrace.recipes.rl.support import parity_training
from phasetrace.recipes.rl.support.parity_training import CHANCE_MARGIN, PAPER_SIZE, SOLVED, ParityModelSettings
from phasetrace.runs.claims import Figure, Panel
from phasetrace.settings import Share
from phasetrace.theory.recurrence import sampled_accuracy

_TITLES = {
    "pretrain": "pretraining",
    "mature": "GRPO, mature",
    "early": "GRPO, too early",
    "more": "more pretraining",
    "random": "GRPO, random rewards",
    "no-long-grpo": "GRPO, p_long 0",
}


# Long answers are half learned when this share of them is right, halfway from guessing to always.
_HALF_LEARNED = 0.75
_FIRST_CANDIDATE = 50
_PAPER_SEQUENCES = 10_000_000


@dataclass(kw_only=True)
class ParitySettings(ParityModelSettings):
    """The settings of `parity`."""

    p_long: Share = 0.25

    @property
    def early_candidates(self) -> list[int]:
        """The steps from which the early GRPO may start: from step 50 on, each √2 times the one before."""
        return [step for power in range(60) if (step := round(_FIRST_CANDIDATE * 2 ** (power / 2))) < self.steps]


def describe(settings: ParitySettings) -> list[str]:
    return [
        f"{settings.describe_pretraining()} of {settings.batch_size}, with p_long {settings.p_long} and with 0.",
        f"GRPO takes {settings.rl_steps:,} steps of 16 × 4 samples from the end, beside random rewards and more "
        f"pretraining. It also starts early: from the last checkpoint before {_HALF_LEARNED:.0%} of long answers "
        "are right.",
    ]


def last_step_before_learning(pretraining: RunCurves, candidates: Sequence[int]) -> int:
    """Return the last candidate before long answers are half learned, or 0. It is chosen without regard to any RL."""
    accuracies = zip(pretraining.steps, pretraining.curve(format_variant(SAMPLED, "long")), strict=True)
    learned = min((step for step, accuracy in accuracies if step and accuracy >= _HALF_LEARNED), default=math.inf)
    return max((step for step in candidates if step < learned), default=0)


def random_reward(prompts: list[str], trainer_state: Any) -> list[float]:
    """Reward each answer with 0 or 1 at random, as a control. Runs store this function's name, so it must stay."""
    rng = random.Random(seed_of(trainer_state.global_step, prompts))
    return [float(rng.random() < 0.5) for _ in prompts]


def _with_long_answers(workspace: Workspace, settings: ParitySettings, seed: int) -> dict[str, RunCurves]:
    """Pretrain with some long demonstrations, and branch into GRPO, early and at the end, and its two controls."""
    task, p_long, early = settings.task, settings.p_long, settings.early_candidates
    parent = parity_training.pretrain(workspace, settings, seed, "pretrain", save_at=early, points=9, p_long=p_long)
    branch = partial(parity_training.train_branch, workspace, settings, parent, seed)
    return {
        "pretrain": (curves := read_curves(parent)),
        "mature": branch("mature", GRPO(task), points=10),
        "early": branch("early", GRPO(task), step=last_step_before_learning(curves, early)),
        "more": branch("more", NTP(task.demonstrations(p_long)), points=2),
        "random": branch("random", GRPO(task, reward=random_reward)),
    }


def _without_long_answers(workspace: Workspace, settings: ParitySettings, seed: int) -> dict[str, RunCurves]:
    """Pretrain on short demonstrations alone, and then run GRPO."""
    parent, name = parity_training.pretrain(workspace, settings, seed, "no-long", p_long=0), "no-long-grpo"
    return {name: parity_training.train_branch(workspace, settings, parent, seed, name, GRPO(settings.task), points=2)}


def run(workspace: Workspace, settings: ParitySettings) -> dict[str, list[RunCurves]]:
    return parity_training.run_experiments(workspace, settings, _with_long_answers, _without_long_answers)


def judge(runs: dict[str, list[RunCurves]], settings: ParitySettings) -> list[Evidence]:
    greedy = {name: final_values(seeds, GREEDY) for name, seeds in runs.items()}
    length = {name: final_values(seeds, GREEDY, "length") for name, seeds in runs.items()}
    sampled, expected = final_values(runs["pretrain"], SAMPLED), sampled_accuracy(settings.p_long)
    early_steps = [last_step_before_learning(run, settings.early_candidates) for run in runs["pretrain"]]
    is_long_enough = runs["more"][0].sequences[-1] >= _PAPER_SEQUENCES / 2
    stays_at_chance = most(within(accuracy, 0.5, CHANCE_MARGIN) for accuracy in greedy["more"])
    learns_quickly = most(
        parity_training.learns_parity(run) and run.sequences[-1] < 1.25 * run.sequences[0] for run in runs["mature"]
    )
    return [
        Evidence(
            "At p_long 0.25, sampling is better than chance and greedy decoding is not",
            "sampled 0.625, greedy 0.5",
            f"sampled {list_values(sampled)}; greedy {list_values(greedy['pretrain'])}",
            f"sampled within 0.04 and greedy within {CHANCE_MARGIN}, in most seeds",
            most(
                within(run.final(SAMPLED), expected, 0.04) and within(run.final(GREEDY), 0.5, CHANCE_MARGIN)
                for run in runs["pretrain"]
            ),
        ),
        Evidence(
            "Pretraining alone stays at chance even near 10 million sequences",
            "greedy 0.5",
            f"{list_values(greedy['more'])} after {amount(runs['more'][0].sequences[-1])} sequences"
            if is_long_enough
            else None,
            f"within {CHANCE_MARGIN} in most seeds",
            stays_at_chance if is_long_enough else None,
        ),
        Evidence(
            "GRPO from a mature checkpoint quickly nears full greedy accuracy",
            "near 1",
            f"{list_values(greedy['mature'])} after {settings.rl_steps:,} steps",
            f"from under 0.75 to over {SOLVED}, on under a quarter of pretraining's sequences, in most seeds",
            learns_quickly,
        ),
        Evidence(
            "The jump in accuracy comes with longer answers",
            "length 1, then 50",
            f"{list_values(length['pretrain'])}, then {list_values(length['mature'])}",
            "from under 2 to within 5% of the bits, in most seeds",
            most(
                before < 2 and within(after, settings.bits, settings.bits / 20)
                for before, after in zip(length["pretrain"], length["mature"], strict=True)
            ),
        ),
        Evidence(
            "RL that starts too early can lengthen answers without making them right",
            "longer, and not reliably right",
            f"from steps {', '.join(map(str, early_steps))}, length {list_values(length['early'])} and accuracy "
            f"{list_values(greedy['early'])}",
            f"length at least doubles, with accuracy under {SOLVED}, in most seeds",
            most(
                run.final(GREEDY, "length") >= 2 * max(1, run.curve(GREEDY, "length")[0]) and run.final(GREEDY) < SOLVED
                for run in runs["early"]
            ),
        ),
        Evidence(
            "Without long demonstrations, neither pretraining nor RL learns parity",
            "chance",
            list_values(greedy["no-long-grpo"]),
            f"within {CHANCE_MARGIN} of 0.5 in most seeds",
            most(within(accuracy, 0.5, CHANCE_MARGIN) for accuracy in greedy["no-long-grpo"]),
        ),
        Evidence(
            "The gain needs a valid reward",
            "no figure; the control is ours",
            f"{list_values(greedy['random'])} with random rewards",
            f"under {SOLVED} in most seeds, while the real reward gains",
            learns_quickly and most_below(greedy["random"], SOLVED),
        ),
        Evidence(
            "As many more sequences of pretraining do not give it",
            "no figure; the control is ours",
            list_values(greedy["more"]),
            f"within {CHANCE_MARGIN} of 0.5 in most seeds, while GRPO gains",
            learns_quickly and stays_at_chance,
        ),
    ]


def draw(runs: dict[str, list[RunCurves]], settings: ParitySettings) -> list[Figure]:
    def panel(names: list[str], metric: str) -> Panel:
        # Each seed's early branch starts at a step of its own, so those lines count from their start.
        x, title = ("sequences", "Sequences") if "pretrain" in names else ("steps", "Step of the branch")
        return Panel(
            title, f"Greedy {metric}", [runs_line(_TITLES[name], runs[name], GREEDY, metric, x=x) for name in names]
        )

    branches, controls = ["pretrain", "mature"], ["mature", "early", "more", "random", "no-long-grpo"]
    panels = [panel(names, metric) for names in (branches, controls) for metric in ("accuracy", "length")]
    sequences, expected = runs["pretrain"][0].sequences, sampled_accuracy(settings.p_long)
    decoding = [runs_line(variant, runs["pretrain"], variant) for variant in (GREEDY, SAMPLED)]
    decoding.append(median_line("(1 + p_long) / 2", sequences, [expected] * len(sequences), guide=True))
    return [
        Figure("Parity: pretraining, and GRPO branches", f"{LINES_CAPTION} Below: the controls.", panels),
        Figure("Parity: what sampling shows in pretraining", LINES_CAPTION, [Panel("Sequences", "Accuracy", decoding)]),
    ]


_PAPER = ParitySettings(bits=50, **PAPER_SIZE)
RECIPE = Recipe({"laptop": ParitySettings(bits=50), "paper": _PAPER}, describe, run, judge, draw, version=2)
