"""What a calibration stores about the distribution of the model's outputs, for `detect_drift`."""

from collections.abc import Sequence
from itertools import pairwise

import numpy as np
import polars as pl

from cp_frames._calibration.formats.format_2 import DRIFT_TYPE
from cp_frames._core.arrays import Floats, Integers
from cp_frames._core.frames import aggregate_by_keys
from cp_frames._core.sorted_runs import search_runs

# The model's output in a scored row: the top probability, or the prediction.
DRIFT_VALUE = "_cp_drift_value"
# Of n values, those of rank ceil(n · tenths / 10) are the reference.
DRIFT_TENTHS = np.array([1, 5, 9])
# A cut lies this far from its value, so that tied values stay on one side in any precision.
_RELATIVE_OFFSET = 2.0**-22
_MIN_OFFSET = 1e-300


def collect_drift_values(scored: pl.LazyFrame, keys: Sequence[str]) -> pl.LazyFrame:
    """`keys`, and each group's values as a list."""
    return aggregate_by_keys(scored, keys, pl.col(DRIFT_VALUE).implode())


def summarize_drift_values(groups: pl.DataFrame, keys: Sequence[str]) -> pl.DataFrame:
    """`keys` and `cp_drift`, for the result of `collect_drift_values`."""
    lists = groups[DRIFT_VALUE]
    values, sizes = lists.explode().to_numpy(), lists.list.len().to_numpy().astype(np.int64)
    if not keys:
        return build_drift_column(*find_cuts(values), sizes).to_frame()
    values, offsets = values.copy(), np.append(0, sizes.cumsum())
    for start, stop in pairwise(offsets.tolist()):
        values[start:stop].sort()  # Six times as fast as Polars' sort of each list.
    starts = offsets[:-1, None]
    cuts = offset_cuts(values[starts + get_ranks(sizes) - 1], values[starts[:, 0]])
    counts = search_runs(values, offsets, np.arange(len(sizes))[:, None], cuts) - starts
    return groups.select(keys).with_columns(build_drift_column(cuts, counts, sizes))


def get_ranks(sizes: Integers) -> Integers:
    """Each group's three ranks, from 1."""
    return np.asarray((sizes[:, None] * DRIFT_TENTHS + 9) // 10)


def offset_cuts(order_statistics: Floats, minima: Floats) -> Floats:
    """A cut just below each order statistic; above it if no value is lower, except for the last."""
    offsets = np.abs(order_statistics) * _RELATIVE_OFFSET + _MIN_OFFSET
    is_lowest = (order_statistics - offsets <= minima[:, None]) & (DRIFT_TENTHS < 9)
    return np.where(is_lowest, order_statistics + offsets, order_statistics - offsets)


def find_cuts(values: Floats) -> tuple[Floats, Integers]:
    """The three cuts of one group, and how many of its unsorted values are below each."""
    low, middle, high = get_ranks(np.array([len(values)]))[0] - 1
    # Three single selections are vectorized, and NumPy's multiple selection is not.
    ordered = np.partition(values, middle)
    ordered[: middle + 1].partition(low)
    median = ordered[low : middle + 1].max()
    if high > middle:
        ordered[middle + 1 :].partition(high - middle - 1)
    statistics = [ordered[low], median, ordered[high] if high > middle else median]
    cuts = offset_cuts(np.array([statistics]), ordered[: low + 1].min(keepdims=True))
    return cuts, np.array([[np.count_nonzero(ordered < cut) for cut in cuts[0]]])


def build_drift_column(cuts: Floats, below_counts: Integers, sizes: Integers) -> pl.Series:
    """`cp_drift` from groups × 3 arrays, and each group's number of rows."""
    fields = {"cut": cuts.ravel(), "n_below": below_counts.ravel(), "n_rows": sizes.repeat(3)}
    return pl.DataFrame(fields).to_struct("cp_drift").reshape((-1, 3)).cast(DRIFT_TYPE)
