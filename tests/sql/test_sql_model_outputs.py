"""Logits, label-and-score lists, Spark ML vectors and text ids in the SQL macros."""

import hashlib

import numpy as np
import polars as pl
import pytest
from engines import POLARS, SQL
from polars.testing import assert_frame_equal, assert_series_equal

import cp_frames as cp

CLASSES = ["ash", "elm", "oak"]
ROW_COUNT = 120


def make_logits(seed):
    generator = np.random.default_rng(seed)
    labels = generator.integers(3, size=ROW_COUNT)
    logits = generator.normal(size=(ROW_COUNT, 3)) + 2 * np.eye(3)[labels]
    return pl.DataFrame(logits, schema=CLASSES).with_columns(y=pl.Series(CLASSES).gather(labels))


def make_probabilities(seed):
    """Rows whose smallest probability is 0."""
    rows = make_logits(seed)
    weights = rows.select(CLASSES).to_numpy()
    weights = weights - weights.min(axis=1, keepdims=True)
    return rows.select("y", p=pl.Series((weights / weights.sum(axis=1, keepdims=True)).tolist()))


def convert_to_label_scores(rows):
    entries = [
        [{"score": x, "label": name} for x, name in sorted(zip(p, CLASSES, strict=True)) if x]
        for p in rows["p"]
    ]
    return rows.with_columns(p=pl.Series(entries))


def convert_to_vectors(rows):
    """Sparse and dense vectors in alternate rows."""
    vectors = [
        {"type": 1, "size": None, "indices": None, "values": p}
        if index % 2
        else {
            "type": 0,
            "size": 3,
            "indices": np.flatnonzero(p).tolist(),
            "values": [x for x in p if x],
        }
        for index, p in enumerate(rows["p"].to_list())
    ]
    return rows.with_columns(p=pl.Series(vectors))


@pytest.mark.parametrize(
    ("convert", "classes"), [(convert_to_label_scores, None), (convert_to_vectors, CLASSES)]
)
def test_nested_layout_equals_plain_list(convert, classes):
    rows, new_rows = make_probabilities(0), make_probabilities(1)
    expected = POLARS.calibrate(rows, label="y", probs="p", classes=CLASSES)
    calibration = SQL.calibrate(convert(rows), label="y", probs="p", classes=classes)
    assert_frame_equal(calibration, expected, check_exact=True)
    sets = SQL.sets(convert(new_rows), calibration)
    expected_sets = POLARS.sets(new_rows, expected)
    assert sets["prediction_set"].to_list() == expected_sets["prediction_set"].to_list()
    assert_series_equal(
        SQL.detect_drift(sets, calibration)["fraction_below_p50"],
        POLARS.detect_drift(expected_sets, expected)["fraction_below_p50"],
    )


def test_label_scores_may_sum_to_less_than_one():
    rows = pl.DataFrame({"y": [7, 8], "p": [[{"id": 7, "p": 0.25}], [{"id": 9, "p": 0.5}]]})
    assert SQL.scores(rows, label="y", probs="p")["score"].to_list() == [0.75, 1.0]


@pytest.mark.parametrize("method", ["aps", "top_k"])
def test_top_float32_scores_equal_polars(method):
    entry_type = pl.Struct({"score": pl.Float32, "label": pl.String})
    rows, new_rows = (
        convert_to_label_scores(make_probabilities(seed)).with_columns(
            pl.col("p").list.tail(1).cast(pl.List(entry_type))
        )
        for seed in (0, 1)
    )
    options = {"label": "y", "probs": "p", "method": method, "alpha": 0.3}
    calibration = SQL.calibrate(rows, **options)
    assert_frame_equal(calibration, POLARS.calibrate(rows, **options), check_exact=True)
    expected_sets = POLARS.sets(new_rows, calibration)["prediction_set"]
    assert SQL.sets(new_rows, calibration)["prediction_set"].to_list() == expected_sets.to_list()


@pytest.mark.parametrize("transform", [None, "softmax"])
def test_gate_rejects_sets_of_another_alpha_from_top_scores(transform):
    rows, new_rows = (
        convert_to_label_scores(make_probabilities(seed)).with_columns(
            pl.col("p").list.eval(pl.element().struct.with_fields(pl.field("score") * 0.9))
        )
        for seed in (0, 1)
    )
    calibration, other = (
        POLARS.calibrate(rows, label="y", probs="p", transform=transform, alpha=alpha)
        for alpha in (0.1, 0.01)
    )
    report = SQL.check(POLARS.sets(new_rows, calibration), calibration)
    assert report["status"].to_list() == ["within_noise"]
    with pytest.raises(cp.InputError, match="another alpha or calibration"):
        SQL.check(POLARS.sets(new_rows, other), calibration)


