"""Rolling and adaptive histories, against a slow oracle."""

import math
from datetime import UTC, datetime, timedelta

import numpy as np
import polars as pl
import pytest
from engines import LAZY, POLARS
from expected_errors import ExpectedError, assert_input_error
from monitor_oracle import Observation, compute_rolling_history
from polars.testing import assert_frame_equal
from samples import ABC, get_sets
from streams import DAY_INDEX, START, get_day, make_stream

import cp_frames as cp

pytestmark = pytest.mark.filterwarnings("ignore:Too few calibration rows")

ROWS = make_stream(16, 40)
# Days 6 to 10 are missing, day 3 has no labels, day 12 is small, and south exists on days 2 to 12.
IRREGULAR = ROWS.filter(
    ~DAY_INDEX.is_between(6, 10),
    (DAY_INDEX != 12) | (pl.col("id") % 8 == 0),
    (pl.col("region") == "north") | DAY_INDEX.is_between(2, 12),
).with_columns(label=pl.when(DAY_INDEX != 3).then("label"))


def build_history(rows, engine=POLARS, **options):
    return engine.calibrate(rows, "label", ABC, **{"time": "day", "window": 4} | options)


@pytest.mark.parametrize("rows", [ROWS, IRREGULAR], ids=["regular", "irregular"])
@pytest.mark.parametrize("label_time", [None, "arrival"])
@pytest.mark.parametrize("learning_rate", [0, 0.1, 7])
def test_history_equals_oracle(rows, label_time, learning_rate):
    options = {"by": "region", "alpha": [0.1, 0.3], "learning_rate": learning_rate}
    history = build_history(rows, label_time=label_time, **options)
    assert build_history(rows, LAZY, label_time=label_time, **options).equals(history)
    assert history.select("region", "alpha").n_unique() == 4
    for (region, alpha), actual in history.group_by("region", "alpha"):
        observations = [
            Observation(
                (row["day"] - START).days,
                (row[label_time or "day"] - START).days + 1,
                1 - row[row["label"]],
            )
            for row in rows.filter(region=region).drop_nulls("label").to_dicts()
        ]
        expected = compute_rolling_history(observations, 16, alpha, 4, learning_rate)
        assert actual["valid_from"].to_list() == list(map(get_day, expected))
        np.testing.assert_allclose(
            actual.select("n_cal", "cp_adapted_alpha", "threshold").to_numpy(),
            list(expected.values()),
            atol=1e-12,
        )


@pytest.mark.parametrize(
    "options",
    [
        {"unit": "id_block"},
        {"method": "aps", "per_class": True, "id": "id"},
        {"method": "raps", "penalty": 0.01, "k_reg": 1, "per_class": "max", "u": "u"},
        {"method": "top_k", "delta": 0.2},
    ],
    ids=str,
)
def test_fixed_alpha_equals_calibration_of_each_window(options):
    rows = ROWS.with_columns(id_block=pl.col("id") // 60)
    options = options | {"by": "region", "alpha": 0.3}
    history = build_history(rows, learning_rate=0, **options)
    for index in (1, 9, 16):
        window = rows.filter(DAY_INDEX.is_between(index - 4, index - 1))
        expected = cp.calibrate(window, "label", ABC, **options)
        expected = expected.drop("cp_settings", "cp_adapted_alpha")
        actual = history.filter(valid_from=get_day(index)).select(expected.columns)
        assert_frame_equal(actual, expected)


@pytest.mark.parametrize("seed", range(6))
def test_later_labels_never_change_earlier_sets(seed):
    random = np.random.default_rng(seed)
    cutoff, label_time = get_day(int(random.integers(4, 13))), [None, "arrival"][seed % 2]
    options = {
        "by": "region",
        "method": ["lac", "aps", "top_k"][seed % 3],
        "per_class": [False, True, "max"][seed // 2],
        "alpha": 0.3,
        "label_time": label_time,
        "allow_worse_than_chance": True,
    }
    replacement = pl.Series([*ABC, None]).gather(random.integers(4, size=ROWS.height))
    is_known = pl.col(label_time or "day") < cutoff
    changed = ROWS.with_columns(label=pl.when(is_known).then("label").otherwise(replacement))
    removed = ROWS.with_columns(label=pl.when(is_known).then("label"))
    earlier = ROWS.filter(pl.col("day") <= cutoff)
    expected = build_history(ROWS, **options)
    for rows in (changed, removed):
        history = build_history(rows, **options)
        assert get_sets(cp.sets(earlier, history)) == get_sets(cp.sets(earlier, expected))
        assert not history["threshold"].equals(expected["threshold"])


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"by": "region", "alpha": [0.1, 0.3], "unit": "day"},
        {"by": "region", "per_class": True, "label_time": "arrival", "learning_rate": 2},
        {"by": "region", "method": "aps", "id": "id"},
        {"per_class": "max", "learning_rate": 0, "unit": "day"},
    ],
    ids=str,
)
@pytest.mark.parametrize("rows", [ROWS, IRREGULAR], ids=["regular", "irregular"])
def test_extended_history_equals_rebuilt_history(rows, options):
    history, last_index = None, 0
    # The first call ends within a day, and labels exist only once they have arrived.
    for stop, engine in [(110, POLARS), (200, LAZY), (rows.height, POLARS)]:
        available = rows.head(stop)
        if "label_time" in options:
            has_arrived = pl.col("arrival") <= pl.max("day")
            available = available.with_columns(label=pl.when(has_arrived).then("label"))
        recent = available.filter(last_index - 3 <= DAY_INDEX)
        history = build_history(recent, engine, previous=history, **options)
        last_index = (available["day"].max() - START).days
    assert_frame_equal(history, build_history(available, **options), check_exact=False)


