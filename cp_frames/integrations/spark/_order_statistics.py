"""Exact order statistics of each stratum, computed by counting.

Each round splits the range that holds a quantile into buckets, counts their rows, and keeps
the bucket in which its rank falls. Only counts are shuffled, so a stratum of any size is
distributed over all tasks, and the driver sees one row for each quantile.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
import polars as pl
from pyspark.sql import Column, DataFrame, Window
from pyspark.sql import functions as sf
from pyspark.sql.types import NullType

from cp_frames._core.arrays import Integers
from cp_frames._core.columns import get_key_names
from cp_frames._core.order_statistics import compute_threshold_ranks
from cp_frames.errors import InputError
from cp_frames.integrations.spark._tables import collect_frame, collect_strata

# A round determines this many of a value's 64 bits, or all of them once few rows are left.
_BUCKET_BITS = 14
# The ranges of a round are broadcast to every executor.
_RANGES_PER_ROUND = 500_000
_RANGE = ["cp_inside", "cp_low", "cp_high"]


@dataclass(frozen=True)
class OrderStatistic:
    """`compute_ranks` maps each stratum's count of values in `column` to a rank, from 1."""

    column: str
    compute_ranks: Callable[[Integers], Integers]

    @classmethod
    def create_conformal(cls, column: str, alpha: float, delta: float | None = None) -> Self:
        return cls(column, lambda sizes: compute_threshold_ranks(sizes, alpha, delta))


def encode_sortable(values: pl.Expr) -> pl.Expr:
    """Floats as the Int64s that have the same order."""
    return _flip_negatives(values.cast(pl.Float64).reinterpret(dtype=pl.Int64))


def decode_sortable(bits: pl.Expr) -> pl.Expr:
    return _flip_negatives(bits).reinterpret(dtype=pl.Float64)


def _flip_negatives(bits: pl.Expr) -> pl.Expr:
    return pl.when(bits < 0).then(bits.xor(2**63 - 1)).otherwise(bits)


def match_keys(left: DataFrame, right: DataFrame, keys: Sequence[str]) -> list[Column]:
    """Join conditions under which nulls are equal."""
    # A join on a column of type void matches nothing, even where nulls are equal.
    names = [name for name in keys if left.schema[name].dataType != NullType()]
    return [left[name].eqNullSafe(right[name]) for name in names]


def compute_order_statistics(
    values: DataFrame,
    quantiles: Sequence[OrderStatistic],
    keys: Sequence[str] = (),
    by: Sequence[str] = (),
    **table_size: int,
) -> list[pl.DataFrame]:
    """For each quantile: `keys`, `cp_rows`, `n_cal` (the non-null values) and `threshold`.

    `values` is persisted, and holds sortable columns. The rest is as in `collect_strata`.
    """
    columns = list(dict.fromkeys(quantile.column for quantile in quantiles))
    stacked = values.select(*keys, sf.posexplode(sf.array(*columns)).alias("cp_series", "cp_value"))
    series_keys = ["cp_series", *keys]
    ranges = stacked.groupBy(*series_keys).agg(
        sf.count("*").alias("cp_rows"),
        sf.count("cp_value").alias("cp_inside"),
        sf.min("cp_value").alias("cp_low"),
        sf.max("cp_value").alias("cp_high"),
    )
    rows = values.select(*get_key_names(len(by)), sf.lit(1).alias("cp_rows"))
    strata = collect_strata(ranges, rows, by, **table_size)
    searches = pl.concat(
        _create_searches(strata.filter(cp_series=columns.index(quantile.column)), quantile, index)
        for index, quantile in enumerate(quantiles)
    )
    results = _run_searches(stacked, series_keys, searches).with_columns(
        threshold=decode_sortable(pl.col("cp_low")).fill_null(math.inf)
    )
    return [
        results.filter(cp_quantile=index).select(*keys, "cp_rows", "n_cal", "threshold")
        for index in range(len(quantiles))
    ]


