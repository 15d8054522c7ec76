"""SQL-specific behaviour: kinds of source, DuckDB's types, its optimizer, and the scalar macros."""

import duckdb
import numpy as np
import polars as pl
import pytest

import cp_frames as cp
from cp_frames.integrations.duckdb import install

ROWS = """
    SELECT id, (id % 11) / 16 AS a, (id % 5) / 16 AS b, 1 - a - b AS c,
        ['a', 'b', 'c'][1 + id % 3] AS label, ['x', 'y'][1 + id % 2] AS g
    FROM range({}) AS numbers(id)
"""
ABC = "['a', 'b', 'c']"


@pytest.fixture(scope="module")
def database():
    with duckdb.connect() as connection:
        install(connection)
        connection.execute(f"""
            CREATE TABLE t AS {ROWS.format(200)};
            CREATE TABLE cal AS FROM cp_calibrate('t', 'label', {ABC}, alpha := 0.5);
            CREATE TABLE by_g AS FROM cp_calibrate('t', 'label', {ABC}, group_by := 'g');
            CREATE TABLE scores AS FROM cp_calibration_scores('t', 'label', {ABC});
        """)
        yield connection


@pytest.fixture
def run_query(database):
    """Run SQL on a separate cursor, so that temporary tables end with the test."""
    with database.cursor() as cursor:
        yield lambda sql, *parameters: cursor.execute(sql, parameters).fetchall()


def compute_sets(run_query, source, probs=ABC, options="", cte_prefix=""):
    call = f"cp_calibrate({source}, 'label', {probs}, method := 'aps', alpha := 0.5 {options})"
    return run_query(f"""
        WITH {cte_prefix} calibration AS (FROM {call})
        SELECT id, prediction_set, (SELECT threshold FROM calibration)
        FROM cp_sets({source}, 'calibration', {probs})
    """)


def test_views_ctes_and_files_are_sources(run_query, tmp_path):
    expected = compute_sets(run_query, "'t'")
    run_query(f"""CREATE TEMP VIEW "my.view" AS FROM t; COPY t TO '{tmp_path / "t.parquet"}'""")
    assert compute_sets(run_query, """'"my.view"'""") == expected
    assert compute_sets(run_query, "'main.t'") == expected
    assert compute_sets(run_query, f"'{tmp_path / 't.parquet'}'") == expected
    for name in ("cells", "source", "model", "select"):
        assert compute_sets(run_query, f"'{name}'", cte_prefix=f'"{name}" AS (FROM t),') == expected


def test_a_calibration_round_trips_through_json_but_not_csv(run_query, tmp_path):
    sets = f"FROM cp_sets('t', ?, {ABC}, group_by := 'g')"
    run_query(f"COPY by_g TO '{tmp_path / 'cal.json'}'; COPY by_g TO '{tmp_path / 'cal.csv'}'")
    assert run_query(sets, str(tmp_path / "cal.json")) == run_query(sets, "by_g")
    with pytest.raises(duckdb.Error, match="saved as text"):
        run_query(sets, str(tmp_path / "cal.csv"))


def test_views_over_the_macros_feed_other_macros(run_query):
    run_query(f"""
        CREATE TEMP VIEW long AS UNPIVOT t ON a, b, c INTO NAME class VALUE probability;
        CREATE TEMP VIEW wide AS FROM cp_from_long('long');
        CREATE TEMP VIEW scored AS FROM cp_scores('wide', 'label', 'probability');
        CREATE TEMP VIEW calibration AS
        FROM cp_calibrate('scored', 'label', 'probability', alpha := 0.5);
        CREATE TEMP VIEW stored_scores AS
        FROM cp_calibration_scores('wide', 'label', 'probability');
        CREATE TEMP VIEW with_sets AS FROM cp_sets('scored', 'calibration', 'probability');
        CREATE TEMP TABLE plain AS FROM cp_sets('t', 'cal', {ABC});
    """)
    query_template = "SELECT id, prediction_set, p_values FROM cp_p_values({}) ORDER BY id"
    assert run_query(
        query_template.format("'with_sets', 'stored_scores', 'probability'")
    ) == run_query(query_template.format(f"'plain', 'scores', {ABC}"))


