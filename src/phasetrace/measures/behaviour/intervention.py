"""A task's accuracy when the head or the tail of the spectrum is rescaled, removed or made noisy."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from phasetrace.errors import InputError
from phasetrace.measures.behaviour.edited_task import CONTROL, EditedTask, spanned
from phasetrace.models.activation_edits import Edit, noising, rescaling
from phasetrace.runs.records import Row
from phasetrace.settings import Count, NotNegative, Positive
from phasetrace.stats.geometry.spectrum import Spectrum
from phasetrace.stats.means import paired_estimate


@dataclass(eq=False, kw_only=True)
class Intervention(EditedTask):
    """The head is a probe's top `head` directions, and the tail all others. The other settings are `Ablation`'s.

    Each part is rescaled by each of `scales`, where 0 removes it, and gets each level of `noise`, as a share of the
    probe's total variance. A control moves every state exactly as far, along as many random directions.
    """

    head: Count = 10
    scales: Sequence[NotNegative] = (0, 0.5, 2)
    noise: Sequence[Positive] = (0.25,)
    name: str = "intervention"

    _kind = "intervention"
    _splits = True

    def __post_init__(self) -> None:
        super().__post_init__()
        self.scales, self.noise = (sorted(set(map(float, one))) for one in (self.scales, self.noise))
        if 1 in self.scales or not (self.scales or self.noise):
            raise InputError("An intervention needs a level of noise, or a scale; and a scale of 1 changes nothing.")

    def _settings(self) -> dict[str, Any]:
        return {"head": self.head, "scales": self.scales, "noise": self.noise}

    def _edits(self, spectrum: Spectrum) -> list[tuple[str, Edit]]:
        assert spectrum.mean is not None and spectrum.eigenvectors is not None
        spanned(spectrum, self.head + 1)
        mean, total, found = spectrum.mean, float(spectrum.eigenvalues.sum()), []
        # The tail has the directions that the probe does not span too.
        every = np.linalg.qr(spectrum.eigenvectors[:, : self.head], mode="complete")[0]
        for part, first, last in (("head", 1, self.head), ("tail", self.head + 1, len(mean))):
            own = every[:, first - 1 : last]
            for suffix, into in [("", own), *((CONTROL, one) for one in self._random_bases(len(mean), first, last))]:
                found += [(_scaled(part, by) + suffix, rescaling(mean, own, into, by)) for by in self.scales]
                found += [
                    (_noisy(part, level) + suffix, noising(mean, total, into, level * total, self.seed))
                    for level in self.noise
                ]
        names = list(self._moved(spectrum))
        return sorted(found, key=lambda pair: names.index(pair[0].removesuffix(CONTROL)))

    def _moved(self, spectrum: Spectrum) -> dict[str, float]:
        """Each edit's mean squared displacement on the probe, over the probe's total variance."""
        head = float(spectrum.eigenvalues[: self.head].sum() / spectrum.eigenvalues.sum())
        found: dict[str, float] = {}
        for part, share in (("head", head), ("tail", 1 - head)):
            found |= {_scaled(part, by): (by - 1) ** 2 * share for by in self.scales}
            found |= {_noisy(part, level): level for level in self.noise}
        return found

    def _more_rows(self, spectrum: Spectrum, scores: Mapping[str, NDArray[Any]]) -> list[Row]:
        rows: list[Row] = []
        for name, moved in self._moved(spectrum).items():
            rows.append(
                {"variant": name, "metric": "moved", "value": moved, "low": None, "high": None, "n": spectrum.n}
            )
            if self.controls:
                beyond = paired_estimate(scores[name + CONTROL], scores[name])
                rows.append({"variant": name, "metric": "beyond_control", **beyond})
        return rows


def _scaled(part: str, by: float) -> str:
    return f"{part}-scale-{by:g}" if by else f"{part}-remove"


def _noisy(part: str, level: float) -> str:
    return f"{part}-noise-{level:g}"
