-- Prediction sets for new rows.

CREATE OR REPLACE MACRO _cp_list_set_columns(name, alpha) AS CASE
    WHEN len(_cp_to_text_list(alpha)) > 1 THEN [name || '_' || _alpha::VARCHAR FOR _alpha IN _cp_parse_alphas(alpha)]
    ELSE [name]
END;

-- A macro must name its columns before it reads a row, so a mask's classes come from the arguments.
CREATE OR REPLACE MACRO _cp_list_mask_classes(probs, classes, prefix) AS invoke(
    lambda _texts: list_select(
        _texts, list_grade_up([_cp_make_class_sort_key(_formatted) FOR _formatted IN _texts], 'ASC', 'NULLS LAST')
    ),
    CASE
        WHEN classes IS NOT NULL THEN _cp_to_text_list(classes)
        WHEN len(_cp_to_text_list(probs)) = 1 THEN ['0', '1']
        ELSE [_name[length(coalesce(prefix, '')) + 1:] FOR _name IN _cp_to_text_list(probs)]
    END
);

CREATE OR REPLACE MACRO _cp_list_mask_columns(name, alpha, probs, classes, prefix) AS invoke(
    lambda _sets, _classes: flatten([[_set || '_' || _entry FOR _entry IN _classes] FOR _set IN _sets]),
    _cp_list_set_columns(name, alpha), _cp_list_mask_classes(probs, classes, prefix)
);

-- JSON that maps each of `names` to its index, or to the index's type, in objects of 64 names. DuckDB's planner
-- copies a struct's type for each field that it unnests, so one struct of all names would take quadratic time.
CREATE OR REPLACE MACRO _cp_format_name_chunks(names, is_type) AS invoke(
    lambda _names: to_json(map_from_entries([
        ('chunk_' || _start, map_from_entries([
            (_name, if(is_type, 'BIGINT', (_start + _offset)::VARCHAR)) FOR _name, _offset IN _names[_start + 1:_start + 64]
        ])) FOR _start IN range(0, len(_names), 64)
    ])),
    names
);

-- The user's columns of `source`, and a column for each of `names` with that item of __cp_values.
CREATE OR REPLACE MACRO _cp_add_output_columns(source, names, inputs) AS TABLE
WITH __cp_numbered_names AS (
    SELECT unnest(COLUMNS(*)) FROM (
        SELECT unnest(__cp_chunks) FROM (
            SELECT from_json(_cp_format_name_chunks(names, false), _cp_format_name_chunks(names, true)) AS __cp_chunks
        )
    )
)
SELECT __cp_kept.* EXCLUDE (__cp_values), __cp_kept.__cp_values[COLUMNS(__cp_value_indices.*)]
FROM (
    SELECT COLUMNS(lambda _column: _cp_is_passthrough_column(_column, names)), __cp_values
    FROM query_table(_cp_get_validated_value(coalesce(_cp_find_overwrite_error(names, inputs), CASE WHEN len(names) > 5000 THEN
        format('{:,} mask columns is over the limit of 5,000. Use lists. [over_limit]', len(names))
    END), source))
) AS __cp_kept LEFT JOIN _cp_select_single_row('__cp_numbered_names') AS __cp_value_indices ON true;

CREATE OR REPLACE MACRO _cp_find_sets_error(
    probs, classes, prefix, alpha, include_last_label, non_empty, unseen, u, id, name, output, weight
) AS coalesce(
    _cp_find_probs_error(probs, classes, prefix),
    CASE WHEN alpha IS NOT NULL THEN _cp_find_alphas_error(alpha) END,
    _cp_find_choice_error('include_last_label', include_last_label, ['true', 'false', 'randomized']),
    _cp_find_choice_error('non_empty', non_empty, ['true', 'false']),
    _cp_find_choice_error('unseen', unseen, ['all', 'error', 'pooled']),
    _cp_find_choice_error('output', output, ['list', 'mask']),
    _cp_find_output_name_error(name),
    _cp_find_draws_error(include_last_label::VARCHAR = 'randomized', 'include_last_label := ''randomized''', u, id),
    CASE WHEN unseen = 'pooled' AND weight IS NOT NULL THEN
        'A weighted calibration has no pooled threshold. Use unseen := ''all''. [pooled_with_weight]'
    END
);

