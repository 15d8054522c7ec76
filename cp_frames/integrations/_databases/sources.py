"""The rows of a query in a database, and running further queries over them."""

import json
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from decimal import Decimal
from typing import Any, NoReturn, override
from uuid import UUID

import duckdb
import polars as pl
import sqlalchemy as sa
from sqlalchemy.dialects.postgresql.base import PGDialect

from cp_frames.errors import InputError
from cp_frames.integrations._databases.dialects import Query, Sql, get_dialect

_VIEW_NAME = "cp_frames_rows"
_POSTGRESQL_JSON_TYPES = (114, 3802)
# The values of a column from which its type is inferred.
_INFERENCE_ROWS = 100


class Source(ABC):
    def __init__(self, rows: Any, dialect_name: str) -> None:
        """`rows` is a SELECT statement, or anything that can follow FROM."""
        query = rows if isinstance(rows, sa.Select) else sa.select(sa.text("*")).select_from(rows)
        self._rows, self.dialect = query.subquery("cp_source"), get_dialect(dialect_name)

    def get_column(self, name: str) -> Sql:
        """Qualified, since SQLite would resolve a bare name in a subquery's own columns first."""
        return sa.column(sa.quoted_name(name, quote=True), _selectable=self._rows)

    def build_query(self, *columns: Any) -> Query:
        return sa.select(*columns).select_from(self._rows)

    def read_values(self, name: str) -> pl.Series:
        """The first values of a column that are not null."""
        column = self.get_column(name)
        query = self.build_query(column.label("cp_value")).where(column.is_not(None))
        return self.fetch_frame(query.limit(_INFERENCE_ROWS)).to_series().alias(name)

    @abstractmethod
    def read_names(self) -> list[str]:
        """The names of all columns."""

    @abstractmethod
    def fetch_frame(self, query: Query, names: Sequence[str] | None = None) -> pl.DataFrame:
        """The result, with its columns named `names`."""


def _raise_query_error(error: BaseException | None) -> NoReturn:
    message = str(error).partition("\nLINE ")[0].strip()
    raise InputError(
        "database_query_failed", t"The database could not count the rows: {message}"
    ) from error


class SQLAlchemySource(Source):
    """Types are inferred from values, since neither a query nor SQLite declares them."""

    def __init__(self, connection: sa.Connection, rows: Any) -> None:
        super().__init__(rows, connection.dialect.name)
        self._connection = connection
        self._json_columns: set[str] = set()

    @contextmanager
    def _execute_query(self, query: Query) -> Iterator[sa.CursorResult[Any]]:
        try:
            with self._connection.execute(query) as result:
                yield result
        except sa.exc.DBAPIError as error:
            _raise_query_error(error.orig)

    @override
    def read_names(self) -> list[str]:
        with self._execute_query(self.build_query(sa.text("*")).where(sa.false())) as result:
            if self._connection.dialect.name == "postgresql":
                self._json_columns = {
                    column[0]
                    for column in result.cursor.description
                    if column[1] in _POSTGRESQL_JSON_TYPES
                }
            return list(result.keys())

    @override
    def read_values(self, name: str) -> pl.Series:
        """The driver decodes JSON, which must stay distinct from an array."""
        values = super().read_values(name)
        if name not in self._json_columns:
            return values
        return pl.Series(name, map(json.dumps, values.to_list()), pl.String)

    @override
    def fetch_frame(self, query: Query, names: Sequence[str] | None = None) -> pl.DataFrame:
        with self._execute_query(query) as result:
            names, rows = names or list(result.keys()), result.all()
        columns = zip(*rows, strict=True) if rows else [()] * len(names)
        return pl.DataFrame(list(map(_create_series, names, columns, strict=True)))


def _create_series(name: str, values: Sequence[Any]) -> pl.Series:
    """Mixed types, which SQLite allows, become their supertype."""
    series = pl.Series(name, list(map(_convert_value, values)), strict=False)
    if isinstance(series.dtype, pl.Datetime) and series.dtype.time_zone:
        return series.dt.convert_time_zone("UTC")
    return series


def _convert_value(value: Any) -> Any:
    match value:
        case Decimal():
            return float(value)
        case UUID():
            return str(value)
        case list():
            return list(map(_convert_value, value))
    return value


class DuckDBSource(Source):
    """Queries run on the native connection, whose results have Arrow types."""

    def __init__(self, connection: duckdb.DuckDBPyConnection, rows: Any) -> None:
        super().__init__(rows, "duckdb")
        self._connection = connection
        complete_pending_result(connection)

    @override
    def read_names(self) -> list[str]:
        return self._bind_query(self.build_query(sa.text("*"))).columns

    @override
    def fetch_frame(self, query: Query, names: Sequence[str] | None = None) -> pl.DataFrame:
        try:
            frame: pl.DataFrame = self._bind_query(query).pl()
        except duckdb.Error as error:
            _raise_query_error(error)
        return frame.rename(dict(zip(frame.columns, names, strict=True))) if names else frame

    def _bind_query(self, query: Query) -> duckdb.DuckDBPyRelation:
        compiled = query.compile(
            dialect=PGDialect(paramstyle="numeric_dollar"),  # type: ignore[no-untyped-call]
            compile_kwargs={"render_postcompile": True},
        )
        values = compiled.params
        parameters = [values[name] for name in compiled.positiontup or []]
        try:
            return self._connection.sql(str(compiled), params=parameters)
        except duckdb.Error as error:
            _raise_query_error(error)


def complete_pending_result(connection: duckdb.DuckDBPyConnection) -> None:
    """DuckDB runs no query while a result is partly fetched, as after `fetchone`."""
    try:
        connection.sql("SELECT 1").fetchall()
    except duckdb.ResourceInUseException:
        connection.complete()


@contextmanager
def open_duckdb_source(
    connection: duckdb.DuckDBPyConnection, table: str | duckdb.DuckDBPyRelation
) -> Iterator[Source]:
    """A table or view by its name, or a relation."""
    if isinstance(table, str):
        yield DuckDBSource(connection, sa.func.query_table(table).table_valued())
        return
    source = DuckDBSource(connection, sa.table(_VIEW_NAME))
    connection.register(_VIEW_NAME, table)
    try:
        yield source
    finally:
        connection.unregister(_VIEW_NAME)
