"""The sizes of the sets."""

import altair as alt
import polars as pl

from cp_frames._classification.set_sizes import count_sizes
from cp_frames._core.frames import AnyFrame
from cp_frames._core.options import Alphas
from cp_frames.plot import style

_MAX_PANELS = 6


def set_sizes(
    frame: AnyFrame,
    calibration: AnyFrame | None = None,
    *,
    sets: str = "prediction_set",
    alpha: Alphas | None = None,
    width: int = style.WIDTH,
) -> alt.FacetChart:
    """Plot the fraction of rows with each set size. Labels are not required.

    Args:
        frame: Rows with sets.
        calibration: As in `coverage`, like `sets` and `alpha`. Mask columns need it.
        width: The width in pixels.

    Returns:
        A panel for each of the six smallest alphas.

    Raises:
        InputError: The set columns are missing or invalid.
    """
    return build_size_chart(count_sizes(frame, calibration, sets, alpha), width)


def build_size_chart(counts: pl.DataFrame, width: int) -> alt.FacetChart:
    data = counts.with_columns(
        panel=pl.col("alpha").rank("dense").fill_null(1),
        group=pl.format("alpha = {}", "alpha").fill_null("all rows"),
        left=pl.col("min_size") - 0.4,
        right=pl.col("max_size") + 0.4,
    ).filter(pl.col("panel") <= _MAX_PANELS)
    size_axis = style.build_axis(title="labels in the set", format=",d", tickMinStep=1, grid=False)
    bars = (
        alt.Chart()
        .mark_rect(color=style.BLUE, stroke=style.BLUE, strokeWidth=0.5)
        .encode(
            x=alt.X("left:Q", axis=size_axis, scale=alt.Scale(nice=False, zero=False, padding=16)),
            x2="right:Q",
            y=alt.Y(
                "fraction:Q", axis=style.build_percent_axis(title="fraction of rows", tickCount=4)
            ),
            y2=alt.datum(0),
            tooltip=[
                "min_size:Q",
                "max_size:Q",
                "n_rows:Q",
                alt.Tooltip("fraction:Q", format=".1%"),
            ],
        )
    )
    heading = style.build_title(
        "Set sizes",
        width,
        "" if data.height else "There are no rows.",
        f"The {_MAX_PANELS} smallest alphas." if data.height < counts.height else "",
    )
    return style.build_panels(data, [bars], heading, width)
