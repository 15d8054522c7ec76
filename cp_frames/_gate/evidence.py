"""Sequential tests for a change at an unknown period, valid however often they are read.

Against a null, an alternative has the running log likelihood ratio L. The evidence that it began
in some period τ ≤ t is L[t] − L[τ − 1] + log π[τ], where the prior π sums to 1. By Ville's
inequality, the mean of such ratios ever reaches 1/ε with probability at most ε.
"""

import math
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from cp_frames._core.arrays import Floats, Indices, build_sort_keys

type Flags = NDArray[np.bool_]


def find_run_starts(is_start: Flags) -> Indices:
    """For each row, the index of the latest row up to it where `is_start` is true."""
    return np.maximum.accumulate(np.where(is_start, np.arange(len(is_start)), 0))


def accumulate_runs(values: Floats, starts: Indices) -> Floats:
    """The running sum within each run of `find_run_starts`."""
    sums = values.cumsum()
    return sums - (sums - values)[starts]


def scale_odds(probability: Floats, factor: float) -> Floats:
    return probability * factor / (1 - probability + probability * factor)


def compute_binomial_likelihood(hits: Floats, others: Floats, rate: Floats) -> Floats:
    """The log likelihood of each period's rows."""
    return np.asarray(hits * np.log(rate) + others * np.log1p(-rate))


def compute_beta_likelihood(
    hits: Floats, others: Floats, a: Floats | float, b: Floats | float, starts: Indices
) -> Floats:
    """The same when the rate is Beta(a, b), drawn once for each run."""
    from scipy.special import betaln

    total = betaln(a + accumulate_runs(hits, starts), b + accumulate_runs(others, starts))
    before = np.roll(total, 1)
    is_first = starts == np.arange(len(starts))
    before[is_first] = betaln(*(np.broadcast_to(value, len(starts))[is_first] for value in (a, b)))
    return np.asarray(total - before)


class ChangeDetector:
    """Rows are the periods of several series, one series after another."""

    def __init__(self, is_series_start: Flags, is_restart: Flags) -> None:
        """A restart forgets the evidence, but not the prior that earlier periods have used."""
        period = np.arange(1, len(is_series_start) + 1) - find_run_starts(is_series_start)
        self._log_prior = np.log(100 / ((99.0 + period) * (100.0 + period)))
        self._starts = find_run_starts(is_series_start | is_restart)

    def compute_evidence(self, log_ratios: Sequence[Floats]) -> tuple[Floats, Indices]:
        """log E for each row, and the row where its best alternative began.

        `log_ratios` has each alternative's log likelihood ratio in each period.
        """
        row_count = len(self._starts)
        best, since = np.full(row_count, -np.inf), np.zeros(row_count, np.intp)
        for increments in log_ratios:
            ratio = accumulate_runs(increments, self._starts)
            cost = ratio - increments - self._log_prior
            # A later run has a smaller key, so the minimum starts anew with it.
            lowest = np.minimum.accumulate(build_sort_keys(-self._starts, cost)).imag
            is_better = ratio - lowest > best
            best = np.where(is_better, ratio - lowest, best)
            since = np.where(is_better, find_run_starts(cost == lowest), since)
        return best - math.log(len(log_ratios)), since