@pytest.mark.parametrize(
    ("label", "outputs", "classes", "code"),
    [
        ("Ash", [{"label": "ash", "score": 1.0}], None, "near_match"),
        (0, [{"label": "ash", "score": 1.0}], None, "score_label_type_mismatch"),
        ("ash", [{"label": "ash", "score": 1.0, "rank": 1}], CLASSES, "invalid_score_fields"),
        (
            "ash",
            {"type": 0, "size": 2, "indices": [0], "values": [1.0]},
            CLASSES,
            "wrong_list_length",
        ),
        (
            "ash",
            {"type": 0, "size": 3, "indices": [3], "values": [1.0]},
            CLASSES,
            "invalid_spark_vector",
        ),
    ],
)
def test_invalid_nested_layout_raises(label, outputs, classes, code):
    with pytest.raises(cp.InputError) as raised:
        SQL.scores(
            pl.DataFrame({"y": [label], "p": [outputs]}), label="y", probs="p", classes=classes
        )
    assert raised.value.code == code


@pytest.mark.parametrize(
    ("entries", "code"),
    [
        ([("ash", 0.5), ("ash", 0.5)], "repeated_score_label"),
        ([("fir", 0.5)], "unknown_score_label"),
        ([], "null_probability_list"),
        ([("ash", 0.9), ("elm", 0.9)], "invalid_probability_sum"),
        ([("ash", None)], "invalid_probability"),
    ],
)
def test_invalid_label_scores_raise(entries, code):
    lists = [[{"label": name, "score": x} for name, x in row] for row in ([("ash", 1.0)], entries)]
    rows = pl.DataFrame({"y": "ash", "p": lists})
    with pytest.raises(cp.InputError) as raised:
        SQL.scores(rows, label="y", probs="p", classes=CLASSES)
    assert raised.value.code == code


@pytest.mark.parametrize("transform", ["softmax", "sigmoid", "normalize"])
def test_transform_equals_polars(transform):
    rows, new_rows = (make_logits(seed).with_columns(pl.col(CLASSES) + 4) for seed in (0, 1))
    options = {"label": "y", "probs": CLASSES, "transform": transform}
    calibration = SQL.calibrate(rows, **options)
    assert calibration["cp_settings"][0]["transform"] == transform
    sets = SQL.sets(new_rows, calibration)
    drift = SQL.detect_drift(sets, calibration)
    assert 0.3 < drift["fraction_below_p50"].item() < 0.7
    assert_frame_equal(calibration, POLARS.calibrate(rows, **options), check_exact=True)
    expected_sets = POLARS.sets(new_rows, calibration)
    assert sets["prediction_set"].to_list() == expected_sets["prediction_set"].to_list()


@pytest.mark.parametrize("multi_label", [False, True])
def test_sigmoid_decisions_equal_polars(multi_label):
    label = pl.concat_list("y") if multi_label else pl.col("y") == "oak"
    rows = make_logits(0).with_columns(y=label)
    options = {"label": "y", "probs": CLASSES if multi_label else "oak", "transform": "sigmoid"}
    calibration = SQL.calibrate_risk(rows, risk="false_negative_rate", **options)
    decisions = SQL.predict_decisions(rows, calibration, multi_label=multi_label)
    expected = POLARS.calibrate_risk(rows, risk="false_negative_rate", **options)
    assert_frame_equal(calibration, expected, check_exact=True)
    expected_decisions = POLARS.predict_decisions(rows, expected)
    assert decisions["decision"].to_list() == expected_decisions["decision"].to_list()


@pytest.mark.parametrize(
    ("transform", "outputs"),
    [
        ("softmax", [1.0, float("nan")]),
        ("softmax", [float("-inf"), float("-inf")]),
        ("sigmoid", [1.0, float("inf")]),
        ("sigmoid", [1.0, None]),
        ("normalize", [1.0, -1.0]),
        ("normalize", [0.0, 0.0]),
    ],
)
def test_invalid_outputs_raise(transform, outputs):
    rows = pl.DataFrame({"y": 0, "p": [outputs]})
    with pytest.raises(cp.InputError, match=f"transform := '{transform}' cannot convert"):
        SQL.scores(rows, label="y", probs="p", classes=[0, 1], transform=transform)


def test_text_id_draws_as_its_digest_with_k_reg_zero():
    texts = [f"é{index}" if index % 2 else str(index) for index in range(ROW_COUNT)]
    digests = [int(hashlib.md5(text.encode()).hexdigest()[:8], 16) for text in texts]
    rows = make_probabilities(0).with_columns(text=pl.Series(texts), digest=pl.Series(digests))
    options = {"label": "y", "probs": "p", "classes": CLASSES, "method": "raps", "penalty": 0.1}
    assert_series_equal(
        SQL.scores(rows, id="text", k_reg=0, **options)["score"],
        POLARS.scores(rows, id="digest", k_reg=0, **options)["score"],
        check_exact=True,
    )
