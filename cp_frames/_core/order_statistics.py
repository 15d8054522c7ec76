"""Which order statistic is the threshold, in exact integer arithmetic."""

import math
from numbers import Real

import numpy as np
import polars as pl

from cp_frames._core.arrays import Integers
from cp_frames.errors import InputError, Option

BILLION = 10**9
# A probability that equals its bound in exact arithmetic must not depend on rounding.
TIE_SLACK = 1 + 1e-9


def to_billionths(fraction: float) -> int:
    return math.floor(fraction * BILLION + 0.5)


def get_coverage_target(alpha: float) -> float:
    """1 − alpha, without the rounding error of the subtraction."""
    return (BILLION - to_billionths(alpha)) / BILLION


def validate_fraction(name: str, value: object) -> float:
    """`value` as a float strictly between 0 and 1."""
    if (
        isinstance(value, Real)
        and 0 < float(value) < 1
        and 0 < to_billionths(float(value)) < BILLION
    ):
        return float(value)
    raise InputError(
        "invalid_fraction",
        t"{Option(name, value)} must lie strictly between 0 and 1, at least 1e-9 from either. It "
        t"is a fraction of errors: write 10% as 0.1.",
    )


def compute_split_rank[Count: (int, Integers, pl.Expr)](n: Count, alpha: float) -> Count:
    """ceil((n + 1)(1 − alpha)), which floating point gets wrong for some n."""
    return n + 1 - (n + 1) * to_billionths(alpha) // BILLION


def compute_threshold_ranks(counts: Integers, alpha: float, delta: float | None) -> Integers:
    """The rank of the threshold among each count of scores; n + 1 stands for +inf.

    With `delta`, it is the smallest k with P(Binomial(n, alpha) ≤ n − k) ≤ delta (Vovk 2012).
    """
    if delta is None:
        return compute_split_rank(counts, alpha)
    from scipy.special import betainc

    n, inverse = np.unique(counts, return_inverse=True)
    too_low, enough = np.zeros_like(n), n + 1
    while (is_open := enough - too_low > 1).any():
        k = (too_low + enough + 1) // 2
        risk = betainc(k, n + 1 - k, get_coverage_target(alpha))
        safe = risk <= delta * TIE_SLACK
        enough = np.where(is_open & safe, k, enough)
        too_low = np.where(is_open & ~safe, k, too_low)
    return enough[inverse]


def build_rank_expression(n: pl.Expr, alpha: float, delta: float | None = None) -> pl.Expr:
    """`compute_threshold_ranks` as an expression."""
    n = n.cast(pl.Int64)
    if delta is None:
        return compute_split_rank(n, alpha)
    return n.map_batches(
        lambda counts: pl.Series(compute_threshold_ranks(counts.to_numpy(), alpha, delta)),
        pl.Int64,
        is_elementwise=True,
    )


def quantile(scores: str | pl.Expr, alpha: float, *, delta: float | None = None) -> pl.Expr:
    """The conformal quantile: the k-th smallest of n scores, k = ceil((n + 1)(1 − alpha)).

    It is +inf where k > n. Like other aggregates it skips nulls, which do not count in n.

    Args:
        scores: A column name or an expression.
        alpha: The accepted fraction of misses.
        delta: Choose k so that coverage reaches 1 − alpha with probability 1 − delta.

    Returns:
        An aggregate expression of type Float64.

    Raises:
        InputError: `alpha` or `delta` is not strictly between 0 and 1.

    >>> pl.select(quantile(pl.int_range(1, 150), 0.18)).item()
    123.0
    """
    alpha = validate_fraction("alpha", alpha)
    delta = None if delta is None else validate_fraction("delta", delta)
    values = (pl.col(scores) if isinstance(scores, str) else scores).cast(pl.Float64)
    n = values.count().cast(pl.Int64)
    k = build_rank_expression(n, alpha, delta)
    # "nearest" rounds level · (n − 1) inverse to k − 1, so this is a selection, not a sort.
    level = ((k - 1) / (n - 1).clip(1)).clip(0.0, 1.0)
    return pl.when(k <= n).then(values.quantile(level, "nearest")).otherwise(math.inf)


def calibration_size(
    alpha: float = 0.1, *, delta: float | None = None, tolerance: float | None = None
) -> int:
    """How many calibration rows a group or class needs.

    Without `tolerance`, the fewest rows that give a finite threshold under `alpha` and `delta`.
    With it, enough rows that plain calibration falls below 1 − alpha − tolerance with
    probability at most `delta`, at this size and at every larger one.

    Args:
        alpha: The accepted fraction of misses.
        delta: The accepted probability of a shortfall.
        tolerance: The accepted shortfall, at least 0.001.

    Returns:
        The number of rows.

    Raises:
        InputError: An argument is out of range, or `tolerance` is given without `delta`.

    >>> calibration_size(0.1), calibration_size(0.1, delta=0.05)
    (9, 29)
    """
    errors = to_billionths(validate_fraction("alpha", alpha))
    if delta is None:
        if tolerance is not None:
            raise InputError(
                "tolerance_without_delta",
                t"{'tolerance':option} needs {'delta':option}, the accepted risk of a larger "
                t"shortfall.",
            )
        return -(-BILLION // errors) - 1
    delta = validate_fraction("delta", delta)
    if tolerance is None:
        return max(1, math.ceil(math.log(delta) / math.log1p(-errors / BILLION) - 1e-9))
    return _find_size_within_tolerance(alpha, delta, validate_fraction("tolerance", tolerance))


def _find_size_within_tolerance(alpha: float, delta: float, tolerance: float) -> int:
    from scipy.special import betainc

    if tolerance < 0.001 or alpha + tolerance >= 1:
        raise InputError(
            "invalid_size_tolerance",
            t"{Option('tolerance', tolerance)} must be at least 0.001 and below 1 − alpha.",
        )
    # The risk is a sawtooth in n. Past this bound, Hoeffding's inequality keeps it below delta.
    sufficient_size = math.ceil(math.log(1 / delta) / (2 * tolerance**2) + 2 / tolerance)
    n = np.arange(1, sufficient_size + 1)
    k = compute_split_rank(n, alpha)
    risky = n[(k <= n) & (betainc(k, n + 1 - k, 1 - alpha - tolerance) > delta)]
    return max(calibration_size(alpha), int(risky.max(initial=0)) + 1)
