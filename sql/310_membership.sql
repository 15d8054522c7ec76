-- Set membership. Labels are identified by their positions in `p`.
--
-- Scores increase as probabilities decrease, so under one threshold a set is all labels down to some
-- probability. Finding it takes a sort, which dominates the cost, so only candidate labels are sorted.

-- The probability above which labels are the initial candidates. It affects speed, never the set.
-- -1 sorts a short row entirely, and 1 sorts nothing for a method that is not ranked.
CREATE OR REPLACE MACRO _cp_get_initial_cutoff(method, alpha, class_count) AS CASE
    WHEN NOT _cp_is_ranked(method) THEN 1
    WHEN class_count <= 8 THEN -1
    ELSE alpha / class_count ** 0.75
END;

-- Whether every label less probable than the `candidates` must score above `threshold`.
CREATE OR REPLACE MACRO _cp_is_set_contained(candidates, method, penalty, k_reg, threshold) AS _cp_compute_score(
    method, 0, list_sum(candidates) - 1e-9, len(candidates) + 1, list_max(candidates), 0, 0, penalty, k_reg
) > threshold;

-- `initial_candidates`, the probabilities above `cutoff`, if they contain the set; else a larger part of the row.
CREATE OR REPLACE MACRO _cp_select_candidates(p, initial_candidates, cutoff, method, penalty, k_reg, threshold) AS CASE
    WHEN cutoff IN (-1, 1) OR isinf(threshold)
        OR _cp_is_set_contained(initial_candidates, method, penalty, k_reg, threshold) THEN initial_candidates
    ELSE invoke(
        lambda _expanded: if(_cp_is_set_contained(_expanded, method, penalty, k_reg, threshold), _expanded,
            _cp_filter_above(p, -1)),
        _cp_filter_above(p, cutoff / 16)
    )
END;

-- The set under one threshold, in class order. For a method that is not ranked it is every label, which
-- _cp_refine_members filters. The branches that name a method are only fast paths.
CREATE OR REPLACE MACRO _cp_select_members(p, descending, positions, method, is_ranked, u, penalty, k_reg, threshold) AS CASE
    WHEN method = 'lac' THEN list_filter(positions, lambda _index: 1 - p[_index] <= threshold)
    ELSE invoke(
        lambda _min_probability: list_filter(positions, lambda _index: p[_index] >= _min_probability),
        CASE
            WHEN threshold <= -1e300 THEN 2
            WHEN NOT is_ranked OR isinf(threshold) THEN 0
            WHEN method = 'top_k' THEN descending[least(floor(threshold), len(descending))::BIGINT]
            WHEN method = 'aps' THEN _cp_find_min_included_probability(descending, 'aps', u, 0, 0, threshold)
            ELSE _cp_find_min_included_probability(descending, method, u, penalty, k_reg, threshold)
        END
    )
END;

-- Whether _cp_select_members returns a superset of the set under a calibration's `settings`.
CREATE OR REPLACE MACRO _cp_needs_refinement(settings) AS (
    settings.per_class IN ('class', 'clustered') OR settings.ties = 'break'
    OR NOT _cp_is_ranked(settings.method) AND settings.method <> 'lac'
);

-- If `is_required`, drops `members` that must exceed their class's entry in `thresholds`, so that fewer need an exact score.
-- A label below `descending` exceeds every finite threshold. Among K labels, those no likelier than one hold at most
-- K times its probability, which bounds its mass above.
CREATE OR REPLACE MACRO _cp_prune_members(members, is_required, p, descending, class_indices, method, thresholds) AS CASE
    WHEN is_required AND len(members) > 32 THEN invoke(
        lambda _min_probability, _total, _class_count: list_filter(members, lambda _index: if(
            p[_index] < _min_probability, 'infinity'::DOUBLE, _total - _class_count * p[_index]
        ) <= thresholds[class_indices[_index]]),
        coalesce(descending[-1], 2), if(_cp_has_trait(method, 'mass_above'), list_sum(p) - 1e-9, 0), len(p)::DOUBLE
    )
    ELSE members
END;

-- If `is_required`, the `members` that score at most their class's entry in `thresholds`; else all `members`.
CREATE OR REPLACE MACRO _cp_refine_members(
    members, is_required, p, descending, prefix_sums, class_indices, method, is_ranked, u, penalty, k_reg, ties, thresholds
) AS CASE
    WHEN NOT is_required THEN members
    WHEN method = 'lac' THEN list_filter(members, lambda _index: 1 - p[_index] <= thresholds[class_indices[_index]])
    ELSE list_where(members, [
        coalesce(_score, 'infinity') <= thresholds[least(class_indices[members[_item_index]], len(thresholds))]
        FOR _score, _item_index IN _cp_compute_scores(
            list_select(p, members), descending, prefix_sums, method, is_ranked, u, penalty, k_reg, ties
        )
    ])
