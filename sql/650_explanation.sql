-- The explanation of a gate report: which groups failed, by how much, why, and the remedy.

CREATE OR REPLACE MACRO _cp_get_recalibration_advice(task) AS concat(
    if(task = 'decisions', 'The risk is higher', 'Coverage is lower'), ' than chance explains. If the data or the model has ',
    'changed, run cp_calibrate', CASE task WHEN 'intervals' THEN '_intervals' WHEN 'decisions' THEN '_risk' END,
    ' on recent rows with time and valid_from, and stack the result on the dated calibrations so far',
    CASE WHEN task <> 'decisions' THEN '; or let window recalibrate every period' END,
    '. If calibration did not use these groups, calibrate with group_by. Also check that this alpha made the predictions.'
);

CREATE OR REPLACE MACRO _cp_get_risk_advice(reason) AS CASE
    WHEN reason = 'real shortfall' THEN _cp_get_recalibration_advice('decisions')
    WHEN reason IN ('too few labelled rows', 'too many unchecked rows') THEN 'Too few rows were decided and have a label. '
        'Label a random sample of the decided rows and pass max_unchecked := 1, or calibrate on more rows where no '
        'threshold was valid.'
END;

CREATE OR REPLACE MACRO _cp_get_advice(reason, task) AS CASE reason
    WHEN 'broken guarantee' THEN _cp_get_recalibration_advice(task)
    WHEN 'real shortfall' THEN 'The thresholds came from too few rows to land near the target. Calibrate with '
        'more rows, or with delta.'
    WHEN 'below the level' THEN 'The literal rule also fails correct sets by chance. Calibrate with delta, allow '
        'a tolerance, or use rule := ''test''.'
    WHEN 'not certified' THEN 'These rows do not prove the level. Check more rows, allow a tolerance, or '
        'calibrate with delta.'
    WHEN 'sets too large' THEN 'Sets exceed max_mean_size. Look for thresholds of +inf and unseen groups, or '
        'improve the model.'
    WHEN 'intervals too wide' THEN 'Intervals exceed max_mean_width. Look for thresholds of +inf and unseen groups, or '
        'improve the model.'
    WHEN 'no row has a calibrated group' THEN 'Unseen groups get predictions that exclude nothing. Check that '
        'the group columns hold the same values as at calibration.'
    WHEN 'too few labelled rows' THEN 'There is too little to check. Wait for more labelled rows of calibrated '
        'groups, use coarser groups, or lower min_rows.'
    WHEN 'labels are missing' THEN 'The run''s labelled fraction should have given this group enough labels. '
        'Check the step that joins the labels.'
    WHEN 'too many unchecked rows' THEN 'A row is unchecked if it has no label, an unseen group, '
        'or a threshold of +inf. Add labels, or calibrate those groups on more rows. If only a random sample is '
        'labelled, pass max_unchecked := 1.'
    WHEN 'too few independent units' THEN 'The rows of a unit are so alike that they count as too few '
        'independent rows. Check more units, and look for single units with low coverage.'
END;

-- Formats a group column as region='north' or size=3.
CREATE OR REPLACE MACRO _cp_format_column_value(value) AS alias(value) || '=' || if(
    typeof(value) SIMILAR TO '(?s)(VARCHAR|ENUM).*', _cp_quote_value(value), coalesce(value::VARCHAR, 'null')
);

-- With overlapping groups, `formatted` starts with the grouping, and the other groupings' columns are null.
CREATE OR REPLACE MACRO _cp_select_group_texts(formatted, grouping_sets) AS if(grouping_sets IS NULL, formatted, invoke(
    lambda _texts: [_text FOR _text IN _texts[2:] IF NOT ends_with(_text, '=null') OR contains(_texts[1][10:], _text[:-6])], formatted
));

