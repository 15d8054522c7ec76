"""The terminal, the JSON object, the page and the charts give the verdict of `check`."""

from datetime import date
from pathlib import Path

import numpy as np
import polars as pl
import pytest
from cli_support import run_cli
from polars.testing import assert_frame_equal
from report_page import Page
from samples import ABC, make_scored_rows, make_synthetic_rows

import cp_frames as cp

EXTERNAL_SETS_OPTIONS = "--label label --alpha 0.1"
# No group fails on its own. One of them is the null group.
SMALL_GROUPS = make_scored_rows(
    {None: (42, 50)} | {f"shop {index}": (42, 50) for index in range(99)}
)


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("COLUMNS", "120")
    monkeypatch.delenv("FORCE_COLOR", raising=False)


def test_overall_failure_is_listed_first_and_counted_once():
    SMALL_GROUPS.write_parquet("rows.parquet")
    arguments = f"rows.parquet {EXTERNAL_SETS_OPTIONS} --by region"
    expected = cp.check(SMALL_GROUPS, label="label", alpha=0.1, by="region")
    for max_rows in (0, 40):
        output = run_cli(f"check {arguments} --max-rows {max_rows}", status=1).out
        header, first, second = (line.split() for line in output.splitlines()[:3])
        assert (header[-1], first[-1], second[-1]) == ("scope", "run", "group")
        assert "Coverage fails overall:" in output
        assert "5,000 of 5,000 rows were checked." in output
    for command in ("check", "report --out page.html"):
        result = run_cli(f"{command} {arguments} --json", status=1).json
        assert result["rows"] == expected.to_dicts()
        summary = [result[key] for key in ("holds", "unverified", "n_checked", "n_total")]
        assert summary == [False, False, 5000, 5000]
    text = Page(Path("page.html")).text
    assert "Coverage fails All rows together fail the overall test. Sets should" in text
    assert "5,000 of 5,000 rows were checked." in text
    assert "all rows (overall) × broken guarantee 84.0%" in text
    assert "All 100 groups" in text
    assert text.count(" null ") == 1
    assert "Failing groups" not in text


def test_charts_keep_the_run_row_apart_from_the_null_group():
    rows = SMALL_GROUPS.with_columns(day=date(2026, 1, 1))
    report = cp.check(rows, label="label", alpha=0.1, by="region", time="day")
    chart = cp.plot.coverage(report, most=100)
    labels = chart.layer[0].data["group"].to_list()
    assert labels[0] == "all rows (overall)"
    assert len(set(labels)) == 101
    for draw in (cp.plot.coverage, cp.plot.against_rows, cp.plot.over_time, cp.plot.against_alpha):
        assert "Overall coverage fails: broken guarantee." in draw(report).title.subtitle
    assert cp.plot.against_rows(report).layer[0].data["n_rows"].sum() == 5000
    assert cp.plot.against_alpha(report, most=200).data["n_rows"].sum() == 5000


def test_unchecked_rows_leave_the_run_unverified():
    unlabelled = make_scored_rows({"north": (0, 300)}).with_columns(label=pl.lit(None, pl.String))
    pl.concat([make_scored_rows({"north": (90, 100)}), unlabelled]).write_parquet("rows.parquet")
    result = run_cli(
        f"report rows.parquet {EXTERNAL_SETS_OPTIONS} --out page.html --json", status=1
    ).json
    assert (result["unverified"], result["n_checked"], result["n_total"]) == (True, 100, 400)
    assert "Coverage is unverified overall" in result["message"]
    assert "--max-unchecked 1" in result["message"]
    text = Page(Path("page.html")).text
    assert "Coverage is unverified Coverage is 90.0% . The run is blocked: too many unch" in text
    assert "100 of 400 rows were checked; 300 had no label." in text
    assert (
        "100 of 400 rows"
        in run_cli(f"check rows.parquet {EXTERNAL_SETS_OPTIONS} --max-unchecked 0.75").out
    )
    assert (
        "--max-unchecked 2.0"
        in run_cli(f"check rows.parquet {EXTERNAL_SETS_OPTIONS} --max-unchecked 2", 2).err
    )


def test_page_names_the_group_that_lost_its_labels():
    rows = make_scored_rows({"north": (900, 1000), "south": (900, 1000)})
    rows = rows.with_columns(label=pl.when(region="north").then("label"))
    cp.report(rows, None, "page.html", label="label", alpha=0.1, by="region")
    text = Page(Path("page.html")).text
    assert "Coverage is unverified" in text
    assert "Unverified groups" in text
    assert "south ■ labels are missing" in text


def make_dependent_rows(seed):
    """300 users with five equal rows each."""
    rows = make_synthetic_rows(300, seed=seed).with_columns(user=pl.format("user {}", "id"))
    return rows[np.repeat(np.arange(300), 5)]


