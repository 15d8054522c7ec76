"""In the SQL macros, a probability within 0.001 of [0, 1] counts as 0 or 1."""

import math

import numpy as np
import polars as pl
import pytest
from engines import SQL
from expected_errors import ExpectedError
from polars.testing import assert_frame_equal

ROW_COUNT = 200
LOWEST, HIGHEST = -0.001, 1.001


def make_rows(seed, class_count=3):
    """Return rows with rounding errors, and the same rows clipped. A fifth of them are one-hot."""
    generator = np.random.default_rng(seed)
    p = generator.dirichlet(np.ones(class_count), ROW_COUNT)
    labels = np.array([generator.choice(class_count, p=row) for row in p])
    p[::5] = p[::5] == p[::5].max(axis=1, keepdims=True)
    p[1::5] = np.where(p[1::5] < np.median(p[1::5], axis=1, keepdims=True), 0, p[1::5])
    p /= p.sum(axis=1, keepdims=True)
    unclipped = np.where(p == 0, generator.choice([LOWEST, -1e-9], p.shape), p)
    unclipped = np.where(p == 1, generator.choice([HIGHEST, 1.00001], p.shape), unclipped)
    return [pl.DataFrame({"y": labels, "p": values.tolist()}) for values in (unclipped, p)]


def assert_equal_results(call, *row_pairs):
    actual, expected = (
        call(*rows).drop("p", strict=False) for rows in zip(*row_pairs, strict=True)
    )
    assert_frame_equal(actual, expected, check_exact=True)


def calibrate(rows, **options):
    return SQL.calibrate(rows, label="y", probs="p", classes=range(len(rows["p"][0])), **options)


@pytest.mark.parametrize("class_count", [3, 60])
@pytest.mark.parametrize("method", ["lac", "aps", "raps", "saps", "margin", "top_k"])
def test_calibration_and_sets_equal_those_of_clipped_rows(method, class_count):
    rows = make_rows(0, class_count)
    assert_equal_results(lambda frame: calibrate(frame, method=method), rows)
    calibration = calibrate(rows[1], method=method)
    assert_equal_results(lambda frame: SQL.sets(frame, calibration), make_rows(1, class_count))


def test_p_values_equal_those_of_clipped_rows():
    def compute_p_values(rows, new_rows):
        return SQL.p_values(
            new_rows, SQL.calibration_scores(rows, label="y", probs="p", classes=range(3))
        )

    assert_equal_results(compute_p_values, make_rows(0), make_rows(1))


def test_single_column_is_clipped_before_its_complement():
    rows = pl.DataFrame({"y": [0, 1, 0, 1], "p": [LOWEST, LOWEST, HIGHEST, HIGHEST]})
    assert SQL.scores(rows, label="y", probs="p")["score"].to_list() == [0, 1, 1, 0]


def test_scalar_score_is_clipped():
    query = "SELECT cp_score([1.001, -0.001], 1), cp_score([1.001, -0.001], 2, method := 'aps')"
    assert SQL.connection.sql(query).fetchall() == [(0, 1)]


def test_row_sum_is_that_of_the_clipped_values():
    rows = pl.DataFrame({"y": [0], "p": [[1.0] + [-0.0009876543] * 99]})
    assert SQL.scores(rows, label="y", probs="p", classes=range(100))["score"].to_list() == [0]


@pytest.mark.parametrize("multi_label", [False, True])
def test_decisions_and_their_check_equal_those_of_clipped_rows(multi_label):
    label = pl.concat_list("y") if multi_label else pl.col("y")
    rows, new_rows = ([frame.with_columns(y=label) for frame in make_rows(seed)] for seed in (0, 1))
    risk = "false_negative_rate" if multi_label else "selective_error"

    def calibrate_risk(frame):
        return SQL.calibrate_risk(
            frame, label="y", probs="p", classes=range(3), risk=risk, alpha=0.6
        )

    def decide(frame):
        return SQL.predict_decisions(frame, calibration, multi_label=multi_label)

    calibration = calibrate_risk(rows[1])
    assert_equal_results(calibrate_risk, rows)
    assert_equal_results(decide, new_rows)
    assert_equal_results(
        lambda frame: SQL.check(decide(frame), calibration, decision="decision"), new_rows
    )


def test_drift_equals_that_of_clipped_rows():
    # Every top probability is 1, so the lower cuts lie between 1 and 1.00001.
    unclipped, clipped = (rows.gather_every(5) for rows in make_rows(0))
    calibration = calibrate(clipped)
    assert_equal_results(lambda rows: SQL.detect_drift(rows, calibration), [unclipped, clipped])


def test_gate_compares_the_sets_of_unclipped_rows():
    calibration = calibrate(make_rows(0)[1])
    rows = make_rows(1)[0].gather_every(5).with_columns(prediction_set=pl.lit([0, 1, 2]))
    with ExpectedError("sets_of_another_calibration", "In 40 of 40").assert_raised(SQL):
        SQL.check(rows, calibration.with_columns(threshold=0.5))


@pytest.mark.parametrize("value", [math.nextafter(LOWEST, -1), math.nextafter(HIGHEST, 2)])
def test_value_beyond_the_tolerance_is_rejected(value):
    rows = pl.DataFrame({"y": [0], "p": [[-1e-9, value, float(value < 0)]]})
    expected = ExpectedError("invalid_probability", f"holds {value!r},")
    with expected.assert_raised(SQL):
        calibrate(rows)
    with expected.assert_raised(SQL):
        SQL.sets(rows, calibrate(make_rows(0)[1], method="aps"))
    with expected.assert_raised(SQL):
        SQL.scores(rows.with_columns(p=value), label="y", probs="p")


@pytest.mark.parametrize(("probs", "transform"), [("p", "sigmoid"), (["q", "p"], "softmax")])
def test_logits_are_not_clipped(probs, transform):
    rows = pl.DataFrame({"y": 1, "q": 0.0, "p": [LOWEST, HIGHEST]})
    scores = SQL.scores(rows, label="y", probs=probs, classes=[0, 1], transform=transform)
    expected = [1 / (1 + math.exp(logit)) for logit in rows["p"]]
    assert scores["score"].to_list() == pytest.approx(expected, abs=1e-9)
