"""The thresholds of one stratum over successive windows (Gibbs and Candès 2021)."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache

import numpy as np
from numpy.typing import NDArray

from cp_frames._core.arrays import Floats, Integers
from cp_frames._core.order_statistics import compute_split_rank, compute_threshold_ranks


@dataclass(frozen=True)
class Windows:
    """The rows of one stratum, sorted by period.

    The window of period t is `starts[t]:stops[t]`, less the rows whose label is not known at t.
    `known_from` gives each row's first period with a known label; None means the next one.
    """

    periods: Integers
    known_from: Integers | None
    starts: Integers
    stops: Integers

    @classmethod
    def create(
        cls, periods: Integers, known_from: Integers | None, period_count: int, length: int
    ) -> Windows:
        indices = np.arange(period_count)
        starts, stops = periods.searchsorted([indices - length, indices])
        return cls(periods, known_from, starts, stops)

    def get_first_period(self) -> int:
        """The first period in which a label is known, or the number of periods."""
        known_from = self.periods + 1 if self.known_from is None else self.known_from
        return int(known_from.min(initial=len(self.starts)))

    def iterate_windows(self, first: int) -> Iterator[tuple[int, slice | NDArray[np.intp]]]:
        """Each period from `first` on, with the index of its window's rows."""
        bounds = zip(self.starts[first:].tolist(), self.stops[first:].tolist(), strict=True)
        for period, (start, stop) in enumerate(bounds, first):
            if self.known_from is None:
                yield period, slice(start, stop)
            else:
                yield period, start + np.flatnonzero(self.known_from[start:stop] <= period)

    def find_arrivals(self, period: int) -> slice | NDArray[np.intp]:
        """The rows of the window whose labels are known at `period` for the first time."""
        start, stop = self.starts[period], self.stops[period]
        if self.known_from is None:
            return slice(self.stops[period - 1], stop)
        return np.asarray(start + np.flatnonzero(self.known_from[start:stop] == period))


@dataclass(frozen=True)
class Adaptation:
    """Each period's level is the last one's plus learning_rate · (alpha − new miss rate)."""

    alpha: float
    delta: float | None
    learning_rate: float
    window_length: int

    def fill_thresholds(
        self, scores: Floats, windows: Windows, first: int, results: dict[str, Floats]
    ) -> None:
        """Write each period from `first` on into `results`, which holds the earlier ones.

        `results` has an array over the periods for `threshold`, `n_cal`, `cp_rank` and
        `cp_adapted_alpha`. A threshold of NaN means that the period had none.
        """
        thresholds, levels = results["threshold"], results["cp_adapted_alpha"]
        level = float(levels[first - 1])
        for period, rows in windows.iterate_windows(first):
            window = scores[rows]
            size = len(window)
            if self.learning_rate and size:
                level += self._compute_step(scores, windows, period, thresholds, size)
            rank = _compute_rank(size, level, self.delta)
            if 1 <= rank <= size:
                thresholds[period] = np.partition(window, rank - 1)[rank - 1]
            else:
                thresholds[period] = math.inf if rank else -math.inf
            levels[period], results["n_cal"][period], results["cp_rank"][period] = level, size, rank

    def _compute_step(
        self, scores: Floats, windows: Windows, period: int, thresholds: Floats, size: int
    ) -> float:
        arrivals = windows.find_arrivals(period)
        applied = thresholds[windows.periods[arrivals]]
        count = len(applied) - np.count_nonzero(np.isnan(applied))
        if not count:
            return 0.0
        miss_rate = np.count_nonzero(scores[arrivals] > applied) / count
        # A batch of under half the window's mean size moves the level in proportion to its size.
        weight = min(1.0, 2 * count * self.window_length / size)
        return float(self.learning_rate * weight * (self.alpha - miss_rate))


def _compute_rank(size: int, level: float, delta: float | None) -> int:
    """From 0, which keeps nothing, to size + 1, which keeps everything."""
    if delta is not None:
        return _compute_confident_rank(size, level, delta)
    return compute_split_rank(size, min(1.0, max(0.0, level)))


@lru_cache(maxsize=4096)
def _compute_confident_rank(size: int, alpha: float, delta: float) -> int:
    return int(compute_threshold_ranks(np.array([size]), alpha, delta)[0])
