"""Symmetric eigenproblems, with no more work than is asked for. Eigenvalues come largest first, on the host."""

from collections.abc import Callable

import numpy as np
from array_api_compat import array_namespace
from scipy.linalg import eigh_tridiagonal, eigvalsh_tridiagonal, lapack

from phasetrace.stats.geometry.arrays import Array, to_host
from phasetrace.stats.geometry.conventions import Floats

# Below this size, a matrix is done before any saving pays.
_LARGE = 1024

# From all eigenvalues to the number of eigenvectors that are wanted.
Wanted = Callable[[Floats], int]


def eigenvalues_of(matrix: Array) -> Floats:
    return to_host(array_namespace(matrix).linalg.eigvalsh(matrix))[::-1]


def leading_eigenvectors(matrix: Array, wanted: Wanted) -> tuple[Floats, Array]:
    """All eigenvalues, and the first eigenvectors as columns, on the matrix's device."""
    if isinstance(matrix, np.ndarray) and len(matrix) >= _LARGE:
        return _by_lapack(matrix, wanted)
    xp = array_namespace(matrix)
    ascending, vectors = xp.linalg.eigh(matrix)
    values = to_host(ascending)[::-1]
    return values, xp.flip(vectors[:, len(values) - min(len(values), wanted(values)) :], axis=1)


def _by_lapack(matrix: Floats, wanted: Wanted) -> tuple[Floats, Floats]:
    """`eigh` in its three steps, since on a CPU the last two cost most, and in proportion to the vectors."""
    size = len(matrix)
    reflectors, diagonal, beside, scales, _ = lapack.dsytrd(matrix.T, lower=True, lwork=64 * size)
    values = eigvalsh_tridiagonal(diagonal, beside, lapack_driver="sterf")[::-1]
    count = min(size, wanted(values))
    some = {"select": "i", "select_range": (size - count, size - 1), "lapack_driver": "stemr"}
    vectors = eigh_tridiagonal(diagonal, beside, **some if count <= size // 4 else {})[1][:, ::-1][:, :count]
    vectors[1:] = lapack.dormqr("L", "N", reflectors[1:, :-1], scales, vectors[1:], lwork=64 * size + 4160)[0]
    return values, np.ascontiguousarray(vectors)
