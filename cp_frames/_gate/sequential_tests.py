"""The monitor's three sequential tests, on the counts of each series by period."""

from collections.abc import Sequence

import numpy as np
import polars as pl

from cp_frames._core.arrays import Floats, Indices
from cp_frames._core.order_statistics import TIE_SLACK
from cp_frames._gate.evidence import (
    ChangeDetector,
    Flags,
    compute_beta_likelihood,
    compute_binomial_likelihood,
    find_run_starts,
    scale_odds,
)
from cp_frames._gate.rules import BROKEN, SHORTFALL, Rule

# The alternatives multiply the odds of alpha + tolerance by these factors.
_GUARANTEE_FACTORS, _SHORTFALL_FACTORS = (1, 1.5, 4), (1.2, 1.5, 4)
_MAX_RATE = 1 - 1e-9


def flag_changes(rows: pl.DataFrame, column: str) -> Flags:
    """Whether a column differs from the row before. True in the first row."""
    values = pl.col(column)
    is_new = values.ne_missing(values.shift()) | (pl.int_range(pl.len()) == 0)
    return rows.select(is_new).to_series().to_numpy()


def apply_sequential_tests(
    rule: Rule, rows: pl.DataFrame, time: str, significance: pl.Expr
) -> pl.DataFrame:
    """Add the p-values, `cp_rejection` and `since` to the periods that have checked rows.

    `rows` is sorted by `cp_series` and `time`. A test rejects at a p-value of `significance`.
    """
    effect = rows["design_effect"].fill_null(1.0).to_numpy()
    misses = (rows["n_rows"] - rows["covered"]).to_numpy() / effect
    covered = rows["n_checked"].to_numpy() / effect - misses
    alpha = rows["alpha"].to_numpy()
    tolerated = np.minimum(alpha + rule.get_tolerances(alpha), _MAX_RATE)
    is_series_start = flag_changes(rows, "cp_series")
    detector = ChangeDetector(is_series_start, flag_changes(rows, "cp_restarted"))
    alternatives = {
        factor: compute_binomial_likelihood(misses, covered, scale_odds(tolerated, factor))
        for factor in {*_GUARANTEE_FACTORS, *_SHORTFALL_FACTORS}
    }

    def compare_with_null(null: Floats, factors: Sequence[float]) -> tuple[Floats, Indices]:
        return detector.compute_evidence([alternatives[factor] - null for factor in factors])

    starts = find_run_starts(is_series_start | flag_changes(rows, "cp_valid_from"))
    calibrated = _compute_calibrated_likelihood(rows, misses, covered, starts)
    unexplained, _ = compare_with_null(calibrated, _GUARANTEE_FACTORS)
    below_target, broken_since = compare_with_null(
        compute_binomial_likelihood(misses, covered, alpha), _GUARANTEE_FACTORS
    )
    shortfall, short_since = compare_with_null(alternatives[1], _SHORTFALL_FACTORS)
    is_broken = pl.col("p_value") <= significance * TIE_SLACK
    is_short = pl.col("shortfall_p_value") <= significance * TIE_SLACK
    return rows.with_columns(
        p_value=np.exp(-np.minimum(unexplained, below_target).clip(0)),
        shortfall_p_value=np.exp(-shortfall.clip(0)),
    ).with_columns(
        cp_rejection=pl.when(is_broken).then(pl.lit(BROKEN)).when(is_short).then(pl.lit(SHORTFALL)),
        since=pl.when(is_broken)
        .then(rows[time].gather(broken_since))
        .when(is_short)
        .then(rows[time].gather(short_since)),
    )


def _compute_calibrated_likelihood(
    rows: pl.DataFrame, misses: Floats, covered: Floats, starts: Indices
) -> Floats:
    """The log likelihood under the null distribution of each calibration's first period."""
    mean, spread = (rows[name].to_numpy()[starts] for name in ("cp_mean", "cp_spread"))
    size = 1 / np.where(spread > 0, spread, 0.5) - 1
    uncertain = compute_beta_likelihood(misses, covered, (1 - mean) * size, mean * size, starts)
    return np.where(spread > 0, uncertain, compute_binomial_likelihood(misses, covered, 1 - mean))
