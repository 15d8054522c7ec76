"""Runs that the gate must block, and their counterparts that it must pass."""

import datetime

import numpy as np
import polars as pl
import pytest
from engines import POLARS, SQL
from expected_errors import ExpectedError
from samples import ABC, make_holdout_rows, make_scored_rows, make_synthetic_rows
from scipy import stats

import cp_frames as cp

TARGET_OPTIONS = {"label": "label", "alpha": 0.1}
CALIBRATION_ROWS = make_synthetic_rows(4_000)
CALIBRATION = cp.calibrate(CALIBRATION_ROWS, "label", ABC, by="region")
GOOD_ROWS = cp.sets(make_synthetic_rows(4_000, seed=1), CALIBRATION)

pytestmark = pytest.mark.filterwarnings("ignore:Too few calibration rows")


def get_blocking_rows(report):
    return report.filter("blocks").select("scope", "status", "reason").rows()


def get_verdict(engine, scored, calibration=None, **options):
    with pytest.raises(cp.CoverageError) as raised:
        engine.assert_coverage(scored, calibration, **options)
    return str(raised.value)


def remove_labels(scored, condition):
    return scored.with_columns(label=pl.when(~condition).then("label"))


def test_small_groups_with_random_labels_fail_overall(engine):
    region = pl.int_range(pl.len()) % 400
    calibration = cp.calibrate(
        make_synthetic_rows(40_000).with_columns(region=region), "label", ABC, by="region"
    )
    large = make_synthetic_rows(200, seed=2).with_columns(region=pl.lit(0, pl.Int64))
    small = make_synthetic_rows(4 * 399, seed=3).with_columns(
        pl.col("label").shuffle(0), region=pl.int_range(pl.len()) % 399 + 1
    )
    report = engine.check(cp.sets(pl.concat([large, small]), calibration), calibration)
    assert get_blocking_rows(report) == [("run", "fail", "broken guarantee")]
    assert report.select("region", "n_rows").row(-1) == (None, 1_796)


@pytest.mark.parametrize(("group_count", "covered", "row_count"), [(100, 42, 50), (720, 34, 40)])
def test_shortfall_spread_over_small_groups_fails(engine, group_count, covered, row_count):
    scored = make_scored_rows(dict.fromkeys(range(group_count), (covered, row_count)))
    report = engine.check(scored, by="region", **TARGET_OPTIONS)
    assert get_blocking_rows(report) == [("run", "fail", "broken guarantee")]
    expected = stats.binom.cdf(covered * group_count, row_count * group_count, 0.9)
    assert report["p_value"][-1] == pytest.approx(expected, rel=1e-6)
    assert get_verdict(engine, scored, by="region", **TARGET_OPTIONS).startswith(
        "Coverage fails overall:"
    )


def test_overall_test_takes_a_tenth_of_false_alarm(engine):
    def count_blocking_rows(p_value_multiple):
        p_value = stats.binom.cdf(1_750, 2_000, 0.9)
        scored = make_scored_rows(dict.fromkeys(range(50), (35, 40)))
        false_alarm = p_value * p_value_multiple
        return engine.check(scored, by="region", false_alarm=false_alarm, **TARGET_OPTIONS)[
            "blocks"
        ].sum()

    assert (count_blocking_rows(9.9), count_blocking_rows(10.1)) == (0, 1)


def test_run_that_holds_has_only_group_rows(engine):
    report = engine.check(GOOD_ROWS, CALIBRATION)
    assert report.select("scope", "blocks").rows() == [("group", False)] * 2
    assert cp.explain(report).endswith("\n4,000 of 4,000 rows were checked.")


def test_rows_of_unseen_groups_are_unchecked(engine):
    unseen = cp.sets(
        make_synthetic_rows(5_000, seed=2).with_columns(region=pl.lit("east")), CALIBRATION
    )
    scored = pl.concat([GOOD_ROWS.filter(region="north").head(30), unseen])
    report = engine.check(scored, CALIBRATION)
    assert get_blocking_rows(report) == [("run", "too_few_rows", "too many unchecked rows")]
    verdict = get_verdict(engine, scored, CALIBRATION)
    assert verdict.startswith("Coverage is unverified overall:")
    assert "\n30 of 5,030 rows were checked." in verdict
    assert cp.holds(engine.check(scored, CALIBRATION, max_unchecked=1))


