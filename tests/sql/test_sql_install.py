"""Installation of the macros, from Python and from the `duckdb` program."""

import gzip
import json
import re
import subprocess
import sys
import tomllib
from collections import Counter
from pathlib import Path

import duckdb
import pytest
from backups import assert_backup_restores_database

from cp_frames.integrations.duckdb import install, read_macro_definitions, script
from tools.generate_macro_reset import (
    RESET_PATH,
    UNINSTALL_PATH,
    generate_reset_script,
    generate_uninstall_script,
)

ROOT = Path(__file__).parents[2]
PROGRAM = Path(sys.executable).parent / "duckdb"
THRESHOLD = """
    WITH holdout(p, label) AS (VALUES (0.125, 0), (0.75, 1), (0.25, 0), (0.375, 1))
    SELECT threshold FROM cp_calibrate('holdout', 'label', 'p', alpha := 0.2)
"""
MACROS = "FROM duckdb_functions() WHERE NOT internal"
USER_OBJECTS = """
    CREATE TABLE holdout AS FROM (VALUES (0.125, 0), (0.75, 1), (0.25, 0), (0.375, 1)) t(p, label);
    CREATE VIEW calibration AS FROM cp_calibrate('holdout', 'label', 'p', alpha := 0.2);
    CREATE MACRO get_row_count(alpha) AS cp_calibration_size(alpha);
"""
USER_QUERY = "SELECT threshold, get_row_count(0.1) FROM calibration"
SETTING = "SELECT current_setting('enable_macro_dependencies')"


def run_program(sql, *arguments):
    command = [PROGRAM, "-no-init", "-bail", "-jsonlines", *arguments]
    process = subprocess.run(command, input=sql, capture_output=True, encoding="utf-8")
    assert process.returncode == 0, process.stderr
    return [json.loads(line) for line in process.stdout.splitlines()]


def run_program_without_bail(sql, path):
    command = [PROGRAM, "-no-init", path]
    return subprocess.run(command, input=sql, capture_output=True, encoding="utf-8")


def read_released_script():
    return gzip.decompress((ROOT / "tests/data/macros_0.1.0.sql.gz").read_bytes()).decode()


def test_script_concatenates_the_sql_directory():
    files = sorted((ROOT / "sql").glob("*.sql"))
    # Unique prefixes of equal length sort identically in every locale.
    assert len({re.match(r"\d{3}_", file.name)[0] for file in files}) == len(files)
    assert script() == "".join(file.read_text(encoding="utf-8") for file in files)


def test_installing_twice_persists(tmp_path):
    for _ in range(2):
        with duckdb.connect(tmp_path / "my.db") as connection:
            install(connection)
    with duckdb.connect(tmp_path / "my.db", read_only=True) as connection:
        assert connection.execute(THRESHOLD).fetchall() == [(0.625,)]


@pytest.mark.parametrize("read_only", [True, False])
def test_temporary_macros_write_nothing(tmp_path, read_only):
    duckdb.connect(tmp_path / "my.db").close()
    with duckdb.connect(tmp_path / "my.db", read_only=read_only) as connection:
        install(connection, temporary=not read_only)
        assert connection.execute(THRESHOLD).fetchall() == [(0.625,)]
    with duckdb.connect(tmp_path / "my.db") as connection:
        assert connection.execute(MACROS).fetchall() == []


def test_read_only_install_hides_older_macros(tmp_path):
    with duckdb.connect(tmp_path / "my.db") as connection:
        connection.execute(read_macro_definitions())
        connection.execute("CREATE OR REPLACE MACRO _cp_compute_conformal_rank(n, alpha) AS 1")
    with duckdb.connect(tmp_path / "my.db", read_only=True) as connection:
        install(connection)
        assert connection.execute(THRESHOLD).fetchall() == [(0.625,)]


def test_public_macros_have_comments_and_the_rest_are_marked_internal():
    with duckdb.connect() as connection:
        install(connection)
        comments = dict(connection.execute(f"SELECT function_name, comment {MACROS}").fetchall())
    public = {name: comment for name, comment in comments.items() if not name.startswith("_cp_")}
    assert {"cp_calibrate", "cp_sets", "cp_p_values", "cp_quantile"} <= public.keys()
    assert [name for name in public if not (name.startswith("cp_") and public[name])] == []


def test_no_macro_runs_text_as_a_query():
    with duckdb.connect() as connection:
        install(connection)
        condition = r"regexp_matches(macro_definition, '\b(query|json_execute\w*)\"?\(')"
        assert connection.execute(f"{MACROS} AND {condition}").fetchall() == []


def test_program_installs_twice_and_persists(tmp_path):
    for _ in range(2):
        run_program(script(), tmp_path / "my.db")
    assert run_program(THRESHOLD, "-readonly", tmp_path / "my.db") == [{"threshold": 0.625}]


