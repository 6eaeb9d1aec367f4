"""The recipe `math-rl`: SFT in which few answers show their reasoning and then GRPO, against SFT in which all do."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from phasetrace.analysis.forecast.verdict import READY
from phasetrace.keys import GREEDY
from phasetrace.recipes.framework.claim_rules import every, most
from phasetrace.recipes.framework.curves import RunCurves, list_values
from phasetrace.recipes.framework.figures import ANY_SEEDS_CAPTION, median_line, runs_line
from phasetrace.recipes.framework.recipe import OUR_TEST, Evidence, Recipe
from phasetrace.recipes.framework.workspace import Workspace
from phasetrace.recipes.rl.support.forecast_trials import MIN_GAIN
from phasetrace.recipes.rl.support.math_rl_runs import (
    GENERATED_TASK,
    OVERLAP_TOKENS,
    MathRLCurves,
    MathRLSettings,
    run_task,
)
from phasetrace.runs.claims import Figure, Panel

_NEAR, _MIN_GAP = 0.1, 0.2


def describe(settings: MathRLSettings) -> list[str]:
    cases = zip(settings.tasks, settings.models, settings.p_long, strict=True)
    experiments = "; ".join(f"{model} on {task} at p_long {p_long}" for task, model, p_long in cases)
    overlap = f"Overlap is the share of the answers' {OVERLAP_TOKENS}-grams of tokens that are in SFT's long traces."
    return [
        f"{experiments}. SFT takes {settings.sft_steps:,} steps of {settings.batch_size}"
        f"{', with LoRA' if settings.lora else ''}, at that share, at 1 and at 0.",
        f"A forecast is made from {settings.forecast_samples} samples of each problem. GRPO then takes "
        f"{settings.rl_steps:,} steps of {settings.prompts} × {settings.group_size} samples. Accuracy is greedy, on up "
        f"to {settings.test_size:,} problems.",
        *([overlap] if set(settings.tasks) != {GENERATED_TASK} else []),
    ]


def run(workspace: Workspace, settings: MathRLSettings) -> dict[str, list[MathRLCurves]]:
    cases = zip(settings.tasks, settings.models, settings.p_long, strict=True)
    return {task: run_task(workspace, settings, task, model, p_long) for task, model, p_long in cases}


def judge(results: dict[str, list[MathRLCurves]], settings: MathRLSettings) -> list[Evidence]:
    """Return the evidence. General claims are judged on the first task, and the others on the task that they name."""
    return [
        *_judge_mechanism(*next(iter(results.items()))),
        *_judge_gsm8k(results.get("gsm8k", [])),
        *_judge_math(results.get("math", [])),
    ]


def _grpo_curves(seeds: list[MathRLCurves], metric: str = "accuracy") -> list[list[float]]:
    return [seed.branches[-1].curve(GREEDY, metric) for seed in seeds]


def _judge_mechanism(task: str, seeds: list[MathRLCurves]) -> list[Evidence]:
    accuracies, lengths = _grpo_curves(seeds), _grpo_curves(seeds, "length")
    full, bare = [seed.full_sft.final(GREEDY) for seed in seeds], [seed.bare_sft.final(GREEDY) for seed in seeds]
    forecasts = [(seed.forecast, curve[-1] - curve[0]) for seed, curve in zip(seeds, accuracies, strict=True)]
    return [
        Evidence(
            "A pretrained model solves the problems with steps, and not without",
            "brief answers are often wrong",
            f"on {task}, {list_values(full)} after SFT with all reasoning, and {list_values(bare)} with none",
            f"{_MIN_GAP} more, and twice as much, in most seeds",
            most(
                with_steps > max(without + _MIN_GAP, 2 * without)
                for with_steps, without in zip(full, bare, strict=True)
            ),
        ),
        Evidence(
            "After SFT with rare reasoning, GRPO nears the accuracy of SFT with all of it",
            "on GSM8K, from p_long 0.05",
            f"{_list_ends(accuracies)}, against {list_values(full)}",
            f"it starts over {_MIN_GAP} below, and ends within {_NEAR} or above, in most seeds",
            most(
                curve[0] < aim - _MIN_GAP and curve[-1] >= aim - _NEAR
                for curve, aim in zip(accuracies, full, strict=True)
            ),
        ),
        Evidence(
            "Answers grow longer as they improve",
            "brief and often wrong at first",
            f"length {_list_ends(lengths)}",
            "length doubles and accuracy rises by 0.05, in most seeds",
            most(
                length[-1] > 2 * length[0] and accuracy[-1] > accuracy[0] + 0.05
                for length, accuracy in zip(lengths, accuracies, strict=True)
            ),
        ),
        Evidence(
            "The forecast says beforehand whether GRPO will help",
            OUR_TEST,
            "; ".join(f"{verdict}, then {gain:+.2f}" for verdict, gain in forecasts),
            f"ready exactly where greedy accuracy gains {MIN_GAIN}, in every seed",
            every((verdict == READY) == (gain >= MIN_GAIN) for verdict, gain in forecasts),
        ),
    ]


def _judge_gsm8k(seeds: list[MathRLCurves]) -> list[Evidence]:
    accuracies, baselines = _grpo_curves(seeds), [seed.full_sft.final(GREEDY) for seed in seeds]
    pairs, overlaps = list(zip(accuracies, baselines, strict=True)), [np.nan_to_num(seed.overlap) for seed in seeds]
    steps = map(_first_step_near, (seed.branches[-1] for seed in seeds), baselines)
    gains = f"{_list_ends(accuracies)}, against {list_values(baselines)} with all reasoning"
    evidence = [
        Evidence(
            "On GSM8K, GRPO reaches the accuracy of SFT with all reasoning",
            "quickly, from p_long 0.05",
            f"{gains}; first within 0.05 at step {', '.join(steps)}",
            "from over 0.05 below it to within 0.05, in most seeds",
            most(curve[0] < baseline - 0.05 <= max(curve) for curve, baseline in pairs),
        ),
        Evidence(
            "It then goes on above it",
            "above",
            gains,
            "it ends over 0.02 above, in most seeds",
            most(curve[-1] > baseline + 0.02 for curve, baseline in pairs),
        ),
        Evidence(
            "Later answers resemble the long SFT traces",
            "by its examples",
            f"overlap {_list_ends([seed.overlap for seed in seeds])}",
            "the overlap rises by 0.05, in most seeds",
            most(curve.max() > curve[0] + 0.05 for curve in overlaps),
        ),
        _judge_departure("Still later ones can depart from their style", seeds),
    ]
    return _unless_not_run(evidence, seeds)


def _judge_math(seeds: list[MathRLCurves]) -> list[Evidence]:
    gain = Evidence(
        "On MATH, GRPO raises accuracy from SFT at p_long 0.01",
        "it rises",
        _list_ends(_grpo_curves(seeds)),
        "by 0.02, in most seeds",
        most(curve[-1] > curve[0] + 0.02 for curve in _grpo_curves(seeds)),
    )
    return _unless_not_run([gain, _judge_departure("On MATH, some answers depart from the SFT traces", seeds)], seeds)


def _unless_not_run(evidence: list[Evidence], seeds: list[MathRLCurves]) -> list[Evidence]:
    return evidence if seeds else [replace(item, measured=None, holds=None) for item in evidence]


def _first_step_near(run: RunCurves, baseline: float) -> str:
    """Return, as text, the first step at which greedy accuracy is at most 0.05 below `baseline`, or "none"."""
    points = zip(run.steps, run.curve(GREEDY), strict=True)
    return next((str(step) for step, accuracy in points if accuracy >= baseline - 0.05), "none")


def _judge_departure(claim: str, seeds: list[MathRLCurves]) -> Evidence:
    """Judge whether GRPO's last answers overlap less with the SFT traces than SFT's own, without just being short."""
    grpo, sft = list_values(seed.overlap[-1] for seed in seeds), list_values(seed.sft_overlap for seed in seeds)
    measured = f"overlap {grpo}, against {sft} after SFT with all reasoning"
    departs = most(
        seed.overlap[-1] < seed.sft_overlap - 0.05
        and seed.branches[-1].final(GREEDY, "length") > seed.full_sft.final(GREEDY, "length") / 2
        for seed in seeds
    )
    rule = "answers at least half as long as those overlap by 0.05 less, in most seeds"
    return Evidence(claim, "by its examples", measured, rule, departs)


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
            ends = {"all": [seed.full_sft for seed in seeds], "no": [seed.bare_sft for seed in seeds]}
            for share, sft in ends.items():
                levels = [[run.final(GREEDY, metric)] * 2 for run in sft]
                lines.append(median_line(f"SFT, {share} reasoning", [0, sequences[-1]], levels, guide=True))
            panels.append(Panel("Sequences", f"Greedy {metric}", lines))
        if seeds[0].overlap:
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
    rl_schedule="constant",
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
    version=2,
)
