"""Convert a report to chart data, with fixed column names that Vega cannot misparse."""

from collections.abc import Sequence
from numbers import Integral

import polars as pl

from cp_frames._calibration.groupings import find_grouping_columns
from cp_frames._core.columns import select_column
from cp_frames._core.formatting import STATUS_NAMES, format_value, label_report_rows
from cp_frames._core.frames import AnyFrame, get_schema
from cp_frames._core.order_statistics import get_coverage_target
from cp_frames._gate.explanation import IS_GROUP_ROW, get_group_columns
from cp_frames.errors import InputError, Option

# Altair's maximum number of embedded rows.
MAX_MARKS = 5_000

_MEASURES = ("n_rows", "coverage", "coverage_low", "coverage_high")
_RISK_NAMES = {"coverage_low": "risk_high", "coverage_high": "risk_low"}
# The column that says how informative each task's predictions are, and its title.
SIZE_TITLES = {
    "mean_size": "mean set size",
    "mean_width": "mean width",
    "fraction_decided": "fraction decided",
}


def collect_table(table: AnyFrame, columns: Sequence[str], producer: str) -> pl.DataFrame:
    if missing_columns := [name for name in columns if name not in get_schema(table)]:
        raise InputError(
            "chart_columns_missing",
            t"This chart takes the table that {producer} returns, but the columns "
            t"{missing_columns:list} are missing. Call that first.",
        )
    return table.lazy().collect()


def read_report(report: AnyFrame) -> tuple[pl.DataFrame, list[str]]:
    """Return the rows with non-null coverage, with `target` added, and their key columns."""
    rows = collect_table(report, ("for_class", "alpha", *_MEASURES), "coverage or check")
    collect_table(rows, [get_size_column(rows)], "coverage or check")
    targets = {alpha: get_coverage_target(alpha) for alpha in rows["alpha"].drop_nulls().unique()}
    target = pl.col("alpha").replace_strict(targets, default=None, return_dtype=pl.Float64)
    is_measured = pl.col(get_measure(rows)).is_not_null()
    rows, names = label_groupings(rows, get_group_columns(rows))
    return rows.filter(is_measured).with_columns(target=target), names


def label_groupings(rows: pl.DataFrame, names: list[str]) -> tuple[pl.DataFrame, list[str]]:
    """For overlapping groups, write each row's own columns and values into `grouping`.

    Returns the rows, and `names` without the columns of the groupings, which are mostly null.
    """
    if not (columns := find_grouping_columns(rows, names)):
        return rows, names
    labels = [
        ", ".join(f"{name}: {format_value(row[name])}" for name in columns.get(row["grouping"], []))
        for row in rows.select(map(select_column, names)).iter_rows(named=True)
    ]
    merged = {name for members in columns.values() for name in members}
    rows = rows.with_columns(grouping=pl.Series(labels, dtype=pl.String))
    return rows, [name for name in names if name not in merged]


def get_size_column(report: pl.DataFrame) -> str:
    measures = report.columns[report.get_column_index("for_class") :]
    return next((name for name in SIZE_TITLES if name in measures), "mean_size")


def get_measure(report: pl.DataFrame) -> str:
    """Decisions are shown by their risk, which is 1 − coverage."""
    return "risk" if get_size_column(report) == "fraction_decided" else "coverage"


def select_local_time(rows: pl.DataFrame, name: str) -> pl.Expr:
    """Wall-clock milliseconds, which read the same on a UTC scale in every viewer's time zone."""
    times = select_column(name)
    if isinstance(rows.schema[name], pl.Datetime):
        times = times.dt.replace_time_zone(None)
    return times.dt.epoch("ms")


def split_by_scope(rows: pl.DataFrame) -> tuple[pl.DataFrame, pl.DataFrame]:
    """The group rows and the run rows. A report of `coverage` has no run rows."""
    if "scope" not in rows.columns:
        return rows, rows.clear()
    return rows.filter(IS_GROUP_ROW), rows.filter(~IS_GROUP_ROW)


def describe_run_rows(run_rows: pl.DataFrame) -> str:
    """A subtitle for a chart of groups, none of which may show why the run is blocked."""
    if run_rows.is_empty():
        return ""
    outcome = "fails" if (run_rows["status"] == "fail").any() else "is unverified"
    reasons = ", ".join(run_rows["reason"].unique(maintain_order=True))
    return f"Overall {get_measure(run_rows)} {outcome}: {reasons}."


def sort_worst_first(rows: pl.DataFrame) -> pl.DataFrame:
    """Failing rows, then the others; each from the furthest below the target."""
    fails = [pl.col("status") != "fail"] if "status" in rows.columns else []
    gap = pl.col("coverage") - pl.col("target").fill_null(0)
    return rows.sort(*fails, gap, maintain_order=True)


def validate_most(most: int) -> None:
    if not (isinstance(most, Integral) and 1 <= most <= MAX_MARKS):
        raise InputError(
            "invalid_chart_group_count",
            t"{Option('most', most)} must be an integer from 1 to {MAX_MARKS:,}.",
        )


def build_chart_data(
    rows: pl.DataFrame, names: Sequence[str], **extra_columns: pl.Expr
) -> pl.DataFrame:
    """The measures, with a `group` label made of the columns `names`."""
    if "status" in rows.columns:
        extra_columns["status"] = pl.col("status").replace(STATUS_NAMES)
    labels = pl.Series("group", label_report_rows(rows, names), pl.String)
    data = rows.select(*_MEASURES, get_size_column(rows), "target", **extra_columns)
    if get_measure(rows) == "risk":
        data = data.with_columns(-pl.col(*_RISK_NAMES, "target") + 1).rename(_RISK_NAMES)
        data = data.drop("coverage").with_columns(rows["risk"])
    return data.with_columns(labels)
