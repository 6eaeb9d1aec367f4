"""The features of a probe, held so that its texts can be reweighted, counted off or left out.

With one vector a text the matrix is kept. With one vector a token it would not fit, so texts are pooled in groups.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from typing import Any, Protocol

import numpy as np
from array_api_compat import array_namespace
from numpy.typing import NDArray

from phasetrace.stats.geometry.arrays import Array, beside, in_float64, to_host, zeros_beside
from phasetrace.stats.geometry.conventions import Floats
from phasetrace.stats.geometry.covariance import Covariance, pooled
from phasetrace.stats.geometry.eigen import Wanted
from phasetrace.stats.geometry.spectrum import ROWS_AT_ONCE, Spectrum, decompose, leading, on_host
from phasetrace.stats.geometry.threads import side_by_side

GROUPS = 16
_HALVINGS = 4
_FEWEST_TEXTS = 16
# This many subsets cut the rows into cells, each of which is multiplied out once for all of them.
_SUBSETS_AT_ONCE = 4
# Few enough for their float64 copy to stay in a CPU's cache.
_ROWS_IN_CACHE = 512


def statistics_bytes(texts: int, width: int) -> int:
    """The most that summarising one `RowSample` holds: its matrix, a copy, and LAPACK's work on the covariance."""
    side = min(texts, width)
    return 8 * texts * width + 8 * (5 * side * width + 2 * min(texts, ROWS_AT_ONCE) * width)


