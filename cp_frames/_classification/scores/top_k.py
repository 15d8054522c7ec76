"""Top-k: the label's rank."""

from cp_frames._classification.scores.base import Parameters, Score, ScoreFeatures, Values


def compute_score(label: ScoreFeatures, u: Values, parameters: Parameters) -> Values:
    return label.rank


SCORE = Score("top_k", compute_score, features=("rank",), breaks_ties=True, sort_order=5)
