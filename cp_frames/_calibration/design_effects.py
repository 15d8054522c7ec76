"""How much dependent or weighted calibration rows inflate the variance of a threshold's coverage.

The sums are integers, so the result does not depend on the order of the rows.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import polars as pl
from numpy.typing import NDArray

from cp_frames._core.frames import aggregate_by_keys, join_by_keys

_UNIT_MISSES, _UNIT_WEIGHT = pl.col("cp_misses"), pl.col("cp_weight")


def attach_misses(
    scored: pl.LazyFrame, strata: pl.LazyFrame, keys: Sequence[str], score: str
) -> pl.LazyFrame:
    """The rows that gave the thresholds of `strata`, with `cp_miss`."""
    joined = join_by_keys(scored.drop_nulls(score), strata, keys)
    return joined.with_columns(cp_miss=pl.col(score) > pl.col("threshold"))


def sum_moments(
    misses: pl.LazyFrame, keys: Sequence[str], *, weighted: bool, has_unit: bool
) -> pl.LazyFrame:
    """The sums that `estimate_design_effect` reads, for each combination of `keys`."""
    weight = pl.col("cp_units").cast(pl.Int128) if weighted else pl.lit(1, pl.Int128)
    units = misses.with_columns(
        cp_row_count=pl.lit(1, pl.Int64),
        cp_weight=weight,
        cp_misses=weight * pl.col("cp_miss"),
        cp_row_squares=weight * weight,
    )
    totals = pl.col("cp_row_count", "cp_weight", "cp_misses", "cp_row_squares").sum()
    if has_unit:
        units = units.group_by(*keys, "_cp_unit").agg(totals)
    moments = [
        totals,
        pl.len().alias("cp_unit_count"),
        (_UNIT_MISSES * _UNIT_MISSES).sum().alias("cp_miss_squares"),
        (_UNIT_MISSES * _UNIT_WEIGHT).sum().alias("cp_products"),
        (_UNIT_WEIGHT * _UNIT_WEIGHT).sum().alias("cp_weight_squares"),
    ]
    return aggregate_by_keys(units, keys, *moments)


def sum_window_moments(units: NDArray[Any], is_miss: NDArray[np.bool_]) -> dict[str, float]:
    """`sum_moments` for the unweighted rows of one window."""
    _, unit_indices, sizes = np.unique(units, return_inverse=True, return_counts=True)
    misses = np.bincount(unit_indices, is_miss, len(sizes))
    return {
        **dict.fromkeys(("cp_row_count", "cp_weight", "cp_row_squares"), float(len(units))),
        "cp_misses": float(misses.sum()),
        "cp_unit_count": float(len(sizes)),
        "cp_miss_squares": float(misses @ misses),
        "cp_products": float(misses @ sizes),
        "cp_weight_squares": float(sizes @ sizes),
    }


def estimate_design_effect() -> pl.Expr:
    """The cluster-robust variance of the miss rate over its binomial variance, at least 1."""

    def get_sum(name: str) -> pl.Expr:
        return pl.col(f"cp_{name}").cast(pl.Float64)

    rate, unit_count = get_sum("misses") / get_sum("weight"), get_sum("unit_count")
    residual_squares = (
        get_sum("miss_squares")
        - 2 * rate * get_sum("products")
        + rate * rate * get_sum("weight_squares")
    )
    binomial = get_sum("row_squares") * rate * (1 - rate)
    return (
        pl.when(unit_count == 1)
        .then(get_sum("row_count"))
        .when(get_sum("misses") > 0, get_sum("misses") < get_sum("weight"))
        .then((unit_count / (unit_count - 1) * residual_squares / binomial).clip(1.0))
        .otherwise(1.0)
    )
