{# The macros call each other through adapter.dispatch, which resolves them both in the package
   cp_frames and in a project that holds a copy of this file. #}


{# A value from YAML as a SQL constant. Text stays text, whatever quotes it holds. #}
{% macro default__cp_literal(value) -%}
    {%- if value is none -%}
        null
    {%- elif value is boolean or value is number -%}
        {{ value }}
    {%- elif value is string -%}
        '{{ value | replace("'", "''") }}'
    {%- else -%}
        [{% for item in value %}{{ adapter.dispatch('cp_literal', 'cp_frames')(item) }}{{ ", " if not loop.last }}{% endfor %}]
    {%- endif -%}
{%- endmacro %}


{# For on-run-start: creates the DuckDB macros from the files that match a path or glob.
   The default is the sql/ directory of the package that `dbt deps` installed. #}
{% macro cp_install(files=none) %}
    {% if execute %}
        {% set files = files or (invocation_args_dict.get("project_dir") or ".") ~ "/dbt_packages/cp_frames/sql/*.sql" %}
        {% set script = run_query(
            "select string_agg(content, '' order by filename asc) from read_text("
            ~ adapter.dispatch('cp_literal', 'cp_frames')(files) ~ ")"
        )[0][0] %}
        {% if not script %}
            {{ exceptions.raise_compiler_error(
                "No file matches " ~ files ~ ". Give cp_install the path of the cp_frames macros, "
                ~ "which `cp-frames sql > cp_frames.sql` writes. With the dbt package, set the "
                ~ "variable cp_frames_sql to that path."
            ) }}
        {% endif %}
        {# An older DuckDB cannot parse the whole script, so its version check runs first. #}
        {% set version_check, reset, _ = script.partition("RESET VARIABLE __cp_version_check;") %}
        {% if reset %}
            {% do run_query(version_check ~ reset) %}
        {% endif %}
        {{ return(script) }}
    {% endif %}
{% endmacro %}


{# A `ref()`, a `source()` or the path of a Parquet file, as a FROM clause. #}
{% macro default__cp_relation(table) -%}
    {{ adapter.dispatch('cp_literal', 'cp_frames')(table) if table is string else table }}
{%- endmacro %}


{# Selects the blocking rows of the report of the DuckDB macro `macro_name`. #}
{% macro default__cp_select_blocking_rows(macro_name, model, calibration, previous, options) %}
{% set report_query %}
with cp_tested as not materialized (select * from {{ model }})
{%- if calibration is not none %},
cp_tested_against as (select * from {{ adapter.dispatch('cp_relation', 'cp_frames')(calibration) }})
{%- endif %}
{%- if previous is not none %},
cp_previous_report as (select * from {{ adapter.dispatch('cp_relation', 'cp_frames')(previous) }})
{%- endif %}

select * from {{ macro_name }}(
    'cp_tested'{{ ", 'cp_tested_against'" if calibration is not none }}
    {{- ", previous := 'cp_previous_report'" if previous is not none }}
    {%- for option, value in options.items() %},
    "{{ option | replace('"', '""') }}" := {{ adapter.dispatch('cp_literal', 'cp_frames')(value) }}
    {%- endfor %}
)
{% endset %}

{#- dbt prints only a test's failure count, so the report is computed here once, to log its row counts.
    An ephemeral model cannot be queried yet: dbt injects its CTE after rendering. #}
{% if execute and flags.WHICH in ("build", "test", "retry") and "__dbt__cte__" not in report_query %}
    {% do run_query("create or replace temp table cp_coverage_report as " ~ report_query) %}
    {% set message = run_query("
        select format('{:,} of {:,} rows were checked.', coalesce(min(checked_count), 0), coalesce(min(row_count), 0))
        from (
            select sum(n_checked)::bigint as checked_count, sum(n_rows + n_unlabelled)::bigint as row_count
            from cp_coverage_report where scope = 'group' group by alpha" ~ (', "grouping"' if options.get("grouping_sets") else "") ~ "
        )
    ")[0][0] %}
    {% do log(this.name ~ ": " ~ message, info=true) %}
    select * from cp_coverage_report where blocks
{% else %}
    {{ report_query }} where blocks
{% endif %}
{% endmacro %}


{# Fails with the rows of cp_check that block the run. Every other argument is an option of cp_check. #}
{% test cp_coverage(model, calibration=none) %}
{{ config(store_failures=true) }}
{{ adapter.dispatch('cp_select_blocking_rows', 'cp_frames')("cp_check", model, calibration, none, kwargs) }}
{% endtest %}


{# The same for cp_monitor_coverage. `previous` is a table of its earlier reports. #}
{% test cp_monitor(model, calibration=none, previous=none) %}
{{ config(store_failures=true) }}
{{ adapter.dispatch('cp_select_blocking_rows', 'cp_frames')("cp_monitor_coverage", model, calibration, previous, kwargs) }}
{% endtest %}