def test_example_runs_in_the_program():
    output_rows = run_program(script() + (ROOT / "examples" / "prediction_sets.sql").read_text())
    north, south = output_rows[-2:]
    assert [row["n_cal"] for row in output_rows[:2]] == [5000, 5000]
    assert north["coverage"] == pytest.approx(0.9, abs=0.02)
    assert south["coverage"] == pytest.approx(0.9, abs=0.02)
    assert north["mean_size"] < south["mean_size"] < 3


def install_with_program(path):
    run_program(script(), path)


def install_with_python(path):
    with duckdb.connect(path) as connection:
        install(connection)


def install_in_transaction(path):
    with duckdb.connect(path) as connection:
        install(connection.begin())
        connection.commit()


def list_macro_names(connection):
    return connection.sql(f"SELECT function_name {MACROS} ORDER BY ALL").fetchall()


def test_each_macro_has_one_definition():
    """The reset script holds only empty placeholders, which these definitions replace."""
    names = re.findall(r"(?i)CREATE OR REPLACE MACRO (\w+)", read_macro_definitions())
    assert "cp_sets" in names
    assert [name for name, count in Counter(names).items() if count > 1] == []


def test_reset_script_is_current():
    reset_script = RESET_PATH.read_text()
    expected = generate_reset_script(read_macro_definitions(), reset_script)
    assert reset_script == expected, "Run `make macro-reset`."
    assert UNINSTALL_PATH.read_text() == generate_uninstall_script(expected), (
        "Run `make macro-reset`."
    )


@pytest.mark.parametrize(
    "run_install", [install_with_program, install_with_python, install_in_transaction]
)
def test_backup_restores_database_after_install_and_reinstall(run_install, tmp_path):
    path = tmp_path / "my.db"
    run_install(path)
    run_program(USER_OBJECTS, path)
    assert_backup_restores_database(path, tmp_path / "first")
    run_install(path)
    restored_path = assert_backup_restores_database(path, tmp_path / "second")
    run_install(restored_path)
    restored_path = assert_backup_restores_database(restored_path, tmp_path / "third")
    with duckdb.connect(restored_path) as connection:
        assert connection.execute(USER_QUERY).fetchall() == [(0.625, 9)]


@pytest.mark.parametrize("run_install", [install_with_program, install_with_python])
def test_backup_restores_database_after_upgrade_from_0_1_0(run_install, tmp_path):
    path = tmp_path / "my.db"
    run_program(read_released_script() + USER_OBJECTS, path)
    run_install(path)
    restored_path = assert_backup_restores_database(path, tmp_path / "backup")
    with duckdb.connect(restored_path) as restored, duckdb.connect() as expected:
        assert restored.execute(USER_QUERY).fetchall() == [(0.625, 9)]
        install(expected)
        expected.execute(USER_OBJECTS)
        assert list_macro_names(restored) == list_macro_names(expected)


def test_reset_script_drops_renamed_macros_that_have_dependents():
    template = """
        CREATE OR REPLACE MACRO cp_base() AS 1;
        CREATE OR REPLACE MACRO {0}() AS TABLE SELECT cp_base();
        CREATE OR REPLACE MACRO cp_top() AS TABLE FROM {0}();
    """
    reset_script = ""
    with duckdb.connect(config={"enable_macro_dependencies": True}) as connection:
        for name in ("_cp_old", "_cp_new"):
            reset_script = generate_reset_script(template.format(name), reset_script)
            connection.execute(reset_script + template.format(name))
        assert list_macro_names(connection) == [("_cp_new",), ("cp_base",), ("cp_top",)]


def test_reset_script_handles_a_rename_with_reordered_macros():
    versions = [
        {"cp_first": "1", "cp_second": "2", "_cp_old": "cp_second()", "cp_third": "3"},
        {"cp_third": "3", "cp_first": "1", "cp_second": "2", "_cp_new": "cp_second()"},
    ]
    reset_script = ""
    with duckdb.connect(config={"enable_macro_dependencies": True}) as connection:
        for macros in [*versions, versions[-1]]:
            definitions = "".join(
                f"CREATE OR REPLACE MACRO {name}() AS {body};" for name, body in macros.items()
            )
            reset_script = generate_reset_script(definitions, reset_script)
            connection.execute(reset_script + definitions)
        assert list_macro_names(connection) == [(name,) for name in sorted(versions[-1])]


@pytest.mark.parametrize("is_enabled", [True, False])
@pytest.mark.parametrize("is_locked", [True, False])
def test_install_preserves_settings_and_variables(is_enabled, is_locked):
    with duckdb.connect() as connection:
        connection.execute(f"SET enable_macro_dependencies = {is_enabled}")
        connection.execute(f"SET lock_configuration = {is_locked}")
        install(connection)
        install(connection)
        assert connection.execute(THRESHOLD).fetchall() == [(0.625,)]
        assert connection.execute(SETTING).fetchall() == [(is_enabled,)]
        assert connection.execute("FROM duckdb_variables()").fetchall() == []


