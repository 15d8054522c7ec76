-- Additive counts of outcomes, in one scan of the scored rows: the parts that all tasks share.
--
-- A task's counts have the groups, __cp_time, __cp_instant, __cp_unit, __cp_cutoff, __cp_class and __cp_flags (NULL for
-- rows without a label) as keys, with __cp_rows and the list __cp_outcomes. An outcome is a struct of __cp_covered,
-- __cp_full (predictions that exclude nothing), __cp_covered_full, and the task's own fields __cp_sum_*.

-- The condition is a constant, so a column of another type is neither read nor cast.
CREATE OR REPLACE MACRO _cp_cast_number(value) AS
    CASE WHEN _cp_is_numeric_type(_cp_get_type(value)) THEN try_cast(value AS DOUBLE) END;

-- The rows of `source` with __cp_label, which is NULL for NaN, and the placeholder columns.
CREATE OR REPLACE MACRO _cp_add_label(source, label) AS TABLE
SELECT *, _cp_cast_to_type_name(
    CASE WHEN NOT _cp_is_null_or_nan(__cp_first) THEN __cp_first END, _cp_get_type(__cp_first)
) AS __cp_label
FROM (
    SELECT *, struct_extract_at(row(*COLUMNS(
        lambda _column: _cp_is_label_column(_column, label) OR _column = '__cp_none'
    )), 1) AS __cp_first
    FROM (SELECT *, NULL::BOOLEAN AS __cp_none, NULL::DATE AS __cp_no_time FROM query_table(source))
);

-- The calibration's classes: their `class_index`, their `text`, and their `value` in the type of the
-- labels of `scored`, which is NULL where that type has no such value.
CREATE OR REPLACE MACRO _cp_convert_classes(scored, plan) AS TABLE
SELECT class_index, text, invoke(lambda _text: try(cast_to_type(_text, prototype)),
    _cp_convert_canonical_text(text, kind, label_kind)) AS value
FROM (
    SELECT generate_subscripts(class_texts, 1) AS class_index, unnest(class_texts) AS text,
        _cp_get_type_kind(class_type) AS kind, _cp_get_type_kind(label_type) AS label_kind
    FROM query_table(plan)
) LEFT JOIN (SELECT __cp_label AS prototype FROM query_table(scored) LIMIT 0) ON true;

-- The rows of `scored` with __cp_cutoff: the largest of the `cutoffs` below the row's weight, or
-- -1. It is NULL without a finite weight. The weight column is selected by index, which reads every numeric
-- column, so each branch is joined to one row or to none: DuckDB skips the scan for none.
CREATE OR REPLACE MACRO _cp_add_weight_cutoff(scored, weight_cutoffs) AS TABLE
SELECT __cp_source_row.*, NULL::DOUBLE AS __cp_cutoff
FROM query_table(scored) AS __cp_source_row, (SELECT true FROM query_table(weight_cutoffs) WHERE weight_index IS NULL)
UNION ALL
SELECT * EXCLUDE (__cp_numbers, __cp_weight_index, __cp_cutoffs, __cp_strides), invoke(
    lambda _weight: CASE
        WHEN isfinite(_weight) AND _weight > __cp_cutoffs[1]
            THEN __cp_cutoffs[_cp_search_last_below(__cp_cutoffs, _weight, 0, len(__cp_cutoffs), __cp_strides)]
        WHEN isfinite(_weight) OR _weight < 0 THEN -1
    END,
    __cp_numbers[__cp_weight_index]
)
FROM (SELECT *, [unpack(_cp_cast_number(COLUMNS(*)))] AS __cp_numbers FROM query_table(scored)), (
    SELECT weight_index AS __cp_weight_index, cutoffs AS __cp_cutoffs,
        _cp_get_search_strides(len(cutoffs)) AS __cp_strides
    FROM query_table(weight_cutoffs) WHERE weight_index IS NOT NULL
);

CREATE OR REPLACE MACRO _cp_add_count_keys(scored, "time", every, unit) AS TABLE
SELECT *, _cp_truncate_to_period(COLUMNS([coalesce("time"::VARCHAR, '__cp_no_time')]), _cp_parse_period(every)) AS __cp_time,
    COLUMNS(_cp_get_column_or_placeholder(unit)) AS __cp_unit
FROM query_table(scored);

-- Every key costs time, so __cp_time, __cp_instant and __cp_unit are keys only if used.
CREATE OR REPLACE MACRO _cp_list_count_keys(groups, "time", is_dated, unit) AS
    groups || ['__cp_class', '__cp_flags', '__cp_cutoff']
        || list_where(['__cp_time', '__cp_instant', '__cp_unit'], ["time" IS NOT NULL, is_dated, unit IS NOT NULL]);

-- The rows of `counted`, which has __cp_none, with NULL in the keys that were not used.
CREATE OR REPLACE MACRO _cp_complete_count_keys(counted, "time", is_dated, unit) AS TABLE
FROM (
    FROM query_table(counted)
    UNION ALL BY NAME
    SELECT COLUMNS(list_where(
        ['__cp_none', '__cp_time', '__cp_instant', '__cp_unit'], [true, "time" IS NULL, NOT is_dated, unit IS NULL]
    ))
    FROM (SELECT NULL::BOOLEAN AS __cp_none, NULL::DATE AS __cp_time, NULL::BIGINT AS __cp_instant, NULL::BOOLEAN AS __cp_unit)
    WHERE false
)
WHERE _cp_raise_if_error(CASE WHEN unit IS NOT NULL AND __cp_unit IS NULL AND __cp_flags IS NOT NULL THEN
    concat('Unit column ''', unit, ''' holds null in a labelled row. Give every labelled row a unit. [null_unit]')
END);

-- The counts of `outcome_rows`, which has each row once for each alpha (`__cp_level_index`), with __cp_class,
-- __cp_is_labelled and a column for each field of an outcome. That also has __cp_excluded, the rows that the guarantee is
-- not about, and may have fields __cp_max_*.
CREATE OR REPLACE MACRO _cp_sum_row_outcomes(outcome_rows, groups, "time", is_dated, every, unit) AS TABLE
WITH __cp_level_sums AS (
    SELECT COLUMNS(_cp_list_count_keys(groups, "time", is_dated, unit)), __cp_level_index, count(*) AS __cp_rows,
        coalesce(sum(COLUMNS('^__cp_(covered|full|excluded|sum_)')), 0) AS '\0', max(COLUMNS('^__cp_(none|max_)'))
    FROM (
        SELECT *, CASE WHEN __cp_is_labelled THEN '' END AS __cp_flags
        FROM _cp_add_count_keys(outcome_rows, "time", every, unit)
    )
    GROUP BY ALL
), __cp_counted AS (
    SELECT COLUMNS(_cp_list_count_keys(groups, "time", is_dated, unit)), max(__cp_rows) AS __cp_rows,
        list(__cp_outcome ORDER BY __cp_level_index ASC NULLS LAST) AS __cp_outcomes, NULL::BOOLEAN AS __cp_none
    FROM (
        SELECT *, struct_pack(*COLUMNS('^__cp_(covered|full|excluded|sum_|max_)')) AS __cp_outcome FROM __cp_level_sums
    )
    GROUP BY ALL
)
FROM _cp_complete_count_keys('__cp_counted', "time", is_dated, unit);
