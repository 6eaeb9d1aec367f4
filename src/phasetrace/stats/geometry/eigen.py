"""Eigendecompose symmetric matrices, computing only the eigenvectors that are needed."""

from collections.abc import Callable
from contextlib import suppress

import numpy as np
from array_api_compat import array_namespace
from scipy.linalg import eigh_tridiagonal, eigvalsh_tridiagonal, lapack

from phasetrace.stats.arrays import Array, Floats, to_host

# A smaller matrix is decomposed whole so quickly that skipping eigenvectors gains nothing.
_MIN_SIZE_FOR_LAPACK = 1024

# Given all eigenvalues, it returns how many eigenvectors are wanted. `len` asks for all of them.
Wanted = Callable[[Floats], int]


def eigenvalues_of(matrix: Array) -> Floats:
    """Return the eigenvalues of a symmetric matrix as a NumPy array, largest first."""
    return to_host(array_namespace(matrix).linalg.eigvalsh(matrix))[::-1]


def leading_eigenvectors(matrix: Array, wanted: Wanted) -> tuple[Floats, Array]:
    """Return all eigenvalues of a symmetric matrix, and as many leading eigenvectors as are `wanted`.

    The eigenvalues are a NumPy array, largest first. The eigenvectors are columns, on the matrix's device.
    """
    if isinstance(matrix, np.ndarray) and len(matrix) >= _MIN_SIZE_FOR_LAPACK:
        # The quick method can fail to part a tight cluster of eigenvalues. Divide and conquer, below, does not.
        with suppress(np.linalg.LinAlgError):
            return _leading_by_lapack(matrix, wanted)
    xp = array_namespace(matrix)
    ascending, vectors = xp.linalg.eigh(matrix)
    values = to_host(ascending)[::-1]
    return values, xp.flip(vectors[:, len(values) - min(len(values), wanted(values)) :], axis=1)


def _leading_by_lapack(matrix: Floats, wanted: Wanted) -> tuple[Floats, Floats]:
    """Run the three steps of `eigh` one by one, for the wanted eigenvectors alone.

    On a CPU the last two steps cost most, and their cost is proportional to the number of eigenvectors.
    """
    size = len(matrix)
    reflectors, diagonal, off_diagonal, scales, _ = lapack.dsytrd(matrix.T, lower=True, lwork=64 * size)
    values = eigvalsh_tridiagonal(diagonal, off_diagonal, lapack_driver="sterf")[::-1]
    count = min(size, wanted(values))
    subset = {"select": "i", "select_range": (size - count, size - 1), "lapack_driver": "stemr"}
    vectors = eigh_tridiagonal(diagonal, off_diagonal, **subset if count <= size // 4 else {})[1][:, ::-1][:, :count]
    vectors[1:] = lapack.dormqr("L", "N", reflectors[1:, :-1], scales, vectors[1:], lwork=64 * size + 4160)[0]
    return values, np.ascontiguousarray(vectors)
