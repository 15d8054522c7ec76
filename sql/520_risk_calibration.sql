-- From labelled rows to a calibration table of decisions.

-- The name of the type of one label, in a column of labels or of lists of them.
CREATE OR REPLACE MACRO _cp_get_label_type(value) AS
    regexp_replace(regexp_replace(_cp_get_type(value), '\[\d*\]$', ''), '^ENUM.*\)$', 'VARCHAR', 's');

-- The rows of `source` with __cp_label or, if the column `label` holds lists, __cp_labels. The other is NULL.
CREATE OR REPLACE MACRO _cp_add_true_labels(source, label) AS TABLE
SELECT * EXCLUDE (__cp_given_label), ends_with(typeof(__cp_given_label), ']') AS __cp_has_lists,
    _cp_cast_to_type_name(
        CASE WHEN NOT ends_with(typeof(__cp_given_label), ']') THEN __cp_given_label END, _cp_get_label_type(__cp_given_label)
    ) AS __cp_label,
    _cp_cast_to_type_name(
        CASE WHEN ends_with(typeof(__cp_given_label), ']') THEN __cp_given_label END, _cp_get_label_type(__cp_given_label) || '[]'
    ) AS __cp_labels
FROM (SELECT *, COLUMNS([label]) AS __cp_given_label FROM query_table(source));

-- The position of the default positive class: the larger number or True; else the last in `probs`.
CREATE OR REPLACE MACRO _cp_find_last_class_position(probs, layout, positions, class_type) AS CASE
    WHEN layout.kind <> 'binary' AND class_type <> 'VARCHAR' OR layout.kind = 'label_scores' THEN positions[2]
    WHEN layout.kind = 'columns' THEN _cp_find_name_indices(_cp_to_text_list(probs)[-1:], layout.names)[1]
    ELSE 2
END;

-- One row: the columns of _cp_describe_labelled_table, __cp_multi_label, and __cp_positive_position, which is NULL
-- unless the risk has two classes.
CREATE OR REPLACE MACRO _cp_describe_decision_table(source, label, probs, classes, prefix, risk, positive, transform) AS TABLE
WITH __cp_single_labels AS NOT MATERIALIZED (
    SELECT COLUMNS(_cp_to_text_list(probs)), __cp_label AS cp_single_label FROM _cp_add_true_labels(source, label)
), __cp_source_schema AS (
    SELECT ends_with(types[_cp_find_name_indices([label], names)[1]], ']') AS __cp_multi_label
    FROM _cp_describe_table(source)
    WHERE _cp_raise_if_error(_cp_find_reserved_name_error(names))
)
SELECT *, CASE
    WHEN __cp_multi_label OR risk = 'selective_error' THEN NULL
    WHEN positive IS NULL THEN _cp_find_last_class_position(probs, __cp_layout, __cp_positions, typeof(__cp_listed[1]))
    ELSE list_position(__cp_listed, _cp_parse_class(positive::VARCHAR, __cp_listed[1]))
