"""Inputs on which calibration or prediction could silently give a wrong result."""

import math

import numpy as np
import oracle
import polars as pl
import pytest
from engines import LAZY, POLARS, SQL
from expected_errors import ExpectedError
from samples import ABC, get_sets, make_synthetic_rows

import cp_frames as cp

pytestmark = pytest.mark.filterwarnings("ignore:Too few calibration rows")


def make_rows(p, random):
    """An Array column `p`, and labels drawn from it."""
    label = (p.cumsum(axis=1)[:, :-1] < random.random((len(p), 1))).sum(axis=1)
    return pl.DataFrame({"p": p, "label": label})


def make_softmax_rows(row_count, class_count, seed=0):
    random = np.random.default_rng(seed)
    p = np.exp(2 * random.normal(size=(row_count, class_count)))
    return make_rows(p / p.sum(axis=1, keepdims=True), random)


def make_long_tail_rows(row_count, seed):
    """200 classes with frequency 1/rank, and the exact posterior of a noisy signal."""
    random, prior = np.random.default_rng(seed), 1 / np.arange(1, 201)
    label = random.choice(200, row_count, p=prior / prior.sum())
    signal = random.normal(size=(row_count, 200)) + 2.5 * np.eye(200)[label]
    p = prior * np.exp(2.5 * signal)
    return pl.DataFrame({"p": p / p.sum(axis=1, keepdims=True), "label": label})


def make_neighbor_rows(row_count, seed):
    """The vote fractions of 10 nearest neighbors, whose scores tie heavily."""
    random = np.random.default_rng(seed)
    p = random.dirichlet([0.5] * 3, row_count)
    return make_rows(p, random).with_columns(p=random.multinomial(10, p) / 10)


def cast_probabilities(rows, dtype):
    return rows.cast({"p": pl.Array(dtype, rows["p"].dtype.size)})


def get_coverage(scored):
    return scored.select(cp.covers("prediction_set", "label").mean()).item()


def get_settings(table):
    return table["cp_settings"].drop_nulls().to_list()


@pytest.mark.parametrize("engine", [POLARS, LAZY], ids=["polars", "lazy"])
def test_rare_cluster_threshold_uses_only_rare_class_scores(engine):
    new, coverages = make_long_tail_rows(5_000, seed=100), []
    for seed in range(8):
        holdout = make_long_tail_rows(3_000, seed)
        table = engine.calibrate(holdout, "label", "p", classes=range(200), per_class="clustered")
        is_rare = pl.col("label").is_in(table.filter(cp_cluster=0)["for_class"].to_list())
        assert table.filter(cp_cluster=0)["n_cal"][0] < holdout.filter(is_rare).height
        scored = engine.sets(new, table)
        coverages.append((get_coverage(scored), get_coverage(scored.filter(is_rare))))
    # The tolerances are about two standard errors.
    overall, rare = np.mean(coverages, axis=0)
    assert overall > 0.9 - 0.008
    assert rare > 0.9 - 0.015


def test_sql_applies_the_rare_cluster():
    holdout, new = make_long_tail_rows(3_000, 0), make_long_tail_rows(50, 1)
    table = cp.calibrate(holdout, "label", "p", classes=range(200), per_class="clustered")
    assert get_sets(SQL.sets(new, table)) == get_sets(cp.sets(new, table))


def test_recommended_clustering_reaches_the_target():
    rows = make_long_tail_rows(3_000, 0)
    table = cp.compare(rows, "label", "p", classes=range(200), need="per_class", methods="lac")
    chosen = table.row(0, named=True)
    assert (chosen["per_class"], chosen["recommended"]) == ("clustered", True)
    assert chosen["coverage"] > 0.89


@pytest.mark.parametrize("by", [None, "region"])
def test_absent_class_is_in_every_set_if_no_other_class_is_rare(by):
    rows = make_synthetic_rows(3_000).filter(pl.col("label") != "a")
    table = cp.calibrate(rows, "label", ABC, per_class="clustered", by=by, unit="id")
    absent = table.filter(for_class="a").select("cp_cluster", "n_cal", "threshold")
    assert absent.unique().rows() == [(0, 0, math.inf)]
    assert all("a" in labels for labels in get_sets(cp.sets(rows, table)))


