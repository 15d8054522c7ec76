"""Format 1. It is released: never change what these names and mappings mean."""

from collections.abc import Mapping
from typing import Any

import polars as pl

from cp_frames._calibration.settings import Settings
from cp_frames._core.matching import is_text
from cp_frames._core.probabilities.layouts import Layout

STEPS_TYPE = pl.List(pl.Struct({"max_units": pl.Int64, "threshold": pl.Float64}))
STRATUM_TYPES: dict[str, pl.DataType] = {
    "alpha": pl.Float64(),
    "n_cal": pl.Int64(),
    "threshold": pl.Float64(),
    "cp_rank": pl.Int64(),
    "cp_rows_needed": pl.Int64(),
    "cp_pooled": pl.Float64(),
    "cp_cluster": pl.Int64(),
    "cp_n_effective": pl.Float64(),
    "cp_steps": STEPS_TYPE,
}
# Every later format has these too.
CALIBRATION_COLUMNS = ("for_class", *STRATUM_TYPES)


def get_field_types(class_type: pl.DataType) -> dict[str, pl.DataType]:
    """The fields of `cp_settings`."""
    text, names = pl.String(), pl.List(pl.String)
    return {
        "method": text,
        "per_class": text,
        "group_by": names,
        "label": text,
        "classes": pl.List(text if is_text(class_type) else class_type),
        "layout": text,
        "probs_column": text,
        "probs_names": names,
        "probs_positions": pl.List(pl.Int64),
        "prefix": text,
        "penalty": pl.Float64(),
        "k_reg": pl.Int64(),
        "ties": text,
        "seed": pl.Int64(),
        "delta": pl.Float64(),
        "weight": text,
        "weight_max": pl.Float64(),
        "table_rows": pl.Int64(),
    }


def read_layout(fields: Mapping[str, Any], class_type: pl.DataType) -> Layout:
    """`class_type` is that of `for_class`, which keeps an Enum or a narrow integer type."""
    values = fields["classes"]
    classes = pl.Series("cp_class", values)
    # A column of nulls may change type on its way through other tools.
    if is_text(class_type) == is_text(classes.dtype) and class_type != pl.Null:
        retyped = classes.cast(class_type, strict=False)
        if retyped.to_list() == values and type(retyped[0]) is type(values[0]):
            classes = retyped
    return Layout(
        classes=classes,
        kind=fields["layout"],
        column=fields["probs_column"],
        names=fields["probs_names"],
        positions=fields["probs_positions"],
        prefix=fields["prefix"],
    )


def read_settings(fields: Mapping[str, Any], layout: Layout) -> Settings:
    return Settings(
        method=fields["method"],
        per_class=fields["per_class"],
        group_by=fields["group_by"],
        label=fields["label"],
        layout=layout,
        penalty=fields["penalty"],
        k_reg=fields["k_reg"],
        ties=fields["ties"],
        seed=fields["seed"],
        delta=fields["delta"],
        weight=fields["weight"],
        weight_max=fields["weight_max"],
    )
