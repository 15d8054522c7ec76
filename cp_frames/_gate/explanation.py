"""A gate's report in words: which groups failed, by how much, why, and what to do next."""

from collections.abc import Mapping
from string.templatelib import Template
from typing import Any

import polars as pl

from cp_frames._calibration.groupings import find_grouping_columns
from cp_frames._core.columns import select_column
from cp_frames._core.formatting import format_group, format_value
from cp_frames._gate.latest_periods import is_monitor_report, select_latest_periods
from cp_frames._gate.rules import BELOW, BROKEN, SHORTFALL, UNCERTIFIED
from cp_frames.errors import PYTHON_STYLE, InputError, Option

UNCALIBRATED = "no row has a calibrated group"
TOO_LARGE = "sets too large"
TOO_WIDE = "intervals too wide"
TOO_FEW = "too few labelled rows"
BY_CHANCE = "below target by chance"
MISSING_LABELS = "labels are missing"
TOO_MANY_UNCHECKED = "too many unchecked rows"
TOO_FEW_UNITS = "too few independent units"

_UNVERIFIED_REASONS = (TOO_FEW, UNCALIBRATED, MISSING_LABELS, TOO_MANY_UNCHECKED, TOO_FEW_UNITS)


def _build_recalibration_advice(finding: str, function: str) -> Template:
    rolling = t"; or let {'window':option} recalibrate every period"
    rolling = t"" if function == "calibrate_risk" else rolling
    return (
        t"{finding} than chance explains. If the data or the model has changed, run "
        t"{function:call} on recent rows with {'time':option} and {'valid_from':option}, and stack "
        t"the result on the dated calibrations so far{rolling}. "
        t"If calibration did not use these groups, calibrate with {'by':option}. Also check that "
        t"this alpha made the predictions."
    )


ADVICE = {
    BROKEN: _build_recalibration_advice("Coverage is lower", "calibrate"),
    SHORTFALL: t"The thresholds came from too few rows to land near the target. Calibrate with "
    t"more rows, or with {'delta':option}.",
    BELOW: t"The literal rule also fails correct sets by chance. Calibrate with {'delta':option}, "
    t"allow a {'tolerance':option}, or use {Option('rule', 'test')}.",
    UNCERTIFIED: t"These rows do not prove the level. Check more rows, allow a "
    t"{'tolerance':option}, or calibrate with {'delta':option}.",
    TOO_LARGE: t"Sets exceed {'max_mean_size':option}. Look for thresholds of +inf and unseen "
    t"groups, or improve the model.",
    TOO_WIDE: t"Intervals exceed {'max_mean_width':option}. Look for thresholds of +inf and unseen "
    t"groups, or improve the model.",
    UNCALIBRATED: t"Unseen groups get predictions that exclude nothing. Check that the group "
    t"columns hold the same values as at calibration.",
    TOO_FEW: t"There is too little to check. Wait for more labelled rows of calibrated groups, use "
    t"coarser groups, or lower {'min_rows':option}.",
    MISSING_LABELS: t"The run's labelled fraction should have given this group enough labels. "
    t"Check the step that joins the labels.",
    TOO_MANY_UNCHECKED: t"A row is unchecked if it has no label, an unseen group, "
    t"or a threshold of +inf. Add labels, or calibrate those groups on more rows. If only a random "
    t"sample is labelled, pass {Option('max_unchecked', 1)}.",
    TOO_FEW_UNITS: t"The rows of a unit are so alike that they count as too few independent rows. "
    t"Check more units, and look for single units with low coverage.",
}
_RISK_ADVICE = dict.fromkeys(
    (BROKEN, SHORTFALL), _build_recalibration_advice("The risk is higher", "calibrate_risk")
) | dict.fromkeys(
    (TOO_FEW, TOO_MANY_UNCHECKED),
    t"Too few rows were decided and have a label. Label a random sample of the decided rows and "
    t"pass {Option('max_unchecked', 1)}, or calibrate on more rows where no threshold was valid.",
)

_LISTED_GROUPS = 10
IS_GROUP_ROW = pl.col("scope") == "group"


def holds(report: pl.DataFrame) -> bool:
    """Whether a report lets the run continue.

    Args:
        report: The collected result of `check`.

    Returns:
        True if it has rows and none blocks. A null in `blocks` counts as blocking.

    Raises:
        InputError: `report` is lazy, or has no column `blocks`.
    """
    if not isinstance(report, pl.DataFrame) or "blocks" not in report.columns:
        raise InputError(
            "not_a_report",
            t"This is no collected report of {'check':call}, which alone gives a verdict.",
        )
    return report.height > 0 and not report["blocks"].fill_null(True).any()


