"""Calibration tables are portable between engines and releases, and corrupt ones are rejected."""

import math
import re
from pathlib import Path

import polars as pl
import pytest
from engines import POLARS, SQL, format_sql_literal
from expected_errors import ExpectedError, assert_input_error, both_engines
from polars.testing import assert_series_equal
from samples import ABC, get_sets, make_synthetic_rows, make_table

import cp_frames as cp

DATA = Path(__file__).parents[1] / "data"
ROWS = make_synthetic_rows(200).with_columns(region=pl.when(pl.col("id") > 3).then("region"))

pytestmark = pytest.mark.filterwarnings("ignore:Too few calibration rows")


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"method": "raps", "per_class": True, "id": "id", "seed": 3},
        {"method": "aps", "weight": "weight"},
    ],
    ids=str,
)
def test_either_engine_reads_the_others_parquet(tmp_path, options):
    options = options | {"by": "region"}
    draws = {"include_last_label": "randomized", "id": "id"} if "method" in options else {}
    calibration = POLARS.calibrate(ROWS, "label", ABC, **options)
    expected = get_sets(POLARS.sets(ROWS, calibration, **draws))
    assert math.inf in calibration["threshold"]

    calibration.write_parquet(tmp_path / "polars.parquet")
    assert pl.read_parquet(tmp_path / "polars.parquet").equals(calibration)
    sql_options = {"probs": ABC, "group_by": ["region"], "weight": options.get("weight")}
    scored = SQL.call(
        "cp_sets", ROWS, calibration=str(tmp_path / "polars.parquet"), **sql_options, **draws
    )
    assert get_sets(scored) == expected

    options["group_by"] = [options.pop("by")]
    arguments = ", ".join(
        f"{name} := {format_sql_literal(value)}" for name, value in options.items()
    )
    SQL.connection.execute(
        f"COPY (FROM cp_calibrate('rows', 'label', {ABC}, {arguments})) "
        f"TO {format_sql_literal(str(tmp_path / 'sql.parquet'))}"
    )
    from_sql = pl.read_parquet(tmp_path / "sql.parquet")
    assert from_sql.schema == calibration.schema
    assert from_sql.drop("cp_design_effect").rows() == calibration.drop("cp_design_effect").rows()
    assert_series_equal(from_sql["cp_design_effect"], calibration["cp_design_effect"], rel_tol=1e-9)
    assert get_sets(cp.sets(ROWS, pl.scan_parquet(tmp_path / "sql.parquet"), **draws)) == expected


@pytest.mark.parametrize("dtype", [pl.Enum(["c", "b", "a"]), pl.Categorical], ids=str)
def test_polars_reads_sql_calibration_through_arrow(dtype):
    rows = ROWS.cast({"label": dtype, "region": pl.Enum(["south", "north"])})
    calibration = [
        variant.calibrate(rows, "label", ABC, by="region", per_class=True)
        for variant in (POLARS, SQL)
    ]
    assert get_sets(cp.sets(rows, calibration[0])) == get_sets(cp.sets(rows, calibration[1]))


def test_either_engine_reads_the_others_scores():
    calibration = [
        variant.calibration_scores(ROWS, "label", ABC, by="region") for variant in (POLARS, SQL)
    ]
    assert calibration[0].equals(calibration[1])
    assert SQL.p_values(ROWS, calibration[0]).rows() == POLARS.p_values(ROWS, calibration[1]).rows()


@pytest.mark.parametrize("version", [1, 2])
def test_every_format_gives_its_stored_sets(engine, version):
    """Each file was written by the release of its format. Never write them again: add new ones."""
    calibration = pl.read_parquet(DATA / f"calibration_format_{version}.parquet")
    expected = pl.read_parquet(DATA / f"sets_format_{version}.parquet")
    new = expected.drop("prediction_set_0.1", "prediction_set_0.3")
    assert set(calibration["cp_format"]) == {version}
    scored = engine.sets(new, calibration, include_last_label="randomized", id="id")
    assert scored.equals(expected)
    options = {"unit": "patient"} if version > 1 else {}
    assert cp.holds(engine.check(scored, calibration, **options))


@pytest.mark.parametrize("version", [1, 2])
def test_every_format_gives_its_stored_p_values(engine, version):
    scores = pl.read_parquet(DATA / f"scores_format_{version}.parquet")
    expected = pl.read_parquet(DATA / f"p_values_format_{version}.parquet")
    new = expected.drop("p_values", "confidence", "credibility")
    assert set(scores["cp_format"]) == {version}
    actual = engine.p_values(new, scores, smoothed=True, include_last_label="randomized", id="id")
    # SQL gives the p-values as a map, and Polars as a Struct.
    assert actual.columns == expected.columns
    assert actual.rows() == expected.rows()


def test_current_format_is_the_stored_one():
    for name, function in (("calibration", cp.calibrate), ("scores", cp.calibration_scores)):
        stored = pl.read_parquet(DATA / f"{name}_format_2.parquet")
        assert function(ROWS, "label", ABC, by="region").schema == stored.schema


