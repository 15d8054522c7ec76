"""Count backends: the one aggregation over scored rows, wherever those rows are held."""

from dataclasses import dataclass
from typing import Protocol

import polars as pl

from cp_frames._core.columns import Schema, select_column
from cp_frames._core.frames import AnyFrame, get_schema
from cp_frames._core.limits import validate_estimated_group_count
from cp_frames._gate.aggregation import AggregationSpec
from cp_frames._gate.counts import count_rows, sample_rows


@dataclass(frozen=True)
class Counts:
    """The `table` that `count_rows` defines, and a `sample` of the rows that were counted."""

    table: pl.DataFrame
    sample: pl.DataFrame


class CountBackend(Protocol):
    """Scored rows in some engine. Everything after the counts happens in Polars."""

    @property
    def schema(self) -> Schema: ...

    def count_rows(self, spec: AggregationSpec) -> Counts: ...


class PolarsBackend:
    """Counts and samples a frame in one pass."""

    def __init__(self, frame: AnyFrame) -> None:
        self._frame, self.schema = frame, get_schema(frame)

    def count_rows(self, spec: AggregationSpec) -> Counts:
        if spec.by and not spec.has_groupings:
            validate_estimated_group_count(self._frame, spec.by)
        rows = self._frame.select(map(select_column, spec.input_columns))
        if isinstance(rows, pl.DataFrame):
            return Counts(count_rows(spec, rows.lazy()).collect(), sample_rows(rows))
        rows = rows.cache()
        return Counts(*pl.collect_all([count_rows(spec, rows), sample_rows(rows)]))