@pytest.mark.parametrize("method", ["lac", "margin", "top_k"])
@pytest.mark.parametrize("types", [(pl.Float32, pl.Float64), (pl.Float64, pl.Float32)], ids=str)
def test_change_of_precision_loses_no_tied_label(engine, method, types):
    holdout = cast_probabilities(make_neighbor_rows(500, 0), types[0])
    same, changed = (cast_probabilities(make_neighbor_rows(200, 1), dtype) for dtype in types)
    options = {"classes": range(3), "method": method}
    table = engine.calibrate(holdout, "label", "p", alpha=[0.1, 0.2, 0.3], **options)
    assert get_settings(table)[0]["precision"] == str(types[0]).lower()
    expected, actual = (engine.sets(new, table).drop("p", "label") for new in (same, changed))
    for name in expected.columns:
        assert expected[name].list.set_difference(actual[name]).list.len().max() == 0
        assert method == "margin" or expected[name].equals(actual[name])
    scores = engine.calibration_scores(holdout, "label", "p", **options)
    expected, actual = (
        np.array([list(row.values()) for row in engine.p_values(new, scores)["p_values"]])
        for new in (same, changed)
    )
    assert (actual >= expected).all()


@pytest.mark.parametrize("types", [(pl.Float16, pl.Float64), (pl.Float64, pl.Float16)], ids=str)
def test_change_to_or_from_float16_loses_no_tied_label(types):
    holdout = cast_probabilities(make_neighbor_rows(500, 0), types[0])
    table = cp.calibrate(holdout, "label", "p", classes=range(3), alpha=[0.1, 0.2, 0.3])
    expected, actual = (
        cp.sets(cast_probabilities(make_neighbor_rows(200, 1), dtype), table).drop("p")
        for dtype in types
    )
    assert actual.equals(expected)


def test_narrowest_column_gives_the_precision(engine):
    table = engine.calibrate(make_synthetic_rows(50).cast({"b": pl.Float32}), "label", ABC)
    assert get_settings(table)[0]["precision"] == "float32"


@pytest.mark.parametrize("function", ["calibrate", "calibration_scores"])
@pytest.mark.parametrize("layout", ["binary", "list"])
def test_wrong_class_order_is_rejected(engine, function, layout):
    if layout == "binary":
        rows = make_synthetic_rows(500, ["low", "high"]).rename({"high": "p"})
        correct, shifted = ["low", "high"], ["high", "low"]
    else:
        rows = make_softmax_rows(1_000, 10)
        correct, shifted = list(range(10)), [*range(1, 10), 0]
    function_under_test = getattr(engine, function)
    with ExpectedError(
        "worse_than_chance", r"chance.*classes.*allow_worse_than_chance", chance=1 / len(correct)
    ).assert_raised(engine):
        function_under_test(rows, "label", "p", classes=shifted)
    accepted = function_under_test(
        rows, "label", "p", classes=shifted, allow_worse_than_chance=True
    )
    assert accepted.schema == function_under_test(rows, "label", "p", classes=correct).schema


def test_model_at_chance_is_accepted(engine):
    rows = make_synthetic_rows(2_000).with_columns(pl.col("label").shuffle(0))
    assert engine.calibrate(rows, "label", ABC)["n_cal"].item() == 2_000


def test_compare_forwards_allow_worse_than_chance():
    rows, options = make_synthetic_rows(500), {"classes": ["b", "c", "a"], "methods": "lac"}
    with ExpectedError("worse_than_chance", chance=1 / 3).assert_raised():
        cp.compare(rows, "label", ABC, **options)
    table = cp.compare(rows, "label", ABC, allow_worse_than_chance=True, **options)
    assert table["mean_size"].min() > 2.5


@pytest.mark.parametrize("classes", [[0, 1], [1, 0]], ids=str)
def test_score_of_the_predicted_class_is_rejected(engine, classes):
    rows = make_synthetic_rows(500, [0, 1]).select("label", score=pl.max_horizontal("0", "1"))
    with ExpectedError("predicted_class_score", "predicted class", column="score").assert_raised(
        engine
    ):
        engine.calibrate(rows, "label", "score", classes=classes)
    table = engine.calibrate(rows, "label", "score", classes=classes, allow_worse_than_chance=True)
    assert table["n_cal"].item() == 500


def test_true_probability_that_is_never_below_half_is_accepted(engine):
    random = np.random.default_rng(0)
    p = random.uniform(0.5, 0.8, 2_000)
    rows = pl.DataFrame({"p": p, "label": random.random(2_000) < p})
    assert engine.calibrate(rows, "label", "p")["n_cal"].item() == 2_000


