-- A rolling history: a calibration for each period, from the labelled rows of a window before it.
--
-- Periods are numbered from 1, and each is a block. Times are epochs in the type of the time column.

-- The start of each `period`, from that of `first_epoch` to the one after that of `last_epoch`. Steps of at most
-- a quarter of a period reach every period, whatever the clock does.
CREATE OR REPLACE MACRO _cp_list_period_starts(span, period) AS TABLE
WITH __cp_stepped AS (
    SELECT *, period = 'hour' AND typeof(prototype) <> 'DATE' AS is_hourly,
        if(is_hourly, 900, 21600)::BIGINT * 1000000 AS step,
        last_epoch + 3600000000 * CASE
            WHEN is_hourly THEN 2
            ELSE 24 * (2 + coalesce(MAP {'week': 7, 'month': 31, 'quarter': 92, 'year': 366}[period], 1))
        END AS stop_epoch
    FROM query_table(span)
), __cp_moments AS (
    SELECT prototype, last_epoch, unnest(range(first_epoch, _cp_get_validated_value(
        CASE WHEN (stop_epoch - first_epoch) // step // 4 > 20000000 THEN
            'The times span more than the limit of 20,000,000 hours or days. Filter out wrong times. [over_limit]'
        END, stop_epoch + 1
    ), step)) AS moment_epoch
    FROM __cp_stepped
), __cp_starts AS (
    SELECT DISTINCT last_epoch, _cp_to_epoch(_cp_truncate_to_period(moment, period)) AS start_epoch
    FROM (SELECT last_epoch, _cp_from_epoch(moment_epoch, prototype) AS moment FROM __cp_moments)
)
SELECT list(start_epoch ORDER BY start_epoch ASC NULLS LAST)[:count(*) FILTER (start_epoch <= last_epoch) + 1] AS starts
FROM __cp_starts;

-- The validated strata of the history `previous`, with their `start_epoch`, and with `key` in the type of the
-- scored rows' key. No rows if `previous` is NULL. `settings` has the new history's settings.
CREATE OR REPLACE MACRO _cp_read_previous_strata(previous, scored, settings, group_by, alpha) AS TABLE
WITH __cp_prototypes AS (
    SELECT any_value(__cp_key) AS key, _cp_make_time_prototype(any_value(__cp_time)) AS prototype
    FROM query_table(scored) WHERE false
), __cp_no_previous AS (
    SELECT key, 0::BIGINT AS start_epoch, 0::DOUBLE AS level, 0 AS class_index, 0::BIGINT AS n_cal
    FROM __cp_prototypes WHERE false
), __cp_previous_rows AS (
    FROM _cp_read_stored_rows(previous, group_by)
), __cp_previous_header AS (
    SELECT header.settings.classes AS previous_classes, shared."time" AS time_column
    FROM _cp_read_header(previous, '__cp_previous_rows', group_by, false) AS header, query_table(settings),
        (SELECT any_value(__cp_penalty) AS new_penalty, any_value(__cp_k_reg) AS new_k_reg FROM query_table(scored))
    WHERE _cp_raise_if_error(coalesce(_cp_find_task_error(header.settings.task, shared.task), invoke(
        lambda _difference: 'The history in previous has ' || _difference.name || ' = ' || _difference.expected
            || ', and this call ' || _difference.actual
            || '. Pass the options that built it, or start a new history. [previous_differs]',
        coalesce(
            _cp_find_settings_difference(
                _cp_clear_input_settings(header.settings),
                _cp_clear_input_settings(struct_update(shared, penalty := new_penalty, k_reg := new_k_reg))
            ),
            _cp_find_settings_difference({alpha: [_level.alpha FOR _level IN levels]}, {alpha: _cp_parse_alphas(alpha)})
        )
    )))
), __cp_with_previous AS (
    SELECT cast_to_type(__cp_key, key) AS key,
        _cp_align_epoch(_cp_to_epoch(valid_from), typeof(valid_from), typeof(prototype)) AS start_epoch,
        stratum.alpha AS level, coalesce(list_position(previous_classes::VARCHAR[], for_class::VARCHAR), 0) AS class_index, n_cal
    FROM __cp_previous_rows AS stratum, __cp_previous_header, __cp_prototypes
    WHERE _cp_raise_if_error(CASE WHEN _cp_is_time_type(typeof(valid_from)) THEN
        _cp_find_time_type_error(time_column, typeof(prototype), typeof(valid_from))
    END)
)
FROM query_table(if(previous IS NULL, '__cp_no_previous', '__cp_with_previous'));

