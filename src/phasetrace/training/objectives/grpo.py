"""GRPO (Shao et al., arXiv:2402.03300), Dr. GRPO, DAPO and RLOO. docs/methods/objectives.md gives the loss."""

from dataclasses import dataclass
from functools import partial
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor

from phasetrace.errors import InputError
from phasetrace.settings import Count, NotNegative, Positive, Whole
from phasetrace.training.objectives.advantages import compute_advantages, rewards_differ
from phasetrace.training.objectives.base import Batch, BatchSource, ScoredTokens, State, TrainingContext, count_seen
from phasetrace.training.objectives.on_policy import OnPolicyObjective, RolloutGenerator, clamp_log_ratio, kl_estimate
from phasetrace.training.objectives.rollouts import Rollouts, samples_from_json, samples_to_json

_VARIANT_SETTINGS = ("baseline", "scale_rewards", "loss_type", "epsilon_high", "resample", "mask_truncated")
_VARIANTS = {
    None: ("mean", "group", "dapo", None, 0, False),
    "grpo": ("mean", "group", "grpo", None, 0, False),
    "dr_grpo": ("mean", "none", "dr_grpo", None, 0, False),
    "dapo": ("mean", "group", "dapo", 0.28, 3, True),
    "rloo": ("leave_one_out", "none", "sum", None, 0, False),
}


