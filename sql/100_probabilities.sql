-- Reading probabilities: every layout becomes one DOUBLE[] per row, with a class per position.

CREATE OR REPLACE MACRO _cp_find_probs_error(probs, classes, prefix) AS invoke(
    lambda _probs, _class_count: CASE
        WHEN len(_probs) = 0 OR _cp_has_null(_probs) THEN
            'probs must name the probability columns, as in probs := [''cat'', ''dog''], '
            'or one list or struct column, as in probs := ''p''. [no_probability_columns]'
        WHEN len(_probs) > 5000 THEN format(
            '{:,} probability columns is over the limit of 5,000. Pack them into one list column. [over_limit]',
            len(_probs))
        WHEN _class_count > 100000 THEN format(
            '{:,} classes is over the limit of 100,000. Merge rare classes. [over_limit]', _class_count)
        WHEN list_unique(_probs) < len(_probs) THEN concat(
            'probs names a column twice: ', _cp_quote_list(_probs), '. Name each once. [repeated_column]')
        WHEN _class_count > 0 AND prefix <> '' THEN
            'prefix has no effect when classes names the classes. Omit one of them. [prefix_with_classes]'
    END,
    _cp_to_text_list(probs), len(_cp_to_text_list(classes))
);

-- The narrowest float type in the column `types`. Quoted field names and enum values are removed first.
CREATE OR REPLACE MACRO _cp_get_precision(types) AS if(
    regexp_matches(
        _cp_strip_quoted_text(list_aggregate(types, 'string_agg', ', ')),
        '(^| )FLOAT($|[,)\[])'
    ), 'float32', 'float64'
);

-- An upper bound on how far a change from the `stored` precision to the `current` one moves a score.
CREATE OR REPLACE MACRO _cp_get_precision_slack(stored, current) AS CASE
    WHEN stored IS NULL OR stored = current THEN 0e0
    WHEN 'float16' IN (stored, current) THEN 2e0 ** -9
    ELSE 2e0 ** -22
END;

