"""The interval macros give the tables and bounds of Polars, to the bit."""

import json
from datetime import date, timedelta

import duckdb
import numpy as np
import polars as pl
import pytest
from engines import POLARS, SQL
from expected_errors import ExpectedError
from polars.testing import assert_frame_equal

import cp_frames as cp
from cp_frames.integrations.duckdb import install

pytestmark = pytest.mark.filterwarnings("ignore:Too few calibration rows")


def make_rows(row_count, seed):
    generator = np.random.default_rng(seed)
    prediction, scale = generator.uniform(20, 80, row_count), generator.uniform(1, 3, row_count)
    index = pl.int_range(row_count)
    return pl.DataFrame(
        {
            "price": (prediction + scale * generator.normal(size=row_count)).round(2),
            "guess": prediction.round(2),
            "spread": scale,
            "low": prediction - scale + generator.normal(size=row_count),
            "high": prediction + scale,
            "importance": generator.exponential(size=row_count),
        }
    ).with_columns(
        region=pl.lit(pl.Series(["north", "South", None])).gather(index % 3),
        customer=index // 4,
        day=date(2025, 3, 1) + pl.duration(days=index * 7 % 20),
    )


ROWS = make_rows(400, seed=0).with_columns(
    pl.when(pl.col("customer") == 7).then(pl.lit("small")).otherwise("region").alias("region")
)
NEW_ROWS = pl.concat([make_rows(60, seed=1), ROWS.head(40).with_columns(region=pl.lit("unseen"))])
POINT, QUANTILES = {"prediction": "guess"}, {"lower": "low", "upper": "high"}
SIGNED = POINT | {"method": "signed"}
CALIBRATION = cp.calibrate_intervals(ROWS, "price", "guess")


def assert_tables_equal(actual, expected):
    """Exactly, except for design effects, which the engines sum in different orders."""

    def split_effects(table):
        overall = pl.col("cp_settings").struct.field("design_effect")
        rest = table.drop("cp_design_effect").with_columns(
            pl.col("cp_settings").struct.with_fields(design_effect=0)
        )
        return rest, table.select("cp_design_effect", overall)

    (actual, actual_effects), (expected, expected_effects) = map(split_effects, (actual, expected))
    assert_frame_equal(actual, expected, check_exact=True)
    assert_frame_equal(actual_effects, expected_effects, rel_tol=1e-9)


def assert_intervals_equal(rows, calibration, **options):
    assert_frame_equal(
        SQL.predict_intervals(rows, calibration, **options),
        POLARS.predict_intervals(rows, calibration, **options),
        check_exact=True,
    )


def assert_engines_agree(rows, new_rows, options, **prediction_options):
    expected = POLARS.calibrate_intervals(rows, "price", **options)
    assert_tables_equal(SQL.calibrate_intervals(rows, "price", **options), expected)
    assert_intervals_equal(new_rows, expected, **prediction_options)


@pytest.mark.parametrize(
    ("options", "prediction_options"),
    [
        (POINT, {}),
        (POINT | {"scale": "spread", "by": "region", "delta": 0.2}, {"unseen": "pooled"}),
        (QUANTILES | {"alpha": [0.8, 0.1], "lower_limit": 12, "upper_limit": 88.1}, {"name": "q"}),
        ({"upper": "high", "side": "upper", "lower_limit": 0, "by": "region"}, {}),
        (SIGNED | {"side": "lower", "unit": "customer"}, {}),
        (SIGNED | {"by": "region", "alpha": [0.3, 0.1], "unit": "customer"}, {"unseen": "pooled"}),
        (POINT | {"grouping_sets": [["region"], ["day"]], "alpha": 0.3}, {}),
        (
            SIGNED | {"grouping_sets": [["day"], ["region"]], "alpha": [0.3, 0.6]},
            {"unseen": "pooled"},
        ),
        (SIGNED | {"by": "region", "weight": "importance"}, {}),
        (POINT | {"weight": "importance", "alpha": [0.05, 0.2]}, {"alpha": 0.2}),
    ],
    ids=str,
)
def test_table_and_bounds_equal_polars(options, prediction_options):
    assert_engines_agree(ROWS, NEW_ROWS, options, **prediction_options)


@pytest.mark.parametrize("dtype", [pl.Int32, pl.Float32, pl.Decimal(10, 2)], ids=str)
def test_other_numeric_types_equal_polars(dtype):
    rows = ROWS.with_columns(pl.col("price", "guess").cast(dtype))
    assert_engines_agree(rows, rows, POINT)


def test_columns_may_have_the_names_of_options_and_outputs():
    names = {"low": "upper", "high": "lower", "region": "key", "importance": "interval_lower"}
    rows = ROWS.rename(names).with_columns(side=1, scale=2, settings=3, name=4, threshold=5)
    calibration = cp.calibrate_intervals(rows, "price", lower="upper", upper="lower", by="key")
    assert_tables_equal(
        SQL.calibrate_intervals(rows, "price", lower="upper", upper="lower", by="key"), calibration
    )
    assert_frame_equal(
        SQL.predict_intervals(rows, calibration),
        POLARS.predict_intervals(rows, calibration),
        check_exact=True,
        check_column_order=False,
    )


