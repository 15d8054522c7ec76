-- The score methods. A new score adds its traits and its formula here, and changes no other file.

-- Rounds to a multiple of 2^-50, so that sums are exact in any order.
CREATE OR REPLACE MACRO _cp_quantize_probability(p) AS (p + 4) - 4;

-- Each method's traits: the parameters of _cp_compute_score that it reads besides `p`, and any of these:
--   positive_penalty  penalty := 0 is invalid.
--   equals_rank       The score is the rank, so ties := 'break' applies.
--   uncalibrated      The threshold is 1 - alpha, and the comparison is strict.
-- max_other_probability cannot be combined with mass_above or rank, which sort only part of a row.
CREATE OR REPLACE MACRO _cp_get_method_traits() AS MAP {
    'lac': [],
    'aps': ['mass_above', 'u'],
    'raps': ['mass_above', 'rank', 'u', 'penalty', 'k_reg'],
    'saps': ['rank', 'max_probability', 'u', 'penalty', 'positive_penalty'],
    'margin': ['max_other_probability'],
    'top_k': ['rank', 'equals_rank'],
    'naive': ['mass_above', 'uncalibrated']
};

-- The score of a label with probability `p`; `mass_above` is the sum of the row's larger probabilities.
-- Within a row, the score must not decrease as `p` decreases. A score that reads `mass_above` must be at least that.
CREATE OR REPLACE MACRO _cp_compute_score(
    method, p, mass_above, rank, max_probability, max_other_probability, u, penalty, k_reg
) AS CASE method
    WHEN 'aps' THEN mass_above + u * _cp_quantize_probability(p)
    WHEN 'raps' THEN (mass_above + u * _cp_quantize_probability(p)) + penalty * greatest(0, rank - k_reg)
    WHEN 'top_k' THEN rank
    WHEN 'lac' THEN 1 - p
    WHEN 'saps' THEN CASE WHEN rank = 1 THEN u * max_probability ELSE max_probability + ((rank - 2) + u) * penalty END
    WHEN 'margin' THEN max_other_probability - p
    WHEN 'naive' THEN mass_above
END::DOUBLE;

-- The values that tuning compares, for each method that reads `penalty`.
CREATE OR REPLACE MACRO _cp_list_penalty_candidates(method) AS CASE method
    WHEN 'raps' THEN [0.001, 0.01, 0.1, 0.2, 0.5]
    WHEN 'saps' THEN [0.02, 0.05, 0.1, 0.2, 0.5]
END::DOUBLE[];
