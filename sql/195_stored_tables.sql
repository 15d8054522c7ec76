-- Reading and validating a stored calibration, or a table of calibration scores.

CREATE OR REPLACE MACRO _cp_list_calibration_columns() AS [
    'for_class', 'alpha', 'n_cal', 'threshold', 'cp_rank', 'cp_rows_needed', 'cp_pooled', 'cp_cluster',
    'cp_n_effective', 'cp_steps'
];

-- The rows of a stored table, with its groups in the struct __cp_key. Missing columns and fields
-- are NULL, so that the query binds and _cp_find_stored_table_error can name them. `valid_from` is NULL
-- unless the table is a history, and `grouping` unless it has grouping sets.
CREATE OR REPLACE MACRO _cp_read_stored_rows(stored, group_by) AS TABLE
SELECT struct_pack(*COLUMNS(
    lambda _column: list_contains(_cp_lowercase_names(_cp_add_placeholder_column(group_by)), lower(_column))
)) AS __cp_key, for_class, try_cast(alpha AS DOUBLE) AS alpha, try_cast(n_cal AS BIGINT) AS n_cal,
    try_cast(threshold AS DOUBLE) AS threshold, try_cast(cp_rank AS BIGINT) AS cp_rank,
    try_cast(cp_pooled AS DOUBLE) AS cp_pooled, try_cast(cp_cluster AS BIGINT) AS cp_cluster,
    try_cast(cp_n_effective AS DOUBLE) AS cp_n_effective,
    try_cast(cp_steps AS STRUCT(max_units BIGINT, threshold DOUBLE)[]) AS cp_steps,
    try_cast(cp_design_effect AS DOUBLE) AS cp_design_effect,
    try_cast(cp_score AS DOUBLE) AS cp_score, try_cast(cp_format AS BIGINT) AS cp_format,
    try_cast(cp_adapted_alpha AS DOUBLE) AS cp_adapted_alpha,
    try_cast(cp_drift AS STRUCT(cut DOUBLE, n_below BIGINT, n_rows BIGINT)[]) AS cp_drift,
    try_cast(cp_rows_needed AS BIGINT) AS cp_rows_needed, _cp_read_settings(cp_settings) AS cp_settings,
    CASE WHEN bool_or(_cp_read_settings(stored_row.cp_settings)."time" IS NOT NULL) OVER () THEN valid_from END AS valid_from,
    CASE WHEN bool_or(_cp_read_settings(stored_row.cp_settings).grouping_sets IS NOT NULL) OVER () THEN "grouping"::VARCHAR END
        AS "grouping"
FROM (
    FROM query_table(stored)
    UNION ALL BY NAME
    SELECT NULL::BOOLEAN AS __cp_none, NULL AS for_class, NULL AS alpha, NULL AS n_cal, NULL AS threshold,
        NULL AS cp_rank, NULL AS cp_pooled, NULL AS cp_cluster, NULL AS cp_n_effective, NULL AS cp_steps,
        NULL AS cp_design_effect, NULL AS cp_score, NULL AS cp_format, NULL AS cp_settings, NULL AS cp_adapted_alpha,
        NULL AS cp_drift, NULL AS cp_rows_needed, NULL AS valid_from, NULL AS "grouping"
    WHERE false
) AS stored_row;

CREATE OR REPLACE MACRO _cp_format_corruption_error(table_kind, detail) AS
    'The ' || table_kind || ' is corrupt: ' || detail || '. Load the whole table as it was saved (Parquet and '
    'DuckDB keep it exactly), or create it again. [corrupt_table]';

