"""The trainings and sweeps that `post-training` judges."""

from dataclasses import dataclass
from typing import Any

from phasetrace.checkpoints.series import checkpoints
from phasetrace.data.examples import Examples, records_of
from phasetrace.data.row_shapes import COLUMNS
from phasetrace.errors import InputError
from phasetrace.measures.behaviour.accuracy import Accuracy
from phasetrace.measures.behaviour.loss import Loss
from phasetrace.measures.behaviour.win_rate import WinRate
from phasetrace.measures.geometry.geometry import Geometry
from phasetrace.models.judges import Judge
from phasetrace.recipes.framework.curves import Results
from phasetrace.recipes.framework.workspace import Workspace
from phasetrace.recipes.rl.word_problems import word_problems
from phasetrace.runs.records import Checkpoint
from phasetrace.runs.run import Run
from phasetrace.settings import Count, Positive, ValidatedSettings
from phasetrace.sweep.trace import trace
from phasetrace.tasks.catalogue import load_task
from phasetrace.training.objectives.dpo import DPO
from phasetrace.training.objectives.policy_gradient import GRPO
from phasetrace.training.objectives.supervised import SFT
from phasetrace.training.train import train


@dataclass(kw_only=True)
class Settings(ValidatedSettings):
    """`published` names a released chain of SFT, DPO and RL. Without one, the chain goes on from our own SFT."""

    model: str
    published: str | None
    judge: str
    lora: bool
    rows: Count
    held_out: Count
    max_tokens: Count
    sft_steps: Count | None
    batch_size: Count
    sft_rate: Positive
    judged: Count
    answer_tokens: Count
    probe_texts: Count
    probe_tokens: Count
    problems: Count
    samples: Count
    small_k: Count
    large_k: Count
    rl_checkpoints: Count
    dpo_steps: Count = 20
    rl_steps: Count = 20

    def __post_init__(self) -> None:
        super().__post_init__()
        if not self.small_k < self.large_k <= self.samples:
            raise InputError("small_k must be less than large_k, and that no more than samples.")


@dataclass(frozen=True)
class Stages:
    """`geometry` is of the base, SFT, DPO and RL in turn. `passing` is at DPO's end, and RL's middle and end."""

    geometry: Results
    stage_names: list[str]
    passing: Results


def shifted_sft(lab: Workspace, s: Settings, seed: int) -> tuple[Run, Results]:
    """SFT on Anthropic-HH with its losses on both sets, and its win rate against SFT on Alpaca's rows."""
    hh, held_hh = Examples(lab.data["hh"], limit=s.rows).split(s.held_out)
    rows = [record.value for record in records_of(lab.data["alpaca"], list(COLUMNS), s.rows, None, "training")]
    length: dict[str, Any] = {"steps": s.sft_steps} if s.sft_steps else {"epochs": 2}
    common: dict[str, Any] = {"learning_rate": s.sft_rate, "lora": s.lora, "seed": seed, "device": lab.device, **length}
    sizes: dict[str, Any] = {"batch_size": s.batch_size, "max_tokens": s.max_tokens}
    losses = [
        Loss(data, max_tokens=s.max_tokens, name=name)
        for name, data in (("loss-id", held_hh), ("loss-ood", rows[: s.held_out]))
    ]
    rival = train(
        s.model, SFT(rows[s.held_out :], **sizes), save_at=[], out=lab.out("sft-alpaca", "seed", seed), **common
    )
    ours = train(
        s.model,
        SFT(hh, **sizes),
        measures=losses,
        save_at="linear:4",
        measure_at="linear:4",
        out=lab.out("sft-hh", "seed", seed),
        **common,
    )
    judge = Judge(s.judge, device=lab.device)
    wins = WinRate(
        rival.checkpoints()[-1], judge, prompts=rows[: s.held_out], limit=s.judged, max_new_tokens=s.answer_tokens
    )
    saved = ours.checkpoints()
    return ours, Results.of(trace([saved[1], saved[-1]], wins, lab.out("win-rate", "seed", seed), device=lab.device))


def published_chain(lab: Workspace, s: Settings) -> Stages:
    task = load_task("amc23", lab.data["amc23"], limit=s.problems, chat=True)
    series = checkpoints(s.published or "")
    rl = checkpoints([one for one in series if one.step is not None], count=s.rl_checkpoints)
    return _measured(lab, s, [one for one in series if one.step is None] + rl, task, None, "published")


def own_chain(lab: Workspace, s: Settings, sft: Run, seed: int) -> Stages:
    pairs, _ = Examples(lab.data["hh"], limit=s.rows).split(s.held_out)
    rows = word_problems(s.problems + 200, changes=1, worked=False)
    task = load_task("short-answer", rows[: s.problems], train=rows[s.problems :], shots=1, stop=["\n", "."])
    common: dict[str, Any] = {
        "seed": seed,
        "device": lab.device,
        "learning_rate": s.sft_rate / 4,
        "save_at": "linear:2",
        # The chain is measured afterwards, on its own probe and task.
        "inherit": False,
    }
    preferring = DPO(pairs, batch_size=max(1, s.batch_size // 2), max_tokens=s.max_tokens)
    dpo = train(sft.checkpoints()[-1], preferring, steps=s.dpo_steps, out=lab.out("dpo", "seed", seed), **common)
    rewarding = GRPO(task, prompts=8, group_size=8, max_new_tokens=5, track_kl=False)
    rl = train(dpo.checkpoints()[-1], rewarding, steps=s.rl_steps, out=lab.out("rl", "seed", seed), **common)
    base = Checkpoint(sft.checkpoints()[0].source, stage="base")
    series = [base, *sft.checkpoints()[2::2], *dpo.checkpoints()[1:], *rl.checkpoints()[1:]]
    return _measured(lab, s, series, task, 5, f"seed-{seed}")


def _measured(lab: Workspace, s: Settings, series: list[Checkpoint], task: Any, room: int | None, label: str) -> Stages:
    probe = Geometry(lab.data["probe"], limit=s.probe_texts, max_tokens=s.probe_tokens)
    geometry = trace(series, probe, lab.out("geometry", label), device=lab.device)
    rl = [one for one in series if one.stage == series[-1].stage]
    middle = min(rl, key=lambda one: abs((one.step or 0) - (rl[-1].step or 0) / 2))
    sampling = Accuracy(task, temperatures=[1], samples=s.samples, max_new_tokens=room)
    passing = trace([series[-len(rl) - 1], middle, rl[-1]], sampling, lab.out("pass-at-k", label), device=lab.device)
    return Stages(Results.of(geometry), [one.stage or "" for one in series], Results.of(passing))
