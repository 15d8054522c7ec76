"""Set membership of each label in a block of rows."""

from bisect import bisect_left
from functools import lru_cache

import numpy as np
from numpy.typing import NDArray

from cp_frames._classification.scores.all_labels import Block, SortedFeatures
from cp_frames._classification.scores.base import Parameters, Score, Values
from cp_frames._classification.scores.sorting import (
    MAX_NARROW_CLASSES,
    sort_descending,
    sort_largest,
)
from cp_frames._core.arrays import Floats
from cp_frames._core.probabilities.buffers import copy_array
from cp_frames._core.probabilities.row_reductions import count_by_row
from cp_frames._core.probabilities.validation import ONE_BITS

type Mask = NDArray[np.bool_]

# Rounding each probability to Float32 moves a score by less than 1e-7.
_MARGIN = 2e-7
_INITIAL_DEPTH = 16
_MIN_PARTITIONED_CLASSES = 200
_PROBED_ROW_COUNT = 16
# Up to this depth, running sums are faster by column than by row.
_MAX_COLUMN_MAJOR_DEPTH = 48


def compute_membership(
    block: Block, score: Score, u: Values, parameters: Parameters, threshold: Floats
) -> Mask:
    """score ≤ threshold for each label. `threshold` broadcasts against rows × classes."""
    is_function_of_p = score.features == ("p",) and not (score.randomized or score.penalties)
    if is_function_of_p and threshold.size == 1:
        return block.p >= _find_min_probability(score, threshold.item())
    # With per-class thresholds a set has no single cutoff, but top-k has one for each label.
    has_cutoffs = threshold.shape[1] == 1 or (score.features == ("rank",) and threshold.min() >= 1)
    if not (score.needs_order and has_cutoffs):
        return block.compute_scores(score, u, parameters) <= threshold
    if len(block.p) == threshold.size == 1 and not block.break_ties:
        # For one row, the number of NumPy calls matters more than the work in each.
        descending = np.sort(block.p)[:, ::-1]
        is_kept = score.formula(SortedFeatures(descending), u, parameters) <= threshold
        return block.p >= np.minimum.reduce(descending, 1, keepdims=True, initial=2, where=is_kept)
    mask, inexact_rows = _approximate_membership(block.p, score, u, parameters, threshold)
    if len(inexact_rows):
        exact = Block(block.p[inexact_rows], break_ties=block.break_ties)
        mask[inexact_rows] = _compute_exact_membership(
            exact,
            score,
            _take_rows(u, inexact_rows),
            _take_parameters(parameters, inexact_rows),
            _take_rows(threshold, inexact_rows),
        )
    return mask


@lru_cache
def _find_min_probability(score: Score, threshold: float) -> float:
    """The smallest double whose score is at most `threshold`, for a score of p alone.

    It saves a pass over the block. Solving for p would round differently from the score, so this
    evaluates the score itself, by bisection over the doubles in [0, 1].
    """

    def to_double(bits: int) -> np.float64:
        return np.uint64(bits).view(np.float64)

    def is_kept(bits: int) -> bool:
        return bool(
            score.formula(SortedFeatures(np.array(to_double(bits))), 0.0, Parameters()) <= threshold
        )

    return float(to_double(bisect_left(range(ONE_BITS + 1), True, key=is_kept)))


def _take_rows(values: Values, rows: NDArray[np.intp] | slice) -> Values:
    return values[rows] if np.ndim(values) and len(values) > 1 else values


def _take_parameters(parameters: Parameters, rows: NDArray[np.intp] | slice) -> Parameters:
    return Parameters(_take_rows(parameters.penalty, rows), _take_rows(parameters.k_reg, rows))


def _approximate_membership(
    p: Floats, score: Score, u: Values, parameters: Parameters, threshold: Floats
) -> tuple[Mask, NDArray[np.intp]]:
    """The sets computed in Float32, which sorts 4× faster, and the rows where they may differ.

    Scores increase as probabilities decrease, so a set is all labels down to a cutoff. A row is
    exact when no score is near the threshold and the cutoff separates no equal values. With a
    rank for each class, it is exact when no two values are equal.
    """
    is_column_major = p.shape[1] <= MAX_NARROW_CLASSES or p.flags.f_contiguous
    rounded = copy_array(p, np.float32, "F" if is_column_major else "C")
    if threshold.shape[1] > 1:
        descending = sort_descending(rounded)
        ties = count_by_row(descending[:, 1:] == descending[:, :-1])
        return rounded >= _take_ranks(descending, threshold), np.flatnonzero(ties)
    # Large penalties round at their own scale. A score of ranks alone is exact.
    margin = (
        0.0 if score.features == ("rank",) else _MARGIN + 1e-12 * np.abs(threshold).clip(max=1e300)
    )
    depth = _estimate_depth(rounded, score, u, parameters, threshold)
    descending = sort_descending(rounded) if depth is None else sort_largest(rounded, depth)
    min_count, max_count = _count_kept(
        descending, score, u, parameters, threshold - margin, threshold + margin
    )
    mask = rounded >= _get_cutoffs(descending, min_count)[:, None]
    is_inexact = (min_count != max_count) | (min_count != count_by_row(mask))
    return mask, np.flatnonzero(is_inexact if depth is None else is_inexact | (max_count == depth))