-- The blocking rows of a report of cp_check, each with its `finding` as text and its `finding_rank`:
-- run rows first, then by coverage minus target.
CREATE OR REPLACE MACRO _cp_list_findings(report, task, grouping_sets) AS TABLE
WITH __cp_resolved AS (
    SELECT COLUMNS(_cp_list_report_columns(task)), row_number() OVER () AS row_rank,
        COLUMNS(_cp_list_task_columns(task)[:1]) AS __cp_first_measure, COLUMNS(_cp_list_task_columns(task)[-1:]) AS __cp_last_measure,
        [unpack(_cp_format_column_value(
        COLUMNS(lambda _column: NOT list_contains(_cp_list_report_columns(task)[3:], _column))
    ))] AS formatted
    FROM query_table(report)
), __cp_report_dimensions AS (
    SELECT count(for_class) > 0 AS has_classes, min(alpha) < max(alpha) AS has_alphas FROM query_table(report)
)
SELECT reason, scope, row_number() OVER (
    ORDER BY scope DESC NULLS LAST, coverage - target ASC NULLS LAST, row_rank ASC NULLS LAST
) AS finding_rank, concat(
    coalesce(list_aggregate(
        if(scope = 'run', ['all rows'], _cp_select_group_texts(formatted[:-3], grouping_sets) || [CASE WHEN has_classes THEN formatted[-2] END])
            || [CASE WHEN has_alphas THEN formatted[-1] END],
        'string_agg', ', '
    ), 'all rows'),
    ': ', reason, CASE
        WHEN reason = 'no row has a calibrated group' THEN format(' ({:,} rows)', n_uncalibrated)
        WHEN reason IN ('too few labelled rows', 'labels are missing', 'too many unchecked rows') THEN format(
            ' ({:,} of {:,} rows checked, {:,} without a label)', n_checked, n_rows + n_unlabelled, n_unlabelled)
        WHEN reason = 'too few independent units'
            THEN printf(' (%,d rows, with a design effect of %.1f)', n_rows, design_effect)
        WHEN reason = 'sets too large' THEN printf(', with a mean size of %.3g in %,d rows', __cp_first_measure, n_rows)
        WHEN reason = 'intervals too wide' THEN printf(', with a mean width of %.6g in %,d rows', __cp_first_measure, n_rows)
        WHEN task = 'decisions' THEN printf(
            '. The risk is %.1f%% in %,d rows, against alpha=%g, with %.1f%% of rows decided', 100 * __cp_first_measure, n_rows,
            alpha, 100 * __cp_last_measure)
        ELSE printf(
            '. %.1f%% of %,d rows are covered, %.1f points %s the target of %g%%; %s', 100 * coverage, n_rows,
            abs(100 * (coverage - target)), if(coverage < target, 'below', 'above'), 100 * target,
            coalesce(printf('%.1f%% would have passed', 100 * lowest_passing), 'no result could pass')
        )
    END
) AS finding
FROM __cp_resolved, __cp_report_dimensions
WHERE blocks;

