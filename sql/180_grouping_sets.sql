-- Overlapping groups: a calibration for each grouping, in one table.

-- A list of lists of column names. A flat list has a grouping for each name.
CREATE OR REPLACE MACRO _cp_parse_groupings(grouping_sets) AS CASE
    WHEN ends_with(typeof(grouping_sets), '[][]') THEN try_cast(grouping_sets AS VARCHAR[][])
    ELSE [[_name] FOR _name IN _cp_to_text_list(grouping_sets)]
END;

-- The columns of all `groupings`, in order of first appearance.
CREATE OR REPLACE MACRO _cp_list_grouping_columns(groupings) AS invoke(
    lambda _names: list_filter(_names, lambda _name, _index: list_position(_cp_lowercase_names(_names), lower(_name)) = _index),
    flatten(groupings)
);

-- The value of the column `grouping`.
CREATE OR REPLACE MACRO _cp_format_grouping(names) AS coalesce(list_aggregate(names, 'string_agg', ', '), '');

-- The group columns of a call. A public macro passes them to the steps that take group_by.
CREATE OR REPLACE MACRO _cp_list_group_columns(group_by, grouping_sets) AS
    _cp_list_grouping_columns([_cp_to_text_list(group_by)] || _cp_parse_groupings(grouping_sets));

CREATE OR REPLACE MACRO _cp_find_grouping_sets_error(grouping_sets, group_by, weight, "time") AS CASE
    WHEN grouping_sets IS NULL THEN NULL
    ELSE coalesce(
        'grouping_sets cannot be combined with '
            || CASE WHEN group_by IS NOT NULL THEN 'group_by' WHEN weight IS NOT NULL THEN 'weight' WHEN "time" IS NOT NULL THEN '"time"' END
            || '. Omit one. [option_with_grouping_sets]',
        invoke(
            lambda _groupings: CASE
                WHEN len(_groupings) > 32 THEN concat(len(_groupings), ' groupings is over the limit of 32. Use fewer. [over_limit]')
                WHEN len(_groupings) = 0 OR list_unique([
                    list_sort(_cp_lowercase_names(_names), 'ASC', 'NULLS LAST') FOR _names IN _groupings
                    IF len(_names) > 0 AND list_unique(_cp_lowercase_names(_names)) = len(_names)
                ]) < len(_groupings) THEN concat(
                    'grouping_sets := ', _groupings::VARCHAR, ' must list different groupings, each a list of different ',
                    'column names, as in [[''sex''], [''race'', ''age'']]. [invalid_grouping_sets]')
            END,
            _cp_parse_groupings(grouping_sets)
        )
    )
END;

-- The rows of `scored` once for each grouping, whose index is __cp_block. The other groupings' keys are NULL.
CREATE OR REPLACE MACRO _cp_expand_groupings(scored, group_by, grouping_sets) AS TABLE
SELECT COLUMNS(lambda _column: starts_with(_column, '__cp_')),
    struct_pack(*COLUMNS(_cp_add_placeholder_column(group_by))) AS __cp_key
FROM (
    SELECT __cp_scored_row.* EXCLUDE (__cp_key), __cp_block, CASE
        WHEN list_contains(__cp_grouping_names, lower(alias(COLUMNS(* EXCLUDE (__cp_scored_row, __cp_block, __cp_grouping_names)))))
        THEN COLUMNS(* EXCLUDE (__cp_scored_row, __cp_block, __cp_grouping_names))
    END
    FROM (SELECT __cp_scored_row, unnest(__cp_key) FROM query_table(scored) AS __cp_scored_row), (
        SELECT _cp_lowercase_names(groupings[__cp_block]) AS __cp_grouping_names, __cp_block
        FROM (SELECT _cp_parse_groupings(grouping_sets) AS groupings, unnest(generate_series(1, len(groupings))) AS __cp_block)
    )
);