def test_no_new_rows_give_no_intervals():
    assert_intervals_equal(ROWS.clear(), CALIBRATION)


def test_model_outputs_are_validated_when_no_bound_is_selected():
    SQL.predict_intervals(ROWS, CALIBRATION)
    with pytest.raises(duckdb.Error, match="invalid_regression_value"):
        SQL.connection.execute("""
            WITH unscored AS (SELECT if(customer = 5, NULL, guess) AS guess FROM rows)
            SELECT count(*) FROM cp_predict_intervals('unscored', 'stored', 'guess')
        """).fetchall()


def test_unlabelled_rows_are_left_out_before_validation():
    unlabelled = ROWS.head(2).with_columns(
        price=pl.Series([None, np.nan]), guess=pl.lit(None, pl.Float64)
    )
    actual = SQL.calibrate_intervals(pl.concat([unlabelled, ROWS]), "price", "guess")
    assert_tables_equal(actual, CALIBRATION)


def test_dated_calibrations_equal_polars():
    def build_history(engine):
        return pl.concat(
            engine.calibrate_intervals(
                rows, "price", **SIGNED, by="region", time="day", valid_from=date(2025, 3, day)
            )
            for rows, day in ((ROWS.head(200), 5), (ROWS.tail(200).drop_nulls(), 12))
        )

    history = build_history(POLARS)
    assert_tables_equal(build_history(SQL), history)
    assert_intervals_equal(NEW_ROWS, history, unseen="pooled")


@pytest.mark.parametrize("options", [QUANTILES, SIGNED | {"by": "region"}], ids=str)
def test_rolling_history_and_its_extension_equal_polars(options):
    options = options | {"time": "day", "every": "day", "window": 6, "learning_rate": 0}
    rows = ROWS.with_columns(pl.when(pl.col("customer") % 9 > 0).then("price"))
    expected = POLARS.calibrate_intervals(rows, "price", alpha=0.4, **options)
    previous = SQL.calibrate_intervals(
        rows.filter(pl.col("day") < date(2025, 3, 12)), "price", alpha=0.4, **options
    )
    actual = SQL.calibrate_intervals(rows, "price", alpha=0.4, previous=previous, **options)
    assert_tables_equal(actual, expected)


def test_adapted_history_with_infinite_thresholds_equals_polars():
    history = cp.calibrate_intervals(
        ROWS, "price", "guess", alpha=0.5, time="day", every="day", window=3, learning_rate=5
    )
    assert {-np.inf, np.inf} <= set(history["threshold"])
    assert_intervals_equal(NEW_ROWS.with_columns(pl.col("day") + timedelta(days=1)), history)


def test_rows_keep_their_order():
    rows = make_rows(300_000, seed=2).with_columns(region=pl.col("customer") * 37 % 200)
    calibration = cp.calibrate_intervals(
        rows.filter(pl.col("region") < 150), "price", "guess", by="region"
    )
    assert_intervals_equal(rows, calibration)


def test_diamonds(shared_data):
    rows = pl.read_parquet(shared_data / "diamonds_scored.parquet")
    holdout, test = (rows.filter(split=name) for name in ("calibration", "test"))
    cases = json.loads((shared_data / "diamonds_expected.json").read_text())
    assert len(cases) == 8
    for case in cases:
        calibration = SQL.calibrate_intervals(holdout, "price", **case["arguments"])
        intervals = SQL.predict_intervals(test, calibration)
        covered_count, mean_width = intervals.select(
            cp.interval_covers("price").sum(),
            width=(pl.col("interval_upper") - pl.col("interval_lower")).clip(0).mean(),
        ).row(0)
        assert (covered_count, round(mean_width, 2)) == (case["covered"], case["mean_width"])


def test_scalar_macros_equal_polars():
    special = [None, np.nan, np.inf, -np.inf, 0.0, -1.0]
    rows = pl.concat(
        [
            ROWS.head(20),
            *(
                ROWS.head(len(special)).with_columns(pl.Series(name, special))
                for name in ("price", "guess", "spread", "low", "high")
            ),
        ]
    )
    expected = rows.select(
        absolute=cp.regression_score("price", "guess"),
        normalized=cp.regression_score("price", "guess", scale="spread", side="lower"),
        cqr=cp.regression_score("price", lower="low", upper="high"),
        one_sided=cp.regression_score("price", upper="high", side="upper"),
        covers=cp.interval_covers("price", "low", "high"),
    )
    query = """SELECT cp_regression_score(price, guess) AS absolute,
        cp_regression_score(price, guess, scale := spread, side := 'lower') AS normalized,
        cp_regression_score(price, lower := low, upper := high) AS cqr,
        cp_regression_score(price, upper := high, side := 'upper') AS one_sided,
        cp_interval_covers(price, low, high) AS covers FROM special_rows"""
    actual = SQL.connection.from_arrow(rows.to_arrow()).query("special_rows", query).pl()
    assert_frame_equal(actual, expected, check_exact=True)


