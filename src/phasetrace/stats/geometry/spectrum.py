"""The eigenvalues of a feature covariance, and how they are computed from features."""

from dataclasses import dataclass, field, replace

import numpy as np
from array_api_compat import array_namespace
from numpy.typing import ArrayLike

from phasetrace.errors import InputError, warn
from phasetrace.settings import MAX_WIDTH
from phasetrace.stats.arrays import ROWS_AT_ONCE, Array, Floats, as_matrix, float64_copy, to_host, zeros_on_device_of
from phasetrace.stats.geometry import metrics
from phasetrace.stats.geometry.conventions import get_convention
from phasetrace.stats.geometry.eigen import Wanted, eigenvalues_of, leading_eigenvectors
from phasetrace.stats.geometry.powerlaw import MIN_RANKS, PowerLaw, Window, check_window, fit_power_law, fitting_window


@dataclass(frozen=True, eq=False)
class Spectrum:
    """The eigenvalues of a feature covariance, with methods for the metrics that are read from them. It is immutable.

    Attributes:
        eigenvalues: The variances along the principal directions. They may be given in any order, and are kept largest
            first.
        n: The number of samples behind the covariance, if that is known.
        mean: The samples' mean, of shape (width,), if that is known.
        eigenvectors: The principal directions, one column for each eigenvalue, if they are known.
    """

    eigenvalues: Floats
    n: int | None = None
    mean: Floats | None = field(default=None, repr=False)
    eigenvectors: Floats | None = field(default=None, repr=False)

    def __post_init__(self) -> None:
        values = np.asarray(self.eigenvalues, dtype=np.float64)
        if values.ndim != 1 or not np.isfinite(values).all() or not (values > 0).any():
            raise InputError("Eigenvalues must be a flat list of finite numbers, at least one of them positive.")
        if values.min() < -1e-9 * values.max():
            raise InputError(f"A covariance has no negative eigenvalue, but one here is {values.min():g}.")
        order = np.argsort(-values, kind="stable")
        self._freeze("eigenvalues", np.maximum(values[order], 0))
        if self.mean is not None:
            self._freeze("mean", np.array(self.mean, dtype=np.float64))
        if self.eigenvectors is not None:
            self._freeze("eigenvectors", np.asarray(self.eigenvectors, dtype=np.float64)[:, order])

    def _freeze(self, name: str, array: Floats) -> None:
        array.flags.writeable = False
        object.__setattr__(self, name, array)

    @classmethod
    def from_features(cls, features: ArrayLike) -> "Spectrum":
        """Return the spectrum of the features' covariance: centred, divided by their number, in float64.

        It warns if there are no more samples than dimensions, since the samples then limit the rank.

        Args:
            features: An array, a tensor or nested lists, of shape (samples, width).
        """
        matrix = as_matrix(features)
        spectrum = decompose(matrix, vectors=True)
        if message := small_sample_warning(*matrix.shape):
            warn(message)
        return spectrum

    def rankme(self, convention: str = "default") -> float:
        """Return RankMe, the effective rank: exp of the entropy of the normalised eigenvalues.

        Args:
            convention: `default`, `authors`, `reptrix` or `garrido`, which docs/methods/geometry.md compares.
        """
        rules = get_convention(convention)
        spectrum = uncentred_spectrum(self) if rules.uncentred_singular_values else self
        return float(np.exp(rules.entropy(spectrum.eigenvalues)))

    def alpha(self, convention: str = "default", *, window: Window | None = None) -> float:
        """Return alpha-ReQ, the exponent of the power law λᵢ ∝ i^-alpha that fits the eigenvalues.

        Args:
            convention: `default`, `authors`, `reptrix` or `garrido`, which docs/methods/geometry.md compares.
            window: The first and the last rank to fit, counted from 1. By default they are the convention's, scaled
                down for a short spectrum.
        """
        return self.power_law(convention, window=window).alpha

    def power_law(self, convention: str = "default", *, window: Window | None = None) -> PowerLaw:
        """Return the whole fit behind `alpha`, as a record of `alpha`, `intercept`, `r2` and `window`.

        Args:
            convention: `default`, `authors`, `reptrix` or `garrido`, which docs/methods/geometry.md compares.
            window: The first and the last rank to fit, as for `alpha`.
        """
        nonzero = int((self.eigenvalues > metrics.ZERO_SHARE * self.eigenvalues[0]).sum())
        if window is None:
            usual = get_convention(convention).window
            # The shape decides first, so that the window is the same for every checkpoint of a series.
            window = fitting_window(usual, min(len(self.eigenvalues), self.n - 1 if self.n else MAX_WIDTH))
            if window[1] > nonzero:
                window = fitting_window(usual, nonzero)
            if window[1] < MIN_RANKS:
                raise InputError(f"Alpha needs at least 4 non-zero eigenvalues, and this spectrum has {nonzero}.")
        check_window(window)
        if window[1] > nonzero:
            raise InputError(f"Alpha's window ends at rank {window[1]}, but only {nonzero} eigenvalues are non-zero.")
        return fit_power_law(self.eigenvalues, window)

    def top_share(self) -> float:
        """Return the share of the variance that lies along the first direction: λ₁ / Σλ."""
        return metrics.top_share(self.eigenvalues)

    def participation_ratio(self) -> float:
        """Return (Σλ)² / Σλ², an effective rank that weighs large eigenvalues more than RankMe does."""
        return metrics.participation_ratio(self.eigenvalues)

    def tail_rankme(self, head: int = metrics.HEAD) -> float:
        """Return RankMe without the largest eigenvalues.

        Args:
            head: How many of the largest eigenvalues to leave out.
        """
        if (value := metrics.tail_rankme(self.eigenvalues, head)) is None:
            raise InputError(f"No variance is left without the top {head} directions.")
        return value


