"""Tables that each validator must evaluate identically."""

import subprocess
import sys
from contextlib import contextmanager

import polars as pl
import pytest
from samples import ABC, make_synthetic_rows

import cp_frames as cp

CALIBRATION = cp.calibrate(make_synthetic_rows(4000), "label", ABC, by="region")
GOOD = cp.sets(make_synthetic_rows(2000, seed=1), CALIBRATION)
# In the south, the labels no longer follow the model.
DRIFTED = GOOD.with_columns(
    label=pl.when(region="south").then(pl.col("label").shuffle(0)).otherwise("label")
)

UNCHECKABLE = {
    "no rows": GOOD.clear(),
    "null labels": GOOD.with_columns(label=pl.lit(None, pl.String)),
    "null sets": GOOD.with_columns(prediction_set=pl.lit(None, pl.List(pl.String))),
    "no label column": GOOD.drop("label"),
    "no set column": GOOD.drop("prediction_set"),
    "no group column": GOOD.drop("region"),
    "only unseen groups": cp.sets(GOOD.with_columns(region=pl.lit("east")), CALIBRATION),
    "sets of another alpha": cp.sets(
        GOOD, cp.calibrate(make_synthetic_rows(4000), "label", ABC, by="region", alpha=0.01)
    ),
}
REASONS = {
    "no rows": "too few labelled rows",
    "null labels": "too few labelled rows",
    "null sets": "broken guarantee",
    "no label column": "no label column",
    "no set column": "no prediction-set column",
    "no group column": "region",
    "only unseen groups": "no row has a calibrated group",
    "sets of another alpha": "is not what this calibration gives",
}


def add_target(rows):
    """A numeric target `y` with some nulls, its prediction `guess`, and a second group."""
    target = pl.when(pl.col("id") % 11 > 0).then(pl.col("weight") + 4 * pl.col("u"))
    return rows.with_columns(y=target, guess=pl.col("weight") + 2, is_even=pl.col("id") % 2 == 0)


HOLDOUT, NEW = (add_target(make_synthetic_rows(2000, seed=seed)) for seed in (0, 1))
INTERVALS = cp.calibrate_intervals(HOLDOUT, "y", "guess", by="region", method="signed")
UPPER_BOUNDS = cp.calibrate_intervals(HOLDOUT, "y", "guess", side="upper", alpha=[0.1, 0.2])
DECISIONS = cp.calibrate_risk(HOLDOUT, "label", ABC, risk="selective_error", alpha=0.3, by="region")
GROUPINGS = cp.calibrate(HOLDOUT, "label", ABC, grouping_sets=[["region"], ["is_even"]])
DAYS = pl.datetime(2025, 3, pl.int_range(pl.len()) % 5 + 1)
# Each case has the rows, the calibration and the options.
TASKS = {
    "intervals": (cp.predict_intervals(NEW, INTERVALS), INTERVALS, {"max_mean_width": 1.0}),
    "one-sided intervals": (cp.predict_intervals(NEW, UPPER_BOUNDS), UPPER_BOUNDS, {}),
    "intervals of another tool": (
        NEW.select("y", low=pl.col("guess") - 1, high=pl.col("guess") + 1.5),
        None,
        {"label": "y", "lower": "low", "upper": "high", "alpha": 0.1},
    ),
    "overlapping groups": (cp.sets(NEW, GROUPINGS), GROUPINGS, {}),
    "decisions": (cp.predict_decisions(NEW, DECISIONS), DECISIONS, {}),
    "monitor": (DRIFTED.with_columns(day=DAYS), CALIBRATION, {"monitor": True, "time": "day"}),
}

FORMS = {"eager": lambda rows: rows, "lazy": pl.DataFrame.lazy, "pandas": pl.DataFrame.to_pandas}


def run_python(*arguments, cwd=None):
    command = [sys.executable, *map(str, arguments)]
    return subprocess.run(command, cwd=cwd, capture_output=True, text=True, check=False)


def run_script(source, directory):
    (directory / "script.py").write_text(source)
    return run_python("script.py", cwd=directory)


@contextmanager
def expect_input_error(code, **parameters):
    with pytest.raises(cp.InputError) as caught:
        yield caught
    assert caught.value.code == code
    assert {name: caught.value.parameters[name] for name in parameters} == parameters
