"""Thresholds per group, per class and for several alphas."""

import math
import re
from contextlib import nullcontext

import oracle
import polars as pl
import pytest
from engines import POLARS, SQL
from expected_errors import ExpectedError
from samples import ABC, NINE, get_sets, get_strata, make_synthetic_rows, to_oracle_rows

import cp_frames as cp

BY = ["region", "size"]
ROWS = make_synthetic_rows(360).with_columns(size=pl.when(pl.col("id") % 2 == 0).then(1))
NEW = make_synthetic_rows(24, seed=1).with_columns(size=pl.Series([1, None, 7] * 8, dtype=pl.Int32))


@pytest.mark.parametrize("per_class", [False, True, "max"])
@pytest.mark.parametrize("method", ["lac", "aps", "raps", "saps", "margin", "top_k"])
def test_every_method_matches_oracle_with_null_and_unseen_groups(engine, method, per_class):
    options = {"method": method, "per_class": per_class, "alpha": 0.25}
    expected = oracle.Calibration(to_oracle_rows(ROWS, by=BY), **options)
    calibration = engine.calibrate(ROWS, "label", ABC, by=BY, **options)
    assert get_strata(calibration, BY) == expected.get_strata()
    unseen = "pooled" if per_class else "all"
    assert get_sets(engine.sets(NEW, calibration, unseen=unseen)) == [
        expected.predict_set(row, unseen=unseen) for row in to_oracle_rows(NEW, by=BY)
    ]


def test_unseen_group_can_be_an_error(engine):
    calibration = POLARS.calibrate(ROWS, "label", ABC, by=BY)
    assert engine.sets(NEW.head(2), calibration, unseen="error").height == 2
    with ExpectedError(
        "unseen_group", r"no rows of the group.*7", group=re.compile("size=7")
    ).assert_raised(engine):
        engine.sets(NEW, calibration, unseen="error")


def test_class_without_rows_is_in_every_set(engine):
    warns = pytest.warns(cp.CalibrationWarning, match=r"for_class='c': 0 rows.*needs 9")
    with nullcontext() if engine is SQL else warns:
        calibration = engine.calibrate(
            ROWS.filter(pl.col("label") != "c"), "label", ABC, per_class=True
        )
    assert calibration.select("n_cal", "threshold", "cp_rows_needed").row(2) == (0, math.inf, 9)
    assert all("c" in labels for labels in get_sets(engine.sets(NEW, calibration)))


def test_warning_names_small_groups_and_required_row_count():
    rows = pl.concat([NINE.with_columns(site=pl.lit("big")), NINE[:4].with_columns(site=None)])
    with pytest.warns(
        cp.CalibrationWarning, match="site=null: 4 rows, and alpha=0.1 needs 9"
    ) as records:
        cp.calibrate(rows, "label", ABC, by="site")
    assert records[0].message.code == "too_few_calibration_rows"
    assert "big" not in str(records[0].message)


def test_dropping_the_last_label_warns():
    calibration = cp.calibrate(ROWS, "label", ABC, method="aps")
    with pytest.warns(cp.CalibrationWarning, match="no coverage guarantee") as records:
        cp.sets(NEW, calibration, include_last_label=False)
    assert [record.message.code for record in records] == ["no_coverage_guarantee"]


def test_several_alphas_equal_separate_calibrations(engine):
    options = {"method": "raps", "by": "region"}
    both = engine.calibrate(ROWS, "label", ABC, alpha=[0.3, 0.05], **options)
    separate = [
        POLARS.calibrate(ROWS, "label", ABC, alpha=alpha, **options) for alpha in (0.05, 0.3)
    ]
    assert both.equals(pl.concat(separate))
    scored = engine.sets(NEW, both)
    for alpha, calibration in zip((0.05, 0.3), separate, strict=True):
        assert scored[f"prediction_set_{alpha}"].to_list() == get_sets(
            POLARS.sets(NEW, calibration)
        )
    assert get_sets(engine.sets(NEW, both, alpha=0.3)) == scored["prediction_set_0.3"].to_list()


