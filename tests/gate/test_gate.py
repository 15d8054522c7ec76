"""The gate's rules and statuses, and the tables that must never pass it."""

import datetime

import oracle
import polars as pl
import pytest
from engines import POLARS, SQL
from expected_errors import ExpectedError, assert_input_error, both_engines
from samples import make_holdout_rows, make_scored_rows
from scipy import stats

import cp_frames as cp

AB = ["a", "b"]
TARGET_OPTIONS = {"label": "label", "alpha": 0.1}


def calibrate_regions(sizes, **options):
    return POLARS.calibrate(make_holdout_rows(sizes), "label", AB, by="region", **options)


def get_values_by_region(report, name="status"):
    return dict(report.select("region", name).rows())


def test_check_assigns_each_status(engine):
    counts = {"low": (800, 1000), "near": (890, 1000), "on": (900, 1000), "small": (25, 29)}
    report = engine.check(
        make_scored_rows(counts), calibrate_regions(dict.fromkeys([*counts, "absent"], 1000))
    )
    assert report.select("region", "target", "status", "reason", "blocks").rows() == [
        ("absent", 0.9, "too_few_rows", "too few labelled rows", False),
        ("low", 0.9, "fail", "broken guarantee", True),
        ("near", 0.9, "within_noise", "below target by chance", False),
        ("on", 0.9, "pass", None, False),
        ("small", 0.9, "too_few_rows", "too few labelled rows", False),
        (None, 0.9, "fail", "broken guarantee", True),
    ]
    assert (
        report.schema
        == POLARS.check(make_scored_rows(counts), by="region", **TARGET_OPTIONS).schema
    )


def test_failure_message_names_group_shortfall_reason_and_remedy(engine, snapshot):
    scored = make_scored_rows({"north": (700, 1000), "south": (900, 1000), "tiny": (7_800, 10_000)})
    with pytest.raises(cp.CoverageError) as raised:
        engine.assert_coverage(
            scored, calibrate_regions({"north": 1000, "south": 1000, "tiny": 19})
        )
    assert str(raised.value) == snapshot
    if engine is not SQL:
        assert get_values_by_region(raised.value.report.filter(scope="group"), "reason") == {
            "north": "broken guarantee",
            "south": None,
            "tiny": "real shortfall",
        }


def test_run_that_holds_returns_its_rows(engine):
    scored = make_scored_rows({"north": (90, 100)})
    assert engine.assert_coverage(scored, **TARGET_OPTIONS).equals(scored)


def test_small_group_can_fail(engine):
    report = engine.check(
        make_scored_rows({"big": (90, 100), "tiny": (0, 5)}), by="region", **TARGET_OPTIONS
    )
    assert get_values_by_region(report) == {"big": "pass", "tiny": "fail"}


def test_strict_blocks_on_an_absent_group(engine):
    scored, calibration = (
        make_scored_rows({"north": (90, 100)}),
        calibrate_regions({"north": 99, "south": 99}),
    )
    report = engine.check(scored, calibration, strict=True)
    assert get_values_by_region(report, "blocks") == {"north": False, "south": True}


def test_strict_does_not_treat_unlabelled_rows_as_class(engine):
    scored = make_scored_rows({"north": (100, 100)}).with_columns(
        label=pl.Series(["a"] * 98 + [None] * 2)
    )
    report = engine.check(scored, per_class=True, strict=True, **TARGET_OPTIONS)
    assert report.select("for_class", "n_unlabelled", "blocks").rows() == [
        ("a", 0, False),
        (None, 2, False),
    ]


def test_full_sets_fail_on_size(engine):
    scored = make_scored_rows({"north": (100, 100)}).with_columns(prediction_set=AB)
    assert cp.holds(engine.check(scored, max_mean_size=2, **TARGET_OPTIONS))
    report = engine.check(scored, max_mean_size=1.5, **TARGET_OPTIONS)
    assert report.select("status", "reason").row(0) == ("fail", "sets too large")


