"""Matching labels and groups between tables that store them in different types."""

from collections.abc import Sequence

import polars as pl

from cp_frames._core.columns import Schema, get_key_names, resolve_columns, select_column
from cp_frames._core.formatting import format_group
from cp_frames._core.periods import localize_time
from cp_frames.errors import InputError

MISSING_LABEL_MARKERS = ("", "NA", "N/A", "NaN", "nan", "null", "NULL")

_BOOLEANS = {"true": True, "1": True, "false": False, "0": False}


def is_text(dtype: pl.DataType) -> bool:
    return isinstance(dtype, pl.String | pl.Enum | pl.Categorical)


def build_text_expression(values: pl.Expr, dtype: pl.DataType) -> pl.Expr:
    """One text for a value in any type: 1, 1.0 and '1' all give '1'."""
    if not (dtype.is_float() or dtype.is_decimal()):
        return values.cast(pl.String)
    number = values if dtype.is_float() else values.cast(pl.Float64)
    integer = pl.when(number == number.floor()).then(number.cast(pl.Int64, strict=False))
    return integer.cast(pl.String).fill_null(number.cast(pl.String))


def cast_to_text(values: pl.Series) -> pl.Series:
    if values.dtype.is_float() or values.dtype.is_decimal():
        return values.to_frame().select(build_text_expression(pl.first(), values.dtype)).to_series()
    return values.cast(pl.String)


def find_missing_label_markers(classes: pl.Series) -> list[str]:
    """The texts that mean a missing label: those that equal no class in any letter case."""
    names = set(cast_to_text(classes).str.to_lowercase())
    return [marker for marker in MISSING_LABEL_MARKERS if marker.lower() not in names]


def convert_values(values: pl.Series, dtype: pl.DataType) -> pl.Series:
    """The values in another type, with null for those that it cannot hold."""
    if values.dtype == dtype:
        return values
    if values.dtype == pl.Boolean and dtype.is_numeric():
        return values.cast(pl.Int8).cast(dtype)
    if values.dtype.is_temporal() and dtype.is_temporal():
        return _convert_temporal(values, dtype)
    text = cast_to_text(values)
    if dtype == pl.Boolean:
        lower = text.str.to_lowercase()
        return lower.replace_strict(_BOOLEANS, default=None, return_dtype=pl.Boolean)
    if dtype == pl.Date:
        return text.str.to_date("%Y-%m-%d", strict=False)
    if dtype.is_temporal() or dtype == pl.Null:
        return pl.Series(values.name, dtype=dtype).extend_constant(None, len(values))
    if dtype.is_integer():
        text = text.str.replace(r"\.0+$", "")
    return text.cast(dtype, strict=False)


def _convert_temporal(values: pl.Series, dtype: pl.DataType) -> pl.Series:
    """A date or naive time stands for local time in the other table's zone, not for UTC."""
    if _has_time_zone(values.dtype) and not _has_time_zone(dtype):
        values = values.dt.replace_time_zone(None)
    elif isinstance(dtype, pl.Datetime) and dtype.time_zone and not _has_time_zone(values.dtype):
        return values.to_frame().select(localize_time(pl.first(), dtype)).to_series()
    return values.cast(dtype, strict=False)


def _has_time_zone(dtype: pl.DataType) -> bool:
    return isinstance(dtype, pl.Datetime) and dtype.time_zone is not None


def convert_exactly(values: pl.Series, dtype: pl.DataType, subject: str) -> pl.Series:
    """Like `convert_values`, but a value that would not come back the same is an error."""
    converted = convert_values(values, dtype)
    if values.dtype != dtype:
        inexact = values.filter(convert_values(converted, values.dtype).ne_missing(values))
        if len(inexact):
            value, other_type = inexact[0], dtype
            raise InputError(
                "inexact_conversion",
                t"{subject} has type {values.dtype} in one table and {other_type} in the other, "
                t"and {value!r} has no exact counterpart. Cast the column to one type in both.",
            )
    return converted


def find_common_type(dtype: pl.DataType, other: pl.DataType) -> pl.DataType:
    """The type to compare in: the data's own, widened so that it holds the other's values."""
    if dtype == other or other == pl.Null:
        return dtype
    if dtype == pl.Null:
        return other
    if is_text(dtype):
        return pl.String()
    return find_wide_integer_type(dtype, other) if dtype.is_integer() else dtype