CREATE OR REPLACE MACRO _cp_format_missing_rows_error(every, "window") AS concat(
    'The rows lack some that the last calibration in previous used. A history holds no input rows: pass those of at ',
    'least its last ', "window"::BIGINT + 1, ' periods of one ', _cp_parse_period(every),
    ' each, with the new ones. [missing_window_rows]');

-- One row: the periods' `starts`, a `prototype` of their type, and the `first_block` to compute. That is the last
-- one of `previous_strata`, which may have been calibrated before the period before it was complete.
CREATE OR REPLACE MACRO _cp_plan_periods(source, previous_strata, "time", every, "window") AS TABLE
WITH __cp_span AS (
    SELECT prototype, least(first_row_epoch, first_previous_epoch) AS first_epoch, last_epoch, last_previous_epoch
    FROM (
        SELECT _cp_make_time_prototype(any_value(moment)) AS prototype, min(_cp_to_epoch(moment)) AS first_row_epoch,
            max(_cp_to_epoch(moment)) AS last_epoch
        FROM (SELECT COLUMNS(["time"]) AS moment FROM query_table(source))
        HAVING _cp_raise_if_error(coalesce(
            _cp_find_time_type_error("time", typeof(any_value(moment)), 'DATE'),
            CASE WHEN count(moment) < count(*) THEN _cp_format_null_time_error("time") END
        ))
    ), (SELECT min(start_epoch) AS first_previous_epoch, max(start_epoch) AS last_previous_epoch FROM query_table(previous_strata))
)
SELECT starts, prototype, greatest(2, len([_start FOR _start IN starts IF _start <= last_previous_epoch])) AS first_block
FROM __cp_span, _cp_list_period_starts('__cp_span', _cp_parse_period(every))
WHERE _cp_raise_if_error(CASE WHEN last_previous_epoch > starts[-1] THEN _cp_format_missing_rows_error(every, "window") END);