@pytest.mark.parametrize(
    ("columns", "probs"),
    [
        ("a::FLOAT AS a, b::DECIMAL(5, 4) AS b, c::DECIMAL(38, 20) AS c", ABC),
        ("[c, a, b]::FLOAT[3] AS p", "'p'"),
        ("[c, a, b]::DECIMAL(9, 6)[] AS p", "'p'"),
        ("{c: c::FLOAT, a: a, b: b::DECIMAL(5, 4)} AS p", "'p'"),
        ("if(id % 2, MAP {'c': c, 'a': a, 'b': b}, MAP {'b': b, 'c': c, 'a': a}) AS p", "'p'"),
    ],
)
def test_number_types_and_containers_agree(run_query, columns, probs):
    run_query(
        f"CREATE TEMP VIEW v AS SELECT id, label::ENUM('c', 'b', 'a') AS label, {columns} FROM t"
    )
    classes = ", classes := ['c', 'a', 'b']" if columns.startswith("[") else ""
    assert compute_sets(run_query, "'v'", probs, classes) == compute_sets(run_query, "'t'")


def test_a_map_with_other_classes_is_rejected(run_query):
    run_query("""
        CREATE TEMP VIEW v AS
        SELECT map(['a', 'b', if(id = 150, 'z', 'c')], [a, b, c]) AS p FROM t
    """)
    with pytest.raises(duckdb.Error, match="'c' holds null"):
        run_query("FROM cp_sets('v', 'cal', 'p')")


@pytest.mark.parametrize(
    "name", ["it's", 'say "hi"', "é ü", "select", "a.b", "x'); DROP TABLE t; --", "_at", "key", "*"]
)
def test_special_characters_in_column_names_are_not_interpreted(run_query, name):
    def quote_identifier(text):
        return '"' + text.replace('"', '""') + '"'

    run_query(f"""
        CREATE TEMP VIEW v AS
        SELECT g AS {quote_identifier(name)}, a AS {quote_identifier(name + "a")},
            b AS {quote_identifier(name + "b")},
            c AS {quote_identifier(name + "c")}, label FROM t
    """)
    probs = [name + letter for letter in "abc"]
    calibration = "cp_calibrate('v', 'label', $1, prefix := $2, group_by := $2)"
    sets = "cp_sets('v', 'calibration', $1, group_by := $2, name := $2 || ' set')"
    column = quote_identifier(name + " set")
    actual = run_query(
        f"WITH calibration AS (FROM {calibration}) SELECT {column} FROM {sets}",
        probs,
        name,
    )
    assert actual == run_query(
        f"SELECT prediction_set FROM cp_sets('t', 'by_g', {ABC}, group_by := 'g')"
    )


def test_reserved_columns_are_not_dropped_silently(run_query):
    with pytest.raises(duckdb.Error, match="'__cp_mine' starts with __cp_"):
        run_query(f"WITH v AS (SELECT *, 1 AS __cp_mine FROM t) FROM cp_sets('v', 'cal', {ABC})")


@pytest.mark.parametrize("selection", ["count(*)", "1"])
@pytest.mark.parametrize(
    "call",
    [
        f"cp_scores('v', 'label', {ABC})",
        f"cp_calibrate('v', 'label', {ABC})",
        f"cp_calibrate('v', 'label', {ABC}, method := 'naive')",
        f"cp_calibration_scores('v', 'label', {ABC})",
        f"cp_sets('v', 'cal', {ABC})",
        f"cp_p_values('v', 'scores', {ABC})",
    ],
)
def test_row_checks_are_not_pruned(run_query, call, selection):
    run_query("""
        CREATE TEMP VIEW v AS SELECT * REPLACE (if(id = 150, -0.002, 0) AS a, 1 - b AS c) FROM t
    """)
    with pytest.raises(duckdb.Error, match=r"Column 'a' holds -0\.002"):
        run_query(f"SELECT {selection} FROM {call}")


