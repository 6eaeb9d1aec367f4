"""What STaR, REINFORCE and GRPO share: their settings, sampling and rewarding answers, and the KL estimate."""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any

import numpy as np
from torch import Tensor

from phasetrace.data.seeded_random import seed_of
from phasetrace.distributed import process_group
from phasetrace.errors import InputError, warn
from phasetrace.measures.behaviour import answers
from phasetrace.models.tokenization.tokens import Tokens
from phasetrace.settings import Count, Finite, NotNegative, ValidatedSettings
from phasetrace.tasks.problem import Problem
from phasetrace.tasks.rewards import Rewards
from phasetrace.tasks.stored_tasks import describe_task
from phasetrace.tasks.task import Task
from phasetrace.training.objectives.base import Objective, ObjectiveDefaults, TrainingContext, public_settings
from phasetrace.training.objectives.rollouts import Rollouts

_MAX_SAMPLES = 1_000_000
_MAX_REPLACEMENT_TRIES = 100
_MAX_LOG_RATIO = 20.0


@dataclass(eq=False)
class OnPolicyObjective(ValidatedSettings, Objective):
    """The base of the objectives that learn from the model's own answers to a task. `GRPO` explains its settings."""

    task: Any
    _: KW_ONLY
    reward: Any = "answer"
    reward_weights: Sequence[Finite] | None = None
    length_penalty: NotNegative = 0.0
    temperature: NotNegative = 1.0
    max_new_tokens: Count | None = None
    track_kl: bool = True

    learns_from = (Task,)
    defaults = ObjectiveDefaults(1e-4, 1e-6, "constant", dropout=False)
    # A policy gradient's loss says nothing about progress.
    progress_stats = ("reward", "kl")

    def __post_init__(self) -> None:
        super().__post_init__()
        # This refuses anything that is not a working task.
        describe_task(self.task, training=False)
        self.rewards = Rewards(self.task, self.reward, self.reward_weights)

    @property
    def data(self) -> Any:
        """The task, under the name that every objective has for what it learns from."""
        return self.task

    @data.setter
    def data(self, task: Any) -> None:
        self.task = task

    def describe(self) -> Mapping[str, Any]:
        settings = public_settings(self, "reward", "rewards")
        return {**settings, "reward": self.rewards.names(), "code": self.rewards.code()}

    def _refuse_greedy_sampling(self) -> None:
        if self.temperature == 0:
            raise InputError("A policy gradient needs samples that differ, so the temperature cannot be 0.")


class RolloutGenerator:
    """Samples `group_size` answers for each of `prompts` training problems at a time, and rewards them."""

    def __init__(self, objective: OnPolicyObjective, context: TrainingContext, prompts: int, group_size: int) -> None:
        if prompts * group_size > _MAX_SAMPLES:
            raise InputError(f"{prompts * group_size:,} samples at a time are past the limit of {_MAX_SAMPLES:,}.")
        self.context, self._objective, self._prompts, self._group_size = context, objective, prompts, group_size
        answers.require_gradable(context.lm, objective.task)
        self._has_warned = False
        self.max_new_tokens = objective.max_new_tokens or answers.default_max_new_tokens(context.lm, objective.task)
        if objective.track_kl:
            context.reference.keep(in_memory=False)

    def steps_per_epoch(self, steps_per_round: int) -> float | None:
        """Return how many steps see every problem once, if each round of sampling serves `steps_per_round` steps."""
        size = self._objective.task.train_size
        return size / self._prompts * steps_per_round if size else None

    def generate(self, first: int, step: int) -> Rollouts:
        """Sample and reward answers to the training problems from index `first` on, after `step` steps."""
        objective, lm, size, limit = self._objective, self.context.lm, self._group_size, self.max_new_tokens
        # Not the stream that supervised training reads with this seed, whose answers the parent may have seen.
        problems = objective.task.training_problems(first, self._prompts, seed_of("rollouts", self.context.seed))
        problems = answers.format_problems(lm, problems)
        prompts = answers.encode_prompts(lm, problems)
        replaced = self._replace_overlong(problems, prompts, first)
        with self.context.full_weights():
            lm.require_in_context(prompts)
            seed, stops = seed_of(self.context.seed, first), answers.answer_stop_strings(objective.task, problems[0])
            groups = lm.sample_from_ids(prompts, size, objective.temperature, limit, seed, stop=stops)
        samples = [(prompt, text) for prompt, group in zip(prompts, groups, strict=True) for text in group]
        completions = [text for _, text in samples]
        asked = [problem for problem in problems for _ in range(size)]
        # Once, since a reward may be random, and every process must learn from the same ones.
        scored = process_group().on_main_process(
            "rewards", lambda: objective.rewards(asked, completions, step, self.context.steps)
        )
        rewards = scored.rewards - objective.length_penalty * np.array([text.length for text in completions]) / limit
        sequences = [Tokens(ids + text.ids, range(len(ids), len(ids) + len(text.ids))) for ids, text in samples]
        cut_by = [None if text.finished else answers.truncation_cause(lm, ids, limit) for ids, text in samples]
        stats = scored.logged | ({"prompts_too_long": replaced / self._prompts} if replaced else {})
        context_length = answers.context_limit(lm)
        return Rollouts(size, sequences, completions, rewards, scored.grades, cut_by, limit, context_length, stats)

    def _replace_overlong(self, problems: list[Problem], prompts: list[list[int]], first: int) -> int:
        """Put other problems in the place of those whose prompts overflow the context, and return how many did."""
        lm, task, seed = self.context.lm, self._objective.task, seed_of("spare", self.context.seed, first)
        overlong = [index for index, ids in enumerate(prompts) if lm.token_limit(len(ids)) < len(ids)]
        if overlong and not self._has_warned:
            self._has_warned = True
            warn(f"Prompts longer than the model's context are left out, such as {problems[overlong[0]].prompt!r:.80}.")
        spares = itertools.count()
        for index in overlong:
            for spare in itertools.islice(spares, _MAX_REPLACEMENT_TRIES):
                (problems[index],) = answers.format_problems(lm, task.training_problems(spare, 1, seed))
                (prompts[index],) = answers.encode_prompts(lm, [problems[index]])
                if lm.token_limit(len(prompts[index])) == len(prompts[index]):
                    break
        return len(overlong)

    def kl_stats(self, sequences: Sequence[Tokens], step: int, steps_served: int) -> dict[str, float]:
        """Return the KL from the reference model, for samples that are drawn after `step` and serve `steps_served`.

        It takes two more forward passes, so it is left out unless the samples serve the first step or a measured one.
        """
        is_measured = not self.context.measured_steps.isdisjoint(range(step + 1, step + 1 + steps_served))
        if not (self._objective.track_kl and (step == 0 or is_measured)):
            return {}
        temperature = self._objective.temperature or 1.0
        logprobs = self.context.score(sequences, temperature)
        return {"kl": float(kl_estimate(logprobs, self.context.score_reference(sequences, temperature)).mean())}


def kl_estimate(logprobs: Tensor, reference: Tensor) -> Tensor:
    """Return Schulman's k3 estimate of the KL for each token: exp(d) − 1 − d, where d = reference − logprobs."""
    log_ratio = clamp_log_ratio(reference - logprobs)
    return log_ratio.expm1() - log_ratio


def clamp_log_ratio(log_ratio: Tensor) -> Tensor:
    """Clamp a log-ratio so that its exponential is safe to take: exp(100) is infinite in float32."""
    return log_ratio.clamp(-_MAX_LOG_RATIO, _MAX_LOG_RATIO)
