"""The monitor: its formulas against a slow oracle, what blocks, and stored counts."""

from datetime import UTC, datetime, timedelta

import numpy as np
import polars as pl
import pytest
from engines import LAZY, POLARS
from expected_errors import ExpectedError, assert_input_error
from monitor_oracle import evaluate_monitor
from polars.testing import assert_frame_equal
from samples import ABC, make_holdout_rows
from streams import DAY_INDEX, get_day, make_daily_outcomes, make_stream

import cp_frames as cp
from cp_frames._gate import explanation

pytestmark = pytest.mark.filterwarnings("ignore:Too few calibration rows")

MISSES = [9, 12, 8, 11, 19, 24, 22, 27, 20, 25, 9, 10]


def run_monitor(rows, engine=POLARS, **options):
    defaults = {"label": "label", "alpha": 0.1, "time": "day", "by": "region"}
    return engine.monitor_coverage(rows, **defaults | options)


def calibrate_north(row_count, **options):
    rows = make_holdout_rows({"north": row_count})
    return cp.calibrate(
        rows, "label", ["a", "b"], by="region", allow_worse_than_chance=True, **options
    )


def get_blocking(report, *columns):
    return report.filter("blocks").select(columns).rows()


def assert_equals_oracle(report, periods, significance, restart=None, tolerance=0.05):
    assert report.height == len(periods)
    for index, row in enumerate(report.to_dicts()):
        first = restart if restart is not None and index >= restart else 0
        *p_values, since = evaluate_monitor(
            periods[: index + 1], 0.1, tolerance, significance, first
        )
        assert [row["p_value"], row["shortfall_p_value"]] == pytest.approx(
            p_values, rel=1e-8, abs=0
        )
        assert row["since"] == (None if since is None else report["day"][since])
        assert (row["status"] == "fail") == (since is not None)


@pytest.mark.parametrize("engine", [POLARS, LAZY], ids=["eager", "lazy"])
@pytest.mark.parametrize("tolerance", [0.05, 0.01])
def test_each_group_equals_oracle(engine, tolerance):
    misses = {"north": MISSES, "south": MISSES[::-1], None: [10] * 5}
    rows = pl.concat(
        (make_daily_outcomes(counts, region=name) for name, counts in misses.items()),
        how="vertical_relaxed",
    )
    report = run_monitor(rows, engine, tolerance=tolerance).filter(scope="group")
    for name, counts in misses.items():
        periods = [(count, 100 - count, None) for count in counts]
        actual = report.filter(pl.col("region").eq_missing(name))
        assert_equals_oracle(actual, periods, 0.009 / 3, tolerance=tolerance)


@pytest.mark.parametrize(("n", "k"), [(39, 36), (999, 900)])
def test_calibrated_null_equals_oracle(n, k):
    report = cp.monitor_coverage(make_daily_outcomes(MISSES), calibrate_north(n), time="day")
    assert_equals_oracle(report, [(count, 100 - count, (n, k)) for count in MISSES], 0.009)


def test_manual_recalibration_restarts_tests_and_clears_alarm():
    first, second = (
        calibrate_north(size, time="day", valid_from=get_day(index))
        for size, index in [(999, 0), (499, 10)]
    )
    rows = make_daily_outcomes(MISSES)
    assert get_blocking(cp.monitor_coverage(rows, first), "since") == [(get_day(4),)]
    report = cp.monitor_coverage(rows, pl.concat([first, second]))
    periods = [
        (count, 100 - count, (999, 900) if index < 10 else (499, 450))
        for index, count in enumerate(MISSES)
    ]
    assert_equals_oracle(report, periods, 0.009, restart=10)
    assert cp.holds(report)


def test_recalibration_within_a_day_splits_it_and_spares_other_groups():
    holdout = make_holdout_rows({"north": 500, "south": 500})
    options = {"by": "region", "time": "day", "allow_worse_than_chance": True}
    noon = datetime(2025, 3, 4, 12)
    history = pl.concat(
        cp.calibrate(rows, "label", ["a", "b"], valid_from=valid_from, **options)
        for rows, valid_from in [
            (holdout, datetime(2025, 3, 1)),
            (holdout.filter(region="north"), noon),
        ]
    )
    rows = pl.concat(make_daily_outcomes([40] * 4, region=name) for name in ("north", "south"))
    # Each day's misses come before noon.
    offset = pl.duration(minutes=pl.int_range(pl.len()) % 100 * 14)
    rows = rows.with_columns(pl.col("day").cast(pl.Datetime) + offset)
    report = cp.monitor_coverage(rows, history)
    assert get_blocking(report, "region", "day") == [("south", noon)]
    assert_frame_equal(cp.monitor_coverage(rows.clear(), history, previous=report), report)


