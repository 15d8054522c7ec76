"""The risk macros give the tables and decisions of Polars."""

from datetime import date

import duckdb
import numpy as np
import polars as pl
import pytest
from engines import POLARS, SQL
from expected_errors import ExpectedError
from polars.testing import assert_frame_equal

import cp_frames as cp
from cp_frames.integrations.duckdb import install

pytestmark = pytest.mark.filterwarnings("ignore:No threshold controls the risk")

CLASSES = ["c", "a", "b"]


def make_rows(row_count, seed):
    """Labels of each kind, in groups whose sizes range from one row to hundreds."""
    generator = np.random.default_rng(seed)
    counts = generator.multinomial(20, generator.dirichlet([0.25] * 3, row_count))
    labels = generator.multinomial(1, counts / 20).argmax(axis=1)
    p, scores = generator.beta(0.3, 0.3, row_count), generator.uniform(size=(row_count, 3))
    has_tag = generator.uniform(size=scores.shape) < scores
    return pl.DataFrame(
        {
            **dict(zip(CLASSES, counts.T / 20, strict=True)),
            "label": np.array(CLASSES)[labels],
            "p": p,
            "q": 1 - p,
            "is_fraud": generator.uniform(size=row_count) < p,
            "scores": pl.Series(scores).arr.to_list(),
            "tags": [np.array(CLASSES)[mask].tolist() for mask in has_tag],
            "region": generator.geometric(0.2, row_count),
        }
    ).with_columns(
        pl.col("region").replace(2, None),
        answer=pl.when("is_fraud").then(pl.lit("p")).otherwise(pl.lit("q")),
        day=date(2025, 3, 1) + pl.duration(days=pl.int_range(row_count) % 20),
    )


ROWS, NEW_ROWS = make_rows(3000, seed=0), make_rows(300, seed=1)
SELECTIVE, BINARY = {"label": "label", "probs": CLASSES}, {"label": "is_fraud", "probs": "p"}
RECALL = {"risk": "false_negative_rate"}
TAGS = {"label": "tags", "probs": "scores", "classes": CLASSES} | RECALL
GRID = {"by": "region", "alpha": [0.02, 0.1, 0.25, 0.5]}


def assert_decisions_equal(rows, calibration, **options):
    multi_label = calibration["cp_settings"][0]["multi_label"]
    assert_frame_equal(
        SQL.predict_decisions(rows, calibration, multi_label=multi_label, **options),
        POLARS.predict_decisions(rows, calibration, **options),
    )


def assert_engines_agree(rows, new_rows, options):
    expected = POLARS.calibrate_risk(rows, **options)
    assert_frame_equal(SQL.calibrate_risk(rows, **options), expected, check_exact=True)
    assert expected["threshold"].is_finite().any()
    assert_decisions_equal(new_rows, expected)


@pytest.mark.parametrize(
    "options",
    [
        SELECTIVE,
        SELECTIVE | GRID,
        BINARY | GRID | {"delta": 0.5},
        BINARY | GRID | {"risk": "false_discovery_rate"},
        BINARY | GRID | {"risk": "false_positive_rate", "positive": False},
        BINARY | GRID | RECALL | {"delta": None, "unit": "day"},
        {"label": "answer", "probs": ["q", "p"]} | RECALL,
        TAGS | GRID,
        TAGS | GRID | {"delta": None},
    ],
    ids=str,
)
def test_table_and_decisions_equal_polars(options):
    assert_engines_agree(ROWS, NEW_ROWS, options)


def test_columns_may_have_the_names_of_options():
    rows = ROWS.select(risk="p", positive="is_fraud", key="region", level=1, settings=2, name=3)
    assert_engines_agree(rows, rows, {"label": "positive", "probs": "risk", "by": "key"} | RECALL)


def test_large_calibration_equals_polars():
    generator = np.random.default_rng(2)
    p = generator.uniform(size=100_000)
    rows = pl.DataFrame({"p": p, "is_fraud": generator.uniform(size=len(p)) < p})
    assert_engines_agree(
        rows, rows, BINARY | {"risk": "false_discovery_rate", "alpha": [0.01, 0.3]}
    )


def test_struct_probabilities_and_enum_labels_equal_polars():
    rows = ROWS.select("answer", model=pl.struct("q", "p"))
    options = {"label": "answer", "probs": "model", "risk": "false_positive_rate"}
    actual = SQL.calibrate_risk(rows.cast({"answer": pl.Enum(["p", "q"])}), **options)
    assert_frame_equal(actual, POLARS.calibrate_risk(rows, **options), check_exact=True)


def test_yeast_equals_polars(shared_data):
    rows = pl.read_parquet(shared_data / "yeast_scored.parquet")
    options = {"label": "labels", "probs": rows.drop("labels").columns} | RECALL
    assert_engines_agree(rows.head(1000), rows.slice(1000), options)


