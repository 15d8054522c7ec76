"""Outputs of a regressor and of a multi-label model, for the command line and the charts."""

import numpy as np
import polars as pl


def make_priced_rows(row_count, seed=0):
    """The error of `guess` grows with it, so constant-width intervals miss large values."""
    random = np.random.default_rng(seed)
    guess = random.uniform(100, 1000, row_count)
    return pl.DataFrame(
        {
            "price": guess * (1 + random.normal(0, 0.1, row_count)),
            "guess": guess,
            "spread": guess / 10,
            "low": guess * 0.85,
            "high": guess * 1.15,
            "shop": random.choice(["007", "008"], row_count),
        }
    ).with_columns(day=pl.date(2025, 3, pl.int_range(row_count) * 10 // row_count + 1))


def make_tagged_rows(row_count, classes, seed=0):
    random = np.random.default_rng(seed)
    probabilities = random.random((row_count, len(classes)))
    masks = random.random(probabilities.shape) < probabilities
    tags = [[name for name, is_set in zip(classes, mask, strict=True) if is_set] for mask in masks]
    rows = pl.from_numpy(probabilities, schema=[f"p_{name}" for name in classes], orient="row")
    return rows.with_columns(tags=pl.Series(tags))
