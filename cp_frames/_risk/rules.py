"""The four risks, and how each turns probabilities and a threshold into a decision."""

from dataclasses import dataclass
from typing import Any, Literal, Self, get_args

import numpy as np
import polars as pl
from numpy.typing import NDArray

from cp_frames._calibration.formats.reader import CALIBRATION_READER
from cp_frames._calibration.table import Calibration, Level
from cp_frames._core.arrays import Floats, Indices
from cp_frames._core.matching import convert_values
from cp_frames._core.probabilities.classes import find_class_index
from cp_frames._core.probabilities.precision import Precision, get_slack
from cp_frames._core.probabilities.row_reductions import find_row_maxima

Risk = Literal[
    "selective_error", "false_discovery_rate", "false_positive_rate", "false_negative_rate"
]
RISKS: tuple[str, ...] = get_args(Risk)


@dataclass(frozen=True)
class DecisionRule:
    """`positive_index` is an index into `classes` for the two-class risks, and otherwise None."""

    risk: str
    classes: pl.Series
    multi_label: bool
    positive_index: int | None

    @classmethod
    def restore(cls, calibration: Calibration) -> Self:
        """The rule of a stored table, whose `for_class` holds the positive class."""
        settings, classes = calibration.settings, calibration.layout.classes
        if settings.method not in RISKS:
            CALIBRATION_READER.raise_corrupt_error(f"its risk is {settings.method!r}")
        if settings.multi_label or settings.method == "selective_error":
            return cls(settings.method, classes, bool(settings.multi_label), None)
        stored = pl.concat(level.strata["for_class"] for level in calibration.levels).unique()
        indices = convert_values(stored, classes.dtype).to_frame()
        indices = indices.select(find_class_index(pl.first(), classes))
        if indices.height != 1 or indices.item() is None:
            CALIBRATION_READER.raise_corrupt_error("for_class must hold one positive class")
        return cls(settings.method, classes, False, indices.item())

    @property
    def is_among_decided(self) -> bool:
        """Whether the risk is a fraction of the rows that reach the threshold."""
        return self.risk in ("selective_error", "false_discovery_rate")

    @property
    def decision_type(self) -> pl.DataType:
        return pl.List(self.classes.dtype) if self.multi_label else self.classes.dtype

    def get_thresholds(self, level: Level, precision: Precision) -> Floats:
        """The threshold at each lookup index of `SegmentMatcher`.

        After a change of precision, scores tied with a threshold stay on their side of it.
        """
        slack = max(get_slack(item.precision, precision) for item in level.dated_settings)
        thresholds = np.vstack([level.thresholds, level.get_fallback_thresholds("all")]).ravel()
        return thresholds + (slack if self.risk == "false_positive_rate" else -slack)

    def build_column(self, chosen: NDArray[Any], is_decided: NDArray[np.bool_]) -> pl.Series:
        """The result of `DecisionKernel.decide_rows` as labels."""
        if self.multi_label:
            indices = np.broadcast_to(np.arange(len(self.classes), dtype=np.int32), chosen.shape)
            lists = filter_rows(indices, chosen)
            decisions = lists.list.eval(pl.lit(self.classes).gather(pl.element()))
        else:
            decisions = self.classes.gather(chosen)
        indices_or_null = pl.when(pl.first()).then(pl.int_range(pl.len(), dtype=pl.UInt32))
        return decisions.gather(pl.DataFrame([is_decided]).select(indices_or_null).to_series())


class DecisionKernel:
    """One alpha of a calibration, applied in NumPy alone."""

    def __init__(self, rule: DecisionRule, level: Level, precision: Precision) -> None:
        self._multi_label, self._positive_index = rule.multi_label, rule.positive_index
        self._thresholds = rule.get_thresholds(level, precision)

    def decide_rows(
        self, block: Floats, indices: Indices | None
    ) -> tuple[NDArray[Any], NDArray[np.bool_]]:
        """Each row's class index, or mask for label lists; and whether the row is decided."""
        thresholds = self._thresholds[:1] if indices is None else self._thresholds[indices]
        if not self._multi_label and self._positive_index is None:
            return block.argmax(axis=1), find_row_maxima(block) >= thresholds
        is_decided = np.broadcast_to(np.isfinite(thresholds), len(block))
        if self._multi_label:
            return block >= thresholds[:, None], is_decided
        is_positive = block[:, self._positive_index] >= thresholds
        return (is_positive == self._positive_index).astype(np.uint32), is_decided


def filter_rows(values: NDArray[np.number], mask: NDArray[np.bool_]) -> pl.Series:
    """For each row of `values` above -1, a list of those where `mask` is true."""
    return pl.Series(np.where(mask, values, -1)).arr.to_list().list.filter(pl.element() > -1)
