-- What a calibration stores about the distribution of the model's outputs, for cp_detect_drift.

-- For each `block` and `key` of `scored`, `cp_drift`: a cut at each of three quantiles of __cp_drift_value, with the
-- number of values below it. A cut is offset from its quantile, so that ties stay on one side in any precision.
-- The DECIMAL levels make the ranks exact.
CREATE OR REPLACE MACRO _cp_summarize_drift_values(scored, alpha) AS TABLE
WITH __cp_samples AS (
    SELECT __cp_block AS block, __cp_key AS key, list(__cp_drift_value) AS outputs, min(__cp_drift_value) AS minimum
    FROM query_table(scored)
    WHERE __cp_drift_value IS NOT NULL AND (__cp_alpha IS NULL OR __cp_alpha = _cp_parse_alphas(alpha)[1])
    GROUP BY ALL
), __cp_cuts AS (
    SELECT block, key, outputs, [
        invoke(
            lambda _offset: if(_index < 3 AND _quantile - _offset <= minimum, _quantile + _offset, _quantile - _offset),
            abs(_quantile) * 2e0 ** -22 + 1e-300
        ) FOR _quantile, _index IN list_aggregate(outputs, 'quantile_disc', [0.1, 0.5, 0.9])
    ] AS cuts
    FROM __cp_samples
), __cp_counts AS (
    SELECT block, key, cuts, len(outputs) AS row_count, [
        len(list_filter(outputs, lambda _output: _output < low_cut)),
        len(list_filter(outputs, lambda _output: _output < middle_cut)),
        len(list_filter(outputs, lambda _output: _output < high_cut))
    ] AS below_counts
    FROM (SELECT *, cuts[1] AS low_cut, cuts[2] AS middle_cut, cuts[3] AS high_cut FROM __cp_cuts)
)
SELECT block, key, [{cut: _cut, n_below: below_counts[_index], n_rows: row_count} FOR _cut, _index IN cuts] AS cp_drift
FROM __cp_counts;
