"""Model outputs that are decoded or transformed into an Array of probabilities."""

from collections.abc import Iterator
from functools import partial
from typing import Self, override

import numpy as np
import polars as pl

from cp_frames._core.arrays import Floats
from cp_frames._core.probabilities import decoding
from cp_frames._core.probabilities.base import Probabilities
from cp_frames._core.probabilities.buffers import BLOCK_VALUE_COUNT
from cp_frames._core.probabilities.encodings import find_score_fields, is_spark_vector
from cp_frames._core.probabilities.layouts import Layout
from cp_frames._core.probabilities.lists import ListProbabilities
from cp_frames._core.probabilities.precision import Precision, find_precision
from cp_frames._core.probabilities.transforms import apply_transform, get_absent_value


class ConvertedProbabilities(ListProbabilities):
    """Expressions see NaN in an invalid row, and `iterate_blocks` raises its specific error."""

    def __init__(
        self,
        layout: Layout,
        precision: Precision,
        outputs: pl.Expr,
        decode: decoding.Decoder,
        *,
        allows_partial_sums: bool = False,
    ) -> None:
        self._outputs, self._decode = outputs, decode
        dtype = pl.Array(pl.Float64, len(layout.classes))
        rows = outputs.map_batches(self._convert_batch, dtype, is_elementwise=True)
        super().__init__(layout, layout.columns[0], rows, dtype)
        self.precision, self.allows_partial_sums = precision, allows_partial_sums

    @classmethod
    def bind_encoded_column(
        cls, layout: Layout, name: str, outputs: pl.Expr, dtype: pl.DataType
    ) -> Self | None:
        """None unless `dtype` is that of a label-and-score list or a Spark ML vector."""
        if fields := find_score_fields(name, dtype):
            classes = layout.get_classes_by_position()
            absent_value = get_absent_value(layout.transform)
            decode = partial(decoding.decode_labelled_scores, classes, fields, absent_value)
            precision = find_precision([fields.score_type])
            return cls(layout, precision, outputs, decode, allows_partial_sums=True)
        if is_spark_vector(dtype):
            decode = partial(decoding.decode_spark_vectors, layout.get_classes_by_position())
            return cls(layout, "float64", outputs, decode)
        return None

    @classmethod
    def wrap_outputs(cls, outputs: Probabilities) -> Self:
        """Apply the layout's transform to a bound list, Struct or set of columns."""
        decode: decoding.Decoder = decoding.decode_fields
        if outputs.layout.kind == "list":
            decode = partial(decoding.decode_lists, outputs.stored_classes)
        return cls(outputs.layout, outputs.precision, outputs.select_batch_input(), decode)

    @override
    def select_batch_input(self) -> pl.Expr:
        return self._outputs

    @override
    def _iterate_matrices(self, batch: pl.Series) -> Iterator[Floats]:
        return self._convert_blocks(batch, strict=True)

    @override
    def _locate_value(self, batch: pl.Series, row: int, storage_index: int) -> tuple[str, object]:
        return super()._locate_value(self._convert_batch(batch.slice(row, 1)), 0, storage_index)

    def _convert_batch(self, batch: pl.Series) -> pl.Series:
        if not len(batch):
            return pl.Series(dtype=self._dtype)
        blocks = map(np.ascontiguousarray, self._convert_blocks(batch, strict=False))
        return pl.concat(map(pl.Series, blocks), rechunk=True)

    def _convert_blocks(self, batch: pl.Series, *, strict: bool) -> Iterator[Floats]:
        layout, step = self.layout, max(1, BLOCK_VALUE_COUNT // self.class_count)
        for start in range(0, len(batch), step):
            outputs = batch.slice(start, step)
            errors = decoding.RowErrors(layout.columns, len(outputs), strict=strict)
            matrix = self._decode(outputs, errors)
            if layout.transform is not None:
                matrix = apply_transform(
                    matrix, layout.transform, errors, multi_label=layout.multi_label
                )
            if errors.is_invalid.any():
                matrix = np.where(errors.is_invalid[:, None], np.nan, matrix)
            yield matrix
