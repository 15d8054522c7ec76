"""The SQL kernels that only long rows reach, against Polars."""

import numpy as np
import polars as pl
import pytest
from engines import POLARS, SQL
from polars.testing import assert_frame_equal

pytestmark = pytest.mark.filterwarnings("ignore::cp_frames.CalibrationWarning")


def make_rows(row_count, class_count, seed):
    """Softmax rows. Every other row is rounded, which gives it ties and zeros."""
    generator = np.random.default_rng(seed)
    weights = np.exp(2 * generator.standard_normal((row_count, class_count)))
    weights[::2] = weights[::2].round()
    p = weights / weights.sum(axis=1, keepdims=True)
    labels = (p.cumsum(axis=1) < generator.random((row_count, 1))).sum(axis=1)
    return pl.DataFrame({"p": p, "y": labels})


# The class counts reach each sort, and both rank searches.
@pytest.mark.parametrize("class_count", [70, 600, 1100])
@pytest.mark.parametrize(
    "options",
    [
        {"method": "lac"},
        {"method": "aps"},
        {"method": "aps", "alpha": [0.1, 0.3]},
        {"method": "raps", "penalty": 0.001, "k_reg": 5},
        {"method": "saps", "penalty": 0.02},
        {"method": "top_k"},
        {"method": "top_k", "ties": "break"},
    ],
    ids=str,
)
def test_per_class_sets_equal_polars(options, class_count):
    calibration = POLARS.calibrate(
        make_rows(4 * class_count, class_count, seed=0),
        label="y",
        probs="p",
        classes=range(class_count),
        per_class=True,
        **{"alpha": 0.3} | options,
    )
    assert 0 < calibration["threshold"].is_infinite().mean() < 1
    rows = make_rows(30, class_count, seed=1)
    actual, expected = (engine.sets(rows, calibration).drop("p") for engine in (SQL, POLARS))
    assert_frame_equal(actual, expected)


@pytest.mark.parametrize("class_count", [15, 16, 17, 70, 600, 1100])
def test_p_values_equal_polars(class_count):
    scores = POLARS.calibration_scores(
        make_rows(500, class_count, seed=0),
        label="y",
        probs="p",
        classes=range(class_count),
        method="aps",
    )
    rows = make_rows(10, class_count, seed=1)
    actual, expected = (engine.p_values(rows, scores)["p_values"] for engine in (SQL, POLARS))
    assert [list(row.values()) for row in actual] == [list(row.values()) for row in expected]
