-- Aggregation of scored rows into the totals of each report row.

CREATE OR REPLACE MACRO _cp_normalize_scored_rows(source, task, label, sets, decision) AS TABLE
WITH __cp_labelled AS (
    FROM _cp_add_label(source, label)
), __cp_with_sets AS (
    FROM _cp_normalize_sets('__cp_labelled', sets)
), __cp_with_decisions AS (
    FROM _cp_normalize_decisions('__cp_labelled', decision)
)
FROM query_table(if(task = 'intervals', '__cp_labelled', '__cp_with_' || task));

-- The rows of `matched` once for each alpha, for a task whose `outcomes` has an item for each alpha.
CREATE OR REPLACE MACRO _cp_expand_counts_by_alpha(matched, plan) AS TABLE
SELECT * EXCLUDE (outcomes, location) REPLACE (total_count - outcomes[location.level_index].__cp_excluded AS total_count),
    location.nominal_alpha, class AS for_class, 0 AS stratum_class_index,
    unnest(outcomes[location.level_index])
FROM query_table(matched), (SELECT unnest(locations) AS location FROM query_table(plan));

-- The rows of `expanded` with their stratum's columns, and `trivial_sets` as _cp_count_checked_rows defines it. With
-- overlapping groups, a row is uncalibrated, or has an infinite threshold, if that is so in any grouping.
CREATE OR REPLACE MACRO _cp_attach_strata(expanded, strata, weight_cutoffs, plan, task, grouping_sets) AS TABLE
WITH __cp_with_decided_count AS (
    SELECT *, sum(__cp_sum_decided) OVER (PARTITION BY nominal_alpha) = 0 AS has_no_decision FROM query_table(expanded)
), __cp_without_decided_count AS (
    SELECT *, false AS has_no_decision FROM query_table(expanded)
), __cp_own_strata AS (
    SELECT counts.*, stratum_id, distribution, joint_distribution, stored_effect, instant AS segment_instant, weighted,
        CASE WHEN is_manual THEN instant END AS restart_instant, weight_cutoff,
        counts.segment_index IS NOT NULL AS is_calibrated, threshold = 'infinity'::DOUBLE AS is_infinite
    FROM query_table(if(task = 'decisions', '__cp_with_decided_count', '__cp_without_decided_count')) AS counts
        LEFT JOIN query_table(strata) AS strata
        ON strata.segment_index = counts.segment_index AND strata.nominal_alpha = counts.nominal_alpha
            AND strata.class_index = counts.stratum_class_index
), __cp_overlapping_strata AS (
    SELECT * REPLACE (bool_and(is_calibrated) OVER same_rows AS is_calibrated, bool_or(is_infinite) OVER same_rows AS is_infinite)
    FROM __cp_own_strata
    WINDOW same_rows AS (PARTITION BY cross_key, nominal_alpha, stratum_class_index)
)
SELECT counts.*, CASE
    -- A run without a positive decision has no false positive, which verifies nothing.
    WHEN task = 'decisions' THEN if(risk = 'false_positive_rate' AND has_no_decision, 'all', 'full')
    -- A finite threshold may reach both limits too, and dropping those rows would bias the rest.
    WHEN task = 'intervals' THEN CASE WHEN NOT has_limits OR NOT is_calibrated OR weighted OR is_infinite THEN 'full' END
    WHEN NOT is_calibrated OR weighted AND (SELECT weight_index IS NULL FROM query_table(weight_cutoffs)) THEN 'majority'
    WHEN weighted THEN CASE WHEN coalesce(cutoff >= weight_cutoff, true) THEN 'full' END
    WHEN is_infinite THEN 'all'
END AS trivial_sets
FROM query_table(if(grouping_sets IS NULL, '__cp_own_strata', '__cp_overlapping_strata')) AS counts,
    (SELECT coalesce(lower_limit, upper_limit) IS NOT NULL AS has_limits, settings.method AS risk FROM query_table(plan));

-- The rows of `stratum_counts` with their `n_rows`, `covered` and `checked` counts. A covered row is not checked if it could
-- not have been a miss. `trivial_sets` says which those are: 'all', the 'full' predictions, or where the threshold is not
-- known, the full ones if they are the 'majority' of their report row and stratum.
CREATE OR REPLACE MACRO _cp_count_checked_rows(stratum_counts) AS TABLE
SELECT *, if(is_unknown_label, 0, coalesce(__cp_covered, 0)) AS covered, n_rows - CASE
    WHEN is_unknown_label OR n_rows = 0 THEN 0
    WHEN trivial_sets = 'all' THEN __cp_covered
    WHEN trivial_sets = 'full' OR trivial_sets = 'majority' AND 2 * sum(__cp_full) OVER stratum > sum(n_rows) OVER stratum
        THEN coalesce(__cp_covered_full, 0)
    ELSE 0
