"""Samples sorted into formats: the task's own, or two that are found from their lengths."""

from collections import Counter
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

CUT = "truncated"
OWN, GAP, MEDIAN = "own", "gap", "median"
# A rarer format's accuracy is mostly luck, which the rounds would compound.
FEWEST = 10
_MOST_FORMATS = 6
# The best cut of one bell explains 0.64 of its variance, and of a flat spread 0.75.
_SEPARATED = 0.85


@dataclass(frozen=True)
class Formats:
    """`names` has the shortest first and `CUT` last. Where they come from lengths, long ones are over `boundary`."""

    names: list[str]
    found_by: str
    boundary: float | None = None

    def places(self, samples: NDArray[Any]) -> NDArray[np.intp]:
        """A format that was too rare to stand alone joins the second, which is the commonest after the shortest."""
        if self.boundary is None:
            known = {name: at for at, name in enumerate(self.names)}
            places = np.array([known.get(name, min(1, len(known) - 2)) for name in samples["format"]], np.intp)
        else:
            places = (samples["length"] > self.boundary).astype(np.intp)
        return np.where(samples["finished"], places, len(self.names) - 1)


def find_formats(samples: NDArray[Any]) -> Formats:
    """`samples` are records with a `format`, a `length` and whether they `finished`."""
    finished = samples[samples["finished"]]
    counts = Counter(finished["format"])
    common = [name for name, count in counts.most_common(_MOST_FORMATS) if count >= FEWEST and name != CUT]
    # Parity's `long` and `other` are both attempts at the long way. With no `short`, neither is its rival.
    if len(common) > 1 and ("short" in common or not {"long", "partial"} & set(common)):
        lengths = {name: finished["length"][finished["format"] == name].mean() for name in common}
        shortest = "short" if "short" in common else min(common, key=lambda name: lengths[name])
        return Formats([shortest, *(name for name in common if name != shortest), CUT], OWN)
    if split := _split(finished["length"]):
        return Formats(["short", "long", CUT], *split)
    return Formats([next(iter(counts), "short"), CUT], OWN)


def _split(lengths: NDArray[Any]) -> tuple[str, float] | None:
    """Otsu's cut of the log lengths if it parts two clusters, and otherwise the cut nearest the median."""
    values, counts = np.unique(lengths, return_counts=True)
    if len(values) < 2:
        return None
    logs, weights = np.log1p(values), counts / counts.sum()
    logs = logs - weights @ logs
    below = np.cumsum(weights)[:-1]
    explained = np.cumsum(weights * logs)[:-1] ** 2 / (below * (1 - below)) / (weights @ logs**2)
    best = int(explained.argmax())
    # Two neighbouring lengths are explained in full, and are no two ways of answering.
    if (
        explained[best] >= _SEPARATED
        and lengths[lengths > values[best]].mean() >= 2 * lengths[lengths <= values[best]].mean()
    ):
        return GAP, float(values[best] + values[best + 1]) / 2
    middle = int(np.abs(below - 0.5).argmin())
    return MEDIAN, float(values[middle] + values[middle + 1]) / 2
