"""Comparing the methods on repeated splits of one labelled table."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import polars as pl

from cp_frames._calibration.recommendations import Needs, parse_choices
from cp_frames._calibration.trials import BANDS_TYPE, Splitter, build_comparison_table
from cp_frames._classification.options import CalibrateOptions, Method
from cp_frames._classification.recommendation import Configuration, recommend_sets
from cp_frames._classification.scores import SCORES
from cp_frames._classification.trial import SetTrial
from cp_frames._core.columns import (
    Schema,
    parse_names,
    resolve_column,
    resolve_columns,
    select_column,
)
from cp_frames._core.frames import Frame, defer_if_lazy, get_schema
from cp_frames._core.options import Names
from cp_frames._core.probabilities.classes import Classes
from cp_frames._core.probabilities.layouts import Probs, Transform, resolve_probability_columns
from cp_frames._core.probabilities.observed_classes import resolve_classes

_MAX_ALTERNATIVE_SIZE_RATIO = 0.95
_SCHEMA: dict[str, pl.DataType] = {
    "name": pl.String(),
    "method": pl.String(),
    "by_group": pl.Boolean(),
    "per_class": pl.String(),
    "guarantee": pl.String(),
    **dict.fromkeys(("target", "coverage", "coverage_min", "coverage_max"), pl.Float64()),
    "mean_size": pl.Float64(),
    **{
        name: dtype
        for kind in ("group", "class", "size")
        for name, dtype in (
            (f"worst_{kind}", pl.String()),
            (f"worst_{kind}_coverage", pl.Float64()),
        )
    },
    "coverage_by_size": BANDS_TYPE,
    "recommended": pl.Boolean(),
    "reason": pl.String(),
}


def compare_sets(
    frame: Frame,
    label: str,
    probs: Probs,
    splitter: Splitter,
    *,
    need: Needs,
    by: Names,
    alpha: float,
    methods: str | Sequence[str] | None,
    classes: Classes | None,
    prefix: str,
    transform: Transform | None,
    allow_worse_than_chance: bool,
) -> Frame:
    """`compare` for probabilities."""
    schema: Schema = get_schema(frame)
    method_names = (
        list(SCORES) if methods is None else parse_choices("methods", methods, list(SCORES))
    )
    label = resolve_column(label, schema, "label")
    groups: list[str] = resolve_columns(parse_names(by, "by"), schema, "group")
    probability_names: list[str] = resolve_probability_columns(probs, schema)
    probs = probs if isinstance(probs, Mapping) else probability_names
    input_names = dict.fromkeys(
        [label, *groups, *resolve_columns(probability_names, schema, "probability")]
    )

    def run_trials() -> pl.DataFrame:
        rows = frame.lazy().select(map(select_column, input_names)).collect()
        choice = recommend_sets(
            rows,
            label,
            probs,
            need=need,
            by=groups,
            alpha=alpha,
            classes=classes,
            prefix=prefix,
            transform=transform,
            allow_worse_than_chance=allow_worse_than_chance,
        )
        shared_options: CalibrateOptions = {"alpha": alpha, "prefix": prefix}
        # A fold may lack a class of label-and-score lists.
        shared_options["classes"] = resolve_classes(rows, label, probs, classes)
        shared_options["transform"] = transform
        shared_options["allow_worse_than_chance"] = True  # `recommend` has tested all the rows.
        configurations = _list_configurations(choice.configuration, method_names, tuple(groups))
        trials = [
            SetTrial(configuration, label, probs, groups, shared_options)
            for configuration in configurations
        ]
        summaries = splitter.run_trials(rows, trials, alpha)
        reason = choice.reason + _describe_smaller_alternative(summaries)
        return build_comparison_table(summaries, reason, _SCHEMA)

    return defer_if_lazy(frame, run_trials, _SCHEMA)


def _list_configurations(
    chosen: Configuration, methods: Sequence[Method], by: tuple[str, ...]
) -> list[Configuration]:
    """The choice, its method with other thresholds, and its thresholds with other methods."""
    chosen_method = chosen.method
    others = [
        replace(chosen, method=method) if SCORES[method].calibrated else Configuration(method)
        for method in methods
    ]
    variants = [
        Configuration(chosen_method),
        Configuration(chosen_method, by),
        Configuration(chosen_method, per_class=True),
    ]
    return list(dict.fromkeys([chosen, *variants, *others]))


def _describe_smaller_alternative(summaries: Sequence[Mapping[str, Any]]) -> str:
    """LAC is best only for accurate probabilities, so report a method with smaller sets."""
    chosen = summaries[0]
    comparable = [row for row in summaries if row["guarantee"] == chosen["guarantee"]]
    best = min(comparable, key=lambda row: row["mean_size"])
    if (
        chosen["method"] != "lac"
        or best["mean_size"] >= _MAX_ALTERNATIVE_SIZE_RATIO * chosen["mean_size"]
    ):
        return ""
    return (
        f" On these rows, though, {best['method']} gave smaller sets under the same guarantee: "
        f"{best['mean_size']:.2f} labels against {chosen['mean_size']:.2f}."
    )
