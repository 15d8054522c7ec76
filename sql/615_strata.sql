-- The calibration's strata, their coverage distributions, and their match to the counts.

-- The `texts` of a row's groups, with NULL for the columns that the calibration is not grouped by.
CREATE OR REPLACE MACRO _cp_select_calibration_texts(texts, column_pairs) AS
    [CASE WHEN column_pairs.stored_indices[_item_index] IS NOT NULL THEN _text END FOR _text, _item_index IN texts];

-- The largest weight that has at most `max_units`. The inverse of the conversion is within a few ulps of it.
CREATE OR REPLACE MACRO _cp_get_max_weight(max_units, weight_max) AS invoke(
    lambda _estimate: list_max(list_filter(
        [_estimate + _estimate * _step * 2e0 ** -53 FOR _step IN range(-8, 9)],
        lambda _weight: _cp_to_weight_units(_weight, weight_max) <= max_units
    )),
    (max_units + 0.5e0) / 4294967296 * weight_max
);

-- One row: the `weight_index` of the calibration's weight column in the table, which is NULL if that is
-- absent or not numeric, and the `cutoffs`: the weights above which some stratum's threshold is +inf.
CREATE OR REPLACE MACRO _cp_get_weight_cutoffs(strata, plan) AS TABLE
SELECT CASE WHEN _cp_is_numeric_type(types[column_index]) THEN column_index END AS weight_index, cutoffs
FROM (
    SELECT types, list_position(_cp_lowercase_names(names), lower(settings.weight)) AS column_index FROM query_table(plan)
), (
    SELECT list_sort(list_distinct(list(weight_cutoff)), 'ASC', 'NULLS LAST') AS cutoffs FROM query_table(strata)
);

-- The true coverage of a stratum is Beta, with a `mean` and a variance of `variance_factor` times that of one row.
-- A NULL mean stands for the target, and a NULL variance_factor for 0.
CREATE OR REPLACE MACRO _cp_get_coverage_distribution(rank, size, design_effect) AS
    {mean: rank / (size + design_effect), variance_factor: 1 / (size / design_effect + 2)};

-- The calibration's rows, by `segment_index` (a group at one `instant`), `class_index` (0 where pooled) and
-- `nominal_alpha`. Rows of a segment with the same `stratum_id` share their calibration data. Units can span strata, so
-- in `joint_distribution`, which is for mixtures, no design effect is below that of the entire calibration.
CREATE OR REPLACE MACRO _cp_read_strata(stored, dated_settings, plan, classes, known) AS TABLE
SELECT group_index, instant, dense_rank() OVER (ORDER BY instant ASC NULLS LAST, group_index ASC NULLS LAST) AS segment_index,
    if(mode = 'none', 0, class_index) AS class_index, level.alpha AS nominal_alpha, n_cal, threshold, cp_steps AS steps, weighted,
    weight_max, CASE WHEN weighted THEN _cp_get_max_weight(cp_steps[-1].max_units, weight_max) END AS weight_cutoff,
    penalty, k_reg, "precision", is_manual, cp_drift AS drift_reference, if(mode = 'clustered', cp_cluster, class_index) AS stratum_id,
    CASE WHEN has_unit THEN cp_design_effect END AS stored_effect,
    _cp_get_coverage_distribution(rank, size, coalesce(cp_design_effect, 1)) AS distribution,
    _cp_get_coverage_distribution(rank, size, greatest(cp_design_effect, design_effect, 1)) AS joint_distribution
