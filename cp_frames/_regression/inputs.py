"""A regressor's output columns, and the score that each method makes of them."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from typing import Literal, get_args

import polars as pl

from cp_frames._calibration.settings import Settings
from cp_frames._core.columns import Schema, resolve_column, select_column
from cp_frames._core.frames import AnyFrame
from cp_frames._core.options import validate_choice
from cp_frames._core.row_checks import RowCheck
from cp_frames.errors import InputError, Option

IntervalMethod = Literal["absolute", "normalized", "cqr", "signed"]
Side = Literal["both", "lower", "upper"]

TAILS = ("lower", "upper")
# The model outputs that each method reads, for two-sided intervals.
METHOD_ROLES: Mapping[str, tuple[str, ...]] = {
    "absolute": ("prediction",),
    "normalized": ("prediction", "scale"),
    "cqr": TAILS,
    "signed": ("prediction",),
}
_ORDER_SAMPLE_SIZE = 100_000
_MAX_IGNORED_CROSSED_ROWS = 10


def choose_method(method: str | None, side: str, roles: set[str]) -> str:
    """The method that fits the roles of the given columns, and `method` if that is given."""
    validate_choice("method", method, [None, *get_args(IntervalMethod)])
    validate_choice("side", side, get_args(Side))
    for name, method_roles in METHOD_ROLES.items():
        expected = {side} if name == "cqr" and side != "both" else set(method_roles)
        if roles == expected and method in (None, name):
            return name
    given = sorted(roles)
    raise InputError(
        "interval_columns",
        t"The columns for {given:list} do not fit {Option('method', method)} with "
        t"{Option('side', side)}. Pass {'prediction':option} for absolute or signed, with "
        t"{'scale':option} for normalized; or, for cqr, {'lower':option} and {'upper':option} "
        t"(only that side's, if one-sided).",
    )


def resolve_numeric_column(name: str, schema: Schema, role: str) -> str:
    column = resolve_column(name, schema, role)
    if not (dtype := schema[column]).is_numeric() and dtype != pl.Null:
        raise InputError(
            "non_numeric_column",
            t"The {role} column {column!r} has type {dtype}, but intervals need numbers. Read or "
            t"cast it as Float64.",
        )
    return column


def select_number(name: str) -> pl.Expr:
    return select_column(name).cast(pl.Float64)


@dataclass(frozen=True)
class IntervalInputs:
    """`columns` maps the roles prediction, scale, lower and upper to the table's columns."""

    method: str
    side: str
    columns: Mapping[str, str]

    @classmethod
    def resolve(
        cls, schema: Schema, method: str | None, side: str, **names: str | None
    ) -> IntervalInputs:
        given = {role: name for role, name in names.items() if name is not None}
        method = choose_method(method, side, set(given))
        columns = {role: resolve_numeric_column(name, schema, role) for role, name in given.items()}
        return cls(method, side, columns)

    @classmethod
    def restore(cls, settings: Settings, schema: Schema, **renamed: str | None) -> IntervalInputs:
        """The calibration's columns, or those that `renamed` gives for their roles."""
        names = {**settings.inputs, **{role: name for role, name in renamed.items() if name}}
        return cls.resolve(schema, settings.method, settings.side or "both", **names)

    @property
    def tails(self) -> tuple[str, ...]:
        """The sides that have a bound."""
        return TAILS if self.side == "both" else (self.side,)

    @property
    def has_two_thresholds(self) -> bool:
        return self.method == "signed" and self.side == "both"

    @property
    def center(self) -> pl.Expr:
        """The prediction; for two quantiles, their mean."""
        if self.method == "cqr" and self.side == "both":
            return (self._get_anchor("lower") + self._get_anchor("upper")) * 0.5
        return self._get_anchor(self.tails[0])

    def _get_anchor(self, tail: str) -> pl.Expr:
        """The value that this side's bound is offset from."""
        return select_number(self.columns[tail if self.method == "cqr" else "prediction"])

    def build_score(self, label: pl.Expr, tail: str | None = None) -> pl.Expr:
        """How far the label lies beyond one side's anchor; by default, beyond either side's."""
        tails = self.tails if tail is None else (tail,)
        distances = [
            self._get_anchor(side) - label if side == "lower" else label - self._get_anchor(side)
            for side in tails
        ]
        score = distances[0]
        if len(tails) == 2:
            score = pl.max_horizontal(distances) if self.method == "cqr" else score.abs()
        return score / select_number(self.columns["scale"]) if "scale" in self.columns else score

    def build_checks(self) -> list[RowCheck]:
        checks = []
        for role, column in self.columns.items():
            values = select_number(column)
            is_valid = values.is_finite() & (values > 0) if role == "scale" else values.is_finite()
            create_error = partial(_create_value_error, role, column)
            checks.append(RowCheck(~is_valid.fill_null(False), values, create_error))
        return checks

    def flag_crossed_rows(self) -> pl.Expr | None:
        if len(self.columns.keys() & TAILS) < 2:
            return None
        return self._get_anchor("lower") > self._get_anchor("upper")

    def validate_quantile_order(self, frame: AnyFrame) -> None:
        """Raise for swapped columns in new rows. Of a LazyFrame, the first rows are read now.

        An aggregate inside the plan would keep later filters from reaching the scan.
        """
        if (is_crossed := self.flag_crossed_rows()) is None:
            return
        rows = frame.head(_ORDER_SAMPLE_SIZE) if isinstance(frame, pl.LazyFrame) else frame.lazy()
        crossed_count, row_count = (
            rows.select(is_crossed.sum(), pl.len().alias("cp_rows")).collect().row(0)
        )
        lower, upper = map(self.columns.__getitem__, TAILS)
        validate_new_bound_order(lower, upper, crossed_count, row_count)


def _create_value_error(role: str, column: str, value: object) -> InputError:
    requirement = "a finite number above 0" if role == "scale" else "a finite number"
    return InputError(
        "invalid_regression_value",
        t"The {role} column {column!r} holds {value}, but each row needs {requirement}. Predict "
        t"those rows again or filter them out.",
    )


def validate_new_bound_order(lower: str, upper: str, crossed_count: int, row_count: int) -> None:
    """A few rows cannot tell crossed quantiles from swapped columns."""
    if crossed_count > _MAX_IGNORED_CROSSED_ROWS:
        validate_bound_order(lower, upper, crossed_count, row_count)


def validate_bound_order(lower: str, upper: str, crossed_count: int, row_count: int) -> None:
    """Quantile models cross in a few rows. In most rows, the columns are swapped."""
    if 2 * crossed_count > row_count:
        raise InputError(
            "swapped_bounds",
            t"Column {lower!r} is above column {upper!r} in {crossed_count:,} of {row_count:,} "
            t"rows. Swap {'lower':option} and {'upper':option}.",
        )