def test_added_class_is_rejected(engine):
    rows = make_softmax_rows(200, 100)
    names = [str(index) for index in range(100)]
    rows = pl.from_numpy(rows["p"].to_numpy(), schema=names).with_columns(rows["label"])
    table = engine.calibrate(rows, "label", names)
    extended = rows.with_columns(pl.col(names) * 0.8, pl.lit(0.2).alias("100"))
    with ExpectedError("invalid_probability_sum", r"sum to 0\.8", row_sum=0.8).assert_raised(
        engine
    ):
        engine.sets(extended, table)
    with ExpectedError("invalid_probability_sum", r"sum to 0\.8", row_sum=0.8).assert_raised(
        engine
    ):
        engine.calibrate(extended, "label", names)


@pytest.mark.parametrize("dtype", [pl.Float32, pl.Float64], ids=str)
@pytest.mark.parametrize(("class_count", "decimals"), [(100, 2), (2_000, 3)])
def test_rounded_rows_are_accepted(engine, class_count, decimals, dtype):
    rows = make_softmax_rows(30, class_count)
    rounded = rows["p"].to_numpy().round(decimals)
    assert np.abs(rounded.sum(axis=1) - 1).max() > 0.03
    rows = cast_probabilities(rows.with_columns(p=rounded), dtype)
    table = engine.calibrate(rows, "label", "p", classes=range(class_count))
    assert get_coverage(engine.sets(rows, table)) >= 0.9


def test_sum_error_beyond_rounding_tolerance_is_rejected(engine):
    rows = pl.DataFrame({"p": [[0.099] * 9 + [0.079]] * 20, "label": 0})
    with ExpectedError("invalid_probability_sum", r"sum to 0\.97", row_sum=0.97).assert_raised(
        engine
    ):
        engine.calibrate(rows, "label", "p", classes=range(10))


def get_draws(engine, ids):
    """With all probability on the true label, the APS score is the draw."""
    rows = pl.DataFrame({"id": ids}).with_columns(p=1.0, label=1)
    return engine.scores(rows, "label", "p", method="aps", id="id")["score"]


def test_ids_that_pack_a_partition_and_a_row_draw_independently(engine):
    ids = (np.arange(100)[:, None] << 33 | np.arange(1_000)).ravel()
    draws = get_draws(engine, ids)
    assert draws.n_unique() > 99_950
    partition_means = draws.to_numpy().reshape(100, -1).mean(axis=1)
    assert partition_means.std() == pytest.approx(math.sqrt(1 / 12_000), rel=0.25)


@pytest.mark.parametrize(
    "dtype", [pl.Int8, pl.UInt16, pl.Int32, pl.UInt32, pl.Int64, pl.UInt64], ids=str
)
def test_draws_of_extreme_ids_match_oracle(engine, dtype):
    lowest, highest = pl.select(lowest=dtype.min(), highest=dtype.max()).row(0)
    ids = [lowest, lowest + 1, 0, 100, highest - 1, highest]
    expected = [oracle.compute_draw(value, 0, oracle.CALIBRATION) for value in ids]
    assert get_draws(engine, pl.Series(ids, dtype=dtype)).to_list() == expected


def test_draws_of_128_bit_ids_match_oracle():
    ids = [-(2**127), -1, 2**100, 2**127 - 1]
    expected = [oracle.compute_draw(value, 0, oracle.CALIBRATION) for value in ids]
    assert get_draws(POLARS, pl.Series(ids, dtype=pl.Int128)).to_list() == expected


def test_nan_label_is_missing(engine):
    rows = pl.DataFrame({"p": [0.25, 0.5, 0.75], "label": [0.0, math.nan, 1.0]})
    assert engine.scores(rows, "label", "p")["score"].to_list() == [0.25, None, 0.25]
    with ExpectedError("null_label", "needs its true label", name="label").assert_raised(engine):
        engine.calibrate(rows, "label", "p")


def make_dependent_rows():
    """Each patient's rows are copies, but for their weights."""
    rows = make_synthetic_rows(150).with_columns(patient=pl.format("patient {}", "id"))
    repeated = rows[np.repeat(np.arange(150), np.arange(150) % 7 + 1)]
    return repeated.with_columns(pl.col("weight").shuffle(0))