def test_tied_scores_keep_their_decision_in_another_precision():
    calibration = cp.calibrate_risk(ROWS, **SELECTIVE, alpha=[0.05, 0.1, 0.15])
    assert_decisions_equal(NEW_ROWS.cast(dict.fromkeys(CLASSES, pl.Float32)), calibration)


def test_dated_calibrations_equal_polars():
    def build_history(engine):
        return pl.concat(
            engine.calibrate_risk(rows, **BINARY, **RECALL, time="day", valid_from=valid_from)
            for rows, valid_from in ((ROWS.head(200), "2025-03-05"), (ROWS, "2025-03-12"))
        )

    history = build_history(POLARS)
    assert_frame_equal(build_history(SQL), history, check_exact=True)
    assert_decisions_equal(NEW_ROWS, history, name="action")


@pytest.mark.parametrize(
    ("arguments", "options"),
    [
        ("'is_fraud', 'p'", BINARY),
        (f"'tags', 'scores', risk := 'false_negative_rate', classes := {CLASSES}", TAGS),
    ],
    ids=["selective", "lists"],
)
def test_table_does_not_depend_on_settings(arguments, options):
    with duckdb.connect() as connection:
        install(connection)
        connection.register("rows", ROWS.to_arrow())
        connection.execute("""SET default_order = 'desc'; SET default_null_order = 'nulls_first';
            SET integer_division = true; SET ieee_floating_point_ops = false""")
        query = f"FROM cp_calibrate_risk('rows', {arguments}, group_by := 'region')"
        actual = connection.sql(query).pl()
    assert_frame_equal(actual, cp.calibrate_risk(ROWS, **options, by="region"), check_exact=True)


def replace_last_value(column, value):
    last_row = ROWS.tail(1).with_columns(pl.Series(column, [value], ROWS.schema[column]))
    return pl.concat([ROWS.head(50), last_row])


@pytest.mark.parametrize(
    ("rows", "options", "code", "pattern"),
    [
        (ROWS, SELECTIVE | RECALL, "risk_needs_two_classes", "got 3.*per_class"),
        (ROWS, SELECTIVE | {"delta": None}, "risk_needs_delta", "selective_error"),
        (ROWS, SELECTIVE | {"risk": "recall"}, "invalid_choice", "'recall'"),
        (ROWS, SELECTIVE | {"alpha": {"a": 0.1}}, "alpha_for_each_class", "for each class"),
        (ROWS, SELECTIVE | {"positive": "a"}, "unused_positive", "Omit it"),
        (ROWS, SELECTIVE | {"by": "label"}, "label_selects_threshold", "'label'"),
        (ROWS, BINARY | RECALL | {"positive": "yes"}, "unknown_positive", "'yes'"),
        (ROWS, TAGS | {"risk": "selective_error"}, "label_lists_unsupported", "'tags'"),
        (ROWS.clear(), SELECTIVE, "empty_calibration_data", "is empty"),
        (replace_last_value("label", "d"), SELECTIVE, "unknown_label", "holds 'd'"),
        (replace_last_value("is_fraud", None), BINARY | RECALL, "null_label", "holds null"),
        (replace_last_value("p", 1.5), BINARY, "invalid_probability", "holds 1.5"),
        (replace_last_value("tags", ["a", "d"]), TAGS, "unknown_label", "holds 'd'"),
        (replace_last_value("tags", None), TAGS, "null_label", "holds null"),
        (replace_last_value("tags", ["a", "a"]), TAGS, "repeated_true_label", "twice"),
        (replace_last_value("scores", [0, 2, 1]), TAGS, "invalid_probability", "holds 2.0"),
    ],
)
def test_calibration_errors_have_the_codes_of_polars(rows, options, code, pattern):
    for engine in (POLARS, SQL):
        with ExpectedError(code, pattern).assert_raised(engine):
            engine.calibrate_risk(rows, **options)


def test_prediction_errors_have_the_codes_of_polars():
    calibration = cp.calibrate_risk(ROWS, **BINARY, **RECALL)
    cases = [
        (replace_last_value("p", np.nan), calibration, "invalid_probability", "NaN"),
        (ROWS, cp.calibrate(ROWS, **BINARY), "wrong_task", "cp_calibrate_risk"),
        (ROWS, calibration.with_columns(for_class=None), "corrupt_table", "positive class"),
    ]
    for rows, stored, code, pattern in cases:
        for engine in (POLARS, SQL):
            with ExpectedError(code, pattern).assert_raised(engine):
                engine.predict_decisions(rows, stored)


def test_label_lists_need_multi_label():
    with ExpectedError("multi_label_mismatch", "multi_label := true").assert_raised(SQL):
        SQL.predict_decisions(NEW_ROWS, cp.calibrate_risk(ROWS, **TAGS))
