-- Model outputs that are not yet a list of probabilities: logits, label-and-score lists and Spark ML vectors.

CREATE OR REPLACE MACRO _cp_list_transforms() AS ['softmax', 'sigmoid', 'normalize'];

CREATE OR REPLACE MACRO _cp_compute_sigmoid(x) AS 1 / (1 + exp(-x));

-- Rounds each value to a multiple of 2^-36, so that the sum is exact in any order, and divides by that sum.
CREATE OR REPLACE MACRO _cp_divide_by_exact_sum(ratios) AS invoke(
    lambda _terms: invoke(lambda _sum: [_term / _sum FOR _term IN _terms], list_sum(_terms)),
    [(_ratio + 65536e0) - 65536e0 FOR _ratio IN ratios]
);

CREATE OR REPLACE MACRO _cp_is_valid_output(x, transform) AS
    coalesce(x < 'infinity'::DOUBLE AND (x >= 0 OR transform <> 'normalize'), false);

-- The probabilities of a row of `outputs`, or NULL if a value is invalid or no class has a positive probability.
CREATE OR REPLACE MACRO _cp_transform_outputs(outputs, transform, is_multi_label) AS CASE
    WHEN list_bool_and([_cp_is_valid_output(_output, transform) FOR _output IN outputs]) THEN invoke(
        lambda _scores: CASE WHEN transform = 'sigmoid' AND is_multi_label THEN _scores ELSE _cp_divide_by_exact_sum(invoke(
            lambda _max: CASE WHEN _max > if(transform = 'softmax', '-infinity'::DOUBLE, 0) THEN
                [if(transform = 'softmax', exp(_score - _max), _score / _max) FOR _score IN _scores]
            END,
            list_max(_scores)
        )) END,
        if(transform = 'sigmoid', [_cp_compute_sigmoid(_output) FOR _output IN outputs], outputs)
    )
END;

-- The probabilities of both classes, from the second one's output. A single column has no transform but sigmoid.
CREATE OR REPLACE MACRO _cp_expand_binary_output(x, transform) AS CASE
    WHEN transform IS NULL THEN [1 - x, x]
    WHEN _cp_is_valid_output(x, transform) THEN [1 - _cp_compute_sigmoid(x), _cp_compute_sigmoid(x)]
END;

