"""Thresholds for a risk among the decided rows, which need not be monotone in the threshold.

Learn then Test (Angelopoulos et al. 2021), for a group of n rows in descending order of score:

- Candidate j = 1, ..., J = ceil(sqrt(16 n)) is the score at rank min(n, ceil(j² / 16)), or 0 if
  every row reaches that score. The step is about sqrt(rank) / 2, below the sampling error.
- Its p-value is P(Binomial(m, alpha) ≤ e), for e errors among the m rows that reach it.
- The *starts* are J, and those of j₁ = ceil(sqrt(16 · calibration_size(alpha, delta / 10))) and
  jᵢ₊₁ = ceil(5 jᵢ / 4) that are below J. Each of the S starts has a level of delta / S.
- From each start, candidates are valid until the first p-value above the level. A sequence gains
  the level of each further start that it reaches. The last valid candidate is the threshold.
"""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from cp_frames._core.arrays import Floats, Integers
from cp_frames._core.order_statistics import TIE_SLACK, calibration_size
from cp_frames._risk.bounds import compute_binomial_cdf, compute_divergence
from cp_frames._risk.thresholds import Thresholds

GRID_DENSITY = 16
# The first start has enough rows to be valid without errors, as one of this many starts.
_NOMINAL_START_COUNT = 10


@dataclass(frozen=True)
class Candidates:
    """The grids of all groups, concatenated. `group_sizes` has each group's number of rows."""

    group_sizes: Integers
    thresholds: Floats
    decided_counts: Integers
    error_counts: Integers


def get_grid_sizes(row_counts: Integers) -> Integers:
    return np.ceil(np.sqrt(GRID_DENSITY * row_counts)).astype(np.int64)


def _enumerate_grid(group_sizes: Integers) -> tuple[Integers, Integers, Integers]:
    """Each candidate's group and its j, and the offset of each group's first candidate."""
    grid_sizes = get_grid_sizes(group_sizes)
    offsets = grid_sizes.cumsum() - grid_sizes
    groups = np.arange(len(grid_sizes)).repeat(grid_sizes)
    return groups, np.arange(len(groups)) - offsets[groups] + 1, offsets


def count_candidates(scores: Floats, is_error: NDArray[np.bool_], sizes: Integers) -> Candidates:
    """The grids for consecutive groups of `sizes` rows, each in ascending order of score."""
    groups, j, _ = _enumerate_grid(sizes)
    ends = sizes.cumsum()
    ranks = np.minimum(sizes[groups], -(-j * j // GRID_DENSITY))
    is_first_tie = np.append(True, scores[1:] != scores[:-1])
    is_first_tie[ends - sizes] = True
    first_ties, error_indices = np.flatnonzero(is_first_tie), np.flatnonzero(is_error)
    first = first_ties[first_ties.searchsorted(ends[groups] - ranks, "right") - 1]
    decided_counts = ends[groups] - first
    error_counts = error_indices.searchsorted(ends)[groups] - error_indices.searchsorted(first)
    thresholds = np.where(decided_counts == sizes[groups], 0.0, scores[first])
    return Candidates(sizes, thresholds, decided_counts, error_counts)


def select_thresholds(candidates: Candidates, alpha: float, delta: float) -> Thresholds:
    """Each group's valid candidate that decides the most rows."""
    sizes = candidates.group_sizes
    groups, j, offsets = _enumerate_grid(sizes)
    grid_sizes = get_grid_sizes(sizes)
    starts = _list_starts(alpha, delta, int(grid_sizes.max()))
    start_counts = starts.searchsorted(grid_sizes) + 1
    # The number of its group's starts up to each candidate.
    reached = np.where(
        j == grid_sizes[groups], start_counts[groups], starts.searchsorted(j, "right")
    )
    start_levels = (delta / start_counts * TIE_SLACK)[groups]
    p_values = _compute_p_values(candidates, alpha)
    last_valid = np.zeros_like(sizes)
    for start in range(int(start_counts.max())):
        is_failure = (reached > start) & (p_values > (reached - start) * start_levels)
        stops = np.minimum.reduceat(np.where(is_failure, j, grid_sizes[groups] + 1), offsets)
        has_valid = (stops > 1) & (reached[offsets + stops - 2] > start)
        last_valid = np.maximum(last_valid, (stops - 1) * has_valid)
    chosen, is_valid = offsets + last_valid - 1, last_valid > 0
    required_counts = np.full(len(sizes), np.nan)
    if not is_valid.all():
        required_counts[~is_valid] = _estimate_required_rows(candidates, alpha, delta)[~is_valid]
    return Thresholds(
        sizes,
        np.where(is_valid, candidates.thresholds[chosen], np.inf),
        candidates.decided_counts[chosen] * is_valid,
        required_counts,
    )


def _list_starts(alpha: float, delta: float, max_grid_size: int) -> Integers:
    first_rank = calibration_size(alpha, delta=max(delta / _NOMINAL_START_COUNT, 1e-9))
    starts = get_grid_sizes(np.array([first_rank])).tolist()
    while starts[-1] < max_grid_size:
        starts.append(-(-5 * starts[-1] // 4))
    return np.array(starts)


def _compute_p_values(candidates: Candidates, alpha: float) -> Floats:
    """1 where the observed risk is above alpha. Groups share most pairs of counts."""
    decided, errors = candidates.decided_counts, candidates.error_counts
    is_below, base = errors <= alpha * decided, int(errors.max()) + 1
    pairs, inverse = np.unique((decided * base + errors)[is_below], return_inverse=True)
    p_values = np.ones(len(decided))
    p_values[is_below] = compute_binomial_cdf(pairs % base, pairs // base, alpha)[inverse]
    return p_values


def _estimate_required_rows(candidates: Candidates, alpha: float, delta: float) -> Floats:
    """The group size at which Chernoff's bound makes a candidate valid, at its observed risk.

    NaN where no observed risk is below alpha.
    """
    sizes, decided = candidates.group_sizes, candidates.decided_counts
    offsets = _enumerate_grid(sizes)[2]
    risks = candidates.error_counts / decided
    evidence = np.where(risks * TIE_SLACK < alpha, decided * compute_divergence(risks, alpha), 0.0)
    best = np.maximum.reduceat(evidence, offsets)
    factors = np.log(_NOMINAL_START_COUNT / delta) / np.where(best > 0, best, np.nan)
    estimates = np.maximum(sizes + 1, np.ceil(np.minimum(sizes * factors, 1e15)))
    has_errors = np.maximum.reduceat(candidates.error_counts, offsets) > 0
    return np.where(
        has_errors, estimates, np.maximum(sizes + 1, calibration_size(alpha, delta=delta))
    )
