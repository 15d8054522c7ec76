-- cp_frames: conformal prediction sets in DuckDB. Install with: cat sql/*.sql | duckdb my.db
--
-- Errors and argument parsing. Macros that start with _cp_ are private. All files follow these conventions:
--   * A macro is expanded into its caller and can capture the caller's names. CTEs, and working columns
--     next to the user's, therefore start with __cp_, and lambda variables start with _.
--   * query_table(CASE ...) selects a CTE at bind time. The other CTEs are never bound, so a disabled
--     option has no cost.
--   * A public macro reads the user's tables through a CTE. Otherwise DuckDB reports a recursion
--     where such a table is a view that calls another of these macros.
--   * invoke(lambda ...) binds a value to a name, so that it is computed once. Planning time doubles with each
--     nested lambda, and an alias is expanded again wherever its own SELECT uses it, so large expressions take a subquery.
--   * Row order is preserved because rows are only joined to a single row, which holds lookup tables
--     as lists. Index such a list, but never slice it: a slice copies it for every row.
--   * User text only names a table or a column. No query is built from text.
--   * _cp_find_*_error returns a message or NULL. A message ends with its error code in brackets.

-- True if `error_message` is NULL; otherwise raises it. Use it in WHERE, where it cannot be pruned.
CREATE OR REPLACE MACRO _cp_raise_if_error(error_message) AS coalesce(error('cp_frames: ' || error_message), true);

-- `value`, or raises `error_message`. Inside query_table() it raises before any row is read.
CREATE OR REPLACE MACRO _cp_get_validated_value(error_message, value) AS CASE WHEN _cp_raise_if_error(error_message)
    THEN value END;

CREATE OR REPLACE MACRO _cp_quote_value(value) AS coalesce('''' || value::VARCHAR || '''', 'null');

CREATE OR REPLACE MACRO _cp_quote_list(items) AS concat(
    list_aggregate([_cp_quote_value(_item) FOR _item IN items[:8]], 'string_agg', ', '),
    CASE WHEN len(items) > 8 THEN ', ...' END
);

CREATE OR REPLACE MACRO _cp_has_null(items) AS list_position(items, NULL) IS NOT NULL;

-- An argument that may be one value, a list or NULL, as a list of text.
CREATE OR REPLACE MACRO _cp_to_text_list(names) AS CASE
    WHEN ends_with(typeof(names), ']') THEN coalesce(names::VARCHAR[], [])
    ELSE list_distinct([names::VARCHAR])
END;

CREATE OR REPLACE MACRO _cp_lowercase_names(names) AS [lower(_name) FOR _name IN names];

-- Casts through text, which rounds a long DECIMAL literal to the nearest DOUBLE.
CREATE OR REPLACE MACRO _cp_parse_number(value) AS try_cast(value::VARCHAR AS DOUBLE);

-- COLUMNS() rejects an empty list, so inputs get a NULL column __cp_none that is always selected.
CREATE OR REPLACE MACRO _cp_add_placeholder_column(names) AS _cp_to_text_list(names) || ['__cp_none'];

CREATE OR REPLACE MACRO _cp_get_column_or_placeholder(name) AS [coalesce(name::VARCHAR, '__cp_none')];

-- A name matches exactly, else in any letter case.
CREATE OR REPLACE MACRO _cp_find_name_indices(requested_names, names) AS invoke(
    lambda _names, _lowered, _requested: [
        coalesce(list_position(_names, _entry), list_position(_lowered, lower(_entry)))
        FOR _entry IN _requested
    ],
    names, _cp_lowercase_names(names), requested_names
);

CREATE OR REPLACE MACRO _cp_is_collation_binary() AS
    lower(current_setting('default_collation')) IN ('', 'binary', 'c', 'posix');

-- One row with the `names` and `types` of a table's columns. It reads no rows. Every table macro
-- calls it, so it also rejects a default collation, which would merge distinct groups and labels:
-- COLLATE cannot override that for a column of unknown type, or inside list functions.
CREATE OR REPLACE MACRO _cp_describe_table(source) AS TABLE
SELECT list(column_name) AS names, list(column_type) AS types
FROM (DESCRIBE FROM query_table(source))
HAVING _cp_raise_if_error(CASE WHEN NOT _cp_is_collation_binary() THEN concat(
    'default_collation is ', _cp_quote_value(current_setting('default_collation')), ', but labels and groups must be ',
    'compared by their bytes. Run RESET default_collation before this query. [non_binary_collation]')
END);

-- The single row of a table, for LEFT JOIN ... ON true to the user's rows. DuckDB buffers the join input
-- with the smaller estimated cardinality, and buffered rows lose their order. Its estimate for this one is 0.
CREATE OR REPLACE MACRO _cp_select_single_row(single_row) AS TABLE
SELECT __cp_single.* FROM range(0) POSITIONAL JOIN query_table(single_row) AS __cp_single;

-- A NULL struct with these field names. from_json is the one function that makes a type from
-- constants, which is how a macro names its output columns without building a query from text.
CREATE OR REPLACE MACRO _cp_make_null_struct(names, type) AS
    from_json('null', to_json(map(names, list_resize([type], len(names), type))));

-- A struct whose only field is called `name`. Unnest it to get a column of that name.
CREATE OR REPLACE MACRO _cp_make_named_struct(name, value) AS
    cast_to_type(row(value), replace_type(_cp_make_null_struct([name], 'BIT'), NULL::BIT, value));

-- `names` in the letter case of the table's columns, from the `type` of a struct of those columns.
CREATE OR REPLACE MACRO _cp_resolve_name_case(names, type) AS [
    coalesce(CASE WHEN strlen(_name) = length(_name) THEN
        nullif(regexp_extract(type, '(?i)(?:^STRUCT\(|, )"?(' || regexp_escape(_name) || ')"? ', 1), '')
    END, _name)
    FOR _name IN names
];

-- COLUMNS() yields the table's order; this puts the fields of `key` in the order of `names`.
CREATE OR REPLACE MACRO _cp_reorder_fields(key, names) AS
    coalesce(_cp_make_null_struct(_cp_resolve_name_case(names, typeof(key)), 'NULL'), key);

-- Levels are compared and ranked as integer billionths: floating point gets some ranks wrong.
CREATE OR REPLACE MACRO _cp_to_billionths(level) AS floor(level::DOUBLE * 1e9 + 0.5)::BIGINT;

CREATE OR REPLACE MACRO _cp_get_target(alpha) AS (1000000000 - _cp_to_billionths(alpha)) / 1e9;

CREATE OR REPLACE MACRO _cp_find_fraction_error(option, value) AS CASE
    WHEN NOT coalesce(floor(try_cast(value AS DOUBLE) * 1e9 + 0.5) BETWEEN 1 AND 999999999, false)
    THEN concat(
        option, ' := ', coalesce(value::VARCHAR, 'NULL'), ' must lie strictly between 0 and 1, at ',
        'least 1e-9 from either. It is a fraction of errors: write 10% as 0.1. [invalid_fraction]')
END;

CREATE OR REPLACE MACRO _cp_find_delta_error(delta) AS
    CASE WHEN delta IS NOT NULL THEN _cp_find_fraction_error('delta', delta) END;

CREATE OR REPLACE MACRO _cp_parse_alphas(alpha) AS
    list_sort([_cp_parse_number(_alpha) FOR _alpha IN _cp_to_text_list(alpha)], 'ASC', 'NULLS LAST');

CREATE OR REPLACE MACRO _cp_find_alphas_error(alpha) AS invoke(
    lambda _alphas: coalesce(
        list_any_value([_cp_find_fraction_error('alpha', _alpha) FOR _alpha IN _alphas]),
        CASE
            WHEN len(_alphas) > 100 THEN concat(
                len(_alphas), ' alphas is over the limit of 100. Use a coarser grid, or cp_p_values. [over_limit]')
            WHEN list_unique([_cp_to_billionths(_alpha) FOR _alpha IN _alphas]) < greatest(1, len(_alphas))
            THEN concat('alpha := ', _alphas::VARCHAR, ' must name at least one level, and each once. [repeated_alpha]')
        END
    ),
    _cp_to_text_list(alpha)
);

CREATE OR REPLACE MACRO _cp_find_choice_error(option, value, choices) AS CASE
    WHEN list_position(choices, value::VARCHAR) IS NULL THEN concat(
        option, ' := ', _cp_quote_value(value), ' is not known. Use one of ', choices::VARCHAR, '. [invalid_choice]')
END;

CREATE OR REPLACE MACRO _cp_find_output_name_error(name) AS CASE
    WHEN coalesce(name::VARCHAR, '') = '' OR starts_with(lower(name::VARCHAR), '__cp_') THEN concat(
        'name := ', _cp_quote_value(name), ' is not a valid column name. Choose another. [invalid_output_name]')
END;

-- Whether an input column is copied to a result that adds the columns `added`.
CREATE OR REPLACE MACRO _cp_is_passthrough_column(column_name, added) AS
    NOT starts_with(column_name, '__cp_') AND NOT list_contains(_cp_lowercase_names(added), lower(column_name));

CREATE OR REPLACE MACRO _cp_list_input_columns(probs, group_by, u, id, weight) AS
    _cp_to_text_list(probs) || _cp_to_text_list(group_by) || [u::VARCHAR, id::VARCHAR, weight::VARCHAR];

CREATE OR REPLACE MACRO _cp_find_overwrite_error(added, inputs) AS
    'name would overwrite the input ''' || list_intersect(_cp_lowercase_names(added), _cp_lowercase_names(inputs))[1]
    || '''. Choose another. [input_overwritten]';

CREATE OR REPLACE MACRO _cp_find_reserved_name_error(names) AS
    'Column ''' || [_name FOR _name IN names IF starts_with(lower(_name), '__cp_')][1]
    || ''' starts with __cp_, which is reserved for working columns. Rename it. [reserved_column_name]';

-- `reserved_names` lists the other columns of the result, in lower case.
CREATE OR REPLACE MACRO _cp_find_group_name_error(group_by, reserved_names) AS invoke(
    lambda _groups: coalesce(
        'Group column ''' || [
            _group FOR _group IN _groups IF starts_with(_group, 'cp_') OR list_contains(reserved_names, _group)
        ][1] || ''' has a name that the result uses itself. Rename it. [reserved_column_name]',
        CASE WHEN list_unique(_groups) < len(_groups) THEN
            concat('group_by names a column twice, or holds NULL: ', _groups::VARCHAR, '. Name each once. [repeated_column]')
        END
    ),
    _cp_lowercase_names(_cp_to_text_list(group_by))
);

CREATE OR REPLACE MACRO _cp_find_size_error(group_by, row_count, group_count, result_count) AS CASE
    WHEN row_count >= 100 AND group_count > 0.9 * row_count THEN format(
        'Grouping by {} gives nearly every one of {:,} rows a group of its own, as an id or a '
        'measurement would. Bin the column, or omit it. [nearly_unique_groups]',
        _cp_quote_list(_cp_to_text_list(group_by)), row_count::BIGINT)
    WHEN group_count > 5000000 THEN format(
        '{:,} groups is over the limit of 5,000,000. Use coarser groups. [over_limit]', group_count::BIGINT)
    WHEN result_count > 20000000 THEN format(
        '{:,} table rows (groups x classes x alphas) is over the limit of 20,000,000. '
        'Use coarser groups or fewer alphas, or drop per_class. [over_limit]', result_count::BIGINT)
END;