CREATE OR REPLACE MACRO _cp_format_output_error(outputs, transform, layout) AS invoke(
    lambda _invalid_index: concat(
        'Column ''', coalesce(layout.names[coalesce(_invalid_index, 1)], layout.probs_column), ''' holds ',
        coalesce(replace(outputs[coalesce(_invalid_index, 1)]::VARCHAR, 'nan', 'NaN'), 'null'),
        CASE WHEN _invalid_index IS NULL AND outputs IS NOT NULL THEN ' in a row where no class has a positive probability' END,
        ', which transform := ''', transform, ''' cannot convert. Score those rows again or filter them out. ',
        CASE
            WHEN layout.kind = 'binary' THEN '[invalid_probability]'
            WHEN layout.kind = 'list' AND outputs IS NULL THEN '[null_probability_list]'
            ELSE '[invalid_transform_input]'
        END),
    list_position([_cp_is_valid_output(_output, transform) FOR _output IN outputs], false)
);

-- `type` without its quoted field names and enum values, which may hold any text.
CREATE OR REPLACE MACRO _cp_strip_quoted_text(type) AS regexp_replace(type, '"[^"]*"|''[^'']*''', '', 'g');

-- For a list of structs of a label and a score, the score's field index; else NULL. Of two numbers, it is the float.
CREATE OR REPLACE MACRO _cp_find_score_index(type) AS invoke(
    lambda _fields: CASE
        WHEN _cp_is_numeric_type(_fields.first) <> _cp_is_numeric_type(_fields.second)
            THEN if(_cp_is_numeric_type(_fields.first), 1, 2)
        WHEN _cp_is_numeric_type(_fields.first) AND contains(_fields.first, 'INT') <> contains(_fields.second, 'INT')
            THEN if(contains(_fields.first, 'INT'), 2, 1)
    END,
    regexp_extract(
        _cp_strip_quoted_text(type), '^STRUCT\(\w* (\w+(?:\([0-9, ]*\))?), \w* (\w+(?:\([0-9, ]*\))?)\)\[\d*\]$', ['first', 'second']
    )
);

CREATE OR REPLACE MACRO _cp_is_struct_list_type(type) AS starts_with(type, 'STRUCT(') AND ends_with(type, ']');

-- Whether the stored probability column is a label-and-score list in a table of these column `names` and `types`.
CREATE OR REPLACE MACRO _cp_allows_partial_sums(settings, names, types) AS
    _cp_is_struct_list_type(types[_cp_find_name_indices([settings.probs_column], names)[1]]);

CREATE OR REPLACE MACRO _cp_is_vector_type(type) AS
    type SIMILAR TO 'STRUCT\(("?((type|size|indices)"? [\w"]+(\[\])?|values"? \w+\[\])(, )?){4}\)';

-- The casts in this file go through maps, because a cast to a struct type does not bind for every column type.
CREATE OR REPLACE MACRO _cp_extract_entry_labels(entries, score_index) AS
    [map_values(_entry)[3 - score_index] FOR _entry IN try_cast(entries AS MAP(VARCHAR, VARCHAR)[])];

CREATE OR REPLACE MACRO _cp_extract_entry_scores(entries, score_index) AS
    [map_values(_entry)[score_index] FOR _entry IN try_cast(entries AS MAP(VARCHAR, DOUBLE)[])];

-- The score of each of `class_texts`, or NULL for an invalid list. An absent class gets the output of probability 0.
CREATE OR REPLACE MACRO _cp_match_label_scores(labels, scores, class_texts, transform) AS invoke(
    lambda _labels, _scores: invoke(
        lambda _indices: CASE WHEN list_count(_indices) = len(_labels) AND len(_labels) > 0 THEN [
            if(_index IS NULL, if(transform IN ('softmax', 'sigmoid'), '-infinity'::DOUBLE, 0), _scores[_index])
            FOR _index IN _indices
        ] END,
        [list_position(_labels, _text) FOR _text IN class_texts]
    ),
    labels, scores
);

CREATE OR REPLACE MACRO _cp_format_label_scores_error(name, labels, class_texts) AS invoke(
    lambda _labels: concat('Column ''', name, ''' holds ', CASE
        WHEN coalesce(len(_labels), 0) = 0 THEN
            'null or an empty list instead of the labels and scores. Score those rows again or filter them out. [null_probability_list]'
        WHEN list_has_all(class_texts, _labels) AND NOT _cp_has_null(_labels) THEN concat(
            'a label twice in the row [', _cp_quote_list(_labels), ']. Give each label one score. [repeated_score_label]')
        ELSE concat(
            'the label ', _cp_quote_value([_label FOR _label IN _labels IF list_position(class_texts, _label) IS NULL][1]),
            ', which is not among the classes ', _cp_quote_list(class_texts),
            '. Calibrate again with all of the model''s classes in classes. [unknown_score_label]')
    END),
    labels
);

-- A Spark ML vector as a dense list, or NULL if it is malformed or not of `class_count` values. Type 0 is sparse.
CREATE OR REPLACE MACRO _cp_densify_vector(vector, class_count) AS invoke(
    lambda _numbers, _lists: CASE
        WHEN _numbers['type'] = 1 THEN _lists['values']
        WHEN _numbers['type'] = 0 AND _numbers['size'] = class_count AND len(_lists['indices']) = len(_lists['values']) THEN invoke(
            lambda _indices: CASE WHEN list_count(_indices) = len(_lists['indices']) THEN
                [if(_index IS NULL, 0, _lists['values'][_index]) FOR _index IN _indices]
            END,
            [list_position(_lists['indices'], _position::DOUBLE) FOR _position IN range(class_count)]
        )
    END,
    try_cast(vector AS MAP(VARCHAR, DOUBLE)), try_cast(vector AS MAP(VARCHAR, DOUBLE[]))
);

CREATE OR REPLACE MACRO _cp_format_vector_error(name, vector, class_count) AS invoke(
    lambda _numbers: concat('Column ''', name, ''' holds ', CASE
        WHEN try_cast(vector AS MAP(VARCHAR, DOUBLE[]))['values'] IS NULL THEN
            'null instead of the probabilities. Score those rows again or filter them out. [null_probability_list]'
        WHEN _numbers['type'] = 0 AND _numbers['size'] IS DISTINCT FROM class_count THEN concat(
            'a vector of size ', _numbers['size']::BIGINT, ', but there are ', class_count,
            ' classes. Give each row one value for each class. [wrong_list_length]')
        ELSE 'an invalid Spark ML vector: type must be 1 (dense), or 0 (sparse) with a distinct index below size '
            'for each value. Export the column again. [invalid_spark_vector]'
    END),
    try_cast(vector AS MAP(VARCHAR, DOUBLE))
);
