-- The thresholds that apply to each new row, for every task.
--
-- A *segment* is a group; in a history, a group at one valid_from. Segments are numbered from 1 in the order of
-- valid_from, then of the group. A row's *instant index* is the number of the history's instants not after its time.

-- Each segment of `stored`: its __cp_key, valid_from, segment_index, group_index and instant_index.
CREATE OR REPLACE MACRO _cp_list_segments(stored) AS TABLE
SELECT *, row_number() OVER (ORDER BY valid_from ASC NULLS LAST, __cp_key ASC NULLS LAST) AS segment_index,
    dense_rank() OVER (ORDER BY __cp_key ASC NULLS LAST) AS group_index,
    dense_rank() OVER (ORDER BY valid_from ASC NULLS LAST) AS instant_index
FROM (SELECT DISTINCT __cp_key, valid_from FROM query_table(stored));

-- One row: the history's __cp_instants as epochs in the type of the column `time`, and in __cp_latest_segments
-- each group's latest segment at each instant.
CREATE OR REPLACE MACRO _cp_build_history_lookup(source, stored, "time") AS TABLE
WITH __cp_segments AS (
    FROM _cp_list_segments(stored)
), __cp_types AS (
    SELECT typeof(any_value(COLUMNS(["time"]))) AS time_type FROM query_table(source) WHERE false
), __cp_epochs AS (
    SELECT list(_cp_align_epoch(_cp_to_epoch(valid_from), typeof(valid_from), time_type) ORDER BY valid_from ASC NULLS LAST)
        AS __cp_instants
    FROM (SELECT DISTINCT valid_from FROM __cp_segments), __cp_types
    WHERE _cp_raise_if_error(CASE WHEN _cp_is_time_type(typeof(valid_from)) THEN
        _cp_find_time_type_error("time", time_type, typeof(valid_from))
    END)
), __cp_grid AS (
    SELECT group_index, instant_index,
        max(segment_index) OVER (PARTITION BY group_index ORDER BY instant_index ASC NULLS LAST) AS latest_segment
    FROM (SELECT DISTINCT group_index FROM __cp_segments) CROSS JOIN (SELECT DISTINCT instant_index FROM __cp_segments)
        LEFT JOIN __cp_segments USING (group_index, instant_index)
)
SELECT *, _cp_get_search_strides(len(__cp_instants)) AS __cp_instant_strides
FROM __cp_epochs, (
    SELECT list(latest_segment ORDER BY group_index ASC NULLS LAST, instant_index ASC NULLS LAST) AS __cp_latest_segments
    FROM __cp_grid
);

-- The rows of `source` with __cp_group_index, __cp_instant_index and __cp_segment_index, which is NULL where no
-- threshold applies. `time` is NULL for an undated calibration, whose only instant has the index 1.
CREATE OR REPLACE MACRO _cp_add_segment_index(source, stored, group_by, unseen, "time") AS TABLE
WITH __cp_undated AS (
    SELECT *, 1 AS __cp_instant_index, __cp_group_index AS __cp_segment_index
    FROM _cp_add_group_index(source, stored, group_by, unseen)
), __cp_history_lookup AS (
    FROM _cp_build_history_lookup(source, stored, "time")
), __cp_with_instants AS (
    SELECT *, _cp_search_last_below(__cp_instants, __cp_epoch, 0, len(__cp_instants), __cp_instant_strides)
        AS __cp_instant_index
    FROM (
        SELECT *, _cp_to_epoch(__cp_row_time) + 1 AS __cp_epoch
        FROM (SELECT *, COLUMNS(["time"]) AS __cp_row_time FROM _cp_add_group_index(source, stored, group_by, unseen))
    ) LEFT JOIN _cp_select_single_row('__cp_history_lookup') ON true
), __cp_dated AS (
    SELECT * EXCLUDE (__cp_instants, __cp_instant_strides, __cp_latest_segments, __cp_epoch, __cp_row_time)
    FROM (
        SELECT *, CASE WHEN __cp_instant_index > 0 THEN
            __cp_latest_segments[(__cp_group_index - 1) * len(__cp_instants) + __cp_instant_index]
        END AS __cp_segment_index
        FROM __cp_with_instants
    )
    WHERE CASE WHEN __cp_segment_index IS NOT NULL THEN true ELSE _cp_raise_if_error(CASE
        WHEN __cp_row_time IS NULL THEN _cp_format_null_time_error("time")
        WHEN unseen = 'error' THEN concat(
            'The history has no calibration for the group of a row at ', __cp_row_time, '. Calibrate with earlier ',
            'rows of it, or pass unseen := ''all'' to give such rows a prediction that excludes nothing. [unseen_group]')
    END) END
)
FROM query_table(if("time" IS NULL, '__cp_undated', '__cp_dated'));

