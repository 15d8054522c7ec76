"""The strategies for a threshold on each side of the prediction."""

from typing import override

import numpy as np

from cp_frames._calibration.split import Strategy
from cp_frames._calibration.table import Level
from cp_frames._calibration.weighted import WeightedStrategy
from cp_frames._core.arrays import Floats
from cp_frames._core.order_statistics import BILLION, to_billionths


class TwoTailStrategy(Strategy):
    """A stratum for the misses below and one for those above, each at alpha / 2."""

    name = "class"
    stratum_keys = ("_cp_storage_index",)
    has_class_strata = True

    @override
    def get_stratum_alpha(self, alpha: float) -> float:
        return max(1, to_billionths(alpha) // 2) / BILLION

    @override
    def get_null_distribution(self, level: Level, design_effects: Floats) -> tuple[Floats, Floats]:
        """Both tails get that of the mass between their two order statistics."""
        mean, spread = super().get_null_distribution(level, design_effects)
        if not self.has_row_thresholds:
            between = mean.reshape(-1, 2).sum(axis=1).repeat(2) - 1
            mean = np.where(spread > 0, np.maximum(between, spread), mean)
        return mean, spread.reshape(-1, 2).max(axis=1).repeat(2)


class WeightedTwoTailStrategy(TwoTailStrategy, WeightedStrategy):
    pass


def select_strategy(has_two_thresholds: bool, weight: str | None) -> Strategy:
    if has_two_thresholds:
        return TwoTailStrategy() if weight is None else WeightedTwoTailStrategy()
    return Strategy() if weight is None else WeightedStrategy()
