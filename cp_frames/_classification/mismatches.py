"""Whether sets can have come from the calibration that they are checked against."""

import numpy as np
import polars as pl

from cp_frames._calibration.outcomes import ScoredTable, compare_sample
from cp_frames._calibration.settings import Settings
from cp_frames._calibration.table import Level
from cp_frames._classification.kernel import SetKernel
from cp_frames._classification.membership import Mask
from cp_frames._classification.new_rows import NewRows
from cp_frames._classification.outcomes import SetColumn, find_label_index
from cp_frames._core.auxiliary_columns import find_auxiliary_columns
from cp_frames._core.probabilities import bind_layout
from cp_frames._core.probabilities.precision import get_rounding_slack
from cp_frames.errors import InputError


def validate_distinct_members(sample: pl.DataFrame, sets: SetColumn) -> None:
    repeats = sample.select(sets.lists.filter(sets.lists.list.n_unique() < sets.size)).to_series()
    if len(repeats):
        column, members = sets.name, repeats[0]
        raise InputError(
            "repeated_set_member",
            t"Column {column!r} holds [{members:list}], which repeats a value, as a mask of flags "
            t"would. Give each set as a list of distinct labels.",
        )


def compare_sets(
    sample: pl.DataFrame, sets: SetColumn, table: ScoredTable, level: Level
) -> InputError | None:
    column, classes = sets.name, level.settings.layout.classes
    sample = sample.filter(sets.lists.is_not_null())
    lists = sample.select(sets.lists).to_series()
    members = lists.explode()
    class_index = find_label_index(pl.first(), members.dtype, classes)
    indices = members.to_frame("cp_label").select(class_index).to_series()
    if indices.has_nulls():
        labels = members.filter(indices.is_null()).unique(maintain_order=True)
        return InputError(
            "unknown_label_in_sets",
            t"The sets in {column!r} hold {labels:list}, which is not among the calibration's "
            t"classes {classes:list}. They come from another model: calibrate again, and predict "
            t"the sets again.",
        )
    actual = np.zeros((sample.height, len(classes)), np.bool_)
    actual[np.repeat(np.arange(sample.height), lists.list.len()), indices.to_numpy()] = True
    try:
        is_usable = sample.select(_flag_usable_rows(sample, level.settings)).to_series()
        sample = sample.filter(is_usable)
        wrong_count = _count_wrong_sets(sample, actual[is_usable.to_numpy()], table, level)
    except InputError:  # The table has no probability columns to compare with.
        return None
    return compare_sample(column, wrong_count, sample.height, level.alpha)


def _flag_usable_rows(sample: pl.DataFrame, settings: Settings) -> pl.Expr:
    """One row with corrupt inputs must not stop the comparison of the others."""
    is_usable = bind_layout(settings.layout, sample.schema).flag_valid_rows()
    for weight in find_auxiliary_columns(sample.schema, weight=settings.weight).values():
        is_usable &= ~weight.flag_invalid(weight.values)
    return is_usable


def _count_wrong_sets(sample: pl.DataFrame, actual: Mask, table: ScoredTable, level: Level) -> int:
    """The rows whose set no option of `sets` explains. Rows of unseen groups do not count."""
    settings = level.settings
    assert table.matcher is not None
    new_rows = NewRows(sample.schema, settings, settings.layout, table.matcher, "all")
    if settings.weight is not None:
        new_rows.use_weight(settings.weight)
    # The probabilities may have been cast to another precision since the sets were made.
    slack = get_rounding_slack(
        *(item.precision for item in level.dated_settings), new_rows.precision
    )
    strictest = SetKernel(level, "all", -slack)
    loosest = SetKernel(level, "all", slack, keep_top=True)
    wrong_count = 0
    for rows in new_rows.iterate_frame_blocks(sample):
        weights = rows.auxiliary.get("weight")
        smallest = strictest.compute_mask(rows.block, rows.group, 1.0, weights)
        largest = loosest.compute_mask(rows.block, rows.group, 0.0, weights)
        differs = ((smallest & ~actual[rows.row_slice]) | (actual[rows.row_slice] & ~largest)).any(
            axis=1
        )
        is_calibrated = True if rows.group is None else table.matcher.flag_calibrated(rows.group)
        wrong_count += int((differs & is_calibrated).sum())
    return wrong_count
