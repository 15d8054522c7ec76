-- How often predictions hold the true label, and how large they are.

-- A bound of the 95% Wilson interval: the lower for z = -1.96, and the upper for z = 1.96.
CREATE OR REPLACE MACRO _cp_compute_wilson_bound(covered, n, z) AS
    (covered + z * z / 2 + z * sqrt(covered * (1 - covered / n) + z * z / 4)) / (n + z * z);

-- `coverage` and its interval, which takes the counts divided by the design effect. They are NULL where `n` is.
CREATE OR REPLACE MACRO _cp_compute_coverage(covered, n, design_effect) AS invoke(
    lambda _covered, _n, _z: {
        coverage: covered / n,
        coverage_low: CASE WHEN n > 0 THEN greatest(0, least(covered / n, _cp_compute_wilson_bound(_covered, _n, -_z))) END,
        coverage_high: CASE WHEN n > 0 THEN least(1, greatest(covered / n, _cp_compute_wilson_bound(_covered, _n, _z))) END
    },
    covered / coalesce(design_effect, 1), n / coalesce(design_effect, 1), 1.959963984540054e0
);

-- The rows of `totals` with the columns of a report in the struct __cp_report.
CREATE OR REPLACE MACRO _cp_add_coverage_columns(totals) AS TABLE
SELECT *, struct_concat(
    {for_class: for_class, alpha: nominal_alpha, n_rows: n_rows, covered: covered},
    _cp_compute_coverage(covered, nullif(n_rows, 0)::DOUBLE, design_effect), __cp_task_report,
    {n_unlabelled: total_count - n_rows, n_uncalibrated: n_uncalibrated, design_effect: design_effect}
) AS __cp_report
FROM query_table(totals);

-- _cp_compute_totals for the arguments of a public macro.
CREATE OR REPLACE MACRO _cp_count_report(
    source, calibration, group_by, calibrated_by, grouping_sets, per_class, label, sets, lower, upper, decision, alpha, "time", history_time, every, unit,
    purpose
) AS TABLE
WITH __cp_plain_totals AS (
    -- Each argument is bound again wherever it is used, so the common call passes constants.
    FROM _cp_compute_totals(
        source, calibration, 'sets', NULL, _cp_list_report_groups(group_by, calibrated_by),
        _cp_list_calibration_groups(group_by, calibrated_by), per_class, label, sets, NULL, NULL, NULL, alpha, "time",
        history_time, calibration IS NOT NULL AND coalesce(history_time, "time") IS NOT NULL, every, unit, purpose
    )
), __cp_general_totals AS (
    FROM _cp_compute_totals(
        source, calibration, _cp_get_report_task(lower, upper, decision), grouping_sets,
        _cp_list_report_groups(group_by, _cp_list_calibrated_by(calibrated_by, grouping_sets)),
        _cp_list_calibration_groups(group_by, _cp_list_calibrated_by(calibrated_by, grouping_sets)), per_class, label, sets,
        _cp_get_bound_column('lower', lower, calibration), _cp_get_bound_column('upper', upper, calibration), decision, alpha, "time",
        history_time, calibration IS NOT NULL AND coalesce(history_time, "time") IS NOT NULL, every, unit, purpose
    )
)
FROM query_table(if(
    _cp_get_report_task(lower, upper, decision) = 'sets' AND grouping_sets IS NULL, '__cp_plain_totals', '__cp_general_totals'
));

-- The finished report, in order, from rows with a `scope`, a `key` and a __cp_report.
CREATE OR REPLACE MACRO _cp_format_report(report) AS TABLE
SELECT COLUMNS(lambda _column: NOT starts_with(_column, '__cp_')) FROM (
    SELECT unnest(key), unnest(__cp_report)
    FROM (FROM query_table(report) ORDER BY scope ASC NULLS LAST, nominal_alpha ASC NULLS LAST, key ASC NULLS LAST,
        for_class ASC NULLS LAST)
);

CREATE OR REPLACE MACRO cp_coverage(
    source, calibration := NULL, group_by := NULL, calibrated_by := NULL, per_class := NULL, label := NULL,
    sets := 'prediction_set', alpha := NULL, "time" := NULL, every := NULL, unit := NULL, history_time := NULL,
    lower := NULL, upper := NULL, decision := NULL,
    grouping_sets := NULL
) AS TABLE
WITH __cp_source AS NOT MATERIALIZED (
    FROM query_table(source)
), __cp_calibration AS NOT MATERIALIZED (
    FROM query_table(calibration)
), __cp_report_totals AS (
    FROM _cp_count_report(
        '__cp_source', CASE WHEN calibration IS NOT NULL THEN '__cp_calibration' END,
        group_by, calibrated_by, grouping_sets, per_class, label, sets, lower, upper, decision, alpha, "time", history_time, every, unit, 'coverage'
    )
), __cp_with_coverage AS (
    FROM _cp_add_coverage_columns('__cp_report_totals')
)
FROM _cp_format_report(_cp_get_validated_value(
    _cp_find_report_error(
        calibration, group_by, calibrated_by, grouping_sets, per_class, label, sets, lower, upper, decision, alpha, "time", history_time, every, unit
    ),
    '__cp_with_coverage'
));

COMMENT ON MACRO TABLE cp_coverage IS
'Coverage, with its 95% Wilson interval, and set sizes: a row for each group of group_by, class (per_class) and bucket of time. If the calibration has groups that group_by lacks, name them in calibrated_by. unit names a column whose rows are dependent. For intervals, name their columns in lower and upper, and for decisions in decision. A history needs its time column in time, or in history_time, which does not split the report. Without a calibration, pass label.';
