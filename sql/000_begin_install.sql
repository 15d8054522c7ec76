-- cp_frames: conformal prediction sets in DuckDB. Install with: cat sql/*.sql | duckdb my.db
--
-- EXPORT DATABASE writes macros in an order that IMPORT DATABASE can replay only if their
-- dependencies were recorded, so this file enables the setting that records them.
-- 999_end_install.sql restores it.

-- By default the `duckdb` program continues after an error. It does not nest comments, so it runs
-- the `.bail on` below. The SQL parser nests them, so other clients read the 3 lines as a comment.
/* /* */
.bail on
-- */

-- Clients that parse a whole script before running it run the text up to this RESET separately.
SET VARIABLE __cp_version_check = (
    SELECT error(
        'cp_frames: the macros need DuckDB 2.0 or later, but this is DuckDB ' || version()
        || '. Upgrade DuckDB and install again. [unsupported_duckdb_version]'
    )
    WHERE regexp_matches(version(), '^v?[01][.]')
);
RESET VARIABLE __cp_version_check;

-- DuckDB cannot replace a macro that has a recorded dependent. Raise before anything changes.
SET VARIABLE __cp_dependency_check = (
    WITH macros AS (
        SELECT function_oid AS oid, function_name AS name FROM duckdb_functions()
        WHERE database_name = current_database() AND schema_name = current_schema()
            AND regexp_matches(function_name, '^_?cp_')
    ), other_objects(oid, name) AS (
        SELECT function_oid, function_name FROM duckdb_functions()
        WHERE NOT internal AND function_oid NOT IN (SELECT oid FROM macros)
        UNION ALL SELECT table_oid, table_name FROM duckdb_tables()
        UNION ALL SELECT view_oid, view_name FROM duckdb_views()
    )
    SELECT error(
        'cp_frames: the macros cannot be replaced or dropped, because DuckDB recorded these '
        || 'dependents: '
        || string_agg(DISTINCT other_objects.name, ', ' ORDER BY other_objects.name ASC NULLS LAST)
        || '. Drop them and run this script again. After an installation, recreate them.'
        || ' [recorded_dependents]'
    )
    FROM duckdb_dependencies()
    JOIN macros ON macros.oid = objid
    JOIN other_objects ON other_objects.oid = refobjid
);
RESET VARIABLE __cp_dependency_check;

SET VARIABLE __cp_previous_setting = current_setting('enable_macro_dependencies');
SET enable_macro_dependencies = true;

