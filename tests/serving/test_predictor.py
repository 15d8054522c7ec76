"""`Predictor` gives the results of the frame functions, for a batch and for each row."""

import pickle
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, date, datetime, timedelta
from pathlib import Path
from zoneinfo import ZoneInfo

import numpy as np
import polars as pl
import pytest
from expected_errors import ExpectedError
from interval_samples import METHODS, get_bounds, make_regression_rows, select_options
from samples import ABC, get_sets, make_synthetic_rows
from streams import get_day, make_stream
from task_samples import make_tagged_rows

import cp_frames as cp

pytestmark = pytest.mark.filterwarnings("ignore::cp_frames.CalibrationWarning")

HOLDOUT = make_synthetic_rows(600)
NEW = make_synthetic_rows(90, seed=1).with_columns(
    region=pl.Series(["north", "south", "east"] * 30)
)
POOLED = cp.Predictor(cp.calibrate(HOLDOUT, "label", ABC))
GROUPED = cp.Predictor(cp.calibrate(HOLDOUT, "label", ABC, by="region"))
ROW = [0.7, 0.2, 0.1]


def restore_predictor(calibration, **options):
    return pickle.loads(pickle.dumps(cp.Predictor(calibration, **options)))


def assert_predictions(predict, probs, expected, group=None, **columns):
    """Predict the batch, and then each row alone."""
    group_lists = group and {name: values.to_list() for name, values in group.items()}
    lists = {name: values.to_list() for name, values in columns.items()}
    assert predict(probs, group=group_lists, **lists) == expected
    for index, row in enumerate(probs):
        row_group = group and {name: values[index] for name, values in group_lists.items()}
        arguments = {name: values[index] for name, values in lists.items()}
        assert predict(row, group=row_group, **arguments) == expected[index]


def round_to_tenths(rows):
    a, b = (pl.col(name).mul(10).floor() for name in "ab")
    return rows.with_columns(a=a / 10, b=b / 10, c=(10 - a - b) / 10)


@pytest.mark.parametrize("has_ties", [False, True])
@pytest.mark.parametrize("per_class", [False, True, "max"])
@pytest.mark.parametrize("method", ["lac", "aps", "raps", "saps", "margin", "top_k"])
def test_sets_equal_those_of_the_frame_function(method, per_class, has_ties):
    holdout, new = map(round_to_tenths, (HOLDOUT, NEW)) if has_ties else (HOLDOUT, NEW)
    calibration = cp.calibrate(
        holdout, "label", ABC, alpha=0.3, method=method, per_class=per_class, by="region"
    )
    assert_predictions(
        restore_predictor(calibration).predict_sets,
        new.select(ABC).to_numpy(),
        get_sets(cp.sets(new, calibration)),
        {"region": new["region"]},
    )


@pytest.mark.parametrize(
    ("calibration_options", "options", "columns"),
    [
        ({"method": "aps"}, {"include_last_label": "randomized"}, ["u"]),
        ({"method": "aps"}, {"include_last_label": False}, []),
        ({"method": "naive"}, {}, []),
        ({"method": "top_k", "ties": "break"}, {}, []),
        ({"alpha": 0.8}, {"non_empty": True}, []),
        ({"alpha": [0.1, 0.4]}, {"alpha": 0.4}, []),
        ({"by": "region"}, {"unseen": "pooled"}, []),
        ({"weight": "weight"}, {}, ["weight"]),
        ({"weight": "weight", "by": "region", "method": "aps"}, {}, ["weight"]),
        ({"grouping_sets": [["region"], ["is_even"]]}, {}, []),
    ],
    ids=str,
)
def test_options_have_the_effect_that_they_have_in_sets(calibration_options, options, columns):
    holdout, new = (
        round_to_tenths(rows).with_columns(is_even=pl.col("id") % 2 == 0) for rows in (HOLDOUT, NEW)
    )
    calibration = cp.calibrate(holdout, "label", ABC, **calibration_options)
    expected = get_sets(cp.sets(new, calibration, **options, **{name: name for name in columns}))
    is_grouped = calibration_options.keys() & {"by", "grouping_sets"}
    assert_predictions(
        restore_predictor(calibration, **options).predict_sets,
        new.select(ABC).to_numpy(),
        expected,
        new.select("region", "is_even").to_dict() if is_grouped else None,
        **{name: new[name] for name in columns},
    )


def test_batch_of_several_blocks_keeps_each_row_with_its_group_and_draw():
    new = make_synthetic_rows(130_000, seed=2)
    calibration = cp.calibrate(HOLDOUT, "label", ABC, method="aps", by="region")
    predictor = cp.Predictor(calibration, include_last_label="randomized")
    actual = predictor.predict_sets(new.select(ABC), group={"region": new["region"]}, u=new["u"])
    assert actual == get_sets(cp.sets(new, calibration, include_last_label="randomized", u="u"))


