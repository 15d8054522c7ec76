"""The charts of the monitor, of intervals and of decisions."""

from datetime import date

import polars as pl
import pytest
from chart_marks import get_marks, get_texts, render_svg
from samples import ABC, make_synthetic_rows
from task_samples import make_priced_rows

import cp_frames as cp
from cp_frames.plot.thresholds import ThresholdHistory

DAY = pl.col("day").dt.day()
HOLDOUT, PRICED_ROWS = make_priced_rows(1000), make_priced_rows(3000, seed=1)
MILLISECONDS_PER_DAY = 86_400_000


def calibrate_from(day, rows, **options):
    dating = {"time": "day", "valid_from": date(2025, 3, day)}
    return rows.cp.calibrate_intervals("price", "guess", by="shop", **dating, **options)


def test_timeline_marks_the_alarm_and_the_recalibration_of_one_group():
    is_shifted = (DAY >= 4) & (pl.col("shop") == "008")
    rows = PRICED_ROWS.with_columns(price=pl.col("price") + 300 * is_shifted)
    history = pl.concat(
        [calibrate_from(1, HOLDOUT), calibrate_from(8, rows.filter(is_shifted, DAY < 8))]
    )
    report = rows.cp.predict_intervals(history).cp.monitor_coverage(history)
    svg = render_svg(cp.plot.timeline(report, history))
    texts = get_texts(svg)
    assert [text for text in texts if text in ("007", "008")] == ["008", "007"]
    assert texts.count("threshold") == texts.count("width") == 2
    alarms = [mark for mark in get_marks(svg) if "status" in mark]
    assert [(mark["group"], mark["time"][:6]) for mark in alarms] == [("008", "Mar 04")]
    rules = [mark["time"][:6] for mark in get_marks(svg, "rule mark") if "time" in mark]
    assert rules == ["Mar 08"] * 3
    texts = get_texts(render_svg(cp.plot.timeline(report, most=1)))
    assert {"The worst 1 of 2 groups.", "Number of failing groups"} <= set(texts)
    assert not {"007", "threshold"} & set(texts)


def test_threshold_range_keeps_a_group_that_a_later_calibration_lacks():
    first = calibrate_from(1, HOLDOUT)
    second = calibrate_from(8, HOLDOUT.filter(shop="008").with_columns(pl.col("price") + 500))
    history = ThresholdHistory(pl.concat([first, second]), PRICED_ROWS["day"])
    start = (date(2025, 3, 2) - date(1970, 1, 1)).days * MILLISECONDS_PER_DAY
    thresholds = history.select_group(pl.DataFrame({"for_class": [None], "alpha": [0.1]}))
    steps = history.build_steps(thresholds, start, start + 8 * MILLISECONDS_PER_DAY)
    assert ((steps["time"] - start) // MILLISECONDS_PER_DAY).to_list() == [0, 6, 6, 8]
    assert steps.select("low", "high").gather_every(2).rows() == [
        tuple(first["threshold"].sort()),
        (first["threshold"][0], second["threshold"][0]),
    ]


def test_timeline_needs_a_report_of_the_monitor():
    options = {"label": "price", "lower": "low", "alpha": 0.1, "time": "day"}
    with pytest.raises(cp.InputError, match="monitor_coverage"):
        cp.plot.timeline(PRICED_ROWS.cp.check(**options))
    unlabelled = PRICED_ROWS.with_columns(price=pl.lit(None, pl.Float64))
    svg = render_svg(cp.plot.timeline(unlabelled.cp.monitor_coverage(**options)))
    assert "There are no labelled rows." in get_texts(svg)


def test_intervals_show_misses_and_infinite_bounds():
    rows = pl.DataFrame(
        {"y": [1, 5, 9, None], "lo": [0, 6, 2, 0], "hi": [2, 7, float("inf"), 1]}, strict=False
    )
    svg = render_svg(cp.plot.intervals(rows, label="y", lower="lo", upper="hi"))
    assert {mark["truth"]: mark["outcome"] for mark in get_marks(svg)} == {
        "1": "covered",
        "5": "missed",
        "9": "covered",
    }
    assert len(get_marks(svg, "rule mark")) == 3
    svg = render_svg(cp.plot.intervals(PRICED_ROWS.lazy(), label="price", upper="high", most=20))
    assert len(get_marks(svg)) == 20
    assert "A random 20 of 3,000 rows." in get_texts(svg)


def test_coverage_by_prediction_equals_that_of_the_deciles():
    calibration = HOLDOUT.cp.calibrate_intervals("price", "guess")
    rows = PRICED_ROWS.cp.predict_intervals(calibration)
    deciles = rows.sort("guess").with_columns(decile=pl.int_range(3000) // 300)
    expected = deciles.cp.coverage(calibration, by="decile")["coverage"].to_list()
    marks = get_marks(render_svg(cp.plot.against_prediction(rows, calibration)))
    assert [float(mark["coverage"]) for mark in marks] == pytest.approx(expected)


def test_comparison_of_intervals_shows_widths():
    table = HOLDOUT.cp.compare("price", prediction="guess", scale="spread", splits=1)
    texts = get_texts(render_svg(cp.plot.comparison(table)))
    assert {"normalized (recommended)", "mean width", "worst quintile"} <= set(texts)


def test_risk_charts_show_the_risk_of_the_report():
    calibration = make_synthetic_rows(2000).cp.calibrate_risk("label", ABC, alpha=0.2)
    rows = make_synthetic_rows(2000, seed=1).cp.predict_decisions(calibration)
    report = rows.cp.check(calibration)
    (point,) = get_marks(render_svg(cp.plot.risk_curve(rows, calibration)))
    assert float(point["threshold"]) == pytest.approx(calibration["threshold"].item())
    assert float(point["risk"]) == pytest.approx(report["risk"].item())
    assert point["fraction_decided"] == f"{100 * report['fraction_decided'].item():g}%"
    svg = render_svg(cp.plot.coverage(report))
    interval, target = get_marks(svg, "rule mark")
    assert float(get_marks(svg)[0]["risk"]) == pytest.approx(report["risk"].item())
    assert float(interval["risk_high"]) == pytest.approx(1 - report["coverage_low"].item())
    assert target == {"target": "0.2"}
