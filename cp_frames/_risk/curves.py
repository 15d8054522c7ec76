"""The risk against the fraction decided, on labelled rows."""

import numpy as np
import polars as pl

from cp_frames._calibration.history import SEGMENT, SegmentMatcher
from cp_frames._calibration.table import Calibration
from cp_frames._core.arrays import Floats, Integers
from cp_frames._core.columns import resolve_column, select_column
from cp_frames._core.frames import AnyFrame, get_schema
from cp_frames._core.options import Alphas
from cp_frames._core.probabilities import bind_layout
from cp_frames._risk.bounds import compute_upper_bound
from cp_frames._risk.labelled_rows import IS_ERROR, SCORE, TOP, select_scores
from cp_frames._risk.labels import encode_labels
from cp_frames._risk.rules import DecisionRule

_POINT_COUNT = 100
_CURVE_TYPES = {
    **dict.fromkeys(("alpha", "threshold", "fraction_decided", "risk", "risk_bound"), pl.Float64()),
    "is_chosen": pl.Boolean(),
}


def compute_risk_curve(
    frame: AnyFrame, calibration: AnyFrame, *, label: str | None = None, alpha: Alphas | None = None
) -> pl.DataFrame:
    """The risk at about 100 thresholds in each group, one of which `is_chosen` unless it is +inf.

    Args:
        frame: Rows with probabilities. Those without a label or a calibrated group are left out.
        calibration: The table that `calibrate_risk` returned. A history has a curve for each
            `valid_from`.
        label: The column of true labels, if it has another name than at calibration.
        alpha: Which of the calibration's alphas to use.

    Returns:
        The groups, `alpha`, `threshold` (descending), `fraction_decided`, `risk`, `risk_bound` and
        `is_chosen`. The bound holds for each threshold separately, with probability 1 − delta;
        without delta it is (sum of losses + 1) / (rows + 1). Both are null without rows.
    """
    schema, parsed = get_schema(frame), Calibration(calibration, "decisions")
    rule, levels = DecisionRule.restore(parsed), parsed.select_levels(alpha)
    label = resolve_column(label or parsed.settings.label, schema, "label")
    probabilities, matcher = (
        bind_layout(parsed.layout, schema),
        SegmentMatcher(parsed.groups, schema, parsed),
    )
    indices = encode_labels(select_column(label), schema[label], rule)
    scores = select_scores(rule, probabilities, indices, None)
    segments = (
        matcher.attach(frame.lazy().filter(indices.is_not_null()))
        .select(_cp_segment=SEGMENT if matcher.added else pl.lit(0), _cp_scores=scores)
        .unnest("_cp_scores")
        .drop_nulls("_cp_segment")
        .collect()
        .partition_by("_cp_segment", as_dict=True)
    )
    keys = [*parsed.groups.columns, *([] if parsed.instants is None else ["valid_from"])]
    curves = [levels[0].strata.select(map(select_column, [*keys, "alpha"])).clear()]
    curves.append(pl.DataFrame(schema=_CURVE_TYPES))
    for level in levels:
        chosen = rule.get_thresholds(level, probabilities.precision)
        for (segment,), rows in sorted(segments.items()):
            delta = level.dated_settings[level.segment_instants[segment]].delta
            curve = _compute_curve(rule, rows, chosen[segment], delta)
            stratum = level.strata.slice(segment, 1).select(map(select_column, [*keys, "alpha"]))
            curves.append(stratum.join(curve, how="cross", maintain_order="right"))
    return pl.concat(curves, how="diagonal_relaxed")


def _compute_curve(
    rule: DecisionRule, rows: pl.DataFrame, chosen: float, delta: float | None
) -> pl.DataFrame:
    scores = np.sort(rows.select(TOP if rule.multi_label else SCORE).to_series().to_numpy())
    losses = _select_losses(rule, rows)
    loss_scores, cumulative = losses["score"].to_numpy(), np.append(0, losses["loss"].cum_sum())
    # Half of the points follow the rows with a loss, which may be rare.
    points = [np.array([chosen])]
    for values in (scores, loss_scores):
        ranks = np.linspace(0, len(values) - 1, min(len(values), _POINT_COUNT // 2))
        points.append(values[ranks.astype(np.intp)])
    thresholds = np.unique(np.concatenate(points))[::-1]
    thresholds = thresholds[np.isfinite(thresholds) & ((thresholds >= 0) | (thresholds == chosen))]
    decided_counts = len(scores) - scores.searchsorted(thresholds)
    loss_sums: Floats = cumulative[loss_scores.searchsorted(thresholds)]
    if rule.risk != "false_negative_rate":
        loss_sums = cumulative[-1] - loss_sums
    row_counts: Integers = decided_counts
    if not rule.is_among_decided:
        row_counts = np.full(len(thresholds), round(cumulative[-1]))
    bounds = compute_upper_bound(
        loss_sums, row_counts.clip(1), delta, is_binary=not rule.multi_label
    )
    has_rows = pl.lit(pl.Series(row_counts > 0))
    return pl.select(
        threshold=pl.Series(thresholds),
        fraction_decided=pl.Series(decided_counts / len(scores)),
        risk=pl.when(has_rows).then(pl.Series(loss_sums / row_counts.clip(1))),
        risk_bound=pl.when(has_rows).then(pl.Series(bounds)),
        is_chosen=pl.Series(thresholds == chosen),
    )


def _select_losses(rule: DecisionRule, rows: pl.DataFrame) -> pl.DataFrame:
    """Each `score` that can cause a `loss`, ascending."""
    if rule.multi_label:
        lists = rows.select(score=SCORE, loss=1 / SCORE.list.len())
        return lists.explode("score", empty_as_null=False).sort("score")
    is_counted = ~IS_ERROR if rule.risk == "false_negative_rate" else IS_ERROR
    return rows.filter(is_counted).select(score=SCORE).with_columns(loss=1.0).sort("score")
