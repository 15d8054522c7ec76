-- Whether sets can have come from the calibration that they are checked against.

-- The `sampled` rows once for each alpha (`location`), with the set's `members` as the calibration's class texts.
CREATE OR REPLACE MACRO _cp_extract_sampled_sets(sampled, plan, calibration_groups) AS TABLE
SELECT sample_index, location, __cp_texts, __cp_instant, __cp_weight, __cp_p, CASE
    WHEN location.list_index IS NOT NULL THEN member_lists[location.list_index]
    ELSE [_class FOR _class, _class_index IN class_texts IF __cp_mask[location.flags[_class_index]] = '1']
END AS listed, CASE
    WHEN class_type = 'BOOLEAN' AND contains(lists[location.list_index].type, 'INT')
        THEN [CASE _member WHEN '1' THEN 'true' WHEN '0' THEN 'false' ELSE _member END FOR _member IN listed]
    WHEN contains(class_type, 'INT') AND lists[location.list_index].type = 'BOOLEAN[]'
        THEN listed::BOOLEAN[]::INTEGER[]::VARCHAR[]
    ELSE listed
END AS members
FROM (
    SELECT [unpack(list_transform(COLUMNS('^__cp_set_'), lambda _member: _cp_format_canonical_text(_member)))] AS member_lists,
        [unpack(_cp_format_canonical_text(COLUMNS(_cp_add_placeholder_column(calibration_groups))))] AS __cp_texts, __cp_mask,
        __cp_row_index AS sample_index, __cp_instant, __cp_weight, __cp_p
    FROM query_table(sampled)
), (SELECT class_texts, class_type, lists, unnest(locations) AS location FROM query_table(plan));

CREATE OR REPLACE MACRO _cp_validate_distinct_members(sample) AS TABLE
SELECT _cp_raise_if_error(arg_min(concat(
    'Column ''', location.name, ''' holds [', _cp_quote_list(listed), '], which repeats a value, as a mask of flags ',
    'would. Give each set as a list of distinct labels. [repeated_set_member]'
), (location.nominal_alpha, sample_index)))
FROM query_table(sample)
WHERE list_unique(listed) + _cp_has_null(listed)::INTEGER < len(listed);

-- One row with a `mismatch_message`, which may be NULL. A set is a mismatch when no
-- option of cp_sets explains it: it lacks a label that threshold - slack keeps at u = 1, or has one beyond the
-- top label that threshold + slack drops at u = 0. The slack allows for a cast to another float type.
CREATE OR REPLACE MACRO _cp_compare_sets(sample, plan, classes, column_pairing, known, strata, history) AS TABLE
WITH __cp_inputs AS MATERIALIZED (
    SELECT sample_index, location.name, location.nominal_alpha, members, __cp_weight, _cp_clip_probabilities(__cp_p) AS p, segment_index
    FROM _cp_match_segments(sample, column_pairing, known, history)
    WHERE members IS NOT NULL
), __cp_given AS (
    SELECT sample_index, nominal_alpha, list(class_index) AS class_indices,
        list(DISTINCT member ORDER BY member ASC NULLS LAST) FILTER (class_index IS NULL) AS unknown_members
    FROM (SELECT sample_index, nominal_alpha, unnest(members) AS member FROM __cp_inputs)
        LEFT JOIN query_table(classes) ON text = member
    GROUP BY ALL
), __cp_valid AS MATERIALIZED (
    SELECT __cp_inputs.*
    FROM __cp_inputs, (SELECT settings.weight IS NOT NULL AS is_weighted, len(class_texts) AS class_count,
        _cp_allows_partial_sums(settings, names, types) AS allows_partial_sums
        FROM query_table(plan))
    WHERE (_cp_is_valid_weight(__cp_weight) OR NOT is_weighted) AND list_count(p) = class_count AND list_min(p) >= 0 AND list_max(p) <= 1
        AND (_cp_is_sum_accepted(p, list_sum(p), class_count) OR allows_partial_sums AND list_sum(p) < 1)
), __cp_usable AS MATERIALIZED (
    SELECT sample_index, nominal_alpha, penalty, k_reg, p, coalesce(class_indices, []) AS given, row_thresholds
    FROM __cp_valid JOIN _cp_get_sampled_thresholds('__cp_valid', strata) USING (sample_index, nominal_alpha)
        LEFT JOIN __cp_given USING (sample_index, nominal_alpha)
    WHERE row_thresholds IS NOT NULL
), __cp_drawn AS (
    -- The columns that _cp_add_members takes.
    SELECT * EXCLUDE (p, row_thresholds), p AS __cp_p, penalty AS __cp_penalty, k_reg AS __cp_k_reg,
        _cp_get_initial_cutoff(__cp_method, nominal_alpha, len(p)) AS __cp_cutoff_probability,
        _cp_filter_above(p, __cp_cutoff_probability) AS __cp_candidates,
        [greatest(_row_threshold, -1e300) + if(__cp_u = 0, __cp_slack, -__cp_slack) FOR _row_threshold IN row_thresholds] AS __cp_row_thresholds
    FROM __cp_usable, (
        SELECT unnest([0, 1]::DOUBLE[]) AS __cp_u,
            (FROM _cp_get_rounding_slack(strata)) AS __cp_slack,
            settings.method AS __cp_method, settings.ties AS __cp_ties,
            _cp_is_ranked(settings.method) AS __cp_is_ranked, _cp_needs_refinement(settings) AS __cp_needs_refinement,
            range(1, len(class_texts) + 1) AS __cp_class_indices, __cp_class_indices AS __cp_positions
        FROM query_table(plan)
    )
), __cp_mismatch_counts AS (
    SELECT nominal_alpha, count(DISTINCT sample_index) AS mismatch_count
    FROM _cp_add_members('__cp_drawn', false, false, false)
    WHERE __cp_u > 0 AND NOT list_has_all(given, __cp_members[1]) OR __cp_u < 1 AND invoke(
        lambda _max_probability: NOT list_has_all(__cp_members[1],
            [_class_index FOR _class_index IN given IF __cp_p[_class_index] < _max_probability]),
        list_max(__cp_p)
    )
    GROUP BY nominal_alpha
)
SELECT coalesce(arg_min(CASE WHEN unknown_members IS NOT NULL THEN concat(
    'The sets in ''', name, ''' hold ', _cp_quote_list(unknown_members), ', which is not among the calibration''s classes ',
    _cp_quote_list(class_texts), '. They come from another model: calibrate again, and predict the sets again. [unknown_label_in_sets]'
) END, nominal_alpha), arg_min(_cp_find_sample_mismatch(name, mismatch_count, n_rows, nominal_alpha), nominal_alpha))
    AS mismatch_message
FROM (SELECT DISTINCT name, nominal_alpha FROM __cp_inputs)
    LEFT JOIN (SELECT nominal_alpha, count(DISTINCT sample_index) AS n_rows FROM __cp_valid GROUP BY ALL) USING (nominal_alpha)
    LEFT JOIN (SELECT nominal_alpha, arg_min(unknown_members, sample_index) AS unknown_members
        FROM __cp_given GROUP BY ALL) USING (nominal_alpha)
    LEFT JOIN __cp_mismatch_counts USING (nominal_alpha), (SELECT class_texts FROM query_table(plan));
