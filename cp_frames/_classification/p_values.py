"""Conformal p-values: for each label, the smallest alpha at which it leaves the set."""

from collections.abc import Iterator
from typing import Literal

import numpy as np
import polars as pl

from cp_frames._calibration.history import SegmentMatcher
from cp_frames._classification.calibration_scores import StoredScores
from cp_frames._classification.new_rows import (
    RANDOMIZED_LAST_LABEL,
    LastLabel,
    NewRows,
    RowBlock,
    get_last_label_draw,
)
from cp_frames._classification.scores import get_score
from cp_frames._classification.scores.base import Parameters
from cp_frames._core.draws import Stream
from cp_frames._core.frames import (
    AnyFrame,
    Frame,
    accept_foreign_frames,
    collect_if_eager,
    get_schema,
)
from cp_frames._core.limits import MAX_COLUMN_CLASSES, validate_limit
from cp_frames._core.matching import cast_to_text
from cp_frames._core.options import validate_choice, validate_text
from cp_frames._core.probabilities.classes import Classes
from cp_frames._core.probabilities.layouts import Probs
from cp_frames._core.probabilities.new_layouts import resolve_new_layout
from cp_frames._core.probabilities.precision import get_slack
from cp_frames.errors import InputError, Option


@accept_foreign_frames
def p_values(
    frame: Frame,
    scores: AnyFrame,
    *,
    smoothed: bool = False,
    include_last_label: LastLabel = True,
    u: str | None = None,
    id: str | None = None,
    unseen: Literal["all", "error"] = "all",
    name: str = "p_values",
    probs: Probs | None = None,
    classes: Classes | None = None,
    prefix: str | None = None,
) -> Frame:
    """Add a Struct of each label's p-value, and the row's `confidence` and `credibility`.

    For a label with score s, p = (#{calibration scores ≥ s} + 1) / (n + 1), and it is in the
    set of `sets` when p > alpha. Smoothed, p = (#{> s} + u·(#{= s} + 1)) / (n + 1), with the
    draw from `u` or `id`. Credibility is the largest p-value, and confidence is 1 minus the
    second largest.

    Args:
        frame: Rows with probabilities. A LazyFrame stays lazy and streams.
        scores: The table that `calibration_scores` returned.
        smoothed: Break ties with a uniform draw, from `u` or `id`.
        unseen: For a group without calibration: "all" gives every label the p-value 1 (the
            draw, if smoothed), and "error" raises.
        name: The new Struct column.
        include_last_label: As in `sets`, like `u`, `id`, `probs`, `classes` and `prefix`,
            except that False is not accepted.

    Returns:
        `frame` with the three columns, which hold no nulls; eager or lazy like `frame`.

    Raises:
        InputError: As in `sets`; a null or NaN probability is an error.

    >>> from cp_frames import calibration_scores
    >>> rows = pl.DataFrame({"p": [0.1, 0.8, 0.3, 0.35], "label": [0, 1, 0, 1]})
    >>> p_values(pl.DataFrame({"p": [0.25]}), calibration_scores(rows, "label", "p")).row(0)
    (0.25, {'0': 0.6, '1': 0.2}, 0.8, 0.6)
    """
    schema = get_schema(frame)
    stored = StoredScores(scores)
    settings = stored.settings
    validate_text("name", name)
    validate_choice("unseen", unseen, ["all", "error"])
    validate_choice("smoothed", smoothed, [True, False])
    if include_last_label is False:
        raise InputError(
            "invalid_last_label_for_p_values",
            t"{Option('include_last_label', False)} gives no valid p-values. Use 'randomized'.",
        )
    fixed_u = get_last_label_draw(settings, include_last_label)
    layout = resolve_new_layout(stored.layout, schema, probs, classes, prefix)
    fields = cast_to_text(stored.layout.classes).to_list()
    validate_limit(len(fields), MAX_COLUMN_CLASSES, "p-values in a row", "Use sets.")
    streams = {"u": Stream.PREDICTION} if fixed_u is None else {}
    if smoothed:
        streams["smoothing"] = Stream.SMOOTHING if streams else Stream.PREDICTION
    new_rows = NewRows(schema, settings, layout, SegmentMatcher(stored.groups, schema), unseen)
    new_rows.use_draws(streams, u, id, t"{Option('smoothed', True)} or {RANDOMIZED_LAST_LABEL}")
    slack = get_slack(settings.precision, new_rows.precision)

    def compute_p_values(row_count: int, blocks: Iterator[RowBlock]) -> list[pl.Series]:
        p = np.empty((row_count, len(fields)), order="F")
        for rows in blocks:
            label_scores = rows.block.compute_scores(
                get_score(settings.method),
                rows.auxiliary.get("u", fixed_u),
                Parameters(settings.penalty, settings.k_reg),
            )
            at_least_count, n = stored.count_scores_at_least(rows.group, label_scores - slack)
            numerator = at_least_count + 1.0
            if smoothed:
                next_scores = np.nextafter(label_scores + slack, np.inf)
                greater_count, _ = stored.count_scores_at_least(rows.group, next_scores)
                numerator = greater_count + rows.auxiliary["smoothing"] * (
                    numerator - greater_count
                )
            p[rows.row_slice] = numerator / (n + 1.0)
        second_largest, largest = np.zeros((2, row_count))
        for values in p.T:
            np.maximum(second_largest, np.minimum(largest, values), out=second_largest)
            np.maximum(largest, values, out=largest)
        table = pl.from_numpy(p, schema=fields, orient="row")
        return [table.to_struct(), pl.Series(1 - second_largest), pl.Series(largest)]

    outputs = {
        name: pl.Struct(dict.fromkeys(fields, pl.Float64)),
        "confidence": pl.Float64(),
        "credibility": pl.Float64(),
    }
    if len(outputs) < 3:
        raise InputError(
            "output_name_conflict",
            t"{Option('name', name)} is the name of another output column. Choose a different "
            t"name.",
        )
    return collect_if_eager(frame, new_rows.add_columns(frame.lazy(), compute_p_values, outputs))