def find_wide_integer_type(*types: pl.DataType) -> pl.DataType:
    """An integer type that holds the values of all these."""
    return pl.Int128() if {*types} & {pl.UInt64(), pl.Int128()} else pl.Int64()


def validate_no_near_matches(
    unknown: pl.DataFrame, known: pl.DataFrame, names: Sequence[str]
) -> None:
    """Raise where a row of `unknown` is a row of `known`, after normalization."""
    if not any(is_text(dtype) or dtype.is_float() for dtype in unknown.dtypes):
        return

    def normalize_keys(table: pl.DataFrame, name: str) -> pl.DataFrame:
        return table.select(_normalize_text(pl.all()), pl.struct(pl.all()).alias(name))

    known = known.rename(dict(zip(known.columns, unknown.columns, strict=True)))
    matches = normalize_keys(unknown, "cp_actual").join(
        normalize_keys(known, "cp_expected"),
        on=unknown.columns,
        nulls_equal=True,
        maintain_order="left",
    )
    if matches.height:
        actual, expected = (
            list(matches[role][0].values()) for role in ("cp_actual", "cp_expected")
        )
        same_nulls = actual.count(None) == expected.count(None)
        difference = "letter case or spaces" if same_nulls else "how a missing value is written"
        unknown_key, known_key = format_group(names, actual), format_group(names, expected)
        raise create_near_match_error(unknown_key, known_key, difference)


def _normalize_text(values: pl.Expr) -> pl.Expr:
    text = values.cast(pl.String).str.normalize("NFC").str.strip_chars().str.to_lowercase()
    return text.replace(["", "nan"], None)


def build_normalized_key(keys: Sequence[pl.Expr]) -> pl.Expr:
    """One text for the key columns, which near matches share."""
    return pl.concat_str((_normalize_text(key).fill_null("") for key in keys), separator="\x1f")


def create_near_match_error(unknown_key: str, known_key: str, difference: str) -> InputError:
    return InputError(
        "near_match",
        t"{unknown_key} is not known, but {known_key} is, and they differ only in {difference}. "
        t"Write them identically.",
    )


def validate_label_spelling(unknown: pl.Series, classes: pl.Series, name: str) -> None:
    """Raise where labels that are no class are near matches of one."""
    validate_no_near_matches(unknown.to_frame("cp_label"), classes.to_frame(), [name])
    if is_text(unknown.dtype) and not is_text(classes.dtype):
        convert_exactly(unknown, classes.dtype, f"Label column {name!r}")


class GroupMatcher:
    """Finds the calibrated group of each row of a table."""

    def __init__(self, groups: pl.DataFrame, schema: Schema) -> None:
        self.columns = resolve_columns(groups.columns, schema, "group")
        self.keys = get_key_names(groups.width)
        self.added = [*self.keys, "_cp_group"] if self.keys else []
        self._stored_types = groups.dtypes
        pairs = zip(self.keys, self.columns, groups, strict=True)
        self.known = pl.DataFrame(
            {
                key: convert_exactly(
                    values, find_common_type(schema[name], values.dtype), f"Group column {name!r}"
                )
                for key, name, values in pairs
            }
        )

    def attach(self, frame: pl.LazyFrame) -> pl.LazyFrame:
        """Add the key columns and `_cp_group`: the group's index, or null if it is unseen."""
        if not self.keys:
            return frame
        pairs = zip(self.columns, self.known.schema.items(), strict=True)
        keyed = frame.with_columns(
            select_column(name).cast(dtype).alias(key) for name, (key, dtype) in pairs
        )
        return keyed.join(
            self.known.lazy().with_row_index("_cp_group"),
            on=self.keys,
            how="left",
            nulls_equal=True,
            maintain_order="left",
        )

    def validate_unseen_groups(self, unseen: pl.DataFrame) -> None:
        """Raise where the keys of unseen groups are near matches of calibrated groups."""
        unseen = unseen.select(self.keys).unique(maintain_order=True)
        validate_no_near_matches(unseen, self.known, self.columns)
        for name, values, stored in zip(self.columns, unseen, self._stored_types, strict=True):
            if is_text(values.dtype) and not is_text(stored) and stored != pl.Null:
                convert_exactly(values, stored, f"Group column {name!r}")
