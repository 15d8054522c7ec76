"""The definitions in docs/intervals.md, row by row. Nothing here comes from `cp_frames`.

Scores are Float64 operations, so thresholds can be compared to the bit. Bounds are exact Fractions,
which the library's bounds must enclose.
"""

import math
from fractions import Fraction

from oracle import compute_quantile, compute_weighted_quantile


def get_anchors(row, method):
    return (row["low"], row["high"]) if method == "cqr" else (row["prediction"],) * 2


def get_scale(row, method):
    return row["scale"] if method == "normalized" else 1.0


def compute_scores(row, method, side="both"):
    """The row's score for each of the method's thresholds."""
    (low, high), scale = get_anchors(row, method), get_scale(row, method)
    below, above = (low - row["y"]) / scale, (row["y"] - high) / scale
    if side != "both":
        return [below if side == "lower" else above]
    return [below, above] if method == "signed" else [max(below, above)]


def compute_thresholds(rows, method, alpha, side="both", delta=None, new_weight=None):
    """One threshold, or the lower and the upper one. With `new_weight`, rows need a `weight`."""
    columns = list(zip(*(compute_scores(row, method, side) for row in rows), strict=True))
    alpha /= len(columns)
    if new_weight is None:
        return [compute_quantile(scores, alpha, delta) for scores in columns]
    weights = [row["weight"] for row in rows]
    return [compute_weighted_quantile(scores, weights, new_weight, alpha) for scores in columns]


def compute_bounds(row, method, thresholds, side="both"):
    def offset_anchor(anchor, threshold, sign):
        if math.isinf(threshold):
            return sign * threshold
        return Fraction(anchor) + sign * Fraction(threshold) * Fraction(get_scale(row, method))

    low, high = get_anchors(row, method)
    return (
        -math.inf if side == "upper" else offset_anchor(low, thresholds[0], -1),
        math.inf if side == "lower" else offset_anchor(high, thresholds[-1], 1),
    )


def summarize_intervals(triples, alpha):
    """The report's columns for (label, lower, upper) triples with finite values."""
    width = sum(max(0, upper - lower) for _, lower, upper in triples)
    excess = sum(max(0, lower - y) + max(0, y - upper) for y, lower, upper in triples)
    return {
        "covered": sum(lower <= y <= upper for y, lower, upper in triples),
        "n_below": sum(y < lower for y, lower, _ in triples),
        "n_above": sum(y >= lower and y > upper for y, lower, upper in triples),
        "mean_width": width / len(triples),
        "interval_score": (width + 2 / alpha * excess) / len(triples),
    }