@pytest.mark.parametrize("extension", ["csv", "jsonl", "parquet", "duckdb:rows"])
def test_unit_and_weight_columns_reach_the_gate(extension):
    holdout = make_dependent_rows(0)
    rows = make_dependent_rows(1).with_columns(
        weight=pl.when(pl.col("id") < 10).then(1e4).otherwise("weight")
    )
    holdout.write_csv("holdout.csv")
    rows.write_parquet("rows.parquet")
    options = "--label label --probs a,b,c --unit user --weight weight"
    run_cli(f"calibrate holdout.csv {options} --out cal.parquet")
    calibration = cp.calibrate(holdout, "label", ABC, unit="user", weight="weight")
    assert_frame_equal(pl.read_parquet("cal.parquet"), calibration)
    run_cli(f"sets rows.parquet --calibration cal.parquet --out scored.{extension}")
    run_cli(f"check scored.{extension} --calibration cal.parquet --out report.parquet")
    report = pl.read_parquet("report.parquet")
    assert_frame_equal(report, cp.check(cp.sets(rows, calibration), calibration))
    assert report["n_checked"].item() == 1450
    assert report["design_effect"].item() == pytest.approx(5, rel=0.01)


def test_unit_option_prevents_a_false_alarm():
    users = make_scored_rows({"north": (34, 40)}).with_row_index("user")
    users[np.repeat(np.arange(40), 100)].write_parquet("rows.parquet")
    run_cli(f"check rows.parquet {EXTERNAL_SETS_OPTIONS}", status=1)
    run_cli(f"report rows.parquet {EXTERNAL_SETS_OPTIONS} --unit user --out page.html")
    assert "design effect 102.6" in Page(Path("page.html")).text


@pytest.mark.parametrize("method", ["lac", "aps"])
@pytest.mark.parametrize("extension", ["csv", "jsonl"])
def test_float32_rows_survive_text_files(extension, method):
    for name, seed in (("holdout", 0), ("rows", 1)):
        rows = make_synthetic_rows(2000, seed=seed)
        tied = rows.with_columns(pl.col("a", "b").mul(10).floor() / 10)
        tied = tied.with_columns(c=(1 - pl.col("a") - pl.col("b")).round(1).abs())
        tied.cast(dict.fromkeys(ABC, pl.Float32)).write_parquet(f"{name}.parquet")
    options = f"--label label --probs a,b,c --method {method}"
    run_cli(f"calibrate holdout.parquet {options} --out cal.parquet")
    reports = []
    for path in ("scored.parquet", f"scored.{extension}"):
        run_cli(f"sets rows.parquet --calibration cal.parquet --out {path}")
        reports.append(run_cli(f"check {path} --calibration cal.parquet --json").json)
    assert reports[0] == reports[1]
    assert reports[0]["warnings"] == []


@pytest.mark.parametrize("dtype", [pl.Float32, pl.Float64])
def test_calibration_rows_are_recognized_in_csv(dtype):
    make_synthetic_rows(2000).cast(dict.fromkeys(ABC, dtype)).write_parquet("rows.parquet")
    run_cli("calibrate rows.parquet --label label --probs a,b,c --out cal.parquet")
    run_cli("sets rows.parquet --calibration cal.parquet --out scored.csv")
    assert "calibration rows" in run_cli("check scored.csv --calibration cal.parquet", status=2).err


def test_page_shows_a_mismatch_that_only_the_counts_reveal():
    rows = make_synthetic_rows(2000)
    calibration = cp.calibrate(rows, "label", ABC)
    with pytest.warns(cp.CalibrationWarning):
        cp.report(cp.sets(rows, calibration), calibration, "page.html", max_mean_size=1)
    assert "the model outputs of calibration rows" in Page(Path("page.html")).text


@pytest.mark.parametrize("command", ["calibrate", "calibration-scores"])
def test_worse_than_chance_needs_its_option(command):
    make_synthetic_rows(2000).write_csv("rows.csv")
    line = f"{command} rows.csv --label label --probs a,b,c --classes b,c,a --out out.parquet"
    assert "--allow-worse-than-chance" in run_cli(line, status=2).err
    run_cli(f"{line} --allow-worse-than-chance")
    assert pl.read_parquet("out.parquet").height > 0


def test_compare_passes_on_the_worse_than_chance_option():
    make_synthetic_rows(2000).write_csv("rows.csv")
    line = "compare rows.csv --label label --probs a,b,c --classes b,c,a --methods lac --json"
    assert "--allow-worse-than-chance" in run_cli(line, status=2).err
    recommended = run_cli(f"{line} --allow-worse-than-chance").json["recommended"]
    assert recommended[-1] == "--allow-worse-than-chance"
