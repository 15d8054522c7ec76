"""From the `group` and `time` of a prediction to the lookup indices of `SegmentMatcher`."""

from bisect import bisect_right
from collections.abc import Iterable, Mapping
from contextlib import suppress
from datetime import UTC, date, datetime
from itertools import repeat
from typing import Any

import numpy as np

from cp_frames._calibration.history import SegmentMatcher, create_unseen_error
from cp_frames._calibration.table import Calibration
from cp_frames._core.arrays import Indices
from cp_frames._core.columns import find_column
from cp_frames._core.formatting import format_group
from cp_frames._serving.arguments import create_length_error, is_sequence, validate_presence
from cp_frames._serving.keys import GroupIndex, convert_numpy_value
from cp_frames.errors import InputError


class _Instants:
    """A history's `valid_from`, compared with Python times as `align_times` does."""

    def __init__(self, instants: list[Any]) -> None:
        self._has_dates = not isinstance(instants[0], datetime)
        self._has_zone = not self._has_dates and instants[0].tzinfo is not None
        self._local = [item if self._has_dates else item.replace(tzinfo=None) for item in instants]
        self._utc = [item.astimezone(UTC) for item in instants] if self._has_zone else self._local

    def count_instants(self, value: Any) -> int:
        """How many instants are not after `value`."""
        time = convert_numpy_value(value)
        if isinstance(time, str):
            with suppress(ValueError):
                time = (date if len(time) <= 10 else datetime).fromisoformat(time)
        if not isinstance(time, date) or time != time:
            raise InputError(
                "invalid_time",
                t"{'time':option} holds {value!r}. Pass a date, a datetime, or ISO text such as "
                t"'2025-03-31'.",
            )
        if not isinstance(time, datetime):
            midnight = time if self._has_dates else datetime(time.year, time.month, time.day)
            return bisect_right(self._local, midnight)
        if self._has_dates:
            return bisect_right(self._local, time.date())
        if self._has_zone != (time.tzinfo is not None):
            raise InputError(
                "time_zone_mismatch",
                t"{'time':option} holds {value!r}, and only one of it and the history has a time "
                t"zone. Give both a time zone, or neither.",
            )
        return bisect_right(self._utc, time)


class _Grouping:
    def __init__(self, calibration: Calibration, unseen: str) -> None:
        self._segment_count, self._latest_segments = len(calibration.segment_instants), None
        if calibration.instants is not None:
            schema = {**calibration.groups.schema, "_cp_time": calibration.instants.dtype}
            matcher = SegmentMatcher(calibration.groups, schema, calibration, "_cp_time")
            self._latest_segments = matcher.latest_segments
        self.groups = GroupIndex(calibration.groups.unique(maintain_order=True))
        self._raises_if_unseen = unseen == "error"

    def find_lookup_index(self, key: tuple[Any, ...], instant: int) -> int:
        segment, latest_segments = self.groups.find_index(key), self._latest_segments
        if segment is not None and latest_segments is not None:
            segment = latest_segments.item(segment, instant)
        if segment is not None and segment >= 0:
            return segment
        if self._raises_if_unseen:
            group = format_group(self.groups.names, key)
            raise create_unseen_error(group, is_history=latest_segments is not None)
        return self._segment_count + instant


class SegmentIndex:
    """`names` has the group columns of all groupings."""

    def __init__(self, calibration: Calibration, unseen: str) -> None:
        tables, instants = [calibration, *calibration.others], calibration.instants
        self._groupings = [_Grouping(table, unseen) for table in tables]
        self._instants = None if instants is None else _Instants(instants.to_list())
        self.names = list(dict.fromkeys(name for table in tables for name in table.groups.columns))

    def find_lookup_indices(
        self, group: Mapping[str, Any] | None, time: Any, row_count: int
    ) -> Indices | None:
        """An index for each row, or one for all if no argument varies by row."""
        instants = self._instants
        if group is None and time is None and not self.names and instants is None:
            return None
        validate_presence(
            "time", time, is_required=instants is not None, reason="the calibration is dated"
        )
        values = self._select_group_values(group)
        arguments = [*values.items(), ("time", time)]
        varying = [(name, value) for name, value in arguments if is_sequence(value)]
        for name, value in varying:
            if len(value) != row_count:
                raise create_length_error(name, (len(value),), row_count)
        count = row_count if varying else 1

        def expand_value(value: Any) -> Iterable[Any]:
            return value if is_sequence(value) else repeat(value, count)

        instant_indices = (
            list(map(instants.count_instants, expand_value(time))) if instants else [0] * count
        )
        columns = []
        for grouping in self._groupings:
            key_columns = [expand_value(values[name]) for name in grouping.groups.names]
            keys = zip(*key_columns, strict=True) if key_columns else repeat((), count)
            columns.append(
                list(map(grouping.find_lookup_index, keys, instant_indices, strict=True))
            )
        indices = np.array(columns, np.intp)
        return indices.T if len(columns) > 1 else indices[0]

    def _select_group_values(self, group: Mapping[str, Any] | None) -> dict[str, Any]:
        if not self.names:
            reason = "the calibration has groups"
            validate_presence("group", group, is_required=False, reason=reason)
            return {}
        given = group if isinstance(group, Mapping) else {}
        matches = {name: find_column(name, given) for name in self.names}
        if None in matches.values():
            columns = self.names
            raise InputError(
                "missing_group_value",
                t"{'group':option} needs a dict with a value for each of {columns:list}; got "
                t"{group!r}.",
            )
        return {name: given[match] for name, match in matches.items() if match is not None}
