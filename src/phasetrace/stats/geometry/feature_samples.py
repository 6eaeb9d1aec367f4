"""Hold a probe's features so that its texts can be reweighted, subsampled or left out.

With one vector a text, the matrix is kept. With one vector a token it would not fit, so texts are pooled in groups.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from typing import Any, Protocol

import numpy as np
from array_api_compat import array_namespace
from numpy.typing import NDArray

from phasetrace.stats.arrays import ROWS_AT_ONCE, Array, Floats, float64_copy, on_device_of, to_host, zeros_on_device_of
from phasetrace.stats.geometry.covariance import Covariance, merge_all
from phasetrace.stats.geometry.eigen import Wanted
from phasetrace.stats.geometry.spectrum import Spectrum, decompose, eigendecompose, with_eigenvectors
from phasetrace.stats.geometry.threads import run_in_threads

# With one vector a token, texts are pooled in this many groups, each with a covariance of its own.
GROUPS = 16
_HALVINGS = 4
_MIN_TEXTS = 16
# This many subsets cut the rows into cells, each of which is multiplied out once for all of them.
_SUBSETS_AT_ONCE = 4
# These rows are few enough for their float64 copy to stay in a CPU's cache.
_ROWS_IN_CACHE = 512


def statistics_bytes(texts: int, width: int) -> int:
    """Return the peak bytes for summarising a `RowSample`: its matrix, a copy, and two eigenproblems' workspace."""
    side = min(texts, width)
    return 8 * texts * width + 8 * (7 * side * width + 2 * min(texts, ROWS_AT_ONCE) * width)