@dataclass(eq=False, kw_only=True)
class GRPO(OnPolicyObjective):
    """Group relative policy optimisation: sample several answers to each problem, and favour the better ones.

    Args:
        task: The `Task` whose problems the model answers.
        reward: `"answer"`, `"trace"`, a function with TRL's signature, or a list of those.
        reward_weights: The weight of each reward in their sum. The default is 1 for each.
        length_penalty: This × length / `max_new_tokens` is taken off the reward.
        temperature: The temperature of sampling, and of the probabilities in the loss.
        max_new_tokens: The longest answer. The default is a little more than the task's demonstrations need.
        track_kl: Whether to log the KL from the starting model at the first and measured steps, when `beta` is 0.
        prompts: The number of problems in a batch.
        group_size: The number of answers sampled for each problem.
        updates: The number of steps taken on each batch.
        beta: The weight of the KL from the starting model in the loss.
        kl_ratio: Whether the KL term is multiplied by the probability ratio, as in TRL.
        epsilon: The probability ratio is clipped below at 1 − this.
        variant: A published method, which sets those of the following that are None. The default is TRL's defaults.
        baseline: What is taken off a reward: the group's `"mean"`, or its `"leave_one_out"` mean.
        scale_rewards: Advantages are divided by the standard deviation of the `"group"`, the `"batch"`, or `"none"`.
        loss_type: What the sum over tokens is divided by. docs/methods/objectives.md has the table.
        epsilon_high: The probability ratio is clipped above at 1 + this. The default is `epsilon`.
        resample: Up to this many more batches are sampled, to find `prompts` groups whose rewards differ.
        mask_truncated: Whether answers that were cut off are left out of the loss.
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

    def __post_init__(self) -> None:
        super().__post_init__()
        self._refuse_greedy_sampling()
        if self.group_size < 2:
            raise InputError("A group of one has nothing to be compared with. Set group_size to 2 or more.")
        for name, value in zip(_VARIANT_SETTINGS, _VARIANTS[self.variant], strict=True):
            if getattr(self, name) is None:
                setattr(self, name, value)
        self.epsilon_high = self.epsilon_high or self.epsilon

    def start(self, context: TrainingContext) -> BatchSource:
        generator = RolloutGenerator(self, context, self.prompts, self.group_size)
        if self.beta:
            context.reference.keep()
        return BatchSource(partial(self._batch, generator), generator.steps_per_epoch(self.updates))

    def _batch(self, generator: RolloutGenerator, step: int, state: State) -> Batch:
        """Sample anew every `updates` steps. In between, the samples are carried in the state."""
        batch = Batch(temperature=self.temperature, seen=(0, 0), state=dict(state))
        if step % self.updates == 0:
            first = state.get("next", 0)
            rollouts, groups = self._sample(generator, first, step)
            batch.state = self._weigh_samples(rollouts, groups) | {"next": first + len(rollouts.group_rewards)}
            batch.seen, batch.stats = count_seen(rollouts.sequences), rollouts.stats()
            if not self.beta:
                batch.stats |= generator.kl_stats(rollouts.sequences, step, self.updates)
        batch.sequences, batch.note = samples_from_json(batch.state["sequences"]), batch.state["note"]
        if batch.sequences:
            self._add_loss(batch, generator.context)
        return batch

    def _sample(self, generator: RolloutGenerator, first: int, step: int) -> tuple[Rollouts, Any]:
        """Return all that was sampled, and the indices of the groups that make up the batch."""
        rollouts = generator.generate(first, step)
        for _ in range(self.resample or 0):
            if rewards_differ(rollouts.group_rewards).sum() < self.prompts:
                rollouts += generator.generate(first + len(rollouts.group_rewards), step)
        mixed = np.flatnonzero(rewards_differ(rollouts.group_rewards))
        return rollouts, mixed[: self.prompts] if self.resample and len(mixed) else np.arange(self.prompts)

    def _weigh_samples(self, rollouts: Rollouts, groups: Any) -> State:
        """Return the samples that have a gradient, each with its advantage and the weight of one of its tokens."""
        indices = (groups[:, None] * self.group_size + np.arange(self.group_size)).ravel()
        rewards = rollouts.group_rewards[groups]
        advantages = compute_advantages(rewards, str(self.baseline), str(self.scale_rewards)).ravel()
        unmasked = np.array([rollouts.completions[index].finished or not self.mask_truncated for index in indices])
        lengths = np.array([len(rollouts.completions[index].ids) for index in indices])
        divisors = {
            "grpo": lengths * len(indices),
            "dapo": max(1, (lengths * unmasked).sum()),
            "dr_grpo": rollouts.max_new_tokens * len(indices),
            "sum": len(indices),
        }
        has_signal = unmasked & (advantages != 0)
        # The KL term has a gradient where there is no advantage.
        used = unmasked if self.beta else has_signal
        return {
            "sequences": samples_to_json([rollouts.sequences[index] for index in indices[used]]),
            "advantages": advantages[used].tolist(),
            "weights": (np.ones(len(indices)) / divisors[str(self.loss_type)])[used].tolist(),
            "note": None if has_signal.any() else rollouts.why_no_signal(),
        }

    def _add_loss(self, batch: Batch, context: TrainingContext) -> None:
        """Give the batch the clipped loss. Its first update leaves the old log-probabilities in the state."""
        state, lengths = batch.state, [len(tokens.scored) for tokens in batch.sequences]
        advantages, weights = (context.tensor(np.repeat(state[name], lengths)) for name in ("advantages", "weights"))
        old, reference = (context.tensor(state[name]) if name in state else None for name in ("old", "reference"))
        if self.beta and reference is None:
            reference = context.score_reference(batch.sequences, self.temperature)
        low, high = 1 - self.epsilon, 1 + (self.epsilon_high or 0)

        def loss(logprobs: Tensor, tokens: ScoredTokens) -> Tensor:
            ratio = clamp_log_ratio(logprobs - (logprobs.detach() if old is None else tokens.select(old))).exp()
            advantage = tokens.select(advantages)
            terms = -torch.minimum(ratio * advantage, ratio.clamp(low, high) * advantage)
            if reference is not None:
                kl = kl_estimate(logprobs, tokens.select(reference))
                terms = terms + self.beta * (kl * ratio if self.kl_ratio else kl)
            return (terms * tokens.select(weights)).sum()

        def after_backward(logprobs: Tensor) -> None:
            if reference is not None:
                batch.stats["kl"] = float(kl_estimate(logprobs, reference).mean())
            if old is not None:
                ratio = clamp_log_ratio(logprobs - old).exp()
                clipped = ((ratio < low) & (advantages < 0)) | ((ratio > high) & (advantages > 0))
                batch.stats["clipped"] = float(clipped.float().mean())
            elif self.updates > 1:
                state.update(old=logprobs.tolist(), **({} if reference is None else {"reference": reference.tolist()}))

        batch.loss, batch.after_backward = loss, after_backward
