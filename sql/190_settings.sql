-- The stored column cp_settings.

-- The names are quoted, because preserve_identifier_case applies when the type is parsed.
CREATE OR REPLACE MACRO _cp_get_settings_type(class_type) AS concat(
    'STRUCT("method" VARCHAR, "per_class" VARCHAR, "group_by" VARCHAR[], "label" VARCHAR, "classes" ', class_type,
    '[], "layout" VARCHAR, "probs_column" VARCHAR, "probs_names" VARCHAR[], "probs_positions" BIGINT[], ',
    '"prefix" VARCHAR, "penalty" DOUBLE, "k_reg" BIGINT, "ties" VARCHAR, "seed" BIGINT, "delta" DOUBLE, ',
    '"weight" VARCHAR, "weight_max" DOUBLE, "table_rows" BIGINT, "precision" VARCHAR, "unit" VARCHAR, ',
    '"design_effect" DOUBLE, "fingerprints" DOUBLE[], "task" VARCHAR, "time" VARCHAR, "every" VARCHAR, "window" BIGINT, ',
    '"learning_rate" DOUBLE, "label_time" VARCHAR, "prediction" VARCHAR, "lower" VARCHAR, "upper" VARCHAR, "scale" VARCHAR, ',
    '"side" VARCHAR, "lower_limit" DOUBLE, "upper_limit" DOUBLE, "multi_label" BOOLEAN, "grouping_sets" VARCHAR[][], ',
    '"transform" VARCHAR, "input_positions" BIGINT[])'
);

-- A stored cp_settings value in the type of format 2, or NULL if it is not a struct.
-- The fields that format 1 lacks are NULL.
CREATE OR REPLACE MACRO _cp_read_settings(stored) AS CASE WHEN starts_with(_cp_get_type(stored), 'STRUCT') THEN
    _cp_cast_to_type_name(stored, _cp_get_settings_type(
        coalesce(nullif(regexp_extract(_cp_get_type(stored), 'classes (\w+(\([0-9,]*\))?)\[', 1), ''), 'VARCHAR')
    ))
END;

CREATE OR REPLACE MACRO _cp_list_field_names(type) AS regexp_extract_all(type, '(?:\(|, )"?(\w+)"? ', 1);

-- Most fields may be NULL, so only the stored column's `type` shows that they exist.
CREATE OR REPLACE MACRO _cp_has_format_2_fields(settings, type) AS
    coalesce(settings."precision" IN ('float16', 'float32', 'float64'), false) AND settings.task IS NOT NULL
    AND list_has_all(_cp_list_field_names(type), _cp_list_field_names(_cp_get_settings_type('VARCHAR')));

-- `settings` with constants for the fields that may differ between alphas, groupings, and the calibrations
-- of a history.
CREATE OR REPLACE MACRO _cp_clear_variable_settings(settings, is_history) AS invoke(
    lambda _cleared: if(is_history, struct_update(
        _cleared, table_rows := NULL, delta := NULL, weight_max := NULL, "precision" := NULL, fingerprints := NULL,
        every := NULL, "window" := NULL, learning_rate := NULL, label_time := NULL, input_positions := NULL
    ), _cleared),
    struct_update(
        settings, penalty := 0, k_reg := 0, design_effect := 0,
        group_by := CASE WHEN settings.grouping_sets IS NULL THEN settings.group_by END,
        table_rows := CASE WHEN settings.grouping_sets IS NULL THEN settings.table_rows END
    )
);

-- `settings` with constants for the fields that may change when a rolling history is extended.
CREATE OR REPLACE MACRO _cp_clear_input_settings(settings) AS struct_update(
    settings, layout := 0, probs_column := 0, probs_names := 0, probs_positions := 0, prefix := 0, "precision" := 0,
    table_rows := 0, input_positions := 0
);

-- The first field in which two settings differ: its `name`, and both values as JSON.
CREATE OR REPLACE MACRO _cp_find_settings_difference(expected, actual) AS invoke(
    lambda _expected, _actual: [
        {name: _field, expected: json_extract(_expected, _field)::VARCHAR, actual: json_extract(_actual, _field)::VARCHAR}
        FOR _field IN json_keys(_expected) IF json_extract(_expected, _field) <> json_extract(_actual, _field)
    ][1],
    to_json(expected), to_json(actual)
);
