"""Sets where Float32 cannot distinguish the labels, or a score is very close to the threshold."""

import numpy as np
import polars as pl
import pytest

import cp_frames as cp

OPTIONS = {
    "lac": {},
    "aps": {"u": "u"},
    "raps": {"u": "u", "penalty": 0.01, "k_reg": 2},
    "saps": {"u": "u", "penalty": 0.1},
    "top_k": {},
}


def make_near_tie_rows(classes):
    """Rows that differ from one another, and pairs of labels that do, only after 6 digits."""
    rng = np.random.default_rng(classes)
    p = np.repeat(rng.dirichlet(np.ones(classes // 2)), 2) / 2
    p = p * (1 + rng.normal(size=(200, classes)) * 10.0 ** rng.integers(-16, -6, (200, 1)))
    return pl.DataFrame({"p": p, "label": rng.integers(classes, size=200), "u": 0.0})


def make_mixed_rows(classes):
    """Sharp rows first, from which a set size is estimated; then flat, rounded and one-hot ones."""
    rng = np.random.default_rng(classes)
    p = np.vstack([rng.dirichlet(np.full(classes, size / classes), 20) for size in (8, 900, 8, 8)])
    p[40:60] = rng.multinomial(20, p[40:60]) / 20
    p[60:] = rng.multinomial(1, p[60:])
    labels = [rng.choice(classes, p=row) for row in p]
    return pl.DataFrame({"p": p, "label": labels, "u": 1.0})


@pytest.mark.parametrize("make_rows", [make_near_tie_rows, make_mixed_rows])
@pytest.mark.parametrize("classes", [4, 12, 14, 60, 400])
@pytest.mark.parametrize("method", OPTIONS)
@pytest.mark.parametrize("per_class", [False, True])
@pytest.mark.filterwarnings("ignore::cp_frames.CalibrationWarning")
def test_label_is_kept_exactly_when_score_is_at_most_threshold(
    make_rows, classes, method, per_class
):
    rows = make_rows(classes)
    options = {"classes": range(classes), "method": method, **OPTIONS[method]}
    calibration = cp.calibrate(rows, "label", "p", alpha=0.5, per_class=per_class, **options)
    sample = rows.head(80).with_columns(u=0.0)
    every_label = sample.drop("label").join(
        pl.DataFrame({"label": range(classes)}), how="cross", maintain_order="left_right"
    )
    scores = cp.scores(every_label, "label", "p", **options)["score"].to_numpy()
    kept = scores.reshape(-1, classes) <= calibration["threshold"].to_numpy()
    expected = [np.flatnonzero(row).tolist() for row in kept]
    assert cp.sets(sample, calibration)["prediction_set"].to_list() == expected


@pytest.mark.parametrize("classes", [4, 14, 60])
@pytest.mark.parametrize("ties", ["keep", "break"])
@pytest.mark.filterwarnings("ignore::cp_frames.CalibrationWarning")
def test_top_k_with_a_k_for_each_group_and_class(classes, ties):
    rows = make_near_tie_rows(classes).with_columns(group=pl.int_range(pl.len()) % 2)
    options = {"classes": range(classes), "method": "top_k", "ties": ties}
    calibration = cp.calibrate(rows, "label", "p", alpha=0.5, by="group", per_class=True, **options)
    k = calibration.sort("group", "for_class")["threshold"].to_numpy().reshape(2, classes)
    p = rows["p"].to_numpy()
    precedes = p[:, None, :] > p[:, :, None]
    if ties == "break":
        precedes |= (p[:, None, :] == p[:, :, None]) & np.tri(classes, k=-1, dtype=bool)
    kept = 1 + precedes.sum(axis=2) <= k[rows["group"].to_numpy()]
    expected = [np.flatnonzero(row).tolist() for row in kept]
    assert cp.sets(rows, calibration)["prediction_set"].to_list() == expected
