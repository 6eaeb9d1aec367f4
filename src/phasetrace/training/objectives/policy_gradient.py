"""REINFORCE and GRPO. docs/objectives.md gives each loss."""

from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar, Literal

import numpy as np
import torch
from torch import Tensor

from phasetrace.errors import InputError
from phasetrace.models.scoring.prefix_sharing import Pass
from phasetrace.settings import Count, NotNegative, Positive, Whole
from phasetrace.training.objectives.advantages import advantages_of, varies
from phasetrace.training.objectives.base import Batch, BatchSource, State, TrainingContext, at_places, size_of
from phasetrace.training.objectives.rollouts import (
    RolloutGenerator,
    Rollouts,
    Sampled,
    bounded,
    kl_estimate,
    restored,
    stored,
)

_SWITCHES = ("baseline", "scale_rewards", "loss_type", "epsilon_high", "resample", "mask_truncated")
_VARIANTS = {
    None: ("mean", "group", "dapo", None, 0, False),
    "grpo": ("mean", "group", "grpo", None, 0, False),
    "dr_grpo": ("mean", "none", "dr_grpo", None, 0, False),
    "dapo": ("mean", "group", "dapo", 0.28, 3, True),
    "rloo": ("leave_one_out", "none", "sum", None, 0, False),
}


def _require_sampling(settings: Sampled) -> None:
    if settings.temperature == 0:
        raise InputError("A policy gradient needs samples that differ, so the temperature cannot be 0.")


@dataclass(eq=False, kw_only=True)
class REINFORCE(Sampled):
    """One sample for each of `prompts` problems. The baseline is the mean reward of the batch's other samples."""

    prompts: Count = 64
    baseline: Literal["leave_one_out", "mean", "none"] = "leave_one_out"

    name: ClassVar[str] = "reinforce"

    def __post_init__(self) -> None:
        super().__post_init__()
        _require_sampling(self)
        if self.prompts == 1 and self.baseline != "none":
            raise InputError('One sample has no others to be compared with. Raise prompts, or set baseline to "none".')

    def start(self, session: TrainingContext) -> BatchSource:
        roller, size = RolloutGenerator(self, session, self.prompts), self.task.train_size

        def batch(done: int, _: State) -> Batch:
            rollouts = roller.roll(done * self.prompts, self.prompts, 1, done)
            advantages = advantages_of(rollouts.rewards[None], self.baseline, "none")[0]
            sequences = [rollouts.sequences[at] for at in np.flatnonzero(advantages)]
            lengths = [len(one.scored) for one in sequences]
            weights = session.tensor(np.repeat(advantages[advantages != 0] / self.prompts, lengths))
            return Batch(
                sequences,
                lambda logprobs, one: -(at_places(weights, one) * logprobs).sum(),
                temperature=self.temperature,
                seen=size_of(rollouts.sequences),
                stats=rollouts.stats() | roller.tracked_kl(rollouts.sequences, range(done + 1, done + 2)),
                note=None if sequences else rollouts.why_no_signal(),
            )

        return BatchSource(batch, size / self.prompts if size else None, on_own_samples=True)