FROM (
    SELECT *, CASE
        WHEN weighted THEN cp_n_effective / 1.25::DOUBLE
        -- With delta, a risk is bounded for this calibration, not only in the mean over calibrations.
        WHEN cp_rank <= n_cal AND (task <> 'decisions' OR delta IS NULL) THEN n_cal
    END AS size, CASE WHEN NOT weighted AND has_single_label IS NOT false THEN cp_rank END AS rank
    FROM query_table(stored) AS stratum
        JOIN query_table(dated_settings) AS dated
            ON dated.alpha = stratum.alpha AND dated.valid_from IS NOT DISTINCT FROM stratum.valid_from
                AND dated."grouping" IS NOT DISTINCT FROM stratum."grouping"
        JOIN query_table(known) USING (__cp_key)
        LEFT JOIN query_table(classes) ON text = _cp_format_canonical_text(for_class)
        JOIN (
            SELECT mode, settings.weight IS NOT NULL AS weighted, settings.unit IS NOT NULL AS has_unit, settings.task,
                NOT settings.multi_label AS has_single_label, unnest(levels) AS level
            FROM query_table(plan)
        ) ON level.alpha = stratum.alpha
);

-- The coverage between the thresholds of two tails, from the list of their `distributions`.
CREATE OR REPLACE MACRO _cp_merge_tail_distributions(distributions) AS invoke(
    lambda _variance_factor: {
        mean: CASE WHEN distributions[1].mean + distributions[-1].mean IS NOT NULL
            THEN greatest(list_sum([_tail.mean FOR _tail IN distributions]) - len(distributions) + 1,
                CASE WHEN len(distributions) > 1 THEN distributions[1].variance_factor END)
        END,
        variance_factor: _variance_factor
    },
    list_max([_tail.variance_factor FOR _tail IN distributions])
);

-- One stratum for each segment of intervals. The signed method stores one for each tail.
CREATE OR REPLACE MACRO _cp_merge_tails(strata) AS TABLE
SELECT segment_index, nominal_alpha, instant, weighted, is_manual, 0 AS class_index, 0 AS stratum_id,
    arg_min_null(COLUMNS(['threshold', 'weight_cutoff', 'stored_effect']), strata.class_index),
    _cp_merge_tail_distributions(list(distribution ORDER BY strata.class_index ASC NULLS LAST)) AS distribution,
    _cp_merge_tail_distributions(list(joint_distribution ORDER BY strata.class_index ASC NULLS LAST)) AS joint_distribution
FROM query_table(strata) AS strata
GROUP BY segment_index, nominal_alpha, instant, weighted, is_manual;

-- The rows of `source`, which has __cp_texts and __cp_instant, with the `texts` of their calibration groups, their
-- `group_index` and their `segment_index`: the group's latest segment at or before the instant. Both may be NULL.
CREATE OR REPLACE MACRO _cp_match_segments(source, column_pairing, known, history) AS TABLE
WITH __cp_with_group AS (
    SELECT matched_rows.*, group_index
    FROM (
        SELECT * EXCLUDE (__cp_texts, column_pairs), _cp_select_calibration_texts(__cp_texts, column_pairs) AS texts
        FROM query_table(source), query_table(column_pairing)
    ) AS matched_rows LEFT JOIN query_table(known) USING (texts)
), __cp_undated_segments AS (
    SELECT *, group_index AS segment_index FROM __cp_with_group
), __cp_dated_segments AS (
    SELECT matched_rows.*, CASE WHEN __cp_instant > 0 THEN
        __cp_latest_segments[(group_index - 1) * len(__cp_instants) + __cp_instant]
    END AS segment_index
    FROM __cp_with_group AS matched_rows, query_table(history)
)
FROM query_table(if(history IS NULL, '__cp_undated_segments', '__cp_dated_segments'));

-- One row with an `error_message` if an unseen group is a near match or has no exact conversion.
CREATE OR REPLACE MACRO _cp_inspect_unseen_groups(matched, column_pairing, known) AS TABLE
SELECT min(_cp_find_unseen_group_error(unseen.texts, near_match.texts, column_pairs, 'all')) AS error_message
FROM (SELECT DISTINCT texts FROM query_table(matched) WHERE group_index IS NULL) AS unseen
    LEFT JOIN query_table(known) AS near_match
        ON [_cp_normalize_text(_text) FOR _text IN unseen.texts] = [_cp_normalize_text(_text) FOR _text IN near_match.texts],
    query_table(column_pairing);

