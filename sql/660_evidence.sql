-- Sequential tests for a change at an unknown period, valid however often they are read.
--
-- Against a null, an alternative has the running log likelihood ratio L. The evidence that it began in some period
-- s <= t is L[t] - L[s - 1] + log prior[s], where the prior sums to 1. By Ville's inequality, the mean of such
-- ratios ever reaches 1/e with probability at most e.

CREATE OR REPLACE MACRO _cp_scale_odds(probability, factor) AS probability * factor / (1 - probability + probability * factor);

-- The log likelihood of one period's rows.
CREATE OR REPLACE MACRO _cp_compute_binomial_likelihood(hits, others, rate) AS hits * ln(rate) + others * ln(1 - rate);

CREATE OR REPLACE MACRO _cp_compute_log_beta(a, b) AS lgamma(a) + lgamma(b) - lgamma(a + b);

-- The same when the rate is Beta(a, b), where `a` and `b` include the earlier periods' hits and others.
CREATE OR REPLACE MACRO _cp_compute_beta_likelihood(hits, others, a, b) AS
    _cp_compute_log_beta(a + hits, b + others) - _cp_compute_log_beta(a, b);

-- For each row `id` of `periods` and each `test`: the `p_value`, and the period `since` which its best alternative holds.
-- `periods` has the rows of each `series` in the order of `id`, and in `log_ratios` a list of each test's alternatives, with
-- their log likelihood ratios. A new `restart_index` resets the evidence, but not the prior that earlier periods have used.
CREATE OR REPLACE MACRO _cp_compute_evidence(periods) AS TABLE
WITH __cp_increments AS (
    SELECT id, series, restart_index, period, ln(100 / ((99 + period_index::DOUBLE) * (100 + period_index))) AS log_prior, test,
        generate_subscripts(increments, 1) AS alternative, unnest(increments) AS increment
    FROM (
        SELECT *, generate_subscripts(log_ratios, 1) AS test, unnest(log_ratios) AS increments
        FROM (
            SELECT id, series, restart_index, period, log_ratios,
                row_number() OVER (PARTITION BY series ORDER BY id ASC NULLS LAST) AS period_index
            FROM query_table(periods)
        )
    )
), __cp_costs AS (
    SELECT *, sum(increment) OVER elapsed AS log_ratio, log_ratio - increment - log_prior AS cost
    FROM __cp_increments
    WINDOW elapsed AS (PARTITION BY series, restart_index, test, alternative ORDER BY id ASC NULLS LAST ROWS UNBOUNDED PRECEDING)
), __cp_evidence AS (
    SELECT id, test, alternative, log_ratio - min(cost) OVER elapsed AS evidence, arg_min(period, cost) OVER elapsed AS since
    FROM __cp_costs
    WINDOW elapsed AS (PARTITION BY series, restart_index, test, alternative ORDER BY id ASC NULLS LAST ROWS UNBOUNDED PRECEDING)
)
SELECT id, test, exp(-greatest(0, max(evidence) - ln(count(*)))) AS p_value, arg_max(since, (evidence, -alternative)) AS since
FROM __cp_evidence
GROUP BY id, test;
