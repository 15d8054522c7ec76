"""A table's probabilities, as native expressions and as validated NumPy blocks."""

import polars as pl

from cp_frames._core.columns import (
    Schema,
    Source,
    is_pattern,
    resolve_column,
    resolve_columns,
    select_column,
)
from cp_frames._core.probabilities.base import (
    Probabilities,
    raise_layout_type_error,
    validate_numeric_types,
)
from cp_frames._core.probabilities.converted import ConvertedProbabilities
from cp_frames._core.probabilities.fields import FieldProbabilities
from cp_frames._core.probabilities.layouts import Layout
from cp_frames._core.probabilities.lists import ListProbabilities
from cp_frames._core.probabilities.precision import find_precision
from cp_frames._core.probabilities.transforms import apply_sigmoid
from cp_frames.errors import InputError

__all__ = ["Probabilities", "bind_layout"]


def bind_layout(layout: Layout, schema: Schema, source: Source = select_column) -> Probabilities:
    """Find a layout's columns in a table, and validate their types."""
    if layout.kind == "list" and layout.column is not None:
        name = resolve_column(layout.column, schema, "probability")
        encoded = ConvertedProbabilities.bind_encoded_column(
            layout, name, source(name), schema[name]
        )
        if encoded is not None:
            return encoded
    outputs = _bind_numeric_layout(layout, schema, source)
    if layout.transform is None or layout.kind == "binary":
        return outputs
    return ConvertedProbabilities.wrap_outputs(outputs)


def _bind_numeric_layout(layout: Layout, schema: Schema, source: Source) -> Probabilities:
    if layout.column is None:
        names = resolve_columns(layout.names or [], schema, "probability")
        return _bind_columns(layout, names, schema)
    name = resolve_column(layout.column, schema, "probability")
    dtype = schema[name]
    if layout.kind == "list":
        return ListProbabilities(layout, name, source(name), dtype)
    if layout.kind == "binary":
        validate_numeric_types({name: dtype})
        positive = _cast_to_float64(source(name), dtype)
        if layout.transform is not None:
            positive = apply_sigmoid(positive)
        pair = [positive if position else 1 - positive for position in layout.positions or []]
        return FieldProbabilities(layout, find_precision([dtype]), [name, name], pair.__getitem__)
    if not isinstance(dtype, pl.Struct):
        raise_layout_type_error(name, dtype, "Struct")
    fields = dtype.to_schema()
    names = resolve_columns(layout.names or [], fields, "probability")
    if added := sorted(fields.keys() - names):
        raise InputError(
            "uncalibrated_class_field",
            t"Column {name!r} has the field {added:list}, which the calibration lacks. Calibrate "
            t"again with the model's current classes.",
        )
    validate_numeric_types(fields)
    index = {field: position for position, field in enumerate(fields)}
    # Field names may look like patterns, so they are replaced by positions.
    numbered = source(name).struct.rename_fields([str(position) for position in index.values()])
    values = [
        _cast_to_float64(numbered.struct[str(index[field])], fields[field]) for field in names
    ]
    return FieldProbabilities(layout, find_precision(fields.values()), names, values.__getitem__)


def _bind_columns(layout: Layout, names: list[str], schema: Schema) -> Probabilities:
    validate_numeric_types({name: schema[name] for name in names})
    selection = None if any(map(is_pattern, names)) else pl.col(names).cast(pl.Float64)
    return FieldProbabilities(
        layout,
        find_precision(schema[name] for name in names),
        names,
        lambda storage_index: _cast_to_float64(
            select_column(names[storage_index]), schema[names[storage_index]]
        ),
        selection,
    )


def _cast_to_float64(values: pl.Expr, dtype: object) -> pl.Expr:
    return values if dtype == pl.Float64 else values.cast(pl.Float64)
