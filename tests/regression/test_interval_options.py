import math
import re
from datetime import date, timedelta

import numpy as np
import polars as pl
import pytest
from interval_samples import (
    METHODS,
    calibrate_rows,
    eager_and_lazy,
    get_bounds,
    make_regression_rows,
    predict_rows,
)

import cp_frames as cp

# The absolute errors are 1 to 9, so the threshold at alpha is 10 · (1 − alpha).
NINE = pl.DataFrame({"y": range(21, 30), "prediction": 20, "region": "north"})
START = date(2025, 1, 1)
INFINITE = [-math.inf, math.inf]


def assert_bounds(intervals, expected):
    assert get_bounds(intervals) == pytest.approx(np.array(expected, float))


@eager_and_lazy
@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, [12, 28]),
        ({"side": "upper"}, [-math.inf, 28]),
        ({"side": "lower"}, [22, math.inf]),
        ({"method": "signed"}, [21, 29]),
        ({"delta": 0.2}, [11, 29]),
        ({"lower_limit": 15}, [15, 28]),
        ({"side": "lower", "upper_limit": 40}, [22, 40]),
    ],
    ids=str,
)
def test_option_gives_the_expected_bounds(options, expected, is_lazy):
    calibration = calibrate_rows(NINE, is_lazy, prediction="prediction", alpha=0.2, **options)
    assert_bounds(predict_rows(NINE.drop("y"), calibration, is_lazy), [expected] * 9)


@eager_and_lazy
@pytest.mark.parametrize(
    "dtype", [pl.UInt8, pl.Int64, pl.Int128, pl.Float32, pl.Decimal(10, 2)], ids=str
)
def test_numeric_types_give_the_same_intervals(dtype, is_lazy):
    rows = NINE.select(pl.col("y", "prediction").cast(dtype)).rename(
        {"y": "prediction", "prediction": "y"}
    )
    calibration = calibrate_rows(rows, is_lazy, prediction="prediction", alpha=0.2)
    intervals = predict_rows(rows, calibration, is_lazy)
    assert_bounds(intervals, [[value - 8, value + 8] for value in range(21, 30)])
    assert intervals.schema == {
        **rows.schema,
        "interval_lower": pl.Float64,
        "interval_upper": pl.Float64,
    }
    report = cp.coverage(
        intervals, label="y", lower="interval_lower", upper="interval_upper", alpha=0.2
    )
    assert report.select("covered", "n_below").row(0) == (8, 1)


@eager_and_lazy
def test_null_and_nan_labels_are_unlabelled(is_lazy):
    unlabelled = pl.DataFrame({"y": [None, math.nan], "prediction": None, "region": "south"})
    rows, options = (
        pl.concat([unlabelled, NINE], how="vertical_relaxed"),
        {"prediction": "prediction", "by": "region"},
    )
    assert calibrate_rows(rows, is_lazy, **options).equals(calibrate_rows(NINE, **options))


@eager_and_lazy
def test_several_alphas_give_a_pair_of_columns_each(is_lazy):
    calibration = calibrate_rows(NINE, is_lazy, prediction="prediction", alpha=[0.5, 0.2])
    both = predict_rows(NINE, calibration, is_lazy, name="band").drop(NINE.columns)
    expected = {
        "band_lower_0.2": 12,
        "band_upper_0.2": 28,
        "band_lower_0.5": 15,
        "band_upper_0.5": 25,
    }
    assert both.row(0, named=True) == pytest.approx(expected)
    assert_bounds(predict_rows(NINE[0], calibration, is_lazy, alpha=0.5), [[15, 25]])


@eager_and_lazy
@pytest.mark.parametrize(("unseen", "expected"), [("all", INFINITE), ("pooled", [11, 29])])
def test_unseen_group_follows_the_option(unseen, expected, is_lazy):
    calibration = calibrate_rows(NINE, prediction="prediction", by="region")
    rows = pl.DataFrame({"guess": 20, "region": ["south", "north", None]})
    intervals = predict_rows(rows, calibration, is_lazy, unseen=unseen, prediction="guess")
    assert_bounds(intervals, [expected, [11, 29], expected])


@eager_and_lazy
def test_too_few_rows_warn_and_give_infinite_bounds(is_lazy):
    with pytest.warns(cp.CalibrationWarning, match="needs 19"):
        calibration = calibrate_rows(NINE, is_lazy, **METHODS["signed"])
    assert_bounds(predict_rows(NINE[0], calibration, is_lazy), [INFINITE])


