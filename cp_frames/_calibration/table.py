"""A calibration table, validated and ordered for use."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from operator import itemgetter
from typing import NoReturn

import numpy as np
import polars as pl

from cp_frames._calibration.formats import format_1, format_2
from cp_frames._calibration.formats.reader import CALIBRATION_READER, StoredTable
from cp_frames._calibration.settings import Settings
from cp_frames._core.arrays import Floats, Indices
from cp_frames._core.columns import resolve_columns, select_column
from cp_frames._core.frames import AnyFrame, collect_in_memory, get_column_names
from cp_frames._core.options import Alphas, parse_alphas
from cp_frames._core.order_statistics import to_billionths
from cp_frames._core.probabilities.classes import find_class_index
from cp_frames._core.probabilities.layouts import Layout
from cp_frames.errors import InputError, format_values

_raise_corrupt_error = CALIBRATION_READER.raise_corrupt_error
# The functions that create and apply a calibration of each task.
_CALLS = {
    "sets": ("calibrate", "sets"),
    "intervals": ("calibrate_intervals", "predict_intervals"),
    "decisions": ("calibrate_risk", "predict_decisions"),
}


@dataclass(frozen=True)
class Level:
    """One alpha of a calibration. `strata` is ordered by segment, then by class.

    A *segment* is a group; in a history, a group at one `valid_from`. `dated_settings` has an item
    for each such instant, and `segment_instants` gives each segment's index into it.
    """

    alpha: float
    dated_settings: Sequence[Settings]
    strata: pl.DataFrame
    segment_instants: Indices
    # With overlapping groups, this is the first grouping, and these are the others.
    others: Sequence[Level] = ()

    @property
    def settings(self) -> Settings:
        return self.dated_settings[-1]

    def get_segment_setting(self, name: str) -> Floats:
        """A numeric attribute of the settings for each segment, with NaN for None."""
        values = [getattr(settings, name) for settings in self.dated_settings]
        return np.array(values, np.float64)[self.segment_instants]

    def get_fallback_thresholds(self, unseen: str) -> Floats:
        """The thresholds of rows without a segment: in a history, a row for each instant too."""
        is_history = self.settings.time is not None
        shape = (len(self.dated_settings) + is_history, self.settings.strata_per_group)
        fallback = np.full(shape, np.inf)
        if unseen == "pooled" and self.settings.group_by:
            first_segments = np.unique(self.segment_instants, return_index=True)[1]
            fallback[int(is_history) :] = self.get_matrix("cp_pooled")[first_segments]
        return fallback

    def get_matrix(self, name: str) -> Floats:
        """A column as groups × classes, or as groups × 1 where classes are pooled."""
        values = self.strata[name].cast(pl.Float64).to_numpy()
        return values.reshape(-1, self.settings.strata_per_group)

    @cached_property
    def thresholds(self) -> Floats:
        return self.get_matrix("threshold")


class Calibration:
    """A valid calibration table: a `Level` for each alpha, and each segment's keys in `groups`.

    `instants` holds the distinct `valid_from` of a history, ascending, and is None otherwise.
    With overlapping groups, this is the first grouping, and `others` has the rest.
    """

    def __init__(
        self, table: AnyFrame, task: str | None = None, *, is_grouping: bool = False
    ) -> None:
        """With `task`, a calibration of another task is an error."""
        self.others: list[Calibration] = []
        if not is_grouping and "grouping" in get_column_names(table):
            table, *others = _split_groupings(CALIBRATION_READER.collect_rows(table)[0])
            self.others = [Calibration(other, task, is_grouping=True) for other in others]
            is_grouping = True
        stored = CALIBRATION_READER.read_table(table)
        rows, first = stored.rows, stored.settings[0]
        if task is not None and first.task != task:
            raise_task_error(first.task, task)
        if first.grouping_sets and not is_grouping:
            _raise_corrupt_error("it lacks the column 'grouping'")
        if stored.version == 1:
            added = format_2.STRATUM_TYPES.keys() - format_1.STRATUM_TYPES.keys()
            rows = rows.with_columns(
                pl.lit(None, format_2.STRATUM_TYPES[name]).alias(name) for name in added
            )
        by = resolve_columns(first.group_by, rows.columns, "group")
        dates = ["valid_from"] if first.time is not None else []
        if dates and not _has_dates(rows):
            _raise_corrupt_error("column 'valid_from' is missing, holds null, or has no time type")
        blocks = rows[["alpha", *dates]]
        if rows["cp_settings"].has_nulls():
            blocks = blocks.filter(rows["cp_settings"].is_not_null())
        _validate_row_counts(stored, blocks)
        _validate_values(rows, first, blocks["alpha"].to_list())
        rows = _sort_strata(rows, dates, by, first)
        settings = dict(sorted(zip(blocks.rows(), stored.settings, strict=True), key=itemgetter(0)))
        alphas = sorted(set(blocks["alpha"]))
        if any([level.alpha for level in other.levels] != alphas for other in self.others):
            _raise_corrupt_error("its groupings have different alphas")
        level_size = rows.height // len(alphas)
        first_strata = pl.DataFrame([rows[name] for name in (*dates, *by, "alpha")])
        first_strata = first_strata.head(level_size)
        if first.strata_per_group > 1:
            first_strata = first_strata.gather_every(first.strata_per_group)
        self.groups: pl.DataFrame = pl.DataFrame([first_strata[name] for name in by])
        self.instants: pl.Series | None = None
        self.segment_instants: Indices = np.zeros(first_strata.height, np.intp)
        if dates:
            self.instants = first_strata["valid_from"].unique(maintain_order=True)
            self.segment_instants += first_strata["valid_from"].rle_id().to_numpy()
        self.levels: list[Level] = [
            Level(
                alpha,
                [value for key, value in settings.items() if key[0] == alpha],
                rows.slice(index * level_size, level_size),
                self.segment_instants,
                [other.levels[index] for other in self.others],
            )
            for index, alpha in enumerate(alphas)
        ]
        self.settings: Settings = self.levels[0].settings
        self.layout: Layout = self.settings.layout

    def select_levels(self, alpha: Alphas | None) -> list[Level]:
        """The levels that `alpha` names; all of them for None."""
        if alpha is None:
            return self.levels
        levels = {to_billionths(level.alpha): level for level in self.levels}
        requested = parse_alphas(alpha)
        if missing := [value for value in requested if to_billionths(value) not in levels]:
            available = [level.alpha for level in self.levels]
            raise InputError(
                "alpha_not_calibrated",
                t"The calibration has no alpha {missing:list}, only {available:list}. Use that, "
                t"or calibrate again.",
            )
        return [levels[to_billionths(value)] for value in requested]


def format_grouping(columns: Sequence[str]) -> str:
    """The value of the column `grouping`."""
    return ", ".join(columns)


def _split_groupings(rows: pl.DataFrame) -> list[pl.DataFrame]:
    """The table of each grouping; or just `rows`, if `grouping` is a column of the user's."""
    stored = rows["cp_settings"].drop_nulls().to_list()
    groupings = stored[0].get("grouping_sets") if stored and isinstance(stored[0], dict) else None
    if not groupings:
        return [rows]
    names = pl.col("grouping").cast(pl.String)
    tables = [rows.filter(names == format_grouping(columns)) for columns in groupings]
    if not all(table.height for table in tables) or sum(map(len, tables)) != rows.height:
        _raise_corrupt_error(f"its column 'grouping' does not hold exactly {groupings}")
    varying = dict.fromkeys(("group_by", "table_rows", "penalty", "k_reg", "design_effect"))
    if any(fields | varying != stored[0] | varying for fields in stored):
        _raise_corrupt_error("its rows come from different models or options")
    return tables


