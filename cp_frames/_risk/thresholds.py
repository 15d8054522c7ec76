"""Thresholds for the risks that are monotone in the threshold.

Scores are given as consecutive groups, each in ascending order.
"""

from dataclasses import dataclass

import numpy as np

from cp_frames._core.arrays import Floats, Integers
from cp_frames._core.order_statistics import (
    BILLION,
    TIE_SLACK,
    calibration_size,
    compute_threshold_ranks,
    to_billionths,
)
from cp_frames._risk.bounds import compute_hoeffding_bentkus

# One row's loss in integer units, so that sums are exact. Every count up to 16 divides it.
LOSS_UNITS = 720_720_000


@dataclass(frozen=True)
class Thresholds:
    """Each group's `n_cal`, `threshold`, `cp_rank` and `cp_rows_needed`, with NaN for null."""

    row_counts: Integers
    values: Floats
    ranks: Integers
    required_counts: Floats


def select_class_thresholds(
    scores: Floats, sizes: Integers, alpha: float, delta: float | None, *, is_positive: bool
) -> Thresholds:
    """The k-th largest score of positives, or the float after the k-th smallest of negatives."""
    ranks, ends = compute_threshold_ranks(sizes, alpha, delta), sizes.cumsum()
    is_valid, values = ranks <= sizes, np.full(len(sizes), np.inf)
    if is_positive:
        values[is_valid] = scores[(ends - ranks)[is_valid]]
    else:
        values[is_valid] = np.nextafter(scores[(ends - sizes + ranks - 1)[is_valid]], np.inf)
    return Thresholds(sizes, values, ranks, get_required_counts(values, alpha, delta))


def select_list_thresholds(
    scores: Floats,
    label_counts: Integers,
    sizes: Integers,
    row_counts: Integers,
    alpha: float,
    delta: float | None,
) -> Thresholds:
    """The largest score at which the true labels below it cost no more than the loss budget.

    There is a score for each true label, `sizes` of them in each group of `row_counts` rows.
    Missing one costs ceil(LOSS_UNITS / the `label_counts` of its row).
    """
    budgets, ends = compute_loss_budgets(row_counts, alpha, delta), sizes.cumsum()
    losses = np.append(0, (-(-LOSS_UNITS // label_counts)).cumsum())
    indices = losses.searchsorted(losses[ends - sizes] + budgets, "right") - 1
    is_valid, values = budgets >= 0, np.full(len(sizes), np.inf)
    values[is_valid] = scores[indices[is_valid]]
    ranks = compute_threshold_ranks(row_counts, alpha, delta)
    return Thresholds(row_counts, values, ranks, get_required_counts(values, alpha, delta))


def get_required_counts(thresholds: Floats, alpha: float, delta: float | None) -> Floats:
    return np.where(np.isinf(thresholds), calibration_size(alpha, delta=delta), np.nan)


def compute_loss_budgets(row_counts: Integers, alpha: float, delta: float | None) -> Integers:
    """The largest valid sum of losses, in units; negative where even 0 is not valid."""
    if delta is None:  # Conformal risk control: (sum + 1) / (n + 1) ≤ alpha.
        whole, billionths = np.divmod((row_counts + 1) * to_billionths(alpha), BILLION)
        return np.asarray((whole - 1) * LOSS_UNITS + billionths * LOSS_UNITS // BILLION)
    n, inverse = np.unique(row_counts, return_inverse=True)
    valid, invalid = np.full(len(n), -1), n * LOSS_UNITS
    while (is_open := invalid - valid > 1).any():
        middle = (valid + invalid + 1) // 2
        p_values = compute_hoeffding_bentkus(middle / LOSS_UNITS, n.clip(1), alpha)
        is_valid = p_values <= delta * TIE_SLACK
        valid = np.where(is_open & is_valid, middle, valid)
        invalid = np.where(is_open & ~is_valid, middle, invalid)
    return np.asarray(valid[inverse])
