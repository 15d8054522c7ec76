"""Invalid input raises InputError in every engine, with a message that names the remedy."""

import math
import re

import duckdb
import polars as pl
import pytest
from engines import POLARS, SQL
from expected_errors import ExpectedError, assert_input_error, both_engines
from samples import ABC, NINE, make_synthetic_rows

import cp_frames as cp

ROWS = NINE.with_columns(u=0.5, id=pl.int_range(9), w=1.0, region=pl.lit("north"))
LISTS = ROWS.select("label", p=pl.concat_list(ABC))
AS_LIST = {"probs": "p", "classes": ABC}
IS_LAST_ROW = pl.int_range(pl.len()) == pl.len() - 1


def replace_last_value(frame, name, value):
    return frame.with_columns(pl.when(IS_LAST_ROW).then(pl.lit(value)).otherwise(name).alias(name))


INVALID_PROBABILITIES = {
    "nan": (
        replace_last_value(ROWS, "b", math.nan),
        {},
        ExpectedError("invalid_probability", "'b'.*nan", location="Column 'b'", value="NaN"),
    ),
    "null": (
        replace_last_value(ROWS, "b", None),
        {},
        ExpectedError("invalid_probability", "'b'.*null", location="Column 'b'", value="null"),
    ),
    "infinite": (
        replace_last_value(ROWS, "b", math.inf),
        {},
        ExpectedError("invalid_probability", "'b'.*inf", location="Column 'b'", value=math.inf),
    ),
    "negative": (
        replace_last_value(replace_last_value(ROWS, "b", -0.1), "c", 0.6),
        {},
        ExpectedError("invalid_probability", "'b'.*-0.1", location="Column 'b'", value=-0.1),
    ),
    "just above 1": (
        ROWS.with_columns(a=0.0, b=1.0011, c=0.0),
        {},
        ExpectedError("invalid_probability", "'b'.*1.0011", location="Column 'b'", value=1.0011),
    ),
    "sum too low": (
        replace_last_value(ROWS, "b", 0.1),
        {},
        ExpectedError("invalid_probability_sum", "sum to 0.7", row_sum=0.7),
    ),
    "sum too high": (
        replace_last_value(ROWS, "b", 0.9),
        {},
        ExpectedError("invalid_probability_sum", "sum to 1.5", row_sum=1.5),
    ),
    "text": (
        ROWS.cast({"b": pl.String}),
        {},
        ExpectedError("non_numeric_probabilities", "numbers.*'b'", column_types="'b' (String)"),
    ),
    "short list": (
        replace_last_value(LISTS, "p", [0.5, 0.5]),
        AS_LIST,
        ExpectedError("wrong_list_length", "2 probabilities.*3 classes", length=2, class_count=3),
    ),
    "long list": (
        replace_last_value(LISTS, "p", [0.5, 0.2, 0.3, 0.0]),
        AS_LIST,
        ExpectedError("wrong_list_length", "4 probabilities", length=4),
    ),
    "null list": (
        replace_last_value(LISTS, "p", None),
        AS_LIST,
        ExpectedError("null_probability_list", "'p'.*null", name="p"),
    ),
    "null in list": (
        replace_last_value(LISTS, "p", [0.5, None, 0.5]),
        AS_LIST,
        ExpectedError(
            "invalid_probability", "'p'.*null", location=re.compile("'p'.*'b'"), value="null"
        ),
    ),
    "null struct": (
        replace_last_value(ROWS.with_columns(p=pl.struct(ABC)), "p", None),
        {"probs": "p"},
        ExpectedError("invalid_probability", "null", value="null"),
    ),
}
INVALID_CALIBRATION_INPUTS = {
    **INVALID_PROBABILITIES,
    "binary logit": (
        pl.DataFrame({"p": [-2.0], "label": 0}),
        {"probs": "p"},
        ExpectedError("invalid_probability", "'p'.*-2", location="Column 'p'", value=-2),
    ),
    "null label": (
        replace_last_value(ROWS, "label", None),
        {},
        ExpectedError("null_label", "'label'.*null", name="label"),
    ),
    "unknown label": (
        replace_last_value(ROWS, "label", "z"),
        {},
        ExpectedError("unknown_label", "'label'.*'z'", name="label", unknown_labels=["z"]),
    ),
    "label in another case": (
        replace_last_value(ROWS, "label", "C"),
        {},
        ExpectedError("near_match", "'C'.*'c'", unknown_key="label='C'", known_key="label='c'"),
    ),
    "label out of range": (
        LISTS.with_columns(label=pl.int_range(9) % 4),
        {"probs": "p", "classes": [0, 1, 2]},
        ExpectedError("unknown_label", "'label'.*3", name="label", unknown_labels=[3]),
    ),
    "no rows": (ROWS.clear(), {}, ExpectedError("empty_calibration_data", "empty")),
    "no rows by group": (
        ROWS.clear(),
        {"by": "region", "per_class": True},
        ExpectedError("empty_calibration_data", "empty"),
    ),
    "no rows to tune": (
        ROWS.clear(),
        {"method": "raps"},
        ExpectedError("empty_calibration_data", "empty"),
    ),
    "no rows to weigh": (
        ROWS.clear(),
        {"weight": "w"},
        ExpectedError("empty_calibration_data", "empty"),
    ),
    "list without classes": (
        LISTS,
        {"probs": "p"},
        ExpectedError("list_needs_classes", "classes", name="p"),
    ),
    "one column of three": (
        ROWS,
        {"probs": "a", "classes": ABC},
        ExpectedError("binary_class_count", "two classes|3 classes", class_count=3),
    ),
    "one column without classes": (
        ROWS,
        {"probs": "a"},
        ExpectedError("binary_needs_classes", "classes", name="a"),
    ),
    "repeated class": (
        LISTS,
        {"probs": "p", "classes": ["a", "a", "c"]},
        ExpectedError("repeated_class", "more than once", repeated=["a"]),
    ),
    "wrong prefix": (
        ROWS,
        {"prefix": "p_"},
        ExpectedError("missing_prefix", "prefix", prefix="p_"),
    ),
    "alpha 0": (
        ROWS,
        {"alpha": 0},
        ExpectedError("invalid_fraction", "alpha.*between 0 and 1", alpha=0),
    ),
    "alpha 1": (
        ROWS,
        {"alpha": [0.1, 1.0]},
        ExpectedError("invalid_fraction", "alpha.*between 0 and 1", alpha=1),
    ),
    "alpha nan": (
        ROWS,
        {"alpha": math.nan},
        ExpectedError("invalid_fraction", "alpha.*between 0 and 1", alpha=math.nan),
    ),
    "alpha in percent": (
        ROWS,
        {"alpha": 10},
        ExpectedError("invalid_fraction", "write 10% as 0.1", alpha=10),
    ),
    "alpha twice": (
        ROWS,
        {"alpha": [0.1, 0.1]},
        ExpectedError("repeated_alpha", "each once", alpha=[0.1, 0.1]),
    ),
    "no alpha": (ROWS, {"alpha": []}, ExpectedError("repeated_alpha", "at least one", alpha=[])),
    "delta": (
        ROWS,
        {"delta": 1.5},
        ExpectedError("invalid_fraction", "delta.*between 0 and 1", delta=1.5),
    ),
    "method": (
        ROWS,
        {"method": "apss"},
        ExpectedError("invalid_choice", "'apss'.*aps", method="apss"),
    ),
    "per_class": (
        ROWS,
        {"per_class": "yes"},
        ExpectedError("invalid_choice", "'yes'.*max", per_class="yes"),
    ),
    "ignored u": (
        ROWS,
        {"u": "u"},
        ExpectedError("option_unused_by_method", "u.* no effect", option="u"),
    ),
    "ignored id": (
        ROWS,
        {"id": "id"},
        ExpectedError("option_unused_by_method", "id.* no effect", option="id"),
    ),
    "ignored seed": (
        ROWS,
        {"seed": 1},
        ExpectedError("option_unused_by_method", "seed.* no effect", option="seed"),
    ),
    "ignored penalty": (
        ROWS,
        {"method": "aps", "penalty": 0.1},
        ExpectedError("option_unused_by_method", "penalty.* no effect", option="penalty"),
    ),
    "ignored k_reg": (
        ROWS,
        {"method": "saps", "k_reg": 2},
        ExpectedError("option_unused_by_method", "k_reg.* no effect", option="k_reg"),
    ),
    "ignored ties": (
        ROWS,
        {"ties": "break"},
        ExpectedError("option_unused_by_method", "ties.* no effect", option="ties"),
    ),
    "ignored by": (
        ROWS,
        {"method": "naive", "by": "region"},
        ExpectedError("option_unused_by_method", "by.* no effect", option="by"),
    ),
    "u and id": (
        ROWS,
        {"method": "aps", "u": "u", "id": "id"},
        ExpectedError("id_with_u", "id.* no effect"),
    ),
    "k_reg -1": (
        ROWS,
        {"method": "raps", "k_reg": -1},
        ExpectedError("invalid_integer", "k_reg.*at least 0", k_reg=-1, minimum=0),
    ),
    "k_reg 1.5": (
        ROWS,
        {"method": "raps", "k_reg": 1.5},
        ExpectedError("invalid_integer", "k_reg.*integer", k_reg=1.5),
    ),
    "negative penalty": (
        ROWS,
        {"method": "raps", "penalty": -1},
        ExpectedError("invalid_penalty", "penalty", penalty=-1),
    ),
    "u above 1": (
        replace_last_value(ROWS, "u", 1.5),
        {"method": "aps", "u": "u"},
        ExpectedError("invalid_auxiliary_value", "'u'.*1.5", name="u", value=1.5),
    ),
    "u nan": (
        replace_last_value(ROWS, "u", math.nan),
        {"method": "aps", "u": "u"},
        ExpectedError("invalid_auxiliary_value", "'u'.*nan", name="u", value=math.nan),
    ),
    "null id": (
        replace_last_value(ROWS, "id", None),
        {"method": "aps", "id": "id"},
        ExpectedError("invalid_auxiliary_value", "'id'.*null", name="id", value="null"),
    ),
    "float id": (
        ROWS,
        {"method": "aps", "id": "w"},
        ExpectedError("invalid_auxiliary_type", "'w'.*integer", name="w", role="id"),
    ),
    "negative weight": (
        replace_last_value(ROWS, "w", -1.0),
        {"weight": "w"},
        ExpectedError("invalid_auxiliary_value", "'w'.*-1", name="w", value=-1),
    ),
    "infinite weight": (
        replace_last_value(ROWS, "w", math.inf),
        {"weight": "w"},
        ExpectedError("invalid_auxiliary_value", "'w'.*inf", name="w", value=math.inf),
    ),
    "zero weights": (
        ROWS.with_columns(w=0.0),
        {"weight": "w"},
        ExpectedError("all_weights_zero", "0 in every row", weight="w"),
    ),
    "weight and delta": (
        ROWS,
        {"weight": "w", "delta": 0.1},
        ExpectedError("weight_with_incompatible_option", "cannot be combined"),
    ),
    "group named alpha": (
        ROWS.with_columns(alpha=1),
        {"by": "alpha"},
        ExpectedError("reserved_column_name", "'alpha'.*rename", name="alpha"),
    ),
    "group is the label": (
        ROWS,
        {"by": "label"},
        ExpectedError("label_in_groups", "per_class", label="label"),
    ),
    "list group": (
        ROWS.with_columns(tags=[1]),
        {"by": "tags"},
        ExpectedError("nested_group_column", "'tags'.*plain", name="tags"),
    ),
}


