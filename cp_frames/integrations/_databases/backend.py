"""The gate's counts from one GROUP BY in a database.

The database groups the rows into *cells*, whose rows have the same outcome. Polars evaluates one
representative of each cell, with the code that evaluates a frame, and multiplies by its size.
"""

from collections.abc import Mapping, Sequence
from typing import Any, override

import polars as pl
import sqlalchemy as sa

from cp_frames._classification.set_outcomes import SetOutcomes
from cp_frames._core.columns import find_column, select_column
from cp_frames._core.matching import is_text
from cp_frames._gate.aggregation import AggregationSpec, ReportOptions
from cp_frames._gate.backends import Counts
from cp_frames._gate.counts import SAMPLE_ROWS, count_rows
from cp_frames._regression.interval_outcomes import IntervalOutcomes
from cp_frames.integrations._databases.dialects import Sql, build_constant
from cp_frames.integrations._databases.fingerprints import (
    COMPARABLE,
    MATCHED,
    SqlFingerprintMatcher,
    select_hashed_value,
)
from cp_frames.integrations._databases.interval_sums import build_interval_terms
from cp_frames.integrations._databases.sources import Source
from cp_frames.integrations._databases.tables import DatabaseTable
from cp_frames.integrations._required_columns import RequiredColumns

_CELL_SIZE, _MATCH_LEVEL = "cp_cell_size", "cp_match_level"
_MATCH_TOTALS = {"cp_comparable": COMPARABLE, "cp_matched": MATCHED}


class DatabaseBackend:
    def __init__(
        self, source: Source, calibration: pl.DataFrame | None, options: Mapping[str, Any]
    ) -> None:
        self._table = DatabaseTable(source, RequiredColumns(calibration, options))
        self._calibration, self.schema = calibration, self._table.schema
        self._options = {
            name: value for name, value in options.items() if name in ReportOptions.__annotations__
        }

    def count_rows(self, spec: AggregationSpec) -> Counts:
        schema = {name: self.schema[name] for name in spec.input_columns}
        expected = count_rows(spec, pl.LazyFrame(schema=schema)).collect_schema()
        query = _CellQuery(self._table, spec, has_fingerprints="cp_matched" in expected)
        cells = query.fetch_cells()
        sample = self._fetch_sample(schema, int(cells[_CELL_SIZE].sum()))
        if isinstance(spec.outcomes, IntervalOutcomes):
            counts = cells.with_columns(**spec.keys, cp_rows=_CELL_SIZE)
        else:
            counts = self._evaluate_cells(spec, cells)
        counts = counts.with_columns(
            (pl.col("cp_rows") * (pl.col(_MATCH_LEVEL) >= level)).alias(name)
            for name, level in _MATCH_TOTALS.items()
        )
        if "cp_matched" in expected and not query.matches_fingerprints:
            sampled = count_rows(spec, sample.lazy()).select(pl.sum(*_MATCH_TOTALS)).collect()
            is_first = pl.int_range(pl.len()) == 0
            counts = counts.with_columns(
                (is_first * total.item()).alias(total.name) for total in sampled
            )
        return Counts(_sum_by_keys(counts, expected), sample)

    def _evaluate_cells(self, spec: AggregationSpec, cells: pl.DataFrame) -> pl.DataFrame:
        options: Any = self._options | {"time": spec.time}
        cell_spec = _CellSpec(cells.schema, self._calibration, **options)
        counts = count_rows(cell_spec, cells.lazy()).collect()
        values = counts.columns[counts.columns.index("cp_rows") :]
        return counts.with_columns(
            pl.col(name) * pl.col(_CELL_SIZE) for name in values if counts[name].dtype != pl.String
        )

    def _fetch_sample(self, schema: Mapping[str, pl.DataType], row_count: int) -> pl.DataFrame:
        table = self._table
        query = table.source.build_query(
            *(table.select_column(name).label(f"cp_{index}") for index, name in enumerate(schema))
        )
        if row_count > SAMPLE_ROWS:
            query = table.dialect.sample_rows(query, SAMPLE_ROWS / row_count)
        return table.fetch_frame(query.limit(SAMPLE_ROWS), schema)


class _CellSpec(AggregationSpec):
    """Keeps apart the cells of different sizes, so that their counts can be multiplied."""

    @property
    @override
    def keys(self) -> dict[str, pl.Expr]:
        return super().keys | {name: pl.col(name) for name in (_CELL_SIZE, _MATCH_LEVEL)}


def _sum_by_keys(counts: pl.DataFrame, schema: pl.Schema) -> pl.DataFrame:
    """The columns of `schema`, which is that of `count_rows`, with a row for each key."""
    names = schema.names()
    keys, values = names[: names.index("cp_rows")], names[names.index("cp_rows") :]
    totals = [
        (pl.max(name) if schema[name] == pl.String else pl.sum(name)).cast(schema[name])
        for name in values
    ]
    return counts.group_by(map(select_column, keys)).agg(totals) if keys else counts.select(totals)