END;

CREATE OR REPLACE MACRO _cp_add_top_labels(members, p, positions) AS invoke(
    lambda _max_probability: list_filter(positions, lambda _index: p[_index] = _max_probability
        OR list_contains(members, _index)), list_max(p)
);

-- Adds __cp_members: for each alpha, the positions of the set's labels. `source` has valid rows of _cp_clip_rows
-- for __cp_cutoff_probability. One sort serves all alphas, since __cp_penalty and __cp_k_reg give the lowest scores of any alpha.
CREATE OR REPLACE MACRO _cp_add_members(source, has_multiple_alphas, keep_top, non_empty) AS TABLE
WITH __cp_sorted AS (
    SELECT *, invoke(lambda _candidates: _cp_sort_descending(_candidates), _cp_select_candidates(
        __cp_p, __cp_candidates, __cp_cutoff_probability, __cp_method, __cp_penalty, __cp_k_reg, __cp_sort_threshold
    )) AS __cp_descending
    FROM (
        SELECT *,
            -- An infinite threshold needs no sort, but a finite one of another class or alpha still does.
            CASE WHEN isfinite(__cp_max_threshold) OR len(__cp_row_thresholds) = 1 THEN __cp_max_threshold ELSE coalesce(
                list_max(list_filter(__cp_row_thresholds, lambda _row_threshold: isfinite(_row_threshold))), 'infinity'
            ) END AS __cp_sort_threshold
        FROM (SELECT *, list_max(__cp_row_thresholds) AS __cp_max_threshold FROM query_table(source))
    )
), __cp_summed AS (
    SELECT *, CASE WHEN __cp_needs_class_ranks THEN _cp_build_prefix_sums(__cp_descending) END AS __cp_prefix_sums
    FROM (SELECT *, __cp_needs_refinement AND __cp_is_ranked AND __cp_ties <> 'break' AS __cp_needs_class_ranks FROM __cp_sorted)
), __cp_single_alpha AS (
    SELECT *, [_cp_refine_members(
        __cp_pruned_members, __cp_needs_refinement, __cp_p, __cp_descending, __cp_prefix_sums, __cp_class_indices, __cp_method,
        __cp_is_ranked, __cp_u, __cp_penalty, __cp_k_reg, __cp_ties, __cp_row_thresholds
    )] AS __cp_members
    FROM (
        SELECT *, _cp_prune_members(
            __cp_unrefined_members, __cp_needs_class_ranks, __cp_p, __cp_descending, __cp_class_indices, __cp_method,
            __cp_row_thresholds
        ) AS __cp_pruned_members
        FROM (
            SELECT *, _cp_select_members(
                __cp_p, __cp_descending, __cp_positions, __cp_method, __cp_is_ranked, __cp_u,
                __cp_penalty, __cp_k_reg, __cp_max_threshold
            ) AS __cp_unrefined_members
            FROM __cp_summed
        )
    )
), __cp_multiple_alphas AS (
    SELECT *, [
        invoke(
            lambda _level_thresholds: invoke(
                lambda _pruned: _cp_refine_members(
                    _pruned, __cp_needs_refinement, __cp_p, __cp_descending, __cp_prefix_sums, __cp_class_indices, __cp_method,
                    __cp_is_ranked, __cp_u, _level.penalty, _level.k_reg, __cp_ties, _level_thresholds
                ),
                invoke(
                    lambda _unrefined: _cp_prune_members(
                        _unrefined, __cp_needs_class_ranks, __cp_p, __cp_descending, __cp_class_indices, __cp_method, _level_thresholds
                    ),
                    invoke(lambda _threshold: _cp_select_members(
                        __cp_p, __cp_descending, __cp_positions, __cp_method, __cp_is_ranked, __cp_u,
                        _level.penalty, _level.k_reg, _threshold
                    ), list_max(_level_thresholds))
                )
            ),
            [__cp_row_thresholds[(_level_index - 1) * __cp_strata_per_group + _stratum]
                FOR _stratum IN generate_series(1, __cp_strata_per_group)]
        ) FOR _level, _level_index IN __cp_levels
    ] AS __cp_members
    FROM __cp_summed
), __cp_scored AS (
    FROM query_table(if(has_multiple_alphas, '__cp_multiple_alphas', '__cp_single_alpha'))
), __cp_with_top_labels AS (
    SELECT * REPLACE ([
        if(keep_top OR len(_members) = 0, _cp_add_top_labels(_members, __cp_p, __cp_positions), _members)
        FOR _members IN __cp_members
    ] AS __cp_members)
    FROM __cp_scored
)
FROM query_table(if(keep_top OR non_empty, '__cp_with_top_labels', '__cp_scored'));