-- The rows of `scored` with their __cp_period, and __cp_known_from: the first period in which their label is known.
CREATE OR REPLACE MACRO _cp_add_period_indices(scored, periods, "time", label_time) AS TABLE
WITH __cp_starts AS (
    SELECT starts, _cp_get_search_strides(len(starts)) AS strides,
        -- A label with only a date may have arrived at the end of that day.
        [
            if(
                label_time_type = 'DATE', _cp_get_date_epoch(_start, typeof(prototype)),
                _cp_align_epoch(_start, typeof(prototype), label_time_type)
            ) FOR _start IN starts
        ] AS label_starts
    FROM query_table(periods), (SELECT typeof(any_value(__cp_label_time)) AS label_time_type FROM query_table(scored) WHERE false)
    WHERE _cp_raise_if_error(CASE WHEN label_time IS NOT NULL THEN
        _cp_find_time_type_error(label_time, label_time_type, typeof(prototype))
    END)
), __cp_indexed AS (
    SELECT * EXCLUDE (starts, strides, label_starts),
        _cp_search_last_below(starts, __cp_epoch + 1, 0, len(starts), strides) AS __cp_period,
        1 + CASE
            WHEN label_time IS NULL THEN __cp_period
            ELSE _cp_search_last_below(label_starts, __cp_label_epoch + 1, 0, len(starts), strides)
        END AS __cp_known_from
    FROM (SELECT *, _cp_to_epoch(__cp_time) AS __cp_epoch, _cp_to_epoch(__cp_label_time) AS __cp_label_epoch FROM query_table(scored))
        LEFT JOIN _cp_select_single_row('__cp_starts') ON true
)
FROM __cp_indexed
WHERE CASE
    WHEN label_time IS NULL OR __cp_epoch IS NULL OR NOT _cp_is_time_type(typeof(__cp_label_time)) OR if(
        'DATE' IN (typeof(__cp_time), typeof(__cp_label_time)),
        _cp_get_date_epoch(__cp_label_epoch, typeof(__cp_label_time)) >= _cp_get_date_epoch(__cp_epoch, typeof(__cp_time)),
        __cp_label_epoch >= __cp_epoch
    ) THEN true
    ELSE _cp_raise_if_error(concat(
        'Column ''', label_time, ''' holds ', coalesce(__cp_label_time::VARCHAR, 'null'), ' in a labelled row whose ''', "time",
        ''' is ', __cp_time, '. Each label needs the time when it arrived, not before its row''s time. [invalid_label_time]'))
END;

-- The rows of _cp_add_period_indices, once for each __cp_block whose window holds them. From its first known label
-- on, a group also has a row without a score in every block, so that an empty window gives an infinite threshold.
CREATE OR REPLACE MACRO _cp_expand_windows(indexed, periods, previous_strata, group_by, strata_per_group, "window") AS TABLE
WITH __cp_bounds AS (
    SELECT first_block, len(starts) AS last_block FROM query_table(periods)
), __cp_group_starts AS (
    SELECT __cp_key, min(__cp_known_from) AS group_start, count(__cp_score) AS row_count
    FROM (
        SELECT __cp_key, __cp_known_from, __cp_score FROM query_table(indexed)
        UNION ALL
        SELECT key, 0, NULL FROM query_table(previous_strata)
    )
    GROUP BY __cp_key
), __cp_parameters AS (
    SELECT any_value(__cp_penalty) AS __cp_penalty, any_value(__cp_k_reg) AS __cp_k_reg FROM query_table(indexed)
)
SELECT __cp_key, __cp_class_index, __cp_score, __cp_weight, __cp_unit, __cp_drift_value, __cp_alpha, __cp_penalty, __cp_k_reg,
    unnest(generate_series(
        greatest(__cp_period + 1, __cp_known_from, first_block), least(__cp_period + "window"::BIGINT, last_block)
    )) AS __cp_block
FROM query_table(indexed), __cp_bounds
UNION ALL BY NAME
SELECT __cp_key, 1 AS __cp_class_index, __cp_penalty, __cp_k_reg,
    unnest(generate_series(greatest(group_start, first_block), last_block)) AS __cp_block
FROM __cp_group_starts, __cp_bounds, __cp_parameters
WHERE (
    SELECT _cp_raise_if_error(_cp_find_size_error(group_by, sum(row_count), count(*), count(*) * max(last_block) * strata_per_group))
    FROM __cp_group_starts, __cp_bounds
);

-- The table `history` after the earlier periods of `previous`. `strata` are those of `history`.
CREATE OR REPLACE MACRO _cp_extend_history(history, strata, previous, previous_strata, periods, group_by, every, "window") AS TABLE
WITH __cp_first_start AS (
    SELECT prototype AS __cp_prototype, starts[first_block] AS __cp_first_epoch FROM query_table(periods)
    WHERE (
        SELECT _cp_raise_if_error(CASE WHEN count(*) > 0 THEN _cp_format_missing_rows_error(every, "window") END)
        FROM query_table(previous_strata) AS earlier
            JOIN query_table(periods) AS plan ON earlier.start_epoch = plan.starts[plan.first_block]
            JOIN query_table(strata) AS later ON later.block = plan.first_block AND later.key IS NOT DISTINCT FROM earlier.key
                AND later.level = earlier.level AND later.class_index = earlier.class_index
        WHERE later.n_cal < earlier.n_cal
    )
), __cp_stacked AS (
    SELECT *, true AS __cp_is_new FROM query_table(history)
    UNION ALL BY NAME
    SELECT * EXCLUDE (__cp_prototype) REPLACE (_cp_from_epoch(__cp_start_epoch, __cp_prototype) AS valid_from)
    FROM (
        SELECT *, _cp_align_epoch(_cp_to_epoch(valid_from), typeof(valid_from), typeof(__cp_prototype)) AS __cp_start_epoch
        FROM (FROM query_table(previous) UNION ALL BY NAME SELECT NULL AS valid_from WHERE false),
            (SELECT __cp_prototype FROM __cp_first_start)
    )
)
SELECT COLUMNS(lambda _column: NOT starts_with(_column, '__cp_') AND (starts_with(_column, 'cp_') OR list_contains(
    _cp_lowercase_names(_cp_to_text_list(group_by)) || ['valid_from'] || _cp_list_calibration_columns(), lower(_column)
)))
FROM (
    SELECT *, _cp_reorder_fields(struct_pack(*COLUMNS(_cp_add_placeholder_column(group_by))), _cp_add_placeholder_column(group_by))
        AS __cp_key
    FROM (SELECT *, NULL::BOOLEAN AS __cp_none FROM __cp_stacked)
), __cp_first_start
WHERE __cp_is_new OR __cp_start_epoch < __cp_first_epoch
ORDER BY "alpha" ASC NULLS LAST, valid_from ASC NULLS LAST, __cp_key ASC NULLS LAST,
    _cp_make_class_sort_key(for_class) ASC NULLS LAST;
