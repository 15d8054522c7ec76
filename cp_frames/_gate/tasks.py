"""Choosing the task of a scored table. This is the only module of the gate that names the tasks."""

from contextlib import suppress
from typing import TypedDict

import polars as pl

from cp_frames._calibration.outcomes import Outcomes, ScoredTable
from cp_frames._calibration.table import Calibration
from cp_frames._classification.set_outcomes import SetOutcomes
from cp_frames._core.columns import Schema
from cp_frames._core.probabilities import bind_layout
from cp_frames._regression.inputs import IntervalInputs
from cp_frames._regression.interval_outcomes import IntervalOutcomes
from cp_frames._risk.decision_outcomes import DecisionOutcomes
from cp_frames.errors import InputError

_DEFAULT_SETS = "prediction_set"
_DEFAULT_DECISION = "decision"


class PredictionOptions(TypedDict, total=False):
    """The keyword arguments of `coverage` that belong to one task."""

    per_class: bool | None
    sets: str
    lower: str | None
    upper: str | None
    decision: str | None


def create_outcomes(table: ScoredTable, options: PredictionOptions) -> Outcomes:
    """The calibration's task; without one, intervals if bounds are named, else sets."""
    per_class, sets = options.get("per_class"), options.get("sets", _DEFAULT_SETS)
    lower, upper = options.get("lower"), options.get("upper")
    decision = options.get("decision")
    decision = _DEFAULT_DECISION if decision is None else decision
    given = {
        "sets": {"per_class": bool(per_class), "sets": sets != _DEFAULT_SETS},
        "intervals": {"lower": lower is not None, "upper": upper is not None},
        "decisions": {"decision": decision != _DEFAULT_DECISION},
    }
    task = "intervals" if any(given["intervals"].values()) else "sets"
    task = task if table.calibration is None else table.calibration.settings.task
    for other_task, flags in given.items():
        for option, is_given in flags.items():
            if is_given and other_task != task:
                raise create_task_option_error(option, task)
    if task == "decisions" and table.calibration is not None:
        return DecisionOutcomes(table, table.calibration, decision)
    if task == "intervals":
        return IntervalOutcomes(table, lower, upper)
    return SetOutcomes(table, sets, per_class)


def create_task_option_error(option: str, task: str) -> InputError:
    return InputError(
        "option_of_another_task", t"{option:option} does not apply to {task}. Omit it."
    )


def select_drift_value(calibration: Calibration, schema: Schema) -> tuple[pl.Expr, list[str]]:
    """The model output that the calibration's `cp_drift` describes, and its columns."""
    settings = calibration.settings
    if settings.task == "intervals":
        inputs = IntervalInputs.restore(settings, schema)
        return inputs.center, list(inputs.columns.values())
    probabilities = bind_layout(calibration.layout, schema)
    # A maximum skips NaN and null, which the sum does not.
    is_finite = probabilities.sum_terms(lambda p: p.fill_null(float("nan"))).is_finite()
    return pl.when(is_finite).then(probabilities.select_top()), calibration.layout.columns


def select_sizes(table: ScoredTable, options: PredictionOptions) -> dict[str, pl.Expr]:
    """The size of each row's prediction under its report name, if the table has predictions."""
    with suppress(InputError):
        outcomes = create_outcomes(table, options)
        if outcomes.size_column is not None:
            return {outcomes.size_column: outcomes.select_size()}
    return {}
