"""From labelled rows in Spark to a calibration table."""

from dataclasses import replace
from typing import Any, Unpack, override

import polars as pl
from pyspark.sql import DataFrame

from cp_frames._calibration.dating import Dating, TimeOptions
from cp_frames._calibration.drift_reference import DRIFT_VALUE
from cp_frames._calibration.fingerprints import compute_fingerprint
from cp_frames._calibration.groupings import GroupingSets, calibrate_groupings
from cp_frames._classification.chance import get_chance_terms
from cp_frames._classification.labelled_rows import LabelledRows
from cp_frames._classification.options import (
    CalibrateOptions,
    ClassificationOptions,
    parse_options,
    raise_unused_option_error,
)
from cp_frames._classification.scores.true_label import StoredFeatures
from cp_frames._classification.scoring import build_row_columns
from cp_frames._classification.table_builder import SetTableBuilder
from cp_frames._classification.tuning import tune_parameters
from cp_frames._core.probabilities.layouts import Probs
from cp_frames.errors import InputError, Option
from cp_frames.integrations.spark._partitions import Partitions
from cp_frames.integrations.spark._sources import LabelledPartitions
from cp_frames.integrations.spark._table_building import (
    build_table,
    encode_scored_rows,
    parse_single_dating,
    raise_unsupported_error,
)


class DatedCalibrateOptions(CalibrateOptions, TimeOptions, total=False):
    """The keyword arguments of `cp_frames.calibrate`."""

    grouping_sets: GroupingSets | None


def calibrate(
    frame: DataFrame, label: str, probs: Probs, **arguments: Unpack[DatedCalibrateOptions]
) -> pl.DataFrame:
    """`cp_frames.calibrate` for a Spark DataFrame, with the same arguments. It runs eagerly.

    Returns:
        The calibration, equal to that of Polars. A null group is a group like any other.

    Raises:
        InputError: As in Polars, such as for a null label or probability. Also for `weight=`,
            `window=`, `per_class="clustered"`, or a randomized method without `id=` or `u=`.
    """
    remaining: dict[str, Any] = dict(arguments)
    time_options: Any = {name: remaining.pop(name, None) for name in TimeOptions.__annotations__}
    grouping_sets = remaining.pop("grouping_sets", None)
    options = parse_options(**remaining)
    _validate_supported(options)
    partitions = Partitions(frame)
    schema = partitions.schema
    dating, empty = parse_single_dating(schema, time_options), pl.DataFrame()

    def create_builder(columns: list[str]) -> _SparkSetBuilder:
        if columns and not options.score.calibrated:
            raise_unused_option_error("grouping_sets", options.score.name)
        rows = LabelledRows(schema, label, probs, replace(options, by=columns))
        return _SparkSetBuilder(partitions, rows, dating)

    if grouping_sets is None:
        table: pl.DataFrame = create_builder(options.by).calibrate(empty)
        return table
    by = arguments.get("by")
    return calibrate_groupings(empty, schema, grouping_sets, create_builder, by=by, time=dating)


class _SparkSetBuilder(SetTableBuilder):
    def __init__(self, partitions: Partitions, rows: LabelledRows, dating: Dating | None) -> None:
        super().__init__(rows, partitions.schema, dating)
        self._source = LabelledPartitions(partitions, rows, self.assembler.by)

    @override
    def calibrate(self, frame: Any) -> Any:
        """The table for the partitions, in place of the empty `frame`."""
        rows, source = self._rows, self._source
        needs_tuning = rows.options.needs_tuning
        tuned = tune_parameters(rows, source).row(0, named=True) if needs_tuning else {}
        parameters = [pl.lit(value, pl.Float64).alias(name) for name, value in tuned.items()]
        terms = get_chance_terms(rows.layout)
        columns = build_row_columns(rows, self.assembler.by) | terms
        columns[DRIFT_VALUE] = StoredFeatures.max_probability
        columns["cp_fingerprint"] = compute_fingerprint(StoredFeatures.p)
        score_columns = self.score_columns
        scored = source.select_features(
            lambda plan: encode_scored_rows(
                plan.with_columns(parameters).select(**columns), score_columns
            )
        )
        sums = {name: name for name in terms}
        return build_table(self, scored, sums, rows.probabilities.class_count, parameters)


def _validate_supported(options: ClassificationOptions) -> None:
    if options.weight is not None:
        raise_unsupported_error("weight", options.weight)
    if options.per_class == "clustered":
        raise_unsupported_error("per_class", "clustered")
    method = Option("method", options.score.name)
    if options.id is None and options.needs_tuning:
        raise InputError(
            "spark_tuning_needs_id",
            t"Tuning {method} holds out random rows, and Spark has no row order to seed the draws. "
            t"Pass {'id':option} (integers or text), or give the parameters and {'u':option}.",
        )
    if options.id is None and options.u is None and options.score.randomized:
        raise InputError(
            "spark_draws_need_id",
            t"{method} draws a number for each row, and Spark has no row order to seed the draws. "
            t"Pass {'id':option} (integers or text) or {'u':option} (a column of uniform draws).",
        )
