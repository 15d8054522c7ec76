"""The status and reason of each report row, and whether it blocks the run."""

import polars as pl

from cp_frames._core.columns import select_column
from cp_frames._core.order_statistics import get_coverage_target
from cp_frames._gate import explanation
from cp_frames._gate.aggregation import AggregationSpec
from cp_frames._gate.coverage import sort_report
from cp_frames._gate.explanation import IS_GROUP_ROW
from cp_frames._gate.rules import Rule
from cp_frames._gate.sums import ALL_ROWS, N_CHECKED, N_ROWS

_INDEPENDENT_ROWS, _CALIBRATED_ROWS = (
    pl.col("cp_independent_rows"),
    pl.col("cp_series_checked_rows"),
)
_IS_CURRENT, _IS_RECENT = pl.col("cp_is_current"), pl.col("cp_is_recent")


def assign_statuses(spec: AggregationSpec, rule: Rule, tested: pl.LazyFrame) -> pl.LazyFrame:
    """Add the gate's columns, and keep a row of scope "run" only if it blocks.

    A row can block only if `cp_is_current`, and counts towards the unchecked rows and missing
    labels only if `cp_is_recent`.
    """
    targets = {alpha: get_coverage_target(alpha) for alpha in spec.alphas if alpha}
    failure, gap = pl.col("cp_failure"), pl.col("cp_gap")
    fails, is_low = failure.is_not_null(), ~pl.col("cp_on_target")
    # Unseen groups have no guarantee, so their rows alone do not make a run checked.
    nothing_checked = ~(IS_GROUP_ROW & (_CALIBRATED_ROWS >= rule.min_rows)).any()
    too_few = IS_GROUP_ROW & (nothing_checked | (_INDEPENDENT_ROWS < rule.min_rows))
    # In a report by class, the row that counts the unlabelled is no group to have rows.
    expects_rows = pl.col("for_class").is_not_null() | (not spec.per_class)
    # Once a row fails, the others are not the cause.
    must_verify = (expects_rows & rule.strict) | (nothing_checked & ~(fails & _IS_CURRENT).any())
    needed = N_ROWS - pl.col("cp_allowed")
    report = (
        tested.with_columns(cp_failure=_find_failure(spec, rule), cp_gap=_find_gap(spec, rule))
        .with_columns(
            target=pl.col("alpha").replace_strict(targets, return_dtype=pl.Float64),
            lowest_passing=pl.when(needed <= N_ROWS).then(needed / N_ROWS),
            status=pl.when(fails)
            .then(pl.lit("fail"))
            .when(too_few | gap.is_not_null())
            .then(pl.lit("too_few_rows"))
            .when(is_low)
            .then(pl.lit("within_noise"))
            .otherwise(pl.lit("pass")),
            reason=pl.coalesce(
                failure,
                gap,
                pl.when(too_few).then(pl.lit(explanation.TOO_FEW)),
                pl.when(is_low).then(pl.lit(explanation.BY_CHANCE)),
            ),
            blocks=gap.is_not_null() | (_IS_CURRENT & (fails | (too_few & must_verify))),
        )
        .filter(IS_GROUP_ROW | pl.col("blocks"))
    )
    return sort_report(spec, report, ~IS_GROUP_ROW)


def _find_failure(spec: AggregationSpec, rule: Rule) -> pl.Expr:
    none_calibrated = (pl.col("cp_calibrated_labels").sum() == 0) & (pl.col("n_uncalibrated") > 0)
    too_large = pl.lit(False)
    if max_size := rule.max_mean_size or rule.max_mean_width:
        too_large = pl.col(spec.outcomes.size_column or "") > max_size
    size_reason = explanation.TOO_WIDE if rule.max_mean_width else explanation.TOO_LARGE
    return pl.coalesce(
        pl.when(IS_GROUP_ROW & none_calibrated).then(pl.lit(explanation.UNCALIBRATED)),
        "cp_rejection",
        pl.when(IS_GROUP_ROW & too_large).then(pl.lit(size_reason)),
    )


def _find_gap(spec: AggregationSpec, rule: Rule) -> pl.Expr:
    """The reason why a row blocks as unverified, or null."""
    group = [pl.col("alpha"), IS_GROUP_ROW, _IS_RECENT, *map(select_column, spec.by)]
    label_count, row_count = (count.sum().over(group) for count in (N_ROWS, ALL_ROWS))
    expected_labels = (
        row_count.cast(pl.Float64) * (N_ROWS * _IS_RECENT).sum() / (ALL_ROWS * _IS_RECENT).sum()
    )
    lacks_labels = (label_count < rule.min_rows) & (pl.col("n_unlabelled") > 0)
    lacks_labels &= expected_labels >= (label_count + 1.0) * rule.min_rows
    lacks_units = (N_CHECKED >= rule.min_rows) & (_INDEPENDENT_ROWS < rule.min_rows)
    return (
        pl.when(~_IS_RECENT)
        .then(None)
        .when(IS_GROUP_ROW)
        .then(pl.when(lacks_labels).then(pl.lit(explanation.MISSING_LABELS)))
        .when(ALL_ROWS - N_CHECKED > ALL_ROWS * float(rule.max_unchecked))
        .then(pl.lit(explanation.TOO_MANY_UNCHECKED))
        .when(lacks_units)
        .then(pl.lit(explanation.TOO_FEW_UNITS))
    )