END AS checked
FROM (
    SELECT *, if(flags IS NULL, 0, total_count) AS n_rows, class IS NOT NULL AND class_index IS NULL AS is_unknown_label
    FROM query_table(stratum_counts)
)
WINDOW stratum AS (PARTITION BY key, for_class, nominal_alpha, segment_index, stratum_id, is_calibrated);

-- An aggregate over units with `x` hits in `m` rows each, as HUGEINT: how many times the variance exceeds that of independent
-- rows. The sum of squares is expanded into integers, so that it does not depend on the order of the units.
CREATE OR REPLACE MACRO _cp_aggregate_unit_effect(x, m) AS CASE
    WHEN count(*) = 1 THEN sum(m)::DOUBLE
    WHEN sum(x) IN (0, sum(m)) THEN 1
    ELSE greatest(1,
        count(*) * (sum(m) * sum(m) * sum(x * x) - 2 * sum(m) * sum(x) * sum(x * m) + sum(x) * sum(x) * sum(m * m))::DOUBLE
        / ((count(*) - 1) * sum(m) * sum(x) * (sum(m) - sum(x)))::DOUBLE
    )
END;

-- The design effect of each report row that has checked rows.
CREATE OR REPLACE MACRO _cp_estimate_design_effects(stratum_counts) AS TABLE
SELECT scope, key, period, for_class, nominal_alpha, _cp_aggregate_unit_effect(miss_count, checked_count) AS design_effect,
    count(*) AS unit_count
FROM (
    SELECT scope, key, period, for_class, nominal_alpha, sum(checked)::HUGEINT AS checked_count,
        sum(n_rows - covered) AS miss_count
    FROM query_table(stratum_counts) WHERE checked > 0
    GROUP BY scope, key, period, for_class, nominal_alpha, unit_value
)
GROUP BY scope, key, period, for_class, nominal_alpha;

-- The counts of each report row, whose groups and time are in `key`. For the `purpose` 'check' there is also a run row
-- for each alpha, and for 'monitor' one for each alpha and period. A report row sums the `mean` and the `variance_factor`
-- of its strata over the checked rows, the latter so that it matches the skew of their mixture.
CREATE OR REPLACE MACRO _cp_aggregate_report_rows(stratum_counts, unit, grouping_sets, purpose) AS TABLE
WITH __cp_scoped AS (
    SELECT * REPLACE (
        CASE WHEN scope = 'group' THEN key END AS key, CASE WHEN scope = 'group' THEN group_key END AS group_key,
        CASE WHEN scope = 'group' THEN for_class END AS for_class, CASE WHEN purpose = 'monitor' THEN period END AS period
    )
    FROM _cp_count_checked_rows(stratum_counts), (SELECT unnest(if(purpose = 'coverage', ['group'], ['group', 'run'])) AS scope)
    WHERE scope = 'group' OR _cp_is_first_grouping(group_key, grouping_sets)
), __cp_strata AS (
    SELECT scope, key, group_key, period, for_class, nominal_alpha, segment_index, sum(total_count) AS total_count,
        sum(n_rows) AS n, sum(covered) AS covered, sum(checked) AS tested,
        sum(if(is_calibrated, 0, total_count)) AS uncalibrated_count, sum(if(is_calibrated, n_rows, 0)) AS calibrated_labels,
        sum(if(is_calibrated, checked, 0)) AS calibrated_tested, sum(COLUMNS('^__cp_sum_')),
        max(COLUMNS(['segment_instant', 'restart_instant', 'stored_effect'])),
        max(CASE WHEN is_unknown_label AND __cp_covered > 0 THEN class::VARCHAR END) AS unknown_label,
        if(
            count_if(tested > 0) OVER (PARTITION BY scope, key, period, for_class, nominal_alpha) > 1,
            any_value(joint_distribution), any_value(distribution)
        ) AS stratum_distribution
    FROM __cp_scoped
    GROUP BY scope, key, group_key, period, for_class, nominal_alpha, segment_index, stratum_id
), __cp_totals AS (
    SELECT scope, key, group_key, period, for_class, nominal_alpha, sum(total_count)::BIGINT AS total_count,
        sum(n)::BIGINT AS n_rows, sum(uncalibrated_count)::BIGINT AS n_uncalibrated,
        sum(calibrated_labels)::BIGINT AS calibrated_count, round_even(sum(covered)::DOUBLE, 0)::BIGINT AS covered,
        coalesce(sum(COLUMNS('^__cp_sum_')), 0)::DOUBLE AS '\0',
        max(COLUMNS(['segment_instant', 'restart_instant', 'stored_effect', 'unknown_label'])),
        sum(tested)::BIGINT AS tested_count, sum(calibrated_tested)::BIGINT AS tested_calibrated_count,
        sum(tested * coalesce(stratum_distribution.mean, _cp_get_target(nominal_alpha))) AS mean,
        sqrt(sum(tested::DOUBLE * tested * tested * coalesce(stratum_distribution.variance_factor, 0) ** 2) * sum(tested))
            AS variance_factor
    FROM __cp_strata
    GROUP BY scope, key, group_key, period, for_class, nominal_alpha
), __cp_with_unit AS (
    SELECT totals.*, design_effect, unit_count
    FROM __cp_totals AS totals LEFT JOIN _cp_estimate_design_effects('__cp_scoped') AS effects
        ON (totals.scope, totals.key, totals.period, totals.for_class, totals.nominal_alpha)
            IS NOT DISTINCT FROM (effects.scope, effects.key, effects.period, effects.for_class, effects.nominal_alpha)
), __cp_without_unit AS (
    SELECT *, NULL::DOUBLE AS design_effect, NULL::BIGINT AS unit_count FROM __cp_totals
)
FROM query_table(if(unit IS NULL, '__cp_without_unit', '__cp_with_unit'));

