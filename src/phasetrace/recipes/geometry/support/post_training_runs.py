"""The settings of the recipe `post-training`, and the trainings and sweeps that it runs."""

from dataclasses import dataclass
from typing import Any

from phasetrace import DPO, GRPO, SFT, Accuracy, Examples, Geometry, Judge, Loss, WinRate, load_task, trace, train
from phasetrace.checkpoints.series import checkpoints
from phasetrace.data.sources import records_of
from phasetrace.data.training_rows import COLUMNS
from phasetrace.errors import InputError
from phasetrace.recipes.framework.curves import RunCurves, read_curves
from phasetrace.recipes.framework.workspace import Workspace
from phasetrace.recipes.rl.support.word_problems import word_problems
from phasetrace.runs.records import Checkpoint
from phasetrace.runs.run import Run
from phasetrace.settings import Count, Positive, ValidatedSettings
from phasetrace.tasks.task import Task

# Enough for an answer to a word problem, which is a bare number.
_NUMBER_TOKENS = 5


@dataclass(kw_only=True)
class PostTrainingSettings(ValidatedSettings):
    """The settings of `post-training`, with laptop scale as the defaults.

    `published` names a released chain of SFT, DPO and RL checkpoints. Without one, DPO and RL are trained here, from
    our own SFT. `judged` is the number of prompts for the win rate. With no `sft_steps`, SFT takes two epochs.
    """

    model: str = "HuggingFaceTB/SmolLM2-135M"
    published: str | None = None
    judge: str = "HuggingFaceTB/SmolLM2-135M-Instruct"
    lora: bool = True
    rows: Count = 800
    held_out: Count = 48
    max_tokens: Count = 128
    sft_steps: Count | None = 32
    batch_size: Count = 8
    sft_rate: Positive = 1e-3
    judged: Count = 24
    answer_tokens: Count = 32
    probe_texts: Count = 600
    probe_tokens: Count = 16
    problems: Count = 32
    samples: Count = 64
    small_k: Count = 1
    large_k: Count = 32
    rl_checkpoints: Count = 2
    dpo_steps: Count = 20
    rl_steps: Count = 20

    def __post_init__(self) -> None:
        super().__post_init__()
        if not self.small_k < self.large_k <= self.samples:
            raise InputError("small_k must be less than large_k, and large_k no more than samples.")


@dataclass(frozen=True)
class ChainCurves:
    """What was measured along one chain of checkpoints, from a base model through SFT, DPO and RL.

    Attributes:
        geometry: RankMe and alpha at every checkpoint of the chain.
        stages: The stage that each of those checkpoints belongs to.
        pass_at_k: pass@k at the end of DPO, halfway through RL, and at the end of RL.
    """

    geometry: RunCurves
    stages: list[str]
    pass_at_k: RunCurves


def train_sft(workspace: Workspace, settings: PostTrainingSettings, seed: int) -> tuple[Run, RunCurves]:
    """Fine-tune on Anthropic-HH, measuring the loss on it and on Alpaca's instructions.

    Returns that run, and its win rate against the same model fine-tuned on Alpaca's instructions.
    """
    hh, hh_test = Examples(workspace.data["hh"], limit=settings.rows).split(settings.held_out)
    records = records_of(workspace.data["alpaca"], list(COLUMNS), settings.rows, None, "training")
    rows = [record.value for record in records]
    alpaca, alpaca_test = rows[settings.held_out :], rows[: settings.held_out]

    def fine_tune(name: str, data: Any, **options: Any) -> Run:
        objective = SFT(data, batch_size=settings.batch_size, max_tokens=settings.max_tokens)
        options |= {"steps": settings.sft_steps} if settings.sft_steps else {"epochs": 2}
        options |= workspace.train_options(name, seed=seed)
        return train(settings.model, objective, learning_rate=settings.sft_rate, lora=settings.lora, **options)

    test_sets = {"loss-id": hh_test, "loss-ood": alpaca_test}
    losses = [Loss(data, max_tokens=settings.max_tokens, name=name) for name, data in test_sets.items()]
    baseline = fine_tune("sft-alpaca", alpaca, save_at=[]).checkpoints()[-1]
    sft = fine_tune("sft-hh", hh, measures=losses, save_at="linear:4", measure_at="linear:4")
    judge, saved = Judge(settings.judge, device=workspace.device), sft.checkpoints()
    wins = WinRate(baseline, judge, prompts=alpaca_test, limit=settings.judged, max_new_tokens=settings.answer_tokens)
    return sft, read_curves(trace([saved[1], saved[-1]], wins, **workspace.trace_options("win-rate", "seed", seed)))


