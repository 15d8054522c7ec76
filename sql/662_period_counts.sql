-- The counts of each group by period, which the monitor's report keeps for its next run.
--
-- A period row has __cp_group (a struct), __cp_period, and the columns of _cp_list_period_columns.

-- The last columns of the monitor's report. Every group's row repeats what the overall test needs of its period.
CREATE OR REPLACE MACRO _cp_list_state_columns() AS [
    'cp_valid_from', 'cp_restarted', 'cp_calibrated_rows', 'cp_mean', 'cp_spread', 'cp_overall_mean', 'cp_overall_spread',
    'cp_overall_design_effect'
];

CREATE OR REPLACE MACRO _cp_list_period_columns(task) AS
    ['for_class', 'alpha', 'n_rows', 'covered'] || _cp_list_task_columns(task)
        || ['n_unlabelled', 'n_uncalibrated', 'design_effect', 'n_checked'] || _cp_list_state_columns();

-- One period's design effect, with a lower bound that does not depend on its outcomes: a few units that happen to agree
-- give an `estimate` of 1, however dependent their rows are. The bound is the calibration's `stored_effect`, up to the mean
-- unit size; if that is NULL, the mean unit size below 30 units.
CREATE OR REPLACE MACRO _cp_bound_design_effect(estimate, row_count, unit_count, stored_effect) AS greatest(
    least(row_count / unit_count, coalesce(stored_effect, if(unit_count < 30, row_count / unit_count, 1))),
    CASE WHEN unit_count > 1 THEN estimate END
);

-- The period rows of `totals`. Those of absent groups have no __cp_period.
CREATE OR REPLACE MACRO _cp_list_periods_of_totals(totals, "time") AS TABLE
WITH __cp_distributions AS (
    SELECT * REPLACE (
        mean / tested_count AS mean, variance_factor / tested_count / tested_count AS variance_factor,
        CASE WHEN unit_count > 0 THEN _cp_bound_design_effect(design_effect, tested_count, unit_count, stored_effect) END
            AS design_effect
    )
    FROM query_table(totals)
    WHERE _cp_raise_if_error(CASE WHEN period IS NULL AND group_key IS NOT NULL THEN _cp_format_null_time_error("time") END)
)
SELECT cast_to_type(groups.key, groups.group_key) AS __cp_group, groups.period AS __cp_period, groups.for_class,
    groups.nominal_alpha AS alpha, groups.n_rows, groups.covered, unnest(groups.__cp_task_report),
    groups.total_count - groups.n_rows AS n_unlabelled, groups.n_uncalibrated, groups.design_effect,
    groups.tested_count AS n_checked, groups.valid_from AS cp_valid_from, groups.restarted AS cp_restarted,
    groups.tested_calibrated_count AS cp_calibrated_rows, groups.mean AS cp_mean, groups.variance_factor AS cp_spread,
    overall.mean AS cp_overall_mean, overall.variance_factor AS cp_overall_spread,
    overall.design_effect AS cp_overall_design_effect
FROM (FROM __cp_distributions WHERE scope = 'group') AS groups
    LEFT JOIN (FROM __cp_distributions WHERE scope = 'run') AS overall USING (nominal_alpha, period);

CREATE OR REPLACE MACRO _cp_find_previous_report_error(names, types, task, groups, "time", time_type) AS invoke(
    lambda _names, _keys, _expected: CASE
        WHEN NOT list_has_all(_names, _expected) OR _names[:list_position(_names, 'for_class') - 1] <> _keys THEN concat(
            'previous must be a report of cp_monitor_coverage with the same groups and time column, and all of the columns ',
            list_concat(_keys, _expected)::VARCHAR, '. [invalid_previous_report]')
        ELSE _cp_find_time_type_error("time", types[len(_keys)], time_type)
    END,
    _cp_lowercase_names(names), _cp_lowercase_names(groups || ["time"::VARCHAR]), _cp_list_period_columns(task) || ['scope']
);

