"""Model outputs as other tools save them give the results of plain probabilities."""

import hashlib
import math
import uuid

import numpy as np
import polars as pl
import pytest
from polars.testing import assert_frame_equal

import cp_frames as cp

CLASSES = ["elm", "ash", "oak", "fir"]
RNG = np.random.default_rng(0)
LOGITS = RNG.normal(0, 2, (400, 4))
SIGMOIDS = 1 / (1 + np.exp(-LOGITS))
P = np.exp(LOGITS) / np.exp(LOGITS).sum(axis=1, keepdims=True)
ROWS = pl.DataFrame({"label": [str(RNG.choice(CLASSES, p=p)) for p in P], "id": range(400)})
VECTOR_TYPE = pl.Struct(
    {"type": pl.Int8, "size": pl.Int32, "indices": pl.List(pl.Int32), "values": pl.List(pl.Float64)}
)


def create_labelled_scores(matrix, top_count=4, label="label", score="score"):
    return pl.Series(
        [
            [{score: row[i], label: CLASSES[i]} for i in np.argsort(-row)[:top_count]]
            for row in matrix
        ]
    )


def create_vectors(matrix):
    return pl.Series(
        [
            {"type": 1, "values": row.tolist()}
            if index % 2
            else {"type": 0, "size": 4, "indices": row.nonzero()[0].tolist()}
            | {"values": row[row != 0].tolist()}
            for index, row in enumerate(matrix)
        ],
        dtype=VECTOR_TYPE,
    )


ENCODERS = {
    "array": pl.Series,
    "list": lambda matrix: pl.Series(matrix).arr.to_list(),
    "struct": lambda matrix: pl.DataFrame(matrix, CLASSES, orient="row").to_struct(),
    "labelled": create_labelled_scores,
    "vector": create_vectors,
}


def compute_results(outputs, **options):
    """Every call that reads the outputs. Only the calibrating ones get `options`."""
    rows = ROWS.with_columns(p=outputs)
    score_options = options | {"method": "aps", "id": "id"}
    calibration = cp.calibrate(rows.lazy(), "label", "p", per_class=True, **score_options).collect()
    scored = cp.sets(rows, calibration)
    held_out = cp.calibrate(rows[:200], "label", "p", **options)
    stored_scores = cp.calibration_scores(rows[:200], "label", "p", **score_options)
    risk = cp.calibrate_risk(rows, "label", "p", alpha=0.35, **options)
    return [
        calibration.select("for_class", "n_cal", "threshold"),
        scored.drop("p"),
        cp.sets(rows.rename({"p": "q"}), calibration, probs="q").drop("q"),
        cp.scores(rows, "label", "p", **score_options).drop("p"),
        cp.p_values(rows[200:], stored_scores).drop("p"),
        cp.predict_decisions(rows, risk).drop("p"),
        cp.coverage(cp.sets(rows[200:], held_out), held_out).select("coverage"),
        cp.detect_drift(rows, calibration),
    ]


def assert_equal_results(actual, expected):
    for actual_table, expected_table in zip(actual, expected, strict=True):
        assert_frame_equal(actual_table, expected_table, rel_tol=0, abs_tol=1e-9)


@pytest.mark.parametrize("encoding", ENCODERS)
@pytest.mark.parametrize(
    ("transform", "outputs", "expected"),
    [
        ("softmax", LOGITS + 900, P),
        ("normalize", P * 37, P),
        ("sigmoid", LOGITS, SIGMOIDS / SIGMOIDS.sum(axis=1, keepdims=True)),
    ],
    ids=["softmax", "normalize", "sigmoid"],
)
def test_transform_is_applied_by_every_later_call(encoding, transform, outputs, expected):
    assert_equal_results(
        compute_results(ENCODERS[encoding](outputs), classes=CLASSES, transform=transform),
        compute_results(pl.Series(expected), classes=CLASSES),
    )