def test_empty_batch_gives_no_sets():
    assert GROUPED.predict_sets(np.empty((0, 3)), group={"region": []}) == []


@pytest.mark.parametrize("layout", ["columns", "struct", "list"])
def test_row_has_the_order_of_probs_at_calibration(engine, layout):
    order = ["c", "a", "b"]
    holdout = HOLDOUT.with_columns(struct=pl.struct(order), list=pl.concat_list(order))
    options = {"classes": order} if layout == "list" else {}
    probs = order if layout == "columns" else layout
    predictor = cp.Predictor(engine.calibrate(holdout, "label", probs, **options))
    assert predictor.classes == order
    assert predictor.predict_sets([0.98, 0.01, 0.01]) == ["c"]
    assert predictor.predict_sets({"a": 0.01, "b": 0.98, "c": 0.01}) == ["b"]


def test_format_1_table_of_columns_needs_the_class_order():
    calibration = pl.read_parquet(Path(__file__).parents[1] / "data/calibration_format_1.parquet")
    options = {"alpha": calibration["alpha"][0]}
    group = {"region": NEW["region"]}
    with ExpectedError("unknown_class_order").assert_raised():
        cp.Predictor(calibration, **options).predict_sets(ROW, group={"region": "north"})
    predictor = cp.Predictor(calibration, classes=["c", "b", "a"], **options)
    expected = get_sets(cp.sets(NEW, calibration, **options))
    assert_predictions(
        predictor.predict_sets, NEW.select("c", "b", "a").to_numpy(), expected, group
    )


def test_mapping_may_hold_only_the_top_labels_of_a_list_calibration():
    rows = HOLDOUT.with_columns(p=pl.concat_list(ABC))
    predictor = cp.Predictor(cp.calibrate(rows, "label", "p", classes=ABC))
    assert predictor.predict_sets({"c": 0.9}) == ["c"]


@pytest.mark.parametrize("transform", [None, "sigmoid"])
def test_single_column_takes_one_value_in_a_row(transform):
    p = pl.col("a").log() if transform else pl.col("a")
    holdout, new = (rows.select(p=p, y=pl.col("label") == "a") for rows in (HOLDOUT, NEW))
    calibration = cp.calibrate(holdout, "y", "p", transform=transform)
    predictor, expected = restore_predictor(calibration), get_sets(cp.sets(new, calibration))
    assert predictor.predict_sets(new.select("p").to_numpy()) == expected
    assert [predictor.predict_sets(value) for value in new["p"]] == expected
    with ExpectedError("wrong_binary_shape").assert_raised():
        predictor.predict_sets(new["p"])


@pytest.mark.parametrize("transform", ["softmax", "sigmoid", "normalize"])
def test_stored_transform_is_applied(transform):
    holdout, new = (rows.with_columns(pl.col(ABC) * 7) for rows in (HOLDOUT, NEW))
    calibration = cp.calibrate(holdout, "label", ABC, transform=transform, method="aps")
    predict, expected = restore_predictor(calibration).predict_sets, cp.sets(new, calibration)
    assert_predictions(predict, new.select(ABC).to_numpy(), get_sets(expected))


def test_change_of_precision_loses_no_tied_label():
    holdout = round_to_tenths(HOLDOUT)
    for alpha in (0.1, 0.2, 0.3, 0.4):
        calibration = cp.calibrate(holdout, "label", ABC, alpha=alpha)
        actual = cp.Predictor(calibration).predict_sets(holdout.select(ABC).cast(pl.Float32))
        assert actual == get_sets(cp.sets(holdout, calibration))


@pytest.mark.parametrize("unseen", ["all", "pooled"])
@pytest.mark.parametrize("by", [None, "region"])
@pytest.mark.parametrize("zone", ["date", None, "Europe/Berlin"])
def test_history_applies_the_thresholds_valid_at_each_time(zone, by, unseen):
    stream, new = make_stream(8, 60), NEW.with_columns(day=pl.Series(map(get_day, range(-1, 89))))
    if zone != "date":
        time = pl.col("day").cast(pl.Datetime).dt.replace_time_zone(zone)
        stream, new = stream.with_columns(time), new.with_columns(time - pl.duration(minutes=30))
    history = cp.calibrate(stream, "label", ABC, alpha=0.3, by=by, time="day", window=2)
    assert_predictions(
        restore_predictor(history, unseen=unseen).predict_sets,
        new.select(ABC).to_numpy(),
        get_sets(cp.sets(new, history, unseen=unseen)),
        by and {by: new[by]},
        time=new["day"],
    )


