"""Rows over time, for the tests of histories, the monitor and drift."""

from datetime import date, timedelta

import numpy as np
import polars as pl
from samples import make_synthetic_rows

START = date(2025, 3, 1)
DAY_INDEX = (pl.col("day") - START).dt.total_days()


def get_day(index):
    return START + timedelta(days=index)


def make_stream(day_count, rows_per_day, seed=0):
    """`make_synthetic_rows` in order of `day`, with an `arrival` up to 3 days later."""
    rows = make_synthetic_rows(day_count * rows_per_day, seed=seed)
    delays = pl.Series(np.random.default_rng(seed).integers(4, size=rows.height))
    return rows.with_columns(
        day=pl.lit(START) + pl.duration(days=pl.int_range(pl.len()) // rows_per_day)
    ).with_columns(arrival=pl.col("day") + pl.duration(days=delays))


def make_daily_outcomes(misses, rows_per_day=100, region="north", first_day=0):
    """Scored rows of classes a and b with these misses by day. None is a day without labels."""
    days = np.repeat(np.arange(len(misses)), rows_per_day)
    miss_counts = pl.Series(misses, dtype=pl.Int64).gather(days)
    is_miss = pl.int_range(len(days)) % rows_per_day < miss_counts
    return pl.select(
        day=pl.lit(get_day(first_day)) + pl.duration(days=pl.Series(days)),
        region=pl.lit(region),
        label=pl.when(is_miss).then(pl.lit("b")).when(~is_miss).then(pl.lit("a")),
        prediction_set=pl.lit(["a"]),
    )
