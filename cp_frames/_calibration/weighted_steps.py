"""The steps of a weighted threshold: each score, with the largest new weight that it covers."""

import math
from collections.abc import Sequence

import polars as pl

from cp_frames._calibration.formats.format_1 import STEPS_TYPE
from cp_frames._core.frames import aggregate_by_keys, join_by_keys
from cp_frames._core.order_statistics import BILLION, to_billionths

_UNITS, _TOTAL, _BIN = pl.col("cp_units"), pl.col("_cp_total"), pl.col("_cp_bin")


def compute_steps(
    rows: pl.LazyFrame, keys: Sequence[str], score: str, alpha: float
) -> pl.LazyFrame:
    """By `keys`: `n_cal`, `cp_steps`, `cp_n_effective`, and `threshold` at the mean weight.

    Only the highest scores are steps. A histogram finds those, so that the rest need no sort.
    """
    cumulative = _UNITS.cum_sum().over(keys) if keys else _UNITS.cum_sum()

    def compute_max_units(units: pl.Expr) -> pl.Expr:
        return units.cast(pl.Int128) * BILLION // (BILLION - to_billionths(alpha)) - _TOTAL

    binned = rows.select(*keys, score, _UNITS, _cp_bin=_find_bin(pl.col(score))).cache()
    histogram = binned.group_by(*keys, _BIN).agg(
        _UNITS.sum(),
        n_cal=pl.len().cast(pl.Int64),
        cp_squares=(_UNITS.cast(pl.Int128) * _UNITS.cast(pl.Int128)).sum(),
    )
    sums = pl.col("n_cal", "cp_squares", "cp_units").filter(_BIN.is_not_null()).sum()
    totals = aggregate_by_keys(histogram, keys, sums).rename({"cp_units": "_cp_total"})
    reached_bins = (
        join_by_keys(histogram.select(*keys, _BIN, _UNITS).drop_nulls("_cp_bin"), totals, keys)
        .sort(_BIN)
        .with_columns(_cp_below=cumulative - _UNITS)
        .filter(compute_max_units(pl.col("_cp_below") + _UNITS) >= 0, _TOTAL > 0)
    )
    minima = pl.col("_cp_below", "n_cal", "_cp_total").min()
    first_bins = aggregate_by_keys(reached_bins, keys, minima, _BIN.min().alias("_cp_first_bin"))
    distinct_scores = (
        join_by_keys(binned, first_bins.select(*keys, "_cp_first_bin"), keys)
        # A comparison of the two columns would turn the join into one that sorts the rows.
        .filter(_BIN - pl.col("_cp_first_bin") >= 0)
        .group_by(*keys, threshold=score)
        .agg(_UNITS.sum())
    )
    max_units = compute_max_units(cumulative + pl.col("_cp_below")).clip(upper_bound=2**62)
    steps = aggregate_by_keys(
        join_by_keys(distinct_scores, first_bins, keys)
        .sort("threshold")
        .with_columns(max_units=max_units.cast(pl.Int64))
        .filter(pl.col("max_units") >= 0),
        keys,
        pl.col("threshold").filter(pl.col("max_units") >= _TOTAL // pl.col("n_cal")).min(),
        pl.struct("max_units", "threshold").sort_by("threshold").implode().alias("cp_steps"),
    )
    effective_count = _TOTAL.cast(pl.Float64) ** 2 / pl.col("cp_squares").cast(pl.Float64)
    return join_by_keys(totals, steps, keys).select(
        *keys,
        "n_cal",
        pl.col("threshold").fill_null(math.inf),
        pl.col("cp_steps").fill_null(pl.lit([], STEPS_TYPE)),
        cp_n_effective=effective_count.fill_nan(0.0),
    )


def _find_bin(score: pl.Expr) -> pl.Expr:
    """An integer that never decreases with the score, with 32 values for each power of two."""
    magnitude = score.abs().reinterpret(dtype=pl.Int64) // 2**47
    return pl.when(score < 0).then(-magnitude).otherwise(magnitude)
