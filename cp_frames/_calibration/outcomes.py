"""What the gate needs from a task: each row's loss and size, as counts that add up."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import polars as pl

from cp_frames._calibration.history import SegmentMatcher
from cp_frames._calibration.split import Strategy
from cp_frames._calibration.table import Calibration, Level
from cp_frames._core.columns import Schema, find_column
from cp_frames.errors import InputError

# Inputs that were rounded after the predictions were made change a few of them.
_TOLERATED_MISMATCH_FRACTION = 0.005


@dataclass(frozen=True)
class ScoredTable:
    """A table of predictions and labels. Without a calibration, `levels` is empty."""

    schema: Schema
    label: str
    alphas: Sequence[float | None]
    calibration: Calibration | None
    levels: Sequence[Level]
    matcher: SegmentMatcher | None

    def find_weight_column(self) -> str | None:
        """The calibration's weight column, if it has one and the table has it too."""
        weight = self.calibration and self.calibration.settings.weight
        name = find_column(weight, self.schema) if weight else None
        return name if name is not None and self.schema[name].is_numeric() else None


@dataclass(frozen=True)
class RowOutcomes:
    """`rows`, with expressions over them.

    `levels` has each row's value of every count, for each alpha. `keys` split the counts further,
    and `totals` and `maxima` are added up and maximized over all alphas alike.
    """

    rows: pl.LazyFrame
    levels: Sequence[Mapping[str, pl.Expr]]
    keys: Mapping[str, pl.Expr] = field(default_factory=dict)
    totals: Mapping[str, pl.Expr] = field(default_factory=dict)
    maxima: Mapping[str, pl.Expr] = field(default_factory=dict)


class Outcomes(ABC):
    """One task's predictions in a scored table.

    Every task counts `n_rows`, the labelled rows that its guarantee is about, and `covered`, those
    without a loss. One whose guarantee skips some rows counts them as `cp_excluded`.
    """

    count_types: Mapping[str, pl.DataType]
    # The task's report columns, and the one of them that an option `max_{name}` bounds.
    report_types: Mapping[str, pl.DataType]
    size_column: str | None = None
    # The default `tolerance` of the rule "test", as a fraction of alpha; None means 0.05.
    relative_tolerance: float | None = None

    def __init__(self, table: ScoredTable, strategy: Strategy) -> None:
        self.table, self.strategy = table, strategy
        # The classes that a report can be split by, if the calibration names them.
        self.classes: pl.Series | None = None
        self.is_per_class = False

    @property
    @abstractmethod
    def input_columns(self) -> list[str]:
        """The columns that the counts and the sample read. The table may lack some."""

    @abstractmethod
    def select_rows(self, frame: pl.LazyFrame, keys: Mapping[str, pl.Expr]) -> RowOutcomes:
        """The outcomes of the rows, which must keep `keys` as columns of those names."""

    @abstractmethod
    def count_trivial_rows(self, counts: pl.DataFrame, stratum_keys: Sequence[pl.Expr]) -> pl.Expr:
        """Of each row of counts, the covered rows that could not have had a loss."""

    @abstractmethod
    def build_report_columns(self, row_count: pl.Expr) -> dict[str, pl.Expr]:
        """`report_types`, from the sums of the counts. `row_count` is null without rows."""

    @abstractmethod
    def find_mismatch(self, counts: pl.DataFrame, sample: pl.DataFrame) -> InputError | None:
        """Why the predictions cannot be the calibration's; raises for unusable predictions."""

    def select_size(self) -> pl.Expr:
        """Each row's value of `size_column` at the first alpha, whether or not it has a label."""
        raise NotImplementedError(f"{type(self).__name__} has no size.")

    def find_class_indices(self) -> pl.Expr:
        """Each row of counts' index among the strata of its segment."""
        return pl.lit(0, pl.Int64)


def compare_sample(
    column: str, wrong_count: int, sample_size: int, alpha: float
) -> InputError | None:
    """The mismatch, if too many sampled predictions differ from the calibration's."""
    if wrong_count <= _TOLERATED_MISMATCH_FRACTION * sample_size:
        return None
    return InputError(
        "sets_of_another_calibration",
        t"In {wrong_count} of {sample_size} sampled rows, the prediction in {column!r} is not what "
        t"this calibration gives at alpha={alpha}. It may come from another alpha or calibration: "
        t"predict again, stack dated calibrations into a history, or pass {'label':option} and "
        t"{'alpha':option} instead of the calibration.",
    )
