"""Histories and grouping sets give the same results in SQL and Polars."""

import math
from datetime import date, datetime, timedelta

import polars as pl
import pytest
from engines import POLARS, SQL
from polars.testing import assert_frame_equal
from samples import make_synthetic_rows

import cp_frames as cp

pytestmark = pytest.mark.filterwarnings("ignore:Too few calibration rows")

CLASSES = ["a", "b", "c"]
START = datetime(2025, 3, 25)
INDEX = pl.int_range(pl.len())
# One row every 30 minutes, shuffled. "east" appears late, and the null group vanishes.
ROWS = (
    make_synthetic_rows(600, CLASSES)
    .with_columns(
        at=START + pl.duration(minutes=30 * INDEX),
        region=pl.when(INDEX % 3 == 0)
        .then(pl.lit("north"))
        .when(INDEX > 300)
        .then(pl.lit("east"))
        .when(INDEX % 3 == 1)
        .then(pl.lit("south")),
        patient=INDEX // 4,
    )
    .sample(fraction=1, shuffle=True, seed=0)
)


def build_history(engine, **options):
    """Two calibrations with different groups, sizes and largest weights."""
    early = ROWS.filter(pl.col("at") < date(2025, 3, 28))
    late = ROWS.filter(pl.col("at") > date(2025, 4, 1)).with_columns(pl.col("weight") * 3)
    return pl.concat(
        engine.calibrate(rows, "label", CLASSES, time="at", valid_from=valid_from, **options)
        for rows, valid_from in ((late, "2025-04-02 12:00"), (early, date(2025, 3, 28)))
    )


def assert_error_code(code, function, *args, **options):
    with pytest.raises(cp.InputError) as raised:
        function(*args, **options)
    assert raised.value.code == code


@pytest.mark.parametrize(
    ("options", "set_options"),
    [
        ({}, {}),
        ({"by": "region", "per_class": True, "alpha": 0.3}, {"unseen": "pooled"}),
        ({"by": "region", "method": "raps", "alpha": [0.1, 0.3]}, {"unseen": "pooled"}),
        ({"by": "region", "weight": "weight", "alpha": 0.3}, {}),
    ],
    ids=["plain", "per_class", "tuned", "weighted"],
)
def test_stacked_history_equals_polars(options, set_options):
    history = build_history(POLARS, **options)
    assert_frame_equal(build_history(SQL, **options), history)
    assert_frame_equal(
        SQL.sets(ROWS, history, **set_options), cp.sets(ROWS, history, **set_options)
    )


ROLLING = {"time": "at", "window": 3, "learning_rate": 0, "alpha": 0.2}
# A gap of five days, and rows without a label that include the whole last day.
SPARSE_ROWS = ROWS.filter(
    ~pl.col("at").is_between(date(2025, 3, 28), date(2025, 4, 2))
).with_columns(
    label=pl.when(pl.col("id") % 7 > 0, pl.col("at") < date(2025, 4, 6)).then("label"),
    labelled_on=pl.col("at").dt.date(),
    labelled_at=pl.col("at") + pl.duration(hours=pl.col("id") % 5 * 20),
)


@pytest.mark.parametrize(
    "options",
    [
        {"method": "raps", "penalty": 0.1, "k_reg": 1, "every": "hour", "window": 20},
        {"every": "hour", "window": 30, "label_time": "labelled_on"},
        {"by": "region", "alpha": [0.1, 0.3], "label_time": "labelled_at", "unit": "patient"},
        {"by": "region", "per_class": "max", "delta": 0.3, "every": "1w"},
    ],
    ids=["hourly", "label_dates", "late_labels", "weekly"],
)
def test_rolling_history_equals_polars(options):
    arguments, options = (SPARSE_ROWS, "label", CLASSES), ROLLING | options
    assert_frame_equal(SQL.calibrate(*arguments, **options), cp.calibrate(*arguments, **options))


@pytest.mark.parametrize("options", [{}, {"by": "region", "per_class": True}])
def test_extended_history_equals_one_built_at_once(options):
    options = ROLLING | options
    earlier_rows = ROWS.filter(pl.col("at") < datetime(2025, 4, 3, 12))
    previous = cp.calibrate(earlier_rows, "label", CLASSES, **options)
    recent_rows = ROWS.filter(pl.col("at") >= date(2025, 4, 1))
    extended = SQL.calibrate(recent_rows, "label", CLASSES, previous=previous, **options)
    assert_frame_equal(extended, cp.calibrate(ROWS, "label", CLASSES, **options))