def test_coverage_on_target_never_fails_the_tests(engine):
    calibration = calibrate_regions({"north": 500}, delta=1e-6)
    report = engine.check(make_scored_rows({"north": (9_000, 10_000)}), calibration)
    assert report["p_value"].item() < 0.001
    assert report.select("status", "lowest_passing").row(0) == ("pass", 0.9)


@pytest.mark.parametrize(
    "options", [{}, {"rule": "observed", "tolerance": 0.03}, {"rule": "certified"}], ids=str
)
def test_lowest_passing_is_decision_boundary(engine, options):
    calibration = calibrate_regions({"north": 99, "south": 300})

    def check_north(covered):
        scored = make_scored_rows({"north": (covered, 700), "south": (290, 300)})
        return engine.check(scored, calibration, **options).row(0, named=True)

    boundary = round(check_north(0)["lowest_passing"] * 700)
    assert (check_north(boundary - 1)["blocks"], check_north(boundary)["blocks"]) == (True, False)


def test_holm_steps_down(engine):
    """Bonferroni would pass the middle group, and no correction would fail all four."""
    counts = {"a": (60, 100), "b": (80, 100), "c": (81, 100), "d": (90, 100)}
    p_values = [stats.binom.cdf(covered, rows, 0.9) for covered, rows in counts.values()]
    report = engine.check(
        make_scored_rows(counts), by="region", false_alarm=0.007 / 0.9, **TARGET_OPTIONS
    )
    report = report.filter(scope="group")
    assert 0.007 / 4 < p_values[1] < 0.007 / 3 < 0.007 / 2 < p_values[2] < 0.007
    assert report["p_value"].to_list() == pytest.approx(p_values, rel=1e-9)
    assert (
        report["blocks"].to_list()
        == oracle.apply_holm(p_values, 0.007)
        == [True, True, False, False]
    )


def test_p_value_is_accurate_for_million_rows(engine):
    report = engine.check(
        make_scored_rows({"north": (880_000, 1_000_000)}), calibrate_regions({"north": 999})
    )
    expected = stats.betabinom.cdf(880_000, 1_000_000, 900, 100)
    assert report["p_value"].item() == pytest.approx(expected, rel=1e-7)


def test_each_class_is_evaluated_against_its_stratum(engine):
    rows = make_holdout_rows({"north": 1_098}).with_columns(
        label=pl.Series(["a"] * 99 + ["b"] * 999)
    )
    calibration = POLARS.calibrate(rows, "label", AB, per_class=True)
    hits = make_scored_rows({"north": (850, 1000)})
    scored = pl.concat(
        [hits, make_scored_rows({"north": (150, 1000)}).with_columns(label=pl.lit("b"))]
    )
    report = engine.check(scored, calibration)
    expected = [stats.betabinom.cdf(850, 1000, 9 * n, n) for n in (10, 100)]
    assert report["p_value"].to_list() == pytest.approx(expected, rel=1e-9)
    assert report["status"].to_list() == ["within_noise", "fail"]


def test_undercoverage_in_one_period_blocks(engine):
    scored = make_scored_rows({"1": (960, 1000), "2": (60, 100)}).with_columns(
        day=pl.date(2024, pl.col("region").cast(pl.Int8), 15)
    )
    report = engine.check(scored, time="day", every="month", **TARGET_OPTIONS)
    assert report.filter("blocks")["day"].to_list() == [datetime.date(2024, 2, 1)]


def test_failing_alpha_is_not_hidden_by_another(engine):
    sets = make_scored_rows({"north": (800, 1000)})["prediction_set"]
    scored = pl.DataFrame({"label": "a", "prediction_set_0.05": sets, "prediction_set_0.2": sets})
    report = engine.check(scored, label="label", alpha=[0.05, 0.2])
    assert report.select("alpha", "status").rows() == [(0.05, "fail"), (0.2, "pass")]