@eager_and_lazy
def test_weighted_unseen_group_gets_infinite_bounds(is_lazy):
    rows = NINE.with_columns(weight=1.0)
    calibration = calibrate_rows(
        rows, prediction="prediction", by="region", weight="weight", alpha=0.2
    )
    new_rows = pl.DataFrame(
        {"prediction": 20, "region": ["north"] * 3 + ["south"], "weight": [1, 2, 3, 1]}
    )
    assert_bounds(
        predict_rows(new_rows, calibration, is_lazy), [[12, 28], [11, 29], INFINITE, INFINITE]
    )


@eager_and_lazy
@pytest.mark.parametrize("method", ["absolute", "signed"])
def test_unit_records_the_design_effect_of_repeated_rows(method, is_lazy):
    rows = pl.concat([make_regression_rows(200).with_row_index("user")] * 5)
    calibration = calibrate_rows(rows, is_lazy, unit="user", **METHODS[method])
    assert calibration["cp_design_effect"].to_numpy() == pytest.approx(5, rel=0.02)
    assert calibration["threshold"].equals(calibrate_rows(rows, **METHODS[method])["threshold"])


@eager_and_lazy
def test_history_matches_each_row_to_its_latest_calibration(is_lazy):
    dates = [START + timedelta(days) for days in range(4)]
    history = pl.concat(
        calibrate_rows(
            NINE.with_columns(pl.col("y") + shift, day=START),
            prediction="prediction",
            by="region",
            time="day",
            valid_from=valid_from,
        )
        for shift, valid_from in [(5, dates[3]), (0, dates[1])]
    )
    rows = pl.DataFrame({"prediction": 20, "region": "north", "day": dates})
    assert_bounds(predict_rows(rows, history, is_lazy), [INFINITE, [11, 29], [11, 29], [6, 34]])


@eager_and_lazy
@pytest.mark.parametrize("method", METHODS)
def test_rolling_history_equals_calibration_on_its_window(method, is_lazy):
    rows = make_regression_rows(500).with_columns(
        day=pl.lit(START) + pl.duration(days=pl.int_range(500) // 100)
    )
    options = {"by": "region", **METHODS[method]}
    history = calibrate_rows(rows, is_lazy, time="day", window=2, learning_rate=0, **options)
    expected = predict_rows(rows[400:], calibrate_rows(rows[200:400], **options))
    assert predict_rows(rows[400:], history, is_lazy).equals(expected)


@pytest.mark.filterwarnings("ignore:Too few calibration rows")
def test_adapted_threshold_of_minus_infinity_gives_an_empty_interval():
    day = pl.lit(START) + pl.duration(days=pl.int_range(400) // 20)
    rows = pl.select(day=day, y=400 - pl.int_range(400), prediction=0, scale=1e12)
    history = calibrate_rows(
        rows, **METHODS["normalized"], time="day", window=1, alpha=0.5, learning_rate=0.9
    )
    assert history["threshold"].min() == -math.inf
    bounds = get_bounds(predict_rows(rows, history))
    assert not np.isnan(bounds).any()
    assert (bounds[:, 0] > bounds[:, 1]).any()


@pytest.mark.parametrize(
    "options",
    [
        *METHODS.values(),
        {**METHODS["cqr"], "by": "region", "weight": "scale"},
        {**METHODS["signed"], "by": "region", "time": "day", "valid_from": START},
    ],
    ids=str,
)
def test_lazy_plan_is_native_and_pushes_down_to_the_scan(options, tmp_path):
    rows = make_regression_rows(300).with_columns(day=START, kept=pl.int_range(300), unused=0)
    rows.write_parquet(path := tmp_path / "rows.parquet")
    calibration = calibrate_rows(rows, **options)

    def select_upper_bounds(frame):
        return (
            cp.predict_intervals(frame, calibration)
            .filter(pl.col("kept") > 7)
            .select("interval_upper")
        )

    plan = select_upper_bounds(pl.scan_parquet(path))
    text = plan.explain()
    assert "python" not in text.lower()
    assert 'SELECTION: col("kept") > 7' in text
    assert not re.search(rf"PROJECT (\*|{rows.width})/{rows.width} COLUMNS", text)
    assert "CACHE" not in text
    assert plan.collect().equals(select_upper_bounds(rows))


@eager_and_lazy
def test_empty_frame_gets_the_bound_columns(is_lazy):
    rows = make_regression_rows(100)
    calibration = calibrate_rows(rows, by="region", **METHODS["cqr"])
    assert predict_rows(rows.clear(), calibration, is_lazy).equals(
        predict_rows(rows, calibration).clear()
    )
