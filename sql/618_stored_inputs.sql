-- The model's outputs in scored rows, whose column names only the calibration has.

CREATE OR REPLACE MACRO _cp_list_output_names(settings) AS [
    _name FOR _name IN CASE
        WHEN settings.task = 'intervals' THEN [settings.prediction, settings.lower, settings.upper, settings.scale]
        WHEN settings.layout = 'columns' THEN settings.probs_names
        ELSE [settings.probs_column]
    END IF _name IS NOT NULL
];

CREATE OR REPLACE MACRO _cp_cast_number_list(value) AS
    CASE WHEN ends_with(_cp_get_type(value), ']') THEN try_cast(value AS DOUBLE[]) END;

CREATE OR REPLACE MACRO _cp_cast_number_map(value) AS CASE
    WHEN _cp_get_type(value) SIMILAR TO '(?s)(STRUCT|MAP)\(.*\)' THEN try_cast(value AS MAP(VARCHAR, DOUBLE))
END;

-- JSON gives label-and-score lists and Spark ML vectors one type, whatever their fields.
CREATE OR REPLACE MACRO _cp_cast_nested_outputs(value) AS
    CASE WHEN _cp_get_type(value) LIKE 'STRUCT(%]%' THEN to_json(value) END;

-- The rows of `scored` with __cp_weight, and __cp_p: the unclipped probabilities in class order. The names of
-- these columns are only known from the calibration, so every column is cast, and selected by index. There are
-- no rows if `plan` has none.
CREATE OR REPLACE MACRO _cp_add_stored_probabilities(scored, plan) AS TABLE
SELECT __cp_source_row.* EXCLUDE (__cp_numbers, __cp_lists, __cp_maps, __cp_nested),
    __cp_numbers[__cp_located.weight_at] AS __cp_weight,
    invoke(lambda _outputs: CASE
        WHEN __cp_located.transform IS NULL OR __cp_located.layout = 'binary' THEN _outputs
        ELSE _cp_transform_outputs(_outputs, __cp_located.transform, __cp_located.multi_label)
    END, CASE __cp_located.layout
        WHEN 'columns' THEN list_select(__cp_numbers, __cp_located.column_ats)
        WHEN 'struct' THEN invoke(
            lambda _names, _values: CASE
                WHEN _names = __cp_located.probs_names THEN _values
                ELSE list_select(_values, [coalesce(list_position(_names, _name), 0) FOR _name IN __cp_located.probs_names])
            END,
            map_keys(__cp_maps[__cp_located.probs_at]), map_values(__cp_maps[__cp_located.probs_at])
        )
        WHEN 'list' THEN list_select(__cp_lists[__cp_located.probs_at], __cp_located.stored_ats)
        WHEN 'label_scores' THEN _cp_match_label_scores(
            _cp_extract_entry_labels(__cp_nested[__cp_located.probs_at], __cp_located.score_index),
            _cp_extract_entry_scores(__cp_nested[__cp_located.probs_at], __cp_located.score_index),
            __cp_located.class_texts, __cp_located.transform
        )
        WHEN 'vector' THEN list_select(
            _cp_densify_vector(__cp_nested[__cp_located.probs_at], len(__cp_located.class_texts)), __cp_located.stored_ats
        )
        ELSE list_select(
            _cp_expand_binary_output(__cp_numbers[__cp_located.probs_at], __cp_located.transform), __cp_located.stored_ats
        )
    END) AS __cp_p
FROM (
    SELECT *, [unpack(_cp_cast_number(COLUMNS(*)))] AS __cp_numbers,
        [unpack(_cp_cast_number_list(COLUMNS(*)))] AS __cp_lists, [unpack(_cp_cast_number_map(COLUMNS(*)))] AS __cp_maps,
        [unpack(_cp_cast_nested_outputs(COLUMNS(*)))] AS __cp_nested
    FROM query_table(scored)
) AS __cp_source_row, (
    SELECT settings.probs_names, settings.transform, settings.multi_label, class_texts, _cp_lowercase_names(names) AS lowered,
        list_position(lowered, lower(settings.weight)) AS weight_at,
        list_position(lowered, lower(settings.probs_column)) AS probs_at,
        [coalesce(list_position(lowered, lower(_name)), 0) FOR _name IN settings.probs_names] AS column_ats,
        [_position + 1 FOR _position IN settings.probs_positions] AS stored_ats,
        _cp_find_score_index(types[probs_at]) AS score_index,
        CASE
            WHEN score_index IS NOT NULL THEN 'label_scores' WHEN _cp_is_vector_type(types[probs_at]) THEN 'vector'
            ELSE settings.layout
        END AS layout
    FROM query_table(plan)
) AS __cp_located;

-- The same for a regressor: __cp_weight, the columns of _cp_add_model_outputs, and __cp_has_valid_outputs.
CREATE OR REPLACE MACRO _cp_add_stored_regression_outputs(scored, plan) AS TABLE
SELECT * EXCLUDE (__cp_has_two_quantiles),
    _cp_compute_interval_center(__cp_has_two_quantiles, __cp_lower_anchor, __cp_upper_anchor) AS __cp_center,
    _cp_is_valid_model_output('lower', __cp_lower_anchor) AND _cp_is_valid_model_output('upper', __cp_upper_anchor)
        AND _cp_is_valid_model_output('scale', __cp_scale) AS __cp_has_valid_outputs
FROM (
    SELECT __cp_source_row.* EXCLUDE (__cp_numbers), __cp_numbers[__cp_located.weight_at] AS __cp_weight,
        __cp_numbers[__cp_located.lower_at] AS __cp_lower_anchor, __cp_numbers[__cp_located.upper_at] AS __cp_upper_anchor,
        if(__cp_located.has_scale, __cp_numbers[__cp_located.scale_at], 1) AS __cp_scale,
        __cp_located.has_two_quantiles AS __cp_has_two_quantiles
    FROM (SELECT *, [unpack(_cp_cast_number(COLUMNS(*)))] AS __cp_numbers FROM query_table(scored)) AS __cp_source_row, (
        SELECT _cp_lowercase_names(names) AS lowered, list_position(lowered, lower(settings.weight)) AS weight_at,
            list_position(lowered, lower(coalesce(settings.prediction, settings.lower, settings.upper))) AS lower_at,
            list_position(lowered, lower(coalesce(settings.prediction, settings.upper, settings.lower))) AS upper_at,
            list_position(lowered, lower(settings.scale)) AS scale_at, settings.scale IS NOT NULL AS has_scale,
            settings.lower IS NOT NULL AND settings.upper IS NOT NULL AS has_two_quantiles
        FROM query_table(plan)
    ) AS __cp_located
);

CREATE OR REPLACE MACRO _cp_add_stored_inputs(scored, plan, task) AS TABLE
WITH __cp_with_probabilities AS (
    FROM _cp_add_stored_probabilities(scored, plan)
), __cp_with_regression_outputs AS (
    FROM _cp_add_stored_regression_outputs(scored, plan)
)
FROM query_table(if(task = 'intervals', '__cp_with_regression_outputs', '__cp_with_probabilities'));