@pytest.mark.parametrize(
    ("call", "message", "code"),
    [
        (f"cp_sets('t', 'truncated', {ABC}, group_by := 'g')", "truncated", "corrupt_table"),
        (f"cp_sets('t', 't', {ABC})", "no calibration", "wrong_table_kind"),
        (f"cp_sets('t', 'by_g', {ABC})", "Pass the same group_by", "group_by_mismatch"),
        (
            f"cp_sets('t', 'cal', {ABC}, group_by := 'g')",
            "Pass the same group_by",
            "group_by_mismatch",
        ),
        (
            f"cp_sets('uppercased', 'by_g', {ABC}, group_by := 'g')",
            "only in letter case",
            "near_match",
        ),
        ("cp_sets('t', 'cal', ['a', 'b'])", "'c'] are missing", "class_mismatch"),
        ("cp_sets('t', 'cal')", "probs must name", "no_probability_columns"),
        (f"cp_p_values('t', 'cal', {ABC})", "no table of calibration scores", "wrong_table_kind"),
        (f"cp_calibrate('empty', 'label', {ABC})", "is empty", "empty_calibration_data"),
        (
            f"cp_calibrate('empty', 'label', {ABC}, method := 'raps', per_class := true)",
            "empty",
            "empty_calibration_data",
        ),
        (
            f"cp_calibrate('t', 'label', {ABC}, group_by := 'id')",
            "a group of its own",
            "nearly_unique_groups",
        ),
        (
            f"cp_calibrate('t', 'label', {ABC}, per_class := 'clustered')",
            "Calibrate in Python",
            "clustered_needs_python",
        ),
        ("cp_calibrate('t', 'label', [])", "probs must name", "no_probability_columns"),
        ("cp_from_long('t', 'id', 'label', 'a')", "lacks class", "invalid_long_form_classes"),
    ],
)
def test_table_checks_are_not_pruned(run_query, call, message, code):
    with pytest.raises(duckdb.Error, match=rf"(?m){message}.* \[{code}\]$"):
        run_query(f"""
            WITH truncated AS (FROM by_g LIMIT 1), empty AS (FROM t WHERE false),
                uppercased AS (SELECT * REPLACE (upper(g) AS g) FROM t)
            SELECT count(*) FROM {call}
        """)


@pytest.mark.parametrize(
    ("calibration_options", "sets_options", "message"),
    [
        ("alpha := [0.1, 0.2]", ABC, r"alpha := \[0.1, 0.2\] for a column each"),
        ("weight := 'c'", ABC, "weight := 'c'"),
        ("classes := ['b', 'c', 'a']", "'p', classes := [1, 2, 3]", "different classes"),
    ],
)
def test_error_names_the_argument_that_the_calibration_requires(
    run_query, calibration_options, sets_options, message
):
    with pytest.raises(duckdb.Error, match=message):
        run_query(f"""
            WITH calibration AS (FROM cp_calibrate('t', 'label', {ABC}, {calibration_options})),
                v AS (SELECT *, [a, b, c] AS p FROM t)
            FROM cp_sets('v', 'calibration', {sets_options})
        """)


def test_a_mask_is_never_named_after_the_wrong_classes(run_query):
    run_query("""
        CREATE TEMP VIEW v AS SELECT label, a AS z, b AS y, c AS x FROM t;
        CREATE TEMP TABLE calibration AS
        FROM cp_calibrate('v', 'label', ['z', 'y', 'x'], classes := ['a', 'b', 'c'])
    """)
    with pytest.raises(duckdb.Error, match="Pass classes"):
        run_query("FROM cp_sets('v', 'calibration', ['z', 'y', 'x'], output := 'mask')")


@pytest.mark.parametrize(
    "call",
    [
        f"cp_sets('big', 'by_g', {ABC}, group_by := 'g')",
        f"cp_scores('big', 'label', {ABC}, method := 'saps')",
        f"cp_p_values('big', 'scores', {ABC})",
    ],
)
@pytest.mark.parametrize("source", ["stored", "arrow", "stored WHERE hash(id) % 1 = 0"])
def test_rows_keep_their_order_on_many_threads(call, source, tmp_path):
    """DuckDB expects a single row from the last source, and would choose to buffer it."""
    with duckdb.connect(config={"threads": 4}) as connection:
        install(connection)
        connection.execute(f"""
            ATTACH '{tmp_path / "small.db"}' AS small (ROW_GROUP_SIZE 2048);
            CREATE TABLE small.stored AS {ROWS.format(40_000)};
            CREATE VIEW stored AS FROM small.stored;
            CREATE TABLE t AS {ROWS.format(200)};
            CREATE TABLE by_g AS FROM cp_calibrate('t', 'label', {ABC}, group_by := 'g');
            CREATE TABLE scores AS FROM cp_calibration_scores('t', 'label', {ABC});
        """)
        row_group_query = "SELECT max(row_group_id) > 4 FROM pragma_storage_info('small.stored')"
        assert connection.execute(row_group_query).fetchall() == [(True,)]
        connection.register("arrow", connection.sql("FROM stored").to_arrow_table(2048))
        connection.execute(f"CREATE VIEW big AS FROM {source}")
        actual = connection.sql(f"FROM {call}").fetchnumpy()
    assert np.array_equal(actual["id"], np.arange(40_000))