GOOD = make_scored_rows({"north": (100, 100)})
UNVERIFIABLE_INPUTS = {
    "no rows": GOOD.clear(),
    "null labels": GOOD.with_columns(label=pl.lit(None, pl.String)),
    "labels without a type": GOOD.with_columns(label=None),
    "null sets": GOOD.with_columns(prediction_set=pl.lit(None, pl.List(pl.String))),
    "empty sets": GOOD.with_columns(prediction_set=[]),
    "unknown labels": GOOD.with_columns(label=pl.lit("z")),
    "too few rows": GOOD.head(29),
}


@pytest.mark.parametrize("case", UNVERIFIABLE_INPUTS)
@pytest.mark.parametrize("options", [{}, {"rule": "observed", "per_class": True}], ids=str)
def test_unverifiable_input_never_passes(engine, case, options):
    scored = UNVERIFIABLE_INPUTS[case]
    if options:
        report = engine.check(scored, by="region", **TARGET_OPTIONS, **options)
        assert report["blocks"].any()
    else:
        with pytest.raises(cp.CoverageError):
            engine.assert_coverage(scored, calibrate_regions({"north": 99}))


def test_report_without_rows_or_verdicts_does_not_hold():
    report = cp.check(GOOD, **TARGET_OPTIONS)
    assert cp.holds(report)
    assert not cp.holds(report.clear())
    assert not cp.holds(report.with_columns(blocks=pl.lit(None, pl.Boolean)))


@pytest.mark.filterwarnings("ignore:A set holds the true label")
def test_unknown_label_is_a_miss_even_if_set_contains_it(engine):
    unknown = make_scored_rows({"north": (900, 900)}).with_columns(
        label=pl.lit("z"), prediction_set=["z"]
    )
    scored = pl.concat([make_scored_rows({"north": (2_000, 2_000)}), unknown])
    report = engine.check(scored, calibrate_regions({"north": 99}))
    assert report.select("covered", "status").row(0) == (2_000, "fail")


INVALID_OPTIONS = {
    "no alpha": ({"alpha": None}, ExpectedError("alpha_required", "alpha")),
    "rule": ({"rule": "exact"}, ExpectedError("invalid_choice", "'exact'.*observed", rule="exact")),
    "tolerance in points": (
        {"tolerance": 5},
        ExpectedError("invalid_tolerance", "write 5 points as 0.05", tolerance=5),
    ),
    "nan tolerance": (
        {"tolerance": float("nan")},
        ExpectedError("invalid_tolerance", "tolerance", tolerance=float("nan")),
    ),
    "tolerance of everything": (
        {"rule": "observed", "tolerance": 0.9},
        ExpectedError(
            "tolerance_too_large", "less than 1 - alpha = 0.9", tolerance=0.9, target=0.9
        ),
    ),
    "false_alarm": (
        {"false_alarm": 0},
        ExpectedError("invalid_fraction", "false_alarm", false_alarm=0),
    ),
    "min_rows": ({"min_rows": 0}, ExpectedError("invalid_min_rows", "min_rows", min_rows=0)),
    "max_mean_size": (
        {"max_mean_size": float("nan")},
        ExpectedError("invalid_max_size", "max_mean_size", max_mean_size=float("nan")),
    ),
    "every without time": ({"every": "day"}, ExpectedError("every_without_time", "no effect")),
    "time as text": (
        {"time": "region"},
        ExpectedError("invalid_time_type", "'region'.*date", column="region"),
    ),
}


@both_engines
@pytest.mark.parametrize("case", INVALID_OPTIONS)
def test_check_rejects_invalid_options(engine, case, snapshot):
    options, expected = INVALID_OPTIONS[case]
    assert (
        assert_input_error(
            engine, lambda variant: variant.check(GOOD, **TARGET_OPTIONS | options), expected
        )
        == snapshot
    )


def test_misspelled_option_is_not_ignored():
    with pytest.raises(TypeError, match="max_size"):
        cp.assert_coverage(GOOD, max_size=1, **TARGET_OPTIONS)
