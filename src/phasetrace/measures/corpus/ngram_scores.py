"""The ∞-gram's scores of the answers in an alignment, which are the same for every checkpoint."""

import hashlib
from collections.abc import Sequence
from typing import Any

import numpy as np

from phasetrace import keys
from phasetrace.errors import InputError
from phasetrace.ngram.queries import Matches
from phasetrace.runs.records import Row
from phasetrace.stats.mean_intervals import share_estimate

# Each bin of suffix lengths, by its first. The paper's table gives the share of those up to 5.
_BINS = (0, 1, 2, 3, 4, 5, 6, 8, 16, 32)
_SHORT_SUFFIX = 5
_COUNTED = ("suffix_lengths", "suffix_counts", "counts")


class NgramScores:
    """The ∞-gram's scores of some continuations. `kind` says what those are, for messages.

    Attributes:
        sums: Each one's log-probability by Li et al.'s rule, which skips the tokens of probability 0.
        sizes: Each one's number of tokens.
    """

    def __init__(self, matches: Sequence[Matches], kind: str) -> None:
        self._matches = matches
        # Rounded, so that 1/2 · 1/3 and 1/6 tie.
        self.sums = np.array([np.log(row.probabilities[row.counts > 0]).sum() for row in matches]).round(10)
        self.sizes = np.array([len(row.counts) for row in matches])
        self._zeros = np.array([np.count_nonzero(row.counts == 0) for row in matches])
        if not np.ptp(self.sums):
            raise InputError(
                f"The ∞-gram gives all the {kind} the same probability, so there is nothing to correlate. "
                "The corpus has too little in common with them."
            )

    def with_zeros_last(self) -> Any:
        """Return scores that rank as the sums would if 0 were a vanishingly small probability."""
        return self.sums - self._zeros * (1 - self.sums.min())

    def arrays(self) -> dict[str, Any]:
        """Return the arrays that a measurement stores."""
        return {
            "ngram/logprobs": self.sums,
            "ngram/tokens": self.sizes,
            "ngram/token_probabilities": np.concatenate([row.probabilities for row in self._matches]),
            "ngram/suffix_lengths": np.concatenate([row.suffix_lengths for row in self._matches]),
        }

    def digest(self) -> str:
        """Return a digest of all the corpus's counts, which changes if the corpus does."""
        counts = [np.concatenate([getattr(row, name) for row in self._matches]) for name in _COUNTED]
        return hashlib.sha256(np.concatenate([self.sizes, *counts]).astype("<i8").tobytes()).hexdigest()[:16]

    def rows(self) -> list[Row]:
        """Return the shares of tokens that have probability 0, and that have a matching suffix of each length."""
        lengths = self.arrays()["ngram/suffix_lengths"]
        starts = np.cumsum(self.sizes) - self.sizes

        def share(chosen: Any) -> Row:
            return share_estimate(np.add.reduceat(chosen.astype(int), starts), self.sizes)

        rows = [
            {"variant": "ngram", "metric": "zero_share", **share_estimate(self._zeros, self.sizes)},
            {"variant": "ngram", "metric": "short_suffix_share", **share(lengths <= _SHORT_SUFFIX)},
        ]
        for first, end in zip(_BINS, [*_BINS[1:], None], strict=True):
            in_bin = (lengths >= first) & (lengths < (end or np.inf))
            rows.append({"variant": keys.suffix_variant(first, end and end - 1), "metric": "share", **share(in_bin)})
        return rows
