"""Decoding a batch of model outputs into a rows × classes Float64 matrix in storage order."""

from collections.abc import Callable

import numpy as np
import polars as pl
from numpy.typing import NDArray

from cp_frames._core.arrays import Floats, Integers
from cp_frames._core.matching import cast_to_text, convert_values, is_text
from cp_frames._core.probabilities.classes import find_class_index
from cp_frames._core.probabilities.encodings import ScoreFields
from cp_frames._core.probabilities.lists import create_length_error, create_null_list_error
from cp_frames.errors import InputError

_SPARSE, _DENSE = 0, 1


class RowErrors:
    """The invalid rows of a batch. If `strict`, the first one raises InputError."""

    def __init__(self, columns: list[str], row_count: int, *, strict: bool) -> None:
        self.is_invalid = np.zeros(row_count, np.bool_)
        self.columns, self.name, self._strict = columns, columns[0], strict

    def record_error(
        self,
        is_invalid: NDArray[np.bool_],
        create_error: Callable[[int], InputError],
        row_indices: Integers | None = None,
    ) -> None:
        """`is_invalid` has an entry for each row, or for each element of `row_indices`."""
        if not is_invalid.any():
            return
        if self._strict:
            raise create_error(int(is_invalid.argmax()))
        self.is_invalid[is_invalid if row_indices is None else row_indices[is_invalid]] = True

    def record_missing_lists(self, is_missing: NDArray[np.bool_], value: str = "null") -> None:
        self.record_error(is_missing, lambda _: create_null_list_error(self.name, value))

    def record_wrong_lengths(self, lengths: Integers, classes: pl.Series) -> None:
        self.record_error(
            lengths != len(classes),
            lambda row: create_length_error(self.name, int(lengths[row]), classes),
        )


type Decoder = Callable[[pl.Series, RowErrors], Floats]


def decode_fields(batch: pl.Series, _: RowErrors) -> Floats:
    """A Struct with a Float64 field for each class."""
    return batch.struct.unnest().to_numpy()


def decode_lists(classes: pl.Series, batch: pl.Series, errors: RowErrors) -> Floats:
    """A List or Array with a number for each class."""
    class_count = len(classes)
    errors.record_missing_lists(batch.is_null().to_numpy())
    if isinstance(batch.dtype, pl.List):
        errors.record_wrong_lengths(_get_lengths(batch), classes)
    if errors.is_invalid.any():
        matrix = np.zeros((len(batch), class_count))
        valid = batch.filter(pl.Series(~errors.is_invalid))
        matrix[~errors.is_invalid] = _to_floats(_flatten_lists(valid)).reshape(-1, class_count)
        return matrix
    return _to_floats(_flatten_lists(batch)).reshape(-1, class_count)


def decode_labelled_scores(
    classes: pl.Series,
    fields: ScoreFields,
    absent_value: float,
    batch: pl.Series,
    errors: RowErrors,
) -> Floats:
    """A list of label-and-score Structs in any order. Classes not in it get `absent_value`."""
    batch = batch.arr.to_list() if isinstance(batch.dtype, pl.Array) else batch
    lengths = _get_lengths(batch)
    errors.record_missing_lists(lengths == 0, "null or an empty list")
    entries, row_indices = _flatten_lists(batch).struct.unnest(), _repeat_row_indices(lengths)
    labels = entries[fields.label]
    found = _find_class_indices(labels, classes)
    errors.record_error(
        found.is_null().to_numpy(),
        lambda index: InputError(
            "unknown_score_label",
            t"A row of {errors.name!r} "
            t"has a score for the label {labels[index]!r}, which is not among the classes "
            t"{classes:list}. Calibrate with all of the model's classes in {'classes':option}.",
        ),
        row_indices,
    )
    matrix = np.full((len(batch), len(classes)), absent_value)
    offsets = row_indices * len(classes) + found.fill_null(0).to_numpy().astype(np.int64)
    errors.record_error(
        _flag_duplicates(offsets, matrix.size),
        lambda index: InputError(
            "repeated_score_label",
            t"A row of {errors.name!r} has the label {labels[index]!r} twice. Give each label "
            t"one score.",
        ),
        row_indices,
    )
    matrix.ravel()[offsets] = _to_floats(entries[fields.score])
    return matrix


