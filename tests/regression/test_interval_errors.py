"""Invalid input. In a lazy `predict_intervals`, Polars raises the message at `collect`."""

import math
from datetime import date

import polars as pl
import pytest
from expected_errors import ExpectedError
from interval_samples import (
    METHODS,
    calibrate_rows,
    eager_and_lazy,
    get_bounds,
    make_regression_rows,
    predict_rows,
)
from samples import ABC, NINE

import cp_frames as cp

ROWS = make_regression_rows(100).with_columns(weight=1.0, day=date(2025, 1, 1))
INVALID_VALUES = [
    *(("absolute", "prediction", value) for value in (None, math.nan, math.inf)),
    *(("normalized", "scale", value) for value in (0.0, -1.5, None, math.nan, math.inf)),
    ("signed", "prediction", -math.inf),
    ("cqr", "low", None),
    ("cqr", "high", math.nan),
]


def replace_value(column, value):
    return ROWS.with_columns(ROWS[column].clone().scatter(57, value))


def assert_prediction_error(rows, calibration, code, *fragments, **options):
    """Both messages, eager and lazy, must contain each of `fragments`."""
    with ExpectedError(code).assert_raised() as eager:
        cp.predict_intervals(rows, calibration, **options)
    messages = [str(eager.value)]
    plan = cp.predict_intervals(rows.lazy(), calibration, **options).select("interval_upper")
    for engine in ("streaming", "in-memory"):
        with pytest.raises(pl.exceptions.InvalidOperationError, match=rf"\[{code}\]") as lazy:
            plan.collect(engine=engine)
        messages.append(str(lazy.value))
    for message in messages:
        assert [text for text in fragments if text.lower() not in message.lower()] == []


@pytest.mark.parametrize(("method", "column", "value"), INVALID_VALUES)
def test_invalid_model_output_is_named(method, column, value):
    rows, text = replace_value(column, value), "null" if value is None else str(value)
    for is_lazy in (False, True):
        with ExpectedError("invalid_regression_value", column=column).assert_raised() as raised:
            calibrate_rows(rows, is_lazy, **METHODS[method])
        assert f"holds {text}," in str(raised.value)
    calibration = calibrate_rows(ROWS, **METHODS[method])
    assert_prediction_error(
        rows, calibration, "invalid_regression_value", repr(column), text, "filter them out"
    )


@eager_and_lazy
@pytest.mark.parametrize(
    ("rows", "options", "code"),
    [
        (replace_value("y", math.inf), {}, "invalid_target"),
        (replace_value("y", -500), {"lower_limit": -400}, "invalid_target"),
        (ROWS.with_columns(y=math.nan), {}, "empty_calibration_data"),
        (ROWS.with_columns(y=None), {"by": "region"}, "empty_calibration_data"),
        (ROWS.clear(), {}, "empty_calibration_data"),
        (ROWS.cast({"y": pl.String}), {}, "non_numeric_column"),
        (ROWS, {"prediction": "y"}, "label_as_input"),
        (ROWS, {"method": "normalized"}, "interval_columns"),
        (ROWS, {"lower": "low", "upper": "high"}, "interval_columns"),
        (ROWS, {"prediction": None, "lower": "high", "upper": "low"}, "swapped_bounds"),
        (ROWS, {"method": "lac"}, "invalid_choice"),
        (ROWS, {"lower_limit": 5, "upper_limit": 5}, "invalid_limits"),
        (ROWS, {"lower_limit": math.nan}, "invalid_limits"),
        (ROWS, {"weight": "weight", "delta": 0.1}, "weight_with_delta"),
    ],
)
def test_invalid_calibration_input_is_rejected(rows, options, code, is_lazy):
    with ExpectedError(code).assert_raised():
        calibrate_rows(rows, is_lazy, **{"prediction": "prediction", **options})


@eager_and_lazy
def test_swapped_quantiles_in_new_rows_are_rejected(is_lazy):
    calibration = calibrate_rows(ROWS, **METHODS["cqr"])
    with ExpectedError(
        "swapped_bounds", lower="low", upper="high", crossed_count=100
    ).assert_raised():
        predict_rows(ROWS.rename({"low": "high", "high": "low"}), calibration, is_lazy)


