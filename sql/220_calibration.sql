-- From labelled rows to a calibration table.

CREATE OR REPLACE MACRO _cp_find_conditioning_error(method, group_by, per_class, delta, weight, unit) AS coalesce(
    CASE WHEN unit IS NOT NULL AND typeof(unit) <> 'VARCHAR' THEN
        'unit must name one column, as in unit := ''patient''. [not_column_name]'
    END,
    _cp_find_choice_error('per_class', per_class, ['false', 'true', 'max', 'clustered']),
    _cp_find_delta_error(delta),
    _cp_format_ignored_option_error(CASE
        WHEN _cp_is_calibrated(method) THEN NULL
        WHEN len(_cp_to_text_list(group_by)) > 0 THEN 'group_by'
        WHEN per_class::VARCHAR <> 'false' THEN 'per_class'
        WHEN delta IS NOT NULL THEN 'delta'
        WHEN weight IS NOT NULL THEN 'weight'
        WHEN unit IS NOT NULL THEN 'unit'
    END, method),
    CASE
        WHEN per_class::VARCHAR = 'clustered' THEN
            'per_class := ''clustered'' needs scikit-learn. Calibrate in Python or with the cp-frames '
            'command; cp_sets applies the resulting table. [clustered_needs_python]'
        WHEN weight IS NOT NULL AND (delta IS NOT NULL OR per_class::VARCHAR <> 'false') THEN
            'weight cannot be combined with delta or per_class. Omit one of them. [weight_with_incompatible_option]'
    END
);

-- One row: the settings that all alphas share.
CREATE OR REPLACE MACRO _cp_build_shared_settings(
    source, metadata, label, probs, prefix, method, group_by, per_class, seed, ties, delta, weight, unit
) AS TABLE
SELECT struct_update(
    shared,
    method := method::VARCHAR,
    per_class := CASE per_class::VARCHAR WHEN 'false' THEN 'none' WHEN 'true' THEN 'class' ELSE 'max' END,
    classes := __cp_classes,
    layout := if(__cp_layout.kind = 'label_scores', 'list', __cp_layout.kind),
    transform := __cp_transform,
    probs_column := __cp_layout.probs_column,
    probs_names := list_select(__cp_layout.names, __cp_positions),
    probs_positions := CASE
        WHEN __cp_layout.kind = 'label_scores' THEN range(len(__cp_classes))
        WHEN __cp_layout.names IS NULL THEN [_index - 1 FOR _index IN __cp_positions]
    END,
    input_positions := CASE __cp_layout.kind
        WHEN 'struct' THEN [_index - 1 FOR _index IN __cp_positions]
        WHEN 'columns' THEN [
            _index - 1 FOR _index IN
            _cp_find_name_indices(list_select(__cp_layout.names, __cp_positions), _cp_to_text_list(probs))
        ]
    END,
    prefix := coalesce(prefix::VARCHAR, ''),
    ties := ties::VARCHAR,
    seed := seed::BIGINT,
    "precision" := __cp_precision
) AS shared
FROM query_table(metadata), _cp_create_settings(source, 'sets', label, group_by, delta, weight, unit);

CREATE OR REPLACE MACRO cp_calibrate(
    source, label, probs, classes := NULL, prefix := '', alpha := 0.1, method := 'lac', group_by := NULL,
    per_class := false, u := NULL, id := NULL, seed := 0, penalty := NULL, k_reg := NULL, ties := 'keep',
    delta := NULL, weight := NULL, unit := NULL, allow_worse_than_chance := false, "time" := NULL, valid_from := NULL,
    every := NULL, "window" := NULL, learning_rate := NULL, label_time := NULL, previous := NULL, grouping_sets := NULL,
    transform := NULL
) AS TABLE
WITH __cp_source AS NOT MATERIALIZED (
    FROM query_table(source)
), __cp_metadata AS (
    FROM _cp_describe_labelled_table('__cp_source', label, probs, classes, prefix, transform)
), __cp_rows AS (
    FROM _cp_add_score_features(
        '__cp_source', '__cp_metadata', label, probs, method, u, id, weight, seed, ties,
        _cp_is_tuned(method, penalty, k_reg), false, skip_null_labels := "window" IS NOT NULL
    )
), __cp_scored AS MATERIALIZED (
    FROM _cp_score_calibration_rows(
        '__cp_rows', _cp_list_group_columns(group_by, grouping_sets),
        alpha, method, penalty, k_reg, unit,
        "time" := CASE WHEN "window" IS NOT NULL THEN "time" END, label_time := label_time
    )
), __cp_settings AS (
    SELECT struct_update(shared, fingerprints := fingerprints) AS shared
    FROM _cp_build_shared_settings(
        '__cp_source', '__cp_metadata', label, probs, prefix, method, _cp_list_group_columns(group_by, grouping_sets),
        per_class, seed, ties, delta, weight, unit
    ), _cp_validate_rows('__cp_scored', '__cp_metadata', alpha, allow_worse_than_chance)
), __cp_table AS (
    FROM _cp_build_calibration(
        '__cp_source', '__cp_scored', '__cp_settings', _cp_list_group_columns(group_by, grouping_sets),
        alpha, per_class, delta, weight, unit,
        is_calibrated := _cp_is_calibrated(method), "time" := "time", valid_from := valid_from, every := every,
        "window" := "window", learning_rate := learning_rate, label_time := label_time, previous := previous,
        grouping_sets := grouping_sets
    )
)
FROM query_table(_cp_get_validated_value(
    coalesce(
        _cp_find_grouping_sets_error(grouping_sets, group_by, weight, "time"),
        _cp_find_scoring_error(label, probs, classes, prefix, alpha, method, u, id, seed, penalty, k_reg, ties),
        _cp_find_conditioning_error(method, _cp_list_group_columns(group_by, grouping_sets),
        per_class, delta, weight, unit),
        _cp_find_choice_error('allow_worse_than_chance', allow_worse_than_chance, ['true', 'false']),
        _cp_find_label_as_group_error(label, _cp_list_group_columns(group_by, grouping_sets)),
        CASE WHEN "window" IS NOT NULL AND _cp_is_tuned(method, penalty, k_reg) THEN
            _cp_format_rolling_error('tuning, which would read later labels (give the parameters)')
        END
    ),
    '__cp_table'
));

COMMENT ON MACRO TABLE cp_calibrate IS
'From labelled rows, the thresholds that make prediction sets hold the true label with probability 1 - alpha: a row for each alpha, group (group_by) and class (per_class). With time and valid_from or window, a history.';
