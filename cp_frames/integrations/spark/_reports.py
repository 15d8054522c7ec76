"""Coverage and the gate for rows in Spark."""

from typing import Unpack

import polars as pl
from pyspark.sql import DataFrame
from pyspark.sql import functions as sf

from cp_frames._core.columns import get_key_names
from cp_frames._core.frames import AnyFrame
from cp_frames._core.options import validate_option_names
from cp_frames._gate.aggregation import AggregationSpec, ReportOptions
from cp_frames._gate.backends import Counts
from cp_frames._gate.counts import SAMPLE_ROWS, count_rows
from cp_frames._gate.coverage import measure_coverage
from cp_frames._gate.evaluation import Gate, GateOptions, validate_report_holds
from cp_frames._gate.monitor import Monitor
from cp_frames.integrations.spark._partitions import Partitions
from cp_frames.integrations.spark._tables import (
    Table,
    collect_calibration,
    collect_frame,
    collect_strata,
    persist_frame,
)


def coverage(
    frame: DataFrame, calibration: Table | None = None, **options: Unpack[ReportOptions]
) -> pl.DataFrame:
    """`cp_frames.coverage` for a Spark DataFrame. It runs eagerly.

    Returns:
        The same report as in Polars, where the arguments and nulls have the same meaning.

    Raises:
        InputError: An option, a column or a value is invalid.
    """
    validate_option_names(options, ReportOptions.__annotations__)
    partitions = Partitions(frame)
    spec = AggregationSpec(partitions.schema, _collect_optional(calibration), **options)
    return measure_coverage(spec, SparkBackend(partitions))


def check(
    frame: DataFrame, calibration: Table | None = None, **options: Unpack[GateOptions]
) -> pl.DataFrame:
    """`cp_frames.check` for a Spark DataFrame. It runs eagerly.

    Returns:
        The same report as in Polars, where the arguments and nulls have the same meaning.

    Raises:
        InputError: An option, a column or a value is invalid.
    """
    return Gate(
        SparkBackend(Partitions(frame)), _collect_optional(calibration), **options
    ).evaluate()


def monitor_coverage(
    frame: DataFrame,
    calibration: Table | None = None,
    *,
    previous: Table | None = None,
    **options: Unpack[GateOptions],
) -> pl.DataFrame:
    """`cp_frames.monitor_coverage` for a Spark DataFrame. It runs eagerly.

    Returns:
        The same report as in Polars, where the arguments and nulls have the same meaning.

    Raises:
        InputError: An option, a column or a value is invalid.
    """
    backend = SparkBackend(Partitions(frame))
    stored = collect_frame(previous) if isinstance(previous, DataFrame) else previous
    return Monitor(backend, _collect_optional(calibration), stored, **options).evaluate()


def assert_coverage(
    frame: DataFrame, calibration: Table | None = None, **options: Unpack[GateOptions]
) -> DataFrame:
    """Run `check` now, and return the frame if it holds. Raise `CoverageError` if not."""
    validate_report_holds(check(frame, calibration, **options))
    return frame


def _collect_optional(calibration: Table | None) -> AnyFrame | None:
    return None if calibration is None else collect_calibration(calibration)


def _sum_counts(partitions: Partitions, spec: AggregationSpec) -> pl.DataFrame:
    """`count_rows` of each batch, summed by Spark."""
    input_names = spec.input_columns
    schema = count_rows(spec, partitions.create_empty_plan(input_names)).collect_schema()
    keys = get_key_names(schema.names().index("cp_rows"))
    sums = schema.names()[len(keys) :]
    outputs = dict(zip([*keys, *sums], schema.dtypes(), strict=True))
    batch_counts = partitions.map_batches(
        input_names, lambda rows: count_rows(spec, rows.lazy()).collect(), outputs
    )
    totals = [
        sf.max(name) if schema[name] == pl.String else sf.coalesce(sf.sum(name), sf.lit(0))
        for name in sums
    ]
    with persist_frame(batch_counts):
        strata = batch_counts.groupBy(*keys).agg(*totals).toDF(*outputs)
        counts = collect_strata(strata, batch_counts, spec.counted_groups)
    return counts.rename(dict(zip(outputs, schema, strict=True)))


class SparkBackend:
    def __init__(self, partitions: Partitions) -> None:
        self._partitions, self.schema = partitions, partitions.schema

    def count_rows(self, spec: AggregationSpec) -> Counts:
        names = spec.input_columns
        schema = {name: self.schema[name] for name in names}
        sample = self._partitions.map_batches(
            names, lambda rows: rows, schema, sample_size=SAMPLE_ROWS
        )
        return Counts(_sum_counts(self._partitions, spec), collect_frame(sample))
