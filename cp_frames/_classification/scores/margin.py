"""Margin: the largest probability among the other labels, minus p."""

from cp_frames._classification.scores.base import Parameters, Score, ScoreFeatures, Values


def compute_score(label: ScoreFeatures, u: Values, parameters: Parameters) -> Values:
    return label.max_other_probability - label.p


SCORE = Score("margin", compute_score, features=("p", "max_other_probability"), sort_order=4)
