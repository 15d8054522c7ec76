"""Regression rows for the interval tests."""

import numpy as np
import polars as pl
import pytest

import cp_frames as cp

eager_and_lazy = pytest.mark.parametrize("is_lazy", [False, True], ids=["eager", "lazy"])

METHODS = {
    "absolute": {"prediction": "prediction"},
    "normalized": {"prediction": "prediction", "scale": "scale"},
    "cqr": {"lower": "low", "upper": "high"},
    "signed": {"prediction": "prediction", "method": "signed"},
}


def make_regression_rows(row_count, seed=0):
    """Skewed errors whose spread grows with the prediction, and is largest in region north."""
    rng = np.random.default_rng(seed)
    prediction, region = rng.uniform(10, 100, row_count), rng.choice(["north", "south"], row_count)
    scale = prediction**2 / 1000 * np.where(region == "north", 3, 1)
    return pl.DataFrame(
        {
            "y": prediction + scale * (rng.gamma(4, 0.5, row_count) - 2),
            "prediction": prediction,
            "scale": scale,
            "low": prediction - 0.4 * scale,
            "high": prediction + 0.4 * scale,
            "region": region,
        }
    )


def select_options(method, side="both"):
    """The options of `calibrate_intervals`. One-sided cqr takes only that side's quantile."""
    unused = {"lower": "upper", "upper": "lower"}.get(side)
    return {key: value for key, value in METHODS[method].items() if key != unused} | {"side": side}


def calibrate_rows(rows, is_lazy=False, **options):
    frame = rows.lazy() if is_lazy else rows
    return cp.calibrate_intervals(frame, "y", **options).lazy().collect()


def predict_rows(rows, calibration, is_lazy=False, **options):
    frame = rows.lazy() if is_lazy else rows
    return cp.predict_intervals(frame, calibration, **options).lazy().collect()


def get_bounds(intervals):
    return intervals.select("interval_lower", "interval_upper").to_numpy()
