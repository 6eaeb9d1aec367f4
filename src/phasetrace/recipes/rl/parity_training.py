"""The transformer that the parity recipes share, and its two kinds of training."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from phasetrace.measures.behaviour.accuracy import Accuracy
from phasetrace.models.from_scratch import Scratch
from phasetrace.recipes.framework.curves import Results
from phasetrace.recipes.framework.workspace import Workspace
from phasetrace.runs.run import Run
from phasetrace.settings import Count, Positive, ValidatedSettings
from phasetrace.tasks.builtin.parity import Parity
from phasetrace.training.objectives.supervised import NTP
from phasetrace.training.train import train

# Greedy accuracy above this counts as solving the task, and within this of 1/2 as guessing.
SOLVED, CHANCE = 0.9, 0.06


@dataclass(kw_only=True)
class ParitySettings(ValidatedSettings):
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

    def model(self) -> str:
        return f"A GPT-2 of {self.layers} layers and width {self.width} on {self.bits} bits"


# The slides give the numbers of iterations and sequences, but not the model's size, which is ours.
PAPER_SIZE: dict[str, Any] = {"layers": 4, "width": 128, "steps": 50_000, "batch_size": 200, "rl_steps": 2000}


def lifted(one: Results) -> bool:
    """Whether a branch solves what its first checkpoint did not."""
    return one.curve("greedy")[0] < 0.75 and one.last("greedy") > SOLVED


def pretrain(
    lab: Workspace,
    settings: ParitySettings,
    seed: int,
    name: str,
    *,
    saves: Sequence[int] = (),
    points: int = 1,
    **shares: Any,
) -> Run:
    task = settings.task
    return train(
        Scratch("gpt2", layers=settings.layers, width=settings.width, init_std=0.8 / settings.width**0.5),
        NTP(task.demonstrations(**shares), batch_size=settings.batch_size),
        measures=[Accuracy(task, samples=2 if points == 1 else 1)],
        steps=settings.steps,
        learning_rate=settings.learning_rate,
        warmup_steps=min(50, settings.steps // 10),
        save_at=saves,
        measure_at=sorted({*saves, *(settings.steps * at // points for at in range(points))}),
        seed=seed,
        device=lab.device,
        out=lab.out(name, "seed", seed),
    )


def branch(
    lab: Workspace,
    settings: ParitySettings,
    parent: Run,
    seed: int,
    name: str,
    objective: Any,
    *,
    step: int | None = None,
    points: int = 5,
) -> Results:
    """From the parent's checkpoint at `step`, or its last."""
    start = [one for one in parent.checkpoints() if step in (None, one.step)][-1]
    run = train(
        start,
        objective,
        measures=[Accuracy(settings.task, temperatures=[0])],
        steps=settings.rl_steps,
        learning_rate=settings.rl_rate,
        save_at=[],
        measure_at=f"linear:{points}",
        seed=seed,
        device=lab.device,
        out=lab.out(name, "seed", seed),
    )
    return Results.of(run)
