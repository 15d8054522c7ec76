-- Conformal p-values: for each label, the smallest alpha at which it leaves the set.

CREATE OR REPLACE MACRO cp_calibration_scores(
    source, label, probs, classes := NULL, prefix := '', alpha := 0.1, method := 'lac', group_by := NULL,
    per_class := false, u := NULL, id := NULL, seed := 0, penalty := NULL, k_reg := NULL, ties := 'keep',
    allow_worse_than_chance := false, transform := NULL
) AS TABLE
WITH __cp_source AS NOT MATERIALIZED (
    FROM query_table(source)
), __cp_metadata AS (
    FROM _cp_describe_labelled_table('__cp_source', label, probs, classes, prefix, transform)
), __cp_rows AS (
    FROM _cp_add_score_features(
        '__cp_source', '__cp_metadata', label, probs, method, u, id, NULL, seed, ties,
        _cp_is_tuned(method, penalty, k_reg), false
    )
), __cp_scored AS (
    FROM _cp_score_calibration_rows('__cp_rows', group_by, alpha, method, penalty, k_reg, NULL)
), __cp_kept AS (
    SELECT _cp_reorder_fields(__cp_key, _cp_add_placeholder_column(group_by)) AS key,
        if(per_class::BOOLEAN, __cp_class_index, 0) AS class_index,
        __cp_score, __cp_penalty, __cp_k_reg
    FROM query_table(_cp_get_validated_value(coalesce(
        _cp_find_scoring_error(label, probs, classes, prefix, alpha, method, u, id, seed, penalty, k_reg, ties),
        _cp_find_choice_error('per_class', per_class, ['false', 'true']),
        _cp_find_choice_error('allow_worse_than_chance', allow_worse_than_chance, ['true', 'false']),
        _cp_find_label_as_group_error(label, group_by),
        _cp_find_group_name_error(group_by, ['for_class']),
        CASE WHEN NOT _cp_is_calibrated(method) OR len(_cp_to_text_list(alpha)) > 1 THEN
            'p-values need a calibrated method, and at most one alpha to tune for. [unsupported_p_value_options]'
        END
    ), '__cp_scored'))
    WHERE __cp_score IS NOT NULL
        AND (SELECT _cp_raise_if_error(_cp_find_size_error(group_by, count(*), count(DISTINCT __cp_key), 0)) FROM __cp_scored)
), __cp_numbered AS (
    SELECT *, row_number() OVER (ORDER BY key ASC NULLS LAST, class_index ASC NULLS LAST, __cp_score ASC NULLS LAST) AS row_rank
    FROM _cp_validate_not_empty('__cp_kept')
)
SELECT * EXCLUDE (__cp_none) FROM (
    SELECT unnest(key), shared.classes[class_index] AS for_class, __cp_score AS cp_score, 2 AS cp_format,
        CASE WHEN row_rank = 1 THEN struct_update(
            shared, penalty := __cp_penalty, k_reg := __cp_k_reg, table_rows := (SELECT count(*) FROM __cp_kept)
        ) END AS cp_settings
    FROM __cp_numbered AS scored,
        _cp_build_shared_settings(
            '__cp_source', '__cp_metadata', label, probs, prefix, method, group_by, per_class, seed, ties, NULL, NULL, NULL
        ),
        _cp_validate_rows('__cp_scored', '__cp_metadata', alpha, allow_worse_than_chance)
    ORDER BY scored.row_rank ASC NULLS LAST
);

COMMENT ON MACRO TABLE cp_calibration_scores IS
'The sorted scores that cp_calibrate takes its thresholds from, as a table for cp_p_values. [over_limit]';

