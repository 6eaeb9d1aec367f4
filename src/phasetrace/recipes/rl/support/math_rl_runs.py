"""The settings of the recipe `math-rl`, its trainings, and the overlap of answers with the traces that SFT showed."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated, Literal

import numpy as np
from pydantic import Field

from phasetrace import (
    GRPO,
    SFT,
    Accuracy,
    Forecast,
    NgramIndex,
    Run,
    Task,
    build_index,
    load_task,
    readiness,
    trace,
    train,
)
from phasetrace.errors import InputError
from phasetrace.recipes.framework.curves import RunCurves, read_curves
from phasetrace.recipes.framework.workspace import Workspace
from phasetrace.recipes.rl.support.word_problems import word_problems
from phasetrace.settings import Count, Positive, Share, ValidatedSettings
from phasetrace.training.lr_schedules import Schedule

# Overlap counts n-grams of this many tokens.
OVERLAP_TOKENS = 4
# The one task that is generated here, and so reads no data.
GENERATED_TASK: Literal["word-problems"] = "word-problems"


@dataclass(kw_only=True)
class MathRLSettings(ValidatedSettings):
    """The settings of `math-rl`, with laptop scale as the defaults.

    `tasks`, `models` and `p_long` are parallel lists, with one entry for each experiment. GRPO starts from each of
    `starts`, which are shares of SFT's steps.
    """

    tasks: Sequence[Literal["gsm8k", "math", "word-problems"]] = (GENERATED_TASK,)
    models: Sequence[str] = ("HuggingFaceTB/SmolLM2-135M",)
    p_long: Sequence[Share] = (0.25,)
    sft_steps: Count = 40
    batch_size: Count = 16
    sft_rate: Positive = 2e-3
    starts: Sequence[Share] = (1.0,)
    rl_steps: Count = 16
    prompts: Count = 6
    group_size: Count = 8
    rl_rate: Positive = 3e-4
    # Once answers are long, more steps at the full rate only spoil the model's arithmetic.
    rl_schedule: Schedule = "linear"
    lora: bool = True
    test_size: Count = 100
    forecast_samples: Annotated[int, Field(ge=4)] = 8
    max_new_tokens: Count = 42

    def __post_init__(self) -> None:
        super().__post_init__()
        if not all(0 < share < 1 for share in self.p_long):
            raise InputError("p_long must lie between 0 and 1, since SFT with both of those is run beside it.")
        if not (len(self.tasks) == len(self.models) == len(self.p_long) > 0 and self.starts):
            raise InputError("tasks, models and p_long go together, so give as many of each; and at least one start.")


@dataclass(frozen=True)
class MathRLCurves:
    """What was measured on one task with one seed.

    Attributes:
        rare_sft: SFT in which few demonstrations show their reasoning.
        full_sft: SFT in which all do.
        bare_sft: SFT in which none does.
        forecast: The forecast's verdict on the end of `rare_sft`, before any RL.
        branches: GRPO from each starting point in `rare_sft`.
        overlap: At each measured step of the last branch, the share of its answers' n-grams that are in the long
            demonstrations of `rare_sft`. It is empty for generated problems, whose traces all have one style.
        sft_overlap: The same share at the end of `full_sft`.
    """

    rare_sft: RunCurves
    full_sft: RunCurves
    bare_sft: RunCurves
    forecast: str
    branches: list[RunCurves]
    overlap: Sequence[float] = ()
    sft_overlap: float = math.nan


def run_task(
    workspace: Workspace, settings: MathRLSettings, name: str, model: str, p_long: float
) -> list[MathRLCurves]:
    """Train `model` on the task `name` by SFT and GRPO, and by SFT with all reasoning and none, for each seed."""
    # Two models of the paper's size would not fit side by side.
    workspace = replace(workspace, workers=min(workspace.workers, 2 if name == GENERATED_TASK else 1))
    cases = [(name, model, p_long, True), (name, model, 1.0, False), (name, model, 0.0, False)]
    paths, task, results = (
        workspace.map_seeds(_train, settings, cases),
        _load_task(workspace, settings, name, model),
        [],
    )
    for seed, *seeds_paths in zip(workspace.seeds, *paths.values(), strict=True):
        (rare, forecast, *branches), (full,), (bare,) = (map(Run.open, runs) for runs in seeds_paths)
        sft = (read_curves(rare), read_curves(full), read_curves(bare))
        curves = MathRLCurves(*sft, readiness(forecast)[0].verdict, list(map(read_curves, branches)))
        if name != GENERATED_TASK:
            traces = _long_traces(task, p_long, settings.sft_steps * settings.batch_size, seed)
            out = workspace.out(rare.path.name, "traces")
            index = build_index(traces, rare.path, out, memory="2GB") if traces else None
            curves = replace(curves, overlap=_overlaps(branches[-1], index), sft_overlap=_overlaps(full, index)[-1])
        results.append(curves)
    return results


def _load_task(workspace: Workspace, settings: MathRLSettings, name: str, model: str) -> Task:
    if name == GENERATED_TASK:
        rows = word_problems(settings.test_size + 2000, changes=3)
        return load_task("math-answer", rows[: settings.test_size], train=rows[settings.test_size :])
    data, chat = workspace.data, "instruct" in model.lower()
    return load_task(name, data[name], train=data[f"{name}-train"], limit=settings.test_size, chat=chat)


def _train(workspace: Workspace, settings: MathRLSettings, case: tuple[str, str, float, bool], seed: int) -> list[Path]:
    """Run SFT and then, if the case asks for RL, a forecast and GRPO from each start. Return the runs' folders."""
    name, model, p_long, with_rl = case
    task, max_new_tokens = _load_task(workspace, settings, name, model), settings.max_new_tokens
    measures = [Accuracy(task, temperatures=[0], max_new_tokens=max_new_tokens)]
    starts = sorted({round(share * settings.sft_steps) for share in settings.starts})
    sft = train(
        model,
        SFT(task.demonstrations(p_long=p_long), batch_size=settings.batch_size),
        measures=measures,
        steps=settings.sft_steps,
        learning_rate=settings.sft_rate,
        lora=settings.lora,
        save_at=starts,
        measure_at=starts,
        **workspace.train_options(name, "sft", p_long, seed=seed),
    )
    if not with_rl:
        return [sft.path]
    measure = Forecast(task, samples=settings.forecast_samples, max_new_tokens=max_new_tokens)
    forecast = trace(sft.checkpoints()[-1], measure, **workspace.trace_options(sft.path.name, "forecast"))
    prompts, group_size = settings.prompts, settings.group_size
    branches = [
        train(
            start,
            GRPO(task, prompts=prompts, group_size=group_size, max_new_tokens=max_new_tokens, track_kl=False),
            measures=measures,
            steps=settings.rl_steps,
            learning_rate=settings.rl_rate,
            schedule=settings.rl_schedule,
            save_at="linear:2",
            measure_at="linear:4",
            **workspace.train_options(name, "grpo", start.step, seed=seed),
        )
        for start in sft.checkpoints()
        if start.step in starts
    ]
    return [run.path for run in (sft, forecast, *branches)]


def _long_traces(task: Task, p_long: float, count: int, seed: int) -> list[dict[str, str]]:
    """Return the long demonstrations among the first `count` that SFT trained on, as rows to index."""
    examples = task.demonstrations(p_long).examples(0, count, seed)
    pairs = zip(task.training_problems(0, count, seed), examples, strict=True)
    return [{"text": f" {problem.long}"} for problem, shown in pairs if problem.long and problem.long in shown.text()]


def _overlaps(run: Run, index: NgramIndex | None) -> list[float]:
    """Return, for each measured checkpoint, the share of its answers' n-grams that are in the index, or NaN."""
    shares = []
    for address in dict.fromkeys(row["checkpoint"] for row in run.rows() if row["measure"] == "accuracy"):
        texts = [" " + sample["completion"].lstrip() for sample in run.samples(address)]
        answers, n = index.encode(texts) if index else [], OVERLAP_TOKENS
        ngrams = [ids[start : start + n] for ids in answers for start in range(len(ids) - n + 1)]
        shares.append(float(np.mean(index.counts(ngrams) > 0)) if index and ngrams else math.nan)
    return shares