def _create_searches(strata: pl.DataFrame, quantile: OrderStatistic, index: int) -> pl.DataFrame:
    """A search is for the `cp_k`-th of the `cp_inside` values from `cp_low` to `cp_high`."""
    k = quantile.compute_ranks(strata["cp_inside"].to_numpy())
    ranked = strata.with_columns(cp_quantile=pl.lit(index), n_cal="cp_inside", cp_k=pl.Series(k))
    return ranked.with_columns(pl.when(pl.col("cp_k") <= pl.col("n_cal")).then("cp_low"))


def _run_searches(
    stacked: DataFrame, series_keys: list[str], searches: pl.DataFrame
) -> pl.DataFrame:
    """Repeat rounds until each range is one value."""
    is_open = (pl.col("cp_low") < pl.col("cp_high")).fill_null(False)
    finished = []
    while True:
        finished.append(searches.filter(~is_open))
        searches = searches.filter(is_open)
        if not searches.height:
            return pl.concat(finished)
        narrowed = _run_round(stacked, series_keys, searches.head(_RANGES_PER_ROUND))
        searches = pl.concat([narrowed, searches.slice(_RANGES_PER_ROUND)])


def _run_round(stacked: DataFrame, series_keys: list[str], searches: pl.DataFrame) -> pl.DataFrame:
    # Several alphas often search the same range, whose rows are then counted once.
    ranges = (
        searches.with_row_index("cp_search")
        .group_by(*series_keys, *_RANGE)
        .agg(cp_searches=pl.struct(pl.col("cp_search").cast(pl.Int64), "cp_k"))
    )
    ranges = ranges.with_columns(cp_range=pl.int_range(pl.len()), cp_shift=_compute_shifts(ranges))
    spark_ranges = stacked.sparkSession.createDataFrame(ranges.to_arrow())
    buckets = _count_buckets(stacked, series_keys, spark_ranges)
    ranks = spark_ranges.select("cp_range", sf.inline("cp_searches"))
    k = sf.col("cp_k") - sf.col("cp_before")
    selected = collect_frame(
        buckets.join(sf.broadcast(ranks), "cp_range")
        .where(k.between(1, sf.col("cp_inside")))
        .select("cp_search", "_cp_total", k.alias("cp_k"), *_RANGE)
    ).sort("cp_search")
    if not selected["_cp_total"].equals(searches["cp_inside"]):
        raise InputError(
            "nondeterministic_rows",
            t"The rows changed while they were being read. Write the table to storage, or "
            t"checkpoint it, and calibrate on that.",
        )
    return searches.with_columns(selected.select("cp_k", *_RANGE).get_columns())


def _compute_shifts(ranges: pl.DataFrame) -> Integers:
    """How many low bits to drop from the values of each range, to get their buckets."""
    low, high = (ranges[name].to_numpy().view(np.uint64) for name in ("cp_low", "cp_high"))
    _, bits = np.frexp((high - low).astype(np.float64))
    is_small = ranges["cp_inside"].to_numpy() <= 2**_BUCKET_BITS
    return np.asarray(np.where(is_small, 0, np.maximum(bits - _BUCKET_BITS, 0)), np.int64)


def _count_buckets(stacked: DataFrame, series_keys: list[str], ranges: DataFrame) -> DataFrame:
    """Each bucket as a range, with its parent range's rows: `cp_before` it, and `_cp_total`."""
    value, matches = sf.col("cp_value"), match_keys(stacked, ranges, series_keys)
    in_range = stacked.join(
        sf.broadcast(ranges.drop("cp_searches")),
        [*matches, value.between(sf.col("cp_low"), sf.col("cp_high"))],
    )
    bucket = sf.expr("shiftright(cp_value, int(cp_shift))").alias("cp_bucket")
    buckets = in_range.groupBy("cp_range", bucket).agg(
        sf.count("*").alias("cp_inside"),
        sf.min(value).alias("cp_low"),
        sf.max(value).alias("cp_high"),
    )
    ordered = Window.partitionBy("cp_range").orderBy("cp_bucket")
    up_to_bucket = ordered.rowsBetween(Window.unboundedPreceding, Window.currentRow)
    entire_range = ordered.rowsBetween(Window.unboundedPreceding, Window.unboundedFollowing)
    return buckets.withColumns(
        {
            "cp_before": sf.sum("cp_inside").over(up_to_bucket) - sf.col("cp_inside"),
            "_cp_total": sf.sum("cp_inside").over(entire_range),
        }
    )
