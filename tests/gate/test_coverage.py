"""The coverage report."""

import datetime

import polars as pl
import pytest
from engines import POLARS
from expected_errors import ExpectedError, assert_input_error, both_engines
from samples import ABC, NINE, make_scored_rows, make_synthetic_rows
from scipy import stats

SCORED = pl.DataFrame(
    [
        ("north", "a", ["a"]),
        ("north", "b", ["a", "b", "c"]),
        ("north", "c", []),
        ("north", "a", ["b", "c"]),
        ("north", None, ["a"]),
        (None, "a", None),
        (None, "z", ["a", "b", "c"]),
        ("east", None, ["a"]),
    ],
    schema=["region", "label", "prediction_set"],
    orient="row",
)
CALIBRATION = POLARS.calibrate(NINE, "label", ABC)


def test_report_columns_match_worked_example(engine):
    report = engine.coverage(SCORED, CALIBRATION, by="region")
    assert report.drop("coverage_low", "coverage_high").to_dict(as_series=False) == {
        "region": ["east", "north", None],
        "for_class": [None, None, None],
        "alpha": [0.1, 0.1, 0.1],
        "n_rows": [0, 4, 2],
        "covered": [0, 2, 0],
        "coverage": [None, 0.5, 0.0],
        "mean_size": [None, 1.5, 1.5],
        "share_empty": [None, 0.25, 0.5],
        "share_single": [None, 0.25, 0.0],
        "share_full": [None, 0.25, 0.5],
        "n_unlabelled": [1, 1, 0],
        "n_uncalibrated": [0, 0, 0],
        "design_effect": [None] * 3,
    }


def test_interval_is_wilsons(engine):
    counts = {"a": (0, 10), "b": (87, 100), "c": (5, 5)}
    report = engine.coverage(make_scored_rows(counts), label="label", by="region")
    for actual, (covered, rows) in zip(
        report.select("coverage_low", "coverage_high").rows(), counts.values(), strict=True
    ):
        expected = stats.binomtest(covered, rows).proportion_ci(method="wilson")
        assert actual == pytest.approx(tuple(expected), abs=1e-12)


def test_per_class_loses_no_row(engine):
    report = engine.coverage(SCORED, CALIBRATION, per_class=True)
    assert report.select("for_class", "n_rows", "covered", "n_unlabelled").rows() == [
        ("a", 3, 1, 0),
        ("b", 1, 1, 0),
        ("c", 1, 0, 0),
        ("z", 1, 0, 0),
        (None, 0, 0, 2),
    ]


def test_groups_and_classes_default_to_the_calibrations(engine):
    rows = make_synthetic_rows(300)
    calibration = POLARS.calibrate(rows, "label", ABC, by="region", per_class=True)
    scored = POLARS.sets(rows, calibration)
    report = engine.coverage(scored, calibration)
    expected = calibration.select("region", "for_class", "n_cal", "cp_rank")
    assert report.select("region", "for_class", "n_rows", "covered").rows() == expected.rows()
    pooled = engine.coverage(scored, calibration, by=[], per_class=False)
    assert pooled.select("n_rows", "covered").rows() == [(300, calibration["cp_rank"].sum())]


@pytest.mark.parametrize("output", ["list", "mask"])
def test_report_has_row_for_each_alpha(engine, output):
    rows = make_synthetic_rows(99)
    calibration = POLARS.calibrate(rows, "label", ABC, alpha=[0.1, 0.25])
    report = engine.coverage(POLARS.sets(rows, calibration, output=output), calibration)
    assert report.select("alpha", "covered").rows() == [(0.1, 90), (0.25, 75)]


@pytest.mark.parametrize(
    ("every", "starts", "rows"),
    [
        ("week", [(2023, 12, 25), (2024, 1, 1), (2024, 4, 1)], [1, 2, 1]),
        ("1q", [(2023, 10, 1), (2024, 1, 1), (2024, 4, 1)], [1, 2, 1]),
        ("year", [(2023, 1, 1), (2024, 1, 1)], [1, 3]),
    ],
)
def test_report_groups_rows_by_period(engine, every, starts, rows):
    days = [(2024, 1, 7), (2023, 12, 31), (2024, 1, 1), (2024, 4, 2)]
    dates = pl.Series([*(datetime.date(*day) for day in days), None])
    scored = make_scored_rows({"north": (5, 5)}).with_columns(day=dates)
    report = engine.coverage(scored, label="label", time="day", every=every)
    assert report["day"].to_list() == [*(datetime.date(*day) for day in starts), None]
    assert report["n_rows"].to_list() == [*rows, 1]


def test_null_in_a_set_covers_nothing(engine):
    scored = pl.DataFrame({"label": ["a", None], "prediction_set": [["b", None], ["b", None]]})
    assert engine.coverage(scored, label="label").select("n_rows", "covered").row(0) == (1, 0)


def make_set_column(values, dtype):
    return pl.DataFrame({"label": [1], "prediction_set": pl.Series([values], dtype=dtype)})


INVALID_SET_COLUMNS = {
    "text": (
        SCORED.with_columns(prediction_set=pl.lit("['a']")),
        ExpectedError("invalid_set_type", "lists of labels", name="prediction_set"),
    ),
    "one label": (
        make_set_column(1, pl.Int64),
        ExpectedError("invalid_set_type", "lists of labels", name="prediction_set"),
    ),
    "array of flags": (
        make_set_column([True, False], pl.Array(pl.Boolean, 2)),
        ExpectedError("boolean_mask_sets", "mask", name="prediction_set"),
    ),
    "list of flags": (
        make_set_column([True, False], pl.List(pl.Boolean)),
        ExpectedError("boolean_mask_sets", "mask", name="prediction_set"),
    ),
    "list of 0 and 1": (
        make_set_column([1, 0, 0], pl.List(pl.Int64)),
        ExpectedError("repeated_set_member", "mask", members=[1, 0, 0]),
    ),
}


@both_engines
@pytest.mark.parametrize("case", INVALID_SET_COLUMNS)
def test_coverage_rejects_invalid_set_column(engine, case, snapshot):
    scored, expected = INVALID_SET_COLUMNS[case]
    assert (
        assert_input_error(
            engine, lambda variant: variant.coverage(scored, label="label"), expected
        )
        == snapshot
    )
