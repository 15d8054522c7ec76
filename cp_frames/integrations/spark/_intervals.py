"""From labelled rows in Spark to a calibration table of intervals."""

from dataclasses import replace
from typing import Any, Unpack, override

import polars as pl
from pyspark.sql import DataFrame

from cp_frames._calibration.dating import TimeOptions
from cp_frames._calibration.fingerprints import compute_fingerprint
from cp_frames._calibration.groupings import GroupingSets, calibrate_groupings
from cp_frames._calibration.settings import CalibrationOptions
from cp_frames._core.columns import parse_names
from cp_frames._core.options import Alphas, Names, parse_alphas, validate_option_names
from cp_frames._core.order_statistics import validate_fraction
from cp_frames._regression.calibration import IntervalTableBuilder
from cp_frames._regression.inputs import IntervalInputs, IntervalMethod, Side, select_number
from cp_frames.integrations.spark._partitions import Partitions
from cp_frames.integrations.spark._table_building import (
    build_table,
    encode_scored_rows,
    parse_single_dating,
    raise_unsupported_error,
)


def calibrate_intervals(
    frame: DataFrame,
    label: str,
    prediction: str | None = None,
    *,
    lower: str | None = None,
    upper: str | None = None,
    scale: str | None = None,
    method: IntervalMethod | None = None,
    side: Side = "both",
    alpha: Alphas = 0.1,
    by: Names = None,
    grouping_sets: GroupingSets | None = None,
    delta: float | None = None,
    weight: str | None = None,
    unit: str | None = None,
    lower_limit: float | None = None,
    upper_limit: float | None = None,
    **time_options: Unpack[TimeOptions],
) -> pl.DataFrame:
    """`cp_frames.calibrate_intervals` for a Spark DataFrame. It runs eagerly.

    Returns:
        The calibration, equal to that of Polars. Rows with a null or NaN label are left out.

    Raises:
        InputError: As in Polars. Also for `weight=` or `window=`.
    """
    validate_option_names(time_options, TimeOptions.__annotations__)
    if weight is not None:
        raise_unsupported_error("weight", weight)
    partitions = Partitions(frame)
    schema = partitions.schema
    options = CalibrationOptions(
        alphas=parse_alphas(alpha),
        by=parse_names(by, "by"),
        seed=0,
        delta=None if delta is None else validate_fraction("delta", delta),
        weight=None,
        unit=unit,
    )
    inputs = IntervalInputs.resolve(
        schema, method, side, prediction=prediction, lower=lower, upper=upper, scale=scale
    )
    dating, limits = parse_single_dating(schema, time_options), (lower_limit, upper_limit)

    def create_builder(columns: list[str]) -> IntervalTableBuilder:
        arguments = (schema, label, inputs, replace(options, by=columns), limits, dating)
        return _SparkIntervalBuilder(partitions, *arguments)

    empty = pl.DataFrame()
    if grouping_sets is None:
        return create_builder(options.by).calibrate(empty)
    return calibrate_groupings(empty, schema, grouping_sets, create_builder, by=by, time=dating)


class _SparkIntervalBuilder(IntervalTableBuilder):
    def __init__(self, partitions: Partitions, *arguments: Any) -> None:
        super().__init__(*arguments)
        # Executors get a plain builder, since a Spark frame cannot be sent to them.
        self._partitions, self._batch_builder = partitions, IntervalTableBuilder(*arguments)

    @override
    def calibrate(self, frame: Any) -> Any:
        """The table for the partitions, in place of the empty `frame`."""
        partitions, builder, inputs = self._partitions, self._batch_builder, self._inputs
        is_crossed = inputs.flag_crossed_rows()
        terms = {} if is_crossed is None else {"cp_crossed": is_crossed.cast(pl.Int64)}
        fingerprint = compute_fingerprint(select_number(self.label) - inputs.center)

        def score_batch(batch: pl.DataFrame) -> pl.DataFrame:
            builder.validate_values(batch.lazy())
            scored, _ = builder.score_rows(batch, terms | {"cp_fingerprint": fingerprint})
            expanded = builder.expand_scores(scored)
            return encode_scored_rows(expanded, builder.score_columns).collect()

        names = partitions.find_columns(
            [self.label, self._options.unit, *self.assembler.by, *inputs.columns.values()]
        )
        outputs = score_batch(partitions.create_empty_plan(names).collect()).schema
        scored = partitions.map_batches(names, score_batch, outputs)
        return build_table(self, scored, {f"_{name}": name for name in terms}, class_count=2)
