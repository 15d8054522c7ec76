"""The location of each class's probability in a table."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal, Self, get_args

import polars as pl

from cp_frames._core.columns import Schema, find_column, parse_names, resolve_column
from cp_frames._core.limits import MAX_COLUMN_CLASSES, validate_limit
from cp_frames._core.matching import cast_to_text, is_text
from cp_frames._core.options import validate_choice, validate_text
from cp_frames._core.probabilities.classes import Classes, cast_classes, get_class_order
from cp_frames._core.probabilities.encodings import find_score_fields, is_spark_vector
from cp_frames.errors import InputError, Option

Probs = str | Sequence[str] | Mapping[Any, str] | pl.Expr
type Kind = Literal["columns", "struct", "list", "binary"]
Transform = Literal["softmax", "sigmoid", "normalize"]
TRANSFORMS: tuple[str, ...] = get_args(Transform)


@dataclass(frozen=True)
class Layout:
    """The classes in class order, each with its column or field (`names`) or list position."""

    classes: pl.Series
    kind: Kind
    column: str | None = None
    names: list[str] | None = None
    positions: list[int] | None = None
    prefix: str = ""
    transform: Transform | None = None
    # Whether the classes are independent, so that the sigmoids of a row are not normalized.
    multi_label: bool = False
    # With `names`: each one's position in `probs`, which is the order of a `Predictor`'s rows.
    input_positions: list[int] | None = None

    @property
    def columns(self) -> list[str]:
        return [self.column] if self.column is not None else self.names or []

    def attach_transform(self, transform: Transform | None, *, multi_label: bool = False) -> Self:
        if transform is not None:
            validate_choice("transform", transform, TRANSFORMS)
        if self.kind == "binary" and transform not in (None, "sigmoid"):
            raise InputError(
                "transform_with_single_column",
                t"{Option('transform', transform)} needs a value for each class, but "
                t"{self.column!r} is a single column. Give {'probs':option} a column for each "
                t"class, or calibrate with {Option('transform', 'sigmoid')} on a single logit.",
            )
        return replace(self, transform=transform, multi_label=multi_label)

    def get_classes_by_position(self) -> pl.Series:
        if self.positions is None:
            return self.classes
        return self.classes.gather(pl.Series(self.positions).arg_sort())

    def get_column_classes(self, names: Sequence[str]) -> Classes:
        """The class of each of these columns: as in this layout, else its unprefixed name."""
        known = dict(zip(self.names or [], cast_to_text(self.classes), strict=False))
        matches = [find_column(name, known) for name in names]
        return [
            name.removeprefix(self.prefix) if match is None else known[match]
            for name, match in zip(names, matches, strict=True)
        ]


def resolve_probability_columns(probs: Probs, schema: Schema) -> list[str]:
    """The columns that `probs` names or selects."""
    if isinstance(probs, pl.Expr):
        if not probs.meta.is_column_selection():
            raise InputError(
                "probs_not_columns",
                t"{'probs':option} takes columns. Add computed columns with with_columns first.",
            )
        selected = pl.LazyFrame(schema=schema).select(probs).collect_schema()
        numeric = [name for name, dtype in selected.items() if not is_text(dtype)]
        # One text column among the probabilities is the predicted class, as R's `.pred_class` is.
        return numeric if len(selected) - 1 == len(numeric) >= 2 else selected.names()
    return parse_names(probs.values() if isinstance(probs, Mapping) else probs, "probs")


def find_layout(
    schema: Schema,
    probs: Probs,
    classes: Classes | None,
    prefix: str,
    label_type: pl.DataType,
    stored: Layout | None = None,
) -> Layout:
    """Read `probs` in any of its forms, and pair each class with its probability by name.

    What `probs` does not specify is taken from the `stored` layout of a calibration.
    """
    validate_text("prefix", prefix)
    names = resolve_probability_columns(probs, schema)
    if isinstance(probs, Mapping):
        if classes is not None or prefix:
            raise InputError(
                "classes_with_mapping",
                t"A mapping in {'probs':option} names the classes. Omit {'classes':option} and "
                t"{'prefix':option}.",
            )
        classes = list(probs)
    if classes is not None and prefix:
        raise InputError(
            "prefix_with_classes",
            t"{'prefix':option} has no effect when {'classes':option} names the classes. Omit one "
            t"of them.",
        )
    if not names:
        columns = list(schema)
        raise InputError(
            "no_probability_columns",
            t"{'probs':option} selects none of the columns {columns:list}.",
        )
    if len(names) > 1:
        if classes is None and not prefix and stored:
            classes = stored.get_column_classes(names)
        return _create_named_layout("columns", None, names, classes, prefix, label_type)
    name = resolve_column(names[0], schema, "probability")
    dtype = schema[name]
    if isinstance(dtype, pl.Struct) and not is_spark_vector(dtype):
        fields = [field.name for field in dtype.fields]
        if classes is None and not prefix and stored:
            classes = stored.get_column_classes(fields)
        return _create_named_layout("struct", name, fields, classes, prefix, label_type)
    if prefix:
        raise InputError(
            "prefix_with_single_column",
            t"{'prefix':option} has no effect on the single column {name!r}. Use "
            t"{'classes':option}.",
        )
    if find_score_fields(name, dtype):
        return _create_labelled_layout(name, classes, label_type, stored)
    kind: Kind = "list" if dtype.is_nested() else "binary"
    if classes is None and stored and stored.kind == kind:
        classes = stored.get_classes_by_position()
    if classes is None:
        classes = _infer_classes(kind, name, label_type)
    typed_classes = cast_classes(classes, label_type)
    if kind == "binary" and (class_count := len(typed_classes)) != 2:
        raise InputError(
            "binary_class_count",
            t"The single column {name!r} can represent two classes, not {class_count}. Give "
            t"{'probs':option} a column for each class.",
        )
    order = get_class_order(typed_classes)
    return Layout(typed_classes.gather(order), kind, name, positions=order)


def _create_labelled_layout(
    name: str, classes: Classes | None, label_type: pl.DataType, stored: Layout | None
) -> Layout:
    """Label-and-score lists are matched by label, so the order of `classes` has no effect."""
    if classes is None and stored:
        classes = stored.classes
    if classes is None:
        raise InputError(
            "score_lists_need_classes",
            t"The classes of the label-and-score lists in column {name!r} cannot be read from "
            t"the rows here. Pass {'classes':option}.",
        )
    typed_classes = cast_classes(classes, label_type)
    order = get_class_order(typed_classes)
    return Layout(typed_classes.gather(order), "list", name, positions=sorted(order))


def _create_named_layout(
    kind: Kind,
    parent: str | None,
    names: list[str],
    classes: Classes | None,
    prefix: str,
    label_type: pl.DataType,
) -> Layout:
    validate_limit(
        len(names), MAX_COLUMN_CLASSES, "probability columns", "Pack them into one Array column."
    )
    if classes is None:
        unprefixed = [name for name in names if not name.lower().startswith(prefix.lower())]
        if unprefixed:
            raise InputError(
                "missing_prefix",
                t"Probability column {unprefixed:list} does not start with "
                t"{Option('prefix', prefix)}. Correct the prefix, or omit the column.",
            )
        classes = [name[len(prefix) :] for name in names]
    typed_classes = cast_classes(classes, label_type)
    class_count, column_count = len(typed_classes), len(names)
    if class_count != column_count:
        raise InputError(
            "class_count_mismatch",
            t"{'classes':option} names {class_count} classes for {column_count} probability "
            t"columns. Give one class for each column.",
        )
    order = get_class_order(typed_classes)
    ordered_classes, ordered_names = typed_classes.gather(order), [names[i] for i in order]
    return Layout(
        ordered_classes, kind, parent, ordered_names, prefix=prefix, input_positions=order
    )


def _infer_classes(kind: Kind, name: str, label_type: pl.DataType) -> Classes:
    if kind == "list":
        raise InputError(
            "list_needs_classes",
            t"Column {name!r} holds lists, which do not identify the class of each probability. "
            t"Pass {'classes':option} in the order of the list.",
        )
    if label_type == pl.Boolean or label_type.is_numeric():
        return [0, 1]
    raise InputError(
        "binary_needs_classes",
        t"The single column {name!r} does not identify the class of its probability. Pass "
        t"{'classes':option} with the other class first and that class second, or give "
        t"{'probs':option} a column for each class.",
    )
