"""The gate's three rules. Each gives the number of misses that a group may have."""

import math
from dataclasses import dataclass
from numbers import Integral, Real
from typing import Literal

import numpy as np
import polars as pl

from cp_frames._core.arrays import Floats, Integers
from cp_frames._core.options import validate_choice
from cp_frames._core.order_statistics import BILLION, TIE_SLACK, validate_fraction
from cp_frames._gate.distributions import MissDistribution, compute_holm_levels
from cp_frames.errors import InputError, Option

RuleName = Literal["test", "observed", "certified"]

BROKEN = "broken guarantee"
SHORTFALL = "real shortfall"
BELOW = "below the level"
UNCERTIFIED = "not certified"


@dataclass(frozen=True)
class Rule:
    name: RuleName
    tolerance: float
    false_alarm: float
    min_rows: int
    max_mean_size: float | None
    strict: bool
    max_unchecked: float
    max_mean_width: float | None = None
    # Whether `tolerance` is a fraction of alpha.
    is_relative: bool = False

    def get_tolerances(self, alphas: Floats) -> Floats:
        return self.tolerance * (alphas if self.is_relative else np.ones_like(alphas))


def parse_rule(
    rule: RuleName = "test",
    tolerance: float | None = None,
    false_alarm: float = 0.01,
    min_rows: int = 30,
    max_mean_size: float | None = None,
    strict: bool = False,
    max_unchecked: float = 0.5,
    max_mean_width: float | None = None,
) -> Rule:
    validate_choice("rule", rule, ["test", "observed", "certified"])
    validate_choice("strict", strict, [True, False])
    if tolerance is None:
        tolerance = 0.05 if rule == "test" else 0.0
    if not (isinstance(tolerance, Real) and 0 <= float(tolerance) < 1):
        raise InputError(
            "invalid_tolerance",
            t"{Option('tolerance', tolerance)} must lie in [0, 1): write 5 points as 0.05.",
        )
    if not (isinstance(min_rows, Integral) and min_rows >= 1):
        raise InputError(
            "invalid_min_rows", t"{Option('min_rows', min_rows)} must be an integer of at least 1."
        )
    for name, max_size in (("max_mean_size", max_mean_size), ("max_mean_width", max_mean_width)):
        if max_size is not None and not (isinstance(max_size, Real) and 0 < max_size < math.inf):
            raise InputError(
                "invalid_max_size", t"{Option(name, max_size)} must be a finite number above 0."
            )
    if not (isinstance(max_unchecked, Real) and 0 <= float(max_unchecked) <= 1):
        raise InputError(
            "invalid_max_unchecked",
            t"{Option('max_unchecked', max_unchecked)} must be a fraction in [0, 1].",
        )
    false_alarm = validate_fraction("false_alarm", false_alarm)
    return Rule(
        rule, tolerance, false_alarm, min_rows, max_mean_size, strict, max_unchecked, max_mean_width
    )


def count_required_rows(rows: Integers, level: Integers) -> Integers:
    """The fewest covered rows that reach a level, which is given in billionths."""
    quotient, remainder = np.divmod(rows, BILLION)
    return quotient * level - (-remainder * level // BILLION)


def apply_rule(rule: Rule, sums: pl.DataFrame, false_alarm: float) -> pl.DataFrame:
    """Add the p-values, `cp_allowed` misses and `cp_rejection` to sums that have checked rows."""
    row_count, m = sums["n_checked"].to_numpy(), sums["cp_independent_rows"].to_numpy()
    miss_count = (sums["n_rows"] - sums["covered"]).to_numpy()
    missed = miss_count * m // row_count
    target = BILLION - np.floor(sums["alpha"].to_numpy() * BILLION + 0.5).astype(np.int64)
    tolerance = rule.get_tolerances(sums["alpha"].to_numpy())
    level = target - np.floor(tolerance * BILLION + 0.5).astype(np.int64)
    significance, no_spread = false_alarm * TIE_SLACK, np.zeros(len(m))
    allowed_on_target = row_count - count_required_rows(row_count, target)

    def scale_to_rows(independent_misses: Integers) -> Integers:
        scaled = ((independent_misses + 1) * row_count + m - 1) // m - 1
        return np.asarray(np.minimum(row_count, scaled))

    guarantee = MissDistribution(
        m, sums["cp_mean"].to_numpy(), sums["cp_spread"].to_numpy(), missed
    )
    p_value = guarantee.get_tail_probability(missed)
    shortfall_p: Floats | None = None
    reason: str | pl.Expr
    if rule.name == "test":
        # Where the tolerance takes the level to 0, no count is a shortfall.
        shortfall = MissDistribution(m, np.maximum(level, 1) / BILLION, no_spread, missed)
        shortfall_p = np.where(level > 0, shortfall.get_tail_probability(missed), 1.0)
        for_guarantee = scale_to_rows(
            guarantee.find_critical_count(compute_holm_levels(p_value, significance))
        )
        for_level = scale_to_rows(
            shortfall.find_critical_count(compute_holm_levels(shortfall_p, significance))
        )
        allowed = np.minimum(for_guarantee, np.where(level > 0, for_level, row_count))
        allowed = np.maximum(allowed, allowed_on_target)
        is_broken = pl.lit(pl.Series(miss_count > for_guarantee))
        reason = pl.when(is_broken).then(pl.lit(BROKEN)).otherwise(pl.lit(SHORTFALL))
    elif rule.name == "observed":
        allowed, reason = row_count - count_required_rows(row_count, level), pl.lit(BELOW)
    else:
        # The Clopper–Pearson bound reaches the level when so few misses would be rare at it.
        at_level = MissDistribution(m, level / BILLION, no_spread, missed)
        rare = np.full(len(m), 1 - significance / max(1, len(m)))
        allowed = scale_to_rows(at_level.find_critical_count(np.nextafter(rare, 0)) - 1)
        reason = pl.lit(UNCERTIFIED)
    return sums.with_columns(
        p_value=pl.Series(p_value),
        shortfall_p_value=pl.lit(None, pl.Float64)
        if shortfall_p is None
        else pl.Series(shortfall_p),
        cp_allowed=pl.Series(allowed),
        cp_on_target=pl.Series(miss_count <= allowed_on_target),
        cp_rejection=pl.when(pl.lit(pl.Series(miss_count > allowed))).then(reason),
    )
