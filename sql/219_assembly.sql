-- From scored rows to a calibration table: the steps that every task shares.
--
-- A *block* is one whole calibration within a table, with a settings row for each alpha.

-- One row: `shared`, the stored settings with the column names as `source` spells them, and defaults
-- for the fields that a task sets with struct_update.
CREATE OR REPLACE MACRO _cp_create_settings(source, task, label, group_by, delta, weight, unit) AS TABLE
WITH __cp_resolved AS (
    SELECT *, _cp_find_name_indices([label::VARCHAR, weight::VARCHAR, unit::VARCHAR] || _cp_to_text_list(group_by), names)
            AS name_indices,
        [names[_index] FOR _index IN name_indices] AS column_names,
        [_index FOR _index IN name_indices[4:] IF _cp_get_type_kind(types[_index]) = 'nested'][1] AS nested
    FROM _cp_describe_table(source)
)
SELECT struct_update(
    cast_to_type({method: NULL}, _cp_cast_to_type_name(NULL, _cp_get_settings_type('VARCHAR'))),
    task := task, per_class := 'none', group_by := column_names[4:], label := column_names[1], layout := 'columns',
    prefix := '', ties := 'keep', seed := 0::BIGINT, delta := _cp_parse_number(delta), weight := column_names[2],
    "precision" := 'float64', unit := column_names[3], multi_label := false
) AS shared
FROM __cp_resolved
WHERE _cp_raise_if_error(coalesce(
    _cp_find_nested_column_error('Group', names[nested], types[nested]),
    _cp_find_nested_column_error('Unit', column_names[3], types[name_indices[3]])
));

-- The rows of `results`, or an error if there are none. A join could skip its guard on empty
-- input; a branch of a union is always read.
CREATE OR REPLACE MACRO _cp_validate_not_empty(results) AS TABLE
FROM query_table(results)
UNION ALL BY NAME
SELECT NULL AS key FROM query_table(results)
HAVING NOT _cp_raise_if_error(CASE WHEN count(*) = 0 THEN
    'The calibration data is empty. Pass labelled rows that the model was not trained on. [empty_calibration_data]'
END);

-- The stored table. `strata` has block, key, class_index (0 where pooled), level, penalty, k_reg, weight_max and
-- design_effect, and the stored columns from n_cal to cp_drift. `settings` has one row with `shared`. `blocks`
-- has a row for each `block`, with its __cp_valid_from.
CREATE OR REPLACE MACRO _cp_assemble_table(strata, settings, blocks, group_by, is_dated, has_groupings := false) AS TABLE
WITH __cp_keyed AS (
    SELECT * REPLACE (_cp_reorder_fields(key, _cp_add_placeholder_column(group_by)) AS key) FROM _cp_validate_not_empty(strata)
), __cp_sorted_by_key AS (
    SELECT *, key AS sort_key FROM __cp_keyed
), __cp_sorted_by_grouping AS (
    -- Each grouping is sorted by its own columns, in its own order.
    SELECT __cp_stratum.*, list_select(
        __cp_field_keys, _cp_find_name_indices(shared.grouping_sets[__cp_stratum.block], _cp_to_text_list(group_by))
    ) AS sort_key
    FROM (
        SELECT __cp_stratum, [unpack(_cp_make_group_key([COLUMNS(* EXCLUDE (__cp_stratum))]))] AS __cp_field_keys
        FROM (SELECT __cp_stratum, unnest(key) FROM __cp_keyed AS __cp_stratum)
    ), query_table(settings)
), __cp_numbered AS (
    SELECT *, row_number() OVER same_level AS row_rank, count(*) OVER same_level AS stratum_count
    FROM query_table(if(has_groupings, '__cp_sorted_by_grouping', '__cp_sorted_by_key'))
    WINDOW same_level AS (
        PARTITION BY level, block ORDER BY sort_key ASC NULLS LAST, class_index ASC NULLS LAST
        ROWS BETWEEN UNBOUNDED PRECEDING AND UNBOUNDED FOLLOWING
    )
)
SELECT COLUMNS(lambda _column: NOT starts_with(_column, '__cp_')) FROM (
    SELECT unnest(_cp_make_named_struct(
            if(has_groupings, 'grouping', '__cp_ungrouped'), _cp_format_grouping(shared.grouping_sets[block])
        )),
        unnest(key), unnest(_cp_make_named_struct(if(is_dated, 'valid_from', '__cp_undated'), __cp_valid_from)),
        shared.classes[class_index] AS for_class, level AS alpha, n_cal, threshold, cp_rank, cp_rows_needed, cp_pooled,
        NULL::BIGINT AS cp_cluster, cp_n_effective, cp_steps, cp_design_effect, cp_adapted_alpha, cp_drift, 2 AS cp_format,
        CASE WHEN row_rank = 1 THEN struct_update(
            shared, penalty := stratum.penalty, k_reg := stratum.k_reg, weight_max := weight_max, table_rows := stratum_count,
            design_effect := design_effect, group_by := coalesce(shared.grouping_sets[block], shared.group_by)
        ) END AS cp_settings
    FROM __cp_numbered AS stratum LEFT JOIN query_table(blocks) USING (block), query_table(settings)
    ORDER BY if(has_groupings, stratum.block, 0) ASC NULLS LAST, stratum.level ASC NULLS LAST, stratum.block ASC NULLS LAST,
        stratum.row_rank ASC NULLS LAST
);

