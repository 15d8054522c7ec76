"""Prediction intervals in the gate: whether each holds its label, and how wide it is."""

import math
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import override

import polars as pl

from cp_frames._calibration.fingerprints import FingerprintMatcher, compute_fingerprint
from cp_frames._calibration.history import SEGMENT
from cp_frames._calibration.native_lookup import NativeLookup
from cp_frames._calibration.outcomes import Outcomes, RowOutcomes, ScoredTable, compare_sample
from cp_frames._calibration.split import Strategy
from cp_frames._calibration.table import Level
from cp_frames._core.columns import find_column
from cp_frames._core.row_checks import flag_invalid_rows
from cp_frames._regression.expressions import interval_covers
from cp_frames._regression.inputs import (
    TAILS,
    IntervalInputs,
    resolve_numeric_column,
    select_number,
    validate_bound_order,
)
from cp_frames._regression.prediction import build_bounds, get_bound_columns
from cp_frames._regression.strategies import select_strategy
from cp_frames.errors import InputError

# Bounds that were saved as Float32 or with a few decimals differ by this fraction of the width.
_TOLERATED_ERROR = 0.002

type BoundColumns = tuple[str | None, str | None]


class IntervalOutcomes(Outcomes):
    count_types: Mapping[str, pl.DataType] = {
        **dict.fromkeys(("n_rows", "covered", "n_below", "n_above"), pl.Int64()),
        **dict.fromkeys(("cp_unbounded", "cp_crossed"), pl.Int64()),
        **dict.fromkeys(("cp_width", "cp_excess"), pl.Float64()),
    }
    report_types: Mapping[str, pl.DataType] = {
        "mean_width": pl.Float64(),
        "n_below": pl.Int64(),
        "n_above": pl.Int64(),
        "interval_score": pl.Float64(),
    }
    size_column = "mean_width"

    def __init__(self, table: ScoredTable, lower: str | None, upper: str | None) -> None:
        super().__init__(table, Strategy())
        resolve_numeric_column(table.label, table.schema, "label")
        self._inputs: IntervalInputs | None = None
        self._limits = [-math.inf, math.inf]
        if table.calibration is not None:
            settings = table.calibration.settings
            self.strategy = select_strategy(settings.strata_per_group > 1, settings.weight)
            for index, limit in enumerate((settings.lower_limit, settings.upper_limit)):
                self._limits[index] = self._limits[index] if limit is None else limit
            with suppress(InputError):  # The table need not have the model's outputs.
                self._inputs = IntervalInputs.restore(settings, table.schema)
        self.bounds = [self._find_bounds(alpha, lower, upper) for alpha in table.alphas]

    def _find_bounds(
        self, alpha: float | None, lower: str | None, upper: str | None
    ) -> BoundColumns:
        """Each bound is in its column, or with several alphas in `{column}_{alpha}`."""
        table = self.table
        names: list[str | None] = []
        for tail, name, default in zip(
            TAILS, (lower, upper), get_bound_columns("interval", None), strict=True
        ):
            if name is None and table.calibration is None:
                names.append(None)
                continue
            name = name or default
            if len(table.alphas) > 1 or not find_column(name, table.schema):
                has_suffix = len(table.alphas) > 1 or find_column(f"{name}_{alpha}", table.schema)
                name = f"{name}_{alpha}" if has_suffix else name
            names.append(resolve_numeric_column(name, table.schema, f"{tail}-bound"))
        if table.label in names:
            raise InputError(
                "label_as_bound",
                t"The label column {table.label!r} is also a bound, so that side could never miss. "
                t"Name another column.",
            )
        return names[0], names[1]

    def _select_bounds(self, level: int) -> tuple[pl.Expr, pl.Expr]:
        lower, upper = (
            pl.lit(default) if name is None else select_number(name)
            for name, default in zip(self.bounds[level], (-math.inf, math.inf), strict=True)
        )
        return lower, upper

    @property
    @override
    def input_columns(self) -> list[str]:
        names = [name for columns in self.bounds for name in columns if name is not None]
        return names + ([*self._inputs.columns.values()] if self._inputs else [])

    @override
    def select_size(self) -> pl.Expr:
        return _measure_width(*self._select_bounds(0))

    @override
    def select_rows(self, frame: pl.LazyFrame, keys: Mapping[str, pl.Expr]) -> RowOutcomes:
        label, totals = pl.col("cp_truth"), {}
        inputs = {**keys, "cp_truth": select_number(self.table.label).fill_nan(None)}
        if self._inputs and (fingerprints := FingerprintMatcher(self.table.levels[0])):
            inputs["cp_fingerprint"] = compute_fingerprint(inputs["cp_truth"] - self._inputs.center)
            totals = fingerprints.build_totals(pl.col("cp_fingerprint"))
        levels = []
        for level in range(len(self.bounds)):
            names = (f"cp_lower_{level}", f"cp_upper_{level}")
            inputs |= dict(
                zip(
                    names,
                    (bound.fill_nan(None) for bound in self._select_bounds(level)),
                    strict=True,
                )
            )
            lower, upper = map(pl.col, names)
            covered = interval_covers(label, lower, upper)
            distances = [(lower - label).clip(0.0), (label - upper).clip(0.0)]
            levels.append(
                {
                    "n_rows": label.is_not_null(),
                    "covered": covered,
                    "n_below": label < lower,
                    "n_above": (label > upper) & (label >= lower),
                    "cp_unbounded": covered
                    & (lower <= self._limits[0])
                    & (upper >= self._limits[1]),
                    "cp_crossed": lower > upper,
                    "cp_width": pl.when(label.is_not_null()).then(_measure_width(lower, upper)),
                    "cp_excess": distances[0] + distances[1],
                }
            )
        return RowOutcomes(frame.select(**inputs), levels, totals=totals)

    @override
    def count_trivial_rows(self, counts: pl.DataFrame, stratum_keys: Sequence[pl.Expr]) -> pl.Expr:
        unbounded = pl.col("cp_unbounded")
        if self._limits == [-math.inf, math.inf] or self.strategy.has_row_thresholds:
            return unbounded
        # A finite threshold may reach both limits too, and dropping those rows would bias the rest.
        return unbounded * (pl.col("cp_is_infinite") | ~pl.col("cp_calibrated"))

    @override
    def build_report_columns(self, row_count: pl.Expr) -> dict[str, pl.Expr]:
        penalty = 2 / pl.col("alpha").cast(pl.Float64) * pl.col("cp_excess")
        return {
            "mean_width": pl.col("cp_width") / row_count,
            "interval_score": (pl.col("cp_width") + penalty) / row_count,
        }

    @override
    def find_mismatch(self, counts: pl.DataFrame, sample: pl.DataFrame) -> InputError | None:
        for index, (lower, upper) in enumerate(self.bounds):
            crossed_count, row_count = counts.select(pl.sum(f"cp_crossed_{index}", "cp_rows")).row(
                0
            )
            # Only adaptation, which lowers a threshold to -inf, makes most intervals empty.
            if not (self.table.calibration and self.table.calibration.settings.learning_rate):
                validate_bound_order(lower or "", upper or "", crossed_count, row_count)
        mismatches = (self._compare_bounds(sample, *pair) for pair in enumerate(self.table.levels))
        return next(filter(None, mismatches), None)

    def _compare_bounds(self, sample: pl.DataFrame, index: int, level: Level) -> InputError | None:
        matcher, weight = self.table.matcher, self.table.find_weight_column()
        if self._inputs is None or matcher is None or (level.settings.weight and not weight):
            return None
        usable = sample.lazy().filter(~flag_invalid_rows(self._inputs.build_checks()))
        lookup = NativeLookup(usable, matcher, "all")
        expected = build_bounds(
            self._inputs, level, lookup, select_number(weight) if weight else None
        )
        width = expected[1] - expected[0]
        scale = pl.when(width.is_finite()).then(width.abs()).otherwise(0.0)
        is_equal = pl.all_horizontal(
            actual.is_close(bound, rel_tol=1e-6)
            | ((actual - bound).abs() <= _TOLERATED_ERROR * scale)
            for actual, bound in zip(self._select_bounds(index), expected, strict=True)
        )
        # Rows of unseen groups get what `unseen` chose. With overlapping groups, that may be
        # the pooled threshold of another grouping, where these bounds are infinite.
        rows = lookup.plan.filter(SEGMENT.is_not_null()) if matcher.added else lookup.plan
        if matcher.others:
            rows = rows.filter(expected[0].is_finite() | expected[1].is_finite())
        wrong_count, row_count = rows.select((~is_equal).sum(), pl.len()).collect().row(0)
        return compare_sample(self.bounds[index][0] or "", wrong_count, row_count, level.alpha)


def _measure_width(lower: pl.Expr, upper: pl.Expr) -> pl.Expr:
    """0 for an empty interval, and null for a null bound."""
    return pl.when(upper > lower).then(upper - lower).when(upper <= lower).then(0.0)