def test_rolling_recalibration_does_not_clear_alarm():
    rows = make_stream(12, 200)
    history = cp.calibrate(rows, "label", ABC, time="day", window=3)
    scored = cp.sets(rows, history)
    assert cp.holds(cp.monitor_coverage(scored, history))
    is_changed = (DAY_INDEX >= 6) & (pl.col("u") < 0.3)
    changed = scored.with_columns(label=pl.when(is_changed).then(pl.lit("a")).otherwise("label"))
    report = cp.monitor_coverage(changed, history)
    assert get_blocking(report, "day", "since") == [(get_day(11), get_day(6))]
    assert "2025-03-07" in cp.explain(report)


def test_long_correct_past_does_not_delay_alarm():
    report = run_monitor(make_daily_outcomes([10] * 300 + [22] * 5))
    assert get_blocking(report, "since") == [(get_day(300),)]


def test_overall_test_detects_shortfall_in_many_small_groups():
    rows = make_daily_outcomes([60] * 3, 300)
    rows = rows.with_columns(region=pl.int_range(pl.len()) % 20)
    report = run_monitor(rows)
    assert get_blocking(report, "scope", "status", "since") == [("run", "fail", get_day(0))]


def test_gaps_and_unlabelled_periods_neither_add_nor_clear_evidence():
    expected = run_monitor(make_daily_outcomes([10, 30, 30]))
    rows = pl.concat(
        [make_daily_outcomes([10, None, 30]), make_daily_outcomes([30, None], first_day=90)]
    )
    report = run_monitor(rows)
    assert report["p_value"].drop_nulls().equals(expected["p_value"])
    assert get_blocking(report, "day", "since") == [(get_day(90), get_day(2))]


@pytest.mark.parametrize(("day_count", "expected"), [(32, [("south",)]), (33, [])])
def test_vanished_group_blocks_for_30_periods(day_count, expected):
    rows = pl.concat(
        [
            make_daily_outcomes([8] * day_count),
            make_daily_outcomes([40] * 3, region="south"),
            make_daily_outcomes([10] * 3, region="west", first_day=20),
        ]
    )
    assert get_blocking(run_monitor(rows), "region") == expected


@pytest.mark.parametrize(
    ("unlabelled_days", "expected"), [(15, []), (16, [(explanation.TOO_MANY_UNCHECKED,)])]
)
def test_labels_that_stop_arriving_block(unlabelled_days, expected):
    report = run_monitor(make_daily_outcomes([10] * 200 + [None] * unlabelled_days))
    assert get_blocking(report, "reason") == expected


def test_labels_that_stop_in_one_group_block():
    south = make_daily_outcomes([2] * 50 + [None] * 30, 20, "south")
    report = run_monitor(pl.concat([make_daily_outcomes([10] * 80), south]))
    assert set(get_blocking(report, "region", "reason")) == {("south", explanation.MISSING_LABELS)}


@pytest.mark.parametrize("misses", [[], [None] * 3], ids=["empty", "unlabelled"])
def test_run_without_labels_does_not_hold(misses):
    assert not cp.holds(run_monitor(make_daily_outcomes(misses)))


def test_hourly_periods_keep_repeated_hour_apart():
    times = pl.lit(datetime(2025, 10, 25, 23, tzinfo=UTC)) + DAY_INDEX * timedelta(hours=1)
    rows = make_daily_outcomes([10, 10, 50, 50])
    rows = rows.with_columns(day=times.dt.convert_time_zone("Europe/Berlin"))
    report = run_monitor(rows, every="hour")
    assert report["day"].dt.hour().to_list() == [1, 2, 2, 3]
    assert report["since"].tail(1).equals(report["day"][2:3])
    assert_frame_equal(run_monitor(rows[200:], every="hour", previous=report[:2]), report)


