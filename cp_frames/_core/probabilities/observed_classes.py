"""The classes of label-and-score lists, which come from the data and not from the schema."""

import polars as pl

from cp_frames._core.columns import resolve_column, select_column
from cp_frames._core.frames import AnyFrame, get_schema
from cp_frames._core.matching import convert_values, is_text, validate_no_near_matches
from cp_frames._core.probabilities.classes import Classes
from cp_frames._core.probabilities.encodings import find_score_fields
from cp_frames._core.probabilities.layouts import Probs, resolve_probability_columns
from cp_frames.errors import InputError


def resolve_classes(
    frame: AnyFrame, label: str, probs: Probs, classes: Classes | None
) -> Classes | None:
    """`classes`; by default for label-and-score lists, every label in them or in `label`.

    That default scans the two columns now, even of a LazyFrame.
    """
    schema = get_schema(frame)
    if classes is not None:
        return classes
    label = resolve_column(label, schema, "label")
    if len(names := resolve_probability_columns(probs, schema)) != 1:
        return None
    name = resolve_column(names[0], schema, "probability")
    if (fields := find_score_fields(name, schema[name])) is None:
        return None
    entries = (
        select_column(name)
        .explode()
        .struct.rename_fields(
            ["label" if field == fields.label else "score" for field in fields.names]
        )
    )
    labels = select_column(label)
    labels = labels.explode() if schema[label].is_nested() else labels
    scored, observed = (
        _drop_missing(frame.lazy().select(values.unique().alias("cp_label")).collect().to_series())
        for values in (entries.struct["label"], labels)
    )
    if not len(scored):
        return None
    dtype = pl.String() if is_text(observed.dtype) or not len(observed) else observed.dtype
    typed, observed = convert_values(scored, dtype), observed.cast(dtype)
    if typed.has_nulls():
        score_label = scored.filter(typed.is_null()).sort()[0]
        raise InputError(
            "score_label_type_mismatch",
            t"Column {name!r} has a score for {score_label!r}, which cannot be a label of type "
            t"{dtype}. Map label column {label!r} to the model's class names.",
        )
    unscored = observed.filter(~observed.is_in(typed.implode())).sort()
    if len(unscored):
        validate_no_near_matches(unscored.to_frame(), typed.to_frame(), [label])
    return [*typed.unique().sort(), *unscored]


def _drop_missing(labels: pl.Series) -> pl.Series:
    return (labels.fill_nan(None) if labels.dtype.is_float() else labels).drop_nulls()
