"""Build the template context and render the page."""

import math
from collections.abc import Callable, Mapping
from datetime import UTC, datetime
from functools import partial
from importlib.metadata import version
from typing import Any

import jinja2
import polars as pl

from cp_frames._calibration.split import Strategy
from cp_frames._calibration.table import Calibration, Level
from cp_frames._classification.scores import get_score
from cp_frames._classification.strategies import get_stored_strategy
from cp_frames._core.columns import select_column
from cp_frames._core.formatting import (
    STATUS_NAMES,
    format_group_heading,
    format_group_labels,
    format_value,
    label_report_rows,
)
from cp_frames._gate.evaluation import Gate
from cp_frames._gate.explanation import (
    IS_GROUP_ROW,
    count_checked_rows,
    get_advice,
    get_blocking_rows,
    get_group_columns,
    holds,
    is_unverified,
    select_disjoint_rows,
)
from cp_frames._gate.latest_periods import is_monitor_report, select_latest_periods
from cp_frames._report.figures import Figure
from cp_frames.errors import PYTHON_STYLE
from cp_frames.plot.tables import get_size_column, label_groupings

MAX_TABLE_ROWS = 2_000


_CLASS_THRESHOLDS = {
    "class": "with a threshold each",
    "max": "with the largest of their thresholds",
    "clustered": "with a threshold per cluster",
}
_TASKS = {"mean_size": "sets", "mean_width": "intervals", "fraction_decided": "decisions"}


def render_page(
    report: pl.DataFrame,
    gate: Gate,
    calibration: pl.DataFrame | None,
    mismatch: str | None,
    figures: list[Figure],
    title: str,
    sources: Mapping[str, str],
) -> str:
    is_monitor, spec = is_monitor_report(report), gate.spec
    current = select_latest_periods(report) if is_monitor else report
    current, names = label_groupings(current, get_group_columns(report))
    blocking = get_blocking_rows(current)
    groups = current.filter(IS_GROUP_ROW)
    counts = dict(groups["status"].value_counts().iter_rows())
    first_alpha_rows = select_disjoint_rows(report).filter(alpha=pl.first("alpha"))
    checked_count, row_count = count_checked_rows(report)
    templates = jinja2.Environment(
        loader=jinja2.PackageLoader("cp_frames._report"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    digits = 2 if (report["target"] >= 0.99).any() else 1
    templates.filters |= {
        "format_value": format_value,
        "format_number": _format_number,
        "format_count": "{:,}".format,
        "format_percent": partial(_format_percent, digits=digits),
    }
    templates.globals |= {"task": _TASKS[get_size_column(report)], "is_monitor": is_monitor}
    return templates.get_template("page.html").render(
        title=title,
        sources={
            **sources,
            **_describe_periods(report, spec.time),
            "cp_frames": version("cp-frames"),
        },
        written=datetime.now(UTC),
        holds=holds(report),
        unverified=is_unverified(report),
        checked_count=checked_count,
        row_count=row_count,
        mismatch=mismatch,
        unit=spec.unit,
        every=spec.every,
        status_names=STATUS_NAMES,
        statuses={status: counts[status] for status in STATUS_NAMES if status in counts},
        targets=report["target"].unique(maintain_order=True),
        totals=first_alpha_rows.select("n_rows", "n_unlabelled", "n_uncalibrated")
        .sum()
        .row(0, named=True),
        advice={
            reason: PYTHON_STYLE.render(get_advice(report, reason))
            for reason in blocking["reason"].unique(maintain_order=True)
        },
        overall=_build_table(blocking.filter(~IS_GROUP_ROW), names),
        blocking=_build_table(blocking.filter(IS_GROUP_ROW), names),
        groups=_build_table(_sort_by_status(groups), names),
        figures=figures,
        rule=gate.rule,
        calibration=None
        if spec.calibration is None or calibration is None
        else _describe_calibration(calibration, spec.calibration, spec.levels),
    )


def _format_percent(value: float | None, digits: int) -> str:
    return "–" if value is None else f"{value:.{digits}%}"


def _format_number(value: float | None) -> str:
    if value is None:
        return "–"
    return f"{value:,.0f}" if 1_000 <= abs(value) < 1e12 else f"{value:.4g}"


def _sort_by_status(report: pl.DataFrame) -> pl.DataFrame:
    return report.sort(pl.col("status").cast(pl.Enum(list(STATUS_NAMES))), maintain_order=True)


def _build_table(
    rows: pl.DataFrame,
    names: list[str],
    get_labels: Callable[[pl.DataFrame, list[str]], list[str]] = label_report_rows,
) -> dict[str, Any]:
    displayed = rows.head(MAX_TABLE_ROWS)
    return {
        "heading": format_group_heading(names),
        "total": rows.height,
        "rows": list(
            zip(get_labels(displayed, names), displayed.iter_rows(named=True), strict=True)
        ),
    }


def _describe_calibration(
    table: pl.DataFrame, stored: Calibration, levels: list[Level]
) -> dict[str, Any]:
    """Describe the calibration; of a history, each stratum's latest threshold."""
    settings = stored.settings
    names = table.columns[: table.get_column_index("for_class")]
    strata = table.filter(pl.col("alpha").is_in([level.alpha for level in levels]))
    if stored.instants is not None:
        names.remove("valid_from")
        stratum = [*map(select_column, names), pl.col("for_class"), pl.col("alpha")]
        strata = strata.filter(pl.col("valid_from") == pl.col("valid_from").max().over(stratum))
    strategy = get_stored_strategy(settings) if settings.task == "sets" else Strategy()
    first_strata = strata.filter(alpha=levels[0].alpha)
    row_count = first_strata["n_cal"].sum()
    if settings.grouping_sets:
        row_count = first_strata.filter(grouping=pl.first("grouping"))["n_cal"].sum()
    if settings.task == "intervals":  # Both sides of the signed method count every row.
        row_count //= settings.strata_per_group
    group_count = strata.select(map(select_column, names)).n_unique() if names else 1
    strata, names = label_groupings(strata, names)
    return {
        "settings": settings,
        "instants": stored.instants,
        "has_guarantee": settings.task != "sets" or get_score(settings.method).calibrated,
        "class_thresholds": _CLASS_THRESHOLDS.get(strategy.name, "pooled"),
        "levels": levels,
        "groups": group_count,
        # The classes of a cluster repeat its row count, which excludes the clustering rows.
        "rows": None if strategy.sets_rows_aside else row_count,
        "infinite": (strata["threshold"] == math.inf).sum(),
        "strata": _build_table(
            strata.sort("n_cal", maintain_order=True),
            names + (["for_class"] if settings.strata_per_group > 1 else []),
            format_group_labels,
        ),
    }


def _describe_periods(report: pl.DataFrame, time: str | None) -> dict[str, str]:
    if time is None or not (starts := report[time].drop_nulls()).len():
        return {}
    return {"Periods": f"{format_value(starts.min())} to {format_value(starts.max())}"}
