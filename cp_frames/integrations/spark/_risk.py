"""From labelled rows in Spark to a calibration table of decisions."""

import warnings
from dataclasses import replace
from datetime import date
from typing import TypedDict, Unpack

import polars as pl
from pyspark.sql import Column, DataFrame
from pyspark.sql import functions as sf

from cp_frames._calibration.dating import parse_dating
from cp_frames._calibration.drift_reference import DRIFT_VALUE
from cp_frames._calibration.fingerprints import compute_fingerprint
from cp_frames._calibration.settings import CalibrationOptions, Settings
from cp_frames._calibration.table import Calibration
from cp_frames._core.auxiliary_columns import find_auxiliary_columns
from cp_frames._core.columns import get_key_names, parse_names, select_column
from cp_frames._core.options import Alphas, Names, parse_alphas
from cp_frames._core.probabilities import bind_layout
from cp_frames._core.probabilities.classes import Classes, Label
from cp_frames._core.probabilities.layouts import Probs, Transform, resolve_probability_columns
from cp_frames._core.row_checks import validate_rows
from cp_frames._risk import calibration
from cp_frames._risk.labelled_rows import IS_ERROR, SCORE, TOP, select_scores
from cp_frames._risk.rules import DecisionRule, Risk
from cp_frames._risk.strategy import RiskAssembler, RiskStrategy
from cp_frames.errors import CalibrationWarning
from cp_frames.integrations.spark._drift_reference import compute_drift_reference
from cp_frames.integrations.spark._order_statistics import encode_sortable, match_keys
from cp_frames.integrations.spark._partitions import Partitions
from cp_frames.integrations.spark._risk_thresholds import compute_thresholds
from cp_frames.integrations.spark._table_building import collect_statistics
from cp_frames.integrations.spark._tables import collect_frame, collect_strata, persist_frame


class RiskOptions(TypedDict, total=False):
    """The keyword arguments of `cp_frames.calibrate_risk`."""

    risk: Risk
    alpha: Alphas
    delta: float | None
    by: Names
    classes: Classes | None
    prefix: str
    transform: Transform | None
    positive: Label | None
    unit: str | None
    time: str | None
    valid_from: date | str | None


def calibrate_risk(
    frame: DataFrame, label: str, probs: Probs, **arguments: Unpack[RiskOptions]
) -> pl.DataFrame:
    """`cp_frames.calibrate_risk` for a Spark DataFrame. It runs eagerly.

    Returns:
        The calibration, equal to that of Polars. A null group is a group like any other.

    Raises:
        InputError: As in Polars, such as for a null label or probability.
    """
    partitions = Partitions(frame)
    prototype = _calibrate_first_row(partitions, label, probs, arguments)
    settings, rule = prototype.settings, DecisionRule.restore(prototype)
    options = CalibrationOptions(
        alphas=parse_alphas(arguments.get("alpha", prototype.levels[0].alpha)),
        by=settings.group_by,
        seed=settings.seed,
        delta=settings.delta,
        weight=None,
        unit=settings.unit,
    )
    schema = partitions.schema
    dating = parse_dating(schema, time=settings.time, valid_from=arguments.get("valid_from"))
    assembler = RiskAssembler(options, RiskStrategy(), settings.layout, schema, dating)
    with persist_frame(_score_rows(partitions, rule, settings)) as scored:
        statistics = collect_statistics(scored, {}).row(0, named=True)
        strata = _compute_strata(rule, scored, options)
        drift = compute_drift_reference(scored, options.by)
    stored = [replace(settings, fingerprints=statistics["_cp_fingerprints"])] * len(options.alphas)
    return assembler.assemble_table(strata, drift, stored, statistics["cp_rows"])


