"""Slow, literal versions of the rolling history and the monitor, sharing no code with cp_frames."""

import math
from dataclasses import dataclass
from fractions import Fraction


@dataclass(frozen=True)
class Observation:
    period: int
    known_from: int
    score: float


def compute_rolling_history(observations, last_period, alpha, window, learning_rate):
    """{period: (n_cal, adapted alpha, threshold)} for the labelled rows of one stratum."""
    history, level = {}, alpha
    for period in range(min(row.known_from for row in observations), last_period + 1):
        rows = [
            row
            for row in observations
            if period - window <= row.period < period and row.known_from <= period
        ]
        misses = [
            row.score > history[row.period][2]
            for row in rows
            if row.known_from == period and row.period in history
        ]
        if misses:
            weight = min(1, len(misses) / (len(rows) / window / 2))
            level += learning_rate * weight * (alpha - sum(misses) / len(misses))
        rank = math.ceil((len(rows) + 1) * (1 - Fraction(f"{level:.9f}")))
        scores = [-math.inf, *sorted(row.score for row in rows), math.inf]
        history[period] = (len(rows), level, scores[min(max(rank, 0), len(rows) + 1)])
    return history


def compute_log_beta(a, b):
    return math.lgamma(a) + math.lgamma(b) - math.lgamma(a + b)


def compute_binomial_likelihood(periods, rate):
    """`periods` has a (misses, covered, (n, k) of the calibration) for each period."""
    return sum(x * math.log(rate) + c * math.log(1 - rate) for x, c, _ in periods)


def compute_calibrated_likelihood(periods):
    """Periods with an equal (n, k) share one calibration."""
    total = 0.0
    for n, k in {calibration for *_, calibration in periods}:
        rows = [period for period in periods if period[2] == (n, k)]
        misses, covered = (sum(row[index] for row in rows) for index in (0, 1))
        total += compute_log_beta(n + 1 - k + misses, k + covered) - compute_log_beta(n + 1 - k, k)
    return total


def compute_evidence(periods, compute_null, rate, factors, first):
    """(log E, index of the change) after `periods`, for a change at index `first` or later."""
    candidates = []
    for factor in factors:
        odds = factor * rate / (1 - rate)
        ratios = [
            compute_binomial_likelihood(periods[:stop], odds / (1 + odds))
            - compute_null(periods[:stop])
            for stop in range(len(periods) + 1)
        ]
        for index in range(first, len(periods)):
            prior = 100 / ((100 + index) * (101 + index))
            candidates.append((ratios[-1] - ratios[index] + math.log(prior / 3), index))
    return max(candidates)


def evaluate_monitor(periods, alpha, tolerance, significance, first=0):
    """(p_value, shortfall_p_value, index of `since` or None) after `periods`."""
    rate = alpha + tolerance

    def evaluate_fixed_null(null_rate, factors):
        return compute_evidence(
            periods, lambda rows: compute_binomial_likelihood(rows, null_rate), rate, factors, first
        )

    below_target, broken_since = evaluate_fixed_null(alpha, (1, 1.5, 4))
    shortfall, short_since = evaluate_fixed_null(rate, (1.2, 1.5, 4))
    unexplained = below_target
    if periods[0][2] is not None:
        unexplained, _ = compute_evidence(
            periods, compute_calibrated_likelihood, rate, (1, 1.5, 4), first
        )
    p_value = min(1, math.exp(-min(unexplained, below_target)))
    shortfall_p_value = min(1, math.exp(-shortfall))
    since = short_since if shortfall_p_value <= significance else None
    return p_value, shortfall_p_value, broken_since if p_value <= significance else since