def _estimate_depth(
    p: NDArray[np.float32], score: Score, u: Values, parameters: Parameters, threshold: Floats
) -> int | None:
    """A rank that few sets reach, judging by the first rows; None if sorting all is as fast."""
    if p.shape[1] < _MIN_PARTITIONED_CLASSES:
        return None
    rows = slice(_PROBED_ROW_COUNT)
    thresholds = _take_rows(threshold, rows)
    arguments = (_take_rows(u, rows), _take_parameters(parameters, rows), thresholds, thresholds)
    counts, _ = _count_kept(sort_descending(p[rows]), score, *arguments)
    depth = int(counts.max()) * 5 // 4 + 8
    return depth if 3 * depth <= p.shape[1] else None


def _compute_exact_membership(
    block: Block, score: Score, u: Values, parameters: Parameters, threshold: Floats
) -> Mask:
    """The sets computed in Float64, where equal values are true ties."""
    if block.break_ties:
        return block.compute_scores(score, u, parameters) <= threshold
    descending = sort_descending(block.p)
    if threshold.shape[1] > 1:
        return block.p >= _take_ranks(descending, threshold)
    count, _ = _count_kept(descending, score, u, parameters, threshold, threshold)
    return block.p >= _get_cutoffs(descending, count)[:, None]


def _take_ranks(descending: NDArray[np.floating], ranks: Floats) -> NDArray[np.floating]:
    """Each row's value at each of these ranks, which is the cutoff for that rank."""
    indices = np.minimum(ranks, descending.shape[1]).astype(np.intp) - 1
    if len(indices) > 1:
        return np.take_along_axis(descending, indices, axis=1)
    return descending[:, indices[0]]


def _count_kept(
    descending: NDArray[np.floating],
    score: Score,
    u: Values,
    parameters: Parameters,
    lower: Floats,
    upper: Floats,
) -> tuple[NDArray[np.integer], NDArray[np.integer]]:
    """The number of ranks in each row that score at most `lower`, and at most `upper`.

    Only the leading ranks are scored, and further ranks only in rows whose set includes them.
    """
    row_count, class_count = descending.shape
    counts = np.full((2, row_count), class_count, np.uint8 if class_count < 256 else np.uint32)
    unbounded = np.isinf(lower[:, 0])
    pending_rows = (
        np.flatnonzero(np.broadcast_to(~unbounded, row_count)) if unbounded.any() else None
    )
    depth = _INITIAL_DEPTH
    while pending_rows is None or len(pending_rows):
        selection = slice(None) if pending_rows is None else pending_rows
        leading = descending[selection, :depth]
        if (
            class_count > MAX_NARROW_CLASSES
            and depth <= _MAX_COLUMN_MAJOR_DEPTH
            and "mass_above" in score.features
        ):
            leading = copy_array(leading, leading.dtype.type, "F")
        scores = score.formula(
            SortedFeatures(leading),
            _take_rows(u, selection),
            _take_parameters(parameters, selection),
        )
        for count, threshold in zip(counts, (lower, upper), strict=True):
            count[selection] = count_by_row(scores <= _take_rows(threshold, selection))
        if depth >= class_count:
            break
        pending_rows = np.flatnonzero(counts[1] == depth)
        # If the remaining values are all equal, as zeros are, they are kept together or not at all.
        is_tied = descending[pending_rows, depth - 1] == descending[pending_rows, -1]
        counts[1, pending_rows[is_tied]] = class_count
        pending_rows, depth = pending_rows[~is_tied], depth * 3
    return counts[0], counts[1]


def _get_cutoffs(
    descending: NDArray[np.floating], count: NDArray[np.integer]
) -> NDArray[np.floating]:
    """Each row's value at rank `count`, or a value above 1 where `count` is 0."""
    row_count, class_count = descending.shape
    if 0 < count.min() == count.max():
        return descending[:, count[0] - 1]
    if class_count <= MAX_NARROW_CLASSES:
        dropped = np.arange(class_count, dtype=count.dtype)[:, None] >= count
        shifted = copy_array(dropped, descending.dtype.type)
        shifted *= 2
        shifted += descending.T
        return np.asarray(shifted.min(axis=0))
    return np.where(
        count > 0, descending[np.arange(row_count), count.astype(np.intp) - 1], np.float32(2)
    )