def get_group_columns(report: pl.DataFrame) -> list[str]:
    """The columns that tell a report's rows apart."""
    names = report.columns[: report.columns.index("for_class")]
    if report["for_class"].null_count() < report.height:
        names.append("for_class")
    return [*names, "alpha"] if report["alpha"].n_unique() > 1 else names


def get_blocking_rows(report: pl.DataFrame) -> pl.DataFrame:
    """The rows that stop the run: those about all rows, then the furthest below their target."""
    gap = pl.col("coverage") - pl.col("target")
    return report.filter("blocks").sort(IS_GROUP_ROW, gap, nulls_last=True, maintain_order=True)


def is_unverified(report: pl.DataFrame) -> bool:
    """Whether the run is blocked only because too little of it could be checked."""
    reasons = report.filter("blocks")["reason"]
    return not holds(report) and bool(reasons.is_in(_UNVERIFIED_REASONS).all())


def select_disjoint_rows(report: pl.DataFrame) -> pl.DataFrame:
    """Group rows that hold each input row once: with overlapping groups, those of one grouping."""
    rows = report.filter(IS_GROUP_ROW)
    return rows.filter(grouping=rows["grouping"][0]) if _has_groupings(rows) else rows


def _has_groupings(report: pl.DataFrame) -> bool:
    return bool(find_grouping_columns(report, report.columns[: report.columns.index("for_class")]))


def count_checked_rows(report: pl.DataFrame) -> tuple[int, int]:
    """The number of checked rows, at the alpha that has the fewest, and the number of all rows."""
    all_rows = pl.col("n_rows") + pl.col("n_unlabelled")
    sums = select_disjoint_rows(report).group_by("alpha").agg(pl.sum("n_checked"), all_rows.sum())
    checked_count, row_count = sums.select(pl.min("n_checked", "n_rows").fill_null(0)).row(0)
    return checked_count, row_count


def explain(report: pl.DataFrame) -> str:
    """Describe a report's verdict.

    Args:
        report: The collected result of `check`.

    Returns:
        Lines of text: the verdict, the worst groups, the remedies and the rows checked.

    Raises:
        InputError: As in `holds`.
    """
    return PYTHON_STYLE.render(build_explanation(report))


def build_explanation(report: pl.DataFrame) -> Template:
    """The text of `explain`, for any interface to render with its own option names."""
    is_holding = holds(report)
    if "fraction_below_p50" in report.columns:
        return _explain_drift(report)
    group_rows = report.filter(IS_GROUP_ROW)
    # A group of the monitor has a row for each period.
    current = select_latest_periods(group_rows) if is_monitor_report(report) else group_rows
    groups = f"{current.height:,} group{'' if current.height == 1 else 's'}"
    if is_holding:
        counts = current["status"].value_counts().sort("status")
        statuses = ", ".join(f"{count:,} {status}" for status, count in counts.iter_rows())
        lines = [f"{_get_subject(report)} holds in {groups}: {statuses}."]
    else:
        lines = _describe_blocking_rows(report, groups)
    text = Template("\n".join(lines))
    for reason in get_blocking_rows(report)["reason"].unique(maintain_order=True):
        text += t"\n{reason.capitalize()}: {get_advice(report, reason)}"
    checked_count, row_count = count_checked_rows(report)
    text += t"\n{checked_count:,} of {row_count:,} rows were checked."
    if unseen_count := select_disjoint_rows(report)["n_uncalibrated"].sum() // max(
        1, report["alpha"].n_unique()
    ):
        text += t"\n{unseen_count:,} rows belong to groups that have no calibration."
    return text


def get_advice(report: pl.DataFrame, reason: str) -> Template:
    """The remedy for a blocking reason, in the terms of the report's task."""
    if "fraction_decided" in report.columns:
        return _RISK_ADVICE.get(reason, ADVICE[reason])
    if "mean_width" in report.columns and reason == BROKEN:
        return _build_recalibration_advice("Coverage is lower", "calibrate_intervals")
    return ADVICE[reason]


def _get_subject(report: pl.DataFrame) -> str:
    return "Risk control" if "fraction_decided" in report.columns else "Coverage"


