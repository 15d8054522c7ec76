-- Prediction intervals for new rows.

CREATE OR REPLACE MACRO _cp_list_bound_columns(name, alpha) AS invoke(
    lambda _lower, _upper: flatten([[_name, _upper[_index]] FOR _name, _index IN _lower]),
    _cp_list_set_columns(name || '_lower', alpha), _cp_list_set_columns(name || '_upper', alpha)
);

-- An error unless the call names the columns of the calibration's method.
CREATE OR REPLACE MACRO _cp_find_interval_roles_error(settings, roles) AS CASE
    WHEN _cp_choose_interval_method(settings.method, settings.side, roles) IS NULL THEN concat(
        'The calibration has method ', _cp_quote_value(settings.method), ', and the columns for [', _cp_quote_list(roles),
        '] do not fit it. SQL cannot take column names from a table: name the new rows'' columns, as in ', concat_ws(
            ', ', 'prediction := ''' || settings.prediction || '''', 'lower := ''' || settings.lower || '''',
            'upper := ''' || settings.upper || '''', 'scale := ''' || settings.scale || ''''
        ), '. [interval_columns]')
END;

CREATE OR REPLACE MACRO _cp_find_intervals_error(prediction, lower, upper, scale, group_by, alpha, unseen, name, weight, "time") AS
coalesce(
    _cp_find_model_columns_error(prediction, lower, upper, scale),
    CASE WHEN alpha IS NOT NULL THEN _cp_find_alphas_error(alpha) END,
    _cp_find_choice_error('unseen', unseen, ['all', 'error', 'pooled']),
    _cp_find_output_name_error(name),
    CASE WHEN unseen = 'pooled' AND weight IS NOT NULL THEN
        'A weighted calibration has no pooled threshold. Use unseen := ''all''. [pooled_with_weight]'
    END,
    _cp_find_overwrite_error(
        _cp_list_bound_columns(name, alpha),
        _cp_to_text_list(group_by)
            || [prediction::VARCHAR, lower::VARCHAR, upper::VARCHAR, scale::VARCHAR, weight::VARCHAR, "time"::VARCHAR]
    )
);

CREATE OR REPLACE MACRO cp_predict_intervals(
    source, calibration, prediction := NULL, lower := NULL, upper := NULL, scale := NULL, group_by := NULL, alpha := NULL,
    unseen := 'all', name := 'interval', weight := NULL, "time" := NULL, grouping_sets := NULL
) AS TABLE
WITH __cp_source AS NOT MATERIALIZED (
    FROM query_table(source)
), __cp_calibration AS (
    FROM query_table(calibration)
), __cp_stored AS (
    FROM _cp_read_stored_rows('__cp_calibration', _cp_list_group_columns(group_by, grouping_sets))
), __cp_with_placeholder AS NOT MATERIALIZED (
    SELECT *, NULL::BOOLEAN AS __cp_none FROM __cp_source
), __cp_outputs AS NOT MATERIALIZED (
    FROM _cp_add_model_outputs('__cp_with_placeholder', prediction, lower, upper, scale)
), __cp_crossed_rows AS (
    -- Fewer than 20 rows cannot tell crossed quantiles from swapped columns.
    SELECT _cp_find_swapped_columns_error(
        lower, upper, count(*) FILTER (__cp_lower_anchor > __cp_upper_anchor), greatest(count(*), 20)
    ) AS order_error
    FROM __cp_outputs
), __cp_one_column AS (
    SELECT NULL::VARCHAR AS order_error
), __cp_metadata AS (
    SELECT COLUMNS(lambda _column: starts_with(_column, '__cp_')), settings.side AS __cp_side,
        settings.lower_limit AS __cp_lower_limit, settings.upper_limit AS __cp_upper_limit
    FROM _cp_read_thresholds(
        '__cp_calibration', '__cp_stored', 'intervals', _cp_list_group_columns(group_by, grouping_sets), alpha, unseen, weight,
        "time", grouping_sets := grouping_sets
    ), _cp_describe_table('__cp_source'),
        query_table(if(lower IS NULL OR upper IS NULL, '__cp_one_column', '__cp_crossed_rows'))
    WHERE _cp_raise_if_error(coalesce(
        _cp_find_interval_roles_error(settings, _cp_list_named_roles(prediction, lower, upper, scale)),
        _cp_find_overwrite_error(_cp_list_bound_columns(name, alpha), [settings.label]),
        _cp_find_reserved_name_error(names),
        order_error
    ))
), __cp_with_metadata AS NOT MATERIALIZED (
    FROM __cp_with_placeholder LEFT JOIN _cp_select_single_row('__cp_metadata') ON true
), __cp_validated AS NOT MATERIALIZED (
    FROM _cp_add_model_outputs('__cp_with_metadata', prediction, lower, upper, scale)
), __cp_with_weights AS NOT MATERIALIZED (
    FROM _cp_add_auxiliary_columns('__cp_validated', NULL, NULL, weight)
), __cp_with_thresholds AS (
    FROM _cp_add_row_thresholds(
        '__cp_with_weights', '__cp_metadata', '__cp_stored', _cp_list_group_columns(group_by, grouping_sets), unseen, weight,
        "time", grouping_sets := grouping_sets
    )
), __cp_one_level AS (
    SELECT COLUMNS(lambda _column: _cp_is_passthrough_column(_column, _cp_list_bound_columns(name, NULL))),
        unnest(_cp_make_named_struct(name || '_lower', _cp_compute_interval_bound(
            'lower', __cp_side, __cp_lower_anchor, __cp_lower_threshold, __cp_scale, __cp_lower_limit
        ))),
        unnest(_cp_make_named_struct(name || '_upper', _cp_compute_interval_bound(
            'upper', __cp_side, __cp_upper_anchor, __cp_upper_threshold, __cp_scale, __cp_upper_limit
        )))
    FROM (
        SELECT *, __cp_row_thresholds[1] AS __cp_lower_threshold, __cp_row_thresholds[-1] AS __cp_upper_threshold
        FROM __cp_with_thresholds
    )
), __cp_bound_lists AS (
    SELECT *, flatten([
        [
            _cp_compute_interval_bound(
                'lower', __cp_side, __cp_lower_anchor, __cp_row_thresholds[_start + 1], __cp_scale, __cp_lower_limit
            ),
            _cp_compute_interval_bound(
                'upper', __cp_side, __cp_upper_anchor, __cp_row_thresholds[_start + __cp_strata_per_group], __cp_scale,
                __cp_upper_limit
            )
        ] FOR _start IN range(0, len(__cp_row_thresholds), __cp_strata_per_group)
    ]) AS __cp_values
    FROM __cp_with_thresholds
), __cp_several_levels AS (
    FROM _cp_add_output_columns('__cp_bound_lists', _cp_list_bound_columns(name, alpha), []::VARCHAR[])
)
FROM query_table(_cp_get_validated_value(
    coalesce(
        _cp_find_grouping_sets_error(grouping_sets, group_by, weight, "time"),
        _cp_find_intervals_error(
            prediction, lower, upper, scale, _cp_list_group_columns(group_by, grouping_sets), alpha, unseen, name, weight, "time"
        )
    ),
    if(len(_cp_to_text_list(alpha)) > 1, '__cp_several_levels', '__cp_one_level')
));

COMMENT ON MACRO TABLE cp_predict_intervals IS
'Adds interval_lower and interval_upper to new rows. Pass the same prediction, lower, upper, scale, group_by, grouping_sets, weight and time as to cp_calibrate_intervals.';
