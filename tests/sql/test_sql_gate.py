"""SQL-specific behaviour of the report and gate. The shared tests compare the two engines."""

import re

import duckdb
import numpy as np
import polars as pl
import pytest
from polars.testing import assert_frame_equal
from scipy import stats

import cp_frames as cp
from cp_frames._gate.counts import sample_rows
from cp_frames.integrations.duckdb import install

TABLES = """
CREATE OR REPLACE MACRO generate_rows(first_id, last_id) AS TABLE
SELECT id, ['north', 'south'][id % 2 + 1] AS region, (id % 3)::INTEGER AS age,
    DATE '2026-01-01' + (id % 59)::INTEGER AS day, (id * 0.6180339887::DOUBLE) % 1 AS cat,
    1 - cat AS dog, if((id * 0.4142135623::DOUBLE) % 1 < cat, 'cat', 'dog') AS label
FROM range(first_id, last_id) AS ids(id);
CREATE TABLE holdout AS FROM generate_rows(0, 2000);
CREATE TABLE fresh AS FROM generate_rows(2000, 5000);
CREATE TABLE cal AS FROM cp_calibrate('holdout', 'label', ['cat', 'dog'], group_by := ['region']);
CREATE TABLE scored AS FROM cp_sets('fresh', 'cal', ['cat', 'dog'], group_by := ['region']);
CREATE TABLE drifted AS
SELECT * REPLACE (if(region = 'south' AND id % 5 = 0, 'dog', label) AS label) FROM scored
ORDER BY id;
CREATE TABLE empty AS FROM scored LIMIT 0;
CREATE TABLE sparse AS SELECT * REPLACE (if(id % 6 = 0, label, 'NA') AS label) FROM scored;
CREATE TABLE dependent AS SELECT * REPLACE (if(age = 0, 'fox', label) AS label) FROM scored;
"""
BY_REGION = "'cal', group_by := ['region']"


@pytest.fixture(scope="module")
def database():
    connection = duckdb.connect()
    install(connection)
    connection.execute(TABLES)
    return connection


@pytest.fixture
def cursor(database):
    """A connection whose temporary tables end with the test."""
    return database.cursor()


def get_error_message(cursor, query):
    with pytest.raises(duckdb.Error) as exc_info:
        cursor.sql(query).fetchall()
    return str(exc_info.value)


def test_passing_assertion_returns_the_rows_unchanged(cursor):
    cursor.execute("CREATE TEMP TABLE many AS SELECT scored.*, n FROM scored, range(100) AS t(n)")
    asserted = cursor.sql("FROM cp_assert_coverage('many', label := 'label', alpha := 0.2)").pl()
    assert_frame_equal(asserted, cursor.sql("FROM many").pl())


@pytest.mark.parametrize("table", ["drifted", "empty"])
@pytest.mark.parametrize(
    "query",
    [
        "FROM {}",
        "SELECT count(*) FROM {}",
        "SELECT max(id) FROM {}",
        "SELECT 1 FROM {} LIMIT 1",
        "SELECT id FROM {} WHERE region = 'north'",
        "SELECT count(*) FROM {} WHERE id < 0",
        "SELECT count(*) FROM {} WHERE id IS NULL",
        "SELECT EXISTS (FROM {})",
        "FROM {} ORDER BY id LIMIT 3",
        "FROM holdout JOIN {} USING (id)",
        "FROM holdout SEMI JOIN {} USING (region)",
    ],
)
def test_a_failing_assertion_cannot_be_optimised_away(cursor, table, query):
    asserted = f"cp_assert_coverage('{table}', {BY_REGION})"
    expected = {"drifted": "Coverage fails in", "empty": "Coverage is unverified in"}[table]
    assert expected in get_error_message(cursor, query.format(asserted))


def test_a_failing_assertion_leaves_the_earlier_table(cursor):
    cursor.execute("CREATE TEMP TABLE published AS SELECT 1 AS kept")
    with pytest.raises(duckdb.InvalidInputException):
        cursor.execute(
            "CREATE OR REPLACE TEMP TABLE published AS "
            f"FROM cp_assert_coverage('drifted', {BY_REGION})"
        )
    assert cursor.sql("FROM published").fetchall() == [(1,)]


