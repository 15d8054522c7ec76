-- Matching new rows to the classes, groups and draws of a stored table.

CREATE OR REPLACE MACRO _cp_find_draws_error(is_required, purpose, u, id) AS CASE
    WHEN NOT is_required THEN CASE WHEN u IS NOT NULL THEN 'u' WHEN id IS NOT NULL THEN 'id' END
        || ' has no effect without ' || purpose || '. Omit the former, or add the latter. [unused_draw_option]'
    WHEN (u IS NULL) = (id IS NULL) THEN purpose || ' needs exactly one of u (a column of uniform draws) '
        'and id (integers or text), so that a row draws the same number in any batch. [one_draw_source_required]'
END;

CREATE OR REPLACE MACRO _cp_find_last_label_error(include_last_label, method) AS CASE
    WHEN include_last_label::VARCHAR <> 'true' AND NOT _cp_is_randomized(method) THEN concat(
        'include_last_label has no effect with method ''', method,
        '''. Omit it, or calibrate with one of ',
        [_method FOR _method IN _cp_list_methods() IF _cp_is_randomized(_method)]::VARCHAR, '. [option_unused_by_method]')
END;

-- The class of each column or field: as at calibration, else its name without the prefix.
CREATE OR REPLACE MACRO _cp_resolve_stored_class_names(names, settings, texts) AS invoke(
    lambda _name_indices: [
        coalesce(
            texts[_name_indices[_index]],
            if(starts_with(_name, settings.prefix), _name[length(settings.prefix) + 1:], _name)
        ) FOR _name, _index IN names
    ],
    _cp_find_name_indices(names, settings.probs_names)
);

-- The single row of `header`, with the columns of _cp_resolve_classes for the new rows. `classes` and
-- `prefix` default to the header's `settings`. __cp_slack widens the comparisons of scores, so that
-- a change of precision drops no tied label.
CREATE OR REPLACE MACRO _cp_describe_new_rows(source, header, probs, classes, prefix) AS TABLE
WITH __cp_named AS (
    SELECT stored.*, probabilities.*, settings.classes[1] AS prototype, settings.classes::VARCHAR[] AS texts,
        settings.transform AS __cp_transform, coalesce(settings.multi_label, false) AS __cp_multi_label,
        CASE
            WHEN given IS NOT NULL THEN given
            WHEN prefix <> '' THEN [_name[length(prefix) + 1:] FOR _name IN probabilities.names]
            WHEN probabilities.names IS NOT NULL THEN _cp_resolve_stored_class_names(probabilities.names, settings, texts)
            WHEN layout = settings.layout AND layout <> 'struct'
                THEN list_select(texts, list_grade_up(settings.probs_positions, 'ASC', 'NULLS LAST'))
            -- No row has the struct's fields, so they cannot be mismatched.
            WHEN layout = 'struct' THEN texts
            WHEN layout = 'label_scores' THEN texts
        END AS class_names,
        CASE WHEN layout = 'columns' AND given IS NULL AND prefix IS NULL AND settings.prefix <> '' THEN [
            _name FOR _name, _index IN source_schema.names
            IF starts_with(lower(_name), lower(settings.prefix)) AND source_schema.types[_index] IN ('DOUBLE', 'FLOAT')
                AND NOT list_contains(_cp_lowercase_names(probabilities.names), lower(_name))
        ][1] END AS added
    FROM query_table(header) AS stored, _cp_resolve_layout(source, probs, classes, prefix) AS probabilities,
        _cp_describe_table(source) AS source_schema
    WHERE _cp_raise_if_error(_cp_find_reserved_name_error(source_schema.names))
), __cp_compared AS (
    SELECT *, CASE WHEN __cp_classes <> settings.classes THEN __cp_classes::VARCHAR[] END AS new_classes
    FROM _cp_resolve_classes('__cp_named')
)
SELECT * EXCLUDE (texts, added, new_classes),
    if(_cp_is_calibrated(settings.method), _cp_get_precision_slack(settings."precision", __cp_precision), 0) AS __cp_slack
FROM __cp_compared
WHERE _cp_raise_if_error(CASE
    WHEN new_classes IS NOT NULL THEN invoke(
        lambda _new, _missing: coalesce(_cp_find_near_match_error('class', _new[1], texts), concat(
            'The probabilities have different classes than the calibration: [', _cp_quote_list(_new),
            '] are new, and [', _cp_quote_list(_missing),
            '] are missing. Calibrate again with the model''s current classes. ',
            if(__cp_layout.kind = 'struct' AND len(_missing) = 0, '[uncalibrated_class_field]', '[class_mismatch]'))),
        [_class FOR _class IN new_classes IF NOT list_contains(texts, _class)],
        [_class FOR _class IN texts IF NOT list_contains(new_classes, _class)]
    )
    ELSE 'Column ''' || added || ''' looks like a class that the calibration lacks. Calibrate again with '
        'it, or pass prefix := ''' || settings.prefix || ''' if it is not a probability. [uncalibrated_class_column]'
END);

-- One row that pairs the `group_columns` of `source`, in table order, with the key columns of `stored`.
-- `stored_indices` is NULL for a column that is not among the `stored_groups`.
CREATE OR REPLACE MACRO _cp_pair_group_columns(source, stored, group_columns, stored_groups) AS TABLE
WITH __cp_source_groups AS (
    SELECT COLUMNS(group_columns) FROM query_table(source)
), __cp_stored_groups AS (
    SELECT unnest(__cp_key) FROM query_table(stored)
), __cp_paired AS (
    SELECT source_schema.types, [if(list_contains(used, lower(_name)), _name, '__cp_none')
        FOR _name IN source_schema.names] AS source_names,
        _cp_find_name_indices([nullif(_name, '__cp_none') FOR _name IN source_names], known.names) AS stored_indices,
        [known.types[_index] FOR _index IN stored_indices] AS stored_types
    FROM _cp_describe_table('__cp_source_groups') AS source_schema, _cp_describe_table('__cp_stored_groups') AS known,
        (SELECT _cp_lowercase_names(stored_groups) AS used)
)
SELECT {
    names: source_names, stored_indices: stored_indices, types: types, kinds: [_cp_get_type_kind(_type) FOR _type IN types],
    stored_types: stored_types, stored_kinds: [_cp_get_type_kind(_type) FOR _type IN stored_types]
} AS column_pairs
FROM __cp_paired;

-- Each group of `stored`: its key, its `group_index` in key order, and its canonical `texts` in the new rows' types.
CREATE OR REPLACE MACRO _cp_list_known_groups(stored, column_pairing) AS TABLE
SELECT __cp_key, row_number() OVER (ORDER BY __cp_key ASC NULLS LAST) AS group_index, [
    CASE WHEN formatted[_stored_index] IS NOT NULL THEN coalesce(
        _cp_convert_canonical_text(formatted[_stored_index], column_pairs.stored_kinds[_item_index],
            column_pairs.kinds[_item_index]),
        error('cp_frames: ' || _cp_format_type_error(
            'Group column ''' || column_pairs.names[_item_index] || '''', formatted[_stored_index],
                column_pairs.stored_types[_item_index], column_pairs.types[_item_index]
        ))
    ) END FOR _stored_index, _item_index IN column_pairs.stored_indices
] AS texts
FROM (
    SELECT __cp_key, [unpack(_cp_format_canonical_text(COLUMNS(* EXCLUDE (__cp_key))))] AS formatted
    FROM (SELECT unnest(__cp_key), __cp_key FROM (SELECT DISTINCT __cp_key FROM query_table(stored)))
), query_table(column_pairing);

-- One row with the sorted lists in which _cp_add_group_index looks up a group, exactly and after normalization.
CREATE OR REPLACE MACRO _cp_build_group_lookup(source, stored, group_by) AS TABLE
WITH __cp_column_pairs AS (
    FROM _cp_pair_group_columns(source, stored, _cp_to_text_list(group_by), _cp_to_text_list(group_by))
), __cp_sorted AS (
    SELECT list_sort(list({key: _cp_make_group_key(texts), group_index: group_index}), 'ASC', 'NULLS LAST') AS exact,
        list_sort(
            list({key: _cp_make_group_key([_cp_normalize_text(_text) FOR _text IN texts]), texts: texts}), 'ASC', 'NULLS LAST'
        ) AS normalized
    FROM _cp_list_known_groups(stored, '__cp_column_pairs')
)
SELECT [_entry.key FOR _entry IN exact] AS __cp_keys, [_entry.group_index FOR _entry IN exact] AS __cp_numbers,
    [_entry.key FOR _entry IN normalized] AS __cp_normalized_keys,
        [_entry.texts FOR _entry IN normalized] AS __cp_normalized_texts,
    _cp_get_search_strides(len(exact)) AS __cp_group_strides, column_pairs AS __cp_group_columns
FROM __cp_sorted, __cp_column_pairs;

-- The index of `key` in the ascending list `keys`, or NULL.
CREATE OR REPLACE MACRO _cp_search_key(keys, key, strides) AS invoke(
    lambda _key: CASE WHEN len(keys) <= 64 THEN list_position(keys, _key) ELSE invoke(
        lambda _next: CASE WHEN keys[_next] = _key THEN _next END,
        _cp_search_last_below(keys, _key, 0, len(keys), strides) + 1
    ) END,
    key
);

-- An unseen group is an error if it has a `near_match` (a known group that differs only in letter case or
-- spaces), if it has no exact value in the stored type, or if `unseen` is 'error'.
CREATE OR REPLACE MACRO _cp_find_unseen_group_error(texts, near_match, columns, unseen) AS CASE
    WHEN near_match IS NOT NULL THEN concat(
        _cp_format_group(columns.names, texts), ' is not known, but ', _cp_format_group(columns.names, near_match),
        ' is, and they differ only in ',
        if(list_count(texts) = list_count(near_match), 'letter case or spaces', 'how a missing value is written'),
        '. Write them identically. [near_match]')
    ELSE coalesce(
        list_any_value([
            CASE WHEN columns.kinds[_index] = 'text' AND _text IS NOT NULL
                AND _cp_convert_canonical_text(_text, 'text', columns.stored_kinds[_index]) IS NULL
            THEN _cp_format_type_error(
                'Group column ''' || columns.names[_index] || '''', _text, columns.types[_index], columns.stored_types[_index]
            ) END FOR _text, _index IN texts
        ]),
        CASE WHEN unseen = 'error' THEN concat(
            'The calibration has no rows of the group ', _cp_format_group(columns.names, texts),
            '. Calibrate with rows of it, or pass unseen := ''all'' to give such rows every label. [unseen_group]')
        END
    )
END;

-- One row: a hash table __cp_slots of indices into the __cp_keys of `lookup`. Of colliding keys it holds the first.
CREATE OR REPLACE MACRO _cp_build_key_slots(lookup) AS TABLE
WITH __cp_sized AS (
    SELECT __cp_keys, least(16 * len(__cp_keys) + 1, 262145) AS slot_count FROM query_table(lookup)
), __cp_occupied AS (
    SELECT (hash(key) % slot_count::UBIGINT)::BIGINT AS slot, min(key_index) AS key_index
    FROM (SELECT slot_count, unnest(__cp_keys) AS key, generate_subscripts(__cp_keys, 1) AS key_index FROM __cp_sized)
    GROUP BY ALL
)
SELECT list(key_index ORDER BY slot ASC NULLS LAST) AS __cp_slots
FROM (SELECT unnest(range(slot_count)) AS slot FROM __cp_sized) LEFT JOIN __cp_occupied USING (slot);

-- The rows of `source` with __cp_group_index: the index of their group in `stored`, or NULL if it is unseen.
CREATE OR REPLACE MACRO _cp_add_group_index(source, stored, group_by, unseen) AS TABLE
WITH __cp_ungrouped AS (
    SELECT *, 1::BIGINT AS __cp_group_index FROM query_table(source)
), __cp_index AS (
    -- Nested, because a materialized CTE above the rows gives them an estimate of 0: see _cp_select_single_row.
    WITH __cp_sorted_keys AS (FROM _cp_build_group_lookup(source, stored, group_by))
    FROM __cp_sorted_keys, _cp_build_key_slots('__cp_sorted_keys')
), __cp_hashed AS (
    SELECT *, __cp_slots[(hash(__cp_text_key) % len(__cp_slots)::UBIGINT)::BIGINT + 1] AS __cp_key_index
    FROM (
        SELECT *, _cp_make_group_key(__cp_texts) AS __cp_text_key
        FROM (SELECT *, [unpack(_cp_format_canonical_text(COLUMNS(_cp_to_text_list(group_by))))] AS __cp_texts
            FROM query_table(source))
    ) LEFT JOIN _cp_select_single_row('__cp_index') ON true
), __cp_looked_up AS (
    SELECT * EXCLUDE (__cp_slots, __cp_text_key, __cp_key_index), __cp_numbers[CASE
        WHEN __cp_keys[__cp_key_index] = __cp_text_key THEN __cp_key_index
        WHEN __cp_key_index IS NOT NULL THEN _cp_search_key(__cp_keys, __cp_text_key, __cp_group_strides)
    END] AS __cp_group_index
    FROM __cp_hashed
), __cp_grouped AS (
    SELECT * EXCLUDE (
        __cp_texts, __cp_keys, __cp_numbers, __cp_normalized_keys, __cp_normalized_texts, __cp_group_strides, __cp_group_columns
    )
    FROM __cp_looked_up
    WHERE CASE WHEN __cp_group_index IS NOT NULL THEN true ELSE invoke(
        lambda _near_match: _cp_raise_if_error(_cp_find_unseen_group_error(__cp_texts, _near_match, __cp_group_columns,
            unseen)),
        __cp_normalized_texts[_cp_search_key(
            __cp_normalized_keys, _cp_make_group_key([_cp_normalize_text(_text) FOR _text IN __cp_texts]), __cp_group_strides
        )]
    ) END
)
FROM query_table(if(len(_cp_to_text_list(group_by)) > 0, '__cp_grouped', '__cp_ungrouped'));
