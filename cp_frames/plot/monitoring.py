"""The monitor's report over time, with its alarms and the recalibrations."""

from typing import Any

import altair as alt
import polars as pl

from cp_frames._core.columns import select_column
from cp_frames._core.formatting import format_group_heading
from cp_frames._core.frames import AnyFrame
from cp_frames.plot import style
from cp_frames.plot.tables import (
    MAX_MARKS,
    SIZE_TITLES,
    build_chart_data,
    collect_table,
    describe_run_rows,
    get_measure,
    get_size_column,
    read_report,
    select_local_time,
    split_by_scope,
    validate_most,
)
from cp_frames.plot.thresholds import ThresholdHistory

# A threshold has two points for each period.
_MAX_PERIODS = MAX_MARKS // 2 - 1
_MAX_DOTTED_PERIODS = 60
_DAY_MILLISECONDS = 86_400_000
_FAILS = pl.col("status") == "fail"


def timeline(
    report: AnyFrame,
    calibration: AnyFrame | None = None,
    *,
    most: int = 4,
    width: int = style.WIDTH,
) -> alt.VConcatChart:
    """Each group's coverage, threshold and set size over time, with alarms and recalibrations.

    Intervals show their width instead of a size. Decisions show the risk and the fraction decided.

    Args:
        report: The table of `monitor_coverage`.
        calibration: The calibration or history that it used. Without it, no threshold is drawn.
        most: How many groups to show: those that fail now, then those that failed, then the lowest.
        width: The width in pixels.

    Returns:
        Panels for each group. If groups are left out, the first panel counts any failing groups.
        Periods without labelled rows are omitted.

    Raises:
        InputError: `report` lacks a column, or `most` is not from 1 to 5,000.
    """
    validate_most(most)
    table = collect_table(report, ("for_class", "since", "status"), "monitor_coverage")
    time = table.columns[table.get_column_index("for_class") - 1]
    rows, names = read_report(table)
    rows, run_rows = split_by_scope(rows.with_columns(cp_time=select_local_time(rows, time)))
    names.remove(time)
    times = rows["cp_time"].unique().sort()
    is_truncated, times = len(times) > _MAX_PERIODS, times.tail(_MAX_PERIODS)
    rows = _rank_groups(rows.filter(pl.col("cp_time").is_in(times.implode())), names)
    group_count, history = rows["cp_rank"].n_unique(), None
    if calibration is not None:
        history = ThresholdHistory(calibration.lazy().collect(), rows[time])
    panels = _Panels(times, width, history, 90 if group_count > 1 else 180)
    has_overview = group_count > most and rows.select(_FAILS.any()).item()
    charts: list[Any] = [panels.build_alarm_counts(rows)] if has_overview else []
    for group in rows.filter(pl.col("cp_rank") <= most).sort("cp_rank").partition_by("cp_rank"):
        charts.append(panels.build_group(group.sort("cp_time"), names))
    title = f"{get_measure(rows).capitalize()} over time"
    return alt.VConcatChart(
        vconcat=charts,
        spacing=18,
        title=style.build_title(
            f"{title}, by {format_group_heading(names)}" if names else title,
            width,
            describe_run_rows(run_rows),
            f"The worst {most:,} of {group_count:,} groups." if group_count > most else "",
            f"The last {_MAX_PERIODS:,} periods." if is_truncated else "",
            *style.wrap_notes([style.describe_legend(rows, "Band"), *panels.notes], width),
        ),
    )


def _rank_groups(rows: pl.DataFrame, names: list[str]) -> pl.DataFrame:
    """Add `cp_rank`, which numbers the groups from the worst."""
    group = pl.struct("alpha", *(select_column(name) for name in names if name != "alpha"))
    gap = pl.col("covered").sum() / pl.col("n_rows").sum() - pl.col("target").first()
    ordered = rows.sort(
        (_FAILS & pl.col("blocks")).any().over(group).not_(),
        _FAILS.any().over(group).not_(),
        gap.over(group),
        maintain_order=True,
    ).with_row_index("cp_rank")
    return ordered.with_columns(pl.col("cp_rank").min().over(group).rank("dense"))


