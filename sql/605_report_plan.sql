-- The plan of a coverage report, from the arguments, the table's columns and the calibration.

-- A macro needs its result columns at bind time, so the call decides the task, not the calibration.
CREATE OR REPLACE MACRO _cp_get_report_task(lower, upper, decision) AS
    CASE WHEN lower IS NOT NULL OR upper IS NOT NULL THEN 'intervals' WHEN decision IS NOT NULL THEN 'decisions' ELSE 'sets' END;

CREATE OR REPLACE MACRO _cp_list_task_columns(task) AS CASE task
    WHEN 'intervals' THEN ['mean_width', 'n_below', 'n_above', 'interval_score']
    WHEN 'decisions' THEN ['risk', 'n_decided', 'fraction_decided']
    ELSE ['mean_size', 'share_empty', 'share_single', 'share_full']
END;

-- Every column of a gate report. cp_coverage reserves them too, so that its groups are valid for cp_check.
CREATE OR REPLACE MACRO _cp_list_report_columns(task) AS
    ['for_class', 'alpha', 'n_rows', 'covered', 'coverage', 'coverage_low', 'coverage_high'] || _cp_list_task_columns(task) || [
        'n_unlabelled', 'n_uncalibrated', 'design_effect', 'target', 'p_value', 'shortfall_p_value', 'lowest_passing',
        'status', 'reason', 'blocks', 'n_checked', 'scope'
    ];

CREATE OR REPLACE MACRO _cp_format_task_option_error(option, task) AS
    concat(option, ' does not apply to ', task, '. Omit it. [option_of_another_task]');

-- The columns that a report is split by.
CREATE OR REPLACE MACRO _cp_list_report_groups(group_by, calibrated_by) AS
    if(group_by IS NULL, _cp_to_text_list(calibrated_by), _cp_to_text_list(group_by));

-- The columns that the calibration may be grouped by. n_cal and threshold would match its result columns.
CREATE OR REPLACE MACRO _cp_list_calibration_groups(group_by, calibrated_by) AS
    [_group FOR _group IN _cp_to_text_list(group_by) || _cp_to_text_list(calibrated_by)
        IF lower(_group) NOT IN ('n_cal', 'threshold')];

