"""Decisions for new rows."""

from collections.abc import Mapping, Sequence
from typing import Literal

import polars as pl

from cp_frames._calibration.history import SegmentMatcher, validate_prediction_options
from cp_frames._calibration.table import Calibration, Level
from cp_frames._core.columns import alias_batch_inputs, validate_output_names
from cp_frames._core.frames import (
    AnyFrame,
    Frame,
    accept_foreign_frames,
    collect_if_eager,
    get_schema,
)
from cp_frames._core.options import Alphas, validate_choice, validate_text
from cp_frames._core.probabilities import Probabilities, bind_layout
from cp_frames._core.probabilities.classes import Classes
from cp_frames._core.probabilities.layouts import Layout, Probs
from cp_frames._core.probabilities.new_layouts import resolve_new_layout
from cp_frames._risk.rules import DecisionKernel, DecisionRule


@accept_foreign_frames
def predict_decisions(
    frame: Frame,
    calibration: AnyFrame,
    *,
    alpha: Alphas | None = None,
    unseen: Literal["all", "error"] = "all",
    name: str = "decision",
    probs: Probs | None = None,
    classes: Classes | None = None,
    prefix: str | None = None,
    time: str | None = None,
) -> Frame:
    """Add each row's decision, which is null where the row is not decided.

    For selective_error it is the top label, if its probability reaches the threshold; of tied
    labels, the first in class order. For two classes it is the positive class if its probability
    reaches the threshold, and else the other. For label lists it is every label that reaches it.
    A threshold of +inf gives null.

    Args:
        frame: Rows with probabilities. A LazyFrame stays lazy and streams.
        calibration: The table that `calibrate_risk` returned, or a history of such tables.
        alpha: Which of its alphas to use. Several give a column `{name}_{alpha}` each.
        unseen: For a group without calibration: "all" labels stay possible, so that the decision
            is null, or an "error".
        name: The new column.
        probs: As in `sets`, like `classes`, `prefix` and `time`.

    Returns:
        The rows in their order, eager or lazy like `frame`.

    Raises:
        InputError: The calibration is of another task or has other classes, or a probability is
            null, NaN or out of range. For a LazyFrame, errors in values are raised at `collect`.

    >>> from cp_frames import calibrate_risk
    >>> rows = pl.DataFrame({"p": [0.9] * 100 + [0.6] * 100, "label": [1] * 150 + [0] * 50})
    >>> calibration = calibrate_risk(rows, "label", "p", alpha=0.1)
    >>> predict_decisions(pl.DataFrame({"p": [0.95, 0.7, 0.02]}), calibration)["decision"].to_list()
    [1, None, 0]
    """
    schema = get_schema(frame)
    parsed = Calibration(calibration, "decisions")
    validate_text("name", name)
    validate_choice("unseen", unseen, ["all", "error"])
    validate_prediction_options(parsed, unseen, None, time)
    layout: Layout = resolve_new_layout(parsed.layout, schema, probs, classes, prefix)
    matcher: SegmentMatcher = SegmentMatcher(parsed.groups, schema, parsed, time)
    levels = parsed.select_levels(alpha)
    outputs = {f"{name}_{level.alpha}" if len(levels) > 1 else name: level for level in levels}
    validate_output_names(outputs, [*layout.columns, *matcher.columns, parsed.settings.label])
    rule, probabilities = DecisionRule.restore(parsed), bind_layout(layout, schema)
    plan = add_decisions(frame.lazy(), rule, probabilities, matcher, outputs, unseen)
    return collect_if_eager(frame, plan)


def add_decisions(
    frame: pl.LazyFrame,
    rule: DecisionRule,
    probabilities: Probabilities,
    matcher: SegmentMatcher,
    outputs: Mapping[str, Level],
    unseen: str,
) -> pl.LazyFrame:
    """`frame` with a column of decisions for each of `outputs`."""
    kernels = [DecisionKernel(rule, level, probabilities.precision) for level in outputs.values()]
    schema = {str(index): rule.decision_type for index in range(len(outputs))}

    def decide_batch(batch: Sequence[pl.Series]) -> pl.Series:
        inputs, *keys = batch
        if not len(inputs):
            return pl.Series(dtype=pl.Struct(schema))
        indices = matcher.find_lookup_indices(dict(zip(matcher.added, keys, strict=True)), unseen)
        blocks = []
        for rows, block in probabilities.iterate_blocks(inputs):
            lookup = None if indices is None else indices[rows]
            columns = (rule.build_column(*kernel.decide_rows(block, lookup)) for kernel in kernels)
            blocks.append(pl.DataFrame(dict(zip(schema, columns, strict=True))))
        return pl.concat(blocks, rechunk=True).to_struct()

    inputs = alias_batch_inputs([probabilities.select_batch_input(), *map(pl.col, matcher.added)])
    decisions = pl.map_batches(inputs, decide_batch, pl.Struct(schema), is_elementwise=True)
    fields = pl.col("_cp_decisions").struct
    return (
        matcher.attach(frame)
        .with_columns(_cp_decisions=decisions)
        .with_columns(
            fields.field(field).alias(name) for field, name in zip(schema, outputs, strict=True)
        )
        .drop("_cp_decisions", *matcher.added)
    )
