"""What STaR, REINFORCE and GRPO share: sampling a task's problems, scoring the samples, and saying what they show."""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field, replace
from typing import Any, ClassVar

import numpy as np

from phasetrace.data.seeding import seed_of
from phasetrace.distributed import process_group
from phasetrace.errors import InputError, warn
from phasetrace.grading.truncation import BY_CONTEXT
from phasetrace.measures.behaviour.answers import (
    answer_room,
    context_of,
    cut_cause,
    posed,
    prompts_of,
    require_gradable,
    stops_of,
)
from phasetrace.models.generation.sampler import Completion
from phasetrace.models.tokenization.tokens import Tokens
from phasetrace.report.sections.truncation import all_cut_reason
from phasetrace.settings import Count, Finite, NotNegative, ValidatedSettings, plain_values
from phasetrace.tasks.fingerprint import describe_task
from phasetrace.tasks.problem import Grade, Problem
from phasetrace.tasks.rewards import Rewards
from phasetrace.training.objectives.advantages import Floats, varies
from phasetrace.training.objectives.base import Batch, ObjectiveDefaults, TrainingContext, TrainingData
from phasetrace.training.objectives.supervised import task_material

MOST_SAMPLES = 1_000_000
_MOST_SPARES = 100
_LARGEST_LOG_RATIO = 20.0


@dataclass
class Rollouts:
    """Groups of `size` samples, one group after another. `grades` is empty where only users' functions score.

    `cut_by` says for each sample what cut it off, `max_new_tokens` or the `context`, and is None for one that ended.
    """

    size: int
    sequences: list[Tokens]
    completions: list[Completion]
    rewards: Floats
    grades: list[Grade]
    cut_by: list[str | None]
    max_new_tokens: int
    context: int | None
    logged: dict[str, float] = field(default_factory=dict)

    @property
    def groups(self) -> Floats:
        return self.rewards.reshape(-1, self.size)

    def __add__(self, more: "Rollouts") -> "Rollouts":
        return replace(
            self,
            sequences=self.sequences + more.sequences,
            completions=self.completions + more.completions,
            rewards=np.append(self.rewards, more.rewards),
            grades=self.grades + more.grades,
            cut_by=self.cut_by + more.cut_by,
        )

    def stats(self) -> dict[str, float]:
        cut = np.array([not text.finished for text in self.completions]).reshape(-1, self.size)
        unscored = np.isnan(self.rewards)
        found = {
            "length": np.mean([text.length for text in self.completions]),
            "entropy": sum(text.entropy for text in self.completions) / sum(len(text.ids) for text in self.completions),
            "truncated": cut.mean(),
            "truncated_by_context": self.cut_by.count(BY_CONTEXT) / cut.size,
            **({"context": self.context} if BY_CONTEXT in self.cut_by else {}),
            **({} if unscored.all() else {"reward": np.nanmean(self.rewards)}),
            **({"unscored": unscored.mean()} if unscored.any() else {}),
        }
        if reasoning := np.mean([text.reasoning_length for text in self.completions]):
            found |= {"length_reasoning": reasoning, "length_answer": found["length"] - reasoning}
        if self.grades:
            found |= {
                "accuracy": self._right().mean(),
                "accuracy_at_most": (self._right() | cut).mean(),
                "share_long": np.mean([g.format == "long" for g in self.grades]),
            }
        if self.size > 1:
            found |= {"groups_equal": 1 - varies(self.groups).mean(), "groups_truncated": cut.any(axis=1).mean()}
            if (right := self._right()).size:
                found |= {
                    "groups_all_wrong": 1 - right.any(axis=1).mean(),
                    "groups_all_right": right.all(axis=1).mean(),
                }
        return self.logged | {name: float(value) for name, value in found.items()}

    def why_no_signal(self) -> str:
        right = self._right()
        if np.isnan(self.rewards).all():
            return "the reward function scored no sample."
        if not any(text.finished for text in self.completions):
            return all_cut_reason([cause for cause in self.cut_by if cause], self.max_new_tokens, self.context)
        if right.size and not right.any():
            return (
                "every sample is wrong. RL can only amplify what the model sometimes does: start from a later "
                "checkpoint, sample more, or use easier problems."
            )
        if right.size and right.all():
            return "every sample is right. The model has solved these problems; use harder ones."
        drawn = [self.completions[start : start + self.size] for start in range(0, len(self.completions), self.size)]
        if self.size > 1 and all(len(set(group)) == 1 for group in drawn):
            return "the samples for each problem are identical. Raise the temperature."
        if right.size and self.size > 1 and (right.all(axis=1) | ~right.any(axis=1)).all():
            return "each problem's samples are all right or all wrong. Use larger groups, or resample."
        return "the rewards do not tell the samples apart."

    def _right(self) -> Any:
        """By the task's grades, or else by rewards that are all 0 or 1. Empty if neither says."""
        if self.grades:
            return np.array([grade.correct for grade in self.grades]).reshape(-1, self.size)
        return self.groups == 1 if np.isin(self.rewards, (0, 1)).all() else np.empty((0, self.size), bool)