@both_engines
@pytest.mark.parametrize("case", INVALID_CALIBRATION_INPUTS)
def test_calibrate_rejects_invalid_input(engine, case, snapshot):
    rows, options, expected = INVALID_CALIBRATION_INPUTS[case]
    options = {"probs": ABC} | options
    assert (
        assert_input_error(
            engine, lambda variant: variant.calibrate(rows, "label", **options), expected
        )
        == snapshot
    )


@both_engines
@pytest.mark.parametrize("case", INVALID_PROBABILITIES)
def test_sets_and_scores_reject_invalid_probabilities(engine, case):
    rows, options, expected = INVALID_PROBABILITIES[case]
    calibration = POLARS.calibrate(NINE, "label", ABC, method="aps")
    assert_input_error(engine, lambda variant: variant.sets(rows, calibration, **options), expected)
    assert_input_error(
        engine, lambda variant: variant.scores(rows, "label", **{"probs": ABC} | options), expected
    )


@pytest.mark.parametrize("case", ["nan", "null", "short list", "null label", "unknown label"])
@pytest.mark.parametrize(
    "options",
    [
        {"method": "naive"},
        {"method": "saps", "per_class": True},
        {"method": "top_k", "ties": "break"},
        {"per_class": "clustered"},
    ],
    ids=str,
)
def test_every_method_validates_its_input(case, options):
    rows, layout_options, expected = INVALID_CALIBRATION_INPUTS[case]
    options = {"probs": ABC} | layout_options | options
    assert_input_error(POLARS, lambda engine: engine.calibrate(rows, "label", **options), expected)


