"""SFT in which few answers show their reasoning, and then GRPO, against SFT in which all do."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal

import numpy as np

from phasetrace.errors import InputError
from phasetrace.measures.behaviour.accuracy import Accuracy
from phasetrace.ngram.building import build_index
from phasetrace.ngram.index import NgramIndex
from phasetrace.recipes.framework.claim_rules import most
from phasetrace.recipes.framework.curves import Results, each_of, lasts, line, over_sequences
from phasetrace.recipes.framework.recipe import Evidence, Recipe
from phasetrace.recipes.framework.workspace import Workspace
from phasetrace.recipes.rl.word_problems import word_problems
from phasetrace.runs.claims import Figure, Panel
from phasetrace.runs.run import Run
from phasetrace.settings import Count, Positive, Share, ValidatedSettings
from phasetrace.tasks.catalogue import load_task
from phasetrace.tasks.task import Task
from phasetrace.training.objectives.policy_gradient import GRPO
from phasetrace.training.objectives.supervised import SFT
from phasetrace.training.train import train

_OVERLAP_TOKENS = 4
_GENERATED: Literal["word-problems"] = "word-problems"


@dataclass(kw_only=True)
class Settings(ValidatedSettings):
    """`tasks`, `models` and `p_long` go together, place by place. GRPO starts at each of `starts`, as shares of SFT."""

    tasks: Sequence[Literal["gsm8k", "math", "word-problems"]]
    models: Sequence[str]
    p_long: Sequence[Share]
    sft_steps: Count
    batch_size: Count
    sft_rate: Positive
    starts: Sequence[Share]
    rl_steps: Count
    prompts: Count
    group_size: Count
    rl_rate: Positive
    lora: bool
    test_size: Count
    max_new_tokens: Count

    def __post_init__(self) -> None:
        super().__post_init__()
        if not (len(self.tasks) == len(self.models) == len(self.p_long) > 0 and self.starts):
            raise InputError("tasks, models and p_long go together, so give as many of each; and at least one start.")


@dataclass(frozen=True)
class Experiment:
    """`overlap` is of the last branch at each measured step, and `sft_overlap` of SFT with all reasoning."""

    rare: Results
    full: Results
    branches: list[Results]
    overlap: list[float]
    sft_overlap: float


def describe(s: Settings) -> list[str]:
    cases = "; ".join(
        f"{model} on {task} at p_long {share}" for task, model, share in zip(s.tasks, s.models, s.p_long, strict=True)
    )
    return [
        f"{cases}. SFT takes {s.sft_steps:,} steps of {s.batch_size}{', with LoRA' * s.lora}, at that share and at 1.",
        f"GRPO takes {s.rl_steps:,} steps of {s.prompts} × {s.group_size} samples. Accuracy is greedy, on up to "
        f"{s.test_size:,} problems.",
        f"Overlap is the share of the answers' {_OVERLAP_TOKENS}-grams of tokens that are in the long traces of that "
        "SFT.",
    ]


def task_named(lab: Workspace, s: Settings, name: str, model: str) -> Task:
    if name == _GENERATED:
        rows = word_problems(s.test_size + 2000, changes=2)
        return load_task("math-answer", rows[: s.test_size], train=rows[s.test_size :])
    chat = "instruct" in model.lower()
    return load_task(name, lab.data[name], train=lab.data[f"{name}-train"], limit=s.test_size, chat=chat)


def trainings(
    lab: Workspace, s: Settings, name: str, model: str, p_long: float, seed: int, with_rl: bool
) -> list[Path]:
    """The runs of SFT, and then of GRPO from each start."""
    task = task_named(lab, s, name, model)
    watch = [Accuracy(task, temperatures=[0], max_new_tokens=s.max_new_tokens)]
    common: dict[str, Any] = {"measures": watch, "seed": seed, "device": lab.device}
    starts = sorted({round(share * s.sft_steps) for share in s.starts})
    sft = train(
        model,
        SFT(task.demonstrations(p_long=p_long), batch_size=s.batch_size),
        steps=s.sft_steps,
        learning_rate=s.sft_rate,
        lora=s.lora,
        save_at=starts,
        measure_at=starts,
        out=lab.out(name, "sft", p_long, "seed", seed),
        **common,
    )
    branches = [
        train(
            start,
            GRPO(task, prompts=s.prompts, group_size=s.group_size, max_new_tokens=s.max_new_tokens, track_kl=False),
            steps=s.rl_steps,
            learning_rate=s.rl_rate,
            save_at="linear:2",
            measure_at="linear:4",
            out=lab.out(name, "grpo", start.step, "seed", seed),
            **common,
        )
        for start in sft.checkpoints()
        if with_rl and start.step in starts
    ]
    return [one.path for one in (sft, *branches)]


def experiments(lab: Workspace, s: Settings, name: str, model: str, p_long: float) -> list[Experiment]:
    cases = [(s, name, model, share, seed, rl) for share, rl in ((p_long, True), (1.0, False)) for seed in lab.seeds]
    # Two models of the paper's size would not fit side by side.
    found = replace(lab, workers=min(lab.workers, 2 if name == _GENERATED else 1)).each(trainings, cases)
    task = task_named(lab, s, name, model)
    return [
        experiment(lab, s, task, p_long, seed, *map(Run.open, [*full, *rare]))
        for seed, rare, full in zip(lab.seeds, found, found[len(lab.seeds) :], strict=False)
    ]


def experiment(lab: Workspace, s: Settings, task: Task, p_long: float, seed: int, *runs: Run) -> Experiment:
    full, rare, *branches = runs
    shown = (0, s.sft_steps * s.batch_size, seed)
    pairs = zip(task.training_problems(*shown), task.demonstrations(p_long).examples(*shown), strict=True)
    traces = [
        {"text": f" {problem.long}"} for problem, example in pairs if problem.long and problem.long in example.text()
    ]
    index = build_index(traces, rare.path, lab.out(rare.path.name, "traces"), memory="2GB") if traces else None
    results = list(map(Results.of, [rare, full, *branches]))
    return Experiment(results[0], results[1], results[2:], overlaps(branches[-1], index), overlaps(full, index)[-1])


def overlaps(trained: Run, index: NgramIndex | None) -> list[float]:
    found = []
    for address in dict.fromkeys(row["checkpoint"] for row in trained.rows() if row["measure"] == "accuracy"):
        texts = [" " + one["completion"].lstrip() for one in trained.samples(address)]
        answers = index.encode(texts) if index else []
        ngrams = [ids[at : at + _OVERLAP_TOKENS] for ids in answers for at in range(len(ids) - _OVERLAP_TOKENS + 1)]
        found.append(float(np.mean(index.counts(ngrams) > 0)) if index and ngrams else math.nan)
    return found


def run(lab: Workspace, s: Settings) -> dict[str, list[Experiment]]:
    cases = zip(s.tasks, s.models, s.p_long, strict=True)
    return {case[0]: experiments(lab, s, *case) for case in cases}


def judge(found: dict[str, list[Experiment]], s: Settings) -> list[Evidence]:
    first = next(iter(found.values()))
    curves, lengths = ([one.branches[-1].curve("greedy", metric) for one in first] for metric in ("accuracy", "length"))
    baselines = lasts([one.full for one in first], "greedy")
    gains = f"{_ends(curves)}, against {each_of(baselines)} with all reasoning"
    pairs, harder = list(zip(curves, baselines, strict=True)), found.get("math", [])
    on_math = [one.branches[-1].curve("greedy") for one in harder]
    reached = [
        next((str(step) for step, one in zip(first[0].branches[-1].steps, c, strict=True) if one >= b - 0.05), "none")
        for c, b in pairs
    ]
    return [
        Evidence(
            "On GSM8K, GRPO reaches the accuracy of SFT with all reasoning",
            "quickly, from p_long 0.05",
            f"{gains}; first within 0.05 at step {', '.join(reached)}",
            "from over 0.05 below it to within 0.05, in most seeds",
            most(c[0] < b - 0.05 <= max(c) for c, b in pairs),
            large=True,
        ),
        Evidence(
            "It then goes on above it",
            "above",
            gains,
            "it ends over 0.02 above, in most seeds",
            most(c[-1] > b + 0.02 for c, b in pairs),
            large=True,
        ),
        Evidence(
            "Answers grow longer as they improve",
            "brief and often wrong at first",
            f"length {_ends(lengths)}",
            "length doubles and accuracy rises by 0.05, in most seeds",
            most(n[-1] > 2 * n[0] and c[-1] > c[0] + 0.05 for n, c in zip(lengths, curves, strict=True)),
            large=True,
        ),
        Evidence(
            "Later answers resemble the long SFT traces",
            "by its examples",
            f"overlap {_ends([one.overlap for one in first])}",
            "the overlap rises by 0.05, in most seeds",
            most(curve.max() > curve[0] + 0.05 for curve in np.nan_to_num([one.overlap for one in first])),
            large=True,
        ),
        _departing("Still later ones can depart from their style", first),
        Evidence(
            "On MATH, GRPO raises accuracy from SFT at p_long 0.01",
            "it rises",
            _ends(on_math) or None,
            "by 0.02, in most seeds",
            most(c[-1] > c[0] + 0.02 for c in on_math) if harder else None,
            large=True,
        ),
        _departing("On MATH, some answers depart from the SFT traces", harder),
    ]


def _departing(claim: str, seeds: list[Experiment]) -> Evidence:
    ends, sft = [one.overlap[-1] for one in seeds], [one.sft_overlap for one in seeds]
    measured = f"overlap {each_of(ends)}, against {each_of(sft)} after SFT with all reasoning" if seeds else None
    lengths = [(one.branches[-1].last("greedy", "length"), one.full.last("greedy", "length")) for one in seeds]
    departs = [a < b - 0.05 and own > full / 2 for a, b, (own, full) in zip(ends, sft, lengths, strict=True)]
    rule = "answers at least half as long as those overlap by 0.05 less, in most seeds"
    return Evidence(claim, "by its examples", measured, rule, most(departs) if seeds else None, large=True)


def _ends(curves: Sequence[Sequence[float]]) -> str:
    return "; ".join(f"{each_of(curve[:1])} to {each_of(curve[-1:])}" for curve in curves)


def draw(found: dict[str, list[Experiment]], s: Settings) -> list[Figure]:
    figures = []
    for name, seeds in found.items():
        seen, panels = seeds[0].branches[-1].seen, []
        for metric in ("accuracy", "length"):
            lines = [over_sequences("SFT, rare reasoning", [one.rare for one in seeds], "greedy", metric, dots=True)]
            lines += [
                over_sequences("GRPO", own, "greedy", metric)
                for own in zip(*(one.branches for one in seeds), strict=True)
            ]
            levels = [[one.full.last("greedy", metric)] * 2 for one in seeds]
            panels.append(
                Panel(
                    "Sequences",
                    f"Greedy {metric}",
                    [*lines, line("SFT, all reasoning", [0, seen[-1]], levels, guide=True)],
                )
            )
        level = line("SFT, all reasoning", [seen[0], seen[-1]], [[one.sft_overlap] * 2 for one in seeds], guide=True)
        panels.append(
            Panel(
                "Sequences", "Overlap with the SFT traces", [line("GRPO", seen, [one.overlap for one in seeds]), level]
            )
        )
        figures.append(
            Figure(f"SFT and GRPO on {name}", "With several seeds, lines are medians and bands span them.", panels)
        )
    return figures


RECIPE = Recipe(
    {
        "laptop": Settings(
            tasks=(_GENERATED,),
            models=("HuggingFaceTB/SmolLM2-135M",),
            p_long=(0.25,),
            sft_steps=40,
            batch_size=16,
            sft_rate=2e-3,
            starts=(1.0,),
            rl_steps=24,
            prompts=6,
            group_size=8,
            rl_rate=4e-4,
            lora=True,
            test_size=100,
            max_new_tokens=30,
        ),
        "paper": Settings(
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
        ),
    },
    describe,
    run,
    judge,
    draw,
    data=lambda s: [name + part for name in s.tasks if name != _GENERATED for part in ("", "-train")],
    downloads=lambda s: [(model, None) for model in s.models],
)
