"""The interface of all probability layouts."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import NoReturn, cast

import numpy as np
import polars as pl
from numpy.typing import NDArray
from polars.datatypes import DataTypeClass

from cp_frames._core.arrays import Floats
from cp_frames._core.probabilities.buffers import copy_array
from cp_frames._core.probabilities.classes import find_class_index
from cp_frames._core.probabilities.layouts import Layout
from cp_frames._core.probabilities.precision import Precision
from cp_frames._core.probabilities.row_sums import get_sum_tolerance
from cp_frames._core.probabilities.validation import ACCEPTED_RANGE, BlockValidator
from cp_frames.errors import InputError

type Term = Callable[[pl.Expr], pl.Expr]


class Probabilities(ABC):
    """The probabilities of one table. A class's storage index is its position in a row."""

    # See `BlockValidator`.
    allows_partial_sums = False

    def __init__(self, layout: Layout, precision: Precision) -> None:
        self.layout = layout
        self.precision = precision
        self.class_count = len(layout.classes)
        self.stored_classes = layout.classes

    @abstractmethod
    def attach_probability(
        self, frame: pl.LazyFrame, name: str, storage_index: pl.Expr
    ) -> pl.LazyFrame:
        """Add the column `name`: the unvalidated probability at each row's `storage_index`."""

    @abstractmethod
    def select_top(self) -> pl.Expr:
        """The row's largest probability, unvalidated."""

    @abstractmethod
    def sum_terms(self, term: Term) -> pl.Expr:
        """The row's sum of `term` over its probabilities."""

    @abstractmethod
    def to_array(self) -> pl.Expr:
        """The row as one Float64 Array, in storage order."""

    @abstractmethod
    def select_batch_input(self) -> pl.Expr:
        """The one column that a batch function passes to `iterate_blocks`."""

    @abstractmethod
    def _iterate_matrices(self, batch: pl.Series) -> Iterator[NDArray[np.floating]]:
        """The batch in storage order, in blocks of about `BLOCK_VALUE_COUNT` values."""

    @abstractmethod
    def _locate_value(
        self, batch: pl.Series, row: int, storage_index: int
    ) -> tuple[str, object]: ...

    def find_storage_index(self, label: pl.Expr) -> pl.Expr:
        return find_class_index(label, self.stored_classes)

    def flag_valid_rows(self) -> pl.Expr:
        """Never true in a row that `iterate_blocks` rejects, and true in almost every other."""
        is_valid = self.sum_terms(lambda p: p.is_between(*ACCEPTED_RANGE)) == self.class_count
        if not self.layout.multi_label:
            excess = self.sum_terms(lambda p: p.clip(0.0, 1.0)) - 1
            deviation = excess if self.allows_partial_sums else excess.abs()
            is_valid &= deviation <= get_sum_tolerance(self.class_count) - 1e-9
        return is_valid.fill_null(False)

    def iterate_blocks(
        self, batch: pl.Series, *, in_class_order: bool = True
    ) -> Iterator[tuple[slice, Floats]]:
        """Validated rows × classes blocks, small enough to stay in cache."""
        if not len(batch):
            return
        needs_reordering = in_class_order and self.stored_classes is not self.layout.classes
        order = np.array(self.layout.positions) if needs_reordering else None
        validator = BlockValidator.create(self.layout, allows_partial_sums=self.allows_partial_sums)
        start = 0

        def locate_value(offset: int, row: int, storage_index: int) -> tuple[str, object]:
            return self._locate_value(batch, offset + row, storage_index)

        for matrix in self._iterate_matrices(batch):
            block = cast(Floats, matrix)
            if matrix.dtype != np.float64:
                block = copy_array(matrix, np.float64)
            block = validator.validate_block(block, partial(locate_value, start))
            rows = slice(start, start := start + len(block))
            yield rows, block if order is None else block.take(order, axis=1)


def raise_layout_type_error(name: str, dtype: pl.DataType, expected_type: str) -> NoReturn:
    raise InputError(
        "wrong_layout_type",
        t"Column {name!r} has type {dtype}, not {expected_type}. Pass {'probs':option} to "
        t"specify the new layout.",
    )


def validate_numeric_types(types: Mapping[str, pl.DataType | DataTypeClass]) -> None:
    invalid = [f"{name!r} ({dtype})" for name, dtype in types.items() if not dtype.is_numeric()]
    if invalid:
        column_types = ", ".join(invalid[:8])
        raise InputError(
            "non_numeric_probabilities",
            t"Probabilities must be numbers; got {column_types}. A decimal comma, a percent sign "
            t"or an empty column is the usual cause: read or cast them as Float64.",
        )
