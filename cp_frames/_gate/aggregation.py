"""What a report counts, given the call, the columns of the table and the calibration."""

from typing import Unpack

import polars as pl

from cp_frames._calibration.history import SegmentMatcher
from cp_frames._calibration.outcomes import ScoredTable
from cp_frames._calibration.table import Calibration, format_grouping
from cp_frames._core.auxiliary_columns import find_auxiliary_columns
from cp_frames._core.columns import (
    Schema,
    find_column,
    parse_names,
    resolve_column,
    resolve_group_columns,
    select_column,
)
from cp_frames._core.frames import AnyFrame
from cp_frames._core.options import Alphas, Names, parse_alphas, validate_option_names
from cp_frames._core.periods import PERIODS, parse_period, resolve_time_column, truncate_time
from cp_frames._gate.tasks import PredictionOptions, create_outcomes
from cp_frames.errors import InputError

# The columns of every task's report, which a group column may not be named after.
REPORT_NAMES = (
    *("for_class", "alpha", "n_rows", "covered", "coverage", "coverage_low", "coverage_high"),
    *("n_unlabelled", "n_uncalibrated", "design_effect", "target", "p_value", "shortfall_p_value"),
    *("lowest_passing", "status", "reason", "blocks", "n_checked", "scope"),
)


class ReportOptions(PredictionOptions, total=False):
    """The keyword arguments of `coverage`."""

    by: Names
    label: str | None
    alpha: Alphas | None
    time: str | None
    every: str | None
    unit: str | None


class AggregationSpec:
    """What to count, for one table and one calibration."""

    def __init__(
        self, schema: Schema, calibration: AnyFrame | None, **options: Unpack[ReportOptions]
    ) -> None:
        validate_option_names(options, ReportOptions.__annotations__)
        label, alpha, unit = options.get("label"), options.get("alpha"), options.get("unit")
        time, by = options.get("time"), options.get("by")
        self.schema, self.every = schema, parse_period(options.get("every"), time)
        self.calibration = parsed = None if calibration is None else Calibration(calibration)
        self.levels = parsed.select_levels(alpha) if parsed else []
        self.alphas: list[float | None] = [level.alpha for level in self.levels]
        self.matcher, self.calibration_groups = None, []
        if parsed is not None:
            label = parsed.settings.label if label is None else label
            unit = parsed.settings.unit if unit is None else unit
        elif label is None:
            raise InputError(
                "label_required",
                t"Without a calibration, {'label':option} must name the column of true labels.",
            )
        else:
            self.alphas = [None] if alpha is None else [*parse_alphas(alpha)]
        self.label = resolve_column(label, schema, "label")
        if parsed is not None:
            # A history's own time column decides, unless the table has it under another name.
            has_time = find_column(parsed.settings.time or "", schema) is not None
            self.matcher = SegmentMatcher(parsed.groups, schema, parsed, None if has_time else time)
            self.calibration_groups = self.matcher.group_columns
        table = ScoredTable(schema, self.label, self.alphas, parsed, self.levels, self.matcher)
        self.outcomes = create_outcomes(table, options)
        self.per_class = self.outcomes.is_per_class
        reserved = (*REPORT_NAMES, *self.outcomes.report_types)
        groups = self.calibration_groups if by is None else parse_names(by, "by")
        self.by = resolve_group_columns(groups, schema, reserved)
        # Overlapping groups are counted by their cross product, and reported for each grouping.
        self.has_groupings = by is None and bool(parsed and parsed.settings.grouping_sets)
        if self.has_groupings:
            self.by, self.schema = ["grouping", *self.by], {**schema, "grouping": pl.String()}
        self.time = None
        if time is not None:
            self.time = resolve_time_column(
                resolve_group_columns([time], schema, reserved)[0], schema
            )
        if self.time in self.by:
            raise InputError(
                "time_in_groups",
                t"Column {self.time!r} is both in {'by':option} and {'time':option}. Drop it from "
                t"the groups.",
            )
        self.unit = None if unit is None else find_auxiliary_columns(schema, unit=unit)["unit"].name

    @property
    def counted_groups(self) -> list[str]:
        """The columns of `by` that the table has."""
        return self.by[self.has_groupings :]

    @property
    def in_first_grouping(self) -> pl.Expr:
        """Selects report rows that together hold each input row once."""
        if not self.has_groupings or self.calibration is None:
            return pl.lit(True)
        return pl.col("grouping") == format_grouping(self.calibration.settings.group_by)

    @property
    def input_columns(self) -> list[str]:
        """The table's columns that the counts and the sample read."""
        names = [
            self.label,
            self.time,
            self.unit,
            *self.counted_groups,
            *self.outcomes.input_columns,
        ]
        if self.matcher is not None:
            names += [*self.matcher.columns, self.outcomes.table.find_weight_column()]
        present = (find_column(name, self.schema) for name in names if name is not None)
        return list(dict.fromkeys(name for name in present if name is not None))

    @property
    def keys(self) -> dict[str, pl.Expr]:
        """The report's groups, split further by segment of the calibration and by unit."""
        keys = {name: select_column(name) for name in self.counted_groups}
        if self.time is not None:
            dtype = self.schema[self.time]
            keys[self.time] = truncate_time(select_column(self.time), dtype, PERIODS[self.every])
        keys |= {
            f"cp_stratum_key_{index}": select_column(name)
            for index, name in enumerate(self.calibration_groups)
            if name not in self.by
        }
        if self.matcher is not None and self.matcher.time is not None:
            keys["cp_instant"] = self.matcher.build_instant()
        if self.unit is not None:
            keys["cp_unit"] = select_column(self.unit)
        return keys