-- The rows of `source` with __cp_segment_indices: their segment in each grouping, or NULL where it is unseen.
-- Segments are ordered by grouping, then by group, so the grouping is matched as the first group column.
CREATE OR REPLACE MACRO _cp_add_grouping_segments(source, stored, group_by, unseen) AS TABLE
WITH __cp_source_keys AS (
    SELECT '' AS __cp_grouping, COLUMNS(_cp_to_text_list(group_by)) FROM query_table(source)
), __cp_stored_keys AS (
    SELECT struct_concat({__cp_grouping: "grouping"}, __cp_key) AS __cp_key FROM query_table(stored)
), __cp_grouping_lookup AS (
    SELECT *, [
        {
            name: _cp_format_grouping(_grouping),
            is_used: [list_contains(_cp_lowercase_names(_grouping), lower(_name)) FOR _name IN __cp_group_columns.names[2:]],
            columns: struct_update(__cp_group_columns, names := [
                if(list_contains(_cp_lowercase_names(_grouping), lower(_name)), _name, '__cp_none')
                FOR _name IN __cp_group_columns.names
            ])
        } FOR _grouping IN __cp_stored_groupings
    ] AS __cp_groupings
    FROM _cp_build_group_lookup('__cp_source_keys', '__cp_stored_keys', ['__cp_grouping'] || _cp_to_text_list(group_by)),
        (SELECT any_value(cp_settings.grouping_sets) AS __cp_stored_groupings FROM query_table(stored))
), __cp_with_keys AS (
    SELECT *, [
        [_grouping.name] || [CASE WHEN _grouping.is_used[_index] THEN _text END FOR _text, _index IN __cp_texts]
        FOR _grouping IN __cp_groupings
    ] AS __cp_grouping_texts, [
        __cp_numbers[_cp_search_key(__cp_keys, _cp_make_group_key(_texts), __cp_group_strides)] FOR _texts IN __cp_grouping_texts
    ] AS __cp_segment_indices
    FROM (SELECT *, [unpack(_cp_format_canonical_text(COLUMNS(_cp_to_text_list(group_by))))] AS __cp_texts FROM query_table(source))
        LEFT JOIN _cp_select_single_row('__cp_grouping_lookup') ON true
)
FROM __cp_with_keys
WHERE CASE WHEN NOT _cp_has_null(__cp_segment_indices) THEN true ELSE _cp_raise_if_error(list_any_value([
    CASE WHEN __cp_segment_indices[_position] IS NULL THEN invoke(
        lambda _near_match, _columns: _cp_find_unseen_group_error(_row_texts, _near_match, _columns, unseen),
        __cp_normalized_texts[_cp_search_key(
            __cp_normalized_keys, _cp_make_group_key([_cp_normalize_text(_text) FOR _text IN _row_texts]), __cp_group_strides
        )],
        __cp_groupings[_position].columns
    ) END FOR _row_texts, _position IN __cp_grouping_texts
])) END;

