"""Joining true labels from a second table to the rows that have predictions."""

from collections.abc import Sequence
from dataclasses import dataclass
from string.templatelib import Template

import polars as pl

from cp_frames._core.columns import find_column, parse_names, resolve_columns, select_column
from cp_frames._core.formatting import format_group
from cp_frames._core.frames import (
    AnyFrame,
    Frame,
    accept_foreign_frames,
    collect_if_eager,
    get_schema,
)
from cp_frames._core.matching import build_text_expression
from cp_frames.errors import InputError, emit_warning


@dataclass(frozen=True)
class LabelJoin:
    rows: pl.LazyFrame
    unmatched_row_count: int
    unmatched_label_count: int

    def describe_unmatched(self) -> Template:
        row_count, label_count = self.unmatched_row_count, self.unmatched_label_count
        return t"{row_count:,} rows match no label, and {label_count:,} labels match no row."


@accept_foreign_frames
def join_labels(
    frame: Frame, labels: AnyFrame, on: str | Sequence[str], label: str = "label"
) -> Frame:
    """Add the column `label` from another table. The keys of both are read now.

    A `CalibrationWarning` counts the rows and labels that have no match.

    Args:
        frame: Rows with predictions.
        labels: A table with the columns `on` and `label`. Its other columns are ignored.
        on: The columns that identify a row in both tables. A null matches nothing.
        label: The column of true labels.

    Returns:
        Every row of `frame` in its order. One without a match has a null label, which the gate
        counts as unchecked.

    Raises:
        InputError: A column is missing, `frame` already has `label`, or a key occurs twice.

    >>> rows, labels = pl.DataFrame({"id": [7, 8]}), pl.DataFrame({"id": [8, 7], "y": ["b", "a"]})
    >>> join_labels(rows, labels, "id", "y").rows()
    [(7, 'a'), (8, 'b')]
    """
    joined = plan_label_join(frame, labels, on, label)
    if joined.unmatched_row_count or joined.unmatched_label_count:
        emit_warning("unmatched_labels", t"{joined.describe_unmatched()}")
    return collect_if_eager(frame, joined.rows)


def plan_label_join(
    frame: AnyFrame, labels: AnyFrame, on: str | Sequence[str] | None, label: str
) -> LabelJoin:
    row_schema, label_schema = get_schema(frame), get_schema(labels)
    if not (names := parse_names(on, "on")):
        raise InputError(
            "join_keys_required", t"{'on':option} must name the columns that identify a row."
        )
    (label,) = resolve_columns([label], label_schema, "label")
    if find_column(label, row_schema):
        raise InputError(
            "label_in_both_tables",
            t"The predictions already have the column {label!r}. Drop it, or omit the labels.",
        )
    row_keys, label_keys = {}, {}
    row_names = resolve_columns(names, row_schema, "key")
    label_names = resolve_columns(names, label_schema, "key")
    for index, (row_name, label_name) in enumerate(zip(row_names, label_names, strict=True)):
        row_key, label_key = select_column(row_name), select_column(label_name)
        if row_schema[row_name] != label_schema[label_name]:
            row_key = build_text_expression(row_key, row_schema[row_name])
            label_key = build_text_expression(label_key, label_schema[label_name])
        row_keys[f"_cp_key_{index}"], label_keys[f"_cp_key_{index}"] = row_key, label_key
    keys = list(row_keys)
    keyed_rows = frame.lazy().with_columns(**row_keys)
    keyed_labels = labels.lazy().select(select_column(label), **label_keys)
    left, right = pl.collect_all([keyed_rows.select(keys), keyed_labels.select(keys)])
    _validate_unique_keys(left, names, "predictions")
    _validate_unique_keys(right, names, "labels")
    match_count = left.join(right, on=keys, how="semi").height
    rows = keyed_rows.join(keyed_labels, on=keys, how="left", maintain_order="left").drop(keys)
    return LabelJoin(rows, left.height - match_count, right.height - match_count)


def _validate_unique_keys(keys: pl.DataFrame, names: Sequence[str], table: str) -> None:
    keys = keys.drop_nulls()
    if keys.n_unique() < keys.height:
        key = format_group(names, keys.filter(keys.is_duplicated()).row(0))
        raise InputError(
            "duplicate_join_key",
            t"The {table} have several rows with {key}. Keep one for each key, or add a column to "
            t"{'on':option}.",
        )