def raise_task_error(task: str, expected_task: str, *, for_predictor: bool = False) -> NoReturn:
    if task not in _CALLS:
        _raise_corrupt_error(f"its task is {task!r}")
    (_, apply_call), (calibrate_call, _) = _CALLS[task], _CALLS[expected_task]
    apply_call = f"predict_{task}" if for_predictor else apply_call
    raise InputError(
        "wrong_task",
        t"This calibration gives {task}, not {expected_task}. Apply it with {apply_call:call}, or "
        t"calibrate with {calibrate_call:call}.",
    )


def _has_dates(rows: pl.DataFrame) -> bool:
    is_time = isinstance(rows.schema.get("valid_from"), pl.Date | pl.Datetime)
    return is_time and not rows["valid_from"].has_nulls()


def _validate_row_counts(stored: StoredTable, blocks: pl.DataFrame) -> None:
    """`blocks` has the alpha, and any `valid_from`, of each row with settings."""
    if blocks.height > 1 and (repeated := blocks.filter(blocks.is_duplicated())).height:
        if "valid_from" not in blocks:
            _raise_corrupt_error("it has duplicate rows, as when two undated tables are stacked")
        valid_from = repeated["valid_from"][0]
        raise InputError(
            "repeated_valid_from",
            t"The history has two calibrations that are valid from {valid_from}, so a group has "
            t"two thresholds at one instant. Remove one, or give it another {'valid_from':option}.",
        )
    if "valid_from" in blocks and blocks.height != math.prod(map(pl.Series.n_unique, blocks)):
        _raise_corrupt_error("its calibrations have different alphas")
    keys = stored.rows[blocks.columns]
    block_count = keys.n_unique() if keys.width > 1 else keys.to_series().n_unique()
    without_settings = max(0, block_count - blocks.height)
    actual, expected = stored.rows.height, sum(stored.row_counts)
    expected += without_settings * stored.row_counts[0]
    if actual != expected:
        cause = "is truncated" if actual < expected else "has duplicate or added rows"
        _raise_corrupt_error(f"it {cause}, with {actual:,} rows of {expected:,}")


