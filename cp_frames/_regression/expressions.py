"""Interval scores and coverage as expressions, for those who write their own `group_by`."""

import polars as pl

from cp_frames._core.row_checks import flag_invalid_rows
from cp_frames._regression.inputs import IntervalInputs, Side, choose_method, select_number


def _to_number(value: str | pl.Expr) -> pl.Expr:
    return select_number(value) if isinstance(value, str) else value.cast(pl.Float64)


def regression_score(
    label: str | pl.Expr,
    prediction: str | None = None,
    *,
    lower: str | None = None,
    upper: str | None = None,
    scale: str | None = None,
    side: Side = "both",
) -> pl.Expr:
    """The score that `calibrate_intervals` takes its thresholds from.

    Args:
        label: The true values.
        prediction: As in `calibrate_intervals`, like `lower`, `upper`, `scale` and `side`. The
            two scores of the signed method are those of side="lower" and side="upper".

    Returns:
        A Float64 expression named `score`: null for a null or NaN label, and +inf where a model
        output is invalid, so that such a row can never count as covered.

    Raises:
        InputError: The columns fit no method.

    >>> pl.DataFrame({"y": [7], "guess": [9]}).select(regression_score("y", "guess")).item()
    2.0
    """
    names = {"prediction": prediction, "lower": lower, "upper": upper, "scale": scale}
    columns = {role: name for role, name in names.items() if name is not None}
    inputs, values = (
        IntervalInputs(choose_method(None, side, set(columns)), side, columns),
        _to_number(label),
    )
    score = (
        pl.when(flag_invalid_rows(inputs.build_checks()))
        .then(float("inf"))
        .otherwise(inputs.build_score(values))
    )
    return pl.when(values.is_not_nan()).then(score).alias("score")


def interval_covers(
    label: str | pl.Expr,
    lower: str | pl.Expr = "interval_lower",
    upper: str | pl.Expr = "interval_upper",
) -> pl.Expr:
    """Whether the closed interval holds the label.

    Args:
        label: The true values.
        lower: The lower bounds.
        upper: The upper bounds.

    Returns:
        A Boolean expression named `covers`: null for a null or NaN label, and false for a null or
        NaN bound or an infinite label.

    >>> rows = pl.DataFrame({"y": [7, 3, None], "lo": [5, 5, 5], "hi": [7, 7, 7]})
    >>> rows.select(interval_covers("y", "lo", "hi")).to_series().to_list()
    [True, False, None]
    """
    values, upper = _to_number(label), _to_number(upper)
    # Polars orders NaN above every number.
    is_inside = (_to_number(lower) <= values) & (values <= upper) & upper.is_not_nan()
    is_inside &= values.is_finite()  # A one-sided interval would cover every infinite label.
    return pl.when(values.is_not_nan()).then(is_inside.fill_null(False)).alias("covers")
