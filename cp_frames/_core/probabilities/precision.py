"""The float type of the probabilities, and the rounding error that a change of type causes."""

from collections.abc import Iterable
from typing import Literal

import polars as pl
from polars.datatypes import DataTypeClass

type Precision = Literal["float16", "float32", "float64"]

PRECISIONS: tuple[Precision, ...] = ("float16", "float32", "float64")


def find_precision(types: Iterable[pl.DataType | DataTypeClass]) -> Precision:
    """The narrowest float type. Integers and decimals count as float64."""
    base_types = {dtype.base_type() for dtype in types}
    if pl.Float16 in base_types:
        return "float16"
    return "float32" if pl.Float32 in base_types else "float64"


def get_rounding_slack(*precisions: Precision | None) -> float:
    """An upper bound on how far rounding to the narrowest of these types moves a score."""
    return 2.0**-9 if "float16" in precisions else 2.0**-22


def get_slack(stored: Precision | None, current: Precision) -> float:
    """What to add to a threshold so that labels tied with it survive a change of precision."""
    return 0.0 if stored in (None, current) else get_rounding_slack(stored, current)