@pytest.mark.parametrize(
    ("table", "options", "sql_options"),
    [
        ("drifted", {"by": "region"}, "group_by := ['region']"),
        ("empty", {"by": "region"}, "group_by := ['region']"),
        ("sparse", {"by": "region"}, "group_by := ['region']"),
        ("dependent", {"by": "region"}, "group_by := ['region']"),
        ("dependent", {"unit": "age"}, "group_by := ['region'], unit := 'age'"),
        (
            "drifted",
            {"by": ["age", "region"], "per_class": True, "max_mean_size": 1},
            "group_by := ['age', 'region'], per_class := true, max_mean_size := 1",
        ),
        (
            "scored",
            {"by": [], "rule": "certified", "false_alarm": 1e-9},
            "group_by := [], calibrated_by := ['region'], rule := 'certified', false_alarm := 1e-9",
        ),
    ],
)
def test_failure_message_matches_polars(cursor, table, options, sql_options):
    with pytest.raises(cp.CoverageError) as exc_info:
        cp.assert_coverage(cursor.sql(f"FROM {table}").pl(), cursor.sql("FROM cal").pl(), **options)
    message = get_error_message(cursor, f"FROM cp_assert_coverage('{table}', 'cal', {sql_options})")

    def remove_advice(text):
        return re.sub(r"(?m)^(?!Coverage )(\w[^:]*): .*", r"\1", text)

    expected = f"{remove_advice(str(exc_info.value))} [coverage_blocked]"
    assert remove_advice(message.partition("cp_frames: ")[2]) == expected


@pytest.mark.parametrize("options", ["", ", group_by := ['age']", ", calibrated_by := ['age']"])
def test_unnamed_calibration_groups_are_an_error_that_says_what_to_pass(cursor, options):
    assert "calibrated_by := ['region']" in get_error_message(
        cursor, f"FROM cp_check('scored', 'cal'{options})"
    )


@pytest.mark.parametrize(
    ("options", "by"),
    [
        ("calibrated_by := ['region']", ["region"]),
        ("group_by := ['AGE', 'Region']", ["age", "region"]),
        ("group_by := 'age', calibrated_by := 'region'", ["age"]),
        ("group_by := [], calibrated_by := ['region', 'age']", []),
    ],
)
def test_the_calibration_groups_may_be_a_subset_of_the_named_columns(cursor, options, by):
    expected = cp.check(cursor.sql("FROM drifted").pl(), cursor.sql("FROM cal").pl(), by=by)
    actual = cursor.sql(f"FROM cp_check('drifted', 'cal', {options})").pl()
    assert_frame_equal(actual, expected, rel_tol=1e-9, abs_tol=0)


@pytest.mark.parametrize("macro", ["cp_coverage", "cp_check", "cp_assert_coverage"])
def test_views_over_the_macros_serve_as_input(cursor, macro):
    options = "['cat', 'dog'], group_by := ['region']"
    cursor.execute(
        f"CREATE TEMP VIEW cal_view AS FROM cp_calibrate('holdout', 'label', {options});"
        f"CREATE TEMP VIEW sets_view AS FROM cp_sets('fresh', 'cal', {options});"
        f"CREATE TEMP VIEW passed AS FROM cp_assert_coverage('scored', {BY_REGION})"
    )
    expected = cursor.sql(f"FROM {macro}('scored', {BY_REGION})").pl()
    for rows in ["sets_view"] if macro == "cp_assert_coverage" else ["sets_view", "passed"]:
        actual = cursor.sql(f"FROM {macro}('{rows}', 'cal_view', group_by := ['region'])").pl()
        assert_frame_equal(actual, expected)


def test_a_label_column_of_another_name_must_be_passed(cursor):
    cursor.execute(
        "CREATE TEMP VIEW renamed AS SELECT * RENAME (label AS truth) FROM holdout;"
        "CREATE TEMP TABLE other AS FROM cp_calibrate('renamed', 'truth', ['cat', 'dog'])"
    )
    assert "label := 'truth'" in get_error_message(cursor, "FROM cp_check('scored', 'other')")


