"""Zoned times give one result on every engine and on the command line."""

import json
from datetime import UTC, date, datetime, timedelta
from zoneinfo import ZoneInfo

import duckdb
import polars as pl
import pytest
from cli_support import run_cli
from engines import SQL
from samples import ABC, make_synthetic_rows

import cp_frames as cp
from cp_frames._core.formatting import format_group_labels

# A zone, the local date of a clock change, the length of that day in minutes, and its hour count.
CLOCK_CHANGES = [
    ("Europe/Berlin", date(2024, 3, 31), 23 * 60, 23),
    ("Europe/Berlin", date(2024, 10, 27), 25 * 60, 25),
    ("America/Havana", date(2024, 3, 10), 23 * 60, 23),  # Midnight is skipped.
    ("America/Havana", date(2024, 11, 3), 25 * 60, 25),  # Midnight is repeated.
    ("America/Havana", date(2020, 11, 1), 25 * 60, 25),  # So is the start of the month.
    ("America/St_Johns", date(2024, 11, 3), 25 * 60, 25),  # UTC-03:30.
    ("Australia/Lord_Howe", date(2024, 4, 7), 24 * 60 + 30, 25),  # A 30-minute change.
    ("Australia/Lord_Howe", date(2024, 10, 6), 23 * 60 + 30, 24),
]
STEP_MINUTES = 10


@pytest.fixture
def set_session_zone():
    yield lambda zone: SQL.connection.execute(f"SET TimeZone = '{zone}'")
    SQL.connection.execute("RESET TimeZone")


def list_instants(zone, day):
    """Instants in UTC, every STEP_MINUTES, from the day before `day` to the day after."""
    start = datetime(day.year, day.month, day.day, tzinfo=UTC) - timedelta(days=2)
    instants = (start + timedelta(minutes=minutes) for minutes in range(0, 5 * 1440, STEP_MINUTES))
    return [
        instant
        for instant in instants
        if abs((instant.astimezone(ZoneInfo(zone)).date() - day).days) <= 1
    ]


def count_periods(instants, zone, every):
    """The row count of each period by its first instant, according to zoneinfo."""
    periods = {}
    for instant in instants:
        local = instant.astimezone(ZoneInfo(zone))
        key = (local.date(), local.hour, local.utcoffset()) if every == "hour" else local.date()
        periods.setdefault(key, []).append(instant)
    return {members[0]: len(members) for members in periods.values()}


def make_rows(instants, zone):
    times = pl.Series(instants).dt.convert_time_zone(zone)
    return pl.DataFrame({"at": times}).with_columns(label=pl.lit("a"), prediction_set=["a"])


def get_row_counts(report):
    return dict(zip(report["at"].dt.convert_time_zone("UTC"), report["n_rows"], strict=True))


@pytest.mark.parametrize("every", ["hour", "day"])
@pytest.mark.parametrize(("zone", "day", "minute_count", "hour_count"), CLOCK_CHANGES)
def test_periods_follow_the_local_clock(
    engine, set_session_zone, zone, day, minute_count, hour_count, every
):
    set_session_zone(zone)
    instants = list_instants(zone, day)
    report = engine.coverage(make_rows(instants, zone), label="label", time="at", every=every)
    assert get_row_counts(report) == count_periods(instants, zone, every)
    changed_day = report.filter(pl.col("at").dt.date() == day)
    assert changed_day["n_rows"].sum() == minute_count // STEP_MINUTES
    assert changed_day.height == (hour_count if every == "hour" else 1)
    assert len(set(format_group_labels(report, ["at"]))) == report.height


def test_month_starts_at_the_first_of_two_midnights(engine, set_session_zone):
    zone = "America/Havana"
    set_session_zone(zone)
    rows = make_rows(list_instants(zone, date(2020, 11, 1)), zone)
    assert get_row_counts(engine.coverage(rows, label="label", time="at", every="month")) == {
        datetime(2020, 10, 1, 4, tzinfo=UTC): 24 * 6,
        datetime(2020, 11, 1, 4, tzinfo=UTC): 49 * 6,
    }


@pytest.mark.parametrize("every", ["hour", "day"])
@pytest.mark.parametrize(
    "source",
    [
        "rows.parquet",
        "rows.csv --time-zone {zone}",
        "rows.csv --time-zone {zone} --time-format %Y-%m-%dT%H:%M:%S%.f%z",
        "rows.duckdb:rows --time-zone {zone}",
    ],
)
@pytest.mark.parametrize(("zone", "day"), [CLOCK_CHANGES[index][:2] for index in (1, 3, 6)])
def test_command_line_periods(tmp_path, monkeypatch, zone, day, source, every):
    monkeypatch.chdir(tmp_path)
    instants = list_instants(zone, day)
    rows = make_rows(instants, zone)
    rows.write_parquet("rows.parquet")
    rows.with_columns(prediction_set=pl.lit(json.dumps(["a"]))).write_csv("rows.csv")
    with duckdb.connect("rows.duckdb") as connection:
        connection.execute("CREATE TABLE rows AS FROM 'rows.parquet'")
    arguments = f"--label label --time at --every {every} --out report.parquet"
    run_cli(f"coverage {source.format(zone=zone)} {arguments}")
    assert get_row_counts(pl.read_parquet("report.parquet")) == count_periods(instants, zone, every)


