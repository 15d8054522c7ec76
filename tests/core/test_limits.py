"""Sizes within the stated limits work, and larger sizes are rejected."""

import subprocess
import sys

import numpy as np
import polars as pl
import pytest
from engines import POLARS
from expected_errors import ExpectedError, assert_input_error, both_engines
from samples import ABC, NINE, get_sets, make_synthetic_rows

pytestmark = pytest.mark.filterwarnings("ignore:Too few calibration rows")


def make_one_hot_rows(classes, groups=1, rows=9):
    p = np.zeros((groups * rows, classes), np.float32)
    p[:, -1] = 1
    return pl.DataFrame({"p": p, "label": classes - 1, "site": np.arange(len(p)) // rows})


@both_engines
def test_20000_classes_are_supported(engine):
    rows = make_one_hot_rows(20_000)
    calibration = engine.calibrate(rows, "label", "p", classes=range(20_000), method="aps")
    assert get_sets(engine.sets(rows[0], calibration)) == [[19_999]]


def test_million_groups_are_supported():
    rows = pl.select(site=pl.int_range(2_000_000) // 2).with_columns(label=1, p=0.75)
    calibration = POLARS.calibrate(rows, "label", "p", by="site", alpha=0.5)
    assert calibration.height == 1_000_000
    assert get_sets(POLARS.sets(rows[-1], calibration, unseen="error")) == [[1]]


LIMIT_VIOLATIONS = {
    "classes": (
        lambda: make_one_hot_rows(100_001, rows=1),
        {"probs": "p", "classes": range(100_001)},
        ExpectedError("over_limit", "100,001 classes.*100,000", count=100_001, limit=100_000),
    ),
    "alphas": (
        lambda: NINE,
        {"probs": ABC, "alpha": [n / 200 for n in range(1, 102)]},
        ExpectedError("over_limit", "101 alphas", count=101, subject="alphas"),
    ),
    "table rows": (
        lambda: make_one_hot_rows(2_100, groups=500, rows=2),
        {
            "probs": "p",
            "classes": range(2_100),
            "by": "site",
            "per_class": True,
            "alpha": [n / 40 for n in range(1, 21)],
        },
        ExpectedError("over_limit", "21,000,000 table rows", count=21_000_000),
    ),
    "unique groups": (
        lambda: make_synthetic_rows(500),
        {"probs": ABC, "by": "id"},
        ExpectedError("nearly_unique_groups", "'id'.*group of its own", by=["id"]),
    ),
}


@both_engines
@pytest.mark.parametrize("case", LIMIT_VIOLATIONS)
def test_exceeding_a_limit_is_an_error(engine, case, snapshot):
    make_rows, options, expected = LIMIT_VIOLATIONS[case]
    rows = make_rows()
    assert (
        assert_input_error(
            engine, lambda variant: variant.calibrate(rows, "label", **options), expected
        )
        == snapshot
    )


def test_too_many_probability_columns_is_an_error(snapshot):
    rows = pl.from_numpy(np.full((1, 5_001), 1 / 5_001)).with_columns(label=pl.lit("column_0"))
    message = assert_input_error(
        POLARS,
        lambda variant: variant.calibrate(rows, "label", rows.columns[:-1]),
        ExpectedError("over_limit", count=5_001),
    )
    assert message == snapshot


@both_engines
def test_check_rejects_unique_group_column(engine):
    rows = make_synthetic_rows(500)
    calibration = POLARS.calibrate(rows, "label", ABC)
    scored = POLARS.sets(rows, calibration)
    assert_input_error(
        engine,
        lambda variant: variant.check(scored, calibration, by="id"),
        ExpectedError("nearly_unique_groups", "group of its own", by=["id"]),
    )


@pytest.mark.skipif(sys.platform != "linux", reason="reads the peak memory from /proc")
def test_unique_group_column_is_rejected_before_aggregation(tmp_path):
    """Ten million groups would take over a gigabyte."""
    rows = pl.select(id=pl.int_range(10_000_000), eager=False).with_columns(label=1, p=0.5)
    rows.sink_parquet(tmp_path / "rows.parquet", compression="lz4")
    script = """
import pathlib, re, polars as pl, cp_frames as cp
try:
    cp.calibrate(pl.scan_parquet("rows.parquet"), "label", "p", by="id").collect()
except cp.InputError as error:
    print(re.search(r"VmHWM:\\s+(\\d+)", pathlib.Path("/proc/self/status").read_text())[1])
    print(error.code)
"""
    output = subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path, text=True)
    peak_kibibytes, code = output.split()
    assert code == "nearly_unique_groups"
    assert int(peak_kibibytes) < 500_000
