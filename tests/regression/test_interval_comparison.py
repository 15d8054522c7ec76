import math

import polars as pl
import pytest
from expected_errors import ExpectedError
from interval_samples import make_regression_rows

import cp_frames as cp

ROWS = make_regression_rows(1500)
COLUMNS = {"prediction": "prediction", "scale": "scale", "lower": "low", "upper": "high"}


def test_compare_ranks_methods_by_width():
    table = cp.compare(ROWS, "y", **COLUMNS)
    assert table["name"].to_list()[:2] == ["normalized", "cqr"]
    assert set(table["name"][2:]) == {"absolute", "signed"}
    assert table["recommended"].to_list() == [True, False, False, False]
    assert table["mean_width"].is_sorted()
    assert table["coverage"].to_list() == pytest.approx([0.9] * 4, abs=0.02)
    absolute = table.row(by_predicate=pl.col("name") == "absolute", named=True)
    assert [band["n_rows"] for band in absolute["coverage_by_size"]] == [299, 300, 300, 300, 301]
    assert absolute["worst_size"] == absolute["coverage_by_size"][-1]["size"]
    assert absolute["worst_size_coverage"] < 0.8 < table["worst_size_coverage"][0]


def test_recommendation_matches_compare_and_calibrates():
    options = {"prediction": "prediction", "scale": "scale", "by": "region", "alpha": 0.2}
    choice, table = ROWS.cp.recommend("y", **options), ROWS.lazy().cp.compare("y", **options)
    assert choice.options == {"method": "normalized", **options, "by": ["region"]}
    assert (choice.guarantee, cp.calibrate_intervals(ROWS, "y", **choice.options).height) == (
        "per group",
        2,
    )
    table = table.collect()
    assert table.select("name", "reason").row(0) == ("normalized, by group", choice.reason)
    assert table.filter(name="absolute")["worst_group"].item() == "region='north'"


def test_need_restricts_the_candidates():
    assert cp.recommend(ROWS, "y", **COLUMNS, need="fixed_size").method == "absolute"


def test_small_group_does_not_hide_the_narrowest_method():
    rows = ROWS.with_columns(region=pl.when(pl.int_range(pl.len()) >= 3).then("region"))
    table = cp.compare(rows, "y", **COLUMNS, by="region", methods=["absolute", "normalized"])
    best = table.row(0, named=True)
    assert (best["name"], best["mean_width"]) == ("normalized, by group", math.inf)
    assert best["fraction_infinite"] == 3 / 1500


def test_unlabelled_rows_are_ignored():
    unlabelled = ROWS.head(40).with_columns(y=math.nan)
    tables = [
        cp.compare(rows, "y", lower="low", upper="high", splits=2)
        for rows in (ROWS, pl.concat([unlabelled, ROWS]))
    ]
    assert tables[0].equals(tables[1])


@pytest.mark.parametrize(
    ("options", "code"),
    [
        ({}, "nothing_to_compare"),
        ({"probs": "low", "prediction": "prediction"}, "option_of_another_task"),
        ({"prediction": "prediction", "prefix": "p_"}, "option_of_another_task"),
        ({"prediction": "prediction", "lower": "low"}, "interval_columns"),
        ({"scale": "scale"}, "interval_columns"),
        ({"prediction": "prediction", "methods": "cqr"}, "interval_columns"),
        ({"prediction": "prediction", "methods": "lac"}, "invalid_choice"),
        ({"prediction": "prediction", "need": "per_class"}, "invalid_choice"),
        ({"prediction": "prediction", "need": "adaptive"}, "need_without_method"),
        ({"prediction": "prediction", "lower": "high", "upper": "low"}, "swapped_bounds"),
        ({"prediction": "y"}, "label_as_input"),
    ],
    ids=str,
)
def test_invalid_comparison_is_rejected(options, code):
    with ExpectedError(code).assert_raised():
        cp.compare(ROWS, "y", **options)