def test_tuning_compares_sizes_on_a_sample_of_many_rows(engine):
    rows = make_synthetic_rows(6_000)
    expected = oracle.Calibration(to_oracle_rows(rows), method="saps")
    calibration = engine.calibrate(rows, "label", ABC, method="saps")
    assert calibration["cp_settings"][0]["penalty"] == expected.penalty
    assert get_strata(calibration) == expected.get_strata()
    assert calibration["n_cal"].item() == pytest.approx(4_800, abs=100)


def test_equal_weights_give_unweighted_sets(engine):
    rows, new = ROWS.with_columns(weight=2.5), NEW.with_columns(weight=2.5)
    calibration = engine.calibrate(rows, "label", ABC, weight="weight")
    unweighted = POLARS.calibrate(rows, "label", ABC)
    assert calibration.select("threshold", "cp_n_effective").row(0) == (
        unweighted["threshold"][0],
        360,
    )
    assert get_sets(engine.sets(new, calibration)) == get_sets(POLARS.sets(new, unweighted))


def test_threshold_depends_on_weight_of_new_row(engine):
    calibration = engine.calibrate(NINE.with_columns(w=1.0), "label", ABC, alpha=0.5, weight="w")
    new = pl.DataFrame({"a": 0.62, "b": 0.33, "c": 0.05, "w": [1.0, 5.0, 9.0, 9.5, 1e300]})
    assert get_sets(engine.sets(new, calibration)) == [["a"], ["a", "b"], ["a", "b"], ABC, ABC]


def test_effective_size_follows_kish_formula(engine):
    calibration = engine.calibrate(ROWS, "label", ABC, weight="weight")
    kish = ROWS["weight"].sum() ** 2 / (ROWS["weight"] ** 2).sum()
    assert calibration["cp_n_effective"].item() == pytest.approx(kish, rel=1e-8)


@pytest.mark.parametrize("by", [[], ["region"]])
def test_classes_of_a_cluster_share_a_threshold(engine, by):
    classes = list(range(12))
    rows = make_synthetic_rows(8_000, classes).filter(pl.col("label") > 0)
    calibration = POLARS.calibrate(
        rows, "label", list(map(str, classes)), per_class="clustered", by=by
    )
    clusters = calibration.group_by(*by, "cp_cluster").agg(pl.col("threshold").n_unique())
    assert clusters["threshold"].max() == 1 < clusters["cp_cluster"].max()
    assert set(calibration.filter(for_class=0)["cp_cluster"]) == {0}
    strata = get_strata(calibration, by)
    assert get_sets(engine.sets(rows[:40], calibration)) == [
        [label for label in classes if 1 - row.p[label] <= strata[row.group, label][1]]
        for row in to_oracle_rows(rows[:40], classes, by)
    ]


@pytest.mark.parametrize("alpha", [0.01, 0.1, 0.18, 0.5, 0.9])
@pytest.mark.parametrize("delta", [None, 0.001, 0.1, 0.25])
def test_calibration_size_is_the_fewest_rows_with_a_finite_threshold(alpha, delta):
    n = cp.calibration_size(alpha, delta=delta)
    assert oracle.compute_threshold_rank(n, alpha, delta) <= n
    assert oracle.compute_threshold_rank(n - 1, alpha, delta) > n - 1


def test_calibration_size_bounds_risk_at_tolerance():
    def compute_risk(n):
        k = oracle.compute_threshold_rank(n, 0.1)
        return oracle.stats.beta.cdf(0.85, k, n + 1 - k)

    n = cp.calibration_size(0.1, delta=0.01, tolerance=0.05)
    assert compute_risk(n - 1) > 0.01 >= max(map(compute_risk, range(n, n + 100)))
