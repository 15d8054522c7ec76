"""Matching Python values to a calibration's groups, by the rules of `GroupMatcher`."""

import unicodedata
from collections.abc import Sequence
from datetime import UTC, date, datetime
from decimal import Decimal
from numbers import Real
from typing import Any

import numpy as np
import polars as pl

from cp_frames._core.formatting import format_group
from cp_frames._core.matching import cast_to_text, create_near_match_error, is_text
from cp_frames.errors import InputError

# NaN equals no other NaN, so this stands for it in a dict.
_NAN = ("NaN",)


def format_key(value: object) -> str:
    """`cast_to_text` for one value: 1, 1.0 and '1' all give '1'."""
    if isinstance(value, bool | np.bool_):
        return str(value).lower()
    if isinstance(value, float | np.floating | Decimal) and float(value).is_integer():
        return str(int(value))
    return str(value)


def convert_numpy_value(value: Any) -> Any:
    """The Python value of a NumPy scalar. A time in nanoseconds would otherwise be an integer."""
    if isinstance(value, np.datetime64) and np.datetime_data(value.dtype)[0] == "ns":
        value = value.astype("datetime64[us]")
    return value.item() if isinstance(value, np.generic) else value


def _make_hashable(value: Any) -> Any:
    if isinstance(value, datetime) and value.tzinfo:
        return value.astimezone(UTC)  # Within one zone, comparisons ignore a repeated hour.
    return _NAN if value != value else value


def _normalize_key(key: Sequence[Any]) -> tuple[str, ...]:
    texts = ("" if value in (None, _NAN) else format_key(value) for value in key)
    normalized = (unicodedata.normalize("NFC", text).strip().lower() for text in texts)
    return tuple("" if text == "nan" else text for text in normalized)


def _get_kind(value: object) -> str:
    """The values of one kind are comparable with each other."""
    if isinstance(value, datetime):
        return "datetime with a time zone" if value.tzinfo else "datetime without a time zone"
    if isinstance(value, Real | Decimal):
        return "number"
    return "date" if isinstance(value, date) else type(value).__name__


class _KeyColumn:
    """Converts a value to the one that equals it in a group column."""

    def __init__(self, values: pl.Series) -> None:
        distinct = values.drop_nulls().unique()
        stored = distinct.to_list()
        self._name, self._is_text = values.name, is_text(values.dtype)
        self._kind = "str" if self._is_text else _get_kind(stored[0]) if stored else None
        has_texts = values.dtype.is_numeric() or values.dtype in (pl.Boolean, pl.Date)
        self._by_text = dict(zip(cast_to_text(distinct), stored, strict=True)) if has_texts else {}

    def convert_value(self, value: Any) -> Any:
        value = convert_numpy_value(value)
        kind = _get_kind(value)
        if self._is_text and kind in ("number", "date"):
            return format_key(value)
        stored = self._by_text.get(format_key(value))
        if stored is None and value is not None and self._kind not in (None, kind):
            column, expected_type = self._name, self._kind
            raise InputError(
                "wrong_group_type",
                t"Group column {column!r} takes a {expected_type}; got {value!r}. Convert it.",
            )
        return _make_hashable(value if stored is None else stored)


class GroupIndex:
    """Finds a key's row in `groups`, which has distinct rows."""

    def __init__(self, groups: pl.DataFrame) -> None:
        self.names = groups.columns
        self._columns = list(map(_KeyColumn, groups))
        keys = [tuple(map(_make_hashable, key)) for key in groups.rows()]
        self._indices = {key: index for index, key in enumerate(keys)} if self.names else {(): 0}
        self._normalized = {_normalize_key(key): key for key in keys}

    def find_index(self, key: tuple[Any, ...]) -> int | None:
        """None for an unseen group. A near match of a calibrated group is an error."""
        try:
            return self._indices[key]
        except KeyError, TypeError:
            pairs = zip(self._columns, key, strict=True)
            converted = tuple(column.convert_value(value) for column, value in pairs)
        index = self._indices.get(converted)
        if index is None and (near_match := self._normalized.get(_normalize_key(converted))):
            raise create_near_match_error(
                format_group(self.names, key),
                format_group(self.names, near_match),
                "letter case, spaces or how a missing value is written",
            )
        return index