@both_engines
def test_one_invalid_value_among_many_rows_is_detected(engine):
    rows = make_synthetic_rows(300_000)
    calibration = POLARS.calibrate(rows, "label", ABC)
    rows = replace_last_value(rows, "c", math.nan)
    expected = ExpectedError("invalid_probability", "'c'.*nan", location="Column 'c'", value="NaN")
    assert_input_error(engine, lambda variant: variant.calibrate(rows, "label", ABC), expected)
    assert_input_error(engine, lambda variant: variant.sets(rows, calibration), expected)


RANDOMIZED = {"include_last_label": "randomized"}
INVALID_SETS_INPUTS = {
    "unknown alpha": (
        {},
        ROWS,
        {"alpha": 0.2},
        ExpectedError("alpha_not_calibrated", "no alpha 0.2", missing=[0.2]),
    ),
    "ignored last label": (
        {},
        ROWS,
        {"include_last_label": False},
        ExpectedError("option_unused_by_method", "no effect", option="include_last_label"),
    ),
    "ignored u": (
        {"method": "aps"},
        ROWS,
        {"u": "u"},
        ExpectedError("unused_draw_option", "no effect", option="u"),
    ),
    "ignored weight": ({}, ROWS, {"weight": "w"}, ExpectedError("unused_weight", "no effect")),
    "no draws": (
        {"method": "aps"},
        ROWS,
        RANDOMIZED,
        ExpectedError("one_draw_source_required", "needs exactly one"),
    ),
    "null u": (
        {"method": "aps"},
        replace_last_value(ROWS, "u", None),
        RANDOMIZED | {"u": "u"},
        ExpectedError("invalid_auxiliary_value", "'u'.*null", name="u", value="null"),
    ),
    "nan weight": (
        {"weight": "w"},
        replace_last_value(ROWS, "w", math.nan),
        {},
        ExpectedError("invalid_auxiliary_value", "'w'.*nan", name="w", value=math.nan),
    ),
    "pooled weights": (
        {"weight": "w", "by": "region"},
        ROWS,
        {"unseen": "pooled"},
        ExpectedError("pooled_with_weight", "pooled"),
    ),
    "unseen": (
        {},
        ROWS,
        {"unseen": "skip"},
        ExpectedError("invalid_choice", "'skip'", unseen="skip"),
    ),
    "output": (
        {},
        ROWS,
        {"output": "wide"},
        ExpectedError("invalid_choice", "'wide'", output="wide"),
    ),
}


