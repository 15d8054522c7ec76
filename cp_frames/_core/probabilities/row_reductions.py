"""Reductions along the rows of a block, without the overhead that NumPy has for each row."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from cp_frames._core.arrays import Floats
from cp_frames._core.probabilities.buffers import allocate_array

# The class counts up to which `_reduce_windows` is fastest, for doubles and for bytes.
_MAX_FLOAT_WINDOW = 10
_MAX_BYTE_WINDOW = 40


def find_row_maxima(block: Floats) -> Floats:
    """`block.max(axis=1)` for validated probabilities, whose bits sort like their values."""
    if not block.flags.c_contiguous or len(block) == 1:
        return np.asarray(block.max(axis=1))
    if block.shape[1] <= _MAX_FLOAT_WINDOW:
        return _reduce_windows(np.maximum, block)
    starts = np.arange(0, block.size, block.shape[1])
    return np.maximum.reduceat(block.view(np.int64).ravel(), starts).view(np.float64)


def count_by_row(mask: NDArray[np.bool_]) -> NDArray[np.integer]:
    """`mask.sum(axis=1)`."""
    flags = mask.view(np.uint8)
    if mask.flags.c_contiguous and mask.shape[1] <= _MAX_BYTE_WINDOW:
        return _reduce_windows(np.add, flags)
    if mask.shape[1] < 256:
        return np.asarray(np.einsum("ij->i", flags))
    if mask.flags.c_contiguous:
        flags = np.bitwise_count(np.packbits(mask, axis=1))
    return np.asarray(flags.sum(1, np.uint32))


def _reduce_windows(operation: np.ufunc, block: NDArray[Any]) -> NDArray[Any]:
    """Reduce windows of 1, 2, 4, ... values of the flat block, and join those that tile a row.

    That is more work than a loop over rows, but each pass is contiguous and so vectorized.
    """
    class_count, windows = block.shape[1], block.ravel()
    parts, width = [], 1
    while True:
        if class_count & width:
            parts.append(windows[class_count & (width - 1) :: class_count])
        if 2 * width > class_count:
            break
        merged = allocate_array((max(0, len(windows) - width),), block.dtype.type)
        windows, width = operation(windows[:-width], windows[width:], out=merged), 2 * width
    result = parts[0].copy()
    for part in parts[1:]:
        operation(result, part, out=result)
    return result