def test_one_partial_set_does_not_make_an_unseen_group_checked(engine):
    unseen = cp.sets(
        make_synthetic_rows(9_000, seed=2).with_columns(region=pl.lit("east")), CALIBRATION
    )
    partial = unseen.head(1).with_columns(prediction_set=pl.concat_list("label"))
    report = engine.check(pl.concat([GOOD_ROWS, unseen, partial]), CALIBRATION)
    assert report.filter(region="east")["n_checked"].item() == 1
    assert not cp.holds(report)


def test_full_sets_from_the_pooled_threshold_are_checked(engine):
    calibration = cp.calibrate(
        make_synthetic_rows(4_000, ["a", "b"]), "label", ["a", "b"], by="region"
    )
    rows = make_synthetic_rows(20_000, ["a", "b"], seed=1).with_columns(
        region=pl.when(pl.col("id") < 1_000).then("region").otherwise(pl.lit("east"))
    )
    report = engine.check(cp.sets(rows, calibration, unseen="pooled"), calibration)
    assert report.filter(region="east")["share_full"].item() > 0.15
    assert report.filter(region="east")["n_checked"].item() == 19_000
    assert cp.holds(report)


def test_infinite_thresholds_never_pass(engine):
    region = pl.int_range(pl.len()) % 500
    calibration = cp.calibrate(
        CALIBRATION_ROWS.with_columns(region=region), "label", ABC, by="region"
    )
    rows = make_synthetic_rows(20_000, seed=1).with_columns(
        pl.col("label").shuffle(0), region=region
    )
    report = engine.check(cp.sets(rows, calibration), calibration, max_unchecked=1)
    assert report.select("status", "n_checked", "blocks").unique().rows() == [
        ("too_few_rows", 0, True)
    ]


def test_only_the_class_with_an_infinite_threshold_is_unchecked(engine):
    rows = CALIBRATION_ROWS.filter(pl.col("label") != "c")
    calibration = cp.calibrate(rows, "label", ABC, per_class=True)
    scored = cp.sets(make_synthetic_rows(900, seed=1), calibration)
    report = engine.check(scored, calibration, per_class=False)
    assert report["n_checked"].to_list() == [(scored["label"] != "c").sum()]


@pytest.mark.parametrize("by", [None, "region"])
def test_rows_whose_weight_gives_infinite_threshold_are_unchecked(engine, by):
    calibration = cp.calibrate(CALIBRATION_ROWS, "label", ABC, weight="weight", by=by)
    heavy = pl.when(pl.col("id") < 1_500).then(1e6).otherwise("weight")
    scored = cp.sets(make_synthetic_rows(2_000, seed=1).with_columns(weight=heavy), calibration)
    report = engine.check(scored, calibration)
    assert report.select("n_checked", "reason").row(-1) == (500, "too many unchecked rows")
    assert not cp.holds(engine.check(scored.drop("weight"), calibration))


@pytest.mark.parametrize("label_count", [0, 1, 20])
def test_large_group_that_lost_its_labels_blocks(engine, label_count):
    scored = make_scored_rows({"north": (1_800, 2_000), "south": (1_900, 1_900)})
    scored = remove_labels(scored, pl.int_range(pl.len()) >= 2_000 + label_count)
    report = engine.check(scored, by="region", **TARGET_OPTIONS)
    assert get_blocking_rows(report) == [("group", "too_few_rows", "labels are missing")]
    verdict = get_verdict(engine, scored, by="region", **TARGET_OPTIONS)
    assert verdict.startswith("Coverage is unverified in 1 of 2 groups:\n  region='south'")


def test_small_group_may_lack_labels_in_a_labelled_sample(engine):
    scored = make_scored_rows({"north": (5_000, 5_000), "south": (200, 200)})
    scored = remove_labels(scored, pl.int_range(pl.len()) >= 500)
    assert cp.holds(engine.check(scored, by="region", max_unchecked=1, **TARGET_OPTIONS))
    assert not cp.holds(engine.check(scored, by="region", **TARGET_OPTIONS))


@pytest.mark.parametrize(("labelled_days", "expected"), [(1, False), (23, True)])
def test_label_delay_blocks_only_past_max_unchecked(engine, labelled_days, expected):
    day = pl.int_range(pl.len()) % 30
    scored = GOOD_ROWS.with_columns(day=pl.lit(datetime.date(2025, 3, 1)) + pl.duration(days=day))
    report = engine.check(remove_labels(scored, day >= labelled_days), CALIBRATION, time="day")
    assert cp.holds(report) is expected


