"""Histories, the monitor and drift detection on the command line."""

from datetime import date
from pathlib import Path

import polars as pl
import pytest
from cli_support import (  # noqa: F401
    MODEL_OPTIONS,
    assert_parquet_equal,
    get_cli_error,
    run_cli,
    working_directory,
)
from report_page import Page
from samples import ABC, make_synthetic_rows

import cp_frames as cp

DAY = pl.col("day").dt.day()
ROWS = make_synthetic_rows(3000, seed=1).with_columns(
    day=pl.date(2025, 3, pl.int_range(3000) // 300 + 1)
)
ROLLING_OPTIONS = f"{MODEL_OPTIONS} --by region --time day --window 2"


def corrupt_labels(rows):
    is_corrupt = (DAY >= 7) & (pl.col("region") == "north")
    return rows.with_columns(label=pl.when(is_corrupt).then(pl.lit("a")).otherwise("label"))


@pytest.mark.parametrize(
    "time",
    [
        pl.col("day"),
        pl.col("day").cast(pl.Datetime("us")) + pl.duration(hours=5),
        pl.col("day").cast(pl.Datetime("us", "UTC")) + pl.duration(hours=5),
    ],
    ids=["date", "naive", "zoned"],
)
def test_rolling_history_round_trips_through_csv(time):
    rows = ROWS.with_columns(day=time).with_columns(known=pl.col("day") + pl.duration(days=1))
    rows.write_csv("rows.csv")
    options = "--label-time known --learning-rate 0.05"
    result = run_cli(f"calibrate rows.csv {ROLLING_OPTIONS} {options} --out history.parquet")
    history = rows.cp.calibrate(
        "label", ABC, by="region", time="day", window=2, label_time="known", learning_rate=0.05
    )
    assert_parquet_equal("history.parquet", history)
    assert f"The latest of {history['valid_from'].n_unique()} dated" in result.out
    run_cli("sets rows.csv --calibration history.parquet --out scored.csv")
    run_cli("monitor-coverage scored.csv --calibration history.parquet --out report.parquet")
    assert_parquet_equal("report.parquet", rows.cp.sets(history).cp.monitor_coverage(history))


def test_times_with_an_offset_take_the_zone_of_the_history():
    time = pl.col("day").cast(pl.Datetime("us")).dt.replace_time_zone("Asia/Tokyo")
    rows = ROWS.with_columns(day=time)
    history = rows.cp.calibrate("label", ABC, time="day", window=2)
    history.write_parquet("history.parquet")
    rows.rename({"day": "at"}).write_csv("rows.csv")
    run_cli("sets rows.csv --calibration history.parquet --time at --out scored.parquet")
    assert_parquet_equal("scored.parquet", rows.cp.sets(history).rename({"day": "at"}))
    rows.with_columns(pl.col("day").dt.replace_time_zone(None)).write_csv("rows.csv")
    assert "--time-zone" in get_cli_error("sets rows.csv --calibration history.parquet --out x.csv")


def test_previous_extends_a_rolling_history_in_place():
    ROWS.filter(DAY <= 6).write_csv("old.csv")
    ROWS.filter(DAY >= 4).write_csv("new.csv")
    run_cli(f"calibrate old.csv {ROLLING_OPTIONS} --out history.parquet")
    run_cli(f"calibrate new.csv {ROLLING_OPTIONS} --previous history.parquet --out history.parquet")
    expected = ROWS.cp.calibrate("label", ABC, by="region", time="day", window=2)
    assert_parquet_equal("history.parquet", expected)


def test_previous_stacks_dated_calibrations():
    command = f"calibrate rows.parquet {MODEL_OPTIONS} --time day --out history.parquet"
    run_cli(f"{command} --valid-from 2025-03-01")
    run_cli(f"{command} --valid-from 2025-03-05 --previous history.parquet")
    for options, message in [
        ("--valid-from 2025-03-05 --previous history.parquet", "two calibrations"),
        ("--valid-from 2025-03-06 --previous history.parquet --method aps", "method"),
        ("--valid-from 2025-03-06 --previous cal.parquet", "must both be dated"),
        ("", "exactly one of --valid-from"),
    ]:
        assert message in get_cli_error(f"{command} {options}")
    dates = pl.read_parquet("history.parquet")["valid_from"]
    assert dates.to_list() == [date(2025, 3, 1), date(2025, 3, 5)]


@pytest.mark.parametrize("state", ["state.parquet", "state.duckdb:report"])
def test_daily_monitor_reads_only_new_rows(state):
    calibration = pl.read_parquet("cal.parquet")
    scored = corrupt_labels(ROWS).cp.sets(calibration)
    scored.filter(DAY <= 6).write_parquet("old.parquet")
    scored.filter(DAY > 6).write_parquet("new.parquet")
    options = f"--calibration cal.parquet --time day --previous {state}"
    run_cli(f"monitor-coverage old.parquet --calibration cal.parquet --time day --out {state}")
    page = run_cli(f"report new.parquet {options} --monitor --out page.html --json", status=1).json
    assert "Coverage over time, with alarms" in Page(Path("page.html")).captions
    result = run_cli(f"monitor-coverage new.parquet {options} --out {state} --json", status=1).json
    assert (result["holds"], result["n_total"], result["rows"]) == (False, 3000, page["rows"])
    groups = [row for row in result["rows"] if row["scope"] == "group"]
    assert [(row["region"], row["day"], row["since"], row["blocks"]) for row in groups] == [
        ("north", "2025-03-10", "2025-03-07", True),
        ("south", "2025-03-10", None, False),
    ]
    assert not [name for name in groups[0] if name.startswith("cp_")]
    table = run_cli(f"monitor-coverage new.parquet {options}", status=1).out.partition("Coverage")[
        0
    ]
    assert (table.count("north"), table.count("south")) == (1, 1)
    assert "since" in table


def test_monitor_rejects_unusable_state():
    ROWS.cp.sets(pl.read_parquet("cal.parquet")).write_parquet("scored.parquet")
    options = "scored.parquet --calibration cal.parquet --time day"
    run_cli(f"monitor-coverage {options} --out state.csv")
    for previous, message in [
        ("state.csv", "cannot keep a report of the monitor"),
        ("cal.parquet", "--previous must be a report of monitor-coverage"),
        ("absent.parquet", "absent.parquet"),
    ]:
        assert message in get_cli_error(f"monitor-coverage {options} --previous {previous}")
    assert "--monitor" in get_cli_error(f"report {options} --previous cal.parquet --out page.html")


def test_drift_blocks_only_on_request():
    is_flat = (DAY >= 7) & (pl.col("region") == "north")
    rows = ROWS.drop("label").with_columns(
        pl.when(is_flat).then(pl.col(name) / 4 + 0.25).otherwise(name).alias(name) for name in ABC
    )
    rows.write_csv("rows.csv")
    run_cli("sets rows.csv --calibration cal.parquet --out scored.csv")
    command = "detect-drift scored.csv --calibration cal.parquet --time day"
    assert "Drift in 1 of 2" in run_cli(f"{command} --out drift.parquet").out
    calibration = pl.read_parquet("cal.parquet")
    expected = cp.detect_drift(rows.cp.sets(calibration), calibration, time="day")
    assert_parquet_equal("drift.parquet", expected)
    result = run_cli(f"{command} --block --json", status=1).json
    assert (result["drift"], result["holds"]) == (True, False)
    assert [row["status"] for row in result["rows"]] == ["drift", "stable"]
    rows.clear().write_csv("scored.csv")
    assert "has no rows" in get_cli_error(command)
