"""Coverage of each group or class."""

import altair as alt
import polars as pl

from cp_frames._core.formatting import format_group_heading
from cp_frames._core.frames import AnyFrame
from cp_frames.plot import style
from cp_frames.plot.tables import (
    MAX_MARKS,
    build_chart_data,
    describe_run_rows,
    get_measure,
    read_report,
    sort_worst_first,
    split_by_scope,
    validate_most,
)


def coverage(report: AnyFrame, *, most: int = 30, width: int = style.WIDTH) -> alt.LayerChart:
    """Each group's or class's coverage, with its 95% interval, against the target.

    Args:
        report: The table of `coverage` or `check`.
        most: How many groups to show: failing ones first, then the lowest. Run rows precede them.
        width: The width in pixels.

    Returns:
        The chart. Groups with null coverage are omitted.

    Raises:
        InputError: `report` lacks a column, or `most` is not from 1 to 5,000.
    """
    validate_most(most)
    rows, names = read_report(report)
    rows, run_rows = split_by_scope(rows)
    measure = get_measure(rows)
    displayed = sort_worst_first(rows).head(most)
    data = build_chart_data(pl.concat([run_rows, displayed]).head(MAX_MARKS), names)
    labels = style.build_axis(
        title=None, ticks=False, domain=False, labelLimit=width * 0.42, labelPadding=8
    )
    base = alt.Chart(data).encode(y=alt.Y("group:N", sort=None, axis=labels))
    rate_axis = style.build_percent_axis(title=measure)
    intervals = base.mark_rule(color=style.GREY, strokeWidth=1.5).encode(
        x=alt.X(f"{measure}_low:Q", scale=style.build_rate_scale(measure), axis=rate_axis),
        x2=f"{measure}_high:Q",
    )
    targets = style.build_target_rule(data, "x")
    if has_several_targets := data["target"].n_unique() > 1:
        ticks = base.mark_tick(color=style.INK, size=20, thickness=1.5, opacity=1)
        targets = ticks.encode(x="target:Q")
    return alt.LayerChart(
        layer=[intervals, targets, style.build_points(base, data, width).encode(x=f"{measure}:Q")],
        title=style.build_title(
            measure.capitalize() + (f" by {format_group_heading(names)}" if names else ""),
            width,
            describe_run_rows(run_rows),
            _describe_truncation(displayed.height, rows.height),
            style.describe_legend(data, "Lines", "Ticks" if has_several_targets else "Dashed"),
        ),
        width=width,
        height=alt.Step(22),
        autosize=style.FIT_WIDTH,
    )


def against_rows(report: AnyFrame, *, width: int = style.WIDTH) -> alt.LayerChart:
    """All groups at once, as coverage against labelled rows. Small groups scatter more by chance.

    Args:
        report: The table of `coverage` or `check`. Of over 5,000 groups, the worst are shown.
        width: The width in pixels.

    Returns:
        The chart. Groups with null coverage are omitted.

    Raises:
        InputError: `report` lacks a column.
    """
    rows, names = read_report(report)
    rows, run_rows = split_by_scope(rows)
    measure = get_measure(rows)
    # The worst are drawn last, so that nothing hides them.
    data = build_chart_data(sort_worst_first(rows).head(MAX_MARKS).reverse(), names)
    base = alt.Chart(data).encode(
        x=alt.X(
            "n_rows:Q",
            scale=alt.Scale(type="log", nice=False, padding=12),
            axis=style.build_axis(title="labelled rows (log scale)", format=",d"),
        ),
        y=alt.Y(
            f"{measure}:Q",
            scale=style.build_rate_scale(measure),
            axis=style.build_percent_axis(title=measure),
        ),
    )
    return alt.LayerChart(
        layer=[
            style.build_points(base, data, width, size=40, opacity=0.7),
            style.build_target_rule(data, "y"),
        ],
        title=style.build_title(
            f"{measure.capitalize()} against group size",
            width,
            describe_run_rows(run_rows),
            _describe_truncation(data.height, rows.height),
            f"A point is a group. {style.describe_legend(data)}",
        ),
        width=width,
        height=260,
        autosize=style.FIT_WIDTH,
    )


def _describe_truncation(shown_count: int, total_count: int) -> str:
    return f"The worst {shown_count:,} of {total_count:,}." if shown_count < total_count else ""