def _validate_values(rows: pl.DataFrame, settings: Settings, alphas: Sequence[float]) -> None:
    if rows["threshold"].dtype != pl.Float64:
        _raise_corrupt_error("column 'threshold' is not Float64, so it was rounded")
    for name in format_2.STRATUM_TYPES.keys() - set(rows.columns):
        _raise_corrupt_error(f"it lacks the column {name!r}")
    if settings.unit is not None:
        effects = rows["cp_design_effect"].cast(pl.Float64, strict=False).to_numpy()
        if not (np.isfinite(effects) & (effects >= 1)).all():
            _raise_corrupt_error("column 'cp_design_effect' must be at least 1")
    is_weighted = settings.weight is not None
    if is_weighted and rows["cp_steps"].has_nulls():
        _raise_corrupt_error("column 'cp_steps' holds null")
    pooled = (
        ["cp_pooled"]
        if settings.group_by and not is_weighted and settings.task != "decisions"
        else []
    )
    for name in ("alpha", "n_cal", "threshold", *pooled):
        if not rows[name].dtype.is_numeric() or np.isnan(rows[name].to_numpy()).any():
            _raise_corrupt_error(f"column {name!r} holds null, NaN or text")
    if set(np.unique(rows["alpha"].to_numpy()).tolist()) != set(alphas):
        _raise_corrupt_error("it is truncated: an alpha has lost its settings")


def _sort_strata(
    rows: pl.DataFrame, dates: Sequence[str], by: Sequence[str], settings: Settings
) -> pl.DataFrame:
    """Sort by alpha, date, group and class, and verify that each such stratum occurs once."""
    if rows.height == 1 and settings.strata_per_group == 1:
        return rows
    keys, classes = [pl.col("alpha"), *map(select_column, [*dates, *by])], settings.layout.classes
    group_count = pl.struct(keys[1:]).n_unique() if by or dates else pl.lit(1)
    has_unknown = pl.lit(False)
    if settings.strata_per_group > 1:
        keys.append(find_class_index(pl.col("for_class"), classes).alias("_cp_class_index"))
        has_unknown = keys[-1].has_nulls()
    summary = rows.lazy().select(
        distinct=pl.struct(keys).n_unique(),
        expected=pl.col("alpha").n_unique().cast(pl.Int64)
        * group_count
        * settings.strata_per_group,
        has_unknown=has_unknown,
    )
    distinct_count, expected_count, has_unknown_class = collect_in_memory(summary).row(0)
    if has_unknown_class:
        _raise_corrupt_error(f"for_class names classes other than {format_values(classes)}")
    if not distinct_count == expected_count == rows.height:
        _raise_corrupt_error("it has duplicate rows instead of others")
    return rows.sort(keys, nulls_last=True)