def token_sample_bytes(texts: int, width: int) -> int:
    return 8 * width * (GROUPS * width * 5 // 4 + texts)


@dataclass(frozen=True)
class Moments:
    """Sums over subsets of samples, one subset a row, about the mean and along the leading eigenvectors.

    `head` has all second moments among the first of those, and `diagonal` the squares along each. `energy` sums the
    squares along all directions, leading or not.
    """

    count: Floats
    first: Floats
    head: Floats
    diagonal: Floats
    energy: Floats


class FeatureSample(Protocol):
    """`units` are what is drawn independently: texts, or groups of them. The work is done where the features are."""

    @property
    def texts(self) -> int: ...
    @property
    def units(self) -> int: ...
    @property
    def width(self) -> int: ...

    def leading(self, wanted: Wanted) -> tuple[Spectrum, Array]:
        """The spectrum, and its first eigenvectors."""

    def moments(self, mean: Floats, basis: Array, subsets: NDArray[np.bool_], head: int) -> Moments:
        """Each row of `subsets` marks units."""

    def prefixes(self, *, vectors: bool) -> Iterator[tuple[int, Callable[[], Spectrum]]]:
        """A sixteenth of the texts, and so on up to a half: their count, and how to get their spectrum."""

    def energies(self, mean: Floats) -> Floats:
        """Each text's summed squared distance from `mean`."""

    def counts(self) -> Floats:
        """Each text's number of vectors."""

    def without(self, texts: Sequence[int], *, vectors: bool) -> Spectrum: ...


class RowSample:
    """One vector a text. Asked for ever more of its first texts, it goes on from the covariance that it has."""

    def __init__(self, matrix: Array) -> None:
        self._matrix, self._xp = matrix, array_namespace(matrix)
        self.texts, self.width = matrix.shape
        self.units = self.texts
        self._so_far: Covariance | None = None
        self._energies: dict[bytes, Floats] = {}

    def leading(self, wanted: Wanted) -> tuple[Spectrum, Array]:
        found, self._so_far = self._of_first(self.texts, wanted), None
        return found

    def first(self, count: int, *, vectors: bool) -> Spectrum:
        return on_host(*self._of_first(count, len if vectors else None))

    def _of_first(self, count: int, wanted: Wanted | None) -> tuple[Spectrum, Array]:
        if count <= self.width:
            return leading(self._matrix[:count], wanted)
        if self._so_far is None or self._so_far.n > count:
            self._so_far = Covariance._beside(self._matrix, self.width)
        return self._so_far._update(self._matrix[self._so_far.n : count])._leading(wanted)

    def moments(self, mean: Floats, basis: Array, subsets: NDArray[np.bool_], head: int) -> Moments:
        xp, basis, members = self._xp, beside(self._matrix, basis), beside(self._matrix, subsets.astype(float))
        first, diagonal = (zeros_beside(basis, len(subsets), basis.shape[1]) for _ in range(2))
        tops, energies = [], []
        # Intervals need few digits, and a CPU multiplies twice as fast in float32. A GPU may round that to TF32.
        if isinstance(basis, np.ndarray) and self._matrix.dtype == np.float32:
            basis = basis.astype(np.float32)
        for start, centred in self._centred(mean):
            scores = xp.astype(xp.astype(centred, basis.dtype, copy=False) @ basis, xp.float64, copy=False)
            own = members[:, start : start + len(centred)]
            first += own @ scores
            diagonal += own @ scores**2
            tops.append(xp.asarray(scores[:, :head], copy=True))
            energies.append(xp.vecdot(centred, centred))
        self._energies = {mean.tobytes(): to_host(xp.concat(energies))}
        sums = map(to_host, (first, _second_moments(xp.concat(tops), subsets), diagonal))
        return Moments(subsets.sum(axis=1), *sums, subsets @ self.energies(mean))  # type: ignore[call-arg]

    def prefixes(self, *, vectors: bool) -> Iterator[tuple[int, Callable[[], Spectrum]]]:
        for halvings in range(_HALVINGS, 0, -1):
            if (count := self.texts >> halvings) >= _FEWEST_TEXTS:
                yield count, partial(self.first, count, vectors=vectors)

    def energies(self, mean: Floats) -> Floats:
        if mean.tobytes() not in self._energies:
            parts = [self._xp.vecdot(centred, centred) for _, centred in self._centred(mean)]
            self._energies = {mean.tobytes(): to_host(self._xp.concat(parts))}
        return self._energies[mean.tobytes()]

    def counts(self) -> Floats:
        return np.ones(self.texts)

    def without(self, texts: Sequence[int], *, vectors: bool) -> Spectrum:
        kept = beside(self._matrix, np.delete(np.arange(self.texts), list(texts)))
        return decompose(self._xp.take(self._matrix, kept, axis=0), vectors=vectors)

    def _centred(self, mean: Floats) -> Iterator[tuple[int, Array]]:
        there = beside(self._matrix, mean)
        return ((at, self._matrix[at : at + _ROWS_IN_CACHE] - there) for at in range(0, self.texts, _ROWS_IN_CACHE))


def _second_moments(rows: Array, subsets: NDArray[np.bool_]) -> Array:
    """Of each subset of the rows, with the shape (subsets, width, width)."""
    xp, width = array_namespace(rows), rows.shape[1]

    def of_some(own: NDArray[np.bool_]) -> Array:
        bits = 1 << np.arange(len(own))
        cells = bits @ own
        order, names = np.argsort(cells, kind="stable"), np.arange(1, 1 << len(own))
        edges, places = np.searchsorted(cells[order], [*names, 1 << len(own)]), beside(rows, order)
        parts = (xp.take(rows, places[begin:end], axis=0) for begin, end in pairwise(edges.tolist()))
        sums = xp.reshape(xp.stack([part.T @ part for part in parts]), (len(names), -1))
        return beside(rows, (bits[:, None] & names > 0).astype(float)) @ sums

    jobs = [partial(of_some, subsets[at : at + _SUBSETS_AT_ONCE]) for at in range(0, len(subsets), _SUBSETS_AT_ONCE)]
    found = side_by_side(jobs, width) if isinstance(rows, np.ndarray) else [job() for job in jobs]
    return xp.reshape(xp.concat(found), (len(subsets), width, width))


class TokenSample:
    """One vector a token, on the device of the first that it is given.

    `recompute` gives the vectors of the chosen texts again, for leaving them out.
    """

    def __init__(self, texts: int, width: int, recompute: Callable[[Sequence[int]], Iterable[Array]]) -> None:
        self.texts, self.width = texts, width
        self.units = min(GROUPS, texts)
        self._recompute = recompute
        self._accumulated: list[Covariance] = []
        self._waiting: list[list[Array]] = [[] for _ in range(self.units)]
        self._counts = np.zeros(texts)

    def add(self, text: int, vectors: Array) -> None:
        xp = self._xp = array_namespace(vectors)
        if not self._accumulated:
            self._accumulated = [Covariance._beside(vectors, self.width) for _ in range(self.units)]
            self._means, self._spreads = (
                zeros_beside(vectors, self.texts, self.width),
                zeros_beside(vectors, self.texts),
            )
        # Dealing texts round makes the groups alike even when the file is sorted by topic or length.
        group = text % self.units
        self._waiting[group].append(xp.asarray(vectors, copy=True))
        # An update costs width² however few rows it brings.
        if sum(map(len, self._waiting[group])) >= self.width // 2:
            self._flush(group)
        rows = in_float64(vectors)
        self._counts[text] = len(vectors)
        self._means[text] = xp.mean(rows, axis=0)
        self._spreads[text] = xp.sum((rows - self._means[text]) ** 2)

    def parts(self) -> Iterator[Any]:
        """What another sample of the same probe needs to `merge` this one's texts, in pieces of a group's size."""
        yield from (group._on_host() for group in self._groups)
        yield self._counts, to_host(self._means), to_host(self._spreads)

    def merge(self, at: int, part: Any) -> None:
        if at < self.units:
            self._accumulated[at].merge(part)
        else:
            for total, more in zip((self._counts, self._means, self._spreads), part, strict=True):
                total += beside(total, more)

    def _flush(self, group: int) -> Covariance:
        if self._waiting[group]:
            self._accumulated[group]._update(self._xp.concat(self._waiting[group]))
            self._waiting[group].clear()
        return self._accumulated[group]

    @property
    def _groups(self) -> list[Covariance]:
        return [self._flush(group) for group in range(self.units)]

    def leading(self, wanted: Wanted) -> tuple[Spectrum, Array]:
        return pooled(self._groups)._leading(wanted)

    def moments(self, mean: Floats, basis: Array, subsets: NDArray[np.bool_], head: int) -> Moments:
        xp, basis, there, each = self._xp, beside(self._means, basis), beside(self._means, mean), []
        for group in self._groups:
            shift, turned = group.mean - there, group.scatter @ basis
            offset = shift @ basis
            square = basis[:, :head].T @ turned[:, :head] + group.n * offset[:head, None] * offset[:head]
            diagonal = xp.sum(basis * turned, axis=0) + group.n * offset**2
            energy = xp.linalg.trace(group.scatter) + group.n * (shift @ shift)
            each.append((group.n * offset, square, diagonal, energy))
        parts = [
            np.array([group.n for group in self._groups]),
            *(to_host(xp.stack(one)) for one in zip(*each, strict=True)),
        ]
        return Moments(*(np.tensordot(subsets, part, axes=1) for part in parts))

    def prefixes(self, *, vectors: bool) -> Iterator[tuple[int, Callable[[], Spectrum]]]:
        for halvings in range(_HALVINGS, 0, -1):
            groups = self.units >> halvings
            if (count := int((np.arange(self.texts) % self.units < groups).sum())) >= _FEWEST_TEXTS:
                yield count, partial(_spectrum_of, self._groups[:groups], None, vectors)

    def energies(self, mean: Floats) -> Floats:
        distances = to_host(self._xp.sum((self._means - beside(self._means, mean)) ** 2, axis=1))
        energies: Floats = to_host(self._spreads) + self._counts * distances
        return energies

    def counts(self) -> Floats:
        return self._counts

    def without(self, texts: Sequence[int], *, vectors: bool) -> Spectrum:
        left_out = Covariance._beside(self._means, self.width)
        for features in self._recompute(texts):
            left_out._update(beside(self._means, features))
        return _spectrum_of(self._groups, left_out, vectors)


def _spectrum_of(groups: Sequence[Covariance], without: Covariance | None, vectors: bool) -> Spectrum:
    return on_host(*pooled(groups, without)._leading(len if vectors else None))
