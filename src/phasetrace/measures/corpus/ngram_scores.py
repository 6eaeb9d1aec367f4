"""The corpus's side of an alignment, which is the same for every checkpoint."""

import hashlib
from collections.abc import Sequence
from typing import Any

import numpy as np

from phasetrace.errors import InputError
from phasetrace.ngram.queries import Matches
from phasetrace.runs.records import Row
from phasetrace.stats.means import share_estimate

# Each bin of suffix lengths, by its first. The paper's table gives the share of those up to 5.
_BINS = (0, 1, 2, 3, 4, 5, 6, 8, 16, 32)
_SHORT_SUFFIX = 5
_COUNTED = ("suffix_lengths", "suffix_counts", "counts")


class NgramSide:
    """`sums` are log-probabilities by the paper's rule, which skips the tokens of probability 0."""

    def __init__(self, matches: Sequence[Matches], kind: str) -> None:
        self._matches = matches
        # Rounded, so that 1/2 · 1/3 and 1/6 tie.
        self.sums = np.array([np.log(one.probabilities[one.counts > 0]).sum() for one in matches]).round(10)
        self.sizes = np.array([len(one.counts) for one in matches])
        self._zeros = np.array([np.count_nonzero(one.counts == 0) for one in matches])
        if not np.ptp(self.sums):
            raise InputError(
                f"The ∞-gram gives all the {kind} the same probability, so there is nothing to correlate. "
                "The corpus has too little in common with them."
            )

    def with_zeros_last(self) -> Any:
        """In the order that the sums would have if 0 were a vanishingly small probability."""
        return self.sums - self._zeros * (1 - self.sums.min())

    def arrays(self) -> dict[str, Any]:
        return {
            "ngram/logprobs": self.sums,
            "ngram/tokens": self.sizes,
            "ngram/token_probabilities": np.concatenate([one.probabilities for one in self._matches]),
            "ngram/suffix_lengths": np.concatenate([one.suffix_lengths for one in self._matches]),
        }

    def digest(self) -> str:
        counts = [np.concatenate([getattr(one, name) for one in self._matches]) for name in _COUNTED]
        return hashlib.sha256(np.concatenate([self.sizes, *counts]).astype("<i8").tobytes()).hexdigest()[:16]

    def rows(self) -> list[Row]:
        lengths = self.arrays()["ngram/suffix_lengths"]
        starts = np.cumsum(self.sizes) - self.sizes

        def share(chosen: Any) -> Row:
            return share_estimate(np.add.reduceat(chosen.astype(int), starts), self.sizes)

        rows = [
            {"variant": "ngram", "metric": "zero_share", **share_estimate(self._zeros, self.sizes)},
            {"variant": "ngram", "metric": "short_suffix_share", **share(lengths <= _SHORT_SUFFIX)},
        ]
        for first, end in zip(_BINS, [*_BINS[1:], None], strict=True):
            name = f"{first}+" if end is None else str(first) + f"-{end - 1}" * (end > first + 1)
            rows.append(
                {
                    "variant": f"suffix:{name}",
                    "metric": "share",
                    **share((lengths >= first) & (lengths < (end or np.inf))),
                }
            )
        return rows