@pytest.mark.parametrize(
    "options",
    [
        {"unit": "patient"},
        {"unit": "patient", "by": "region", "per_class": True},
        {"unit": "patient", "per_class": "max"},
        {"unit": "patient", "by": "region", "weight": "weight"},
        {"unit": "region", "by": "region"},
        {"weight": "weight"},
    ],
    ids=str,
)
def test_design_effects_follow_their_definition(engine, options):
    rows = make_dependent_rows().with_row_index()
    table = engine.calibrate(rows, "label", ABC, alpha=[0.1, 0.3], **options)
    without_unit = {name: value for name, value in options.items() if name != "unit"}
    plain = cp.calibrate(rows, "label", ABC, alpha=[0.1, 0.3], **without_unit)
    assert table["threshold"].equals(plain["threshold"])
    if options.get("per_class") == "max":
        plain = cp.calibrate(rows, "label", ABC, alpha=[0.1, 0.3], per_class=True)
    weight = pl.col("weight") if "weight" in options else pl.lit(1.0)
    scored = cp.scores(rows, "label", ABC).with_columns(weight=weight)
    all_rows = {0.1: [], 0.3: []}
    for table_row, actual in zip(
        plain.iter_rows(named=True), table["cp_design_effect"], strict=True
    ):
        keys = {"region": table_row.get("region"), "label": table_row["for_class"]}
        stratum = scored.filter(True, **{name: value for name, value in keys.items() if value})
        is_miss = pl.col("score") > table_row["threshold"]
        outcomes = stratum.select(options.get("unit", "index"), "weight", is_miss).rows()
        assert actual == pytest.approx(oracle.compute_design_effect(outcomes))
        all_rows[table_row["alpha"]] += outcomes
    overall = [
        pytest.approx(oracle.compute_design_effect(outcomes)) if "unit" in options else None
        for outcomes in all_rows.values()
    ]
    assert [settings["design_effect"] for settings in get_settings(table)] == overall


def test_stratum_without_misses_or_rows_has_design_effect_1(engine):
    rows = make_synthetic_rows(12).filter(pl.col("label") != "a")
    table = engine.calibrate(rows, "label", ABC, per_class=True, unit="id", alpha=0.01)
    assert table["cp_design_effect"].to_list() == [1.0, 1.0, 1.0]


def test_invalid_unit_is_rejected(engine):
    rows = make_synthetic_rows(50).with_columns(patient=pl.when(pl.col("id") > 0).then("id"))
    with ExpectedError(
        "invalid_auxiliary_value", r"patient.*(?i:null)", name="patient", value="null"
    ).assert_raised(engine):
        engine.calibrate(rows, "label", ABC, unit="patient")
    with ExpectedError("option_unused_by_method", r"unit.*no effect", option="unit").assert_raised(
        engine
    ):
        engine.calibrate(rows, "label", ABC, unit="id", method="naive")


@pytest.mark.parametrize("row_count", [20, 600])
def test_fingerprints_cover_all_rows_in_any_order(engine, row_count):
    rows = make_synthetic_rows(row_count)
    rows = pl.concat([rows, rows[:10]])
    scaled = [(row[row["label"]] + 1) * 1000003.97 for row in rows.iter_rows(named=True)]
    expected = sorted(value - math.floor(value) for value in scaled)[:256]
    table = engine.calibrate(rows.reverse(), "label", ABC, method="saps", id="id", alpha=[0.1, 0.2])
    assert [settings["fingerprints"] for settings in get_settings(table)] == [expected] * 2


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"method": "aps"}, ["a", "b"]),
        ({"method": "raps", "penalty": 0.05, "k_reg": 1}, ["a", "b"]),
        ({"method": "raps", "penalty": 0.5, "k_reg": 1}, ["a"]),
        ({"method": "saps", "penalty": 0.5}, ["a", "b"]),
    ],
    ids=str,
)
def test_only_the_raps_penalty_drops_the_label_that_crosses_the_threshold(
    engine, options, expected
):
    holdout = pl.DataFrame({"a": [1.0] * 9, "b": 0.0, "c": 0.0, "label": "a", "u": 0.7})
    table = engine.calibrate(holdout, "label", ABC, u="u", **options)
    assert get_sets(engine.sets(pl.DataFrame({"a": 0.6, "b": 0.3, "c": 0.1}), table)) == [expected]