def test_softmax_equals_its_definition_exactly():
    rows = ROWS.hstack(pl.DataFrame(LOGITS, CLASSES, orient="row"))
    expected = []
    for logits, label in zip(LOGITS, ROWS["label"], strict=True):
        terms = [math.exp(x - max(logits)) + 65536.0 - 65536.0 for x in logits]
        expected.append(1 - terms[CLASSES.index(label)] / sum(terms))
    assert cp.scores(rows, "label", CLASSES, transform="softmax")["score"].to_list() == expected
    expression = cp.score(CLASSES, "label", transform="softmax")
    assert rows.select(expression)["score"].to_list() == expected


def test_sigmoid_of_a_single_column():
    rows = pl.DataFrame({"x": [0.0, math.log(3), -math.inf], "label": [0, 1, 0]})
    scores = cp.scores(rows, "label", "x", transform="sigmoid")["score"]
    assert scores.to_list() == pytest.approx([0.5, 0.25, 0])
    with pytest.raises(cp.InputError, match="'x' holds inf"):
        cp.calibrate(rows.with_columns(x=math.inf), "label", "x", transform="sigmoid")
    with pytest.raises(cp.InputError, match="is a single column"):
        cp.calibrate(rows, "label", "x", transform="softmax")


@pytest.mark.parametrize("encoding", ["array", "struct", "labelled"])
def test_multi_label_sigmoids_are_not_normalized(encoding):
    rows = ROWS.with_columns(pl.concat_list("label"), x=ENCODERS[encoding](LOGITS), p=SIGMOIDS)
    options = {"risk": "false_negative_rate", "classes": CLASSES}
    actual = cp.calibrate_risk(rows, "label", "x", transform="sigmoid", **options)
    expected = cp.calibrate_risk(rows, "label", "p", **options)
    assert actual["threshold"].item() == pytest.approx(expected["threshold"].item())
    assert cp.predict_decisions(rows, actual).equals(cp.predict_decisions(rows, expected))


@pytest.mark.parametrize(
    "outputs",
    [create_labelled_scores(P), create_labelled_scores(P, label="^tag$", score="confidence")],
)
def test_labelled_scores_take_their_classes_from_the_data(outputs):
    assert_equal_results(compute_results(outputs), compute_results(pl.Series(P), classes=CLASSES))


def test_sparse_and_dense_spark_vectors():
    matrix = np.where(P < 0.02, 0, P)
    matrix /= matrix.sum(axis=1, keepdims=True)
    assert_equal_results(
        compute_results(create_vectors(matrix), classes=CLASSES),
        compute_results(pl.Series(matrix), classes=CLASSES),
    )


@pytest.mark.parametrize("method", ["lac", "aps", "raps", "saps", "margin", "top_k"])
def test_top_labels_alone_give_valid_sets(method):
    rows = ROWS.with_columns(p=create_labelled_scores(P, top_count=2))
    calibration = cp.calibrate(rows, "label", "p", method=method, alpha=0.2)
    scored = cp.sets(rows, calibration)
    assert scored.select(cp.covers("prediction_set", "label").mean()).item() >= 0.78


@pytest.mark.parametrize("method", ["lac", "aps", "raps", "saps", "margin", "top_k"])
def test_sets_agree_with_scores_if_rows_sum_to_less_than_one(method):
    rows = ROWS.with_columns(p=create_labelled_scores(P, top_count=2), u=0.5)
    draws = {"u": "u"} if method in ("aps", "raps", "saps") else {}
    parameters = {"raps": {"penalty": 0.01, "k_reg": 1}, "saps": {"penalty": 0.1}}.get(method, {})
    options = {"method": method, "classes": CLASSES, **draws, **parameters}
    calibration = cp.calibrate(rows, "label", "p", alpha=0.2, **options)
    last_label = {"include_last_label": "randomized"} if draws else {}
    sets = cp.sets(rows, calibration, **draws, **last_label)["prediction_set"]
    for label in CLASSES:
        scores = cp.scores(rows.with_columns(label=pl.lit(label)), "label", "p", **options)["score"]
        expected = scores <= calibration["threshold"].item()
        assert sets.list.contains(label).to_list() == expected.to_list()


def test_absent_class_has_probability_zero():
    entries = [{"class": 3, "p": 0.5}, {"class": 1, "p": 0.25}]
    rows = pl.DataFrame({"label": [1, 3, 7], "p": [entries] * 3})
    assert cp.scores(rows, "label", "p")["score"].to_list() == [0.75, 0.5, 1]


