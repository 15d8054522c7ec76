"""The options of a calibration call, and the settings that a calibration keeps at run time."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from cp_frames._core.probabilities.layouts import Layout
from cp_frames._core.probabilities.precision import Precision


@dataclass(frozen=True, kw_only=True)
class CalibrationOptions:
    """The validated options that every task has."""

    alphas: list[float]
    by: list[str]
    seed: int
    delta: float | None
    weight: str | None
    unit: str | None

    @property
    def has_design_effect(self) -> bool:
        return self.unit is not None or self.weight is not None


@dataclass(frozen=True, kw_only=True)
class Settings:
    """How one alpha was calibrated. The modules of `formats` map it to and from a stored table."""

    method: str
    per_class: str
    group_by: list[str]
    label: str
    layout: Layout
    penalty: float | None = None
    k_reg: int | None = None
    ties: str = "keep"
    seed: int
    delta: float | None
    weight: str | None
    weight_max: float | None = None
    precision: Precision | None = None
    unit: str | None = None
    design_effect: float | None = None
    fingerprints: list[float] | None = None
    task: str = "sets"
    # The time column of a dated calibration, and the options of a rolling one.
    time: str | None = None
    every: str | None = None
    window: int | None = None
    learning_rate: float | None = None
    label_time: str | None = None
    # For intervals: the input columns by role, and the bounds of the target.
    inputs: Mapping[str, str] = field(default_factory=dict)
    side: str | None = None
    lower_limit: float | None = None
    upper_limit: float | None = None
    # For decisions: whether each row has a list of labels.
    multi_label: bool = False
    # With overlapping groups, every grouping; `group_by` is then this row's own.
    grouping_sets: list[list[str]] | None = None

    @property
    def strata_per_group(self) -> int:
        return 1 if self.per_class == "none" else len(self.layout.classes)
