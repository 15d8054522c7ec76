"""From counts to the sums of each report row: its checked rows and their null distribution."""

from collections.abc import Sequence

import polars as pl

from cp_frames._calibration.table import format_grouping
from cp_frames._core.columns import Schema, select_column
from cp_frames._core.frames import collect_in_memory
from cp_frames._core.limits import validate_group_count
from cp_frames._core.order_statistics import get_coverage_target
from cp_frames._gate.aggregation import AggregationSpec
from cp_frames._gate.strata import attach_strata, describe_strata
from cp_frames.errors import InputError

N_ROWS, COVERED, N_CHECKED = pl.col("n_rows"), pl.col("covered"), pl.col("n_checked")
# The rows that the guarantee is about, with or without a label.
ALL_ROWS = N_ROWS + pl.col("n_unlabelled")

_IS_CALIBRATED = pl.col("cp_calibrated")
_DISTRIBUTION = ("cp_mean", "cp_spread", "cp_joint_mean", "cp_joint_spread")
_SUMS = (
    "n_checked",
    "n_unlabelled",
    "n_uncalibrated",
    "cp_calibrated_labels",
    "cp_calibrated_rows",
)


def expand_alphas(spec: AggregationSpec, counts: pl.DataFrame, keys: Schema) -> pl.DataFrame:
    """The result of `count_rows` once for each alpha, with its stratum and its checked rows."""
    if spec.by and not spec.has_groupings:
        group_count = counts.select(map(select_column, spec.by)).n_unique()
        validate_group_count(spec.by, group_count, int(counts["cp_rows"].sum()))
    if spec.unit and (null_count := counts.filter(pl.col("cp_unit").is_null())["n_rows_0"].sum()):
        raise InputError(
            "null_unit",
            t"Unit column {spec.unit!r} is null in {null_count:,} labelled rows. Give each row its "
            t"unit; an independent row takes a value of its own.",
        )
    matchers = spec.matcher.groupings if spec.matcher else [None]
    groupings = [attach_strata(spec, counts, matcher) for matcher in matchers]
    counts = groupings[0].with_columns(
        cp_calibrated=pl.all_horizontal(pl.lit(rows["cp_calibrated"]) for rows in groupings)
    )
    levels = []
    for index, alpha in enumerate(spec.alphas):
        for columns in _describe_groupings(spec, groupings, index):
            levels.append(
                counts.lazy()
                .with_columns(
                    **{name: pl.col(f"{name}_{index}") for name in spec.outcomes.count_types},
                    for_class=pl.col("cp_label") if spec.per_class else None,
                    alpha=pl.lit(alpha),
                )
                .with_columns(values.alias(name) for name, values in columns.items())
                .with_columns(select_column(name).cast(dtype) for name, dtype in keys.items())
            )
    all_rows = pl.col("cp_rows")
    if "cp_excluded" in spec.outcomes.count_types:
        all_rows -= pl.col("cp_excluded")
    stratum_keys = [*map(select_column, keys), pl.col("cp_source"), _IS_CALIBRATED]
    return collect_in_memory(
        pl.concat(levels)
        .with_columns(n_checked=N_ROWS - spec.outcomes.count_trivial_rows(counts, stratum_keys))
        .with_columns(
            n_unlabelled=all_rows - N_ROWS,
            n_uncalibrated=all_rows * ~_IS_CALIBRATED,
            cp_calibrated_labels=N_ROWS * _IS_CALIBRATED,
            cp_calibrated_rows=N_CHECKED * _IS_CALIBRATED,
        )
    )