def test_time_zone_option_keeps_naive_times_local_and_is_validated(tmp_path):
    path = tmp_path / "rows.csv"
    path.write_text("at,label,prediction_set\n2024-01-01 23:30,a,[]\n2024-01-01 23:30Z,a,[]\n")
    command = f"coverage {path} --label label --time at --json --time-zone"
    days = [row["at"] for row in run_cli(f"{command} Europe/Berlin").json["rows"]]
    assert days == ["2024-01-01 00:00:00+01:00", "2024-01-02 00:00:00+01:00"]
    assert "--time-zone Berlin is not a time zone" in run_cli(f"{command} Berlin", status=2).err


def make_grouped_rows(zone, day, seed):
    """The same rows in three daily groups: keyed by Date, and by the day's first instant."""
    starts = pl.Series(list(count_periods(list_instants(zone, day), zone, "day")))
    starts = pl.concat([starts.dt.convert_time_zone(zone)] * 100)
    rows = make_synthetic_rows(300, seed=seed)
    return rows.with_columns(day=starts.dt.date()), rows.with_columns(day=starts)


@pytest.mark.parametrize("calibrated_on_dates", [True, False])
@pytest.mark.parametrize(("zone", "day"), [CLOCK_CHANGES[index][:2] for index in (1, 2, 3, 5)])
def test_dates_match_local_midnights(engine, set_session_zone, zone, day, calibrated_on_dates):
    set_session_zone(zone)
    dated_holdout, zoned_holdout = make_grouped_rows(zone, day, seed=0)
    dated_rows, zoned_rows = make_grouped_rows(zone, day, seed=1)
    expected = cp.sets(dated_rows, cp.calibrate(dated_holdout, "label", ABC, by="day"))
    holdout, rows = (
        (dated_holdout, zoned_rows) if calibrated_on_dates else (zoned_holdout, dated_rows)
    )
    calibration = cp.calibrate(holdout, "label", ABC, by="day")
    scored = engine.sets(rows, calibration, unseen="error")
    assert scored["prediction_set"].to_list() == expected["prediction_set"].to_list()
    report = engine.coverage(scored, calibration)
    assert report.select("n_rows", "n_uncalibrated").rows() == [(100, 0)] * 3


@pytest.mark.parametrize("calibrated_on_naive", [True, False])
def test_naive_times_match_local_times(engine, set_session_zone, calibrated_on_naive):
    set_session_zone("Europe/Berlin")
    naive = make_synthetic_rows(100).with_columns(day=datetime(2024, 7, 1, 9, 30))
    zoned = naive.with_columns(pl.col("day").dt.replace_time_zone("Europe/Berlin"))
    holdout, rows = (naive, zoned) if calibrated_on_naive else (zoned, naive)
    calibration = cp.calibrate(holdout, "label", ABC, by="day")
    scored = engine.sets(rows, calibration, unseen="error")
    assert scored["prediction_set"].equals(cp.sets(holdout, calibration)["prediction_set"])


def test_utc_midnight_is_no_date_in_berlin(engine, set_session_zone):
    set_session_zone("Europe/Berlin")
    instant = datetime(2024, 7, 1, 2, tzinfo=ZoneInfo("Europe/Berlin"))
    holdout = make_synthetic_rows(100).with_columns(day=instant)
    calibration = cp.calibrate(holdout, "label", ABC, by="day")
    with pytest.raises(cp.InputError) as raised:
        engine.sets(holdout.with_columns(day=date(2024, 7, 1)), calibration)
    assert raised.value.code == "inexact_conversion"


@pytest.mark.parametrize("source", ["rows.parquet", "rows.duckdb:rows --time-zone Europe/Berlin"])
def test_command_line_matches_dates_to_local_midnights(tmp_path, monkeypatch, source):
    monkeypatch.chdir(tmp_path)
    dated_rows, zoned_rows = make_grouped_rows("Europe/Berlin", date(2024, 10, 27), seed=0)
    calibration = cp.calibrate(dated_rows, "label", ABC, by="day")
    calibration.write_parquet("cal.parquet")
    zoned_rows.write_parquet("rows.parquet")
    with duckdb.connect("rows.duckdb") as connection:
        connection.execute("CREATE TABLE rows AS FROM 'rows.parquet'")
    run_cli(f"sets {source} --calibration cal.parquet --unseen error --out sets.parquet")
    expected = cp.sets(dated_rows, calibration)["prediction_set"]
    assert pl.read_parquet("sets.parquet")["prediction_set"].equals(expected)
