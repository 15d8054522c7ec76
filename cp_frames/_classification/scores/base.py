"""The definition of a score, and the features that its formula reads."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol

# A Polars expression for the true label of every row, or a NumPy array for all labels of a
# block. A formula uses only operators that both have, so it is written once for both forms.
type Values = Any


class ScoreFeatures(Protocol):
    """The features of a label within its row of probabilities."""

    @property
    def p(self) -> Values:
        """Its probability."""

    @property
    def mass_above(self) -> Values:
        """The exact sum of the strictly greater probabilities."""

    @property
    def rank(self) -> Values:
        """1 + the number of strictly greater probabilities."""

    @property
    def max_probability(self) -> Values:
        """The row's largest probability."""

    @property
    def max_other_probability(self) -> Values:
        """The largest probability among the other labels."""


@dataclass(frozen=True)
class Parameters:
    penalty: Values = None
    k_reg: Values = None


@dataclass(frozen=True)
class Score:
    """A nonconformity score. Within a row, it must not decrease as the probability decreases."""

    name: str
    formula: Callable[[ScoreFeatures, Values, Parameters], Values]
    # The names of the `ScoreFeatures` that `formula` reads.
    features: tuple[str, ...]
    randomized: bool = False
    calibrated: bool = True
    breaks_ties: bool = False
    takes_k_reg: bool = False
    # The candidates for tuning; a score without any takes no penalty.
    penalties: tuple[float, ...] = ()
    allows_zero_penalty: bool = True
    # The position in `compare` and in messages. Equal values are ordered by name.
    sort_order: int = 100

    @property
    def needs_order(self) -> bool:
        """Whether scoring all labels of a row needs their order."""
        return "rank" in self.features or "mass_above" in self.features


def round_to_grid(p: Values) -> Values:
    """Round to a multiple of 2^-50, so that sums below 8 are exact in any order."""
    return (p + 4.0) - 4.0
