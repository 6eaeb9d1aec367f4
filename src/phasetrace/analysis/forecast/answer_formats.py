"""Finds whether a checkpoint has both short and long answers: by the task's own formats, or by a gap in lengths."""

from collections import Counter
from dataclasses import dataclass

import numpy as np

from phasetrace.analysis.forecast.bootstrap import Array
from phasetrace.runs.storage.rollouts import UNKNOWN, Rollouts

TRUNCATED = "truncated"
# How the formats were found: from the task's labels, or at a gap in the lengths.
BY_TASK, BY_GAP = "own", "gap"
# A rarer format's accuracy is mostly luck, which the rounds would compound.
FEWEST_SAMPLES = 10
_MOST_FORMATS = 6
# Long answers may be rare, as the paper's are. But a few bare ones among answers that reason are no format.
_LEAST_SHORT_SHARE = 0.1
# The best cut of one bell curve explains 0.64 of its variance, and that of a flat spread 0.75.
_LEAST_EXPLAINED_VARIANCE, _LEAST_RATIO = 0.85, 4


@dataclass(frozen=True)
class Formats:
    """The answer formats of one checkpoint.

    Attributes:
        names: Their names, with the shortest format first and `truncated` last.
        found_by: `BY_TASK` or `BY_GAP`.
        boundary: Where they come from lengths, the length above which an answer is long.
    """

    names: list[str]
    found_by: str
    boundary: float | None = None

    def indices(self, rollouts: Rollouts, labels: Array | None) -> Array:
        """Return the index in `names` of each rollout's format. An unlisted label joins the commonest long format."""
        if self.boundary is None and labels is not None:
            known = {name: index for index, name in enumerate(self.names)}
            indices = np.array([known.get(name, min(1, len(known) - 2)) for name in labels], np.intp)
        else:
            indices = (rollouts.length > (self.boundary or 0)).astype(np.intp)
        return np.where(rollouts.finished != 0, indices, len(self.names) - 1)


def find_formats(rollouts: Rollouts, labels: Array | None) -> Formats | None:
    """Return the formats, or None if the answers all reason. `labels` are the task's names for each rollout's."""
    finished = rollouts.finished != 0
    lengths, labels = rollouts.length[finished], np.array([], object) if labels is None else labels[finished]
    counts = Counter(labels)
    common = [name for name, n in counts.most_common(_MOST_FORMATS) if n >= FEWEST_SAMPLES and name != TRUNCATED]
    # Parity's `long` and `other` are both attempts at the long way. With no `short`, neither is its rival.
    if len(common) > 1 and ("short" in common or not {"long", "partial"} & set(common)):
        shortest = "short" if "short" in common else min(common, key=lambda name: lengths[labels == name].mean())
        if counts[shortest] >= _LEAST_SHORT_SHARE * len(lengths):
            return Formats([shortest, *(name for name in common if name != shortest), TRUNCATED], BY_TASK)
    if UNKNOWN not in lengths and (boundary := _gap_in(lengths)):
        return Formats(["short", "long", TRUNCATED], BY_GAP, boundary)
    return Formats(["short", TRUNCATED], BY_TASK) if counts["short"] > len(lengths) / 2 else None


def _gap_in(lengths: Array) -> float | None:
    """Return Otsu's threshold of the log lengths, if it separates two clusters."""
    values, counts = np.unique(lengths, return_counts=True)
    if len(values) < 2:
        return None
    logs, weights = np.log1p(values), counts / counts.sum()
    logs = logs - weights @ logs
    below = np.cumsum(weights)[:-1]
    explained = np.cumsum(weights * logs)[:-1] ** 2 / (below * (1 - below)) / (weights @ logs**2)
    best = int(explained.argmax())
    # A cut between two neighbouring lengths explains all their variance, yet they are not two ways of answering.
    is_far = lengths[lengths > values[best]].mean() >= _LEAST_RATIO * lengths[lengths <= values[best]].mean()
    is_gap = explained[best] >= _LEAST_EXPLAINED_VARIANCE and is_far and below[best] >= _LEAST_SHORT_SHARE
    return float(values[best] + values[best + 1]) / 2 if is_gap else None