-- One row, or an error if an unseen group or unknown label is a near match or has no exact conversion.
CREATE OR REPLACE MACRO _cp_validate_unknown_values(matched, plan, classes, column_pairing, known) AS TABLE
WITH __cp_unknown_labels AS (
    SELECT min(CASE
        WHEN _cp_get_type_kind(label_type) <> 'text' THEN NULL
        WHEN text IS NOT NULL THEN _cp_find_near_match_error(label_name, unknown_label, [text])
        WHEN _cp_convert_canonical_text(unknown_label, 'text', class_kind) IS NULL
            THEN _cp_format_type_error('Label column ''' || label_name || '''', unknown_label, label_type, class_type)
    END) AS error_message
    FROM (SELECT DISTINCT class::VARCHAR AS unknown_label FROM query_table(matched) WHERE class IS NOT NULL
        AND class_index IS NULL)
        LEFT JOIN query_table(classes) ON _cp_normalize_text(unknown_label) = _cp_normalize_text(text),
        (SELECT label_name, label_type, class_type, _cp_get_type_kind(class_type) AS class_kind FROM query_table(plan))
)
SELECT true AS is_valid FROM _cp_inspect_unseen_groups(matched, column_pairing, known) AS unseen, __cp_unknown_labels AS unknown_values
WHERE _cp_raise_if_error(coalesce(unknown_values.error_message, unseen.error_message));

-- A type that also holds the calibration's values, if its `fields` have this `field` in another type.
CREATE OR REPLACE MACRO _cp_get_common_type(type, field, fields) AS if(
    contains(fields, field[:-length(type) - 1]) AND NOT contains(fields, field),
    regexp_replace(regexp_replace(type, '(?s)^ENUM.*', 'VARCHAR'), '^U?(TINYINT|SMALLINT|INTEGER)$', 'BIGINT'),
    type
);

CREATE OR REPLACE MACRO _cp_cast_to_common_type(value, key) AS _cp_cast_to_type_name(
    value, _cp_get_common_type(_cp_get_type(value), lower(typeof(struct_pack(value))[8:-2]), lower(typeof(key)))
);

-- The calibrated groups and classes that `matched` lacks, among those that the report is split by: the
-- groups as JSON in `formatted`, and the `class`.
CREATE OR REPLACE MACRO _cp_list_absent_groups(matched, plan, classes, column_pairing, known, strata, groups) AS TABLE
WITH __cp_report_split AS (
    SELECT by_class, mode, levels[1].alpha AS min_alpha, len(levels) AS level_count, len(class_texts) AS class_count,
        _cp_lowercase_names(groups) AS reported_names, column_pairs.names AS source_names,
        [_item_index FOR _name, _item_index IN source_names IF list_contains(reported_names, lower(_name))] AS reported_indices
    FROM query_table(plan), query_table(column_pairing)
), __cp_expected_groups AS (
    SELECT DISTINCT list_select(texts, reported_indices) AS texts,
        if(by_class AND mode <> 'none', class_index, 0) AS class_index
    FROM query_table(known) JOIN query_table(strata) USING (group_index), __cp_report_split
    WHERE nominal_alpha = min_alpha AND (n_cal > 0 OR NOT by_class OR mode = 'none')
), __cp_expected AS (
    SELECT texts, unnest(CASE
        WHEN NOT by_class OR mode <> 'none' THEN [class_index]
        WHEN _cp_raise_if_error(_cp_find_size_error(NULL, 0, 0, group_count * class_count * level_count))
            THEN range(1, class_count + 1)
    END) AS class_index
    FROM __cp_expected_groups, __cp_report_split, (SELECT count(*) AS group_count FROM __cp_expected_groups)
)
SELECT to_json(map(list_select(source_names, reported_indices), texts)) AS formatted, value AS class
FROM __cp_expected
    ANTI JOIN (
        SELECT list_select(texts, reported_indices) AS texts, if(by_class, class_index, 0) AS class_index
            FROM query_table(matched), __cp_report_split
    ) USING (texts, class_index)
    LEFT JOIN query_table(classes) USING (class_index), __cp_report_split
WHERE class_index = 0 OR value IS NOT NULL;