-- The rows of `counts`, with the report's groups and time in the struct `key`, and the groups alone in
-- `group_key`.
CREATE OR REPLACE MACRO _cp_add_report_keys(counts, scored, stored, groups, calibration_groups, "time") AS TABLE
WITH __cp_size AS (
    SELECT count(*) AS group_count, coalesce(sum(__cp_n), 0) AS n_rows
    FROM (SELECT COLUMNS(_cp_add_placeholder_column(groups)), sum(__cp_rows) AS __cp_n FROM query_table(counts) GROUP BY ALL)
)
SELECT struct_concat(
    _cp_reorder_fields(struct_pack(*COLUMNS(_cp_add_placeholder_column(groups))), _cp_add_placeholder_column(groups)),
    cast_to_type(row(__cp_time), (
        SELECT struct_pack(*COLUMNS([coalesce("time"::VARCHAR, '__cp_no_time')])) FROM query_table(scored)
    ))
) AS key, _cp_reorder_fields(struct_pack(*COLUMNS(_cp_add_placeholder_column(groups))), _cp_add_placeholder_column(groups))
    AS group_key, __cp_time AS period, __cp_class AS class,
    __cp_flags AS flags, __cp_rows AS total_count, __cp_unit AS unit_value, __cp_cutoff AS cutoff, __cp_outcomes AS outcomes,
    __cp_texts, __cp_instant, __cp_cross_keys AS cross_key
FROM (
    SELECT _cp_cast_to_common_type(COLUMNS(_cp_add_placeholder_column(groups)), __cp_key) AS '\0',
        [unpack(_cp_format_canonical_text(COLUMNS(_cp_add_placeholder_column(calibration_groups))))] AS __cp_texts,
        struct_pack(*COLUMNS('^__cp_(none|cross_key)$')) AS __cp_cross_keys,
        __cp_time, __cp_instant, __cp_unit, __cp_cutoff, __cp_class, __cp_flags, __cp_rows, __cp_outcomes
    FROM query_table(counts) LEFT JOIN (SELECT __cp_key FROM query_table(stored) LIMIT 0) ON true
    WHERE (SELECT _cp_raise_if_error(_cp_find_size_error(groups, n_rows, group_count, 0)) FROM __cp_size)
);

CREATE OR REPLACE MACRO _cp_list_counted_groups(groups, calibration_groups, grouping_sets) AS
    groups || calibration_groups || if(grouping_sets IS NULL, [], ['__cp_cross_key']);

