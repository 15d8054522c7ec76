-- Prediction sets with nothing but the DuckDB command line:
--
--     cat sql/*.sql examples/prediction_sets.sql | duckdb
--
-- A synthetic animal classifier, which is more confident in the north than in the south.
-- The values derive from the row number, so the output is deterministic.

CREATE MACRO draw_uniform(id, salt) AS (md5_number(id || salt) % 1000000 + 0.5) / 1000000;

CREATE TABLE animals AS
WITH strengths AS (
    SELECT id, if(id % 2 = 0, 'north', 'south') AS region, if(region = 'north', 8, 2) AS sharpness,
        draw_uniform(id, 'cat') ** sharpness AS c, draw_uniform(id, 'dog') ** sharpness AS d,
        draw_uniform(id, 'lion') ** sharpness AS l
    FROM range(20000) AS numbers(id)
)
SELECT id, region, c / (c + d + l) AS cat, d / (c + d + l) AS dog, l / (c + d + l) AS lion, CASE
    WHEN draw_uniform(id, 'truth') < cat THEN 'cat'
    WHEN draw_uniform(id, 'truth') < cat + dog THEN 'dog'
    ELSE 'lion'
END AS species
FROM strengths;

CREATE VIEW holdout AS FROM animals WHERE id < 10000;
CREATE VIEW new_rows AS FROM animals WHERE id >= 10000;

-- One threshold for each region, so that each is covered 90% of the time.
CREATE TABLE calibration AS FROM cp_calibrate(
    'holdout', label := 'species', probs := ['cat', 'dog', 'lion'], alpha := 0.1, group_by := ['region']
);

SELECT region, alpha, n_cal, round(threshold, 4) AS threshold FROM calibration;

CREATE TABLE scored AS FROM cp_sets(
    'new_rows', 'calibration', probs := ['cat', 'dog', 'lion'], group_by := ['region']
);

SELECT id, region, species, prediction_set FROM scored LIMIT 5;

-- Both regions are covered; the south has larger sets.
SELECT region, round(avg(cp_covers(prediction_set, species)::INTEGER), 3) AS coverage,
    round(avg(len(prediction_set)), 2) AS mean_size
FROM scored GROUP BY region ORDER BY region;
