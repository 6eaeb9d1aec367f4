"""The recipe `parity`: pretraining leaves greedy decoding at chance, and GRPO from a mature checkpoint solves it."""

import random
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from phasetrace import GRPO, NTP
from phasetrace.console import amount
from phasetrace.data.seeded_random import seed_of
from phasetrace.errors import InputError
from phasetrace.keys import GREEDY, SAMPLED
from phasetrace.recipes.framework.claim_rules import most, most_below, within
from phasetrace.recipes.framework.curves import RunCurves, final_values, list_values, read_curves
from phasetrace.recipes.framework.figures import LINES_CAPTION, median_line, runs_line
from phasetrace.recipes.framework.recipe import Evidence, PaperScaleEvidence, Recipe
from phasetrace.recipes.framework.workspace import Workspace
from phasetrace.recipes.rl.support import parity_training
from phasetrace.recipes.rl.support.parity_training import CHANCE_MARGIN, PAPER_SIZE, SOLVED, ParityModelSettings
from phasetrace.runs.claims import Figure, Panel
from phasetrace.settings import Count, Share
from phasetrace.theory.recurrence import sampled_accuracy

_TITLES = {
    "pretrain": "pretraining",
    "mature": "GRPO, mature",
    "more": "more pretraining",
    "random": "GRPO, random rewards",
    "no-long-grpo": "GRPO, p_long 0",
}


@dataclass(kw_only=True)
class ParitySettings(ParityModelSettings):
    """The settings of `parity`. GRPO also starts from each of the `early_steps` of pretraining."""

    p_long: Share = 0.25
    early_steps: Sequence[Count] = (100, 200, 300)

    def __post_init__(self) -> None:
        super().__post_init__()
        if not self.early_steps or max(self.early_steps) >= self.steps:
            raise InputError(f"early_steps must come before the last of the {self.steps:,} steps.")


def describe(settings: ParitySettings) -> list[str]:
    return [
        f"{settings.describe_pretraining()} of {settings.batch_size}, with p_long {settings.p_long} and with 0.",
        f"GRPO takes {settings.rl_steps:,} steps of 16 × 4 samples from steps {list(settings.early_steps)} and from "
        "the end, beside random rewards and more pretraining.",
    ]


def _early_title(step: int) -> str:
    return f"GRPO from step {step:,}"


def random_reward(prompts: list[str], trainer_state: Any) -> list[float]:
    """Reward each answer with 0 or 1 at random, as a control. Runs store this function's name, so it must stay."""
    rng = random.Random(seed_of(trainer_state.global_step, prompts))
    return [float(rng.random() < 0.5) for _ in prompts]


def _with_long_answers(workspace: Workspace, settings: ParitySettings, seed: int) -> dict[str, RunCurves]:
    """Pretrain with some long demonstrations, and branch into GRPO, at several steps, and its two controls."""
    task, p_long, early = settings.task, settings.p_long, settings.early_steps
    parent = parity_training.pretrain(workspace, settings, seed, "pretrain", save_at=early, points=9, p_long=p_long)
    branch = partial(parity_training.train_branch, workspace, settings, parent, seed)
    return {
        "pretrain": read_curves(parent),
        "mature": branch("mature", GRPO(task), points=10),
        **{_early_title(step): branch(f"early-{step}", GRPO(task), step=step) for step in early},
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
    early = {step: _early_title(step) for step in settings.early_steps}
    lengthened = [
        run
        for name in early.values()
        for run in runs[name]
        if run.final(GREEDY, "length") >= 2 * max(1, run.curve(GREEDY, "length")[0])
    ]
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
        PaperScaleEvidence(
            "Pretraining alone stays at chance even near 10 million sequences",
            "greedy 0.5",
            f"{list_values(greedy['more'])} after {amount(runs['more'][0].sequences[-1])} sequences",
            f"within {CHANCE_MARGIN} in most seeds",
            most(within(accuracy, 0.5, CHANCE_MARGIN) for accuracy in greedy["more"]),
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
            "; ".join(
                f"from step {step:,}, length {list_values(length[name])} and accuracy {list_values(greedy[name])}"
                for step, name in early.items()
            ),
            f"length at least doubles, with accuracy under {SOLVED}, in some run",
            any(run.final(GREEDY) < SOLVED for run in lengthened),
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
    ]


def draw(runs: dict[str, list[RunCurves]], settings: ParitySettings) -> list[Figure]:
    def panel(names: list[str], metric: str) -> Panel:
        lines = [runs_line(_TITLES.get(name, name), runs[name], GREEDY, metric) for name in names]
        return Panel("Sequences", f"Greedy {metric}", lines)

    branches = ["pretrain", "mature", *map(_early_title, settings.early_steps)]
    controls = ["mature", "more", "random", "no-long-grpo"]
    panels = [panel(names, metric) for names in (branches, controls) for metric in ("accuracy", "length")]
    sequences, expected = runs["pretrain"][0].sequences, sampled_accuracy(settings.p_long)
    decoding = [runs_line(variant, runs["pretrain"], variant) for variant in (GREEDY, SAMPLED)]
    decoding.append(median_line("(1 + p_long) / 2", sequences, [expected] * len(sequences), guide=True))
    return [
        Figure("Parity: pretraining, and GRPO branches", f"{LINES_CAPTION} Below: the controls.", panels),
        Figure("Parity: what sampling shows in pretraining", LINES_CAPTION, [Panel("Sequences", "Accuracy", decoding)]),
    ]


_PAPER = ParitySettings(bits=50, early_steps=(200, 1000, 5000), **PAPER_SIZE)
RECIPE = Recipe({"laptop": ParitySettings(bits=50), "paper": _PAPER}, describe, run, judge, draw)
