"""From labelled rows to a calibration table of intervals."""

import math
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from numbers import Real
from typing import Unpack, override

import polars as pl

from cp_frames._calibration.builder import InputStatistics, TableBuilder
from cp_frames._calibration.dating import Dating, TimeOptions, parse_dating
from cp_frames._calibration.drift_reference import DRIFT_VALUE
from cp_frames._calibration.fingerprints import select_fingerprints
from cp_frames._calibration.groupings import GroupingSets, calibrate_groupings
from cp_frames._calibration.settings import CalibrationOptions, Settings
from cp_frames._calibration.weighted import to_weight_units
from cp_frames._core.auxiliary_columns import find_auxiliary_columns
from cp_frames._core.columns import Schema, parse_names, select_column
from cp_frames._core.frames import (
    AnyFrame,
    Frame,
    accept_foreign_frames,
    attach_constants,
    get_schema,
)
from cp_frames._core.limits import validate_estimated_group_count
from cp_frames._core.options import Alphas, Names, parse_alphas, validate_option_names
from cp_frames._core.order_statistics import validate_fraction
from cp_frames._core.probabilities.layouts import Layout
from cp_frames._core.row_checks import RowCheck, flag_invalid_rows, validate_rows
from cp_frames._regression.inputs import (
    TAILS,
    IntervalInputs,
    IntervalMethod,
    Side,
    resolve_numeric_column,
    select_number,
    validate_bound_order,
)
from cp_frames._regression.strategies import select_strategy
from cp_frames.errors import InputError, Option

type Limits = tuple[float | None, float | None]

# The two strata of the signed method stand where a classifier's classes do.
_LAYOUT = Layout(pl.Series("cp_class", TAILS), "columns")


@accept_foreign_frames
def calibrate_intervals(
    frame: Frame,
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
) -> Frame:
    """Find the thresholds that make intervals hold the true value with probability 1 − alpha.

    Args:
        frame: Labelled rows that the model was not trained on.
        label: The column of true values, of any numeric type. Rows with null or NaN are left out.
        prediction: The column of point predictions.
        lower: The column of predicted lower quantiles, for cqr.
        upper: The column of predicted upper quantiles, for cqr.
        scale: A positive column that predicts the size of the error, for normalized.
        method: absolute, normalized, cqr or signed. By default it follows from the columns.
        side: "lower" or "upper" for only that bound.
        alpha: As in `calibrate`, like `by`, `grouping_sets`, `delta`, `weight` and `unit`.
        lower_limit: The smallest possible true value, at which intervals are cut.
        upper_limit: The largest possible true value.
        **time_options: `time`, `valid_from`, `every`, `window`, `learning_rate`, `label_time` and
            `previous`, as in `calibrate`.

    Returns:
        The calibration table, eager or lazy like `frame`. With method="signed", `for_class` says
        which side a threshold is for.

    Raises:
        InputError: An option is invalid; no row has a label; a label is infinite or past a limit;
            a prediction is null, NaN or infinite; a scale is not above 0; or `lower` and `upper`
            are swapped.

    >>> rows = pl.DataFrame({"price": [10, 22, 27, 44], "guess": [11, 20, 30, 40]})
    >>> calibrate_intervals(rows, "price", "guess", alpha=0.4).select("n_cal", "threshold").row(0)
    (4, 3.0)
    """
    validate_option_names(time_options, TimeOptions.__annotations__)
    schema = get_schema(frame)
    options = CalibrationOptions(
        alphas=parse_alphas(alpha),
        by=parse_names(by, "by"),
        seed=0,
        delta=None if delta is None else validate_fraction("delta", delta),
        weight=weight,
        unit=unit,
    )
    inputs = IntervalInputs.resolve(
        schema, method, side, prediction=prediction, lower=lower, upper=upper, scale=scale
    )
    dating, limits = parse_dating(schema, **time_options), (lower_limit, upper_limit)

    def create_builder(columns: list[str]) -> IntervalTableBuilder:
        return IntervalTableBuilder(
            schema, label, inputs, replace(options, by=columns), limits, dating
        )

    if grouping_sets is None:
        return create_builder(options.by).calibrate(frame)
    return calibrate_groupings(
        frame, schema, grouping_sets, create_builder, by=by, weight=weight, time=dating
    )