-- The totals of each report row, with the task's columns. `purpose` is 'coverage', 'check' or 'monitor'. For the last two, a
-- calibrated group that is absent gets a row of zeros, and `mismatch_message` says why the rows cannot be checked against
-- the calibration. `is_dated` says whether the call names a time column for a history.
CREATE OR REPLACE MACRO _cp_compute_totals(
    source, calibration, task, grouping_sets, groups, calibration_groups, per_class, label, sets, lower, upper, decision, alpha, "time", history_time,
    is_dated, every, unit, purpose
) AS TABLE
WITH __cp_grouped_source AS NOT MATERIALIZED (
    FROM _cp_repeat_rows_by_grouping(source, grouping_sets)
), __cp_stored AS (
    FROM _cp_read_stored_rows(calibration, calibration_groups)
), __cp_description AS (
    FROM _cp_describe_report(
        if(grouping_sets IS NULL, source, '__cp_grouped_source'), calibration,
        '__cp_stored', task, groups, calibration_groups, grouping_sets, label, alpha,
        "time", history_time, unit
    )
), __cp_sets_plan AS (
    FROM _cp_plan_sets('__cp_description', per_class, sets)
), __cp_intervals_plan AS (
    FROM _cp_plan_intervals('__cp_description', lower, upper)
), __cp_decisions_plan AS (
    FROM _cp_plan_decisions('__cp_description', '__cp_stored', decision)
), __cp_plan AS MATERIALIZED (
    FROM query_table('__cp_' || task || '_plan')
), __cp_dated_settings AS (
    FROM _cp_list_dated_settings('__cp_stored')
), __cp_history AS MATERIALIZED (
    FROM _cp_describe_history(source, '__cp_stored', '__cp_dated_settings', '__cp_plan', coalesce(history_time, "time"))
), __cp_dated_source AS NOT MATERIALIZED (
    FROM _cp_add_instant(
        if(grouping_sets IS NULL, source, '__cp_grouped_source'), CASE WHEN is_dated THEN '__cp_history' END, coalesce(history_time, "time"))
), __cp_scored AS NOT MATERIALIZED (
    FROM _cp_normalize_scored_rows('__cp_dated_source', task, label, sets, decision)
), __cp_classes AS (
    FROM _cp_convert_classes('__cp_scored', '__cp_plan')
), __cp_pairing AS (
    FROM _cp_pair_group_columns('__cp_scored', '__cp_stored', _cp_add_placeholder_column(calibration_groups),
        (SELECT settings.group_by FROM __cp_plan))
), __cp_known AS (
    FROM _cp_list_known_groups('__cp_stored', '__cp_pairing')
), __cp_calibration_strata AS (
    FROM _cp_read_strata('__cp_stored', '__cp_dated_settings', '__cp_plan', '__cp_classes', '__cp_known')
), __cp_weight_cutoffs AS (
    FROM _cp_get_weight_cutoffs('__cp_calibration_strata', '__cp_plan')
), __cp_with_cutoff AS (
    FROM _cp_add_weight_cutoff('__cp_scored', '__cp_weight_cutoffs')
), __cp_without_cutoff AS (
    SELECT *, NULL::DOUBLE AS __cp_cutoff FROM __cp_scored
), __cp_sets_counts AS (
    FROM _cp_count_sets(
        if(calibration IS NOT NULL AND (purpose <> 'coverage' OR unit IS NOT NULL), '__cp_with_cutoff', '__cp_without_cutoff'),
        '__cp_plan', '__cp_classes', _cp_list_counted_groups(groups, calibration_groups, grouping_sets), "time", is_dated, every, unit
    )
), __cp_intervals_counts AS (
    FROM _cp_count_intervals(
        '__cp_without_cutoff', '__cp_plan', lower, upper, _cp_list_counted_groups(groups, calibration_groups, grouping_sets), "time", is_dated, every, unit
    )
), __cp_decisions_counts AS (
    FROM _cp_count_decisions('__cp_without_cutoff', '__cp_plan', _cp_list_counted_groups(groups, calibration_groups, grouping_sets), "time", is_dated, every, unit)
), __cp_counts AS (
    FROM query_table('__cp_' || task || '_counts')
), __cp_restarted_counts AS (
    FROM _cp_split_periods_at_restarts('__cp_counts', '__cp_history')
), __cp_sampled_source AS (
    FROM _cp_sample_rows(source)
), __cp_sampled_groupings AS (
    FROM _cp_repeat_rows_by_grouping('__cp_sampled_source', grouping_sets)
), __cp_sampled_dated AS (
    FROM _cp_add_instant(
        if(grouping_sets IS NULL, '__cp_sampled_source', '__cp_sampled_groupings'),
        CASE WHEN is_dated THEN '__cp_history' END, coalesce(history_time, "time"))
), __cp_sampled_scored AS (
    FROM _cp_normalize_scored_rows('__cp_sampled_dated', task, label, sets, decision)
), __cp_sampled_inputs AS (
    FROM _cp_add_stored_inputs('__cp_sampled_scored', '__cp_plan', task)
), __cp_first_rows AS (
    -- Enough to detect a mask of flags, which is all that is sampled without a comparison of sets.
    SELECT *, row_number() OVER () AS __cp_row_index, NULL::DOUBLE AS __cp_weight, NULL::DOUBLE[] AS __cp_p
    FROM (FROM __cp_scored LIMIT 1000)
), __cp_sample AS (
    FROM _cp_extract_sampled_sets(
        if(purpose <> 'coverage' AND calibration IS NOT NULL, '__cp_sampled_inputs', '__cp_first_rows'),
        '__cp_plan', calibration_groups
    )
), __cp_empty AS (
    SELECT '' AS __cp_key, NULL::JSON AS formatted, NULL AS class WHERE false
), __cp_keyed AS (
    FROM _cp_add_report_keys(
        if(purpose = 'monitor' AND is_dated, '__cp_restarted_counts', '__cp_counts'), '__cp_scored',
        if(calibration IS NULL, '__cp_empty', '__cp_stored'), groups, calibration_groups, "time"
    )
), __cp_matched AS (
    SELECT counts.*, class_index
    FROM _cp_match_segments('__cp_keyed', '__cp_pairing', '__cp_known', CASE WHEN is_dated THEN '__cp_history' END) AS counts
        LEFT JOIN __cp_classes ON value = class
), __cp_unmatched AS (
    SELECT *, 1 AS segment_index, 0 AS class_index FROM __cp_keyed
), __cp_expanded_sets AS (
    FROM _cp_expand_set_counts(if(calibration IS NULL, '__cp_unmatched', '__cp_matched'), '__cp_plan')
), __cp_expanded_levels AS (
    FROM _cp_expand_counts_by_alpha(if(calibration IS NULL, '__cp_unmatched', '__cp_matched'), '__cp_plan')
), __cp_expanded AS (
    FROM query_table(if(task = 'sets', '__cp_expanded_sets', '__cp_expanded_levels'))
), __cp_merged_strata AS (
    FROM _cp_merge_tails('__cp_calibration_strata')
), __cp_with_distributions AS (
    FROM _cp_attach_strata(
        '__cp_expanded', if(task = 'intervals', '__cp_merged_strata', '__cp_calibration_strata'), '__cp_weight_cutoffs',
        '__cp_plan', task, grouping_sets
    )
    WHERE (FROM _cp_validate_unknown_values('__cp_matched', '__cp_plan', '__cp_classes', '__cp_pairing', '__cp_known'))
), __cp_without_distributions AS (
    SELECT *, true AS is_calibrated, 0 AS stratum_id, _cp_get_coverage_distribution(NULL::DOUBLE, NULL::DOUBLE, 1) AS distribution,
        distribution AS joint_distribution, NULL::DOUBLE AS stored_effect, NULL::BIGINT AS segment_instant,
        NULL::BIGINT AS restart_instant, CASE WHEN task = 'intervals' THEN 'full' END AS trivial_sets
    FROM __cp_expanded
), __cp_present AS (
    FROM _cp_aggregate_report_rows(if(calibration IS NULL, '__cp_without_distributions', '__cp_with_distributions'),
        unit, grouping_sets, purpose)
), __cp_absent AS (
    FROM _cp_list_absent_groups('__cp_matched', '__cp_plan', '__cp_classes', '__cp_pairing', '__cp_known',
        '__cp_calibration_strata', groups)
), __cp_zeros AS (
    SELECT formatted, class FROM query_table(if(purpose <> 'coverage' AND calibration IS NOT NULL, '__cp_absent', '__cp_empty'))
), __cp_all_zeros AS (
    FROM __cp_zeros
    UNION ALL
    SELECT '{}', NULL FROM __cp_plan
    WHERE (
        purpose <> 'coverage' OR len(groups) = 0 AND "time" IS NULL AND NOT is_dated AND NOT by_class
            AND (mode = 'none' OR task <> 'sets') AND len(calibration_groups) = 0
    ) AND NOT EXISTS (FROM __cp_present) AND NOT EXISTS (FROM __cp_zeros)
), __cp_sets_mismatch AS (
    SELECT coalesce(
        'A set holds the true label ''' || (SELECT max(unknown_label) FROM __cp_present) || ''', which is not among the '
            'calibration''s classes ' || (SELECT _cp_quote_list(class_texts) FROM __cp_plan)
            || '. It comes from another model: calibrate again, and predict the sets again. [unknown_label_in_own_set]',
        mismatch_message
    ) AS mismatch_message
    FROM _cp_compare_sets(
        '__cp_sample', '__cp_plan', '__cp_classes', '__cp_pairing', '__cp_known', '__cp_calibration_strata',
        CASE WHEN is_dated THEN '__cp_history' END
    )
), __cp_intervals_mismatch AS (
    FROM _cp_compare_intervals(
        '__cp_sampled_inputs', '__cp_plan', lower, upper, calibration_groups, '__cp_pairing', '__cp_known',
        '__cp_calibration_strata',
        CASE WHEN is_dated THEN '__cp_history' END
    )
), __cp_decisions_mismatch AS (
    FROM _cp_compare_decisions(
        '__cp_sampled_inputs', '__cp_counts', '__cp_plan', calibration_groups, '__cp_pairing', '__cp_known',
        '__cp_calibration_strata', CASE WHEN is_dated THEN '__cp_history' END
    )
), __cp_first_grouping_rows AS (
    FROM __cp_scored WHERE _cp_is_first_grouping({name: "grouping"}, grouping_sets)
), __cp_mismatch AS (
    SELECT coalesce(mismatch_message, reused_rows) AS mismatch_message
    FROM query_table('__cp_' || task || '_mismatch'), _cp_detect_reused_rows(
        if(grouping_sets IS NULL, '__cp_scored', '__cp_first_grouping_rows'),
        '__cp_sampled_inputs', '__cp_counts', '__cp_dated_settings', '__cp_plan', '__cp_classes',
        '__cp_calibration_strata', task
    )
), __cp_no_mismatch AS (
    SELECT NULL::VARCHAR AS mismatch_message
), __cp_sets_validation AS (
    FROM _cp_validate_distinct_members('__cp_sample')
), __cp_intervals_validation AS (
    FROM _cp_validate_bound_order('__cp_counts', '__cp_plan')
), __cp_decisions_validation AS (
    FROM _cp_validate_decision_labels('__cp_counts', '__cp_plan')
), __cp_all_totals AS (
    SELECT *, nullif(n_rows, 0)::DOUBLE AS nonzero_count
    FROM (
        FROM __cp_present
        UNION ALL BY NAME
        SELECT 'group' AS scope, from_json(formatted, to_json(typeof((SELECT key FROM __cp_present)))) AS key,
            class AS for_class, location.nominal_alpha, 0 AS total_count, 0 AS n_rows, 0 AS n_uncalibrated, 0 AS calibrated_count,
            0 AS covered, 0 AS tested_count, 0 AS tested_calibrated_count
        FROM __cp_all_zeros, (SELECT unnest(locations) AS location FROM __cp_plan)
    ), query_table(if(purpose <> 'coverage' AND calibration IS NOT NULL, '__cp_mismatch', '__cp_no_mismatch')),
        (SELECT by_class FROM __cp_plan)
    WHERE (FROM query_table('__cp_' || task || '_validation'))
), __cp_sets_totals AS (
    FROM _cp_add_set_columns('__cp_all_totals', calibration)
), __cp_intervals_totals AS (
    FROM _cp_add_interval_columns('__cp_all_totals')
), __cp_decisions_totals AS (
    FROM _cp_add_decision_columns('__cp_all_totals')
), __cp_dated_totals AS (
    SELECT totals.*, instant_times[segment_instant] AS valid_from, instant_times[restart_instant] AS restarted,
        restart_times, calibrated_names
    FROM query_table('__cp_' || task || '_totals') AS totals,
        (SELECT instant_times, [instant_times[_instant] FOR _instant IN list_distinct(restart_instants)] AS restart_times
            FROM __cp_history),
        (SELECT _cp_lowercase_names(settings.group_by) AS calibrated_names FROM __cp_plan)
), __cp_undated_totals AS (
    SELECT *, CASE WHEN false THEN period END AS valid_from, valid_from AS restarted, [restarted] AS restart_times,
        []::VARCHAR[] AS calibrated_names
    FROM query_table('__cp_' || task || '_totals')
)
FROM query_table(if(purpose = 'monitor' AND is_dated, '__cp_dated_totals', '__cp_undated_totals'));
