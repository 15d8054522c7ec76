"""Out-of-fold outputs: each row is predicted by a clone of the model that was not fitted on it."""

from collections.abc import Callable, Sequence
from numbers import Integral
from typing import Any

import numpy as np
import polars as pl

from cp_frames._core.arrays import Floats, Indices
from cp_frames._core.columns import Schema, resolve_column
from cp_frames._core.matching import convert_values
from cp_frames.errors import InputError, Option


def validate_unused_options(**options: str | None) -> None:
    for option, value in options.items():
        if value is not None:
            raise InputError(
                "option_without_cv",
                t"{option:option} has no effect without {'cv':option}. Pass {Option('cv', 10)} for "
                t"out-of-fold outputs, or omit it.",
            )


class CrossValidation:
    def __init__(
        self,
        model: Any,
        cv: Any,
        schema: Schema,
        features: Sequence[str],
        label: str | None,
        unit: str | None,
    ) -> None:
        if not (int(cv) >= 2 if isinstance(cv, Integral) else hasattr(cv, "get_n_splits")):
            raise InputError(
                "invalid_cv",
                t"{Option('cv', cv)} must be a number of folds from 2, or a scikit-learn splitter.",
            )
        self._model, self._cv = model, cv
        self._label = "" if label is None else resolve_column(label, schema, "label")
        self._unit = None if unit is None else resolve_column(unit, schema, "unit")
        if label is None or self._label in features:
            raise InputError(
                "cv_needs_label",
                t"{'cv':option} fits the model again, so {Option('label', label)} must name the "
                t"column of true values, which cannot be a feature.",
            )

    def predict_rows(
        self,
        rows: pl.DataFrame,
        features: pl.Series,
        convert_inputs: Callable[[pl.Series], Any],
        predict: Callable[[Any, Any], Floats],
    ) -> Floats:
        """The outputs in row order. `convert_inputs` makes a model's input of some `features`."""
        from sklearn.base import clone

        labels = self._read_labels(rows[self._label])
        folds, outputs = self._split_rows(rows, labels), []
        for train, test in folds:
            estimator = clone(self._model).fit(convert_inputs(features[train]), labels[train])
            if _get_final_step(estimator) is _get_final_step(self._model):
                raise InputError(
                    "frozen_model",
                    t"The model is frozen, so {'cv':option} cannot fit it again, and its outputs "
                    t"would not be out of fold. Pass the estimator that it wraps.",
                )
            outputs.append(predict(estimator, convert_inputs(features[test])))
        return np.concatenate(outputs)[np.concatenate([test for _, test in folds]).argsort()]

    def _read_labels(self, column: pl.Series) -> np.ndarray:
        """The labels in the type that the model was fitted on."""
        classes = getattr(self._model, "classes_", None)
        if classes is None:
            labels = convert_values(column, pl.Float64())
            is_valid, requirement = labels.is_finite(), "a finite number"
        else:
            known = pl.Series(classes.tolist())
            labels = convert_values(column, known.dtype)
            is_valid, requirement = labels.is_in(known.implode()), "one of the model's classes"
        if len(invalid := column.filter(~is_valid.fill_null(False))):
            value = invalid[0]
            raise InputError(
                "invalid_cv_label",
                t"Label column {self._label!r} holds {value!r}, but {'cv':option} needs "
                t"{requirement} in each row. Pass the rows that the model was fitted on.",
            )
        return labels.to_numpy()

    def _split_rows(self, rows: pl.DataFrame, labels: np.ndarray) -> list[tuple[Indices, Indices]]:
        from sklearn.model_selection import GroupKFold, KFold

        units, splitter = None, self._cv
        if self._unit is not None:
            units = rows[self._unit].rank("dense").fill_null(0).to_numpy()
        if isinstance(splitter, Integral):
            unit_count = rows.height if units is None else len(np.unique(units))
            if unit_count < int(splitter):
                noun = "rows" if units is None else "units"
                raise InputError(
                    "too_many_folds",
                    t"{Option('cv', self._cv)} is more than the {unit_count} {noun}. Use fewer "
                    t"folds.",
                )
            # Without shuffling, rows that are sorted by the label would be extrapolated.
            splitter = (KFold if units is None else GroupKFold)(
                splitter, shuffle=True, random_state=0
            )
        folds = list(splitter.split(np.empty((rows.height, 0)), labels, units))
        tested = np.sort(np.concatenate([test for _, test in folds]))
        keys = np.arange(rows.height) if units is None else units
        if not np.array_equal(tested, np.arange(rows.height)) or any(
            np.isin(keys[test], keys[train]).any() for train, test in folds
        ):
            splitter_type = type(splitter).__name__
            raise InputError(
                "folds_not_a_partition",
                t"{splitter_type} does not test each row once, by a model fitted without the row "
                t"and its {'unit':option}. Pass a number of folds as {'cv':option}.",
            )
        return folds


def _get_final_step(model: Any) -> Any:
    return _get_final_step(model.steps[-1][1]) if hasattr(model, "steps") else model
