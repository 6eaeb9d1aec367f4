"""A task's accuracy when the representation keeps, or loses, some of its eigendirections."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from phasetrace.errors import InputError
from phasetrace.measures.behaviour.edited_task import CONTROL, EditedTask, spanned
from phasetrace.models.activation_edits import Edit, projection
from phasetrace.settings import Count
from phasetrace.stats.geometry.spectrum import Spectrum


@dataclass(eq=False, kw_only=True)
class Ablation(EditedTask):
    """Keeps and removes the `top` k directions of a probe's spectrum, and each of `bands`, as (first, last) ranks.

    Each also gets `controls` random subspaces of its size. `texts` is a probe as `Geometry` takes it, and
    `probe_limit` and `max_tokens` are its. Written answers are greedy.
    """

    top: Sequence[Count] = (10, 50)
    bands: Sequence[Sequence[Count]] = ()
    name: str = "ablation"

    _kind = "ablation"
    _splits = True

    def __post_init__(self) -> None:
        super().__post_init__()
        if any(len(band) != 2 or band[0] > band[1] for band in self.bands) or not (self.top or self.bands):
            raise InputError("An ablation needs a top k, or a band of ranks such as 11 to 50.")
        self._spans = sorted({(1, k) for k in self.top} | {(band[0], band[1]) for band in self.bands})

    def _settings(self) -> dict[str, Any]:
        return {"ranks": [list(span) for span in self._spans]}

    def _edits(self, spectrum: Spectrum) -> list[tuple[str, Edit]]:
        assert spectrum.mean is not None and spectrum.eigenvectors is not None
        spanned(spectrum, max(last for _, last in self._spans))
        found = []
        for first, last in self._spans:
            ranks = str(last) if first == 1 else f"{first}-{last}"
            bases = [(ranks, spectrum.eigenvectors[:, first - 1 : last])]
            bases += [(ranks + CONTROL, basis) for basis in self._random_bases(len(spectrum.mean), first, last)]
            found += [
                (f"{verb}-{name}", projection(spectrum.mean, basis, keep=verb == "keep"))
                for name, basis in bases
                for verb in ("keep", "remove")
            ]
        return found
