"""Each scored row's outcome: whether its set holds its label, and how large the set is."""

from dataclasses import dataclass
from typing import NoReturn

import polars as pl

from cp_frames._classification.set_columns import get_alpha_column, get_mask_columns
from cp_frames._core.columns import Schema, find_column, resolve_column, select_column
from cp_frames._core.matching import build_text_expression, find_wide_integer_type, is_text
from cp_frames._core.probabilities.classes import find_class_index
from cp_frames.errors import InputError


def covers(
    sets: pl.Expr, sets_type: pl.DataType, label: pl.Expr, label_type: pl.DataType
) -> pl.Expr:
    """Whether the set holds the label: false for a null set, and null for a null or NaN label."""
    if isinstance(sets_type, pl.Array):
        sets = sets.arr.to_list()
    member_type = _get_member_type(
        sets.meta.output_name(raise_if_undetermined=False) or "sets", sets_type
    )
    if member_type == label_type:
        is_member = sets.list.contains(label, nulls_equal=False)
    elif all(dtype.is_integer() or dtype == pl.Boolean for dtype in (member_type, label_type)):
        common_type = find_wide_integer_type(member_type, label_type)
        is_member = sets.cast(pl.List(common_type)).list.contains(
            label.cast(common_type), nulls_equal=False
        )
    else:
        as_text = sets.list.eval(build_text_expression(pl.element(), member_type))
        is_member = as_text.list.contains(
            build_text_expression(label, label_type), nulls_equal=False
        )
    return pl.when(has_label(label, label_type)).then(is_member.fill_null(False))


def has_label(label: pl.Expr, label_type: pl.DataType) -> pl.Expr:
    return label.is_not_nan().fill_null(False) if label_type.is_float() else label.is_not_null()


def raise_mask_error(name: str) -> NoReturn:
    raise InputError(
        "boolean_mask_sets",
        t"Column {name!r} is a Boolean mask, which does not identify the class of each element. "
        t"Give each set as a list of labels.",
    )


def _get_member_type(name: str, dtype: pl.DataType) -> pl.DataType:
    if isinstance(dtype, pl.Array) and dtype.inner == pl.Boolean:
        raise_mask_error(name)
    if not isinstance(dtype, pl.List | pl.Array) or dtype.inner.is_nested():
        hint = " For JSON text, use str.json_decode first." if is_text(dtype) else ""
        raise InputError(
            "invalid_set_type",
            t"Column {name!r} has type {dtype}, but sets are lists of labels.{hint}",
        )
    return dtype.inner if isinstance(dtype.inner, pl.DataType) else dtype.inner()


@dataclass(frozen=True)
class SetColumn:
    """The sets of one alpha, as a list expression."""

    name: str
    lists: pl.Expr
    dtype: pl.DataType

    @property
    def size(self) -> pl.Expr:
        return self.lists.list.len().fill_null(0)


def find_sets(
    schema: Schema, name: str, alpha: float | None, classes: pl.Series | None, *, only: bool
) -> SetColumn:
    """The sets for `alpha`: in `{name}_{alpha}`, or in `name` if it is the `only` alpha."""
    for_alpha = [] if alpha is None else [get_alpha_column(name, alpha)]
    candidates = for_alpha + ([name] if only else [])
    matches = [
        sets for candidate in candidates if (sets := _find_named_sets(schema, candidate, classes))
    ]
    if len(matches) > 1:
        first_name, second_name = (sets.name for sets in matches)
        raise InputError(
            "ambiguous_set_columns",
            t"Both {first_name!r} and {second_name!r} could be the sets of alpha {alpha}. Drop or "
            t"rename the one that is not to be checked.",
        )
    if matches:
        return matches[0]
    if not only and find_column(name, schema):
        raise InputError(
            "ambiguous_set_alpha",
            t"The calibration has several alphas, and column {name!r} does not identify its "
            t"alpha. Pass it as {'alpha':option}.",
        )
    resolve_column(name if only else for_alpha[0], schema, "prediction-set")
    raise AssertionError("resolve_column raises for a missing column")


def _find_named_sets(schema: Schema, name: str, classes: pl.Series | None) -> SetColumn | None:
    if column := find_column(name, schema):
        dtype, lists = schema[column], select_column(column)
        member_type = _get_member_type(column, dtype)
        lists = lists.arr.to_list() if isinstance(dtype, pl.Array) else lists
        return SetColumn(column, lists.alias("_cp_sets"), pl.List(member_type))
    if classes is not None and all(mask in schema for mask in get_mask_columns(name, classes)):
        return _convert_masks(name, classes)
    return None


def _convert_masks(name: str, classes: pl.Series) -> SetColumn:
    flags = map(select_column, get_mask_columns(name, classes))
    kept = pl.concat_list(pl.when(flag).then(index) for index, flag in enumerate(flags))
    lists = kept.list.drop_nulls().list.eval(pl.lit(classes).gather(pl.element()))
    return SetColumn(name, lists.alias("_cp_sets"), pl.List(classes.dtype))


def find_label_index(label: pl.Expr, label_type: pl.DataType, classes: pl.Series) -> pl.Expr:
    """Each label's position among the classes, whatever the two types; null if it has none."""
    dtypes = (label_type, classes.dtype)
    if label_type == classes.dtype or all(map(is_text, dtypes)):
        return find_class_index(label, classes)
    if all(dtype.is_integer() or dtype == pl.Boolean for dtype in dtypes):
        return find_class_index(label.cast(pl.Int128), classes.cast(pl.Int128))
    as_text = (
        classes.to_frame().select(build_text_expression(pl.first(), classes.dtype)).to_series()
    )
    return find_class_index(build_text_expression(label, label_type), as_text)