@eager_and_lazy
def test_few_crossed_quantiles_are_accepted(is_lazy):
    rows = replace_value("low", 1e6)
    calibration = calibrate_rows(rows, is_lazy, **METHODS["cqr"])
    ((lower, upper),) = get_bounds(predict_rows(rows[57], calibration, is_lazy))
    assert lower > upper


def test_calibration_of_another_task_names_the_right_call():
    with ExpectedError("wrong_task", apply_call="sets").assert_raised():
        cp.predict_intervals(ROWS.lazy(), cp.calibrate(NINE, "label", ABC))
    with ExpectedError("wrong_task", apply_call="predict_intervals").assert_raised():
        cp.sets(NINE.lazy(), calibrate_rows(ROWS, prediction="prediction"))


@pytest.mark.parametrize(
    ("calibrated", "new", "code"),
    [
        ("north", "North ", "near_match"),
        ("caf\u00e9", "cafe\u0301", "near_match"),
        (None, "", "near_match"),
        (1, "1.0", "inexact_conversion"),
        (1, "01", "inexact_conversion"),
        (1.0, "1.0", "inexact_conversion"),
        (True, "True", "near_match"),
        (True, "1", "inexact_conversion"),
        (date(2025, 1, 1), "2025-01-01 00:00:00", "inexact_conversion"),
    ],
)
def test_group_that_almost_matches_is_rejected(calibrated, new, code):
    calibration = calibrate_rows(
        ROWS.with_columns(shop=pl.lit(calibrated)), prediction="prediction", by="shop"
    )
    assert_prediction_error(
        ROWS.with_columns(shop=pl.lit(new)), calibration, code, "shop", new.strip()
    )


@eager_and_lazy
@pytest.mark.parametrize(
    "new",
    [["1", "2", None], [1.0, 1.5, None], pl.Series(["1", "2", None], dtype=pl.Categorical)],
    ids=["text", "float", "categorical"],
)
def test_group_of_another_type_matches_exactly(new, is_lazy):
    calibration = calibrate_rows(ROWS.with_columns(shop=1), prediction="prediction", by="shop")
    intervals = predict_rows(ROWS[:3].with_columns(shop=pl.Series(new)), calibration, is_lazy)
    assert intervals["interval_upper"].is_finite().to_list() == [True, False, False]


def test_unseen_group_is_rejected_on_request():
    calibration = calibrate_rows(ROWS, prediction="prediction", by="region")
    assert_prediction_error(
        replace_value("region", "east"),
        calibration,
        "unseen_group",
        "region",
        "east",
        unseen="error",
    )


def test_null_time_is_rejected():
    history = calibrate_rows(ROWS, prediction="prediction", time="day", valid_from="2024-01-01")
    assert_prediction_error(replace_value("day", None), history, "null_time", "'day'")


@pytest.mark.parametrize("value", [-1.0, None, math.nan, math.inf])
def test_invalid_weight_is_rejected(value):
    calibration = calibrate_rows(ROWS, prediction="prediction", weight="weight")
    assert_prediction_error(
        replace_value("weight", value), calibration, "invalid_auxiliary_value", "'weight'"
    )


def test_bound_cannot_replace_an_input_column():
    rows = ROWS.rename({"low": "interval_lower"})
    calibration = calibrate_rows(rows, lower="interval_lower", upper="high")
    with pytest.raises(cp.InputError, match="interval_lower"):
        cp.predict_intervals(rows, calibration)


@pytest.mark.parametrize(
    ("shop", "region", "code"),
    [("01", "north", "inexact_conversion"), ("1", "North", "near_match")],
)
def test_group_that_almost_matches_is_rejected_in_any_grouping(shop, region, code):
    rows = ROWS.with_columns(shop=1)
    for groupings in (["shop"], ["region"]), (["region"], ["shop"]):
        calibration = calibrate_rows(rows, prediction="prediction", grouping_sets=groupings)
        assert_prediction_error(
            rows.with_columns(shop=pl.lit(shop), region=pl.lit(region)), calibration, code
        )