def small_sample_warning(samples: int, width: int) -> str | None:
    """Return a warning if there are too few samples to span all `width` dimensions, and otherwise None."""
    if samples > width:
        return None
    return (
        f"The sample limits the rank: {samples:,} samples span at most {samples - 1:,} of {width:,} dimensions. "
        "Use several times more samples than dimensions, and compare only at equal sample counts."
    )


def decompose(matrix: Array, *, vectors: bool) -> Spectrum:
    """Return the spectrum of a valid (samples, width) matrix on any device, with `vectors` its eigenvectors too."""
    return with_eigenvectors(*eigendecompose(matrix, len if vectors else None))


def with_eigenvectors(spectrum: Spectrum, basis: Array | None) -> Spectrum:
    """Return the spectrum with the columns of `basis`, if any, copied to main memory as its eigenvectors."""
    return spectrum if basis is None else replace(spectrum, eigenvectors=to_host(basis))


def eigendecompose(matrix: Array, wanted: Wanted | None) -> tuple[Spectrum, Array | None]:
    """Return the spectrum of a (samples, width) matrix, and on its device the eigenvectors that are `wanted`, if any.

    It decomposes the smaller of the matrix's two Gram matrices.
    """
    n, width = matrix.shape
    xp = array_namespace(matrix)
    if n > width:
        scatter = zeros_on_device_of(matrix, width, width)
        mean = add_to_scatter(scatter, 0, zeros_on_device_of(matrix, width), matrix)
        return eigendecompose_scatter(scatter, n, mean, wanted)
    mean = xp.sum(matrix, axis=0, dtype=xp.float64) / max(n, 1)
    centred = matrix - mean
    spectrum, sample_vectors = eigendecompose_scatter(centred @ centred.T, n, mean, wanted)
    # QR rather than a division by √λ, so that directions of no variance stay orthonormal too.
    return spectrum, None if sample_vectors is None else xp.linalg.qr(centred.T @ sample_vectors)[0]


def add_to_scatter(scatter: Array, n: int, mean: Array, matrix: Array) -> Array:
    """Add a matrix's rows, in place, to the scatter matrix of `n` samples with this mean. Return the new mean.

    The scatter matrix is Σ (x - mean)(x - mean)ᵀ over the samples x, or their covariance times their number.
    """
    for start in range(0, len(matrix), ROWS_AT_ONCE):
        rows = float64_copy(matrix[start : start + ROWS_AT_ONCE])
        rows_mean = array_namespace(rows).mean(rows, axis=0)
        # Centred on this point, the rows give their own scatter and what the shift of the mean adds, in one product.
        rows -= rows_mean + (n / (n + len(rows))) ** 0.5 * (mean - rows_mean)
        scatter += rows.T @ rows
        n += len(rows)
        mean = mean + (rows_mean - mean) * (len(rows) / n)
    return mean


def eigendecompose_scatter(scatter: Array, n: int, mean: Array, wanted: Wanted | None) -> tuple[Spectrum, Array | None]:
    """Return the spectrum of the scatter matrix of `n` samples, and the eigenvectors that are `wanted`, if any.

    The spectrum is in main memory. The eigenvectors stay on the scatter matrix's device.
    """
    if n < 2:
        raise InputError(f"A spectrum needs at least two samples, not {n}.")
    xp = array_namespace(scatter)
    mean, diagonal = np.split(to_host(xp.concat([mean, xp.linalg.diagonal(scatter)])), [len(mean)])
    # No entry is larger than the diagonal's largest.
    if not np.isfinite(diagonal).all():
        raise InputError("The features are too large to square in float64. Rescale them.")
    if diagonal.sum() / n <= 1e-24 * (mean @ mean):
        raise InputError("The features are the same for every sample, so they have no spectrum.")

    def variances(values: Floats) -> Floats:
        return np.maximum(values[:n], 0) / n

    if wanted is None:
        return Spectrum(variances(eigenvalues_of(scatter)), n, mean), None
    values, basis = leading_eigenvectors(scatter, lambda values: min(n, wanted(variances(values))))
    return Spectrum(variances(values), n, mean), basis


def uncentred_spectrum(spectrum: Spectrum) -> Spectrum:
    """Return the spectrum of the features' second moment about the origin, as Garrido's RankMe needs it."""
    if spectrum.mean is None or spectrum.eigenvectors is None:
        raise InputError("Garrido's RankMe needs the mean and eigenvectors: use Spectrum.from_features.")
    factor = np.vstack([(spectrum.eigenvectors * np.sqrt(spectrum.eigenvalues)).T, spectrum.mean])
    _, singular, basis = np.linalg.svd(factor, full_matrices=False)
    return Spectrum(singular**2, spectrum.n, np.zeros_like(spectrum.mean), basis.T)
