"""Intervals and decisions on the command line."""

import shlex
from pathlib import Path

import polars as pl
import pytest
from cli_support import (  # noqa: F401
    MODEL_OPTIONS,
    assert_parquet_equal,
    get_cli_error,
    run_cli,
    working_directory,
)
from polars.testing import assert_frame_equal
from samples import ABC, make_synthetic_rows
from task_samples import make_priced_rows, make_tagged_rows

import cp_frames as cp
from cp_frames._io.locations import parse_location
from cp_frames._io.writing import write_table

HOLDOUT, NEW_ROWS = make_priced_rows(1000), make_priced_rows(2000, seed=1)


@pytest.mark.parametrize(
    ("arguments", "options"),
    [
        ("--prediction guess --by shop", {"prediction": "guess", "by": "shop"}),
        (
            "--prediction guess --scale spread --alpha 0.1,0.2 --lower-limit 0",
            {"prediction": "guess", "scale": "spread", "alpha": [0.1, 0.2], "lower_limit": 0.0},
        ),
        ("--upper high --side upper --delta 0.1", {"upper": "high", "side": "upper", "delta": 0.1}),
        (
            "--prediction guess --method signed --time day --window 3",
            {"prediction": "guess", "method": "signed", "time": "day", "window": 3},
        ),
    ],
)
def test_intervals_round_trip_through_csv(arguments, options):
    HOLDOUT.write_csv("holdout.csv")
    rows = NEW_ROWS.with_columns(price=pl.when(pl.int_range(2000) % 9 > 0).then("price"))
    rows.write_csv("new.csv", null_value="NA")
    run_cli(f"calibrate-intervals holdout.csv --label price {arguments} --out cal.parquet")
    calibration = cp.calibrate_intervals(HOLDOUT, "price", **options)
    assert_parquet_equal("cal.parquet", calibration)
    run_cli("predict-intervals new.csv --calibration cal.parquet --out scored.csv")
    result = run_cli("check scored.csv --calibration cal.parquet --out report.parquet")
    expected = rows.cp.predict_intervals(calibration).cp.check(calibration)
    assert_frame_equal(pl.read_parquet("report.parquet"), expected)
    assert "mean_width" in result.out


def test_bounds_of_another_tool_and_their_width_are_gated():
    NEW_ROWS.write_csv("new.csv")
    command = "check new.csv --label price --lower low --upper high --alpha 0.15"
    covered_count = NEW_ROWS.filter(pl.col("price").is_between("low", "high")).height
    assert run_cli(f"{command} --json").json["rows"][0]["covered"] == covered_count
    assert "exceed --max-mean-width" in run_cli(f"{command} --max-mean-width 100", status=1).out


@pytest.mark.parametrize(
    ("column", "value", "options", "message"),
    [
        ("low", float("nan"), "", "column 'low' holds nan, but"),
        ("high", None, "", "column 'high' holds null, but"),
        ("shop", "x" * 60, "--unseen error", "x" * 60),
        ("shop", "009", "--unseen error", "pass --unseen all"),
    ],
)
def test_invalid_late_row_gives_an_input_error(column, value, options, message):
    calibration = HOLDOUT.cp.calibrate_intervals("price", lower="low", upper="high", by="shop")
    calibration.write_parquet("cal.parquet")
    NEW_ROWS.with_columns(NEW_ROWS[column].clone().scatter(1999, value)).write_parquet(
        "new.parquet"
    )
    error = get_cli_error(
        f"predict-intervals new.parquet --calibration cal.parquet {options} --out x.csv"
    )
    assert message in error
    assert "enum" not in error
    assert not Path("x.csv").exists()


def test_prediction_rejects_swapped_columns_existing_columns_and_other_tasks():
    NEW_ROWS.with_columns(old_upper=1).write_parquet("new.parquet")
    command = "predict-intervals new.parquet --calibration cal.parquet --out x.csv"
    assert "Apply it with sets" in get_cli_error(command)
    HOLDOUT.cp.calibrate_intervals("price", lower="low", upper="high").write_parquet("cal.parquet")
    assert "swap" in get_cli_error(f"{command} --lower high --upper low").lower()
    assert "already has the column 'old_upper'" in get_cli_error(f"{command} --name old")
    assert "--percent does not apply" in get_cli_error(f"{command} --percent")


def test_compare_recommends_options_of_calibrate_intervals():
    HOLDOUT.write_csv("holdout.csv")
    result = run_cli("compare holdout.csv --label price --prediction guess --scale spread --json")
    recommended = shlex.join(result.json["recommended"])
    assert recommended == "--method normalized --alpha 0.1 --prediction guess --scale spread"
    run_cli(f"calibrate-intervals holdout.csv --label price {recommended}")
    assert "mean_width" in run_cli("compare holdout.csv --label price --prediction guess").out


