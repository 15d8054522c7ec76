"""The SQL gate under a history, the monitor and drift detection, against Polars."""

from datetime import date, datetime

import numpy as np
import polars as pl
import pytest
from gate_parity import assert_reports_equal, call_sql, compare_engines

import cp_frames as cp

pytestmark = pytest.mark.filterwarnings("ignore::cp_frames.CalibrationWarning")

TIME = pl.col("ts")
RECALIBRATED_AT = datetime(2025, 2, 5, 12)


def generate_stream(row_count=9000, day_count=45):
    """In the south, the labels and the probabilities shift on 26 January."""
    generator = np.random.default_rng(0)
    minutes = np.sort(generator.integers(0, day_count * 1440, row_count))
    region = generator.choice(["north", "south"], row_count)
    is_shifted = (region == "south") & (minutes >= 25 * 1440)
    p = generator.beta(np.where(is_shifted, 0.2, 0.6), np.where(is_shifted, 0.2, 0.6))
    label = generator.random(row_count) < np.where(is_shifted, 0.25 + p / 2, p)
    return pl.DataFrame(
        {"minutes": minutes, "region": region, "p": p, "label": label.astype(int)}
    ).select(
        pl.exclude("minutes"),
        ts=pl.datetime(2025, 1, 1) + pl.duration(minutes="minutes"),
        user=pl.col("minutes") // 180,
        weight=1 + pl.int_range(pl.len()) % 3,
    )


STREAM = generate_stream()
EARLY, LATER = STREAM.filter(TIME < date(2025, 1, 9)), STREAM.filter(TIME >= date(2025, 1, 9))
RECENT = STREAM.filter(TIME.is_between(datetime(2025, 1, 29), RECALIBRATED_AT, closed="left"))


def build_manual_history(**options):
    return pl.concat(
        cp.calibrate(rows, "label", "p", by="region", time="ts", valid_from=valid_from, **options)
        for rows, valid_from in ((EARLY, datetime(2025, 1, 10)), (RECENT, RECALIBRATED_AT))
    )


CALIBRATION = cp.calibrate(EARLY, "label", "p", by="region")
SCORED = cp.sets(LATER, CALIBRATION)
MANUAL = build_manual_history()
ROLLING = cp.calibrate(STREAM, "label", "p", by="region", time="ts", window=7)
BY_REGION = {"by": ["region"], "time": "ts"}


@pytest.mark.parametrize(
    ("function", "history", "options"),
    [
        ("coverage", ROLLING, {"by": ["region"], "history_time": "ts"}),
        ("check", ROLLING, BY_REGION | {"every": "week"}),
        ("check", MANUAL, {"by": [], "calibrated_by": ["region"], "history_time": "ts"}),
        ("check", build_manual_history(per_class=True, alpha=[0.1, 0.2]), BY_REGION),
        ("check", build_manual_history(weight="weight", alpha=0.004), BY_REGION),
        ("check", build_manual_history(method="raps"), {"by": ["region"], "history_time": "ts"}),
    ],
    ids=["coverage", "rolling", "pooled", "per_class", "weighted", "tuned"],
)
def test_report_under_history_equals_polars(function, history, options):
    compare_engines(function, cp.sets(LATER, history), history, **options)


def test_history_rejects_sets_of_one_calibration_and_its_own_rows():
    options = {"by": ["region"], "history_time": "ts"}
    full_sets = LATER.with_columns(prediction_set=[0, 1])
    with pytest.raises(cp.InputError, match="stack dated calibrations"):
        call_sql("assert_coverage", full_sets, MANUAL, **options)
    reused = cp.sets(EARLY.with_columns(ts=datetime(2025, 1, 11)), MANUAL)
    with pytest.raises(cp.InputError, match="model outputs of calibration rows"):
        call_sql("check", reused, MANUAL, **options)


@pytest.mark.parametrize(
    ("rows", "calibration", "options", "code"),
    [
        (SCORED, MANUAL, {}, "time_required"),
        (SCORED.with_columns(loaded=TIME), MANUAL, {"time": "loaded"}, "time_required"),
        (SCORED, CALIBRATION, {"history_time": "ts"}, "unused_time"),
        (SCORED.with_columns(TIME.shift()), MANUAL, {"history_time": "ts"}, "null_time"),
        (SCORED.with_columns(TIME.cast(str)), MANUAL, {"history_time": "ts"}, "invalid_time_type"),
        (
            SCORED.with_columns(TIME.dt.replace_time_zone("UTC")),
            MANUAL,
            {"time": "ts"},
            "mixed_time_zones",
        ),
    ],
)
def test_invalid_history_time_raises(rows, calibration, options, code):
    with pytest.raises(cp.InputError) as raised:
        call_sql("coverage", rows, calibration, by=["region"], **options)
    assert raised.value.code == code


