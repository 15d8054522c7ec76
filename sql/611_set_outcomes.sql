-- Prediction sets in the gate: where they are, whether each holds its label, and how large it is.

CREATE OR REPLACE MACRO _cp_find_sets_type_error(name, type, boolean_classes) AS CASE
    WHEN type SIMILAR TO 'BOOLEAN\[[0-9]+\]' OR type = 'BOOLEAN[]' AND NOT boolean_classes THEN concat(
        'Column ''', name, ''' is a Boolean mask, which does not identify the class of each element. ',
        'Give each set as a list of labels. [boolean_mask_sets]')
    WHEN NOT ends_with(type, ']') OR _cp_get_type_kind(regexp_replace(type, '\[\d*\]$', '')) = 'nested' THEN concat(
        'Column ''', name, ''' has type ', type, ', but sets are lists of labels.',
        if(type IN ('VARCHAR', 'JSON'), ' For JSON text, cast it first: ::JSON::VARCHAR[].', ''), ' [invalid_set_type]')
END;

CREATE OR REPLACE MACRO _cp_find_mask_columns(columns, sets) AS [
    _column.name FOR _column IN columns
    IF _column.type = 'BOOLEAN' AND starts_with(lower(_column.name), lower(sets::VARCHAR) || '_')
];

-- The plan for sets. A location is at `list_index` among the table's set columns, or is a mask, where `flags`
-- has each class's index among the mask columns.
CREATE OR REPLACE MACRO _cp_plan_sets(description, per_class, sets) AS TABLE
WITH __cp_described AS (
    SELECT *, list_filter(columns, lambda _column: _cp_is_prediction_column(_column.name, sets)) AS lists,
        _cp_lowercase_names([_column.name FOR _column IN lists]) AS list_names,
        _cp_find_mask_columns(columns, sets) AS masks
    FROM query_table(description)
), __cp_located AS (
    SELECT *, [
        list_filter(
            [{
                nominal_alpha: _level.alpha, name: _name, list_index: list_position(list_names, lower(_name)),
                flags: CASE WHEN len(masks) >= len(class_texts) THEN
                    [list_position(masks, _name || '_' || _class) FOR _class IN class_texts]
                END
            } FOR _name IN [sets || '_' || _level.alpha, CASE WHEN len(levels) = 1 THEN sets::VARCHAR END]],
            lambda _entry: _entry.list_index IS NOT NULL OR list_count(_entry.flags) = len(class_texts)
        ) FOR _level IN levels
    ] AS candidates, [_all[1] FOR _all IN candidates] AS locations
    FROM __cp_described
)
SELECT * EXCLUDE (columns, list_names, candidates, error_message),
    coalesce(per_class::VARCHAR = 'true', mode IN ('class', 'max')) AS by_class
FROM __cp_located
WHERE _cp_raise_if_error(CASE
    WHEN error_message IS NOT NULL THEN error_message
    WHEN _cp_get_type_kind(label_type) = 'nested' THEN
        concat('Label column ''', label_name, ''' has type ', label_type, '. Give each row one label. [nested_label_column]')
    WHEN len(candidates[1]) > 1 THEN concat(
        'Both ''', candidates[1][1].name, ''' and ''', candidates[1][2].name, ''' could be the sets of alpha ',
        levels[1].alpha, '. Drop or rename the ones that are not to be checked. [ambiguous_set_columns]')
    WHEN NOT _cp_has_null(locations) THEN list_any_value([
        _cp_find_sets_type_error(_list.name, _list.type, 'BOOLEAN' IN (label_type, class_type))
        FOR _list IN [lists[_entry.list_index] FOR _entry IN locations]
    ])
    WHEN len(levels) > 1 AND list_contains(list_names, lower(sets::VARCHAR)) THEN concat(
        'The calibration has several alphas, and column ''', sets, ''' does not identify its alpha. ',
        'Pass that one as alpha. [ambiguous_set_alpha]')
    ELSE _cp_format_missing_column_error(
        'prediction-set', if(len(levels) = 1, sets::VARCHAR, sets || '_' || levels[list_position(locations, NULL)].alpha), names)
END);

-- A list or array as a list. Anything else gives a NULL list of labels, so that the query binds
-- and _cp_plan_sets can raise its error.
CREATE OR REPLACE MACRO _cp_cast_to_set(value, label) AS cast_to_type(
    CASE WHEN ends_with(typeof(value), ']') THEN value END,
    from_json('null', to_json([
        if(ends_with(_cp_get_type(value), ']'), regexp_replace(_cp_get_type(value), '\[\d*\]$', ''), _cp_get_type(label))
    ]))
);

CREATE OR REPLACE MACRO _cp_format_flag(value) AS
    CASE WHEN typeof(value) <> 'BOOLEAN' THEN '' WHEN try_cast(value AS BOOLEAN) THEN '1' ELSE '0' END;

-- The text labels that denote NULL, given a calibration's `class_texts`.
CREATE OR REPLACE MACRO _cp_get_null_markers(class_texts) AS invoke(
    lambda _classes: [
        _marker FOR _marker IN ['', 'NA', 'N/A', 'NaN', 'nan', 'null', 'NULL'] IF NOT list_contains(_classes, lower(_marker))
    ],
    _cp_lowercase_names(class_texts)
);

-- The rows of `labelled` with a list __cp_set_* for each column that may hold sets, and __cp_mask: the mask
-- columns as text, such as '011'.
CREATE OR REPLACE MACRO _cp_normalize_sets(labelled, sets) AS TABLE
SELECT *, _cp_cast_to_set(
    COLUMNS(lambda _column: _cp_is_prediction_column(_column, sets) OR _column = '__cp_none'), __cp_first
) AS '__cp_set_\0', concat(unpack(_cp_format_flag(COLUMNS(
    lambda _column: starts_with(lower(_column), lower(sets::VARCHAR) || '_') OR _column = '__cp_no_time'
)))) AS __cp_mask
FROM query_table(labelled);

-- The condition is a constant, which skips the aggregates of the placeholder column.
CREATE OR REPLACE MACRO _cp_aggregate_set_outcomes(labels, label, class_count) AS CASE
    WHEN NOT contains(typeof(any_value(struct_pack(labels))), '__cp_set___cp_none') THEN {
        covered: count_if(cp_covers(labels, label)), labels: sum(len(labels)), non_empty_count: count_if(len(labels) > 0),
        single: count_if(len(labels) = 1), "full": count_if(len(labels) >= class_count),
        covered_full: count_if(cp_covers(labels, label) AND len(labels) >= class_count)
    }
END;

-- The counts of sets, with an item of __cp_outcomes for each set column and the mask in __cp_flags. __cp_class splits
-- the counts where the report or the calibration is per class, and always for unknown labels.
CREATE OR REPLACE MACRO _cp_count_sets(scored, plan, classes, groups, "time", is_dated, every, unit) AS TABLE
WITH __cp_keys AS (
    SELECT *,
        CASE WHEN __cp_is_split_by_class OR __cp_label NOT IN (SELECT value FROM query_table(classes) WHERE value IS NOT NULL)
            AND __cp_class_count > 0 THEN __cp_label
        END AS __cp_class,
        CASE WHEN __cp_label IS NOT NULL THEN __cp_mask END AS __cp_flags
    FROM _cp_add_count_keys(scored, "time", every, unit), (
        SELECT by_class OR mode <> 'none' OR len(masks) > 0 AS __cp_is_split_by_class, len(class_texts) AS __cp_class_count
        FROM query_table(plan)
    )
), __cp_counted AS (
    SELECT COLUMNS(_cp_list_count_keys(groups, "time", is_dated, unit)), count(*) AS __cp_rows,
        [unpack(_cp_aggregate_set_outcomes(COLUMNS('^__cp_set_'), __cp_label, __cp_class_count))] AS __cp_outcomes,
        NULL::BOOLEAN AS __cp_none
    FROM __cp_keys
    GROUP BY ALL
), __cp_without_markers AS (
    SELECT * EXCLUDE (__cp_null_markers, __cp_is_marker) REPLACE (
        CASE WHEN NOT __cp_is_marker THEN __cp_class END AS __cp_class,
        CASE WHEN NOT __cp_is_marker THEN __cp_flags END AS __cp_flags
    )
    FROM (
        SELECT *, coalesce(list_contains(__cp_null_markers, __cp_class::VARCHAR), false) AS __cp_is_marker
        FROM __cp_counted, (SELECT _cp_get_null_markers(class_texts) AS __cp_null_markers FROM query_table(plan))
    )
)
FROM _cp_complete_count_keys('__cp_without_markers', "time", is_dated, unit);

-- What _cp_aggregate_set_outcomes gives, for `n` rows with the same mask and the class at `class_index`.
CREATE OR REPLACE MACRO _cp_compute_mask_outcomes(flags, columns, class_index, n) AS invoke(
    lambda _size: {
        covered: if(flags[columns[class_index]] = '1', n, 0), labels: n * _size, non_empty_count: if(_size > 0, n, 0),
        single: if(_size = 1, n, 0), "full": if(_size = len(columns), n, 0),
        covered_full: if(_size = len(columns) AND class_index IS NOT NULL, n, 0)
    },
    len([_column FOR _column IN columns IF flags[_column] = '1'])
);

-- The rows of `matched` once for each alpha, with that alpha's outcome over the labelled rows.
CREATE OR REPLACE MACRO _cp_expand_set_counts(matched, plan) AS TABLE
SELECT * EXCLUDE (outcome), outcome.covered AS __cp_covered, outcome.full AS __cp_full,
    outcome.covered_full AS __cp_covered_full, outcome.labels AS __cp_sum_labels,
    outcome.non_empty_count AS __cp_sum_non_empty, outcome.single AS __cp_sum_single, outcome.full AS __cp_sum_full
FROM (
    SELECT * EXCLUDE (outcomes, location, by_class, mode), location.nominal_alpha,
        CASE WHEN by_class THEN class END AS for_class, if(mode = 'none', 0, class_index) AS stratum_class_index,
        CASE WHEN flags IS NOT NULL THEN if(
            location.list_index IS NOT NULL, outcomes[location.list_index],
            _cp_compute_mask_outcomes(flags, location.flags, class_index, total_count)
        ) END AS outcome
    FROM query_table(matched), (SELECT by_class, mode, unnest(locations) AS location FROM query_table(plan))
);

-- The rows of `totals` with the report columns of sets in the struct __cp_task_report.
CREATE OR REPLACE MACRO _cp_add_set_columns(totals, calibration) AS TABLE
SELECT *, {
    mean_size: __cp_sum_labels / nonzero_count, share_empty: (nonzero_count - __cp_sum_non_empty) / nonzero_count,
    share_single: __cp_sum_single / nonzero_count,
    share_full: CASE WHEN calibration IS NOT NULL THEN __cp_sum_full / nonzero_count END
} AS __cp_task_report, __cp_sum_labels / nonzero_count AS __cp_size
FROM query_table(totals);
