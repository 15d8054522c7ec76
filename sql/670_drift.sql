-- Drift of the model's outputs from those at calibration, which needs no labels.

CREATE OR REPLACE MACRO _cp_list_drift_columns() AS [
    'n_rows', 'fraction_below_p10', 'fraction_below_p50', 'fraction_below_p90', 'mean_size', 'mean_width', 'p_value', 'status',
    'since', 'blocks'
];

-- One row: the calibration's first selected level, and where the table has that level's predictions, if it has any.
CREATE OR REPLACE MACRO _cp_plan_drift(source, calibration, stored, groups, "time", unit, alpha) AS TABLE
WITH __cp_described AS (
    SELECT *, [{name: _name, type: types[_index]} FOR _name, _index IN names] AS columns, levels[1].alpha AS first_alpha,
        _cp_list_output_names(settings) AS output_names,
        [_name FOR _name IN output_names IF NOT list_contains(_cp_lowercase_names(names), lower(_name))][1] AS missing_name
    FROM _cp_select_levels(calibration, stored, groups, NULL, alpha), _cp_describe_table(source)
)
SELECT * REPLACE (levels[:1] AS levels), settings.lower_limit, settings.upper_limit, [{
    set_column: _cp_locate_prediction_column(columns, 'prediction_set', first_alpha, len(levels) = 1),
    lower_bound: _cp_locate_prediction_column(columns, 'interval_lower', first_alpha, len(levels) = 1),
    upper_bound: _cp_locate_prediction_column(columns, 'interval_upper', first_alpha, len(levels) = 1),
    mask_flags: [
        starts_with(lower(_mask), concat('prediction_set_', CASE WHEN len(levels) > 1 THEN first_alpha || '_' END))
        FOR _mask IN _cp_find_mask_columns(columns, 'prediction_set')
    ]
}] AS locations
FROM __cp_described
WHERE _cp_raise_if_error(coalesce(
    CASE
        WHEN settings.weight IS NOT NULL OR (SELECT count(cp_drift) = 0 FROM query_table(stored)) THEN
            'cp_detect_drift needs a calibration in format 2 and without weight, which expects a shift. Calibrate again.'
            ' [no_drift_reference]'
        WHEN len(groups) > len(settings.group_by) THEN concat(
            'The calibration has the groups [', _cp_quote_list(settings.group_by), '], but group_by names ', groups::VARCHAR,
            '. Pass the same group_by as at calibration. [group_by_mismatch]')
        WHEN "time" IS NULL AND settings."time" IS NOT NULL THEN concat(
            'The calibration is dated. Name the rows'' time column, as in "time" := ''', settings."time", '''. [time_required]')
        WHEN missing_name IS NOT NULL THEN _cp_format_missing_column_error('model-output', missing_name, names)
    END,
    _cp_find_stored_unit_error(settings.unit, unit), _cp_find_key_column_error(columns, groups, "time", NULL, unit)
));

-- The rows of `keyed` with __cp_value, the output that the calibration's cp_drift describes, and the __cp_size of their
-- prediction. Each branch is joined to the plan or to no row, for which DuckDB skips the scan.
CREATE OR REPLACE MACRO _cp_select_drift_values(keyed, plan, keys) AS TABLE
WITH __cp_classifier_plan AS (
    FROM query_table(plan) WHERE settings.task <> 'intervals'
), __cp_regressor_plan AS (
    FROM query_table(plan) WHERE settings.task = 'intervals'
), __cp_classifier_rows AS (
    FROM _cp_add_stored_probabilities(keyed, '__cp_classifier_plan')
), __cp_regressor_rows AS (
    FROM _cp_add_stored_regression_outputs(keyed, '__cp_regressor_plan')
)
SELECT COLUMNS(keys),
    CASE WHEN list_count(__cp_p) = __cp_class_count AND isfinite(list_sum(__cp_p)) THEN
        invoke(lambda _max: _cp_clip_probability(_max), list_max(__cp_p))
    END AS __cp_value,
    CASE
        WHEN __cp_location.set_column.index IS NOT NULL THEN __cp_set_sizes[__cp_location.set_column.index]
        ELSE list_sum([(__cp_mask[_index] = '1')::INTEGER FOR _is_used, _index IN __cp_location.mask_flags IF _is_used])
    END AS __cp_size
FROM (SELECT *, [unpack(len(COLUMNS('^__cp_set_')))] AS __cp_set_sizes FROM _cp_normalize_sets('__cp_classifier_rows', 'prediction_set')),
    (SELECT locations[1] AS __cp_location, len(class_texts) AS __cp_class_count FROM __cp_classifier_plan)
UNION ALL
SELECT COLUMNS(keys), __cp_center, _cp_compute_width(__cp_lower, __cp_upper)
FROM _cp_add_bounds('__cp_regressor_rows', '__cp_regressor_plan', 'interval_lower', 'interval_upper');

-- For each group, period and segment: `n_rows`, the counts `below` the three cuts, the `reference` and the `design_effect`.
CREATE OR REPLACE MACRO _cp_count_drift(source, stored, plan, groups, "time", every, unit) AS TABLE
WITH __cp_dated_settings AS (
    FROM _cp_list_dated_settings(stored)
), __cp_history AS MATERIALIZED (
    FROM _cp_describe_history(source, stored, '__cp_dated_settings', plan, "time")
), __cp_dated_source AS (
    FROM _cp_add_instant(source, CASE WHEN "time" IS NOT NULL THEN '__cp_history' END, "time")
), __cp_with_placeholders AS NOT MATERIALIZED (
    FROM _cp_add_label('__cp_dated_source', '__cp_none')
), __cp_keyed AS NOT MATERIALIZED (
    FROM _cp_add_count_keys('__cp_with_placeholders', "time", every, unit)
), __cp_pairing AS (
    FROM _cp_pair_group_columns('__cp_with_placeholders', stored, _cp_add_placeholder_column(groups), groups)
), __cp_known AS (
    FROM _cp_list_known_groups(stored, '__cp_pairing')
), __cp_classes AS (
    SELECT generate_subscripts(class_texts, 1) AS class_index, unnest(class_texts) AS text FROM query_table(plan)
), __cp_references AS (
    SELECT segment_index, is_manual, arg_min(drift_reference, class_index) AS reference
    FROM _cp_read_strata(stored, '__cp_dated_settings', plan, '__cp_classes', '__cp_known')
    GROUP BY ALL
), __cp_values AS (
    SELECT _cp_reorder_fields(struct_pack(*COLUMNS(_cp_add_placeholder_column(groups))), _cp_add_placeholder_column(groups))
        AS group_key, [unpack(_cp_format_canonical_text(COLUMNS(_cp_add_placeholder_column(groups))))] AS __cp_texts,
        __cp_time, __cp_instant, __cp_unit, __cp_value, __cp_size
    FROM _cp_select_drift_values(
        '__cp_keyed', plan, _cp_add_placeholder_column(groups) || ['__cp_time', '__cp_instant', '__cp_unit']
    )
), __cp_unit_counts AS MATERIALIZED (
    SELECT group_key, __cp_time AS period, segment_index, any_value(texts) AS texts, any_value(group_index) AS group_index,
        count(*)::HUGEINT AS row_count, count(*) FILTER (isfinite(__cp_value) IS NOT true) AS invalid_count,
        count(*) FILTER (__cp_value < reference[1].cut)::HUGEINT AS below_p10,
        count(*) FILTER (__cp_value < reference[2].cut)::HUGEINT AS below_p50,
        count(*) FILTER (__cp_value < reference[3].cut)::HUGEINT AS below_p90, sum(__cp_size) AS size_sum
    FROM _cp_match_segments('__cp_values', '__cp_pairing', '__cp_known', CASE WHEN "time" IS NOT NULL THEN '__cp_history' END)
        LEFT JOIN __cp_references USING (segment_index)
    GROUP BY group_key, __cp_time, segment_index, __cp_unit
), __cp_validation AS (
    SELECT _cp_raise_if_error(coalesce(
        CASE WHEN "time" IS NOT NULL AND has_null_time THEN _cp_format_null_time_error("time") END,
        error_message,
        CASE WHEN invalid_count > 0 THEN format(
            'Column {} holds null, NaN or an infinite value in {:,} rows. Score those rows again or filter them out.'
            ' [invalid_drift_value]', _cp_quote_list(output_names), invalid_count)
        END
    ))
    FROM (SELECT bool_or(period IS NULL) AS has_null_time, sum(invalid_count)::BIGINT AS invalid_count FROM __cp_unit_counts),
        _cp_inspect_unseen_groups('__cp_unit_counts', '__cp_pairing', '__cp_known'), query_table(plan)
)
SELECT *, (SELECT count(*) FROM __cp_known) AS group_count
FROM (
    SELECT group_key, period, segment_index, sum(row_count)::BIGINT AS n_rows, sum(size_sum) AS size_sum,
        [sum(below_p10), sum(below_p50), sum(below_p90)]::BIGINT[] AS below, if(unit IS NULL, 1, _cp_bound_design_effect(
            greatest(
                _cp_aggregate_unit_effect(below_p10, row_count), _cp_aggregate_unit_effect(below_p50, row_count),
                _cp_aggregate_unit_effect(below_p90, row_count)
            ), sum(row_count), count(*), NULL
        )) AS design_effect
    FROM __cp_unit_counts
    WHERE (FROM __cp_validation)
    GROUP BY group_key, period, segment_index
) LEFT JOIN __cp_references USING (segment_index);

-- The log likelihood ratios of six alternatives to one cut's null, Beta(a, b). Fixed rates miss a shift that is far from
-- all of them, so two alternatives allow any rate: one for each period, and one since the calibration.
CREATE OR REPLACE MACRO _cp_compare_with_reference(below, others, earlier_below, earlier_others, a, b) AS invoke(
    lambda _below, _others, _earlier_below, _earlier_others, _a, _b: invoke(
        lambda _null: _cp_compare_with_null(_below, _others, _a / (_a + _b), [1 / 4, 1 / 1.5, 1.5, 4], _null) || [
            _cp_compute_beta_likelihood(_below, _others, 1, 1) - _null,
            _cp_compute_beta_likelihood(_below, _others, 1 + _earlier_below, 1 + _earlier_others) - _null
        ],
        _cp_compute_beta_likelihood(_below, _others, _a + _earlier_below, _b + _earlier_others)
    ),
    below, others, earlier_below, earlier_others, a, b
);

-- The rows of `counts`, numbered by `id`, with `p_value` and `since` where they have a reference.
CREATE OR REPLACE MACRO _cp_test_drift(counts) AS TABLE
WITH __cp_numbered AS MATERIALIZED (
    SELECT *, dense_rank() OVER (ORDER BY group_key ASC NULLS LAST) AS series,
        row_number() OVER (ORDER BY group_key ASC NULLS LAST, period ASC NULLS LAST, segment_index ASC NULLS LAST) AS id
    FROM query_table(counts)
), __cp_accumulated AS (
    SELECT *, first_value(design_effect) OVER elapsed AS first_effect,
        max(CASE WHEN is_manual THEN segment_index END) OVER (PARTITION BY series ORDER BY id ASC NULLS LAST) AS restart_index,
        coalesce(sum(n_rows / design_effect) OVER earlier, 0) AS earlier_rows, [
            coalesce(sum(below[1] / design_effect) OVER earlier, 0), coalesce(sum(below[2] / design_effect) OVER earlier, 0),
            coalesce(sum(below[3] / design_effect) OVER earlier, 0)
        ] AS earlier_below
    FROM __cp_numbered
    WHERE reference IS NOT NULL
    WINDOW elapsed AS (PARTITION BY series, segment_index ORDER BY id ASC NULLS LAST),
        earlier AS (elapsed ROWS BETWEEN UNBOUNDED PRECEDING AND 1 PRECEDING)
), __cp_log_ratios AS (
    SELECT id, series, restart_index, period, [flatten([
        _cp_compare_with_reference(
            below[_index] / design_effect, (n_rows - below[_index]) / design_effect, earlier_below[_index],
            earlier_rows - earlier_below[_index], least(_cut.n_below + 1, _cut.n_rows) / first_effect,
            (_cut.n_rows + 1 - least(_cut.n_below + 1, _cut.n_rows)) / first_effect
        ) FOR _cut, _index IN reference
    ])] AS log_ratios
    FROM __cp_accumulated
)
FROM __cp_numbered LEFT JOIN _cp_compute_evidence('__cp_log_ratios') USING (id);

-- A struct with the field `name` if `prototype`, a struct of the table's columns, has one that starts with `prefix`.
CREATE OR REPLACE MACRO _cp_make_size_field(prototype, prefix, name, value) AS _cp_make_named_struct(
    if(regexp_matches(typeof(prototype), '(\(|, )"?' || prefix || '[ _"]', 'i'), name, '__cp_' || name), value
);

CREATE OR REPLACE MACRO cp_detect_drift(
    source, calibration, group_by := NULL, "time" := NULL, every := NULL, unit := NULL, alpha := NULL, false_alarm := 0.01,
    block := false
) AS TABLE
WITH __cp_source AS NOT MATERIALIZED (
    FROM query_table(source)
), __cp_calibration AS NOT MATERIALIZED (
    FROM query_table(calibration)
), __cp_stored AS (
    FROM _cp_read_stored_rows('__cp_calibration', group_by)
    WHERE _cp_raise_if_error(CASE WHEN "grouping" IS NOT NULL THEN
        'cp_detect_drift does not take a calibration with grouping_sets. Calibrate one grouping with group_by, or use '
        'detect_drift in Python. [option_with_grouping_sets]'
    END)
), __cp_plan AS MATERIALIZED (
    FROM _cp_plan_drift('__cp_source', '__cp_calibration', '__cp_stored', _cp_to_text_list(group_by), "time", unit, alpha)
), __cp_counts AS (
    FROM _cp_count_drift('__cp_source', '__cp_stored', '__cp_plan', _cp_to_text_list(group_by), "time", every, unit)
), __cp_evaluated AS (
    SELECT *, coalesce(p_value <= _cp_parse_number(false_alarm) / group_count * (1 + 1e-9), false) AS has_drift,
        CASE WHEN reference IS NOT NULL THEN n_rows END AS compared_count, size_sum / n_rows AS mean_size
    FROM _cp_test_drift('__cp_counts'), (SELECT settings.task FROM __cp_plan) LEFT JOIN (
        SELECT struct_pack(*COLUMNS(*)) AS prototype, struct_pack(*COLUMNS([coalesce("time"::VARCHAR, '__cp_no_time')]))
            AS time_prototype
        FROM (SELECT *, NULL::DATE AS __cp_no_time FROM __cp_source) LIMIT 0
    ) ON true
), __cp_with_status AS (
    SELECT NULL::VARCHAR AS scope, NULL::DOUBLE AS nominal_alpha, id AS for_class,
        struct_concat(group_key, cast_to_type(row(period), time_prototype)) AS key, struct_concat(
        {
            n_rows: n_rows, fraction_below_p10: below[1] / compared_count, fraction_below_p50: below[2] / compared_count,
            fraction_below_p90: below[3] / compared_count
        },
        _cp_make_size_field(prototype, 'prediction_set', 'mean_size', CASE WHEN task = 'sets' THEN mean_size END),
        _cp_make_size_field(prototype, 'interval_lower', 'mean_width', CASE WHEN task = 'intervals' THEN mean_size END),
        {
            p_value: p_value,
            status: CASE WHEN has_drift THEN 'drift' WHEN reference IS NOT NULL THEN 'stable' ELSE 'too_few_rows' END,
            since: CASE WHEN has_drift THEN since END,
            blocks: block::BOOLEAN AND id = max(id) OVER (PARTITION BY series) AND (has_drift OR count(reference) OVER () = 0)
        }
    ) AS __cp_report
    FROM __cp_evaluated
)
FROM _cp_format_report(_cp_get_validated_value(
    coalesce(
        _cp_find_choice_error('block', block, ['true', 'false']), _cp_find_fraction_error('false_alarm', false_alarm),
        _cp_find_split_error(_cp_to_text_list(group_by), "time", every, unit, alpha, _cp_list_drift_columns())
    ),
    '__cp_with_status'
));

COMMENT ON MACRO TABLE cp_detect_drift IS
'Whether the top probability, or the prediction, is distributed as at calibration: a row for each calibration group and period of time, with the status stable, drift or too_few_rows. It reads no labels. With block := true, drift in the latest period of a group blocks the run.';
