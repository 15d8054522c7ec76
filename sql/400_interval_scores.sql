-- A regressor's output columns, and the score and the bounds that each interval method makes of them.
--
-- A bound is an offset from its anchor: the prediction, or for cqr that side's quantile.

-- The roles, in alphabetical order, for which an argument is given.
CREATE OR REPLACE MACRO _cp_list_interval_roles(has_prediction, has_lower, has_upper, has_scale) AS list_where(
    ['lower', 'prediction', 'scale', 'upper'], [has_lower, has_prediction, has_scale, has_upper]
);

-- The method that fits `roles`, and `method` if that is given; NULL if there is none.
CREATE OR REPLACE MACRO _cp_choose_interval_method(method, side, roles) AS CASE
    WHEN roles = ['prediction'] AND coalesce(method::VARCHAR, 'absolute') IN ('absolute', 'signed')
        THEN coalesce(method::VARCHAR, 'absolute')
    WHEN roles = ['prediction', 'scale'] AND coalesce(method::VARCHAR, 'normalized') = 'normalized' THEN 'normalized'
    WHEN roles = if(side = 'both', ['lower', 'upper'], [side::VARCHAR]) AND coalesce(method::VARCHAR, 'cqr') = 'cqr' THEN 'cqr'
END;

CREATE OR REPLACE MACRO _cp_find_interval_method_error(method, side, roles) AS coalesce(
    CASE WHEN method IS NOT NULL THEN _cp_find_choice_error('method', method, ['absolute', 'normalized', 'cqr', 'signed']) END,
    _cp_find_choice_error('side', side, ['both', 'lower', 'upper']),
    CASE WHEN _cp_choose_interval_method(method, side, roles) IS NULL THEN concat(
        'The columns for [', _cp_quote_list(roles), '] do not fit method := ', _cp_quote_value(method), ' with side := ',
        _cp_quote_value(side), '. Pass prediction for absolute or signed, with scale for normalized; or, for cqr, ',
        'lower and upper (only that side''s, if one-sided). [interval_columns]')
    END
);

-- How far `label` lies beyond the anchor of `side`, or beyond either for 'both'. `scale` is 1 where there is none.
CREATE OR REPLACE MACRO _cp_compute_interval_score(side, label, lower_anchor, upper_anchor, scale) AS CASE side
    WHEN 'lower' THEN lower_anchor - label
    WHEN 'upper' THEN label - upper_anchor
    ELSE greatest(lower_anchor - label, label - upper_anchor)
END / scale;

-- A threshold of -infinity gives a finite offset, since an infinite one would make the bound NaN.
CREATE OR REPLACE MACRO _cp_scale_threshold(threshold, scale) AS greatest(greatest(threshold, -1e300) * scale, -1e308);

-- The bound of `tail` ('lower' or 'upper') in a calibration of `side`, cut at `target_limit` unless that is NULL.
-- `scale` is 1 where there is none. The score and the bound round at most five times, each by 2^-53 of their terms'
-- magnitude, so a margin of 2^-50 admits every score up to `threshold`.
CREATE OR REPLACE MACRO _cp_compute_interval_bound(tail, side, anchor, threshold, scale, target_limit) AS CASE tail
    WHEN 'lower' THEN greatest(target_limit, if(
        side = 'upper', '-infinity'::DOUBLE,
        anchor - _cp_scale_threshold(threshold, scale)
            - (abs(anchor) + abs(_cp_scale_threshold(threshold, scale))) * 8.881784197001252e-16
    ))
    ELSE least(target_limit, if(
        side = 'lower', 'infinity'::DOUBLE,
        anchor + _cp_scale_threshold(threshold, scale)
            + (abs(anchor) + abs(_cp_scale_threshold(threshold, scale))) * 8.881784197001252e-16
    ))
END;

-- The prediction; for two quantiles, their mean. With one input column, both anchors are that column.
CREATE OR REPLACE MACRO _cp_compute_interval_center(has_two_quantiles, lower_anchor, upper_anchor) AS
    if(has_two_quantiles, (lower_anchor + upper_anchor) * 0.5e0, lower_anchor);

