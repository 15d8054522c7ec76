-- Detection of predictions that do not match the calibration, and of reused calibration rows: the parts that all tasks share.

-- Up to 1,000 rows of `source`, an aperiodic sample of the entire table, with their __cp_row_index.
-- Row i has the key frac(i * golden ratio), and the smallest keys are selected. They are all below 2,000 / i,
-- so the other rows are dropped before the sort.
CREATE OR REPLACE MACRO _cp_sample_rows(source) AS TABLE
FROM (
    SELECT *, __cp_row_index * 0.6180339887498949e0 - floor(__cp_row_index * 0.6180339887498949e0) AS __cp_sample_key
    FROM (SELECT *, row_number() OVER () - 1 AS __cp_row_index FROM query_table(source))
)
WHERE __cp_sample_key * __cp_row_index < 2000
ORDER BY __cp_sample_key ASC NULLS LAST, __cp_row_index ASC NULLS LAST
LIMIT 1000;

CREATE OR REPLACE MACRO _cp_is_valid_weight(weight) AS coalesce(isfinite(weight) AND weight >= 0, false);

-- The `row_thresholds` of the sampled rows of calibrated segments, by class where these differ, with the segment's
-- `penalty` and `k_reg`.
CREATE OR REPLACE MACRO _cp_get_sampled_thresholds(inputs, strata) AS TABLE
WITH __cp_segment_thresholds AS (
    SELECT unnest(sample_indices) AS sample_index, nominal_alpha, penalty, k_reg, unnest(invoke(
        lambda _max_units, _strides: [
            CASE
                WHEN steps IS NULL THEN thresholds
                WHEN _cp_is_valid_weight(_weight) THEN [coalesce(steps[_cp_search_last_below(
                    _max_units, _cp_to_weight_units(_weight, weight_max), 0, len(_max_units), _strides
                ) + 1].threshold, 'infinity')]
            END FOR _weight IN weights
        ],
        [_step.max_units FOR _step IN steps], _cp_get_search_strides(len(steps))
    )) AS row_thresholds
    FROM (
        SELECT segment_index, nominal_alpha, list(sample_index ORDER BY sample_index ASC NULLS LAST) AS sample_indices,
            list(__cp_weight ORDER BY sample_index ASC NULLS LAST) AS weights
        FROM query_table(inputs) GROUP BY ALL
    ) JOIN (
        SELECT segment_index, nominal_alpha, penalty, k_reg, weight_max,
            list(threshold ORDER BY class_index ASC NULLS LAST) AS thresholds, any_value(steps) AS steps
        FROM query_table(strata) SEMI JOIN query_table(inputs) USING (segment_index) GROUP BY ALL
    ) USING (segment_index, nominal_alpha)
)
-- With overlapping groups, a row has a segment in each grouping, and takes the largest thresholds.
SELECT sample_index, nominal_alpha, any_value(penalty) AS penalty, any_value(k_reg) AS k_reg, list_reduce(
    list(row_thresholds), lambda _left, _right: [greatest(_threshold, _right[_index]) FOR _threshold, _index IN _left]
) AS row_thresholds
FROM __cp_segment_thresholds ANTI JOIN (FROM query_table(inputs) WHERE segment_index IS NULL) USING (sample_index)
WHERE row_thresholds IS NOT NULL
GROUP BY sample_index, nominal_alpha;

-- One row with the `slack` that allows for a cast of the probabilities to another float type.
CREATE OR REPLACE MACRO _cp_get_rounding_slack(strata) AS TABLE
SELECT 2e0 ** if(bool_or("precision" = 'float16'), -9, -22) AS slack FROM query_table(strata);