def test_time_is_compared_across_zones_and_spellings():
    start = datetime(2025, 10, 26, 2, 30, fold=1, tzinfo=ZoneInfo("Europe/Berlin"))
    predictor = cp.Predictor(cp.calibrate(HOLDOUT, "label", ABC, time="at", valid_from=start))
    expected = POOLED.predict_sets(ROW)
    assert expected != ABC
    for time in (start, start.astimezone(UTC), start.isoformat(), date(2025, 10, 27)):
        assert predictor.predict_sets(ROW, time=time) == expected
    for time in (start.replace(fold=0, minute=59), start.astimezone(UTC) - timedelta(seconds=1)):
        assert predictor.predict_sets(ROW, time=time) == ABC
    for time, code in [
        (datetime(2025, 11, 1), "time_zone_mismatch"),
        ("yesterday", "invalid_time"),
        (np.datetime64("NaT", "ns"), "invalid_time"),
        (None, "missing_argument"),
    ]:
        with ExpectedError(code).assert_raised():
            predictor.predict_sets(ROW, time=time)


@pytest.mark.parametrize(
    ("stored", "spellings"),
    [
        (pl.Series([7]), [7, 7.0, "7", np.int8(7)]),
        (pl.Series(["7"]), ["7", 7, np.str_("7")]),
        (pl.Series([0.1], dtype=pl.Float32), [0.1, np.float32(0.1)]),
        (pl.Series([float("nan")]), [float("nan")]),
        (pl.Series([True]), [True, "true", 1]),
        (pl.Series([None], dtype=pl.String), [None]),
        (pl.Series([date(2025, 3, 1)]), ["2025-03-01", np.datetime64("2025-03-01")]),
        (pl.Series([datetime(2025, 3, 1, 5)]), [np.datetime64("2025-03-01T05", "ns")]),
    ],
    ids=str,
)
def test_group_is_matched_in_any_equal_type(stored, spellings):
    holdout = HOLDOUT.with_columns(pl.lit(stored).first().alias("key"))
    predictor = cp.Predictor(cp.calibrate(holdout, "label", ABC, by="key"), unseen="error")
    for value in spellings:
        assert predictor.predict_sets(ROW, group={"key": value}) == POOLED.predict_sets(ROW)
    with ExpectedError("wrong_group_type").assert_raised():
        predictor.predict_sets(ROW, group={"key": b"07"})


@pytest.mark.parametrize("side", ["both", "lower", "upper"])
@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize(
    "options", [{"by": "region"}, {"by": "region", "weight": "w"}, {"upper_limit": 500}], ids=str
)
def test_intervals_equal_those_of_the_frame_function(method, side, options):
    holdout, new = (
        make_regression_rows(count, count).with_columns(w=pl.col("prediction") / 50)
        for count in (400, 30)
    )
    new = new.with_columns(region=pl.Series(["north", "south", "east"] * 10))
    inputs = select_options(method, side)
    calibration = cp.calibrate_intervals(holdout, "y", **inputs, **options)
    expected = get_bounds(cp.predict_intervals(new, calibration))
    names = {role: name for role, name in (inputs | options).items() if name in new.columns}
    names.pop("by", None)
    predictor = restore_predictor(calibration)

    def predict_rows(rows):
        group = {"region": new["region"][rows]} if "by" in options else None
        arguments = {role: new[name][rows] for role, name in names.items()}
        return predictor.predict_intervals(**arguments, group=group)

    assert np.array_equal(np.transpose(predict_rows(slice(None))), expected)
    assert [predict_rows(index) for index in range(30)] == list(map(tuple, expected.tolist()))


@pytest.mark.parametrize(
    "risk",
    ["selective_error", "false_discovery_rate", "false_positive_rate", "false_negative_rate"],
)
def test_decisions_equal_those_of_the_frame_function(risk):
    holdout, new = (
        rows.select("region", p="a", y=(pl.col("label") == "a").cast(int))
        for rows in (HOLDOUT, NEW)
    )
    calibration = cp.calibrate_risk(holdout, "y", "p", risk=risk, alpha=0.3, by="region")
    expected = cp.predict_decisions(new, calibration)["decision"].to_list()
    assert set(expected) == {0, 1, None}
    predict = restore_predictor(calibration).predict_decisions
    assert_predictions(predict, new.select("p").to_numpy(), expected, {"region": new["region"]})


def test_label_lists_equal_those_of_the_frame_function():
    names, new = ["p_c", "p_a", "p_b"], make_tagged_rows(40, ABC, seed=1)
    calibration = cp.calibrate_risk(
        make_tagged_rows(900, ABC), "tags", names, prefix="p_", risk="false_negative_rate"
    )
    expected = cp.predict_decisions(new, calibration)["decision"].to_list()
    predict = restore_predictor(calibration).predict_decisions
    assert_predictions(predict, new.select(names).to_numpy(), expected)


