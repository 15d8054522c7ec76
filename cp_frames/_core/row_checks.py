"""Checks of each row's values that keep a lazy plan free of Python callbacks."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import polars as pl

from cp_frames._core.frames import Frame
from cp_frames.errors import InputError


@dataclass(frozen=True)
class RowCheck:
    """`create_error` takes `value` in a row where `is_invalid` is true."""

    is_invalid: pl.Expr
    value: pl.Expr
    create_error: Callable[[object], InputError]


def flag_invalid_rows(checks: Sequence[RowCheck]) -> pl.Expr:
    return pl.any_horizontal(check.is_invalid for check in checks)


def validate_rows(plan: pl.LazyFrame, checks: Sequence[RowCheck]) -> None:
    """Raise the error of the first check that some row fails."""
    for check in checks:
        invalid = plan.filter(check.is_invalid).select(check.value).head(1).collect()
        if invalid.height:
            raise check.create_error("null" if invalid.item() is None else invalid.item())


def add_checked_columns(
    frame: Frame,
    plan: pl.LazyFrame,
    columns: dict[str, pl.Expr],
    checks: Sequence[RowCheck],
    temporary: Sequence[str],
) -> Frame:
    """`plan` with `columns` and without its `temporary` ones, collected if `frame` is eager.

    No native expression raises a Python exception. So a lazy plan fails a strict cast of the
    invalid value, in a column whose name is the message, and Polars reports both.
    """
    if isinstance(frame, pl.DataFrame):
        flagged = plan.with_columns(**columns, _cp_is_invalid=flag_invalid_rows(checks)).collect()
        if flagged["_cp_is_invalid"].any():
            validate_rows(plan, checks)
        return flagged.drop(*temporary, "_cp_is_invalid")
    # The checks of several groupings can share one message.
    invalid_values = defaultdict(list)
    for check in checks:
        error = check.create_error("the value that follows")
        text = pl.when(check.is_invalid).then(check.value).cast(pl.String).fill_null("null")
        invalid_values[f"cp_frames: {error} [{error.code}]"].append(
            pl.when(check.is_invalid).then(text)
        )
    guards = {name: pl.coalesce(texts) for name, texts in invalid_values.items()}
    is_valid = pl.all_horizontal(pl.col(name).cast(pl.Enum([])).is_null() for name in guards)
    checked = {name: pl.when(is_valid).then(values) for name, values in columns.items()}
    return plan.with_columns(**guards).with_columns(**checked).drop(*temporary, *guards)
