"""Rejecting probabilities that are far worse than chance, which means misassigned classes."""

import math
from collections.abc import Mapping
from string.templatelib import Template
from typing import Any

import polars as pl

from cp_frames._calibration.thresholds import STORAGE_INDEX
from cp_frames._classification.scores.true_label import StoredFeatures
from cp_frames._core.probabilities.layouts import Layout
from cp_frames.errors import InputError, Option

_OVERRIDE = t"If the model really is this poor, pass {Option('allow_worse_than_chance', True)}."


def get_chance_terms(layout: Layout) -> dict[str, pl.Expr]:
    """Float64 terms of each row, whose sums `validate_better_than_chance` reads."""
    p = StoredFeatures.p
    terms = {"_cp_sum_p": p, "_cp_sum_p_squared": p * p}
    if layout.kind == "binary" and layout.positions:
        is_complement = STORAGE_INDEX.eq(layout.positions.index(0))
        complement = pl.when(is_complement).then(p).otherwise(1.0 - p)
        terms["_cp_complement_count"] = is_complement.cast(pl.Float64)
        terms["_cp_complement_expected"] = complement
        terms["_cp_below_half_count"] = (complement > 0.5).cast(pl.Float64)
    return terms


def validate_better_than_chance(layout: Layout, statistics: Mapping[str, Any]) -> None:
    """`statistics` has `cp_rows` and the sum of each term."""
    if layout.kind == "binary":
        _validate_positive_class_probability(layout, statistics)
    row_count, chance = statistics["cp_rows"], 1 / len(layout.classes)
    mean = statistics["_cp_sum_p"] / row_count
    mean_square = statistics["_cp_sum_p_squared"] / row_count - 2 * chance * mean + chance**2
    # Four standard errors. The 4/n keeps a few outlying rows from counting as evidence.
    is_significant = row_count * (chance - mean) ** 2 > 16 * (mean_square + 4 / row_count)
    if mean < 0.9 * chance and is_significant:
        raise InputError(
            "worse_than_chance",
            t"The model is far worse than chance: the true label's mean probability in "
            t"{layout.columns:list} is {mean:.3g}, where guessing gives {chance:.3g}. The likely "
            t"cause is the order of {'classes':option}: {_describe_order(layout)}. {_OVERRIDE}",
        )


def _describe_order(layout: Layout) -> Template:
    if layout.kind == "binary":
        positive_class = layout.get_classes_by_position()[1]
        return t"the column is read as the probability of {positive_class!r}"
    return t"it must be the order of the probabilities"


def _validate_positive_class_probability(layout: Layout, statistics: Mapping[str, Any]) -> None:
    row_count, complement_count = statistics["cp_rows"], statistics["_cp_complement_count"]
    upper_bound = statistics["_cp_complement_expected"] + 2 * math.sqrt(row_count)
    if (
        not statistics["_cp_below_half_count"]
        and complement_count >= row_count / 4
        and complement_count > upper_bound
    ):
        complement, positive_class = layout.get_classes_by_position()
        raise InputError(
            "predicted_class_score",
            t"Column {layout.column!r} is never below 0.5, although {complement_count:,.0f} of "
            t"{row_count:,} rows have the label {complement!r}. It looks like the score of the "
            t"predicted class, not the probability of {positive_class!r}: use 1 - score in the "
            t"rows that predict {complement!r}. {_OVERRIDE}",
        )
