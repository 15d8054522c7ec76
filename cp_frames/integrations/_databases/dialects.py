"""The SQL expressions that differ between databases."""

from collections.abc import Sequence
from datetime import date, datetime
from itertools import batched
from typing import Any, Literal, override

import polars as pl
import sqlalchemy as sa
from sqlalchemy.dialects import postgresql

type Sql = sa.ColumnElement[Any]
type Query = sa.Select[Any]
type Bucket = Literal["hour", "day"]


def build_constant(value: int) -> Sql:
    """An integer of the query itself, which unlike a parameter needs no type inference."""
    return sa.literal_column(str(value), sa.Integer)


class Dialect:
    """Standard SQL. Where it lacks a function, the GROUP BY keeps the values themselves."""

    def select_text(self, column: Sql) -> Sql:
        """The column as text that compares by its bytes."""
        return column

    def select_time(self, column: Sql, dtype: pl.DataType) -> Sql:
        return column

    def bind_time(self, value: date) -> object:
        """`value` in a form that compares with the result of `select_time`."""
        return value

    def select_number(self, column: Sql) -> Sql:
        """The column in double precision, with null for NaN."""
        return sa.cast(column, sa.Double)

    def floor_number(self, value: Sql) -> Sql:
        return sa.func.floor(value)

    def select_greatest(self, values: Sequence[Sql]) -> Sql | None:
        return None

    def bucket_time(self, time: Sql, dtype: pl.Datetime, bucket: Bucket) -> Sql:
        """A value that differs between any two times of different hours or days."""
        return time

    def summarize_set(
        self, members: Sql, label: Sql, *, is_json: bool, is_text: bool
    ) -> tuple[Sql, Sql] | None:
        """Whether a set contains the label, and its size. Both hold text, or both integers."""
        return None

    def select_element(self, values: Sql, index: int, *, is_json: bool) -> Sql | None:
        """A list's element at `index`, from 0."""
        return None

    def sample_rows(self, query: Query, fraction: float) -> Query:
        """About `fraction` of the rows, from the whole table."""
        number = sa.func.row_number().over(order_by=sa.select(sa.null()).scalar_subquery())
        *columns, row_number = query.add_columns(number.label("cp_row_number")).subquery().c
        # An odd step does not stay in phase with alternating rows.
        return sa.select(*columns).where(row_number % (round(1 / fraction) | 1) == 0)


class SQLiteDialect(Dialect):
    """Lists are JSON text, and times are ISO 8601 text."""

    @override
    def select_text(self, column: Sql) -> Sql:
        return column.collate("BINARY")

    @override
    def select_time(self, column: Sql, dtype: pl.DataType) -> Sql:
        if dtype == pl.Date:
            return sa.func.date(column)
        return sa.func.strftime("%Y-%m-%d %H:%M:%f000", column)

    @override
    def bind_time(self, value: date) -> object:
        return f"{value:%Y-%m-%d %H:%M:%S.%f}" if isinstance(value, datetime) else str(value)

    @override
    def select_number(self, column: Sql) -> Sql:
        # Any column may hold text, such as '' or 'NA', which a cast would turn into 0.
        is_number = sa.func.typeof(column).in_(["real", "integer"])
        return sa.case((is_number, sa.cast(column, sa.Double)))

    @override
    def floor_number(self, value: Sql) -> Sql:
        # SQLAlchemy replaces SQLite's floor() with a Python function, which is far slower.
        truncated = sa.cast(value, sa.Integer)
        return truncated - sa.cast(value < truncated, sa.Integer)

    @override
    def select_greatest(self, values: Sequence[Sql]) -> Sql:
        # A function takes at most 127 arguments, and max() of one is an aggregate.
        maxima = [sa.func.max(part[0], *part) for part in batched(values, 100, strict=False)]
        return maxima[0] if len(maxima) == 1 else sa.func.max(*maxima)

    @override
    def bucket_time(self, time: Sql, dtype: pl.Datetime, bucket: Bucket) -> Sql:
        return sa.func.substr(time, 1, len("2025-03-31 23" if bucket == "hour" else "2025-03-31"))

    @override
    def summarize_set(
        self, members: Sql, label: Sql, *, is_json: bool, is_text: bool
    ) -> tuple[Sql, Sql]:
        elements = sa.func.json_each(members).table_valued("value")
        contains = sa.exists().where(elements.c.value == label).correlate_except(elements)
        return contains, sa.func.json_array_length(members)

    @override
    def select_element(self, values: Sql, index: int, *, is_json: bool) -> Sql:
        return sa.func.json_extract(values, f"$[{index}]")

    @override
    def sample_rows(self, query: Query, fraction: float) -> Query:
        return query.where(sa.func.random() < int((fraction - 0.5) * 2**64))


