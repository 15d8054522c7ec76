"""Missing-value markers in a CSV label column are unlabelled rows, unless a class is named so."""

import json

import polars as pl
import pytest
from cli_support import run_cli
from samples import make_synthetic_rows

import cp_frames as cp

MARKERS = ["NA", "N/A", "NaN", "nan", "null", "NULL", "", " NA "]


def write_scored_csv(directory, classes, markers):
    """Write 2,000 scored rows with a marker in every fourth label. Returns the expected rows."""
    names = [str(name) for name in classes]
    holdout = make_synthetic_rows(1000, classes)
    calibration = cp.calibrate(holdout, "label", names, classes=classes)
    calibration.write_parquet(directory / "cal.parquet")
    scored = cp.sets(make_synthetic_rows(2000, classes, seed=1), calibration)
    labels = [
        markers[index // 4 % len(markers)] if index % 4 == 0 else str(label)
        for index, label in enumerate(scored["label"])
    ]
    sets = [json.dumps(members) for members in scored["prediction_set"].to_list()]
    rows = scored.with_columns(label=pl.Series(labels), prediction_set=pl.Series(sets))
    rows.write_csv(directory / "rows.csv")
    return scored.with_columns(label=pl.when(pl.int_range(pl.len()) % 4 > 0).then("label"))


def get_arguments(directory, with_calibration):
    source = f"--calibration {directory}/cal.parquet" if with_calibration else "--label label"
    return f"{directory}/rows.csv {source} --alpha 0.1 --json"


@pytest.mark.parametrize("with_calibration", [True, False])
@pytest.mark.parametrize("classes", [["a", "b", "c"], [0, 1, 2]])
def test_markers_are_unlabelled_rows(tmp_path, classes, with_calibration):
    rows = write_scored_csv(tmp_path, classes, MARKERS)
    arguments = get_arguments(tmp_path, with_calibration)
    (row,) = run_cli(f"check {arguments}").json["rows"]
    assert (row["n_rows"], row["n_unlabelled"]) == (1500, 500)
    assert row["covered"] == cp.coverage(rows, label="label")["covered"].item()
    by_class = run_cli(f"coverage {arguments} --per-class").json["rows"]
    assert {row["for_class"] for row in by_class} == {*classes, None}


@pytest.mark.parametrize("with_calibration", [True, False])
def test_class_named_like_a_marker_stays_a_label(tmp_path, with_calibration):
    rows = write_scored_csv(tmp_path, ["NA", "EU", "APAC"], ["NULL"])
    (row,) = run_cli(f"check {get_arguments(tmp_path, with_calibration)}").json["rows"]
    assert (row["n_rows"], row["n_unlabelled"]) == (1500, 500)
    assert row["covered"] == cp.coverage(rows, label="label")["covered"].item()


@pytest.mark.parametrize("with_calibration", [True, False])
def test_other_unknown_labels_stay_misses(tmp_path, with_calibration):
    write_scored_csv(tmp_path, ["a", "b", "c"], ["z"])
    (row,) = run_cli(f"check {get_arguments(tmp_path, with_calibration)}", status=1).json["rows"]
    assert (row["n_rows"], row["status"]) == (2000, "fail")


def test_column_of_only_markers_does_not_hold(tmp_path):
    (tmp_path / "rows.csv").write_text("label,prediction_set\n" + 'NA,"[1]"\n' * 100)
    row, _ = run_cli(f"check {get_arguments(tmp_path, False)}", status=1).json["rows"]
    assert (row["n_rows"], row["n_unlabelled"], row["status"]) == (0, 100, "too_few_rows")
