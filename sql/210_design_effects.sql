-- Design effects: by what factor dependent or weighted rows inflate the variance of a miss rate.

-- Aggregate over units, each with its `row_count`, the sum of its weights in `total`, that of its
-- misses in `missed`, and that of its squared weights in `squares`. The sums are integers, so the
-- result does not depend on row order.
CREATE OR REPLACE MACRO _cp_estimate_design_effect(row_count, total, missed, squares) AS CASE
    WHEN count(*) = 1 THEN sum(row_count)::DOUBLE
    WHEN sum(missed) IN (0, sum(total)) THEN 1
    ELSE invoke(
        lambda _unit_count, _rate, _miss_squares, _products, _hit_squares, _squares: greatest(
            1, _unit_count / (_unit_count - 1) * (
                (1 - _rate) ** 2 * _miss_squares - 2 * _rate * (1 - _rate) * _products + _rate ** 2 * _hit_squares
            ) / (_squares * _rate * (1 - _rate))
        ),
        count(*)::DOUBLE, sum(missed)::DOUBLE / sum(total)::DOUBLE, sum(missed * missed)::DOUBLE,
        sum(missed * (total - missed))::DOUBLE, sum((total - missed) * (total - missed))::DOUBLE, sum(squares)::DOUBLE
    )
END;

-- `calibration_rows` with their `cp_design_effect`, and the `design_effect` of their alpha. `scored` has the
-- scored rows, and `strata` the thresholds before per_class := 'max' combines them.
CREATE OR REPLACE MACRO _cp_add_design_effects(calibration_rows, strata, scored, by_class, unit, weight) AS TABLE
WITH __cp_strata AS MATERIALIZED (
    SELECT row_number() OVER () AS stratum_index, block, key, class_index, level, threshold, weight_max
    FROM query_table(strata) WHERE NOT pooled
), __cp_row_units AS NOT MATERIALIZED (
    SELECT stratum_index, block, level, __cp_unit, 1 AS row_count,
        if(weight IS NULL, 1, _cp_to_weight_units(__cp_weight, weight_max))::HUGEINT AS total,
        if(__cp_score > threshold, total, 0) AS missed, total * total AS squares
    FROM query_table(scored) JOIN __cp_strata ON block = __cp_block AND key IS NOT DISTINCT FROM __cp_key
        AND class_index = if(by_class, __cp_class_index, 0) AND coalesce(__cp_alpha, level) = level
    WHERE __cp_score IS NOT NULL
), __cp_stratum_units AS (
    SELECT stratum_index, block, level, __cp_unit, sum(row_count) AS row_count, sum(total) AS total, sum(missed) AS missed,
        sum(squares) AS squares
    FROM __cp_row_units GROUP BY stratum_index, block, level, __cp_unit
), __cp_by_stratum AS (
    SELECT block, key, class_index, level, estimate
    FROM __cp_strata JOIN (
        SELECT stratum_index, _cp_estimate_design_effect(row_count, total, missed, squares) AS estimate
        FROM query_table(if(unit IS NULL, '__cp_row_units', '__cp_stratum_units')) GROUP BY stratum_index
    ) USING (stratum_index)
), __cp_by_level AS (
    SELECT block, level, _cp_estimate_design_effect(row_count, total, missed, squares) AS design_effect
    FROM (
        SELECT block, level, sum(row_count) AS row_count, sum(total) AS total, sum(missed) AS missed, sum(squares) AS squares
        FROM __cp_stratum_units GROUP BY block, level, __cp_unit
    )
    GROUP BY block, level
), __cp_without_estimates AS (
    SELECT *, NULL::DOUBLE AS cp_design_effect, NULL::DOUBLE AS design_effect FROM query_table(calibration_rows)
), __cp_with_stratum_estimates AS (
    SELECT calibration_row.*, coalesce(estimate, 1) AS cp_design_effect
    FROM query_table(calibration_rows) AS calibration_row LEFT JOIN __cp_by_stratum AS stratum
        ON calibration_row.key IS NOT DISTINCT FROM stratum.key AND calibration_row.class_index = stratum.class_index
            AND calibration_row.level = stratum.level AND calibration_row.block = stratum.block
), __cp_without_unit AS (
    SELECT *, NULL::DOUBLE AS design_effect FROM __cp_with_stratum_estimates
), __cp_with_unit AS (
    SELECT * REPLACE (coalesce(design_effect, 1) AS design_effect)
    FROM __cp_with_stratum_estimates LEFT JOIN __cp_by_level USING (block, level)
)
FROM query_table(CASE
    WHEN unit IS NOT NULL THEN '__cp_with_unit'
    WHEN weight IS NOT NULL THEN '__cp_without_unit'
    ELSE '__cp_without_estimates'
END);