@pytest.mark.parametrize(
    ("rows", "expected_text"),
    [
        ("FROM empty", "too few labelled rows"),
        ("SELECT * REPLACE (NULL::VARCHAR AS label) FROM scored", "1,500 without a label"),
        ("SELECT * REPLACE (NULL AS label) FROM scored", "1,500 without a label"),
        ("SELECT * REPLACE (NULL::VARCHAR[] AS prediction_set) FROM scored", "0.0% of 1,500"),
        ("SELECT * REPLACE ([] AS prediction_set) FROM scored", "0.0% of 1,500"),
        ("SELECT * REPLACE (NULL AS prediction_set) FROM scored", "sets are lists of labels"),
        ("SELECT * REPLACE (NULL AS region) FROM scored", "no row has a calibrated group"),
        ("SELECT * EXCLUDE (label) FROM scored", "no label column 'label'"),
        ("SELECT * EXCLUDE (label) FROM empty", "no label column 'label'"),
        ("SELECT * EXCLUDE (prediction_set) FROM scored", "no prediction-set column"),
        ("SELECT * EXCLUDE (region) FROM scored", "region"),
        ("SELECT * REPLACE (upper(region) AS region) FROM scored", "only in letter case"),
        ("SELECT * REPLACE (label || ' ' AS label) FROM scored", "only in letter case"),
        ("SELECT * REPLACE (age AS region) FROM scored", "no exact counterpart"),
        ("SELECT * REPLACE ([region] AS region) FROM scored", "Group by plain columns"),
        ("SELECT * REPLACE (prediction_set::VARCHAR AS prediction_set) FROM scored", "JSON"),
        ("SELECT * REPLACE ([[label]] AS prediction_set) FROM scored", "lists of labels"),
        ("SELECT * REPLACE ([label, label] AS prediction_set) FROM scored", "repeats a value"),
        ("SELECT * REPLACE ([label, 'fox'] AS prediction_set) FROM scored", "another model"),
        ("SELECT * REPLACE (['cat', 'dog'] AS prediction_set) FROM scored", "another alpha"),
        (
            "SELECT * REPLACE (if(id > 4997, 'fox', label) AS label, "
            "if(id > 4997, ['fox'], prediction_set) AS prediction_set) FROM scored",
            "another model",
        ),
    ],
)
def test_invalid_or_unverifiable_rows_never_pass(cursor, rows, expected_text):
    query = f"WITH given AS ({rows}) SELECT count(*) FROM cp_assert_coverage('given', {BY_REGION})"
    assert re.search(expected_text, get_error_message(cursor, query))


@pytest.mark.parametrize(
    ("probabilities", "probs"),
    [
        ("cat::FLOAT AS cat, dog::FLOAT AS dog", "['dog', 'cat']"),
        ("{dog: dog, cat: cat} AS p", "'p'"),
        ("[dog, cat]::DOUBLE[2] AS p", "'p', classes := ['dog', 'cat']"),
        ("cat::DECIMAL(9, 8) AS p", "'p', classes := ['dog', 'cat']"),
    ],
)
def test_mismatches_are_detected_in_every_layout(cursor, probabilities, probs):
    alphas = "alpha := [0.05, 0.2]"
    cursor.execute(
        f"CREATE TEMP VIEW given AS SELECT label, {probabilities} FROM holdout;"
        f"CREATE TEMP TABLE two AS FROM cp_calibrate('given', 'label', {probs}, {alphas});"
        f"CREATE TEMP VIEW new_rows AS SELECT label, {probabilities} FROM fresh;"
        f"CREATE TEMP TABLE wide AS FROM cp_sets('new_rows', 'two', {probs}, alpha := 0.05);"
        f"CREATE TEMP TABLE reused AS FROM cp_sets('given', 'two', {probs}, alpha := 0.05)"
    )
    assert cursor.sql("FROM cp_check('wide', 'two', alpha := 0.05)").pl()["status"].item() != "fail"
    assert "another alpha" in get_error_message(
        cursor, "FROM cp_check('wide', 'two', alpha := 0.2)"
    )
    assert "calibration rows" in get_error_message(
        cursor, "FROM cp_check('reused', 'two', alpha := 0.05)"
    )