@pytest.fixture
def berlin_session():
    original = SQL.connection.sql("SELECT current_setting('TimeZone')").fetchall()[0][0]
    SQL.connection.execute("SET TimeZone = 'Europe/Berlin'")
    yield
    SQL.connection.execute(f"SET TimeZone = '{original}'")


@pytest.mark.usefixtures("berlin_session")
def test_history_follows_the_session_time_zone_across_a_clock_change():
    local_time = pl.col("at").dt.replace_time_zone("UTC").dt.convert_time_zone("Europe/Berlin")
    rows = ROWS.with_columns(local_time)
    history = cp.calibrate(rows, "label", CLASSES, **ROLLING)
    assert_frame_equal(SQL.calibrate(rows, "label", CLASSES, **ROLLING), history)
    by_date = history.with_columns(pl.col("valid_from").dt.date())
    assert_frame_equal(SQL.sets(rows, by_date), cp.sets(rows, history))
    dated_rows = rows.with_columns(pl.col("at").dt.date())
    assert_frame_equal(SQL.sets(dated_rows, history), cp.sets(dated_rows, history))


@pytest.mark.parametrize("method", ["aps", "top_k", "margin"])
def test_adapted_history_with_infinite_thresholds_equals_polars(method):
    options = ROLLING | {"learning_rate": 4, "alpha": 0.5, "by": "region", "method": method}
    history = cp.calibrate(ROWS, "label", CLASSES, **options)
    assert {-math.inf, math.inf} < set(history["threshold"])
    assert_frame_equal(SQL.sets(ROWS, history), cp.sets(ROWS, history))


def test_adaptation_is_refused():
    options = {"time": "at", "window": 3}
    assert_error_code("adaptation_needs_python", SQL.calibrate, ROWS, "label", CLASSES, **options)


PREVIOUS = cp.calibrate(ROWS, "label", CLASSES, **ROLLING)
NULL_TIME_ROWS = ROWS.with_columns(at=pl.when(pl.col("id") > 0).then("at"))
ZONED_ROWS = ROWS.with_columns(pl.col("at").dt.replace_time_zone("UTC"))