@both_engines
@pytest.mark.parametrize("case", INVALID_SETS_INPUTS)
def test_sets_rejects_invalid_input(engine, case, snapshot):
    calibration_options, rows, options, expected = INVALID_SETS_INPUTS[case]
    calibration = POLARS.calibrate(ROWS, "label", ABC, **calibration_options)
    assert (
        assert_input_error(
            engine, lambda variant: variant.sets(rows, calibration, **options), expected
        )
        == snapshot
    )


CALIBRATION = POLARS.calibrate(ROWS, "label", ABC, by="region")
SCORED = POLARS.sets(ROWS, CALIBRATION)
MISSING_COLUMN_CALLS = {
    "label": (
        lambda engine: engine.calibrate(ROWS, "lable", ABC),
        ExpectedError("missing_column", missing=["lable"]),
    ),
    "probability": (
        lambda engine: engine.calibrate(ROWS, "label", [*ABC, "lable"]),
        ExpectedError("missing_column", missing=["lable"]),
    ),
    "group": (
        lambda engine: engine.calibrate(ROWS, "label", ABC, by=["region", "lable"]),
        ExpectedError("missing_column", missing=["lable"]),
    ),
    "draw": (
        lambda engine: engine.calibrate(ROWS, "label", ABC, method="aps", u="lable"),
        ExpectedError("missing_column", missing=["lable"]),
    ),
    "new probability": (
        lambda engine: engine.sets(ROWS.drop("b"), CALIBRATION),
        ExpectedError("missing_column", missing=["b"]),
    ),
    "new group": (
        lambda engine: engine.sets(ROWS.drop("region"), CALIBRATION),
        ExpectedError("missing_column", missing=["region"]),
    ),
    "checked label": (
        lambda engine: engine.check(SCORED.drop("label"), CALIBRATION),
        ExpectedError("missing_column", missing=["label"]),
    ),
    "checked sets": (
        lambda engine: engine.check(ROWS, CALIBRATION),
        ExpectedError("missing_column", missing=["prediction_set"]),
    ),
    "checked group": (
        lambda engine: engine.check(SCORED.drop("region"), CALIBRATION, by=[]),
        ExpectedError("missing_column", missing=["region"]),
    ),
}


