"""Real model output, against figures that were computed apart from this package."""

import json

import polars as pl
import pytest
from engines import POLARS

VARIETIES = ["BARBUNYA", "BOMBAY", "CALI", "DERMASON", "HOROZ", "SEKER", "SIRA"]
SETTINGS = 11


@pytest.mark.filterwarnings("ignore:include_last_label=False")
@pytest.mark.parametrize("line", range(SETTINGS))
def test_beans_counts_match_reference(engine, shared_data, line):
    lines = json.loads((shared_data / "beans_expected.json").read_text())
    assert len(lines) == SETTINGS
    expected = lines[line]
    holdout = pl.read_parquet(shared_data / "beans_calibration.parquet")
    new = pl.read_parquet(shared_data / "beans_test.parquet")

    calibration = engine.calibrate(holdout, "label", VARIETIES, **expected["calibrate"])
    scored = engine.sets(new, calibration, **expected["sets"])
    report = engine.coverage(scored, calibration, by=[], per_class=True)

    assert calibration.equals(
        POLARS.calibrate(holdout, "label", VARIETIES, **expected["calibrate"])
    )
    assert scored["prediction_set"].list.len().sum() == expected["labels"]
    assert report["covered"].sum() == expected["covered"]
    assert dict(report.select("for_class", "covered").rows()) == expected["covered_by_class"]
