-- Prediction intervals in the gate: where they are, whether each holds its label, and how wide it is.

-- The column of one side's bounds. Without a calibration, a side that is not named is unbounded.
CREATE OR REPLACE MACRO _cp_get_bound_column(tail, name, calibration) AS
    coalesce(name::VARCHAR, CASE WHEN calibration IS NOT NULL THEN 'interval_' || tail END);

-- The column `name`, or `name`_`alpha`, with its `index` among the columns that may hold these predictions.
CREATE OR REPLACE MACRO _cp_locate_prediction_column(columns, name, alpha, is_only_alpha) AS invoke(
    lambda _candidates: invoke(
        lambda _names: invoke(
            lambda _index: {
                index: _index, type: _candidates[_index].type,
                name: coalesce(_candidates[_index].name, if(is_only_alpha, name, name || '_' || alpha))
            },
            coalesce(
                CASE WHEN is_only_alpha THEN list_position(_names, lower(name)) END,
                list_position(_names, lower(name) || '_' || alpha)
            )
        ),
        [lower(_candidate.name) FOR _candidate IN _candidates]
    ),
    [_column FOR _column IN columns IF _cp_is_prediction_column(_column.name, name)]
);

CREATE OR REPLACE MACRO _cp_find_numeric_column_error(role, name, type) AS CASE
    WHEN NOT _cp_is_numeric_type(type) AND type <> '"NULL"' THEN concat(
        'The ', role, ' column ''', name, ''' has type ', type,
        ', but intervals need numbers. Read or cast it as DOUBLE. [non_numeric_column]')
END;

CREATE OR REPLACE MACRO _cp_find_bound_error(role, bound, label_name, names) AS CASE
    WHEN bound.name IS NULL THEN NULL
    WHEN bound.index IS NULL THEN _cp_format_missing_column_error(role, bound.name, names)
    WHEN bound.name = label_name THEN concat(
        'The label column ''', label_name, ''' is also a bound, so that side could never miss. ',
        'Name another column. [label_as_bound]')
    ELSE _cp_find_numeric_column_error(role, bound.name, bound.type)
END;

CREATE OR REPLACE MACRO _cp_plan_intervals(description, lower, upper) AS TABLE
SELECT * EXCLUDE (columns, error_message), false AS by_class
FROM (
    SELECT *, [{
        nominal_alpha: _level.alpha, level_index: _level_index,
        lower_bound: _cp_locate_prediction_column(columns, lower, _level.alpha, len(levels) = 1),
        upper_bound: _cp_locate_prediction_column(columns, upper, _level.alpha, len(levels) = 1)
    } FOR _level, _level_index IN levels] AS locations
    FROM query_table(description)
)
WHERE _cp_raise_if_error(coalesce(
    error_message, _cp_find_numeric_column_error('label', label_name, label_type),
    list_any_value([
        coalesce(
            _cp_find_bound_error('lower-bound', _entry.lower_bound, label_name, names),
            _cp_find_bound_error('upper-bound', _entry.upper_bound, label_name, names)
        ) FOR _entry IN locations
    ])
));

-- The rows of `scored` once for each alpha (__cp_location), with __cp_lower and __cp_upper, which are NULL for NaN.
CREATE OR REPLACE MACRO _cp_add_bounds(scored, plan, lower, upper) AS TABLE
SELECT *,
    if(lower IS NULL, '-infinity'::DOUBLE, nullif(__cp_lowers[__cp_location.lower_bound.index], 'nan'::DOUBLE)) AS __cp_lower,
    if(upper IS NULL, 'infinity'::DOUBLE, nullif(__cp_uppers[__cp_location.upper_bound.index], 'nan'::DOUBLE)) AS __cp_upper
FROM (
    SELECT *, [unpack(_cp_cast_number(COLUMNS(
        lambda _column: _cp_is_prediction_column(_column, lower) OR _column = '__cp_none'
    )))] AS __cp_lowers, [unpack(_cp_cast_number(COLUMNS(
        lambda _column: _cp_is_prediction_column(_column, upper) OR _column = '__cp_none'
    )))] AS __cp_uppers
    FROM query_table(scored)
), (
    SELECT unnest(locations) AS __cp_location, coalesce(lower_limit, '-infinity') AS __cp_lower_limit,
        coalesce(upper_limit, 'infinity') AS __cp_upper_limit
    FROM query_table(plan)
);

-- 0 for an empty interval, and NULL for a NULL bound.
CREATE OR REPLACE MACRO _cp_compute_width(lower, upper) AS
    CASE WHEN upper > lower THEN upper - lower WHEN upper <= lower THEN 0 END;

CREATE OR REPLACE MACRO _cp_count_intervals(scored, plan, lower, upper, groups, "time", is_dated, every, unit) AS TABLE
WITH __cp_outcome_rows AS (
    SELECT *, __cp_location.level_index AS __cp_level_index, CASE WHEN false THEN __cp_label END AS __cp_class,
        __cp_is_covered::INTEGER AS __cp_covered, 0 AS __cp_full, 0 AS __cp_excluded, __cp_label IS NOT NULL AS __cp_is_labelled,
        (__cp_is_covered AND __cp_lower <= __cp_lower_limit AND __cp_upper >= __cp_upper_limit)::INTEGER AS __cp_covered_full,
        (__cp_truth < __cp_lower)::INTEGER AS __cp_sum_below,
        (__cp_truth > __cp_upper AND __cp_truth >= __cp_lower)::INTEGER AS __cp_sum_above,
        (__cp_lower > __cp_upper)::INTEGER AS __cp_sum_crossed,
        CASE WHEN __cp_truth IS NOT NULL THEN _cp_compute_width(__cp_lower, __cp_upper) END AS __cp_sum_width,
        CASE WHEN __cp_truth + __cp_lower + __cp_upper IS NOT NULL
            THEN greatest(__cp_lower - __cp_truth, 0) + greatest(__cp_truth - __cp_upper, 0)
        END AS __cp_sum_excess
    FROM (
        SELECT *, _cp_cast_number(__cp_label) AS __cp_truth,
            cp_interval_covers(__cp_truth, __cp_lower, __cp_upper) AS __cp_is_covered
        FROM _cp_add_bounds(scored, plan, lower, upper)
    )
)
FROM _cp_sum_row_outcomes('__cp_outcome_rows', groups, "time", is_dated, every, unit);

-- One row, or an error if most intervals are empty, which only adaptation to a threshold of -infinity explains.
CREATE OR REPLACE MACRO _cp_validate_bound_order(counts, plan) AS TABLE
SELECT _cp_raise_if_error(arg_min(error_message, level_index))
FROM (
    SELECT location.level_index, _cp_find_swapped_columns_error(
        location.lower_bound.name, location.upper_bound.name, sum(outcomes[location.level_index].__cp_sum_crossed), sum(total_count)
    ) AS error_message
    FROM (SELECT __cp_outcomes AS outcomes, __cp_rows AS total_count FROM query_table(counts)),
        (SELECT unnest(locations) AS location FROM query_table(plan) WHERE is_adaptive IS NOT true)
    GROUP BY location
);

-- The rows of `totals` with the report columns of intervals in the struct __cp_task_report.
CREATE OR REPLACE MACRO _cp_add_interval_columns(totals) AS TABLE
SELECT *, {
    mean_width: __cp_sum_width / nonzero_count, n_below: coalesce(__cp_sum_below, 0)::BIGINT,
    n_above: coalesce(__cp_sum_above, 0)::BIGINT,
    interval_score: (__cp_sum_width + 2 / nominal_alpha * __cp_sum_excess) / nonzero_count
} AS __cp_task_report, __cp_sum_width / nonzero_count AS __cp_size
FROM query_table(totals);
