"""The calibration strategies that only classification has, and the choice among all."""

from collections.abc import Sequence
from typing import override

import numpy as np
import polars as pl

from cp_frames._calibration.score_sources import FrameScores, ScoreSource
from cp_frames._calibration.settings import Settings
from cp_frames._calibration.split import StoredColumns, Strategy
from cp_frames._calibration.table import Level
from cp_frames._calibration.thresholds import STORAGE_INDEX
from cp_frames._calibration.weighted import WeightedStrategy
from cp_frames._classification.clustering import RARE_CLUSTER, assign_clusters
from cp_frames._classification.scores import get_score
from cp_frames._classification.scores.base import Score
from cp_frames._core.arrays import Floats
from cp_frames._core.order_statistics import get_coverage_target


class UncalibratedStrategy(Strategy):
    """The threshold is 1 − alpha, whatever the scores."""

    uses_scores = False

    @override
    def compute_thresholds(
        self, source: ScoreSource, keys: Sequence[str], levels: Sequence[int]
    ) -> pl.LazyFrame:
        targets = pl.Series(map(get_coverage_target, source.options.alphas))
        strata = super().compute_thresholds(source, keys, levels)
        return strata.with_columns(threshold=pl.lit(targets).gather("cp_level"))

    @override
    def get_stored_columns(
        self, strata: pl.DataFrame, alpha: float, delta: float | None
    ) -> StoredColumns:
        return {}

    @override
    def _adjust_thresholds(self, thresholds: Floats, slack: float) -> Floats:
        return np.nextafter(thresholds, -np.inf) + slack  # Its comparison is strict.


class PerClassStrategy(Strategy):
    """One order statistic for each true class."""

    name = "class"
    stratum_keys: tuple[str, ...] = ("_cp_storage_index",)
    has_class_strata = guarantees_each_class = True
    infinite_threshold_effect = "that class is in every set"


class ClassMaxStrategy(PerClassStrategy):
    """Every class takes the largest of its group's per-class thresholds."""

    name = "max"
    infinite_threshold_effect = Strategy.infinite_threshold_effect

    @override
    def complete_thresholds(self, group_keys: Sequence[str]) -> pl.Expr:
        return super().complete_thresholds(group_keys).max().over(group_keys)

    @override
    def _adjust_thresholds(self, thresholds: Floats, slack: float) -> Floats:
        return thresholds[:, :1] + slack


class ClusteredStrategy(PerClassStrategy):
    """One order statistic for each cluster of classes."""

    name = "clustered"
    stratum_keys = ("cp_cluster",)
    guarantees_each_class = False
    sets_rows_aside = True

    def __init__(self, class_count: int = 0, used_fraction: float = 0.0) -> None:
        """For calibrating: `used_fraction` of the rows is already held out for tuning."""
        self._class_count, self._used_fraction = class_count, used_fraction

    @override
    def prepare_scores(self, source: ScoreSource, level: int) -> ScoreSource:
        options, score = source.options, source.score_columns[level]
        rows = assign_clusters(
            source.get_rows(), score, options.alphas[level], options.seed, self._used_fraction
        )
        return FrameScores(options, source.score_columns, rows)

    @override
    def expand_strata(self, source: ScoreSource, strata: pl.LazyFrame) -> pl.LazyFrame:
        cluster = pl.col("cp_cluster")
        assigned = source.get_rows().group_by(STORAGE_INDEX).agg(cluster.first())
        # A class without rows counts as rare.
        classes = (
            pl.LazyFrame({"_cp_storage_index": np.arange(self._class_count)})
            .join(assigned, on="_cp_storage_index", how="left")
            .with_columns(cluster.fill_null(RARE_CLUSTER))
        )
        return strata.join(classes, on="cp_cluster")

    @override
    def get_stored_columns(
        self, strata: pl.DataFrame, alpha: float, delta: float | None
    ) -> StoredColumns:
        clusters = strata["cp_cluster"].fill_null(RARE_CLUSTER)
        return super().get_stored_columns(strata, alpha, delta) | {"cp_cluster": clusters}

    @override
    def get_sample_ids(self, level: Level, table_rows: pl.Series) -> pl.Series:
        class_count, clusters = level.settings.strata_per_group, level.strata["cp_cluster"]
        return table_rows // class_count * (class_count + 1) + clusters.gather(table_rows)


def select_strategy(
    score: Score,
    per_class: str,
    weight: str | None,
    class_count: int = 0,
    used_fraction: float = 0.0,
) -> Strategy:
    """The strategy for these options. The last two arguments are those of `ClusteredStrategy`."""
    if not score.calibrated:
        return UncalibratedStrategy()
    if weight is not None:
        return WeightedStrategy()
    clustered = ClusteredStrategy(class_count, used_fraction)
    strategies = (Strategy(), PerClassStrategy(), ClassMaxStrategy(), clustered)
    return next(strategy for strategy in strategies if strategy.name == per_class)


def get_stored_strategy(settings: Settings) -> Strategy:
    return select_strategy(get_score(settings.method), settings.per_class, settings.weight)
