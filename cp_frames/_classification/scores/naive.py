"""The uncalibrated baseline: keep a label while the mass above it is below 1 − alpha."""

from cp_frames._classification.scores.base import Parameters, Score, ScoreFeatures, Values


def compute_score(label: ScoreFeatures, u: Values, parameters: Parameters) -> Values:
    return label.mass_above


SCORE = Score("naive", compute_score, features=("mass_above",), calibrated=False, sort_order=6)