-- One row, for _cp_add_row_thresholds:
--   settings, __cp_strata_per_group
--   __cp_levels              the selected alphas with their latest parameters
--   __cp_segment_thresholds  each segment's thresholds, by alpha and then class; then those of rows without a
--                            segment, for each instant index from 0
--   __cp_segment_instants    each segment's instant index
--   __cp_dated_settings      for each instant: the `levels`, `max_weight` and `precision` of its calibration
--   __cp_steps               the weighted steps, by segment, alpha and class
CREATE OR REPLACE MACRO _cp_read_thresholds(
    calibration, stored, task, group_by, alpha, unseen, weight, "time", grouping_sets := NULL
) AS TABLE
WITH __cp_stratum_rows AS (
    SELECT list(
        {stratum_threshold: threshold, pooled: cp_pooled, steps: cp_steps, instant: valid_from}
        ORDER BY valid_from ASC NULLS LAST, "grouping" ASC NULLS LAST, __cp_key ASC NULLS LAST, stratum.alpha ASC NULLS LAST,
            _cp_make_class_sort_key(for_class) ASC NULLS LAST
    ) AS strata
    FROM query_table(stored) AS stratum
    WHERE alpha IS NULL OR _cp_to_billionths(stratum.alpha) IN [_cp_to_billionths(_alpha) FOR _alpha IN _cp_parse_alphas(alpha)]
), __cp_chosen AS (
    SELECT *, [_cp_to_billionths(_level.alpha) FOR _level IN levels] AS known, if(
        alpha IS NULL, [1], [list_position(known, _cp_to_billionths(_alpha)) FOR _alpha IN _cp_parse_alphas(alpha)]
    ) AS selected, [_level.alpha FOR _level IN levels]::VARCHAR AS available,
        greatest(1, len(selected) * strata_per_group) AS segment_size, greatest(1, len(instants)) AS instant_count,
        range(0, len(strata), segment_size) AS segment_starts,
        [coalesce(list_position(instants, strata[_start + 1].instant), 1) FOR _start IN segment_starts] AS segment_instants
    FROM _cp_read_header(calibration, stored, group_by, false, task := task, grouping_sets := grouping_sets), __cp_stratum_rows
)
SELECT settings, strata_per_group AS __cp_strata_per_group, [levels[_item_index] FOR _item_index IN selected] AS __cp_levels,
    [
        [strata[_start + _item_index].stratum_threshold FOR _item_index IN generate_series(1, segment_size)]
        FOR _start IN segment_starts
    ] || [
        [
            coalesce(CASE WHEN unseen = 'pooled' THEN strata[_start + _item_index].pooled END, 'infinity')
            FOR _item_index IN generate_series(1, segment_size)
        ] FOR _start IN [segment_starts[list_position(segment_instants, _instant)] FOR _instant IN range(instant_count + 1)]
    ] AS __cp_segment_thresholds,
    segment_instants AS __cp_segment_instants,
    [
        {
            levels: [
                {alpha: _block.alpha, penalty: _block.settings.penalty, k_reg: _block.settings.k_reg}
                FOR _block IN [blocks[(_item_index - 1) * (len(blocks) // len(levels)) + _instant] FOR _item_index IN selected]
            ],
            max_weight: blocks[_instant].settings.weight_max, "precision": blocks[_instant].settings."precision"
        } FOR _instant IN generate_series(1, instant_count)
    ] AS __cp_dated_settings,
    [_stratum.steps FOR _stratum IN strata] AS __cp_steps
FROM __cp_chosen
WHERE _cp_raise_if_error(CASE
    WHEN alpha IS NULL AND len(levels) > 1 THEN concat(
        'The calibration has several alphas. Pass one, or alpha := ', available, ' for a column each. [alpha_required]')
    WHEN _cp_has_null(selected) THEN _cp_format_unknown_alpha_error(_cp_parse_alphas(alpha)[list_position(selected,
        NULL)], available)
    WHEN weight IS NULL AND settings.weight IS NOT NULL THEN concat(
        'The calibration is weighted. Name the new rows'' weight column, as in weight := ''', settings.weight,
            '''. [weight_required]')
    WHEN weight IS NOT NULL AND settings.weight IS NULL THEN
        'weight has no effect, as the calibration has no weights. Omit it. [unused_weight]'
    WHEN "time" IS NULL AND settings."time" IS NOT NULL THEN concat(
        'The calibration is dated. Name the new rows'' time column, as in "time" := ''', settings."time",
            '''. [time_required]')
    WHEN "time" IS NOT NULL AND settings."time" IS NULL THEN
        '"time" has no effect, because the calibration is not dated. Omit it. [unused_time]'
END);

-- Adds __cp_row_thresholds, by alpha and then class, and __cp_settings_index into __cp_dated_settings. `source` has
-- the columns of `metadata`, which come from _cp_read_thresholds, and __cp_weight. With weights, each threshold is
-- that of the first step that reaches the row's weight. With grouping sets, it is the largest over the groupings.
CREATE OR REPLACE MACRO _cp_add_row_thresholds(
    source, metadata, stored, group_by, unseen, weight, "time", grouping_sets := NULL
) AS TABLE
WITH __cp_with_segments AS (
    SELECT *, if("time" IS NULL, 1, coalesce(__cp_segment_instants[__cp_segment_index], greatest(1, __cp_instant_index)))
        AS __cp_settings_index
    FROM _cp_add_segment_index(source, stored, group_by, unseen, "time")
), __cp_unweighted AS (
    SELECT *, __cp_segment_thresholds[coalesce(__cp_segment_index, len(__cp_segment_instants) + 1 + __cp_instant_index)]
        AS __cp_row_thresholds
    FROM __cp_with_segments
), __cp_step_index AS (
    SELECT [[_step.max_units FOR _step IN _steps] FOR _steps IN __cp_steps] AS __cp_step_max_units,
        _cp_get_search_strides(list_max([len(_steps) FOR _steps IN __cp_steps])) AS __cp_strides,
        [_dated.max_weight FOR _dated IN __cp_dated_settings] AS __cp_max_weights
    FROM query_table(metadata)
), __cp_weighted AS (
    SELECT *, [
        coalesce(__cp_steps[_stratum][invoke(
            lambda _max_units, _units: _cp_search_last_below(_max_units, _units, 0, len(_max_units), __cp_strides),
            __cp_step_max_units[_stratum], _cp_to_weight_units(__cp_weight, __cp_max_weights[__cp_settings_index])
        ) + 1].threshold, 'infinity')
        FOR _stratum IN [
            (__cp_segment_index - 1) * len(__cp_levels) * __cp_strata_per_group + _item_index
            FOR _item_index IN generate_series(1, len(__cp_levels) * __cp_strata_per_group)
        ]
    ] AS __cp_row_thresholds
    FROM __cp_with_segments LEFT JOIN _cp_select_single_row('__cp_step_index') ON true
), __cp_overlapping AS (
    SELECT *, [
        list_max([
            __cp_segment_thresholds[coalesce(_segment, len(__cp_segment_thresholds))][_stratum]
            FOR _segment IN __cp_segment_indices
        ]) FOR _stratum IN generate_series(1, len(__cp_levels) * __cp_strata_per_group)
    ] AS __cp_row_thresholds
    FROM _cp_add_grouping_segments(source, stored, group_by, unseen)
)
FROM query_table(CASE
    WHEN grouping_sets IS NOT NULL THEN '__cp_overlapping' WHEN weight IS NULL THEN '__cp_unweighted' ELSE '__cp_weighted'
END);