@pytest.mark.parametrize("calibrated", [True, False])
def test_nan_labels_are_unlabelled(engine, calibrated):
    classes = [0, 1, 2]
    calibration = cp.calibrate(make_synthetic_rows(4_000, classes), "label", ["0", "1", "2"])
    scored = cp.sets(make_synthetic_rows(2_000, classes, seed=1), calibration).with_columns(
        label=pl.when(pl.col("id") < 500).then(float("nan")).otherwise("label")
    )
    report = (
        engine.check(scored, calibration) if calibrated else engine.check(scored, **TARGET_OPTIONS)
    )
    assert report.select("n_rows", "n_unlabelled", "blocks").row(0) == (1_500, 500, False)


@pytest.mark.parametrize("per_class", [True, False])
def test_markers_of_a_missing_label_are_unlabelled(engine, per_class):
    is_missing = pl.col("id") < 1_000
    marker = (pl.col("id") % 3).replace_strict([0, 1, 2], ["NA", "", "NULL"])
    marked = GOOD_ROWS.with_columns(label=pl.when(is_missing).then(marker).otherwise("label"))
    expected = engine.check(remove_labels(GOOD_ROWS, is_missing), CALIBRATION, per_class=per_class)
    report = engine.check(marked, CALIBRATION, per_class=per_class)
    assert report.select("n_rows", "covered", "status").equals(
        expected.select("n_rows", "covered", "status")
    )
    assert report["n_unlabelled"].sum() == 1_000


def test_class_named_like_a_marker_is_a_class(engine):
    classes = ["EU", "NA"]
    calibration = cp.calibrate(make_synthetic_rows(1_000, classes), "label", classes)
    report = engine.check(
        cp.sets(make_synthetic_rows(500, classes, seed=1), calibration), calibration
    )
    assert report.select("n_rows", "n_unlabelled").row(0) == (500, 0)


def test_set_containing_unknown_true_label_is_an_error(engine):
    unknown = GOOD_ROWS.head(1).with_columns(label=pl.lit("z"), prediction_set=["z"])
    with ExpectedError("unknown_label_in_own_set", "'z'", label="z").assert_raised(engine):
        engine.check(pl.concat([GOOD_ROWS, unknown]), CALIBRATION)


CALIBRATION_OVERLAPS = {
    "all": CALIBRATION_ROWS,
    "shuffled": CALIBRATION_ROWS.sample(fraction=1, shuffle=True, seed=0),
    "a quarter": CALIBRATION_ROWS.head(1_000),
    "with some new rows": pl.concat([CALIBRATION_ROWS, make_synthetic_rows(1_000, seed=1)]),
}


@pytest.mark.parametrize("overlap", CALIBRATION_OVERLAPS)
def test_checking_the_calibration_rows_is_an_error(engine, overlap):
    with ExpectedError("calibration_rows_checked", "calibration rows").assert_raised(engine):
        engine.check(cp.sets(CALIBRATION_OVERLAPS[overlap], CALIBRATION), CALIBRATION)


def test_tied_probabilities_do_not_trigger_overlap_error(engine):
    def round_rows(rows):
        return rows.with_columns(pl.col("a").round(2), b=1 - pl.col("a").round(2))

    rows = round_rows(make_synthetic_rows(1_200, ["a", "b"]))
    calibration = cp.calibrate(rows.head(200), "label", ["a", "b"])
    assert cp.holds(engine.check(cp.sets(rows.tail(1_000), calibration), calibration))


@pytest.mark.parametrize("order", ["right first", "right last", "with a corrupt row"])
def test_sets_of_another_alpha_are_an_error_in_any_row_order(engine, order):
    other = cp.calibrate(CALIBRATION_ROWS, "label", ABC, by="region", alpha=0.01)
    scored = pl.concat([GOOD_ROWS.head(1_000), cp.sets(make_synthetic_rows(19_000, seed=2), other)])
    if order == "right last":
        scored = scored.reverse()
    if order == "with a corrupt row":
        scored = scored.with_columns(a=pl.when(pl.col("id") % 10 > 0).then("a"))
    with ExpectedError(
        "sets_of_another_calibration", "is not what this calibration gives", alpha=0.1
    ).assert_raised(engine):
        engine.check(scored, CALIBRATION)