@pytest.mark.parametrize("units_per_day", [1, 2, 5])
def test_fully_dependent_units_count_as_one_row_each(units_per_day):
    is_miss = np.random.default_rng(0).random(365 * units_per_day) < 0.1
    is_miss[:units_per_day] = units_per_day <= 2
    unit = pl.int_range(pl.len()) // (100 // units_per_day)
    rows = make_daily_outcomes([0] * 365).with_columns(unit=unit)

    def monitor_units(outcomes, **options):
        labels = pl.Series(["a", "b"]).gather(outcomes.astype(int)).gather(rows["unit"])
        return run_monitor(rows.with_columns(label=labels), **options)

    assert "fail" in monitor_units(is_miss)["status"]
    assert "fail" not in monitor_units(is_miss, unit="unit")["status"]
    is_miss[200 * units_per_day :: 2] = True
    assert get_blocking(monitor_units(is_miss, unit="unit"), "status") == [("fail",)]


def test_period_as_unit_takes_design_effect_of_calibration():
    holdout = make_holdout_rows({"north": 2000}).with_columns(day=pl.int_range(2000) // 100)
    holdout = holdout.with_columns(a=(pl.col("a") + pl.col("day") / 100) / 1.2)
    calibration = cp.calibrate(holdout, "label", "a", classes=["b", "a"], unit="day")
    effect = calibration["cp_design_effect"][0]
    report = cp.monitor_coverage(make_daily_outcomes(MISSES), calibration, time="day")
    assert 1 < effect < 100
    assert set(report["design_effect"]) == {effect}


@pytest.mark.parametrize("options", [{}, {"per_class": True}, {"unit": "day"}, {"by": []}], ids=str)
def test_stored_counts_equal_one_run(options, tmp_path):
    rows = make_stream(10, 120)
    history = cp.calibrate(rows, "label", ABC, by="region", alpha=[0.1, 0.3], time="day", window=3)
    scored, reports = cp.sets(rows, history), []
    # The latest day's labels arrive with the next run, which replaces that day.
    for first, last in [(0, 4), (4, 7), (7, 9)]:
        recent = scored.filter(DAY_INDEX.is_between(first, last))
        recent = recent.with_columns(label=pl.when(last > DAY_INDEX).then("label"))
        previous = None
        if reports:
            pl.concat(reports).write_parquet(path := tmp_path / "counts.parquet")
            previous = pl.scan_parquet(path)
        reports.append(LAZY.monitor_coverage(recent, history, previous=previous, **options))
    scored = scored.with_columns(label=pl.when(DAY_INDEX < 9).then("label"))
    assert_frame_equal(reports[-1], cp.monitor_coverage(scored, history, **options))


def test_late_unlabelled_group_keeps_overall_alarm():
    rows = make_daily_outcomes([42] * 4, 300).with_columns(region=pl.int_range(pl.len()) % 6)
    rows = pl.concat([rows, rows.with_columns(pl.col("day") + timedelta(days=4))])
    previous = run_monitor(rows, tolerance=0.04)
    assert ("run",) in get_blocking(previous, "scope")
    late = make_daily_outcomes([None] * 8, 1).with_columns(region=pl.lit(99, pl.Int64))
    report = run_monitor(late, tolerance=0.04, previous=previous)
    assert report.filter(scope="run")["p_value"].equals(previous.filter(scope="run")["p_value"])


ROWS = make_daily_outcomes(MISSES)
REPORT = run_monitor(ROWS)
INVALID_CALLS = {
    "null time": (ROWS.with_columns(day=pl.when(DAY_INDEX > 0).then("day")), {}, "null_time"),
    "no time": (ROWS, {"time": None}, "invalid_monitor_options"),
    "other rule": (ROWS, {"rule": "observed"}, "invalid_monitor_options"),
    "part of a period": (ROWS.tail(50), {"previous": REPORT}, "partial_period"),
    "removed labels": (make_daily_outcomes([None] * 12), {"previous": REPORT}, "partial_period"),
    "other groups": (ROWS, {"previous": REPORT, "by": []}, "invalid_previous_report"),
    "by class": (ROWS, {"previous": REPORT, "per_class": True}, "invalid_previous_report"),
    "other table": (ROWS, {"previous": ROWS}, "invalid_previous_report"),
    "other alpha": (ROWS, {"previous": REPORT, "alpha": 0.2}, "previous_report_alpha"),
    "longer periods": (ROWS, {"previous": REPORT, "every": "week"}, "previous_report_period"),
}


@pytest.mark.parametrize("case", INVALID_CALLS)
def test_invalid_input_is_rejected(case):
    rows, options, code = INVALID_CALLS[case]
    assert_input_error(
        POLARS, lambda engine: run_monitor(rows, engine, **options), ExpectedError(code)
    )
