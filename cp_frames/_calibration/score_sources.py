"""Where calibration scores are held, and the two aggregations that thresholds need from them."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass

import polars as pl

from cp_frames._calibration.design_effects import attach_misses, sum_moments
from cp_frames._calibration.settings import CalibrationOptions
from cp_frames._core.order_statistics import quantile


@dataclass(frozen=True)
class ScoreSource(ABC):
    """Scored rows in some engine. A *level* is an index into the alphas and `score_columns`.

    A null score marks a row that was set aside.
    """

    options: CalibrationOptions
    score_columns: Sequence[str]

    @abstractmethod
    def select_order_statistics(self, keys: Sequence[str], levels: Sequence[int]) -> pl.LazyFrame:
        """`keys`, `n_cal`, the conformal quantile as `threshold`, and `cp_level`."""

    @abstractmethod
    def sum_miss_moments(
        self, strata: pl.LazyFrame, stratum_keys: Sequence[str], keys: Sequence[str], level: int
    ) -> pl.LazyFrame:
        """`design_effects.sum_moments` by `keys`, of the misses at the thresholds of `strata`."""

    def get_rows(self) -> pl.LazyFrame:
        """The rows themselves, for a strategy that needs more than order statistics."""
        raise NotImplementedError(f"{type(self).__name__} gives only aggregates.")


@dataclass(frozen=True)
class FrameScores(ScoreSource):
    """Scored rows in a Polars plan."""

    rows: pl.LazyFrame

    def select_order_statistics(self, keys: Sequence[str], levels: Sequence[int]) -> pl.LazyFrame:
        thresholds = [
            quantile(
                self.score_columns[level], self.options.alphas[level], delta=self.options.delta
            )
            for level in levels
        ]
        columns = {
            "n_cal": pl.col(self.score_columns[levels[0]]).count().cast(pl.Int64),
            "threshold": pl.concat_list(thresholds) if len(levels) > 1 else thresholds[0],
        }
        strata = self.rows.group_by(keys).agg(**columns) if keys else self.rows.select(**columns)
        if len(levels) == 1:
            return strata.with_columns(cp_level=pl.lit(levels[0], pl.Int64))
        numbered = strata.with_columns(cp_level=pl.lit(list(levels), pl.List(pl.Int64)))
        return numbered.explode("threshold", "cp_level")

    def sum_miss_moments(
        self, strata: pl.LazyFrame, stratum_keys: Sequence[str], keys: Sequence[str], level: int
    ) -> pl.LazyFrame:
        misses = attach_misses(self.rows, strata, stratum_keys, self.score_columns[level])
        is_weighted, has_unit = self.options.weight is not None, self.options.unit is not None
        return sum_moments(misses, keys, weighted=is_weighted, has_unit=has_unit)

    def get_rows(self) -> pl.LazyFrame:
        return self.rows