def _calibrate_first_row(
    partitions: Partitions, label: str, probs: Probs, arguments: RiskOptions
) -> Calibration:
    """Polars validates the arguments, and resolves them into the settings and the rule."""
    schema = partitions.schema
    calibration.calibrate_risk(partitions.create_empty_plan(schema), label, probs, **arguments)
    by, probability_names = arguments.get("by"), resolve_probability_columns(probs, schema)
    names = partitions.find_columns(
        [label, arguments.get("unit"), *parse_names(by, "by"), *probability_names]
    )
    heads = partitions.map_batches(
        names, lambda rows: rows.head(1), {name: schema[name] for name in names}
    )
    first_row = collect_frame(heads.limit(1))
    probs = probability_names if isinstance(probs, pl.Expr) else probs
    with warnings.catch_warnings(action="ignore", category=CalibrationWarning):
        return Calibration(calibration.calibrate_risk(first_row, label, probs, **arguments))


def _score_rows(partitions: Partitions, rule: DecisionRule, settings: Settings) -> DataFrame:
    label, by = settings.label, settings.group_by
    units = find_auxiliary_columns(partitions.schema, unit=settings.unit).values()
    keys = dict(zip(get_key_names(len(by)), map(select_column, by), strict=True))

    def score_batch(batch: pl.DataFrame) -> pl.DataFrame:
        validate_rows(batch.lazy(), [unit.build_check() for unit in units])
        probabilities = bind_layout(settings.layout, batch.schema)
        scores = select_scores(rule, probabilities, select_column(label), label)
        sortable = encode_sortable((pl.element() if rule.multi_label else SCORE).abs())
        return (
            batch.select(**keys, _cp_scores=scores)
            .unnest("_cp_scores")
            .select(
                *keys,
                encode_sortable(TOP).alias(DRIFT_VALUE),
                cp_score=SCORE.list.eval(sortable) if rule.multi_label else sortable,
                cp_is_error=IS_ERROR,
                cp_fingerprint=compute_fingerprint(TOP),
            )
        )

    names = partitions.find_columns([label, settings.unit, *by, *settings.layout.columns])
    outputs = score_batch(partitions.create_empty_plan(names).collect()).schema
    return partitions.map_batches(names, score_batch, outputs)


def _flag_counted_rows(rule: DecisionRule) -> Column:
    if rule.is_among_decided:
        return sf.lit(True)
    if rule.multi_label:
        return sf.size("cp_score") > 0
    return sf.col("cp_is_error") == (rule.risk == "false_positive_rate")


def _compute_strata(
    rule: DecisionRule, scored: DataFrame, options: CalibrationOptions
) -> pl.DataFrame:
    keys, is_counted = get_key_names(len(options.by)), _flag_counted_rows(rule)
    groups = collect_strata(
        scored.groupBy(*keys).agg(sf.count_if(is_counted).alias("cp_size")),
        scored.withColumn("cp_rows", sf.lit(1)),
        options.by,
        alpha_count=len(options.alphas),
    ).with_columns(cp_group=pl.int_range(pl.len()))
    spark_groups = scored.sparkSession.createDataFrame(groups.to_arrow())
    matches = match_keys(scored, spark_groups, keys) or None
    rows = scored.where(is_counted).join(sf.broadcast(spark_groups), matches)
    positive = rule.classes.gather(pl.Series([rule.positive_index], dtype=pl.UInt32))
    levels = compute_thresholds(rule, rows, groups["cp_size"].to_numpy(), options)
    return pl.concat(
        groups.with_columns(
            n_cal=thresholds.row_counts,
            threshold=thresholds.values,
            cp_rank=thresholds.ranks,
            cp_rows_needed=pl.Series(thresholds.required_counts).cast(pl.Int64, strict=False),
            for_class=positive.new_from_index(0, groups.height),
            cp_level=pl.lit(level, pl.Int64),
            cp_is_pooled=pl.lit(None, pl.Boolean),
            cp_design_effect=pl.lit(None, pl.Float64),
        )
        for level, thresholds in enumerate(levels)
    )