@pytest.mark.parametrize("case", MISSING_COLUMN_CALLS)
def test_missing_column_is_an_error(case, snapshot):
    call, expected = MISSING_COLUMN_CALLS[case]
    assert assert_input_error(POLARS, call, expected) == snapshot
    # DuckDB binds column names before a macro can validate them.
    with pytest.raises(
        (cp.InputError, duckdb.BinderException), match=r"""["'](lable|b|region|label|pred)"""
    ):
        call(SQL)


WRONG_TYPES = {
    "frame": (
        lambda: cp.calibrate(ROWS.to_dict(), "label", ABC),
        ExpectedError("not_a_frame", type_name="builtins.dict"),
    ),
    "label": (
        lambda: cp.calibrate(ROWS, pl.col("label"), ABC),
        ExpectedError("not_column_name", role="label"),
    ),
    "no probs": (
        lambda: cp.calibrate(ROWS, "label", None),
        ExpectedError("no_probability_columns"),
    ),
    "computed probs": (
        lambda: cp.calibrate(ROWS, "label", pl.col("a") * 2),
        ExpectedError("probs_not_columns"),
    ),
    "by": (
        lambda: cp.calibrate(ROWS, "label", ABC, by=pl.col("region")),
        ExpectedError("not_column_names", argument="by"),
    ),
    "alpha as text": (
        lambda: cp.calibrate(ROWS, "label", ABC, alpha="0.1"),
        ExpectedError("invalid_fraction", alpha="0.1"),
    ),
    "no alpha": (
        lambda: cp.calibrate(ROWS, "label", ABC, alpha=None),
        ExpectedError("invalid_fraction", alpha=None),
    ),
    "prefix": (
        lambda: cp.calibrate(ROWS, "label", ABC, prefix=None),
        ExpectedError("option_not_text", prefix=None),
    ),
    "classes as text": (
        lambda: cp.calibrate(LISTS, "label", "p", classes="abc"),
        ExpectedError("classes_not_a_list", type_name="str"),
    ),
    "classes as a count": (
        lambda: cp.calibrate(LISTS, "label", "p", classes=3),
        ExpectedError("classes_not_a_list", type_name="int"),
    ),
    "classes as a set": (
        lambda: cp.calibrate(LISTS, "label", "p", classes={"a", "b", "c"}),
        ExpectedError("classes_not_a_list", type_name="set"),
    ),
    "calibration as a path": (
        lambda: cp.sets(ROWS, "calibration.parquet"),
        ExpectedError("not_a_frame", type_name="builtins.str"),
    ),
    "no calibration": (
        lambda: cp.sets(ROWS, None),
        ExpectedError("not_a_frame", type_name="builtins.NoneType"),
    ),
    "name": (
        lambda: cp.sets(ROWS, CALIBRATION, name=None),
        ExpectedError("option_not_text", name=None),
    ),
    "sets": (
        lambda: cp.check(SCORED, CALIBRATION, sets=None),
        ExpectedError("option_not_text", sets=None),
    ),
    "report of coverage": (
        lambda: cp.holds(cp.coverage(SCORED, CALIBRATION)),
        ExpectedError("not_a_report"),
    ),
}


@pytest.mark.parametrize("case", WRONG_TYPES)
def test_wrong_argument_type_is_an_error(case, snapshot):
    call, expected = WRONG_TYPES[case]
    with expected.assert_raised() as raised:
        call()
    # An expression's repr holds its address.
    assert str(raised.value).partition("<Expr")[0] == snapshot
