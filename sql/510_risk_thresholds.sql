-- The threshold of each group and alpha that controls a risk.
--
-- These macros read the rows of _cp_score_decision_rows, and return key, level, n_cal, threshold, cp_rank and
-- cp_rows_needed. The threshold is infinity where none is valid.

-- The number of candidate thresholds among `row_count` rows.
CREATE OR REPLACE MACRO _cp_get_grid_size(row_count) AS ceil(sqrt(16 * row_count))::BIGINT;

-- The candidates that a sequence of tests starts from, which end with the last candidate. The first has enough
-- rows to be valid without errors as one of 10 starts, and each next one is a quarter further.
CREATE OR REPLACE MACRO _cp_list_test_starts(alpha, delta, grid_size) AS list_filter(
    list_reduce(
        [[_step] FOR _step IN range(64)], lambda _starts, _step: _starts || [(5 * _starts[-1] + 3) // 4],
        [_cp_get_grid_size(_cp_compute_min_row_count(alpha, greatest(delta / 10, 1e-9)))]
    ),
    lambda _start: _start < grid_size
) || [grid_size];

-- The number of items of an ascending list that reach `value`.
CREATE OR REPLACE MACRO _cp_count_at_least(items, value, strides) AS
    len(items) - _cp_search_last_below(items, value, 0, len(items), strides);

-- Learn then Test (Angelopoulos et al. 2021), for a risk among the decided rows. Candidate j is the score of
-- rank ceil(j^2 / 16) from the top. From each start, candidates are valid until the first p-value above the level,
-- which is delta times the fraction of the starts that the sequence has reached. The last valid one is the threshold.
CREATE OR REPLACE MACRO _cp_compute_tested_thresholds(scored, group_by, alpha, delta) AS TABLE
WITH __cp_samples AS (
    SELECT 0 AS block, __cp_key AS key, NULL::DOUBLE AS tuned_for, count(*) AS row_count,
        list_sort(list(__cp_probability), 'ASC', 'NULLS LAST') AS scores,
        list_sort(coalesce(list(__cp_probability) FILTER (__cp_is_error), []), 'ASC', 'NULLS LAST') AS error_scores
    FROM query_table(scored) GROUP BY __cp_key
), __cp_grids AS MATERIALIZED (
    SELECT row_number() OVER () AS group_index, key, row_count, len(error_scores) > 0 AS has_errors, [
        {
            score: _score, decided_count: _cp_count_at_least(scores, _score, strides),
            error_count: _cp_count_at_least(error_scores, _score, strides)
        } FOR _score IN [scores[-least(row_count, (_j * _j + 15) // 16)] FOR _j IN generate_series(1, _cp_get_grid_size(row_count))]
    ] AS grid
    FROM (
        SELECT *, _cp_get_search_strides(row_count) AS strides
        FROM _cp_validate_stratum_count('__cp_samples', group_by, len(_cp_to_text_list(alpha)))
    )
), __cp_levels AS (
    SELECT *, unnest(_cp_parse_alphas(alpha)) AS level FROM __cp_grids
), __cp_candidates AS MATERIALIZED (
    SELECT group_index, level, j, unnest(candidate), len(starts) AS start_count,
        len(list_filter(starts, lambda _start: _start <= j)) AS reached_count
    FROM (
        SELECT group_index, level, starts, unnest(grid) AS candidate, unnest(generate_series(1, len(grid))) AS j
        FROM (SELECT *, _cp_list_test_starts(level, _cp_parse_number(delta), len(grid)) AS starts FROM __cp_levels)
    )
), __cp_p_values AS (
    -- Groups share most pairs of counts.
    SELECT *, _cp_compute_risk_p_value(error_count, decided_count, level) AS p_value
    FROM (SELECT DISTINCT level, error_count, decided_count FROM __cp_candidates)
), __cp_sequences AS (
    SELECT group_index, level, min(j) AS first_j, coalesce(
        min(j) FILTER (p_value > (reached_count - start_index) * (_cp_parse_number(delta) / start_count * (1 + 1e-9))) - 1, max(j)
    ) AS last_j
    FROM (
        SELECT *, unnest(range(reached_count)) AS start_index
        FROM __cp_candidates JOIN __cp_p_values USING (level, error_count, decided_count)
    )
    GROUP BY group_index, level, start_index
), __cp_chosen AS (
    SELECT group_index, level, max(last_j) FILTER (last_j >= first_j) AS chosen_j FROM __cp_sequences GROUP BY ALL
), __cp_evidence AS (
    SELECT group_index, level, max(CASE WHEN error_count::DOUBLE / decided_count * (1 + 1e-9) < level THEN
        decided_count * _cp_compute_divergence(error_count::DOUBLE / decided_count, level)
    END) AS evidence
    FROM __cp_candidates GROUP BY ALL
)
SELECT key, level, row_count AS n_cal,
    coalesce(if(grid[chosen_j].decided_count = row_count, 0, grid[chosen_j].score), 'infinity') AS threshold,
    coalesce(grid[chosen_j].decided_count, 0) AS cp_rank,
    CASE
        WHEN chosen_j IS NOT NULL THEN NULL
        WHEN NOT has_errors THEN greatest(row_count + 1, _cp_compute_min_row_count(level, _cp_parse_number(delta)))
        -- The size at which Chernoff's bound makes the best candidate valid, at its observed risk.
        WHEN evidence > 0 THEN
            greatest(row_count + 1, ceil(least(row_count * (ln(10 / _cp_parse_number(delta)) / evidence), 1e15))::BIGINT)
    END AS cp_rows_needed
FROM __cp_chosen JOIN __cp_evidence USING (group_index, level) JOIN __cp_grids USING (group_index);

-- For a rate within one true class: the k-th largest score of the positives, or the number after the k-th smallest
-- of the negatives. For label lists: the largest score at which the true labels below it fit the loss budget.
CREATE OR REPLACE MACRO _cp_compute_monotone_thresholds(scored, risk, group_by, alpha, delta) AS TABLE
WITH __cp_class_scores AS NOT MATERIALIZED (
    SELECT 0 AS __cp_block, __cp_key, 0 AS __cp_class_index, NULL::DOUBLE AS __cp_alpha, NULL::DOUBLE AS __cp_penalty,
        NULL::BIGINT AS __cp_k_reg, CASE
            WHEN len(__cp_label_probabilities) > 0 THEN 0e0
            WHEN risk = 'false_positive_rate' THEN CASE WHEN __cp_is_error THEN __cp_probability END
            WHEN NOT __cp_is_error THEN -__cp_probability
        END AS __cp_score
    FROM query_table(scored)
), __cp_order_statistics AS (
    FROM _cp_compute_split_thresholds('__cp_class_scores', 1, group_by, false, alpha, true, delta, 1, false) WHERE NOT pooled
), __cp_label_losses AS (
    SELECT __cp_key, label_score,
        sum(sum(loss)) OVER (PARTITION BY __cp_key ORDER BY label_score ASC NULLS LAST) AS cumulative_loss
    FROM (
        SELECT __cp_key, unnest(__cp_label_probabilities) AS label_score,
            (_cp_get_loss_units() - 1) // len(__cp_label_probabilities) + 1 AS loss
        FROM query_table(scored) WHERE len(__cp_label_probabilities) > 0
    )
    GROUP BY __cp_key, label_score
), __cp_budgets AS MATERIALIZED (
    SELECT key, level, _cp_compute_loss_budget(n_cal, level, _cp_parse_number(delta)) AS budget
    FROM __cp_order_statistics SEMI JOIN __cp_label_losses ON key IS NOT DISTINCT FROM __cp_key
), __cp_list_thresholds AS (
    SELECT key AS list_key, level AS list_level,
        coalesce(min(label_score) FILTER (budget >= 0 AND cumulative_loss > budget), 'infinity') AS list_threshold
    FROM __cp_budgets JOIN __cp_label_losses ON key IS NOT DISTINCT FROM __cp_key
    GROUP BY ALL
)
SELECT *, CASE WHEN isinf(threshold) THEN _cp_compute_min_row_count(level, _cp_parse_number(delta)) END AS cp_rows_needed
FROM (
    SELECT key, level, n_cal, cp_rank, coalesce(list_threshold, CASE
        WHEN isinf(threshold) THEN threshold
        WHEN risk = 'false_positive_rate' THEN nextafter(threshold, 2e0)
        ELSE -threshold
    END) AS threshold
    FROM __cp_order_statistics LEFT JOIN __cp_list_thresholds ON key IS NOT DISTINCT FROM list_key AND level = list_level
);