-- Validates a table of scores and returns one row: its `settings`, and in __cp_stratum_scores the
-- ascending scores of each group, or of each class of each group.
CREATE OR REPLACE MACRO _cp_read_stored_scores(scores, group_by) AS TABLE
WITH __cp_samples AS (
    SELECT __cp_key, _cp_format_canonical_text(for_class) AS class, list_sort(list(cp_score), 'ASC', 'NULLS LAST') AS sorted,
        count(*) AS row_count, count(*) FILTER (NOT isnan(cp_score)) AS score_count, max(cp_format) AS format_version,
        list(cp_settings) FILTER (cp_settings IS NOT NULL) AS stored,
        dense_rank() OVER (ORDER BY __cp_key ASC NULLS LAST) AS group_index
    FROM _cp_read_stored_rows(scores, group_by) GROUP BY __cp_key, for_class
), __cp_summary AS (
    SELECT coalesce(sum(row_count), 0)::BIGINT AS row_count, sum(score_count) AS score_count,
        max(format_version) AS format_version,
        flatten(list(stored)) AS stored, max(group_index) AS group_count, count(*) AS sample_count,
        count(class) AS class_row_count, list_distinct(list(class)) AS stored_classes
    FROM __cp_samples
), __cp_header AS (
    SELECT settings, group_count, [_cp_format_canonical_text(_class) FOR _class IN settings.classes] AS texts,
        if(settings.per_class = 'none', 1, len(texts)) AS strata_per_group
    FROM (SELECT *, stored[1] AS settings FROM __cp_summary), _cp_describe_table(scores)
    WHERE _cp_raise_if_error(coalesce(
        _cp_find_stored_table_error(
            'table of calibration scores', 'cp_calibration_scores',
            ['for_class', 'cp_score', 'cp_format', 'cp_settings'], _cp_lowercase_names(names), types, format_version, row_count,
            settings.table_rows, settings, group_by, false
        ),
        _cp_format_corruption_error('table of calibration scores', CASE
            WHEN len(stored) > 1 THEN 'it has duplicate rows, as when two tables are stacked'
            WHEN score_count < row_count OR class_row_count <> if(strata_per_group = 1, 0, sample_count)
                OR NOT list_has_all(texts, stored_classes) THEN 'a score is missing, or belongs to an unknown class'
        END),
        _cp_find_size_error(group_by, 0, group_count, group_count * strata_per_group)
    ))
), __cp_indexed_samples AS (
    SELECT (group_index - 1) * strata_per_group + coalesce(list_position(texts, class), 1) AS stratum_index, sorted
    FROM __cp_samples, __cp_header
)
SELECT settings, strata_per_group AS __cp_strata_per_group, __cp_stratum_scores, __cp_strides
FROM __cp_header, (
    SELECT list(sorted ORDER BY stratum_index ASC NULLS LAST) AS __cp_stratum_scores,
        _cp_get_search_strides(max(len(sorted))) AS __cp_strides
    FROM (SELECT unnest(range(1, group_count * strata_per_group + 1)) AS stratum_index FROM __cp_header)
        LEFT JOIN __cp_indexed_samples USING (stratum_index)
);

