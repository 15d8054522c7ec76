"""The SQL gate on intervals and decisions, against Polars."""

from datetime import date

import numpy as np
import polars as pl
import pytest
from gate_parity import assert_reports_equal, call_sql, compare_engines

import cp_frames as cp

pytestmark = pytest.mark.filterwarnings("ignore::cp_frames.CalibrationWarning")


def generate_rows(row_count=4000):
    generator = np.random.default_rng(1)
    guess, scale = generator.uniform(5, 50, row_count), generator.uniform(1, 4, row_count)
    p, tag_probs = generator.beta(0.3, 0.3, row_count), generator.beta(0.5, 0.5, (row_count, 3))
    has_tags = generator.random((row_count, 3)) < tag_probs
    return pl.DataFrame(
        {
            "guess": guess,
            "scale": scale,
            "y": guess + scale * generator.normal(size=row_count),
            "p": p,
            "label": (generator.random(row_count) < p).astype(int),
            **dict(zip("abc", tag_probs.T, strict=True)),
            "tags": [np.array(list("abc"))[flags].tolist() for flags in has_tags],
            "region": generator.choice(["north", "south"], row_count),
            "user": np.arange(row_count) // 4,
        }
    ).with_columns(
        day=pl.date(2025, 1, 1) + pl.duration(days=pl.int_range(row_count) // 200),
        q_low=pl.col("guess") - 1.5 * pl.col("scale"),
        q_high=pl.col("guess") + 1.5 * pl.col("scale"),
    )


ROWS = generate_rows()
EARLY = ROWS.head(2000)
# Some rows have no label, and some belong to an unseen group.
LATER = ROWS.tail(2000).with_columns(
    pl.when(pl.col("user") % 20 > 0).then(pl.col("y", "label", "tags")),
    region=pl.when(pl.col("user") % 50 == 1).then(pl.lit("east")).otherwise("region"),
)
BOUNDS = {"label": "y", "lower": "interval_lower", "upper": "interval_upper"}
DECISIONS = {"decision": "decision"}
BY_REGION, BY_DAY = {"by": ["region"]}, {"time": "day"}

INTERVAL_CALIBRATION = cp.calibrate_intervals(EARLY, "y", "guess")
INTERVALS = cp.predict_intervals(LATER, INTERVAL_CALIBRATION)
RISK_CALIBRATION = cp.calibrate_risk(EARLY, "label", "p", risk="selective_error", alpha=0.1)
DECIDED = cp.predict_decisions(LATER, RISK_CALIBRATION)


@pytest.mark.parametrize(
    ("function", "calibration_options", "options"),
    [
        ("coverage", {"lower": "q_low", "upper": "q_high", "alpha": [0.1, 0.2]}, BY_REGION),
        (
            "check",
            {"prediction": "guess", "method": "signed", "lower_limit": -2} | BY_REGION,
            BY_REGION | {"max_mean_width": 20},
        ),
        ("check", {"prediction": "guess", "method": "signed", "weight": "scale"}, {}),
        (
            "monitor_coverage",
            {"prediction": "guess", "scale": "scale", "side": "upper", "valid_from": "2025-01-12"}
            | BY_DAY,
            BY_DAY | {"unit": "user"},
        ),
    ],
    ids=["cqr", "signed", "weighted", "one_sided_history"],
)
def test_interval_report_equals_polars(function, calibration_options, options):
    calibration = cp.calibrate_intervals(EARLY, "y", **calibration_options)
    rows = cp.predict_intervals(LATER, calibration)
    compare_engines(function, rows, calibration, **BOUNDS, **options)


def test_intervals_of_another_tool_fail_with_the_message_of_polars():
    rows = LATER.with_columns(
        q_low=pl.when(pl.col("user") % 9 > 0).then("q_low"),
        q_high=pl.when(pl.col("user") % 7 > 0).then("q_high").otherwise(float("nan")),
    )
    options = {"label": "y", "lower": "q_low", "upper": "q_high", "alpha": 0.1} | BY_REGION
    report = compare_engines("check", rows, **options)
    with pytest.raises(cp.CoverageError) as raised:
        call_sql("assert_coverage", rows, **options)
    # The advice names each engine's own options.
    assert str(raised.value).splitlines()[:5] == cp.explain(report).splitlines()[:5]


def test_interval_drift_equals_polars():
    rows = INTERVALS.with_columns(pl.col("guess") + 9 * (pl.col("day") > date(2025, 1, 15)))
    report = call_sql("detect_drift", rows, INTERVAL_CALIBRATION, **BY_DAY)
    assert_reports_equal(report, cp.detect_drift(rows, INTERVAL_CALIBRATION, **BY_DAY))
    assert report["status"].to_list() == ["stable"] * 5 + ["drift"] * 5


@pytest.mark.parametrize(
    ("function", "calibration_options", "options"),
    [
        ("check", {"risk": "selective_error", "alpha": [0.05, 0.1]} | BY_REGION, BY_REGION),
        ("monitor_coverage", {"risk": "false_discovery_rate", "alpha": 0.1}, BY_DAY),
        ("check", {"risk": "false_positive_rate", "delta": None} | BY_REGION, BY_REGION),
        ("check", {"risk": "false_positive_rate", "alpha": 0.0001}, {}),
        ("coverage", {"risk": "false_negative_rate"} | BY_REGION, BY_REGION),
    ],
    ids=["selective", "precision", "false_positives", "nothing_decided", "recall"],
)
def test_decision_report_equals_polars(function, calibration_options, options):
    calibration = cp.calibrate_risk(EARLY, "label", "p", **{"alpha": 0.1} | calibration_options)
    rows = cp.predict_decisions(LATER, calibration)
    compare_engines(function, rows, calibration, **DECISIONS, **options)


def test_multi_label_report_equals_polars():
    calibration = cp.calibrate_risk(
        EARLY, "tags", list("abc"), risk="false_negative_rate", alpha=0.1, delta=None
    )
    rows = cp.predict_decisions(LATER, calibration)
    compare_engines("check", rows, calibration, label="tags", unit="user", **DECISIONS)


@pytest.mark.parametrize(
    ("rows", "calibration", "options", "code"),
    [
        (INTERVALS, INTERVAL_CALIBRATION, {"label": "y"}, "wrong_task"),
        (DECIDED, RISK_CALIBRATION, {}, "wrong_task"),
        (INTERVALS, INTERVAL_CALIBRATION, BOUNDS | {"max_mean_size": 2}, "option_of_another_task"),
        (LATER, None, BOUNDS | {"lower": "y", "upper": "q_high", "alpha": 0.1}, "label_as_bound"),
        (
            LATER,
            None,
            {"label": "y", "lower": "q_high", "upper": "q_low", "alpha": 0.1},
            "swapped_bounds",
        ),
        (
            INTERVALS.with_columns(pl.col("interval_upper") + 1),
            INTERVAL_CALIBRATION,
            BOUNDS,
            "sets_of_another_calibration",
        ),
        (
            cp.predict_intervals(EARLY, INTERVAL_CALIBRATION),
            INTERVAL_CALIBRATION,
            BOUNDS,
            "calibration_rows_checked",
        ),
        (DECIDED, RISK_CALIBRATION, {"decision": "label"}, "label_as_decision"),
        (
            DECIDED.with_columns(decision="label"),
            RISK_CALIBRATION,
            DECISIONS,
            "sets_of_another_calibration",
        ),
    ],
)
def test_invalid_predictions_raise(rows, calibration, options, code):
    with pytest.raises(cp.InputError) as raised:
        call_sql("check", rows, calibration, **options)
    assert raised.value.code == code


GROUPING_SETS = [["region"], ["band", "tier"]]
# The null band has too few calibration rows for a finite threshold.
GROUPING_COLUMNS = {
    "band": pl.when(pl.col("user") % 500 > 0).then(pl.col("user") % 3),
    "tier": (pl.col("guess") > 30).cast(pl.Int64),
}


@pytest.mark.parametrize("task", ["sets", "intervals"])
def test_grouping_sets_report_equals_polars(task):
    early, later = (rows.with_columns(**GROUPING_COLUMNS) for rows in (EARLY, LATER))
    if task == "sets":
        calibration = cp.calibrate(early, "label", "p", grouping_sets=GROUPING_SETS)
        rows, function, options = cp.sets(later, calibration), "check", {}
    else:
        calibration = cp.calibrate_intervals(early, "y", "guess", grouping_sets=GROUPING_SETS)
        rows, function = cp.predict_intervals(later, calibration), "monitor_coverage"
        options = BOUNDS | BY_DAY
    compare_engines(function, rows, calibration, grouping_sets=GROUPING_SETS, **options)


def test_grouping_sets_verdict_equals_polars():
    early, later = (rows.with_columns(**GROUPING_COLUMNS) for rows in (EARLY, LATER))
    calibration = cp.calibrate(early, "label", "p", grouping_sets=GROUPING_SETS)
    rows = cp.sets(later, calibration).with_columns(
        pl.when(band=1).then(1 - pl.col("label")).otherwise("label").alias("label")
    )
    with pytest.raises(cp.CoverageError) as raised:
        call_sql("assert_coverage", rows, calibration, grouping_sets=GROUPING_SETS)
    actual, expected = (
        [line for line in text.splitlines() if not line.startswith("Broken guarantee")]
        for text in (str(raised.value), cp.explain(cp.check(rows, calibration)))
    )
    assert actual == expected
