-- The true label's score for each row.

CREATE OR REPLACE MACRO cp_scores(
    source, label, probs, classes := NULL, prefix := '', alpha := 0.1, method := 'lac', u := NULL,
    id := NULL, seed := 0, penalty := NULL, k_reg := NULL, ties := 'keep', name := 'score', transform := NULL
) AS TABLE
WITH __cp_source AS NOT MATERIALIZED (
    FROM query_table(_cp_get_validated_value(coalesce(
        _cp_find_scoring_error(label, probs, classes, prefix, alpha, method, u, id, seed, penalty, k_reg, ties),
        _cp_find_output_name_error(name),
        _cp_find_overwrite_error([name], _cp_list_input_columns(probs, label, u, id, NULL)),
        CASE WHEN len(_cp_to_text_list(alpha)) > 1 THEN
            'cp_scores takes one alpha, for which it tunes. Call it once for each. [multiple_alphas]'
        END
    ), source))
), __cp_metadata AS (
    FROM _cp_describe_labelled_table('__cp_source', label, probs, classes, prefix, transform)
), __cp_rows AS NOT MATERIALIZED (
    FROM _cp_add_score_features(
        '__cp_source', '__cp_metadata', label, probs, method, u, id, NULL, seed, ties,
        _cp_is_tuned(method, penalty, k_reg), true
    )
), __cp_with_labels AS (
    SELECT __cp_features, __cp_split, CASE WHEN _cp_is_tuning_row(__cp_split) THEN __cp_p END AS __cp_p
    FROM __cp_rows WHERE __cp_class_index IS NOT NULL
), __cp_as_given AS (
    SELECT *, _cp_parse_number(penalty) AS __cp_penalty, k_reg::BIGINT AS __cp_k_reg FROM __cp_rows
), __cp_parameters AS (
    FROM _cp_tune_parameters('__cp_with_labels', (SELECT len(__cp_unit_vector) FROM __cp_metadata), alpha, method,
        penalty, k_reg)
), __cp_as_tuned AS (
    FROM __cp_rows LEFT JOIN _cp_select_single_row('__cp_parameters') ON true
)
SELECT COLUMNS(lambda _column: _cp_is_passthrough_column(_column, [name])), unnest(_cp_make_named_struct(name, __cp_score))
FROM (
    SELECT *, CASE
        WHEN __cp_class_index IS NOT NULL THEN _cp_compute_label_score(__cp_features, method, __cp_penalty, __cp_k_reg)
    END AS __cp_score
    FROM query_table(if(_cp_is_tuned(method, penalty, k_reg), '__cp_as_tuned', '__cp_as_given'))
);

COMMENT ON MACRO TABLE cp_scores IS
'Adds the column score: the true label''s score in each row, as cp_calibrate computes it. A NULL or NaN label gives a NULL score.';
