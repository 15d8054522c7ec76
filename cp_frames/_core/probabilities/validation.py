"""The checks of a rows × classes block of probabilities, in NumPy alone."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from string.templatelib import Template
from typing import Self

import numpy as np

from cp_frames._core.arrays import Floats
from cp_frames._core.probabilities.layouts import Layout
from cp_frames._core.probabilities.row_sums import find_invalid_sums, get_sum_tolerance
from cp_frames.errors import InputError, Option

# From a row and a storage index to the description of that position, and its original value.
type ValueLocator = Callable[[int, int], tuple[str, object]]

# Read as unsigned integers, negative numbers, NaN and all above 1 exceed this: one test for all.
ONE_BITS = int(np.float64(1).view(np.uint64))
# Values in this range but outside [0, 1] are rounding errors, and count as 0 or 1.
ACCEPTED_RANGE = (-0.001, 1.001)


@dataclass(frozen=True)
class BlockValidator:
    """`columns` names the input in messages."""

    class_count: int
    columns: list[str]
    is_binary: bool
    has_transform: bool
    # Whether the classes are independent, so that a row may have any sum.
    multi_label: bool
    # Whether a row may sum to less than 1, as the scores of only the top labels do.
    allows_partial_sums: bool

    @classmethod
    def create(cls, layout: Layout, *, allows_partial_sums: bool = False) -> Self:
        return cls(
            len(layout.classes),
            layout.names or layout.columns,
            layout.kind == "binary",
            layout.transform is not None,
            layout.multi_label,
            allows_partial_sums,
        )

    @cached_property
    def _ones(self) -> Floats:
        return np.ones(self.class_count)

    @cached_property
    def _tolerance(self) -> float:
        return get_sum_tolerance(self.class_count)

    def validate_block(self, block: Floats, locate_value: ValueLocator) -> Floats:
        """The non-empty `block`, or a copy of it with its rounding errors clipped."""
        if np.maximum.reduce(block.view(np.uint64), None) > ONE_BITS:
            block = self._clip_range(block, locate_value)
        if self.multi_label:
            return block
        # A product is fastest along rows, but on larger blocks BLAS starts extra threads.
        sums = block.dot(self._ones) if block.flags.c_contiguous else block.sum(axis=1)
        if self.allows_partial_sums:
            sums = np.maximum(sums, 1.0)
        lowest, highest = (sums.min(), sums.max()) if len(sums) > 1 else (sums.item(),) * 2
        if highest > 1 + self._tolerance or lowest < 1 - self._tolerance:
            self._validate_sums(find_invalid_sums(block, sums))
        return block

    def _clip_range(self, block: Floats, locate_value: ValueLocator) -> Floats:
        is_accepted = (block >= ACCEPTED_RANGE[0]) & (block <= ACCEPTED_RANGE[1])
        if is_accepted.all():
            return block.clip(0.0, 1.0) + 0.0  # The sum turns -0.0 into 0.0.
        row, storage_index = np.argwhere(~is_accepted)[0].tolist()
        location, value = locate_value(row, storage_index)
        cause: str | Template
        if value is None or value != value:
            cause = "The model gave no prediction there: score those rows again or filter them out."
        elif self.has_transform:
            cause = "A logit must be below inf: score those rows again or filter them out."
        elif block.min() >= 0 and abs(block[row].sum() - 100) <= 50:
            cause = "These look like percentages: divide them by 100."
        elif self.is_binary or self.multi_label:
            cause = (
                t"Divide percentages by 100, or calibrate with {Option('transform', 'sigmoid')} "
                t"for logits."
            )
        else:
            cause = (
                t"These look like logits or raw scores: calibrate with "
                t"{Option('transform', 'softmax')}, or use predict_proba."
            )
        value = "null" if value is None else "NaN" if value != value else value
        raise create_probability_error(location, value, cause)

    def _validate_sums(self, sums: Floats) -> None:
        if not len(sums):  # Rounding explains them all.
            return
        row_sum = float(sums[np.abs(sums - 1).argmax()])
        columns, tolerance = self.columns, self._tolerance
        hint = "A class may be missing, as when the model has gained one: calibrate with all. "
        hint = hint if row_sum < 1 else ""
        raise InputError(
            "invalid_probability_sum",
            t"The probabilities in {columns:list} sum to {row_sum:.6g} in one row, and should sum "
            t"to 1 within {tolerance:.3g}. {hint}If each class was scored independently, "
            t"calibrate with {Option('transform', 'normalize')}.",
        )


def create_probability_error(location: str, value: object, cause: str | Template) -> InputError:
    return InputError(
        "invalid_probability",
        t"{location} holds {value}, but a probability lies in [0, 1]. {cause}",
    )