def test_memory_does_not_grow_with_rows_times_groups():
    with duckdb.connect(config={"memory_limit": "200MB", "threads": 2}) as connection:
        install(connection)
        actual = connection.execute(f"""
            CREATE TABLE t AS SELECT * REPLACE (id // 2 AS g) FROM ({ROWS.format(60_000)});
            CREATE TABLE cal AS
            FROM cp_calibrate('t', 'label', {ABC}, alpha := 0.4, group_by := 'g');
            SELECT bool_and(cp_covers(prediction_set, label)), min(len(prediction_set))
            FROM cp_sets('t', 'cal', {ABC}, group_by := 'g', unseen := 'error')
        """).fetchall()
    assert actual == [(True, 1)]


@pytest.mark.parametrize(
    "options",
    [
        {"method": "aps", "per_class": True},
        {"method": "raps", "penalty": 0.001, "k_reg": 5},
        {"method": "top_k"},
        {"method": "top_k", "ties": "break"},
    ],
)
@pytest.mark.filterwarnings("ignore::cp_frames.CalibrationWarning")
def test_long_rows_of_every_shape_match_polars(database, options):
    """Flat rows exceed the initial candidates and the heap; one-hot rows need a full sort."""
    random = np.random.default_rng(0)
    strength = np.exp(
        random.normal(size=(120, 400)).round(1) * random.choice([0, 1, 4, 30], (120, 1))
    )
    p = strength / strength.sum(axis=1, keepdims=True)
    rows = pl.DataFrame({"p": p, "label": [random.choice(400, p=row) for row in p]})
    calibration = cp.calibrate(
        rows, "label", "p", classes=range(400), alpha=[0.001, 0.05, 0.5], **options
    )
    with database.cursor() as cursor:
        cursor.register("long_rows", rows.to_arrow())
        cursor.register("calibration", calibration.to_arrow())
        for alpha in (0.05, [0.05, 0.5], [0.001, 0.05]):
            actual = cursor.sql(
                f"FROM cp_sets('long_rows', 'calibration', 'p', alpha := {alpha})"
            ).pl()
            assert actual.equals(cp.sets(rows, calibration, alpha=alpha))


@pytest.mark.parametrize("method", ["lac", "aps", "margin", "top_k", "naive", "raps", "saps"])
def test_scalar_score_and_quantile_rebuild_the_calibration(run_query, method):
    options = f"method := '{method}'"
    options += {"raps": ", penalty := 0.1, k_reg := 1", "saps": ", penalty := 0.1"}.get(method, "")
    draw_options = options + (", u := 'a'" if method.endswith("aps") else "")
    scalar = f"cp_score([a, b, c], list_position({ABC}, label), u := a, {options})"
    assert run_query(f"SELECT {scalar} FROM t") == run_query(
        f"SELECT score FROM cp_scores('t', 'label', {ABC}, {draw_options})"
    )
    if method != "naive":
        calibration = (
            f"cp_calibrate('t', 'label', {ABC}, group_by := 'g', delta := 0.2, {draw_options})"
        )
        actual = run_query(
            f"SELECT cp_quantile({scalar}, delta := 0.2) FROM t GROUP BY g ORDER BY g"
        )
        assert actual == run_query(f"SELECT threshold FROM {calibration}")


