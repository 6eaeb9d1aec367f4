"""The published ways to compute RankMe and alpha-ReQ, which differ in ways that change the number."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from phasetrace.errors import InputError

Floats = NDArray[np.float64]


@dataclass(frozen=True)
class Convention:
    window: tuple[int, int] = (12, 100)
    cap: int | None = None
    epsilon: float = 0.0
    uncentred_singular_values: bool = False
    # Whether a text is cut at its token limit even inside a character.
    raw_cut: bool = False

    def entropy(self, eigenvalues: Floats) -> float:
        """The logarithm of RankMe."""
        weights = eigenvalues[: self.cap]
        if self.uncentred_singular_values:
            weights = np.sqrt(weights)
        shares = weights / weights.sum() + self.epsilon
        shares = shares[shares > 0]
        return float(-(shares * np.log(shares)).sum())


CONVENTIONS = {
    "default": Convention(),
    "authors": Convention(cap=2048, epsilon=1e-7, raw_cut=True),
    "reptrix": Convention(window=(11, 100), cap=2048, epsilon=1e-7),
    "garrido": Convention(uncentred_singular_values=True),
}


def convention_named(name: str) -> Convention:
    if name not in CONVENTIONS:
        raise InputError(f"There is no convention {name!r}. Choose one of: {', '.join(CONVENTIONS)}.")
    return CONVENTIONS[name]
