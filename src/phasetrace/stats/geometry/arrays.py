"""Statistics run where the features are: NumPy's arrays or torch's tensors, through the array API."""

from typing import Any

import numpy as np
from array_api_compat import array_namespace, to_device
from numpy.typing import NDArray

Array = Any


def to_host(array: Array) -> NDArray[Any]:
    return np.asarray(to_device(array, "cpu"))


def beside(other: Array, values: Any) -> Array:
    """The values in the library and on the device of another array, in their own type."""
    # torch takes no array that is read-only or runs backwards.
    own = np.array(values) if isinstance(values, np.ndarray) and not isinstance(other, np.ndarray) else values
    return array_namespace(other).asarray(own, device=other.device)


def zeros_beside(other: Array, *shape: int) -> Array:
    xp = array_namespace(other)
    return xp.zeros(shape, dtype=xp.float64, device=other.device)


def in_float64(array: Array) -> Array:
    """Always a copy."""
    xp = array_namespace(array)
    return xp.astype(array, xp.float64, copy=True)
