"""Overlapping groups: one calibration for each grouping, stacked into one table."""

from collections.abc import Callable, Iterable, Sequence

import polars as pl

from cp_frames._calibration.builder import TableBuilder
from cp_frames._calibration.table import format_grouping
from cp_frames._core.columns import Schema, parse_names, resolve_group_columns, select_column
from cp_frames._core.frames import Frame, collect_if_eager
from cp_frames._core.limits import validate_limit
from cp_frames.errors import InputError, Option

type GroupingSets = Sequence[str | Sequence[str]]

_MAX_GROUPINGS = 32


def calibrate_groupings(
    frame: Frame,
    schema: Schema,
    grouping_sets: GroupingSets,
    create_builder: Callable[[list[str]], TableBuilder],
    **excluded_options: object,
) -> Frame:
    """`create_builder` takes one grouping's columns. No `excluded_options` may be set."""
    for option, value in excluded_options.items():
        if value is not None:
            raise InputError(
                "option_with_grouping_sets",
                t"{'grouping_sets':option} cannot be combined with {option:option}. Omit one.",
            )
    groupings = _parse_groupings(grouping_sets, schema)
    tables, names = [], list(dict.fromkeys(name for columns in groupings for name in columns))
    for columns in groupings:
        builder = create_builder(columns)
        builder.grouping_sets = groupings
        table = builder.calibrate(frame).lazy()
        tables.append(
            table.select(
                pl.lit(format_grouping(columns)).alias("grouping"),
                *(
                    select_column(name)
                    if name in columns
                    else pl.lit(None, schema[name]).alias(name)
                    for name in names
                ),
                *(select_column(name) for name in builder.assembler.schema if name not in columns),
            )
        )
    return collect_if_eager(frame, pl.concat(tables))


def find_grouping_columns(rows: pl.DataFrame, names: Sequence[str]) -> dict[str, list[str]]:
    """Each grouping's columns among the group columns `names`; empty without groupings."""
    if list(names[:1]) != ["grouping"] or rows.schema["grouping"] != pl.String:
        return {}
    columns = {
        grouping: [name for name in names[1:] if f", {name}, " in f", {grouping}, "]
        for grouping in rows["grouping"].drop_nulls().unique()
    }
    # Otherwise `grouping` is a column of the user's.
    return columns if all(columns.values()) else {}


def _parse_groupings(grouping_sets: GroupingSets, schema: Schema) -> list[list[str]]:
    is_list = isinstance(grouping_sets, Iterable) and not isinstance(grouping_sets, str)
    groupings = [
        resolve_group_columns(parse_names(columns, "grouping_sets"), schema, ["grouping"])
        for columns in (grouping_sets if is_list else [])
    ]
    validate_limit(len(groupings), _MAX_GROUPINGS, "groupings", "Use fewer.")
    distinct_count = min(len(set(map(key, groupings))) for key in (frozenset, format_grouping))
    if not groupings or not all(groupings) or distinct_count < len(groupings):
        raise InputError(
            "invalid_grouping_sets",
            t"{Option('grouping_sets', grouping_sets)} must list different groupings of at least "
            t"one column each, as in [['sex'], ['race']].",
        )
    return groupings
