-- Decisions in the gate: the rows that the risk applies to, and the loss of each.
--
-- Labels and decisions are lists of class indices, with one item unless the calibration is multi-label.

CREATE OR REPLACE MACRO _cp_get_item_type(type) AS regexp_replace(type, '\[\d*\]$', '');

CREATE OR REPLACE MACRO _cp_find_decision_type_error(name, type, is_multi_label) AS CASE
    WHEN _cp_get_type_kind(_cp_get_item_type(type)) = 'nested' OR ends_with(type, ']') <> is_multi_label AND type <> '"NULL"'
    THEN concat(
        'Column ''', name, ''' has type ', type, ', but this calibration needs ', if(is_multi_label, 'a list of labels', 'one label'),
        ' in each row. Convert the column, or name another. [invalid_decision_type]')
END;

-- The canonical `texts` of the classes in a column of `type`, and the `markers` that denote NULL there.
CREATE OR REPLACE MACRO _cp_describe_class_texts(class_texts, class_type, type) AS invoke(
    lambda _class_kind, _kind: {
        texts: [coalesce(_cp_convert_canonical_text(_text, _class_kind, _kind), _text) FOR _text IN class_texts],
        markers: if(_kind = 'text' AND NOT ends_with(type, ']'), _cp_get_null_markers(class_texts), [])
    },
    _cp_get_type_kind(class_type), _cp_get_type_kind(_cp_get_item_type(type))
);

CREATE OR REPLACE MACRO _cp_plan_decisions(description, stored, decision) AS TABLE
WITH __cp_located AS (
    SELECT *, coalesce(settings.multi_label, false) AS is_multi_label, [
        _cp_locate_prediction_column(columns, decision, _level.alpha, len(levels) = 1) FOR _level IN levels
    ] AS decision_columns
    FROM query_table(description), (SELECT max(_cp_format_canonical_text(for_class)) AS positive_text FROM query_table(stored))
)
SELECT * EXCLUDE (columns, error_message), false AS by_class, list_position(class_texts, coalesce(positive_text, chr(0))) AS positive_index,
    _cp_describe_class_texts(class_texts, class_type, label_type) AS label_classes, [{
        nominal_alpha: levels[_level_index].alpha, level_index: _level_index, name: _column.name, index: _column.index,
        classes: _cp_describe_class_texts(class_texts, class_type, _column.type)
    } FOR _column, _level_index IN decision_columns] AS locations
FROM __cp_located
WHERE _cp_raise_if_error(coalesce(error_message, list_any_value([
    CASE
        WHEN _column.index IS NULL THEN _cp_format_missing_column_error('decision', _column.name, names)
        WHEN _column.name = label_name THEN concat(
            'The label column ''', label_name, ''' is also the decision, so no row could be wrong. ',
            'Name another column. [label_as_decision]')
        ELSE coalesce(
            _cp_find_decision_type_error(label_name, label_type, is_multi_label),
            _cp_find_decision_type_error(_column.name, _column.type, is_multi_label)
        )
    END FOR _column IN decision_columns
])));

-- One label, or a list of them, as a list of canonical texts.
CREATE OR REPLACE MACRO _cp_format_label_texts(value) AS CASE
    WHEN ends_with(_cp_get_type(value), ']') THEN [_cp_format_canonical_text(_item) FOR _item IN _cp_cast_to_set(value, value)]
    WHEN NOT _cp_is_null_or_nan(value) THEN [_cp_format_canonical_text(value)]
END;

-- The rows of `labelled` with __cp_label_texts and __cp_decision_texts. __cp_label only gives the type of for_class.
CREATE OR REPLACE MACRO _cp_normalize_decisions(labelled, decision) AS TABLE
SELECT * REPLACE (_cp_cast_to_type_name(
    NULL, if(ends_with(_cp_get_type(__cp_first), ']'), 'VARCHAR', _cp_get_type(__cp_first))
) AS __cp_label), _cp_format_label_texts(__cp_first) AS __cp_label_texts, [unpack(_cp_format_label_texts(COLUMNS(
    lambda _column: _cp_is_prediction_column(_column, decision) OR _column = '__cp_none'
)))] AS __cp_decision_texts
FROM query_table(labelled);

-- Class indices, with 0 for an unknown label. `classes` comes from _cp_describe_class_texts.
CREATE OR REPLACE MACRO _cp_encode_labels(texts, classes) AS CASE WHEN list_contains(classes.markers, texts[1]) IS NOT true THEN
    [coalesce(list_position(classes.texts, _text), 0) FOR _text IN texts]
END;

-- The rows of `scored` once for each alpha (__cp_location), with the encoded __cp_truth and __cp_decision.
CREATE OR REPLACE MACRO _cp_add_encoded_decisions(scored, plan) AS TABLE
SELECT *, _cp_encode_labels(__cp_label_texts, __cp_label_classes) AS __cp_truth,
    _cp_encode_labels(__cp_decision_texts[__cp_location.index], __cp_location.classes) AS __cp_decision
FROM query_table(scored), (
    SELECT unnest(locations) AS __cp_location, label_classes AS __cp_label_classes, settings.method AS __cp_risk,
        is_multi_label AS __cp_is_multi_label, positive_index AS __cp_positive_index
    FROM query_table(plan)
);

-- A rate within one true class applies to undecided rows of that class too. They have no loss and could have none,
-- so they are __cp_covered_full, and are not checked. __cp_applies is NULL where only the missing label would tell.
CREATE OR REPLACE MACRO _cp_count_decisions(scored, plan, groups, "time", is_dated, every, unit) AS TABLE
WITH __cp_classified AS (
    SELECT *, CASE
        WHEN __cp_is_multi_label THEN len(__cp_decision) > 0
        ELSE coalesce(__cp_decision[1] = coalesce(__cp_positive_index, __cp_decision[1]), false)
    END AS __cp_is_decided, CASE
        WHEN __cp_is_multi_label THEN len(__cp_truth) > 0
        WHEN _cp_is_among_decided(__cp_risk) THEN __cp_is_decided
        ELSE (__cp_truth[1] = __cp_positive_index) = (__cp_risk = 'false_negative_rate')
    END AS __cp_applies, __cp_truth IS NOT NULL AS __cp_is_labelled
    FROM _cp_add_encoded_decisions(scored, plan)
), __cp_outcome_rows AS (
    SELECT *, __cp_location.level_index AS __cp_level_index, __cp_label AS __cp_class,
        CASE WHEN __cp_applies AND __cp_is_labelled THEN CASE
            WHEN __cp_decision IS NULL THEN 0
            WHEN __cp_is_multi_label THEN 1 - len(list_intersect(__cp_truth, __cp_decision)) / len(__cp_truth)
            WHEN _cp_is_among_decided(__cp_risk) THEN (__cp_truth[1] <> __cp_decision[1])::INTEGER
            ELSE (__cp_is_decided <> (__cp_truth[1] = __cp_positive_index))::INTEGER
        END END AS __cp_sum_loss, 1 - __cp_sum_loss AS __cp_covered, 0 AS __cp_full,
        (__cp_applies AND __cp_is_labelled AND __cp_decision IS NULL)::INTEGER AS __cp_covered_full,
        __cp_covered_full AS __cp_sum_undecided, (NOT __cp_applies)::INTEGER AS __cp_excluded,
        __cp_is_decided::INTEGER AS __cp_sum_decided, 1 AS __cp_sum_total,
        __cp_label_texts[list_position(__cp_truth, 0)] AS __cp_max_unknown_label,
        __cp_decision_texts[__cp_location.index][list_position(__cp_decision, 0)] AS __cp_max_unknown_decision,
        CASE WHEN __cp_is_multi_label THEN invoke(
            lambda _known: list_unique(_known) < len(_known), [_index FOR _index IN __cp_truth IF _index > 0]
        ) END AS __cp_max_is_repeated
    FROM __cp_classified
)
FROM _cp_sum_row_outcomes('__cp_outcome_rows', groups, "time", is_dated, every, unit);

-- One row, or an error for a label that a row repeats, or that is a near match or has no exact conversion.
CREATE OR REPLACE MACRO _cp_validate_decision_labels(counts, plan) AS TABLE
SELECT _cp_raise_if_error(min(CASE
    WHEN is_repeated THEN concat(
        'A list in label column ''', label_name, ''' holds a label twice, as a 0/1 indicator list would. ',
        'Give each row the list of its true classes, each once. [repeated_true_label]')
    WHEN _cp_get_type_kind(_cp_get_item_type(label_type)) = 'text' THEN coalesce(
        _cp_find_near_match_error(label_name, unknown_label, class_texts),
        CASE WHEN unknown_label IS NOT NULL
            AND _cp_convert_canonical_text(unknown_label, 'text', _cp_get_type_kind(class_type)) IS NULL
            THEN _cp_format_type_error('Label column ''' || label_name || '''', unknown_label, label_type, class_type)
        END
    )
END))
FROM (
    SELECT DISTINCT __cp_outcomes[1].__cp_max_is_repeated AS is_repeated, __cp_outcomes[1].__cp_max_unknown_label AS unknown_label
    FROM query_table(counts)
), query_table(plan);

-- The rows of `totals` with the report columns of decisions in the struct __cp_task_report.
CREATE OR REPLACE MACRO _cp_add_decision_columns(totals) AS TABLE
SELECT *, {
    risk: __cp_sum_loss / nullif(n_rows - __cp_sum_undecided, 0), n_decided: coalesce(__cp_sum_decided, 0)::BIGINT,
    fraction_decided: __cp_sum_decided / __cp_sum_total
} AS __cp_task_report, NULL::DOUBLE AS __cp_size
FROM query_table(totals);