def test_extension_without_new_labels_keeps_the_window():
    rows = ROWS.with_columns(label=pl.when(DAY_INDEX < 8).then("label"))
    previous = build_history(rows.filter(DAY_INDEX < 14))
    extended = build_history(rows.filter(DAY_INDEX >= 7), previous=previous)
    assert extended.equals(build_history(rows))
    assert extended.select("n_cal", "threshold").row(-1) == (0, math.inf)


@pytest.mark.parametrize("delay", [0, 3])
def test_adaptation_bounds_miss_rate_under_continuous_drift(delay):
    """Scores rise every day, so that a fixed alpha misses every row."""
    day_count, alpha, learning_rate = 300, 0.1, 0.2
    p = pl.Series(np.linspace(0.99, 0.51, day_count * 20))
    rows = make_stream(day_count, 20).with_columns(
        a=p, b=1 - p, c=0.0, label=pl.lit("a"), arrival=pl.col("day") + pl.duration(days=delay)
    )

    def compute_miss_rate(rate):
        history = build_history(rows, window=8, learning_rate=rate, label_time="arrival")
        scored = cp.sets(rows.filter(DAY_INDEX.is_between(delay + 1, 299 - delay)), history)
        return 1 - scored["prediction_set"].list.contains("a").mean()

    bound = (alpha + (delay + 1) * learning_rate * (1 - alpha)) / learning_rate
    assert abs(compute_miss_rate(learning_rate) - alpha) <= bound / (day_count - 2 * delay - 1)
    assert compute_miss_rate(0) == 1


def test_adapted_alpha_above_one_gives_empty_sets():
    history = build_history(ROWS, alpha=0.5, learning_rate=1e305)
    days = history.filter(pl.col("cp_adapted_alpha") >= 1)["valid_from"]
    scored = cp.sets(ROWS.filter(pl.col("day").is_in(days.implode())), history)
    assert set(scored["prediction_set"].list.len()) == {0}


def add_times(start, step, zone):
    times = pl.lit(start.replace(tzinfo=UTC)) + pl.int_range(pl.len()) * step
    return ROWS.with_columns(ts=times.dt.convert_time_zone(zone))


@pytest.mark.parametrize("start", [datetime(2025, 3, 29, 22), datetime(2025, 10, 25, 22)], ids=str)
def test_hourly_periods_span_clock_change(start):
    rows = add_times(start, timedelta(seconds=45), "Europe/Berlin")
    history = build_history(rows, time="ts", every="hour", window=1, learning_rate=0)
    assert history["n_cal"].to_list() == [80] * 8
    assert set(history["valid_from"].diff().drop_nulls()) == {timedelta(hours=1)}


