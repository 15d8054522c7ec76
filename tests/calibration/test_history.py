"""Stacked dated calibrations: each row uses the thresholds that were valid at its time."""

import re
from datetime import UTC, datetime, timedelta

import polars as pl
import pytest
from engines import LAZY, POLARS
from expected_errors import ExpectedError, assert_input_error
from samples import ABC, get_sets, make_synthetic_rows
from streams import DAY_INDEX, get_day, make_stream

import cp_frames as cp

pytestmark = pytest.mark.filterwarnings("ignore:Too few calibration rows")

ROWS = make_stream(9, 40)
FIRST, SECOND = (make_synthetic_rows(size, seed=size) for size in (300, 500))


def calibrate_dated(rows, valid_from, **options):
    return cp.calibrate(rows, "label", ABC, time="day", valid_from=valid_from, **options)


def stack_calibrations(first=FIRST, second=SECOND, **options):
    """Valid from days 2 and 5, stacked in reverse order."""
    pairs = [(second, get_day(5)), (first, get_day(2))]
    return pl.concat(calibrate_dated(rows, day, **options) for rows, day in pairs)


@pytest.mark.parametrize(
    "options",
    [
        *({"method": method} for method in ("lac", "aps", "raps", "saps", "top_k", "naive")),
        *({"per_class": mode, "by": "region"} for mode in (True, "max", "clustered")),
        {"method": "aps", "per_class": True},
        {"method": "raps", "by": "region"},
        {"weight": "weight", "by": "region"},
        {"delta": 0.1, "by": "region"},
    ],
    ids=str,
)
def test_history_equals_each_calibration_on_its_rows(options):
    history = stack_calibrations(**options)
    draws = {}
    if options.get("method") in ("aps", "raps", "saps"):
        draws = {"include_last_label": "randomized", "u": "u"}
    expected, covered_count = [ABC] * 80, 80
    for holdout, days in [(FIRST, (2, 4)), (SECOND, (5, 8))]:
        calibration = cp.calibrate(holdout, "label", ABC, **options)
        scored = cp.sets(ROWS.filter(DAY_INDEX.is_between(*days)), calibration, **draws)
        expected += get_sets(scored)
        covered_count += cp.coverage(scored, calibration)["covered"].sum()
    for engine in (POLARS, LAZY):
        scored = engine.sets(ROWS, history, **draws)
        assert get_sets(scored) == expected
        report = engine.check(scored, history)
        assert (report["covered"].sum(), report["n_uncalibrated"].sum()) == (covered_count, 80)
    assert cp.holds(report)
    assert cp.assert_coverage(scored, history).equals(scored)


def test_check_by_day_uses_each_calibrations_distribution():
    history = stack_calibrations()
    report = cp.check(cp.sets(ROWS, history), history, time="day")
    for holdout, index in [(FIRST, 4), (SECOND, 5)]:
        calibration = cp.calibrate(holdout, "label", ABC)
        expected = cp.check(cp.sets(ROWS.filter(index == DAY_INDEX), calibration), calibration)
        assert report.filter(index == DAY_INDEX)["p_value"][0] == expected["p_value"][0]


def test_check_rejects_sets_of_superseded_calibration():
    history = pl.concat(
        [calibrate_dated(FIRST, get_day(0)), calibrate_dated(SECOND.head(20), get_day(5))]
    )
    stale = cp.sets(ROWS, history.head(1))
    with pytest.raises(cp.InputError, match="calibration"):
        cp.check(stale, history)


def test_group_keeps_its_latest_thresholds_and_is_unseen_before_its_first():
    north, south = FIRST.filter(region="north"), SECOND.filter(region="south")
    history = stack_calibrations(north, south, by="region")
    scored = cp.sets(ROWS, history)
    for holdout, region, first_index in [(north, "north", 2), (south, "south", 5)]:
        rows = scored.filter(region=region)
        before, after = rows.filter(first_index > DAY_INDEX), rows.filter(first_index <= DAY_INDEX)
        assert get_sets(before) == [ABC] * before.height
        calibration = cp.calibrate(holdout, "label", ABC)
        assert get_sets(after) == get_sets(cp.sets(after.drop("prediction_set"), calibration))
    assert_input_error(
        POLARS,
        lambda engine: engine.sets(ROWS.filter(region="south"), history, unseen="error"),
        ExpectedError("unseen_group"),
    )


