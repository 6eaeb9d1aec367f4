"""GRPO unlocks long multiplication where pretraining has found the long solution, and does nothing where it has not."""

from dataclasses import dataclass
from typing import Literal

from phasetrace.console import amount
from phasetrace.measures.behaviour.accuracy import Accuracy
from phasetrace.models.from_scratch import Scratch
from phasetrace.recipes.framework.claim_rules import every, most
from phasetrace.recipes.framework.curves import Results, each_of, lasts, over_sequences
from phasetrace.recipes.framework.recipe import Evidence, Recipe
from phasetrace.recipes.framework.workspace import Workspace
from phasetrace.runs.claims import Figure, Panel
from phasetrace.settings import Count, Positive, ValidatedSettings
from phasetrace.tasks.builtin.multiplication import Multiplication
from phasetrace.training.objectives.policy_gradient import GRPO
from phasetrace.training.objectives.supervised import NTP
from phasetrace.training.train import train

# By case, and then by stage.
Runs = dict[str, tuple[list[Results], list[Results]]]

_P_LONG = {"learnable": 0.25, "too-hard": 0.1}


@dataclass(kw_only=True)
class Settings(ValidatedSettings):
    digits: Count
    hard_digits: Count
    architecture: Literal["gpt2", "mistral", "gpt_neox"]
    layers: Count
    width: Count
    mlp: Count
    init_std: Positive
    steps: Count
    hard_steps: Count
    batch_size: Count
    learning_rate: Positive
    rl_steps: Count
    rl_rate: Positive
    train_size: Count | None = None
    test_size: Count = 500


def describe(s: Settings) -> list[str]:
    return [
        f"A {s.architecture} model of {s.layers} layers and width {s.width} is pretrained in batches of "
        f"{s.batch_size}: for {s.steps:,} steps on {s.digits} digits at p_long 0.25, and for {s.hard_steps:,} on "
        f"{s.hard_digits} at 0.1.",
        f"GRPO then takes {s.rl_steps:,} steps of 16 × 4 samples, rewarded for the final number.",
    ]


def both_stages(lab: Workspace, s: Settings, case: str, seed: int) -> tuple[Results, Results]:
    digits, steps = (s.digits, s.steps) if case == "learnable" else (s.hard_digits, s.hard_steps)
    task = Multiplication(digits=digits, train_size=s.train_size, test_size=s.test_size)
    watch = [Accuracy(task)]
    pretrained = train(
        Scratch(s.architecture, layers=s.layers, width=s.width, mlp=s.mlp, init_std=s.init_std),
        NTP(task.demonstrations(p_long=_P_LONG[case]), batch_size=s.batch_size),
        measures=watch,
        steps=steps,
        learning_rate=s.learning_rate,
        warmup_steps=min(100, steps // 10),
        measure_at="linear:8",
        seed=seed,
        device=lab.device,
        out=lab.out(case, "pretrain", "seed", seed),
    )
    amplified = train(
        pretrained.checkpoints()[-1],
        GRPO(task),
        measures=watch,
        steps=s.rl_steps,
        learning_rate=s.rl_rate,
        measure_at="linear:5",
        seed=seed,
        device=lab.device,
        out=lab.out(case, "grpo", "seed", seed),
    )
    return Results.of(pretrained), Results.of(amplified)


def run(lab: Workspace, s: Settings) -> Runs:
    cases = [(s, case, seed) for case in _P_LONG for seed in lab.seeds]
    found = list(zip(cases, lab.each(both_stages, cases), strict=True))
    own = {name: [stages for (_, case, _), stages in found if case == name] for name in _P_LONG}
    return {name: ([one[0] for one in stages], [one[1] for one in stages]) for name, stages in own.items()}


def judge(runs: Runs, s: Settings) -> list[Evidence]:
    before, after = ({case: lasts(stages[at], "greedy") for case, stages in runs.items()} for at in (0, 1))
    sampled = {case: lasts(stages[0], "sampled") for case, stages in runs.items()}
    pairs = [pair for case in runs for pair in zip(sampled[case], after[case], strict=True)]
    seeded, barren = [end for start, end in pairs if start >= 0.05], [end for start, end in pairs if start < 0.005]
    return [
        Evidence(
            "On five digits, greedy decoding fails after pretraining, and GRPO solves the task",
            "near 0, then near 1",
            f"on {s.digits} digits, {each_of(before['learnable'])}, then {each_of(after['learnable'])}",
            "from under 0.2 to over 0.9, in most seeds",
            most(a < 0.2 and b > 0.9 for a, b in zip(before["learnable"], after["learnable"], strict=True)),
            large=True,
        ),
        Evidence(
            "On seven digits at p_long 0.1, pretraining finds no long solution, and RL does not succeed",
            "in none of three seeds",
            f"on {s.hard_digits} digits, sampled {each_of(sampled['too-hard'])} after "
            f"{amount(runs['too-hard'][0][0].seen[-1])} sequences; greedy {each_of(after['too-hard'])} after GRPO",
            "under 5% of the long share, and under 0.05, in every seed",
            every(one < 0.05 * _P_LONG["too-hard"] for one in sampled["too-hard"])
            and every(one < 0.05 for one in after["too-hard"]),
            large=True,
        ),
        Evidence(
            "RL can only amplify correct answers that the model already samples",
            "a necessary seed",
            f"greedy {each_of(seeded) or 'none'} from sampled accuracies of 0.05 or more; {each_of(barren) or 'none'} "
            "from under 0.005",
            "most of the former end over 0.5, and all of the latter under 0.05",
            most(one > 0.5 for one in seeded) and every(one < 0.05 for one in barren) if seeded and barren else None,
            large=True,
        ),
    ]


def draw(runs: Runs, s: Settings) -> list[Figure]:
    def panel(case: str, digits: int, metric: str) -> Panel:
        stages = dict(zip(("pretraining", "GRPO"), runs[case], strict=True))
        lines = [
            over_sequences(f"{stage}, {way}", own, way, metric, guide=way == "sampled")
            for stage, own in stages.items()
            for way in ("greedy", "sampled")
        ]
        return Panel(f"Sequences: {digits} digits, p_long {_P_LONG[case]}", metric.capitalize(), lines)

    panels = [
        panel(*case, metric)
        for metric in ("accuracy", "length")
        for case in zip(runs, (s.digits, s.hard_digits), strict=True)
    ]
    return [Figure("Multiplication", "Lines are medians over seeds, and bands span them.", panels)]


RECIPE = Recipe(
    {
        "laptop": Settings(
            digits=3,
            hard_digits=5,
            architecture="mistral",
            layers=3,
            width=96,
            mlp=256,
            init_std=0.05,
            steps=4000,
            hard_steps=1000,
            batch_size=64,
            learning_rate=1.5e-3,
            rl_steps=120,
            rl_rate=1e-4,
        ),
        "paper": Settings(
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
        ),
    },
    describe,
    run,
    judge,
    draw,
)
