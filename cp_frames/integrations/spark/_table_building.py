"""From the scored rows of any task in Spark to its calibration table."""

from collections.abc import Mapping, Sequence
from typing import NoReturn

import polars as pl
from pyspark.sql import DataFrame
from pyspark.sql import functions as sf

from cp_frames._calibration.assembly import validate_row_count
from cp_frames._calibration.builder import TableBuilder
from cp_frames._calibration.dating import Dating, TimeOptions, parse_dating
from cp_frames._calibration.drift_reference import DRIFT_VALUE
from cp_frames._calibration.fingerprints import FINGERPRINT_COUNT
from cp_frames._core.columns import Schema
from cp_frames.errors import InputError, Option
from cp_frames.integrations.spark._drift_reference import compute_drift_reference
from cp_frames.integrations.spark._order_statistics import encode_sortable
from cp_frames.integrations.spark._sources import SparkScores
from cp_frames.integrations.spark._tables import collect_frame, persist_frame


def raise_unsupported_error(name: str, value: object) -> NoReturn:
    raise InputError(
        "unsupported_on_spark",
        t"{Option(name, value)} is not available when calibrating on Spark. Calibrate in Polars, "
        t"on a random sample if necessary: the other calls on Spark accept that table.",
    )


def parse_single_dating(schema: Schema, options: TimeOptions) -> Dating | None:
    """`parse_dating`, for any calibration but a rolling one."""
    if (window := options.get("window")) is not None:
        raise_unsupported_error("window", window)
    return parse_dating(schema, **options)


def encode_scored_rows(scored: pl.LazyFrame, score_columns: Sequence[str]) -> pl.LazyFrame:
    """Sortable scores and drift values. A row's further copies have a null drift value."""
    values = (pl.col(name).fill_nan(None) for name in {DRIFT_VALUE, *score_columns})
    return scored.with_columns(
        *(encode_sortable(value).alias(value.meta.output_name()) for value in values),
        # Spark has no unsigned integers.
        pl.col("^_cp_storage_index$").cast(pl.Int64),
    )


def build_table(
    builder: TableBuilder,
    scored: DataFrame,
    sums: Mapping[str, str],
    class_count: int,
    constants: Sequence[pl.Expr] = (),
) -> pl.DataFrame:
    """The table for `scored`: the result of `encode_scored_rows`, with `cp_fingerprint`.

    The builder's statistics are `constants`, and each key of `sums` as the sum of its column.
    """
    by = builder.assembler.by
    with persist_frame(scored):
        statistics = collect_statistics(scored, sums).with_columns(constants)
        builder.validate_statistics(statistics.row(0, named=True))
        scores = SparkScores(builder.source_options, builder.score_columns, scored, by, class_count)
        summary = builder.plan_summary(scores, statistics.lazy()).collect()
        return builder.build_table(summary, compute_drift_reference(scored, by))


def collect_statistics(scored: DataFrame, sums: Mapping[str, str]) -> pl.DataFrame:
    """The count of input rows, the `sums` over them, and their smallest fingerprints."""
    rows = scored.where(sf.col(DRIFT_VALUE).isNotNull())
    totals = (sf.sum(column).alias(name) for name, column in sums.items())
    statistics = collect_frame(rows.agg(sf.count("*").alias("cp_rows"), *totals))
    validate_row_count(statistics["cp_rows"].item())
    smallest = rows.select("cp_fingerprint").orderBy("cp_fingerprint").limit(FINGERPRINT_COUNT)
    fingerprints = collect_frame(smallest).to_series().sort()
    return statistics.with_columns(_cp_fingerprints=fingerprints.implode())
