"""The features of every label's score, for a rows × classes block in NumPy."""

from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from cp_frames._classification.scores.base import Parameters, Score, Values, round_to_grid
from cp_frames._classification.scores.sorting import (
    order_descending,
    sort_descending,
)
from cp_frames._core.arrays import Floats
from cp_frames._core.probabilities.buffers import allocate_array
from cp_frames._core.probabilities.row_reductions import find_row_maxima


def _compute_prefix_sums(descending: NDArray[np.floating]) -> Floats:
    """The exact sum of the entries before each one in its row."""
    row_count, class_count = descending.shape
    if row_count == 1:
        rounded = round_to_grid(descending.astype(np.float64, copy=False))
        return np.asarray(np.add.accumulate(rounded, 1) - rounded)
    if descending.strides[0] == descending.itemsize and row_count > class_count:  # Column-major.
        sums = allocate_array((row_count, class_count), np.float64, "F")
        sums[:, 0] = 0.0
        # Float32 is only an approximation, so its sums need not be exact.
        rounded = descending if descending.dtype == np.float32 else round_to_grid(descending)
        for index in range(1, class_count):
            np.add(sums[:, index - 1], rounded[:, index - 1], out=sums[:, index])
        return sums
    # Integer running sums are several times faster, and the low bits of p + 4 count 2^-50s.
    sums = allocate_array((row_count, class_count), np.float64)
    units = np.add(descending, np.float64(4), out=sums).view(np.int64)
    units -= np.float64(4).view(np.int64)
    totals = units.cumsum(axis=1, out=allocate_array(sums.shape, np.int64))
    totals -= units
    return np.multiply(totals, 2.0**-50, out=sums)


class SortedFeatures:
    """Features of the leading ranks of descending rows. Among ties, only the first is exact."""

    def __init__(self, descending: NDArray[np.floating]) -> None:
        self._descending = descending

    @cached_property
    def p(self) -> Floats:
        return self._descending.astype(np.float64, copy=False)

    @cached_property
    def mass_above(self) -> Floats:
        return _compute_prefix_sums(self._descending)

    @cached_property
    def rank(self) -> Floats:
        return np.arange(1.0, self._descending.shape[1] + 1)[None, :]

    @property
    def max_probability(self) -> Floats:
        return self._descending[:, :1].astype(np.float64)

    @property
    def max_other_probability(self) -> Floats:
        return np.where(self.rank == 1, self.p[:, 1:2], self.max_probability)


class TiedFeatures(SortedFeatures):
    """`SortedFeatures` in which tied labels all have the features of the first."""

    def __init__(self, descending: Floats) -> None:
        super().__init__(descending)
        self._is_repeat = descending[:, 1:] == descending[:, :-1]

    def _propagate_to_ties(self, ascending: Floats) -> Floats:
        if not self._is_repeat.any():
            return ascending
        propagated = np.array(np.broadcast_to(ascending, self.p.shape))
        propagated[:, 1:][self._is_repeat] = 0.0
        return np.maximum.accumulate(propagated, axis=1)

    @cached_property
    def mass_above(self) -> Floats:
        return self._propagate_to_ties(super().mass_above)

    @cached_property
    def rank(self) -> Floats:
        return self._propagate_to_ties(super().rank)


class Block:
    """All labels of some rows, in class order. Their sort order is cached for all alphas."""

    def __init__(self, p: Floats, *, break_ties: bool = False) -> None:
        self.p = p
        self.break_ties = break_ties

    @cached_property
    def _ordered(self) -> tuple[NDArray[np.intp], SortedFeatures]:
        order, descending = order_descending(self.p)
        return order, SortedFeatures(descending) if self.break_ties else TiedFeatures(descending)

    @cached_property
    def max_probability(self) -> Floats:
        return find_row_maxima(self.p)[:, None]

    @property
    def max_other_probability(self) -> Floats:
        return np.where(
            self.p == self.max_probability, sort_descending(self.p)[:, 1:2], self.max_probability
        )

    def flag_top_labels(self) -> NDArray[np.bool_]:
        if self.break_ties:
            return np.asarray(np.arange(self.p.shape[1]) == self.p.argmax(axis=1, keepdims=True))
        return np.asarray(self.p == self.max_probability)

    def compute_scores(self, score: Score, u: Values, parameters: Parameters) -> Floats:
        """Every label's score, exactly as calibration computes it for the true label."""
        if not score.needs_order:
            return np.asarray(score.formula(self, u, parameters))  # type: ignore[arg-type]
        order, features = self._ordered
        scores = np.empty(self.p.size)
        scores[order] = score.formula(features, u, parameters)
        return scores.reshape(self.p.shape)
