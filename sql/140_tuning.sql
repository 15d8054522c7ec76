-- Tuning of penalty and k_reg on rows that are excluded from the thresholds.

CREATE OR REPLACE MACRO _cp_is_tuning_row(split) AS split < 0.2::DOUBLE;

-- For each alpha, the penalty with the smallest sets; ties go to the smallest penalty. `labelled`
-- has __cp_features, __cp_split, and __cp_p in the tuning rows. Set sizes need every label's score, so
-- they are compared on about 1,000 tuning rows.
CREATE OR REPLACE MACRO _cp_tune_parameters(labelled, class_count, alpha, method, penalty, k_reg) AS TABLE
WITH __cp_tuning AS (
    SELECT coalesce(list(__cp_features) FILTER (_cp_is_tuning_row(__cp_split)), []) AS features, count(*) AS row_count
    FROM query_table(labelled)
), __cp_tuning_levels AS (
    SELECT level, _cp_compute_conformal_rank(len(features), level) AS k, features,
        CASE WHEN _cp_has_trait(method, 'k_reg') THEN coalesce(
        k_reg::BIGINT, least(_cp_select_order_statistic([_features.rank::DOUBLE FOR _features IN features], k),
            coalesce(class_count, 1))::BIGINT
    ) END AS free_ranks
    FROM __cp_tuning, (SELECT unnest(_cp_parse_alphas(alpha)) AS level)
), __cp_trials AS (
    SELECT level, free_ranks, candidate,
        _cp_select_order_statistic([_cp_compute_label_score(_features, method, candidate, free_ranks)
            FOR _features IN features], k) AS threshold
    FROM __cp_tuning_levels,
        (SELECT unnest(if(penalty IS NULL, _cp_list_penalty_candidates(method), [_cp_parse_number(penalty)])) AS candidate)
), __cp_size_sample AS (
    SELECT list_sort(__cp_p, 'DESC', 'NULLS LAST') AS descending FROM query_table(labelled)
    WHERE _cp_is_tuning_row(__cp_split) AND __cp_split * (SELECT row_count FROM __cp_tuning) < 1000
), __cp_sizes AS (
    SELECT level, candidate, sum(invoke(
        lambda _min_probability: len(list_filter(descending, lambda _probability: _probability >= _min_probability)),
        _cp_find_min_included_probability(descending, method, 0, candidate, free_ranks, threshold)
    )) AS size
    FROM __cp_size_sample, __cp_trials
    GROUP BY level, candidate
)
SELECT level AS __cp_alpha, first(candidate ORDER BY size ASC NULLS LAST, candidate ASC NULLS LAST) AS __cp_penalty,
    free_ranks AS __cp_k_reg
FROM __cp_trials LEFT JOIN __cp_sizes USING (level, candidate)
GROUP BY level, free_ranks;

-- The score of every row under each set of parameters: one set for each __cp_alpha if they are tuned,
-- else one with a NULL __cp_alpha. Tuning rows get a NULL score.
CREATE OR REPLACE MACRO _cp_score_calibration_rows(
    labelled, group_by, alpha, method, penalty, k_reg, unit, "time" := NULL, label_time := NULL
) AS TABLE
WITH __cp_projected AS (
    SELECT struct_pack(*COLUMNS(_cp_add_placeholder_column(group_by))) AS __cp_key, __cp_class_index, __cp_weight,
        __cp_features,
        __cp_split, CASE WHEN _cp_is_tuning_row(__cp_split) THEN __cp_p END AS __cp_p,
            len(__cp_unit_vector) AS __cp_class_count,
        __cp_position = 1 AS __cp_is_first_class, __cp_unit, __cp_features.max_probability AS __cp_drift_value,
        __cp_time, __cp_label_time
    FROM (
        SELECT *, COLUMNS(_cp_get_column_or_placeholder(unit)) AS __cp_unit,
            COLUMNS(_cp_get_column_or_placeholder("time")) AS __cp_time,
            COLUMNS(_cp_get_column_or_placeholder(label_time)) AS __cp_label_time
        FROM query_table(labelled)
    )
    WHERE CASE WHEN unit IS NULL OR __cp_unit IS NOT NULL THEN true ELSE _cp_raise_if_error(concat(
        'The unit column ''', unit, ''' holds null, but each row needs a unit. Fill in or filter out those rows. [invalid_auxiliary_value]'
    )) END
), __cp_as_given AS (
    SELECT *, NULL::DOUBLE AS __cp_alpha, _cp_parse_number(penalty) AS __cp_penalty, k_reg::BIGINT AS __cp_k_reg
    FROM __cp_projected
), __cp_as_tuned AS (
    FROM __cp_projected,
        _cp_tune_parameters('__cp_projected', (SELECT any_value(__cp_class_count) FROM __cp_projected), alpha, method,
            penalty, k_reg)
)
SELECT __cp_key, __cp_class_index, __cp_weight, __cp_alpha, __cp_penalty, __cp_k_reg, CASE
    WHEN NOT _cp_is_tuning_row(__cp_split) THEN _cp_compute_label_score(__cp_features, method, __cp_penalty, __cp_k_reg)
END AS __cp_score, __cp_features.probability AS __cp_label_probability, __cp_is_first_class, __cp_unit,
    __cp_drift_value, __cp_time, __cp_label_time
FROM query_table(if(_cp_is_tuned(method, penalty, k_reg), '__cp_as_tuned', '__cp_as_given'));
