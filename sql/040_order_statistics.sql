-- The conformal rank and its order statistic, which is the threshold.

-- ceil((n + 1)(1 - alpha)); n + 1 denotes an infinite threshold.
CREATE OR REPLACE MACRO _cp_compute_conformal_rank(n, alpha) AS n + 1 - ((n + 1) * _cp_to_billionths(alpha)) // 1000000000;

-- The smallest k with P(Binomial(n, alpha) <= n - k) <= delta, or n + 1 (Vovk 2012). It accumulates the
-- ratios of successive probabilities over the non-negligible counts, since lgamma loses precision at
-- millions of rows. The factor 1 + 1e-9 keeps an exact tie from depending on rounding.
CREATE OR REPLACE MACRO _cp_compute_confident_rank(n, alpha, delta) AS invoke(
    lambda _n, _a, _level: invoke(
        lambda _counts: invoke(
            lambda _ratios: _n + 1 - least(_n, list_reduce(
                _ratios,
                lambda _accumulator, _ratio: {
                    cdf: _accumulator.cdf + _accumulator.pmf, pmf: _accumulator.pmf * _ratio,
                    misses: _accumulator.misses + (_accumulator.cdf + _accumulator.pmf <= _level)::BIGINT
                },
                {
                    cdf: 0::DOUBLE,
                    pmf: 1 / list_reduce(_ratios[:1:-1], lambda _remainder, _ratio: 1 + _ratio * _remainder, 0::DOUBLE),
                    misses: _counts[1]
                }
            ).misses),
            [((_n - _j) * _a) / ((_j + 1) * (1e9 - _a)) FOR _j IN _counts]
        ),
        range(
            greatest(0, _n * _a / 1e9 - 12 * sqrt(_n * _a * (1e9 - _a)) / 1e9 - 25)::BIGINT,
            least(_n, _n * _a / 1e9 + 12 * sqrt(_n * _a * (1e9 - _a)) / 1e9 + 25)::BIGINT + 1
        )
    ),
    n::BIGINT, _cp_to_billionths(alpha)::DOUBLE, delta::DOUBLE * (1 + 1e-9)
);

-- The k-th smallest score, or infinity where there are fewer. DuckDB selects without sorting only
-- at a constant level, so the list is padded until its k-th value is its median.
CREATE OR REPLACE MACRO _cp_select_order_statistic(scores, k) AS list_aggregate(
    list_resize(
        scores, len(scores) + abs(2 * k - 1 - len(scores)),
        if(2 * k > len(scores), 'infinity', '-infinity')::DOUBLE
    ),
    'quantile_disc', 0.5
);

CREATE OR REPLACE MACRO cp_quantile(score, alpha := 0.1, delta := NULL) AS invoke(
    lambda _cp_scores, _cp_alpha, _cp_delta: _cp_get_validated_value(
        coalesce(_cp_find_fraction_error('alpha', _cp_alpha), _cp_find_delta_error(_cp_delta)),
        invoke(lambda _k: _cp_select_order_statistic(_cp_scores, _k), CASE
            WHEN _cp_delta IS NULL THEN _cp_compute_conformal_rank(len(_cp_scores), _cp_alpha)
            ELSE _cp_compute_confident_rank(len(_cp_scores), _cp_alpha, _cp_delta)
        END)
    ),
    coalesce(list(score::DOUBLE) FILTER (score IS NOT NULL), []), alpha::DOUBLE, delta::DOUBLE
);

COMMENT ON MACRO cp_quantile IS
'Aggregate: the conformal threshold, which is the ceil((n + 1)(1 - alpha))-th smallest of n scores, or infinity when n is too small. NULLs do not count.';

-- ln(1 - x), without the digits that the subtraction loses for a small x.
CREATE OR REPLACE MACRO _cp_compute_log_complement(x) AS ln(1 - x) * x / (1 - (1 - x));

CREATE OR REPLACE MACRO _cp_compute_min_row_count(alpha, delta) AS CASE
    WHEN delta IS NULL THEN 999999999 // _cp_to_billionths(alpha)
    ELSE greatest(1, ceil(ln(delta::DOUBLE) / _cp_compute_log_complement(_cp_to_billionths(alpha) / 1e9) - 1e-9))::BIGINT
END;

-- The last size at which plain calibration covers less than `rate` with a probability above
-- `delta`. That risk is P(Binomial(n, rate) >= k), which one more row changes by a single term.
-- Past `max_size` rows, Hoeffding's inequality keeps it below delta.
CREATE OR REPLACE MACRO _cp_find_max_insufficient_size(alpha, delta, rate, max_size) AS (
    SELECT max(__cp_n + 1) FROM (
        SELECT __cp_n, sum(
            CASE WHEN __cp_j <= __cp_n THEN if(__cp_rank_increases, rate - 1, rate) * exp(
                lgamma(__cp_n + 1) - lgamma(__cp_j + 1) - lgamma(__cp_n - __cp_j + 1)
                + __cp_j * ln(rate) + (__cp_n - __cp_j) * ln(1 - rate)
            ) END
        ) OVER (ORDER BY __cp_n ASC NULLS LAST) AS __cp_risk
        FROM (
            SELECT __cp_n, _cp_compute_conformal_rank(__cp_n + 1, alpha) > _cp_compute_conformal_rank(__cp_n, alpha)
                AS __cp_rank_increases,
                _cp_compute_conformal_rank(__cp_n + 1, alpha) - 1 AS __cp_j
            FROM (SELECT unnest(range(max_size::BIGINT)) AS __cp_n)
        )
    )
    WHERE __cp_risk > delta
);

CREATE OR REPLACE MACRO cp_calibration_size(alpha := 0.1, delta := NULL, tolerance := NULL) AS greatest(
    _cp_get_validated_value(
        coalesce(_cp_find_fraction_error('alpha', alpha), _cp_find_delta_error(delta), CASE
            WHEN tolerance IS NOT NULL AND delta IS NULL THEN
                'tolerance needs delta, the accepted risk of a larger shortfall. [tolerance_without_delta]'
            WHEN NOT (tolerance::DOUBLE >= 0.001 AND alpha::DOUBLE + tolerance::DOUBLE < 1) THEN concat(
                'tolerance := ', tolerance, ' must be at least 0.001 and below 1 - alpha. [invalid_size_tolerance]')
        END),
        _cp_compute_min_row_count(alpha, CASE WHEN tolerance IS NULL THEN delta END)
    ),
    1 + _cp_find_max_insufficient_size(
        alpha, delta::DOUBLE, (1 - alpha::DOUBLE - tolerance::DOUBLE),
        CASE WHEN tolerance::DOUBLE >= 0.001 AND alpha::DOUBLE BETWEEN 0 AND 1 - tolerance::DOUBLE - 1e-12
            AND delta::DOUBLE BETWEEN 1e-10 AND 1
        THEN ceil(-ln(delta::DOUBLE) / (2 * tolerance::DOUBLE ** 2) + 2 / tolerance::DOUBLE) END
    )
);

COMMENT ON MACRO cp_calibration_size IS
'The fewest calibration rows that give a group a finite threshold under alpha and delta. With tolerance: enough rows that coverage falls short by more than that with probability at most delta.';