-- (#{greater} + v (#{equal} + 1)) / (n + 1) among the ascending scores `sorted`; v = NULL is unsmoothed.
-- Scores within `slack` of each other count as equal.
CREATE OR REPLACE MACRO _cp_compute_p_value(score, sorted, strides, v, slack) AS invoke(
    lambda _sorted, _n: invoke(
        lambda _at_least: CASE WHEN v IS NULL THEN _at_least ELSE invoke(
            lambda _greater: _greater + v * (_at_least - _greater),
            _n - _cp_search_last_below(_sorted, nextafter(score + slack, 'infinity'), 0, _n, strides)
        ) END / (_n + 1),
        (_n - _cp_search_last_below(_sorted, score - slack, 0, _n, strides) + 1)::DOUBLE
    ),
    sorted, coalesce(len(sorted), 0)
);

CREATE OR REPLACE MACRO cp_p_values(
    source, scores, probs := NULL, classes := NULL, prefix := NULL, group_by := NULL, smoothed := false,
    include_last_label := true, u := NULL, id := NULL, unseen := 'all', name := 'p_values'
) AS TABLE
WITH __cp_source AS NOT MATERIALIZED (
    FROM query_table(source)
), __cp_score_table AS (
    FROM query_table(scores)
), __cp_scores AS (
    FROM _cp_read_stored_scores('__cp_score_table', group_by)
), __cp_metadata AS (
    SELECT * EXCLUDE (settings), settings.method AS __cp_method, settings.ties AS __cp_ties,
        _cp_is_ranked(settings.method) AS __cp_is_ranked,
        settings.penalty AS __cp_penalty, settings.k_reg AS __cp_k_reg,
        _cp_derive_coefficients(settings.seed, 1) AS __cp_for_scores,
        _cp_derive_coefficients(settings.seed, if(include_last_label::VARCHAR = 'randomized', 3, 1)) AS __cp_for_smoothing
    FROM _cp_describe_new_rows('__cp_source', '__cp_scores', probs, classes, prefix)
    WHERE _cp_raise_if_error(coalesce(
        _cp_find_last_label_error(include_last_label, settings.method), _cp_find_overwrite_error([name], [settings.label])
    ))
), __cp_stored AS (
    FROM _cp_read_stored_rows('__cp_score_table', group_by)
), __cp_read AS (
    FROM _cp_add_probabilities('__cp_source', probs, '__cp_metadata')
), __cp_with_groups AS (
    FROM _cp_add_group_index('__cp_read', '__cp_stored', group_by, unseen)
), __cp_clipped AS (
    FROM _cp_clip_rows('__cp_with_groups')
), __cp_drawn AS (
    SELECT *, list_select(__cp_p, __cp_positions) AS __cp_ordered_probabilities,
        CASE WHEN __cp_is_ranked THEN _cp_sort_descending(__cp_p) END AS __cp_descending,
        if(include_last_label::VARCHAR = 'randomized', coalesce(__cp_given_u, _cp_draw_uniform(__cp_for_scores, __cp_id)), 0)
            AS __cp_u,
        if(smoothed::BOOLEAN, coalesce(__cp_given_u, _cp_draw_uniform(__cp_for_smoothing, __cp_id)), NULL) AS __cp_v
    FROM _cp_add_auxiliary_columns('__cp_clipped', u, id, NULL)
    WHERE _cp_validate_probabilities(__cp_p, __cp_is_in_range, __cp_unit_vector, __cp_layout)
), __cp_results AS (
    SELECT *, [
        _cp_compute_p_value(
            _score, __cp_stratum_scores[(__cp_group_index - 1) * __cp_strata_per_group + least(_class_index,
                __cp_strata_per_group)], __cp_strides, __cp_v,
            __cp_slack
        )
        FOR _score, _class_index IN _cp_compute_scores(
            __cp_ordered_probabilities, __cp_descending, __cp_prefix_sums, __cp_method, __cp_is_ranked, __cp_u, __cp_penalty,
            __cp_k_reg, __cp_ties
        )
    ] AS __cp_values, list_aggregate(__cp_values, 'max', 2) AS __cp_top_p_values
    FROM (SELECT *, CASE WHEN __cp_is_ranked THEN _cp_build_prefix_sums(__cp_descending) END AS __cp_prefix_sums FROM __cp_drawn)
)
SELECT COLUMNS(lambda _column: _cp_is_passthrough_column(_column, [name, 'confidence', 'credibility'])),
    unnest(_cp_make_named_struct(name, map(__cp_classes, __cp_values))),
    1 - __cp_top_p_values[2] AS confidence, __cp_top_p_values[1] AS credibility
FROM query_table(_cp_get_validated_value(coalesce(
    _cp_find_probs_error(probs, classes, prefix),
    _cp_find_choice_error('smoothed', smoothed, ['true', 'false']),
    _cp_find_choice_error('include_last_label', include_last_label, ['true', 'false', 'randomized']),
    _cp_find_choice_error('unseen', unseen, ['all', 'error']),
    _cp_find_output_name_error(name),
    CASE
        WHEN include_last_label::VARCHAR = 'false' THEN
            'include_last_label := false gives no valid p-values. Use ''randomized''. [invalid_last_label_for_p_values]'
        WHEN lower(name) IN ('confidence', 'credibility') THEN
            concat('name := ''', name, ''' is the name of another output column. Choose another. [output_name_conflict]')
    END,
    _cp_find_draws_error(
        smoothed::VARCHAR = 'true' OR include_last_label::VARCHAR = 'randomized',
        'smoothed := true or include_last_label := ''randomized''', u, id
    ),
    _cp_find_overwrite_error([name, 'confidence', 'credibility'], _cp_list_input_columns(probs, group_by, u, id, NULL))
), '__cp_results'));

COMMENT ON MACRO TABLE cp_p_values IS
'Adds the map p_values, from each class to its conformal p-value, and the row''s confidence and credibility. scores is the table that cp_calibration_scores made.';