def test_threads_share_a_predictor():
    predictor = cp.Predictor(cp.calibrate(HOLDOUT, "label", ABC, method="aps"))
    batches = [make_synthetic_rows(9_000, seed=seed).select(ABC).to_numpy() for seed in range(8)]
    with ThreadPoolExecutor(8) as pool:
        actual = list(pool.map(predictor.predict_sets, batches))
    assert actual == list(map(predictor.predict_sets, batches))


REGRESSION = make_regression_rows(200)
NORMALIZED = cp.Predictor(cp.calibrate_intervals(REGRESSION, "y", **METHODS["normalized"]))
CQR = cp.Predictor(cp.calibrate_intervals(REGRESSION, "y", **METHODS["cqr"]))
WEIGHTED = cp.Predictor(cp.calibrate(HOLDOUT, "label", ABC, weight="weight"))
INVALID_CALLS = [
    ("invalid_probability", lambda: POOLED.predict_sets([0.7, None, 0.3])),
    ("invalid_probability", lambda: POOLED.predict_sets([70, 20, 10])),
    ("invalid_probability", lambda: POOLED.predict_sets([ROW, [1.2, -0.2, 0]])),
    ("invalid_probability_sum", lambda: POOLED.predict_sets([0.7, 0.7, 0.1])),
    ("invalid_probability_sum", lambda: POOLED.predict_sets([ROW, [0.1, 0.1, 0.1]])),
    ("wrong_list_length", lambda: POOLED.predict_sets([0.5, 0.5])),
    ("wrong_list_length", lambda: POOLED.predict_sets([])),
    ("wrong_dimensions", lambda: POOLED.predict_sets([[ROW]])),
    ("non_numeric_argument", lambda: POOLED.predict_sets([ROW, [1.0]])),
    ("non_numeric_argument", lambda: POOLED.predict_sets(["0.7", "0.2", "0.1"])),
    ("wrong_mapping_keys", lambda: POOLED.predict_sets({"a": 1.0})),
    ("wrong_mapping_keys", lambda: POOLED.predict_sets({"a": 1.0, "b": 0, "C": 0})),
    ("unused_argument", lambda: POOLED.predict_sets(ROW, group={"region": "north"})),
    ("unused_argument", lambda: POOLED.predict_sets(ROW, time="2025-03-01")),
    ("unused_argument", lambda: POOLED.predict_sets(ROW, weight=1)),
    ("unused_argument", lambda: POOLED.predict_sets(ROW, u=0.5)),
    ("missing_argument", lambda: WEIGHTED.predict_sets(ROW)),
    ("invalid_argument_value", lambda: WEIGHTED.predict_sets(ROW, weight=-1)),
    ("wrong_argument_length", lambda: WEIGHTED.predict_sets([ROW] * 3, weight=[1, 2])),
    ("missing_group_value", lambda: GROUPED.predict_sets(ROW)),
    ("missing_group_value", lambda: GROUPED.predict_sets(ROW, group="north")),
    ("near_match", lambda: GROUPED.predict_sets(ROW, group={"region": "North "})),
    ("wrong_argument_length", lambda: GROUPED.predict_sets(ROW, group={"region": ["a", "b"]})),
    ("wrong_task", lambda: POOLED.predict_intervals(1.0)),
    ("wrong_task", lambda: POOLED.predict_decisions(ROW)),
    ("wrong_task", lambda: CQR.predict_sets(ROW)),
    ("missing_argument", lambda: NORMALIZED.predict_intervals(1.0)),
    ("unused_argument", lambda: CQR.predict_intervals(1.0, lower=0, upper=2)),
    ("invalid_argument_value", lambda: NORMALIZED.predict_intervals(1.0, scale=0)),
    ("invalid_argument_value", lambda: NORMALIZED.predict_intervals([1, None], scale=1)),
    ("non_numeric_argument", lambda: NORMALIZED.predict_intervals([1, [2]], scale=1)),
    ("swapped_bounds", lambda: CQR.predict_intervals(lower=[2] * 20, upper=[1] * 20)),
    (
        "predictor_needs_alpha",
        lambda: cp.Predictor(cp.calibrate(HOLDOUT, "label", ABC, alpha=[0.1, 0.2])),
    ),
    ("class_mismatch", lambda: cp.Predictor(cp.calibrate(HOLDOUT, "label", ABC), classes=[*"abd"])),
]


@pytest.mark.parametrize(("code", "call"), INVALID_CALLS)
def test_invalid_input_is_an_error(code, call, snapshot):
    with ExpectedError(code).assert_raised() as raised:
        call()
    assert str(raised.value) == snapshot


def test_unseen_group_can_be_an_error():
    predictor = cp.Predictor(cp.calibrate(HOLDOUT, "label", ABC, by="region"), unseen="error")
    with ExpectedError("unseen_group", group="region='east'").assert_raised():
        predictor.predict_sets(ROW, group={"region": "east"})
