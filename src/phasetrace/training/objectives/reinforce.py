"""REINFORCE: the plain policy gradient, with one sample for each problem. docs/methods/objectives.md gives the loss."""

from dataclasses import dataclass
from functools import partial
from typing import Literal

import numpy as np

from phasetrace.errors import InputError
from phasetrace.settings import Count
from phasetrace.training.objectives.advantages import compute_advantages
from phasetrace.training.objectives.base import Batch, BatchSource, State, TrainingContext, count_seen
from phasetrace.training.objectives.on_policy import OnPolicyObjective, RolloutGenerator


@dataclass(eq=False, kw_only=True)
class REINFORCE(OnPolicyObjective):
    """The policy gradient with one sampled answer for each problem, weighted by its reward less a baseline.

    Args:
        task: The `Task` whose problems the model answers.
        reward: `"answer"`, `"trace"`, a function with TRL's signature, or a list of those.
        reward_weights: The weight of each reward in their sum. The default is 1 for each.
        length_penalty: This × length / `max_new_tokens` is taken off the reward.
        temperature: The temperature of sampling, and of the probabilities in the loss.
        max_new_tokens: The longest answer. The default is a little more than the task's demonstrations need.
        track_kl: Whether to log the KL from the starting model at the first step and at measured steps.
        prompts: The number of problems in a step.
        baseline: The mean reward of the batch's other samples (`"leave_one_out"`), of all (`"mean"`), or `"none"`.
    """

    prompts: Count = 64
    baseline: Literal["leave_one_out", "mean", "none"] = "leave_one_out"

    def __post_init__(self) -> None:
        super().__post_init__()
        self._refuse_greedy_sampling()
        if self.prompts == 1 and self.baseline != "none":
            raise InputError('One sample has no others to be compared with. Raise prompts, or set baseline to "none".')

    def start(self, context: TrainingContext) -> BatchSource:
        generator = RolloutGenerator(self, context, self.prompts, 1)
        return BatchSource(partial(self._batch, generator), generator.steps_per_epoch(1))

    def _batch(self, generator: RolloutGenerator, step: int, _: State) -> Batch:
        rollouts = generator.generate(step * self.prompts, step)
        advantages = compute_advantages(rollouts.rewards[None], self.baseline, "none")[0]
        sequences = [rollouts.sequences[index] for index in np.flatnonzero(advantages)]
        lengths = [len(tokens.scored) for tokens in sequences]
        weights = generator.context.tensor(np.repeat(advantages[advantages != 0] / self.prompts, lengths))
        return Batch(
            sequences,
            lambda logprobs, tokens: -(tokens.select(weights) * logprobs).sum(),
            temperature=self.temperature,
            seen=count_seen(rollouts.sequences),
            stats=rollouts.stats() | generator.kl_stats(rollouts.sequences, step, 1),
            note=None if sequences else rollouts.why_no_signal(),
        )
