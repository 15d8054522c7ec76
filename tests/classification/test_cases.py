"""Small worked cases. Most are mistakes that conformal libraries are known to have made."""

import math
import os
import re
import subprocess
import sys

import numpy as np
import polars as pl
import pytest
from engines import POLARS
from expected_errors import ExpectedError
from samples import (
    ABC,
    NINE,
    get_sets,
    make_holdout_rows,
    make_scored_rows,
    make_synthetic_rows,
    make_table,
)
from scipy import stats

AB = ["a", "b"]


def make_two_class_rows(*rows):
    return make_table(*rows, columns=[*AB, "label"])


def test_scores_match_worked_example(engine):
    lac = engine.scores(NINE, "label", ABC)["score"]
    aps = engine.scores(NINE.with_columns(u=1.0), "label", ABC, method="aps", u="u")["score"]
    assert lac.to_list() == pytest.approx([0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9], abs=1e-14)
    assert aps.to_list() == pytest.approx([0.9, 0.8, 0.7, 0.6, 0.5, 0.4, 0.85, 0.95, 1], abs=1e-14)


def test_rank_is_not_off_by_one_and_sets_may_be_empty(engine):
    calibration = engine.calibrate(NINE, "label", ABC, alpha=0.5)
    new = make_table((0.45, 0.52, 0.03), (0.4, 0.35, 0.25))
    assert calibration["threshold"].item() == 0.5
    assert get_sets(engine.sets(new, calibration)) == [["b"], []]
    assert get_sets(engine.sets(new, calibration, non_empty=True)) == [["b"], ["a"]]


def test_rank_is_not_computed_in_floating_point(engine):
    rows = pl.DataFrame({"p": 1 - np.arange(1, 150) / 256}).with_columns(label=1)
    calibration = engine.calibrate(rows, "label", "p", alpha=0.18)
    assert calibration.select("cp_rank", "threshold").row(0) == (123, 123 / 256)


@pytest.mark.filterwarnings("ignore:Too few calibration rows")
def test_too_few_rows_give_every_label(engine):
    calibration = engine.calibrate(NINE.head(8), "label", ABC, alpha=0.1)
    assert calibration.select("threshold", "cp_rows_needed").row(0) == (math.inf, 9)
    assert get_sets(engine.sets(make_table((1.0, 0.0, 0.0)), calibration)) == [ABC]


def test_minimum_row_count_gives_finite_threshold(engine):
    calibration = engine.calibrate(NINE, "label", ABC, alpha=0.1)
    assert calibration.select("threshold", "cp_rows_needed").row(0) == (0.9, None)
    assert get_sets(engine.sets(make_table((0.8, 0.15, 0.05)), calibration)) == [AB]


FOUR = make_two_class_rows((0.9, 0.1, "a"), (0.2, 0.8, "b"), (0.7, 0.3, "a"), (0.65, 0.35, "b"))


def test_two_classes_match_worked_example(engine):
    calibration = engine.calibrate(FOUR, "label", AB, alpha=0.2)
    new = make_table((0.6, 0.4), (0.8, 0.2), columns=AB)
    assert calibration["threshold"].item() == 0.65
    assert get_sets(engine.sets(new, calibration)) == [AB, ["a"]]


@pytest.mark.parametrize("method", ["aps", "raps", "saps", "margin", "top_k", "naive"])
def test_every_method_accepts_two_classes(engine, method):
    calibration = engine.calibrate(
        make_synthetic_rows(60, AB), "label", AB, alpha=0.4, method=method
    )
    assert get_sets(engine.sets(make_table((0.0, 1.0), columns=AB), calibration))[0][-1] == "b"


def test_each_label_is_compared_with_its_class_threshold(engine):
    rows = make_two_class_rows(
        *[(p, 1 - p, "a") for p in (0.9, 0.8, 0.7)], *[(1 - p, p, "b") for p in (0.5, 0.4, 0.3)]
    )
    new = make_table((0.6, 0.4), columns=AB)
    per_class = engine.calibrate(rows, "label", AB, alpha=0.25, per_class=True)
    assert per_class["threshold"].to_list() == [1 - 0.7, 1 - 0.3]
    assert get_sets(engine.sets(new, per_class)) == [["b"]]
    assert get_sets(engine.sets(new, engine.calibrate(rows, "label", AB, alpha=0.25))) == [AB]


def calibrate_aps(engine, alpha):
    return engine.calibrate(
        NINE.with_columns(u=1.0), "label", ABC, method="aps", u="u", alpha=alpha
    )


def test_one_hot_row_gets_singleton_set(engine):
    calibration = calibrate_aps(engine, 0.3)
    assert calibration["threshold"].item() == pytest.approx(0.9, abs=1e-14)
    assert get_sets(engine.sets(make_table((1.0, 0.0, 0.0)), calibration)) == [["a"]]


