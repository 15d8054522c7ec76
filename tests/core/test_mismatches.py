"""Mismatched tables. Each could give full sets, and so pass the gate."""

import datetime

import polars as pl
import pytest
from engines import POLARS
from expected_errors import ExpectedError, assert_input_error, both_engines
from samples import ABC, get_sets, make_holdout_rows, make_scored_rows, make_synthetic_rows

import cp_frames as cp

CODE = pl.col("id") % 2
ROWS = make_synthetic_rows(400)
BY_REGION = POLARS.calibrate(ROWS, "label", ABC, by="region")
NEW_ROWS = make_synthetic_rows(400, seed=1)
SCORED = POLARS.sets(NEW_ROWS, BY_REGION)
DAYS = pl.lit(datetime.date(2024, 1, 1)) + pl.duration(days=CODE)
TEXT = CODE.cast(pl.String)

SAME_GROUPS = {
    "integer, text": (CODE, TEXT),
    "text, integer": (TEXT, CODE),
    "integer, float": (CODE, CODE.cast(pl.Float64)),
    "float, integer": (CODE.cast(pl.Float32), CODE.cast(pl.UInt8)),
    "float, text": (CODE.cast(pl.Float64), TEXT),
    "enum, integer": (TEXT.cast(pl.Enum(["1", "0"])), CODE),
    "integer, categorical": (CODE, TEXT.cast(pl.Categorical)),
    "enum, other enum": (TEXT.cast(pl.Enum(["1", "0"])), TEXT.cast(pl.Enum(["0", "2", "1"]))),
    "boolean, integer": (CODE == 1, CODE),
    "integer, boolean": (CODE, CODE == 1),
    "date, text": (DAYS, DAYS.cast(pl.String)),
    "date, datetime": (DAYS, DAYS.cast(pl.Datetime)),
    "zero, negative zero": (CODE * 1.0, pl.when(CODE == 0).then(-0.0).otherwise(1.0)),
    "nan, nan": (0.0 / CODE, 0.0 / CODE),
}


@pytest.mark.parametrize("case", SAME_GROUPS)
def test_groups_match_across_types(engine, case):
    before, after = SAME_GROUPS[case]
    calibration = POLARS.calibrate(ROWS.with_columns(site=before), "label", ABC, by="site")
    scored = engine.sets(NEW_ROWS.with_columns(site=after), calibration, unseen="error")
    report = engine.check(scored, calibration)
    assert get_sets(scored) == get_sets(
        POLARS.sets(NEW_ROWS.with_columns(site=before), calibration)
    )
    assert report.select("n_checked", "n_uncalibrated", "blocks").rows() == [(200, 0, False)] * 2


def alternate_values(first, second):
    return pl.when(CODE == 0).then(pl.lit(first)).otherwise(pl.lit(second))


OTHER_GROUPS = {
    "leading zeros lost": (
        alternate_values("007", "8"),
        alternate_values(7, 8),
        ExpectedError("inexact_conversion", "(string|varchar).*int|int.*varchar", value="007"),
    ),
    "leading zeros gained": (
        alternate_values(7, 8),
        alternate_values("007", "8"),
        ExpectedError("inexact_conversion", "007", value="007"),
    ),
    "names and codes": (
        alternate_values("north", "south"),
        CODE,
        ExpectedError("inexact_conversion", "north", value="north"),
    ),
    "codes and names": (
        CODE,
        alternate_values("north", "1"),
        ExpectedError("inexact_conversion", "north", value="north"),
    ),
    "fractions lost": (
        alternate_values(0.5, 1.0),
        CODE,
        ExpectedError("inexact_conversion", "0.5", value=0.5),
    ),
    "letter case": (
        alternate_values("north", "south"),
        alternate_values("North", "south"),
        ExpectedError(
            "near_match", "'North'.*'north'", unknown_key="site='North'", known_key="site='north'"
        ),
    ),
    "spaces": (
        alternate_values("north", "south"),
        alternate_values("north", "south "),
        ExpectedError(
            "near_match", "'south '.*'south'", unknown_key="site='south '", known_key="site='south'"
        ),
    ),
    "blank for null": (
        alternate_values("north", None),
        alternate_values("north", ""),
        ExpectedError("near_match", "missing value", unknown_key="site=''", known_key="site=null"),
    ),
    "null for blank": (
        alternate_values("north", " "),
        alternate_values("north", None),
        ExpectedError("near_match", "missing value", unknown_key="site=null", known_key="site=' '"),
    ),
    "nan for null": (
        alternate_values(1, None),
        alternate_values(1.0, float("nan")),
        ExpectedError("near_match", "missing value", unknown_key="site=nan", known_key="site=null"),
    ),
    "composed accent": (
        alternate_values("north", "\xe9"),
        alternate_values("north", "e\u0301"),
        ExpectedError("near_match", "not known", known_key="site='\xe9'"),
    ),
    "no-break space": (
        alternate_values("north", "south"),
        alternate_values("north", "south\xa0"),
        ExpectedError("near_match", "'south'", known_key="site='south'"),
    ),
}


