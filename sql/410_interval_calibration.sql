-- From labelled rows to a calibration table of intervals.

CREATE OR REPLACE MACRO _cp_find_column_option_error(option, name) AS CASE
    WHEN name IS NOT NULL AND typeof(name) <> 'VARCHAR' THEN concat(
        option, ' must name one column, as in ', option, ' := ''price''; got ', name::VARCHAR, '. [not_column_name]')
END;

CREATE OR REPLACE MACRO _cp_find_model_columns_error(prediction, lower, upper, scale) AS coalesce(
    _cp_find_column_option_error('prediction', prediction), _cp_find_column_option_error('lower', lower),
    _cp_find_column_option_error('upper', upper), _cp_find_column_option_error('scale', scale)
);

CREATE OR REPLACE MACRO _cp_list_named_roles(prediction, lower, upper, scale) AS
    _cp_list_interval_roles(prediction IS NOT NULL, lower IS NOT NULL, upper IS NOT NULL, scale IS NOT NULL);

CREATE OR REPLACE MACRO _cp_format_limits(lower_limit, upper_limit) AS concat(
    'lower_limit := ', coalesce(lower_limit::VARCHAR, 'NULL'), ' and upper_limit := ', coalesce(upper_limit::VARCHAR, 'NULL')
);

CREATE OR REPLACE MACRO _cp_is_valid_limit(value) AS
    value IS NULL OR _cp_is_numeric_type(typeof(value)) AND isfinite(_cp_parse_number(value));