def test_randomized_sets_are_no_larger_than_the_default(engine):
    calibration = calibrate_aps(engine, 0.4)
    new = make_table(*[(0.5, 0.3, 0.2, u) for u in (0.0, 0.1, 0.5, 1.0)], columns=[*ABC, "u"])
    randomized = engine.sets(new, calibration, include_last_label="randomized", u="u")
    assert calibration["threshold"].item() == pytest.approx(0.85, abs=1e-14)
    assert get_sets(randomized) == [ABC, ABC, AB, AB]
    assert get_sets(engine.sets(new, calibration)) == [ABC] * 4


def test_draw_is_independent_of_batch_order_and_engine(engine):
    rows, options = make_synthetic_rows(300), {"include_last_label": "randomized", "id": "id"}
    calibration = POLARS.calibrate(rows, "label", ABC, method="aps", id="id", seed=7, alpha=0.3)
    expected = get_sets(POLARS.sets(rows, calibration, **options))
    assert expected != get_sets(POLARS.sets(rows, calibration))
    assert get_sets(engine.sets(rows.reverse(), calibration, **options)) == expected[::-1]
    assert get_sets(engine.sets(rows[17], calibration, **options)) == [expected[17]]
    reordered = engine.calibrate(
        rows.reverse(), "label", ABC, method="aps", id="id", seed=7, alpha=0.3
    )
    assert reordered.equals(calibration)


def test_threads_do_not_change_draws_or_order(tmp_path):
    make_synthetic_rows(150_000).write_parquet(tmp_path / "rows.parquet", row_group_size=10_000)
    script = """
import duckdb, polars as pl, sys
import cp_frames as cp
from cp_frames.integrations.duckdb import install
threads, rows = sys.argv[1], pl.scan_parquet("rows.parquet")
cal = cp.calibrate(rows, "label", ["a", "b", "c"], method="aps", by="region").collect()
scored = cp.sets(rows, cal, include_last_label="randomized", id="id")
scored.sink_parquet(f"polars{threads}.parquet")
connection = duckdb.connect(config={"threads": threads})
install(connection)
shared = "probs := ['a', 'b', 'c'], group_by := ['region']"
connection.execute(f'''
    CREATE TABLE cal AS FROM cp_calibrate('rows.parquet', 'label', method := 'aps', {shared});
    COPY (FROM cp_sets('rows.parquet', 'cal', include_last_label := 'randomized', id := 'id',
        {shared})) TO 'sql{threads}.parquet'
''')
"""
    for threads in ("1", "4"):
        environment = os.environ | {"POLARS_MAX_THREADS": threads}
        subprocess.run(
            [sys.executable, "-c", script, threads], cwd=tmp_path, env=environment, check=True
        )
    expected = pl.read_parquet(tmp_path / "polars1.parquet")
    for name in ("polars4", "sql1", "sql4"):
        assert pl.read_parquet(tmp_path / f"{name}.parquet").equals(expected), name


@pytest.mark.parametrize("options", [{"method": "aps"}, {"method": "top_k", "ties": "break"}])
def test_column_order_does_not_matter(engine, options):
    rows = pl.concat([NINE, make_table((0.4, 0.2, 0.4, "c"), columns=NINE.columns)])
    expected = POLARS.calibrate(rows, "label", ABC, alpha=0.5, **options)
    reordered = rows.select("c", "a", "b", "label")
    assert engine.calibrate(reordered, "label", ABC, alpha=0.5, **options).equals(expected)
    positions = pl.col("cp_settings").struct.with_fields(input_positions=pl.lit([1, 2, 0]))
    actual = engine.calibrate(rows, "label", ["c", "a", "b"], alpha=0.5, **options)
    assert actual.equals(expected.with_columns(positions))
    assert get_sets(engine.sets(reordered, expected)) == get_sets(POLARS.sets(rows, expected))


@pytest.mark.parametrize(("ties", "size"), [("keep", 5), ("break", 3)])
def test_top_k_keeps_or_breaks_ties_at_rank_k(engine, ties, size):
    classes = list("abcdef")
    rows = make_table(*[(0.3, 0.25, 0.2, 0.15, 0.1, 0.0, "c")] * 9, columns=[*classes, "label"])
    calibration = engine.calibrate(rows, "label", classes, method="top_k", ties=ties)
    new = make_table((0.8, 0.17, 0.01, 0.01, 0.01, 0.0), columns=classes)
    assert get_sets(engine.sets(new, calibration)) == [classes[:size]]


def test_rounded_probabilities_are_accepted(engine):
    rows = make_table(*[(0.333, 0.333, 0.333, "a")] * 9, columns=NINE.columns)
    assert get_sets(engine.sets(rows[0], engine.calibrate(rows, "label", ABC))) == [ABC]


