"""The library against the oracle, on prices in cents, which Float64 cannot hold exactly."""

import math

import interval_oracle
import numpy as np
import polars as pl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from interval_samples import METHODS, calibrate_rows, get_bounds, predict_rows, select_options

import cp_frames as cp

pytestmark = pytest.mark.filterwarnings("ignore:Too few calibration rows")

PRICES = (st.integers(-500, 500) | st.integers(-(10**12), 10**12)).map(lambda cents: cents / 100)
ALPHAS = st.sampled_from([0.1, 0.2, 0.5, 0.8])
SIDES = st.sampled_from(["both", "lower", "upper"])


@st.composite
def draw_row(draw):
    low, high = sorted([draw(PRICES), draw(PRICES)])
    return {
        "y": draw(PRICES),
        "prediction": draw(PRICES),
        "scale": draw(st.integers(1, 10**6)) / 100,
        "low": low,
        "high": high,
        "weight": draw(st.sampled_from([0.25, 1.0, 2.0])),
        "group": draw(st.sampled_from(["a", None])),
    }


ROWS = st.lists(draw_row(), min_size=1, max_size=25)
quick = settings(max_examples=25, deadline=None, derandomize=True, database=None)


@pytest.mark.parametrize("method", METHODS)
@quick
@given(
    ROWS,
    ALPHAS,
    SIDES,
    st.sampled_from([{}, {"delta": 0.2}, {"weight": "weight"}]),
    st.booleans(),
    st.booleans(),
)
def test_bounds_tightly_enclose_the_oracle(method, rows, alpha, side, options, is_grouped, is_lazy):
    frame = pl.DataFrame(rows, schema_overrides={"group": pl.String})
    options = options | select_options(method, side) | {"by": "group" if is_grouped else None}
    calibration = calibrate_rows(frame, is_lazy, alpha=alpha, **options)
    bounds = get_bounds(predict_rows(frame, calibration, is_lazy)).tolist()
    for row, (lower, upper) in zip(rows, bounds, strict=True):
        members = [other for other in rows if not is_grouped or other["group"] == row["group"]]
        weight = row["weight"] if "weight" in options else None
        thresholds = interval_oracle.compute_thresholds(
            members, method, alpha, side, options.get("delta"), weight
        )
        if weight is None:
            stored = (
                calibration.filter(pl.col("group").eq_missing(row["group"]))
                if is_grouped
                else calibration
            )
            assert stored["threshold"].to_list() == thresholds
        expected = interval_oracle.compute_bounds(row, method, thresholds, side)
        assert lower <= expected[0]
        assert upper >= expected[1]
        magnitude = max(abs(row[name]) for name in ("prediction", "low", "high"))
        assert [lower, upper] == pytest.approx(
            list(map(float, expected)), rel=1e-14, abs=magnitude * 1e-14
        )
        scores = interval_oracle.compute_scores(row, method, side)
        if all(score <= threshold for score, threshold in zip(scores, thresholds, strict=True)):
            assert lower <= row["y"] <= upper


@pytest.mark.parametrize("method", METHODS)
def test_label_whose_score_equals_the_threshold_is_covered(method):
    rng, count = np.random.default_rng(0), 20_000
    y, prediction, scale, width = rng.integers(1, 10 ** rng.integers(2, 9, (4, count))) / 100
    rows = pl.DataFrame(
        {
            "y": y,
            "prediction": prediction,
            "scale": scale,
            "low": prediction,
            "high": prediction + width,
        }
    )
    rows = rows.with_row_index("id")
    # Three copies of a row make its own score the threshold of its group.
    calibration = calibrate_rows(pl.concat([rows] * 3), by="id", alpha=0.5, **METHODS[method])
    assert calibration["threshold"].is_finite().all()
    assert predict_rows(rows, calibration).select(cp.interval_covers("y").all()).item()


@quick
@given(ROWS, SIDES, st.sampled_from(["absolute", "normalized", "cqr"]))
def test_score_expression_equals_the_oracle(rows, side, method):
    score = pl.col("y").cp.regression_score(**select_options(method, side))
    expected = [interval_oracle.compute_scores(row, method, side)[0] for row in rows]
    assert pl.DataFrame(rows).select(score)["score"].to_list() == expected


@quick
@given(ROWS, ALPHAS)
def test_report_equals_the_oracle(rows, alpha):
    # Some intervals are empty, and the copies keep them a minority.
    triples = [(row["y"], row["prediction"], row["high"]) for row in rows]
    triples += [(row["y"], row["low"], row["high"]) for row in rows]
    frame = pl.DataFrame(triples, ["y", "low", "high"], orient="row")
    report = cp.coverage(frame, label="y", lower="low", upper="high", alpha=alpha)
    expected = interval_oracle.summarize_intervals(triples, alpha)
    assert report.select(*expected).row(0, named=True) == pytest.approx(expected)


def test_expressions_never_cover_an_invalid_row():
    rows = pl.DataFrame(
        {"y": [1.0] * 4 + [None, math.nan], "bound": [2, None, math.nan, -math.inf, 2, 2]},
        strict=False,
    )
    result = rows.select(
        cp.regression_score("y", "bound"), pl.col("y").cp.interval_covers(pl.lit(0), "bound")
    )
    assert result["score"].to_list() == [1, math.inf, math.inf, math.inf, None, None]
    assert result["covers"].to_list() == [True, False, False, False, None, None]