def test_lazy_frame_is_read_once():
    heights = []

    def record_height(batch):
        heights.append(batch.height)
        return batch

    calibration = cp.calibrate(CALIBRATION_ROWS, "label", ABC)
    scored = cp.sets(make_synthetic_rows(3_000, seed=1), calibration).lazy()
    assert cp.holds(cp.check(scored.map_batches(record_height), calibration).collect())
    assert sum(heights) == 3_000


def make_user_rows(miss_counts, rows_per_user=200):
    counts = {user: (rows_per_user - misses, rows_per_user) for user, misses in miss_counts.items()}
    return make_scored_rows(counts).rename({"region": "user"})


USER_MISSES = np.tile([3, 43], 50)


def test_unit_divides_the_counts_by_the_design_effect(engine):
    scored = make_user_rows(dict(enumerate(USER_MISSES)))
    rate = USER_MISSES.sum() / 20_000
    effect = 100 / 99 * ((USER_MISSES - rate * 200) ** 2).sum() / (20_000 * rate * (1 - rate))
    row_count = round(20_000 / effect)
    expected = stats.binom.sf(USER_MISSES.sum() * row_count // 20_000 - 1, row_count, 0.1)
    report = engine.check(scored, unit="user", **TARGET_OPTIONS)
    assert report["design_effect"].item() == pytest.approx(effect, rel=1e-9)
    assert report["p_value"].item() == pytest.approx(expected, rel=1e-9)
    assert (cp.holds(report), cp.holds(engine.check(scored, **TARGET_OPTIONS))) == (True, False)


def test_unit_widens_the_wilson_interval(engine):
    scored = make_user_rows(dict(enumerate(USER_MISSES)))
    width = pl.col("coverage_high") - pl.col("coverage_low")
    dependent = engine.coverage(scored, label="label", unit="user")
    ratio = (
        dependent.select(width).item() / engine.coverage(scored, label="label").select(width).item()
    )
    assert ratio**2 == pytest.approx(dependent["design_effect"].item(), rel=0.01)


@pytest.mark.parametrize("miss_counts", [{0: 100}, {0: 0, 1: 200}, {0: 0, 1: 0, 2: 200, 3: 0}])
def test_low_coverage_with_few_units_blocks(engine, miss_counts):
    report = engine.check(make_user_rows(miss_counts), unit="user", **TARGET_OPTIONS)
    assert get_blocking_rows(report) == [("run", "too_few_rows", "too few independent units")]


def test_null_unit_is_an_error(engine):
    scored = make_user_rows({0: 20, 1: 20}).with_columns(pl.col("user").replace(1, None))
    with ExpectedError("null_unit", r"'user'.*null", unit="user", null_count=200).assert_raised(
        engine
    ):
        engine.check(scored, unit="user", **TARGET_OPTIONS)


def test_calibrations_design_effect_divides_n_and_k(engine):
    rows = make_holdout_rows({"north": 2_000}).with_columns(
        user=pl.col("a").rank().cast(pl.Int64) // 8
    )
    calibration = POLARS.calibrate(rows, "label", ["a", "b"], unit="user")
    n, k, effect = calibration.select("n_cal", "cp_rank", "cp_design_effect").row(0)
    scored = make_scored_rows({"north": (870, 1_000)}).with_row_index("user")
    report = engine.check(scored, calibration)
    row_count = round(1_000 / report["design_effect"].item())
    expected = stats.betabinom.sf(
        130 * row_count // 1_000 - 1, row_count, (n - k) / effect + 1, k / effect
    )
    assert effect > 5
    assert report["p_value"].item() == pytest.approx(expected, rel=1e-7)


def test_engines_give_equal_verdicts():
    scored = pl.concat(
        [make_scored_rows({"north": (700, 1_000)}), make_scored_rows({"south": (2_000, 2_000)})]
    )
    scored = remove_labels(scored, pl.col("region") == "south")
    scored = pl.concat([scored, make_scored_rows({"west": (90, 100)})])
    in_polars, in_sql = (
        get_verdict(engine, scored, by="region", **TARGET_OPTIONS) for engine in (POLARS, SQL)
    )
    assert in_polars.splitlines()[:4] == in_sql.splitlines()[:4]


@pytest.mark.parametrize("max_unchecked", [-0.1, 50, float("nan")])
def test_max_unchecked_must_be_a_fraction(engine, max_unchecked):
    with ExpectedError(
        "invalid_max_unchecked", "max_unchecked", max_unchecked=max_unchecked
    ).assert_raised(engine):
        engine.check(GOOD_ROWS, CALIBRATION, max_unchecked=max_unchecked)