class _Panels:
    """Builds panels on one time scale. `notes` collects the legend of the marks drawn so far."""

    def __init__(
        self, times: pl.Series, width: int, history: ThresholdHistory | None, rate_height: int
    ) -> None:
        self._width, self._history, self._rate_height = width, history, rate_height
        self._period = min(times.diff().drop_nulls(), default=_DAY_MILLISECONDS)
        first, last = (times[0], times[-1]) if len(times) else (0, 0)
        self._first, self._last = first - self._period // 2, last + self._period // 2
        self._has_dots = len(times) <= _MAX_DOTTED_PERIODS
        self.notes: dict[str, None] = {}
        if history is not None and history.settings.window is not None:
            self.notes[f"Recalibrated every {history.settings.every}."] = None

    def build_alarm_counts(self, rows: pl.DataFrame) -> alt.LayerChart:
        counts = rows.group_by(time="cp_time").agg(failing=_FAILS.sum()).sort("time")
        ticks = [0, counts.select(pl.max("failing")).item()]
        y = self._encode_y("failing", "groups", alt.Scale(domain=ticks), format=",d", values=ticks)
        bars = (
            alt.Chart(self._add_period_ends(counts))
            .mark_rect(color=style.RED)
            .encode(x=self._encode_x("start", has_labels=True), x2="end:T", y=y, y2=alt.datum(0))
        )
        return self._build_panel([bars], 60).properties(
            title=self._build_heading("Number of failing groups")
        )

    def build_group(self, rows: pl.DataFrame, names: list[str]) -> alt.VConcatChart:
        data = build_chart_data(rows, names, time=pl.col("cp_time"))
        upper = [self._build_rate_layers(data, get_measure(rows))]
        markers = self._build_alarm_shading(data)
        if (history := self._history) is not None:
            keys = rows[:1, : rows.get_column_index("alpha") + 1]
            thresholds = history.select_group(keys)
            markers += self._build_recalibration_rules(history.list_recalibrations(thresholds))
            steps = history.build_steps(thresholds, self._first, self._last)
            upper.append(self._build_threshold_layers(steps.tail(MAX_MARKS)))
        layers = [*upper, self._build_size_layers(data, get_size_column(rows))]
        return alt.VConcatChart(
            vconcat=[
                self._build_panel([*panel, *markers], 60 if index else self._rate_height)
                for index, panel in enumerate(layers)
            ],
            spacing=10,
            title=self._build_heading(data["group"][0]),
        )

    def _build_rate_layers(self, data: pl.DataFrame, measure: str) -> list[alt.Chart]:
        base = alt.Chart(data).encode(x=self._encode_x("time"))
        scale = style.build_rate_scale(measure)
        y = self._encode_y(measure, measure, scale, format=".2~%")
        band = base.mark_area(color=style.GREY, opacity=0.18).encode(
            y=self._encode_y(f"{measure}_low", measure, scale, format=".2~%"),
            y2=f"{measure}_high:Q",
        )
        alarms = data.filter(_FAILS & ~_FAILS.shift(fill_value=False))
        crosses = alt.Chart(alarms).mark_point(
            shape=style.CROSS, color=style.RED, filled=True, size=70, opacity=1
        )
        return [
            band,
            self._draw_line(base).encode(y=y),
            style.build_target_rule(data, "y"),
            crosses.encode(x=self._encode_x("time"), y=y, tooltip=["group:N", "status:N"]),
        ]

    def _build_threshold_layers(self, steps: pl.DataFrame) -> list[alt.Chart]:
        if steps["has_infinite"].any():
            self.notes["Infinite thresholds are not drawn."] = None
        base = alt.Chart(steps).encode(x=self._encode_x("time"))
        scale = alt.Scale(zero=False, padding=4)
        low, high = (
            self._encode_y(name, "threshold", scale, format=",.4~r") for name in ("low", "high")
        )
        line = base.mark_line(color=style.INK, strokeWidth=1.2).encode(order="index:Q")
        if steps["low"].eq_missing(steps["high"]).all():
            return [line.encode(y=low)]
        self.notes["Thresholds: the lowest and the highest."] = None
        return [line.encode(y=low), line.encode(y=high)]

    def _build_size_layers(self, data: pl.DataFrame, column: str) -> list[alt.Chart]:
        size = pl.col(column)
        if data[column].is_infinite().any():
            self.notes["Infinite widths are not drawn."] = None
        sizes = data.select("time", pl.when(size.is_finite()).then(size))
        title = SIZE_TITLES[column].removeprefix("mean ").removeprefix("fraction ")
        number_format = ".2~%" if column == "fraction_decided" else ",.4~r"
        y = self._encode_y(column, title, alt.Scale(zero=False, padding=4), format=number_format)
        x = self._encode_x("time", has_labels=True)
        return [self._draw_line(alt.Chart(sizes)).encode(x=x, y=y)]

    def _build_alarm_shading(self, data: pl.DataFrame) -> list[alt.Chart]:
        spans = (
            self._add_period_ends(data)
            .group_by(run=_FAILS.rle_id(), maintain_order=True)
            .agg(pl.min("start"), pl.max("end"), fails=_FAILS.first())
            .filter("fails")
        )
        if spans.is_empty():
            return []
        self.notes["×: alarm. Red: failing periods."] = None
        shading = alt.Chart(spans).mark_rect(color=style.RED, opacity=0.13)
        return [shading.encode(x=self._encode_x("start"), x2="end:T")]

    def _build_recalibration_rules(self, times: pl.Series) -> list[alt.Chart]:
        visible = times.filter(times.is_between(self._first, self._last))
        if visible.is_empty():
            return []
        self.notes["Vertical line: recalibration."] = None
        rules = alt.Chart(visible.to_frame("time")).mark_rule(color=style.AMBER, strokeWidth=1.5)
        return [rules.encode(x=self._encode_x("time"))]

    def _add_period_ends(self, rows: pl.DataFrame) -> pl.DataFrame:
        half = self._period // 2
        return rows.with_columns(start=pl.col("time") - half, end=pl.col("time") + half)

    def _draw_line(self, base: alt.Chart) -> alt.Chart:
        dots = alt.OverlayMarkDef(color=style.BLUE, size=14) if self._has_dots else False
        chart: alt.Chart = base.mark_line(color=style.BLUE, strokeWidth=1.1, point=dots)
        return chart

    def _encode_x(self, field: str, *, has_labels: bool = False) -> alt.X:
        scale = alt.Scale(type="utc", domain=[self._first, self._last])
        axis = style.build_time_axis(self._width, labels=has_labels, ticks=has_labels)
        return alt.X(f"{field}:T", scale=scale, axis=axis)

    def _encode_y(self, field: str, title: str, scale: alt.Scale, **options: Any) -> alt.Y:
        # A fixed extent aligns the titles of all panels.
        axis = style.build_axis(title=title, tickCount=3, minExtent=44, **options)
        return alt.Y(f"{field}:Q", scale=scale, axis=axis)

    def _build_panel(self, layers: list[alt.Chart], height: int) -> alt.LayerChart:
        return alt.LayerChart(
            layer=layers, width=self._width - style.AXIS_WIDTH - 10, height=height
        )

    def _build_heading(self, text: str) -> alt.TitleParams:
        return alt.TitleParams(text, anchor="start", fontSize=13, limit=self._width - 10)
