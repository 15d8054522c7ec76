"""Tables and views in a DuckDB database."""

import glob
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

import polars as pl

from cp_frames._io.atomic import create_temporary_directory, replace_atomically
from cp_frames._io.duckdb_scans import (
    Batches,
    connect,
    iter_batches,
    quote_identifier,
    quote_literal,
    scan_batches,
)
from cp_frames._io.locations import Location
from cp_frames.errors import InputError

if TYPE_CHECKING:
    from duckdb import DuckDBPyConnection

# Types that Polars lacks or would change. They are read as text, and cast back on writing.
_TEXT_TRANSFER_TYPES = re.compile(
    r"\b(INTERVAL|U?HUGEINT|BIGNUM|BIT|UNION|VARIANT|GEOMETRY|TIME WITH TIME ZONE)\b(?!\" )"
)


def get_sql_types(location: Location) -> dict[str, str]:
    with connect(location.path, read_only=True) as connection:
        columns = connection.execute(
            f"DESCRIBE {_resolve_table_name(connection, location)}"
        ).fetchall()
    return {name: sql_type for name, sql_type, *_ in columns}


def scan_database(location: Location) -> pl.LazyFrame:
    types = get_sql_types(location)

    casts = {name: "VARCHAR" for name in types if _TEXT_TRANSFER_TYPES.match(types[name])}

    def build_query(names: Sequence[str]) -> str:
        return f"SELECT {_build_select_list(names, casts)} FROM {_quote_table_name(location)}"

    def read_batches(names: list[str]) -> Batches:
        with connect(location.path, read_only=True) as connection:
            yield from iter_batches(connection, build_query(names))

    with connect(location.path, read_only=True) as connection:
        empty = connection.sql(build_query(list(types))).limit(0).to_arrow_table()
    return scan_batches(pl.DataFrame(empty).schema, read_batches)


def depends_on(source: Location, target: Location) -> bool:
    """Whether the table `source` is `target`, or a view over that table or file."""
    with connect(source.path, read_only=True) as connection:
        name = _resolve_table_name(connection, source)
        view = connection.execute(
            "SELECT sql FROM duckdb_views() WHERE lower(schema_name || '.' || view_name) = "
            f"lower({quote_literal('.'.join(_split_table_name(source)))})"
        ).fetchone()
        if not target.path.samefile(source.path):
            return bool(view and re.search(rf"['\"/]{re.escape(target.path.name)}['\"]", view[0]))
        dependencies = connection.get_table_names(f"FROM {name}") if view else set()
    is_dependency = _split_table_name(target)[1].lower() in map(str.lower, dependencies)
    return is_dependency or not target.table or name.lower() == _quote_table_name(target).lower()


@contextmanager
def open_transaction(path: Path) -> Iterator[DuckDBPyConnection]:
    """Yield a connection whose changes are committed atomically."""
    if path.exists():
        with connect(path) as connection:
            yield connection.begin()
            connection.commit()
    else:
        with replace_atomically(path) as temporary_path, connect(temporary_path) as connection:
            yield connection
            connection.execute("CHECKPOINT")


def write_database(frame: pl.LazyFrame, location: Location, types: Mapping[str, str]) -> None:
    """Replace a table. `types` are the SQL types of the columns that came from a database."""
    names = frame.collect_schema().names()
    if len({name.lower() for name in names}) < len(names) or "" in names:
        raise InputError(
            "duckdb_column_name_conflict",
            t"DuckDB needs non-empty column names that differ in more than letter case; got "
            t"{names:list}. Write Parquet instead.",
        )
    # The rows may come from this database, which cannot be open for reading and writing at once.
    with create_temporary_directory(location.path.resolve().parent) as directory:
        rows = Path(directory, "rows.parquet")
        pattern = quote_literal(glob.escape(str(rows)))
        frame.sink_parquet(rows, compression="lz4", statistics=False)
        with open_transaction(location.path) as connection:
            connection.execute(
                f"CREATE OR REPLACE TABLE {_quote_table_name(location)} AS "
                f"SELECT {_build_select_list(names, types)} "
                f"FROM read_parquet({pattern}, hive_partitioning = false)"
            )


def _build_select_list(names: Sequence[str], casts: Mapping[str, str]) -> str:
    return ", ".join(
        f"{column}::{casts[name]} AS {column}" if name in casts else column
        for name, column in zip(names, map(quote_identifier, names), strict=True)
    )


def _split_table_name(location: Location) -> tuple[str, str]:
    schema, dot, table = location.table.partition(".")
    return (schema, table) if dot else ("main", schema)


def _quote_table_name(location: Location) -> str:
    return ".".join(map(quote_identifier, _split_table_name(location)))


def _resolve_table_name(connection: DuckDBPyConnection, location: Location) -> str:
    rows = connection.execute(
        "SELECT table_schema || '.' || table_name FROM information_schema.tables ORDER BY ALL"
    ).fetchall()
    if ".".join(_split_table_name(location)).lower() not in {name.lower() for (name,) in rows}:
        tables = [name.removeprefix("main.") for (name,) in rows]
        raise InputError(
            "table_not_found",
            t"{location.address!r} does not exist. The database has the tables [{tables:list}].",
        )
    return _quote_table_name(location)