def decode_spark_vectors(classes: pl.Series, batch: pl.Series, errors: RowErrors) -> Floats:
    """Spark ML's VectorUDT. A dense vector has null `size` and `indices`."""
    fields, class_count = batch.struct.unnest(), len(classes)
    types, lengths = _to_integers(fields["type"]), _get_lengths(fields["values"])
    errors.record_missing_lists(fields["values"].is_null().to_numpy())
    is_sparse = types == _SPARSE
    errors.record_wrong_lengths(np.where(is_sparse, _to_integers(fields["size"]), lengths), classes)
    if (types == _DENSE).all():
        return decode_lists(classes, fields["values"], errors)

    def record_malformed(is_invalid: NDArray[np.bool_], rows: Integers | None = None) -> None:
        errors.record_error(
            is_invalid,
            lambda _: InputError(
                "invalid_spark_vector",
                t"A row of {errors.name!r} "
                t"is not a valid Spark ML vector: type must be 1 (dense), or 0 (sparse) with a "
                t"distinct index below size for each value. Export the column again.",
            ),
            rows,
        )

    index_lists = fields["indices"].cast(pl.List(pl.Int64))
    record_malformed(np.where(is_sparse, _get_lengths(index_lists) != lengths, types != _DENSE))
    is_valid = ~errors.is_invalid
    lengths = lengths * is_valid
    row_indices = _repeat_row_indices(lengths)
    indices = np.arange(len(row_indices)) - (lengths.cumsum() - lengths)[row_indices]
    sparse_indices = _flatten_lists(index_lists.filter(pl.Series(is_valid & is_sparse)))
    indices[is_sparse[row_indices]] = _to_integers(sparse_indices)
    matrix, clipped = np.zeros((len(batch), class_count)), indices.clip(0, class_count - 1)
    offsets = row_indices * class_count + clipped
    record_malformed((clipped != indices) | _flag_duplicates(offsets, matrix.size), row_indices)
    values = _flatten_lists(fields["values"].filter(pl.Series(is_valid)))
    matrix.ravel()[offsets] = _to_floats(values)
    return matrix


def _find_class_indices(labels: pl.Series, classes: pl.Series) -> pl.Series:
    def look_up_labels(values: pl.Series, known: pl.Series) -> pl.Series:
        return values.to_frame("cp_label").select(find_class_index(pl.first(), known)).to_series()

    # Text that spells the classes exactly needs no conversion, which is several times slower.
    if is_text(labels.dtype):
        indices = look_up_labels(labels, cast_to_text(classes))
        if not indices.has_nulls():
            return indices
    return look_up_labels(convert_values(labels, classes.dtype), classes)


def _flatten_lists(lists: pl.Series) -> pl.Series:
    return lists.explode(empty_as_null=False, keep_nulls=False)


def _get_lengths(lists: pl.Series) -> Integers:
    return lists.list.len().fill_null(0).cast(pl.Int64).to_numpy()


def _repeat_row_indices(lengths: Integers) -> Integers:
    return np.arange(len(lengths)).repeat(lengths)


def _to_floats(values: pl.Series) -> Floats:
    """Null becomes NaN."""
    return values.cast(pl.Float64).to_numpy()


def _to_integers(values: pl.Series) -> Integers:
    """Null becomes -1."""
    return values.cast(pl.Int64).fill_null(-1).to_numpy()


def _flag_duplicates(offsets: Integers, size: int) -> NDArray[np.bool_]:
    is_set = np.zeros(size, np.bool_)
    is_set[offsets] = True
    if np.count_nonzero(is_set) == len(offsets):
        return np.zeros(len(offsets), np.bool_)
    return pl.Series(offsets).is_duplicated().to_numpy()