def test_compare_and_recommend_take_transform():
    rows = ROWS.with_columns(x=create_labelled_scores(LOGITS), p=P)
    actual = cp.compare(rows, "label", "x", transform="softmax", methods="lac", splits=1)
    expected = cp.compare(rows, "label", "p", classes=CLASSES, methods="lac", splits=1)
    assert actual["mean_size"].equals(expected["mean_size"])
    assert cp.recommend(rows, "label", "x", transform="softmax").options["transform"] == "softmax"


def test_gate_detects_sets_of_another_alpha_from_logits():
    rows = ROWS.with_columns(p=LOGITS)
    options = {"classes": CLASSES, "transform": "softmax"}
    calibration = cp.calibrate(rows[:200], "label", "p", **options)
    other = cp.calibrate(rows[:200], "label", "p", alpha=0.01, **options)
    assert cp.holds(cp.check(cp.sets(rows[200:], calibration), calibration))
    with pytest.raises(cp.InputError, match="another alpha or calibration"):
        cp.check(cp.sets(rows[200:], other), calibration)


def create_entries(*pairs):
    return [{"label": label, "score": score} for label, score in pairs]


def create_sparse_vector(indices, values, size=4):
    return {"type": 0, "size": size, "indices": indices, "values": values}


@pytest.mark.parametrize(
    ("encoding", "transform", "invalid_row", "code"),
    [
        ("labelled", None, None, "null_probability_list"),
        ("labelled", None, [], "null_probability_list"),
        ("labelled", None, create_entries(("elm", 0.2), ("elm", 0.2)), "repeated_score_label"),
        ("labelled", None, create_entries(("yew", 0.2)), "unknown_score_label"),
        ("labelled", None, create_entries((None, 0.2)), "unknown_score_label"),
        ("labelled", None, create_entries(("elm", None)), "invalid_probability"),
        ("labelled", None, create_entries(("elm", 2.0)), "invalid_probability"),
        ("labelled", None, create_entries(("elm", 0.7), ("ash", 0.7)), "invalid_probability_sum"),
        ("vector", None, None, "null_probability_list"),
        ("vector", None, {"type": 1, "values": [0.5, 0.5]}, "wrong_list_length"),
        ("vector", None, {"type": 2, "values": [0.25] * 4}, "invalid_spark_vector"),
        ("vector", None, create_sparse_vector([0], [1.0], size=5), "wrong_list_length"),
        ("vector", None, create_sparse_vector([4], [1.0]), "invalid_spark_vector"),
        ("vector", None, create_sparse_vector([1, 1], [1.0, 1.0]), "invalid_spark_vector"),
        ("vector", None, create_sparse_vector([0, 1], [1.0]), "invalid_spark_vector"),
        ("vector", None, create_sparse_vector([0], [0.5]), "invalid_probability_sum"),
        ("array", "softmax", None, "null_probability_list"),
        ("list", "softmax", [1.0, 2.0], "wrong_list_length"),
        ("list", "softmax", [0.0, 0.0, 0.0, None], "invalid_probability"),
        ("list", "softmax", [-math.inf] * 4, "invalid_probability"),
        ("list", "sigmoid", [0.0, 0.0, 0.0, math.inf], "invalid_probability"),
        ("list", "normalize", [1.0, 1.0, 1.0, -1.0], "invalid_probability"),
        ("list", "normalize", [0.0] * 4, "invalid_probability"),
        ("struct", "softmax", None, "invalid_probability"),
    ],
)
def test_invalid_row_is_rejected(encoding, transform, invalid_row, code):
    outputs = ENCODERS[encoding](P[:20])
    options = {"classes": CLASSES, "transform": transform}
    calibration = cp.calibrate(ROWS[:20].with_columns(p=outputs), "label", "p", **options)
    invalid = pl.Series([invalid_row], dtype=outputs.dtype)
    rows = ROWS[:21].with_columns(p=pl.concat([outputs[:9], invalid, outputs[9:]]))
    with pytest.raises(cp.InputError) as calibration_error:
        cp.calibrate(rows, "label", "p", **options)
    with pytest.raises(cp.InputError) as prediction_error:
        cp.sets(rows, calibration)
    assert calibration_error.value.code == prediction_error.value.code == code


