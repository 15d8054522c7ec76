"""The page for the monitor, for intervals and for decisions."""

from datetime import date

import polars as pl
import pytest
from polars.testing import assert_frame_equal
from report_page import Page
from samples import ABC, make_synthetic_rows
from task_samples import make_priced_rows, make_tagged_rows

import cp_frames as cp

MARKUP = "</td><script>a.b[0]'"


@pytest.fixture
def path(tmp_path):
    return tmp_path / "report.html"


def test_monitor_page_shows_latest_periods_and_keeps_text_as_text(path):
    rows = make_priced_rows(3000).with_columns(pl.col("shop").replace("008", MARKUP))
    is_shifted = (pl.col("day") >= date(2025, 3, 8)) & (pl.col("shop") == MARKUP)
    rows = rows.with_columns(price=pl.col("price") + 300 * is_shifted)
    rows = rows.rename({"shop": MARKUP, "guess": "<i>"})
    history = rows.cp.calibrate_intervals(
        "price", "<i>", by=MARKUP, method="signed", time="day", window=9, learning_rate=0
    )
    scored = rows[600:].cp.predict_intervals(history)
    report = scored.cp.report(history, path, monitor=True)
    assert_frame_equal(report, scored.cp.monitor_coverage(history))
    page = Page(path)
    for expected in (
        "1 of 2 groups fails",
        f"{MARKUP} · 2025-03-10 × broken guarantee",
        "% 2025-03-08",
        "10 calibrations",
        "4 current thresholds",
        "Rows 2,700",
        "<i> (prediction)",
    ):
        assert expected in page.text
    assert page.captions[0] == "Coverage over time, with alarms"
    assert "<script" not in page.source
    assert MARKUP in page.charts[0].itertext()


def test_interval_page_shows_widths_and_both_charts(path):
    options = {"label": "price", "lower": "low", "upper": "high", "alpha": 0.15}
    row = (
        make_priced_rows(1000)
        .cp.report(None, path, max_mean_width=500, **options)
        .row(0, named=True)
    )
    page = Page(path)
    assert f"{row['mean_width']:.4g} {row['n_below']} below, {row['n_above']} above" in page.text
    assert "mean width over 500" in page.text
    assert page.captions[1:] == ["Coverage by prediction", "Intervals and true values"]
    make_priced_rows(10).clear().cp.report(None, path, **options)
    assert "Coverage is unverified" in Page(path).text


def test_decision_page_states_the_risk(path):
    calibration = make_tagged_rows(1000, ABC).cp.calibrate_risk(
        "tags", ["p_a", "p_b", "p_c"], prefix="p_", risk="false_negative_rate"
    )
    rows = make_tagged_rows(1000, ABC, seed=1).cp.predict_decisions(calibration)
    risk = rows.cp.report(calibration, path)["risk"].item()
    page = Page(path)
    assert f"Risk control holds Risk is {risk:.1%} . The risk should be at most 10%" in page.text
    assert page.captions == ["Risk of each group", "Risk against the fraction decided"]
    rows.select("tags", "decision").cp.report(calibration, path)
    assert Page(path).captions == ["Risk of each group"]


def test_page_of_undecided_rows_states_no_risk(path):
    with pytest.warns(cp.CalibrationWarning):
        calibration = make_synthetic_rows(200).cp.calibrate_risk("label", ABC, alpha=0.001)
    make_synthetic_rows(200, seed=1).cp.predict_decisions(calibration).cp.report(calibration, path)
    page = Page(path)
    assert "Risk control is unverified The run is blocked" in page.text
    assert "no valid threshold: nothing is decided" in page.charts[0].itertext()


@pytest.mark.parametrize("options", [{}, {"monitor": True, "time": "day"}])
def test_overlapping_groups_are_named_by_their_own_columns(options, path):
    holdout, rows = (
        make_priced_rows(1000, seed).with_columns(is_large=pl.col("guess") > 500) for seed in (0, 1)
    )
    calibration = holdout.cp.calibrate_intervals(
        "price", "guess", grouping_sets=[["shop"], ["is_large"]]
    )
    rows = rows.with_columns(price=pl.when(pl.int_range(1000) >= 10).then("price"))
    rows.cp.predict_intervals(calibration).cp.report(calibration, path, **options)
    page = Page(path)
    for expected in ("990 of 1,000 rows were checked; 10 had no label", "Rows 1,000", "shop: 007"):
        assert expected in page.text
    assert "null" not in page.text
    assert {"shop: 008", "is_large: True"} <= set(page.charts[0].itertext())