@dataclass(eq=False, kw_only=True)
class GRPO(Sampled):
    """`group_size` samples for each of `prompts` problems, and `updates` steps on each such batch.

    `variant` sets those of the switches after it that are left at None. With none, they are TRL's defaults.
    """

    prompts: Count = 16
    group_size: Count = 4
    updates: Count = 1
    beta: NotNegative = 0.0
    kl_ratio: bool = True
    epsilon: Positive = 0.2
    variant: Literal["grpo", "dr_grpo", "dapo", "rloo"] | None = None
    baseline: Literal["mean", "leave_one_out"] | None = None
    scale_rewards: Literal["group", "batch", "none"] | None = None
    loss_type: Literal["grpo", "dapo", "dr_grpo", "sum"] | None = None
    epsilon_high: Positive | None = None
    resample: Whole | None = None
    mask_truncated: bool | None = None

    name: ClassVar[str] = "grpo"

    def __post_init__(self) -> None:
        super().__post_init__()
        _require_sampling(self)
        if self.group_size < 2:
            raise InputError("A group of one has nothing to be compared with. Set group_size to 2 or more.")
        for switch, value in zip(_SWITCHES, _VARIANTS[self.variant], strict=True):
            if getattr(self, switch) is None:
                setattr(self, switch, value)
        self.epsilon_high = self.epsilon_high or self.epsilon

    def start(self, session: TrainingContext) -> BatchSource:
        roller, size = RolloutGenerator(self, session, self.prompts * self.group_size), self.task.train_size
        if self.beta:
            session.reference.want(every_step=True)
        return BatchSource(
            partial(self._batch, session, roller),
            size / self.prompts * self.updates if size else None,
            on_own_samples=True,
        )

    def _batch(self, session: TrainingContext, roller: RolloutGenerator, done: int, state: State) -> Batch:
        batch = Batch(temperature=self.temperature, state=dict(state))
        if done % self.updates == 0:
            rollouts, chosen = self._sampled(roller, state.get("next", 0), done)
            batch.state = self._lesson(rollouts, chosen, roller.limit)
            batch.state["next"] = state.get("next", 0) + len(rollouts.groups)
            batch.seen, batch.stats = size_of(rollouts.sequences), rollouts.stats()
            if not self.beta:
                batch.stats |= roller.tracked_kl(rollouts.sequences, range(done + 1, done + 1 + self.updates))
        batch.sequences, batch.note = restored(batch.state["sequences"]), batch.state["note"]
        if batch.sequences:
            self._add_loss(batch, session)
        return batch

    def _sampled(self, roller: RolloutGenerator, first: int, done: int) -> tuple[Rollouts, Any]:
        """All that was sampled, and the groups of it that make up the batch."""
        rollouts = roller.roll(first, self.prompts, self.group_size, done)
        for _ in range(self.resample or 0):
            if varies(rollouts.groups).sum() < self.prompts:
                rollouts += roller.roll(first + len(rollouts.groups), self.prompts, self.group_size, done)
        varying = np.flatnonzero(varies(rollouts.groups))
        return rollouts, varying[: self.prompts] if self.resample and len(varying) else np.arange(self.prompts)

    def _lesson(self, rollouts: Rollouts, chosen: Any, limit: int) -> State:
        """The samples that have a gradient, each with its advantage and the weight of one of its tokens."""
        rows = (chosen[:, None] * self.group_size + np.arange(self.group_size)).ravel()
        advantages = advantages_of(rollouts.groups[chosen], str(self.baseline), str(self.scale_rewards)).ravel()
        counted = np.array([rollouts.completions[at].finished or not self.mask_truncated for at in rows])
        lengths = np.array([len(rollouts.completions[at].ids) for at in rows])
        divisors = {
            "grpo": lengths * len(rows),
            "dapo": max(1, (lengths * counted).sum()),
            "dr_grpo": limit * len(rows),
            "sum": len(rows),
        }
        signal = counted & (advantages != 0)
        # The KL term has a gradient where there is no advantage.
        used = counted if self.beta else signal
        return {
            "sequences": stored([rollouts.sequences[at] for at in rows[used]]),
            "advantages": advantages[used].tolist(),
            "weights": (np.ones(len(rows)) / divisors[str(self.loss_type)])[used].tolist(),
            "note": None if signal.any() else rollouts.why_no_signal(),
        }

    def _add_loss(self, batch: Batch, session: TrainingContext) -> None:
        state, lengths = batch.state, [len(one.scored) for one in batch.sequences]
        advantages, weights = (session.tensor(np.repeat(state[name], lengths)) for name in ("advantages", "weights"))
        old = session.tensor(state["old"]) if "old" in state else None
        reference = None
        if self.beta:
            reference = session.tensor(state["reference"]) if "reference" in state else session.score_reference(batch)
        low, high = 1 - self.epsilon, 1 + (self.epsilon_high or 0)

        def loss(logprobs: Tensor, one: Pass) -> Tensor:
            ratio = bounded(logprobs - (logprobs.detach() if old is None else at_places(old, one))).exp()
            advantage = at_places(advantages, one)
            terms = -torch.minimum(ratio * advantage, ratio.clamp(low, high) * advantage)
            if reference is not None:
                kl = kl_estimate(logprobs, at_places(reference, one))
                terms = terms + self.beta * (kl * ratio if self.kl_ratio else kl)
            total: Tensor = (terms * at_places(weights, one)).sum()
            return total

        def review(logprobs: Tensor) -> None:
            if reference is not None:
                batch.stats["kl"] = float(kl_estimate(logprobs, reference).mean())
            if old is not None:
                ratio = bounded(logprobs - old).exp()
                clipped = ((ratio < low) & (advantages < 0)) | ((ratio > high) & (advantages > 0))
                batch.stats["clipped"] = float(clipped.float().mean())
            elif self.updates > 1:
                state.update(old=logprobs.tolist(), **({} if reference is None else {"reference": reference.tolist()}))

        batch.loss, batch.review = loss, review
