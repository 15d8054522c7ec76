"""The one pass over scored rows: counts that can be added up across any split of the rows."""

import polars as pl

from cp_frames._core.columns import select_column
from cp_frames._core.frames import Frame
from cp_frames._gate.aggregation import AggregationSpec

SAMPLE_ROWS = 1_000
_GOLDEN_RATIO = 0.6180339887498949


def count_rows(spec: AggregationSpec, frame: pl.LazyFrame) -> pl.LazyFrame:
    """The keys, then `cp_rows`, each `{count}_{level}`, and the task's totals and maxima."""
    keys, types = spec.keys, spec.outcomes.count_types
    outcomes = spec.outcomes.select_rows(frame, keys)
    values = {**outcomes.keys, **outcomes.totals, **outcomes.maxima}
    aggregates = {"cp_rows": pl.len().cast(pl.Int64)}
    for level, counts in enumerate(outcomes.levels):
        for name, value in counts.items():
            values[f"{name}_{level}"] = value
            aggregates[f"{name}_{level}"] = pl.col(f"{name}_{level}").sum().cast(types[name])
    aggregates |= {name: pl.col(name).sum().cast(pl.Int64) for name in outcomes.totals}
    aggregates |= {name: pl.col(name).max().cast(pl.String) for name in outcomes.maxima}
    rows, names = outcomes.rows.with_columns(**values), [*keys, *outcomes.keys]
    return (
        rows.group_by(map(select_column, names)).agg(**aggregates)
        if names
        else rows.select(**aggregates)
    )


def sample_rows(frame: Frame) -> Frame:
    """Up to `SAMPLE_ROWS` rows, spread over the whole table without a period.

    Row i has the key frac(i · golden ratio), and the smallest keys win. They are all below
    2 · SAMPLE_ROWS / i, so a stream can drop the other rows before its length is known.
    """
    index = pl.col("_cp_index").cast(pl.Float64)
    key = index * _GOLDEN_RATIO - (index * _GOLDEN_RATIO).floor()
    candidates = frame.with_row_index("_cp_index").filter(key * index < 2 * SAMPLE_ROWS)
    return candidates.bottom_k(SAMPLE_ROWS, by=key).sort("_cp_index").drop("_cp_index")