class PostgreSQLDialect(Dialect):
    @override
    def select_text(self, column: Sql) -> Sql:
        return sa.cast(column, sa.Text).collate("C")

    @override
    def select_number(self, column: Sql) -> Sql:
        return sa.func.nullif(
            sa.cast(column, sa.Double),
            sa.cast(sa.literal_column("'NaN'"), sa.Double),
            type_=sa.Double,
        )

    @override
    def select_greatest(self, values: Sequence[Sql]) -> Sql:
        return sa.func.greatest(*values)

    @override
    def bucket_time(self, time: Sql, dtype: pl.Datetime, bucket: Bucket) -> Sql:
        return sa.func.date_trunc(
            bucket, sa.func.timezone("UTC", time) if dtype.time_zone else time
        )

    @override
    def summarize_set(
        self, members: Sql, label: Sql, *, is_json: bool, is_text: bool
    ) -> tuple[Sql, Sql] | None:
        if is_json:
            members = sa.cast(members, postgresql.JSONB)
            return members.op("@>")(sa.func.to_jsonb(label)), sa.func.jsonb_array_length(members)
        members = sa.cast(members, postgresql.ARRAY(sa.Text)) if is_text else members
        return label == sa.any_(members), sa.func.cardinality(members)

    @override
    def select_element(self, values: Sql, index: int, *, is_json: bool) -> Sql | None:
        if is_json:
            return sa.cast(values, postgresql.JSONB).op("->>")(build_constant(index))
        return sa.type_coerce(values, postgresql.ARRAY(sa.Double))[build_constant(index + 1)]

    @override
    def sample_rows(self, query: Query, fraction: float) -> Query:
        return query.where(sa.func.random() < fraction)


class DuckDBDialect(PostgreSQLDialect):
    @override
    def bucket_time(self, time: Sql, dtype: pl.Datetime, bucket: Bucket) -> Sql:
        if dtype.time_zone and bucket == "hour":
            # Every local hour starts at a quarter of an hour in UTC, also one that repeats.
            return sa.func.floor(sa.func.epoch(time).op("/")(build_constant(900)))
        return sa.func.date_trunc(bucket, time)

    @override
    def summarize_set(
        self, members: Sql, label: Sql, *, is_json: bool, is_text: bool
    ) -> tuple[Sql, Sql] | None:
        if is_json:
            members = sa.func.from_json(members, '["VARCHAR"]' if is_text else '["DOUBLE"]')
        members = sa.cast(members, postgresql.ARRAY(sa.Text)) if is_text else members
        return sa.func.list_contains(members, label), sa.func.len(members)

    @override
    def select_element(self, values: Sql, index: int, *, is_json: bool) -> Sql | None:
        if is_json:
            return sa.func.json_extract_string(values, f"$[{index}]")
        return sa.func.list_extract(values, build_constant(index + 1))


def get_dialect(name: str) -> Dialect:
    dialects = {"sqlite": SQLiteDialect, "postgresql": PostgreSQLDialect, "duckdb": DuckDBDialect}
    return dialects.get(name, Dialect)()
