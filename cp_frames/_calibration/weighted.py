"""Weighted thresholds under covariate shift (Tibshirani et al. 2019).

The new row's own weight counts, so a group's threshold is a step function of that weight.
Weights become integer units first, so that their sums do not depend on the order of the rows.
"""

from collections.abc import Sequence
from typing import override

import numpy as np
import polars as pl

from cp_frames._calibration.score_sources import ScoreSource
from cp_frames._calibration.split import LOWEST_THRESHOLD, StoredColumns, Strategy, ThresholdLookup
from cp_frames._calibration.table import Level
from cp_frames._calibration.weighted_steps import compute_steps
from cp_frames._core.arrays import Floats, Indices
from cp_frames._core.order_statistics import get_coverage_target
from cp_frames._core.sorted_runs import search_runs

# A calibration that drew few heavy misses underestimates both its miss rate and its design
# effect. This factor on the variance keeps the simulated false alarms below their level.
_VARIANCE_MARGIN = 1.25


def to_weight_units(weight: pl.Expr, max_weight: pl.Expr | float) -> pl.Expr:
    """A weight in units of 2⁻³² of `max_weight`."""
    # Polars divides by a scalar through its reciprocal, which rounds twice; not so by a column.
    fraction = weight / (weight * 0.0 + max_weight)
    return (fraction * 2.0**32 + 0.5).floor().clip(0, 2.0**62).cast(pl.Int64, strict=False)


def exceeds_last_step(level: Level, segment: pl.Expr, weight: pl.Expr) -> pl.Expr:
    """Whether a row's weight gives it a threshold of +inf. True for a null `segment`."""
    max_units = level.strata["cp_steps"].list.last().struct.field("max_units")
    max_weight = pl.lit(pl.Series(level.get_segment_setting("weight_max"))).gather(segment)
    units = to_weight_units(weight.cast(pl.Float64), max_weight)
    return (units > pl.lit(max_units).gather(segment)).fill_null(True)


class WeightedStrategy(Strategy):
    """Reads `cp_units` from the scored rows, and stores `cp_steps` and `cp_n_effective`."""

    has_pooled_thresholds = False
    has_row_thresholds = True

    @override
    def compute_thresholds(
        self, source: ScoreSource, keys: Sequence[str], levels: Sequence[int]
    ) -> pl.LazyFrame:
        (level,) = levels
        score, alpha = source.score_columns[level], source.options.alphas[level]
        strata = compute_steps(source.get_rows(), keys, score, alpha)
        return strata.with_columns(
            cp_level=pl.lit(level, pl.Int64), cp_is_pooled=pl.lit(None, pl.Boolean)
        )

    @override
    def get_stored_columns(
        self, strata: pl.DataFrame, alpha: float, delta: float | None
    ) -> StoredColumns:
        return super().get_stored_columns(strata, alpha, delta) | {
            "cp_rank": pl.lit(None, pl.Int64)
        }

    @override
    def create_lookup(self, level: Level, unseen: str, slack: float) -> ThresholdLookup:
        return _StepLookup(level, slack).find_thresholds

    @override
    def get_null_distribution(self, level: Level, design_effects: Floats) -> tuple[Floats, Floats]:
        n = level.get_matrix("cp_n_effective").ravel() / (_VARIANCE_MARGIN * design_effects)
        return np.full(len(n), get_coverage_target(level.alpha)), 1 / (n + 2)


class _StepLookup:
    """The steps of all strata in one array. Each stratum ends in a step that no weight exceeds."""

    def __init__(self, level: Level, slack: float) -> None:
        self._strata_per_group = level.settings.strata_per_group
        # Rows without a segment have one more, whose strata have no other step.
        step_counts = level.strata["cp_steps"].list.len().to_numpy().astype(np.int64)
        ends = np.append(step_counts, [0] * self._strata_per_group).cumsum()
        steps = level.strata["cp_steps"].explode(empty_as_null=False).struct.unnest()
        self._max_units = np.insert(steps["max_units"].to_numpy().astype(np.float64), ends, np.inf)
        thresholds = np.insert(steps["threshold"].to_numpy(), ends, np.inf)
        self._thresholds = np.maximum(thresholds, LOWEST_THRESHOLD) + slack
        self._offsets = np.append(0, ends + np.arange(1, len(ends) + 1))
        self._max_weights = np.append(level.get_segment_setting("weight_max"), 1.0)

    def find_thresholds(self, indices: Indices | None, weights: Floats | None) -> Floats:
        assert weights is not None
        segments = 0 if indices is None else indices[:, None].clip(max=len(self._max_weights) - 1)
        with np.errstate(over="ignore"):  # `to_weight_units` in NumPy.
            units = np.floor(weights / self._max_weights[segments] * 2.0**32 + 0.5).clip(0, 2.0**62)
        strata = segments * self._strata_per_group + np.arange(self._strata_per_group)
        steps = search_runs(self._max_units, self._offsets, strata, units)
        return np.asarray(self._thresholds[steps])