def token_sample_bytes(texts: int, width: int) -> int:
    """Return the bytes that a `TokenSample` of this many texts holds."""
    return 8 * width * (GROUPS * width * 5 // 4 + texts)


@dataclass(frozen=True)
class Moments:
    """Sums over subsets of the feature vectors, centred and projected on the leading eigenvectors.

    Attributes:
        count: The number of vectors in each subset, of shape (subsets,).
        first: The sums along each leading eigenvector, of shape (subsets, leading).
        head: All second moments among the first `head` of those, of shape (subsets, head, head).
        diagonal: The sums of squares along each leading eigenvector, of shape (subsets, leading).
        energy: The sum of squares along all directions, leading or not, of shape (subsets,).
    """

    count: Floats
    first: Floats
    head: Floats
    diagonal: Floats
    energy: Floats


class FeatureSample(Protocol):
    """The features of a probe's texts, with what the statistics ask of them. The work runs on their device.

    Attributes:
        texts: The number of texts.
        units: The number of independent draws that intervals are based on: the texts, or groups of them.
        width: The number of dimensions of a feature vector.
        counts: Each text's number of vectors.
        is_on_host: Whether the features are NumPy arrays, so that the CPU's threads do the work.
    """

    texts: int
    units: int
    width: int
    counts: Floats
    is_on_host: bool

    def eigendecompose(self, wanted: Wanted) -> tuple[Spectrum, Array]:
        """Return the spectrum of all the features, and as many leading eigenvectors as are `wanted`."""

    def moments(self, mean: Floats, basis: Array, subsets: NDArray[np.bool_], head: int) -> Moments:
        """Return the moments about `mean` along the columns of `basis`, for each subset of the units.

        `subsets` is a mask of shape (subsets, units). Cross products are summed among the first `head` columns alone.
        """

    def prefixes(self, *, vectors: bool) -> Iterator[tuple[int, Callable[[], Spectrum]]]:
        """Yield subsamples from a sixteenth to a half of the texts: a count, and a function for the spectrum.

        Those functions change nothing in the sample, so they may run while `eigendecompose` does.
        """

    def energies(self, mean: Floats) -> Floats:
        """Return for each text the sum of its vectors' squared distances from `mean`."""

    def without(self, texts: Sequence[int], *, vectors: bool) -> Spectrum:
        """Return the spectrum without the texts at these indices, with `vectors` its eigenvectors too."""

    def without_coordinates(self, coordinates: Sequence[int], *, vectors: bool) -> Spectrum:
        """Return the spectrum without these coordinates, with `vectors` its eigenvectors too."""

    def scores(self, mean: Floats, basis: Floats) -> Floats:
        """Return how far each text's mean vector lies from `mean` along each column of `basis`."""


class RowSample:
    """A `FeatureSample` with one vector a text, held as a matrix of shape (texts, width).

    When it is asked for ever more of its first texts, it extends the covariance that it already has.
    """

    def __init__(self, matrix: Array) -> None:
        self._matrix, self._xp = matrix, array_namespace(matrix)
        self.texts, self.width = matrix.shape
        self.units = self.texts
        self.counts, self.is_on_host = np.ones(self.texts), isinstance(matrix, np.ndarray)
        self._prefix: Covariance | None = None
        self._energies: dict[bytes, Floats] = {}

    def eigendecompose(self, wanted: Wanted) -> tuple[Spectrum, Array]:
        decomposition, self._prefix = self._decompose_first(self.texts, wanted), None
        return decomposition

    def first(self, count: int, *, vectors: bool) -> Spectrum:
        """Return the spectrum of the first `count` texts, with `vectors` its eigenvectors too."""
        return with_eigenvectors(*self._decompose_first(count, len if vectors else None))

    def _decompose_first(self, count: int, wanted: Wanted | None) -> tuple[Spectrum, Array]:
        if count <= self.width:
            return eigendecompose(self._matrix[:count], wanted)
        return self._covariance_of_first(count).eigendecompose(wanted)

    def _covariance_of_first(self, count: int) -> Covariance:
        if self._prefix is None or self._prefix.n > count:
            self._prefix = Covariance.on_device_of(self._matrix, self.width)
        return self._prefix.add_rows(self._matrix[self._prefix.n : count])

    def moments(self, mean: Floats, basis: Array, subsets: NDArray[np.bool_], head: int) -> Moments:
        xp, basis = self._xp, on_device_of(self._matrix, basis)
        members = on_device_of(self._matrix, subsets.astype(float))
        first, diagonal = (zeros_on_device_of(basis, len(subsets), basis.shape[1]) for _ in range(2))
        head_scores, energies = [], []
        # Intervals need few digits, and a CPU multiplies twice as fast in float32. A GPU may round that to TF32.
        if isinstance(basis, np.ndarray) and self._matrix.dtype == np.float32:
            basis = basis.astype(np.float32)
        for start, centred in self._centred(mean):
            scores = xp.astype(xp.astype(centred, basis.dtype, copy=False) @ basis, xp.float64, copy=False)
            chunk_members = members[:, start : start + len(centred)]
            first += chunk_members @ scores
            diagonal += chunk_members @ scores**2
            head_scores.append(xp.asarray(scores[:, :head], copy=True))
            energies.append(xp.vecdot(centred, centred))
        self._energies = {mean.tobytes(): to_host(xp.concat(energies))}
        sums = map(to_host, (first, _second_moments(xp.concat(head_scores), subsets), diagonal))
        return Moments(subsets.sum(axis=1), *sums, subsets @ self.energies(mean))  # type: ignore[call-arg]

    def prefixes(self, *, vectors: bool) -> Iterator[tuple[int, Callable[[], Spectrum]]]:
        for halvings in range(_HALVINGS, 0, -1):
            if (count := self.texts >> halvings) >= max(_MIN_TEXTS, self.width + 1):
                yield count, partial(_spectrum_of, self._covariance_of_first(count).copy(), vectors)
            elif count >= _MIN_TEXTS:
                yield count, partial(decompose, self._matrix[:count], vectors=vectors)

    def energies(self, mean: Floats) -> Floats:
        if mean.tobytes() not in self._energies:
            parts = [self._xp.vecdot(centred, centred) for _, centred in self._centred(mean)]
            self._energies = {mean.tobytes(): to_host(self._xp.concat(parts))}
        return self._energies[mean.tobytes()]

    def without(self, texts: Sequence[int], *, vectors: bool) -> Spectrum:
        kept = on_device_of(self._matrix, np.delete(np.arange(self.texts), list(texts)))
        return decompose(self._xp.take(self._matrix, kept, axis=0), vectors=vectors)

    def without_coordinates(self, coordinates: Sequence[int], *, vectors: bool) -> Spectrum:
        kept = on_device_of(self._matrix, np.delete(np.arange(self.width), list(coordinates)))
        return decompose(self._xp.take(self._matrix, kept, axis=1), vectors=vectors)

    def scores(self, mean: Floats, basis: Floats) -> Floats:
        columns = on_device_of(self._matrix, basis)
        return to_host(self._xp.concat([centred @ columns for _, centred in self._centred(mean)]))

    def _centred(self, mean: Floats) -> Iterator[tuple[int, Array]]:
        """Yield the matrix less `mean` in chunks of rows, each after the index of its first row."""
        centre = on_device_of(self._matrix, mean)
        for start in range(0, self.texts, _ROWS_IN_CACHE):
            yield start, self._matrix[start : start + _ROWS_IN_CACHE] - centre


def _second_moments(rows: Array, subsets: NDArray[np.bool_]) -> Array:
    """Return XᵀX for each subset X of the rows, with the shape (subsets, width, width)."""
    xp, width = array_namespace(rows), rows.shape[1]

    def moments_of_batch(batch: NDArray[np.bool_]) -> Array:
        bits = 1 << np.arange(len(batch))
        cells = bits @ batch
        order, cell_ids = np.argsort(cells, kind="stable"), np.arange(1, 1 << len(batch))
        edges, row_order = np.searchsorted(cells[order], [*cell_ids, 1 << len(batch)]), on_device_of(rows, order)
        parts = (xp.take(rows, row_order[begin:end], axis=0) for begin, end in pairwise(edges.tolist()))
        sums = xp.reshape(xp.stack([part.T @ part for part in parts]), (len(cell_ids), -1))
        return on_device_of(rows, (bits[:, None] & cell_ids > 0).astype(float)) @ sums

    starts = range(0, len(subsets), _SUBSETS_AT_ONCE)
    jobs = [partial(moments_of_batch, subsets[start : start + _SUBSETS_AT_ONCE]) for start in starts]
    moments = run_in_threads(jobs, width) if isinstance(rows, np.ndarray) else [job() for job in jobs]
    return xp.reshape(xp.concat(moments), (len(subsets), width, width))


class TokenSample:
    """A `FeatureSample` with one vector a token, held as a covariance for each group of texts.

    It lives on the device of the first vectors that it is given. `recompute` must return the vectors of the chosen
    texts again, which is needed to leave them out.
    """

    def __init__(self, texts: int, width: int, recompute: Callable[[Sequence[int]], Iterable[Array]]) -> None:
        self.texts, self.width = texts, width
        self.units = min(GROUPS, texts)
        self._recompute = recompute
        self._accumulated: list[Covariance] = []
        self._pending: list[list[Array]] = [[] for _ in range(self.units)]
        self.counts, self.is_on_host = np.zeros(texts), True

    def add(self, text: int, vectors: Array) -> None:
        """Add the vectors, of shape (tokens, width), of the text with this index."""
        xp = self._xp = array_namespace(vectors)
        if not self._accumulated:
            self.is_on_host = isinstance(vectors, np.ndarray)
            self._accumulated = [Covariance.on_device_of(vectors, self.width) for _ in range(self.units)]
            self._means = zeros_on_device_of(vectors, self.texts, self.width)
            self._squares_about_means = zeros_on_device_of(vectors, self.texts)
        # Taking the groups in turn makes them alike even when the file is sorted by topic or length.
        group = text % self.units
        self._pending[group].append(xp.asarray(vectors, copy=True))
        # An update costs width² however few rows it brings.
        if sum(map(len, self._pending[group])) >= self.width // 2:
            self._flush(group)
        rows = float64_copy(vectors)
        self.counts[text] = len(vectors)
        self._means[text] = xp.mean(rows, axis=0)
        self._squares_about_means[text] = xp.sum((rows - self._means[text]) ** 2)

    def parts(self) -> Iterator[Any]:
        """Yield what another process's sample needs to `merge` these texts, in pieces of one group's size."""
        yield from (group.to_host() for group in self._groups)
        yield self.counts, to_host(self._means), to_host(self._squares_about_means)

    def merge(self, index: int, part: Any) -> None:
        """Add the piece that another sample of the same probe yielded at this index of its `parts`."""
        if index < self.units:
            self._accumulated[index].merge(part)
        else:
            for total, addend in zip((self.counts, self._means, self._squares_about_means), part, strict=True):
                total += on_device_of(total, addend)

    def _flush(self, group: int) -> Covariance:
        """Add a group's pending vectors to its covariance, and return that."""
        if self._pending[group]:
            self._accumulated[group].add_rows(self._xp.concat(self._pending[group]))
            self._pending[group].clear()
        return self._accumulated[group]

    @property
    def _groups(self) -> list[Covariance]:
        return [self._flush(group) for group in range(self.units)]

    def eigendecompose(self, wanted: Wanted) -> tuple[Spectrum, Array]:
        return merge_all(self._groups).eigendecompose(wanted)

    def moments(self, mean: Floats, basis: Array, subsets: NDArray[np.bool_], head: int) -> Moments:
        xp, basis, centre, by_group = self._xp, on_device_of(self._means, basis), on_device_of(self._means, mean), []
        for group in self._groups:
            shift, projected = group.mean - centre, group.scatter @ basis
            offset = shift @ basis
            square = basis[:, :head].T @ projected[:, :head] + group.n * offset[:head, None] * offset[:head]
            diagonal = xp.sum(basis * projected, axis=0) + group.n * offset**2
            energy = xp.linalg.trace(group.scatter) + group.n * (shift @ shift)
            by_group.append((group.n * offset, square, diagonal, energy))
        counts = np.array([group.n for group in self._groups])
        sums = [to_host(xp.stack(column)) for column in zip(*by_group, strict=True)]
        return Moments(*(np.tensordot(subsets, part, axes=1) for part in (counts, *sums)))

    def prefixes(self, *, vectors: bool) -> Iterator[tuple[int, Callable[[], Spectrum]]]:
        for halvings in range(_HALVINGS, 0, -1):
            groups = self.units >> halvings
            if (count := int((np.arange(self.texts) % self.units < groups).sum())) >= _MIN_TEXTS:
                yield count, partial(_merged_spectrum, self._groups[:groups], vectors)

    def energies(self, mean: Floats) -> Floats:
        distances = to_host(self._xp.sum((self._means - on_device_of(self._means, mean)) ** 2, axis=1))
        return np.asarray(to_host(self._squares_about_means) + self.counts * distances)

    def without(self, texts: Sequence[int], *, vectors: bool) -> Spectrum:
        left_out = Covariance.on_device_of(self._means, self.width)
        for features in self._recompute(texts):
            left_out.add_rows(on_device_of(self._means, features))
        return _spectrum_of(merge_all(self._groups).subtract(left_out), vectors)

    def without_coordinates(self, coordinates: Sequence[int], *, vectors: bool) -> Spectrum:
        total = merge_all(self._groups)
        kept = on_device_of(self._means, np.delete(np.arange(self.width), list(coordinates)))
        total.mean, total.scatter = total.mean[kept], total.scatter[kept][:, kept]
        return _spectrum_of(total, vectors)

    def scores(self, mean: Floats, basis: Floats) -> Floats:
        return to_host((self._means - on_device_of(self._means, mean)) @ on_device_of(self._means, basis))


def _spectrum_of(covariance: Covariance, vectors: bool) -> Spectrum:
    return with_eigenvectors(*covariance.eigendecompose(len if vectors else None))


def _merged_spectrum(groups: Sequence[Covariance], vectors: bool) -> Spectrum:
    return _spectrum_of(merge_all(groups), vectors)
