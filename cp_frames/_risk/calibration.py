"""From labelled rows to a calibration table of decisions."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from datetime import date
from functools import partial

import numpy as np
import polars as pl

from cp_frames._calibration.assembly import validate_row_count
from cp_frames._calibration.dating import parse_dating
from cp_frames._calibration.drift_reference import DRIFT_VALUE, summarize_drift_values
from cp_frames._calibration.fingerprints import select_fingerprints
from cp_frames._calibration.settings import CalibrationOptions, Settings
from cp_frames._core.arrays import Integers
from cp_frames._core.auxiliary_columns import find_auxiliary_columns
from cp_frames._core.columns import parse_names, resolve_column, select_column
from cp_frames._core.frames import (
    Frame,
    accept_foreign_frames,
    collect_in_memory,
    defer_if_lazy,
    get_schema,
)
from cp_frames._core.limits import validate_estimated_group_count
from cp_frames._core.options import Alphas, Names, parse_alphas
from cp_frames._core.order_statistics import validate_fraction
from cp_frames._core.probabilities import bind_layout
from cp_frames._core.probabilities.classes import Classes, Label
from cp_frames._core.probabilities.layouts import Probs, Transform, find_layout
from cp_frames._core.probabilities.observed_classes import resolve_classes
from cp_frames._core.row_checks import validate_rows
from cp_frames._risk.labelled_rows import IS_ERROR, SCORE, TOP, select_scores
from cp_frames._risk.learn_then_test import count_candidates, select_thresholds
from cp_frames._risk.options import create_rule, get_class_type
from cp_frames._risk.rules import DecisionRule, Risk
from cp_frames._risk.strategy import RiskAssembler, RiskStrategy
from cp_frames._risk.thresholds import Thresholds, select_class_thresholds, select_list_thresholds
from cp_frames.errors import InputError, Option


@accept_foreign_frames
def calibrate_risk(
    frame: Frame,
    label: str,
    probs: Probs,
    *,
    risk: Risk = "selective_error",
    alpha: Alphas = 0.1,
    delta: float | None = 0.05,
    by: Names = None,
    classes: Classes | None = None,
    prefix: str = "",
    transform: Transform | None = None,
    positive: Label | None = None,
    unit: str | None = None,
    time: str | None = None,
    valid_from: date | str | None = None,
) -> Frame:
    """Find the probability that a decision needs for its risk to be at most alpha.

    Args:
        frame: Labelled rows that the model was not trained on.
        label: The column of true labels; for false_negative_rate, also of lists of them.
        probs: As in `calibrate`, like `by`, `classes`, `prefix`, `transform`, `time` and
            `valid_from`. With label lists, a row's probabilities need not sum to 1.
        risk: selective_error (errors among decided rows); or for two classes false_discovery_rate
            (1 − precision), false_positive_rate or false_negative_rate (1 − recall).
        alpha: The accepted risk, or several.
        delta: The accepted probability, over these rows, that a group's risk is above alpha. For
            the false positive and negative rates, None bounds the mean risk instead.
        positive: The positive class of a two-class risk. The default is the class of a single
            probability column; else the larger number or True; else the last class in `probs`.
        unit: A column of dependent rows, for the gate. The thresholds assume independent rows.

    Returns:
        The calibration table, eager or lazy like `frame`. `for_class` is the positive class. Where
        no threshold is valid it is +inf, with `cp_rows_needed` and a `CalibrationWarning`.

    Raises:
        InputError: An option is invalid, the risk does not fit the classes, there are no rows, a
            label is null or unknown, or a probability is null, NaN or out of range.

    >>> rows = pl.DataFrame({"p": [i / 100 for i in range(100)], "label": [0] * 40 + [1] * 60})
    >>> calibration = calibrate_risk(rows, "label", "p", risk="false_negative_rate")
    >>> calibration.select("for_class", "n_cal", "threshold").row(0)
    (1, 60, 0.41)
    """
    schema = get_schema(frame)
    options = CalibrationOptions(
        alphas=parse_alphas(alpha),
        by=parse_names(by, "by"),
        seed=0,
        delta=None if delta is None else validate_fraction("delta", delta),
        weight=None,
        unit=unit,
    )
    label = resolve_column(label, schema, "label")
    classes = resolve_classes(frame, label, probs, classes)
    layout = find_layout(schema, probs, classes, prefix, get_class_type(schema[label]))
    rule = create_rule(risk, schema, label, probs, layout, positive)
    layout = layout.attach_transform(transform, multi_label=rule.multi_label)
    if delta is None and rule.is_among_decided:
        raise InputError(
            "risk_needs_delta",
            t"{Option('risk', risk)} has no bound on its mean, so {'delta':option} must be a "
            t"probability, such as 0.05.",
        )
    probabilities = bind_layout(layout, schema)
    dating = parse_dating(schema, time=time, valid_from=valid_from)
    assembler = RiskAssembler(options, RiskStrategy(), layout, schema, dating)
    if label in assembler.by:
        raise InputError(
            "label_selects_threshold",
            t"{'by':option} names the label column {label!r}, which new rows would not have. "
            t"Remove it from the groups.",
        )
    units = find_auxiliary_columns(schema, unit=unit).get("unit")
    settings = Settings(
        task="decisions",
        method=risk,
        per_class="none",
        group_by=assembler.by,
        label=label,
        layout=layout,
        seed=0,
        delta=options.delta,
        weight=None,
        precision=probabilities.precision,
        unit=units.name if units else None,
        design_effect=1.0 if units else None,
        time=dating.time if dating else None,
        multi_label=rule.multi_label,
    )

    def build_table() -> pl.DataFrame:
        if assembler.by:
            validate_estimated_group_count(frame, assembler.by)
        if units:
            validate_rows(frame.lazy(), [units.build_check()])
        keys = dict(zip(assembler.keys, map(select_column, assembler.by), strict=True))
        scores = select_scores(rule, probabilities, select_column(label), label)
        rows = frame.lazy().select(**keys, _cp_scores=scores).unnest("_cp_scores").collect()
        validate_row_count(rows.height)
        strata, drift = _compute_strata(rule, rows, assembler.keys, options)
        (fingerprints,) = select_fingerprints(rows.lazy(), TOP).collect().row(0)
        stored = replace(settings, fingerprints=fingerprints)
        return assembler.assemble_table(strata, drift, [stored] * len(options.alphas), rows.height)

    return defer_if_lazy(frame, build_table, assembler.schema)


def _compute_strata(
    rule: DecisionRule, rows: pl.DataFrame, keys: Sequence[str], options: CalibrationOptions
) -> tuple[pl.DataFrame, pl.DataFrame]:
    """The thresholds of each group and level, and each group's `cp_drift`."""
    lists = {DRIFT_VALUE: TOP.sort() if keys else TOP, **_build_sorted_lists(rule)}
    groups = collect_in_memory(
        rows.lazy().group_by(keys).agg(**lists)
        if keys
        else rows.lazy().select(values.implode().alias(name) for name, values in lists.items())
    )
    select = _bind_selection(rule, groups, options.delta)
    positive = rule.classes.gather(pl.Series([rule.positive_index], dtype=pl.UInt32))
    levels = []
    for level, alpha in enumerate(options.alphas):
        thresholds = select(alpha)
        columns = {
            "n_cal": thresholds.row_counts,
            "threshold": thresholds.values,
            "cp_rank": thresholds.ranks,
            "cp_rows_needed": pl.Series(thresholds.required_counts).cast(pl.Int64, strict=False),
            "for_class": positive.new_from_index(0, groups.height),
        }
        levels.append(
            pl.DataFrame({key: groups[key] for key in keys} | columns).with_columns(
                cp_level=pl.lit(level, pl.Int64),
                cp_is_pooled=pl.lit(None, pl.Boolean),
                cp_design_effect=pl.lit(None, pl.Float64),
            )
        )
    return pl.concat(levels), summarize_drift_values(groups, keys)