def _describe_groupings(
    spec: AggregationSpec, groupings: Sequence[pl.DataFrame], index: int
) -> list[dict[str, pl.Expr]]:
    """For each reported grouping: its null distribution at the `index`-th alpha, and its keys."""
    if not spec.levels or spec.matcher is None:
        binomial = (get_coverage_target(spec.alphas[index] or 0.0), 0.0) * 2
        distribution = dict(zip(_DISTRIBUTION, map(pl.lit, binomial), strict=True))
        return [distribution | {"cp_source": pl.lit(0), "cp_is_infinite": pl.lit(False)}]
    levels = [spec.levels[index], *spec.levels[index].others]
    described = [
        {
            name: pl.lit(values)
            for name, values in describe_strata(
                spec.outcomes.strategy, level, rows["cp_stratum"]
            ).items()
        }
        for level, rows in zip(levels, groupings, strict=True)
    ]
    is_infinite = pl.any_horizontal(columns["cp_is_infinite"] for columns in described)
    if not spec.has_groupings:
        return [described[0] | {"cp_is_infinite": is_infinite}]
    return [
        columns
        | {name: pl.lit(None) for name in spec.counted_groups if name not in matcher.groups.columns}
        | {
            "cp_is_infinite": is_infinite,
            "grouping": pl.lit(format_grouping(level.settings.group_by)),
        }
        for columns, level, matcher in zip(described, levels, spec.matcher.groupings, strict=True)
    ]


def sum_counts(
    spec: AggregationSpec, counts: pl.DataFrame, keys: Sequence[str], maxima: Sequence[str] = ()
) -> pl.DataFrame:
    """Add up the result of `expand_alphas` by `keys`, and mix the distributions of the strata."""
    groups, checked = list(map(select_column, keys)), N_CHECKED.cast(pl.Float64)
    names = [*spec.outcomes.count_types, *_SUMS]
    strata = (
        counts.lazy()
        .group_by(*groups, "cp_source")
        .agg(pl.col(names).sum(), *map(pl.max, maxima), pl.col(_DISTRIBUTION).first())
    )
    mixtures = {}
    for prefix in ("cp", "cp_joint"):
        mixtures[f"{prefix}_mean"] = checked * pl.col(f"{prefix}_mean")
        # This matches the skew of the strata's mixture, and never understates its variance.
        mixtures[f"{prefix}_spread"] = checked**3 * pl.col(f"{prefix}_spread") ** 2
    sums = (
        strata.with_columns(**mixtures, cp_strata=N_CHECKED > 0)
        .group_by(groups)
        .agg(pl.col(*names, *_DISTRIBUTION, "cp_strata").sum(), *map(pl.max, maxima))
    )
    if spec.unit is None:
        sums = sums.with_columns(design_effect=pl.lit(None, pl.Float64))
    else:
        effects = _compute_design_effects(counts, groups)
        sums = sums.join(effects, on=groups, how="left", nulls_equal=True, coalesce=True)
    is_joint = pl.when(pl.col("cp_strata") > 1)
    independent = (checked / pl.col("design_effect").fill_null(1.0) + 0.5).floor().cast(pl.Int64)
    return collect_in_memory(
        sums.with_columns(
            covered=COVERED.round().cast(pl.Int64),  # A row's loss may be a fraction.
            cp_mean=is_joint.then("cp_joint_mean").otherwise("cp_mean") / checked,
            cp_spread=(is_joint.then("cp_joint_spread").otherwise("cp_spread") / checked**3).sqrt(),
            cp_independent_rows=pl.max_horizontal(independent, N_CHECKED.sign()),
        )
    )


def estimate_unit_effect(hits: pl.Expr, rows: pl.Expr) -> pl.Expr:
    """Over a row for each unit: how many times the variance exceeds that of independent rows."""
    rate, unit_count = hits.sum() / rows.sum(), pl.len().cast(pl.Float64)
    squares = ((hits - rate * rows) ** 2).sum()
    ratio = unit_count / (unit_count - 1) * squares / (rows.sum() * rate * (1 - rate))
    effect = pl.when(unit_count == 1).then(rows.sum()).when(rate.is_between(0, 1, "none"))
    return effect.then(ratio.clip(1.0)).otherwise(1.0)


def _compute_design_effects(counts: pl.DataFrame, groups: Sequence[pl.Expr]) -> pl.LazyFrame:
    return (
        counts.lazy()
        .filter(N_CHECKED > 0)
        .group_by(*groups, "cp_unit")
        .agg(
            cp_misses=(N_ROWS - COVERED).sum().cast(pl.Float64),
            cp_unit_rows=N_CHECKED.sum().cast(pl.Float64),
        )
        .group_by(groups)
        .agg(design_effect=estimate_unit_effect(pl.col("cp_misses"), pl.col("cp_unit_rows")))
    )
