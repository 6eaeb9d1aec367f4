"""Measure how alike two models' features of the same texts are: by CKA, by neighbours, and by top directions."""

from typing import Any

import numpy as np
from array_api_compat import array_namespace
from numpy.typing import NDArray
from scipy.special import stdtrit

from phasetrace.stats.arrays import Array, Floats, float64_copy, to_host
from phasetrace.stats.geometry.metrics import HEAD, ZERO_SHARE
from phasetrace.stats.geometry.spectrum import eigendecompose

NEIGHBOURS = 10
# With fewer texts, most of the others would be among any text's neighbours.
MIN_TEXTS = 2 * NEIGHBOURS
_SIMILARITIES_AT_ONCE = 2**23


def cka_estimate(first: Array, second: Array) -> dict[str, Any] | None:
    """Return the debiased linear CKA of two matrices with a row for each text, as a row's value, bounds and `n`.

    The interval is by the delta method. It returns None where no two texts share any variance, as with a lone outlier.
    """
    x, y, n = _centred(first), _centred(second), len(first)
    terms = [_hsic_by_text(*pair) for pair in ((x, y), (x, x), (y, y))]
    cross, *own = (float(term.mean()) for term in terms)
    if min(own) <= 1e-12:
        return None
    scale = (own[0] * own[1]) ** 0.5
    value = min(1.0, cross / scale)
    influence = terms[0] / scale - value * (terms[1] / own[0] + terms[2] / own[1]) / 2
    # Each text is on both sides of its pairs, and so counts twice.
    margin = float(stdtrit(n - 1, 0.975) * 2 * influence.std(ddof=1) / n**0.5)
    return {"value": value, "low": value - margin, "high": min(1.0, value + margin), "n": n}


def nearest_neighbours(matrix: Array) -> NDArray[np.int64]:
    """Return for each text the indices of its nearest others, by the cosine of the centred features."""
    xp, rows, n = array_namespace(matrix), _centred(matrix), len(matrix)
    rows /= xp.clip(xp.linalg.vector_norm(rows, axis=1, keepdims=True), min=1e-300)
    texts, step, found = xp.arange(n, device=rows.device), max(1, _SIMILARITIES_AT_ONCE // n), []
    # Texts with equal features tie, as in the embeddings. The earlier one wins in both models, whatever the rounding.
    handicap = xp.astype(texts, xp.float64) * 1e-13
    for start in range(0, n, step):
        cosines = rows[start : start + step] @ rows.T - handicap
        places, nearest = texts[: len(cosines)], [texts[start : start + step]]
        for _ in range(NEIGHBOURS):
            cosines[places, nearest[-1]] = -2
            nearest.append(xp.argmax(cosines, axis=1))
        found.append(xp.stack(nearest[1:], axis=1))
    return to_host(xp.concat(found))


def neighbour_overlap(first: NDArray[Any], second: NDArray[Any]) -> float:
    """Return the mean share of a text's neighbours that two results of `nearest_neighbours` agree on."""
    return float((first[:, :, None] == second[:, None, :]).any(axis=2).mean())


def top_directions(matrix: Array) -> Floats:
    """Return as columns the top ten eigenvectors of the features' covariance, or as many as have any variance."""
    _, basis = eigendecompose(matrix, lambda values: int((values[:HEAD] > ZERO_SHARE * values[0]).sum()))
    return to_host(basis)


def subspace_overlap(first: Floats, second: Floats) -> float:
    """Return the mean squared cosine of the principal angles between two results of `top_directions`."""
    count = min(first.shape[1], second.shape[1])
    return min(1.0, float(((first[:, :count].T @ second[:, :count]) ** 2).sum() / count))


def _centred(matrix: Array) -> Array:
    """Return a float64 copy whose rows have the mean 0 and a mean squared length of 1."""
    xp, rows = array_namespace(matrix), float64_copy(matrix)
    rows -= xp.mean(rows, axis=0)
    rows /= xp.clip(xp.linalg.vector_norm(rows) / len(rows) ** 0.5, min=1e-300)
    return rows


def _hsic_by_text(x: Array, y: Array) -> Floats:
    """Return each text's part of the unbiased HSIC of two centred matrices. Their mean is the HSIC."""
    xp, n = array_namespace(x), len(x)
    # Either order gives the row sums of XXᵀ ∘ YYᵀ, and the smaller matrix is the cheaper.
    sums = xp.vecdot(x @ x.T, y @ y.T) if n < max(x.shape[1], y.shape[1]) else xp.vecdot(x @ (x.T @ y), y)
    pairs, x_squares, y_squares = to_host(xp.stack([sums, xp.vecdot(x, x), xp.vecdot(y, y)]))
    # The rows of a centred Gram matrix sum to 0, so without the diagonal they sum to minus that.
    own = x_squares * y_squares
    return np.asarray((pairs - own * n / (n - 2) + x_squares * y_squares.sum() / ((n - 1) * (n - 2))) / (n - 3))