CREATE OR REPLACE MACRO _cp_find_interval_calibration_error(
    label, prediction, lower, upper, scale, method, side, alpha, group_by, delta, weight, unit, lower_limit, upper_limit
) AS coalesce(
    _cp_find_column_option_error('label', label),
    CASE WHEN label IS NULL THEN 'label must name the column of true values, as in label := ''price''. [not_column_name]' END,
    _cp_find_model_columns_error(prediction, lower, upper, scale),
    _cp_find_column_option_error('weight', weight),
    _cp_find_column_option_error('unit', unit),
    _cp_find_alphas_error(alpha),
    _cp_find_delta_error(delta),
    _cp_find_interval_method_error(method, side, _cp_list_named_roles(prediction, lower, upper, scale)),
    CASE
        WHEN NOT (_cp_is_valid_limit(lower_limit) AND _cp_is_valid_limit(upper_limit))
            OR _cp_parse_number(lower_limit) >= _cp_parse_number(upper_limit) THEN concat(
            _cp_format_limits(lower_limit, upper_limit),
            ' must be finite numbers, the first below the second. Omit one that does not exist. [invalid_limits]')
        WHEN weight IS NOT NULL AND delta IS NOT NULL THEN
            'weight cannot be combined with delta. Omit one of them. [weight_with_delta]'
        WHEN list_has_any(_cp_lowercase_names([label::VARCHAR]), _cp_lowercase_names(
            _cp_to_text_list(group_by) || [prediction::VARCHAR, lower::VARCHAR, upper::VARCHAR, scale::VARCHAR]
        )) THEN concat(
            'The label column ''', label::VARCHAR, ''' is also a group or a model output, which new rows would not have. ',
            'Name another column. [label_as_input]')
    END
);

-- The rows of `source` that have a label, with it in __cp_label and the columns of _cp_add_model_outputs and
-- _cp_add_auxiliary_columns.
CREATE OR REPLACE MACRO _cp_read_regression_rows(
    source, label, prediction, lower, upper, scale, weight, lower_limit, upper_limit
) AS TABLE
WITH __cp_labelled AS NOT MATERIALIZED (
    SELECT * REPLACE (try_cast(__cp_label AS DOUBLE) AS __cp_label)
    FROM (SELECT *, NULL::BOOLEAN AS __cp_none, COLUMNS([label]) AS __cp_label FROM query_table(source))
    WHERE CASE
        WHEN _cp_is_numeric_type(typeof(__cp_label)) AND try_cast(__cp_label AS DOUBLE) BETWEEN
            coalesce(_cp_parse_number(lower_limit), -1.7976931348623157e308)
            AND coalesce(_cp_parse_number(upper_limit), 1.7976931348623157e308) THEN true
        WHEN _cp_is_null_or_nan(__cp_label) THEN false
        WHEN _cp_validate_numeric_column('label', label, __cp_label) THEN _cp_raise_if_error(concat(
            'Label column ''', label, ''' holds ', __cp_label::VARCHAR, ', but a true value must be finite and within ',
            _cp_format_limits(lower_limit, upper_limit), '. Correct those rows or the limits. [invalid_target]'))
    END
), __cp_with_outputs AS NOT MATERIALIZED (
    FROM _cp_add_model_outputs('__cp_labelled', prediction, lower, upper, scale)
)
FROM _cp_add_auxiliary_columns('__cp_with_outputs', NULL, NULL, weight);

CREATE OR REPLACE MACRO _cp_has_two_thresholds(method, side) AS coalesce(method = 'signed' AND side = 'both', false);

CREATE OR REPLACE MACRO cp_calibrate_intervals(
    source, label, prediction := NULL, lower := NULL, upper := NULL, scale := NULL, method := NULL, side := 'both',
    alpha := 0.1, group_by := NULL, delta := NULL, weight := NULL, unit := NULL, lower_limit := NULL, upper_limit := NULL,
    "time" := NULL, valid_from := NULL, every := NULL, "window" := NULL, learning_rate := NULL, label_time := NULL,
    previous := NULL, grouping_sets := NULL
) AS TABLE
WITH __cp_source AS NOT MATERIALIZED (
    FROM query_table(source)
), __cp_regression_rows AS MATERIALIZED (
    SELECT struct_pack(*COLUMNS(_cp_add_placeholder_column(_cp_list_group_columns(group_by, grouping_sets)))) AS __cp_key, __cp_weight,
        COLUMNS(_cp_get_column_or_placeholder(unit)) AS __cp_unit, __cp_center AS __cp_drift_value,
        _cp_compute_interval_score(
            if(_cp_has_two_thresholds(method, side), 'lower', side), __cp_label, __cp_lower_anchor, __cp_upper_anchor, __cp_scale
        ) AS __cp_score,
        COLUMNS(_cp_get_column_or_placeholder(CASE WHEN "window" IS NOT NULL THEN "time" END)) AS __cp_time,
        COLUMNS(_cp_get_column_or_placeholder(label_time)) AS __cp_label_time,
        _cp_compute_fingerprint(__cp_label - __cp_center) AS __cp_fingerprint,
        __cp_lower_anchor > __cp_upper_anchor AS __cp_is_crossed
    FROM _cp_read_regression_rows('__cp_source', label, prediction, lower, upper, scale, weight, lower_limit, upper_limit)
), __cp_one_tail AS NOT MATERIALIZED (
    SELECT *, 1 AS __cp_class_index, NULL::DOUBLE AS __cp_alpha, NULL::DOUBLE AS __cp_penalty, NULL::BIGINT AS __cp_k_reg
    FROM __cp_regression_rows
), __cp_two_tails AS NOT MATERIALIZED (
    FROM __cp_one_tail
    UNION ALL
    SELECT * REPLACE (2 AS __cp_class_index, -__cp_score AS __cp_score, NULL AS __cp_drift_value) FROM __cp_one_tail
), __cp_statistics AS (
    SELECT min(__cp_fingerprint, 256) AS fingerprints FROM __cp_regression_rows
    HAVING _cp_raise_if_error(_cp_find_swapped_columns_error(lower, upper, count(*) FILTER (__cp_is_crossed), count(*)))
), __cp_input_names AS (
    SELECT [names[_index] FOR _index IN _cp_find_name_indices([prediction::VARCHAR, lower, upper, scale], names)] AS input_names
    FROM _cp_describe_table('__cp_source')
    WHERE _cp_raise_if_error(_cp_find_reserved_name_error(names))
), __cp_settings AS (
    SELECT struct_update(
        shared,
        method := _cp_choose_interval_method(method, side, _cp_list_named_roles(prediction, lower, upper, scale)),
        per_class := if(_cp_has_two_thresholds(method, side), 'class', 'none'), classes := ['lower', 'upper'],
        fingerprints := fingerprints, prediction := input_names[1], lower := input_names[2], upper := input_names[3],
        scale := input_names[4], side := side::VARCHAR, lower_limit := _cp_parse_number(lower_limit),
        upper_limit := _cp_parse_number(upper_limit)
    ) AS shared
    FROM _cp_create_settings('__cp_source', 'intervals', label, _cp_list_group_columns(group_by, grouping_sets), delta, weight, unit),
        __cp_input_names, __cp_statistics
), __cp_table AS (
    FROM _cp_build_calibration(
        '__cp_source', if(_cp_has_two_thresholds(method, side), '__cp_two_tails', '__cp_one_tail'), '__cp_settings',
        _cp_list_group_columns(group_by, grouping_sets), alpha, _cp_has_two_thresholds(method, side), delta, weight, unit,
        tail_count := if(_cp_has_two_thresholds(method, side), 2, 1), "time" := "time", valid_from := valid_from,
        every := every, "window" := "window", learning_rate := learning_rate, label_time := label_time, previous := previous,
        grouping_sets := grouping_sets
    )
)
FROM query_table(_cp_get_validated_value(
    coalesce(
        _cp_find_grouping_sets_error(grouping_sets, group_by, weight, "time"),
        _cp_find_interval_calibration_error(
            label, prediction, lower, upper, scale, method, side, alpha, _cp_list_group_columns(group_by, grouping_sets),
            delta, weight, unit, lower_limit, upper_limit
        )
    ),
    '__cp_table'
));

COMMENT ON MACRO TABLE cp_calibrate_intervals IS
'From labelled rows, the thresholds that make intervals hold the true value with probability 1 - alpha: a row for each alpha and group (group_by), and for each side with method := ''signed''.';
