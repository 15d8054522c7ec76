"""Prediction intervals against the true values, and their coverage by prediction."""

import math
from contextlib import suppress

import altair as alt
import polars as pl

from cp_frames._core.frames import AnyFrame, get_schema
from cp_frames._core.order_statistics import get_coverage_target
from cp_frames._gate.aggregation import AggregationSpec
from cp_frames._gate.coverage import add_coverage
from cp_frames._regression.expressions import interval_covers
from cp_frames._regression.inputs import IntervalInputs, select_number
from cp_frames._regression.interval_outcomes import IntervalOutcomes
from cp_frames.errors import InputError
from cp_frames.plot import style
from cp_frames.plot.tables import validate_most

_MARKERS = {"covered": (style.BLUE, "circle"), "missed": (style.RED, style.CROSS)}
_MAX_BINS, _MIN_BIN_ROWS = 10, 30


class IntervalRows:
    """The labelled rows at the smallest alpha, as `truth`, `lower`, `upper` and `prediction`."""

    def __init__(self, frame: AnyFrame, spec: AggregationSpec) -> None:
        if not isinstance(spec.outcomes, IntervalOutcomes):
            raise InputError(
                "chart_needs_intervals",
                t"This chart needs intervals. Pass the table of {'calibrate_intervals':call}, or "
                t"{'lower':option} and {'upper':option}.",
            )
        self.alpha = min(spec.alphas, key=lambda alpha: alpha or 0)
        self.note = f"At alpha = {self.alpha}." if len(spec.alphas) > 1 else ""
        names = spec.outcomes.bounds[spec.alphas.index(self.alpha)]
        lower, upper = (
            pl.lit(default) if name is None else select_number(name).fill_nan(None)
            for name, default in zip(names, (-math.inf, math.inf), strict=True)
        )
        finite_bounds = (pl.when(bound.is_finite()).then(bound) for bound in (lower, upper))
        prediction, self.title = pl.mean_horizontal(finite_bounds), "interval midpoint or bound"
        if spec.calibration is not None:
            with suppress(InputError):  # The table need not have the model's outputs.
                prediction = IntervalInputs.restore(spec.calibration.settings, spec.schema).center
                self.title = "prediction"
        self.rows = (
            frame.lazy()
            .select(
                truth=select_number(spec.label), lower=lower, upper=upper, prediction=prediction
            )
            .filter(pl.col("truth", "prediction").is_finite().pipe(pl.all_horizontal))
            .with_columns(
                covered=interval_covers(*map(pl.col, ("truth", "lower", "upper"))).fill_null(False)
            )
        )


def intervals(
    frame: AnyFrame,
    calibration: AnyFrame | None = None,
    *,
    label: str | None = None,
    lower: str | None = None,
    upper: str | None = None,
    alpha: float | None = None,
    most: int = 300,
    width: int = style.WIDTH,
) -> alt.LayerChart:
    """Each row's interval and true value, against its prediction.

    Args:
        frame: Rows with intervals and true values. Unlabelled rows are omitted.
        calibration: As in `coverage`, like `label`, `lower` and `upper`.
        alpha: Which alpha to draw. The default is the smallest.
        most: How many rows to draw, as a reproducible random sample.
        width: The width in pixels.

    Returns:
        The chart. An infinite bound is drawn to its edge.

    Raises:
        InputError: The rows have no intervals, or `most` is not from 1 to 5,000.
    """
    validate_most(most)
    spec = AggregationSpec(
        get_schema(frame), calibration, label=label, lower=lower, upper=upper, alpha=alpha
    )
    return build_interval_chart(*sample_rows(IntervalRows(frame, spec), most), width=width)


def against_prediction(
    frame: AnyFrame,
    calibration: AnyFrame | None = None,
    *,
    label: str | None = None,
    lower: str | None = None,
    upper: str | None = None,
    alpha: float | None = None,
    width: int = style.WIDTH,
) -> alt.LayerChart:
    """The coverage of intervals, in up to ten equally large bins of the prediction.

    Args:
        frame: As in `intervals`, like the other arguments.

    Returns:
        The chart, with each bin at its median prediction.

    Raises:
        InputError: The rows have no intervals.
    """
    spec = AggregationSpec(
        get_schema(frame), calibration, label=label, lower=lower, upper=upper, alpha=alpha
    )
    rows = IntervalRows(frame, spec)
    return build_bin_chart(rows, count_bins(rows), width=width)


