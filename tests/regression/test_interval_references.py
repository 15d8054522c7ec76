"""Independent references: the diamonds figures, MAPIE, crepes and simulation."""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import polars as pl
import pytest
from crepes import ConformalRegressor
from interval_samples import (
    METHODS,
    calibrate_rows,
    eager_and_lazy,
    get_bounds,
    make_regression_rows,
    predict_rows,
)
from mapie.conformity_scores import AbsoluteConformityScore
from mapie.regression import ConformalizedQuantileRegressor, SplitConformalRegressor

import cp_frames as cp
from benchmarks.intervals import ColumnRegressor, simulate_coverage

HOLDOUT, NEW_ROWS = make_regression_rows(1004), make_regression_rows(200, seed=1)


def compute_bounds(method, **options):
    return get_bounds(predict_rows(NEW_ROWS, calibrate_rows(HOLDOUT, **METHODS[method], **options)))


@eager_and_lazy
@pytest.mark.parametrize("index", range(8))
def test_diamonds_match_the_expected_figures(shared_data, index, is_lazy):
    expected = json.loads((shared_data / "diamonds_expected.json").read_text())[index]
    rows = pl.read_parquet(shared_data / "diamonds_scored.parquet").rename({"price": "y"})
    calibration = calibrate_rows(rows.filter(split="calibration"), is_lazy, **expected["arguments"])
    intervals = predict_rows(rows.filter(split="test"), calibration, is_lazy)
    report = cp.coverage(intervals, calibration, by=[]).row(0, named=True)
    assert (report["covered"], round(report["mean_width"], 2)) == (
        expected["covered"],
        expected["mean_width"],
    )


def test_diamonds_example_shows_the_failure_and_the_fix(shared_data):
    script = Path(__file__).parents[2] / "examples" / "diamonds.py"
    command = [sys.executable, script, shared_data / "diamonds_scored.parquet"]
    output = subprocess.run(command, capture_output=True, encoding="utf-8", check=True).stdout
    verdicts = [
        line.split("|")[-2].strip() for line in output.splitlines() if "%" in line and "|" in line
    ]
    assert verdicts == ["blocks", "holds", "blocks", "holds", "holds"]
    assert "Calibrate with method='normalized'" in output


@pytest.mark.parametrize("method", ["absolute", "signed"])
def test_bounds_equal_mapie(method):
    score = AbsoluteConformityScore(sym=method == "absolute")
    model = SplitConformalRegressor(ColumnRegressor().fit(), 0.9, score, prefit=True)
    model.conformalize(HOLDOUT.select("prediction").to_numpy(), HOLDOUT["y"].to_numpy())
    expected = model.predict_interval(NEW_ROWS.select("prediction").to_numpy())[1][:, :, 0]
    assert compute_bounds(method) == pytest.approx(expected, rel=1e-12)


def test_cqr_bounds_equal_mapie():
    columns = ["low", "high", "prediction"]
    estimators = [ColumnRegressor(index).fit() for index in range(3)]
    model = ConformalizedQuantileRegressor(estimators, 0.9, prefit=True)
    model.conformalize(HOLDOUT.select(columns).to_numpy(), HOLDOUT["y"].to_numpy())
    _, expected = model.predict_interval(
        NEW_ROWS.select(columns).to_numpy(), symmetric_correction=True
    )
    assert compute_bounds("cqr") == pytest.approx(expected[:, :, 0], rel=1e-12)


@pytest.mark.parametrize("by", [None, "region"])
@pytest.mark.parametrize("method", ["absolute", "normalized"])
def test_bounds_equal_crepes(method, by):
    def select_arguments(rows):
        sigmas = rows["scale"].to_numpy() if method == "normalized" else None
        return {"sigmas": sigmas, "bins": by and rows[by].to_numpy()}

    residuals = (HOLDOUT["y"] - HOLDOUT["prediction"]).to_numpy()
    model = ConformalRegressor().fit(residuals, **select_arguments(HOLDOUT))
    expected = model.predict_int(
        NEW_ROWS["prediction"].to_numpy(), confidence=0.9, y_min=8, **select_arguments(NEW_ROWS)
    )
    assert compute_bounds(method, by=by, lower_limit=-1e9).clip([8, -np.inf]) == pytest.approx(
        expected, rel=1e-12
    )


@pytest.mark.parametrize("side", ["both", "upper"])
@pytest.mark.parametrize("method", METHODS)
def test_simulated_coverage_is_nominal(method, side):
    # With 39 calibration rows the ranks are exact, and one rank off would move coverage by 2.5%.
    coverages = simulate_coverage(method, side, trial_count=2000, calibration_size=39)["coverage"]
    assert coverages.mean() == pytest.approx(0.9, abs=0.005)


def test_delta_bounds_the_fraction_of_undercovering_calibrations():
    trials = simulate_coverage(
        "signed", trial_count=300, calibration_size=200, test_size=1000, delta=0.1
    )
    assert (trials["coverage"] < 0.9).mean() <= 0.1
