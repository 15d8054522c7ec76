"""A pandas frame for the gate, with only the columns that it reads converted, and each once."""

from collections.abc import Mapping
from typing import Any

import pandas as pd
import polars as pl
import pyarrow as pa

from cp_frames._core.frames import AnyFrame
from cp_frames.errors import InputError
from cp_frames.integrations._required_columns import RequiredColumns


class PandasColumns:
    def __init__(self, frame: pd.DataFrame) -> None:
        self._columns = {str(name): values for name, values in frame.items()}
        if len(self._columns) < frame.shape[1]:
            columns = frame.columns
            raise InputError(
                "duplicate_pandas_columns",
                t"The columns {columns:list} contain a duplicate name. Rename or drop one.",
            )
        self._converted: dict[str, pl.Series] = {}

    def convert_required(
        self, calibration: pl.DataFrame | None, options: Mapping[str, Any]
    ) -> AnyFrame:
        """The label, group, time, unit, prediction, model output and weight columns."""
        required = RequiredColumns(calibration, options)
        columns = [self._get_column(name) for name in self._columns if name in required]
        # A pandas column without values has no type.
        return pl.DataFrame(
            [
                values.cast(pl.List(pl.String))
                if values.dtype == pl.Null and required.is_set(values.name)
                else values
                for values in columns
            ]
        )

    def _get_column(self, name: str) -> pl.Series:
        if name not in self._converted:
            self._converted[name] = _restore_integers(_convert_column(name, self._columns[name]))
        return self._converted[name]


def _convert_column(column: str, values: pd.Series) -> pl.Series:
    """NaN, None, NA and NaT all become null."""
    if isinstance(values.dtype, pd.CategoricalDtype) and isinstance(
        values.cat.categories, pd.IntervalIndex
    ):
        values = values.cat.rename_categories(str)
    if isinstance(values.dtype, pd.SparseDtype):
        values = values.sparse.to_dense()
    try:
        array = pa.array(values, from_pandas=True)
        if pa.types.is_dictionary(array.type):
            array = array.cast(array.type.value_type)
        return pl.Series(column, array)
    except (pa.ArrowException, OverflowError, pl.exceptions.PolarsError) as error:
        raise InputError(
            "unreadable_pandas_column",
            t"Column {column!r} cannot be read: {error}. Cast it to one primitive type.",
        ) from error


def _restore_integers(values: pl.Series) -> pl.Series:
    """pandas stores integers with nulls as floats: cast them back."""
    if not (values.dtype.is_float() and values.has_nulls()):
        return values
    integers = values.cast(pl.Int64, strict=False)
    return integers if integers.eq_missing(values).all() else values
