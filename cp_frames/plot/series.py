"""Coverage along time or alpha, in a panel for each group."""

from collections.abc import Sequence

import altair as alt
import polars as pl

from cp_frames._core.columns import select_column
from cp_frames._core.formatting import format_group_heading
from cp_frames._core.frames import AnyFrame
from cp_frames.errors import InputError
from cp_frames.plot import style
from cp_frames.plot.tables import (
    MAX_MARKS,
    build_chart_data,
    describe_run_rows,
    get_measure,
    read_report,
    select_local_time,
    sort_worst_first,
    split_by_scope,
    validate_most,
)


def over_time(report: AnyFrame, *, most: int = 6, width: int = style.WIDTH) -> alt.FacetChart:
    """Coverage in each time bucket, with its 95% interval, against the target.

    Args:
        report: The table of `coverage` or `check`, made with `time=`.
        most: How many groups to show: those with the worst buckets.
        width: The width in pixels.

    Returns:
        A panel for each group. Buckets with a null time or coverage are omitted.

    Raises:
        InputError: `report` has no time column, or `most` is not from 1 to 5,000.
    """
    rows, names = read_report(report)
    keys = rows.columns[: rows.columns.index("for_class")]
    if not keys or not isinstance(rows.schema[keys[-1]], pl.Date | pl.Datetime):
        raise InputError(
            "chart_needs_time",
            t"The report has no time column. Pass {'time':option} to {'coverage':call} or "
            t"{'check':call}.",
        )
    x = alt.X(
        "x_values:T", scale=alt.Scale(type="utc", padding=10), axis=style.build_time_axis(width)
    )
    groups = [name for name in names if name != keys[-1]]
    times = select_local_time(rows, keys[-1])
    return _build_group_panels(rows, groups, times, x, "over time", most, width)


def against_alpha(report: AnyFrame, *, most: int = 6, width: int = style.WIDTH) -> alt.FacetChart:
    """Coverage at each alpha, with its 95% interval, against the line 1 − alpha.

    Args:
        report: The table of `coverage` or `check`, for a calibration with several alphas.
        most: How many groups to show: those furthest below a target.
        width: The width in pixels.

    Returns:
        A panel for each group. Rows with null coverage are omitted.

    Raises:
        InputError: `report` has a null alpha, or `most` is not from 1 to 5,000.
    """
    rows, names = read_report(report)
    if rows["alpha"].has_nulls():
        raise InputError(
            "chart_needs_alpha",
            t"The report has no alpha. Pass the calibration or {'alpha':option} to "
            t"{'coverage':call}.",
        )
    x = alt.X("x_values:Q", axis=style.build_axis(title="alpha", tickCount=width // 80))
    groups = [name for name in names if name != "alpha"]
    return _build_group_panels(rows, groups, pl.col("alpha"), x, "against alpha", most, width)


def _build_group_panels(
    rows: pl.DataFrame,
    names: Sequence[str],
    x_values: pl.Expr,
    x: alt.X,
    title: str,
    most: int,
    width: int,
) -> alt.FacetChart:
    validate_most(most)
    rows, run_rows = split_by_scope(rows)
    measure = get_measure(rows)
    group = pl.struct(map(select_column, names)) if names else pl.lit(0)
    rows = sort_worst_first(rows.filter(x_values.is_not_null())).with_row_index("_cp_rank")
    rows = rows.with_columns(cp_panel=pl.col("_cp_rank").min().over(group).rank("dense"))
    selected = rows.filter(pl.col("cp_panel") <= most)
    shown_count, total_count = selected["cp_panel"].n_unique(), rows["cp_panel"].n_unique()
    latest = selected.sort(x_values).tail(MAX_MARKS)
    data = build_chart_data(latest, names, x_values=x_values, panel=pl.col("cp_panel"))
    base = alt.Chart().encode(x=x)
    rate_axis = style.build_percent_axis(title=None, tickCount=4)
    layers = [
        base.mark_area(color=style.GREY, opacity=0.18).encode(
            y=alt.Y(f"{measure}_low:Q", scale=style.build_rate_scale(measure), axis=rate_axis),
            y2=f"{measure}_high:Q",
        ),
        base.mark_line(color=style.INK, strokeDash=[5, 4], strokeWidth=1).encode(y="target:Q"),
        base.mark_line(color=style.GREY, strokeWidth=1.2).encode(y=f"{measure}:Q"),
        style.build_points(base, data, width, size=50).encode(y=f"{measure}:Q"),
    ]
    title = f"{measure.capitalize()} {title}"
    heading = style.build_title(
        f"{title}, by {format_group_heading(names)}" if names else title,
        width,
        describe_run_rows(run_rows),
        f"The worst {shown_count:,} of {total_count:,} groups."
        if shown_count < total_count
        else "",
        f"The last {MAX_MARKS:,} points." if latest.height < selected.height else "",
        style.describe_legend(data, "Band"),
    )
    return style.build_panels(data, layers, heading, width)
