"""Prediction sets for new rows."""

from collections.abc import Iterator
from typing import Any, Literal

import polars as pl

from cp_frames._calibration.history import SegmentMatcher, validate_prediction_options
from cp_frames._calibration.table import Calibration
from cp_frames._classification.kernel import SetKernel, get_level_slack
from cp_frames._classification.new_rows import (
    RANDOMIZED_LAST_LABEL,
    LastLabel,
    NewRows,
    RowBlock,
    get_last_label_draw,
    warn_of_last_label,
)
from cp_frames._classification.set_columns import (
    ListWriter,
    MaskWriter,
    get_alpha_column,
    get_mask_columns,
)
from cp_frames._core.draws import Stream
from cp_frames._core.frames import (
    AnyFrame,
    Frame,
    accept_foreign_frames,
    collect_if_eager,
    get_schema,
)
from cp_frames._core.limits import MAX_COLUMN_CLASSES, validate_limit
from cp_frames._core.options import Alphas, validate_choice, validate_text
from cp_frames._core.probabilities.classes import Classes
from cp_frames._core.probabilities.layouts import Probs
from cp_frames._core.probabilities.new_layouts import resolve_new_layout

Unseen = Literal["all", "error", "pooled"]


@accept_foreign_frames
def sets(
    frame: Frame,
    calibration: AnyFrame,
    *,
    alpha: Alphas | None = None,
    include_last_label: LastLabel = True,
    non_empty: bool = False,
    unseen: Unseen = "all",
    u: str | None = None,
    id: str | None = None,
    name: str = "prediction_set",
    output: Literal["list", "mask"] = "list",
    probs: Probs | None = None,
    classes: Classes | None = None,
    prefix: str | None = None,
    weight: str | None = None,
    time: str | None = None,
) -> Frame:
    """Add each row's prediction set: the labels whose score is at most the threshold.

    Rows keep their order and their other columns.

    Args:
        frame: Rows with probabilities. A LazyFrame stays lazy and streams.
        calibration: The table that `calibrate` returned, in either engine.
        alpha: Which of its alphas to use. Several give a column `{name}_{alpha}` each.
        include_last_label: The u with which aps, raps and saps score new rows: 0 for True,
            the row's draw for "randomized", and 1 for False. With True, aps keeps the label
            whose probability crosses the threshold; raps keeps it unless that label's own
            penalty exceeds the remainder; saps keeps the rank whose step crosses it.
        non_empty: Add the top label to a set that would be empty.
        unseen: For a group without calibration: "all" labels, an "error", or the "pooled"
            threshold, which has no guarantee for that group.
        u: A column of uniform draws for "randomized".
        id: An integer or string column that seeds those draws instead.
        name: The new column.
        output: "list", or "mask" for a Boolean column `{name}_{class}` for each class.
        probs: Where the probabilities are, if not in the calibration's columns.
        classes: As in `calibrate`, with `probs`.
        prefix: As in `calibrate`, with `probs`.
        weight: The weight column, if it has another name than at calibration.
        time: For a history, the time column, if it has another name than at calibration.

    Returns:
        `frame` with the set columns, eager or lazy like `frame`. An empty set is `[]`, never
        null. A null group is a group like any other.

    Raises:
        InputError: An option or the calibration is invalid, the classes differ from the
            calibration's, or a probability is null, NaN or out of range. For a LazyFrame,
            errors in values are raised at `collect`.

    >>> from cp_frames import calibrate
    >>> rows = pl.DataFrame({"p": [0.1, 0.8, 0.3, 0.35], "label": [0, 1, 0, 1]})
    >>> calibration = calibrate(rows, "label", "p", alpha=0.2)
    >>> sets(pl.DataFrame({"p": [0.4, 0.2]}), calibration)["prediction_set"].to_list()
    [[0, 1], [0]]
    """
    schema = get_schema(frame)
    stored = Calibration(calibration, "sets")
    settings, levels = stored.settings, stored.select_levels(alpha)
    validate_text("name", name)
    validate_choice("output", output, ["list", "mask"])
    validate_choice("non_empty", non_empty, [True, False])
    validate_prediction_options(stored, unseen, weight, time)
    fixed_u = get_last_label_draw(settings, include_last_label)
    layout = resolve_new_layout(stored.layout, schema, probs, classes, prefix)
    new_rows = NewRows(
        schema, settings, layout, SegmentMatcher(stored.groups, schema, stored, time), unseen
    )
    streams = {"u": Stream.PREDICTION} if fixed_u is None else {}
    new_rows.use_draws(streams, u, id, t"{RANDOMIZED_LAST_LABEL}")
    if settings.weight is not None:
        new_rows.use_weight(weight or settings.weight)
    warn_of_last_label(include_last_label)
    slack, keep_top = get_level_slack(levels[0], new_rows.precision), include_last_label is False
    kernels = [
        SetKernel(level, unseen, slack, keep_top=keep_top, non_empty=non_empty) for level in levels
    ]
    labels = stored.layout.classes
    writer: ListWriter | MaskWriter = ListWriter(labels) if output == "list" else MaskWriter(labels)

    def compute_sets(row_count: int, blocks: Iterator[RowBlock]) -> list[pl.Series]:
        encoded_levels: list[list[Any]] = [[] for _ in levels]
        for rows in blocks:
            draw, weights = rows.auxiliary.get("u", fixed_u), rows.auxiliary.get("weight")
            for kernel, encoded in zip(kernels, encoded_levels, strict=True):
                mask = kernel.compute_mask(rows.block, rows.group, draw, weights)
                encoded.append(writer.encode_block(mask))
        return [series for encoded in encoded_levels for series in writer.build_columns(encoded)]

    names = [get_alpha_column(name, level.alpha) for level in levels] if len(levels) > 1 else [name]
    outputs: dict[str, pl.DataType] = dict.fromkeys(names, pl.List(labels.dtype))
    if output == "mask":
        validate_limit(len(labels) * len(names), MAX_COLUMN_CLASSES, "mask columns", "Use lists.")
        outputs = {
            mask: pl.Boolean() for set_name in names for mask in get_mask_columns(set_name, labels)
        }
    return collect_if_eager(frame, new_rows.add_columns(frame.lazy(), compute_sets, outputs))