@dataclass(eq=False)
class Sampled(ValidatedSettings):
    """The settings of every objective that learns from its own samples."""

    task: Any
    _: KW_ONLY
    reward: Any = "answer"
    reward_weights: Sequence[Finite] | None = None
    length_penalty: NotNegative = 0.0
    temperature: NotNegative = 1.0
    max_new_tokens: Count | None = None
    track_kl: bool = True

    defaults: ClassVar[ObjectiveDefaults] = ObjectiveDefaults(1e-4, 1e-6, "constant", "linear:10", dropout=False)

    def __post_init__(self) -> None:
        super().__post_init__()
        describe_task(self.task, training=False)
        self._rewards = Rewards(self.task, self.reward, self.reward_weights)

    def describe(self) -> Mapping[str, Any]:
        own = {
            "task": describe_task(self.task, training=True),
            "reward": self._rewards.names(),
            "code": self._rewards.code(),
        }
        return {**plain_values(self, "task", "reward"), **own}

    def material(self) -> TrainingData:
        return task_material(self.task, self.max_new_tokens or 0)


class RolloutGenerator:
    def __init__(self, settings: Sampled, session: TrainingContext, samples_a_step: int) -> None:
        if samples_a_step > MOST_SAMPLES:
            raise InputError(f"{samples_a_step:,} samples at a time are past the limit of {MOST_SAMPLES:,}.")
        self._settings, self._session = settings, session
        require_gradable(session.lm, settings.task)
        self._warned = False
        self.limit = settings.max_new_tokens or answer_room(session.lm, settings.task)
        if settings.track_kl:
            session.reference.want(every_step=False)

    def roll(self, first: int, count: int, size: int, done: int) -> Rollouts:
        """`size` samples for each of `count` training problems, from place `first` on."""
        settings, session = self._settings, self._session
        # Not the stream that supervised training reads with this seed, whose answers the parent may have seen.
        problems = settings.task.training_problems(first, count, seed_of("rollouts", session.seed))
        prompts = prompts_of(session.lm, problems := posed(session.lm, problems))
        replaced = self._replace_overlong(problems, prompts, first)
        counted = {"prompts_too_long": replaced / count} if replaced else {}
        seed = seed_of(session.seed, first)
        with session.whole():
            session.lm.require_in_context(prompts)
            stops = stops_of(settings.task, problems[0])
            groups = session.lm.sample_from_ids(prompts, size, settings.temperature, self.limit, seed, stop=stops)
        completions = [text for group in groups for text in group]
        owners = [one for one in problems for _ in range(size)]
        # Once, since a reward may be random, and every process must learn from the same ones.
        scored = process_group().on_main_process(
            "rewards", lambda: settings._rewards(owners, completions, done, session.steps)
        )
        penalties = settings.length_penalty * np.array([text.length for text in completions]) / self.limit
        sequences = [
            Tokens(prompt + text.ids, range(len(prompt), len(prompt) + len(text.ids)))
            for prompt, group in zip(prompts, groups, strict=True)
            for text in group
        ]
        cut_by = [
            None if text.finished else cut_cause(session.lm, prompt, self.limit)
            for prompt, group in zip(prompts, groups, strict=True)
            for text in group
        ]
        return Rollouts(
            size,
            sequences,
            completions,
            scored.rewards - penalties,
            scored.grades,
            cut_by,
            self.limit,
            context_of(session.lm),
            scored.logged | counted,
        )

    def _replace_overlong(self, problems: list[Problem], prompts: list[list[int]], first: int) -> int:
        """A prompt that leaves no room for an answer gives way to another problem, wherever it turns up."""
        lm, task, seed = self._session.lm, self._settings.task, seed_of("spare", self._session.seed, first)
        overlong, spares = (
            [at for at, ids in enumerate(prompts) if lm.token_limit(len(ids)) < len(ids)],
            itertools.count(),
        )
        if overlong and not self._warned:
            self._warned = True
            warn(f"Prompts longer than the model's context are left out, such as {problems[overlong[0]].prompt!r:.80}.")
        for at in overlong:
            for place in itertools.islice(spares, _MOST_SPARES):
                (problems[at],) = posed(lm, task.training_problems(place, 1, seed))
                (prompts[at],) = prompts_of(lm, [problems[at]])
                if lm.token_limit(len(prompts[at])) == len(prompts[at]):
                    break
        return len(overlong)

    def tracked_kl(self, sequences: Sequence[Tokens], steps: range) -> dict[str, float]:
        """Only for samples that serve the first step or a measured one, since it takes two more forward passes."""
        if not self._settings.track_kl or (steps[0] > 1 and self._session.measured.isdisjoint(steps)):
            return {}
        batch = Batch(sequences, temperature=self._settings.temperature or 1.0)
        return {"kl": float(kl_estimate(self._session.score(batch), self._session.score_reference(batch)).mean())}


def kl_estimate(logprobs: Any, reference: Any) -> Any:
    """Schulman's k3, for each token."""
    log_ratio = bounded(reference - logprobs)
    return log_ratio.expm1() - log_ratio


def bounded(log_ratio: Any) -> Any:
    """Clamped before any exponential: exp(100) is infinite in float32."""
    return log_ratio.clamp(-_LARGEST_LOG_RATIO, _LARGEST_LOG_RATIO)


def stored(sequences: Sequence[Tokens]) -> list[list[Any]]:
    return [[one.ids, one.scored[0]] for one in sequences]


def restored(rows: Sequence[list[Any]]) -> list[Tokens]:
    return [Tokens(ids, range(start, len(ids))) for ids, start in rows]
