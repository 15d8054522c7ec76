-- The gate's three rules. Each says how many rows of a group have to be covered.

CREATE OR REPLACE MACRO _cp_resolve_tolerance(rule, tolerance, task, alpha) AS CASE
    WHEN tolerance IS NOT NULL THEN _cp_parse_number(tolerance)
    WHEN rule <> 'test' THEN 0
    ELSE if(task = 'decisions', alpha / 2, 0.05e0)
END;

CREATE OR REPLACE MACRO _cp_find_rule_error(rule, tolerance, false_alarm, min_rows, strict, max_unchecked) AS coalesce(
    _cp_find_choice_error('rule', rule, ['test', 'observed', 'certified']),
    _cp_find_choice_error('strict', strict, ['true', 'false']),
    CASE
        WHEN tolerance IS NOT NULL AND NOT coalesce(_cp_parse_number(tolerance) >= 0 AND _cp_parse_number(tolerance) < 1, false)
            THEN concat('tolerance := ', tolerance::VARCHAR, ' must lie in [0, 1): write 5 points as 0.05. [invalid_tolerance]')
        WHEN coalesce(min_rows::VARCHAR, '') NOT SIMILAR TO '[1-9][0-9]{0,17}'
            THEN concat('min_rows := ', coalesce(min_rows::VARCHAR, 'NULL'),
                ' must be an integer of at least 1. [invalid_min_rows]')
        WHEN NOT coalesce(_cp_parse_number(max_unchecked) BETWEEN 0 AND 1, false) THEN concat(
            'max_unchecked := ', coalesce(max_unchecked::VARCHAR, 'NULL'),
                ' must lie in [0, 1]: write 50% as 0.5. [invalid_max_unchecked]')
    END,
    _cp_find_fraction_error('false_alarm', false_alarm)
);

-- `option` bounds the mean size of the predictions of `option_task`.
CREATE OR REPLACE MACRO _cp_find_max_size_error(option, value, option_task, task) AS CASE
    WHEN value IS NULL THEN NULL
    WHEN NOT coalesce(_cp_parse_number(value) > 0 AND isfinite(_cp_parse_number(value)), false)
        THEN concat(option, ' := ', value::VARCHAR, ' must be a finite number above 0. [invalid_max_size]')
    WHEN task <> option_task THEN _cp_format_task_option_error(option, 'these predictions')
END;

