"""A scikit-learn model's probabilities or predictions, as columns of a Polars frame."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import polars as pl

from cp_frames._core.arrays import Floats
from cp_frames._core.columns import parse_names, resolve_columns, select_column
from cp_frames._core.frames import collect_if_eager, defer_if_lazy, get_schema
from cp_frames._core.matching import cast_to_text
from cp_frames._core.options import validate_text
from cp_frames.errors import InputError
from cp_frames.integrations._sklearn_folds import CrossValidation, validate_unused_options
from cp_frames.integrations._sklearn_nulls import convert_nulls, find_missing_values


def add_probabilities[F: (pl.DataFrame, pl.LazyFrame)](
    frame: F,
    model: Any,
    features: Sequence[str] | None = None,
    *,
    prefix: str = "p_",
    cv: Any = None,
    label: str | None = None,
    unit: str | None = None,
) -> F:
    """Add a column `{prefix}{class}` for each of the model's `classes_`.

    Args:
        frame: The model's input rows. Null text reaches the model as the missing value that it
            was fitted on: NaN or None.
        model: A fitted classifier or Pipeline.
        features: The input columns in the fitted order. Required only if the model was fitted
            without column names.
        prefix: The prefix of the new columns. Pass the same value to `calibrate`.
        cv: For the rows that the model was fitted on: a number of shuffled folds, or a
            scikit-learn splitter. Each row is then predicted by a clone that was fitted on the
            other folds. Calibrating on these gives approximate coverage, not the exact guarantee.
        label: With `cv`, the column to fit the clones on.
        unit: With `cv`, a column whose rows are dependent, and so stay in one fold.

    Returns:
        The frame with a Float64 column for each class.

    Raises:
        InputError: The model has no `predict_proba`, a feature is missing, or an output exists.
            With `cv`: a label is missing or unknown, or the folds do not test each row once.

    >>> from sklearn.dummy import DummyClassifier
    >>> rows = pl.DataFrame({"size": [1, 2, 3, 4], "label": ["cat", "dog", "dog", "dog"]})
    >>> model = DummyClassifier().fit(rows.select("size"), rows["label"])
    >>> add_probabilities(rows, model).row(0, named=True)
    {'size': 1, 'label': 'cat', 'p_cat': 0.25, 'p_dog': 0.75}
    """
    schema, classes = get_schema(frame), _get_classes(model)
    names: list[str] = [f"{prefix}{text}" for text in cast_to_text(classes)]
    if columns := [name for name in names if name in schema]:
        raise InputError(
            "probability_columns_exist",
            t"The table already has the column {columns:list}. Pass another {'prefix':option}.",
        )
    indices = {value: index for index, value in enumerate(classes)}

    def predict_probabilities(estimator: Any, inputs: Any) -> Floats:
        p = np.asarray(estimator.predict_proba(inputs), np.float64)
        if estimator is model:
            return p
        # A fold's training rows may lack a rare class.
        aligned = np.zeros((len(p), len(names)))
        aligned[:, [indices[value] for value in estimator.classes_.tolist()]] = p
        return aligned

    return _add_outputs(frame, model, features, names, predict_probabilities, cv, label, unit)


def add_predictions[F: (pl.DataFrame, pl.LazyFrame)](
    frame: F,
    model: Any,
    features: Sequence[str] | None = None,
    *,
    name: str = "prediction",
    cv: Any = None,
    label: str | None = None,
    unit: str | None = None,
) -> F:
    """Add a regressor's predictions, for `calibrate_intervals` and `predict_intervals`.

    Args:
        frame: As in `add_probabilities`, like `features`, `cv`, `label` and `unit`.
        model: A fitted regressor or Pipeline with one target.
        name: The new column.

    Returns:
        The frame with a Float64 column `name`.

    Raises:
        InputError: The model is no fitted regressor or has several targets, a feature is missing,
            or the output exists. With `cv`, as in `add_probabilities`.

    >>> from sklearn.dummy import DummyRegressor
    >>> rows = pl.DataFrame({"size": [1, 2, 3], "price": [10, 20, 60]})
    >>> model = DummyRegressor().fit(rows.select("size"), rows["price"])
    >>> add_predictions(rows, model)["prediction"].to_list()
    [30.0, 30.0, 30.0]
    >>> add_predictions(rows, model, cv=3, label="price")["prediction"].to_list()
    [40.0, 35.0, 15.0]
    """
    validate_text("name", name)
    if name in get_schema(frame):
        raise InputError(
            "prediction_column_exists",
            t"The table already has the column {name!r}. Pass another {'name':option}.",
        )
    _validate_regressor(model)
    return _add_outputs(frame, model, features, [name], _predict_target, cv, label, unit)


def _predict_target(estimator: Any, inputs: Any) -> Floats:
    predictions = np.asarray(estimator.predict(inputs), np.float64).reshape(len(inputs), -1)
    if (target_count := predictions.shape[1]) > 1:
        raise InputError(
            "several_targets",
            t"The model predicts {target_count} targets, but an interval is for one. Fit a model "
            t"for each target.",
        )
    return predictions


def _add_outputs[F: (pl.DataFrame, pl.LazyFrame)](
    frame: F,
    model: Any,
    features: Sequence[str] | None,
    names: list[str],
    predict: Callable[[Any, Any], Floats],
    cv: Any,
    label: str | None,
    unit: str | None,
) -> F:
    """Add the columns `names`, which `predict` computes from an estimator and its inputs."""
    schema, outputs = get_schema(frame), dict.fromkeys(names, pl.Float64())
    fitted: list[str] = list(getattr(model, "feature_names_in_", []))
    feature_names = parse_names(features, "features") or fitted
    if not feature_names:
        raise InputError(
            "missing_feature_names",
            t"The model has no feature names. Pass {'features':option} in the fitted order.",
        )
    columns = resolve_columns(feature_names, schema, "feature")
    packed = pl.struct(map(select_column, columns))
    missing_values = find_missing_values(model, feature_names)

    def convert_inputs(batch: pl.Series) -> Any:
        inputs = batch.struct.rename_fields(feature_names).struct.unnest()
        table = convert_nulls(inputs, missing_values)
        return table if fitted else table.to_numpy()

    if cv is not None:
        folds = CrossValidation(model, cv, schema, columns, label, unit)

        def predict_folds() -> pl.DataFrame:
            rows = frame.lazy().collect()
            values = folds.predict_rows(
                rows, rows.select(packed).to_series(), convert_inputs, predict
            )
            return rows.hstack(pl.from_numpy(values, schema=names, orient="row"))

        return defer_if_lazy(frame, predict_folds, {**schema, **outputs})
    validate_unused_options(label=label, unit=unit)

    def predict_batch(batch: pl.Series) -> pl.Series:
        if not len(batch):
            return pl.DataFrame(schema=outputs).to_struct()
        values = predict(model, convert_inputs(batch))
        return pl.from_numpy(values, schema=names, orient="row").to_struct()

    predicted = packed.map_batches(predict_batch, pl.Struct(outputs), is_elementwise=True)
    return collect_if_eager(
        frame, frame.lazy().with_columns(_cp_result=predicted).unnest("_cp_result")
    )


def _validate_regressor(model: Any) -> None:
    from sklearn.base import BaseEstimator
    from sklearn.exceptions import NotFittedError
    from sklearn.utils.validation import check_is_fitted

    is_usable = hasattr(model, "predict") and not hasattr(model, "classes_")
    if is_usable and isinstance(model, BaseEstimator):
        try:
            check_is_fitted(model)
        except NotFittedError:
            is_usable = False
    if not is_usable:
        model_type = type(model).__name__
        raise InputError(
            "not_a_fitted_regressor",
            t"{model_type} is not a fitted regressor. Fit it first; or, for a classifier, use "
            t"add_probabilities.",
        )


def _get_classes(model: Any) -> pl.Series:
    classes = getattr(model, "classes_", None)
    if not isinstance(classes, np.ndarray) or not hasattr(model, "predict_proba"):
        model_type = type(model).__name__
        raise InputError(
            "unsupported_model",
            t"{model_type} gives no single-label probabilities: it needs classes_ and "
            t"predict_proba. Fit it first, or wrap it in CalibratedClassifierCV.",
        )
    return pl.Series(classes.tolist())
