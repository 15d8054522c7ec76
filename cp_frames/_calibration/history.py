"""Matching rows to the thresholds of their group that were valid at their time."""

from collections.abc import Mapping

import numpy as np
import polars as pl
from numpy.typing import NDArray

from cp_frames._calibration.table import Calibration
from cp_frames._core.arrays import Indices
from cp_frames._core.columns import Schema, select_column
from cp_frames._core.formatting import format_group
from cp_frames._core.limits import validate_table_size
from cp_frames._core.matching import GroupMatcher
from cp_frames._core.options import validate_choice
from cp_frames._core.periods import (
    align_times,
    create_null_time_error,
    find_time_index,
    resolve_time_column,
)
from cp_frames.errors import InputError, Option

SEGMENT, INSTANT = pl.col("_cp_segment"), pl.col("_cp_instant")


class SegmentMatcher:
    """Finds each row's *segment*: a row of `groups`, which a history has for each `valid_from`.

    A row's *instant* is the number of the history's `instants` that are not after its time.
    """

    def __init__(
        self,
        groups: pl.DataFrame,
        schema: Schema,
        calibration: Calibration | None = None,
        time: str | None = None,
    ) -> None:
        """`calibration` gives the history, and `time` overrides the time column that it records."""
        self.time: str | None = None
        # With overlapping groups, the other groupings, each with its calibration.
        self.others: list[tuple[SegmentMatcher, Calibration]] = [
            (SegmentMatcher(other.groups, schema, other), other)
            for other in (calibration.others if calibration else [])
        ]
        self.instants = pl.Series(dtype=pl.Date)
        # In a history, the segment of each group at each instant, or -1.
        self.latest_segments: Indices | None = None
        self.segment_count, self._segment_groups = groups.height, None
        if calibration is None or calibration.instants is None:
            self.groups = GroupMatcher(groups, schema)
            self.added = [*self.groups.added, "_cp_segment"] if self.groups.keys else []
            return
        self.time = resolve_time_column(time or calibration.settings.time or "", schema)
        self.instants = align_times(calibration.instants, schema[self.time], self.time)
        self.segment_count = len(calibration.segment_instants)
        self.groups = GroupMatcher(groups.unique(maintain_order=True), schema)
        self.added = [*self.groups.added, "_cp_instant", "_cp_segment"]
        self._segment_groups = np.zeros(self.segment_count, np.intp)
        if groups.width:
            matched = GroupMatcher(groups.unique(maintain_order=True), groups.schema)
            self._segment_groups = matched.attach(groups.lazy()).collect()["_cp_group"].to_numpy()
        shape = (max(1, self.groups.known.height), len(self.instants) + 1)
        validate_table_size(shape[0] * shape[1], 1)
        latest = np.full(shape, -1)
        latest[self._segment_groups, calibration.segment_instants + 1] = range(self.segment_count)
        self.latest_segments = np.maximum.accumulate(latest, axis=1)
        segments = self.latest_segments.ravel()
        keys = np.flatnonzero(segments >= 0)
        self._segments = pl.LazyFrame({"_cp_lookup_key": keys, "_cp_segment": segments[keys]})

    @property
    def columns(self) -> list[str]:
        """The table's columns that matching reads."""
        return [*self.group_columns, *([self.time] if self.time else [])]

    @property
    def groupings(self) -> list[SegmentMatcher]:
        return [self, *(matcher for matcher, _ in self.others)]

    @property
    def group_columns(self) -> list[str]:
        """The group columns of all groupings."""
        names = (name for matcher in self.groupings for name in matcher.groups.columns)
        return list(dict.fromkeys(names))

    @property
    def all_added(self) -> list[str]:
        """The columns that `attach_all` adds."""
        pairs = enumerate(self.groupings)
        return [_number_column(name, index) for index, matcher in pairs for name in matcher.added]

    def attach_all(self, frame: pl.LazyFrame) -> pl.LazyFrame:
        """`attach` for every grouping."""
        for index, (matcher, _) in enumerate(self.others, 1):
            names = {name: _number_column(name, index) for name in matcher.added}
            frame = matcher.attach(frame).rename(names)
        return self.attach(frame)

    def get_segment_keys(self) -> pl.DataFrame:
        """Each segment's group, under the table's column names and in comparable types."""
        keys = self.groups.known.rename(
            dict(zip(self.groups.keys, self.groups.columns, strict=True))
        )
        return (
            keys if self._segment_groups is None or not keys.width else keys[self._segment_groups]
        )

    def build_instant(self) -> pl.Expr:
        return find_time_index(select_column(self.time or ""), self.instants)

    def attach(self, frame: pl.LazyFrame, instant: pl.Expr | None = None) -> pl.LazyFrame:
        """Add the columns `added`. `_cp_segment` is null where no threshold applies."""
        frame = self.groups.attach(frame)
        if self.time is None:
            return frame.with_columns(_cp_segment="_cp_group") if self.added else frame
        group = pl.col("_cp_group").cast(pl.Int64) if self.groups.keys else pl.lit(0)
        return (
            frame.with_columns(_cp_instant=self.build_instant() if instant is None else instant)
            .with_columns(_cp_lookup_key=group * (len(self.instants) + 1) + INSTANT)
            .join(self._segments, on="_cp_lookup_key", how="left", maintain_order="left")
            .drop("_cp_lookup_key")
        )

    def build_lookup_index(self) -> pl.Expr:
        """The segment; past the segments, the row of `Level.get_fallback_thresholds`."""
        if not self.added:
            return pl.lit(0, pl.Int64)
        fallback = INSTANT + self.segment_count if self.time else self.segment_count
        return SEGMENT.cast(pl.Int64).fill_null(fallback)

    def validate_matches(self, rows: pl.DataFrame, unseen: str) -> None:
        """Raise for a null time or a near match in the columns `added`; or as `unseen` says."""
        if not self.added or not rows["_cp_segment"].has_nulls():
            return
        if self.time and rows["_cp_instant"].has_nulls():
            raise create_null_time_error(self.time)
        if self.groups.keys and rows["_cp_group"].has_nulls():
            self.groups.validate_unseen_groups(rows.filter(pl.col("_cp_group").is_null()))
        if unseen == "error":
            row = rows.filter(SEGMENT.is_null()).row(0, named=True)
            group = format_group(self.groups.columns, [row[key] for key in self.groups.keys])
            raise self.create_unseen_error(group)

    def create_unseen_error(self, group: object) -> InputError:
        return create_unseen_error(group, is_history=self.time is not None)

    def find_lookup_indices(self, batch: Mapping[str, pl.Series], unseen: str) -> Indices | None:
        """`build_lookup_index` for a validated batch of the columns `all_added`, if there are any.

        With overlapping groups, it has a column for each grouping.
        """
        if not self.added:
            return None
        indices = [
            matcher._find_own_indices(
                {name: batch[_number_column(name, index)] for name in matcher.added}, unseen
            )
            for index, matcher in enumerate(self.groupings)
        ]
        return np.column_stack(indices) if self.others else indices[0]

    def flag_calibrated(self, indices: Indices) -> NDArray[np.bool_]:
        """Whether each row of `find_lookup_indices` has a segment in every grouping."""
        segment_counts = [matcher.segment_count for matcher in self.groupings]
        return np.asarray((indices.reshape(len(indices), -1) < segment_counts).all(axis=1))

    def _find_own_indices(self, batch: Mapping[str, pl.Series], unseen: str) -> Indices:
        segments = batch["_cp_segment"]
        if segments.has_nulls():
            rows = pl.DataFrame({name: batch[name] for name in self.added})
            self.validate_matches(rows, unseen)
            segments = rows.select(self.build_lookup_index()).to_series()
        return segments.to_numpy().astype(np.intp)


def create_unseen_error(group: object, *, is_history: bool) -> InputError:
    when = " before a row's time" if is_history else ""
    return InputError(
        "unseen_group",
        t"The calibration never saw the group {group}{when}. Calibrate with rows of it, or "
        t"pass {Option('unseen', 'all')} to give such rows a prediction that excludes nothing.",
    )


def _number_column(name: str, grouping_index: int) -> str:
    return f"{name}_of_{grouping_index}" if grouping_index else name


def validate_prediction_options(
    calibration: Calibration, unseen: str, weight: str | None, time: str | None
) -> None:
    validate_choice("unseen", unseen, ["all", "error", "pooled"])
    is_weighted = calibration.settings.weight is not None
    if weight is not None and not is_weighted:
        raise InputError(
            "unused_weight",
            t"{'weight':option} has no effect, because the calibration has no weights. Omit it.",
        )
    if unseen == "pooled" and is_weighted:
        raise InputError(
            "pooled_with_weight",
            t"A weighted calibration has no pooled threshold. Use {Option('unseen', 'all')}.",
        )
    if time is not None and calibration.instants is None:
        raise InputError(
            "unused_time",
            t"{'time':option} has no effect, because the calibration is not dated. Omit it.",
        )
