"""The true label's score for each row."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Unpack

import polars as pl

from cp_frames._calibration.fingerprints import select_fingerprints
from cp_frames._calibration.thresholds import STORAGE_INDEX
from cp_frames._calibration.weighted import to_weight_units
from cp_frames._classification.chance import get_chance_terms
from cp_frames._classification.labelled_rows import SPLIT, LabelledRows
from cp_frames._classification.options import ClassificationOptions, ScoreOptions, parse_options
from cp_frames._classification.scores.true_label import StoredFeatures
from cp_frames._classification.tuning import (
    IS_TUNING_ROW,
    FrameTuningSource,
    get_level_parameters,
    get_tuned_columns,
    tune_parameters,
)
from cp_frames._core.columns import Schema, get_key_names, select_column, validate_output_names
from cp_frames._core.frames import (
    AnyFrame,
    Frame,
    accept_foreign_frames,
    attach_constants,
    collect_if_eager,
    get_schema,
)
from cp_frames._core.limits import validate_estimated_group_count
from cp_frames._core.options import validate_option_names, validate_text
from cp_frames._core.probabilities.layouts import Probs
from cp_frames._core.probabilities.observed_classes import resolve_classes
from cp_frames.errors import InputError


@accept_foreign_frames
def scores(
    frame: Frame,
    label: str,
    probs: Probs,
    *,
    name: str = "score",
    **arguments: Unpack[ScoreOptions],
) -> Frame:
    """Add the column `name` with the true label's score, as `calibrate` computes it.

    Args:
        frame: Labelled rows.
        label: As in `calibrate`, like `probs`.
        name: The new column.
        **arguments: The options of `calibrate` that define the score. `alpha` is one value,
            and matters only where parameters are tuned.

    Returns:
        `frame` with the Float64 column, eager or lazy like `frame`. A null or NaN label gives
        a null score.

    Raises:
        InputError: An option is invalid, a label is unknown, or a probability is null, NaN or
            out of range.

    >>> rows = pl.DataFrame({"cat": [0.25], "lion": [0.75], "label": ["cat"]})
    >>> scores(rows, "label", ["cat", "lion"])["score"].to_list()
    [0.75]
    """
    validate_option_names(arguments, ScoreOptions.__annotations__)
    validate_text("name", name)
    options = parse_options(**arguments)
    if len(options.alphas) > 1:
        raise InputError(
            "multiple_alphas",
            t"{'scores':call} tunes for one value of {'alpha':option}; got {options.alphas:list}. "
            t"Call it once for each.",
        )
    schema: Schema = get_schema(frame)
    options = replace(options, classes=resolve_classes(frame, label, probs, options.classes))
    rows: LabelledRows = LabelledRows(schema, label, probs, options)
    validate_output_names(
        [name],
        [rows.label, *rows.layout.columns, *(column.name for column in rows.auxiliary.values())],
    )
    plan = _plan_features(rows, frame, [])
    score = pl.when(STORAGE_INDEX.is_not_null()).then(
        rows.build_score(get_level_parameters(options, 0))
    )
    plan = plan.with_columns(rows.attach_validation(score, allow_null_labels=True).alias(name))
    working_names = set(plan.collect_schema()) - {*schema, name}
    return collect_if_eager(frame, plan.drop(working_names))


def get_score_column(options: ClassificationOptions, level: int) -> str:
    return f"cp_score_{level if options.needs_tuning else 0}"


def build_score_columns(rows: LabelledRows) -> dict[str, pl.Expr]:
    """The scores that thresholds come from: one for each alpha if tuned, null in tuning rows."""
    options = rows.options
    if not options.needs_tuning:
        return {get_score_column(options, 0): rows.build_score(get_level_parameters(options, 0))}
    return {
        get_score_column(options, level): pl.when(~IS_TUNING_ROW).then(
            rows.build_score(get_level_parameters(options, level))
        )
        for level in range(len(options.alphas))
    }


def build_row_columns(rows: LabelledRows, by: Sequence[str]) -> dict[str, pl.Expr]:
    """The columns of the scored rows: storage index, group keys, scores and auxiliary values.

    They read the feature columns, the tuned parameters and, with weights, `_cp_weight_max`.
    """
    columns = {"_cp_storage_index": STORAGE_INDEX.cast(pl.UInt32)}
    columns |= zip(get_key_names(len(by)), map(select_column, by), strict=True)
    columns |= build_score_columns(rows)
    if weight := rows.auxiliary.get("weight"):
        columns["cp_units"] = to_weight_units(weight.values, pl.col("_cp_weight_max"))
    if rows.options.per_class == "clustered":
        columns["_cp_split"] = SPLIT
    if unit := rows.auxiliary.get("unit"):
        columns["_cp_unit"] = unit.values
    return columns


def score_rows(
    rows: LabelledRows,
    frame: AnyFrame,
    by: Sequence[str],
    kept: Mapping[str, pl.Expr] | None = None,
) -> tuple[pl.LazyFrame, pl.LazyFrame]:
    """The scored rows of `build_row_columns`, and one row of statistics of the whole input.

    With `kept`, the rows have those columns too, and the statistics have the fingerprints.
    """
    constants = _get_constant_columns(rows)
    # The plan forks only after this, since a fork buffers what its slower branch has not read.
    scored = _plan_features(rows, frame, by).select(
        StoredFeatures.p,
        *constants,
        **build_row_columns(rows, by),
        **(kept or {}),
        cp_may_be_invalid=rows.flag_invalid_rows(),
    )
    scored = scored.cache()  # The optimizer does not always find that the branches share it.
    aggregates = {name: term.sum() for name, term in get_chance_terms(rows.layout).items()}
    statistics = scored.select(
        pl.col(constants).first(), pl.col("cp_may_be_invalid").any(), cp_rows=pl.len(), **aggregates
    )
    if kept is not None:
        fingerprints = select_fingerprints(scored, StoredFeatures.p)
        statistics = pl.concat([statistics, fingerprints], how="horizontal")
    return scored.drop(*constants, "_cp_p", "cp_may_be_invalid"), statistics


def _get_constant_columns(rows: LabelledRows) -> list[str]:
    weight_columns = ["_cp_weight_max"] if "weight" in rows.auxiliary else []
    return get_tuned_columns(rows.options) + weight_columns


def _plan_features(rows: LabelledRows, frame: AnyFrame, by: Sequence[str]) -> pl.LazyFrame:
    """Each row's features, after a first pass for the group count, tuning and maximum weight."""
    plan = rows.attach_features(rows.attach_draws(frame.lazy()))
    names = _get_constant_columns(rows)
    if rows.options.needs_tuning and isinstance(frame, pl.DataFrame):
        plan = plan.collect().lazy()  # In memory, storing the features is faster than recomputing.
    if not names and not by:
        return plan

    def run_first_pass() -> pl.DataFrame:
        if by:
            validate_estimated_group_count(frame, by)
        constants = [pl.DataFrame({"_cp_first_pass": [1.0]})]
        if rows.options.needs_tuning:
            constants.append(tune_parameters(rows, FrameTuningSource(rows, plan)))
        if weight := rows.auxiliary.get("weight"):
            constants.append(plan.select(_cp_weight_max=weight.values.max()).collect())
        return pl.concat(constants, how="horizontal")

    schema = dict.fromkeys(["_cp_first_pass", *names], pl.Float64())
    return attach_constants(frame, plan, run_first_pass, schema)
