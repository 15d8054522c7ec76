"""Least ambiguous sets (Sadinle, Lei and Wasserman 2019): 1 − p."""

from cp_frames._classification.scores.base import Parameters, Score, ScoreFeatures, Values


def compute_score(label: ScoreFeatures, u: Values, parameters: Parameters) -> Values:
    return 1.0 - label.p


SCORE = Score("lac", compute_score, features=("p",), sort_order=0)