@pytest.mark.parametrize("classes", [ABC, [1, 2, 3]])
def test_decisions_round_trip_through_csv(classes):
    holdout, rows = (make_synthetic_rows(2000, classes, seed) for seed in (0, 1))
    holdout.write_csv("holdout.csv")
    rows.write_csv("new.csv")
    names = [str(name) for name in classes]
    options = f"--label label --probs {','.join(names)} --alpha 0.2 --by region"
    run_cli(f"calibrate-risk holdout.csv {options} --out cal.parquet")
    calibration = holdout.cp.calibrate_risk("label", names, alpha=0.2, by="region")
    assert_parquet_equal("cal.parquet", calibration)
    run_cli("predict-decisions new.csv --calibration cal.parquet --name route --out scored.csv")
    result = run_cli("check scored.csv --calibration cal.parquet --decision route --out r.parquet")
    expected = rows.cp.predict_decisions(calibration).cp.check(calibration)
    assert_parquet_equal("r.parquet", expected)
    header = result.out.splitlines()[0].split()
    assert {"alpha", "risk", "fraction_decided"} <= set(header)
    assert "coverage" not in header


@pytest.mark.parametrize("classes", [ABC, [1, 2, 3]])
def test_label_lists_round_trip_through_csv(classes):
    holdout, rows = (make_tagged_rows(1000, classes, seed) for seed in (0, 1))
    for name, table in (("holdout.csv", holdout), ("new.csv", rows)):
        write_table(table.lazy(), parse_location(name))
    options = "--label tags --prefix p_ --risk false_negative_rate --delta none"
    run_cli(f"calibrate-risk holdout.csv {options} --out cal.parquet")
    calibration = holdout.cp.calibrate_risk(
        "tags", holdout.columns[:3], prefix="p_", risk="false_negative_rate", delta=None
    )
    assert_parquet_equal("cal.parquet", calibration)
    expected = rows.cp.predict_decisions(calibration)
    for name in ("scored.parquet", "scored.csv"):
        run_cli(f"predict-decisions new.csv --calibration cal.parquet --out {name}")
        run_cli(f"check {name} --calibration cal.parquet --out report.parquet")
        assert_frame_equal(pl.read_parquet("report.parquet"), expected.cp.check(calibration))
    assert_parquet_equal("scored.parquet", expected)


def test_positive_class_is_converted_to_the_label_type():
    rows = make_synthetic_rows(500, [0, 1])
    rows.write_csv("rows.csv")
    command = "calibrate-risk rows.csv --label label --probs 0,1 --risk false_negative_rate"
    run_cli(f"{command} --positive 0 --out cal.parquet")
    expected = rows.cp.calibrate_risk("label", ["0", "1"], risk="false_negative_rate", positive=0)
    assert_parquet_equal("cal.parquet", expected)
    assert "--delta takes a number or none" in get_cli_error(f"{command} --delta low")


def test_run_that_decides_nothing_is_unverified():
    result = run_cli(f"calibrate-risk rows.parquet {MODEL_OPTIONS} --alpha 0.001 --out cal.parquet")
    assert "cp_rows_needed" in result.out
    make_synthetic_rows(500, seed=1).write_csv("new.csv")
    run_cli("predict-decisions new.csv --calibration cal.parquet --out scored.csv")
    assert run_cli("check scored.csv --calibration cal.parquet --json", status=1).json["unverified"]
    rows = run_cli("coverage scored.csv --calibration cal.parquet --json").json["rows"]
    assert rows[0]["fraction_decided"] == 0


def test_grouping_sets_round_trip_through_csv():
    holdout, rows = (
        make_synthetic_rows(900, seed=seed).with_columns(
            age=pl.col("id") % 3, is_new=pl.col("u") > 0.5
        )
        for seed in (0, 1)
    )
    holdout.write_csv("holdout.csv")
    rows.write_csv("new.csv")
    groupings = "--grouping-set region --grouping-set age,is_new"
    run_cli(f"calibrate holdout.csv {MODEL_OPTIONS} {groupings} --out cal.parquet")
    calibration = holdout.cp.calibrate("label", ABC, grouping_sets=[["region"], ["age", "is_new"]])
    assert_parquet_equal("cal.parquet", calibration)
    run_cli("sets new.csv --calibration cal.parquet --out scored.csv")
    run_cli("check scored.csv --calibration cal.parquet --out report.parquet")
    assert_parquet_equal("report.parquet", rows.cp.sets(calibration).cp.check(calibration))
    command = f"calibrate holdout.csv {MODEL_OPTIONS} {groupings}"
    assert "--grouping-set cannot be combined with --by" in get_cli_error(f"{command} --by age")
    assert f"{groupings} --grouping-set region must" in get_cli_error(
        f"{command} --grouping-set region"
    )
