"""Labels and decisions of any type, as indices into a calibration's classes."""

import polars as pl

from cp_frames._core.matching import (
    build_text_expression,
    cast_to_text,
    convert_values,
    find_missing_label_markers,
    is_text,
)
from cp_frames._core.probabilities.classes import find_class_index
from cp_frames._risk.options import get_class_type
from cp_frames._risk.rules import DecisionRule


def encode_labels(values: pl.Expr, dtype: pl.DataType, rule: DecisionRule) -> pl.Expr:
    """Indices, or lists of them: the class count for an unknown label, and null for none."""
    if dtype == pl.Null:
        return values.cast(pl.List(pl.Int64) if rule.multi_label else pl.Int64)
    if not rule.multi_label:
        return _encode_label(values, dtype, rule.classes)
    index = _encode_label(pl.element(), get_class_type(dtype), rule.classes)
    return _to_list(values, dtype).list.eval(index.fill_null(len(rule.classes)))


def select_unknown_label(
    values: pl.Expr, dtype: pl.DataType, indices: pl.Expr, rule: DecisionRule
) -> pl.Expr:
    """The text of a row's label that is no class, given the result of `encode_labels`."""
    is_unknown = indices == len(rule.classes)
    if rule.multi_label:
        is_unknown = indices.list.contains(len(rule.classes))
        if dtype != pl.Null:
            values = _to_list(values, dtype).list.get(indices.list.arg_max(), null_on_oob=True)
    return pl.when(is_unknown).then(values).cast(pl.String)


def _to_list(values: pl.Expr, dtype: pl.DataType) -> pl.Expr:
    return values.arr.to_list() if isinstance(dtype, pl.Array) else values


def _encode_label(label: pl.Expr, dtype: pl.DataType, classes: pl.Series) -> pl.Expr:
    is_present = label.is_not_nan() if dtype.is_float() else label.is_not_null()
    if is_text(dtype):
        is_present &= ~label.cast(pl.String).is_in(find_missing_label_markers(classes))
    typed_classes = convert_values(classes, dtype)
    if typed_classes.has_nulls():
        label, typed_classes = build_text_expression(label, dtype), cast_to_text(classes)
    index = find_class_index(label, typed_classes).cast(pl.Int64)
    return pl.when(is_present).then(index.fill_null(len(classes)))