-- Inputs that were rounded after the predictions were made change a few of them, so 0.5% may mismatch.
CREATE OR REPLACE MACRO _cp_find_sample_mismatch(name, mismatch_count, row_count, alpha) AS CASE
    WHEN mismatch_count > 0.005 * row_count THEN concat(
        'In ', mismatch_count, ' of ', row_count, ' sampled rows, the prediction in ''', name, ''' is not what this ',
        'calibration gives at alpha := ', alpha, '. It may come from another alpha or calibration: predict again, stack dated ',
        'calibrations into a history, or pass label and alpha instead of the calibration. [sets_of_another_calibration]')
END;

-- One row: how many labelled rows of `inputs` are `comparable` with the stored `fingerprints` of their instant, and how
-- many of those are `matched`.
CREATE OR REPLACE MACRO _cp_count_fingerprint_matches(inputs, classes, fingerprints, task) AS TABLE
WITH __cp_sets_fingerprints AS (
    SELECT __cp_instant AS instant, _cp_compute_fingerprint(_cp_clip_probability(__cp_p[__cp_label_class.class_index])) AS fingerprint
    FROM query_table(inputs) JOIN query_table(classes) AS __cp_label_class ON __cp_label_class.value = __cp_label
), __cp_intervals_fingerprints AS (
    SELECT __cp_instant AS instant, _cp_compute_fingerprint(_cp_cast_number(__cp_label) - __cp_center) AS fingerprint
    FROM query_table(inputs)
), __cp_decisions_fingerprints AS (
    SELECT __cp_instant AS instant, _cp_compute_fingerprint(_cp_clip_probability(list_max(__cp_p))) AS fingerprint
    FROM query_table(inputs) WHERE __cp_label_texts IS NOT NULL
)
SELECT count(*) FILTER (occurrences = 1) AS matched, count(*) FILTER (occurrences IS NULL OR occurrences = 1) AS comparable
FROM query_table('__cp_' || task || '_fingerprints')
    JOIN (SELECT instant, max(fingerprint) AS max_fingerprint FROM query_table(fingerprints) GROUP BY instant) USING (instant)
    LEFT JOIN query_table(fingerprints) USING (instant, fingerprint)
WHERE fingerprint <= max_fingerprint;

-- One row with the mismatch message `reused_rows` if most rows are calibration rows. This takes another
-- scan, so it runs only if the table has model outputs, and then only if the calibration is large enough to be half of the
-- labelled rows (with a margin for tuning rows and chance), or if a sampled row matches, as when calibration rows are repeated.
CREATE OR REPLACE MACRO _cp_detect_reused_rows(scored, sampled, counts, dated_settings, plan, classes, strata, task) AS TABLE
WITH __cp_fingerprints AS MATERIALIZED (
    SELECT instant, fingerprint, count(*) AS occurrences
    FROM (
        SELECT instant, unnest(fingerprints) AS fingerprint
        FROM query_table(dated_settings) WHERE alpha = (SELECT levels[1].alpha FROM query_table(plan))
    )
    GROUP BY instant, fingerprint
    -- Tied outputs also match in new rows.
    QUALIFY avg((occurrences = 1)::INTEGER) OVER (PARTITION BY instant) >= 0.9e0
), __cp_scan_plan AS MATERIALIZED (
    FROM query_table(plan)
    WHERE list_has_any(_cp_lowercase_names(names), _cp_lowercase_names(_cp_list_output_names(settings)))
        AND (SELECT count(*) > 0 FROM __cp_fingerprints) AND (
        (SELECT sum(__cp_rows) FROM query_table(counts) WHERE __cp_flags IS NOT NULL)
            <= (SELECT 4 * sum(n_cal) // count(DISTINCT nominal_alpha) FROM query_table(strata))
        OR (SELECT matched > 0 FROM _cp_count_fingerprint_matches(sampled, classes, '__cp_fingerprints', task))
    )
), __cp_all_inputs AS (
    FROM _cp_add_stored_inputs(scored, '__cp_scan_plan', task)
)
SELECT CASE WHEN matched >= 10 AND 2 * matched > comparable THEN format(
    'About {:.0f}% of the labelled rows have the model outputs of calibration rows. The thresholds were fitted to '
    'those rows, so the check cannot fail on them. Check rows that calibration did not use. [calibration_rows_checked]',
    100 * (matched::DOUBLE / comparable)
) END AS reused_rows
FROM _cp_count_fingerprint_matches('__cp_all_inputs', classes, '__cp_fingerprints', task);
