-- Score kernels for any method: validation of its options, and the features of one label or of all.

CREATE OR REPLACE MACRO _cp_list_methods() AS map_keys(_cp_get_method_traits());

CREATE OR REPLACE MACRO _cp_has_trait(method, trait) AS list_contains(_cp_get_method_traits()[method::VARCHAR], trait);

CREATE OR REPLACE MACRO _cp_is_randomized(method) AS _cp_has_trait(method, 'u');

CREATE OR REPLACE MACRO _cp_is_calibrated(method) AS NOT _cp_has_trait(method, 'uncalibrated');

-- Whether scoring all labels of a row requires sorting them.
CREATE OR REPLACE MACRO _cp_is_ranked(method) AS
    list_has_any(_cp_get_method_traits()[method::VARCHAR], ['mass_above', 'rank']);

CREATE OR REPLACE MACRO _cp_is_tuned(method, penalty, k_reg) AS
    (_cp_has_trait(method, 'penalty') AND penalty IS NULL OR _cp_has_trait(method, 'k_reg') AND k_reg IS NULL);

CREATE OR REPLACE MACRO _cp_format_ignored_option_error(option, method) AS
    option || ' has no effect with method := ''' || method
        || '''. Omit it, or choose a method that uses it. [option_unused_by_method]';

CREATE OR REPLACE MACRO _cp_find_method_error(method, penalty, k_reg) AS coalesce(
    _cp_find_choice_error('method', method, _cp_list_methods()),
    _cp_format_ignored_option_error(CASE
        WHEN penalty IS NOT NULL AND NOT _cp_has_trait(method, 'penalty') THEN 'penalty'
        WHEN k_reg IS NOT NULL AND NOT _cp_has_trait(method, 'k_reg') THEN 'k_reg'
    END, method),
    CASE
        WHEN NOT isfinite(penalty::DOUBLE) OR penalty::DOUBLE < 0
            OR penalty::DOUBLE = 0 AND _cp_has_trait(method, 'positive_penalty')
        THEN concat(
            'penalty := ', penalty, ' must be a finite number ', 
            if(_cp_has_trait(method, 'positive_penalty'), 'above', 'from'), ' 0. Omit it to have it tuned. [invalid_penalty]')
        WHEN k_reg::VARCHAR NOT SIMILAR TO '0|[1-9][0-9]{0,14}' THEN concat(
            'k_reg := ', k_reg, ' must be an integer of at least 0. [invalid_integer]')
    END
);

CREATE OR REPLACE MACRO _cp_compute_exact_sum(p) AS coalesce(list_sum([_cp_quantize_probability(_term) FOR _term IN p]), 0);

CREATE OR REPLACE MACRO _cp_get_max_other_probability(p, position) AS
    list_max(list_filter(p, lambda _other, _index: _index <> position));

-- The sum of each complete block of four `terms`.
CREATE OR REPLACE MACRO _cp_sum_blocks(terms) AS
    [terms[_end - 3] + terms[_end - 2] + terms[_end - 1] + terms[_end] FOR _end IN generate_series(4, len(terms), 4)];

-- Among the first `term_count` terms, the sum of those after the last complete block.
CREATE OR REPLACE MACRO _cp_sum_incomplete_block(terms, term_count) AS CASE term_count & 3
    WHEN 0 THEN 0
    WHEN 1 THEN terms[term_count]
    WHEN 2 THEN terms[term_count - 1] + terms[term_count]
    ELSE terms[term_count - 2] + terms[term_count - 1] + terms[term_count]
END;

-- The lookup table of _cp_get_prefix_sum. Running sums take log2(length) passes, so they are computed only for blocks of 16.
CREATE OR REPLACE MACRO _cp_build_prefix_sums(p) AS invoke(
    lambda _blocks: {terms: _blocks.terms, sums_of_4: _blocks.sums, cumulative: CASE WHEN len(_blocks.sums) >= 4 THEN list_reduce(
        _cp_get_search_strides(len(_blocks.sums) // 4),
        lambda _sums, _shift: [_sum + if(_index > _shift, _sums[_index - _shift], 0) FOR _sum, _index IN _sums],
        _cp_sum_blocks(_blocks.sums)
    ) END},
    invoke(lambda _terms: {terms: _terms, sums: _cp_sum_blocks(_terms)}, [_cp_quantize_probability(_term) FOR _term IN p])
);

-- The exact sum of the first `term_count` probabilities.
CREATE OR REPLACE MACRO _cp_get_prefix_sum(prefix_sums, term_count) AS coalesce(prefix_sums.cumulative[term_count >> 4], 0)
    + _cp_sum_incomplete_block(prefix_sums.sums_of_4, term_count >> 2) + _cp_sum_incomplete_block(prefix_sums.terms, term_count);

-- A heap sorts a short list in half the time that list_sort takes. Its capacity costs time too, so there are two sizes.
CREATE OR REPLACE MACRO _cp_sort_descending(p) AS CASE
    WHEN len(p) <= 128 THEN list_aggregate(p, 'max', 128)
    WHEN len(p) <= 1024 THEN list_aggregate(p, 'max', 1024)
    ELSE list_sort(p, 'DESC', 'NULLS LAST')
END;

-- For each of `p`, how many of `descending` are larger. Up to 500 labels, a linear scan is faster than a binary search.
CREATE OR REPLACE MACRO _cp_count_larger(p, descending) AS CASE
    WHEN len(p) <= 500 THEN [list_position(descending, _probability) - 1 FOR _probability IN p]
    ELSE invoke(
        lambda _negated, _strides: [_cp_search_last_below(_negated, -_probability, 0, len(_negated), _strides) FOR _probability IN p],
        [-_probability FOR _probability IN descending], _cp_get_search_strides(len(descending))
    )
END;

-- The scores of the labels with the probabilities `p`, in class order. A ranked method reads `descending`, the row's largest
-- probabilities, and its `prefix_sums`; a label below those may get NULL. For another method `p` must have the two largest, and
-- with ties := 'break' every label that outranks one of its own. The first branch is only a fast path.
CREATE OR REPLACE MACRO _cp_compute_scores(p, descending, prefix_sums, method, is_ranked, u, penalty, k_reg, ties) AS CASE
    WHEN method = 'lac' THEN [1 - _probability FOR _probability IN p]
    WHEN NOT is_ranked THEN invoke(
        lambda _top_two: [
            _cp_compute_score(method, _probability, 0, 0, _top_two[1],
                if(_probability = _top_two[1], _top_two[2], _top_two[1]), u, penalty, k_reg)
            FOR _probability IN p
        ],
        list_aggregate(p, 'max', 2)
    )
    WHEN ties = 'break' THEN list_grade_up(list_grade_up(p, 'DESC', 'NULLS LAST'), 'ASC', 'NULLS LAST')::DOUBLE[]
    ELSE invoke(
        lambda _counts, _max_probability: [
            _cp_compute_score(
                method, descending[_counts[_label] + 1], _mass_above, _counts[_label] + 1, _max_probability, 0, u, penalty, k_reg
            ) FOR _mass_above, _label IN [_cp_get_prefix_sum(prefix_sums, _count) FOR _count IN _counts]
        ],
        _cp_count_larger(p, descending), descending[1]
    )
END;

-- The smallest probability whose label scores at most `threshold`, or 2 if there is none. The accumulator
-- is the cumulative sum until a label exceeds `threshold`, and then that label's negated rank.
CREATE OR REPLACE MACRO _cp_find_min_included_probability(descending, method, u, penalty, k_reg, threshold) AS invoke(
    lambda _final_state: CASE WHEN _final_state = -1
        THEN 2 ELSE descending[if(_final_state < 0, -_final_state::BIGINT - 1, -1)] END,
    list_reduce(
        descending,
        lambda _sum, _probability, _rank: CASE
            WHEN _sum < 0 THEN _sum
            WHEN _cp_compute_score(
                method, _probability, _sum, _rank, descending[1], descending[if(_rank = 1, 2, 1)], u, penalty, k_reg
            ) <= threshold THEN _sum + _cp_quantize_probability(_probability)
            ELSE -_rank
        END,
        0::DOUBLE
    )
);

CREATE OR REPLACE MACRO cp_score(
    probs, position, method := 'lac', u := 1, penalty := NULL, k_reg := NULL
) AS invoke(
    lambda _cp_p, _cp_at, _cp_u, _cp_method, _cp_penalty, _cp_k_reg: _cp_get_validated_value(
        coalesce(
            _cp_find_method_error(_cp_method, _cp_penalty, _cp_k_reg),
            CASE
                WHEN _cp_is_tuned(_cp_method, _cp_penalty, _cp_k_reg) THEN
                    'cp_score cannot tune: pass penalty and k_reg where the method has them, or use cp_scores. [expression_cannot_tune]'
                WHEN NOT coalesce(_cp_u BETWEEN 0 AND 1, false) THEN concat(
                    'u is ', _cp_quote_value(_cp_u),
                        ', but each row needs a uniform draw from [0, 1]. [invalid_auxiliary_value]')
                WHEN _cp_at NOT BETWEEN 1 AND len(_cp_p) THEN concat(
                    'The label''s position is ', _cp_at, ', but must lie between 1 and ', len(_cp_p), '. [invalid_position]')
            END,
            _cp_find_probability_error(
                _cp_p, len(_cp_p), {kind: 'list', probs_column: 'probs', names: NULL::VARCHAR[]}
            )
        ),
        invoke(
            lambda _greater: CASE WHEN _cp_at IS NOT NULL THEN _cp_compute_score(
                _cp_method, _cp_p[_cp_at], _cp_compute_exact_sum(_greater), len(_greater) + 1, list_max(_cp_p),
                _cp_get_max_other_probability(_cp_p, _cp_at), _cp_u, _cp_parse_number(_cp_penalty), _cp_k_reg::BIGINT
            ) END,
            _cp_filter_above(_cp_p, _cp_p[_cp_at])
        )
    ),
    _cp_clip_probabilities(probs::DOUBLE[]), position::BIGINT, u::DOUBLE, method::VARCHAR, penalty::VARCHAR, k_reg::VARCHAR
);

COMMENT ON MACRO cp_score IS
'The score of the label at a position (from 1) in a list of probabilities; NULL for a NULL position.';
