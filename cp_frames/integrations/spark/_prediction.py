"""Prediction sets, intervals and decisions for rows in Spark."""

import warnings
from collections.abc import Callable
from typing import Any, Literal, TypedDict, Unpack

import polars as pl
from pyspark.sql import DataFrame

from cp_frames._calibration.settings import Settings
from cp_frames._calibration.table import Calibration
from cp_frames._classification import prediction
from cp_frames._classification.new_rows import LastLabel
from cp_frames._core.columns import select_column
from cp_frames._core.options import Alphas
from cp_frames._core.probabilities.classes import Classes
from cp_frames._core.probabilities.layouts import Probs, resolve_probability_columns
from cp_frames._regression import prediction as interval_prediction
from cp_frames._risk import prediction as decision_prediction
from cp_frames.errors import CalibrationWarning
from cp_frames.integrations.spark._partitions import Partitions
from cp_frames.integrations.spark._tables import Table, collect_calibration

_COLUMN_OPTIONS = ("u", "id", "weight", "time", "prediction", "lower", "upper", "scale")


class _SharedOptions(TypedDict, total=False):
    alpha: Alphas | None
    unseen: prediction.Unseen
    name: str
    time: str | None


class IntervalOptions(_SharedOptions, total=False):
    """The keyword arguments of `cp_frames.predict_intervals`."""

    prediction: str | None
    lower: str | None
    upper: str | None
    scale: str | None
    weight: str | None


class DecisionOptions(_SharedOptions, total=False):
    """The keyword arguments of `cp_frames.predict_decisions`."""

    probs: Probs | None
    classes: Classes | None
    prefix: str | None


class SetOptions(DecisionOptions, total=False):
    """The keyword arguments of `cp_frames.sets`."""

    include_last_label: LastLabel
    non_empty: bool
    u: str | None
    id: str | None
    output: Literal["list", "mask"]
    weight: str | None


def sets(frame: DataFrame, calibration: Table, **options: Unpack[SetOptions]) -> DataFrame:
    """`cp_frames.sets` for a Spark DataFrame, with a calibration from any engine.

    Returns:
        The frame with the set columns. Values are validated when Spark computes them, so a null
        probability fails that action.

    Raises:
        InputError: An option or a column's type is invalid.
    """
    return _add_predictions(prediction.sets, frame, calibration, dict(options))


def predict_intervals(
    frame: DataFrame, calibration: Table, **options: Unpack[IntervalOptions]
) -> DataFrame:
    """`cp_frames.predict_intervals` for a Spark DataFrame, validated as in `sets`."""
    return _add_predictions(
        interval_prediction.predict_intervals, frame, calibration, dict(options)
    )


def predict_decisions(
    frame: DataFrame, calibration: Table, **options: Unpack[DecisionOptions]
) -> DataFrame:
    """`cp_frames.predict_decisions` for a Spark DataFrame, validated as in `sets`."""
    return _add_predictions(
        decision_prediction.predict_decisions, frame, calibration, dict(options)
    )


def _add_predictions(
    predict: Callable[..., Any], frame: DataFrame, calibration: Table, options: dict[str, Any]
) -> DataFrame:
    partitions, table = Partitions(frame), collect_calibration(calibration)
    predict(partitions.create_empty_plan(partitions.schema), table, **options)
    option_columns = list(map(options.get, _COLUMN_OPTIONS))
    if (probs := options.get("probs")) is not None:
        names = resolve_probability_columns(probs, partitions.schema)
        option_columns += names
        # A selector could pick other columns from the narrower table that executors get.
        options["probs"] = names if isinstance(probs, pl.Expr) else probs
    input_names = partitions.find_columns(
        [*option_columns, *_get_default_inputs(Calibration(table).settings)]
    )

    def predict_batch(rows: pl.DataFrame) -> pl.DataFrame:
        with warnings.catch_warnings(action="ignore", category=CalibrationWarning):
            predicted: pl.DataFrame = predict(rows, table, **options)
        return predicted.select(
            select_column(name).cast(_convert_to_spark_type(dtype))
            for name, dtype in predicted.schema.items()
            if name not in input_names
        )

    outputs = predict_batch(partitions.create_empty_plan(input_names).collect()).schema
    return partitions.add_columns(input_names, predict_batch, outputs)


def _get_default_inputs(settings: Settings) -> list[str | None]:
    """The columns from which a calibration predicts by default."""
    outputs = [*settings.layout.columns, *settings.inputs.values()]
    groups = [name for columns in settings.grouping_sets or [settings.group_by] for name in columns]
    return [*outputs, *groups, settings.weight, settings.time]


def _convert_to_spark_type(dtype: pl.DataType) -> pl.DataType:
    """Spark has no unsigned or 128-bit integers, which a calibration from Polars may have."""
    if isinstance(dtype, pl.List):
        return pl.List(_convert_to_spark_type(dtype.inner))  # type: ignore[arg-type]
    return pl.Int64() if dtype.is_unsigned_integer() or dtype == pl.Int128 else dtype