@pytest.mark.parametrize("engine", [POLARS, SQL], ids=["polars", "sql"])
@pytest.mark.parametrize(
    ("code", "rows", "options"),
    [
        ("incomplete_dating", ROWS, {"time": "at"}),
        ("option_without_window", ROWS, {"time": "at", "valid_from": START, "every": "day"}),
        ("invalid_valid_from", ROWS, {"time": "at", "valid_from": "tomorrow"}),
        ("mixed_time_zones", ZONED_ROWS, {"time": "at", "valid_from": START}),
        ("invalid_window", ROWS, ROLLING | {"window": 1.5}),
        ("unsupported_in_window", ROWS, ROLLING | {"method": "raps"}),
        ("unsupported_in_window", ROWS, ROLLING | {"weight": "weight"}),
        ("invalid_time_type", ROWS, ROLLING | {"time": "id"}),
        ("null_time", NULL_TIME_ROWS, ROLLING),
        ("empty_calibration_data", ROWS.clear(), ROLLING),
        (
            "invalid_label_time",
            ROWS.with_columns(labelled_at=pl.col("at") - timedelta(minutes=1)),
            ROLLING | {"label_time": "labelled_at"},
        ),
        ("previous_differs", ROWS, ROLLING | {"previous": PREVIOUS, "window": 4}),
        ("previous_differs", ROWS, ROLLING | {"previous": PREVIOUS, "alpha": 0.1}),
        (
            "previous_differs",
            ROWS,
            ROLLING | {"previous": cp.calibrate(ROWS, "label", CLASSES, alpha=0.2)},
        ),
        ("missing_window_rows", ROWS.sort("at").tail(40), ROLLING | {"previous": PREVIOUS}),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_invalid_dating_is_rejected(engine, code, rows, options):
    assert_error_code(code, engine.calibrate, rows, "label", CLASSES, **options)


OTHER_METHOD = cp.calibrate(
    ROWS, "label", CLASSES, method="aps", alpha=0.2, time="at", valid_from=START
)


@pytest.mark.parametrize("engine", [POLARS, SQL], ids=["polars", "sql"])
@pytest.mark.parametrize(
    ("code", "rows", "calibration", "options"),
    [
        ("null_time", NULL_TIME_ROWS, PREVIOUS, {}),
        ("mixed_time_zones", ZONED_ROWS, PREVIOUS, {}),
        ("invalid_time_type", ROWS, PREVIOUS, {"time": "id"}),
        ("unseen_group", ROWS, PREVIOUS, {"unseen": "error"}),
        ("repeated_valid_from", ROWS, pl.concat([PREVIOUS, PREVIOUS.tail(1)]), {}),
        ("mixed_history", ROWS, pl.concat([PREVIOUS, OTHER_METHOD]), {}),
        ("corrupt_table", ROWS, PREVIOUS.drop("valid_from"), {}),
        ("unused_time", ROWS, cp.calibrate(ROWS, "label", CLASSES), {"time": "at"}),
        ("wrong_task", ROWS, cp.calibrate_intervals(ROWS, "a", "b"), {"probs": CLASSES}),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_invalid_history_is_rejected(engine, code, rows, calibration, options):
    assert_error_code(code, engine.sets, rows, calibration, **options)


def test_history_requires_the_time_argument():
    assert_error_code("time_required", SQL.call, "cp_sets", ROWS, PREVIOUS, probs=CLASSES)


GROUPED_ROWS = ROWS.with_columns(band=pl.col("id") % 2)
GROUPINGS = [["region"], ["band", "region"], ["band"]]
OVERLAPPING = cp.calibrate(GROUPED_ROWS, "label", CLASSES, grouping_sets=GROUPINGS)


@pytest.mark.parametrize(
    ("options", "unseen"),
    [
        ({"alpha": [0.1, 0.3], "method": "raps", "unit": "patient"}, "all"),
        ({"alpha": 0.3, "per_class": True}, "pooled"),
    ],
)
def test_grouping_sets_equal_polars(options, unseen):
    arguments, options = (GROUPED_ROWS, "label", CLASSES), options | {"grouping_sets": GROUPINGS}
    calibration = cp.calibrate(*arguments, **options)
    assert_frame_equal(SQL.calibrate(*arguments, **options), calibration)
    new_rows = ROWS.with_columns(band=(pl.col("id") % 3).cast(pl.String), grouping=1)
    assert_frame_equal(
        SQL.sets(new_rows, calibration.reverse(), unseen=unseen),
        cp.sets(new_rows, calibration, unseen=unseen),
    )


@pytest.mark.parametrize("engine", [POLARS, SQL], ids=["polars", "sql"])
@pytest.mark.parametrize(
    ("code", "options"),
    [
        ("option_with_grouping_sets", {"grouping_sets": GROUPINGS, "weight": "weight"}),
        ("invalid_grouping_sets", {"grouping_sets": [["band", "region"], ["region", "band"]]}),
        ("invalid_grouping_sets", {"grouping_sets": []}),
        ("label_in_groups", {"grouping_sets": ["band", "label"]}),
    ],
)
def test_invalid_grouping_sets_are_rejected(engine, code, options):
    assert_error_code(code, engine.calibrate, GROUPED_ROWS, "label", CLASSES, **options)


@pytest.mark.parametrize("engine", [POLARS, SQL], ids=["polars", "sql"])
@pytest.mark.parametrize(
    ("code", "rows", "calibration"),
    [
        ("corrupt_table", GROUPED_ROWS, OVERLAPPING.filter(pl.col("grouping") != "band")),
        ("corrupt_table", GROUPED_ROWS, OVERLAPPING.drop("grouping")),
        ("near_match", GROUPED_ROWS.with_columns(region=pl.lit("North")), OVERLAPPING),
    ],
    ids=["missing_grouping", "missing_column", "near_match"],
)
def test_sets_validate_every_grouping(engine, code, rows, calibration):
    assert_error_code(code, engine.sets, rows, calibration)


def test_sets_require_the_grouping_sets_argument():
    options = {"probs": CLASSES, "group_by": ["region", "band"]}
    assert_error_code(
        "group_by_mismatch", SQL.call, "cp_sets", GROUPED_ROWS, OVERLAPPING, **options
    )
