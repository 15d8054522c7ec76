"""The round trip through EXPORT DATABASE and IMPORT DATABASE."""

import duckdb


def read_contents(connection):
    """Return the names of all macros, and the rows of each table and view."""
    macros = "SELECT function_name FROM duckdb_functions() WHERE NOT internal ORDER BY ALL"
    tables = connection.sql("SELECT table_schema, table_name FROM information_schema.tables")
    return connection.sql(macros).fetchall(), {
        (schema, name): connection.sql(f'FROM "{schema}"."{name}" ORDER BY ALL').fetchall()
        for schema, name in tables.fetchall()
    }


def assert_backup_restores_database(path, backup_directory):
    """Export the database at `path`, import it, and return the path of the restored database."""
    restored_path = backup_directory / path.name
    with duckdb.connect(path) as connection:
        connection.execute(f"EXPORT DATABASE '{backup_directory}' (FORMAT parquet)")
        expected = read_contents(connection)
    with duckdb.connect(restored_path) as connection:
        connection.execute(f"IMPORT DATABASE '{backup_directory}'")
        assert read_contents(connection) == expected
    return restored_path
