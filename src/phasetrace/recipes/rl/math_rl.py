"""The recipe `math-rl`: SFT in which few answers show their reasoning and then GRPO, against SFT in which all do."""

from collections.abc import Sequence

import numpy as np

from phasetrace.keys import GREEDY
from phasetrace.recipes.framework.claim_rules import most
from phasetrace.recipes.framework.curves import RunCurves, list_values
from phasetrace.recipes.framework.figures import ANY_SEEDS_CAPTION, median_line, runs_line
from phasetrace.recipes.framework.recipe import Evidence, PaperScaleEvidence, Recipe
from phasetrace.recipes.framework.workspace import Workspace
from phasetrace.recipes.rl.support.math_rl_runs import (
    GENERATED_TASK,
    OVERLAP_TOKENS,
    MathRLCurves,
    MathRLSettings,
    run_task,
)
from phasetrace.runs.claims import Figure, Panel


def describe(settings: MathRLSettings) -> list[str]:
    cases = zip(settings.tasks, settings.models, settings.p_long, strict=True)
    experiments = "; ".join(f"{model} on {task} at p_long {p_long}" for task, model, p_long in cases)
    return [
        f"{experiments}. SFT takes {settings.sft_steps:,} steps of {settings.batch_size}"
        f"{', with LoRA' if settings.lora else ''}, at that share and at 1.",
        f"GRPO takes {settings.rl_steps:,} steps of {settings.prompts} × {settings.group_size} samples. Accuracy is "
        f"greedy, on up to {settings.test_size:,} problems.",
        f"Overlap is the share of the answers' {OVERLAP_TOKENS}-grams of tokens that are in the long traces of that "
        "SFT.",
    ]


def run(workspace: Workspace, settings: MathRLSettings) -> dict[str, list[MathRLCurves]]:
    cases = zip(settings.tasks, settings.models, settings.p_long, strict=True)
    return {task: run_task(workspace, settings, task, model, p_long) for task, model, p_long in cases}


def judge(results: dict[str, list[MathRLCurves]], settings: MathRLSettings) -> list[Evidence]:
    """Return the evidence. The claims about GSM8K are judged on the first task, which may stand in for it."""
    first_task, math_task = next(iter(results.values())), results.get("math", [])
    grpo = [seed.branches[-1] for seed in first_task]
    accuracies, lengths = [run.curve(GREEDY) for run in grpo], [run.curve(GREEDY, "length") for run in grpo]
    baselines = [seed.full_sft.final(GREEDY) for seed in first_task]
    gains = f"{_list_ends(accuracies)}, against {list_values(baselines)} with all reasoning"
    pairs, overlaps = list(zip(accuracies, baselines, strict=True)), [seed.overlap for seed in first_task]
    math_accuracies = [seed.branches[-1].curve(GREEDY) for seed in math_task]
    return [
        PaperScaleEvidence(
            "On GSM8K, GRPO reaches the accuracy of SFT with all reasoning",
            "quickly, from p_long 0.05",
            f"{gains}; first within 0.05 at step {', '.join(map(_first_step_near, grpo, baselines))}",
            "from over 0.05 below it to within 0.05, in most seeds",
            most(curve[0] < baseline - 0.05 <= max(curve) for curve, baseline in pairs),
        ),
        PaperScaleEvidence(
            "It then goes on above it",
            "above",
            gains,
            "it ends over 0.02 above, in most seeds",
            most(curve[-1] > baseline + 0.02 for curve, baseline in pairs),
        ),
        PaperScaleEvidence(
            "Answers grow longer as they improve",
            "brief and often wrong at first",
            f"length {_list_ends(lengths)}",
            "length doubles and accuracy rises by 0.05, in most seeds",
            most(
                length[-1] > 2 * length[0] and accuracy[-1] > accuracy[0] + 0.05
                for length, accuracy in zip(lengths, accuracies, strict=True)
            ),
        ),
        PaperScaleEvidence(
            "Later answers resemble the long SFT traces",
            "by its examples",
            f"overlap {_list_ends(overlaps)}",
            "the overlap rises by 0.05, in most seeds",
            most(curve.max() > curve[0] + 0.05 for curve in np.nan_to_num(overlaps)),
        ),
        _judge_departure("Still later ones can depart from their style", first_task),
        PaperScaleEvidence(
            "On MATH, GRPO raises accuracy from SFT at p_long 0.01",
            "it rises",
            _list_ends(math_accuracies) or None,
            "by 0.02, in most seeds",
            most(curve[-1] > curve[0] + 0.02 for curve in math_accuracies) if math_task else None,
        ),
        _judge_departure("On MATH, some answers depart from the SFT traces", math_task),
    ]


