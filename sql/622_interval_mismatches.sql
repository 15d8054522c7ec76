-- Whether intervals can have come from the calibration that they are checked against.

-- Bounds that were saved as FLOAT or with a few decimals differ by up to 0.2% of the `width`.
CREATE OR REPLACE MACRO _cp_is_bound_close(actual, expected, width) AS actual = expected OR isfinite(actual - expected)
    AND abs(actual - expected) <= greatest(1e-6 * abs(actual), 1e-6 * abs(expected), if(isfinite(width), 0.002 * abs(width), 0));

-- One row with a `mismatch_message`, which may be NULL. `sampled` has the columns of _cp_add_stored_regression_outputs.
CREATE OR REPLACE MACRO _cp_compare_intervals(
    sampled, plan, lower, upper, calibration_groups, column_pairing, known, strata, history
) AS TABLE
WITH __cp_sampled_bounds AS (
    SELECT __cp_row_index AS sample_index, __cp_location.nominal_alpha, __cp_location.lower_bound.name, __cp_lower, __cp_upper,
        __cp_lower_anchor, __cp_upper_anchor, __cp_scale, __cp_weight, __cp_instant,
        [unpack(_cp_format_canonical_text(COLUMNS(_cp_add_placeholder_column(calibration_groups))))] AS __cp_texts
    FROM _cp_add_bounds(sampled, plan, lower, upper)
    WHERE __cp_has_valid_outputs
), __cp_inputs AS MATERIALIZED (
    FROM _cp_match_segments('__cp_sampled_bounds', column_pairing, known, history)
), __cp_lower_strata AS (
    FROM query_table(strata) WHERE class_index <> 2
), __cp_upper_strata AS (
    FROM query_table(strata) WHERE class_index <> 1
), __cp_expected_bounds AS (
    SELECT DISTINCT sample_index, name, nominal_alpha, __cp_lower, __cp_upper,
        _cp_compute_interval_bound('lower', side, __cp_lower_anchor, lower_tail.row_thresholds[1], __cp_scale, lower_limit)
            AS expected_lower,
        _cp_compute_interval_bound('upper', side, __cp_upper_anchor, upper_tail.row_thresholds[1], __cp_scale, upper_limit)
            AS expected_upper
    FROM __cp_inputs
        JOIN _cp_get_sampled_thresholds('__cp_inputs', '__cp_lower_strata') AS lower_tail USING (sample_index, nominal_alpha)
        JOIN _cp_get_sampled_thresholds('__cp_inputs', '__cp_upper_strata') AS upper_tail USING (sample_index, nominal_alpha),
        (SELECT settings.side, lower_limit, upper_limit FROM query_table(plan))
    WHERE lower_tail.row_thresholds IS NOT NULL
)
SELECT arg_min(_cp_find_sample_mismatch(name, mismatch_count, row_count, nominal_alpha), nominal_alpha) AS mismatch_message
FROM (
    SELECT name, nominal_alpha, count(*) AS row_count, count(*) FILTER (NOT (
        _cp_is_bound_close(__cp_lower, expected_lower, expected_upper - expected_lower)
        AND _cp_is_bound_close(__cp_upper, expected_upper, expected_upper - expected_lower)
    )) AS mismatch_count
    FROM __cp_expected_bounds
    GROUP BY name, nominal_alpha
);