@pytest.mark.parametrize("delta", [None, 1e-9, 0.05, 0.5])
@pytest.mark.parametrize("alpha", [0.001, 0.18, 0.5, 0.999])
def test_quantile_matches_polars_at_every_size(run_query, alpha, delta):
    sizes = [*range(1, 160), 5_000, 50_000]
    rows = pl.DataFrame({"n": sizes}).with_columns(score=pl.int_ranges("n")).explode("score")
    expected = rows.group_by("n").agg(cp.quantile("score", alpha, delta=delta)).sort("n").rows()
    actual = run_query(
        """SELECT n, cp_quantile(score, $2, $3)
        FROM (SELECT n, unnest(range(n)) AS score FROM unnest($1) AS sizes(n))
        GROUP BY n ORDER BY n""",
        *(sizes, alpha, delta),
    )
    assert actual == expected


def test_quantile_skips_nulls_and_is_infinite_without_rows(run_query):
    assert run_query("SELECT cp_quantile(x, 0.5) FROM unnest([1, NULL, 3, 2]) AS t(x)") == [(2,)]
    assert run_query("SELECT cp_quantile(id) FROM t WHERE false") == [(float("inf"),)]


@pytest.mark.parametrize(
    ("alpha", "delta", "tolerance"),
    [
        (0.1, None, None),
        (0.3, None, None),
        (1e-9, 0.05, None),
        (0.5, 0.25, None),
        (0.1, 0.05, 0.02),
        (0.01, 0.001, 0.005),
        (0.5, 0.3, 0.4),
    ],
)
def test_calibration_size_matches_polars(run_query, alpha, delta, tolerance):
    expected = cp.calibration_size(alpha, delta=delta, tolerance=tolerance)
    assert run_query("SELECT cp_calibration_size(?, ?, ?)", alpha, delta, tolerance) == [
        (expected,)
    ]


@pytest.mark.parametrize(
    ("call", "message", "code"),
    [
        ("cp_score([0.5, 0.5], 3)", "between 1 and 2", "invalid_position"),
        ("cp_score([50, 50], 1)", "percentages", "invalid_probability"),
        ("cp_score([0.5, 0.5], 1, 'raps')", "cannot tune", "expression_cannot_tune"),
        ("cp_score([0.5, 0.5], 1, 'aps', u := 2)", "uniform draw", "invalid_auxiliary_value"),
        ("cp_quantile(1, 10)", "between 0 and 1", "invalid_fraction"),
        ("cp_calibration_size(0)", "between 0 and 1", "invalid_fraction"),
        ("cp_calibration_size(0.1, tolerance := 0.1)", "needs delta", "tolerance_without_delta"),
    ],
)
def test_scalar_macros_reject_invalid_input(run_query, call, message, code):
    with pytest.raises(duckdb.Error, match=rf"(?m){message}.* \[{code}\]$"):
        run_query(f"SELECT {call}")


@pytest.mark.parametrize(
    ("expression", "precision"),
    [
        ("[a, b, c]::FLOAT[3]", "float32"),
        ("[a, b, c]::DECIMAL(9, 6)[]", "float64"),
        ("{x: a, y: b::FLOAT, z: c}", "float32"),
        ("""{"x FLOAT, w": a, y: b, z: c}""", "float64"),
        ("MAP {'x': a, 'y': b, 'z': c}::MAP(VARCHAR, FLOAT)", "float32"),
    ],
)
def test_precision_comes_from_the_value_types(run_query, expression, precision):
    assert run_query(f"""
        WITH v AS (SELECT label, {expression} AS p FROM t)
        SELECT cp_settings."precision" FROM cp_calibrate('v', 'label', 'p', classes := {ABC})
    """) == [(precision,)]


@pytest.mark.parametrize("options", ["", ", unit := 'id'", ", weight := 'c', unit := 'g'"])
def test_calibrate_evaluates_each_source_row_once(run_query, options):
    run_query("""
        CREATE TEMP SEQUENCE counter;
        CREATE TEMP VIEW v AS FROM t WHERE nextval('counter') > -id
    """)
    run_query(
        f"FROM cp_calibrate('v', 'label', {ABC}, method := 'raps', alpha := [0.1, 0.2] {options})"
    )
    assert run_query("SELECT currval('counter')") == [(200,)]


def test_covers_across_types(run_query):
    calls = [
        "['a'], 'a'",
        "['1'], 1",
        "[1], 1.0",
        "[true], 1",
        "[1], 2",
        "NULL::INT[], 1",
        "[1], NULL",
    ]
    actual = run_query("SELECT " + ", ".join(f"cp_covers({call})" for call in calls))
    assert actual == [(True, True, True, True, False, False, None)]
