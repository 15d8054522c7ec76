"""Sorting each row of a block, in descending order."""

import numpy as np
from numpy.typing import NDArray

from cp_frames._core.arrays import Floats
from cp_frames._core.probabilities.buffers import allocate_array, copy_array

# Up to this class count, column operations are faster than NumPy's per-row overhead.
MAX_NARROW_CLASSES = 12


def _sort_rows[Key: (np.uint32, np.float32, np.float64)](block: NDArray[Key]) -> NDArray[Key]:
    class_count = block.shape[1]
    if class_count > MAX_NARROW_CLASSES:
        ordered = copy_array(block, block.dtype.type)
        ordered.sort(axis=1)
        return ordered
    # An odd-even transposition network, on all rows at once.
    columns = copy_array(block.T, block.dtype.type)
    for step in range(class_count):
        left, right = columns[step % 2 : -1 : 2], columns[step % 2 + 1 :: 2]
        larger = np.maximum(left, right, out=allocate_array(left.shape, block.dtype.type))
        np.minimum(left, right, out=left)
        right[...] = larger
    return columns.T


def sort_descending[Key: (np.uint32, np.float32, np.float64)](block: NDArray[Key]) -> NDArray[Key]:
    return _sort_rows(block)[:, ::-1]


def sort_largest(block: NDArray[np.float32], count: int) -> NDArray[np.float32]:
    """The first `count` columns of `sort_descending`."""
    partitioned = copy_array(block, np.float32)
    partitioned.partition(-count, axis=1)
    return sort_descending(partitioned[:, -count:])


def order_descending(p: Floats) -> tuple[NDArray[np.intp], Floats]:
    """Each row's positions in the flattened block, and its values. Ties keep their order.

    A plain sort of 32-bit keys, the leading bits of a probability followed by its index, is
    several times faster than argsort. Rows in which those bits do not decide the order are
    sorted again.
    """
    row_count, class_count = p.shape
    index_mask = np.uint32((1 << (class_count - 1).bit_length()) - 1)
    keys = p.astype(np.float32, order="C").view(np.uint32)
    keys <<= 2  # The sign and the top bit of the exponent are constant within [0, 1].
    keys &= ~index_mask
    keys ^= ~index_mask | np.arange(
        class_count, dtype=np.uint32
    )  # Probability down, then index up.
    starts = np.arange(0, row_count * class_count, class_count)[:, None]
    order = np.add(_sort_rows(keys) & index_mask, starts, order="C")
    descending = p.take(order)
    is_ascending = descending[:, 1:] > descending[:, :-1]
    if is_ascending.any():
        unsorted = np.flatnonzero(is_ascending.any(axis=1))
        corrected = np.argsort(-descending[unsorted], axis=1, stable=True) + starts[unsorted]
        order[unsorted], descending[unsorted] = order.take(corrected), descending.take(corrected)
    return order, descending