@pytest.mark.parametrize(
    ("method", "shared_options", "draw_options"),
    [
        ("method := 'aps'", "", ", include_last_label := 'randomized', id := 'id'"),
        ("method := 'margin', per_class := true", ", group_by := ['region']", ""),
        ("method := 'lac'", ", group_by := ['region'], weight := 'cat'", ""),
    ],
)
def test_sets_of_another_alpha_are_detected_under_every_threshold(
    cursor, method, shared_options, draw_options
):
    cursor.execute(
        "CREATE TEMP TABLE two AS FROM cp_calibrate("
        f"'holdout', 'label', ['cat', 'dog'], alpha := [0.05, 0.3], {method}{shared_options});"
        "CREATE TEMP TABLE wide AS FROM cp_sets("
        f"'fresh', 'two', ['cat', 'dog'], alpha := 0.05{shared_options}{draw_options})"
    )
    check = "SELECT blocks FROM cp_check('wide', 'two', group_by := ['region'], alpha := {})"
    assert set(cursor.sql(check.format(0.05)).fetchall()) == {(False,)}
    assert "another alpha" in get_error_message(cursor, check.format(0.3))


@pytest.mark.parametrize("condition", ["blocks", "status = 'fail'", "reason = 'sets too large'"])
@pytest.mark.parametrize(
    ("change", "expected_text"),
    [
        ("['cat', 'dog'] AS prediction_set", "another alpha"),
        ("[label, label] AS prediction_set", "repeats a value"),
        ("if(id = 4000, 'North', region) AS region", "only in letter case"),
    ],
)
def test_filter_on_failing_rows_keeps_validation_errors(cursor, condition, change, expected_text):
    cursor.execute(f"CREATE TEMP TABLE given AS SELECT * REPLACE ({change}) FROM scored")
    query = f"SELECT count(*) FROM cp_check('given', {BY_REGION}) WHERE {condition}"
    assert expected_text in get_error_message(cursor, query)


@pytest.mark.parametrize(
    ("options", "expected_text"),
    [
        ("alpha := 0.1", "label must name"),
        ("label := 'label'", "alpha must say"),
        ("label := 'label', alpha := 0.1, calibrated_by := ['age']", "no effect"),
        ("label := 'label', alpha := 0.1, group_by := ['id']", "a group of its own"),
        ("label := 'label', alpha := 0.1, group_by := ['status']", "uses itself"),
        ("label := 'label', alpha := 0.1, time := 'age'", "DATE or TIMESTAMP"),
        ("label := 'label', alpha := 0.1, time := 'day', every := 'eon'", "not known"),
        ("label := 'label', alpha := 0.1, every := 'day'", "no effect"),
        ("label := 'label', alpha := 0.1, rule := NULL", "not known"),
        ("label := 'label', alpha := 0.1, strict := NULL", "not known"),
        ("label := 'label', alpha := 0.1, min_rows := NULL", "at least 1"),
        ("label := 'label', alpha := 0.1, false_alarm := NULL", "between 0 and 1"),
        ("label := 'label', alpha := 0.1, tolerance := 5", "5 points as 0.05"),
        ("label := 'label', alpha := 0.1, max_mean_size := 'nan'", "finite number"),
        (
            "label := 'label', alpha := 0.1, rule := 'observed', tolerance := 0.9",
            "got tolerance := 0.9. [tolerance_too_large]",
        ),
        ("label := 'label', alpha := 0.1, max_unchecked := NULL", "max_unchecked := NULL"),
        ("label := 'label', alpha := 0.1, max_unchecked := 50", "50% as 0.5"),
        ("label := 'label', alpha := 0.1, unit := ['age']", "must name one column"),
        ("label := 'label', alpha := 0.1, unit := 'prediction_set'", "plain column as unit"),
        (f"{BY_REGION}, alpha := 0.3", "no alpha 0.3"),
        ("'holdout'", "is no calibration"),
    ],
)
def test_invalid_options_raise_under_count_star(cursor, options, expected_text):
    assert expected_text in get_error_message(
        cursor, f"SELECT count(*) FROM cp_check('scored', {options})"
    )


@pytest.mark.parametrize(
    "name",
    ["label", "key", "class", "number", "value", "n_cal", "rule", "unit", 'it\'s "x", é', "a.*"],
)
def test_any_group_name_works(cursor, name):
    column, text = '"' + name.replace('"', '""') + '"', "'" + name.replace("'", "''") + "'"
    rows = f"SELECT label AS truth, prediction_set, region, age AS {column} FROM drifted"
    options = f"'cal', label := 'truth', group_by := [{text}, 'region']"
    report = cursor.sql(f"WITH given AS ({rows}) FROM cp_check('given', {options})").pl()
    expected = cursor.sql("FROM cp_check('drifted', 'cal', group_by := ['age', 'region'])").pl()
    assert report.columns == [name, *expected.columns[1:]]
    assert_frame_equal(report.rename({name: "age"}), expected)


