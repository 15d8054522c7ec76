"""Recognizing calibration rows in SQL, with the arithmetic of `compute_fingerprint`."""

from collections.abc import Sequence

import polars as pl
import sqlalchemy as sa

from cp_frames._calibration.fingerprints import FingerprintMatcher
from cp_frames._core.columns import resolve_columns
from cp_frames._core.matching import convert_values
from cp_frames._core.probabilities.layouts import Layout
from cp_frames._gate.aggregation import AggregationSpec
from cp_frames.integrations._databases.dialects import Dialect, DuckDBDialect, Sql, build_constant
from cp_frames.integrations._databases.tables import DatabaseTable

# A row's match level. Each includes the one before it.
UNCOMPARABLE, COMPARABLE, MATCHED = range(3)
# A CASE over more classes would take longer than the counts.
_MAX_CLASSES = 1_000


class SqlFingerprintMatcher(FingerprintMatcher):
    def build_match_level(self, dialect: Dialect, value: Sql, instant: Sql | None) -> Sql:
        """`value` is what was hashed, and `instant` is the key `cp_instant` of a history."""
        scaled = (value + 1.0) * 1000003.97
        fingerprint = scaled - dialect.floor_number(scaled)
        is_comparable = fingerprint <= self._maxima[0]
        if instant is not None:
            is_comparable = fingerprint <= sa.case(dict(enumerate(self._maxima)), value=instant)
            fingerprint += instant
        levels = [(fingerprint.in_(self._single), build_constant(MATCHED))]
        if self._repeated:
            levels.append((fingerprint.in_(self._repeated), build_constant(UNCOMPARABLE)))
        level = sa.case(*levels, else_=build_constant(COMPARABLE))
        return sa.case((is_comparable, level), else_=build_constant(UNCOMPARABLE))


def select_hashed_value(table: DatabaseTable, spec: AggregationSpec) -> Sql | None:
    """What the task hashes in a labelled row; None if SQL cannot read that in this table."""
    assert spec.calibration is not None
    settings, label = spec.calibration.settings, table.select_column(spec.label)
    if settings.task == "intervals":
        roles = ["prediction"] if "prediction" in settings.inputs else list(settings.inputs)
        names = resolve_columns([settings.inputs[role] for role in roles], table.schema, "model")
        anchors = list(map(table.select_number, names))
        center = anchors[0] if len(anchors) == 1 else (anchors[0] + anchors[1]) * 0.5
        return table.select_number(spec.label) - center
    if not (probabilities := _select_probabilities(table, settings.layout)):
        return None
    if settings.task == "decisions":
        top = table.dialect.select_greatest(probabilities)
        return None if top is None else sa.case((label.is_not(None), top))
    classes = convert_values(settings.layout.classes, table.schema[spec.label])
    cases = dict(zip(classes, probabilities, strict=True))
    cases.pop(None, None)
    return sa.case(cases, value=label) if cases else None


def _select_probabilities(table: DatabaseTable, layout: Layout) -> list[Sql]:
    """Each class's probability; none for a layout that the dialect cannot index."""
    names = resolve_columns(layout.columns, table.schema, "probability")
    column, dtype = table.source.get_column(names[0]), table.schema[names[0]]
    values: Sequence[Sql | None] = []
    if len(layout.classes) > _MAX_CLASSES or layout.transform:
        return []
    if layout.kind == "columns":
        values = list(map(table.source.get_column, names))
    elif layout.kind == "binary":
        complement = 1.0 - sa.cast(column, sa.Double)
        values = [column if position else complement for position in layout.positions or []]
    elif isinstance(dtype, pl.List | pl.Array) and dtype.inner.is_numeric():
        is_json = names[0] in table.json_columns
        values = [
            table.dialect.select_element(column, position, is_json=is_json)
            for position in layout.positions or []
        ]
    elif isinstance(dtype, pl.Struct) and isinstance(table.dialect, DuckDBDialect):
        values = [sa.func.struct_extract(column, name) for name in layout.names or []]
    return [sa.cast(value, sa.Double) for value in values if value is not None]