@both_engines
@pytest.mark.parametrize("case", OTHER_GROUPS)
def test_near_match_of_group_key_is_an_error(engine, case, snapshot):
    before, after, expected = OTHER_GROUPS[case]
    calibration = POLARS.calibrate(ROWS.with_columns(site=before), "label", ABC, by="site")
    scored = POLARS.sets(ROWS.with_columns(site=before), calibration).with_columns(site=after)
    assert (
        assert_input_error(engine, lambda variant: variant.sets(scored, calibration), expected)
        == snapshot
    )
    assert_input_error(engine, lambda variant: variant.check(scored, calibration), expected)


@both_engines
@pytest.mark.parametrize("types", [(pl.Float64, pl.Float32), (pl.Float32, pl.Float64)], ids=str)
def test_groups_of_another_precision_match_or_are_rejected(engine, types):
    before, after = (
        ROWS.with_columns(site=alternate_values(0.1, 1.0).cast(dtype)) for dtype in types
    )
    calibration = POLARS.calibrate(before, "label", ABC, by="site")
    try:
        scored = engine.sets(after, calibration)
    except cp.InputError as error:
        if "'site'" not in str(error):
            raise
    else:
        assert get_sets(scored) == get_sets(POLARS.sets(before, calibration))


NUMBERED = make_synthetic_rows(400, [0, 1, 2])


@pytest.mark.parametrize("dtype", [pl.String, pl.Float64, pl.UInt8, pl.Categorical], ids=str)
def test_labels_match_across_types(engine, dtype):
    calibration = POLARS.calibrate(NUMBERED, "label", ["0", "1", "2"], per_class=True)
    scored = POLARS.sets(make_synthetic_rows(400, [0, 1, 2], seed=1), calibration)
    retyped = scored.with_columns(pl.col("label").cast(pl.String).cast(dtype))
    columns = ["n_rows", "covered", "status"]
    expected = POLARS.check(scored, calibration).select(columns)
    assert engine.check(retyped, calibration).select(columns).equals(expected)


@both_engines
@pytest.mark.parametrize("label", ["A", " a"])
def test_near_match_of_label_is_an_error(engine, label, snapshot):

    scored = SCORED.with_columns(
        label=pl.when(pl.col("id") == 5).then(pl.lit(label)).otherwise("label")
    )
    assert (
        assert_input_error(
            engine,
            lambda variant: variant.check(scored, BY_REGION),
            ExpectedError("near_match", f"'{label}'.*'a'", unknown_key=f"label='{label}'"),
        )
        == snapshot
    )


def test_uncalibrated_rows_show_in_every_report(engine):
    new = NEW_ROWS.with_columns(
        region=pl.when(pl.col("id") < 50).then(pl.lit("west")).otherwise("region")
    )
    scored = POLARS.sets(new, BY_REGION)
    assert engine.coverage(scored, BY_REGION)["n_uncalibrated"].to_list() == [0, 0, 50]
    report = engine.check(scored, BY_REGION, by=[])
    assert report["n_uncalibrated"].item() == 50
    assert "50 rows belong to groups that have no calibration" in cp.explain(report)


