"""How sets are laid out in a table: a list column, or a Boolean column for each class."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import polars as pl
from numpy.typing import NDArray

from cp_frames._classification.membership import Mask
from cp_frames._classification.scores.sorting import MAX_NARROW_CLASSES
from cp_frames._core.matching import cast_to_text
from cp_frames._core.probabilities.classes import is_zero_based_range
from cp_frames._core.probabilities.row_reductions import count_by_row


def get_alpha_column(name: str, alpha: float) -> str:
    return f"{name}_{alpha}"


def get_mask_columns(name: str, classes: pl.Series) -> list[str]:
    return [f"{name}_{text}" for text in cast_to_text(classes)]


type EncodedBlock = tuple[pl.Series, NDArray[np.integer]]


class ListWriter:
    """Converts the masks of successive blocks into one list column."""

    def __init__(self, classes: pl.Series) -> None:
        self._classes = classes
        # Classes 0, 1, ... need only a cast, which is five times as fast in NumPy as in Polars.
        is_range = is_zero_based_range(classes) and classes.dtype not in (pl.Int128, pl.UInt128)
        self._index_type = classes.to_numpy().dtype if is_range else None
        self._indices = np.arange(len(classes), dtype=np.min_scalar_type(len(classes)))
        self._tiled = pl.Series(self._indices)

    def encode_block(self, mask: Mask) -> EncodedBlock:
        """The class indices of the kept labels in row order, and each row's count."""
        is_narrow_column_major = mask.shape[1] <= MAX_NARROW_CLASSES and not mask.flags.c_contiguous
        by_row = np.stack(list(mask.T), axis=1) if is_narrow_column_major else mask
        tiled = self._tiled  # Other threads may replace it.
        if len(tiled) < mask.size:
            tiled = self._tiled = pl.Series(np.tile(self._indices, len(mask)))
        # Polars filters with vector instructions, ten times faster than NumPy's nonzero.
        indices = tiled.slice(0, mask.size).filter(pl.Series(by_row.ravel()))
        return indices, count_by_row(mask)

    def build_columns(self, blocks: Sequence[EncodedBlock]) -> list[pl.Series]:
        import pyarrow as pa

        dtype = self._classes.dtype
        if not blocks:
            return [pl.Series(dtype=pl.List(dtype))]
        indices = [indices for indices, _ in blocks]
        if self._index_type is None:
            labels = self._classes.gather(pl.concat(indices, rechunk=True))
            values = labels.to_arrow(compat_level=pl.CompatLevel.newest())
        else:
            value_buffer = _concatenate_in_pool(
                [part.to_numpy() for part in indices], self._index_type
            )
            value_type, count = pa.from_numpy_dtype(self._index_type), sum(map(len, indices))
            values = pa.Array.from_buffers(value_type, count, [None, value_buffer])
        sizes = [sizes for _, sizes in blocks]
        offset_buffer = _concatenate_in_pool([[0], *sizes], np.dtype(np.int64))
        offsets = np.frombuffer(offset_buffer, np.int64)
        offsets.cumsum(out=offsets)
        # From buffers, since pyarrow's other constructors import pandas.
        buffers = [None, offset_buffer]
        lists = pl.Series(
            pa.Array.from_buffers(
                pa.large_list(values.type), len(offsets) - 1, buffers, children=[values]
            )
        )
        return [lists if lists.dtype == pl.List(dtype) else lists.cast(pl.List(dtype))]


def _concatenate_in_pool(parts: Sequence[Any], dtype: np.dtype[Any]) -> Any:
    """An Arrow buffer. Unlike NumPy's allocator, Arrow's pool reuses the memory of past batches."""
    import pyarrow as pa

    buffer = pa.allocate_buffer(dtype.itemsize * sum(map(len, parts)))
    np.concatenate(parts, out=np.frombuffer(buffer, dtype), casting="unsafe")
    return buffer


class MaskWriter:
    """Converts the masks of successive blocks into a Boolean column for each class."""

    def __init__(self, classes: pl.Series) -> None:
        self._empty_mask = np.empty((0, len(classes)), np.bool_)

    def encode_block(self, mask: Mask) -> Mask:
        return mask

    def build_columns(self, blocks: Sequence[Mask]) -> list[pl.Series]:
        return [
            pl.Series(flags)
            for flags in np.ascontiguousarray(np.vstack([self._empty_mask, *blocks]).T)
        ]
