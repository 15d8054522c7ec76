"""The gate, the monitor and drift detection on intervals."""

import math
from datetime import date

import polars as pl
import pytest
from expected_errors import ExpectedError
from interval_samples import (
    METHODS,
    calibrate_rows,
    eager_and_lazy,
    make_regression_rows,
    predict_rows,
)

import cp_frames as cp

HOLDOUT = make_regression_rows(2000)
NEW_ROWS = make_regression_rows(2000, seed=1).with_columns(
    day=pl.lit(date(2025, 1, 1)) + pl.duration(days=pl.int_range(2000) // 200)
)
CALIBRATION = calibrate_rows(HOLDOUT, prediction="prediction")
INTERVALS = predict_rows(NEW_ROWS, CALIBRATION)
BOUNDS = {"label": "y", "lower": "interval_lower", "upper": "interval_upper", "alpha": 0.1}
IS_LATE = pl.col("day") >= date(2025, 1, 6)


def replace_where(condition, **values):
    return INTERVALS.with_columns(
        pl.when(condition).then(value).otherwise(name).alias(name) for name, value in values.items()
    )


@eager_and_lazy
@pytest.mark.parametrize("method", METHODS)
def test_gate_passes_exchangeable_rows_and_blocks_shifted_ones(method, is_lazy):
    calibration = calibrate_rows(HOLDOUT, by="region", **METHODS[method])
    intervals = cp.predict_intervals(NEW_ROWS.lazy() if is_lazy else NEW_ROWS, calibration)
    assert cp.check(intervals, calibration).lazy().collect()["status"].to_list() == ["pass"] * 2
    shifted = intervals.with_columns(pl.col("y") + pl.col("scale") * 1.5)
    with pytest.raises(cp.CoverageError) as raised:
        cp.assert_coverage(shifted, calibration).lazy().collect()
    assert "north" in str(raised.value)


@pytest.mark.parametrize(
    "options",
    [
        {"side": "upper"},
        {"side": "lower", "lower_limit": -99},
        {"alpha": [0.1, 0.3], "method": "signed"},
        {"weight": "weight"},
        {"delta": 0.1, "method": "signed"},
    ],
    ids=str,
)
def test_gate_tests_every_row_under_each_option(options):
    calibration = calibrate_rows(HOLDOUT.with_columns(weight=1), prediction="prediction", **options)
    intervals = predict_rows(NEW_ROWS.with_columns(weight=1), calibration)
    report = cp.check(intervals, calibration)
    assert set(report.select("status", "n_checked").rows()) == {("pass", 2000)}
    noisy = intervals.with_columns(y=3 * pl.col("y") - 2 * pl.col("prediction"))
    assert set(cp.check(noisy, calibration)["status"]) == {"fail"}


def test_pooled_calibration_fails_in_the_noisier_group():
    report = cp.check(INTERVALS, CALIBRATION, by="region")
    assert report.select("region", "status").rows() == [("north", "fail"), ("south", "pass")]


def test_max_mean_width_blocks_wide_intervals():
    width = 2 * CALIBRATION["threshold"].item()
    assert cp.holds(cp.check(INTERVALS, CALIBRATION, max_mean_width=width * 1.01))
    assert not cp.holds(cp.check(INTERVALS, CALIBRATION, max_mean_width=width * 0.99))


def test_external_intervals_are_gated_by_horizon():
    forecasts = NEW_ROWS.select(
        "y",
        horizon=IS_LATE.cast(pl.Int8),
        interval_lower=pl.when(IS_LATE)
        .then("low")
        .otherwise(pl.col("prediction") - 2 * pl.col("scale")),
        interval_upper=pl.col("prediction") + 2 * pl.col("scale"),
    )
    report = cp.check(forecasts, by="horizon", **BOUNDS).drop_nulls("horizon")
    assert report["status"].to_list() == ["pass", "fail"]
    assert report["n_below"][0] == 0 < report["n_above"][1] < report["n_below"][1]


@pytest.mark.parametrize("bound", [None, math.nan])
@pytest.mark.parametrize("column", ["interval_lower", "interval_upper"])
def test_missing_bound_is_a_miss(column, bound):
    report = cp.check(replace_where(IS_LATE, **{column: bound}), **BOUNDS)
    assert report["status"].item() == "fail"
    assert report["coverage"].item() < 0.5


def test_infinite_label_is_a_miss_of_a_one_sided_interval():
    rows = pl.DataFrame({"y": [math.inf] * 100, "floor": 0.0})
    report = cp.check(rows, label="y", lower="floor", alpha=0.1)
    assert report.select("covered", "status").row(0) == (0, "fail")


def test_infinite_intervals_are_unchecked():
    infinite = {"interval_lower": -math.inf, "interval_upper": math.inf}
    assert not cp.holds(cp.check(replace_where(True, **infinite), **BOUNDS))
    # Overall coverage is 90%, but only 80% of the checked rows are covered.
    padded = replace_where(IS_LATE, **infinite).with_columns(
        y=pl.when(pl.int_range(2000) < 110).then(1e6).otherwise("y")
    )
    assert cp.check(padded, **BOUNDS).select("n_checked", "status").row(0) == (1000, "fail")


@pytest.mark.parametrize(
    "limits", [{}, {"lower_limit": -99}, {"lower_limit": -99, "upper_limit": 999}], ids=str
)
def test_infinite_threshold_cannot_pass_the_gate(limits):
    with pytest.warns(cp.CalibrationWarning):
        calibration = calibrate_rows(HOLDOUT[:5], prediction="prediction", **limits)
    report = cp.check(predict_rows(NEW_ROWS, calibration), calibration)
    assert (cp.holds(report), report["n_checked"].sum()) == (False, 0)


@pytest.mark.parametrize(
    ("rows", "options", "code"),
    [
        (
            predict_rows(HOLDOUT, CALIBRATION),
            {"calibration": CALIBRATION},
            "calibration_rows_checked",
        ),
        (
            INTERVALS.with_columns(pl.col("interval_upper") + 5),
            {"calibration": CALIBRATION},
            "sets_of_another_calibration",
        ),
        (
            INTERVALS,
            BOUNDS | {"lower": "interval_upper", "upper": "interval_lower"},
            "swapped_bounds",
        ),
        (INTERVALS, BOUNDS | {"upper": "y"}, "label_as_bound"),
        (INTERVALS, BOUNDS | {"per_class": True}, "option_of_another_task"),
    ],
)
def test_misleading_input_is_rejected(rows, options, code):
    with ExpectedError(code).assert_raised():
        cp.check(rows, **options)


@eager_and_lazy
def test_monitor_dates_the_start_of_a_shift(is_lazy):
    assert cp.holds(cp.monitor_coverage(INTERVALS, CALIBRATION, time="day"))
    shifted = replace_where(IS_LATE, y=pl.col("y") + 16)
    report = cp.monitor_coverage(shifted.lazy() if is_lazy else shifted, CALIBRATION, time="day")
    report = report.lazy().collect()
    assert not cp.holds(report)
    assert report["since"][-1] == date(2025, 1, 6)
    assert report["mean_width"].to_numpy() == pytest.approx(2 * CALIBRATION["threshold"].item())


@pytest.mark.parametrize("method", METHODS)
def test_drift_in_the_predictions_is_detected_without_labels(method):
    calibration, rows = calibrate_rows(HOLDOUT, **METHODS[method]), NEW_ROWS.drop("y")
    shifted = rows.with_columns(pl.col("prediction", "low", "high") + 20 * IS_LATE)
    stable, drifted = (
        cp.detect_drift(frame, calibration, time="day")["status"] for frame in (rows, shifted)
    )
    assert "drift" not in stable
    assert (drifted == "drift").to_list() == [False] * 5 + [True] * 5
