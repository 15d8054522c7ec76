"""Split conformal calibration, which the other strategies specialize."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial, reduce

import numpy as np
import polars as pl

from cp_frames._calibration.score_sources import ScoreSource
from cp_frames._calibration.table import Level
from cp_frames._core.arrays import Floats, Indices
from cp_frames._core.order_statistics import (
    calibration_size,
    compute_threshold_ranks,
    get_coverage_target,
)

# Stands for a stored -inf, which keeps nothing, in arithmetic that must stay finite.
LOWEST_THRESHOLD = -1e300

# From the lookup indices (see `SegmentMatcher`) and weights of some rows to their thresholds, as
# rows × classes. Either dimension may be 1. It can be pickled, and uses only NumPy.
type ThresholdLookup = Callable[[Indices | None, Floats | None], Floats]
type StoredColumns = dict[str, pl.Expr | pl.Series]


class Strategy:
    """One order statistic for each group.

    A strategy owns the step from scores to thresholds, the columns that it stores, the threshold
    of a new row, and the distribution of coverage that the gate tests against.
    """

    # The value of `per_class` in the stored settings.
    name = "none"
    # The columns of the scored rows that split a group into strata.
    stratum_keys: tuple[str, ...] = ()
    # Whether the table has a row for each class, and whether each class has a guarantee.
    has_class_strata = False
    guarantees_each_class = False
    has_pooled_thresholds = True
    uses_scores = True
    # Whether a row's threshold depends on its weight.
    has_row_thresholds = False
    # Whether `prepare_scores` uses up some rows, anew for each alpha.
    sets_rows_aside = False
    infinite_threshold_effect = "predictions there exclude nothing"

    def get_stratum_alpha(self, alpha: float) -> float:
        """The fraction of misses that each stratum's threshold accepts."""
        return alpha

    def prepare_scores(self, source: ScoreSource, level: int) -> ScoreSource:
        """The scored rows with the columns of `stratum_keys`."""
        return source

    def compute_thresholds(
        self, source: ScoreSource, keys: Sequence[str], levels: Sequence[int]
    ) -> pl.LazyFrame:
        """`keys`, `cp_level`, `n_cal` and `threshold` for each stratum that has rows."""
        return source.select_order_statistics(keys, levels)

    def expand_strata(self, source: ScoreSource, strata: pl.LazyFrame) -> pl.LazyFrame:
        """The rows of the table, where several share one stratum."""
        return strata

    def complete_thresholds(self, group_keys: Sequence[str]) -> pl.Expr:
        """The stored threshold, given a null one for each class without rows."""
        return pl.col("threshold").fill_null(math.inf)

    def get_stored_columns(
        self, strata: pl.DataFrame, alpha: float, delta: float | None
    ) -> StoredColumns:
        """The table's columns beyond those that `strata` has."""
        alpha = self.get_stratum_alpha(alpha)
        required_count = calibration_size(alpha, delta=delta)
        is_small = pl.col("n_cal") < required_count
        return {
            "cp_rank": pl.Series(compute_threshold_ranks(strata["n_cal"].to_numpy(), alpha, delta)),
            "cp_rows_needed": pl.when(is_small).then(pl.lit(required_count, pl.Int64)),
        }

    def create_lookup(self, level: Level, unseen: str, slack: float) -> ThresholdLookup:
        """The thresholds of new rows, each raised by `slack`."""
        if level.others:
            levels = [replace(level, others=()), *level.others]
            lookups = [self.create_lookup(grouping, unseen, slack) for grouping in levels]
            return partial(_find_largest_thresholds, lookups)
        thresholds = level.thresholds
        if level.settings.group_by or level.settings.time:
            thresholds = np.vstack([thresholds, level.get_fallback_thresholds(unseen)])
        thresholds = np.maximum(thresholds, LOWEST_THRESHOLD)
        return partial(_take_thresholds, self._adjust_thresholds(thresholds, slack))

    def _adjust_thresholds(self, thresholds: Floats, slack: float) -> Floats:
        return thresholds + slack

    def get_null_distribution(self, level: Level, design_effects: Floats) -> tuple[Floats, Floats]:
        """The mean and spread of each stratum's true coverage, given its calibration rows.

        It is Beta(k, n + 1 − k), with a mean of k/(n + 1) and a variance of spread = 1/(n + 2)
        times that of one row, where n and k are divided by the design effect. A stratum without
        a finite threshold is held to the target, with no allowance.
        """
        n, k = (level.get_matrix(name).ravel() for name in ("n_cal", "cp_rank"))
        mean = np.where(k <= n, k.clip(1) / (n + design_effects), get_coverage_target(level.alpha))
        return mean, np.where(k <= n, 1 / (n / design_effects + 2), 0.0)

    def get_sample_ids(self, level: Level, table_rows: pl.Series) -> pl.Series:
        """Equal ids for those indices into `level.strata` that share their calibration rows."""
        return table_rows


def _take_thresholds(thresholds: Floats, indices: Indices | None, _: Floats | None) -> Floats:
    return thresholds if indices is None else thresholds.take(indices, axis=0)


def _find_largest_thresholds(
    lookups: Sequence[ThresholdLookup], indices: Indices | None, weights: Floats | None
) -> Floats:
    """`indices` has a column for each grouping."""
    assert indices is not None
    pairs = zip(lookups, indices.T, strict=True)
    return reduce(np.maximum, (lookup(column, weights) for lookup, column in pairs))
