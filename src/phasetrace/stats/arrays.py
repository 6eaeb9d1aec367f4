"""Check and convert arrays, so that one code runs on NumPy's arrays and on a GPU's tensors without importing torch."""

from typing import Any

import numpy as np
from array_api_compat import array_namespace, to_device
from numpy.typing import NDArray

from phasetrace.errors import InputError
from phasetrace.settings import MAX_WIDTH

# A NumPy array or a torch tensor, on any device.
Array = Any
Floats = NDArray[np.float64]

# A large matrix is worked on in pieces of this many rows, to bound the memory of its copies.
ROWS_AT_ONCE = 4096


def as_matrix(features: Any) -> NDArray[Any]:
    """Return a user's features as a NumPy matrix of finite real numbers, or raise an `InputError`.

    Features that are such a matrix already are not copied.
    """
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


def to_host(array: Array) -> NDArray[Any]:
    """Return an array or a tensor as a NumPy array in main memory."""
    return np.asarray(to_device(array, "cpu"))


def on_device_of(other: Array, values: Any) -> Array:
    """Return the values, in their own dtype, as an array of the library and the device that `other` has."""
    # torch takes no array that is read-only or runs backwards.
    plain = np.array(values) if isinstance(values, np.ndarray) and not isinstance(other, np.ndarray) else values
    return array_namespace(other).asarray(plain, device=other.device)


def zeros_on_device_of(other: Array, *shape: int) -> Array:
    """Return float64 zeros of this shape, in the library and on the device that `other` has."""
    xp = array_namespace(other)
    return xp.zeros(shape, dtype=xp.float64, device=other.device)


def float64_copy(array: Array) -> Array:
    """Return a float64 copy on the same device, even of an array that is float64 already."""
    xp = array_namespace(array)
    return xp.astype(array, xp.float64, copy=True)
