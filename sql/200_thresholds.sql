-- The threshold of each stratum: a group, or a class within a group.
--
-- Both strategies read the scored rows of _cp_build_calibration and return `block`, `key`, `class_index`
-- (0 where classes are pooled), `level`, the parameters, and the stratum's columns of the calibration table.

-- Each of `tail_count` thresholds accepts an equal fraction of alpha.
CREATE OR REPLACE MACRO _cp_get_stratum_alpha(alpha, tail_count) AS
    if(tail_count = 1, alpha, greatest(1, _cp_to_billionths(alpha) // tail_count) / 1e9);

-- Rejects too many groups before they are multiplied by classes and alphas.
CREATE OR REPLACE MACRO _cp_validate_stratum_count(samples, group_by, strata_per_group, is_rolling := false) AS TABLE
FROM query_table(samples)
WHERE (SELECT bool_and(is_valid) FROM (
    SELECT _cp_raise_if_error(_cp_find_size_error(
        group_by, if(is_rolling, 0, sum(row_count) // count(DISTINCT row(tuned_for))), count(DISTINCT key),
        count(DISTINCT key) * strata_per_group
    )) AS is_valid
    FROM query_table(samples) GROUP BY block
));

-- With groups, further rows marked `pooled` hold the thresholds over all groups.
CREATE OR REPLACE MACRO _cp_compute_split_thresholds(
    scored, class_count, group_by, by_class, alpha, is_calibrated, delta, tail_count, is_rolling
) AS TABLE
WITH __cp_samples AS (
    SELECT false AS pooled, __cp_block AS block, __cp_key AS key, if(by_class, __cp_class_index, 0) AS class_index,
        __cp_alpha AS tuned_for, __cp_penalty AS penalty, __cp_k_reg AS k_reg, count(*) AS row_count,
        coalesce(list(__cp_score) FILTER (__cp_score IS NOT NULL), []) AS scores
    FROM query_table(scored)
    GROUP BY ALL
), __cp_with_pooled AS (
    FROM _cp_validate_stratum_count(
        '__cp_samples', group_by, len(_cp_to_text_list(alpha)) * if(by_class, class_count, 1), is_rolling := is_rolling
    )
    UNION ALL BY NAME
    SELECT true AS pooled, block, class_index, tuned_for, penalty, k_reg, flatten(list(scores)) AS scores
    FROM __cp_samples GROUP BY ALL
), __cp_levels AS (
    -- One sort serves many alphas; for a single one, selection is faster.
    SELECT * REPLACE (if(len(_cp_to_text_list(alpha)) > 1, list_sort(scores, 'ASC', 'NULLS LAST'), scores) AS scores),
        if(tuned_for IS NULL, _cp_parse_alphas(alpha), [tuned_for]) AS levels
    FROM query_table(if(len(_cp_to_text_list(group_by)) > 0, '__cp_with_pooled', '__cp_samples'))
), __cp_counted AS (
    SELECT *, len(scores) AS n_cal, unnest(levels) AS level FROM __cp_levels
), __cp_plain_ranks AS (
    SELECT *, _cp_compute_conformal_rank(n_cal, _cp_get_stratum_alpha(level, tail_count)) AS k FROM __cp_counted
), __cp_confident_ranks AS (
    SELECT *, _cp_compute_confident_rank(n_cal, _cp_get_stratum_alpha(level, tail_count), _cp_parse_number(delta)) AS k FROM __cp_counted
)
SELECT pooled, block, key, class_index, level, penalty, k_reg, n_cal,
    CASE
        WHEN NOT is_calibrated THEN _cp_get_target(level)
        WHEN len(_cp_to_text_list(alpha)) > 1 THEN coalesce(scores[k], 'infinity'::DOUBLE)
        ELSE _cp_select_order_statistic(scores, k)
    END AS threshold,
    CASE WHEN is_calibrated THEN k END AS cp_rank,
    NULL::DOUBLE AS cp_n_effective, NULL::STRUCT(max_units BIGINT, threshold DOUBLE)[] AS cp_steps,
    NULL::DOUBLE AS weight_max
FROM query_table(if(delta IS NULL, '__cp_plain_ranks', '__cp_confident_ranks'));

-- Weights become integers, so that their sums do not depend on the order of the rows.
CREATE OR REPLACE MACRO _cp_to_weight_units(weight, max_weight) AS
    least(floor(weight / max_weight * 4294967296 + 0.5), 4611686018427387904::DOUBLE)::BIGINT;

-- Weighted thresholds (Tibshirani et al. 2019). The new row's own weight counts, so a group's
-- threshold is a step function of that weight. `threshold` is its value at the mean weight.
CREATE OR REPLACE MACRO _cp_compute_weighted_thresholds(scored, group_by, alpha, weight, tail_count) AS TABLE
WITH __cp_units AS (
    SELECT *, CASE WHEN __cp_score IS NOT NULL THEN _cp_to_weight_units(__cp_weight, weight_max) END::HUGEINT AS units,
        if(tail_count = 1, 0, __cp_class_index) AS __cp_tail
    FROM query_table(scored), (
        SELECT max(__cp_weight) AS weight_max FROM query_table(scored)
        HAVING _cp_raise_if_error(CASE WHEN weight_max = 0 THEN
            concat('Weight column ''', weight, ''' is 0 in every row. Correct it. [all_weights_zero]')
        END)
    )
), __cp_totals AS (
    SELECT __cp_block AS block, __cp_key AS key, __cp_alpha AS tuned_for, __cp_penalty AS penalty, __cp_k_reg AS k_reg,
        __cp_tail AS class_index, weight_max,
        count(*) AS row_count, count(units) AS n_cal, sum(units) AS total, sum(units * units) AS squares
    FROM __cp_units GROUP BY ALL
), __cp_levels AS (
    SELECT *, unnest(if(tuned_for IS NULL, _cp_parse_alphas(alpha), [tuned_for])) AS level
    FROM _cp_validate_stratum_count('__cp_totals', group_by, len(_cp_to_text_list(alpha)))
), __cp_cumulative_weights AS (
    SELECT __cp_block, __cp_key, __cp_tail, __cp_alpha, __cp_score,
        sum(sum(units)) OVER (PARTITION BY __cp_block, __cp_key, __cp_tail, __cp_alpha ORDER BY __cp_score ASC NULLS LAST)
            AS cumulative_units
    FROM __cp_units WHERE units IS NOT NULL GROUP BY __cp_block, __cp_key, __cp_tail, __cp_alpha, __cp_score
), __cp_steps AS (
    SELECT *, least(
        cumulative_units * 1000000000 // (1000000000 - _cp_to_billionths(_cp_get_stratum_alpha(level, tail_count))) - total,
        1::HUGEINT << 62
    ) AS max_units, total > 0 AND max_units >= 0 AS is_step
    FROM __cp_levels LEFT JOIN __cp_cumulative_weights
        ON key IS NOT DISTINCT FROM __cp_key AND tuned_for IS NOT DISTINCT FROM __cp_alpha
            AND block = __cp_block AND class_index = __cp_tail
)
SELECT false AS pooled, block, key, class_index, level, penalty, k_reg, n_cal,
    coalesce(min(__cp_score) FILTER (is_step AND max_units >= total // n_cal), 'infinity'::DOUBLE) AS threshold,
    NULL::BIGINT AS cp_rank,
    CASE WHEN total > 0 THEN total::DOUBLE * total::DOUBLE / squares::DOUBLE ELSE 0 END AS cp_n_effective,
    coalesce(list(
        {max_units: try_cast(max_units AS BIGINT), threshold: __cp_score} ORDER BY __cp_score ASC NULLS LAST
    ) FILTER (is_step), []) AS cp_steps,
    weight_max
FROM __cp_steps
GROUP BY block, key, class_index, level, penalty, k_reg, n_cal, total, squares, weight_max;
