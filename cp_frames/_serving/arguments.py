"""Numeric arguments of a prediction: one value for all rows, or one for each row."""

import sys
from collections.abc import Sized
from typing import Any

import numpy as np
from numpy.typing import NDArray

from cp_frames._core.arrays import Floats
from cp_frames.errors import InputError

_MAX = sys.float_info.max
_RANGES = {
    "u": (0.0, 1.0, "a uniform draw from [0, 1]"),
    "weight": (0.0, _MAX, "a finite number of at least 0"),
    "scale": (5e-324, _MAX, "a finite number above 0"),
}
_ANY_NUMBER = (-_MAX, _MAX, "a finite number")


def is_sequence(value: object) -> bool:
    is_sized = isinstance(value, Sized) and not isinstance(value, str | bytes)
    return is_sized and getattr(value, "ndim", 1) > 0


def convert_to_array(name: str, values: Any) -> NDArray[np.floating]:
    """A float array keeps its type, and None becomes NaN. Text is not parsed."""
    try:
        array = np.asarray(values)
        if array.dtype.kind == "f" and array.itemsize <= 8:
            return array
        if array.dtype.kind in "iubfO":
            return array.astype(np.float64)
    except TypeError, ValueError, OverflowError:
        pass
    text = repr(values)[:80]
    raise InputError(
        "non_numeric_argument",
        t"{name:option} takes numbers, with the same count in each row; got {text}.",
    )


def read_numbers(name: str, values: Any, row_count: int | None = None) -> Floats:
    """A validated 1-D array, of length 1 for a single number."""
    array = convert_to_array(name, values).astype(np.float64, copy=False)
    if array.ndim > 1 or (array.ndim == 1 and row_count not in (None, len(array))):
        raise create_length_error(name, array.shape, row_count or len(array))
    array = array.reshape(-1)
    minimum, maximum, requirement = _RANGES.get(name, _ANY_NUMBER)
    is_valid = (array >= minimum) & (array <= maximum)
    if not is_valid.all():
        value = float(array[~is_valid][0])
        raise InputError(
            "invalid_argument_value",
            t"{name:option} holds {value}, but each row needs {requirement}. Correct those rows.",
        )
    return array


def create_length_error(name: str, shape: tuple[int, ...], row_count: int) -> InputError:
    return InputError(
        "wrong_argument_length",
        t"{name:option} has the shape {shape}, but the row count is {row_count}. Pass one value "
        t"for all rows, or one for each row.",
    )


def validate_presence(name: str, value: object, *, is_required: bool, reason: str) -> None:
    """Raise unless `value` is given exactly when it `is_required`, which `reason` describes."""
    if is_required and value is None:
        raise InputError("missing_argument", t"{name:option} is required, because {reason}.")
    if not is_required and value is not None:
        raise InputError(
            "unused_argument", t"{name:option} has no effect unless {reason}. Omit it."
        )
