"""From the arguments of `calibrate_risk` to a decision rule."""

import polars as pl

from cp_frames._core.columns import Schema
from cp_frames._core.matching import convert_values, is_text
from cp_frames._core.options import validate_choice
from cp_frames._core.probabilities.classes import Label
from cp_frames._core.probabilities.layouts import Layout, Probs, resolve_probability_columns
from cp_frames._risk.rules import RISKS, DecisionRule
from cp_frames.errors import InputError, Option


def get_class_type(label_type: pl.DataType) -> pl.DataType:
    """The type of one label, in a column of labels or of lists of them."""
    if not isinstance(label_type, pl.List | pl.Array):
        return label_type
    return label_type.inner if isinstance(label_type.inner, pl.DataType) else label_type.inner()


def create_rule(
    risk: str, schema: Schema, label: str, probs: Probs, layout: Layout, positive: Label | None
) -> DecisionRule:
    validate_choice("risk", risk, RISKS)
    classes, multi_label = layout.classes, isinstance(schema[label], pl.List | pl.Array)
    if multi_label and (risk != "false_negative_rate" or layout.kind == "binary"):
        raise InputError(
            "label_lists_unsupported",
            t"Label column {label!r} holds lists, which need "
            t"{Option('risk', 'false_negative_rate')} and a probability for each class in "
            t"{'probs':option}. For another risk, call {'calibrate_risk':call} for each class, "
            t"with a Boolean label column.",
        )
    if multi_label or risk == "selective_error":
        if positive is not None:
            raise InputError(
                "unused_positive",
                t"{'positive':option} applies only to a two-class risk with one label in each "
                t"row. Omit it.",
            )
        return DecisionRule(risk, classes, multi_label, None)
    if (class_count := len(classes)) != 2:
        raise InputError(
            "risk_needs_two_classes",
            t"{Option('risk', risk)} needs two classes; got {class_count}: {classes:list}. Use "
            t"{Option('risk', 'selective_error')}, or a Boolean label column and the probability "
            t"of one class. For the recall of every class, use {'calibrate':call} with "
            t"{Option('per_class', True)}.",
        )
    if positive is None:
        return DecisionRule(risk, classes, False, _find_last_class(schema, probs, layout))
    value = convert_values(pl.Series([positive]), classes.dtype).item()
    if value not in classes.to_list():
        raise InputError(
            "unknown_positive",
            t"{Option('positive', positive)} is not among the classes {classes:list}. Name one "
            t"of them.",
        )
    return DecisionRule(risk, classes, False, classes.to_list().index(value))


def _find_last_class(schema: Schema, probs: Probs, layout: Layout) -> int:
    """A single column's class; else the larger number or True; else the last text in `probs`."""
    if layout.kind != "binary" and not is_text(layout.classes.dtype):
        return 1
    if layout.positions is not None:
        return layout.positions.index(1)
    dtype = schema[layout.column] if layout.column is not None else None
    if isinstance(dtype, pl.Struct):
        return (layout.names or []).index(dtype.fields[-1].name)
    return (layout.names or []).index(resolve_probability_columns(probs, schema)[-1])