@pytest.mark.parametrize("options", [{}, {"by": []}, {"rule": "observed", "per_class": True}])
@pytest.mark.parametrize("region", ["west", None])
def test_run_without_a_calibrated_row_fails(engine, region, options):
    scored = POLARS.sets(ROWS.with_columns(region=pl.lit(region, pl.String)), BY_REGION)
    with pytest.raises(cp.CoverageError, match="no row has a calibrated group"):
        engine.assert_coverage(scored, BY_REGION, **options)


def test_unseen_groups_do_not_mask_undercoverage(engine):
    calibration = POLARS.calibrate(
        make_holdout_rows({"north": 999}), "label", ["a", "b"], by="region"
    )
    undercovered = make_scored_rows({"north": (820, 1000)})
    unseen = undercovered.with_columns(region=pl.lit("west"), prediction_set=["a", "b"])
    separate, pooled = (
        engine.check(rows, calibration, by=[])
        for rows in (undercovered, pl.concat([undercovered, unseen]))
    )
    assert pooled.select("coverage", "status").row(0) == (0.91, "fail")
    assert pooled["p_value"].item() == pytest.approx(separate["p_value"].item(), rel=1e-9)
    assert pooled["lowest_passing"].item() == pytest.approx((separate["lowest_passing"][0] + 1) / 2)


def test_unseen_group_is_evaluated_only_if_its_sets_are_not_full(engine):
    calibration = POLARS.calibrate(
        make_holdout_rows({"north": 999}), "label", ["a", "b"], by="region"
    )
    full = make_scored_rows({"west": (100, 100)}).with_columns(prediction_set=["a", "b"])
    scored = pl.concat([make_scored_rows({"east": (50, 100), "north": (90, 100)}), full])
    report = engine.check(scored, calibration)
    assert report.filter(scope="group")["status"].to_list() == ["fail", "pass", "too_few_rows"]


def test_run_with_few_calibrated_rows_blocks(engine):
    new = ROWS.with_columns(region=pl.when(pl.col("id") < 10).then("region").otherwise(pl.lit("x")))
    assert not cp.holds(engine.check(POLARS.sets(new, BY_REGION), BY_REGION))


PREFIXED = ROWS.rename({name: f"p_{name}" for name in ABC})
PACKED = ROWS.with_columns(s=pl.struct(ABC), p=pl.concat_arr(ABC))
AS_LIST = {"probs": "p", "classes": ABC}
OTHER_MODELS = {
    "added column": (
        (PREFIXED, {"probs": ["p_a", "p_b", "p_c"], "prefix": "p_"}),
        (PREFIXED.with_columns(p_d=0.0), {}),
        ExpectedError("uncalibrated_class_column", "p_d", added=["p_d"]),
    ),
    "added column without prefix": (
        (ROWS, {"probs": ABC}),
        (ROWS.head(1).with_columns(a=0.3, b=0.3, c=0.3, d=0.1), {}),
        ExpectedError("invalid_probability_sum", "sum to 0.9", row_sum=0.9),
    ),
    "added field": (
        (PACKED, {"probs": "s"}),
        (ROWS.with_columns(s=pl.struct(*ABC, d=0.0)), {}),
        ExpectedError("uncalibrated_class_field", r"\bd\b", added=["d"]),
    ),
    "added entry": (
        (PACKED, AS_LIST),
        (ROWS.with_columns(p=pl.concat_arr(*ABC, pl.col("a") * 0)), {}),
        ExpectedError("wrong_list_length", "4 probabilities", length=4),
    ),
    "renamed class": (
        (PACKED, AS_LIST),
        (PACKED, AS_LIST | {"classes": ["a", "b", "d"]}),
        ExpectedError("class_mismatch", r"\bd\b", added=["d"], missing=["c"]),
    ),
    "class in another case": (
        (PACKED, AS_LIST),
        (PACKED, AS_LIST | {"classes": ["a", "b", "C"]}),
        ExpectedError("near_match", "'C'.*'c'", unknown_key="class='C'", known_key="class='c'"),
    ),
    "fewer classes": (
        (ROWS, {"probs": ABC}),
        (ROWS, {"probs": ["a", "b"]}),
        ExpectedError("class_mismatch", r"\bc\b.*missing", missing=["c"]),
    ),
}


