"""The `.cp` namespace on expressions."""

import math

import oracle
import polars as pl
import pytest
from expected_errors import ExpectedError
from samples import ABC, make_synthetic_rows, to_oracle_rows

import cp_frames as cp

ROWS = make_synthetic_rows(120).with_columns(p=pl.concat_list(ABC), s=pl.struct(ABC))


@pytest.mark.parametrize(
    "options",
    [
        {"method": "lac"},
        {"method": "margin"},
        {"method": "top_k", "ties": "break"},
        {"method": "raps", "u": "u", "penalty": 0.1, "k_reg": 1},
    ],
    ids=str,
)
def test_score_expression_matches_oracle(options):
    score_options = {name: value for name, value in options.items() if name != "u"}
    expected = [
        oracle.compute_score(row.p, row.label, u=row.u, **score_options)
        for row in to_oracle_rows(ROWS, auxiliary_columns=["u"])
    ]
    actual = ROWS.select(
        wide=pl.col(ABC).cp.score("label", **options),
        listed=pl.col("p").cp.score("label", classes=ABC, **options),
        struct=pl.col("s").cp.score(pl.col("label"), **options),
        function=cp.score(ABC, "label", **options),
    )
    assert [column.to_list() for column in actual] == [expected] * 4


def test_quantile_in_group_by_equals_calibrate():
    threshold = pl.col(ABC).cp.score("label", method="aps", id="id").cp.quantile(0.1)
    calibration = ROWS.cp.calibrate("label", ABC, method="aps", id="id", by="region")
    expected = dict(calibration.select("region", "threshold").rows())
    assert dict(ROWS.group_by("region").agg(threshold).rows()) == expected
    assert dict(ROWS.select("region", threshold.over("region")).rows()) == expected


@pytest.mark.parametrize("delta", [None, 0.05])
@pytest.mark.parametrize("alpha", [0.01, 0.1, 0.18, 0.5, 0.999])
def test_quantile_is_the_kth_value_for_every_n(alpha, delta):
    sizes = pl.select(n=pl.int_range(1, 160))
    rows = sizes.with_columns(score=pl.int_ranges(1, pl.col("n") + 1)).explode("score")
    actual = rows.sample(fraction=1, shuffle=True, seed=0).group_by("n")
    actual = actual.agg(pl.col("score").cp.quantile(alpha, delta=delta))
    assert dict(actual.rows()) == {
        n: oracle.compute_quantile(range(1, n + 1), alpha, delta) for n in sizes["n"]
    }


@pytest.mark.parametrize(
    ("scores", "expected"),
    [([], math.inf), ([None, None], math.inf), ([None, 3.0, 1.0, None, 2.0], 2.0)],
)
def test_quantile_skips_nulls(scores, expected):
    rows = pl.DataFrame({"score": pl.Series(scores, dtype=pl.Float64)})
    assert rows.select(pl.col("score").cp.quantile(0.5)).item() == expected


def test_covers_handles_nulls_and_label_dtypes():
    rows = pl.DataFrame({"set": [[1], [2, None], [], None, [None]], "label": [1, 1, 1, 1, None]})
    for labels in (pl.col("label"), pl.col("label").cast(pl.String), pl.col("label") * 1.0):
        actual = rows.select(pl.col("set").cp.covers(labels)).to_series()
        assert actual.to_list() == [True, False, False, False, None]


@pytest.mark.parametrize(
    ("rows", "options", "expected"),
    [
        (
            ROWS.with_columns(a=math.nan),
            {},
            ExpectedError("invalid_probability", location="Column 'a'", value="NaN"),
        ),
        (
            ROWS.with_columns(label=pl.lit("z")),
            {},
            ExpectedError("unknown_label", unknown_labels=["z"]),
        ),
        (ROWS, {"method": "aps"}, ExpectedError("expression_needs_draws", method="aps")),
        (
            ROWS,
            {"method": "raps", "u": "u"},
            ExpectedError("expression_cannot_tune", method="raps"),
        ),
    ],
)
def test_score_expression_validates_input(rows, options, expected):
    with expected.assert_raised():
        rows.group_by("region").agg(pl.col(ABC).cp.score("label", **options).cp.quantile(0.1))
