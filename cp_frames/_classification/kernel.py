"""From a block of probabilities to its sets, in NumPy alone. `sets` and `Predictor` run it."""

import numpy as np

from cp_frames._calibration.table import Level
from cp_frames._classification.membership import Mask, compute_membership
from cp_frames._classification.scores import get_score
from cp_frames._classification.scores.all_labels import Block
from cp_frames._classification.scores.base import Parameters, Values
from cp_frames._classification.strategies import get_stored_strategy
from cp_frames._core.arrays import Floats, Indices
from cp_frames._core.probabilities.precision import Precision, get_slack


class SetKernel:
    """One alpha of a calibration. It holds no Polars object, and no state that a call changes."""

    def __init__(
        self,
        level: Level,
        unseen: str,
        slack: float,
        *,
        keep_top: bool = False,
        non_empty: bool = False,
    ) -> None:
        """`slack` is added to every threshold, and `keep_top` adds the top label to every set."""
        self._score = get_score(level.settings.method)
        self._find_thresholds = get_stored_strategy(level.settings).create_lookup(
            level, unseen, slack
        )
        self._keep_top, self._non_empty = keep_top, non_empty
        # Tuning may give each calibration of a history its own parameters.
        dated = [(settings.penalty, settings.k_reg) for settings in level.dated_settings]
        self._parameters, self._dated_parameters = Parameters(*dated[0]), None
        if len(set(dated)) > 1:
            instants = np.append(level.segment_instants, [0, *range(len(dated))])
            self._dated_parameters = np.array(dated, np.float64)[instants]

    def compute_mask(
        self, block: Block, indices: Indices | None, u: Values, weights: Floats | None
    ) -> Mask:
        """Whether each label is in its row's set. `indices` are those of `SegmentMatcher`."""
        parameters = self._parameters
        if (dated := self._dated_parameters) is not None:
            parameters = Parameters(dated[indices, :1], dated[indices, 1:])
        thresholds = self._find_thresholds(indices, weights)
        mask = compute_membership(block, self._score, u, parameters, thresholds)
        if self._keep_top:
            mask |= block.flag_top_labels()
        elif self._non_empty:
            mask |= block.flag_top_labels() & ~mask.any(axis=1, keepdims=True)
        return mask


def get_level_slack(level: Level, precision: Precision) -> float:
    """What keeps the labels tied with a threshold, if the probabilities have this `precision`."""
    if not get_score(level.settings.method).calibrated:
        return 0.0
    return max(get_slack(settings.precision, precision) for settings in level.dated_settings)
