"""A classifier's classes: their type, their canonical order, and each label's index."""

import re
from collections import Counter
from collections.abc import Iterable

import numpy as np
import polars as pl

from cp_frames._core.limits import MAX_CLASSES, validate_limit
from cp_frames._core.matching import cast_to_text, convert_values, is_text, validate_no_near_matches
from cp_frames.errors import InputError

Label = str | int | bool | float
Classes = Iterable[Label]

_INTEGER = re.compile(r"-?[0-9]{1,18}")


def cast_classes(names: Classes, label_type: pl.DataType) -> pl.Series:
    """The classes in the labels' type, so that a set can be compared with a label."""
    if isinstance(names, str | set | frozenset) or not isinstance(names, Iterable):
        type_name = type(names).__name__
        raise InputError(
            "classes_not_a_list",
            t"{'classes':option} takes a list in the order of the probabilities, not {type_name}.",
        )
    values = names.tolist() if isinstance(names, np.ndarray) else list(names)
    class_names = pl.Series("cp_class", values, strict=False)
    validate_limit(len(class_names), MAX_CLASSES, "classes", "Merge rare classes.")
    if len(class_names) < 2:
        raise InputError(
            "too_few_classes", t"At least two classes are needed; got [{class_names:list}]."
        )
    if not (is_text(label_type) or label_type.is_numeric() or label_type in (pl.Boolean, pl.Null)):
        raise InputError(
            "invalid_label_type", t"Labels have type {label_type}. Cast them to text or integers."
        )
    classes = convert_values(class_names, label_type)
    if classes.has_nulls() and isinstance(label_type, pl.Enum | pl.Null):
        classes = cast_to_text(class_names)
    if classes.has_nulls():
        class_name = class_names.filter(classes.is_null())[0]
        raise InputError(
            "class_type_mismatch",
            t"Class {class_name!r} cannot be a label of type {label_type}. Strip the start of the "
            t"column names with {'prefix':option}, or name the classes with {'classes':option}.",
        )
    repeated = [name for name, count in Counter(classes.to_list()).items() if count > 1]
    if repeated:
        raise InputError(
            "repeated_class", t"Class {repeated:list} is named more than once. Name each once."
        )
    return classes


def get_class_order(classes: pl.Series) -> list[int]:
    """Positions that sort the classes, integers by value and then text, whatever their type."""
    if classes.dtype.is_integer():
        return sorted(range(len(classes)), key=classes.to_list().__getitem__)
    keys = [
        (0, int(text), text) if _INTEGER.fullmatch(text) else (1, 0, text)
        for text in cast_to_text(classes).to_list()
    ]
    return sorted(range(len(keys)), key=keys.__getitem__)


def is_zero_based_range(classes: pl.Series) -> bool:
    """Whether each class is its own position."""
    return classes.dtype.is_integer() and np.array_equal(classes, np.arange(len(classes)))


def find_class_index(label: pl.Expr, classes: pl.Series) -> pl.Expr:
    """Each label's position in `classes`, or null if it has none."""
    if is_text(classes.dtype):
        return (
            label.cast(pl.String).cast(pl.Enum(cast_to_text(classes)), strict=False).to_physical()
        )
    if is_zero_based_range(classes):
        return pl.when(label.is_between(0, len(classes) - 1)).then(label)
    positions = pl.Series(np.arange(len(classes), dtype=np.uint32))
    return label.replace_strict(classes, positions, default=None)


def validate_labels(labels: pl.Series, classes: pl.Series, name: str, *, allow_null: bool) -> None:
    if not allow_null and labels.has_nulls():
        missing = "null or NaN" if labels.dtype.is_float() else "null"
        raise InputError(
            "null_label",
            t"Label column {name!r} holds {missing}, and every calibration row needs its true "
            t"label. Fill in or filter out those rows.",
        )
    label = pl.first()
    unknown = labels.to_frame("cp_label").filter(
        label.is_not_null() & find_class_index(label, classes).is_null()
    )
    if unknown.height:
        unknown = unknown.unique(maintain_order=True)
        validate_no_near_matches(unknown, classes.to_frame(), [name])
        unknown_labels = unknown.to_series()
        raise InputError(
            "unknown_label",
            t"Label column {name!r} holds {unknown_labels:list}, which is not among the classes "
            t"{classes:list}. Add its probabilities to {'probs':option}, or name the classes with "
            t"{'classes':option} or {'prefix':option}.",
        )