@both_engines
@pytest.mark.parametrize("case", OTHER_MODELS)
def test_sets_rejects_different_classes(engine, case, snapshot):
    (rows, layout_options), (new, new_layout_options), expected = OTHER_MODELS[case]
    calibration = POLARS.calibrate(rows, "label", **layout_options)
    assert (
        assert_input_error(
            engine, lambda variant: variant.sets(new, calibration, **new_layout_options), expected
        )
        == snapshot
    )


@both_engines
@pytest.mark.parametrize("method", ["lac", "aps"])
def test_check_rejects_sets_from_another_alpha(engine, method, snapshot):
    conservative, claimed = (
        POLARS.calibrate(ROWS, "label", ABC, alpha=alpha, method=method) for alpha in (0.02, 0.1)
    )
    scored = POLARS.sets(ROWS, conservative)
    assert (
        assert_input_error(
            engine,
            lambda variant: variant.check(scored, claimed),
            ExpectedError("sets_of_another_calibration", "another alpha", alpha=0.1),
        )
        == snapshot
    )


@both_engines
def test_check_rejects_sets_with_unknown_class(engine, snapshot):
    scored = SCORED.with_columns(pl.col("prediction_set").list.concat(pl.lit("d")))
    assert (
        assert_input_error(
            engine,
            lambda variant: variant.check(scored, BY_REGION),
            ExpectedError("unknown_label_in_sets", "'d'.*another model", labels=["d"]),
        )
        == snapshot
    )


@both_engines
def test_check_rejects_one_set_column_for_several_alphas(engine, snapshot):
    calibration = POLARS.calibrate(ROWS, "label", ABC, alpha=[0.1, 0.2], by="region")
    assert (
        assert_input_error(
            engine,
            lambda variant: variant.check(SCORED, calibration),
            ExpectedError("ambiguous_set_alpha", "several alphas", name="prediction_set"),
        )
        == snapshot
    )
    assert cp.holds(engine.check(SCORED, calibration, alpha=0.1))


@both_engines
@pytest.mark.parametrize("output", ["list", "mask"])
def test_check_rejects_ambiguous_set_columns(engine, output, snapshot):
    earlier = POLARS.calibrate(ROWS, "label", ABC, alpha=[0.1, 0.2], by="region")
    scored = POLARS.sets(POLARS.sets(NEW_ROWS, earlier, output=output), BY_REGION)
    assert (
        assert_input_error(
            engine,
            lambda variant: variant.check(scored, BY_REGION),
            ExpectedError("ambiguous_set_columns", "Both.*rename", first_name="prediction_set_0.1"),
        )
        == snapshot
    )
    assert cp.holds(engine.check(scored, BY_REGION, sets="prediction_set_0.1"))


@pytest.mark.parametrize(
    "options",
    [
        {"include_last_label": "randomized", "id": "id"},
        {"include_last_label": "randomized", "u": "u", "non_empty": True},
        {"unseen": "pooled"},
    ],
    ids=str,
)
def test_check_passes_when_sets_match_calibration(engine, options):
    calibration = POLARS.calibrate(ROWS, "label", ABC, by="region", method="raps", alpha=0.3)
    new = make_synthetic_rows(600, seed=2).with_columns(
        region=pl.when(pl.col("id") > 50).then("region")
    )
    assert cp.holds(engine.check(POLARS.sets(new, calibration, **options), calibration))


def test_check_passes_when_sets_come_from_reordered_list(engine):
    calibration = POLARS.calibrate(PACKED, "label", **AS_LIST)
    new = NEW_ROWS.with_columns(q=pl.concat_arr(ABC[::-1]))
    scored = POLARS.sets(new, calibration, probs="q", classes=ABC[::-1])
    assert cp.holds(engine.check(scored, calibration))