-- The `strata` of _cp_assemble_table, from scored rows with __cp_block.
CREATE OR REPLACE MACRO _cp_compute_strata(
    scored, settings, group_by, alpha, per_class, delta, weight, unit, is_calibrated, tail_count, is_rolling
) AS TABLE
WITH __cp_ranked AS (
    FROM _cp_compute_split_thresholds(
        scored, (SELECT len(shared.classes) FROM query_table(settings)), group_by, per_class::VARCHAR <> 'false',
        alpha, is_calibrated, delta, tail_count, is_rolling
    )
), __cp_weighted AS (
    FROM _cp_compute_weighted_thresholds(scored, group_by, alpha, weight, tail_count)
), __cp_class_grid AS (
    SELECT * REPLACE (coalesce(n_cal, 0) AS n_cal, coalesce(cp_rank, 1) AS cp_rank, CASE
        WHEN per_class::VARCHAR = 'max'
        THEN max(coalesce(threshold, 'infinity')) OVER (PARTITION BY pooled, block, key, level)
        ELSE coalesce(threshold, 'infinity')
    END AS threshold)
    FROM (
        SELECT grid.*, observed.* EXCLUDE (pooled, block, key, level, class_index, penalty, k_reg)
        FROM (
            FROM (SELECT DISTINCT stratum.pooled, stratum.block, stratum.key, stratum.level, stratum.penalty, stratum.k_reg
                FROM __cp_ranked AS stratum),
                (SELECT unnest(generate_series(1, len(shared.classes))) AS class_index FROM query_table(settings))
        ) AS grid
        LEFT JOIN __cp_ranked AS observed ON grid.key IS NOT DISTINCT FROM observed.key AND grid.block = observed.block
            AND grid.pooled = observed.pooled AND grid.level = observed.level AND grid.class_index = observed.class_index
    )
), __cp_stratum_rows AS (
    FROM query_table(CASE
        WHEN weight IS NOT NULL THEN '__cp_weighted'
        WHEN per_class::VARCHAR <> 'false' THEN '__cp_class_grid'
        ELSE '__cp_ranked'
    END)
), __cp_with_fallback AS (
    SELECT *, CASE WHEN len(_cp_to_text_list(group_by)) > 0 THEN
        max(threshold) FILTER (pooled) OVER (PARTITION BY block, level, class_index)
    END AS cp_pooled, _cp_compute_min_row_count(_cp_get_stratum_alpha(level, tail_count), _cp_parse_number(delta)) AS min_row_count
    FROM _cp_add_design_effects(
        '__cp_stratum_rows', if(weight IS NULL, '__cp_ranked', '__cp_stratum_rows'), scored,
        per_class::VARCHAR <> 'false', unit, weight
    )
    QUALIFY NOT pooled
)
SELECT stratum.* REPLACE (CASE WHEN NOT is_rolling THEN design_effect END AS design_effect), cp_drift,
    CASE WHEN is_calibrated AND n_cal < min_row_count THEN min_row_count END AS cp_rows_needed,
    CASE WHEN is_rolling THEN _cp_get_stratum_alpha(level, tail_count) END AS cp_adapted_alpha
FROM __cp_with_fallback AS stratum LEFT JOIN _cp_summarize_drift_values(scored, alpha) AS reference
    ON stratum.block = reference.block AND stratum.key IS NOT DISTINCT FROM reference.key;

