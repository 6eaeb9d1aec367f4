"""Accumulate a covariance from features that arrive in pieces."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike

from phasetrace.errors import InputError, warn
from phasetrace.stats.arrays import Array, as_matrix, float64_copy, on_device_of, to_host, zeros_on_device_of
from phasetrace.stats.geometry.eigen import Wanted
from phasetrace.stats.geometry.spectrum import (
    Spectrum,
    add_to_scatter,
    eigendecompose_scatter,
    small_sample_warning,
    with_eigenvectors,
)


class Covariance:
    """A covariance that is filled in pieces and can be merged, for features that do not fit in memory at once.

    It accumulates in float64 about the running mean, so that a large mean costs no precision.

    Args:
        width: The number of dimensions of each sample.

    Attributes:
        n: The number of samples so far.
        mean: Their mean, of shape (width,).
        scatter: Their covariance times `n`, of shape (width, width).
    """

    def __init__(self, width: int) -> None:
        self.n = 0
        self.mean: Array = np.zeros(width)
        self.scatter: Array = np.zeros((width, width))

    @classmethod
    def on_device_of(cls, array: Array, width: int) -> "Covariance":
        """Return an empty accumulator in the library and on the device that `array` has."""
        empty = cls(0)
        empty.mean, empty.scatter = zeros_on_device_of(array, width), zeros_on_device_of(array, width, width)
        return empty

    def update(self, features: ArrayLike) -> "Covariance":
        """Add samples, and return this accumulator.

        Args:
            features: An array, a tensor or nested lists, of shape (samples, width).
        """
        return self.add_rows(as_matrix(features))

    def merge(self, other: "Covariance") -> "Covariance":
        """Add the samples that another accumulator has seen, and return this one.

        Args:
            other: An accumulator of the same width, which is left unchanged.
        """
        if other.n:
            self._check_width(len(other.mean))
            self.scatter += on_device_of(self.mean, other.scatter)
            self._shift(other.n, on_device_of(self.mean, other.mean))
        return self

    def spectrum(self) -> Spectrum:
        """Return the `Spectrum` of the samples so far, with its eigenvectors."""
        spectrum = with_eigenvectors(*self.eigendecompose(len))
        if message := small_sample_warning(self.n, len(self.mean)):
            warn(message)
        return spectrum

    def add_rows(self, matrix: Array) -> "Covariance":
        """Add the rows of a matrix that is known to be valid and on this accumulator's device. Return `self`."""
        self._check_width(matrix.shape[1])
        self.mean = add_to_scatter(self.scatter, self.n, self.mean, matrix)
        self.n += len(matrix)
        return self

    def eigendecompose(self, wanted: Wanted | None) -> tuple[Spectrum, Array | None]:
        """Return the spectrum, and on this accumulator's device the eigenvectors that are `wanted`, if any."""
        return eigendecompose_scatter(self.scatter, self.n, self.mean, wanted)

    def copy(self) -> "Covariance":
        """Return an accumulator of the same samples, on the same device, that later additions leave unchanged."""
        copy = Covariance(0)
        copy.n, copy.mean, copy.scatter = self.n, float64_copy(self.mean), float64_copy(self.scatter)
        return copy

    def to_host(self) -> "Covariance":
        """Return this accumulator with its arrays in main memory, so that it can be sent to another process."""
        copy = Covariance(0)
        copy.n, copy.mean, copy.scatter = self.n, to_host(self.mean), to_host(self.scatter)
        return copy

    def subtract(self, other: "Covariance") -> "Covariance":
        """Take out the samples of another accumulator on this device, which must have been added. Return `self`."""
        self.scatter -= other.scatter
        self._shift(-other.n, other.mean)
        return self

    def _check_width(self, width: int) -> None:
        if width != len(self.mean):
            raise InputError(f"Features of width {width} cannot join a covariance of width {len(self.mean)}.")

    def _shift(self, n: int, mean: Array) -> None:
        """Move the mean for `n` more samples, whose scatter about their own `mean` has just been added.

        A negative `n` stands for samples that have been taken out.
        """
        total, shift = self.n + n, mean - self.mean
        self.scatter += shift[:, None] * (shift * (self.n * n / total))
        self.mean = self.mean + shift * (n / total)
        self.n = total


def merge_all(parts: Sequence[Covariance]) -> Covariance:
    """Return a new accumulator with the samples of all the parts, on the first one's device."""
    total = Covariance.on_device_of(parts[0].mean, len(parts[0].mean))
    for part in parts:
        total.merge(part)
    return total
