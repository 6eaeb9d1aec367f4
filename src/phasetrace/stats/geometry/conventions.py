"""The published ways to compute RankMe and alpha-ReQ, which differ in ways that change the number."""

from dataclasses import dataclass

import numpy as np

from phasetrace.errors import InputError
from phasetrace.stats.arrays import Floats


@dataclass(frozen=True)
class Convention:
    """One published way to compute RankMe and alpha.

    Attributes:
        window: The first and the last rank of the eigenvalues over which alpha is fitted, counted from 1.
        cap: How many of the largest eigenvalues RankMe uses, or None for all.
        epsilon: What is added to each eigenvalue's share before the entropy is taken.
        uncentred_singular_values: Whether RankMe uses the singular values of the uncentred features instead.
        raw_cut: Whether a text is cut at its token limit even inside a character.
    """

    window: tuple[int, int] = (12, 100)
    cap: int | None = None
    epsilon: float = 0.0
    uncentred_singular_values: bool = False
    raw_cut: bool = False

    def entropy(self, eigenvalues: Floats) -> float:
        """Return the entropy of the normalised eigenvalues, which is the logarithm of RankMe."""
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


def get_convention(name: str) -> Convention:
    """Return the convention with this name, or raise an `InputError` that lists the names."""
    if name not in CONVENTIONS:
        raise InputError(f"There is no convention {name!r}. Choose one of: {', '.join(CONVENTIONS)}.")
    return CONVENTIONS[name]
