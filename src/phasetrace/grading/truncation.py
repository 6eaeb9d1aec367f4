"""Counting the answers that were cut off before they ended, by what cut them."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

# What can cut an answer off, as a sample's `cut_by` stores it.
BY_LIMIT, BY_CONTEXT, UNKNOWN = "max_new_tokens", "context", "unknown"
# What other samplers call an answer that did not end. `length` and its like are given for either limit.
_CAUSES = {
    **dict.fromkeys(("length", "max_tokens", "max_output_tokens"), UNKNOWN),
    **dict.fromkeys((BY_CONTEXT, "model_length", "model_context_window_exceeded"), BY_CONTEXT),
    BY_LIMIT: BY_LIMIT,
}


def cause_of(finish_reason: object) -> str | None:
    """Return what cut an answer off, given the reason that its sampler gave for its end, or None if nothing did."""
    return _CAUSES.get(str(finish_reason).strip().lower())


@dataclass(frozen=True)
class Truncation:
    """How many of one variant's answers were cut off, and what that may have cost in accuracy.

    Attributes:
        answers: The number of answers, whether cut off or not.
        right: The number that were right.
        undecided: The number that were cut off and are not among the right ones. Any of them might have ended right.
        causes: The number that each cause cut off: `max_new_tokens`, `context` or `unknown`.
    """

    answers: int
    right: float
    undecided: int
    causes: dict[str, int]

    @property
    def cut(self) -> int:
        """The number of answers that were cut off."""
        return sum(self.causes.values())

    @property
    def accuracy(self) -> float:
        """The share of all answers that were right."""
        return self.right / self.answers

    @property
    def accuracy_at_most(self) -> float:
        """The accuracy if every answer that was cut off had gone on to be right."""
        return (self.right + self.undecided) / self.answers


def count_truncations(samples: Iterable[Mapping[str, Any]], max_new_tokens: int | None) -> dict[str, Truncation]:
    """Count the samples that were cut off, for each variant that has any.

    `max_new_tokens` is the limit that they were sampled under, or None where that is not known.
    """
    answers, undecided, right, longest = Counter[str](), Counter[str](), defaultdict[str, float](float), 0
    cuts = defaultdict[str, Counter[tuple[str | None, int | None]]](Counter)
    for sample in samples:
        variant, longest = sample["variant"], max(longest, sample.get("length", 0))
        answers[variant] += 1
        right[variant] += sample["correct"]
        if not sample.get("finished", True):
            undecided[variant] += not sample["correct"]
            cuts[variant][sample.get("cut_by"), sample.get("length")] += 1
    truncations = {}
    for variant in (name for name in answers if name in cuts):
        causes = Counter[str]()
        for (cut_by, length), count in cuts[variant].items():
            causes[cut_by or _infer_cause(length, max_new_tokens, longest)] += count
        truncations[variant] = Truncation(answers[variant], right[variant], undecided[variant], dict(causes))
    return truncations


def _infer_cause(length: int | None, max_new_tokens: int | None, longest: int) -> str:
    """Infer what cut off a sample that does not say, from its length: only the context cuts short of the limit."""
    if length is None:
        return UNKNOWN
    if length < (max_new_tokens or longest):
        return BY_CONTEXT
    return BY_LIMIT if max_new_tokens else UNKNOWN
