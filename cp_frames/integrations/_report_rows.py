"""A gate's report in the formats that other tools store and display."""

import json
from typing import Any

import polars as pl

from cp_frames._core.columns import select_column
from cp_frames._gate.explanation import IS_GROUP_ROW, get_blocking_rows, get_group_columns

MAX_DISPLAYED_ROWS = 200
# Those of the last line are in some reports only.
_SUMMARY_COLUMNS = (
    *("scope", "status", "n_rows", "n_checked", "coverage", "target", "lowest_passing"),
    *("mean_size", "mean_width", "n_below", "n_above", "risk", "fraction_decided", "since"),
)


def get_summary_columns(report: pl.DataFrame) -> list[str]:
    """The group columns, and the main findings of this report's task."""
    findings = report.columns[report.columns.index("for_class") :]
    names = [name for name in _SUMMARY_COLUMNS if name in findings]
    return [*get_group_columns(report), *names, "reason"]


def count_groups(report: pl.DataFrame) -> tuple[int, int]:
    """The number of blocking groups, and of all. A monitored group has a row for each period."""
    rows = report.filter(IS_GROUP_ROW)
    names = report.columns[: report.columns.index("for_class")]
    keys = [*(names[:-1] if _is_monitor_report(report) else names), "for_class", "alpha"]
    groups = rows.group_by(map(select_column, keys)).agg(pl.any("blocks"))
    return int(groups["blocks"].sum()), groups.height


def sort_blocking_first(report: pl.DataFrame) -> pl.DataFrame:
    """The blocking rows, then the others; of the monitor's, the latest periods first."""
    others = report.filter(~pl.col("blocks"))
    if _is_monitor_report(report):
        time = select_column(report.columns[report.columns.index("for_class") - 1])
        others = others.sort(time, descending=True, nulls_last=True, maintain_order=True)
    return pl.concat([get_blocking_rows(report), others])


def _is_monitor_report(report: pl.DataFrame) -> bool:
    return "since" in report.columns[report.columns.index("for_class") :]


def convert_to_records(report: pl.DataFrame) -> list[dict[str, Any]]:
    """The rows in JSON's types, without the monitor's state. Dates and infinities are text."""
    start = report.columns.index("since") + 1 if "cp_restarted" in report else report.width
    shown = report[:, :start]
    records: list[dict[str, Any]] = json.loads(shown.write_json())
    for values in shown:
        if values.dtype.is_float():
            for index in values.is_infinite().arg_true():
                records[index][values.name] = str(values[index])
    return records