-- An uncalibrated method compares strictly. A stored -infinity, which keeps nothing, becomes finite.
CREATE OR REPLACE MACRO _cp_adjust_threshold(threshold, method, slack) AS
    if(_cp_is_calibrated(method) OR isinf(threshold), greatest(threshold, -1e300) + slack, nextafter(threshold, -1));

CREATE OR REPLACE MACRO cp_sets(
    source, calibration, probs := NULL, classes := NULL, prefix := NULL, group_by := NULL, alpha := NULL,
    include_last_label := true, non_empty := false, unseen := 'all', u := NULL, id := NULL,
    name := 'prediction_set', output := 'list', weight := NULL, "time" := NULL, grouping_sets := NULL
) AS TABLE
WITH __cp_source AS NOT MATERIALIZED (
    FROM query_table(source)
), __cp_calibration AS (
    FROM query_table(calibration)
), __cp_stored AS (
    FROM _cp_read_stored_rows('__cp_calibration', _cp_list_group_columns(group_by, grouping_sets))
), __cp_thresholds AS (
    FROM _cp_read_thresholds(
        '__cp_calibration', '__cp_stored', 'sets', _cp_list_group_columns(group_by, grouping_sets), alpha, unseen, weight, "time",
        grouping_sets := grouping_sets
    )
    WHERE _cp_raise_if_error(_cp_find_last_label_error(include_last_label, settings.method))
), __cp_metadata AS (
    SELECT * EXCLUDE (settings) REPLACE (
            [
                [_cp_adjust_threshold(_threshold, settings.method, __cp_slack) FOR _threshold IN _thresholds]
                FOR _thresholds IN __cp_segment_thresholds
            ] AS __cp_segment_thresholds,
            [
                [{max_units: _step.max_units, threshold: _step.threshold + __cp_slack} FOR _step IN _steps]
                FOR _steps IN __cp_steps
            ] AS __cp_steps
        ),
        settings.method AS __cp_method, settings.ties AS __cp_ties,
        _cp_derive_coefficients(settings.seed, 1) AS __cp_coefficients,
        _cp_is_ranked(settings.method) AS __cp_is_ranked, _cp_needs_refinement(settings) AS __cp_needs_refinement,
        _cp_get_initial_cutoff(settings.method, __cp_levels[1].alpha, len(__cp_unit_vector)) AS __cp_cutoff_probability,
        list_min([_level.penalty FOR _level IN __cp_levels]) AS __cp_penalty,
        list_max([_level.k_reg FOR _level IN __cp_levels]) AS __cp_k_reg
    FROM (
        SELECT * REPLACE (if(_cp_is_calibrated(settings.method), list_max([
            _cp_get_precision_slack(_dated."precision", __cp_precision) FOR _dated IN __cp_dated_settings
        ]), 0) AS __cp_slack)
        FROM _cp_describe_new_rows('__cp_source', '__cp_thresholds', probs, classes, prefix)
    )
    WHERE _cp_raise_if_error(_cp_find_overwrite_error([name], [settings.label]))
), __cp_mask_metadata AS (
    FROM __cp_metadata
    WHERE _cp_raise_if_error(CASE
        WHEN _cp_list_mask_classes(probs, classes, prefix) <> [_cp_format_canonical_text(_class)
            FOR _class IN __cp_classes] THEN concat(
            'output := ''mask'' names its columns from the call. Pass classes, or prefix, so that it names ',
            'the classes as ', _cp_quote_list(__cp_classes), '. [mask_needs_classes]')
    END)
), __cp_read AS (
    FROM _cp_add_probabilities('__cp_source', probs, if(output = 'mask', '__cp_mask_metadata', '__cp_metadata'))
), __cp_drawn AS (
    SELECT *, CASE
        WHEN include_last_label::VARCHAR <> 'randomized' THEN (include_last_label::VARCHAR = 'false')::DOUBLE
        WHEN u IS NOT NULL THEN __cp_given_u
        ELSE _cp_draw_uniform(__cp_coefficients, __cp_id)
    END AS __cp_u
    FROM _cp_add_auxiliary_columns('__cp_read', u, id, weight)
), __cp_with_thresholds AS (
    FROM _cp_add_row_thresholds(
        '__cp_drawn', '__cp_metadata', '__cp_stored', _cp_list_group_columns(group_by, grouping_sets), unseen, weight, "time",
        grouping_sets := grouping_sets
    )
), __cp_with_dated_parameters AS (
    SELECT * REPLACE (
        list_min([_level.penalty FOR _level IN __cp_levels]) AS __cp_penalty,
        list_max([_level.k_reg FOR _level IN __cp_levels]) AS __cp_k_reg
    )
    FROM (SELECT * REPLACE (__cp_dated_settings[__cp_settings_index].levels AS __cp_levels) FROM __cp_with_thresholds)
), __cp_validated AS (
    FROM _cp_clip_rows(if("time" IS NULL, '__cp_with_thresholds', '__cp_with_dated_parameters'), __cp_cutoff_probability)
    WHERE _cp_validate_probabilities(__cp_p, __cp_is_in_range, __cp_unit_vector, __cp_layout)
), __cp_results AS (
    FROM _cp_add_members(
        '__cp_validated', len(_cp_to_text_list(alpha)) > 1, include_last_label::VARCHAR = 'false', non_empty::BOOLEAN
    )
), __cp_lists AS (
    SELECT *, CASE
        -- The condition is a constant, and a single alpha is faster without the lambda.
        WHEN len(_cp_to_text_list(alpha)) > 1 THEN [list_select(__cp_listed, _entry) FOR _entry IN __cp_members]
        ELSE [list_select(__cp_listed, __cp_members[1])]
    END AS __cp_values
    FROM __cp_results
), __cp_flags AS (
    SELECT *, flatten([[list_contains(_entry, _index) FOR _index IN __cp_positions] FOR _entry IN __cp_members]) AS __cp_values
    FROM __cp_results
), __cp_list_columns AS (
    FROM _cp_add_output_columns('__cp_lists', _cp_list_set_columns(name, alpha),
        _cp_list_input_columns(probs, _cp_list_group_columns(group_by, grouping_sets), u, id, weight) || ["time"::VARCHAR])
), __cp_mask_columns AS (
    FROM _cp_add_output_columns(
        '__cp_flags', _cp_list_mask_columns(name, alpha, probs, classes, prefix),
            _cp_list_input_columns(probs, _cp_list_group_columns(group_by, grouping_sets), u, id, weight) || ["time"::VARCHAR]
    )
)
FROM query_table(_cp_get_validated_value(
    coalesce(
        _cp_find_sets_error(probs, classes, prefix, alpha, include_last_label, non_empty, unseen, u, id, name, output, weight),
        _cp_find_grouping_sets_error(grouping_sets, group_by, weight, "time")
    ),
    if(output = 'mask', '__cp_mask_columns', '__cp_list_columns')
));

COMMENT ON MACRO TABLE cp_sets IS
'Adds the list column prediction_set to new rows: the labels whose score is at most the calibration''s threshold. Pass the same probs, group_by, weight and time as to cp_calibrate.';

CREATE OR REPLACE MACRO cp_covers(prediction_set, label) AS CASE WHEN NOT _cp_is_null_or_nan(label) THEN coalesce(CASE
    WHEN typeof(prediction_set[1]) = typeof(label) AND (typeof(label) <> 'VARCHAR' OR _cp_is_collation_binary())
        THEN list_contains(prediction_set, cast_to_type(label, prediction_set[1]))
    WHEN typeof(prediction_set[1]) || typeof(label) SIMILAR TO '(BOOLEAN|\w*INT(EGER)?){2}'
        THEN list_contains(try_cast(prediction_set AS HUGEINT[]), try_cast(label AS HUGEINT))
    ELSE list_contains([encode(_cp_format_canonical_text(_cp_member)) FOR _cp_member IN prediction_set],
        encode(_cp_format_canonical_text(label)))
END, false) END;

COMMENT ON MACRO cp_covers IS
'Whether a prediction set holds the label. A NULL set is a miss, and a NULL or NaN label gives NULL.';
