"""Counting the answers that were cut off before they ended, by what cut them."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

BY_LIMIT, BY_CONTEXT, UNKNOWN = "max_new_tokens", "context", "unknown"


@dataclass(frozen=True)
class Truncation:
    """Of one variant's `answers`, how many were `right`, and how many were cut off by each of the `causes`.

    `undecided` counts the cut answers that are not among the right ones. Any of them might have ended right.
    """

    answers: int
    right: float
    undecided: int
    causes: dict[str, int]

    @property
    def cut(self) -> int:
        return sum(self.causes.values())

    @property
    def accuracy(self) -> float:
        return self.right / self.answers

    @property
    def accuracy_at_most(self) -> float:
        return (self.right + self.undecided) / self.answers


def count_truncations(samples: Iterable[Mapping[str, Any]], max_new_tokens: int | None) -> dict[str, Truncation]:
    """The counts for each variant that has a cut answer. `max_new_tokens` is None where it is not known."""
    answers, undecided, right, longest = Counter[str](), Counter[str](), defaultdict[str, float](float), 0
    cuts = defaultdict[str, Counter[tuple[str | None, int | None]]](Counter)
    for sample in samples:
        variant, longest = sample["variant"], max(longest, sample.get("length", 0))
        answers[variant] += 1
        right[variant] += sample["correct"]
        if not sample.get("finished", True):
            undecided[variant] += not sample["correct"]
            cuts[variant][sample.get("cut_by"), sample.get("length")] += 1
    found = {}
    for variant in (one for one in answers if one in cuts):
        causes = Counter[str]()
        for (cut_by, length), count in cuts[variant].items():
            causes[cut_by or _cause(length, max_new_tokens, longest)] += count
        found[variant] = Truncation(answers[variant], right[variant], undecided[variant], dict(causes))
    return found


def _cause(length: int | None, max_new_tokens: int | None, longest: int) -> str:
    """A sample that does not record its cause shows it by its length: only the context cuts short of the limit."""
    if length is None:
        return UNKNOWN
    if length < (max_new_tokens or longest):
        return BY_CONTEXT
    return BY_LIMIT if max_new_tokens else UNKNOWN