-- A task's calibration table. `settings` has one row with `shared` (see _cp_create_settings). `scored` has:
--   __cp_key          struct_pack(*COLUMNS(_cp_add_placeholder_column(group_by)))
--   __cp_class_index  the row's index into shared.classes, which is read unless per_class is false
--   __cp_score, __cp_weight, __cp_unit
--   __cp_drift_value  the model's output; NULL in all but one of a row's strata
--   __cp_alpha, __cp_penalty, __cp_k_reg  the tuned parameters, else NULL::DOUBLE, NULL::DOUBLE and NULL::BIGINT
--   __cp_time, __cp_label_time  read only with "window": COLUMNS(_cp_get_column_or_placeholder("time")), and so on
-- With "window", `scored` has only the labelled rows of `source`. Two-sided thresholds take per_class := true
-- and tail_count := 2. With grouping_sets, `group_by` is _cp_list_group_columns(NULL, grouping_sets), here and in
-- `scored` and `settings`.
CREATE OR REPLACE MACRO _cp_build_calibration(
    source, scored, settings, group_by, alpha, per_class, delta, weight, unit, is_calibrated := true, tail_count := 1,
    "time" := NULL, valid_from := NULL, every := NULL, "window" := NULL, learning_rate := NULL, label_time := NULL,
    previous := NULL, grouping_sets := NULL
) AS TABLE
WITH __cp_single_block AS NOT MATERIALIZED (
    SELECT *, 0 AS __cp_block FROM query_table(scored)
), __cp_groupings AS NOT MATERIALIZED (
    FROM _cp_expand_groupings(scored, group_by, grouping_sets)
), __cp_grouping_settings AS (
    SELECT struct_update(shared, grouping_sets := [
        list_select(shared.group_by, _cp_find_name_indices(_grouping, shared.group_by))
        FOR _grouping IN _cp_parse_groupings(grouping_sets)
    ]) AS shared
    FROM query_table(settings)
), __cp_undated_blocks AS (
    SELECT 0 AS block, NULL::DATE AS __cp_valid_from
), __cp_dated_blocks AS (
    SELECT 0 AS block, __cp_valid_from FROM _cp_align_valid_from(source, "time", valid_from)
), __cp_dated_settings AS (
    SELECT struct_update(
        shared, "time" := coalesce(names[_cp_find_name_indices(["time"], names)[1]], "time"),
        every := CASE WHEN "window" IS NOT NULL THEN _cp_parse_period(every) END, "window" := "window"::BIGINT,
        learning_rate := _cp_parse_number(learning_rate),
        label_time := names[_cp_find_name_indices([label_time::VARCHAR], names)[1]],
        -- Later periods are calibrated on the rows that earlier ones are checked on.
        fingerprints := CASE WHEN "window" IS NULL THEN shared.fingerprints END
    ) AS shared
    FROM query_table(settings), _cp_describe_table(source)
), __cp_previous AS (
    FROM query_table(previous)
), __cp_previous_strata AS (
    FROM _cp_read_previous_strata(
        CASE WHEN previous IS NOT NULL THEN '__cp_previous' END, scored, '__cp_dated_settings', group_by, alpha
    )
), __cp_periods AS (
    FROM _cp_plan_periods(source, '__cp_previous_strata', "time", every, "window")
), __cp_rolling_blocks AS (
    SELECT block, _cp_from_epoch(starts[block], prototype) AS __cp_valid_from
    FROM (SELECT *, unnest(generate_series(1, len(starts))) AS block FROM __cp_periods)
), __cp_with_periods AS (
    FROM _cp_add_period_indices(scored, '__cp_periods', "time", label_time)
), __cp_windows AS NOT MATERIALIZED (
    FROM _cp_expand_windows(
        '__cp_with_periods', '__cp_periods', '__cp_previous_strata', group_by,
        len(_cp_to_text_list(alpha)) * if(per_class::VARCHAR = 'false', 1, (SELECT len(shared.classes) FROM query_table(settings))),
        "window"
    )
), __cp_computed_strata AS (
    FROM _cp_compute_strata(
        CASE WHEN grouping_sets IS NOT NULL THEN '__cp_groupings' WHEN "window" IS NULL THEN '__cp_single_block' ELSE '__cp_windows' END,
        settings, group_by, alpha, per_class, delta, weight, unit, is_calibrated, tail_count, "window" IS NOT NULL
    )
), __cp_assembled AS (
    FROM _cp_assemble_table(
        '__cp_computed_strata',
        CASE WHEN grouping_sets IS NOT NULL THEN '__cp_grouping_settings' WHEN "time" IS NULL THEN settings ELSE '__cp_dated_settings' END,
        CASE WHEN "time" IS NULL THEN '__cp_undated_blocks' WHEN "window" IS NULL THEN '__cp_dated_blocks' ELSE '__cp_rolling_blocks' END,
        group_by, "time" IS NOT NULL, has_groupings := grouping_sets IS NOT NULL
    )
), __cp_extended AS (
    FROM _cp_extend_history(
        '__cp_assembled', '__cp_computed_strata', '__cp_previous', '__cp_previous_strata', '__cp_periods', group_by, every, "window"
    )
)
FROM query_table(_cp_get_validated_value(
    coalesce(
        _cp_find_dating_error("time", valid_from, every, "window", learning_rate, label_time, previous),
        CASE WHEN "window" IS NOT NULL AND (weight IS NOT NULL OR NOT is_calibrated) THEN
            _cp_format_rolling_error('weights or an uncalibrated method')
        END,
        _cp_find_group_name_error(group_by, _cp_list_calibration_columns() || CASE
            WHEN grouping_sets IS NOT NULL THEN ['grouping'] WHEN "time" IS NOT NULL THEN ['valid_from'] ELSE []
        END)
    ),
    if(previous IS NULL, '__cp_assembled', '__cp_extended')
));
