"""P-values for the hypothesis that a mean loss in [0, 1] is above alpha."""

import numpy as np

from cp_frames._core.arrays import Floats, Integers


def compute_binomial_cdf(
    errors: Integers | Floats, rows: Integers, alpha: float | Floats
) -> Floats:
    """P(Binomial(rows, alpha) ≤ errors)."""
    from scipy.special import betainc

    cdf = betainc(np.maximum(rows - errors, 1), errors + 1, 1 - alpha)
    return np.asarray(np.where(errors < rows, cdf, 1.0))


def compute_divergence(risk: Floats, alpha: float | Floats) -> Floats:
    """The Kullback–Leibler divergence of Bernoulli(risk) from Bernoulli(alpha)."""
    from scipy.special import rel_entr

    return np.asarray(rel_entr(risk, alpha) + rel_entr(1 - risk, 1 - alpha))


def compute_hoeffding_bentkus(loss_sum: Floats, rows: Integers, alpha: float | Floats) -> Floats:
    """The p-value for fractional losses (Bates et al. 2021)."""
    hoeffding = np.exp(-rows * compute_divergence(np.minimum(loss_sum / rows, alpha), alpha))
    return np.minimum(hoeffding, np.e * compute_binomial_cdf(np.ceil(loss_sum), rows, alpha))


def compute_upper_bound(
    loss_sum: Floats, rows: Integers, delta: float | None, *, is_binary: bool
) -> Floats:
    """The smallest alpha with a p-value of at most `delta`; without it, the conformal bound."""
    if delta is None:
        return (loss_sum + 1) / (rows + 1)
    compute_p_value = compute_binomial_cdf if is_binary else compute_hoeffding_bentkus
    low, high = np.zeros(len(rows)), np.ones(len(rows))
    for _ in range(40):
        middle = (low + high) / 2
        is_valid = compute_p_value(loss_sum, rows, middle) <= delta
        low, high = np.where(is_valid, low, middle), np.where(is_valid, middle, high)
    return high
