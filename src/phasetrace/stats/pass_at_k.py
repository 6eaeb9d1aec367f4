"""The unbiased estimate of pass@k, the chance that any of k samples is correct (Chen et al., arXiv:2107.03374)."""

import numpy as np
from numpy.typing import ArrayLike, NDArray

from phasetrace.errors import InputError


def pass_at_k(n: int, c: int, k: int) -> float:
    """Estimate without bias the chance that at least one of `k` samples solves a problem.

    Args:
        n: The number of samples that were drawn for the problem.
        c: How many of them were correct.
        k: The number of attempts, from 1 to `n`.

    Returns:
        1 - C(n - c, k) / C(n, k).
    """
    if not (0 <= c <= n and 1 <= k <= n) or any(value != int(value) for value in (n, c, k)):
        raise InputError(f"pass@k needs whole numbers with 1 <= k <= n and 0 <= c <= n; not n={n}, c={c}, k={k}.")
    return float(pass_curves([int(n)], [int(c)], int(k))[0, -1])


def pass_curves(samples: ArrayLike, correct: ArrayLike, max_k: int) -> NDArray[np.float64]:
    """Return pass@k for k from 1 to `max_k`, of shape (problems, max_k), from each problem's two counts."""
    undrawn = np.asarray(samples, float)[:, None] - np.arange(max_k)
    misses = np.cumprod(np.maximum(undrawn - np.asarray(correct)[:, None], 0) / undrawn, axis=1)
    return np.asarray(1 - misses)
