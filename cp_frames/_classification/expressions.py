"""Scores and coverage as expressions, for use in a custom `group_by`."""

from collections.abc import Sequence
from typing import Unpack

import polars as pl

from cp_frames._classification import outcomes
from cp_frames._classification.labelled_rows import LabelledRows
from cp_frames._classification.options import ScoreOptions, parse_options
from cp_frames._core.columns import select_column
from cp_frames._core.options import validate_option_names
from cp_frames.errors import InputError, Option


def _to_expression(value: str | pl.Expr) -> pl.Expr:
    return select_column(value) if isinstance(value, str) else value


def score(
    probs: str | Sequence[str] | pl.Expr, label: str | pl.Expr, **arguments: Unpack[ScoreOptions]
) -> pl.Expr:
    """The true label's score, as `scores` computes it.

    Args:
        probs: Several columns, or one as in `calibrate`.
        label: The true labels.
        **arguments: The options of `calibrate` that define the score, except `alpha`. An
            expression cannot hold out rows, so raps and saps need their parameters. It has no
            fixed row order, so they and aps need `u` or `id`.

    Returns:
        A Float64 expression named "score", which is null for a null or NaN label.

    Raises:
        InputError: An option is invalid or missing; or, on evaluation, a label is unknown or a
            probability is null, NaN or out of range.

    >>> rows = pl.DataFrame({"cat": [0.25], "lion": [0.75], "label": ["cat"]})
    >>> rows.select(score(["cat", "lion"], "label")).item()
    0.75
    """
    validate_option_names(arguments, ScoreOptions.__annotations__.keys() - {"alpha"})
    options = parse_options(**arguments)
    if options.needs_tuning:
        raise InputError(
            "expression_cannot_tune",
            t"An expression cannot tune {Option('method', options.score.name)}. Pass "
            t"{'penalty':option} (and {'k_reg':option}), or use {'scores':call}.",
        )
    if options.score.randomized and options.u is None and options.id is None:
        raise InputError(
            "expression_needs_draws",
            t"In an expression, {Option('method', options.score.name)} needs {'u':option} or "
            t"{'id':option}. Pass one, or use {'scores':call}.",
        )
    packed = (
        _to_expression(probs)
        if isinstance(probs, str | pl.Expr)
        else pl.struct(map(select_column, probs))
    )
    if packed.meta.has_multiple_outputs():
        packed = pl.struct(packed)
    labels = _to_expression(label)
    label_name = labels.meta.output_name(raise_if_undetermined=False) or "label"
    probs_name = packed.meta.output_name(raise_if_undetermined=False) or "probs"
    inputs = {probs_name: packed, label_name: labels}
    inputs |= {name: select_column(name) for name in (options.u, options.id) if name is not None}

    def build_expression(typed_inputs: Sequence[tuple[pl.Expr, pl.DataType]]) -> pl.Expr:
        values, schema = (
            dict(zip(inputs, items, strict=True)) for items in zip(*typed_inputs, strict=True)
        )
        rows = LabelledRows(schema, label_name, probs_name, options, values.__getitem__)
        return rows.build_inline_score()

    return pl.pipe_with_dtype(list(inputs.values()), build_expression).alias("score")


def covers(sets: str | pl.Expr, label: str | pl.Expr) -> pl.Expr:
    """Whether the set holds the label.

    Args:
        sets: Lists of labels.
        label: The true labels.

    Returns:
        A Boolean expression named "covers": false for a null set, and null for a null or NaN label.

    Raises:
        InputError: On evaluation, `sets` does not hold lists of labels.

    >>> rows = pl.DataFrame({"set": [["a"], None, ["a"]], "label": ["a", "a", None]})
    >>> rows.select(covers("set", "label")).to_series().to_list()
    [True, False, None]
    """

    def build_expression(typed_inputs: Sequence[tuple[pl.Expr, pl.DataType]]) -> pl.Expr:
        return outcomes.covers(*typed_inputs[0], *typed_inputs[1])

    return pl.pipe_with_dtype(
        [_to_expression(sets), _to_expression(label)], build_expression
    ).alias("covers")
