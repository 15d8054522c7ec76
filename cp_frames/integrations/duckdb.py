"""The SQL macros, for a DuckDB connection in Python."""

import re
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from duckdb import DuckDBPyConnection

_PACKAGE = Path(__file__).parents[1]


def _read_sql_files(excluded_prefixes: tuple[str, ...] = ()) -> str:
    packaged = _PACKAGE / "sql"
    directory = packaged if packaged.is_dir() else _PACKAGE.parent / "sql"
    return "".join(
        path.read_text(encoding="utf-8")
        for path in sorted(directory.glob("*.sql"))
        if not path.name.startswith(excluded_prefixes)
    )


def script() -> str:
    """Return the SQL that creates every macro: the same text as `cat sql/*.sql`."""
    return _read_sql_files()


def read_macro_definitions() -> str:
    """Return `script()` without the files 000, 001 and 999 of a persistent installation."""
    return _read_sql_files(excluded_prefixes=("00", "999"))


def _check_duckdb_version(connection: DuckDBPyConnection) -> None:
    """Run only the version check, because an older DuckDB cannot parse the rest of the script."""
    check, reset, _ = script().partition("RESET VARIABLE __cp_version_check;")
    connection.execute(check + reset)


def _drop_temporary_macros(connection: DuckDBPyConnection, sql: str) -> None:
    """Drop the temporary macros that shadow those in `sql`: no dependency on them is recorded."""
    macros = connection.execute(
        "SELECT function_name, function_type FROM duckdb_functions() "
        "WHERE database_name = 'temp' GROUP BY ALL ORDER BY max(function_oid) DESC"
    ).fetchall()
    for name, function_type in macros:
        if f"CREATE OR REPLACE MACRO {name}(" in sql:
            keyword = "TABLE" if function_type == "table_macro" else ""
            connection.execute(f'DROP MACRO {keyword} temp.main."{name}"')


def install(connection: DuckDBPyConnection, *, temporary: bool = False) -> None:
    """Create the macros in the connection's current database, or replace them there.

    Args:
        connection: An open DuckDB connection.
        temporary: Create temporary macros, which write nothing and which the connection's cursors
            cannot call. They are always temporary on a read-only database.

    Raises:
        duckdb.InvalidInputException: DuckDB is older than 2.0, or has recorded another object's
            dependency on a macro.

    >>> import duckdb
    >>> connection = duckdb.connect()
    >>> install(connection)
    >>> connection.sql("SELECT cp_calibration_size(0.1)").fetchall()
    [(9,)]
    """
    _check_duckdb_version(connection)
    is_read_only = connection.execute(
        "SELECT 1 FROM duckdb_databases() WHERE database_name = current_database() AND readonly"
    ).fetchall()
    if temporary or is_read_only:
        sql = read_macro_definitions()
        connection.execute(re.sub(r"(?m)^(CREATE OR REPLACE) MACRO", r"\1 TEMP MACRO", sql))
        return
    sql = script()
    _drop_temporary_macros(connection, sql)
    ((is_locked, previous_setting),) = connection.execute(
        "SELECT current_setting('lock_configuration'), current_setting('enable_macro_dependencies')"
    ).fetchall()
    if is_locked:
        connection.execute(re.sub(r"(?m)^SET enable_macro_dependencies .*", "", sql))
        return
    try:
        connection.execute(sql)
    except BaseException:
        # The setting is global. A second connection can restore it in an aborted transaction too.
        with connection.cursor() as cursor:
            cursor.execute(f"SET enable_macro_dependencies = {previous_setting}")
        raise
