-- The four risks, and how each turns probabilities and a threshold into a decision.
--
-- `p` holds a row's probabilities in class order: list_select(__cp_p, __cp_positions).

CREATE OR REPLACE MACRO _cp_list_risks() AS
    ['selective_error', 'false_discovery_rate', 'false_positive_rate', 'false_negative_rate'];

-- Whether the risk is a fraction of the rows that reach the threshold.
CREATE OR REPLACE MACRO _cp_is_among_decided(risk) AS risk::VARCHAR IN ('selective_error', 'false_discovery_rate');

-- After a change of precision, `slack` keeps scores that are tied with a threshold on their side of it.
CREATE OR REPLACE MACRO _cp_adjust_risk_threshold(threshold, risk, slack) AS
    threshold + if(risk = 'false_positive_rate', slack, -slack);

-- Of tied classes, the first.
CREATE OR REPLACE MACRO _cp_find_top_class_index(p) AS list_position(p, list_max(p));

-- The class index of a row's decision, or NULL if it is not decided. `positive_index` is the class index of the
-- calibration's for_class, which is NULL for selective_error.
CREATE OR REPLACE MACRO _cp_decide_class_index(p, threshold, positive_index) AS CASE
    WHEN positive_index IS NULL THEN CASE WHEN list_max(p) >= threshold THEN _cp_find_top_class_index(p) END
    WHEN isfinite(threshold) THEN if(p[positive_index] >= threshold, positive_index, 3 - positive_index)
END;

-- The decision for a row with several labels: those of `classes` that reach the threshold.
CREATE OR REPLACE MACRO _cp_decide_labels(p, threshold, classes) AS CASE
    WHEN isfinite(threshold) THEN list_where(classes, [_probability >= threshold FOR _probability IN p])
END;

-- True, or an error. The probabilities of a row with several labels may have any sum.
CREATE OR REPLACE MACRO _cp_validate_label_probabilities(p, is_in_range, unit_vector, layout) AS CASE
    WHEN len(p) = len(unit_vector) AND NOT _cp_has_null(p) AND (is_in_range OR len(_cp_filter_above(p, 1)) = 0) THEN true
    ELSE _cp_raise_if_error(concat(
        'A row of ', _cp_quote_list(coalesce(layout.names, [layout.probs_column])), ' holds ',
        coalesce(_cp_filter_above(p, 1)[1]::VARCHAR, 'null or a list of another length'), ', but each of the ',
        len(unit_vector), ' classes needs a probability in [0, 1]. Pass transform := ''sigmoid'' for logits, or score those rows again. ',
        '[invalid_probability]'))
END;