-- One row with the `failure` message of a report of cp_check, which is NULL when no row blocks.
CREATE OR REPLACE MACRO _cp_explain_report(report, task, grouping_sets) AS TABLE
WITH __cp_findings AS (
    FROM _cp_list_findings(report, task, grouping_sets)
), __cp_listed AS (
    SELECT count(*) AS blocking_count, count(*) FILTER (scope = 'group') AS blocking_group_count,
        bool_and(reason IN (
            'too few labelled rows', 'no row has a calibrated group', 'labels are missing', 'too many unchecked rows',
            'too few independent units'
        )) AS is_unverified,
        string_agg(E'\n  ' || finding, '' ORDER BY finding_rank ASC NULLS LAST) FILTER (finding_rank <= 10) AS listed_findings
    FROM __cp_findings
), __cp_advice AS (
    SELECT string_agg(E'\n' || upper(reason[1]) || reason[2:] || ': '
        || coalesce(CASE WHEN task = 'decisions' THEN _cp_get_risk_advice(reason) END, _cp_get_advice(reason, task)),
        '' ORDER BY finding_rank ASC NULLS LAST) AS advice
    FROM (SELECT reason, min(finding_rank) AS finding_rank FROM __cp_findings GROUP BY reason)
), __cp_run_totals AS (
    SELECT sum(group_count)::BIGINT AS group_count, (sum(unseen_count) // count(*))::BIGINT AS unseen_count,
        min(n_checked)::BIGINT AS n_checked, min(total_count)::BIGINT AS total_count
    FROM (
        SELECT count(*) AS group_count, sum(n_uncalibrated) FILTER (__cp_is_disjoint) AS unseen_count,
            sum(n_checked) FILTER (__cp_is_disjoint) AS n_checked, sum(n_rows + n_unlabelled) FILTER (__cp_is_disjoint) AS total_count
        FROM (SELECT *, _cp_is_first_grouping(__cp_row, grouping_sets) AS __cp_is_disjoint FROM query_table(report) AS __cp_row)
        WHERE scope = 'group' GROUP BY alpha
    )
)
SELECT CASE WHEN blocking_count > 0 THEN concat(
    if(task = 'decisions', 'Risk control ', 'Coverage '), if(is_unverified, 'is unverified ', 'fails '), concat_ws(
        ' and ', CASE WHEN blocking_group_count < blocking_count THEN 'overall' END, CASE WHEN blocking_group_count > 0 THEN
            format('in {:,} of {:,} group{}', blocking_group_count, group_count, if(group_count = 1, '', 's'))
        END
    ), ':', listed_findings,
    CASE WHEN blocking_count > 10 THEN format(E'\n  and {:,} more: see the report', blocking_count - 10) END, advice,
    format(E'\n{:,} of {:,} rows were checked.', n_checked, total_count),
    CASE WHEN unseen_count > 0 THEN format(E'\n{:,} rows belong to groups that have no calibration.', unseen_count) END,
    ' [coverage_blocked]'
) END AS failure
FROM __cp_listed, __cp_advice, __cp_run_totals;

CREATE OR REPLACE MACRO cp_assert_coverage(
    source, calibration := NULL, group_by := NULL, calibrated_by := NULL, per_class := NULL, label := NULL,
    sets := 'prediction_set', alpha := NULL, "time" := NULL, every := NULL, rule := 'test', tolerance := NULL,
    false_alarm := 0.01, min_rows := 30, max_mean_size := NULL, strict := false, max_unchecked := 0.5, unit := NULL,
    history_time := NULL, lower := NULL, upper := NULL, max_mean_width := NULL, decision := NULL,
    grouping_sets := NULL
) AS TABLE
WITH __cp_source AS NOT MATERIALIZED (
    FROM query_table(source)
), __cp_calibration AS NOT MATERIALIZED (
    FROM query_table(calibration)
), __cp_checked AS MATERIALIZED (
    FROM _cp_run_gate(
        '__cp_source', CASE WHEN calibration IS NOT NULL THEN '__cp_calibration' END,
        group_by, calibrated_by, per_class, label, sets, alpha, "time", every, rule, tolerance, false_alarm, min_rows,
        max_mean_size, strict, max_unchecked, unit, history_time, lower, upper, max_mean_width, decision, grouping_sets
    )
), __cp_assertion AS MATERIALIZED (
    SELECT _cp_raise_if_error(failure) AS has_passed FROM _cp_explain_report(
        '__cp_checked', _cp_get_report_task(lower, upper, decision), grouping_sets
    )
)
FROM __cp_source WHERE (FROM __cp_assertion)
-- DuckDB drops the query above when it can tell that a later filter leaves no row. It can tell nothing
-- about the columns of this one, which never yields a row, so the assertion is always evaluated.
UNION ALL
SELECT unnest(cast_to_type(error(has_passed::VARCHAR), (SELECT struct_pack(*COLUMNS(*)) FROM __cp_source)))
FROM __cp_assertion WHERE NOT has_passed;

COMMENT ON MACRO TABLE cp_assert_coverage IS
'The rows unchanged if cp_check holds. Otherwise an error that says which groups failed, by how much, why, and what to do next. Takes the options of cp_check.';
