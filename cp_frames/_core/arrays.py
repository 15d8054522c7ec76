"""NumPy array types, and sort keys of two parts."""

import numpy as np
from numpy.typing import ArrayLike, NDArray

type Floats = NDArray[np.float64]
type Integers = NDArray[np.int64]
type Indices = NDArray[np.intp]


def build_sort_keys(run: ArrayLike, value: ArrayLike) -> NDArray[np.complex128]:
    """Keys that sort by run and then by value, as NumPy orders complex numbers."""
    keys = np.empty(np.broadcast(run, value).shape, np.complex128)
    keys.real, keys.imag = run, value
    return keys
