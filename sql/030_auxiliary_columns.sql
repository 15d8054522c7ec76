-- The optional auxiliary columns: a uniform draw, an id that seeds one, and a weight.
--
-- A seeded draw is a cubic polynomial of the row's id modulo the prime 2^31 - 1. That is
-- integer arithmetic, so Polars computes the same numbers.

CREATE OR REPLACE MACRO _cp_reduce_modulo_prime(x) AS ((x % 2147483647)::BIGINT + 2147483647) % 2147483647;

-- Floor division by the prime; // truncates towards zero.
CREATE OR REPLACE MACRO _cp_divide_by_prime(x) AS x // 2147483647 - (x % 2147483647 < 0)::INTEGER;

-- Adds a nonlinear hash of an id's `quotient` to its `remainder`, so that ids with structured high
-- bits, such as partition << 33 | row, do not collide. The hash of 0 is 0.
CREATE OR REPLACE MACRO _cp_mix_id(remainder, quotient) AS (remainder + invoke(
    lambda _base: (_base * _base % 2147483647 * _base % 2147483647 * _base % 2147483647) * _base % 2147483647,
    (_cp_reduce_modulo_prime(quotient) * 1103515245 + _cp_reduce_modulo_prime(_cp_divide_by_prime(quotient)) * 506952113) % 2147483647
)) % 2147483647;

-- Maps a text id or one of any integer type to [0, 2^31 - 1), the domain of _cp_draw_uniform.
-- Text counts as the integer that the first 8 hex digits of its MD5 digest spell.
CREATE OR REPLACE MACRO _cp_reduce_id(id) AS CASE
    WHEN typeof(id) NOT SIMILAR TO '\w*INT(EGER)?' THEN invoke(
        lambda _digest: _cp_mix_id(_digest % 2147483647, _digest // 2147483647), ('0x' || md5(id::VARCHAR)[:8])::BIGINT
    )
    WHEN try_cast(id AS BIGINT) BETWEEN 0 AND 2147483646 THEN try_cast(id AS BIGINT)
    WHEN typeof(id) = 'UHUGEINT' THEN _cp_mix_id(
        (try_cast(id AS UHUGEINT) % 2147483647::UHUGEINT)::BIGINT,
        (try_cast(id AS UHUGEINT) // 2147483647::UHUGEINT)::HUGEINT
    )
    WHEN typeof(id) = 'BIGINT'
        THEN _cp_mix_id(_cp_reduce_modulo_prime(try_cast(id AS BIGINT)), _cp_divide_by_prime(try_cast(id AS BIGINT)))
    ELSE _cp_mix_id(_cp_reduce_modulo_prime(try_cast(id AS HUGEINT)), _cp_divide_by_prime(try_cast(id AS HUGEINT)))
END;

-- `stream` separates the draws of calibration (0), prediction (1), tuning (2) and smoothing (3).
CREATE OR REPLACE MACRO _cp_derive_coefficients(seed, stream) AS [
    list_reduce(
        range(3), lambda _state, _round: (_state * _state + 1234567891) % 2147483647,
        (_cp_reduce_modulo_prime(seed::BIGINT) * 1103515245 + (4 * stream + _power + 1) * 506952113) % 2147483647
    )
    FOR _power IN range(4)
];

CREATE OR REPLACE MACRO _cp_draw_uniform(c, x) AS (
    (((((c[4] * x + c[3]) % 2147483647) * x + c[2]) % 2147483647) * x + c[1]) % 2147483647 + 0.5::DOUBLE
) / 2147483648;

-- True, or an error. `name` is NULL where the call names no such column.
CREATE OR REPLACE MACRO _cp_validate_auxiliary_value(role, name, value, types, max_value, requirement) AS CASE
    WHEN name IS NULL THEN true
    WHEN typeof(value) NOT SIMILAR TO types THEN _cp_raise_if_error(concat(
        'The ', role, ' column ''', name, ''' has type ', typeof(value), ', but each row needs ', requirement,
        '. Cast it, or name another column. [invalid_auxiliary_type]'))
    WHEN value IS NOT NULL AND (max_value IS NULL OR try_cast(value AS DOUBLE) BETWEEN 0 AND max_value) THEN true
    ELSE _cp_raise_if_error(concat(
        'The ', role, ' column ''', name, ''' holds ', coalesce(value::VARCHAR, 'null'),
        ', but each row needs ', requirement, '. Correct those rows. [invalid_auxiliary_value]'))
END;

-- Adds the validated __cp_given_u, __cp_id and __cp_weight. Each is NULL if its option is NULL.
CREATE OR REPLACE MACRO _cp_add_auxiliary_columns(source, u, id, weight) AS TABLE
WITH __cp_without_auxiliary AS (
    SELECT *, NULL::DOUBLE AS __cp_given_u, NULL::BIGINT AS __cp_id, NULL::DOUBLE AS __cp_weight
    FROM query_table(source)
), __cp_with_auxiliary AS (
    SELECT * REPLACE (
        try_cast(__cp_given_u AS DOUBLE) AS __cp_given_u, _cp_reduce_id(__cp_id) AS __cp_id,
        try_cast(__cp_weight AS DOUBLE) AS __cp_weight
    )
    FROM (
        SELECT *, COLUMNS(_cp_get_column_or_placeholder(u)) AS __cp_given_u,
            COLUMNS(_cp_get_column_or_placeholder(id)) AS __cp_id,
            COLUMNS(_cp_get_column_or_placeholder(weight)) AS __cp_weight
        FROM query_table(source)
    )
    WHERE _cp_validate_auxiliary_value(
        'u', u, __cp_given_u, '\w*INT(EGER)?|DOUBLE|FLOAT|DECIMAL.*\)', 1, 'a uniform draw from [0, 1]'
    ) AND _cp_validate_auxiliary_value(
        'id', id, __cp_id, '(?s)\w*INT(EGER)?|VARCHAR|UUID|ENUM.*\)', NULL::DOUBLE, 'an integer or a string'
    ) AND _cp_validate_auxiliary_value(
        'weight', weight, __cp_weight, '\w*INT(EGER)?|DOUBLE|FLOAT|DECIMAL.*\)', 1.7976931348623157e308,
        'a finite number of at least 0'
    )
)
FROM query_table(if(coalesce(u, id, weight) IS NULL, '__cp_without_auxiliary', '__cp_with_auxiliary'));
