-- The monitor's three sequential tests, on the counts of each series by period.

-- The log likelihood ratios against `null_likelihood` of the miss rates whose odds are `factors` times those of `rate`.
CREATE OR REPLACE MACRO _cp_compare_with_null(misses, hits, rate, factors, null_likelihood) AS
    [_cp_compute_binomial_likelihood(misses, hits, _cp_scale_odds(rate, _factor)) - null_likelihood FOR _factor IN factors::DOUBLE[]];

-- For each `id` of `series_rows` that `is_tested`: the p-values, the `rejection` and `since`. A test rejects at
-- a p-value of the row's `significance`.
CREATE OR REPLACE MACRO _cp_apply_sequential_tests(series_rows) AS TABLE
WITH __cp_tested AS (
    SELECT id, series, __cp_period AS period, cp_restarted AS restart_index, alpha, significance, cp_mean, cp_spread,
        least(alpha + level_tolerance, 1 - 1e-9) AS tolerated_rate, (n_rows - covered) / coalesce(design_effect, 1) AS misses,
        n_checked / coalesce(design_effect, 1) - misses AS hits,
        cp_valid_from IS DISTINCT FROM lag(cp_valid_from) OVER (PARTITION BY series ORDER BY id ASC NULLS LAST) AS is_recalibrated
    FROM query_table(series_rows)
    WHERE is_tested
), __cp_calibration_runs AS (
    SELECT *, count_if(is_recalibrated) OVER (PARTITION BY series ORDER BY id ASC NULLS LAST) AS calibration_index FROM __cp_tested
), __cp_priors AS (
    -- The null distribution is that of each calibration's first period.
    SELECT *, first_value(cp_mean) OVER elapsed AS mean, first_value(cp_spread) OVER elapsed AS spread,
        sum(misses) OVER elapsed - misses AS earlier_misses, sum(hits) OVER elapsed - hits AS earlier_hits
    FROM __cp_calibration_runs
    WINDOW elapsed AS (PARTITION BY series, calibration_index ORDER BY id ASC NULLS LAST ROWS UNBOUNDED PRECEDING)
), __cp_log_ratios AS MATERIALIZED (
    SELECT id, series, restart_index, period, significance, [
        _cp_compare_with_null(misses, hits, tolerated_rate, [1, 1.5, 4], calibrated_null),
        _cp_compare_with_null(misses, hits, tolerated_rate, [1, 1.5, 4], target_null),
        _cp_compare_with_null(misses, hits, tolerated_rate, [1.2, 1.5, 4], tolerated_null)
    ] AS log_ratios
    FROM (
        SELECT *, CASE
            WHEN spread > 0 THEN _cp_compute_beta_likelihood(
                misses, hits, (1 - mean) * (1 / spread - 1) + earlier_misses, mean * (1 / spread - 1) + earlier_hits)
            ELSE _cp_compute_binomial_likelihood(misses, hits, 1 - mean)
        END AS calibrated_null, _cp_compute_binomial_likelihood(misses, hits, alpha) AS target_null,
            _cp_compute_binomial_likelihood(misses, hits, tolerated_rate) AS tolerated_null
        FROM __cp_priors
    )
)
SELECT id, p_value, shortfall_p_value, CASE
    WHEN p_value <= significance THEN 'broken guarantee' WHEN shortfall_p_value <= significance THEN 'real shortfall'
END AS rejection, CASE
    WHEN p_value <= significance THEN broken_since WHEN shortfall_p_value <= significance THEN shortfall_since
END AS since
FROM (
    SELECT id, max(p_value) FILTER (test < 3) AS p_value, max(p_value) FILTER (test = 3) AS shortfall_p_value,
        max(since) FILTER (test = 2) AS broken_since, max(since) FILTER (test = 3) AS shortfall_since
    FROM _cp_compute_evidence('__cp_log_ratios')
    GROUP BY id
) JOIN __cp_log_ratios USING (id);
