"""A classifier's outputs as Python or NumPy values, converted to validated blocks."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import polars as pl
from numpy.typing import NDArray

from cp_frames._calibration.table import Calibration
from cp_frames._core.arrays import Floats
from cp_frames._core.matching import cast_to_text
from cp_frames._core.probabilities.buffers import BLOCK_VALUE_COUNT
from cp_frames._core.probabilities.classes import Classes
from cp_frames._core.probabilities.decoding import RowErrors
from cp_frames._core.probabilities.lists import create_length_error
from cp_frames._core.probabilities.new_layouts import resolve_new_layout
from cp_frames._core.probabilities.transforms import apply_transform, get_absent_value
from cp_frames._core.probabilities.validation import BlockValidator
from cp_frames._serving.arguments import convert_to_array
from cp_frames._serving.keys import format_key
from cp_frames.errors import InputError


class OutputReader:
    """`labels` has the classes in class order, and `input_labels` in the order of a row."""

    def __init__(self, calibration: Calibration, classes: Classes | None) -> None:
        layout = calibration.layout
        orders = {
            tuple(settings.layout.positions or settings.layout.input_positions or ())
            for settings in calibration.levels[0].dated_settings
        }
        positions = list(orders.pop()) if len(orders) == 1 else []
        if classes is not None:
            schema = {"probs": pl.List(pl.Float64)}
            positions = resolve_new_layout(layout, schema, "probs", classes, None).positions or []
        self.labels: list[Any] = layout.classes.to_list()
        self._has_order = bool(positions)
        positions = positions or list(range(len(self.labels)))
        self.input_labels = [self.labels[index] for index in np.argsort(positions)]
        self._order = None if positions == sorted(positions) else np.array(positions)
        self._positions = dict(zip(cast_to_text(layout.classes), positions, strict=True))
        self._transform, self._multi_label = layout.transform, layout.multi_label
        self._is_binary = layout.kind == "binary"
        self._validator = BlockValidator.create(layout)
        # As in a column of label-and-score lists, a mapping may hold only the top labels.
        self._accepts_top_labels = layout.kind == "list"
        self._partial_validator = BlockValidator.create(layout, allows_partial_sums=True)

    def read_matrix(self, probs: Any) -> tuple[NDArray[np.floating], bool]:
        """The outputs as rows × values in the order of `input_labels`, and whether it is a row."""
        if isinstance(probs, Mapping):
            probs = self._order_mapping(probs)
        elif not self._has_order:
            raise InputError(
                "unknown_class_order",
                t"The calibration does not record one order of its probability columns. Pass "
                t"{'classes':option} to Predictor in the order of a row, or pass a dict.",
            )
        matrix = convert_to_array("probs", probs)
        if matrix.ndim > 2:
            shape = matrix.shape
            raise InputError(
                "wrong_dimensions",
                t"{'probs':option} has the shape {shape}. Pass one row, or rows × classes.",
            )
        is_single_row = matrix.ndim < 2
        matrix = matrix.reshape(1, -1) if is_single_row else matrix
        value_count = matrix.shape[1]
        is_positive_column = self._is_binary and value_count == 1
        if not is_positive_column and (
            value_count != len(self.labels) or (self._is_binary and self._transform)
        ):
            if self._is_binary:
                raise InputError(
                    "wrong_binary_shape",
                    t"The calibration takes one value in a row, and {'probs':option} has "
                    t"{value_count}. Pass one number, or a batch with the shape (rows, 1).",
                )
            raise create_length_error("probs", value_count, self.input_labels)
        return matrix, is_single_row

    def iterate_blocks(
        self, matrix: NDArray[np.floating], probs: object
    ) -> Iterator[tuple[slice, Floats]]:
        """Validated blocks in class order, for the result of `read_matrix(probs)`."""
        is_partial = self._accepts_top_labels and isinstance(probs, Mapping)
        validator = self._partial_validator if is_partial else self._validator
        step = BLOCK_VALUE_COUNT // len(self.labels)
        for start in range(0, len(matrix), step):
            rows = slice(start, start + step)
            yield rows, self._convert_block(matrix[rows], validator)

    def _convert_block(self, outputs: NDArray[np.floating], validator: BlockValidator) -> Floats:
        block = np.ascontiguousarray(outputs, np.float64)
        if self._transform is not None:
            errors = RowErrors(["probs"], len(block), strict=True)
            is_independent = self._multi_label or self._is_binary
            block = apply_transform(block, self._transform, errors, multi_label=is_independent)

        def locate_value(row: int, position: int) -> tuple[str, object]:
            position = min(position, outputs.shape[1] - 1)
            label = self.input_labels[position - outputs.shape[1]]
            return f"probs, class {label!r},", float(outputs[row, position])

        if self._is_binary:
            if block.shape[1] == 2:
                validator.validate_block(block, locate_value)
            # The calibration derived the other class in the same way.
            block = np.hstack([1 - block[:, -1:], block[:, -1:]])
        block = validator.validate_block(block, locate_value)
        return block if self._order is None else block.take(self._order, axis=1)

    def _order_mapping(self, probs: Mapping[Any, Any]) -> list[Any]:
        positions = [self._positions.get(format_key(label)) for label in probs]
        required_count = 1 if self._accepts_top_labels else len(self.labels)
        if None in positions or len(set(positions)) < max(len(probs), required_count):
            given, classes = list(probs), self.labels
            raise InputError(
                "wrong_mapping_keys",
                t"{'probs':option} has the keys [{given:list}], but the classes are "
                t"{classes:list}. Give one value for each class.",
            )
        values = dict(zip(positions, probs.values(), strict=True))
        absent = get_absent_value(self._transform)
        return [values.get(position, absent) for position in range(len(self.labels))]
