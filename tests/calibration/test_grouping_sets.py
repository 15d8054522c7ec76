"""Overlapping groups: a guarantee for each group of each grouping."""

import datetime

import numpy as np
import polars as pl
import pytest
from engines import LAZY, POLARS
from samples import ABC, get_sets, make_synthetic_rows

import cp_frames as cp

GROUPINGS = [["region"], ["band"]]

polars_engines = pytest.mark.parametrize("engine", [POLARS, LAZY], ids=lambda engine: engine.name)


def make_rows(row_count, seed):
    """Band 0 has labels that ignore the model. A null band is a group like any other."""
    band = pl.col("id") % 4
    return make_synthetic_rows(row_count, seed=seed).with_columns(
        band=pl.when(band < 3).then(band),
        label=pl.when(band == 0).then(pl.col("label").shuffle(seed)).otherwise("label"),
        guess=pl.col("a") * 10,
        value=pl.col("a") * 10 + (pl.col("u") - 0.5) * (1 + band),
        day=pl.lit(datetime.date(2025, 1, 1)) + pl.duration(days=pl.col("id") % 5),
    )


HOLDOUT, NEW_ROWS = make_rows(4_000, 0), make_rows(4_000, 1)
CALIBRATION = cp.calibrate(HOLDOUT, "label", ABC, grouping_sets=GROUPINGS)
SCORED = cp.sets(NEW_ROWS, CALIBRATION)


@polars_engines
@pytest.mark.parametrize(
    "options", [{}, {"method": "raps", "id": "id", "per_class": True}], ids=str
)
def test_a_set_is_the_union_of_each_groupings_set(engine, options):
    calibration = engine.calibrate(HOLDOUT, "label", ABC, grouping_sets=GROUPINGS, **options)
    by_region, by_band = (
        get_sets(cp.sets(NEW_ROWS, cp.calibrate(HOLDOUT, "label", ABC, by=by, **options)))
        for by in GROUPINGS
    )
    expected = [sorted({*first, *second}) for first, second in zip(by_region, by_band, strict=True)]
    scored = engine.sets(NEW_ROWS, calibration)
    assert get_sets(scored) == expected
    assert scored.columns == [*NEW_ROWS.columns, "prediction_set"]


@polars_engines
def test_an_interval_takes_the_widest_bound_on_each_side(engine):
    options = {"method": "signed", "alpha": [0.1, 0.2]}
    calibration = engine.calibrate_intervals(
        HOLDOUT, "value", "guess", grouping_sets=GROUPINGS, **options
    )
    separate = [
        cp.predict_intervals(
            NEW_ROWS, cp.calibrate_intervals(HOLDOUT, "value", "guess", by=by, **options)
        )
        for by in GROUPINGS
    ]
    scored = engine.predict_intervals(NEW_ROWS, calibration)
    assert scored.columns == separate[0].columns
    for name, select_widest in (("interval_lower_0.2", np.min), ("interval_upper_0.1", np.max)):
        assert (
            scored[name].to_list() == select_widest([rows[name] for rows in separate], 0).tolist()
        )
    assert cp.holds(engine.check(scored, calibration))


@polars_engines
def test_each_group_is_tested_against_its_own_calibration(engine):
    report = engine.check(SCORED, CALIBRATION)
    assert report.select("grouping", "region", "band").rows() == [
        *(("band", None, band) for band in (0, 1, 2, None)),
        *(("region", region, None) for region in ("north", "south")),
    ]
    for by in GROUPINGS:
        own = cp.calibrate(HOLDOUT, "label", ABC, by=by)
        expected = cp.check(SCORED.drop(ABC), own)["p_value"].to_list()
        assert report.filter(grouping=by[0])["p_value"].to_list() == pytest.approx(expected)
    assert cp.explain(report).endswith("\n4,000 of 4,000 rows were checked.")


def test_a_failing_group_is_named_without_the_other_groupings_columns():
    label = pl.when(pl.col("band").is_null()).then(pl.lit("z")).otherwise("label")
    drifted = SCORED.with_columns(label=label)
    assert "\n  band=null: broken guarantee" in cp.explain(cp.check(drifted, CALIBRATION))
    monitored = cp.monitor_coverage(drifted, CALIBRATION, time="day")
    assert monitored.filter("blocks", grouping="band")["band"].to_list() == [None]
    assert monitored.filter(scope="run")["n_rows"].to_list() == [800]


def test_a_row_that_is_unseen_in_one_grouping_is_unchecked_in_all():
    rows = NEW_ROWS.with_columns(band=pl.when(pl.col("id") < 3_000).then(9).otherwise("band"))
    report = cp.check(cp.sets(rows, CALIBRATION), CALIBRATION)
    assert report.filter(grouping="region")["n_checked"].sum() == 1_000
    assert report.select("scope", "reason").row(-1) == ("run", "too many unchecked rows")


@pytest.mark.parametrize(
    ("options", "code"),
    [
        ({"grouping_sets": []}, "invalid_grouping_sets"),
        ({"grouping_sets": "region"}, "invalid_grouping_sets"),
        ({"grouping_sets": [["region"], ["region"]]}, "invalid_grouping_sets"),
        ({"grouping_sets": GROUPINGS, "by": "region"}, "option_with_grouping_sets"),
        ({"grouping_sets": GROUPINGS, "weight": "weight"}, "option_with_grouping_sets"),
    ],
    ids=str,
)
def test_invalid_grouping_sets_raise(options, code):
    with pytest.raises(cp.InputError) as raised:
        cp.calibrate(HOLDOUT, "label", ABC, **options)
    assert raised.value.code == code


@pytest.mark.parametrize(
    "table",
    [CALIBRATION.filter(grouping="region"), CALIBRATION.drop("grouping")],
    ids=["rows", "column"],
)
def test_a_table_that_lost_a_grouping_is_corrupt(table):
    with pytest.raises(cp.InputError) as raised:
        cp.sets(NEW_ROWS, table)
    assert raised.value.code == "corrupt_table"
