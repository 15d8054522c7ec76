"""Adaptive prediction sets (Romano, Sesia and Candès 2020): mass_above + u·p."""

from cp_frames._classification.scores.base import (
    Parameters,
    Score,
    ScoreFeatures,
    Values,
    round_to_grid,
)


def compute_score(label: ScoreFeatures, u: Values, parameters: Parameters) -> Values:
    if isinstance(u, float) and not u:
        return label.mass_above
    return label.mass_above + u * round_to_grid(label.p)


SCORE = Score("aps", compute_score, features=("p", "mass_above"), randomized=True, sort_order=1)