def _first_step_near(run: RunCurves, baseline: float) -> str:
    """Return, as text, the first step at which greedy accuracy is at most 0.05 below `baseline`, or "none"."""
    points = zip(run.steps, run.curve(GREEDY), strict=True)
    return next((str(step) for step, accuracy in points if accuracy >= baseline - 0.05), "none")


def _judge_departure(claim: str, seeds: list[MathRLCurves]) -> Evidence:
    """Judge whether GRPO's last answers overlap less with the SFT traces than SFT's own, without just being short."""
    grpo, sft = list_values(seed.overlap[-1] for seed in seeds), list_values(seed.sft_overlap for seed in seeds)
    measured = f"overlap {grpo}, against {sft} after SFT with all reasoning" if seeds else None
    departs = most(
        seed.overlap[-1] < seed.sft_overlap - 0.05
        and seed.branches[-1].final(GREEDY, "length") > seed.full_sft.final(GREEDY, "length") / 2
        for seed in seeds
    )
    rule = "answers at least half as long as those overlap by 0.05 less, in most seeds"
    return PaperScaleEvidence(claim, "by its examples", measured, rule, departs if seeds else None)


def _list_ends(curves: Sequence[Sequence[float]]) -> str:
    """Return the first and last value of each curve, as text."""
    return "; ".join(f"{list_values(curve[:1])} to {list_values(curve[-1:])}" for curve in curves)


def draw(results: dict[str, list[MathRLCurves]], settings: MathRLSettings) -> list[Figure]:
    figures = []
    for task, seeds in results.items():
        sequences, panels = seeds[0].branches[-1].sequences, []
        for metric in ("accuracy", "length"):
            lines = [runs_line("SFT, rare reasoning", [seed.rare_sft for seed in seeds], GREEDY, metric, dots=True)]
            for runs in zip(*(seed.branches for seed in seeds), strict=True):
                lines.append(runs_line("GRPO", runs, GREEDY, metric))
            levels = [[seed.full_sft.final(GREEDY, metric)] * 2 for seed in seeds]
            lines.append(median_line("SFT, all reasoning", [0, sequences[-1]], levels, guide=True))
            panels.append(Panel("Sequences", f"Greedy {metric}", lines))
        levels = [[seed.sft_overlap] * 2 for seed in seeds]
        lines = [median_line("GRPO", sequences, [seed.overlap for seed in seeds])]
        lines.append(median_line("SFT, all reasoning", [sequences[0], sequences[-1]], levels, guide=True))
        panels.append(Panel("Sequences", "Overlap with the SFT traces", lines))
        figures.append(Figure(f"SFT and GRPO on {task}", ANY_SEEDS_CAPTION, panels))
    return figures


_PAPER = MathRLSettings(
    tasks=("gsm8k", "math"),
    models=("meta-llama/Llama-3.2-3B", "meta-llama/Llama-3.1-8B-Instruct"),
    p_long=(0.05, 0.01),
    sft_steps=700,
    batch_size=32,
    sft_rate=1e-5,
    starts=(0.33, 0.67, 1.0),
    rl_steps=1000,
    prompts=32,
    group_size=8,
    rl_rate=1e-6,
    lora=False,
    test_size=5000,
    max_new_tokens=1024,
)
RECIPE = Recipe(
    {"laptop": MathRLSettings(), "paper": _PAPER},
    describe,
    run,
    judge,
    draw,
    data=lambda settings: [task + part for task in settings.tasks if task != GENERATED_TASK for part in ("", "-train")],
    downloads=lambda settings: [(model, None) for model in settings.models],
)