-- The options that split any report. `reserved_names` lists its other columns.
CREATE OR REPLACE MACRO _cp_find_split_error(groups, "time", every, unit, alpha, reserved_names) AS coalesce(
    CASE
        WHEN typeof("time") NOT IN ('VARCHAR', '"NULL"')
            THEN concat('time := ', "time"::VARCHAR, ' must name one column. [not_column_name]')
        WHEN typeof(unit) NOT IN ('VARCHAR', '"NULL"')
            THEN concat('unit := ', unit::VARCHAR, ' must name one column. [not_column_name]')
        WHEN "time" IS NULL AND every IS NOT NULL THEN
            'every has no effect without time, the column of dates. Add that. [every_without_time]'
    END,
    CASE WHEN every IS NOT NULL THEN _cp_find_choice_error('every', every, _cp_list_periods()) END,
    CASE WHEN alpha IS NOT NULL THEN _cp_find_alphas_error(alpha) END,
    invoke(
        lambda _by: CASE
            WHEN list_contains(_cp_lowercase_names(_by), lower("time"::VARCHAR)) THEN concat(
                'Column ''', "time", ''' is both in group_by and time. Drop it from group_by. [time_in_groups]')
            ELSE _cp_find_group_name_error(_by || list_distinct(["time"::VARCHAR]), reserved_names)
        END,
        groups
    )
);

CREATE OR REPLACE MACRO _cp_find_report_error(
    calibration, group_by, calibrated_by, grouping_sets, per_class, label, sets, lower, upper, decision, alpha, "time", history_time, every, unit
) AS coalesce(
    CASE
        WHEN calibration IS NULL AND label IS NULL THEN
            'Without a calibration, label must name the column of true labels. [label_required]'
        WHEN calibration IS NULL AND calibrated_by IS NOT NULL THEN
            'calibrated_by has no effect without a calibration. Pass that, or use group_by. [calibrated_by_without_calibration]'
        WHEN typeof(label) NOT IN ('VARCHAR', '"NULL"') OR typeof("time") NOT IN ('VARCHAR', '"NULL"')
            OR typeof(sets) <> 'VARCHAR' OR sets IS NULL
                THEN 'label, sets and time each take the name of one column. [not_column_name]'
        WHEN NOT list_has_all(['VARCHAR', '"NULL"'], [typeof(lower), typeof(upper), typeof(decision), typeof(history_time)])
            THEN 'lower, upper, decision and history_time each take the name of one column. [not_column_name]'
        WHEN _cp_get_report_task(lower, upper, decision) <> 'sets' AND (per_class::VARCHAR = 'true' OR sets::VARCHAR <> 'prediction_set')
            THEN _cp_format_task_option_error(
                if(per_class::VARCHAR = 'true', 'per_class', 'sets'), _cp_get_report_task(lower, upper, decision))
        WHEN decision IS NOT NULL AND (calibration IS NULL OR lower IS NOT NULL OR upper IS NOT NULL)
            THEN _cp_format_task_option_error('decision', _cp_get_report_task(lower, upper, NULL))
        WHEN grouping_sets IS NOT NULL AND (calibration IS NULL OR group_by IS NOT NULL OR calibrated_by IS NOT NULL) THEN
            'In a report, grouping_sets needs its calibration, and cannot be combined with group_by or calibrated_by. '
            'To report by other groups, pass label and alpha instead of the calibration. [option_with_grouping_sets]'
        WHEN calibration IS NULL AND history_time IS NOT NULL THEN
            'history_time has no effect without a calibration history. Omit it. [unused_time]'
    END,
    _cp_find_grouping_sets_error(grouping_sets, NULL, NULL, NULL),
    CASE WHEN per_class IS NOT NULL THEN _cp_find_choice_error('per_class', per_class, ['true', 'false']) END,
    _cp_find_split_error(
        _cp_list_report_groups(group_by, _cp_list_calibrated_by(calibrated_by, grouping_sets)), "time", every, unit, alpha,
        _cp_list_report_columns(_cp_get_report_task(lower, upper, decision))
    )
);

-- Whether a column can hold the predictions `name`: it has that name, with or without an alpha after it.
CREATE OR REPLACE MACRO _cp_is_prediction_column(column_name, name) AS
    regexp_full_match(column_name, regexp_escape(name::VARCHAR) || '(_(0\.[0-9]+|[0-9.]+e-[0-9]+))?', 'i');

CREATE OR REPLACE MACRO _cp_is_label_column(column_name, label) AS
    lower(column_name) = lower(coalesce(label::VARCHAR, 'label'));

CREATE OR REPLACE MACRO _cp_format_missing_column_error(role, name, names) AS concat(
    'The table has no ', role, ' column ''', name, '''. Its columns are ', _cp_quote_list(names),
    '. Check the name, or add the column. [missing_column]'
);

CREATE OR REPLACE MACRO _cp_find_report_task_error(stored_task, task) AS CASE
    WHEN stored_task = task THEN NULL
    WHEN task <> 'sets' THEN _cp_format_task_option_error(if(task = 'intervals', 'lower or upper', 'decision'), stored_task)
    ELSE concat(
        'This calibration gives ', stored_task, ', and SQL cannot take the task from a table. Pass ',
        if(stored_task = 'intervals', 'lower := ''interval_lower'', upper := ''interval_upper''', 'decision := ''decision'''),
        '. [wrong_task]')
END;

CREATE OR REPLACE MACRO _cp_find_stored_unit_error(stored_unit, unit) AS CASE
    WHEN unit IS NULL AND stored_unit IS NOT NULL THEN concat(
        'The calibration has the unit column ''', stored_unit, ''', and SQL cannot take column names ',
        'from a table. Pass unit := ''', stored_unit, '''. [unit_required]')
END;

-- One row: the calibration's `settings`, its classes as text, and the `levels` that `alpha` names.
CREATE OR REPLACE MACRO _cp_select_levels(calibration, stored, calibration_groups, grouping_sets, alpha) AS TABLE
WITH __cp_chosen AS (
    SELECT settings, levels AS available, [_cp_to_billionths(_level.alpha) FOR _level IN available] AS known,
        _cp_parse_alphas(alpha) AS requested, [list_position(known, _cp_to_billionths(_alpha)) FOR _alpha IN requested]
            AS selected
    FROM _cp_read_header(calibration, stored, calibration_groups, true, grouping_sets := grouping_sets)
)
SELECT if(grouping_sets IS NULL, settings, struct_update(settings, group_by := ['grouping'] || settings.group_by)) AS settings,
    [_cp_format_canonical_text(_class) FOR _class IN settings.classes] AS class_texts, settings.per_class AS mode,
    typeof(settings.classes[1]) AS class_type, if(len(selected) = 0, available, list_select(available, selected)) AS levels
FROM __cp_chosen
WHERE _cp_raise_if_error(CASE WHEN _cp_has_null(selected) THEN
    _cp_format_unknown_alpha_error(requested[list_position(selected, NULL)], [_level.alpha FOR _level IN available])
END);

CREATE OR REPLACE MACRO _cp_find_column(columns, name) AS
    [_column FOR _column IN columns IF lower(_column.name) = lower(name::VARCHAR)][1];

-- The first invalid type among the `columns` that split the counts.
CREATE OR REPLACE MACRO _cp_find_key_column_error(columns, groups, "time", history_time, unit) AS list_any_value([
    CASE
        WHEN lower(_column.name) IN (lower("time"::VARCHAR), lower(history_time::VARCHAR))
            THEN _cp_find_time_type_error(_column.name, _column.type, _column.type)
        WHEN lower(_column.name) = lower(unit::VARCHAR) THEN _cp_find_nested_column_error('Unit', _column.name, _column.type)
        WHEN list_contains(_cp_lowercase_names(groups), lower(_column.name))
            THEN _cp_find_nested_column_error('Group', _column.name, _column.type)
    END FOR _column IN columns
]);

-- One row with what every task's plan has. The task raises `error_message` before its own errors, and adds
-- `by_class` and `locations`: for each alpha, where its predictions are.
CREATE OR REPLACE MACRO _cp_describe_report(
    source, calibration, stored, task, groups, calibration_groups, grouping_sets, label, alpha, "time", history_time, unit
) AS TABLE
WITH __cp_with_calibration AS (
    SELECT *, settings.learning_rate > 0 AS is_adaptive, settings.lower_limit, settings.upper_limit, coalesce(
        _cp_find_report_task_error(settings.task, task),
        CASE WHEN label IS NULL AND lower(settings.label) <> 'label' THEN concat(
            'The calibration''s labels were in column ''', settings.label, ''', and SQL cannot take column names ',
            'from a table. Pass label := ''', settings.label, '''. [label_required]')
        END,
        _cp_find_stored_unit_error(settings.unit, unit), _cp_find_history_time_error(settings."time", names, "time", history_time)
    ) AS calibration_error
    FROM _cp_select_levels(calibration, stored, calibration_groups, grouping_sets, alpha), _cp_describe_table(source)
), __cp_without_calibration AS (
    SELECT *, NULL::VARCHAR[] AS class_texts, 'none' AS mode, 'VARCHAR' AS class_type,
        [{alpha: _alpha} FOR _alpha IN if(alpha IS NULL, [NULL], _cp_parse_alphas(alpha))] AS levels,
        false AS is_adaptive, NULL::DOUBLE AS lower_limit, NULL::DOUBLE AS upper_limit, NULL::VARCHAR AS calibration_error
    FROM _cp_describe_table(source)
)
SELECT * EXCLUDE (calibration_error, label_column), label_column.name AS label_name, label_column.type AS label_type, coalesce(
    calibration_error,
    CASE WHEN label_column IS NULL THEN _cp_format_missing_column_error('label', coalesce(label::VARCHAR, 'label'), names) END,
    _cp_find_key_column_error(columns, groups, "time", history_time, unit)
) AS error_message
FROM (
    SELECT *, [{name: _name, type: types[_index]} FOR _name, _index IN names] AS columns,
        _cp_find_column(columns, coalesce(label::VARCHAR, 'label')) AS label_column
    FROM query_table(if(calibration IS NULL, '__cp_without_calibration', '__cp_with_calibration'))
);
