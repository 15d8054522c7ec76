"""Polars schemas for the tables that cp_frames reads and writes, with the same input checks."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import pandera.polars as pa
import polars as pl

from cp_frames._calibration.formats.format_1 import CALIBRATION_COLUMNS
from cp_frames._calibration.table import Calibration
from cp_frames._classification.labelled_rows import LabelledRows
from cp_frames._classification.options import parse_options
from cp_frames._classification.outcomes import find_label_index, find_sets
from cp_frames._classification.scores import get_score
from cp_frames._core.columns import parse_names, resolve_column
from cp_frames._core.frames import AnyFrame
from cp_frames._core.probabilities import bind_layout
from cp_frames._core.probabilities.classes import Classes
from cp_frames._core.probabilities.layouts import find_layout
from cp_frames.errors import InputError, format_values
from cp_frames.integrations.pandera._table_check import CheckFailure, TableCheck, register_check

type NamedProbs = str | Sequence[str] | Mapping[Any, str]

_MAX_FAILURE_CASES = 100


def probability_schema(
    probs: NamedProbs, *, label: str | None = None, classes: Classes | None = None, prefix: str = ""
) -> pa.DataFrameSchema:
    """A schema for rows of probabilities, named as for `calibrate`.

    Args:
        probs: As for `calibrate`, like `classes` and `prefix`, but not a selector.
        label: A column in which each row must have one of the classes.

    Returns:
        A schema that requires non-null probabilities in [0, 1] that sum to 1 in each row.
    """
    names = parse_names(probs.values() if isinstance(probs, Mapping) else probs, "probs")
    check = probability_check(
        probs=dict(probs) if isinstance(probs, Mapping) else names,
        label=label,
        classes=None if classes is None else pl.Series(classes).to_list(),
        prefix=prefix,
    )
    return _create_schema("probabilities", names if label is None else [*names, label], check)


def calibration_schema() -> pa.DataFrameSchema:
    """A schema for a calibration that `sets` accepts: complete, of a known format and method."""
    return _create_schema(
        "calibration", [*CALIBRATION_COLUMNS, "cp_format", "cp_settings"], calibration_check()
    )


def prediction_set_schema(
    classes: Classes | AnyFrame, *, sets: str = "prediction_set"
) -> pa.DataFrameSchema:
    """A schema for rows whose set lists distinct labels of these classes, or of a calibration's."""
    known = (
        Calibration(classes).layout.classes
        if isinstance(classes, pl.DataFrame | pl.LazyFrame)
        else classes
    )
    check = prediction_set_check(classes=pl.Series(known).to_list(), sets=sets)
    return _create_schema("prediction sets", [sets], check)


def _create_schema(name: str, columns: Iterable[str], check: TableCheck) -> pa.DataFrameSchema:
    # The check resolves and validates the columns: also in another letter case, and on a LazyFrame.
    declared = {column: pa.Column(nullable=True, required=False) for column in columns}
    return pa.DataFrameSchema(declared, checks=[check], name=name)


def probability_check(**arguments: Any) -> TableCheck:
    return TableCheck("probability_check", _validate_probabilities, **arguments)


def calibration_check() -> TableCheck:
    return TableCheck("calibration_check", _validate_calibration)


def prediction_set_check(**arguments: Any) -> TableCheck:
    return TableCheck("prediction_set_check", _find_invalid_sets, **arguments)


def _validate_probabilities(
    table: pl.LazyFrame, probs: NamedProbs, label: str | None, classes: Any, prefix: str
) -> None:
    _validate_not_empty(table)
    schema = table.collect_schema()
    if label is not None:
        LabelledRows(
            schema, label, probs, parse_options(classes=classes, prefix=prefix)
        ).validate_values(table)
        return
    # Without labels, the classes of a single numeric column are 0 and 1.
    unnamed = classes is None and isinstance(probs, list) and len(probs) == 1
    binary = unnamed and schema[resolve_column(probs[0], schema, "probability")].is_numeric()
    label_type = pl.Int64() if binary else pl.String()
    row = bind_layout(find_layout(schema, probs, classes, prefix, label_type), schema)
    for batch in table.select(row.select_batch_input()).collect_batches():
        for _ in row.iterate_blocks(batch.to_series()):
            pass


def _validate_calibration(table: pl.LazyFrame) -> None:
    get_score(Calibration(table).settings.method)


def _find_invalid_sets(table: pl.LazyFrame, classes: list[Any], sets: str) -> CheckFailure | None:
    _validate_not_empty(table)
    known = pl.Series(classes)
    set_column = find_sets(table.collect_schema(), sets, None, known, only=True)
    assert isinstance(set_column.dtype, pl.List)
    label_index = find_label_index(pl.element(), set_column.dtype.inner, known)  # type: ignore[arg-type]
    indices = set_column.lists.list.eval(label_index)
    valid = indices.list.drop_nulls().list.n_unique() == set_column.lists.list.len()
    numbered = table.select(set_column.lists.alias("set"), valid.alias("valid")).with_row_index(
        "row"
    )
    invalid_rows = (
        numbered.filter(~pl.col("valid").fill_null(False)).head(_MAX_FAILURE_CASES).collect()
    )
    if not invalid_rows.height:
        return None
    row_index, labels, _ = invalid_rows.row(0)
    return CheckFailure(
        f"Column {set_column.name!r} holds {labels} in row {row_index:,}, but a set lists distinct "
        f"labels of {format_values(classes)}. Predict the sets again.",
        invalid_rows.drop("valid"),
    )


def _validate_not_empty(table: pl.LazyFrame) -> None:
    if table.head(1).collect().is_empty():
        raise InputError("empty_table", t"The table has no rows, so there is nothing to check.")


for _factory in (probability_check, calibration_check, prediction_set_check):
    register_check(_factory)
