-- Labelled rows: validation of the options and values, and the true label's score features.

CREATE OR REPLACE MACRO _cp_find_scoring_error(
    label, probs, classes, prefix, alpha, method, u, id, seed, penalty, k_reg, ties
) AS coalesce(
    CASE WHEN typeof(label) <> 'VARCHAR' OR label IS NULL THEN
        'label must name the column of true labels, as in label := ''species''. [not_column_name]'
    END,
    _cp_find_probs_error(probs, classes, prefix),
    _cp_find_method_error(method, penalty, k_reg),
    _cp_find_choice_error('ties', ties, ['keep', 'break']),
    _cp_find_alphas_error(alpha),
    CASE WHEN try_cast(seed AS BIGINT)::VARCHAR IS DISTINCT FROM coalesce(seed::VARCHAR, '') THEN
        concat('seed := ', _cp_quote_value(seed), ' must be a 64-bit integer. [invalid_integer]')
    END,
    _cp_format_ignored_option_error(CASE
        WHEN ties = 'break' AND NOT _cp_has_trait(method, 'equals_rank') THEN 'ties'
        WHEN _cp_is_randomized(method) THEN NULL
        WHEN u IS NOT NULL THEN 'u'
        WHEN id IS NOT NULL THEN 'id'
        WHEN seed::VARCHAR <> '0' THEN 'seed'
    END, method),
    CASE WHEN u IS NOT NULL AND id IS NOT NULL AND NOT _cp_is_tuned(method, penalty, k_reg) THEN
        'id has no effect when u gives the draws. Omit one of them. [id_with_u]'
    END
);

