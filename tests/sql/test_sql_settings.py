"""Every public macro gives the same result under any DuckDB setting, or names the setting."""

import re

import duckdb
import polars as pl
import pytest
from engines import format_sql_literal
from polars.testing import assert_frame_equal
from samples import make_synthetic_rows

from cp_frames.integrations.duckdb import install, script

# Independent settings share a run, because binding all the macros takes seconds.
SETTINGS = {
    "descending": {
        "default_order": "desc",
        "integer_division": True,
        "preserve_identifier_case": "lowercase",
        "scalar_subquery_error_on_multiple_rows": False,
        "threads": 1,
        "disable_timestamptz_casts": True,
    },
    "nulls_first": {
        "default_null_order": "nulls_first",
        "ieee_floating_point_ops": False,
        "preserve_identifier_case": "uppercase",
        "default_collation": "binary",
    },
    "descending_nulls_first": {
        "default_order": "desc",
        "default_null_order": "nulls_first",
        "preserve_insertion_order": False,
        "TimeZone": "America/Havana",
    },
}

# Byte order differs from alphabetical order in the classes and in the groups.
CLASSES = ["B", "a", "c"]
GROUPS = pl.Series(["north", "South", None, "North"])
ROWS = make_synthetic_rows(400, CLASSES).with_columns(
    region=GROUPS.gather([index % 4 for index in range(400)]),
    patient=pl.col("id") // 5,
    day=pl.date(2025, 3, 1) + pl.duration(days=pl.col("id") // 100),
)
GROUPED = f"{CLASSES}, group_by := 'region'"
OVERLAPPING = "'a', grouping_sets := [['region'], ['day', 'region']]"
REPORT = "'scored', 'grouped', label := 'label', group_by := 'region'"
QUERIES = {
    "grouped": f"FROM cp_calibrate('rows', 'label', {GROUPED}, per_class := true, delta := 0.3)",
    "tuned": f"""FROM cp_calibrate(
        'rows', 'label', {CLASSES}, method := 'raps', alpha := [0.3, 0.1], unit := 'patient')""",
    "weighted": f"FROM cp_calibrate('rows', 'label', {GROUPED}, weight := 'weight')",
    "ranked": f"FROM cp_calibrate('rows', 'label', {CLASSES}, method := 'top_k', ties := 'break')",
    "scores": f"FROM cp_calibration_scores('rows', 'label', {GROUPED}, per_class := true)",
    "scored": f"FROM cp_sets('rows', 'grouped', {GROUPED}) ORDER BY id ASC",
    "masks": f"""FROM cp_sets('rows', 'tuned', {CLASSES}, alpha := [0.1, 0.3], output := 'mask',
        include_last_label := 'randomized', id := 'id') ORDER BY id ASC""",
    "weighted_sets": f"""FROM cp_sets('rows', 'weighted', {GROUPED}, weight := 'weight')
        ORDER BY id ASC""",
    "ranked_sets": f"FROM cp_sets('rows', 'ranked', {CLASSES}) ORDER BY id ASC",
    "row_scores": f"FROM cp_scores('rows', 'label', {CLASSES}, method := 'saps') ORDER BY id ASC",
    "p_values": f"""FROM cp_p_values('rows', 'scores', {GROUPED}, smoothed := true, u := 'u')
        ORDER BY id ASC""",
    "rolling": f"""FROM cp_calibrate('rows', 'label', {GROUPED}, "time" := 'day', "window" := 2,
        learning_rate := 0, label_time := 'day')""",
    "dated_sets": f"""FROM cp_sets('rows', 'rolling', {GROUPED}, "time" := 'day')
        ORDER BY id ASC""",
    "overlapping": f"FROM cp_calibrate_intervals('rows', 'u', {OVERLAPPING}, method := 'signed')",
    "intervals": f"FROM cp_predict_intervals('rows', 'overlapping', {OVERLAPPING}) ORDER BY id ASC",
    "risk": f"FROM cp_calibrate_risk('rows', 'label', {GROUPED}, alpha := 0.4)",
    "decisions": f"FROM cp_predict_decisions('rows', 'risk', {GROUPED}) ORDER BY id ASC",
    "joined": "FROM cp_join_labels('rows', 'labels', 'id', label := 'truth') ORDER BY id ASC",
    "wide": "FROM cp_from_long('long_rows')",
    "scalars": """SELECT cp_calibration_size(0.1, delta := 0.05, tolerance := 0.02) AS "size",
        cp_calibration_size(0.1, delta := 0.05) AS "minimum_size",
        cp_score([0.2, 0.5, 0.3], 3, method := 'aps') AS "score",
        cp_regression_score(3, 1) AS "residual", cp_interval_covers(2, 1, 3) AS "is_within",
        cp_covers(['a'], 'A') AS "is_covered", cp_quantile(u) AS "quantile",
        cp_version() AS "version",
        cp_quantile(u, 0.3, delta := 0.1) AS "confident_quantile" FROM rows""",
    "coverage": f"FROM cp_coverage({REPORT}, per_class := true)",
    "checked": f"FROM cp_check({REPORT})",
    "monitored": f"""FROM cp_monitor_coverage({REPORT}, "time" := 'day')""",
    "drift": """FROM cp_detect_drift('rows', 'grouped', group_by := 'region', "time" := 'day')""",
    "asserted": f"FROM cp_assert_coverage({REPORT})",
}


@pytest.fixture
def connection():
    with create_connection() as connection:
        yield connection


def create_connection():
    connection = duckdb.connect()
    install(connection)
    connection.register("rows", ROWS.to_arrow())
    connection.register("labels", ROWS.select("id", truth="label").head(300).to_arrow())
    long_rows = ROWS.unpivot(CLASSES, index="id", variable_name="class", value_name="probability")
    connection.register("long_rows", long_rows.to_arrow())
    return connection


def register_result(connection, name, result):
    # The gate rejects the calibration rows, which it recognizes by their probabilities.
    connection.register(name, (result.drop(CLASSES) if name == "scored" else result).to_arrow())


def run_queries(connection):
    """Return each query's result. Later queries read earlier results as tables."""
    results = {}
    for name, query in QUERIES.items():
        results[name] = connection.sql(query).pl()
        register_result(connection, name, results[name])
    return results


@pytest.fixture(scope="module")
def default_results():
    with create_connection() as connection:
        return run_queries(connection)


@pytest.mark.parametrize("settings", SETTINGS.values(), ids=SETTINGS)
def test_results_do_not_depend_on_settings(connection, default_results, settings):
    for name, value in settings.items():
        connection.execute(f"SET {name} = {format_sql_literal(value)}")
    for name, result in run_queries(connection).items():
        # The last bit of the monitor's floating-point sums depends on the order of summation.
        is_exact = name != "monitored"
        assert_frame_equal(
            result, default_results[name], check_exact=is_exact, rel_tol=1e-12, abs_tol=1e-12
        )


@pytest.mark.parametrize("name", [name for name in QUERIES if name != "scalars"])
def test_table_macros_reject_a_default_collation(connection, default_results, name):
    for table_name, result in default_results.items():
        register_result(connection, table_name, result)
    connection.execute("SET default_collation = 'nocase'")
    with pytest.raises(duckdb.Error, match=r"default_collation is 'nocase'.*RESET"):
        connection.execute(f"SELECT count(*) FROM ({QUERIES[name]})")


@pytest.mark.parametrize("collation", ["nocase", "de"])
def test_scalar_macros_ignore_a_default_collation(connection, default_results, collation):
    connection.execute(f"SET default_collation = '{collation}'")
    assert_frame_equal(connection.sql(QUERIES["scalars"]).pl(), default_results["scalars"])


def test_queries_call_every_public_macro():
    public_macros = set(re.findall(r"CREATE OR REPLACE MACRO (cp_\w+)", script()))
    assert set(re.findall(r"\b(cp_\w+)\(", " ".join(QUERIES.values()))) == public_macros


@pytest.mark.parametrize("every", ["hour", "day"])
@pytest.mark.parametrize("time_type", ["TIMESTAMP", "TIMESTAMPTZ"])
def test_periods_do_not_need_timestamptz_casts(connection, time_type, every):
    connection.execute(f"""
        SET TimeZone = 'America/Havana';
        CREATE TABLE timed AS SELECT 'a' AS label, ['a'] AS prediction_set,
            make_timestamptz(1762041600000000 + id * 1800000000)::{time_type} AS created_at
        FROM range(60) AS ids(id)
    """)
    query = f"FROM cp_coverage('timed', label := 'label', time := 'created_at', every := '{every}')"
    expected = connection.sql(query).pl()
    connection.execute("SET disable_timestamptz_casts = true")
    assert_frame_equal(connection.sql(query).pl(), expected)


def test_calibration_size_with_descending_default_order(connection):
    connection.execute("SET default_order = 'desc'")
    query = "SELECT cp_calibration_size(0.1, delta := 0.05, tolerance := 0.02)"
    assert connection.sql(query).fetchall() == [(650,)]
