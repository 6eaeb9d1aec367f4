"""The small transformer that the parity recipes share: its settings, its pretraining, and branches from it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from phasetrace import NTP, Accuracy, Parity, Run, Scratch, train
from phasetrace.keys import GREEDY
from phasetrace.recipes.framework.curves import RunCurves, read_curves
from phasetrace.recipes.framework.workspace import Workspace
from phasetrace.settings import Count, Positive, ValidatedSettings

# Greedy accuracy above SOLVED counts as solving the task, and within CHANCE_MARGIN of 1/2 as guessing.
SOLVED, CHANCE_MARGIN = 0.9, 0.06
# The slides give the numbers of iterations and sequences, but not the model's size, which is ours.
PAPER_SIZE: dict[str, Any] = {"layers": 4, "width": 128, "steps": 50_000, "batch_size": 200, "rl_steps": 2000}


@dataclass(kw_only=True)
class ParityModelSettings(ValidatedSettings):
    """The settings that every parity recipe has: the sizes of the task, the model, its pretraining and its RL."""

    bits: Count
    layers: Count = 2
    width: Count = 64
    steps: Count = 900
    batch_size: Count = 64
    learning_rate: Positive = 1e-3
    rl_steps: Count = 100
    rl_rate: Positive = 1e-4
    test_size: Count = 1000

    @property
    def task(self) -> Parity:
        return Parity(bits=self.bits, test_size=self.test_size)

    def describe_pretraining(self) -> str:
        """Return the words with which each parity recipe's description begins."""
        model = f"A GPT-2 of {self.layers} layers and width {self.width} on {self.bits} bits"
        return f"{model} is pretrained for {self.steps:,} steps"


def learns_parity(run: RunCurves) -> bool:
    """Return whether a run ends by solving parity greedily, having started from a checkpoint that could not."""
    return run.curve(GREEDY)[0] < 0.75 and run.final(GREEDY) > SOLVED


def pretrain(
    workspace: Workspace,
    settings: ParityModelSettings,
    seed: int,
    name: str,
    *,
    save_at: Sequence[int] = (),
    points: int = 1,
    **shares: Any,
) -> Run:
    """Pretrain the model from scratch, in the run called `name`.

    Accuracy is measured at `points` evenly spaced steps from 0 on, at each of `save_at`, and at the end. `shares` are
    the keywords of `Task.demonstrations`, such as `p_long`.
    """
    task = settings.task
    return train(
        Scratch("gpt2", layers=settings.layers, width=settings.width, init_std=0.8 / settings.width**0.5),
        NTP(task.demonstrations(**shares), batch_size=settings.batch_size),
        measures=[Accuracy(task, samples=2 if points == 1 else 1)],
        steps=settings.steps,
        learning_rate=settings.learning_rate,
        warmup_steps=min(50, settings.steps // 10),
        save_at=save_at,
        measure_at=sorted({*save_at, *(settings.steps * point // points for point in range(points))}),
        **workspace.train_options(name, seed=seed),
    )


def train_branch(
    workspace: Workspace,
    settings: ParityModelSettings,
    parent: Run,
    seed: int,
    name: str,
    objective: Any,
    *,
    step: int | None = None,
    points: int = 5,
) -> RunCurves:
    """Continue from the parent's checkpoint at `step`, or its last. Return greedy accuracy at `points` steps."""
    run = train(
        [checkpoint for checkpoint in parent.checkpoints() if step in (None, checkpoint.step)][-1],
        objective,
        measures=[Accuracy(settings.task, temperatures=[0])],
        steps=settings.rl_steps,
        learning_rate=settings.rl_rate,
        save_at=[],
        measure_at=f"linear:{points}",
        **workspace.train_options(name, seed=seed),
    )
    return read_curves(run)


def run_experiments(
    workspace: Workspace, settings: Any, *experiments: Callable[..., Any]
) -> dict[Any, list[RunCurves]]:
    """Call each `experiment(workspace, settings, seed)` for every seed, and return the seeds' curves by key.

    An experiment returns a dictionary of curves, whose keys no other experiment uses.
    """
    results = workspace.map_seeds(_run_experiment, settings, experiments)
    return {key: [curves[key] for curves in seeds] for seeds in results.values() for key in seeds[0]}


def _run_experiment(workspace: Workspace, settings: Any, experiment: Callable[..., Any], seed: int) -> Any:
    return experiment(workspace, settings, seed)