def add_rounding_errors(probabilities):
    return probabilities.replace({0.0: -1e-9, 1.0: 1.00001})


@pytest.mark.parametrize("method", ["lac", "aps", "margin"])
@pytest.mark.parametrize(
    "layout", [{"probs": ABC}, {"probs": "p", "classes": ABC}, {"probs": "b"}], ids=str
)
def test_rounding_errors_count_as_0_and_1(engine, method, layout):
    one_hot = make_table((1.0, 0.0, 0.0, "a"), (0.0, 1.0, 0.0, "b"), columns=NINE.columns)
    exact = pl.concat([NINE, *[one_hot] * 9, one_hot.with_columns(pl.col("label").reverse())])
    if layout["probs"] == "b":
        exact = exact.with_columns(pl.col("label") == "b")
    exact, rounded = (
        rows.with_columns(p=pl.concat_list(ABC))
        for rows in (exact, exact.with_columns(add_rounding_errors(pl.col(ABC))))
    )
    options = {"method": method, "alpha": 0.5, **layout}
    expected = POLARS.calibrate(exact, "label", **options)
    assert engine.calibrate(rounded, "label", **options).equals(expected)
    assert get_sets(engine.sets(rounded, expected)) == get_sets(POLARS.sets(exact, expected))


@pytest.mark.parametrize(
    ("row", "value", "cause"),
    [
        ((2.5, -1.0, 0.3), "2.5", "logits"),
        ((90.0, 6.0, 4.0), "90", "percentages"),
        ((math.nan, 0.5, 0.5), "(?i:nan)", "no prediction"),
        ((None, 0.5, 0.5), "(?i:null)", "no prediction"),
    ],
)
def test_invalid_probability_error_names_likely_cause(engine, row, value, cause):
    rows = make_table((*row, "a"), columns=NINE.schema)
    with ExpectedError(
        "invalid_probability",
        f"'a'.*{value}.*{cause}",
        location="Column 'a'",
        value=re.compile(value),
        cause=re.compile(cause),
    ).assert_raised(engine):
        engine.calibrate(rows, "label", ABC)
    with ExpectedError(
        "invalid_probability",
        f"'a'.*{value}.*{cause}",
        location="Column 'a'",
        value=re.compile(value),
        cause=re.compile(cause),
    ).assert_raised(engine):
        engine.sets(rows, POLARS.calibrate(NINE, "label", ABC))


def test_p_values_agree_with_sets(engine):
    new = make_table((0.95, 0.05, 0.0), (0.15, 0.85, 0.0), (0.05, 0.95, 0.0))
    actual = engine.p_values(new, engine.calibration_scores(NINE, "label", ABC))
    assert [row["a"] for row in actual["p_values"]] == [1.0, 0.2, 0.1]
    sets = get_sets(engine.sets(new, engine.calibrate(NINE, "label", ABC, alpha=0.2)))
    assert ["a" in labels for labels in sets] == [True, False, False]


def test_smoothed_p_value_matches_worked_example(engine):
    rows = make_two_class_rows(*[(p, 1 - p, "a") for p in (0.8, 0.6, 0.6, 0.2)])
    scores = engine.calibration_scores(rows, "label", AB)
    new = make_table((0.6, 0.4, 0.5), columns=[*AB, "u"])
    assert engine.p_values(new, scores, smoothed=True, u="u")["p_values"][0]["a"] == 0.5
    assert engine.p_values(new, scores)["p_values"][0]["a"] == 0.8


def test_p_values_need_no_rows_by_scores_array(engine):
    """Such an array would have 2·10^10 entries here."""
    rows, new = make_synthetic_rows(99_999, AB), make_synthetic_rows(100_000, AB, seed=1)
    scores = engine.calibration_scores(rows, "label", AB)
    ordered = np.sort(scores["cp_score"].to_numpy())
    expected = (100_000 - ordered.searchsorted(1 - new["a"].to_numpy())) / 100_000
    actual = engine.p_values(new, scores)["p_values"]
    if isinstance(actual.dtype, pl.Struct):
        actual = actual.struct["a"]
    else:
        actual = [row["a"] for row in actual.to_list()]
    assert np.array_equal(actual, expected)


@pytest.mark.parametrize(
    ("covered", "p_value", "status"), [(87, 0.2573, "within_noise"), (75, 0.0023, "fail")]
)
def test_gate_matches_worked_example(engine, covered, p_value, status):
    calibration = POLARS.calibrate(make_holdout_rows({"north": 99}), "label", AB)
    report = engine.check(make_scored_rows({"north": (covered, 100)}), calibration)
    assert (round(report["p_value"].item(), 4), report["status"].item()) == (p_value, status)
    assert report["p_value"].item() == pytest.approx(
        stats.betabinom.cdf(covered, 100, 90, 10), 1e-9
    )
