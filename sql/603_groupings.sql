-- Overlapping groups in the gate. Each row is counted once for each grouping, with `grouping` as one more group column.

CREATE OR REPLACE MACRO _cp_mask_group_column(value, names) AS CASE WHEN list_contains(names, lower(alias(value))) THEN value END;

-- The rows of `source` once for each grouping, with NULL in the columns of the others. __cp_cross_key has all of them.
CREATE OR REPLACE MACRO _cp_repeat_rows_by_grouping(source, grouping_sets) AS TABLE
SELECT COLUMNS(lambda _column: NOT list_contains(
    _cp_lowercase_names(_cp_list_group_columns(NULL, grouping_sets)) || ['grouping', '__cp_names', '__cp_grouping'], lower(_column)
)), _cp_mask_group_column(COLUMNS(_cp_list_group_columns(NULL, grouping_sets)), __cp_names) AS '\0',
    struct_pack(*COLUMNS(_cp_list_group_columns(NULL, grouping_sets))) AS __cp_cross_key, __cp_grouping AS "grouping"
FROM query_table(source), (
    SELECT _cp_lowercase_names(names) AS __cp_names, _cp_format_grouping(names) AS __cp_grouping
    FROM (SELECT unnest(_cp_parse_groupings(grouping_sets)) AS names)
);

-- The first grouping holds each row once. `group_key` is a struct of a report's groups, which start with `grouping`.
CREATE OR REPLACE MACRO _cp_is_first_grouping(group_key, grouping_sets) AS (
    grouping_sets IS NULL OR struct_extract_at(group_key, 1)::VARCHAR = _cp_format_grouping(_cp_parse_groupings(grouping_sets)[1])
);

-- The group columns that stand for `calibrated_by` with overlapping groups.
CREATE OR REPLACE MACRO _cp_list_calibrated_by(calibrated_by, grouping_sets) AS
    if(grouping_sets IS NULL, _cp_to_text_list(calibrated_by), ['grouping'] || _cp_list_group_columns(NULL, grouping_sets));
