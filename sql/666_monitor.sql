-- The gate over time, which spends false_alarm once however often it runs.
--
-- A *series* is the periods of one group, class and alpha, or of all rows at one alpha.

-- An aggregate of a task's report column: counts are summed, and means are weighted by `n_rows`.
CREATE OR REPLACE MACRO _cp_merge_task_column(value, n_rows) AS cast_to_type(
    if(typeof(any_value(value)) = 'BIGINT', sum(value), sum(value * n_rows) / nullif(sum(n_rows), 0)), any_value(value)
);

-- `periods` with the rows of scope 'run': one for each period, and one without a period for the recent ones together.
-- The rules for unchecked rows and missing labels look at the latest 30 periods, so that a long labelled past cannot
-- hide that labels have stopped.
CREATE OR REPLACE MACRO _cp_add_run_periods(periods, task, grouping_sets) AS TABLE
WITH __cp_group_periods AS MATERIALIZED (
    SELECT *, 'group' AS scope,
        __cp_period IS NOT NULL AND dense_rank() OVER (ORDER BY __cp_period DESC NULLS LAST) <= 30 AS is_recent
    FROM query_table(periods)
)
FROM __cp_group_periods
UNION ALL BY NAME
SELECT 'run' AS scope, is_summary AS is_recent, alpha, CASE WHEN NOT is_summary THEN group_row.__cp_period END AS __cp_period,
    sum(COLUMNS(['n_rows', 'covered', 'n_checked', 'n_unlabelled', 'n_uncalibrated', 'cp_calibrated_rows']))::BIGINT AS '\0',
    max(COLUMNS(['cp_valid_from', 'cp_restarted'])),
    _cp_merge_task_column(COLUMNS(_cp_list_task_columns(task)), group_row.n_rows) AS '\0',
    unnest(arg_max(
        {cp_mean: cp_overall_mean, cp_spread: cp_overall_spread, design_effect: cp_overall_design_effect},
        (group_row.__cp_period, __cp_is_new)
    ) FILTER (group_row.n_checked > 0))
FROM __cp_group_periods AS group_row, (SELECT unnest([false, true]) AS is_summary)
WHERE group_row.__cp_period IS NOT NULL AND (group_row.is_recent OR NOT is_summary)
    AND _cp_is_first_grouping(__cp_group, grouping_sets)
GROUP BY is_summary, alpha, 4;

-- The rows of `periods` with their `series`, an `id` in its order, and what the tests and the statuses need of its past.
CREATE OR REPLACE MACRO _cp_order_series(periods, totals, task, tolerance, false_alarm) AS TABLE
WITH __cp_numbered AS (
    SELECT *, scope = 'run' AND is_recent AS is_summary, dense_rank() OVER (
        ORDER BY scope ASC NULLS LAST, is_summary ASC NULLS LAST, alpha ASC NULLS LAST, __cp_group ASC NULLS LAST,
            for_class ASC NULLS LAST
    ) AS series
    FROM query_table(periods), (SELECT any_value(by_class) AS by_class, count(DISTINCT nominal_alpha) AS alpha_count
        FROM query_table(totals))
), __cp_accumulated AS (
    SELECT * REPLACE (max(cp_restarted) OVER elapsed AS cp_restarted),
        row_number() OVER (ORDER BY series ASC NULLS LAST, __cp_period ASC NULLS LAST) AS id,
        max(cp_restarted) OVER (PARTITION BY series) AS last_restart,
        if(is_summary, n_checked, round_even(sum(n_checked / coalesce(design_effect, 1)) OVER elapsed, 0))::BIGINT AS effective_count,
        sum(cp_calibrated_rows) OVER (PARTITION BY series) AS series_checked_count,
        -- A calibrated group may report later, and a class of NULL holds the unlabelled rows.
        count(DISTINCT CASE WHEN scope = 'group' AND (for_class IS NOT NULL OR NOT by_class) THEN series END)
            OVER (PARTITION BY alpha) AS group_count
    FROM __cp_numbered
    WINDOW elapsed AS (PARTITION BY series ORDER BY __cp_period ASC NULLS LAST ROWS UNBOUNDED PRECEDING)
)
SELECT *, _cp_resolve_tolerance('test', tolerance, task, alpha) AS level_tolerance,
    n_checked > 0 AND NOT is_summary AND (scope = 'group' OR group_count > 1) AS is_tested,
    -- The last factor resolves exact ties.
    false_alarm * if(scope = 'group', 0.9e0 / group_count, 0.1e0) / alpha_count * (1 + 1e-9) AS significance,
    id = coalesce(
        max(CASE WHEN n_checked > 0 AND cp_restarted IS NOT DISTINCT FROM last_restart THEN id END) OVER same_series,
        max(id) OVER same_series
    -- A group without a recent period no longer blocks.
    ) AND (bool_or(is_recent) OVER same_series OR scope = 'run' OR __cp_period IS NULL) AS is_current
FROM __cp_accumulated
WINDOW same_series AS (PARTITION BY series);

