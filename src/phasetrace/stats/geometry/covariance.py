"""A covariance that is filled in pieces and merged."""

from collections.abc import Iterable

import numpy as np
from array_api_compat import array_namespace
from numpy.typing import ArrayLike

from phasetrace.errors import InputError, warn
from phasetrace.stats.geometry.arrays import Array, beside, in_float64, to_host, zeros_beside
from phasetrace.stats.geometry.eigen import Wanted
from phasetrace.stats.geometry.spectrum import ROWS_AT_ONCE, Spectrum, as_matrix, from_scatter, on_host, sample_limit


class Covariance:
    """Accumulates in float64 about the running mean, so that a large mean costs no precision."""

    def __init__(self, width: int) -> None:
        self.n = 0
        self.mean: Array = np.zeros(width)
        self.scatter: Array = np.zeros((width, width))

    @classmethod
    def _beside(cls, array: Array, width: int) -> "Covariance":
        """An empty one on the device of an array."""
        empty = cls(0)
        empty.mean, empty.scatter = zeros_beside(array, width), zeros_beside(array, width, width)
        return empty

    def update(self, features: ArrayLike) -> "Covariance":
        """Add samples, one a row."""
        return self._update(as_matrix(features))

    def merge(self, other: "Covariance") -> "Covariance":
        """Add the samples that another accumulator has seen."""
        if other.n:
            self._check_width(len(other.mean))
            self.scatter += beside(self.mean, other.scatter)
            self._shift(other.n, beside(self.mean, other.mean))
        return self

    def spectrum(self) -> Spectrum:
        spectrum = on_host(*self._leading(len))
        if message := sample_limit(self.n, len(self.mean)):
            warn(message)
        return spectrum

    def _update(self, matrix: Array) -> "Covariance":
        """From a checked matrix on the same device."""
        self._check_width(matrix.shape[1])
        for start in range(0, len(matrix), ROWS_AT_ONCE):
            rows = in_float64(matrix[start : start + ROWS_AT_ONCE])
            mean = array_namespace(rows).mean(rows, axis=0)
            # Rows about this point have their own scatter and what the shift of the mean adds, in one product.
            rows -= mean + (self.n / (self.n + len(rows))) ** 0.5 * (self.mean - mean)
            self.scatter += rows.T @ rows
            self.n += len(rows)
            self.mean = self.mean + (mean - self.mean) * (len(rows) / self.n)
        return self

    def _leading(self, wanted: Wanted | None) -> tuple[Spectrum, Array | None]:
        return from_scatter(self.scatter, self.n, self.mean, wanted)

    def _on_host(self) -> "Covariance":
        copy = Covariance(0)
        copy.n, copy.mean, copy.scatter = self.n, to_host(self.mean), to_host(self.scatter)
        return copy

    def _check_width(self, width: int) -> None:
        if width != len(self.mean):
            raise InputError(f"Features of width {width} cannot join a covariance of width {len(self.mean)}.")

    def _shift(self, n: int, mean: Array) -> None:
        """Allow for `n` more samples, or fewer, whose scatter about their own mean has been added."""
        total, shift = self.n + n, mean - self.mean
        self.scatter += shift[:, None] * (shift * (self.n * n / total))
        self.mean = self.mean + shift * (n / total)
        self.n = total


def pooled(parts: Iterable[Covariance], without: Covariance | None = None) -> Covariance:
    """Several accumulators together, less the samples of `without`."""
    parts = list(parts)
    total = Covariance._beside(parts[0].mean, len(parts[0].mean))
    for part in parts:
        total.merge(part)
    if without is not None:
        total.scatter -= without.scatter
        total._shift(-without.n, without.mean)
    return total
