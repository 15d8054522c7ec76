"""Probabilities in one Array or List column."""

from collections.abc import Iterator
from typing import Any, NoReturn

import numpy as np
import polars as pl
from numpy.typing import NDArray

from cp_frames._core.probabilities.base import (
    Probabilities,
    Term,
    raise_layout_type_error,
    validate_numeric_types,
)
from cp_frames._core.probabilities.buffers import BLOCK_VALUE_COUNT
from cp_frames._core.probabilities.layouts import Layout
from cp_frames._core.probabilities.precision import find_precision
from cp_frames.errors import InputError


class ListProbabilities(Probabilities):
    def __init__(self, layout: Layout, name: str, rows: pl.Expr, dtype: pl.DataType) -> None:
        if not isinstance(dtype, pl.Array | pl.List):
            raise_layout_type_error(name, dtype, "a list")
        super().__init__(layout, find_precision([dtype.inner]))
        self._name, self._rows, self._dtype = name, rows, dtype
        if layout.positions != list(range(self.class_count)):
            self.stored_classes = layout.get_classes_by_position()
        validate_numeric_types({name: dtype.inner})
        if isinstance(dtype, pl.Array) and dtype.size != self.class_count:
            self._raise_length_error(dtype.size)

    def to_array(self) -> pl.Expr:
        rows = self._rows
        if isinstance(self._dtype, pl.List):
            rows = (
                pl.when(rows.list.len() == self.class_count)
                .then(rows)
                .list.to_array(self.class_count)
            )
        return rows.cast(pl.Array(pl.Float64, self.class_count))

    def attach_probability(
        self, frame: pl.LazyFrame, name: str, storage_index: pl.Expr
    ) -> pl.LazyFrame:
        rows = self._rows
        get = rows.list.get if isinstance(self._dtype, pl.List) else rows.arr.get
        probability = get(storage_index, null_on_oob=True).cast(pl.Float64)
        return frame.with_columns(probability.clip(0.0, 1.0).alias(name))

    def sum_terms(self, term: Term) -> pl.Expr:
        return self.to_array().arr.eval(term(pl.element())).arr.sum()

    def select_top(self) -> pl.Expr:
        return self.to_array().arr.max().clip(0.0, 1.0)

    def select_batch_input(self) -> pl.Expr:
        return self._rows

    def _iterate_matrices(self, batch: pl.Series) -> Iterator[NDArray[np.floating]]:
        matrix, step = self._to_matrix(batch), max(1, BLOCK_VALUE_COUNT // self.class_count)
        return (matrix[start : start + step] for start in range(0, len(matrix), step))

    def _to_matrix(self, batch: pl.Series) -> NDArray[np.floating]:
        if batch.has_nulls():
            raise create_null_list_error(self._name)
        if isinstance(self._dtype, pl.Array) and self._dtype.inner.is_float():
            return batch.to_numpy()
        if isinstance(self._dtype, pl.List):
            lengths = batch.list.len()
            for length in {lengths.min(), lengths.max()} - {self.class_count}:
                self._raise_length_error(length)
        values = batch.explode()
        values = values if values.dtype.is_float() else values.cast(pl.Float64)
        return values.to_numpy().reshape(-1, self.class_count)

    def _locate_value(self, batch: pl.Series, row: int, storage_index: int) -> tuple[str, object]:
        return f"Column {self._name!r}, class {self.stored_classes[storage_index]!r},", batch[row][
            storage_index
        ]

    def _raise_length_error(self, length: object) -> NoReturn:
        raise create_length_error(self._name, length, self.stored_classes)


def create_length_error(name: str, length: object, classes: pl.Series | list[Any]) -> InputError:
    class_count = len(classes)
    return InputError(
        "wrong_list_length",
        t"Column {name!r} holds a list of {length} probabilities, but there are {class_count} "
        t"classes: {classes:list}. Give each row one for each class, and calibrate again if the "
        t"model's classes have changed.",
    )


def create_null_list_error(name: str, value: str = "null") -> InputError:
    return InputError(
        "null_probability_list",
        t"Column {name!r} holds {value} instead of a list of probabilities. Score those rows "
        t"again or filter them out.",
    )
