"""The bounds of an interval, from Polars expressions or from NumPy arrays alike."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from cp_frames._calibration.split import Strategy
from cp_frames._calibration.table import Level
from cp_frames._calibration.weighted import WeightedStrategy
from cp_frames._core.arrays import Floats, Indices
from cp_frames._regression.inputs import TAILS, validate_new_bound_order

# The scores and the bounds round at most five times, each by 2⁻⁵³ of their terms' magnitude.
_OUTWARD_MARGIN = 2.0**-50
# A stored threshold of -inf times a large scale overflows, and the margin would make that NaN.
_LOWEST_OFFSET = -1e308


class BoundFormula:
    """Uses only operators that expressions and arrays share. `roles` names the model outputs."""

    def __init__(self, level: Level) -> None:
        settings = level.settings
        self.roles = list(settings.inputs)
        self._tails = TAILS if settings.side in (None, "both") else (settings.side,)
        self._limits = {"lower": settings.lower_limit, "upper": settings.upper_limit}

    def compute_bound(self, tail: str, values: Mapping[str, Any], threshold: Any) -> Any:
        """One bound, rounded outward so that it admits every score up to `threshold`.

        The open side of a one-sided interval is a float.
        """
        limit, is_lower = self._limits[tail], tail == "lower"
        if tail not in self._tails:
            return (-math.inf if is_lower else math.inf) if limit is None else limit
        anchor, offset = values[tail if tail in values else "prediction"], threshold
        if "scale" in values:
            offset = (threshold * values["scale"]).clip(_LOWEST_OFFSET)
        margin = (abs(anchor) + abs(offset)) * _OUTWARD_MARGIN
        bound = anchor - offset - margin if is_lower else anchor + offset + margin
        if limit is None:
            return bound
        return bound.clip(limit) if is_lower else bound.clip(None, limit)


class IntervalKernel(BoundFormula):
    """One alpha of a calibration, applied in NumPy alone."""

    def __init__(self, level: Level, unseen: str) -> None:
        super().__init__(level)
        strategy = Strategy() if level.settings.weight is None else WeightedStrategy()
        self._find_thresholds = strategy.create_lookup(level, unseen, 0.0)

    def compute_bounds(
        self, values: Mapping[str, Floats], indices: Indices | None, weights: Floats | None
    ) -> tuple[Any, Any]:
        """`indices` are those of `SegmentMatcher`."""
        if "lower" in values and "upper" in values:
            is_crossed = values["lower"] > values["upper"]
            validate_new_bound_order(*TAILS, int(np.count_nonzero(is_crossed)), len(is_crossed))
        thresholds = self._find_thresholds(indices, weights)
        with np.errstate(over="ignore"):
            return (
                self.compute_bound("lower", values, thresholds[:, 0]),
                self.compute_bound("upper", values, thresholds[:, -1]),
            )