-- The minimum covered count that reaches a level, which is given in billionths.
CREATE OR REPLACE MACRO _cp_compute_required_count(n_rows, level)
    AS ((n_rows::HUGEINT * level + 999999999) // 1000000000)::BIGINT;

-- Converts the covered rows `required_count` among `effective_count` rows to those needed among `tested_count` rows.
CREATE OR REPLACE MACRO _cp_rescale_required_count(required_count, effective_count, tested_count) AS tested_count - least(
    tested_count, (((effective_count - required_count + 1)::HUGEINT * tested_count + effective_count - 1) // effective_count - 1)::BIGINT
);

-- The rows of `totals` with their p-values, the covered rows `required_count`, and the `rejection` if there are
-- fewer. These are NULL where no row is tested. The tests take the counts divided by the design effect.
-- A run row is tested if two or more groups are, and takes a tenth of `false_alarm`.
CREATE OR REPLACE MACRO _cp_apply_rule(totals, task, rule, tolerance, false_alarm) AS TABLE
WITH __cp_groups AS MATERIALIZED (
    SELECT *, row_number() OVER () AS id, 1000000000 - _cp_to_billionths(nominal_alpha) AS target_billionths,
        target_billionths - _cp_to_billionths(_cp_resolve_tolerance(rule, tolerance, task, nominal_alpha)) AS minimum_billionths,
        if(tested_count = 0, 0, greatest(1, floor(tested_count / coalesce(design_effect, 1) + 0.5)))::BIGINT AS effective_count,
        tested_count > 0 AND (scope = 'group' OR count_if(scope = 'group' AND tested_count > 0)
            OVER (PARTITION BY nominal_alpha) > 1)
            AS is_tested
    FROM query_table(totals)
    WHERE _cp_raise_if_error(CASE WHEN rule <> 'test' AND _cp_parse_number(tolerance) > _cp_get_target(nominal_alpha) - 1e-9 THEN concat(
        'tolerance must be less than 1 - alpha = ', _cp_get_target(nominal_alpha), ' when rule := ''', rule,
        '''; got tolerance := ', _cp_parse_number(tolerance), '. [tolerance_too_large]')
    END)
), __cp_tests AS MATERIALIZED (
    SELECT *, dense_rank() OVER (ORDER BY m ASC NULLS LAST, mean ASC NULLS LAST, variance_factor ASC NULLS LAST)
        AS distribution_id
    FROM (
        SELECT id, scope, kind, effective_count AS m,
            ((n_rows - covered)::HUGEINT * effective_count // tested_count)::BIGINT AS missed,
            -- The last factor resolves exact ties.
            if(scope = 'run', 0.1, 0.9)::DOUBLE * false_alarm * (1 + 1e-9) AS significance,
            if(kind = 'guarantee', report_row.mean / tested_count, greatest(minimum_billionths, 1) / 1e9) AS mean,
            if(kind = 'guarantee', report_row.variance_factor / tested_count / tested_count, 0) AS variance_factor,
            -- Where the tolerance takes the level to 0, no count is a shortfall.
            kind = 'level' AND minimum_billionths <= 0 AS is_vacuous
        FROM __cp_groups AS report_row, (SELECT unnest(['guarantee', 'level']) AS kind)
        WHERE is_tested
    )
), __cp_segments AS MATERIALIZED (
    FROM _cp_compute_segments('__cp_tests')
), __cp_p_values AS (
    SELECT * REPLACE (if(is_vacuous, 1, p) AS p) FROM _cp_add_tail_probabilities('__cp_tests', '__cp_segments')
), __cp_levels AS MATERIALIZED (
    -- The Clopper-Pearson bound reaches the level when so few misses would be rare at it.
    SELECT *, if(rule = 'certified', nextafter(1 - significance / test_count, 0), holm_level) AS level
    FROM _cp_add_holm_levels('__cp_p_values')
), __cp_outcomes AS (
    SELECT id, max(p) FILTER (kind = 'guarantee') AS p_value,
        max(p) FILTER (kind = 'level' AND rule = 'test') AS shortfall_p_value,
        max(m - critical_count) FILTER (kind = 'guarantee') AS guarantee_required,
        max(if(is_vacuous, 0, m - critical_count)) FILTER (kind = 'level') AS level_required
    FROM _cp_add_critical_counts('__cp_levels', '__cp_segments')
    GROUP BY id
)
SELECT *, n_rows - tested_count AS trivial, trivial + _cp_compute_required_count(tested_count, target_billionths)
    AS target_required, trivial + CASE
    WHEN NOT is_tested THEN NULL
    WHEN rule = 'test' THEN least(
        _cp_rescale_required_count(greatest(guarantee_required, level_required), effective_count, tested_count),
            target_required - trivial)
    WHEN rule = 'observed' THEN _cp_compute_required_count(tested_count, minimum_billionths)
    ELSE _cp_rescale_required_count(level_required + 1, effective_count, tested_count)
END AS required_count, CASE WHEN covered < required_count THEN CASE
    WHEN rule = 'observed' THEN 'below the level'
    WHEN rule = 'certified' THEN 'not certified'
    WHEN covered - trivial < _cp_rescale_required_count(guarantee_required, effective_count, tested_count)
        THEN 'broken guarantee'
    ELSE 'real shortfall'
END END AS rejection
FROM __cp_groups LEFT JOIN __cp_outcomes USING (id);
