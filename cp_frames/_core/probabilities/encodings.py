"""Recognizing label-and-score lists and Spark ML vectors by a column's type."""

from typing import NamedTuple

import polars as pl

from cp_frames.errors import InputError


class ScoreFields(NamedTuple):
    """The field names in a list of label-and-score Structs, and the score's type."""

    label: str
    score: str
    score_type: pl.DataType
    names: list[str]


def find_score_fields(name: str, dtype: pl.DataType) -> ScoreFields | None:
    """None unless column `name` is a list of Structs. Of two numbers, the float is the score."""
    if not (isinstance(dtype, pl.List | pl.Array) and isinstance(dtype.inner, pl.Struct)):
        return None
    types = pl.Schema(dtype.inner.to_schema())
    scores = [field for field in types if types[field].is_numeric()]
    if len(scores) > 1:
        scores = [field for field in scores if types[field].is_float()]
    labels = [field for field in types if field not in scores and not types[field].is_nested()]
    if not (len(types) == 2 and len(scores) == len(labels) == 1):
        raise InputError(
            "invalid_score_fields",
            t"Column {name!r} has type {dtype}, but each Struct in the list needs exactly two "
            t"fields: a label and a float score. Drop the other fields, or cast these.",
        )
    return ScoreFields(labels[0], scores[0], types[scores[0]], list(types))


def is_spark_vector(dtype: pl.DataType) -> bool:
    if not isinstance(dtype, pl.Struct):
        return False
    types = dtype.to_schema()
    return types.keys() == {"type", "size", "indices", "values"} and types["values"] == pl.List
