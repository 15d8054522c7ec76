"""The layout of new rows, which must have the classes of a stored table."""

import numpy as np
import polars as pl

from cp_frames._core.columns import Schema
from cp_frames._core.matching import validate_no_near_matches
from cp_frames._core.probabilities.classes import Classes
from cp_frames._core.probabilities.layouts import Layout, Probs, find_layout
from cp_frames.errors import InputError


def resolve_new_layout(
    stored: Layout, schema: Schema, probs: Probs | None, classes: Classes | None, prefix: str | None
) -> Layout:
    """The stored layout, or the one that `probs` describes if it has the same classes."""
    if probs is None and classes is None and prefix is None:
        layout = stored
    else:
        if probs is None:
            probs = stored.columns
        layout = find_layout(schema, probs, classes, prefix or "", stored.classes.dtype, stored)
        _validate_same_classes(layout.classes, stored.classes)
        layout = layout.attach_transform(stored.transform, multi_label=stored.multi_label)
    if layout.kind == "columns" and layout.prefix and layout is stored:
        _validate_no_added_columns(layout, schema)
    return layout


def _validate_same_classes(classes: pl.Series, calibrated: pl.Series) -> None:
    class_list, calibrated_list = classes.to_list(), calibrated.to_list()
    if class_list == calibrated_list:
        return
    added = classes.filter(~pl.Series(np.isin(class_list, calibrated_list)))
    validate_no_near_matches(added.to_frame("cp_label"), calibrated.to_frame(), ["class"])
    missing = sorted(set(calibrated_list) - set(class_list))
    raise InputError(
        "class_mismatch",
        t"The probabilities have different classes than the calibration: [{added:list}] are new, "
        t"and [{missing:list}] are missing. Calibrate again with the model's current classes.",
    )


def _validate_no_added_columns(layout: Layout, schema: Schema) -> None:
    known = {name.lower() for name in layout.names or []}
    added = [
        name
        for name, dtype in schema.items()
        if dtype.is_float()
        and name.lower().startswith(layout.prefix.lower())
        and name.lower() not in known
    ]
    if added:
        raise InputError(
            "uncalibrated_class_column",
            t"Column {added:list} looks like a class that the calibration lacks. Calibrate again "
            t"with it, or pass {'probs':option} if it is not a probability.",
        )
