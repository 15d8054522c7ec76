"""The sizes past which cp_frames refuses, rather than run out of memory."""

from collections.abc import Sequence

import polars as pl

from cp_frames._core.columns import select_column
from cp_frames._core.frames import AnyFrame
from cp_frames.errors import InputError, format_values

MAX_CLASSES = 100_000
MAX_COLUMN_CLASSES = 5_000
MAX_ALPHAS = 100
MAX_GROUPS = 5_000_000
MAX_TABLE_ROWS = 20_000_000

_MIN_ROWS_FOR_UNIQUENESS = 100
_NEARLY_UNIQUE = 0.9
_SAMPLE_ROWS = 100_000
# The distinct-count sketch errs by about 1%, so it only refuses subject is clearly over.
_SKETCH_MARGIN = 0.95


def validate_limit(count: int, limit: int, subject: str, remedy: str) -> None:
    if count > limit:
        raise InputError(
            "over_limit", t"{count:,} {subject} is over the limit of {limit:,}. {remedy}"
        )


def validate_table_size(group_count: int, class_count: int, alpha_count: int = 1) -> None:
    validate_limit(
        group_count * class_count * alpha_count,
        MAX_TABLE_ROWS,
        f"table rows ({group_count:,} groups x {class_count:,} classes x {alpha_count} alphas)",
        "Use coarser groups or fewer alphas, or drop per_class.",
    )


def validate_group_count(by: Sequence[str], group_count: int, row_count: int) -> None:
    if row_count >= _MIN_ROWS_FOR_UNIQUENESS and group_count > _NEARLY_UNIQUE * row_count:
        raise InputError(
            "nearly_unique_groups",
            t"Grouping by {by:list} gives nearly every one of {row_count:,} rows a group of its "
            t"own, as an id or a measurement would. Bin the column, or omit it.",
        )
    validate_limit(group_count, MAX_GROUPS, f"groups of {format_values(by)}", "Use coarser groups.")


def validate_estimated_group_count(frame: AnyFrame, by: Sequence[str]) -> None:
    """Refuse far too many groups in constant memory, before a group-by builds them."""
    if isinstance(frame, pl.DataFrame) and frame.height < _SAMPLE_ROWS:
        return
    keys = frame.lazy().select(pl.struct(map(select_column, by)).hash())
    count = (pl.len(), pl.first().approx_n_unique().alias("groups"))
    row_count, group_count = keys.head(_SAMPLE_ROWS).select(count).collect().row(0)
    if row_count == _SAMPLE_ROWS and group_count > row_count / 2:
        row_count, group_count = keys.select(count).collect().row(0)
        validate_group_count(by, int(group_count * _SKETCH_MARGIN), row_count)
