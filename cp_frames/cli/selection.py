"""The options that choose which rows a report is about."""

from dataclasses import dataclass
from datetime import date, datetime
from typing import Annotated, Any

import polars as pl

from cp_frames._core.columns import resolve_columns, select_column
from cp_frames._core.periods import (
    align_times,
    create_null_time_error,
    localize_time,
    resolve_time_column,
)
from cp_frames.cli.options import StringList, define_option
from cp_frames.errors import InputError, Option


def _define_option(help: str, metavar: str) -> Any:
    return define_option(help, metavar, panel="Rows")


@dataclass
class SelectionOptions:
    labels: Annotated[
        str | None, _define_option("A second table that holds the true labels.", "TABLE")
    ] = None
    on: Annotated[
        StringList, _define_option("The columns that identify a row in both tables.", "COLUMNS")
    ] = None
    where: Annotated[
        str | None, _define_option("A SQL condition, such as: region = 'north'.", "SQL")
    ] = None
    since: Annotated[str | None, _define_option("Keep rows from this time on.", "ISO_TIME")] = None
    until: Annotated[str | None, _define_option("Keep rows before this time.", "ISO_TIME")] = None
    row_time: Annotated[
        str | None, _define_option("The column for --since and --until. Default: --time.", "COLUMN")
    ] = None

    @property
    def has_time_range(self) -> bool:
        return self.since is not None or self.until is not None

    def parse_condition(self) -> pl.Expr:
        try:
            return pl.lit(True) if self.where is None else pl.sql_expr(self.where)
        except pl.exceptions.PolarsError as error:
            raise self._create_condition_error(error) from error

    def select_rows(self, rows: pl.LazyFrame, time: str | None) -> pl.LazyFrame:
        """The rows that pass `where`, and whose column `time` is in [`since`, `until`)."""
        if self.where is not None:
            condition = self.parse_condition()
            resolve_columns(condition.meta.root_names(), rows.collect_schema(), "--where")
            try:
                rows.clear().filter(condition).collect()
            except pl.exceptions.PolarsError as error:
                raise self._create_condition_error(error) from error
            rows = rows.filter(condition)
        if not self.has_time_range:
            return rows
        if time is None:
            raise InputError(
                "time_range_without_time",
                t"{'since':option} and {'until':option} need a time column. Pass "
                t"{'row_time':option}.",
            )
        schema = rows.collect_schema()
        time = resolve_time_column(time, schema)
        times = select_column(time)
        # A filter would drop such rows from every run, so that they were never checked.
        if rows.select(times.has_nulls()).collect().item():
            raise create_null_time_error(time)
        if self.since is not None:
            rows = rows.filter(times >= _parse_bound("since", self.since, schema[time], time))
        if self.until is not None:
            rows = rows.filter(times < _parse_bound("until", self.until, schema[time], time))
        return rows

    def _create_condition_error(self, error: Exception) -> InputError:
        cause = str(error).splitlines()[0]
        return InputError(
            "invalid_condition",
            t"{Option('where', self.where)} is no SQL condition on this table. {cause}",
        )


def _parse_bound(option: str, text: str, dtype: pl.DataType, column: str) -> pl.Expr:
    try:
        bound: date = datetime.fromisoformat(text)
    except ValueError as error:
        raise InputError(
            "invalid_time_bound",
            t"{Option(option, text)} must be a time such as 2025-03-31 or 2025-03-31T13:30.",
        ) from error
    bounds = pl.Series([bound])
    if isinstance(dtype, pl.Datetime):
        has_offset = getattr(bounds.dtype, "time_zone", None) is not None
        if dtype.time_zone and not has_offset:
            return localize_time(pl.lit(bound), dtype)
    return pl.lit(align_times(bounds, dtype, column)).first()
