"""The recipe `multiplication`: GRPO unlocks long multiplication only where pretraining has found the long solution."""

from dataclasses import dataclass
from typing import Literal

from phasetrace import GRPO, NTP, Accuracy, Multiplication, Scratch, train
from phasetrace.console import amount
from phasetrace.keys import GREEDY, SAMPLED
from phasetrace.recipes.framework.claim_rules import every, most, most_above
from phasetrace.recipes.framework.curves import RunCurves, list_values, read_curves
from phasetrace.recipes.framework.figures import LINES_CAPTION, runs_line
from phasetrace.recipes.framework.recipe import Evidence, Recipe
from phasetrace.recipes.framework.workspace import Workspace
from phasetrace.runs.claims import Figure, Panel
from phasetrace.settings import Count, Positive, ValidatedSettings

# The curves of a pretraining, and of GRPO from its end.
TwoStages = tuple[RunCurves, RunCurves]

# The two cases, with their shares of long demonstrations.
_P_LONG = {"learnable": 0.25, "too-hard": 0.1}


@dataclass(kw_only=True)
class MultiplicationSettings(ValidatedSettings):
    """The settings of `multiplication`, with laptop scale as the defaults.

    The learnable case has `digits` and `steps`, and the case that is too hard has `hard_digits` and `hard_steps`.
    """

    digits: Count = 3
    hard_digits: Count = 5
    architecture: Literal["gpt2", "mistral", "gpt_neox"] = "mistral"
    layers: Count = 3
    width: Count = 96
    mlp: Count = 256
    init_std: Positive = 0.05
    steps: Count = 4000
    hard_steps: Count = 1000
    batch_size: Count = 64
    learning_rate: Positive = 1.5e-3
    rl_steps: Count = 120
    rl_rate: Positive = 1e-4
    train_size: Count | None = None
    test_size: Count = 500


def describe(settings: MultiplicationSettings) -> list[str]:
    return [
        f"A {settings.architecture} model of {settings.layers} layers and width {settings.width} is pretrained in "
        f"batches of {settings.batch_size}: for {settings.steps:,} steps on {settings.digits} digits at p_long 0.25, "
        f"and for {settings.hard_steps:,} on {settings.hard_digits} at 0.1.",
        f"GRPO then takes {settings.rl_steps:,} steps of 16 × 4 samples, rewarded for the final number.",
    ]


def _train_both_stages(workspace: Workspace, settings: MultiplicationSettings, case: str, seed: int) -> TwoStages:
    digits = settings.digits if case == "learnable" else settings.hard_digits
    steps = settings.steps if case == "learnable" else settings.hard_steps
    task = Multiplication(digits=digits, train_size=settings.train_size, test_size=settings.test_size)
    layers, width, measures = settings.layers, settings.width, [Accuracy(task)]
    pretraining = train(
        Scratch(settings.architecture, layers=layers, width=width, mlp=settings.mlp, init_std=settings.init_std),
        NTP(task.demonstrations(p_long=_P_LONG[case]), batch_size=settings.batch_size),
        measures=measures,
        steps=steps,
        learning_rate=settings.learning_rate,
        warmup_steps=min(100, steps // 10),
        measure_at="linear:8",
        **workspace.train_options(case, "pretrain", seed=seed),
    )
    rl = train(
        pretraining.checkpoints()[-1],
        GRPO(task),
        measures=measures,
        steps=settings.rl_steps,
        learning_rate=settings.rl_rate,
        measure_at="linear:5",
        **workspace.train_options(case, "grpo", seed=seed),
    )
    return read_curves(pretraining), read_curves(rl)


def run(workspace: Workspace, settings: MultiplicationSettings) -> dict[str, list[TwoStages]]:
    return workspace.map_seeds(_train_both_stages, settings, _P_LONG)


def judge(runs: dict[str, list[TwoStages]], settings: MultiplicationSettings) -> list[Evidence]:
    before = [pretraining.final(GREEDY) for pretraining, _ in runs["learnable"]]
    sampled = {case: [pretraining.final(SAMPLED) for pretraining, _ in seeds] for case, seeds in runs.items()}
    after = {case: [rl.final(GREEDY) for _, rl in seeds] for case, seeds in runs.items()}
    pairs = [pair for case in runs for pair in zip(sampled[case], after[case], strict=True)]
    from_some = [end for start, end in pairs if start >= 0.05]
    from_none = [end for start, end in pairs if start < 0.005]
    only_amplifies = most_above(from_some, 0.5) and every(accuracy < 0.05 for accuracy in from_none)
    # A short training fails at any size, so only the paper's own can show that seven digits are too hard.
    has_seven_digits = settings.hard_digits == 7
    never_learns = every(start < 0.05 * _P_LONG["too-hard"] and end < 0.05 for start, end in pairs[len(before) :])
    return [
        Evidence(
            "Greedy decoding fails at multiplication after pretraining, and GRPO solves it",
            "on five digits, near 0, then near 1",
            f"on {settings.digits} digits, {list_values(before)}, then {list_values(after['learnable'])}",
            "from under 0.2 to over 0.9, in most seeds",
            most(start < 0.2 and end > 0.9 for start, end in zip(before, after["learnable"], strict=True)),
        ),
        Evidence(
            "On seven digits at p_long 0.1, pretraining finds no long solution, and RL does not succeed",
            "in none of three seeds",
            f"sampled {list_values(sampled['too-hard'])} after {amount(runs['too-hard'][0][0].sequences[-1])} "
            f"sequences; greedy {list_values(after['too-hard'])} after GRPO"
            if has_seven_digits
            else None,
            "under 5% of the long share, and under 0.05, in every seed",
            never_learns if has_seven_digits else None,
        ),
        Evidence(
            "RL can only amplify correct answers that the model already samples",
            "a necessary seed",
            f"greedy {list_values(from_some) or 'none'} from sampled accuracies of 0.05 or more; "
            f"{list_values(from_none) or 'none'} from under 0.005",
            "most of the former end over 0.5, and all of the latter under 0.05",
            only_amplifies if from_some and from_none else None,
        ),
    ]


def draw(runs: dict[str, list[TwoStages]], settings: MultiplicationSettings) -> list[Figure]:
    def panel(case: str, digits: int, metric: str) -> Panel:
        lines = [
            runs_line(f"{stage}, {variant}", [pair[index] for pair in runs[case]], variant, metric, guide=is_sampled)
            for index, stage in enumerate(("pretraining", "GRPO"))
            for variant, is_sampled in ((GREEDY, False), (SAMPLED, True))
        ]
        return Panel(f"Sequences: {digits} digits, p_long {_P_LONG[case]}", metric.capitalize(), lines)

    cases = [("learnable", settings.digits), ("too-hard", settings.hard_digits)]
    panels = [panel(case, digits, metric) for metric in ("accuracy", "length") for case, digits in cases]
    return [Figure("Multiplication", LINES_CAPTION, panels)]


_PAPER = MultiplicationSettings(
    digits=5,
    hard_digits=7,
    architecture="gpt2",
    layers=12,
    width=768,
    mlp=3072,
    init_std=0.02,
    steps=200_000,
    hard_steps=200_000,
    batch_size=256,
    learning_rate=1e-4,
    rl_steps=2000,
    rl_rate=3e-6,
    train_size=808_000,
    test_size=1000,
)
RECIPE = Recipe({"laptop": MultiplicationSettings(), "paper": _PAPER}, describe, run, judge, draw)
