-- Checks and fingerprints that need all calibration rows together.

-- `totals.mean` is that of the true label's probability. For a single column, `complement_count` rows
-- have the first class where it predicts `expected_count`, and `is_top_score` means no value below 0.5.
CREATE OR REPLACE MACRO _cp_find_chance_error(totals, layout, classes) AS CASE
    WHEN layout.kind = 'binary' AND totals.is_top_score AND totals.complement_count >= totals.row_count / 4e0
        AND totals.complement_count > totals.expected_count + 2 * sqrt(totals.row_count)
    THEN format(
        'Column ''{}'' is never below 0.5, though {:,} of {:,} rows have the label {}. It looks like the score of '
        'the predicted class, not the probability of {}. Pass that probability, or pass '
        'allow_worse_than_chance := true if the column is correct. [predicted_class_score]',
        layout.probs_column, totals.complement_count, totals.row_count, _cp_quote_value(classes[1]),
            _cp_quote_value(classes[2]))
    WHEN totals.mean < 0.9e0 / len(classes) AND totals.row_count * (1e0 / len(classes) - totals.mean) ** 2 > 16 * (
        totals.mean_square - 2 * totals.mean / len(classes) + 1e0 / len(classes) ** 2 + 4e0 / totals.row_count
    ) THEN format(
        'The model is far worse than chance: the true label has a mean probability of {:.3g}, where a uniform '
        'guess gives {:.3g}. The probabilities were read in the order [{}]: check the order of classes, or pass '
        'allow_worse_than_chance := true to accept this model. [worse_than_chance]',
        totals.mean, 1e0 / len(classes), _cp_quote_list(classes))
END;

-- One row with the 256 smallest `fingerprints`, or an error if the probabilities contradict the labels.
-- `scored` has the rows of _cp_score_calibration_rows, which tuning repeats for each alpha.
CREATE OR REPLACE MACRO _cp_validate_rows(scored, metadata, alpha, allow_worse_than_chance) AS TABLE
SELECT fingerprints
FROM (
    SELECT min(_cp_compute_fingerprint(__cp_label_probability), 256) AS fingerprints, {
        row_count: count(*), mean: avg(__cp_label_probability),
            mean_square: avg(__cp_label_probability * __cp_label_probability),
        is_top_score: bool_and(if(__cp_is_first_class, __cp_label_probability <= 0.5e0, __cp_label_probability >= 0.5e0)),
        complement_count: count(*) FILTER (__cp_is_first_class),
        expected_count: sum(if(__cp_is_first_class, __cp_label_probability, 1 - __cp_label_probability))
    } AS totals
    FROM query_table(scored)
    WHERE __cp_alpha IS NULL OR __cp_alpha = _cp_parse_alphas(alpha)[1]
), query_table(metadata)
WHERE _cp_raise_if_error(CASE WHEN allow_worse_than_chance::VARCHAR = 'false' AND totals.row_count > 0 THEN
    _cp_find_chance_error(totals, __cp_layout, __cp_listed)
END);
