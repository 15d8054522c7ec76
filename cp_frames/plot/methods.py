"""The comparison of methods."""

import altair as alt
import polars as pl

from cp_frames._core.frames import AnyFrame, get_schema
from cp_frames.plot import style
from cp_frames.plot.tables import SIZE_TITLES, collect_table

_MEASURES = {
    "coverage": "overall",
    "worst_group_coverage": "worst group",
    "worst_class_coverage": "worst class",
    "worst_size_coverage": "worst set size",
}
_MARKERS = {
    "overall": (style.BLUE, "circle"),
    "worst group": (style.RED, "triangle-up"),
    "worst class": (style.AMBER, "square"),
    "worst set size": (style.GREY, "diamond"),
    "worst quintile": (style.GREY, "diamond"),
}


def comparison(table: AnyFrame, *, width: int = style.WIDTH) -> alt.HConcatChart:
    """Each method's coverage, overall and at its worst, beside its mean set size or width.

    Args:
        table: The table of `compare`.
        width: The approximate width in pixels.

    Returns:
        The chart. Null measures and infinite widths are omitted.

    Raises:
        InputError: `table` lacks a column.
    """
    measures, size, size_format = dict(_MEASURES), "mean_size", ".2f"
    if "mean_width" in get_schema(table):
        size, size_format = "mean_width", ",.4r"
        measures["worst_size_coverage"] = "worst quintile"
        del measures["worst_class_coverage"]
    rows = collect_table(table, ("name", "recommended", "target", size, *measures), "compare")
    suffix = pl.when("recommended").then(pl.lit(" (recommended)")).otherwise(pl.lit(""))
    finite_size = pl.when(pl.col(size).is_finite()).then(size)
    rows = rows.select("target", finite_size, *measures, name=pl.col("name") + suffix)
    coverages = (
        rows.unpivot(list(measures), index="name", variable_name="measure", value_name="fraction")
        .drop_nulls()
        .with_columns(pl.col("measure").replace(measures))
    )
    order = alt.Scale(domain=rows["name"].to_list())
    name_axis = style.build_axis(
        title=None, ticks=False, domain=False, grid=True, labelLimit=0, labelPadding=8
    )
    dots = (
        alt.Chart(coverages)
        .mark_point(filled=False, size=70, strokeWidth=2, opacity=1)
        .encode(
            x=alt.X(
                "fraction:Q",
                scale=style.build_rate_scale(),
                axis=style.build_percent_axis(title="coverage"),
            ),
            y=alt.Y("name:N", scale=order, axis=name_axis),
            tooltip=["name:N", "measure:N", alt.Tooltip("fraction:Q", format=".1%")],
            **style.encode_markers("measure", _MARKERS, coverages["measure"].to_list(), width),
        )
    )
    sizes = alt.Chart(rows).encode(
        x=alt.X(f"{size}:Q", axis=style.build_axis(title=SIZE_TITLES[size], tickCount=3)),
        y=alt.Y("name:N", scale=order, axis=None),
    )
    bars = sizes.mark_bar(color=style.BLUE, height=12)
    value_labels = sizes.mark_text(align="left", dx=4).encode(
        text=alt.Text(f"{size}:Q", format=size_format)
    )
    step = alt.Step(26)
    return alt.HConcatChart(
        hconcat=[
            alt.LayerChart(
                layer=[style.build_target_rule(rows, "x"), dots], width=width // 2, height=step
            ),
            alt.LayerChart(layer=[bars, value_labels], width=width // 6, height=step),
        ],
        title=style.build_title("Methods on held-out rows", width, "Dashed: target."),
    )
