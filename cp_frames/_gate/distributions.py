"""The distribution of the number of misses, for many groups at once, and Holm's correction."""

import numpy as np
import polars as pl

from cp_frames._core.arrays import Floats, Integers

_BLOCK_VALUES = 100_000


class MissDistribution:
    """Misses among `rows` rows whose true coverage is Beta with this `mean` and `spread`.

    `spread` is 1/(a + b + 1), so 0 gives the binomial. Probabilities come from the ratios of
    neighbouring terms, over a window that leaves out less than 1e-15 of the mass that is asked
    about. That takes no special function, so SQL can do the same.
    """

    def __init__(self, rows: Integers, mean: Floats, spread: Floats, observed: Integers) -> None:
        distributions = pl.DataFrame(
            {"m": rows, "mean": mean, "spread": spread, "observed": observed}
        )
        distinct = (
            distributions.with_row_index()
            .group_by("m", "mean", "spread")
            .agg("index", pl.col("observed").max())
        )
        m, mean, spread, max_observed = (
            distinct[name].to_numpy() for name in distributions.columns
        )
        self._distribution_index = np.empty(len(rows), np.intp)
        self._distribution_index[distinct["index"].explode()] = np.repeat(
            np.arange(len(m)), distinct["index"].list.len()
        )
        step = spread / (1 - spread)  # 1/(a + b)
        centre, deviation = m * (1 - mean), np.sqrt(m * mean * (1 - mean) * (1 + (m - 1) * spread))
        # Few calibration misses, b, give a long tail.
        extent = deviation * (9 + 25 * np.sqrt(step / (1 - mean))) + 25
        self._first = np.maximum(0, np.floor(centre - 9 * deviation - 25)).astype(np.int64)
        last = np.minimum(m, np.ceil(np.maximum(centre, max_observed) + extent)).astype(np.int64)
        self._width = last - self._first + 1
        self._start = np.empty(len(m), np.int64)
        tails, filled = [np.empty(0)], 0
        for block_indices in _group_by_width(self._width):
            tail = self._compute_tails(block_indices, m, mean, step)
            self._start[block_indices] = filled + np.arange(len(tail)) * tail.shape[1]
            tails.append(tail.ravel())
            filled += tail.size
        self._tail = np.concatenate(tails)

    def _compute_tails(
        self, distributions: Integers, m: Integers, mean: Floats, step: Floats
    ) -> Floats:
        """P(misses ≥ j) for each j of each window, and 0 past its end."""
        m, width = m[distributions, None], self._width[distributions, None]
        mean, step = mean[distributions, None], step[distributions, None]
        index = np.arange(width.max() - 1)
        j = np.minimum(self._first[distributions, None] + index, m - 1).astype(np.float64)
        ratio = (m - j) * (1 - mean + j * step) / ((j + 1) * (mean + (m - j - 1) * step))
        logs = np.zeros((len(distributions), len(index) + 1))
        np.cumsum(np.where(index < width - 1, np.log(ratio), -np.inf), axis=1, out=logs[:, 1:])
        mass = np.exp(logs - logs.max(axis=1, keepdims=True))
        tail = mass[:, ::-1].cumsum(axis=1)[:, ::-1]
        return np.asarray(tail / tail[:, :1])

    def get_tail_probability(self, misses: Integers) -> Floats:
        """P(at least this many misses)."""
        index, width = (
            misses - self._first[self._distribution_index],
            self._width[self._distribution_index],
        )
        inside = self._tail[self._start[self._distribution_index] + np.clip(index, 0, width - 1)]
        return np.asarray(np.where(index < width, inside, 0.0))

    def find_critical_count(self, level: Floats) -> Integers:
        """The largest count j with P(misses ≥ j) > level, for levels below 1."""
        above: Integers = self._first[self._distribution_index]
        beyond = above + self._width[self._distribution_index]
        while (beyond - above > 1).any():
            middle = (above + beyond) // 2
            is_above = self.get_tail_probability(middle) > level
            above, beyond = np.where(is_above, middle, above), np.where(is_above, beyond, middle)
        return above


def _group_by_width(width: Integers) -> list[Integers]:
    """Indices, in blocks that waste at most half of their padded size."""
    octave = np.log2(width).astype(np.int64)
    blocks = []
    for power in np.unique(octave).tolist():
        distributions = np.flatnonzero(octave == power)
        size = max(1, _BLOCK_VALUES >> power)
        blocks += np.split(distributions, range(size, len(distributions), size))
    return blocks


def compute_holm_levels(p: Floats, false_alarm: float) -> Floats:
    """For each test, the largest p-value that Holm's procedure rejects, given the other tests."""
    count = len(p)
    order = np.argsort(p, kind="stable")
    index, ascending = np.arange(count), p[order]
    rejected = np.logical_and.accumulate(ascending <= false_alarm / (count - index))
    # Without a rejected test, those after it move up one rank, and face a stricter level.
    stops = np.where(ascending > false_alarm / (count - index + 1), index, count)
    next_stop = np.append(np.minimum.accumulate(stops[::-1])[::-1][1:], count)[:count]
    others_rejected = np.where(rejected, next_stop - 1, rejected.sum())
    levels = np.empty(count)
    levels[order] = false_alarm / (count - others_rejected)
    return levels