END AS __cp_positive_position
FROM (
    SELECT * EXCLUDE (__cp_multi_label)
    FROM _cp_describe_labelled_table('__cp_single_labels', 'cp_single_label', probs, classes, prefix, transform)
), __cp_source_schema
WHERE _cp_raise_if_error(CASE
    WHEN __cp_multi_label AND (risk <> 'false_negative_rate' OR __cp_layout.kind = 'binary') THEN concat(
        'Label column ''', label, ''' holds lists, which need risk := ''false_negative_rate'' and a probability for each ',
        'class in probs. For another risk, call cp_calibrate_risk for each class, with a BOOLEAN label column. ',
        '[label_lists_unsupported]')
    WHEN __cp_multi_label OR risk = 'selective_error' THEN CASE WHEN positive IS NOT NULL THEN
        'positive applies only to a two-class risk with one label in each row. Omit it. [unused_positive]'
    END
    WHEN len(__cp_classes) <> 2 THEN concat(
        'risk := ''', risk, ''' needs two classes; got ', len(__cp_classes), ': ', _cp_quote_list(__cp_classes),
        '. Use risk := ''selective_error'', or a BOOLEAN label column and the probability of one class. For the recall ',
        'of every class, use cp_calibrate with per_class := true. [risk_needs_two_classes]')
    WHEN __cp_positive_position IS NULL THEN concat(
        'positive := ', _cp_quote_value(positive), ' is not among the classes ', _cp_quote_list(__cp_classes),
        '. Name one of them. [unknown_positive]')
END);

CREATE OR REPLACE MACRO _cp_validate_label_list(label, labels, positions, classes) AS CASE
    WHEN list_unique(positions) = len(labels) THEN true
    ELSE _cp_raise_if_error(CASE
        WHEN labels IS NULL OR _cp_has_null(positions)
            THEN _cp_format_label_error(label, labels[list_position(positions, NULL)], classes)
        ELSE concat(
            'A list in label column ''', label, ''' holds a label twice, as a 0/1 indicator list would. ',
            'Give each row the list of its true classes, each once. [repeated_true_label]')
    END)
END;

-- The validated rows of `source`, reduced to __cp_key, __cp_drift_value (the top probability) and
--   __cp_probability          the probability that the threshold applies to
--   __cp_is_error             whether deciding for its class would be wrong
--   __cp_label_probabilities  instead of those two, for label lists: the probability of each true label
CREATE OR REPLACE MACRO _cp_score_decision_rows(source, metadata, label, probs, risk, group_by, unit) AS TABLE
WITH __cp_labelled AS NOT MATERIALIZED (
    FROM _cp_add_true_labels(source, label)
), __cp_read AS (
    FROM _cp_add_probabilities('__cp_labelled', probs, metadata)
), __cp_located AS (
    SELECT *, list_position(__cp_listed, __cp_label) AS __cp_position, list_max(__cp_p) AS __cp_drift_value,
        COLUMNS(_cp_get_column_or_placeholder(unit)) AS __cp_unit,
        CASE WHEN __cp_has_lists THEN [list_position(__cp_listed, _label) FOR _label IN __cp_labels] END AS __cp_label_positions
    FROM _cp_clip_rows('__cp_read')
)
SELECT struct_pack(*COLUMNS(_cp_add_placeholder_column(group_by))) AS __cp_key, __cp_drift_value,
    if(risk = 'selective_error', __cp_drift_value, __cp_p[__cp_positive_position]) AS __cp_probability,
    __cp_position <> if(
        risk = 'selective_error', __cp_positions[_cp_find_top_class_index(list_select(__cp_p, __cp_positions))],
        __cp_positive_position
    ) AS __cp_is_error,
    CASE WHEN __cp_has_lists THEN [__cp_p[_position] FOR _position IN __cp_label_positions] END AS __cp_label_probabilities
FROM __cp_located
WHERE CASE
    WHEN __cp_has_lists THEN _cp_validate_label_probabilities(__cp_p, __cp_is_in_range, __cp_unit_vector, __cp_layout)
        AND _cp_validate_label_list(label, __cp_labels, __cp_label_positions, __cp_classes)
    WHEN __cp_position IS NULL THEN _cp_raise_if_error(_cp_format_label_error(label, __cp_label, __cp_classes))
    ELSE _cp_validate_probabilities(__cp_p, __cp_is_in_range, __cp_unit_vector, __cp_layout)
END;

CREATE OR REPLACE MACRO _cp_find_risk_options_error(label, probs, risk, alpha, delta, group_by, classes, prefix, unit) AS coalesce(
    CASE
        WHEN typeof(label) <> 'VARCHAR' OR label IS NULL THEN
            'label must name the column of true labels, as in label := ''species''. [not_column_name]'
        WHEN typeof(alpha) SIMILAR TO '(STRUCT|MAP)\(.*' THEN
            'alpha takes a number or a list, not one for each class. Call cp_calibrate_risk for each class with a BOOLEAN '
            'label column, or cp_calibrate with per_class := true for one alpha in every class. [alpha_for_each_class]'
    END,
    _cp_find_probs_error(probs, classes, prefix),
    _cp_find_choice_error('risk', risk, _cp_list_risks()),
    _cp_find_alphas_error(alpha),
    _cp_find_delta_error(delta),
    _cp_find_column_option_error('unit', unit),
    CASE
        WHEN delta IS NULL AND _cp_is_among_decided(risk) THEN concat(
            'risk := ''', risk, ''' has no bound on its mean, so delta must be a probability, such as 0.05. [risk_needs_delta]')
        WHEN list_has_any(_cp_lowercase_names(_cp_to_text_list(group_by)), _cp_lowercase_names([label::VARCHAR])) THEN concat(
            'group_by names the label column ''', label::VARCHAR,
            ''', which new rows would not have. Remove it from the groups. [label_selects_threshold]')
    END
);

CREATE OR REPLACE MACRO cp_calibrate_risk(
    source, label, probs, risk := 'selective_error', alpha := 0.1, delta := 0.05, group_by := NULL, classes := NULL,
    prefix := '', positive := NULL, unit := NULL, "time" := NULL, valid_from := NULL, transform := NULL
) AS TABLE
WITH __cp_source AS NOT MATERIALIZED (
    FROM query_table(source)
), __cp_metadata AS (
    FROM _cp_describe_decision_table('__cp_source', label, probs, classes, prefix, risk, positive, transform)
), __cp_scored AS MATERIALIZED (
    FROM _cp_score_decision_rows('__cp_source', '__cp_metadata', label, probs, risk, group_by, unit)
), __cp_tested AS (
    FROM _cp_compute_tested_thresholds('__cp_scored', group_by, alpha, delta)
), __cp_monotone AS (
    FROM _cp_compute_monotone_thresholds('__cp_scored', risk, group_by, alpha, delta)
), __cp_drift_values AS NOT MATERIALIZED (
    SELECT 0 AS __cp_block, __cp_key, __cp_drift_value, NULL::DOUBLE AS __cp_alpha FROM __cp_scored
), __cp_risk_strata AS (
    SELECT stratum.*, 0 AS block, coalesce(__cp_class_indices[__cp_positive_position], 0) AS class_index, cp_drift,
        CASE WHEN unit IS NOT NULL THEN 1e0 END AS cp_design_effect, cp_design_effect AS design_effect,
        NULL::DOUBLE AS penalty, NULL::BIGINT AS k_reg, NULL::DOUBLE AS weight_max, NULL::DOUBLE AS cp_pooled,
        NULL::DOUBLE AS cp_n_effective, NULL::STRUCT(max_units BIGINT, threshold DOUBLE)[] AS cp_steps,
        NULL::DOUBLE AS cp_adapted_alpha
    FROM query_table(if(_cp_is_among_decided(risk), '__cp_tested', '__cp_monotone')) AS stratum
        JOIN _cp_summarize_drift_values('__cp_drift_values', alpha) AS reference ON stratum.key IS NOT DISTINCT FROM reference.key,
        __cp_metadata
), __cp_settings AS (
    SELECT struct_update(
        shared, task := 'decisions', multi_label := __cp_multi_label, fingerprints := fingerprints,
        "time" := coalesce(names[_cp_find_name_indices(["time"::VARCHAR], names)[1]], "time"::VARCHAR)
    ) AS shared
    FROM _cp_build_shared_settings(
        '__cp_source', '__cp_metadata', label, probs, prefix, risk, group_by, false, 0, 'keep', delta, NULL, unit
    ), __cp_metadata, _cp_describe_table('__cp_source'),
        (SELECT min(_cp_compute_fingerprint(__cp_drift_value), 256) AS fingerprints FROM __cp_scored)
), __cp_undated_blocks AS (
    SELECT 0 AS block, NULL::DATE AS __cp_valid_from
), __cp_dated_blocks AS (
    SELECT 0 AS block, __cp_valid_from FROM _cp_align_valid_from('__cp_source', "time", valid_from)
), __cp_table AS (
    FROM _cp_assemble_table(
        '__cp_risk_strata', '__cp_settings', if("time" IS NULL, '__cp_undated_blocks', '__cp_dated_blocks'), group_by,
        "time" IS NOT NULL
    )
)
FROM query_table(_cp_get_validated_value(
    coalesce(
        _cp_find_risk_options_error(label, probs, risk, alpha, delta, group_by, classes, prefix, unit),
        _cp_find_dating_error("time", valid_from, NULL, NULL, NULL, NULL, NULL),
        _cp_find_group_name_error(group_by, _cp_list_calibration_columns() || if("time" IS NULL, [], ['valid_from']))
    ),
    '__cp_table'
));

COMMENT ON MACRO TABLE cp_calibrate_risk IS
'From labelled rows, the probability that a decision needs for its risk to be at most alpha, with probability 1 - delta: a row for each alpha and group (group_by).';