CREATE OR REPLACE MACRO _cp_find_label_as_group_error(label, group_by) AS CASE
    WHEN list_contains(_cp_lowercase_names(_cp_to_text_list(group_by)), lower(label::VARCHAR)) THEN concat(
        'group_by names the label column ''', label::VARCHAR, ''', which new rows cannot be grouped by. ',
        'For a threshold for each class, pass per_class := true. [label_in_groups]')
END;

-- One row that describes a labelled table: the columns of _cp_resolve_classes, and its column names and types.
CREATE OR REPLACE MACRO _cp_describe_labelled_table(source, label, probs, classes, prefix, transform) AS TABLE
WITH __cp_label_scores AS NOT MATERIALIZED (
    -- The filter is constant, so other layouts are not scanned.
    SELECT __cp_entries, __cp_label FROM (
        SELECT COLUMNS(_cp_to_text_list(probs)[:1]) AS __cp_entries, COLUMNS([label]) AS __cp_label FROM query_table(source)
    )
    WHERE classes IS NULL AND _cp_is_struct_list_type(typeof(__cp_entries))
), __cp_observed AS (
    SELECT nullif(list_distinct(__cp_scored_texts || __cp_label_texts), []) AS __cp_texts
    FROM (
        SELECT list(DISTINCT __cp_text) FILTER (__cp_text IS NOT NULL) AS __cp_scored_texts,
            list(DISTINCT _cp_format_canonical_text(__cp_label)) FILTER (NOT _cp_is_null_or_nan(__cp_label)) AS __cp_label_texts
        FROM (
            SELECT __cp_label, unnest(_cp_extract_entry_labels(__cp_entries, _cp_find_score_index(typeof(__cp_entries)))) AS __cp_text
            FROM __cp_label_scores
        )
    )
    WHERE _cp_raise_if_error(list_any_value([
        _cp_find_near_match_error(label, _unscored, __cp_scored_texts)
        FOR _unscored IN __cp_label_texts IF NOT list_contains(__cp_scored_texts, _unscored)
    ]))
), __cp_named AS (
    SELECT probabilities.*, prototype, source_schema.names AS __cp_column_names, source_schema.types AS __cp_column_types,
        transform::VARCHAR AS __cp_transform, false AS __cp_multi_label, coalesce(
            given, [_name[length(coalesce(prefix, '')) + 1:] FOR _name IN probabilities.names],
            list_sort(__cp_texts, 'ASC', 'NULLS LAST')
        ) AS class_names
    FROM _cp_resolve_layout(source, probs, classes, prefix) AS probabilities, _cp_describe_table(source) AS source_schema, __cp_observed, (
        SELECT any_value(_cp_cast_enum_to_text(COLUMNS([label]))) AS prototype FROM query_table(source) WHERE false
    )
    WHERE _cp_raise_if_error(coalesce(
        _cp_find_reserved_name_error(source_schema.names),
        CASE WHEN transform IS NOT NULL THEN _cp_find_choice_error('transform', transform, _cp_list_transforms()) END
    ))
)
FROM _cp_resolve_classes('__cp_named');

CREATE OR REPLACE MACRO _cp_format_label_error(label, value, classes) AS CASE
    WHEN _cp_is_null_or_nan(value) THEN concat(
        'Label column ''', label, ''' holds ', if(value IS NULL, 'null', 'NaN'),
        ', and every calibration row needs its true label. Fill in or filter out those rows. [null_label]')
    ELSE coalesce(_cp_find_near_match_error(label, value::VARCHAR, classes::VARCHAR[]), concat(
        'Label column ''', label, ''' holds ''', value, ''', which is not among the classes ',
        _cp_quote_list(classes), '. Add its probabilities to probs, or name the classes with classes or prefix. [unknown_label]'))
END;

-- A hash in [0, 1) of the true label's probability, by which the gate recognizes calibration rows.
CREATE OR REPLACE MACRO _cp_compute_fingerprint(probability) AS
    (probability::DOUBLE + 1) * 1000003.97e0 - floor((probability::DOUBLE + 1) * 1000003.97e0);

-- The validated rows of `source`, with the true label's __cp_class_index and the inputs of _cp_compute_score
-- in __cp_features. A feature that needs a pass over the row is a constant NULL unless `method` reads it.
CREATE OR REPLACE MACRO _cp_add_score_features(
    source, metadata, label, probs, method, u, id, weight, seed, ties, tuned, allow_null_labels, skip_null_labels := false
) AS TABLE
WITH __cp_numbered AS (
    SELECT *, row_number() OVER () - 1 AS __cp_row, COLUMNS([label]) AS __cp_label FROM query_table(source)
), __cp_read AS (
    SELECT *, list_position(__cp_listed, __cp_label) AS __cp_position
    FROM _cp_add_probabilities('__cp_numbered', probs, metadata)
    WHERE NOT (skip_null_labels AND _cp_is_null_or_nan(__cp_label))
), __cp_located AS (
    SELECT *, least(__cp_label_probability, 1) AS __cp_min_probability
    FROM (
        SELECT * REPLACE (_cp_clip_probability(__cp_label_probability) AS __cp_label_probability)
        FROM (
            SELECT *, __cp_p[__cp_position] AS __cp_label_probability, __cp_class_indices[__cp_position] AS __cp_class_index,
                if(id IS NULL, __cp_row % 2147483647, __cp_id) AS __cp_draw_id
            FROM _cp_add_auxiliary_columns('__cp_read', u, id, weight)
        )
    )
), __cp_compared AS (
    SELECT * RENAME (__cp_candidates AS __cp_larger_probabilities) FROM _cp_clip_rows('__cp_located', __cp_min_probability)
)
SELECT *, {
    probability: __cp_label_probability,
    mass_above: CASE WHEN _cp_has_trait(method, 'mass_above') THEN _cp_compute_exact_sum(__cp_larger_probabilities) END,
    rank: 1 + len(__cp_larger_probabilities) + CASE WHEN ties = 'break' THEN len(list_filter(
        __cp_p, lambda _other, _index: _other = __cp_label_probability AND __cp_class_indices[_index] < __cp_class_index
    )) ELSE 0 END,
    max_probability: coalesce(list_max(__cp_larger_probabilities), __cp_label_probability),
    max_other_probability: CASE WHEN _cp_has_trait(method, 'max_other_probability')
        THEN _cp_get_max_other_probability(__cp_p, __cp_position) END,
    draw: CASE
        WHEN u IS NOT NULL THEN __cp_given_u
        WHEN _cp_is_randomized(method) THEN _cp_draw_uniform(_cp_derive_coefficients(seed, 0), __cp_draw_id)
    END
} AS __cp_features,
    CASE WHEN tuned THEN _cp_draw_uniform(_cp_derive_coefficients(seed, 2), __cp_draw_id) ELSE 1 END AS __cp_split
FROM __cp_compared
WHERE _cp_validate_probabilities(__cp_p, __cp_is_in_range, __cp_unit_vector, __cp_layout) AND CASE
    WHEN __cp_position IS NOT NULL OR allow_null_labels AND _cp_is_null_or_nan(__cp_label) THEN true
    ELSE _cp_raise_if_error(_cp_format_label_error(label, __cp_label, __cp_classes))
END;

CREATE OR REPLACE MACRO _cp_compute_label_score(features, method, penalty, k_reg) AS _cp_compute_score(
    method, features.probability, features.mass_above, features.rank, features.max_probability,
        features.max_other_probability, features.draw, penalty, k_reg
);
