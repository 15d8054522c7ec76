-- The options that date a calibration, or make it a rolling history.

CREATE OR REPLACE MACRO _cp_get_instant_type(valid_from) AS CASE
    WHEN _cp_is_time_type(_cp_get_type(valid_from)) THEN _cp_get_type(valid_from)
    WHEN length(valid_from::VARCHAR) <= 10 THEN 'DATE'
    WHEN regexp_matches(valid_from::VARCHAR, ':.*[-+Z]') THEN 'TIMESTAMPTZ'
    ELSE 'TIMESTAMP'
END;

CREATE OR REPLACE MACRO _cp_parse_instant(valid_from) AS
    try(_cp_cast_to_type_name(valid_from::VARCHAR, _cp_get_instant_type(valid_from)));

CREATE OR REPLACE MACRO _cp_format_rolling_error(feature) AS
    'A rolling history ("window") cannot use ' || feature
    || '. Drop that, or date each calibration with valid_from and stack them. [unsupported_in_window]';

CREATE OR REPLACE MACRO _cp_find_dating_error("time", valid_from, every, "window", learning_rate, label_time, previous) AS CASE
    WHEN coalesce(
        "time"::VARCHAR, valid_from::VARCHAR, every::VARCHAR, "window"::VARCHAR, learning_rate::VARCHAR, label_time::VARCHAR,
        previous::VARCHAR
    ) IS NULL THEN NULL
    WHEN "time" IS NULL OR typeof("time") <> 'VARCHAR' OR (valid_from IS NULL) = ("window" IS NULL) THEN
        'A dated calibration needs "time" and exactly one of valid_from (one calibration) and "window" '
        '(a rolling history). [incomplete_dating]'
    WHEN "window" IS NULL THEN coalesce(
        CASE
            WHEN every IS NOT NULL THEN 'every'
            WHEN learning_rate IS NOT NULL THEN 'learning_rate'
            WHEN label_time IS NOT NULL THEN 'label_time'
            WHEN previous IS NOT NULL THEN 'previous'
        END || ' has no effect without "window". Drop it, or add that. [option_without_window]',
        CASE WHEN NOT coalesce(isfinite(_cp_parse_instant(valid_from)), false) THEN concat(
            'valid_from := ', _cp_quote_value(valid_from),
            ' must be a DATE or a TIMESTAMP, or ISO text such as ''2025-03-31''. [invalid_valid_from]')
        END
    )
    WHEN NOT coalesce(typeof("window") LIKE '%INT%' AND _cp_parse_number("window") BETWEEN 1 AND 2147483647, false) THEN
        concat('"window" := ', _cp_quote_value("window"), ' must be a number of periods, from 1. [invalid_window]')
    WHEN learning_rate IS NOT NULL AND NOT coalesce(_cp_parse_number(learning_rate) BETWEEN 0 AND 1e308, false) THEN concat(
        'learning_rate := ', _cp_quote_value(learning_rate), ' must be a finite number of at least 0. [invalid_learning_rate]')
    WHEN _cp_parse_number(learning_rate) IS DISTINCT FROM 0 THEN
        'A rolling history adapts its alpha by default, which needs Python or the cp-frames command; SQL applies the '
        'resulting table. Pass learning_rate := 0 for a history without adaptation. [adaptation_needs_python]'
    ELSE _cp_find_choice_error('every', coalesce(every::VARCHAR, 'day'), _cp_list_periods())
END;

-- One row: `valid_from` in the type of the column `time`, or in its own type if `source` lacks that column.
CREATE OR REPLACE MACRO _cp_align_valid_from(source, "time", valid_from) AS TABLE
WITH __cp_prototype AS (
    SELECT any_value(#1) AS prototype, _cp_parse_instant(valid_from) AS instant
    FROM (
        SELECT COLUMNS(lambda _column: lower(_column) IN (lower("time"::VARCHAR), '__cp_instant'))
        FROM (SELECT *, _cp_cast_to_type_name(NULL, _cp_get_instant_type(valid_from)) AS __cp_instant
            FROM query_table(source))
    )
    WHERE false
)
SELECT _cp_from_epoch(
    _cp_align_epoch(_cp_to_epoch(instant), typeof(instant), typeof(prototype)), _cp_make_time_prototype(prototype)
) AS __cp_valid_from
FROM __cp_prototype
WHERE _cp_raise_if_error(_cp_find_time_type_error("time", typeof(prototype), typeof(instant)));
