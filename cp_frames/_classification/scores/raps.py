"""Regularized APS (Angelopoulos et al. 2021): aps + penalty · max(0, rank − k_reg)."""

from cp_frames._classification.scores import aps
from cp_frames._classification.scores.base import Parameters, Score, ScoreFeatures, Values


def compute_score(label: ScoreFeatures, u: Values, parameters: Parameters) -> Values:
    excess = (label.rank - parameters.k_reg).clip(0.0)
    return aps.compute_score(label, u, parameters) + parameters.penalty * excess


SCORE = Score(
    "raps",
    compute_score,
    features=("p", "mass_above", "rank"),
    randomized=True,
    takes_k_reg=True,
    penalties=(0.001, 0.01, 0.1, 0.2, 0.5),
    sort_order=2,
)