def test_unseen_group_uses_pooled_threshold_of_its_time():
    rows = ROWS.with_columns(region=pl.lit("west"))
    actual = cp.sets(rows, stack_calibrations(by="region"), unseen="pooled")
    assert get_sets(actual) == get_sets(cp.sets(rows, stack_calibrations()))


@pytest.mark.parametrize(
    ("valid_from", "zone"),
    [
        (datetime(2025, 3, 2), None),
        ("2025-03-02", None),
        ("2025-03-02", "Asia/Tokyo"),
        (datetime(2025, 3, 1, 15, tzinfo=UTC), "Asia/Tokyo"),
        ("2025-03-02T00:00+09:00", "Asia/Tokyo"),
    ],
    ids=str,
)
def test_calibration_applies_from_exactly_valid_from(valid_from, zone):
    times = pl.Series([datetime(2025, 3, 2) + timedelta(microseconds=step) for step in (-1, 0, 1)])
    rows = pl.select(day=times.dt.replace_time_zone(zone), a=0.98, b=0.01, c=0.01)
    assert get_sets(cp.sets(rows, calibrate_dated(FIRST, valid_from))) == [ABC, ["a"], ["a"]]


def test_date_rows_use_midday_calibration_from_next_day():
    rows = pl.select(day=pl.Series([get_day(1), get_day(2)]), a=0.98, b=0.01, c=0.01)
    assert get_sets(cp.sets(rows, calibrate_dated(FIRST, "2025-03-02T12:00"))) == [ABC, ["a"]]


def test_history_survives_parquet_and_row_order(tmp_path):
    history = stack_calibrations(by="region", alpha=[0.1, 0.2], per_class=True)
    history.sample(fraction=1, shuffle=True, seed=0).write_parquet(path := tmp_path / "h.parquet")
    assert cp.sets(ROWS, pl.scan_parquet(path)).equals(cp.sets(ROWS, history))


DATED = calibrate_dated(FIRST, get_day(0))
INVALID_HISTORIES = {
    "null time": (
        ROWS.with_columns(day=pl.when(pl.col("id") != 5).then("day")),
        DATED,
        ExpectedError("null_time", column="day"),
    ),
    "repeated instant": (
        ROWS,
        pl.concat([DATED, calibrate_dated(SECOND, get_day(0))]),
        ExpectedError("repeated_valid_from", valid_from=get_day(0)),
    ),
    "different methods": (
        ROWS,
        pl.concat([DATED, calibrate_dated(SECOND, get_day(5), method="aps")]),
        ExpectedError("mixed_history"),
    ),
    "different alphas": (
        ROWS,
        pl.concat([DATED, calibrate_dated(SECOND, get_day(5), alpha=0.2)]),
        ExpectedError("corrupt_table", cause=re.compile("different alphas")),
    ),
    "mixed time zones": (
        ROWS.cast({"day": pl.Datetime}),
        calibrate_dated(FIRST, "2025-03-01T00:00Z"),
        ExpectedError("mixed_time_zones", column="day"),
    ),
    "missing group": (
        ROWS,
        stack_calibrations(by="region").head(-1),
        ExpectedError("corrupt_table", cause=re.compile("truncated")),
    ),
}


@pytest.mark.parametrize("case", INVALID_HISTORIES)
def test_invalid_history_is_rejected(case):
    rows, history, expected = INVALID_HISTORIES[case]
    assert_input_error(POLARS, lambda engine: engine.sets(rows, history), expected)
    scored = rows.with_columns(prediction_set=pl.lit(ABC))
    assert_input_error(POLARS, lambda engine: engine.check(scored, history), expected)


@pytest.mark.parametrize(
    ("options", "code"),
    [
        ({"valid_from": "2025-03-01"}, "incomplete_dating"),
        ({"time": "day"}, "incomplete_dating"),
        ({"time": "day", "valid_from": "March"}, "invalid_valid_from"),
        ({"time": "day", "valid_from": "2025-03-01", "learning_rate": 1}, "option_without_window"),
    ],
    ids=str,
)
def test_invalid_dating_options_are_rejected(options, code):
    with ExpectedError(code).assert_raised():
        cp.calibrate(FIRST, "label", ABC, **options)
