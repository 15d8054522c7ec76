"""Drift of the top probability from its distribution at calibration."""

import math

import numpy as np
import polars as pl
import pytest
from engines import LAZY, POLARS
from expected_errors import ExpectedError, assert_input_error
from monitor_oracle import compute_log_beta
from streams import DAY_INDEX, START, get_day

import cp_frames as cp

FRACTIONS = ["fraction_below_p10", "fraction_below_p50", "fraction_below_p90"]


def make_rows(top_probabilities, rows_per_day=100, region="north"):
    return pl.DataFrame({"p": top_probabilities}).with_columns(
        label=(pl.int_range(pl.len()) % 10 > 0).cast(pl.Int64),
        region=pl.lit(region),
        day=pl.lit(START) + pl.duration(days=pl.int_range(pl.len()) // rows_per_day),
    )


def draw_values(count, shift=0.0, seed=0):
    return 0.5 + 0.5 / (1 + np.exp(-np.random.default_rng(seed).normal(shift, size=count)))


def calibrate_rows(rows, **options):
    return cp.calibrate(rows, "label", "p", **options)


HOLDOUT = make_rows(draw_values(1000, seed=1))
CALIBRATION = calibrate_rows(HOLDOUT)
SHIFTED = make_rows(np.concatenate([draw_values(1000), draw_values(1000, 1.0, seed=2)]))


@pytest.mark.parametrize("row_count", [10, 11, 19, 1000])
@pytest.mark.parametrize("by", [None, "region"])
def test_reference_holds_order_statistics(row_count, by):
    rows = HOLDOUT.head(row_count)
    reference = calibrate_rows(rows, by=by)["cp_drift"][0].struct.unnest()
    ranks = [math.ceil(row_count * tenths / 10) for tenths in (1, 5, 9)]
    expected = [sorted(rows["p"])[rank - 1] for rank in ranks]
    assert reference["cut"].to_list() == pytest.approx(expected, rel=1e-6)
    assert reference["n_below"].to_list() == [(rows["p"] < cut).sum() for cut in reference["cut"]]


def test_single_period_equals_formula():
    rows, log_ratios, fractions = make_rows(draw_values(300, 0.4)), [], []
    for rank in (100, 500, 900):
        below = (rows["p"] < sorted(HOLDOUT["p"])[rank - 1]).sum()
        above, a, b = 300 - below, rank, 1001 - rank
        null = compute_log_beta(a + below, b + above) - compute_log_beta(a, b)
        log_ratios.append(compute_log_beta(1 + below, 1 + above) - null)
        for odds in (a / b * factor for factor in (1 / 4, 1 / 1.5, 1.5, 4)):
            log_ratios.append(below * math.log(odds) - 300 * math.log(1 + odds) - null)
        fractions.append(below / 300)
    report = cp.detect_drift(rows, CALIBRATION)
    assert report.select(FRACTIONS).row(0) == pytest.approx(fractions)
    assert report["p_value"][0] == pytest.approx(101 * 18 * math.exp(-max(log_ratios)), rel=1e-8)


def test_shift_is_dated_and_blocks_only_on_request():
    rows = cp.sets(SHIFTED.drop("label"), CALIBRATION)
    report = cp.detect_drift(rows, CALIBRATION, time="day")
    assert LAZY.detect_drift(rows, CALIBRATION, time="day").equals(report)
    assert report["status"].to_list() == ["stable"] * 10 + ["drift"] * 10
    assert report["since"][-1] == get_day(10)
    sizes = rows["prediction_set"].list.len().to_numpy().reshape(20, 100).mean(axis=1)
    np.testing.assert_allclose(report["mean_size"], sizes)
    assert cp.holds(report)
    blocking = cp.detect_drift(rows, CALIBRATION, time="day", block=True)
    assert blocking.filter("blocks")["day"].to_list() == [get_day(19)]
    assert "2025-03-11" in cp.explain(blocking)


@pytest.mark.parametrize(
    ("shift", "expected"), [(0, "stable"), (-6, "drift"), (-2, "drift"), (1, "drift"), (6, "drift")]
)
def test_one_large_batch(shift, expected):
    report = cp.detect_drift(make_rows(draw_values(200_000, shift)), CALIBRATION)
    assert report["status"].to_list() == [expected]


@pytest.mark.parametrize("dtypes", [(pl.Float64, pl.Float32), (pl.Float32, pl.Float64)], ids=str)
@pytest.mark.parametrize(
    ("weights", "shifted_weights"),
    [
        ([0.3, 0.4, 0.3], [0.1, 0.4, 0.5]),
        ([0.95, 0.05, 0], [0.7, 0.3, 0]),
        ([0, 0.03, 0.97], [0, 0.2, 0.8]),
        ([0, 1, 0], [0, 0.9, 0.1]),
        ([0, 1, 0], [0.1, 0.9, 0]),
    ],
    ids=str,
)
def test_tied_values_drift_only_when_frequencies_change(dtypes, weights, shifted_weights):
    random = np.random.default_rng(0)

    def draw_rows(frequencies, dtype):
        return make_rows(random.choice([0.6, 0.7, 0.9], 2000, p=frequencies)).cast({"p": dtype})

    calibration = calibrate_rows(draw_rows(weights, dtypes[0]))
    for frequencies, expected in [(weights, "stable"), (shifted_weights, "drift")]:
        report = cp.detect_drift(draw_rows(frequencies, dtypes[1]), calibration, time="day")
        assert report["status"][-1] == expected


def test_groups_are_tested_separately():
    holdout = pl.concat([HOLDOUT, make_rows(draw_values(1000, 2, seed=3), region="south")])
    rows = pl.concat(
        make_rows(draw_values(300), region=name) for name in ("north", "south", "west")
    )
    report = cp.detect_drift(rows, calibrate_rows(holdout, by="region"), block=True)
    assert report.select("region", "status", "blocks").rows() == [
        ("north", "stable", False),
        ("south", "drift", True),
        ("west", "too_few_rows", False),
    ]


@pytest.mark.parametrize("row_count", [0, 100])
def test_run_without_calibrated_rows_does_not_hold(row_count):
    rows = make_rows(draw_values(row_count), region="west")
    assert not cp.holds(cp.detect_drift(rows, calibrate_rows(HOLDOUT, by="region"), block=True))


def test_manual_recalibration_clears_drift():
    recent = make_rows(draw_values(1000, 1.0, seed=3))
    history = pl.concat(
        calibrate_rows(rows, time="day", valid_from=get_day(index))
        for rows, index in [(HOLDOUT, 1), (recent, 15)]
    )
    expected = ["too_few_rows"] + ["stable"] * 9 + ["drift"] * 5 + ["stable"] * 5
    assert cp.detect_drift(SHIFTED, history)["status"].to_list() == expected


def test_rolling_history_compares_with_each_window():
    report = cp.detect_drift(SHIFTED, calibrate_rows(SHIFTED, time="day", window=5))
    assert report.filter(status="drift")["day"][0] == get_day(10)


@pytest.mark.parametrize("units_per_day", [1, 2, 50])
def test_dependent_units_are_not_drift(units_per_day):
    def detect_statuses(shift, **options):
        values = draw_values(80 * units_per_day, shift).repeat(20)
        rows = make_rows(values, 20 * units_per_day).with_columns(unit=pl.int_range(pl.len()) // 20)
        return cp.detect_drift(rows, CALIBRATION, time="day", **options)["status"]

    assert "drift" in detect_statuses(0)
    assert "drift" not in detect_statuses(0, unit="unit")
    assert detect_statuses(2, unit="unit")[-1] == "drift"


@pytest.mark.parametrize(
    ("columns", "calibration", "code"),
    [
        ({"p": pl.when(DAY_INDEX > 0).then("p")}, CALIBRATION, "invalid_drift_value"),
        ({"p": pl.lit(math.nan)}, CALIBRATION, "invalid_drift_value"),
        ({"day": pl.when(DAY_INDEX > 0).then("day")}, CALIBRATION, "null_time"),
        ({}, calibrate_rows(HOLDOUT, weight="p"), "no_drift_reference"),
    ],
    ids=["null output", "nan output", "null time", "weighted"],
)
def test_invalid_input_is_rejected(columns, calibration, code):
    rows = SHIFTED.with_columns(**columns)
    assert_input_error(
        POLARS,
        lambda engine: engine.detect_drift(rows, calibration, time="day"),
        ExpectedError(code),
    )
