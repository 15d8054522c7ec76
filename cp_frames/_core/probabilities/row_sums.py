"""The tolerance on the sum of a row of probabilities."""

import numpy as np
from numpy.typing import NDArray

_DECIMALS = (2, 3, 4, 5)


def get_sum_tolerance(class_count: int) -> float:
    """The base tolerance. Only rounded rows get more, so that a missing class is detected."""
    return min(0.02, 0.005 * class_count) + 1e-6


def find_invalid_sums(block: NDArray[np.float64], sums: NDArray[np.float64]) -> NDArray[np.float64]:
    """The `sums` outside the tolerance that rounding of their rows cannot explain."""
    class_count, errors = block.shape[1], np.abs(sums - 1)
    invalid = errors > get_sum_tolerance(class_count)
    for decimals in _DECIMALS:
        scale = 10.0**decimals
        max_rounding_error = min(0.5, class_count * 0.5 / scale) + 1e-6
        candidates = np.flatnonzero(invalid & (errors <= max_rounding_error))
        scaled = block[candidates]
        scaled *= scale
        scaled -= np.rint(scaled)
        invalid[candidates] = np.abs(scaled, out=scaled).max(axis=1) > 1e-7 * scale
    return sums[invalid]