@pytest.mark.parametrize(
    ("outputs", "options", "pattern"),
    [
        (pl.Series(LOGITS), {"classes": CLASSES}, "transform='softmax'"),
        (pl.Series(SIGMOIDS), {"classes": CLASSES}, "transform='normalize'"),
        (pl.Series(P), {"classes": CLASSES, "transform": "exp"}, "transform='exp' is not known"),
        (pl.Series(P), {"classes": CLASSES, "alpha": {0.1: 0.2}}, "calibrate_risk"),
        (create_vectors(P), {}, "Pass classes="),
        (pl.Series([[{"a": 0.5, "b": 0.5}]] * 400), {}, "a label and a float score"),
        (pl.Series([create_entries(("ELM", 1.0), ("ash", 0.0))] * 400), {}, "'ELM'"),
    ],
)
def test_error_names_the_remedy(outputs, options, pattern):
    with pytest.raises(cp.InputError, match=pattern):
        cp.calibrate(ROWS.with_columns(p=outputs), "label", "p", **options)


@pytest.mark.parametrize("dtype", [pl.String, pl.Categorical])
def test_string_ids_draw_like_their_md5_prefix(dtype):
    texts = ["", "é", *(str(uuid.UUID(int=index)) for index in range(398))]
    hashes = [int(hashlib.md5(text.encode()).hexdigest()[:8], 16) for text in texts]
    results = []
    for ids in (pl.Series(texts, dtype=dtype), pl.Series(hashes)):
        rows = ROWS.with_columns(p=P, id=ids)
        calibration = cp.calibrate(rows, "label", "p", classes=CLASSES, method="aps", id="id")
        scored = cp.sets(rows, calibration, include_last_label="randomized", id="id")
        results.append((calibration["threshold"].item(), scored["prediction_set"].to_list()))
    assert results[0] == results[1]


def test_k_reg_zero_penalizes_every_rank():
    rows, options = ROWS.with_columns(p=P), {"classes": CLASSES, "method": "raps", "penalty": 0.1}
    zero, one = (cp.calibrate(rows, "label", "p", k_reg=k_reg, **options) for k_reg in (0, 1))
    assert zero["threshold"].item() == pytest.approx(one["threshold"].item() + 0.1)
    assert cp.sets(rows, zero).equals(cp.sets(rows, one))


@pytest.mark.parametrize("convert", [pl.DataFrame.to_pandas, pl.DataFrame.to_arrow])
def test_functions_accept_pandas_and_arrow(convert):
    rows = ROWS.with_columns(p=create_labelled_scores(P), y=LOGITS[:, 0], estimate=0.0)
    holdout, new = rows[:200], rows[200:]
    calibration = cp.calibrate(convert(holdout), "label", "p")
    assert calibration.equals(cp.calibrate(holdout, "label", "p"))
    scored = cp.sets(frame=convert(new), calibration=calibration.to_arrow())
    assert scored.equals(cp.sets(new, calibration))
    assert cp.check(convert(scored), calibration).equals(cp.check(scored, calibration))
    intervals = cp.calibrate_intervals(convert(holdout), "y", "estimate")
    assert intervals.equals(cp.calibrate_intervals(holdout, "y", "estimate"))


def test_pandas_column_of_mixed_types_is_an_input_error():
    frame = ROWS[:2].to_pandas().assign(p=[0.5, "high"])
    with pytest.raises(cp.InputError, match="cannot be converted to Polars"):
        cp.calibrate(frame, "label", "p")


def test_tidymodels_columns():
    columns = pl.DataFrame(P, [f".pred_{name}" for name in CLASSES], orient="row")
    rows = ROWS.hstack(columns).with_columns(pl.col("label").alias(".pred_class"))
    probs = pl.selectors.starts_with(".pred_")
    actual = cp.sets(rows, cp.calibrate(rows, "label", probs, prefix=".pred_"))
    plain = ROWS.with_columns(p=P)
    expected = cp.sets(plain, cp.calibrate(plain, "label", "p", classes=CLASSES))
    assert actual["prediction_set"].equals(expected["prediction_set"])
