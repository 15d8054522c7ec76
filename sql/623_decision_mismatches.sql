-- Whether decisions can have come from the calibration that they are checked against.

-- One row with a `mismatch_message`, which may be NULL. `sampled` has the columns of _cp_add_stored_probabilities.
-- The slack allows for a cast to another float type.
CREATE OR REPLACE MACRO _cp_compare_decisions(
    sampled, counts, plan, calibration_groups, column_pairing, known, strata, history
) AS TABLE
WITH __cp_clipped AS (
    SELECT * REPLACE (_cp_clip_probabilities(__cp_p) AS __cp_p) FROM query_table(sampled)
), __cp_sampled_decisions AS (
    SELECT __cp_row_index AS sample_index, __cp_location.nominal_alpha, __cp_location.name, __cp_p, __cp_weight, __cp_instant,
        list_sort(__cp_decision, 'ASC', 'NULLS LAST') AS actual, __cp_is_multi_label, __cp_positive_index,
        [unpack(_cp_format_canonical_text(COLUMNS(_cp_add_placeholder_column(calibration_groups))))] AS __cp_texts
    FROM _cp_add_encoded_decisions('__cp_clipped', plan),
        (SELECT _cp_allows_partial_sums(settings, names, types) AS __cp_allows_partial_sums FROM query_table(plan))
    WHERE list_count(__cp_p) = len(__cp_label_classes.texts) AND list_min(__cp_p) >= 0 AND list_max(__cp_p) <= 1
        AND (
            __cp_is_multi_label OR _cp_is_sum_accepted(__cp_p, list_sum(__cp_p), len(__cp_p))
            OR list_sum(__cp_p) < 1 AND __cp_allows_partial_sums
        )
), __cp_inputs AS MATERIALIZED (
    FROM _cp_match_segments('__cp_sampled_decisions', column_pairing, known, history)
), __cp_mismatch_counts AS (
    SELECT name, nominal_alpha, count(*) AS row_count, count_if(list_position([
        if(
            __cp_is_multi_label, _cp_decide_labels(__cp_p, _threshold, range(1, len(__cp_p) + 1)),
            nullif([_cp_decide_class_index(__cp_p, _threshold, __cp_positive_index)], [NULL])
        ) FOR _threshold IN [coalesce(row_thresholds[1], 'infinity') + _sign * slack FOR _sign IN [-1, 0, 1]]
    ], actual) IS NULL) AS mismatch_count
    FROM __cp_inputs LEFT JOIN _cp_get_sampled_thresholds('__cp_inputs', strata) USING (sample_index, nominal_alpha),
        _cp_get_rounding_slack(strata)
    GROUP BY name, nominal_alpha
)
SELECT coalesce(
    'A decision is ''' || (
        SELECT max(list_max([_outcome.__cp_max_unknown_decision FOR _outcome IN __cp_outcomes])) FROM query_table(counts)
    ) || ''', which is not among the calibration''s classes ' || (SELECT _cp_quote_list(class_texts) FROM query_table(plan))
        || '. Write an undecided row as null, or predict the decisions again. [unknown_decision]',
    arg_min(_cp_find_sample_mismatch(name, mismatch_count, row_count, nominal_alpha), nominal_alpha)
) AS mismatch_message
FROM __cp_mismatch_counts;