-- True, or an error for a column that is not numeric. `name` is NULL where the call names no such column.
CREATE OR REPLACE MACRO _cp_validate_numeric_column(role, name, value) AS CASE
    WHEN name IS NULL OR _cp_is_numeric_type(typeof(value)) OR value IS NULL THEN true
    ELSE _cp_raise_if_error(concat(
        'The ', role, ' column ''', name, ''' has type ', typeof(value),
        ', but intervals need numbers. Read or cast it as DOUBLE. [non_numeric_column]'))
END;

CREATE OR REPLACE MACRO _cp_is_valid_model_output(role, value) AS
    coalesce(isfinite(value) AND (role <> 'scale' OR value > 0), false);

CREATE OR REPLACE MACRO _cp_validate_model_output(role, name, value) AS CASE
    WHEN name IS NULL THEN true
    WHEN _cp_is_numeric_type(typeof(value)) AND _cp_is_valid_model_output(role, try_cast(value AS DOUBLE)) THEN true
    WHEN _cp_validate_numeric_column(role, name, value) THEN _cp_raise_if_error(concat(
        'The ', role, ' column ''', name, ''' holds ', coalesce(value::VARCHAR, 'null'), ', but each row needs a finite number',
        if(role = 'scale', ' above 0', ''), '. Predict those rows again or filter them out. [invalid_regression_value]'))
END;

-- The rows of `source` with the validated __cp_lower_anchor, __cp_upper_anchor, __cp_scale and __cp_center.
-- `source` has the column __cp_none.
CREATE OR REPLACE MACRO _cp_add_model_outputs(source, prediction, lower, upper, scale) AS TABLE
SELECT * REPLACE (
    try_cast(__cp_lower_anchor AS DOUBLE) AS __cp_lower_anchor, try_cast(__cp_upper_anchor AS DOUBLE) AS __cp_upper_anchor,
    if(scale IS NULL, 1, try_cast(__cp_scale AS DOUBLE)) AS __cp_scale
), _cp_compute_interval_center(
    lower IS NOT NULL AND upper IS NOT NULL, try_cast(__cp_lower_anchor AS DOUBLE), try_cast(__cp_upper_anchor AS DOUBLE)
) AS __cp_center
FROM (
    SELECT *, COLUMNS(_cp_get_column_or_placeholder(coalesce(prediction, lower, upper))) AS __cp_lower_anchor,
        COLUMNS(_cp_get_column_or_placeholder(coalesce(prediction, upper, lower))) AS __cp_upper_anchor,
        COLUMNS(_cp_get_column_or_placeholder(scale)) AS __cp_scale
    FROM query_table(source)
)
WHERE _cp_validate_model_output('prediction', prediction, __cp_lower_anchor)
    AND _cp_validate_model_output('lower', lower, __cp_lower_anchor)
    AND _cp_validate_model_output('upper', upper, __cp_upper_anchor)
    AND _cp_validate_model_output('scale', scale, __cp_scale);

-- Quantile models cross in a few rows. In most rows, the columns are swapped.
CREATE OR REPLACE MACRO _cp_find_swapped_columns_error(lower, upper, crossed_count, row_count) AS CASE
    WHEN 2 * crossed_count > row_count THEN format(
        'Column ''{}'' is above column ''{}'' in {:,} of {:,} rows. Swap lower and upper. [swapped_bounds]',
        lower::VARCHAR, upper::VARCHAR, crossed_count::BIGINT, row_count::BIGINT)
END;

-- An omitted argument is an untyped NULL, which a NULL value of a column is not.
CREATE OR REPLACE MACRO _cp_is_given(argument) AS typeof(argument) <> '"NULL"';

CREATE OR REPLACE MACRO cp_regression_score(
    label, prediction := NULL, lower := NULL, upper := NULL, scale := NULL, side := 'both'
) AS CASE
    WHEN NOT _cp_raise_if_error(_cp_find_interval_method_error(NULL, side, _cp_list_interval_roles(
        _cp_is_given(prediction), _cp_is_given(lower), _cp_is_given(upper), _cp_is_given(scale)
    ))) OR isnan(label::DOUBLE) IS NOT false THEN NULL
    WHEN _cp_is_given(prediction) AND NOT _cp_is_valid_model_output('prediction', prediction::DOUBLE)
        OR _cp_is_given(lower) AND NOT _cp_is_valid_model_output('lower', lower::DOUBLE)
        OR _cp_is_given(upper) AND NOT _cp_is_valid_model_output('upper', upper::DOUBLE)
        OR _cp_is_given(scale) AND NOT _cp_is_valid_model_output('scale', scale::DOUBLE) THEN 'infinity'::DOUBLE
    ELSE _cp_compute_interval_score(
        side, label::DOUBLE, coalesce(prediction::DOUBLE, lower::DOUBLE), coalesce(prediction::DOUBLE, upper::DOUBLE),
        coalesce(scale::DOUBLE, 1)
    )
END;

COMMENT ON MACRO cp_regression_score IS
'The score that cp_calibrate_intervals takes its thresholds from. A NULL or NaN label gives NULL, and an invalid model output gives infinity.';

-- DuckDB orders NaN above every number.
CREATE OR REPLACE MACRO cp_interval_covers(label, lower, upper) AS CASE WHEN NOT isnan(label::DOUBLE) THEN
    coalesce(label::DOUBLE BETWEEN lower::DOUBLE AND upper::DOUBLE AND NOT isnan(upper::DOUBLE), false)
    AND isfinite(label::DOUBLE)
END;

COMMENT ON MACRO cp_interval_covers IS
'Whether the closed interval from lower to upper holds the label. A NULL or NaN bound or an infinite label is a miss, and a NULL or NaN label gives NULL.';
