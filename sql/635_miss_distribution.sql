-- The distribution of the miss count, for many groups at once, and Holm's correction.
--
-- The misses among m rows are beta-binomial: the true coverage is Beta with a `mean` and a
-- `variance_factor` of 1/(a + b + 1), and 0 gives the binomial. Probabilities come from the ratios of
-- adjacent terms, over a window that omits less than 1e-15 of the requested mass. The window is split
-- into segments of 25 terms, a row each: one wide distribution is then as fast as many narrow ones,
-- and no product of ratios overflows.

-- P(j + 1 misses) / P(j misses), for j from `stop` - 1 down to `start`. `step` is 1/(a + b).
CREATE OR REPLACE MACRO _cp_compute_mass_ratios(m, mean, step, start, stop) AS [
    (m - _j) * (1 - mean + _j * step) / ((_j + 1) * (mean + (m - _j - 1) * step))
    FOR _j IN range(stop - 1, start - 1, -1)::DOUBLE[]
];

-- P(start < misses <= stop) / P(start misses), from those ratios.
CREATE OR REPLACE MACRO _cp_compute_relative_mass(ratios) AS
    list_reduce(ratios, lambda _mass, _ratio: _ratio * (1 + _mass), 0::DOUBLE);

-- The segments (start, stop] of each distribution in `tests`, with `start_mass` = P(start misses),
-- `start_tail` = P(misses > start) and `stop_tail` = P(misses > stop).
CREATE OR REPLACE MACRO _cp_compute_segments(tests) AS TABLE
WITH __cp_windows AS (
    SELECT distribution_id, m, mean, variance_factor / (1 - variance_factor) AS step, m * (1 - mean) AS expected_misses,
        sqrt(m * mean * (1 - mean) * (1 + (m - 1) * variance_factor)) AS deviation,
        greatest(0, floor(expected_misses - 9 * deviation - 25))::BIGINT AS min_misses,
        -- Few calibration misses, b, give a long tail.
        least(m, ceil(greatest(expected_misses,
            max_observed) + deviation * (9 + 25 * sqrt(step / (1 - mean))) + 25))::BIGINT AS max_misses
    FROM (SELECT distribution_id, m, mean, variance_factor, max(missed) AS max_observed FROM query_table(tests) GROUP BY ALL)
), __cp_segment_ratios AS (
    SELECT distribution_id, min_misses, start, least(start + 25, max_misses) AS stop,
        _cp_compute_mass_ratios(m::DOUBLE, mean, step, start, stop) AS ratios
    FROM (SELECT *, unnest(range(min_misses, max_misses, 25)) AS start FROM __cp_windows)
), __cp_log_masses AS (
    SELECT distribution_id, min_misses, start, stop, mass, coalesce(sum(log_ratio) OVER (
        PARTITION BY distribution_id ORDER BY start ASC NULLS LAST ROWS BETWEEN UNBOUNDED PRECEDING AND 1 PRECEDING
    ), 0) AS log_start_mass
    FROM (
        SELECT * EXCLUDE (ratios), _cp_compute_relative_mass(ratios) AS mass,
            ln(greatest(list_product(ratios), 1e-300)) AS log_ratio
        FROM __cp_segment_ratios
    )
), __cp_scaled AS (
    SELECT *, exp(log_start_mass - max(log_start_mass + ln(1 + mass)) OVER (PARTITION BY distribution_id)) AS start_mass
        FROM __cp_log_masses
)
SELECT distribution_id, start, stop, start_mass / total AS start_mass,
    (stop_tail + start_mass * mass) / total AS start_tail, stop_tail / total AS stop_tail
FROM (
    SELECT *, coalesce(sum(start_mass * mass) OVER (descending_segments ROWS BETWEEN UNBOUNDED PRECEDING
        AND 1 PRECEDING), 0) AS stop_tail,
        sum(start_mass * (mass + (start = min_misses)::INTEGER))
            OVER (descending_segments ROWS BETWEEN UNBOUNDED PRECEDING AND UNBOUNDED FOLLOWING) AS total
    FROM __cp_scaled
    WINDOW descending_segments AS (PARTITION BY distribution_id ORDER BY start DESC NULLS LAST)
);

-- `tests` with `p` = P(at least `missed` misses).
CREATE OR REPLACE MACRO _cp_add_tail_probabilities(tests, segments) AS TABLE
SELECT test.*, CASE WHEN start IS NULL THEN 1 ELSE least(1, stop_tail + start_mass
    * coalesce(list_product(_cp_compute_mass_ratios(m, mean, variance_factor / (1 - variance_factor), start, missed - 1)), 1)
    * _cp_compute_relative_mass(_cp_compute_mass_ratios(m, mean, variance_factor / (1 - variance_factor), missed - 1, stop))
) END AS p
FROM query_table(tests) AS test LEFT JOIN query_table(segments) AS segment
    ON segment.distribution_id = test.distribution_id AND missed > start AND missed <= stop;

-- `tests` with `critical_count`: the largest j with P(misses >= j) > `level`. Over its segment, the accumulator
-- is the mass remaining under `level`, in units of the next term, and then the negated step count.
CREATE OR REPLACE MACRO _cp_add_critical_counts(tests, segments) AS TABLE
SELECT * EXCLUDE (segment), CASE WHEN segment IS NULL THEN min_misses ELSE invoke(
    lambda _ratios: invoke(
        lambda _final_state: if(_final_state < 0, segment.stop + 1 + _final_state::BIGINT, segment.start + 1),
        list_reduce(
            _ratios,
            lambda _remaining_mass, _ratio, _steps: CASE
                WHEN _remaining_mass < 0 THEN _remaining_mass WHEN _remaining_mass < 1
                    THEN -_steps ELSE (_remaining_mass - 1) * _ratio
            END,
            greatest(0, level - segment.stop_tail) / (segment.start_mass * list_product(_ratios))
        )
    ),
    _cp_compute_mass_ratios(m, mean, variance_factor / (1 - variance_factor), segment.start, segment.stop)
) END AS critical_count
FROM query_table(tests) JOIN (
    SELECT id, kind, min(start) AS min_misses,
        arg_max({start: start, stop: stop, start_mass: start_mass, stop_tail: stop_tail},
            start) FILTER (start_tail > level) AS segment
    FROM query_table(tests) JOIN query_table(segments) USING (distribution_id)
    GROUP BY ALL
) USING (id, kind);

-- `tests` with `holm_level`: the largest p-value that Holm's procedure rejects at `significance`, given the others
-- of its scope and kind. Without a rejected test, each later one moves up a rank and has a stricter level.
CREATE OR REPLACE MACRO _cp_add_holm_levels(tests) AS TABLE
SELECT * EXCLUDE (p_rank, rejected_count, next_stop),
    significance / (test_count - if(p_rank < rejected_count, next_stop - 1, rejected_count)) AS holm_level
FROM (
    SELECT *, coalesce(min(CASE WHEN p > significance / (test_count - p_rank) THEN p_rank END)
        OVER (PARTITION BY scope, kind), test_count)
            AS rejected_count,
        coalesce(min(CASE WHEN p > significance / (test_count - p_rank + 1) THEN p_rank END) OVER (
            PARTITION BY scope, kind ORDER BY p_rank DESC NULLS LAST ROWS BETWEEN UNBOUNDED PRECEDING AND 1 PRECEDING
        ), test_count) AS next_stop
    FROM (
        SELECT *, row_number() OVER (PARTITION BY scope, kind ORDER BY p ASC NULLS LAST) - 1 AS p_rank,
            count(*) OVER (PARTITION BY scope, kind) AS test_count
        FROM query_table(tests)
    )
);
