"""The row that stands for each group in a report with a row for each period."""

import polars as pl

from cp_frames._core.columns import select_column


def is_monitor_report(report: pl.DataFrame) -> bool:
    """A report of `check` may have a group column named since, before `for_class`."""
    names = report.columns
    return "for_class" in names and "since" in names[names.index("for_class") :]


def select_latest_periods(report: pl.DataFrame) -> pl.DataFrame:
    """Keep each series' latest period that blocks; else that has checked rows; else its latest."""
    *groups, time = report.columns[: report.columns.index("for_class")]
    series = list(map(select_column, ["scope", *groups, "for_class", "alpha"]))
    # The run row without a time describes all recent periods, not one of the overall series.
    series.append(select_column(time).is_null())
    index = pl.int_range(pl.len())
    priority = (2 * pl.col("blocks") + (pl.col("n_checked") > 0)).cast(pl.Int64)
    rows = report.with_columns(cp_priority=priority * pl.len() + index)
    is_latest = pl.col("cp_priority") == pl.col("cp_priority").max().over(series)
    return rows.filter(is_latest).drop("cp_priority")