class IntervalTableBuilder(TableBuilder):
    def __init__(
        self,
        schema: Schema,
        label: str,
        inputs: IntervalInputs,
        options: CalibrationOptions,
        limits: Limits,
        dating: Dating | None,
    ) -> None:
        strategy = select_strategy(inputs.has_two_thresholds, options.weight)
        super().__init__(options, strategy, _LAYOUT, schema, dating)
        self.label = resolve_numeric_column(label, schema, "label")
        self.score_columns = ["cp_score_0"] * len(options.alphas)
        self._inputs, self._limits = inputs, limits
        self._auxiliary = find_auxiliary_columns(schema, weight=options.weight, unit=options.unit)
        _validate_limits(*limits)
        if options.weight is not None and options.delta is not None:
            raise InputError(
                "weight_with_delta",
                t"{'weight':option} cannot be combined with {'delta':option}. Omit one of them.",
            )
        if self.label in (*self.assembler.by, *inputs.columns.values()):
            raise InputError(
                "label_as_input",
                t"The label column {self.label!r} is also a group or a model output, which new "
                t"rows would not have. Name another column.",
            )

    def _build_checks(self) -> list[RowCheck]:
        label, (low, high) = select_number(self.label), self._limits
        is_valid = label.is_finite()
        if low is not None or high is not None:
            is_valid &= label.is_between(
                -math.inf if low is None else low, math.inf if high is None else high
            )
        checks = [
            *self._inputs.build_checks(),
            RowCheck(~is_valid, label, self._create_label_error),
        ]
        return checks + [column.build_check() for column in self._auxiliary.values()]

    def _create_label_error(self, value: object) -> InputError:
        lower_limit, upper_limit = self._limits
        return InputError(
            "invalid_target",
            t"Label column {self.label!r} holds {value}, but a true value must be finite and "
            t"within {Option('lower_limit', lower_limit)} and "
            t"{Option('upper_limit', upper_limit)}. Correct those rows or the limits.",
        )

    def select_labelled_rows(self, frame: AnyFrame) -> pl.LazyFrame:
        return frame.lazy().filter(select_number(self.label).is_not_nan())

    @override
    def score_rows(
        self, frame: AnyFrame, kept: Mapping[str, pl.Expr]
    ) -> tuple[pl.LazyFrame, pl.LazyFrame]:
        inputs, label, by = self._inputs, select_number(self.label), self.assembler.by
        rows, weight = self.select_labelled_rows(frame), self._auxiliary.get("weight")
        columns = dict(zip(self.assembler.keys, map(select_column, by), strict=True))
        columns |= {**kept, DRIFT_VALUE: inputs.center, "cp_score_0": inputs.build_score(label)}
        summarized = {
            "cp_may_be_invalid": flag_invalid_rows(self._build_checks()),
            "_cp_residual": label - inputs.center,
        }
        aggregates: dict[str, pl.Expr] = {}
        if inputs.has_two_thresholds:
            columns["cp_score_0"] = inputs.build_score(label, "lower")
        if (is_crossed := inputs.flag_crossed_rows()) is not None:
            summarized["_cp_crossed"], aggregates["_cp_crossed"] = is_crossed, pl.sum("_cp_crossed")
        if unit := self._auxiliary.get("unit"):
            columns["_cp_unit"] = unit.values
        if weight:
            columns["cp_units"] = to_weight_units(weight.values, pl.col("_cp_weight_max"))
            summarized["_cp_weight_max"] = pl.col("_cp_weight_max")
            aggregates["_cp_weight_max"] = pl.first("_cp_weight_max")
        if by or weight:
            first_pass = partial(self._run_first_pass, frame)
            rows = attach_constants(frame, rows, first_pass, {"_cp_weight_max": pl.Float64()})
        scored = rows.select(**columns, **summarized).cache()
        statistics = scored.select(pl.any("cp_may_be_invalid"), cp_rows=pl.len(), **aggregates)
        fingerprints = select_fingerprints(scored, pl.col("_cp_residual"))
        return scored.drop(*summarized), pl.concat([statistics, fingerprints], how="horizontal")

    def _run_first_pass(self, frame: AnyFrame) -> pl.DataFrame:
        if self.assembler.by:
            validate_estimated_group_count(frame, self.assembler.by)
        if weight := self._auxiliary.get("weight"):
            return (
                self.select_labelled_rows(frame)
                .select(_cp_weight_max=weight.values.max())
                .collect()
            )
        return pl.DataFrame({"_cp_weight_max": [1.0]})

    @override
    def expand_scores(self, scored: pl.LazyFrame) -> pl.LazyFrame:
        if not self._inputs.has_two_thresholds:
            return scored
        below = scored.with_columns(_cp_storage_index=pl.lit(0, pl.UInt32))
        above = scored.with_columns(
            -pl.col("cp_score_0"),
            pl.lit(math.nan).alias(DRIFT_VALUE),
            _cp_storage_index=pl.lit(1, pl.UInt32),
        )
        return pl.concat([below, above])

    @override
    def validate_values(self, frame: pl.LazyFrame) -> None:
        validate_rows(self.select_labelled_rows(frame), self._build_checks())

    @override
    def validate_statistics(self, statistics: InputStatistics) -> None:
        if "_cp_crossed" in statistics:
            lower, upper = map(self._inputs.columns.__getitem__, TAILS)
            validate_bound_order(lower, upper, statistics["_cp_crossed"], statistics["cp_rows"])

    @override
    def create_settings(self, statistics: InputStatistics, level: int) -> Settings:
        names = {role: column.name for role, column in self._auxiliary.items()}
        lower_limit, upper_limit = (
            None if limit is None else float(limit) for limit in self._limits
        )
        return Settings(
            task="intervals",
            method=self._inputs.method,
            per_class=self._strategy.name,
            group_by=self.assembler.by,
            label=self.label,
            layout=_LAYOUT,
            seed=0,
            delta=self._options.delta,
            weight=names.get("weight"),
            weight_max=statistics.get("_cp_weight_max"),
            precision="float64",
            unit=names.get("unit"),
            design_effect=statistics.get(f"_cp_design_effect_{level}"),
            fingerprints=statistics["_cp_fingerprints"],
            inputs=self._inputs.columns,
            side=self._inputs.side,
            lower_limit=lower_limit,
            upper_limit=upper_limit,
        )


def _validate_limits(lower_limit: object, upper_limit: object) -> None:
    given = [limit for limit in (lower_limit, upper_limit) if limit is not None]
    numbers = [float(limit) for limit in given if isinstance(limit, Real) and math.isfinite(limit)]
    if len(numbers) < len(given) or (len(numbers) == 2 and numbers[0] >= numbers[1]):
        raise InputError(
            "invalid_limits",
            t"{Option('lower_limit', lower_limit)} and {Option('upper_limit', upper_limit)} must "
            t"be finite numbers, the first below the second. Omit one that does not exist.",
        )
