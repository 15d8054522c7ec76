"""Each new row's thresholds from joins alone, so that filters and projections pass through."""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np
import polars as pl

from cp_frames._calibration.history import SEGMENT, SegmentMatcher
from cp_frames._calibration.split import LOWEST_THRESHOLD
from cp_frames._calibration.table import Level
from cp_frames._calibration.weighted import to_weight_units
from cp_frames._core.columns import select_column
from cp_frames._core.key_checks import build_conversion_checks
from cp_frames._core.matching import build_normalized_key, create_near_match_error, is_text
from cp_frames._core.periods import create_null_time_error
from cp_frames._core.row_checks import RowCheck
from cp_frames.errors import InputError

_DIFFERENCES = "letter case, spaces or how a missing value is written"


class NativeLookup:
    """Builds `plan` from a frame. It gains the columns `temporary`, and its rows need `checks`."""

    def __init__(self, frame: pl.LazyFrame, matcher: SegmentMatcher, unseen: str) -> None:
        self._matcher, self._unseen = matcher, unseen
        self.plan = frame
        self.temporary: list[str] = []
        self.checks: list[RowCheck] = []
        self._other_thresholds: dict[float, list[list[pl.Expr]]] = defaultdict(list)
        for other_matcher, other in matcher.others:
            self._attach_grouping(NativeLookup(self.plan, other_matcher, unseen), other.levels)
        self.plan = matcher.attach(self.plan)
        self.temporary += matcher.added
        if matcher.added:
            self._add_columns(_cp_lookup_index=matcher.build_lookup_index())
        if (time := matcher.time) is not None:
            times = select_column(time)
            self.checks.append(
                RowCheck(times.is_null(), times, lambda _: create_null_time_error(time))
            )
        if matcher.groups.keys:
            self._check_near_matches()
            self.checks += build_conversion_checks(matcher.groups)
        if matcher.added and unseen == "error":
            group = self._describe_group() if matcher.groups.keys else pl.lit("all rows")
            self.checks.append(RowCheck(SEGMENT.is_null(), group, matcher.create_unseen_error))

    def _attach_grouping(self, lookup: NativeLookup, levels: Sequence[Level]) -> None:
        """Keep another grouping's thresholds and checks, under names of their own."""
        columns: dict[str, pl.Expr] = {}

        def keep_column(values: pl.Expr) -> pl.Expr:
            name = f"_cp_grouping_{len(self.temporary) + len(columns)}"
            columns[name] = values
            return pl.col(name)

        for level in levels:
            thresholds = lookup.find_thresholds(level, None)
            self._other_thresholds[level.alpha].append(list(map(keep_column, thresholds)))
        self.checks += [
            RowCheck(
                keep_column(check.is_invalid),
                keep_column(pl.when(check.is_invalid).then(check.value)),
                check.create_error,
            )
            for check in lookup.checks
        ]
        self.plan = lookup.plan.with_columns(**columns).drop(lookup.temporary)
        self.temporary += columns

    def _add_columns(self, **columns: pl.Expr) -> None:
        self.plan = self.plan.with_columns(**columns)
        self.temporary += columns

    def _join(self, table: pl.DataFrame, on: str) -> None:
        self.plan = self.plan.join(table.lazy(), on=on, how="left", maintain_order="left")
        self.temporary += table.drop(on).columns

    def _describe_group(self) -> pl.Expr:
        groups = self._matcher.groups
        pairs = zip(groups.columns, groups.keys, strict=True)
        texts = (
            pl.lit(f"{name}=") + pl.col(key).cast(pl.String).fill_null("null")
            for name, key in pairs
        )
        return pl.concat_str(texts, separator=", ")

    def _check_near_matches(self) -> None:
        groups = self._matcher.groups
        if not any(is_text(dtype) or dtype.is_float() for dtype in groups.known.dtypes):
            return
        is_unseen = pl.col("_cp_group").is_null()
        # Masking first spares the normalization of the rows that matched.
        keys = [pl.when(is_unseen).then(key) for key in groups.keys]
        self._add_columns(_cp_normalized=pl.when(is_unseen).then(build_normalized_key(keys)))
        known = groups.known.select(
            _cp_normalized=build_normalized_key(list(map(pl.col, groups.keys))),
            _cp_near_match=self._describe_group(),
        )
        self._join(known.unique("_cp_normalized"), "_cp_normalized")
        near_match = pl.col("_cp_near_match")
        pair = self._describe_group() + " ~ " + near_match
        self.checks.append(RowCheck(near_match.is_not_null(), pair, _create_pair_error))

    def find_thresholds(self, level: Level, weight: pl.Expr | None) -> list[pl.Expr]:
        """The row's threshold in each of its segment's strata."""
        names = [
            f"_cp_threshold_{len(self.temporary)}_{i}" for i in range(level.thresholds.shape[1])
        ]
        if weight is not None:
            return self._find_weighted_thresholds(level, weight, names)
        if not self._matcher.added:
            return [pl.lit(max(value, LOWEST_THRESHOLD)) for value in level.thresholds[0].tolist()]
        thresholds = np.vstack([level.thresholds, level.get_fallback_thresholds(self._unseen)])
        table = pl.from_numpy(np.maximum(thresholds, LOWEST_THRESHOLD), names, orient="row")
        self._join(table.with_columns(_cp_lookup_index=pl.int_range(pl.len())), "_cp_lookup_index")
        groupings = zip(map(pl.col, names), *self._other_thresholds[level.alpha], strict=True)
        return [pl.max_horizontal(values) if level.others else values[0] for values in groupings]

    def _find_weighted_thresholds(
        self, level: Level, weight: pl.Expr, names: list[str]
    ) -> list[pl.Expr]:
        """One key orders the steps of all segments, and a row takes the first that it reaches."""
        segment, max_weight = self._matcher.build_lookup_index(), pl.lit(level.settings.weight_max)
        if self._matcher.time is not None:
            name = f"{names[0]}_max_weight"
            table = pl.DataFrame({name: level.get_segment_setting("weight_max")})
            self._join(
                table.with_columns(_cp_lookup_index=pl.int_range(pl.len())), "_cp_lookup_index"
            )
            max_weight = pl.col(name).fill_null(1.0)
        segment_size = pl.lit(2**62 + 1, pl.Int128)
        row_key = segment.cast(pl.Int128) * segment_size + to_weight_units(weight, max_weight)
        for index, name in enumerate(names):
            steps = level.strata["cp_steps"].gather_every(len(names), index).to_frame()
            # Each segment ends in a step that no weight exceeds.
            last = pl.struct(max_units=pl.lit(2**62, pl.Int64), threshold=np.inf)
            table = (
                steps.select(pl.concat_list("cp_steps", last), cp_segment=pl.int_range(pl.len()))
                .explode("cp_steps")
                .unnest("cp_steps")
                .select("threshold", key=pl.col("cp_segment") * segment_size + pl.col("max_units"))
                .unique("key", keep="first", maintain_order=True)
            )
            step = row_key.bin_intervals(table["key"], labels=False, right_closed=True)
            self._add_columns(**{f"{name}_step": step})
            self._join(
                table.select(pl.col("threshold").alias(name)).with_row_index(f"{name}_step"),
                f"{name}_step",
            )
        return [pl.col(name).fill_null(np.inf) for name in names]


def _create_pair_error(pair: object) -> InputError:
    unknown, _, known = str(pair).partition(" ~ ")
    return create_near_match_error(unknown, known or "a calibrated group", _DIFFERENCES)
