"""Render a report's charts as SVG images."""

from base64 import b64encode
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial

import altair as alt
import polars as pl
import vl_convert

from cp_frames import plot
from cp_frames._classification.set_sizes import count_sizes
from cp_frames._core.columns import find_column
from cp_frames._core.frames import AnyFrame
from cp_frames._gate.aggregation import AggregationSpec
from cp_frames._gate.evaluation import GateOptions
from cp_frames._gate.explanation import IS_GROUP_ROW
from cp_frames._gate.latest_periods import is_monitor_report
from cp_frames._risk.curves import compute_risk_curve
from cp_frames.plot import regression
from cp_frames.plot.risk import build_risk_chart
from cp_frames.plot.sizes import build_size_chart
from cp_frames.plot.tables import get_measure, get_size_column

_DESKTOP_WIDTH, _MOBILE_WIDTH = 840, 350
_MAX_GROUPS = 20
_MIN_ALPHA_COUNT = 3
_SAMPLED_INTERVALS = 300

type ChartBuilder = Callable[..., alt.TopLevelMixin]


@dataclass(frozen=True)
class Figure:
    """A chart at two widths, since a scaled-down one is illegible on a phone."""

    description: str
    wide: str
    narrow: str


def build_figures(
    report: pl.DataFrame,
    frame: AnyFrame,
    calibration: pl.DataFrame | None,
    spec: AggregationSpec,
    options: GateOptions,
) -> list[Figure]:
    charts = [
        *_select_report_charts(report, calibration, spec),
        *_select_row_charts(get_size_column(report), frame, calibration, spec, options),
    ]
    return [
        Figure(
            description,
            _render_data_url(build_chart(width=_DESKTOP_WIDTH)),
            _render_data_url(build_chart(width=_MOBILE_WIDTH)),
        )
        for description, build_chart in charts
    ]


def _select_report_charts(
    report: pl.DataFrame, calibration: pl.DataFrame | None, spec: AggregationSpec
) -> Iterator[tuple[str, ChartBuilder]]:
    if not (group_count := report.filter(IS_GROUP_ROW)[get_measure(report)].count()):
        return
    measure = get_measure(report).capitalize()
    if is_monitor_report(report):
        yield f"{measure} over time, with alarms", partial(plot.timeline, report, calibration)
        return
    if spec.time is not None:
        yield f"{measure} over time", partial(plot.over_time, report)
    yield f"{measure} of each group", partial(plot.coverage, report, most=_MAX_GROUPS)
    if group_count > _MAX_GROUPS:
        yield f"{measure} against group size", partial(plot.against_rows, report)
    if report["alpha"].n_unique() >= _MIN_ALPHA_COUNT:
        yield f"{measure} against alpha", partial(plot.against_alpha, report)


def _select_row_charts(
    size_column: str,
    frame: AnyFrame,
    calibration: pl.DataFrame | None,
    spec: AggregationSpec,
    options: GateOptions,
) -> Iterator[tuple[str, ChartBuilder]]:
    if size_column == "mean_width":
        rows = regression.IntervalRows(frame, spec)
        if (bins := regression.count_bins(rows)).height:
            yield "Coverage by prediction", partial(regression.build_bin_chart, rows, bins)
            sample = regression.sample_rows(rows, _SAMPLED_INTERVALS)
            yield "Intervals and true values", partial(regression.build_interval_chart, *sample)
    elif size_column == "mean_size":
        sets = options.get("sets", "prediction_set")
        if (sizes := count_sizes(frame, calibration, sets, options.get("alpha"))).height:
            yield "Fraction of rows with a set of each size", partial(build_size_chart, sizes)
    elif calibration is not None and (stored := spec.calibration) is not None:
        # The gate needs only the decisions, but the curve needs the columns that they came from.
        names = [*stored.layout.columns, *filter(None, [stored.settings.time])]
        if all(find_column(name, spec.schema) for name in names):
            alpha = options.get("alpha")
            curve = compute_risk_curve(frame, calibration, label=spec.label, alpha=alpha)
            chart = partial(build_risk_chart, curve, stored.settings)
            yield "Risk against the fraction decided", chart


def _render_data_url(chart: alt.TopLevelMixin) -> str:
    # Per-mark descriptions cannot be reached inside an image, and would triple its size.
    spec = chart.configure(aria=False).to_dict(validate=False)
    svg = vl_convert.vegalite_to_svg(spec, allowed_base_urls=[])
    return "data:image/svg+xml;base64," + b64encode(svg.encode()).decode()
