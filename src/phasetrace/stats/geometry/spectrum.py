"""The eigenvalues of a feature covariance, and the numbers read from them."""

from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from array_api_compat import array_namespace
from numpy.typing import ArrayLike, NDArray

from phasetrace.errors import InputError, warn
from phasetrace.settings import MAX_WIDTH
from phasetrace.stats.geometry import metrics
from phasetrace.stats.geometry.arrays import Array, to_host, zeros_beside
from phasetrace.stats.geometry.conventions import Floats, convention_named
from phasetrace.stats.geometry.eigen import Wanted, eigenvalues_of, leading_eigenvectors
from phasetrace.stats.geometry.powerlaw import MIN_RANKS, PowerLaw, Window, check_window, fit_power_law, fitting_window

ROWS_AT_ONCE = 4096


@dataclass(frozen=True, eq=False)
class Spectrum:
    """Eigenvalues, largest first, of the covariance of `n` samples. `eigenvectors` has one column for each."""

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
        """The spectrum of a matrix with one row a sample: centred, divided by the row count, in float64."""
        matrix = as_matrix(features)
        spectrum = decompose(matrix, vectors=True)
        if message := sample_limit(*matrix.shape):
            warn(message)
        return spectrum

    def rankme(self, convention: str = "default") -> float:
        """The effective rank: exp of the entropy of the normalised eigenvalues."""
        rules = convention_named(convention)
        spectrum = about_origin(self) if rules.uncentred_singular_values else self
        return float(np.exp(rules.entropy(spectrum.eigenvalues)))

    def alpha(self, convention: str = "default", *, window: Window | None = None) -> float:
        """Alpha-ReQ: the exponent of λᵢ ∝ i^-alpha."""
        return self.power_law(convention, window=window).alpha

    def power_law(self, convention: str = "default", *, window: Window | None = None) -> PowerLaw:
        """The fit behind alpha, with its window and R²."""
        nonzero = int((self.eigenvalues > metrics.ZERO_SHARE * self.eigenvalues[0]).sum())
        if window is None:
            usual = convention_named(convention).window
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
        """The share of the variance along the first direction."""
        return metrics.top_share(self.eigenvalues)

    def participation_ratio(self) -> float:
        """(Σλ)² / Σλ²: an effective rank that weighs the head more than RankMe does."""
        return metrics.participation_ratio(self.eigenvalues)

    def tail_rankme(self, head: int = metrics.HEAD) -> float:
        """RankMe without the `head` largest eigenvalues."""
        if (value := metrics.tail_rankme(self.eigenvalues, head)) is None:
            raise InputError(f"No variance is left without the top {head} directions.")
        return value


def as_matrix(features: Any) -> NDArray[Any]:
    """A checked, finite, two-dimensional array of real numbers, not copied if it already is one."""
    if hasattr(features, "detach"):
        features = features.detach().cpu().double()
    try:
        matrix = np.asarray(features)
    except ValueError:
        raise InputError("The rows of the feature matrix differ in length.") from None
    if matrix.ndim != 2 or matrix.dtype.kind not in "fiub" or not matrix.shape[1]:
        raise InputError(
            f"Features must be real numbers with one row a sample, not {matrix.dtype} of shape {matrix.shape}."
        )
    if matrix.shape[1] > MAX_WIDTH:
        raise InputError(f"Features of width {matrix.shape[1]:,} exceed the limit of {MAX_WIDTH:,}. Transposed?")
    for start in range(0, len(matrix), ROWS_AT_ONCE):
        finite = np.isfinite(matrix[start : start + ROWS_AT_ONCE]).all(axis=1)
        if not finite.all():
            raise InputError(f"Row {start + int(finite.argmin()) + 1} of the features holds NaN or infinity.")
    return matrix


def sample_limit(samples: int, width: int) -> str | None:
    if samples > width:
        return None
    return (
        f"The sample limits the rank: {samples:,} samples span at most {samples - 1:,} of {width:,} dimensions. "
        "Use several times more samples than dimensions, and compare only at equal sample counts."
    )


def decompose(matrix: Array, *, vectors: bool) -> Spectrum:
    """The spectrum of a checked matrix, on whichever device that is."""
    return on_host(*leading(matrix, len if vectors else None))


def on_host(spectrum: Spectrum, basis: Array | None) -> Spectrum:
    return spectrum if basis is None else replace(spectrum, eigenvectors=to_host(basis))


def leading(matrix: Array, wanted: Wanted | None) -> tuple[Spectrum, Array | None]:
    """The spectrum and the first eigenvectors, from the smaller of a matrix's two Gram matrices."""
    n, width = matrix.shape
    xp = array_namespace(matrix)
    mean = xp.sum(matrix, axis=0, dtype=xp.float64) / max(n, 1)
    if n > width:
        scatter = zeros_beside(matrix, width, width)
        for start in range(0, n, ROWS_AT_ONCE):
            centred = matrix[start : start + ROWS_AT_ONCE] - mean
            scatter += centred.T @ centred
        return from_scatter(scatter, n, mean, wanted)
    centred = matrix - mean
    spectrum, dual = from_scatter(centred @ centred.T, n, mean, wanted)
    # QR rather than a division by √λ, so that directions of no variance stay orthonormal too.
    return spectrum, None if dual is None else xp.linalg.qr(centred.T @ dual)[0]


def from_scatter(scatter: Array, n: int, mean: Array, wanted: Wanted | None) -> tuple[Spectrum, Array | None]:
    """The spectrum is on the host. The eigenvectors that are `wanted` stay on the device of the scatter matrix."""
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


def about_origin(spectrum: Spectrum) -> Spectrum:
    """The spectrum of the uncentred second moment."""
    if spectrum.mean is None or spectrum.eigenvectors is None:
        raise InputError("Garrido's RankMe needs the mean and eigenvectors: use Spectrum.from_features.")
    factor = np.vstack([(spectrum.eigenvectors * np.sqrt(spectrum.eigenvalues)).T, spectrum.mean])
    _, singular, basis = np.linalg.svd(factor, full_matrices=False)
    return Spectrum(singular**2, spectrum.n, np.zeros_like(spectrum.mean), basis.T)
