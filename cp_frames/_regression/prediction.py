"""Prediction intervals for new rows."""

from typing import Literal

import polars as pl

from cp_frames._calibration.history import SegmentMatcher, validate_prediction_options
from cp_frames._calibration.native_lookup import NativeLookup
from cp_frames._calibration.table import Calibration, Level
from cp_frames._core.auxiliary_columns import find_auxiliary_columns
from cp_frames._core.columns import validate_output_names
from cp_frames._core.frames import AnyFrame, Frame, accept_foreign_frames, get_schema
from cp_frames._core.options import Alphas, validate_text
from cp_frames._core.row_checks import add_checked_columns
from cp_frames._regression.inputs import TAILS, IntervalInputs, select_number
from cp_frames._regression.kernel import BoundFormula


@accept_foreign_frames
def predict_intervals(
    frame: Frame,
    calibration: AnyFrame,
    *,
    alpha: Alphas | None = None,
    unseen: Literal["all", "error", "pooled"] = "all",
    name: str = "interval",
    prediction: str | None = None,
    lower: str | None = None,
    upper: str | None = None,
    scale: str | None = None,
    weight: str | None = None,
    time: str | None = None,
) -> Frame:
    """Add each row's prediction interval, as `{name}_lower` and `{name}_upper`.

    Args:
        frame: Rows with the model's outputs. A LazyFrame stays a native plan, and streams.
        calibration: The table that `calibrate_intervals` returned, or a history of such tables.
        alpha: Which of its alphas to use. Several give `{name}_lower_{alpha}` and so on.
        unseen: For a group without calibration: "all" numbers, an "error", or the "pooled"
            threshold, which has no guarantee for that group.
        name: The start of the new columns' names.
        prediction: This input's column, if it has another name than at calibration; like `lower`,
            `upper`, `scale`, `weight` and `time`.

    Returns:
        The rows in their order, with Float64 bounds that are never null. A threshold of +inf gives
        infinite bounds, and an interval whose lower bound is above its upper one is empty.

    Raises:
        InputError: The calibration is of another task, a column is missing, or `lower` and `upper`
            are swapped, for which a LazyFrame's first rows are read now. In an eager frame also: a
            prediction is null, NaN or infinite, or a scale is not above 0. A LazyFrame has no
            Python code to raise it, so `collect` raises a Polars error with the same message.

    >>> from cp_frames import calibrate_intervals
    >>> rows = pl.DataFrame({"price": [10, 22, 27, 44], "guess": [11, 20, 30, 40]})
    >>> calibration = calibrate_intervals(rows, "price", "guess", alpha=0.4)
    >>> intervals = predict_intervals(pl.DataFrame({"guess": [50]}), calibration)
    >>> intervals.select(pl.all().round(9)).row(0)
    (50, 47.0, 53.0)
    """
    schema, parsed = get_schema(frame), Calibration(calibration, "intervals")
    settings, levels = parsed.settings, parsed.select_levels(alpha)
    validate_text("name", name)
    validate_prediction_options(parsed, unseen, weight, time)
    inputs = IntervalInputs.restore(
        settings, schema, prediction=prediction, lower=lower, upper=upper, scale=scale
    )
    matcher = SegmentMatcher(parsed.groups, schema, parsed, time)
    lookup, checks = NativeLookup(frame.lazy(), matcher, unseen), inputs.build_checks()
    weights = find_auxiliary_columns(schema, weight=weight or settings.weight).get("weight")
    columns: dict[str, pl.Expr] = {}
    for level in levels:
        names = get_bound_columns(name, level.alpha if len(levels) > 1 else None)
        bounds = build_bounds(inputs, level, lookup, weights.values if weights else None)
        columns |= dict(zip(names, bounds, strict=True))
    validate_output_names(
        columns, list(inputs.columns.values()) + matcher.columns + [settings.label]
    )
    checks += ([weights.build_check()] if weights else []) + lookup.checks
    inputs.validate_quantile_order(frame)
    return add_checked_columns(frame, lookup.plan, columns, checks, lookup.temporary)


def get_bound_columns(name: str, alpha: float | None) -> list[str]:
    return [f"{name}_{tail}" if alpha is None else f"{name}_{tail}_{alpha}" for tail in TAILS]


def build_bounds(
    inputs: IntervalInputs, level: Level, lookup: NativeLookup, weight: pl.Expr | None
) -> list[pl.Expr]:
    """The lower and the upper bound, over the plan of `lookup`."""
    formula, thresholds = BoundFormula(level), lookup.find_thresholds(level, weight)
    values = {role: select_number(column) for role, column in inputs.columns.items()}
    bounds = (
        formula.compute_bound("lower", values, thresholds[0]),
        formula.compute_bound("upper", values, thresholds[-1]),
    )
    return [bound if isinstance(bound, pl.Expr) else pl.lit(bound, pl.Float64) for bound in bounds]
