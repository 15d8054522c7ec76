"""A pool of buffers for the temporary arrays of each block.

The allocator returns large freed arrays to the system, so without reuse every block would
page-fault its memory in again.
"""

import math
import os
import weakref
from collections import deque
from typing import Literal

import numpy as np
from numpy.typing import NDArray

BLOCK_VALUE_COUNT = 360_000

_MIN_BYTES = 1 << 16
_BUFFER_BYTES = 16 * BLOCK_VALUE_COUNT
_free_buffers: deque[memoryview] = deque(maxlen=4 * (os.process_cpu_count() or 1))


def allocate_array[T: np.generic](
    shape: tuple[int, ...], dtype: type[T], order: Literal["C", "F"] = "C"
) -> NDArray[T]:
    """Like `np.empty`. The buffer returns to the pool when the array and its views are freed."""
    value_count = math.prod(shape)
    if not _MIN_BYTES <= value_count * np.dtype(dtype).itemsize <= _BUFFER_BYTES:
        return np.empty(shape, dtype, order)
    try:
        buffer = _free_buffers.pop()
    except IndexError:
        buffer = np.empty(_BUFFER_BYTES, np.uint8).data
    # Every view references `owner`, because its base is a memoryview and not another array.
    owner = np.frombuffer(buffer, dtype, value_count)
    weakref.finalize(owner, _free_buffers.append, buffer)
    return owner.reshape(shape, order=order)


def copy_array[T: np.generic](
    values: NDArray[np.generic], dtype: type[T], order: Literal["C", "F"] = "C"
) -> NDArray[T]:
    """A copy of `values` as `dtype`, in a pooled buffer."""
    copy = allocate_array(values.shape, dtype, order)
    copy[...] = values
    return copy
