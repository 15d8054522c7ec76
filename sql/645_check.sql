-- The coverage gate: a status for each group, and whether the run may go on.

-- The rows of `evaluated` with the gate's columns added to __cp_report. A run row is kept only if it blocks. A row can
-- block only if `is_current`, and counts towards the unchecked rows and missing labels only if `is_recent`.
CREATE OR REPLACE MACRO _cp_add_status(evaluated, task, min_rows, max_size, strict, max_unchecked) AS TABLE
WITH __cp_findings AS (
    SELECT *, CASE
        WHEN scope = 'run' THEN rejection
        WHEN max(calibrated_count) OVER () = 0 AND n_uncalibrated > 0 THEN 'no row has a calibrated group'
        WHEN rejection IS NOT NULL THEN rejection
        WHEN __cp_size > max_size THEN if(task = 'intervals', 'intervals too wide', 'sets too large')
    END AS failure, CASE
        WHEN NOT is_recent THEN NULL
        WHEN scope = 'run' THEN CASE
            WHEN total_count - tested_count > max_unchecked * total_count THEN 'too many unchecked rows'
            WHEN tested_count >= min_rows AND effective_count < min_rows THEN 'too few independent units'
        END
        -- The group has under min_rows labels, and the run's labelled fraction would give it far more.
        WHEN total_count > n_rows AND sum(n_rows) OVER same_group < min_rows
            AND sum(total_count) OVER same_group * sum(n_rows * is_recent::INTEGER) OVER ()
                >= min_rows * (sum(n_rows) OVER same_group + 1) * sum(total_count * is_recent::INTEGER) OVER ()
            THEN 'labels are missing'
    END AS unverified_reason,
        -- Unseen groups have no guarantee, so their rows alone do not make a run checked.
        scope = 'group' AND max(if(scope = 'group', series_checked_count, 0)) OVER () < min_rows AS unchecked
    FROM query_table(evaluated)
    WINDOW same_group AS (PARTITION BY scope, nominal_alpha, is_recent, group_key)
), __cp_with_blocks AS MATERIALIZED (
    SELECT *, scope = 'group' AND (unchecked OR effective_count < min_rows) AS has_too_few_rows,
        unverified_reason IS NOT NULL OR is_current AND (
            failure IS NOT NULL
            -- In a report by class, the row that counts the unlabelled is not a group.
            OR strict AND has_too_few_rows AND (for_class IS NOT NULL OR NOT by_class)
            -- Once a group fails, the others are not the cause.
            OR unchecked AND count(CASE WHEN is_current THEN failure END) OVER () = 0
        ) AS blocks
    FROM __cp_findings
)
SELECT * REPLACE (struct_insert(
    __cp_report, target := _cp_get_target(nominal_alpha), p_value := p_value, shortfall_p_value := shortfall_p_value,
    lowest_passing := CASE WHEN required_count <= n_rows THEN required_count::DOUBLE / n_rows END,
    status := CASE
        WHEN failure IS NOT NULL THEN 'fail'
        WHEN has_too_few_rows OR unverified_reason IS NOT NULL THEN 'too_few_rows'
        WHEN covered < target_required THEN 'within_noise'
        ELSE 'pass'
    END,
    reason := coalesce(failure, unverified_reason, CASE
        WHEN has_too_few_rows THEN 'too few labelled rows'
        WHEN covered < target_required THEN 'below target by chance'
    END),
    blocks := blocks, n_checked := tested_count, scope := scope
) AS __cp_report)
FROM __cp_with_blocks
WHERE (scope = 'group' OR blocks)
    -- A failing run stops the pipeline anyway, so return its report instead of the mismatch error.
    AND (SELECT _cp_raise_if_error(CASE WHEN NOT bool_or(blocks) THEN max(mismatch_message) END) FROM __cp_with_blocks);

CREATE OR REPLACE MACRO _cp_find_gate_error(
    calibration, task, alpha, rule, tolerance, false_alarm, min_rows, max_mean_size, max_mean_width, strict, max_unchecked
) AS coalesce(
    _cp_find_rule_error(rule, tolerance, false_alarm, min_rows, strict, max_unchecked),
    _cp_find_max_size_error('max_mean_size', max_mean_size, 'sets', task),
    _cp_find_max_size_error('max_mean_width', max_mean_width, 'intervals', task),
    CASE WHEN calibration IS NULL AND alpha IS NULL THEN
        'Without a calibration, alpha must say what the predictions promise. [alpha_required]'
    END
);

-- Separate from cp_check, since DuckDB rejects a view over a macro as input to that same macro.
CREATE OR REPLACE MACRO _cp_run_gate(
    source, calibration,
    group_by, calibrated_by, per_class, label, sets, alpha, "time", every, rule, tolerance, false_alarm, min_rows,
    max_mean_size, strict, max_unchecked, unit, history_time, lower, upper, max_mean_width, decision, grouping_sets
) AS TABLE
WITH __cp_report_totals AS (
    FROM _cp_count_report(
        source, calibration,
        group_by, calibrated_by, grouping_sets, per_class, label, sets, lower, upper, decision, alpha, "time", history_time, every, unit, 'check'
    )
), __cp_with_coverage AS (
    FROM _cp_add_coverage_columns('__cp_report_totals')
), __cp_evaluated AS (
    SELECT *, true AS is_current, true AS is_recent, tested_calibrated_count AS series_checked_count
    FROM _cp_apply_rule(
        '__cp_with_coverage', _cp_get_report_task(lower, upper, decision), rule, tolerance, _cp_parse_number(false_alarm)
    )
), __cp_with_status AS (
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
        )
    ),
    '__cp_with_status'
));

CREATE OR REPLACE MACRO cp_check(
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
)
FROM _cp_run_gate(
    '__cp_source', CASE WHEN calibration IS NOT NULL THEN '__cp_calibration' END,
    group_by, calibrated_by, per_class, label, sets, alpha, "time", every, rule, tolerance, false_alarm, min_rows,
    max_mean_size, strict, max_unchecked, unit, history_time, lower, upper, max_mean_width, decision, grouping_sets
);

COMMENT ON MACRO TABLE cp_check IS
'The report of cp_coverage with a status for each group: pass, within_noise, too_few_rows or fail. A finding about all rows together is a row with scope run. The run holds when no row has blocks, and the report is never empty. Rules: test, observed, certified. Without a calibration, pass label and alpha.';
