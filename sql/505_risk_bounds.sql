-- Bounds on a mean loss in [0, 1].

-- x ln(x / y), without the digits that a ratio near 1 loses.
CREATE OR REPLACE MACRO _cp_compute_relative_entropy(x, y) AS CASE
    WHEN x = 0 OR 1 - (y - x) / y = 1 THEN 0e0
    WHEN x / y BETWEEN 0.5 AND 2 THEN x * _cp_compute_log_complement((y - x) / y)
    ELSE x * ln(x / y)
END;

-- The Kullback-Leibler divergence of Bernoulli(rate) from Bernoulli(alpha).
CREATE OR REPLACE MACRO _cp_compute_divergence(rate, alpha) AS
    _cp_compute_relative_entropy(rate, alpha) + _cp_compute_relative_entropy(1 - rate, 1 - alpha);

-- P(Binomial(row_count, alpha) <= error_count), or 1 where the observed risk is above alpha. It is the last term
-- times a nested sum of the ratios of successive terms, which are negligible 9 standard deviations below it.
-- Where Chernoff's bound is below e^-40, and so below any test's level, it is 0.
CREATE OR REPLACE MACRO _cp_compute_risk_p_value(error_count, row_count, alpha) AS CASE
    WHEN error_count > alpha * row_count THEN 1e0
    WHEN row_count * _cp_compute_divergence(error_count::DOUBLE / row_count, alpha) > 40 THEN 0e0
    ELSE exp(
        lgamma(row_count + 1) - lgamma(error_count + 1) - lgamma(row_count - error_count + 1)
        + error_count * ln(alpha) + (row_count - error_count) * _cp_compute_log_complement(alpha)
    ) * list_reduce(
        [
            _count * (1 - alpha) / ((row_count - _count + 1) * alpha)
            FOR _count IN generate_series(greatest(1, error_count - 9 * sqrt(row_count * alpha) - 25)::BIGINT, error_count)
        ],
        lambda _sum, _ratio: 1 + _ratio * _sum, 1e0
    )
END;

-- One row's loss in integer units, so that sums are exact. Every label count up to 16 divides it.
CREATE OR REPLACE MACRO _cp_get_loss_units() AS 720720000::BIGINT;

-- The largest valid sum of the losses of `row_count` rows, in units; negative where even 0 is not valid.
-- Without delta it is that of conformal risk control (Angelopoulos et al. 2022): (sum + 1) / (n + 1) <= alpha.
-- With delta it is the larger of Hoeffding's, found by bisection, and Bentkus's (Bates et al. 2021).
CREATE OR REPLACE MACRO _cp_compute_loss_budget(row_count, alpha, delta) AS CASE
    WHEN delta IS NULL THEN
        ((row_count + 1)::HUGEINT * _cp_to_billionths(alpha) * _cp_get_loss_units() // 1000000000)::BIGINT - _cp_get_loss_units()
    WHEN row_count = 0 THEN -1
    ELSE greatest(
        list_reduce(
            _cp_get_search_strides(row_count * _cp_get_loss_units()),
            lambda _budget, _stride: CASE WHEN exp(-row_count * _cp_compute_divergence(
                least((_budget + _stride)::DOUBLE / _cp_get_loss_units() / row_count, alpha), alpha
            )) <= delta * (1 + 1e-9) THEN _budget + _stride ELSE _budget END,
            -1::BIGINT
        ),
        (row_count - _cp_compute_confident_rank(row_count, alpha, delta / exp(1))) * _cp_get_loss_units()
    )
END;
