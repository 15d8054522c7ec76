"""Format 2: format 1 with more tasks, histories, and what the gate and the monitor need."""

from collections.abc import Mapping
from dataclasses import replace
from itertools import accumulate
from typing import Any

import polars as pl

from cp_frames._calibration.formats import format_1
from cp_frames._calibration.settings import Settings
from cp_frames._core.probabilities.layouts import Layout

VERSION = 2
DRIFT_TYPE = pl.List(pl.Struct({"cut": pl.Float64, "n_below": pl.Int64, "n_rows": pl.Int64}))
STRATUM_TYPES = format_1.STRATUM_TYPES | {
    "cp_design_effect": pl.Float64(),
    "cp_adapted_alpha": pl.Float64(),
    "cp_drift": DRIFT_TYPE,
}
_INPUT_ROLES = ("prediction", "lower", "upper", "scale")


def get_field_types(class_type: pl.DataType) -> dict[str, pl.DataType]:
    """The fields of `cp_settings`."""
    return format_1.get_field_types(class_type) | {
        "precision": pl.String(),
        "unit": pl.String(),
        "design_effect": pl.Float64(),
        "fingerprints": pl.List(pl.Float64),
        "task": pl.String(),
        "time": pl.String(),
        "every": pl.String(),
        "window": pl.Int64(),
        "learning_rate": pl.Float64(),
        "label_time": pl.String(),
        **dict.fromkeys(_INPUT_ROLES, pl.String()),
        "side": pl.String(),
        "lower_limit": pl.Float64(),
        "upper_limit": pl.Float64(),
        "multi_label": pl.Boolean(),
        "grouping_sets": pl.List(pl.List(pl.String)),
        "transform": pl.String(),
        "input_positions": pl.List(pl.Int64),
    }


def get_format_types(class_type: pl.DataType) -> dict[str, pl.DataType]:
    """The last two columns of every stored table."""
    return {"cp_format": pl.Int32(), "cp_settings": pl.Struct(get_field_types(class_type))}


def read_settings(fields: Mapping[str, Any], layout: Layout) -> Settings:
    layout = replace(
        layout,
        transform=fields["transform"],
        multi_label=bool(fields["multi_label"]),
        input_positions=fields["input_positions"],
    )
    return replace(
        format_1.read_settings(fields, layout),
        precision=fields["precision"],
        unit=fields["unit"],
        design_effect=fields["design_effect"],
        fingerprints=fields["fingerprints"],
        task=fields["task"],
        time=fields["time"],
        every=fields["every"],
        window=fields["window"],
        learning_rate=fields["learning_rate"],
        label_time=fields["label_time"],
        side=fields["side"],
        lower_limit=fields["lower_limit"],
        upper_limit=fields["upper_limit"],
        multi_label=fields["multi_label"],
        grouping_sets=fields["grouping_sets"],
        inputs={role: fields[role] for role in _INPUT_ROLES if fields[role] is not None},
    )


def write_format_columns(settings: Settings, *row_counts: int) -> dict[str, pl.Expr | pl.Series]:
    """`cp_format` and `cp_settings` for consecutive blocks, each with settings in its first row."""
    layout = settings.layout
    fields = {
        "method": settings.method,
        "per_class": settings.per_class,
        "group_by": settings.group_by,
        "label": settings.label,
        "classes": layout.classes.to_list(),
        "layout": layout.kind,
        "probs_column": layout.column,
        "probs_names": layout.names,
        "probs_positions": layout.positions,
        "prefix": layout.prefix,
        "penalty": settings.penalty,
        "k_reg": settings.k_reg,
        "ties": settings.ties,
        "seed": settings.seed,
        "delta": settings.delta,
        "weight": settings.weight,
        "weight_max": settings.weight_max,
        "precision": settings.precision,
        "unit": settings.unit,
        "design_effect": settings.design_effect,
        "fingerprints": settings.fingerprints,
        "task": settings.task,
        "time": settings.time,
        "every": settings.every,
        "window": settings.window,
        "learning_rate": settings.learning_rate,
        "label_time": settings.label_time,
        "side": settings.side,
        "lower_limit": settings.lower_limit,
        "upper_limit": settings.upper_limit,
        "multi_label": settings.multi_label,
        "grouping_sets": settings.grouping_sets,
        "transform": layout.transform,
        "input_positions": layout.input_positions,
        **{role: settings.inputs.get(role) for role in _INPUT_ROLES},
    }
    stored = pl.Series(
        [fields | {"table_rows": row_count} for row_count in row_counts],
        dtype=pl.Struct(get_field_types(layout.classes.dtype)),
    )
    if len(row_counts) == 1:
        stored.append(stored.clear(row_counts[0] - 1))
    elif sum(row_counts) > len(stored):
        indices = pl.repeat(None, sum(row_counts), dtype=pl.Int64, eager=True)
        stored = stored.gather(
            indices.scatter([0, *accumulate(row_counts[:-1])], range(len(stored)))
        )
    return {"cp_format": pl.lit(VERSION, pl.Int32), "cp_settings": stored}
