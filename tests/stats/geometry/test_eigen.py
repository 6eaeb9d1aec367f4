import numpy as np
import pytest

from phasetrace.stats.geometry.eigen import leading_eigenvectors


@pytest.mark.parametrize("seed", range(6))
def test_a_tight_cluster_of_eigenvalues_is_decomposed(seed):
    """Whitened features, or those of a random embedding, have such a spectrum."""
    rng = np.random.default_rng(seed)
    basis = np.linalg.qr(rng.standard_normal((250, 1024)).T)[0]
    matrix = (basis * (1 + rng.standard_normal(250) * 10.0 ** -(2 * seed + 5))) @ basis.T
    values, vectors = leading_eigenvectors(matrix, lambda _: 255)
    assert values == pytest.approx(np.repeat([1, 0], [250, 774]), abs=1e-4)
    np.testing.assert_allclose(matrix @ vectors, vectors * values[:255], atol=1e-10)
    np.testing.assert_allclose(vectors.T @ vectors, np.eye(255), atol=1e-10)