def test_monitor_finds_the_shifted_group():
    report = compare_engines("monitor_coverage", SCORED, CALIBRATION, **BY_REGION)
    blocking = report.filter("blocks", scope="group")
    assert blocking.select("region", pl.col("since").dt.date()).rows() == [
        ("south", date(2025, 1, 26))
    ]


@pytest.mark.parametrize(
    ("rows", "calibration", "options"),
    [
        (cp.sets(LATER, MANUAL), MANUAL, BY_REGION),
        (cp.sets(LATER, ROLLING), ROLLING, BY_REGION | {"unit": "user", "per_class": True}),
        (SCORED, None, {"label": "label", "alpha": 0.1, "time": "ts", "every": "week"}),
        (SCORED.filter(region="north"), CALIBRATION, BY_REGION | {"strict": True}),
        (
            SCORED.with_columns(pl.when(TIME < date(2025, 1, 20)).then("label")),
            CALIBRATION,
            BY_REGION | {"max_mean_size": 1.1},
        ),
        (SCORED.clear(), CALIBRATION, BY_REGION),
    ],
    ids=["manual", "rolling", "no_calibration", "absent_group", "labels_stop", "empty"],
)
def test_monitor_equals_polars(rows, calibration, options):
    compare_engines("monitor_coverage", rows, calibration, **options)


def test_monitor_continues_from_previous_reports():
    rows = cp.sets(LATER, MANUAL).filter((TIME < date(2025, 2, 1)) | (pl.col("region") == "south"))
    reports = [
        cp.monitor_coverage(rows.filter(TIME < end), MANUAL)
        for end in (datetime(2025, 1, 20, 9), datetime(2025, 2, 2, 9))
    ]
    new_rows = rows.filter(TIME >= date(2025, 2, 2))
    report = call_sql("monitor_coverage", new_rows, MANUAL, pl.concat(reports), **BY_REGION)
    assert_reports_equal(report, cp.monitor_coverage(rows, MANUAL))


PREVIOUS = cp.monitor_coverage(SCORED, CALIBRATION, time="ts")


@pytest.mark.parametrize(
    ("rows", "previous", "options", "code"),
    [
        (SCORED, None, {"time": None}, "invalid_monitor_options"),
        (SCORED, None, {"rule": "observed"}, "invalid_monitor_options"),
        (SCORED.with_columns(TIME.shift()), None, {}, "null_time"),
        (SCORED.tail(10), PREVIOUS, {}, "partial_period"),
        (SCORED, PREVIOUS, {"every": "week"}, "previous_report_period"),
        (SCORED, PREVIOUS.drop("cp_mean").clear(), {}, "invalid_previous_report"),
        (SCORED, PREVIOUS.drop("region"), {}, "invalid_previous_report"),
        (SCORED, PREVIOUS.with_columns(alpha=0.2), {}, "previous_report_alpha"),
    ],
)
def test_invalid_monitor_input_raises(rows, previous, options, code):
    with pytest.raises(cp.InputError) as raised:
        call_sql("monitor_coverage", rows, CALIBRATION, previous, **BY_REGION | options)
    assert raised.value.code == code


@pytest.mark.parametrize(
    ("rows", "calibration", "options"),
    [
        (SCORED.drop("label"), CALIBRATION, {"time": "ts", "block": True}),
        (LATER, CALIBRATION, {}),
        (cp.sets(LATER, MANUAL, output="mask"), MANUAL, {"time": "ts", "unit": "user"}),
        (LATER, ROLLING, {"time": "ts", "every": "week"}),
        (LATER.with_columns(region=pl.lit("east")), CALIBRATION, {"block": True}),
    ],
    ids=["daily", "one_period", "manual", "rolling", "unseen_group"],
)
def test_drift_equals_polars(rows, calibration, options):
    report = call_sql("detect_drift", rows, calibration, by=["region"], **options)
    assert_reports_equal(report, cp.detect_drift(rows, calibration, **options))
    assert report["blocks"].any() == options.get("block", False)


@pytest.mark.parametrize(
    ("rows", "calibration", "options", "code"),
    [
        (LATER.with_columns(pl.col("p").shift()), CALIBRATION, {}, "invalid_drift_value"),
        (LATER.drop("p"), CALIBRATION, {}, "missing_column"),
        (LATER.with_columns(TIME.shift()), CALIBRATION, {"time": "ts"}, "null_time"),
        (LATER.with_columns(region=pl.lit("North")), CALIBRATION, {}, "near_match"),
        (LATER, MANUAL, {}, "time_required"),
        (LATER, build_manual_history(weight="weight"), {"time": "ts"}, "no_drift_reference"),
    ],
)
def test_invalid_drift_input_raises(rows, calibration, options, code):
    with pytest.raises(cp.InputError) as raised:
        call_sql("detect_drift", rows, calibration, by=["region"], **options)
    assert raised.value.code == code
