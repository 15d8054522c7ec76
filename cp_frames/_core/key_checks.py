"""Native checks that group keys written as text convert exactly to the calibration's type."""

from functools import partial

import polars as pl

from cp_frames._core.matching import GroupMatcher, build_text_expression, convert_exactly, is_text
from cp_frames._core.row_checks import RowCheck
from cp_frames.errors import InputError


def build_conversion_checks(groups: GroupMatcher) -> list[RowCheck]:
    """For a plan from `groups.attach`: text such as '1.0' or '01' must not miss the group 1."""
    checks = []
    for name, key, stored in zip(groups.columns, groups.known, groups._stored_types, strict=True):
        if is_text(key.dtype) and not is_text(stored) and stored != pl.Null:
            text = pl.when(pl.col("_cp_group").is_null()).then(key.name)
            is_inexact = _build_round_trip(text, stored).ne_missing(text)
            checks.append(
                RowCheck(is_inexact, text, partial(_create_conversion_error, name, stored))
            )
    return checks


def _build_round_trip(text: pl.Expr, dtype: pl.DataType) -> pl.Expr:
    """`text` converted to `dtype` and back, or null where it does not convert."""
    if dtype == pl.Boolean:
        return pl.when(text.is_in(["true", "false"])).then(text)
    if dtype == pl.Date:
        return text.str.to_date("%Y-%m-%d", strict=False).cast(pl.String)
    return build_text_expression(text.cast(dtype, strict=False), dtype)


def _create_conversion_error(name: str, dtype: pl.DataType, value: object) -> InputError:
    try:
        convert_exactly(pl.Series([value]), dtype, f"Group column {name!r}")
    except InputError as error:
        return error
    raise AssertionError(f"{value!r} converts exactly to {dtype}, but was flagged as inexact.")
