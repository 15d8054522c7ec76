"""Labelled rows, reduced to the scores and errors that a risk is computed from."""

from collections.abc import Sequence

import numpy as np
import polars as pl
from numpy.typing import NDArray

from cp_frames._calibration.drift_reference import DRIFT_VALUE
from cp_frames._core.columns import alias_batch_inputs
from cp_frames._core.probabilities import Probabilities
from cp_frames._core.probabilities.classes import find_class_index, validate_labels
from cp_frames._core.probabilities.row_reductions import find_row_maxima
from cp_frames._risk.rules import DecisionRule, filter_rows
from cp_frames.errors import InputError

# SCORE is the probability that the threshold applies to; for label lists, one for each true label.
# IS_ERROR says that deciding for the class of SCORE would be wrong.
SCORE, IS_ERROR, TOP = pl.col("_cp_score"), pl.col("_cp_is_error"), pl.col(DRIFT_VALUE)
_UNKNOWN_SCORE = -0.5


def select_scores(
    rule: DecisionRule, probabilities: Probabilities, labels: pl.Expr, label_name: str | None
) -> pl.Expr:
    """The columns `TOP`, `SCORE` and `IS_ERROR`, from validated probabilities and labels.

    Without `label_name`, `labels` is the result of `encode_labels`, which may have unknown labels.
    """
    score_type = pl.List(pl.Float64) if rule.multi_label else pl.Float64()
    schema = pl.Schema(
        {DRIFT_VALUE: pl.Float64, "_cp_score": score_type, "_cp_is_error": pl.Boolean}
    )

    def score_batch(batch: Sequence[pl.Series]) -> pl.Series:
        inputs, true_labels = batch
        if not len(inputs):
            return pl.Series(dtype=pl.Struct(schema))
        top, is_error = np.empty(len(inputs)), np.zeros(len(inputs), np.bool_)
        if rule.multi_label:
            block = np.vstack([block for _, block in probabilities.iterate_blocks(inputs)])
            mask = _build_label_mask(true_labels, rule.classes, label_name)
            # No threshold reaches an unknown label, which has the last column.
            padded = np.pad(block, ((0, 0), (0, 1)), constant_values=_UNKNOWN_SCORE)
            scores = filter_rows(padded, mask)
            return pl.DataFrame(
                [find_row_maxima(block), scores, is_error], schema, orient="col"
            ).to_struct()
        indices = _find_indices(true_labels, rule.classes, label_name)
        values = top if rule.positive_index is None else np.empty(len(inputs))
        for rows, block in probabilities.iterate_blocks(inputs):
            top[rows] = find_row_maxima(block)
            if rule.positive_index is None:
                is_error[rows] = block.argmax(axis=1) != indices[rows]
            else:
                values[rows] = block[:, rule.positive_index]
                is_error[rows] = indices[rows] != rule.positive_index
        return pl.DataFrame([top, values, is_error], schema, orient="col").to_struct()

    inputs = alias_batch_inputs([probabilities.select_batch_input(), labels])
    return pl.map_batches(inputs, score_batch, pl.Struct(schema), is_elementwise=True)


def _find_indices(labels: pl.Series, classes: pl.Series, name: str | None) -> NDArray[np.integer]:
    if name is None:
        return labels.to_numpy()
    labels = labels.fill_nan(None) if labels.dtype.is_float() else labels
    indices = labels.to_frame().select(find_class_index(pl.first(), classes)).to_series()
    if indices.has_nulls():
        validate_labels(labels, classes, name, allow_null=False)
    return indices.to_numpy()


def _build_label_mask(lists: pl.Series, classes: pl.Series, name: str | None) -> NDArray[np.bool_]:
    if name is not None and lists.has_nulls():
        validate_labels(pl.Series([None], dtype=classes.dtype), classes, name, allow_null=False)
    lists = lists.arr.to_list() if isinstance(lists.dtype, pl.Array) else lists
    lengths = lists.list.len().to_numpy()
    indices = _find_indices(lists.explode(empty_as_null=False), classes, name)
    mask = np.zeros((len(lists), len(classes) + 1), np.bool_)
    mask[np.arange(len(lists)).repeat(lengths), indices] = True
    if name is not None and np.count_nonzero(mask) < len(indices):
        raise create_repeated_label_error(name)
    return mask


def create_repeated_label_error(name: str) -> InputError:
    return InputError(
        "repeated_true_label",
        t"A list in label column {name!r} holds a label twice, as a 0/1 indicator list would. "
        t"Give each row the list of its true classes, each once.",
    )