def _build_sorted_lists(rule: DecisionRule) -> dict[str, pl.Expr]:
    """The lists of one group that `_bind_selection` reads."""
    if rule.is_among_decided:
        # A probability's bits sort like its value and leave a bit free, so one sort orders both.
        codes = SCORE.abs().reinterpret(dtype=pl.UInt64) * 2 + IS_ERROR.cast(pl.UInt64)
        return {"cp_values": codes.sort()}
    if not rule.multi_label:
        is_counted = IS_ERROR if rule.risk == "false_positive_rate" else ~IS_ERROR
        return {"cp_values": SCORE.filter(is_counted).sort()}
    lengths = SCORE.list.len().cast(pl.Int64)
    scores = SCORE.explode(empty_as_null=False)
    return {
        "cp_values": scores.sort(),
        "cp_label_counts": lengths.repeat_by(lengths).explode(empty_as_null=False).sort_by(scores),
        "cp_counted_rows": lengths.filter(lengths > 0),
    }


def _bind_selection(
    rule: DecisionRule, groups: pl.DataFrame, delta: float | None
) -> Callable[[float], Thresholds]:
    """The function from alpha to the thresholds of all groups."""

    def get_sizes(name: str) -> Integers:
        return groups[name].list.len().to_numpy().astype(np.int64)

    values = groups["cp_values"].explode(empty_as_null=False).to_numpy()
    sizes = get_sizes("cp_values")
    if rule.is_among_decided and delta is not None:
        candidates = count_candidates((values >> 1).view(np.float64), (values & 1) > 0, sizes)
        return partial(select_thresholds, candidates, delta=delta)
    if not rule.multi_label:
        is_positive = rule.risk == "false_negative_rate"
        return partial(select_class_thresholds, values, sizes, delta=delta, is_positive=is_positive)
    label_counts = groups["cp_label_counts"].explode(empty_as_null=False).to_numpy()
    row_counts = get_sizes("cp_counted_rows")
    return partial(select_list_thresholds, values, label_counts, sizes, row_counts, delta=delta)
