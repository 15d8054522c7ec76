-- The calibration that was valid at each scored row's time. An *instant* is an index into a history's distinct
-- valid_from, ascending: 0 before the first, and always 1 for an undated calibration.

-- The settings that may differ between a history's calibrations, by alpha and instant.
CREATE OR REPLACE MACRO _cp_list_dated_settings(stored) AS TABLE
SELECT alpha, valid_from, "grouping", dense_rank() OVER (ORDER BY valid_from ASC NULLS LAST) AS instant, cp_settings.penalty,
    cp_settings.k_reg, cp_settings.delta, cp_settings.weight_max, cp_settings."precision", cp_settings.design_effect,
    CASE WHEN cp_settings.grouping_sets IS NULL OR cp_settings.group_by = cp_settings.grouping_sets[1]
        THEN cp_settings.fingerprints END AS fingerprints,
    valid_from IS NOT NULL AND cp_settings."window" IS NULL AS is_manual
FROM query_table(stored)
WHERE cp_settings IS NOT NULL;

-- A history's own time column decides, unless the table has it under another name.
CREATE OR REPLACE MACRO _cp_find_history_time_error(stored_time, names, "time", history_time) AS CASE
    WHEN stored_time IS NULL THEN CASE WHEN history_time IS NOT NULL THEN
        'history_time has no effect, because the calibration is not dated. Omit it. [unused_time]'
    END
    WHEN history_time IS NULL AND (
        "time" IS NULL
        OR lower("time"::VARCHAR) <> lower(stored_time) AND list_contains(_cp_lowercase_names(names), lower(stored_time))
    ) THEN replace(
        'The calibration is dated by column ''?'', and SQL cannot take column names from a table. Pass history_time := ''?'', '
        'or "time" := ''?'' to also split the report by period. [time_required]', '?', stored_time)
END;

-- One row: the columns of _cp_build_history_lookup, the `instant_times` in the type of the column `time`, and for
-- each instant the latest manual one up to it, in `restart_instants`.
CREATE OR REPLACE MACRO _cp_describe_history(source, stored, dated_settings, plan, "time") AS TABLE
SELECT * EXCLUDE (prototype), invoke(
    lambda _epochs: [_cp_from_epoch(_epoch, prototype) FOR _epoch IN _epochs], __cp_instants
) AS instant_times
FROM _cp_build_history_lookup(source, stored, "time"), (SELECT settings."time" IS NOT NULL AS is_history FROM query_table(plan)), (
    SELECT list(restart_instant ORDER BY instant ASC NULLS LAST) AS restart_instants
    FROM (
        SELECT DISTINCT instant, max(CASE WHEN is_manual THEN instant END) OVER (ORDER BY instant ASC NULLS LAST) AS restart_instant
        FROM query_table(dated_settings)
    )
), (
    SELECT _cp_make_time_prototype(any_value(COLUMNS(["time"]))) AS prototype FROM query_table(source) WHERE false
);

-- The rows of `source` with __cp_instant. `history` is NULL where the call names no time column.
CREATE OR REPLACE MACRO _cp_add_instant(source, history, "time") AS TABLE
WITH __cp_undated_rows AS (
    SELECT *, 1::BIGINT AS __cp_instant FROM query_table(source)
), __cp_dated_rows AS (
    SELECT * EXCLUDE (__cp_epoch, __cp_instants, __cp_instant_strides, __cp_is_history), CASE
        WHEN NOT __cp_is_history THEN 1
        WHEN __cp_epoch IS NOT NULL
            THEN _cp_search_last_below(__cp_instants, __cp_epoch, 0, len(__cp_instants), __cp_instant_strides)
        WHEN _cp_raise_if_error(_cp_format_null_time_error("time")) THEN 0
    END AS __cp_instant
    FROM (SELECT *, _cp_to_epoch(COLUMNS(["time"])) + 1 AS __cp_epoch FROM query_table(source)),
        (SELECT __cp_instants, __cp_instant_strides, is_history AS __cp_is_history FROM query_table(history))
)
FROM query_table(if(history IS NULL, '__cp_undated_rows', '__cp_dated_rows'));

-- A period ends at a manual recalibration, so that earlier rows do not count against it.
CREATE OR REPLACE MACRO _cp_split_periods_at_restarts(counts, history) AS TABLE
SELECT * EXCLUDE (__cp_restart_times) REPLACE (
    CASE WHEN __cp_time IS NOT NULL THEN greatest(__cp_time, __cp_restart_times[__cp_instant]) END AS __cp_time
)
FROM query_table(counts),
    (SELECT [instant_times[_instant] FOR _instant IN restart_instants] AS __cp_restart_times FROM query_table(history));