def test_failed_install_restores_setting():
    with duckdb.connect() as connection, connection.cursor() as other_connection:
        other_connection.begin().execute("CREATE MACRO cp_calibration_size(alpha) AS 1")
        with pytest.raises(duckdb.TransactionException, match="conflict"):
            install(connection.begin())
        assert other_connection.execute(SETTING).fetchall() == [(False,)]


@pytest.mark.parametrize(
    "statement",
    [
        "SET enable_view_dependencies = true; CREATE VIEW dependent AS SELECT {}",
        "SET enable_macro_dependencies = true; CREATE MACRO dependent() AS {}",
    ],
)
def test_reinstall_names_recorded_dependent_and_changes_nothing(statement):
    with duckdb.connect() as connection:
        install(connection)
        connection.execute(statement.format("cp_calibration_size(0.1)"))
        with pytest.raises(duckdb.InvalidInputException, match="these dependents: dependent"):
            install(connection)
        assert connection.execute(THRESHOLD).fetchall() == [(0.625,)]


def test_install_in_other_schema_or_temporary_keeps_main_macros(tmp_path):
    with duckdb.connect(tmp_path / "my.db") as connection:
        install(connection)
        connection.execute("CREATE SCHEMA other; USE other")
        install(connection)
        install(connection, temporary=True)
    assert run_program(THRESHOLD, tmp_path / "my.db") == [{"threshold": 0.625}]


def test_persistent_install_succeeds_after_temporary_install(tmp_path):
    with duckdb.connect(tmp_path / "my.db") as connection:
        install(connection, temporary=True)
        install(connection)
    assert_backup_restores_database(tmp_path / "my.db", tmp_path / "backup")


def test_version_macro_equals_project_version():
    expected = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["version"]
    with duckdb.connect() as connection:
        install(connection)
        assert connection.execute("SELECT cp_version()").fetchall() == [(expected,)]


# A temporary macro shadows the built-in function, so the check reads an older version.
OLD_VERSION = "CREATE TEMP MACRO version() AS 'v1.5.6';\n"


def test_program_reports_old_duckdb_once_and_installs_nothing(tmp_path):
    process = run_program_without_bail(OLD_VERSION + script(), tmp_path / "my.db")
    assert process.returncode == 1
    assert process.stderr.count("Error:") == 1
    assert "need DuckDB 2.0 or later, but this is DuckDB v1.5.6" in process.stderr
    assert run_program(f"SELECT count(*) AS n {MACROS}", tmp_path / "my.db") == [{"n": 0}]


@pytest.mark.parametrize("temporary", [True, False])
def test_install_rejects_old_duckdb(temporary):
    with duckdb.connect() as connection:
        connection.execute(OLD_VERSION)
        with pytest.raises(duckdb.InvalidInputException, match=r"this is DuckDB v1\.5\.6"):
            install(connection, temporary=temporary)
        assert list_macro_names(connection) == [("version",)]


@pytest.mark.parametrize("read_script", [script, read_released_script, str])
def test_uninstall_drops_only_package_macros(read_script, tmp_path):
    path = tmp_path / "my.db"
    user_objects = "CREATE MACRO cp_custom() AS 1; CREATE TABLE kept AS SELECT 2 AS id;\n"
    run_program(read_script() + user_objects, path)
    run_program(UNINSTALL_PATH.read_text(), path)
    with duckdb.connect(path) as connection:
        assert list_macro_names(connection) == [("cp_custom",)]
        assert connection.execute("FROM kept").fetchall() == [(2,)]


def test_uninstall_names_recorded_dependent_and_changes_nothing(tmp_path):
    path = tmp_path / "my.db"
    view = "SET enable_view_dependencies = true; CREATE VIEW dependent AS SELECT cp_version();"
    run_program(script() + view, path)
    process = run_program_without_bail(UNINSTALL_PATH.read_text(), path)
    assert process.returncode == 1
    assert "these dependents: dependent" in process.stderr
    assert run_program(THRESHOLD, path) == [{"threshold": 0.625}]


def test_uninstall_in_other_schema_keeps_main_macros():
    with duckdb.connect() as connection:
        install(connection)
        expected = list_macro_names(connection)
        connection.execute("CREATE SCHEMA other; USE other")
        connection.execute(UNINSTALL_PATH.read_text())
        assert list_macro_names(connection) == expected


@pytest.mark.parametrize(
    ("statement", "schema"),
    [("CREATE SCHEMA conformal", "conformal"), ("ATTACH ':memory:' AS library", "library.main")],
)
def test_search_path_resolves_macros_in_other_schema_or_database(statement, schema):
    with duckdb.connect() as connection:
        connection.execute(f"{statement}; USE {schema}")
        install(connection)
        connection.execute(f"USE memory.main; SET search_path = 'main,{schema}'")
        assert connection.execute(THRESHOLD).fetchall() == [(0.625,)]
        in_main = f"{MACROS} AND database_name = 'memory' AND schema_name = 'main'"
        assert connection.execute(in_main).fetchall() == []
