"""Passing null text to a scikit-learn model as the missing value that it was fitted on.

Polars gives scikit-learn None, and pandas usually NaN. Encoders and imputers tell the two apart.
"""

import math
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import polars as pl

type MissingValues = dict[str, float | None]


def find_missing_values(model: Any, features: list[str]) -> MissingValues:
    """NaN or None for each feature whose encoder or imputer expects one of them."""
    missing_values: MissingValues = {}
    for estimator, names in _iterate_estimators(model, features, set()):
        for name, value in _list_missing_values(estimator, names):
            # An encoder has the category None only if None passed through every imputer.
            if value is None or name not in missing_values:
                missing_values[name] = value
    return missing_values


def convert_nulls(inputs: pl.DataFrame, missing_values: MissingValues) -> Any:
    """`inputs`, as a pandas frame if a non-numeric column needs NaN, which Polars cannot hold."""
    nullable = [
        values.name for values in inputs if values.has_nulls() and not values.dtype.is_numeric()
    ]
    if all(missing_values.get(name) is None for name in nullable):
        return inputs
    frame = inputs.to_pandas()
    for name in nullable:
        value = missing_values.get(name, math.nan)
        if value is None or frame[name].dtype == object:
            frame[name] = frame[name].astype(object).where(frame[name].notna(), value)
    return frame


def _iterate_estimators(
    node: Any, names: list[str], visited: set[int]
) -> Iterator[tuple[Any, list[str]]]:
    """Each estimator nested in `node`, with the features that can reach it."""
    if isinstance(node, Mapping):
        children = list(node.values())
    elif isinstance(node, list | tuple):
        children = list(node)
    elif hasattr(node, "get_params") and not isinstance(node, type) and id(node) not in visited:
        visited.add(id(node))
        fitted_names = list(getattr(node, "feature_names_in_", []))
        if fitted_names and set(fitted_names) <= set(names):
            names = fitted_names
        yield node, names
        children = list(vars(node).values())
    else:
        return
    for child in children:
        yield from _iterate_estimators(child, names, visited)


def _list_missing_values(estimator: Any, names: list[str]) -> Iterator[tuple[str, float | None]]:
    if hasattr(estimator, "n_features_in_") and hasattr(estimator, "missing_values"):
        yield from (
            (name, value) for name in names for value in _keep_missing([estimator.missing_values])
        )
    categories = getattr(estimator, "categories_", [])
    for index, values in enumerate(categories):
        if isinstance(values, np.ndarray) and values.dtype == object:
            sources = [names[index]] if len(categories) == len(names) else names
            # Encoders sort None and NaN last.
            yield from ((name, value) for name in sources for value in _keep_missing(values[-2:]))


def _keep_missing(values: Any) -> list[float | None]:
    return [
        value
        for value in values
        if value is None or (isinstance(value, float) and math.isnan(value))
    ]