def test_absent_group_is_reported_when_column_type_cannot_represent_it(cursor):
    rows = "SELECT * REPLACE (region::ENUM('north') AS region, label::ENUM('dog', 'cat') AS label)"
    cursor.execute(f"CREATE TEMP TABLE north AS {rows} FROM scored WHERE region = 'north'")
    report = cursor.sql(f"SELECT region, n_rows FROM cp_check('north', {BY_REGION})")
    assert report.fetchall() == [("north", 1500), ("south", 0)]


@pytest.mark.parametrize("kind", ["DATE", "TIMESTAMP_NS", "TIMESTAMPTZ"])
def test_time_buckets_keep_their_type(cursor, kind):
    cursor.execute(f"CREATE TEMP VIEW timed AS SELECT * REPLACE (day::{kind} AS day) FROM scored")
    report = cursor.sql(
        "FROM cp_coverage('timed', label := 'label', time := 'DAY', every := '1mo')"
    )
    assert report.types[0] == cursor.sql("SELECT day FROM timed").types[0]
    assert report.select("day::DATE::VARCHAR").fetchall() == [("2026-01-01",), ("2026-02-01",)]


@pytest.mark.parametrize(
    ("table", "options"),
    [
        ("drifted", "group_by := ['age', 'region'], per_class := true"),
        ("sparse", "group_by := ['region'], per_class := true, unit := 'day'"),
        ("dependent", "group_by := ['region'], unit := 'day', rule := 'certified'"),
        ("empty", "group_by := ['region'], unit := 'day'"),
    ],
)
def test_session_settings_change_no_result(cursor, table, options):
    arguments = f"('{table}', 'cal', {options})"
    expected_report = cursor.sql(f"FROM cp_check{arguments}").pl()
    expected_message = get_error_message(cursor, f"FROM cp_assert_coverage{arguments}")
    settings = {
        "default_order": "DESC",
        "default_null_order": "NULLS FIRST",
        "integer_division": "true",
    }
    for name, value in settings.items():
        cursor.execute(f"SET {name} = '{value}'")
    try:
        assert_frame_equal(cursor.sql(f"FROM cp_check{arguments}").pl(), expected_report)
        assert get_error_message(cursor, f"FROM cp_assert_coverage{arguments}") == expected_message
    finally:
        for name in settings:
            cursor.execute(f"RESET {name}")


@pytest.mark.parametrize("row_count", [999, 300_000])
def test_the_sample_has_the_same_rows_as_in_polars(cursor, row_count):
    cursor.execute(f"CREATE TEMP TABLE numbered AS FROM range({row_count}) AS ids(id)")
    sample = cursor.sql("SELECT id FROM _cp_sample_rows('numbered') ORDER BY id").pl()
    assert_frame_equal(sample, sample_rows(cursor.sql("FROM numbered").pl()))


def test_repeated_calibration_rows_are_an_error(cursor):
    cursor.execute(
        "CREATE TEMP TABLE repeated AS SELECT reused.* FROM range(10), "
        "cp_sets('holdout', 'cal', ['cat', 'dog'], group_by := ['region']) AS reused"
    )
    assert "calibration rows" in get_error_message(
        cursor, f"FROM cp_check('repeated', {BY_REGION})"
    )


@pytest.mark.parametrize("macro", ["cp_coverage", "cp_check"])
def test_the_unit_of_the_calibration_must_be_passed_again(cursor, macro):
    cursor.execute(
        "CREATE TEMP TABLE by_day AS FROM cp_calibrate("
        "'holdout', 'label', ['cat', 'dog'], group_by := ['region'], unit := 'day')"
    )
    query = f"FROM {macro}('scored', 'by_day', group_by := ['region']"
    assert "Pass unit := 'day'" in get_error_message(cursor, f"{query})")
    assert cursor.sql(f"{query}, unit := 'DAY')").pl()["design_effect"].null_count() == 0


