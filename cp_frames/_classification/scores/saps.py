"""Sorted APS (Huang et al. 2024): u·p_max at rank 1, else p_max + (rank − 2 + u) · penalty."""

from cp_frames._classification.scores.base import Parameters, Score, ScoreFeatures, Values


def compute_score(label: ScoreFeatures, u: Values, parameters: Parameters) -> Values:
    # A factor of 0 or 1 selects the case without rounding.
    is_lower_rank = (label.rank - 1.0).clip(0.0, 1.0)
    first_rank_score = u * label.max_probability
    lower_rank_score = label.max_probability + ((label.rank - 2.0) + u) * parameters.penalty
    return (1.0 - is_lower_rank) * first_rank_score + is_lower_rank * lower_rank_score


SCORE = Score(
    "saps",
    compute_score,
    features=("max_probability", "rank"),
    randomized=True,
    penalties=(0.02, 0.05, 0.1, 0.2, 0.5),
    allows_zero_penalty=False,
    sort_order=3,
)
