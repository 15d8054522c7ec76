"""Probabilities in a column or Struct field for each class."""

from collections.abc import Callable, Iterator, Sequence
from functools import cached_property

import numpy as np
import polars as pl
from numpy.typing import NDArray

from cp_frames._core.probabilities.base import Probabilities, Term
from cp_frames._core.probabilities.buffers import BLOCK_VALUE_COUNT, allocate_array
from cp_frames._core.probabilities.layouts import Layout
from cp_frames._core.probabilities.precision import Precision

# Each block has a fixed cost for every column, which needs enough rows to amortize.
_MIN_BLOCK_ROW_COUNT = 1_000


class FieldProbabilities(Probabilities):
    def __init__(
        self,
        layout: Layout,
        precision: Precision,
        names: Sequence[str],
        value: Callable[[int], pl.Expr],
        selection: pl.Expr | None = None,
    ) -> None:
        """`value` gives one class's Float64 values. A `selection` of all is faster to plan."""
        super().__init__(layout, precision)
        self._names, self._get_values, self._selection = names, value, selection

    @cached_property
    def _values(self) -> list[pl.Expr]:
        return [self._get_values(storage_index) for storage_index in range(self.class_count)]

    @property
    def _expressions(self) -> list[pl.Expr]:
        return self._values if self._selection is None else [self._selection]

    def to_array(self) -> pl.Expr:
        return pl.concat_arr(self._expressions)

    def attach_probability(
        self, frame: pl.LazyFrame, name: str, storage_index: pl.Expr
    ) -> pl.LazyFrame:
        bits = {
            f"_cp_bit_{position}": bit
            for position, bit in enumerate(self._extract_bits(storage_index))
        }
        probability = self._select_by_bits([pl.col(bit) for bit in bits])
        return frame.with_columns(**bits).with_columns(probability.clip(0.0, 1.0).alias(name))

    def _extract_bits(self, storage_index: pl.Expr) -> list[pl.Expr]:
        positions = range((self.class_count - 1).bit_length())
        return [(storage_index.cast(pl.UInt16) & (1 << position)) != 0 for position in positions]

    def _select_by_bits(self, bits: Sequence[pl.Expr]) -> pl.Expr:
        """A binary selection tree over the columns, with a level for each bit of the index."""
        values = self._values
        for bit in bits:
            is_set = pl.when(bit)
            pairs = zip(values[::2], values[1::2], strict=False)
            unpaired = values[-1:] if len(values) % 2 else []
            values = [*(is_set.then(odd).otherwise(even) for even, odd in pairs), *unpaired]
        return values[0]

    def sum_terms(self, term: Term) -> pl.Expr:
        return pl.sum_horizontal(map(term, self._expressions))

    def select_top(self) -> pl.Expr:
        return pl.max_horizontal(self._expressions).clip(0.0, 1.0)

    def select_batch_input(self) -> pl.Expr:
        if self._selection is not None:
            return pl.struct(self._selection)
        return pl.struct(
            value.alias(str(storage_index)) for storage_index, value in enumerate(self._values)
        )

    def _iterate_matrices(self, batch: pl.Series) -> Iterator[NDArray[np.floating]]:
        columns = [values.to_numpy() for values in batch.struct.unnest()]
        step = max(_MIN_BLOCK_ROW_COUNT, BLOCK_VALUE_COUNT // self.class_count)
        for start in range(0, len(batch), step):
            slices = [values[start : start + step] for values in columns]
            block = allocate_array((len(slices[0]), self.class_count), np.float64, "F")
            np.concatenate(slices, out=block.ravel("F"))
            yield block

    def _locate_value(self, batch: pl.Series, row: int, storage_index: int) -> tuple[str, object]:
        if self.layout.kind == "binary" and self.layout.positions:
            storage_index = self.layout.positions.index(1)
        return f"Column {self._names[storage_index]!r}", batch.struct.unnest().item(
            row, storage_index
        )