def sample_rows(source: IntervalRows, row_count: int) -> tuple[IntervalRows, pl.DataFrame, int]:
    """Return the arguments of `build_interval_chart`."""
    sample = source.rows.with_row_index().bottom_k(row_count, by=pl.col("index").hash())
    total_count = source.rows.select(pl.len()).collect().item()
    return source, sample.collect().sort("covered", "index", descending=True), total_count


def count_bins(source: IntervalRows) -> pl.DataFrame:
    prediction = pl.col("prediction")
    bin_count = (pl.len() // _MIN_BIN_ROWS).clip(1, _MAX_BINS)
    bins = (
        source.rows.with_columns(
            bin=(prediction.rank("min").cast(pl.Int64) - 1) * bin_count // pl.len()
        )
        .group_by("bin")
        .agg(prediction.median(), pl.sum("covered"), n_rows=pl.len())
        .with_columns(
            group=prediction.round_sig_figs(4).cast(pl.String),
            design_effect=pl.lit(None, pl.Float64),
            target=pl.lit(source.alpha and get_coverage_target(source.alpha), pl.Float64),
        )
    )
    return add_coverage(bins).sort("bin").collect()


def build_interval_chart(
    source: IntervalRows, sample: pl.DataFrame, total_count: int, *, width: int
) -> alt.LayerChart:
    values = pl.concat(sample.select("truth", "lower", "upper").get_columns())
    finite = values.filter(values.is_finite()).to_list()
    low, high = min(finite, default=0.0), max(finite, default=1.0)
    margin = 0.03 * (high - low) or 1.0
    domain = [low - margin, high + margin]
    data = sample.with_columns(
        pl.col("lower", "upper").clip(*domain),
        outcome=pl.when("covered").then(pl.lit("covered")).otherwise(pl.lit("missed")),
    )
    x = _encode_prediction(source, width)
    y_axis = style.build_axis(title="true value", tickCount=6)
    y = alt.Y("truth:Q", scale=alt.Scale(domain=domain, nice=False, zero=False), axis=y_axis)
    rules = (
        alt.Chart(data.filter(pl.col("lower") <= pl.col("upper")))
        .mark_rule(color=style.GREY, opacity=0.3)
        .encode(x=x, y="lower:Q", y2="upper:Q")
    )
    markers = style.encode_markers("outcome", _MARKERS, [*_MARKERS], width)
    points = alt.Chart(data).mark_point(filled=True, size=22, opacity=0.9)
    is_sampled = data.height < total_count
    return alt.LayerChart(
        layer=[
            rules,
            points.encode(
                x=x, y=y, tooltip=["truth:Q", "lower:Q", "upper:Q", "outcome:N"], **markers
            ),
        ],
        title=style.build_title(
            "Intervals and true values",
            width,
            source.note,
            f"A random {data.height:,} of {total_count:,} rows." if is_sampled else "",
            "A line is an interval." if data.height else "There are no labelled rows.",
        ),
        width=width,
        height=300,
        autosize=style.FIT_WIDTH,
    )


def build_bin_chart(source: IntervalRows, bins: pl.DataFrame, *, width: int) -> alt.LayerChart:
    base = alt.Chart(bins).encode(x=_encode_prediction(source, width))
    axis = style.build_percent_axis(title="coverage")
    return alt.LayerChart(
        layer=[
            base.mark_rule(color=style.GREY, strokeWidth=1.5).encode(
                y=alt.Y("coverage_low:Q", scale=style.build_rate_scale(), axis=axis),
                y2="coverage_high:Q",
            ),
            style.build_target_rule(bins, "y"),
            style.build_points(base, bins, width, size=50).encode(y="coverage:Q"),
        ],
        title=style.build_title(
            "Coverage by the size of the prediction",
            width,
            source.note,
            "A point is a bin of rows, at its median.",
            style.describe_legend(bins, "Lines"),
        ),
        width=width,
        height=220,
        autosize=style.FIT_WIDTH,
    )


def _encode_prediction(source: IntervalRows, width: int) -> alt.X:
    axis = style.build_axis(title=source.title, tickCount=width // 90)
    return alt.X("prediction:Q", scale=alt.Scale(zero=False, nice=False, padding=10), axis=axis)
