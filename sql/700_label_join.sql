-- Joining true labels from a second table to the rows that have predictions.

CREATE OR REPLACE MACRO cp_join_labels(source, labels, "on", label := 'label') AS TABLE
WITH __cp_rows AS (
    SELECT *, struct_pack(*COLUMNS(_cp_to_text_list("on"))) AS __cp_key, row_number() OVER () AS __cp_row
    FROM query_table(source)
), __cp_labels AS (
    SELECT COLUMNS([label]), struct_pack(*COLUMNS(_cp_to_text_list("on"))) AS __cp_key
    FROM query_table(labels) WHERE COLUMNS(_cp_to_text_list("on")) IS NOT NULL
), __cp_duplicates AS (
    SELECT 'labels' AS role, __cp_key::VARCHAR AS key FROM __cp_labels GROUP BY __cp_key HAVING count(*) > 1
    UNION ALL
    SELECT 'predictions', __cp_key::VARCHAR FROM __cp_rows WHERE COLUMNS(_cp_to_text_list("on")) IS NOT NULL
    GROUP BY __cp_key HAVING count(*) > 1
)
SELECT __cp_rows.* EXCLUDE (__cp_key, __cp_row), __cp_labels.* EXCLUDE (__cp_key)
FROM __cp_rows LEFT JOIN __cp_labels USING (__cp_key)
WHERE (
    SELECT _cp_raise_if_error(min(
        'The ' || role || ' have several rows with ' || key
        || '. Keep one for each key, or add a column to "on". [duplicate_join_key]'
    )) FROM __cp_duplicates
) AND (
    SELECT _cp_raise_if_error(CASE WHEN list_contains(_cp_lowercase_names(names), lower(label)) THEN
        'The predictions already have the column ''' || label || '''. Drop it, or omit the labels. [label_in_both_tables]'
    END) FROM _cp_describe_table(source)
)
ORDER BY __cp_row ASC NULLS LAST;

COMMENT ON MACRO TABLE cp_join_labels IS
'Every row of source, with the column label from the row of labels that has the same values in the columns "on". A row without a match gets NULL, and a repeated key is an error.';