def test_format_2_schema_equals_literal_schema():
    """Renaming a runtime field must not change a stored table."""
    texts, integers = pl.List(pl.String), pl.List(pl.Int64)
    settings_fields = {
        "method": pl.String,
        "per_class": pl.String,
        "group_by": texts,
        "label": pl.String,
        "classes": texts,
        "layout": pl.String,
        "probs_column": pl.String,
        "probs_names": texts,
        "probs_positions": integers,
        "prefix": pl.String,
        "penalty": pl.Float64,
        "k_reg": pl.Int64,
        "ties": pl.String,
        "seed": pl.Int64,
        "delta": pl.Float64,
        "weight": pl.String,
        "weight_max": pl.Float64,
        "table_rows": pl.Int64,
        "precision": pl.String,
        "unit": pl.String,
        "design_effect": pl.Float64,
        "fingerprints": pl.List(pl.Float64),
        "task": pl.String,
        "time": pl.String,
        "every": pl.String,
        "window": pl.Int64,
        "learning_rate": pl.Float64,
        "label_time": pl.String,
        "prediction": pl.String,
        "lower": pl.String,
        "upper": pl.String,
        "scale": pl.String,
        "side": pl.String,
        "lower_limit": pl.Float64,
        "upper_limit": pl.Float64,
        "multi_label": pl.Boolean,
        "grouping_sets": pl.List(texts),
        "transform": pl.String,
        "input_positions": integers,
    }
    key_columns = {"region": pl.String, "for_class": pl.String}
    format_columns = {"cp_format": pl.Int32, "cp_settings": pl.Struct(settings_fields)}
    threshold_columns = {
        "alpha": pl.Float64,
        "n_cal": pl.Int64,
        "threshold": pl.Float64,
        "cp_rank": pl.Int64,
        "cp_rows_needed": pl.Int64,
        "cp_pooled": pl.Float64,
        "cp_cluster": pl.Int64,
        "cp_n_effective": pl.Float64,
        "cp_steps": pl.List(pl.Struct({"max_units": pl.Int64, "threshold": pl.Float64})),
        "cp_design_effect": pl.Float64,
        "cp_adapted_alpha": pl.Float64,
        "cp_drift": pl.List(
            pl.Struct({"cut": pl.Float64, "n_below": pl.Int64, "n_rows": pl.Int64})
        ),
    }
    for function, columns in [
        (cp.calibrate, threshold_columns),
        (cp.calibration_scores, {"cp_score": pl.Float64}),
    ]:
        actual = function(ROWS, "label", ABC, by="region")
        assert actual.schema == pl.Schema(key_columns | columns | format_columns)
        assert set(actual["cp_format"]) == {2}


VALID = pl.DataFrame(
    POLARS.calibrate(
        ROWS.drop_nulls("region"), "label", ABC, by="region", per_class=True, alpha=[0.1, 0.2]
    )
)
IS_LAST_ROW = pl.int_range(pl.len()) == pl.len() - 1


def replace_last_value(name, value):
    return VALID.with_columns(pl.when(IS_LAST_ROW).then(pl.lit(value)).otherwise(name).alias(name))


def replace_settings(**fields):
    changed = pl.col("cp_settings").struct.with_fields(**fields)
    return VALID.with_columns(pl.when(pl.col("cp_settings").is_not_null()).then(changed))


