"""From logits or unnormalized scores to probabilities, in arithmetic that SQL repeats exactly."""

import math

import numpy as np
import polars as pl

from cp_frames._core.arrays import Floats
from cp_frames._core.probabilities.decoding import RowErrors
from cp_frames._core.probabilities.layouts import Transform
from cp_frames._core.probabilities.validation import create_probability_error
from cp_frames.errors import InputError, Option, format_values

# Adding and subtracting it rounds to a multiple of 2^-36, so that sums are exact in any order.
_QUANTIZATION_OFFSET = 65536.0


def get_absent_value(transform: Transform | None) -> float:
    """The input that `transform` maps to a probability of 0."""
    return -math.inf if transform in ("softmax", "sigmoid") else 0.0


def apply_sigmoid(logits: pl.Expr) -> pl.Expr:
    """+inf, NaN and null are unchanged, so that validation rejects them."""
    return pl.when(logits < math.inf).then(1.0 / (1.0 + (-logits).exp())).otherwise(logits)


def apply_transform(
    matrix: Floats, transform: Transform, errors: RowErrors, *, multi_label: bool
) -> Floats:
    """The probabilities of a rows × classes `matrix`; unspecified in the rows that are invalid."""
    # SciPy calls the C library's exp, as DuckDB does. NumPy's own differs in the last bit.
    from scipy.special import expit, inv_boxcox

    minimum = get_absent_value(transform)
    # With a row for each class, the reductions run over contiguous memory.
    values = np.array(matrix.T, order="C")
    is_valid = (values >= minimum) & (values < math.inf)

    def create_error(value: float) -> InputError:
        cause = t"{Option('transform', transform)} needs values in [{minimum}, inf), not all "
        cause += t"{minimum}: score those rows again or filter them out."
        location = f"A row of {format_values(errors.columns)}"
        text = "null or NaN" if math.isnan(value) else float(value)
        return create_probability_error(location, text, cause)

    errors.record_error(
        ~is_valid.all(axis=0), lambda row: create_error(values[:, row][~is_valid[:, row]][0])
    )
    if transform == "sigmoid":
        values = np.asarray(expit(values))
        if multi_label:
            return values.T
    maxima = values.max(axis=0)
    is_all_zero = maxima == (-math.inf if transform == "softmax" else 0.0)
    errors.record_error(is_all_zero, lambda row: create_error(matrix[row].max()))
    with np.errstate(all="ignore"):
        # With lambda = 0, inv_boxcox is exp.
        values = inv_boxcox(values - maxima, 0.0) if transform == "softmax" else values / maxima
        values = values + _QUANTIZATION_OFFSET
        values -= _QUANTIZATION_OFFSET
        values /= values.sum(axis=0)
    return values.T