@pytest.mark.parametrize(
    "weight", ["weight", "weight::DECIMAL(18, 2)", "weight::VARCHAR", "if(age = 0, NULL, weight)"]
)
def test_weighted_checked_rows_equal_those_of_polars(cursor, weight):
    options = (
        "['cat', 'dog'], group_by := ['region', 'age'], weight := 'weight', alpha := [0.1, 0.2]"
    )
    cursor.execute(
        "CREATE TEMP VIEW light AS SELECT *, 1 + age AS weight FROM holdout;"
        "CREATE TEMP VIEW heavy AS SELECT *, 1 + id % 301 AS weight FROM fresh;"
        f"CREATE TEMP TABLE weighted AS FROM cp_calibrate('light', 'label', {options});"
        f"CREATE TEMP TABLE given AS SELECT * REPLACE ({weight} AS weight) "
        f"FROM cp_sets('heavy', 'weighted', {options})"
    )
    expected = cp.check(cursor.sql("FROM given").pl(), cursor.sql("FROM weighted").pl(), unit="day")
    report = cursor.sql(
        "FROM cp_check('given', 'weighted', group_by := ['region', 'age'], unit := 'day')"
    ).pl()
    assert_frame_equal(report, expected, rel_tol=1e-9, abs_tol=0)
    assert 0 < report["n_checked"].sum() < report["n_rows"].sum()


def test_tails_and_critical_counts_agree_with_scipy(cursor):
    random = np.random.default_rng(0)
    m = np.append(random.integers(1, 3000, 150), [1, 2, 200_000, 200_000])
    n = random.choice([9, 99, 5000], len(m))
    k = np.ceil((n + 1) * random.choice([0.9, 0.5, 0.1], len(m))).astype(int)
    is_binomial = np.arange(len(m)) % 2 == 0
    missed = random.binomial(m, 1 - k / (n + 1) * random.uniform(0.9, 1, len(m)))
    level = random.choice([1e-8, 0.01, 0.999], len(m))
    distributions = {
        "m": m,
        "mean": k / (n + 1),
        "variance_factor": np.where(is_binomial, 0, 1 / (n + 2)),
    }
    cursor.register(
        "given",
        pl.DataFrame(distributions | {"missed": missed, "level": level}).with_row_index("id"),
    )
    actual = cursor.sql("""
        WITH tests AS (SELECT *, id AS distribution_id, 'any' AS kind FROM given),
            segments AS (FROM _cp_compute_segments('tests')),
            tails AS (FROM _cp_add_tail_probabilities('tests', 'segments'))
        SELECT p, critical_count
        FROM _cp_add_critical_counts('tails', 'segments') ORDER BY id
    """).fetchall()
    for index, (p, critical_count) in enumerate(actual):
        counts = np.arange(m[index] + 2)
        if is_binomial[index]:
            mass = stats.binom.pmf(counts, m[index], 1 - k[index] / (n[index] + 1))
        else:
            mass = stats.betabinom.pmf(counts, m[index], n[index] + 1 - k[index], k[index])
        at_least = mass[::-1].cumsum()[::-1]
        assert p == pytest.approx(at_least[missed[index]], rel=1e-8, abs=1e-250)
        assert at_least[critical_count] > level[index] >= at_least[critical_count + 1]
    assert len(actual) == len(m)


@pytest.mark.parametrize("alpha", [1e-9, 1e-4, 0.5, 0.999999999])
@pytest.mark.parametrize("rule", ["test", "certified"])
def test_extreme_alphas_neither_overflow_nor_differ(cursor, alpha, rule):
    rows = cursor.sql("""
        SELECT size, fraction, 1 AS label,
            [(row_index < size * fraction)::INTEGER] AS prediction_set
        FROM unnest([1, 26, 1000, 50000]) AS a(size),
            unnest([0, 0.5, 0.9999, 1]::DOUBLE[]) AS b(fraction), range(size) AS c(row_index)
    """).pl()
    rule, tolerance = ("test", 0.05) if alpha > 0.9 else (rule, 0)
    cursor.register("given", rows)
    actual = cursor.sql(
        "FROM cp_check('given', label := 'label', group_by := ['size', 'fraction'], "
        f"alpha := {alpha}, rule := '{rule}', tolerance := {tolerance})"
    ).pl()
    options = {"alpha": alpha, "rule": rule, "tolerance": tolerance}
    expected = cp.check(rows, label="label", by=["size", "fraction"], **options)
    assert_frame_equal(actual, expected, rel_tol=1e-9, abs_tol=1e-15)
