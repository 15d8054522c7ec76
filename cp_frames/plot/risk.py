"""The risk of decisions against the fraction decided."""

import altair as alt
import polars as pl

from cp_frames._calibration.settings import Settings
from cp_frames._calibration.table import Calibration
from cp_frames._core.columns import select_column
from cp_frames._core.formatting import format_group_heading, format_group_labels
from cp_frames._core.frames import AnyFrame
from cp_frames._core.options import Alphas
from cp_frames._risk.curves import compute_risk_curve
from cp_frames.plot import style
from cp_frames.plot.tables import MAX_MARKS, validate_most

MAX_PANELS = 6
# The bound approaches 1 where few rows are decided, which would flatten the part near alpha.
_MAX_ALPHA_MULTIPLE = 4


def risk_curve(
    frame: AnyFrame,
    calibration: AnyFrame,
    *,
    label: str | None = None,
    alpha: Alphas | None = None,
    most: int = MAX_PANELS,
    width: int = style.WIDTH,
) -> alt.FacetChart:
    """The risk and its upper bound against the fraction decided, with the chosen threshold.

    Args:
        frame: Rows with probabilities and true labels. The risk and the bound are of these rows.
        calibration: The table of `calibrate_risk`. Of a history, each group's latest threshold
            that has rows is drawn.
        label: The column of true labels, if it has another name than at calibration.
        alpha: Which of the calibration's alphas to draw.
        most: How many groups to show: those furthest above alpha, or without a threshold.
        width: The width in pixels.

    Returns:
        A panel for each group and alpha.

    Raises:
        InputError: The calibration is of another task, a column is missing, or `most` is not from
            1 to 5,000.
    """
    validate_most(most)
    calibration = calibration.lazy().collect()
    curve = compute_risk_curve(frame, calibration, label=label, alpha=alpha)
    return build_risk_chart(curve, Calibration(calibration).settings, most=most, width=width)


def build_risk_chart(
    curve: pl.DataFrame, settings: Settings, *, most: int = MAX_PANELS, width: int
) -> alt.FacetChart:
    names = settings.group_by + (["alpha"] if curve["alpha"].n_unique() > 1 else [])
    group = pl.struct("alpha", *map(select_column, settings.group_by))
    if settings.time is not None:
        curve = curve.filter(pl.col("valid_from") == pl.col("valid_from").max().over(group))
    excess = (pl.col("risk") - pl.col("alpha")).filter("is_chosen").max().over(group)
    curve = curve.sort(excess, descending=True, maintain_order=True).with_row_index("cp_index")
    curve = curve.with_columns(cp_panel=pl.col("cp_index").min().over(group).rank("dense"))
    is_within_limit = pl.col("cp_index").max().over("cp_panel") < MAX_MARKS
    rows = curve.filter(pl.col("cp_panel") <= most, is_within_limit)
    data = _build_data(rows, names)
    base = alt.Chart().encode(
        x=alt.X(
            "fraction_decided:Q",
            scale=alt.Scale(domain=[0, 1]),
            axis=style.build_percent_axis(title="fraction decided"),
        )
    )
    scale = alt.Scale(domain=[0, _find_axis_limit(data)], nice=False)
    y = alt.Y("risk:Q", scale=scale, axis=style.build_percent_axis(title="risk", tickCount=4))
    line = base.encode(order="cp_index:Q")
    chosen = base.transform_filter(alt.datum.is_chosen)
    first = alt.Chart().transform_filter(alt.datum.is_first)
    layers = [
        line.mark_line(color=style.BLUE, strokeWidth=1.5, clip=True).encode(y=y),
        line.mark_line(color=style.GREY, strokeDash=[2, 2], clip=True).encode(y="risk_bound:Q"),
        first.mark_rule(color=style.INK, strokeDash=[5, 4]).encode(y="alpha:Q"),
        chosen.mark_rule(color=style.AMBER, strokeWidth=1.5),
        chosen.mark_point(color=style.AMBER, filled=True, size=70, opacity=1).encode(
            y="risk:Q", tooltip=["threshold:Q", alt.Tooltip("risk_bound:Q", format=".2%")]
        ),
        first.mark_text(align="left", baseline="bottom", x=0, y=-4, fontSize=12).encode(
            text="note:N"
        ),
    ]
    shown_count, total_count = rows["cp_panel"].n_unique(), curve["cp_panel"].n_unique()
    level = (
        "bound on its mean" if settings.delta is None else f"{100 - 100 * settings.delta:g}% bound"
    )
    notes = [f"The worst {shown_count:,} of {total_count:,}."] if shown_count < total_count else []
    notes.append(
        f"Solid: {settings.method.replace('_', ' ')} in these rows. Dotted: its {level}. "
        "Dashed: alpha. Vertical line: the chosen threshold."
        if data.height
        else "There are no labelled rows."
    )
    title = "Risk against the fraction decided"
    title += f", by {format_group_heading(names)}" if names else ""
    heading = style.build_title(title, width, *style.wrap_notes(notes, width))
    return style.build_panels(data, layers, heading, width, stacked_height=130)


def _build_data(rows: pl.DataFrame, names: list[str]) -> pl.DataFrame:
    notes = {
        row["cp_panel"]: f"threshold {row['threshold']:.4g}"
        + (
            ""
            if row["risk"] is None
            else f": risk {row['risk']:.2%}, bound {row['risk_bound']:.2%}"
        )
        for row in rows.filter("is_chosen").iter_rows(named=True)
    }
    panel = pl.col("cp_panel")
    return rows.select(
        *("cp_index", "alpha", "threshold", "fraction_decided", "risk", "risk_bound", "is_chosen"),
        panel=panel,
        is_first=panel.is_first_distinct(),
        note=panel.replace_strict(
            notes, default="no valid threshold: nothing is decided", return_dtype=pl.String
        ),
        group=pl.Series(format_group_labels(rows, names), dtype=pl.String),
    )


def _find_axis_limit(data: pl.DataFrame) -> float:
    """Return a risk that leaves room above alpha, each chosen bound and each curve's minimum."""
    alpha = pl.col("alpha").max()
    limit = pl.max_horizontal(
        pl.min_horizontal(_MAX_ALPHA_MULTIPLE * alpha, pl.col("risk").max()),
        1.5 * alpha,
        1.2 * pl.col("risk_bound").filter("is_chosen").max(),
        1.5 * pl.col("risk").min().over("panel").max(),
    )
    return float(data.select((1.15 * limit).clip(upper_bound=1.0).fill_null(1.0)).item())
