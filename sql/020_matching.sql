-- Matching labels and groups between tables that store them in different types.

-- `type` is a type's name, as typeof() gives it.
CREATE OR REPLACE MACRO _cp_get_type_kind(type) AS CASE
    WHEN ends_with(type, ']') OR type SIMILAR TO '(STRUCT|MAP|UNION)\(.*' THEN 'nested'
    WHEN type SIMILAR TO '(VARCHAR|ENUM).*' THEN 'text'
    WHEN type SIMILAR TO '.*INT(EGER)?' THEN 'integer'
    WHEN type SIMILAR TO 'DOUBLE|FLOAT|DECIMAL.*' THEN 'float'
    WHEN type SIMILAR TO 'TIMESTAMP(_.*)?' THEN 'TIMESTAMP'
    ELSE type
END;

CREATE OR REPLACE MACRO _cp_is_numeric_type(type) AS
    type SIMILAR TO '\w*INT(EGER)?|DOUBLE|FLOAT|DECIMAL\([0-9,]*\)';

-- typeof(), but a constant for an untyped NULL too, which counts as VARCHAR.
CREATE OR REPLACE MACRO _cp_get_type(value) AS replace(typeof([value])[:-3], '"NULL"', 'VARCHAR');

CREATE OR REPLACE MACRO _cp_is_null_or_nan(value) AS
    (value IS NULL OR _cp_get_type(value) IN ('DOUBLE', 'FLOAT') AND isnan(try_cast(value AS DOUBLE)));

-- Casts `value` to the type with the constant name `type_name`. Without concat, CREATE MACRO rejects it.
CREATE OR REPLACE MACRO _cp_cast_to_type_name(value, type_name) AS
    cast_to_type(value, from_json('null', to_json(concat(type_name))));

-- Casts an ENUM or an untyped NULL to VARCHAR; other types are unchanged.
CREATE OR REPLACE MACRO _cp_cast_enum_to_text(value) AS
    _cp_cast_to_type_name(value, regexp_replace(_cp_get_type(value), '^ENUM.*\)$', 'VARCHAR', 's'));

-- The canonical text of a value in any type: 1, 1.0 and '1' all give '1'.
CREATE OR REPLACE MACRO _cp_format_canonical_text(value) AS CASE
    WHEN typeof(value) SIMILAR TO 'DOUBLE|FLOAT|DECIMAL.*\)'
        THEN regexp_replace(value::VARCHAR, '^-(0)\.0+$|\.0+$|(\.[0-9]*[1-9])0+$', '\1\2')
    WHEN typeof(value) SIMILAR TO 'TIMESTAMP(_.*)?' THEN regexp_replace(value::VARCHAR, ' 00:00:00$', '')
    ELSE value::VARCHAR
END;

CREATE OR REPLACE MACRO _cp_add_microseconds(instant, microseconds) AS
    make_timestamptz(epoch_us(instant) + microseconds);

-- A TIMESTAMPTZ as a TIMESTAMP in the session's time zone. A cast fails under disable_timestamptz_casts.
CREATE OR REPLACE MACRO _cp_get_local_time(instant) AS instant AT TIME ZONE current_setting('TimeZone');

-- A TIMESTAMP as a TIMESTAMPTZ. A repeated or skipped time takes the earlier UTC offset; a plain
-- cast would take the later one for a repeated time.
CREATE OR REPLACE MACRO _cp_localize_time(local_time) AS invoke(
    lambda _local, _earlier: if(_cp_get_local_time(_earlier) = _local, _earlier,
        _local AT TIME ZONE current_setting('TimeZone')),
    local_time,
    _cp_add_microseconds((local_time - INTERVAL 1 DAY) AT TIME ZONE current_setting('TimeZone'), 86400000000)
);

-- What _cp_format_canonical_text gives for the local DATE or TIMESTAMP (`kind`) of a TIMESTAMPTZ.
CREATE OR REPLACE MACRO _cp_format_local_time(instant, kind) AS
    if(
        kind = 'DATE', _cp_get_local_time(instant)::DATE::VARCHAR,
        replace(_cp_get_local_time(instant)::VARCHAR, ' 00:00:00', '')
    );

