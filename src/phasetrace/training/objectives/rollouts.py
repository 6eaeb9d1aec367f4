"""Rollouts: the answers that a model sampled in training, with their rewards and the statistics to log."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from phasetrace.analysis.truncation_warnings import all_cut_reason
from phasetrace.grading.truncation import BY_CONTEXT
from phasetrace.models.generation.sampler import Completion
from phasetrace.models.tokenization.tokens import Tokens
from phasetrace.tasks.problem import Grade
from phasetrace.training.objectives.advantages import Floats, rewards_differ


@dataclass
class Rollouts:
    """Sampled answers with their rewards, in one group for each problem. The lists hold one group after another.

    Attributes:
        group_size: The number of samples for each problem.
        sequences: Each prompt with its answer, of which only the answer is scored.
        completions: The answers, as the sampler returned them.
        rewards: Each answer's reward, or NaN where no reward function scored it.
        grades: The task's grade of each answer. It is empty where only users' functions give rewards.
        cut_by: What cut each answer off, `max_new_tokens` or the `context`, or None for one that ended.
        max_new_tokens: The limit on an answer's length.
        context_length: The model's context, if it has a limit.
        extra_stats: Further numbers for the log, such as those of the reward functions.
    """

    group_size: int
    sequences: list[Tokens]
    completions: list[Completion]
    rewards: Floats
    grades: list[Grade]
    cut_by: list[str | None]
    max_new_tokens: int
    context_length: int | None
    extra_stats: dict[str, float]

    @property
    def group_rewards(self) -> Floats:
        """The rewards, with shape (problems, group_size)."""
        return self.rewards.reshape(-1, self.group_size)

    def __add__(self, more: "Rollouts") -> "Rollouts":
        lists = ("sequences", "completions", "grades", "cut_by")
        joined = {name: getattr(self, name) + getattr(more, name) for name in lists}
        return replace(self, rewards=np.append(self.rewards, more.rewards), **joined)

    def stats(self) -> dict[str, float]:
        """Return the numbers for the step's log: reward, accuracy, length, entropy, truncation and so on."""
        cut = np.array([not text.finished for text in self.completions]).reshape(-1, self.group_size)
        unscored, correct = np.isnan(self.rewards), self._correct()
        stats = {
            "length": np.mean([text.length for text in self.completions]),
            "entropy": sum(text.entropy for text in self.completions) / sum(len(text.ids) for text in self.completions),
            "truncated": cut.mean(),
            "truncated_by_context": self.cut_by.count(BY_CONTEXT) / cut.size,
            **({"context": self.context_length} if BY_CONTEXT in self.cut_by else {}),
            **({} if unscored.all() else {"reward": np.nanmean(self.rewards)}),
            **({"unscored": unscored.mean()} if unscored.any() else {}),
        }
        if reasoning := np.mean([text.reasoning_length for text in self.completions]):
            stats |= {"length_reasoning": reasoning, "length_answer": stats["length"] - reasoning}
        if self.grades:
            stats["accuracy"] = correct.mean()
            stats["accuracy_at_most"] = (correct | cut).mean()
            stats["share_long"] = np.mean([grade.format == "long" for grade in self.grades])
        if self.group_size > 1:
            stats["groups_equal"] = 1 - rewards_differ(self.group_rewards).mean()
            stats["groups_truncated"] = cut.any(axis=1).mean()
            if correct.size:
                stats["groups_all_wrong"] = 1 - correct.any(axis=1).mean()
                stats["groups_all_right"] = correct.all(axis=1).mean()
        return self.extra_stats | {name: float(value) for name, value in stats.items()}

    def why_no_signal(self) -> str:
        """Return the likeliest reason that these samples give no gradient, with what to do about it."""
        correct, size = self._correct(), self.group_size
        if np.isnan(self.rewards).all():
            return "the reward function scored no sample."
        if not any(text.finished for text in self.completions):
            return all_cut_reason([cause for cause in self.cut_by if cause], self.max_new_tokens, self.context_length)
        if correct.size and not correct.any():
            return (
                "every sample is wrong. RL can only amplify what the model sometimes does: start from a later "
                "checkpoint, sample more, or use easier problems."
            )
        if correct.size and correct.all():
            return "every sample is right. The model has solved these problems; use harder ones."
        groups = [self.completions[start : start + size] for start in range(0, len(self.completions), size)]
        if size > 1 and all(len(set(group)) == 1 for group in groups):
            return "the samples for each problem are identical. Raise the temperature."
        if correct.size and size > 1 and (correct.all(axis=1) | ~correct.any(axis=1)).all():
            return "each problem's samples are all right or all wrong. Use larger groups, or resample."
        return "the rewards do not tell the samples apart."

    def _correct(self) -> Any:
        """Return which samples are right, by the grades or else by rewards of 0 and 1. It is empty if neither says."""
        if self.grades:
            return np.array([grade.correct for grade in self.grades]).reshape(-1, self.group_size)
        return self.group_rewards == 1 if np.isin(self.rewards, (0, 1)).all() else np.empty((0, self.group_size), bool)


def samples_to_json(sequences: Sequence[Tokens]) -> list[list[Any]]:
    """Return sampled sequences in a form that the resume state can hold: the ids, and where the answer starts."""
    return [[tokens.ids, tokens.scored[0]] for tokens in sequences]


def samples_from_json(rows: Sequence[list[Any]]) -> list[Tokens]:
    """Return the sequences that `samples_to_json` was given."""
    return [Tokens(ids, range(start, len(ids))) for ids, start in rows]