-- The validation that both kinds of table share. `columns` and `required_columns` are in lower case.
CREATE OR REPLACE MACRO _cp_find_stored_table_error(
    table_kind, macro_name, required_columns, columns, types, format_version, row_count, expected_row_count, settings,
        group_by, allow_extra_groups
) AS CASE
    WHEN format_version > 2 THEN concat(
        'The ', table_kind, ' has format ', format_version,
            ', and this release reads formats 1 and 2. Upgrade cp_frames. [newer_format]')
    WHEN NOT list_has_all(columns, required_columns) THEN concat(
        'This table is no ', table_kind, ': it lacks the columns ',
        [_column FOR _column IN required_columns IF NOT list_contains(columns, _column)]::VARCHAR,
        '. Pass the table that ', macro_name, ' returned, with all its columns. [wrong_table_kind]')
    WHEN row_count = 0 THEN concat('The ', table_kind, ' is empty. Create it again from labelled rows. [empty_stored_table]')
    WHEN coalesce(settings.task, 'sets') = 'sets' AND NOT list_contains(_cp_list_methods(), settings.method) THEN concat(
        'The ', table_kind, ' uses method ''', settings.method,
            ''', which this release does not have. Upgrade cp_frames. [unknown_stored_method]')
    ELSE coalesce(
        _cp_format_corruption_error(table_kind, CASE
            WHEN settings IS NULL THEN 'it is truncated or was saved as text, and has lost its settings or their fields'
            WHEN settings.method || settings.per_class || settings.ties || settings.layout || settings.seed
                || settings.table_rows || len(settings.classes) || len(settings.group_by) IS NULL
                OR format_version = 2 AND NOT _cp_has_format_2_fields(settings, types[list_position(columns, 'cp_settings')])
                THEN 'column ''cp_settings'' has lost its fields'
            WHEN NOT list_contains(_cp_list_transforms(), settings.transform)
                THEN 'its transform is ' || _cp_quote_value(settings.transform)
            WHEN NOT list_has_all(columns, _cp_lowercase_names(settings.group_by))
                THEN 'it lacks a group column of ' || settings.group_by::VARCHAR
            WHEN row_count <> expected_row_count THEN format(
                'it {}, with {:,} rows of {:,}',
                if(row_count < expected_row_count, 'is truncated', 'has duplicate or added rows'), row_count,
                    expected_row_count::BIGINT)
        END),
        CASE
            WHEN NOT allow_extra_groups AND list_sort(_cp_lowercase_names(settings.group_by), 'ASC', 'NULLS LAST')
                <> list_sort(_cp_lowercase_names(_cp_to_text_list(group_by)), 'ASC', 'NULLS LAST')
            THEN concat(
                'The ', table_kind, ' has the groups [', _cp_quote_list(settings.group_by), '], but group_by names ',
                _cp_to_text_list(group_by)::VARCHAR, '. Pass the same group_by as to ', macro_name, '. [group_by_mismatch]')
            WHEN NOT list_has_all(_cp_lowercase_names(_cp_to_text_list(group_by)),
                _cp_lowercase_names(settings.group_by)) THEN replace(
                'The calibration has the groups [?], and SQL cannot take column names from a table. Pass '
                'group_by := [?] to report by them, or calibrated_by := [?] beside another group_by. [group_by_mismatch]',
                '?', _cp_quote_list(settings.group_by))
        END
    )
END;

CREATE OR REPLACE MACRO _cp_format_unknown_alpha_error(alpha, available) AS
    concat('The calibration has no alpha ', alpha, ', only ', available::VARCHAR,
        '. Use that, or calibrate again. [alpha_not_calibrated]');

CREATE OR REPLACE MACRO _cp_find_task_error(task, expected_task) AS invoke(
    lambda _macros: CASE
        WHEN _macros[task] IS NULL THEN _cp_format_corruption_error('calibration', 'its task is ''' || task || '''')
        WHEN task <> expected_task THEN concat(
            'This calibration gives ', task, ', not ', expected_task, '. Apply it with ', _macros[task][2],
            ', or calibrate with ', _macros[expected_task][1], '. [wrong_task]')
    END,
    MAP {
        'sets': ['cp_calibrate', 'cp_sets'], 'intervals': ['cp_calibrate_intervals', 'cp_predict_intervals'],
        'decisions': ['cp_calibrate_risk', 'cp_predict_decisions']
    }
);

CREATE OR REPLACE MACRO _cp_find_stored_groupings_error(stored_groupings, grouping_sets) AS CASE
    WHEN stored_groupings IS NULL THEN CASE WHEN grouping_sets IS NOT NULL THEN
        'grouping_sets has no effect, because the calibration has none. Omit it. [group_by_mismatch]'
    END
    WHEN lower(stored_groupings::VARCHAR) <> lower(_cp_parse_groupings(grouping_sets)::VARCHAR) THEN concat(
        'The calibration has grouping sets, and SQL cannot take column names from a table. Pass grouping_sets := [',
        list_aggregate(['[' || _cp_quote_list(_names) || ']' FOR _names IN stored_groupings], 'string_agg', ', '),
        ']. [group_by_mismatch]')
END;

-- `blocks` has the alpha, valid_from and settings of each settings row of a history, sorted. `variants` has
-- the distinct results of _cp_clear_variable_settings.
CREATE OR REPLACE MACRO _cp_find_history_error(blocks, variants, has_valid_times) AS coalesce(
    invoke(
        lambda _difference: 'The history''s calibrations differ in ' || _difference.name || ': ' || _difference.expected
            || ' and ' || _difference.actual
            || '. Stack only calibrations with the same method, groups, classes and columns. [mixed_history]',
        _cp_find_settings_difference(variants[1], variants[2])
    ),
    CASE WHEN NOT has_valid_times THEN
        _cp_format_corruption_error('calibration', 'column ''valid_from'' is missing, holds null, or has no time type')
    END,
    'The history has two calibrations that are valid from ' || [
        _block.valid_from::VARCHAR FOR _block, _index IN blocks
        IF _block.alpha = blocks[_index + 1].alpha AND _block.valid_from = blocks[_index + 1].valid_from
    ][1] || ', so a group has two thresholds at one instant. Remove one, or give it another valid_from. [repeated_valid_from]'
);

-- Validates a calibration and returns one row. `stored_rows` comes from _cp_read_stored_rows.
--   settings   those of the first alpha; in a history, of its latest calibration
--   levels     each alpha with its penalty, k_reg and design_effect, ascending; in a history, the latest ones
--   blocks     the alpha, valid_from, grouping and settings of every settings row, sorted in that order
--   instants   the distinct valid_from, ascending; empty unless the table is a history
--   group_count, strata_per_group
-- With `allow_extra_groups`, group_by may be a superset of the calibration's groups. With `task`, a calibration
-- of another task is an error. `grouping_sets` must be the calibration's, and settings.group_by has all their columns.
CREATE OR REPLACE MACRO _cp_read_header(calibration, stored_rows, group_by, allow_extra_groups, task := NULL, grouping_sets := NULL) AS TABLE
WITH __cp_summary AS (
    SELECT count(*) AS row_count, max(cp_format) AS format_version,
        list_sort(
            list({alpha: alpha, valid_from: valid_from, "grouping": "grouping", settings: cp_settings})
                FILTER (cp_settings IS NOT NULL),
            'ASC', 'NULLS LAST'
        ) AS stored,
        count(DISTINCT alpha) AS alpha_count, list_unique(list((alpha, valid_from, "grouping")))::BIGINT AS block_count,
        coalesce(list_sort(list_distinct(list(valid_from)), 'ASC', 'NULLS LAST'), []) AS instants,
        list_distinct(list(_cp_format_canonical_text(for_class))) AS stored_classes,
        list_unique(list(__cp_key))::BIGINT AS group_count, list_unique(list((valid_from, "grouping", __cp_key))) AS segment_count,
        list_unique(list((alpha, valid_from, "grouping", __cp_key, for_class))) AS stratum_count,
        count(for_class) AS class_row_count, count(valid_from) AS dated_row_count,
        bool_or(isnan(alpha + n_cal) IS NOT false OR isnan(threshold) IS NOT false) AS has_invalid_values,
        count(cp_steps) AS steps_row_count, count_if(NOT isnan(cp_pooled)) AS pooled_row_count,
        count(*) FILTER (isfinite(cp_design_effect) AND cp_design_effect >= 1) AS design_effect_count
    FROM query_table(stored_rows)
), __cp_header AS (
    SELECT *, _cp_lowercase_names(names) AS columns,
        if(settings.per_class = 'none', 1, len(settings.classes)) AS strata_per_group,
        coalesce(settings.task, 'sets') AS stored_task,
        list_distinct([_cp_clear_variable_settings(_entry.settings, len(instants) > 0) FOR _entry IN stored]) AS variants
    FROM (
        SELECT *, if(own_settings.grouping_sets IS NULL, own_settings,
            struct_update(own_settings, group_by := _cp_list_grouping_columns(own_settings.grouping_sets))) AS settings
        FROM (
            SELECT *, [_entry FOR _entry, _index IN stored IF _entry.alpha IS DISTINCT FROM stored[_index + 1].alpha] AS latest,
                coalesce(latest[1], stored[1]).settings AS own_settings
            FROM __cp_summary
        )
    ), _cp_describe_table(calibration)
)
SELECT struct_update(settings, task := stored_task) AS settings, group_count, strata_per_group, stored AS blocks, instants,
    [{
        alpha: _entry.alpha, penalty: _entry.settings.penalty, k_reg: _entry.settings.k_reg,
        design_effect: _entry.settings.design_effect
    } FOR _entry IN latest] AS levels
FROM __cp_header
WHERE _cp_raise_if_error(coalesce(
    CASE WHEN format_version <= 2 THEN coalesce(
        CASE WHEN settings."time" IS NOT NULL OR len(instants) > 0 THEN _cp_find_history_error(
            stored, variants, dated_row_count = row_count AND _cp_is_time_type(types[list_position(columns, 'valid_from')])
        ) END,
        _cp_find_task_error(stored_task, task::VARCHAR),
        CASE WHEN settings.method IS NOT NULL THEN _cp_find_stored_groupings_error(settings.grouping_sets, grouping_sets) END
    ) END,
    _cp_find_stored_table_error(
        'calibration', 'cp_calibrate', _cp_list_calibration_columns() || ['cp_format', 'cp_settings'], columns,
        types, format_version, row_count,
        list_sum([_entry.settings.table_rows FOR _entry IN stored])
            + greatest(0, block_count - len(stored)) * settings.table_rows,
        settings, group_by, allow_extra_groups
    ),
    _cp_format_corruption_error('calibration', CASE
        WHEN types[list_position(columns, 'threshold')] <> 'DOUBLE'
            THEN 'column ''threshold'' is not DOUBLE, so it was rounded'
        WHEN settings.weight IS NOT NULL AND steps_row_count < row_count THEN 'column ''cp_steps'' holds null'
        WHEN settings.weight IS NULL AND stored_task <> 'decisions' AND len(settings.group_by) > 0 AND pooled_row_count < row_count
            THEN 'column ''cp_pooled'' holds null, NaN or text'
        WHEN format_version = 2 AND NOT list_has_all(columns, ['cp_design_effect', 'cp_adapted_alpha', 'cp_drift'])
            THEN 'it lacks the column ''' || [
                _column FOR _column IN ['cp_design_effect', 'cp_adapted_alpha', 'cp_drift'] IF NOT list_contains(columns, _column)
            ][1] || ''''
        WHEN format_version = 2 AND coalesce(settings.unit, settings.weight) IS NOT NULL AND design_effect_count < row_count
            THEN 'column ''cp_design_effect'' must be a finite number of at least 1'
        WHEN has_invalid_values THEN 'column ''alpha'', ''n_cal'' or ''threshold'' holds null, NaN or text'
        WHEN list_unique([(_entry.alpha, _entry.valid_from, _entry."grouping") FOR _entry IN stored]) < len(stored)
            THEN 'it has duplicate rows, as when two tables are stacked'
        WHEN block_count > len(stored) THEN 'it is truncated: an alpha has lost its settings'
        WHEN settings.grouping_sets IS NOT NULL AND (
            block_count <> alpha_count * len(settings.grouping_sets) OR list_bool_or([
                _entry."grouping" IS DISTINCT FROM _cp_format_grouping(_entry.settings.group_by)
                    OR NOT list_contains(settings.grouping_sets, _entry.settings.group_by) FOR _entry IN stored
            ])
        ) THEN 'column ''grouping'' does not match its grouping sets'
        WHEN settings.grouping_sets IS NULL AND block_count <> alpha_count * greatest(1, len(instants))
            THEN 'its calibrations have different alphas'
        WHEN len(variants) > 1 THEN 'its alphas come from different models or options'
        WHEN strata_per_group > 1 AND (
            class_row_count < row_count OR NOT list_has_all([_cp_format_canonical_text(_class)
                FOR _class IN settings.classes], stored_classes)
        ) THEN 'for_class names classes other than ' || _cp_quote_list(settings.classes)
        WHEN stratum_count <> row_count OR alpha_count * segment_count * strata_per_group <> row_count
            THEN 'it has duplicate rows instead of others'
    END)
));