def _explain_drift(report: pl.DataFrame) -> Template:
    names = report.columns[: report.columns.index("n_rows")]
    has_time = bool(names) and report.schema[names[-1]] == report.schema["since"]
    groups = list(map(select_column, names[:-1] if has_time else names))
    latest = report.unique(groups, keep="last", maintain_order=True) if groups else report.tail(1)
    drifting = latest.filter(status="drift")
    tested_count = latest.filter(pl.col("status") != "too_few_rows").height
    lines = [f"Drift in {drifting.height:,} of {tested_count:,} tested groups."]
    for row in drifting.head(_LISTED_GROUPS).iter_rows(named=True):
        since = "" if row["since"] is None else f", since {format_value(row['since'])}"
        fractions = ", ".join(f"{row[f'fraction_below_p{point}']:.0%}" for point in (10, 50, 90))
        lines.append(
            f"  {format_group(names, [row[name] for name in names])}: {fractions} of rows are "
            f"below the calibration's 10%, 50% and 90% points{since}"
        )
    return Template("\n".join(lines))


def _describe_blocking_rows(report: pl.DataFrame, groups: str) -> list[str]:
    blocking, names = get_blocking_rows(report), get_group_columns(report)
    is_monitored = is_monitor_report(report)
    group_count = blocking.filter(IS_GROUP_ROW).height
    has_groupings = _has_groupings(report)
    scopes = ["overall"] if group_count < blocking.height else []
    if is_monitored:
        group_count = select_latest_periods(blocking.filter(IS_GROUP_ROW)).height
    scopes += [f"in {group_count:,} of {groups}"] if group_count else []
    outcome = "is unverified" if is_unverified(report) else "fails"
    lines = [f"{_get_subject(report)} {outcome} {' and '.join(scopes)}:"]
    for row in blocking.head(_LISTED_GROUPS).iter_rows(named=True):
        keys = names
        if has_groupings and row["scope"] == "group":  # Other groupings' columns are null.
            keys = [name for name in names[1:] if row[name] is not None or name in row["grouping"]]
        subject = format_group(keys, [row[name] for name in keys])
        if row["scope"] == "run":
            subject = f"all rows, alpha={row['alpha']}" if "alpha" in names else "all rows"
        finding = _format_finding(row, row["since"] if is_monitored else None)
        lines.append(f"  {subject}: {finding}")
    if blocking.height > _LISTED_GROUPS:
        lines.append(f"  and {blocking.height - _LISTED_GROUPS:,} more: see the report")
    return lines


def _format_finding(row: Mapping[str, Any], since: object) -> str:
    reason, rows = row["reason"], f"{row['n_rows']:,}"
    if reason == UNCALIBRATED:
        return f"{reason} ({row['n_uncalibrated']:,} rows)"
    if reason in (TOO_FEW, MISSING_LABELS, TOO_MANY_UNCHECKED):
        return (
            f"{reason} ({row['n_checked']:,} of {row['n_rows'] + row['n_unlabelled']:,} rows "
            f"checked, {row['n_unlabelled']:,} without a label)"
        )
    if reason == TOO_FEW_UNITS:
        return f"{reason} ({rows} rows, with a design effect of {row['design_effect']:.1f})"
    if reason == TOO_WIDE:
        return f"{reason}, with a mean width of {row['mean_width']:.6g} in {rows} rows"
    if "fraction_decided" in row:
        return _format_risk_finding(row, since)
    if since is not None:
        return (
            f"{reason} since {format_value(since)}. In this period, {row['coverage']:.1%} "
            f"of {rows} rows are covered, against a target of {100 * row['target']:g}%"
        )
    if reason == TOO_LARGE:
        return f"{reason}, with a mean size of {row['mean_size']:.3g} in {rows} rows"
    gap = 100 * (row["coverage"] - row["target"])
    lowest = row["lowest_passing"]
    passing = "no result could pass" if lowest is None else f"{lowest:.1%} would have passed"
    return (
        f"{reason}. {row['coverage']:.1%} of {rows} rows are covered, {abs(gap):.1f} points "
        f"{'below' if gap < 0 else 'above'} the target of {100 * row['target']:g}%; {passing}"
    )


def _format_risk_finding(row: Mapping[str, Any], since: object) -> str:
    start = "" if since is None else f" since {format_value(since)}"
    return (
        f"{row['reason']}{start}. The risk is {row['risk']:.1%} in {row['n_rows']:,} rows, against "
        f"alpha={row['alpha']:g}, with {row['fraction_decided']:.1%} of rows decided"
    )