-- The period rows of the reports in `previous`, in the types of `periods`. Of a repeated row, the last one counts.
CREATE OR REPLACE MACRO _cp_read_previous_periods(previous, periods, totals, task, groups, "time", every) AS TABLE
WITH __cp_completed AS (
    -- Missing columns are NULL, so that the query binds and the error can name them.
    SELECT *, row_number() OVER () AS __cp_row_index FROM query_table(previous)
    UNION ALL BY NAME
    SELECT unnest(_cp_make_null_struct(groups || ["time"::VARCHAR, 'scope', '__cp_none'] || _cp_list_period_columns(task), 'NULL'))
    WHERE false
), __cp_validation AS (
    SELECT _cp_raise_if_error(_cp_find_previous_report_error(names, types, task, groups, "time", time_type))
    FROM _cp_describe_table(previous), (SELECT typeof(any_value(__cp_period)) AS time_type FROM query_table(periods) WHERE false)
), __cp_typed AS (
    SELECT cast_to_type(__cp_stored_group, __cp_group_prototype) AS __cp_group, _cp_from_epoch(_cp_align_epoch(
        _cp_to_epoch(__cp_stored_period), typeof(__cp_stored_period), typeof(__cp_period_prototype)
    ), __cp_period_prototype) AS __cp_period, unnest(cast_to_type(__cp_stored_counts, __cp_counts_prototype)), __cp_row_index
    FROM (
        SELECT struct_pack(*COLUMNS(_cp_add_placeholder_column(groups))) AS __cp_stored_group,
            COLUMNS(["time"]) AS __cp_stored_period, struct_pack(*COLUMNS(_cp_list_period_columns(task))) AS __cp_stored_counts,
            __cp_row_index
        FROM __cp_completed WHERE scope::VARCHAR = 'group' AND (FROM __cp_validation)
    ) LEFT JOIN (
        SELECT __cp_group AS __cp_group_prototype, __cp_period AS __cp_period_prototype,
            struct_pack(*COLUMNS(_cp_list_period_columns(task))) AS __cp_counts_prototype
        FROM query_table(periods) LIMIT 0
    ) ON true
    WHERE __cp_stored_period IS NOT NULL
)
SELECT * EXCLUDE (__cp_row_index)
FROM __cp_typed
WHERE _cp_raise_if_error(CASE
    WHEN alpha NOT IN (SELECT alpha FROM query_table(periods)) THEN concat(
        'The report in previous is for alpha ', alpha, ', which this call does not monitor. ',
        'Pass the report of the same alphas. [previous_report_alpha]')
    WHEN n_rows > 0 AND (for_class IS NOT NULL) <> (SELECT any_value(by_class) FROM query_table(totals)) THEN
        'previous must be a report of cp_monitor_coverage with the same per_class. [invalid_previous_report]'
    -- Shorter stored periods would overlap the new ones. A manual recalibration starts a period too, for every group.
    WHEN __cp_period <> _cp_truncate_to_period(__cp_period, _cp_parse_period(every)) AND __cp_period IS DISTINCT FROM cp_restarted
        AND NOT list_contains((SELECT any_value(restart_times) FROM query_table(totals)), __cp_period) THEN concat(
        'The report in previous has a period at ', __cp_period, ', which does not start a ', _cp_parse_period(every),
        '. Pass the every that built it. [previous_report_period]')
END)
-- In a report by class, a period's unlabelled rows come last, so any later row supersedes them.
QUALIFY __cp_row_index = if(
    for_class IS NULL, max(__cp_row_index) OVER (PARTITION BY __cp_group, __cp_period, alpha),
    max(__cp_row_index) OVER (PARTITION BY __cp_group, __cp_period, alpha, for_class)
)
UNION ALL BY NAME
-- Evaluates the validation even if `previous` has no group rows.
SELECT NULL AS alpha WHERE NOT (FROM __cp_validation);

CREATE OR REPLACE MACRO _cp_format_calibrated_text(value, calibrated_names) AS
    CASE WHEN list_contains(calibrated_names, lower(alias(value))) THEN _cp_format_canonical_text(value) END;

-- The rows of `periods` with __cp_texts: their values in the calibration's group columns, and NULL for the others.
CREATE OR REPLACE MACRO _cp_add_calibrated_texts(periods, totals, groups) AS TABLE
SELECT __cp_row.*, [unpack(_cp_format_calibrated_text(COLUMNS(_cp_add_placeholder_column(groups)), __cp_names))] AS __cp_texts
FROM (SELECT __cp_period_row AS __cp_row, unnest(__cp_group) FROM query_table(periods) AS __cp_period_row),
    (SELECT any_value(calibrated_names) AS __cp_names FROM query_table(totals));

CREATE OR REPLACE MACRO _cp_find_partial_period_error(period, kind, new_count, stored_count) AS CASE
    WHEN new_count < stored_count THEN format(
        'The period {} has {:,} {} of a group, where previous counted {:,}. New counts replace stored ones: pass all rows '
        'of each period, or use a shorter every. [partial_period]', period::VARCHAR, new_count, kind, stored_count)
END;

-- `periods` with those of `previous`. For a group's period, the new counts replace the stored ones, and a group is
-- absent only if both lack it.
CREATE OR REPLACE MACRO _cp_merge_periods(periods, previous, totals, task, groups, "time", every) AS TABLE
WITH __cp_stored_periods AS MATERIALIZED (
    FROM _cp_read_previous_periods(previous, periods, totals, task, groups, "time", every)
), __cp_absent_periods AS (
    FROM query_table(periods) WHERE __cp_period IS NULL
), __cp_new_counts AS (
    SELECT __cp_group, __cp_period, alpha, sum(n_rows + n_unlabelled)::BIGINT AS new_count, sum(n_rows)::BIGINT AS new_labels
    FROM query_table(periods) WHERE __cp_period IS NOT NULL GROUP BY ALL
)
SELECT *, true AS __cp_is_new FROM query_table(periods) WHERE __cp_period IS NOT NULL
UNION ALL BY NAME
SELECT * EXCLUDE (new_count, new_labels, stored_count, stored_labels), false AS __cp_is_new
FROM (
    SELECT *, sum(n_rows + n_unlabelled) OVER same_period::BIGINT AS stored_count, sum(n_rows) OVER same_period::BIGINT AS stored_labels
    FROM __cp_stored_periods
    WINDOW same_period AS (PARTITION BY __cp_group, __cp_period, alpha)
) LEFT JOIN __cp_new_counts USING (__cp_group, __cp_period, alpha)
WHERE CASE WHEN new_count IS NULL THEN true ELSE NOT _cp_raise_if_error(coalesce(
    _cp_find_partial_period_error(__cp_period, 'rows', new_count, stored_count),
    _cp_find_partial_period_error(__cp_period, 'labelled rows', new_labels, stored_labels)
)) END
UNION ALL BY NAME
SELECT absent.* EXCLUDE (__cp_texts), true AS __cp_is_new
FROM _cp_add_calibrated_texts('__cp_absent_periods', totals, groups) AS absent
    ANTI JOIN (
        SELECT DISTINCT __cp_texts, alpha, for_class FROM _cp_add_calibrated_texts('__cp_stored_periods', totals, groups)
    ) AS seen ON seen.__cp_texts = absent.__cp_texts AND seen.alpha = absent.alpha
        AND (absent.for_class IS NULL OR seen.for_class = absent.for_class);
