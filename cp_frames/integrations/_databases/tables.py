"""A database's rows with Polars types: JSON text as lists, and ISO 8601 text as times."""

from collections.abc import Mapping
from contextlib import suppress
from datetime import datetime

import polars as pl

from cp_frames._io.parsing import parse_json
from cp_frames.errors import InputError
from cp_frames.integrations._databases.dialects import Query, Sql, SQLiteDialect
from cp_frames.integrations._databases.sources import Source
from cp_frames.integrations._required_columns import RequiredColumns

_JSON_EXAMPLE = '["cat", "dog"]'


class DatabaseTable:
    """Only the `required` columns are read, and the others have the type Null."""

    def __init__(self, source: Source, required: RequiredColumns) -> None:
        self.source, self.dialect = source, source.dialect
        self.json_columns: set[str] = set()
        self.schema: dict[str, pl.DataType] = {
            name: self._infer_type(name, required) if name in required else pl.Null()
            for name in source.read_names()
        }

    def _infer_type(self, name: str, required: RequiredColumns) -> pl.DataType:
        values = self.source.read_values(name)
        dtype, is_text = values.dtype, values.dtype == pl.String and len(values) > 0
        if required.is_time(name):
            if is_text and isinstance(self.dialect, SQLiteDialect):
                return _infer_time_type(values[0])
            return pl.Date() if dtype == pl.Null else dtype
        if is_text and required.may_be_list(name) and values.str.contains(r"^\s*\[").any():
            with suppress(InputError):  # A label may be text such as "[0, 5)".
                dtype = parse_json(values.filter(values.str.contains(r"^\s*\[")), None, "").dtype
                self.json_columns.add(name)
        if dtype == pl.String and not is_text and required.is_set(name):
            self.json_columns.add(name)
            return pl.List(pl.String)
        if dtype == pl.List(pl.Null) or (dtype == pl.Null and required.is_set(name)):
            return pl.List(pl.String)
        return dtype

    def select_column(self, name: str) -> Sql:
        """The column in a form that `fetch_frame` converts to its type."""
        column, dtype = self.source.get_column(name), self.schema[name]
        if dtype == pl.String or name in self.json_columns:
            return self.dialect.select_text(column)
        return self.dialect.select_time(column, dtype) if dtype.is_temporal() else column

    def select_number(self, name: str) -> Sql:
        return self.dialect.select_number(self.source.get_column(name))

    def fetch_frame(self, query: Query, types: Mapping[str, pl.DataType]) -> pl.DataFrame:
        """The result of `query`, whose columns get the names and types of `types`, unless Null."""
        frame = self.source.fetch_frame(query, list(types))
        return pl.DataFrame([_convert_column(frame[name], dtype) for name, dtype in types.items()])


def _infer_time_type(text: str) -> pl.DataType:
    try:
        has_zone = datetime.fromisoformat(text).tzinfo is not None
    except ValueError:
        return pl.String()
    is_date = len(text) <= len("2025-03-31")
    return pl.Date() if is_date else pl.Datetime("us", "UTC" if has_zone else None)


def _convert_column(values: pl.Series, dtype: pl.DataType) -> pl.Series:
    if dtype == pl.Null:
        return values
    if values.dtype == pl.String and isinstance(dtype, pl.List):
        return parse_json(values, dtype, _JSON_EXAMPLE)
    if values.dtype == pl.String and isinstance(dtype, pl.Datetime):
        return values.str.to_datetime(time_unit="us").dt.replace_time_zone(dtype.time_zone)
    if values.dtype == pl.String and dtype == pl.Date:
        return values.str.to_date()
    converted = values.cast(dtype, strict=False)
    if dtype.is_integer() and values.dtype.is_float() and not converted.eq_missing(values).all():
        return values  # In SQLite, the first values of a column of numbers may all be integers.
    return converted
