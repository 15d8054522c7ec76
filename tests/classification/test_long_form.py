"""A row for each id and class, as warehouses produce."""

import re

import polars as pl
import pytest
from engines import POLARS, SQL
from expected_errors import ExpectedError, assert_input_error, both_engines
from samples import ABC, get_sets, make_synthetic_rows

WIDE = make_synthetic_rows(60).select("id", "label", "region", *ABC)
LONG = WIDE.unpivot(
    ABC, index=["id", "label", "region"], variable_name="class", value_name="probability"
).sample(fraction=1, shuffle=True, seed=0)


def test_long_form_gives_the_sets_of_the_wide_form(engine):
    rows = engine.from_long(LONG)
    assert rows.columns == ["id", "label", "region", "probability"]
    assert rows["id"].equals(LONG["id"].unique(maintain_order=True))
    calibration = engine.calibrate(rows, "label", "probability", by="region")
    expected = POLARS.sets(WIDE, POLARS.calibrate(WIDE, "label", ABC, by="region"))
    assert get_sets(engine.sets(rows, calibration).sort("id")) == get_sets(expected.sort("id"))


def test_from_long_accepts_composite_id_and_integer_classes(engine):
    long = pl.DataFrame(
        {"day": [1, 1, 1, 1], "shop": [None, "x", "x", None], "k": [10, 9, 10, 9]}
    ).with_columns(p=pl.Series([0.25, 0.5, 0.5, 0.75]))
    rows = engine.from_long(long, id=["day", "shop"], class_="k", probability="p")
    nine, ten = (9, 10) if engine is SQL else ("9", "10")
    assert rows.rows() == [(1, None, {nine: 0.75, ten: 0.25}), (1, "x", {nine: 0.5, ten: 0.5})]


IS_TARGET_ROW = (pl.col("id") == 7) & (pl.col("class") == "b")
INVALID_ROWS = {
    "missing pair": (
        LONG.remove(IS_TARGET_ROW),
        ExpectedError(
            "invalid_long_form_classes",
            "7.*'b'",
            row_id="id=7",
            class_name="b",
            condition=re.compile("lacks"),
        ),
    ),
    "repeated pair": (
        pl.concat([LONG, LONG.filter(IS_TARGET_ROW)]),
        ExpectedError(
            "invalid_long_form_classes",
            "7.*more than once",
            row_id="id=7",
            condition=re.compile("more than once"),
        ),
    ),
    "null class": (
        LONG.with_columns(pl.when(~IS_TARGET_ROW).then("class")),
        ExpectedError("invalid_long_form_classes", "7", row_id="id=7", class_name=None),
    ),
    "varying label": (
        LONG.with_columns(pl.when(~IS_TARGET_ROW).then("label")),
        ExpectedError("column_varies_within_id", "'label' varies|varies", name="label"),
    ),
}


@both_engines
@pytest.mark.parametrize("case", INVALID_ROWS)
def test_from_long_rejects_invalid_rows(engine, case, snapshot):
    rows, expected = INVALID_ROWS[case]
    assert assert_input_error(engine, lambda variant: variant.from_long(rows), expected) == snapshot
