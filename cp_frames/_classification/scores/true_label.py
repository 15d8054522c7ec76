"""The features of the true label's score: read from a block without sorting, then as columns."""

from functools import cached_property

import numpy as np
import polars as pl
from numpy.typing import NDArray

from cp_frames._classification.scores.sorting import MAX_NARROW_CLASSES
from cp_frames._core.arrays import Floats, Indices
from cp_frames._core.probabilities.buffers import allocate_array, copy_array
from cp_frames._core.probabilities.row_reductions import count_by_row, find_row_maxima


class TrueLabel:
    """The `ScoreFeatures` of one label in each row of a validated block.

    `class_indices` gives the class index at each storage index, if ties are broken by it.
    """

    def __init__(
        self, block: Floats, storage_indices: Indices, class_indices: Indices | None
    ) -> None:
        self._block, self._storage_indices = block, storage_indices
        self._class_indices = class_indices

    @cached_property
    def _rows(self) -> Floats:
        """The block in the memory order that is fastest for operations along its rows."""
        block = self._block
        is_narrow = block.shape[1] <= MAX_NARROW_CLASSES and not block.flags.f_contiguous
        return copy_array(block, np.float64, "F") if is_narrow else block

    @cached_property
    def _is_greater(self) -> NDArray[np.bool_]:
        return self._rows > self.p[:, None]

    @cached_property
    def p(self) -> Floats:
        block, (row_count, class_count) = self._block, self._block.shape
        if block.flags.f_contiguous:
            offsets: Indices = self._storage_indices * row_count + np.arange(row_count)
            return block.T.take(offsets)
        return block.take(self._storage_indices + np.arange(0, block.size, class_count))

    @property
    def mass_above(self) -> Floats:
        rows = self._rows
        rounded = allocate_array(rows.shape, np.float64, "F" if rows.flags.f_contiguous else "C")
        np.add(rows, 4.0, out=rounded)  # `round_to_grid`, in place.
        rounded -= 4.0
        rounded *= self._is_greater
        if rounded.flags.c_contiguous:
            return np.asarray(rounded @ np.ones(rows.shape[1]))
        return np.asarray(rounded.sum(axis=1))

    @property
    def rank(self) -> Floats:
        is_preceding = self._is_greater
        if (order := self._class_indices) is not None:
            is_tied = self._rows == self.p[:, None]
            is_preceding = is_preceding | (is_tied & (order < order[self._storage_indices, None]))
        return np.asarray(count_by_row(is_preceding) + 1.0)

    @property
    def max_probability(self) -> Floats:
        # Faster on `_rows`, but not by enough to pay for that copy alone.
        return find_row_maxima(vars(self).get("_rows", self._block))

    @property
    def max_other_probability(self) -> Floats:
        others = copy_array(self._rows, np.float64, "F" if self._rows.flags.f_contiguous else "C")
        others[np.arange(len(others)), self._storage_indices] = 0.0
        return find_row_maxima(others)


class StoredFeatures:
    """The feature columns that `LabelledRows.attach_features` adds."""

    p = pl.col("_cp_p")
    mass_above = pl.col("_cp_mass_above")
    rank = pl.col("_cp_rank")
    max_probability = pl.col("_cp_max_probability")
    max_other_probability = pl.col("_cp_max_other_probability")