def test_score_rejects_columns_of_no_method():
    with pytest.raises(duckdb.Error, match="interval_columns"):
        SQL.connection.execute("SELECT cp_regression_score(1, 2, lower := 3)")


def test_results_do_not_depend_on_settings():
    calibrate = """FROM cp_calibrate_intervals(
        'rows', 'PRICE', 'Guess', method := 'signed', group_by := 'region')"""
    predict = "FROM cp_predict_intervals('rows', 'stored', 'guess', group_by := 'region')"
    expected = cp.calibrate_intervals(ROWS, "price", **SIGNED, by="region")
    with duckdb.connect() as connection:
        install(connection)
        connection.register("rows", ROWS.to_arrow())
        connection.register("stored", expected.to_arrow())
        connection.execute("""SET default_order = 'desc'; SET default_null_order = 'nulls_first';
            SET integer_division = true; SET ieee_floating_point_ops = false""")
        assert_tables_equal(connection.sql(calibrate).pl(), expected)
        actual = connection.sql(predict).pl()
    assert_frame_equal(actual, cp.predict_intervals(ROWS, expected), check_exact=True)


def replace_last_value(column, value):
    return ROWS.with_columns(ROWS[column].clone().scatter(ROWS.height - 1, value))


@pytest.mark.parametrize(
    ("rows", "options", "code", "pattern"),
    [
        (
            replace_last_value("guess", None),
            POINT,
            "invalid_regression_value",
            "'guess' holds null",
        ),
        (replace_last_value("high", np.inf), QUANTILES, "invalid_regression_value", "holds inf"),
        (
            replace_last_value("spread", 0),
            POINT | {"scale": "spread"},
            "invalid_regression_value",
            "'spread' holds 0.0.*above 0",
        ),
        (replace_last_value("price", np.inf), POINT, "invalid_target", "'price' holds inf"),
        (ROWS, POINT | {"upper_limit": 50}, "invalid_target", "upper_limit := 50"),
        (ROWS.cast({"price": pl.String}), POINT, "non_numeric_column", "'price' has type VARCHAR"),
        (ROWS.cast({"guess": pl.String}), POINT, "non_numeric_column", "'guess' has type VARCHAR"),
        (ROWS, {"lower": "high", "upper": "low"}, "swapped_bounds", "'high' is above column 'low'"),
        (ROWS.with_columns(price=np.nan), POINT, "empty_calibration_data", "is empty"),
        (ROWS, POINT | {"method": "cqr"}, "interval_columns", "method := 'cqr'"),
        (ROWS, POINT | {"side": "left"}, "invalid_choice", "side := 'left'"),
        (ROWS, POINT | {"lower_limit": 2, "upper_limit": 1}, "invalid_limits", "lower_limit := 2"),
        (ROWS, POINT | {"weight": "importance", "delta": 0.1}, "weight_with_delta", "delta"),
        (ROWS, {"prediction": "price"}, "label_as_input", "'price'"),
    ],
)
def test_calibration_errors_have_the_codes_of_polars(rows, options, code, pattern):
    for engine in (POLARS, SQL):
        with ExpectedError(code, pattern).assert_raised(engine):
            engine.calibrate_intervals(rows, "price", **options)


@pytest.mark.parametrize(
    ("rows", "calibration", "options", "code", "pattern"),
    [
        (replace_last_value("guess", np.nan), CALIBRATION, {}, "invalid_regression_value", "nan"),
        (ROWS, CALIBRATION, {"scale": "spread"}, "interval_columns", "prediction := 'guess'"),
        (ROWS, CALIBRATION, {"alpha": 0.2}, "alpha_not_calibrated", "no alpha 0.2"),
        (
            ROWS.rename({"guess": "interval_lower"}),
            CALIBRATION,
            {"prediction": "interval_lower"},
            "input_overwritten",
            "'interval_lower'",
        ),
        (
            ROWS,
            cp.calibrate_intervals(ROWS, "price", **QUANTILES),
            {"lower": "high", "upper": "low"},
            "swapped_bounds",
            "of 400 rows",
        ),
        (
            ROWS,
            cp.calibrate(ROWS.select(label=pl.col("customer") % 2, p=0.5), "label", "p"),
            POINT,
            "wrong_task",
            "cp_sets",
        ),
    ],
)
def test_prediction_errors_have_the_codes_of_polars(rows, calibration, options, code, pattern):
    for engine in (POLARS, SQL):
        with ExpectedError(code, pattern).assert_raised(engine):
            engine.predict_intervals(rows, calibration, **options)
