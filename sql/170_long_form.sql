-- Conversion from long form (a row for each id and class) to a row for each id.

CREATE OR REPLACE MACRO _cp_format_class_mismatch(actual, expected) AS coalesce(
    'has the unknown class ' || [_cp_quote_value(_entry) FOR _entry IN actual IF list_position(expected, _entry) IS NULL][1],
    'has class ''' || [_entry FOR _entry, _index IN actual IF _entry = actual[_index + 1]][1] || ''' more than once',
    'lacks class ''' || [_entry FOR _entry IN expected IF NOT list_contains(actual, _entry)][1] || ''''
);

CREATE OR REPLACE MACRO cp_from_long(
    source, id := 'id', class := 'class', probability := 'probability', classes := NULL
) AS TABLE
WITH __cp_source AS NOT MATERIALIZED (
    FROM query_table(source)
), __cp_long AS (
    SELECT COLUMNS(lambda _column: _cp_is_passthrough_column(_column, [class, probability])), row_number() OVER () AS __cp_row,
        row(*COLUMNS(_cp_to_text_list(id))) AS __cp_id, COLUMNS([class]) AS __cp_class, COLUMNS([probability]) AS __cp_p
    FROM query_table(_cp_get_validated_value(CASE
        WHEN len(_cp_to_text_list(id)) = 0
            OR list_unique(_cp_lowercase_names(_cp_to_text_list(id) || [class, probability])) < len(_cp_to_text_list(id)) + 2
        THEN 'id, class and probability must name different columns. Name each once. [repeated_column]'
    END, '__cp_source'))
), __cp_expected_classes AS (
    SELECT if(classes IS NULL, list_distinct(seen), list_distinct(
        [_cp_parse_class(_name, seen[1]) FOR _name IN _cp_to_text_list(classes)]
    )) AS known
    FROM (SELECT list(DISTINCT _cp_cast_enum_to_text(__cp_class)) AS seen FROM __cp_long)
), __cp_ordered AS (
    SELECT list_sort([_cp_format_canonical_text(_entry) FOR _entry IN known], 'ASC', 'NULLS LAST') AS __cp_sorted,
        list_select(known, list_grade_up([_cp_make_class_sort_key(_entry) FOR _entry IN known], 'ASC', 'NULLS LAST'))
            AS __cp_classes,
        list_grade_up(
            list_grade_up([_cp_format_canonical_text(_entry) FOR _entry IN __cp_classes], 'ASC', 'NULLS LAST'), 'ASC',
                'NULLS LAST'
        ) AS __cp_positions
    FROM __cp_expected_classes, _cp_describe_table('__cp_source')
    WHERE _cp_raise_if_error(_cp_find_reserved_name_error(names)) AND _cp_raise_if_error(CASE
        WHEN len(known) < len(_cp_to_text_list(classes)) THEN concat(
            'classes must list different values of column ''', class, ''', got ',
            _cp_quote_list(_cp_to_text_list(classes)), '. [repeated_class]')
        WHEN coalesce(len(known), 0) < 2 THEN concat(
            'At least two classes are needed; got [', _cp_quote_list(known), ']. [too_few_classes]')
        WHEN len(known) > 5000 THEN format(
            '{:,} classes is over the limit of 5,000. Aggregate them into one list column. [over_limit]', len(known))
    END)
), __cp_grouped_by_id AS (
    SELECT first(COLUMNS(lambda _column: NOT starts_with(_column, '__cp_'))), min(__cp_row) AS __cp_first_row,
        first([unpack(COLUMNS(_cp_to_text_list(id))::VARCHAR)]) AS __cp_id_texts,
        first([unpack(alias(COLUMNS(_cp_to_text_list(id))))]) AS __cp_id_names,
        first(__cp_names) AS __cp_names, min(__cp_hashes) AS __cp_low, max(__cp_hashes) AS __cp_high,
        list_sort(list({formatted: _cp_format_canonical_text(__cp_class), p: __cp_p}), 'ASC', 'NULLS LAST') AS __cp_pairs
    FROM (
        SELECT *, [unpack(hash(COLUMNS(lambda _column: NOT starts_with(_column, '__cp_'))))] AS __cp_hashes,
            [unpack(alias(COLUMNS(lambda _column: NOT starts_with(_column, '__cp_'))))] AS __cp_names
        FROM __cp_long
    )
    GROUP BY __cp_id
), __cp_wide AS (
    SELECT *, [_pair.formatted FOR _pair IN __cp_pairs] AS __cp_actual_classes FROM __cp_grouped_by_id, __cp_ordered
    WHERE CASE WHEN __cp_actual_classes = __cp_sorted AND __cp_low = __cp_high THEN true ELSE _cp_raise_if_error(coalesce(
        _cp_format_group(__cp_id_names, __cp_id_texts) || ' ' || _cp_format_class_mismatch(__cp_actual_classes, __cp_sorted)
            || ' in column ''' || class
            || '''. Give each id one row for each class, with 0 for an omitted probability. [invalid_long_form_classes]',
        concat(
            'Column ''', [_name FOR _name, _index IN __cp_names IF __cp_low[_index] <> __cp_high[_index]][1],
            ''' varies within ', _cp_format_group(__cp_id_names, __cp_id_texts),
                '. Drop it, or add it to id. [column_varies_within_id]')
    )) END
)
SELECT COLUMNS(lambda _column: NOT starts_with(_column, '__cp_')), unnest(_cp_make_named_struct(
    probability, map(__cp_classes, [__cp_pairs[_index].p FOR _index IN __cp_positions])
))
FROM (FROM __cp_wide ORDER BY __cp_first_row ASC NULLS LAST);

COMMENT ON MACRO TABLE cp_from_long IS
'From one row for each id and class to one row for each id, with probability as a map from class to probability. Pass that column as probs.';