OTHER_METHOD = POLARS.calibrate(
    ROWS.drop_nulls("region"), "label", ABC, by="region", per_class=True, alpha=0.3, method="aps"
)
CORRUPT_TABLES = {
    "no calibration": (
        ROWS,
        ExpectedError("wrong_table_kind", "no calibration", kind="calibration"),
    ),
    "missing column": (
        VALID.drop("threshold"),
        ExpectedError("wrong_table_kind", "threshold", missing=["threshold"]),
    ),
    "empty": (VALID.clear(), ExpectedError("empty_stored_table", "empty", kind="calibration")),
    "missing last row": (
        VALID.head(-1),
        ExpectedError("corrupt_table", "truncated", cause=re.compile("truncated")),
    ),
    "missing first row": (
        VALID.tail(-1),
        ExpectedError("corrupt_table", "truncated|added rows", cause=re.compile("truncated")),
    ),
    "missing group": (
        VALID.filter(region="north"),
        ExpectedError("corrupt_table", "truncated", cause=re.compile("truncated")),
    ),
    "stacked": (
        pl.concat([VALID, VALID]),
        ExpectedError("corrupt_table", "duplicate", cause=re.compile("duplicate")),
    ),
    "repeated row": (
        pl.concat([VALID, VALID.tail(1)]),
        ExpectedError("corrupt_table", "duplicate", cause=re.compile("duplicate")),
    ),
    "overwritten row": (
        replace_last_value("for_class", "b"),
        ExpectedError("corrupt_table", "duplicate", cause=re.compile("duplicate")),
    ),
    "other class": (
        replace_last_value("for_class", "z"),
        ExpectedError("corrupt_table", "classes", cause=re.compile("classes")),
    ),
    "other group": (
        replace_last_value("region", "west"),
        ExpectedError("corrupt_table", "corrupt", cause=re.compile("duplicate")),
    ),
    "null threshold": (
        replace_last_value("threshold", None),
        ExpectedError("corrupt_table", "threshold", cause=re.compile("threshold")),
    ),
    "nan threshold": (
        replace_last_value("threshold", math.nan),
        ExpectedError("corrupt_table", "threshold", cause=re.compile("threshold")),
    ),
    "rounded thresholds": (
        VALID.cast({"threshold": pl.Float32}),
        ExpectedError("corrupt_table", "threshold", cause=re.compile("threshold")),
    ),
    "null pooled threshold": (
        replace_last_value("cp_pooled", None),
        ExpectedError("corrupt_table", "cp_pooled", cause=re.compile("cp_pooled")),
    ),
    "null n_cal": (
        replace_last_value("n_cal", None),
        ExpectedError("corrupt_table", "n_cal", cause=re.compile("n_cal")),
    ),
    "newer format": (
        VALID.with_columns(cp_format=3),
        ExpectedError("newer_format", "format 3", version=3),
    ),
    "missing design effect": (
        VALID.drop("cp_design_effect"),
        ExpectedError("corrupt_table", "cp_design_effect", cause=re.compile("cp_design_effect")),
    ),
    "missing precision": (
        replace_settings(precision=pl.lit(None, pl.String)),
        ExpectedError("corrupt_table", "corrupt", cause=re.compile("precision")),
    ),
    "newer method": (
        replace_settings(method=pl.lit("future")),
        ExpectedError("unknown_stored_method", "'future'", method="future"),
    ),
    "mixed methods": (
        pl.concat([VALID, OTHER_METHOD]),
        ExpectedError(
            "corrupt_table", "different models or options", cause=re.compile("different models")
        ),
    ),
    "settings as text": (
        VALID.with_columns(pl.col("cp_settings").struct.json_encode()),
        ExpectedError("corrupt_table", "corrupt.*settings", cause=re.compile("cp_settings")),
    ),
}


@both_engines
@pytest.mark.parametrize("case", CORRUPT_TABLES)
def test_sets_rejects_corrupt_calibration(engine, case, snapshot):
    corrupt, expected = CORRUPT_TABLES[case]
    sql_options = {"probs": ABC, "by": "region"} if engine is SQL else {}
    message = assert_input_error(
        engine, lambda variant: variant.sets(ROWS, corrupt, alpha=0.1, **sql_options), expected
    )
    assert message == snapshot


@both_engines
@pytest.mark.parametrize("case", ["empty", "missing group", "stacked", "newer format"])
def test_check_rejects_corrupt_calibration(engine, case):
    corrupt, expected = CORRUPT_TABLES[case]
    scored = POLARS.sets(ROWS, VALID, alpha=0.1)
    assert_input_error(
        engine, lambda variant: variant.check(scored, corrupt, alpha=0.1, by="region"), expected
    )


@both_engines
def test_weighted_calibration_without_steps_is_corrupt(engine):
    valid = POLARS.calibrate(ROWS, "label", ABC, weight="weight")
    corrupt = valid.with_columns(valid["cp_steps"].clear(1))
    assert_input_error(
        engine,
        lambda variant: variant.sets(ROWS, corrupt),
        ExpectedError("corrupt_table", "corrupt.*cp_steps", cause=re.compile("cp_steps")),
    )


def test_reordered_extended_or_alpha_filtered_calibration_is_valid(engine):
    changed = VALID.filter(alpha=0.2).reverse().with_columns(note=pl.lit("kept"))
    changed = changed.select(reversed(changed.columns))
    assert get_sets(engine.sets(ROWS, changed)) == get_sets(POLARS.sets(ROWS, VALID, alpha=0.2))


@both_engines
def test_calibration_and_score_tables_are_not_interchangeable(engine):
    scores, new = POLARS.calibration_scores(ROWS, "label", ABC), make_table((0.2, 0.3, 0.5))
    calibration = POLARS.calibrate(ROWS, "label", ABC)
    assert_input_error(
        engine,
        lambda variant: variant.sets(new, scores),
        ExpectedError("wrong_table_kind", "no calibration", kind="calibration"),
    )
    assert_input_error(
        engine,
        lambda variant: variant.p_values(new, calibration),
        ExpectedError("wrong_table_kind", "no table of calibration scores", missing=["cp_score"]),
    )
    assert_input_error(
        engine,
        lambda variant: variant.p_values(new, scores.head(-1)),
        ExpectedError("corrupt_table", "corrupt", cause=re.compile("199 rows of 200")),
    )


@pytest.mark.parametrize("group_by", [None, ["region", "label"], ["label"]], ids=str)
def test_sql_rejects_groups_other_than_the_calibrations(group_by):
    with ExpectedError("group_by_mismatch", "region").assert_raised(SQL):
        SQL.call("cp_sets", ROWS, VALID, probs=ABC, alpha=0.1, group_by=group_by)
