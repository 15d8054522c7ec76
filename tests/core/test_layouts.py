"""Every way to store probabilities and labels gives the same thresholds and sets."""

import numpy as np
import oracle
import polars as pl
import polars.selectors as cs
import pytest
from engines import POLARS
from samples import ABC, get_sets, get_strata, make_synthetic_rows, to_oracle_rows

import cp_frames as cp

ROWS = make_synthetic_rows(80)
OPTIONS = {"method": "aps", "u": "u", "alpha": 0.3, "per_class": True}
EXPECTED = oracle.Calibration(
    to_oracle_rows(ROWS, auxiliary_columns=["u"]), 0.3, "aps", per_class=True
)
SETS = [EXPECTED.predict_set(row) for row in to_oracle_rows(ROWS)]
CAB = ["c", "a", "b"]


def replace_probabilities(**columns):
    return ROWS.with_columns(**columns).drop(ABC)


LAYOUTS = {
    "columns": (ROWS, {"probs": CAB}),
    "prefix": (
        ROWS.rename({name: f"p_{name}" for name in ABC}),
        {"probs": ["p_c", "p_a", "p_b"], "prefix": "p_"},
    ),
    "mapping": (
        replace_probabilities(x="b", y="c", z="a"),
        {"probs": {"c": "y", "a": "z", "b": "x"}},
    ),
    "struct": (replace_probabilities(p=pl.struct(CAB)), {"probs": "p"}),
    "array": (replace_probabilities(p=pl.concat_arr(CAB)), {"probs": "p", "classes": CAB}),
    "list": (replace_probabilities(p=pl.concat_list(CAB)), {"probs": "p", "classes": CAB}),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_layout_matches_oracle(engine, layout):
    rows, layout_options = LAYOUTS[layout]
    calibration = engine.calibrate(rows, "label", **layout_options, **OPTIONS)
    assert get_strata(calibration) == EXPECTED.get_strata()
    assert get_sets(engine.sets(rows, calibration)) == SETS


@pytest.mark.parametrize(
    ("first", "second"), list(zip(LAYOUTS, np.roll(list(LAYOUTS), 1).tolist(), strict=True))
)
def test_new_rows_may_have_another_layout(engine, first, second):
    calibration = POLARS.calibrate(LAYOUTS[first][0], "label", **LAYOUTS[first][1], **OPTIONS)
    rows, layout_options = LAYOUTS[second]
    assert get_sets(engine.sets(rows, calibration, **layout_options)) == SETS


def test_list_column_accepts_another_class_order(engine):
    calibration = POLARS.calibrate(LAYOUTS["list"][0], "label", "p", classes=CAB, **OPTIONS)
    new = replace_probabilities(p=pl.concat_list(ABC))
    assert get_sets(engine.sets(new, calibration, probs="p", classes=ABC)) == SETS


def test_struct_fields_are_matched_by_name(engine):
    calibration = POLARS.calibrate(LAYOUTS["struct"][0], "label", "p", **OPTIONS)
    assert (
        get_sets(engine.sets(replace_probabilities(p=pl.struct("b", "c", "a")), calibration))
        == SETS
    )


def test_selector_resolves_probability_columns():
    rows = LAYOUTS["prefix"][0]
    calibration = rows.cp.calibrate("label", cs.starts_with("p_"), prefix="p_", **OPTIONS)
    assert get_sets(rows.cp.sets(calibration)) == SETS


@pytest.mark.parametrize(
    ("classes", "has_class_names"), [([False, True], False), ([0, 1], False), (["yes", "no"], True)]
)
def test_single_column_is_probability_of_last_class(engine, classes, has_class_names):
    rows = pl.DataFrame({"p": [0.1, 0.8, 0.3, 0.35], "label": classes * 2})
    class_options = {"classes": classes} if has_class_names else {}
    calibration = engine.calibrate(rows, "label", "p", alpha=0.2, **class_options)
    new = pl.DataFrame({"p": [0.2, 0.9, 0.5]})
    assert get_sets(engine.sets(new, calibration)) == [classes[:1], classes[1:], sorted(classes)]


@pytest.mark.parametrize(
    ("dtype", "classes"),
    [
        (pl.Categorical, ["b", "c", "a"]),
        (pl.Enum(["c", "unused", "a", "b"]), ["b", "c", "a"]),
        (pl.UInt8, [10, 9, 255]),
        (pl.Int64, [-1, 2**40, 0]),
        (pl.Float64, [2, 1, 0]),
    ],
    ids=str,
)
def test_every_label_dtype_matches_oracle(engine, dtype, classes):
    rows = make_synthetic_rows(60, classes).with_columns(pl.col("label").cast(dtype))
    calibration = engine.calibrate(rows, "label", list(map(str, classes)), alpha=0.2)
    scored = engine.sets(rows, calibration)
    expected = oracle.Calibration(to_oracle_rows(rows, classes), 0.2)
    assert get_sets(scored) == [expected.predict_set(row) for row in expected.rows]
    assert engine.coverage(scored, calibration)["covered"].item() == oracle.compute_threshold_rank(
        60, 0.2
    )


def test_sets_have_the_type_of_the_labels():
    dtype = pl.Enum(CAB)
    rows = ROWS.with_columns(pl.col("label").cast(dtype))
    assert cp.sets(rows, cp.calibrate(rows, "label", ABC)).schema["prediction_set"] == pl.List(
        dtype
    )


@pytest.mark.parametrize(
    "options",
    [
        {"method": "lac"},
        {"method": "aps"},
        {"method": "raps", "penalty": 0.001, "k_reg": 20},
        {"method": "top_k", "ties": "break"},
    ],
    ids=lambda options: options["method"],
)
def test_1000_float32_classes_match_oracle(engine, options):
    random = np.random.default_rng(0)
    p = random.dirichlet(np.full(1000, 0.05), 30).astype(np.float32)
    labels = [int(random.choice(1000, p=row / row.sum())) for row in p]
    rows = pl.DataFrame({"p": p, "label": labels})
    calibration = engine.calibrate(rows, "label", "p", classes=range(1000), alpha=0.2, **options)
    oracle_rows = [oracle.Row(dict(enumerate(row)), label) for row, label in rows.iter_rows()]
    expected = oracle.Calibration(oracle_rows, 0.2, **options)
    assert get_strata(calibration) == expected.get_strata()
    # Scores are monotonic in rank, so the two labels at the boundary determine the set.
    for row, labels in zip(
        oracle_rows[:3], get_sets(engine.sets(rows[:3], calibration)), strict=True
    ):
        ranked = sorted(row.p, key=row.p.get, reverse=True)
        assert labels == sorted(ranked[: len(labels)])
        last, first_out = (
            expected.compute_score(row, ranked[len(labels) + step], 0) for step in (-1, 0)
        )
        assert last <= calibration["threshold"].item() < first_out


def test_mask_output_equals_list_output(engine):
    calibration = POLARS.calibrate(ROWS, "label", ABC, **OPTIONS)
    masked = engine.sets(ROWS, calibration, output="mask", name="has")
    assert masked.columns == [*ROWS.columns, "has_a", "has_b", "has_c"]
    assert masked[:, -3:].rows() == [tuple(name in labels for name in ABC) for labels in SETS]


def test_empty_frame_gives_typed_set_column(engine):
    calibration = POLARS.calibrate(ROWS, "label", ABC, by="region")
    scored = engine.sets(ROWS.clear(), calibration)
    assert (scored.height, scored.schema["prediction_set"]) == (0, pl.List(pl.String))


def test_negative_zero_is_a_probability(engine):
    rows = pl.DataFrame({"a": [1.0] * 9, "b": -0.0, "c": 0.0, "label": "b"})
    calibration = engine.calibrate(rows, "label", ABC, method="top_k")
    assert calibration["threshold"].item() == 2
    assert get_sets(engine.sets(rows[0], calibration)) == [ABC]
