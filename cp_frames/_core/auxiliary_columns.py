"""The optional columns beside the probabilities: a draw, an id, a weight and a unit."""

import sys
from dataclasses import dataclass
from typing import Literal

import polars as pl

from cp_frames._core.columns import Schema, Source, resolve_column, select_column
from cp_frames._core.draws import reduce_id
from cp_frames._core.matching import is_text
from cp_frames._core.row_checks import RowCheck
from cp_frames.errors import InputError

Role = Literal["u", "id", "weight", "unit"]

_REQUIREMENTS: dict[Role, tuple[str, float | None]] = {
    "u": ("a uniform draw from [0, 1]", 1.0),
    "id": ("an integer or a string", None),
    "weight": ("a finite number of at least 0", sys.float_info.max),
    "unit": ("a plain value that identifies its unit", None),
}


@dataclass(frozen=True)
class AuxiliaryColumn:
    role: Role
    name: str
    raw: pl.Expr
    dtype: pl.DataType

    @property
    def values(self) -> pl.Expr:
        return reduce_id(self.raw, self.dtype) if self.role == "id" else self.unreduced

    @property
    def unreduced(self) -> pl.Expr:
        """`values` without the hashing of ids, which validation does not need."""
        return self.raw if self.role in ("id", "unit") else self.raw.cast(pl.Float64)

    def flag_invalid(self, values: pl.Expr) -> pl.Expr:
        _, maximum = _REQUIREMENTS[self.role]
        if maximum is None:
            return values.is_null()
        return values.is_between(0, maximum).not_().fill_null(True)

    def validate_batch(self, batch: pl.Series) -> None:
        """Raise for the first unusable entry in a batch of `values`."""
        invalid = batch.to_frame().filter(self.flag_invalid(pl.first()))
        if invalid.height:
            raise self._create_error("null" if invalid.item(0, 0) is None else invalid.item(0, 0))

    def build_check(self) -> RowCheck:
        return RowCheck(self.flag_invalid(self.unreduced), self.unreduced, self._create_error)

    def _create_error(self, value: object) -> InputError:
        requirement = _REQUIREMENTS[self.role][0]
        return InputError(
            "invalid_auxiliary_value",
            t"The {self.role} column {self.name!r} holds {value}, but each row needs "
            t"{requirement}. Correct those rows.",
        )


def _accepts_type(role: Role, dtype: pl.DataType) -> bool:
    if role == "unit":
        return not dtype.is_nested() and dtype != pl.Object
    return dtype.is_integer() or is_text(dtype) if role == "id" else dtype.is_numeric()


def find_auxiliary_columns(
    schema: Schema,
    source: Source = select_column,
    *,
    u: str | None = None,
    id: str | None = None,
    weight: str | None = None,
    unit: str | None = None,
) -> dict[Role, AuxiliaryColumn]:
    names: dict[Role, str | None] = {"u": u, "id": id, "weight": weight, "unit": unit}
    columns = {}
    for role, requested in names.items():
        if requested is None:
            continue
        name = resolve_column(requested, schema, role)
        dtype = schema[name]
        if not _accepts_type(role, dtype):
            requirement = _REQUIREMENTS[role][0]
            raise InputError(
                "invalid_auxiliary_type",
                t"The {role} column {name!r} has type {dtype}, but each row needs {requirement}. "
                t"Cast it, or name another column.",
            )
        columns[role] = AuxiliaryColumn(role, name, source(name), dtype)
    return columns
