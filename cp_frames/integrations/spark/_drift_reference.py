"""A calibration's `cp_drift`, from order statistics and counts that Spark computes."""

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
import polars as pl
from pyspark.sql import DataFrame
from pyspark.sql import functions as sf

from cp_frames._calibration.drift_reference import (
    DRIFT_TENTHS,
    DRIFT_VALUE,
    build_drift_column,
    get_ranks,
    offset_cuts,
)
from cp_frames._core.arrays import Integers
from cp_frames._core.columns import get_key_names
from cp_frames.integrations.spark._order_statistics import (
    OrderStatistic,
    compute_order_statistics,
    encode_sortable,
    match_keys,
)
from cp_frames.integrations.spark._tables import collect_frame


def compute_drift_reference(scored: DataFrame, by: Sequence[str]) -> pl.DataFrame:
    """The keys of `by`, and `cp_drift`. `scored` is persisted, and its `DRIFT_VALUE` sortable."""
    keys, indices = get_key_names(len(by)), range(len(DRIFT_TENTHS))
    rank_functions: list[Callable[[Integers], Integers]] = [np.ones_like]
    rank_functions += [partial(_get_rank, index) for index in indices]
    requests = [OrderStatistic(DRIFT_VALUE, function) for function in rank_functions]
    groups, *references = (
        result.sort(keys) if keys else result
        for result in compute_order_statistics(scored, requests, keys, by)
    )
    values = np.column_stack([reference["threshold"] for reference in references])
    cuts = offset_cuts(values, groups["threshold"].to_numpy())
    names = [f"cp_cut_{index}" for index in indices]
    bounds = groups.with_columns(
        *(encode_sortable(pl.lit(cuts[:, index])).alias(names[index]) for index in indices),
        cp_group=pl.int_range(pl.len()),
    )
    spark_bounds = scored.sparkSession.createDataFrame(bounds.to_arrow())
    counts = (
        scored.join(sf.broadcast(spark_bounds), match_keys(scored, spark_bounds, keys) or None)
        .groupBy("cp_group")
        .agg(*(sf.count_if(sf.col(DRIFT_VALUE) < sf.col(name)).alias(name) for name in names))
    )
    below_counts = collect_frame(counts).sort("cp_group").select(names).to_numpy()
    drift = build_drift_column(cuts, below_counts, groups["n_cal"].to_numpy())
    return groups.with_columns(drift).select(*keys, drift.name)


def _get_rank(index: int, sizes: Integers) -> Integers:
    return get_ranks(sizes)[:, index]