-- One row that describes the probabilities: their `layout`, the `probs_column` if there is only
-- one, and the column or field `names` in the order of __cp_p, with the `given` classes in that order.
-- The layout 'label_scores' is stored as 'list'; its structs have the score in field __cp_score_index.
CREATE OR REPLACE MACRO _cp_resolve_layout(source, probs, classes, prefix) AS TABLE
WITH __cp_probs AS NOT MATERIALIZED (
    SELECT COLUMNS(_cp_to_text_list(probs)) FROM query_table(source)
), __cp_fields AS (
    SELECT any_value(map_keys(by_name)) AS fields FROM (
        SELECT try_cast(#1 AS MAP(VARCHAR, DOUBLE)) AS by_name FROM __cp_probs
        WHERE typeof(#1) SIMILAR TO '(?s)(STRUCT|MAP)\(.*\)' AND #1 IS NOT NULL LIMIT 1
    )
), __cp_classified AS (
    SELECT *, CASE
        WHEN len(requested_names) > 1 THEN 'columns'
        WHEN __cp_score_index IS NOT NULL THEN 'label_scores'
        WHEN ends_with(types[1], ']') OR _cp_is_vector_type(types[1]) THEN 'list'
        WHEN _cp_get_type_kind(types[1]) = 'nested' THEN 'struct'
        ELSE 'binary'
    END AS layout, _cp_find_name_indices(columns, requested_names) AS name_indices
    FROM (
        SELECT names AS columns, types, _cp_to_text_list(probs) AS requested_names, _cp_to_text_list(classes) AS listed,
            _cp_find_score_index(types[1]) AS __cp_score_index
        FROM _cp_describe_table('__cp_probs')
    )
), __cp_described AS (
    SELECT *, CASE layout WHEN 'columns' THEN list_select(requested_names, name_indices) WHEN 'struct' THEN fields END AS named,
        list_position([
            layout IN ('struct', 'label_scores') OR layout = 'list' AND _cp_is_vector_type(_type) OR _cp_is_numeric_type(CASE
                WHEN layout = 'list' THEN regexp_replace(_type, '\[\d*\]$', '') ELSE _type
            END) FOR _type IN types
        ], false) AS invalid_index
    FROM __cp_classified, __cp_fields
)
SELECT layout, CASE WHEN layout <> 'columns' THEN columns[1] END AS probs_column, named AS names,
    CASE WHEN len(listed) > 0 THEN if(layout = 'columns', list_select(listed, name_indices), listed) END AS given,
    _cp_get_precision(types) AS __cp_precision, __cp_score_index
FROM __cp_described
WHERE _cp_raise_if_error(CASE
    WHEN layout = 'list' AND _cp_is_struct_list_type(types[1]) THEN concat(
        'Column ''', columns[1], ''' has type ', types[1], ', but each struct in the list needs exactly two fields: ',
        'a label and a float score. Drop the other fields, or cast these. [invalid_score_fields]')
    WHEN invalid_index IS NOT NULL THEN concat(
        'Probabilities must be numbers; got ''', columns[invalid_index], ''' (', types[invalid_index], '). A ',
        'decimal comma, a percent sign or an empty column is the usual cause: read or cast them as DOUBLE. [non_numeric_probabilities]')
    WHEN list_unique(name_indices) < len(requested_names) THEN concat(
        'probs names a column twice: ', requested_names::VARCHAR, '. Name each once. [repeated_column]')
    WHEN len(listed) NOT IN (0, len(named)) THEN concat(
        'classes names ', len(listed), ' classes for ', len(named),
        ' probability columns. Give one class for each column. [class_count_mismatch]')
    WHEN layout = 'binary' AND len(listed) > 2 THEN concat(
        'The single column ''', columns[1], ''' can represent two classes, not ', len(listed),
        '. Give probs a column for each class. [binary_class_count]')
    WHEN prefix <> '' AND layout IN ('list', 'label_scores', 'binary') THEN concat(
        'prefix has no effect on the single column ''', columns[1], '''. Use classes. [prefix_with_single_column]')
    ELSE 'Probability column '''
        || [_name FOR _name IN named IF NOT starts_with(lower(_name), lower(prefix))][1]
        || ''' does not start with prefix := ''' || prefix || '''. Correct the prefix, or omit the column. [missing_prefix]'
END);

-- Casts a class name to the type of `prototype`; NULL if that type has no such value.
CREATE OR REPLACE MACRO _cp_parse_class(name, prototype) AS try(cast_to_type(
    CASE
        WHEN typeof(prototype) = 'VARCHAR' THEN name
        WHEN typeof(prototype) = 'BOOLEAN' THEN CASE WHEN lower(name) IN ('true', 'false', '1', '0') THEN name END
        WHEN name IN ('true', 'false') THEN (name = 'true')::INTEGER::VARCHAR
        WHEN NOT contains(typeof(prototype), 'INT') OR name SIMILAR TO '[-+]?[0-9]+(\.0+)?' THEN name
    END,
    prototype
));

-- The sort key of the class order: integers by value, then text by bytes.
CREATE OR REPLACE MACRO _cp_make_class_sort_key(class) AS invoke(
    lambda _text: create_sort_key(
        CASE WHEN _text SIMILAR TO '-?[0-9]{1,18}' OR contains(typeof(class), 'INT') THEN
            try_cast(_text AS HUGEINT)
        END, 'ASC NULLS LAST', encode(_text), 'ASC NULLS LAST'
    ),
    _cp_format_canonical_text(class)
);

-- Types and orders the classes. `named` has one row: the columns of _cp_resolve_layout, each position's
-- class as text in `class_names`, a `prototype` of the label type, __cp_transform and __cp_multi_label.
-- A class's *position* is its index in __cp_p, and its *class index* is its index in class order.
CREATE OR REPLACE MACRO _cp_resolve_classes(named) AS TABLE
WITH __cp_typed AS (
    SELECT *, [_cp_parse_class(_class, prototype) FOR _class IN formatted] AS listed FROM (
        SELECT *, coalesce(
            class_names, CASE WHEN layout = 'binary' AND typeof(prototype) <> 'VARCHAR' THEN ['0', '1'] END
        ) AS formatted
        FROM query_table(named)
    )
)
SELECT * EXCLUDE (layout, probs_column, names, given, class_names, formatted, prototype, listed),
    {kind: layout, probs_column: probs_column, names: names} AS __cp_layout,
    listed AS __cp_listed, [_cp_format_canonical_text(_class) FOR _class IN listed] AS __cp_listed_texts,
    list_grade_up(__cp_positions, 'ASC', 'NULLS LAST') AS __cp_class_indices,
    list_select(listed, __cp_positions) AS __cp_classes,
    list_resize([]::DOUBLE[], len(listed), 1) AS __cp_unit_vector
FROM (
    SELECT *, list_grade_up([_cp_make_class_sort_key(_class) FOR _class IN listed], 'ASC', 'NULLS LAST') AS __cp_positions
    FROM __cp_typed
)
WHERE _cp_raise_if_error(CASE
    WHEN NOT (_cp_is_numeric_type(typeof(prototype)) OR typeof(prototype) IN ('VARCHAR', 'BOOLEAN')) THEN concat(
        'Labels have type ', typeof(prototype), '. Cast them to text or integers. [invalid_label_type]')
    WHEN layout = 'binary' AND __cp_transform <> 'sigmoid' THEN concat(
        'transform := ''', __cp_transform, ''' needs an output for each class, but ''', probs_column,
        ''' is a single column. Pass all outputs, or calibrate with transform := ''sigmoid''. [transform_with_single_column]')
    WHEN formatted IS NULL THEN CASE layout
        WHEN 'list' THEN concat(
            'Column ''', probs_column, ''' holds lists, which do not identify the class of each ',
            'probability. Pass classes in the order of the list. [list_needs_classes]')
        WHEN 'binary' THEN concat(
            'The single column ''', probs_column, ''' does not identify the class of its probability. Pass ',
            'classes := [other, this], or give probs a column for each class. [binary_needs_classes]')
        ELSE concat('Column ''', probs_column,
            ''' is empty or null in every row. Pass rows with probabilities. [no_probability_columns]')
    END
    WHEN len(listed) < 2 THEN concat('At least two classes are needed; got ', formatted::VARCHAR, '. [too_few_classes]')
    WHEN _cp_has_null(listed) AND layout = 'label_scores' AND given IS NULL THEN concat(
        'Column ''', probs_column, ''' has a score for ', _cp_quote_value(formatted[list_position(listed, NULL)]),
        ', which cannot be a label of type ', typeof(prototype),
        '. Map the label column to the model''s class names. [score_label_type_mismatch]')
    WHEN _cp_has_null(listed) THEN concat(
        'Class ', _cp_quote_value(formatted[list_position(listed, NULL)]), ' cannot be a label of type ',
        typeof(prototype), '. Strip the start of the column names with prefix, or name the classes with classes. [class_type_mismatch]')
    WHEN list_unique(listed) < len(listed) THEN concat(
        'Class ''', [_class FOR _class, _index IN listed IF list_position(listed, _class) < _index][1],
        ''' is named more than once. Name each once. [repeated_class]')
END);

-- The rows of `source` with the columns of the one row of `metadata`, and with __cp_p. Separate
-- columns come in the table's order, which is the order that _cp_resolve_layout reports.
CREATE OR REPLACE MACRO _cp_add_probabilities(source, probs, metadata) AS TABLE
WITH __cp_with_outputs AS NOT MATERIALIZED (
    SELECT * EXCLUDE (__cp_first, __cp_list, __cp_all, __cp_listed_texts, __cp_score_index), NULL::BOOLEAN AS __cp_none, CASE
        WHEN _cp_is_struct_list_type(typeof(__cp_first)) THEN coalesce(
            _cp_match_label_scores(
                _cp_extract_entry_labels(__cp_first, __cp_score_index), _cp_extract_entry_scores(__cp_first, __cp_score_index),
                __cp_listed_texts, __cp_transform
            ),
            error('cp_frames: ' || _cp_format_label_scores_error(
                __cp_layout.probs_column, _cp_extract_entry_labels(__cp_first, __cp_score_index), __cp_listed_texts
            ))
        )
        WHEN _cp_is_vector_type(typeof(__cp_first)) THEN coalesce(
            _cp_densify_vector(__cp_first, len(__cp_listed)),
            error('cp_frames: ' || _cp_format_vector_error(__cp_layout.probs_column, __cp_first, len(__cp_listed)))
        )
        WHEN ends_with(typeof(__cp_first), ']') THEN __cp_list
        WHEN starts_with(typeof(__cp_first), 'STRUCT') THEN map_values(try_cast(__cp_first AS MAP(VARCHAR, DOUBLE)))
        WHEN starts_with(typeof(__cp_first), 'MAP') THEN invoke(
            lambda _map: list_resize(
                list_select(map_values(_map), [
                    coalesce(list_position(map_keys(_map), _name), 0) FOR _name IN __cp_layout.names
                ]),
                cardinality(_map)
            ),
            try_cast(__cp_first AS MAP(VARCHAR, DOUBLE))
        )
        WHEN len(_cp_to_text_list(probs)) = 1 THEN [1 - __cp_all[1], __cp_all[1]]
        ELSE __cp_all
    END AS __cp_p
    FROM (
        -- An array is cast before the join, after which the cast would copy it.
        SELECT *, COLUMNS(_cp_to_text_list(probs)[:1]) AS __cp_first,
            try_cast(COLUMNS(_cp_to_text_list(probs)[:1]) AS DOUBLE[]) AS __cp_list,
            [unpack(try_cast(COLUMNS(_cp_to_text_list(probs)) AS DOUBLE))] AS __cp_all
        FROM query_table(source)
    ) LEFT JOIN _cp_select_single_row(metadata) ON true
)
SELECT * REPLACE (CASE WHEN __cp_transform IS NULL THEN __cp_p ELSE coalesce(
    CASE
        WHEN __cp_layout.kind = 'binary' THEN _cp_expand_binary_output(__cp_p[2], __cp_transform)
        ELSE _cp_transform_outputs(__cp_p, __cp_transform, __cp_multi_label)
    END,
    error('cp_frames: ' || _cp_format_output_error(if(__cp_layout.kind = 'binary', __cp_p[2:], __cp_p), __cp_transform, __cp_layout))
) END AS __cp_p)
FROM __cp_with_outputs;

-- How far from 1 any row may sum. A row of rounded values may exceed it: see _cp_is_sum_accepted.
CREATE OR REPLACE MACRO _cp_get_sum_tolerance(class_count) AS least(0.02e0, 0.005e0 * class_count) + 1e-6;

-- How far from 1 a row may sum when its values are rounded to multiples of 1 / `scale`.
CREATE OR REPLACE MACRO _cp_get_rounding_tolerance(class_count, scale) AS least(0.5e0, class_count * 0.5e0 / scale) + 1e-6;

-- Whether `total`, the sum of `p`, is near 1, or rounding to 2, 3, 4 or 5 decimals explains its
-- deviation. A value with d decimals also has d + 1, so one pass tests the largest d that would.
CREATE OR REPLACE MACRO _cp_is_sum_accepted(p, total, class_count) AS CASE
    WHEN abs(total - 1) <= _cp_get_sum_tolerance(class_count) THEN true
    ELSE invoke(
        lambda _deviation: invoke(
            lambda _scale: _scale IS NOT NULL AND len(list_filter(
                p, lambda _value: abs(_value * _scale - floor(_value * _scale + 0.5e0)) > 1e-7 * _scale
            )) = 0,
            CASE
                WHEN _deviation <= _cp_get_rounding_tolerance(class_count, 1e5) THEN 1e5
                WHEN _deviation <= _cp_get_rounding_tolerance(class_count, 1e4) THEN 1e4
                WHEN _deviation <= _cp_get_rounding_tolerance(class_count, 1e3) THEN 1e3
                WHEN _deviation <= _cp_get_rounding_tolerance(class_count, 1e2) THEN 1e2
            END
        ),
        abs(total - 1)
    )
END;

CREATE OR REPLACE MACRO _cp_find_probability_error(p, class_count, layout) AS invoke(
    lambda _invalid_index, _total: CASE
        WHEN p IS NULL THEN concat(
            'Column ''', layout.probs_column, ''' holds null instead of the probabilities. ',
            'Score those rows again or filter them out. ',
            if(layout.kind = 'list', '[null_probability_list]', '[invalid_probability]'))
        WHEN len(p) <> class_count THEN concat(
            'Column ''', layout.probs_column, ''' holds a list of ', len(p), ' probabilities, but ',
            'there are ', class_count, ' classes. Give each row one for each class, and calibrate ',
            'again if the model''s classes have changed. [wrong_list_length]')
        WHEN _invalid_index IS NOT NULL THEN concat(
            'Column ''', coalesce(layout.names[_invalid_index], layout.probs_column), ''' holds ',
            coalesce(replace(p[_invalid_index]::VARCHAR, 'nan', 'NaN'), 'null'), ', but a probability lies in [0, 1]. ',
            CASE
                WHEN p[_invalid_index] IS NULL OR isnan(p[_invalid_index]) THEN
                    'The model gave no prediction there: score those rows again or filter them out.'
                WHEN layout.kind = 'binary' THEN 'Divide percentages by 100, or pass transform := ''sigmoid'' for logits.'
                WHEN abs(_total - 100) <= 50 THEN 'These look like percentages: divide them by 100.'
                ELSE 'These look like logits or raw scores: pass transform := ''softmax'', or use predict_proba.'
            END, ' [invalid_probability]')
        WHEN layout.kind = 'label_scores' AND _total < 1 THEN NULL
        WHEN NOT _cp_is_sum_accepted(p, _total, class_count) THEN format(
            'The probabilities in {} sum to {:.6g} in one row, and should sum to 1. {}'
            'If each class was scored independently, pass transform := ''normalize''. [invalid_probability_sum]',
            coalesce(layout.names[:8], [layout.probs_column])::VARCHAR, _total,
            CASE WHEN _total < 1
                THEN 'A class may be missing, as when the model has gained one: calibrate with all. ' ELSE ''
            END)
    END,
    list_position([
        coalesce(_value BETWEEN 0 AND 1, false) OR layout.kind = 'binary' AND _index = 1 FOR _value, _index IN p
    ], false),
    list_sum(p)
);

-- The probabilities above `minimum`, plus any that is negative or NaN, so that one pass over the
-- row serves both scoring and validation.
CREATE OR REPLACE MACRO _cp_filter_above(p, minimum) AS list_filter(p, lambda _value: _value NOT BETWEEN 0 AND minimum);

-- A value within 0.001 of [0, 1] is a rounding error. Any other is unchanged, for validation to reject.
-- The function is monotone and symmetric, so it commutes with list_max and with 1 - x.
CREATE OR REPLACE MACRO _cp_clip_probability(x) AS
    CASE WHEN x < 0 AND x >= -0.001e0 THEN 0 WHEN x > 1 AND x <= 1.001e0 THEN 1 ELSE x END;

CREATE OR REPLACE MACRO _cp_clip_probabilities(p) AS [_cp_clip_probability(_unclipped) FOR _unclipped IN p];

-- The rows of `source` with __cp_p clipped, and its values above `minimum` in __cp_candidates. Only a row
-- that is not __cp_is_in_range before clipping takes a second pass.
CREATE OR REPLACE MACRO _cp_clip_rows(source, minimum := 1) AS TABLE
SELECT * REPLACE (if(__cp_is_in_range, __cp_candidates, _cp_filter_above(__cp_p, minimum)) AS __cp_candidates)
FROM (
    SELECT * REPLACE (if(__cp_is_in_range, __cp_p, _cp_clip_probabilities(__cp_p)) AS __cp_p)
    FROM (
        SELECT *, len(_cp_filter_above(__cp_candidates, 1)) = 0 AS __cp_is_in_range
        FROM (SELECT *, if(minimum < 0, __cp_p, _cp_filter_above(__cp_p, minimum)) AS __cp_candidates FROM query_table(source))
    )
);

-- True, or an error, for a row of _cp_clip_rows. A dot product with ones is the fastest sum of a list,
-- and it also fails on a NULL or a wrong length.
CREATE OR REPLACE MACRO _cp_validate_probabilities(p, is_in_range, unit_vector, layout) AS CASE
    WHEN is_in_range AND _cp_is_sum_accepted(p, try(list_dot_product(p, unit_vector)), len(unit_vector)) THEN true
    ELSE _cp_raise_if_error(_cp_find_probability_error(p, len(unit_vector), layout))
END;