def measure_published_chain(workspace: Workspace, settings: PostTrainingSettings) -> ChainCurves:
    """Measure the released chain of checkpoints that the settings name, with pass@k on AMC-23."""
    task = load_task("amc23", workspace.data["amc23"], limit=settings.problems, chat=True)
    series = checkpoints(settings.published or "")
    before_rl = [checkpoint for checkpoint in series if checkpoint.step is None]
    rl = checkpoints(
        [checkpoint for checkpoint in series if checkpoint.step is not None], count=settings.rl_checkpoints
    )
    return _measure_chain(workspace, settings, before_rl + rl, task, "published")


def train_chain(workspace: Workspace, settings: PostTrainingSettings, sft: Run, seed: int) -> ChainCurves:
    """Continue an SFT run with DPO on Anthropic-HH and GRPO on word problems, and measure the whole chain."""
    pairs, _ = Examples(workspace.data["hh"], limit=settings.rows).split(settings.held_out)
    rows = word_problems(settings.problems + 200, changes=1, worked=False)
    test_rows, train_rows = rows[: settings.problems], rows[settings.problems :]
    task = load_task("short-answer", test_rows, train=train_rows, shots=1, stop=["\n", "."])

    def train_stage(name: str, parent: Run, objective: Any, steps: int) -> Run:
        options: dict[str, Any] = workspace.train_options(name, seed=seed) | {"learning_rate": settings.sft_rate / 4}
        # It inherits no measures, since the chain is measured afterwards, on its own probe and task.
        return train(parent.checkpoints()[-1], objective, steps=steps, save_at="linear:2", inherit=False, **options)

    preferences = DPO(pairs, batch_size=max(1, settings.batch_size // 2), max_tokens=settings.max_tokens)
    dpo = train_stage("dpo", sft, preferences, settings.dpo_steps)
    grpo = GRPO(task, prompts=8, group_size=8, max_new_tokens=_NUMBER_TOKENS, track_kl=False)
    rl = train_stage("rl", dpo, grpo, settings.rl_steps)
    base = Checkpoint(sft.checkpoints()[0].source, stage="base")
    series = [base, *sft.checkpoints()[2::2], *dpo.checkpoints()[1:], *rl.checkpoints()[1:]]
    return _measure_chain(workspace, settings, series, task, f"seed-{seed}")


def _measure_chain(
    workspace: Workspace, settings: PostTrainingSettings, series: list[Checkpoint], task: Task, label: str
) -> ChainCurves:
    """Measure geometry at every checkpoint of `series`, and pass@k before, halfway through and after its last stage."""
    probe = Geometry(workspace.data["probe"], limit=settings.probe_texts, max_tokens=settings.probe_tokens)
    geometry = trace(series, probe, **workspace.trace_options("geometry", label))
    rl = [checkpoint for checkpoint in series if checkpoint.stage == series[-1].stage]
    halfway = min(rl, key=lambda checkpoint: abs((checkpoint.step or 0) - (rl[-1].step or 0) / 2))
    max_new_tokens = None if settings.published else _NUMBER_TOKENS
    accuracy = Accuracy(task, temperatures=[1], samples=settings.samples, max_new_tokens=max_new_tokens)
    sampled = trace([series[-len(rl) - 1], halfway, rl[-1]], accuracy, **workspace.trace_options("pass-at-k", label))
    return ChainCurves(read_curves(geometry), [checkpoint.stage or "" for checkpoint in series], read_curves(sampled))
