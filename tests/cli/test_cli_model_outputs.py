"""Model outputs as other tools save them, from calibrate to check."""

import polars as pl
import pytest
from cli_support import ROWS, run_cli, working_directory  # noqa: F401
from samples import ABC, make_synthetic_rows

import cp_frames as cp

PAIRS = pl.concat_list(pl.struct(label=pl.lit(name), score=name) for name in reversed(ABC))
VECTOR = pl.struct(
    type=pl.lit(1, pl.Int8),
    size=pl.lit(None, pl.Int32),
    indices=pl.lit(None, pl.List(pl.Int32)),
    values=pl.concat_list(ABC),
)


@pytest.mark.parametrize(
    ("suffix", "columns", "options"),
    [
        ("csv", pl.col(ABC).log(), "--probs a,b,c --transform softmax"),
        ("parquet", pl.col(ABC) * 4, "--probs a,b,c --transform normalize"),
        ("ndjson", PAIRS.alias("p"), "--probs p"),
        ("parquet", VECTOR.alias("p"), "--probs p --classes a,b,c"),
    ],
    ids=["log-probabilities", "raw scores", "label-and-score lists", "Spark vector"],
)
def test_saved_outputs_give_the_sets_of_plain_probabilities(suffix, columns, options):
    new_rows = make_synthetic_rows(300, seed=2)
    for name, rows in {"holdout": ROWS, "new": new_rows}.items():
        getattr(rows.select("label", columns), f"write_{suffix}")(f"{name}.{suffix}")
    run_cli(f"calibrate holdout.{suffix} --label label {options} --out made.parquet")
    run_cli(f"sets new.{suffix} --calibration made.parquet --out sets.parquet")
    expected = cp.sets(new_rows, cp.calibrate(ROWS, "label", ABC))["prediction_set"]
    assert pl.read_parquet("sets.parquet")["prediction_set"].equals(expected)
    run_cli(f"sets new.{suffix} --calibration made.parquet --out sets.csv")
    run_cli("check sets.csv --calibration made.parquet")