-- The rows of `series_rows` with the columns that _cp_add_status takes.
CREATE OR REPLACE MACRO _cp_evaluate_series(series_rows, totals, task) AS TABLE
WITH __cp_named AS (
    SELECT *, __cp_group AS group_key, alpha AS nominal_alpha, n_rows + n_unlabelled AS total_count, n_checked AS tested_count,
        if(n_uncalibrated < total_count, n_rows, 0) AS calibrated_count, NULL::BIGINT AS required_count,
        n_rows - n_checked + _cp_compute_required_count(n_checked, 1000000000 - _cp_to_billionths(alpha)) AS target_required,
        COLUMNS(_cp_list_task_columns(task)[:1]) AS __cp_size,
        _cp_reorder_fields(struct_pack(*COLUMNS(_cp_list_task_columns(task))), _cp_list_task_columns(task)) AS __cp_task_report
    FROM query_table(series_rows) LEFT JOIN _cp_apply_sequential_tests(series_rows) USING (id),
        (SELECT max(mismatch_message) AS mismatch_message FROM query_table(totals))
)
FROM _cp_add_coverage_columns('__cp_named');

CREATE OR REPLACE MACRO cp_monitor_coverage(
    source, calibration := NULL, previous := NULL, group_by := NULL, calibrated_by := NULL, per_class := NULL, label := NULL,
    sets := 'prediction_set', alpha := NULL, "time" := NULL, every := NULL, rule := 'test', tolerance := NULL,
    false_alarm := 0.01, min_rows := 30, max_mean_size := NULL, strict := false, max_unchecked := 0.5, unit := NULL,
    history_time := NULL, lower := NULL, upper := NULL, max_mean_width := NULL, decision := NULL,
    grouping_sets := NULL
) AS TABLE
WITH __cp_source AS NOT MATERIALIZED (
    FROM query_table(source)
), __cp_calibration AS NOT MATERIALIZED (
    FROM query_table(calibration)
), __cp_previous AS NOT MATERIALIZED (
    FROM query_table(previous)
), __cp_report_totals AS MATERIALIZED (
    FROM _cp_count_report(
        '__cp_source', CASE WHEN calibration IS NOT NULL THEN '__cp_calibration' END,
        group_by, calibrated_by, grouping_sets, per_class, label, sets, lower, upper, decision, alpha, "time", history_time, every, unit, 'monitor'
    )
), __cp_new_periods AS MATERIALIZED (
    FROM _cp_list_periods_of_totals('__cp_report_totals', "time")
), __cp_only_new_periods AS (
    SELECT *, true AS __cp_is_new FROM __cp_new_periods
), __cp_merged_periods AS (
    FROM _cp_merge_periods(
        '__cp_new_periods', '__cp_previous', '__cp_report_totals', _cp_get_report_task(lower, upper, decision),
        _cp_list_report_groups(group_by, _cp_list_calibrated_by(calibrated_by, grouping_sets)), "time", every
    )
), __cp_all_periods AS (
    FROM _cp_add_run_periods(
        if(previous IS NULL, '__cp_only_new_periods', '__cp_merged_periods'), _cp_get_report_task(lower, upper, decision),
        grouping_sets
    )
), __cp_series_rows AS MATERIALIZED (
    FROM _cp_order_series(
        '__cp_all_periods', '__cp_report_totals', _cp_get_report_task(lower, upper, decision), tolerance, _cp_parse_number(false_alarm)
    )
), __cp_evaluated AS (
    FROM _cp_evaluate_series('__cp_series_rows', '__cp_report_totals', _cp_get_report_task(lower, upper, decision))
), __cp_with_state AS (
    SELECT scope, nominal_alpha, for_class, cast_to_type(
        struct_concat(__cp_group, _cp_make_named_struct("time", __cp_period)), (SELECT key FROM __cp_report_totals LIMIT 0)
    ) AS key, struct_concat(
        __cp_report, {since: since}, _cp_reorder_fields(struct_pack(*COLUMNS(_cp_list_state_columns())), _cp_list_state_columns())
    ) AS __cp_report
    FROM _cp_add_status(
        '__cp_evaluated', _cp_get_report_task(lower, upper, decision), min_rows::BIGINT,
        coalesce(_cp_parse_number(max_mean_size), _cp_parse_number(max_mean_width)), strict::BOOLEAN,
        _cp_parse_number(max_unchecked)
    )
)
FROM _cp_format_report(_cp_get_validated_value(
    coalesce(
        _cp_find_report_error(
            calibration, group_by, calibrated_by, grouping_sets, per_class, label, sets, lower, upper, decision, alpha, "time", history_time, every, unit
        ),
        _cp_find_gate_error(
            calibration, _cp_get_report_task(lower, upper, decision), alpha, rule, tolerance, false_alarm, min_rows, max_mean_size,
            max_mean_width, strict, max_unchecked
        ),
        CASE WHEN "time" IS NULL OR rule <> 'test'
            OR list_contains(_cp_lowercase_names(_cp_list_report_groups(group_by, _cp_list_calibrated_by(calibrated_by, grouping_sets)) || ["time"::VARCHAR]), 'since')
        THEN 'cp_monitor_coverage needs "time" and rule := ''test'', and no group or time column may be named ''since''.'
            ' [invalid_monitor_options]'
        END
    ),
    '__cp_with_state'
));

COMMENT ON MACRO TABLE cp_monitor_coverage IS
'The report of cp_check for each group and period of time, with a chance of false_alarm to ever alarm falsely, however often it runs. since is the period in which a shortfall most likely began, and only the latest labelled period of a group blocks. previous names a table of earlier reports, so that source needs only the new periods.';