@pytest.mark.parametrize("time_unit", ["ms", "ns"])
def test_daily_periods_follow_local_midnight(time_unit):
    rows = add_times(datetime(2025, 3, 28, 23), timedelta(minutes=6), "Europe/Berlin")
    rows = rows.with_columns(pl.col("ts").dt.cast_time_unit(time_unit))
    history = build_history(rows, time="ts", window=1)
    assert history["n_cal"].to_list() == [240, 230, 170]
    assert history["valid_from"].dtype == rows["ts"].dtype
    assert set(history["valid_from"].dt.hour()) == {0}


@pytest.mark.parametrize(
    ("every", "expected"), [("week", [(2, 80), (9, 280), (16, 280)]), ("month", [(31, 640)])]
)
def test_longer_periods_follow_calendar(every, expected):
    history = build_history(ROWS, every=every, window=1)
    assert history.select("valid_from", "n_cal").rows() == [(get_day(i), n) for i, n in expected]


def test_label_date_counts_from_next_midnight_in_hourly_history():
    rows = add_times(datetime(2025, 3, 1), timedelta(minutes=3), "UTC")
    rows = rows.with_columns(arrival=pl.col("ts").dt.date())
    history = build_history(rows, time="ts", every="hour", window=48, label_time="arrival")
    assert history["valid_from"][0] == datetime(2025, 3, 2, tzinfo=UTC)
    assert set(history["n_cal"]) == {480}


HISTORY = build_history(ROWS.filter(DAY_INDEX < 10))
NAIVE_TIME = pl.col("day").cast(pl.Datetime)
INVALID_CALLS = {
    "null time": ({"day": pl.when(pl.col("id") != 5).then("day")}, {}, "null_time"),
    "text time": ({"day": pl.col("day").cast(pl.String)}, {}, "invalid_time_type"),
    "early label in the same period": (
        {"arrival": pl.col("day").clip(upper_bound=get_day(14))},
        {"label_time": "arrival", "every": "month"},
        "invalid_label_time",
    ),
    "early label by one second": (
        {"day": NAIVE_TIME + timedelta(seconds=1), "arrival": NAIVE_TIME},
        {"label_time": "arrival"},
        "invalid_label_time",
    ),
    "null label time": (
        {"arrival": pl.when(pl.col("id") != 5).then("arrival")},
        {"label_time": "arrival"},
        "invalid_label_time",
    ),
    "mixed time zones": (
        {"day": NAIVE_TIME, "arrival": NAIVE_TIME.dt.replace_time_zone("UTC")},
        {"label_time": "arrival"},
        "mixed_time_zones",
    ),
    "labels after the window": (
        {"arrival": pl.col("day") + timedelta(days=4)},
        {"label_time": "arrival"},
        "labels_after_window",
    ),
    "zero window": ({}, {"window": 0}, "invalid_window"),
    "boolean window": ({}, {"window": True}, "invalid_window"),
    "negative learning rate": ({}, {"learning_rate": -0.1}, "invalid_learning_rate"),
    "nan learning rate": ({}, {"learning_rate": math.nan}, "invalid_learning_rate"),
    "window and valid_from": ({}, {"valid_from": START}, "incomplete_dating"),
    "weights": ({}, {"weight": "weight"}, "unsupported_in_window"),
    "tuning": ({}, {"method": "raps"}, "unsupported_in_window"),
    "delta": ({}, {"delta": 0.1}, "delta_with_adaptation"),
    "other method": ({}, {"previous": HISTORY, "method": "aps"}, "previous_differs"),
    "other window": ({}, {"previous": HISTORY, "window": 5}, "previous_differs"),
    "other alpha": ({}, {"previous": HISTORY, "alpha": 0.2}, "previous_differs"),
    "other groups": ({}, {"previous": HISTORY, "by": "region"}, "previous_differs"),
    "previous with max": ({}, {"previous": HISTORY, "per_class": "max"}, "previous_with_max"),
}


@pytest.mark.parametrize("case", INVALID_CALLS)
def test_invalid_input_is_rejected(case):
    columns, options, code = INVALID_CALLS[case]
    rows = ROWS.with_columns(**columns)
    assert_input_error(
        POLARS, lambda engine: build_history(rows, engine, **options), ExpectedError(code)
    )


@pytest.mark.parametrize("is_passed", [DAY_INDEX >= 7, DAY_INDEX < 8], ids=["late", "early"])
def test_extension_rejects_incomplete_window(is_passed):
    with ExpectedError("missing_window_rows").assert_raised():
        build_history(ROWS.filter(is_passed), previous=HISTORY)
