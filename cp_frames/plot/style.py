"""Shared chart elements. Shape or position duplicates every colour encoding."""

import textwrap
from collections.abc import Mapping, Sequence
from typing import Any

import altair as alt
import polars as pl

WIDTH = 640
BLUE, GREY, RED, AMBER, INK = "#0072b2", "#6e7781", "#c8401a", "#b07a00", "#1f2328"
FIT_WIDTH = alt.AutoSizeParams(type="fit-x", contains="padding")

AXIS_WIDTH = 65
_NARROW_WIDTH, _CHARACTER_WIDTH = 560, 6
CROSS = "M-1.4-.8L-.8-1.4L0-.6L.8-1.4L1.4-.8L.6 0L1.4.8L.8 1.4L0 .6L-.8 1.4L-1.4.8L-.6 0Z"
_STATUS_MARKERS = {
    "fail": (RED, CROSS),
    "too few rows": (GREY, "square"),
    "within noise": (AMBER, "triangle-down"),
    "pass": (BLUE, "circle"),
}


def build_title(text: str, width: int, *notes: str) -> alt.TitleParams:
    return alt.TitleParams(
        text,
        subtitle=[note for note in notes if note],
        anchor="start",
        frame="bounds",
        fontSize=15,
        subtitleFontSize=12,
        subtitleColor="#57606a",
        limit=width - 10,
        offset=10,
    )


def wrap_notes(notes: Sequence[str], width: int) -> list[str]:
    """Join `notes` into subtitle lines that fit `width` pixels."""
    return textwrap.wrap(" ".join(notes), width // _CHARACTER_WIDTH)


def build_axis(**options: Any) -> alt.Axis:
    return alt.Axis(
        labelSeparation=6, labelFontSize=12, titleFontSize=12, gridColor="#e8eaed", **options
    )


def build_percent_axis(**options: Any) -> alt.Axis:
    return build_axis(**{"format": ".2~%", "tickCount": 5} | options)


def build_rate_scale(measure: str = "coverage") -> alt.Scale:
    return alt.Scale(zero=True) if measure == "risk" else alt.Scale(zero=False, domainMax=1)


def build_time_axis(width: int, **options: Any) -> alt.Axis:
    formats = dict.fromkeys(("year", "quarter", "month"), "%b %Y")
    formats |= {"week": "%b %d", "date": "%b %d", "hours": "%H:%M"}
    return build_axis(title=None, tickCount=width // 110, format=formats, **options)


def encode_markers(
    field: str, markers: Mapping[str, tuple[str, str]], values: Sequence[str], width: int
) -> dict[str, Any]:
    """Encode `values` of `field` by colour and shape, with one legend."""
    domain = [name for name in markers if name in values]
    legend = alt.Legend(
        title=None,
        orient="top",
        offset=10,
        labelFontSize=12,
        symbolOpacity=1,
        columns=2 if width < _NARROW_WIDTH else 0,
    )
    colours, shapes = ([markers[name][index] for name in domain] for index in (0, 1))
    return {
        "color": alt.Color(
            f"{field}:N", scale=alt.Scale(domain=domain, range=colours), legend=legend
        ),
        "shape": alt.Shape(
            f"{field}:N", scale=alt.Scale(domain=domain, range=shapes), legend=legend
        ),
    }


def build_points(base: alt.Chart, data: pl.DataFrame, width: int, **mark: Any) -> alt.Chart:
    """A point for each row, which shows its status where the report has one."""
    tooltips = [
        alt.Tooltip("group:N"),
        alt.Tooltip("n_rows:Q", format=","),
        *(
            alt.Tooltip(f"{name}:Q", format=".2f" if name.startswith("mean") else ".1%")
            for name in data.columns
            if name.startswith(("coverage", "risk", "mean", "fraction"))
        ),
    ]
    channels = {}
    if "status" in data.columns and data.height:
        channels = encode_markers(
            "status", _STATUS_MARKERS, data["status"].unique().to_list(), width
        )
        tooltips.append(alt.Tooltip("status:N"))
    properties: dict[str, Any] = {"filled": True, "size": 80, "opacity": 1, "color": BLUE} | mark
    chart: alt.Chart = base.mark_point(**properties).encode(tooltip=tooltips, **channels)
    return chart


def build_target_rule(data: pl.DataFrame, channel: str) -> alt.Chart:
    """A dashed line across the chart for each target, on the channel x or y."""
    rule = alt.Chart(data.select("target").drop_nulls().unique(maintain_order=True))
    chart: alt.Chart = rule.mark_rule(color=INK, strokeDash=[5, 4]).encode(**{channel: "target:Q"})
    return chart


def describe_legend(data: pl.DataFrame, interval: str = "", target: str = "Dashed") -> str:
    notes = [f"{interval}: 95% interval." if interval else ""]
    notes.append(f"{target}: target." if data["target"].count() else "")
    return " ".join(filter(None, notes)) if data.height else "There are no labelled rows."


def build_panels(
    data: pl.DataFrame,
    layers: list[alt.Chart],
    heading: alt.TitleParams,
    width: int,
    stacked_height: int = 90,
) -> alt.FacetChart:
    """The layers once for each `group`, stacked in the order of the column `panel`."""
    inner_width, height = (
        width - AXIS_WIDTH,
        stacked_height if data["group"].n_unique() > 1 else 200,
    )
    header = alt.Header(
        title=None,
        labelAnchor="start",
        labelFontSize=12,
        labelFontWeight="bold",
        labelPadding=3,
        labelLimit=inner_width,
    )
    return alt.FacetChart(
        data=data,
        spec=alt.LayerChart(layer=layers, width=inner_width, height=height),
        facet=alt.Facet("group:N", sort=alt.EncodingSortField("panel", op="min"), header=header),
        columns=1,
        spacing=12,
        title=heading,
    )
