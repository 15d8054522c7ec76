-- Decisions for new rows.

-- `positive_classes` has the distinct for_class of the calibration, as canonical text.
CREATE OR REPLACE MACRO _cp_find_decision_rule_error(settings, positive_classes, positive_index, multi_label) AS coalesce(
    _cp_format_corruption_error('calibration', CASE
        WHEN NOT list_contains(_cp_list_risks(), settings.method) THEN 'its risk is ' || _cp_quote_value(settings.method)
        WHEN settings.multi_label OR settings.method = 'selective_error' THEN NULL
        WHEN len(positive_classes) <> 1 OR positive_index IS NULL THEN 'for_class must hold one positive class'
    END),
    CASE WHEN settings.multi_label <> multi_label::BOOLEAN THEN concat(
        'The calibration has ', if(settings.multi_label, 'a list of labels', 'one label'), ' in each row, and SQL cannot take ',
        'a column''s type from a table''s values. Pass multi_label := ', settings.multi_label, '. [multi_label_mismatch]')
    END
);

CREATE OR REPLACE MACRO cp_predict_decisions(
    source, calibration, probs := NULL, classes := NULL, prefix := NULL, group_by := NULL, alpha := NULL, unseen := 'all',
    name := 'decision', multi_label := false, "time" := NULL
) AS TABLE
WITH __cp_source AS NOT MATERIALIZED (
    FROM query_table(source)
), __cp_calibration AS (
    FROM query_table(calibration)
), __cp_stored AS (
    FROM _cp_read_stored_rows('__cp_calibration', group_by)
), __cp_rule AS (
    SELECT * EXCLUDE (positive_classes), CASE WHEN NOT settings.multi_label AND settings.method <> 'selective_error' THEN
        list_position([_cp_format_canonical_text(_class) FOR _class IN settings.classes], positive_classes[1])
    END AS __cp_positive_index
    FROM _cp_read_thresholds('__cp_calibration', '__cp_stored', 'decisions', group_by, alpha, unseen, NULL, "time"),
        (SELECT list(DISTINCT _cp_format_canonical_text(for_class)) AS positive_classes FROM __cp_stored)
    WHERE _cp_raise_if_error(coalesce(
        _cp_find_decision_rule_error(settings, positive_classes, __cp_positive_index, multi_label),
        _cp_find_overwrite_error(_cp_list_set_columns(name, alpha), [settings.label])
    ))
), __cp_metadata AS (
    SELECT * EXCLUDE (settings) REPLACE ([
        [_cp_adjust_risk_threshold(_threshold, settings.method, __cp_slack) FOR _threshold IN _thresholds]
        FOR _thresholds IN __cp_segment_thresholds
    ] AS __cp_segment_thresholds)
    FROM (
        SELECT * REPLACE (
            list_max([_cp_get_precision_slack(_dated."precision", __cp_precision) FOR _dated IN __cp_dated_settings]) AS __cp_slack
        )
        FROM _cp_describe_new_rows('__cp_source', '__cp_rule', probs, classes, prefix)
    )
), __cp_unclipped AS (
    FROM _cp_add_probabilities('__cp_source', probs, '__cp_metadata')
), __cp_read AS (
    SELECT *, list_select(__cp_p, __cp_positions) AS __cp_ordered, NULL::DOUBLE AS __cp_weight
    FROM _cp_clip_rows('__cp_unclipped')
    WHERE CASE
        WHEN multi_label::BOOLEAN THEN _cp_validate_label_probabilities(__cp_p, __cp_is_in_range, __cp_unit_vector, __cp_layout)
        ELSE _cp_validate_probabilities(__cp_p, __cp_is_in_range, __cp_unit_vector, __cp_layout)
    END
), __cp_with_thresholds AS (
    FROM _cp_add_row_thresholds('__cp_read', '__cp_metadata', '__cp_stored', group_by, unseen, NULL, "time")
), __cp_single_labels AS (
    SELECT *, [
        __cp_classes[_cp_decide_class_index(__cp_ordered, _threshold, __cp_positive_index)] FOR _threshold IN __cp_row_thresholds
    ] AS __cp_values
    FROM __cp_with_thresholds
), __cp_label_lists AS (
    SELECT *, [_cp_decide_labels(__cp_ordered, _threshold, __cp_classes) FOR _threshold IN __cp_row_thresholds] AS __cp_values
    FROM __cp_with_thresholds
), __cp_decisions AS (
    FROM _cp_add_output_columns(
        if(multi_label::BOOLEAN, '__cp_label_lists', '__cp_single_labels'), _cp_list_set_columns(name, alpha),
        _cp_to_text_list(probs) || _cp_to_text_list(group_by) || ["time"::VARCHAR]
    )
)
FROM query_table(_cp_get_validated_value(
    coalesce(
        _cp_find_probs_error(probs, classes, prefix),
        CASE WHEN alpha IS NOT NULL THEN _cp_find_alphas_error(alpha) END,
        _cp_find_choice_error('unseen', unseen, ['all', 'error']),
        _cp_find_choice_error('multi_label', multi_label, ['true', 'false']),
        _cp_find_output_name_error(name)
    ),
    '__cp_decisions'
));

COMMENT ON MACRO TABLE cp_predict_decisions IS
'Adds the column decision to new rows: a label, a list of labels with multi_label := true, or NULL where the row is not decided. Pass the same probs, group_by and time as to cp_calibrate_risk.';