class _CellQuery:
    """Each key, minimum and sum is a SQL expression over one row, with its type in Polars."""

    def __init__(self, table: DatabaseTable, spec: AggregationSpec, has_fingerprints: bool) -> None:
        self._table, self._spec = table, spec
        self._keys: dict[str, tuple[Sql, pl.DataType]] = {}
        self._minima: dict[str, tuple[Sql, pl.DataType]] = {}
        self._sums: dict[str, tuple[Sql, pl.DataType]] = {}
        self._restored: list[pl.Expr] = []
        matcher, outcomes = spec.matcher, spec.outcomes
        groups = [*spec.counted_groups, *spec.calibration_groups, *filter(None, [spec.unit])]
        self._add_keys(groups)
        if spec.time is not None:
            self._add_time(spec.time)
        instant = None
        if matcher is not None and matcher.time is not None:
            self._add_time(matcher.time)
            times = list(map(table.dialect.bind_time, matcher.instants))
            instant = _search_sorted(table.select_column(matcher.time), times, 0, len(times))
            self._keys["cp_cell_instant"] = (instant, pl.Int64())
        if isinstance(outcomes, IntervalOutcomes):
            for level in range(len(spec.alphas)):
                for name, term in build_interval_terms(table, outcomes, level).items():
                    self._sums[f"{name}_{level}"] = (term, outcomes.count_types[name])
        else:
            self._add_outcome_keys()
        value = select_hashed_value(table, spec) if has_fingerprints else None
        self.matches_fingerprints = value is not None
        if value is None:
            self._restored.append(pl.lit(0).alias(_MATCH_LEVEL))
        else:
            fingerprints = SqlFingerprintMatcher(spec.levels[0])
            match_level = fingerprints.build_match_level(table.dialect, value, instant)
            self._keys[_MATCH_LEVEL] = (match_level, pl.Int64())

    def _add_keys(self, names: Sequence[str]) -> None:
        for name in names:
            self._keys[name] = (self._table.select_column(name), self._table.schema[name])

    def _add_time(self, name: str) -> None:
        """A cell lies within one period and one calibration, so any of its times represents it."""
        table, dtype = self._table, self._table.schema[name]
        if name in self._keys or not isinstance(dtype, pl.Datetime):
            self._add_keys([name])
            return
        time = table.select_column(name)
        self._minima[name] = (time, dtype)
        if name == self._spec.time:
            bucket = table.dialect.bucket_time(
                time, dtype, "hour" if self._spec.every == "hour" else "day"
            )
            self._keys["cp_cell_period"] = (bucket, pl.Null())

    def _add_outcome_keys(self) -> None:
        """The label and the predictions. The probabilities are for the sample alone."""
        spec, outcomes = self._spec, self._spec.outcomes
        probabilities = spec.calibration.layout.columns if spec.calibration else []
        skipped = {*self._minima, *(find_column(name, spec.schema) for name in probabilities)}
        if isinstance(outcomes, SetOutcomes):
            for level, sets in enumerate(outcomes.sets):
                if sets.name in spec.schema and self._add_set_summary(sets.name, level):
                    skipped.add(sets.name)
        self._add_keys([name for name in spec.input_columns if name not in skipped])

    def _add_set_summary(self, name: str, level: int) -> bool:
        """Group by whether the set contains the label and by its size, if the dialect can."""
        table, label = self._table, self._spec.label
        label_type, set_type = table.schema[label], table.schema[name]
        types: list[Any] = [label_type, getattr(set_type, "inner", None)]
        has_text = all(map(is_text, types))
        if not (has_text or all(dtype.is_integer() for dtype in types)):
            return False
        summary = table.dialect.summarize_set(
            table.source.get_column(name),
            table.select_column(label),
            is_json=name in table.json_columns,
            is_text=has_text,
        )
        if summary is None:
            return False
        contains, size = f"cp_cell_contains_{level}", f"cp_cell_set_size_{level}"
        self._keys |= {contains: (summary[0], pl.Boolean()), size: (summary[1], pl.Int64())}
        # Nulls stand for the members other than the label.
        member = pl.when(contains).then(select_column(label))
        padding = pl.lit(None, label_type).repeat_by(pl.col(size).fill_null(0))
        members = pl.concat_list(member, padding).list.head(pl.col(size).fill_null(0))
        self._restored.append(members.alias(name))
        return True

    def fetch_cells(self) -> pl.DataFrame:
        columns = self._keys | self._minima | self._sums
        # Grouping by the names of a subquery keeps parameters out of the GROUP BY.
        rows = self._table.source.build_query(
            *(value.label(f"cp_{index}") for index, (value, _) in enumerate(columns.values()))
        ).subquery("cp_cells")
        values = dict(zip(columns, rows.c, strict=True))
        keys = [values[name] for name in self._keys]
        query = sa.select(
            *keys,
            *(sa.func.min(values[name]) for name in self._minima),
            *(sa.func.sum(values[name]) for name in self._sums),
            sa.func.count(),
        ).group_by(*keys)
        types = {name: dtype for name, (_, dtype) in columns.items()} | {_CELL_SIZE: pl.Int64()}
        return self._table.fetch_frame(query, types).with_columns(self._restored)


def _search_sorted(value: Sql, bounds: Sequence[object], start: int, stop: int) -> Sql:
    """How many of the ascending `bounds` are not above `value`, by bisection; null for null."""
    if start == stop:
        return build_constant(start)
    middle = (start + stop) // 2
    lower, upper = (
        _search_sorted(value, bounds, *indices) for indices in ((start, middle), (middle + 1, stop))
    )
    if stop - start == len(bounds):
        return sa.case((value < bounds[middle], lower), (value.is_not(None), upper))
    return sa.case((value < bounds[middle], lower), else_=upper)
