"""Binary search within many sorted runs of one array at once."""

import numpy as np

from cp_frames._core.arrays import Floats, Integers

_BUCKETS_PER_VALUE = 2


def search_runs(values: Floats, offsets: Integers, runs: Integers, keys: Floats) -> Integers:
    """For each key, the index of the first value in its run that is not less than it.

    Run r is the ascending `values[offsets[r]:offsets[r + 1]]`. `runs` broadcasts against `keys`.
    """
    if runs.size == 1:
        start = offsets[runs.item()]
        run = values[start : offsets[runs.item() + 1]]
        return np.asarray(start + run[: run.searchsorted(keys.max(initial=0))].searchsorted(keys))
    runs, keys = np.broadcast_arrays(runs, keys)
    positions, stops = offsets.take(runs).ravel(), offsets[1:].take(runs).ravel()
    pending = np.flatnonzero(positions < stops)
    low, high, pending_keys = positions.take(pending), stops.take(pending), keys.take(pending)
    while len(pending):
        middle = (low + high) >> 1
        is_below = values.take(middle) < pending_keys
        low += (middle + 1 - low) * is_below
        high = middle + (high - middle) * is_below
        positions[pending] = low
        remaining = np.flatnonzero(low < high)
        pending, low, high = (indices.take(remaining) for indices in (pending, low, high))
        pending_keys = pending_keys.take(remaining)
    return positions.reshape(keys.shape)


class BucketedRuns:
    """Splits each run into buckets of equal width, so that most searches end in one step."""

    def __init__(self, values: Floats, runs: Integers, run_count: int) -> None:
        """The finite `values` are sorted by their `runs`, and then by value."""
        self._values, self._minimum = values, values.min()
        self._bucket_count = _BUCKETS_PER_VALUE * len(values) // run_count + 1
        self._scale = self._bucket_count / max(values.max() - self._minimum, 1e-100)
        sizes = np.bincount(self._find_buckets(runs, values), None, run_count * self._bucket_count)
        self._offsets = np.append(0, sizes.cumsum())
        self.run_offsets: Integers = self._offsets[:: self._bucket_count]

    def _find_buckets(self, runs: Integers, values: Floats) -> Integers:
        buckets = (values - self._minimum) * self._scale
        indices = buckets.clip(0, self._bucket_count - 1, out=buckets).astype(np.int64)
        return np.add(indices, runs * self._bucket_count, out=indices)

    def find_positions(self, runs: Integers, keys: Floats) -> Integers:
        """As `search_runs`. `runs` broadcasts to the shape of `keys`."""
        return search_runs(self._values, self._offsets, self._find_buckets(runs, keys), keys)
