"""Sorts samples into answer formats: the task's own, or `short` and `long` as found from their lengths."""

from collections import Counter
from dataclasses import dataclass

import numpy as np

from phasetrace.analysis.forecast.bootstrap import Array

TRUNCATED = "truncated"
# How the formats were found: from the task's labels, at a gap in the lengths, or at the median length.
BY_TASK, BY_GAP, BY_MEDIAN = "own", "gap", "median"
# A rarer format's accuracy is mostly luck, which the rounds would compound.
FEWEST_SAMPLES = 10
_MOST_FORMATS = 6
# The best cut of one bell curve explains 0.64 of its variance, and that of a flat spread 0.75.
_LEAST_EXPLAINED_VARIANCE = 0.85


@dataclass(frozen=True)
class Formats:
    """The answer formats of one checkpoint.

    Attributes:
        names: Their names, with the shortest format first and `truncated` last.
        found_by: `BY_TASK`, `BY_GAP` or `BY_MEDIAN`.
        boundary: Where they come from lengths, the number of tokens above which an answer is long.
    """

    names: list[str]
    found_by: str
    boundary: float | None = None

    def indices(self, samples: Array) -> Array:
        """Return the index in `names` of each sample's format. An unlisted format joins the commonest long one."""
        if self.boundary is None:
            known = {name: index for index, name in enumerate(self.names)}
            indices = np.array([known.get(name, min(1, len(known) - 2)) for name in samples["format"]], np.intp)
        else:
            indices = (samples["length"] > self.boundary).astype(np.intp)
        return np.where(samples["finished"], indices, len(self.names) - 1)


def find_formats(samples: Array) -> Formats:
    """Return the formats of a record array of samples, which has the fields `format`, `length` and `finished`."""
    finished = samples[samples["finished"]]
    counts = Counter(finished["format"])
    common = [name for name, n in counts.most_common(_MOST_FORMATS) if n >= FEWEST_SAMPLES and name != TRUNCATED]
    # Parity's `long` and `other` are both attempts at the long way. With no `short`, neither is its rival.
    if len(common) > 1 and ("short" in common or not {"long", "partial"} & set(common)):
        lengths = {name: finished["length"][finished["format"] == name].mean() for name in common}
        shortest = "short" if "short" in common else min(common, key=lambda name: lengths[name])
        return Formats([shortest, *(name for name in common if name != shortest), TRUNCATED], BY_TASK)
    if split := _split_lengths(finished["length"]):
        return Formats(["short", "long", TRUNCATED], *split)
    return Formats([next(iter(counts), "short"), TRUNCATED], BY_TASK)


def _split_lengths(lengths: Array) -> tuple[str, float] | None:
    """Return Otsu's threshold of the log lengths if it separates two clusters, or else the cut nearest the median."""
    values, counts = np.unique(lengths, return_counts=True)
    if len(values) < 2:
        return None
    logs, weights = np.log1p(values), counts / counts.sum()
    logs = logs - weights @ logs
    below = np.cumsum(weights)[:-1]
    explained = np.cumsum(weights * logs)[:-1] ** 2 / (below * (1 - below)) / (weights @ logs**2)
    best = int(explained.argmax())
    # A cut between two neighbouring lengths explains all their variance, yet they are not two ways of answering.
    is_twice_as_long = lengths[lengths > values[best]].mean() >= 2 * lengths[lengths <= values[best]].mean()
    if explained[best] >= _LEAST_EXPLAINED_VARIANCE and is_twice_as_long:
        return BY_GAP, float(values[best] + values[best + 1]) / 2
    middle = int(np.abs(below - 0.5).argmin())
    return BY_MEDIAN, float(values[middle] + values[middle + 1]) / 2