-- Converts canonical `text` from `kind` to `new_kind`; NULL if the conversion is inexact.
CREATE OR REPLACE MACRO _cp_convert_canonical_text(text, kind, new_kind) AS CASE
    WHEN new_kind IN (kind, 'text', '"NULL"') THEN text
    WHEN new_kind = 'BOOLEAN' AND kind = 'text' THEN CASE WHEN text IN ('true', 'false') THEN text END
    WHEN new_kind = 'BOOLEAN' THEN CASE text WHEN '1' THEN 'true' WHEN '0' THEN 'false' END
    WHEN new_kind IN ('integer', 'float') AND kind = 'BOOLEAN' THEN (text = 'true')::INTEGER::VARCHAR
    -- A date or naive time denotes local time in the session's zone.
    WHEN new_kind = 'TIMESTAMP WITH TIME ZONE' AND kind IN ('DATE', 'TIMESTAMP') THEN invoke(
        lambda _instant: CASE
            WHEN _cp_format_local_time(_instant, kind) = text THEN _instant::VARCHAR
        END,
        _cp_localize_time(try_cast(text AS TIMESTAMP))
    )
    WHEN kind = 'TIMESTAMP WITH TIME ZONE' AND new_kind IN ('DATE', 'TIMESTAMP') THEN invoke(
        lambda _local_text: CASE
            WHEN _cp_localize_time(_local_text::TIMESTAMP)::VARCHAR = text THEN _local_text
        END,
        _cp_format_local_time(try_cast(text AS TIMESTAMPTZ), new_kind)
    )
    WHEN text = CASE new_kind
        WHEN 'integer' THEN try_cast(text AS HUGEINT)::VARCHAR
        WHEN 'float' THEN regexp_replace(try_cast(text AS DOUBLE)::VARCHAR, '\.0$', '')
        WHEN 'DATE' THEN try_cast(text AS DATE)::VARCHAR
        WHEN 'TIMESTAMP' THEN replace(try_cast(text AS TIMESTAMP)::VARCHAR, ' 00:00:00', '')
    END THEN text
END;

CREATE OR REPLACE MACRO _cp_format_type_error(subject, text, type, other_type) AS concat(
    subject, ' has type ', type, ' in one table and ', other_type, ' in the other, and ',
    _cp_quote_value(text), ' has no exact counterpart. Cast the column to one type in both. [inexact_conversion]'
);

CREATE OR REPLACE MACRO _cp_find_nested_column_error(role, column_name, type) AS CASE
    WHEN _cp_get_type_kind(type) = 'nested' THEN concat(
        role, ' column ''', column_name, ''' has type ', type, if(
            role = 'Group', '. Group by plain columns. [nested_group_column]',
            '. Pass a plain column as unit. [invalid_auxiliary_type]'
        ))
END;

-- Removes differences in letter case and outer spaces; '' and 'nan' become NULL.
CREATE OR REPLACE MACRO _cp_normalize_text(text) AS
    nullif(nullif(lower(trim(nfc_normalize(text), E' \t\n\r' || chr(160))), ''), 'nan');

-- An error message if `text` differs from one of `known` only in letter case or spaces.
CREATE OR REPLACE MACRO _cp_find_near_match_error(subject, text, known) AS
    subject || '=''' || text || ''' is not known, but ' || subject || '=''' || known[
        list_position([_cp_normalize_text(_known) FOR _known IN known], _cp_normalize_text(text))
    ] || ''' is, and they differ only in letter case or spaces. Write them identically. [near_match]';

-- Formats a group as region='north', size='3'.
CREATE OR REPLACE MACRO _cp_format_group(names, texts) AS list_aggregate(
    [_name || '=' || _cp_quote_value(texts[_index]) FOR _name, _index IN names IF _name <> '__cp_none'],
    'string_agg', ', '
);

-- A list of texts as one value that compares and sorts quickly.
CREATE OR REPLACE MACRO _cp_make_group_key(texts) AS create_sort_key(texts, 'ASC NULLS LAST');

-- Binary search, which unlike a join keeps the rows in order: the last index in (start, stop] of
-- an ascending list whose item is below `value`, or `start`. `strides` is _cp_get_search_strides(stop - start).
CREATE OR REPLACE MACRO _cp_search_last_below(items, value, start, stop, strides) AS list_reduce(
    strides,
    lambda _low, _stride: CASE
        WHEN _low + _stride <= stop AND items[_low + _stride] < value THEN _low + _stride ELSE _low
    END,
    start::BIGINT
);

-- The powers of two up to `max_length`, from the largest down.
CREATE OR REPLACE MACRO _cp_get_search_strides(max_length) AS
    [1::BIGINT << _bit FOR _bit IN range(floor(log2(greatest(max_length, 1)))::BIGINT, -1, -1)];
