"""One threshold for everyone against one for each sex and race, on the UCI Adult data.

Each calibration is checked by sex and race through Polars, SQL, Great Expectations, pandera and
the command line. Overlapping groups are then compared with their cross product.

The data is by Becker and Kohavi (1996, doi:10.24432/C5XW20), under CC BY 4.0.
Get it from https://archive.ics.uci.edu/dataset/2/adult, and pass the path of adult.data or of a
Parquet copy.
"""

import argparse
import json
import subprocess
import sys
import tempfile
from pathlib import Path

import duckdb
import numpy as np
import pandera.errors
import pandera.polars as pa
import polars as pl
from sklearn.compose import make_column_transformer
from sklearn.ensemble import HistGradientBoostingClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder

import cp_frames as cp
from cp_frames.integrations.duckdb import install
from cp_frames.integrations.great_expectations import validate
from cp_frames.integrations.pandera import coverage_check
from cp_frames.integrations.sklearn import add_probabilities

ALPHA = 0.1
GROUPS = ["sex", "race"]
OVERLAPPING_GROUPS = ["sex", "race", "age_band"]
COLUMNS = [
    *("age", "workclass", "fnlwgt", "education", "education_num", "marital_status", "occupation"),
    *("relationship", "race", "sex", "capital_gain", "capital_loss", "hours_per_week"),
    *("native_country", "label"),
]


def read_adult(path):
    if path.suffix.lower() == ".parquet":
        return pl.read_parquet(path, columns=COLUMNS)
    text = path.read_bytes().strip().replace(b", ", b",")
    return pl.read_csv(text, has_header=False, new_columns=COLUMNS, null_values="?")


def split_and_predict(rows):
    """Train on a random third. Return the other two with the model's probabilities."""
    order = np.random.default_rng(0).permutation(rows.height)
    train, holdout, test = (rows[indices] for indices in np.array_split(order, 3))
    features = train.drop("label", "fnlwgt")  # fnlwgt is a survey weight.
    text_columns = [name for name, dtype in features.schema.items() if dtype == pl.String]
    encoder = OneHotEncoder(handle_unknown="ignore", sparse_output=False)
    model = make_pipeline(
        make_column_transformer((encoder, text_columns), remainder="passthrough"),
        HistGradientBoostingClassifier(random_state=0),
    ).fit(features, train["label"])
    accuracy = model.score(test.select(features.columns), test["label"])
    print(f"Gradient boosting, accuracy {accuracy:.3f}, {test.height:,} rows checked")
    return add_probabilities(holdout, model), add_probabilities(test, model)


def get_failing_groups(report):
    """The failing groups. A row whose scope is "run" describes all rows and has null keys."""
    return {
        tuple(row[name] for name in GROUPS) if row["scope"] == "group" else ("all rows",)
        for row in report
        if row["status"] == "fail"
    }


def check_with_polars(scored, calibration):
    report = cp.check(scored, calibration, by=GROUPS)
    return cp.holds(report), get_failing_groups(report.to_dicts())


def check_with_sql(scored, calibration):
    with duckdb.connect() as connection:
        install(connection)
        connection.register("scored", scored)
        connection.register("calibration", calibration)
        query = "FROM cp_check('scored', 'calibration', label := 'label', group_by := $groups)"
        report = connection.sql(query, params={"groups": GROUPS}).pl()
    return not report["blocks"].any(), get_failing_groups(report.to_dicts())


def check_with_great_expectations(scored, calibration):
    result = validate(scored, calibration, by=GROUPS)
    return result.success, get_failing_groups(result.results[-1].result["details"]["report"])


def check_with_pandera(scored, calibration):
    try:
        pa.DataFrameSchema(checks=coverage_check(calibration, by=GROUPS)).validate(scored.lazy())
    except pandera.errors.SchemaError as error:
        return False, get_failing_groups(error.failure_cases.to_dicts())
    return True, set()


def check_with_command_line(scored, calibration):
    with tempfile.TemporaryDirectory() as directory:
        scored.write_parquet(Path(directory, "scored.parquet"))
        calibration.write_parquet(Path(directory, "calibration.parquet"))
        command = [sys.executable, "-m", "cp_frames", "check", "scored.parquet", "--json"]
        command += ["--calibration", "calibration.parquet", "--by", ",".join(GROUPS)]
        result = subprocess.run(command, cwd=directory, stdout=subprocess.PIPE, check=False)
    if result.returncode not in (0, 1):
        result.check_returncode()
    return result.returncode == 0, get_failing_groups(json.loads(result.stdout)["rows"])


INTERFACES = {
    "Polars": check_with_polars,
    "SQL": check_with_sql,
    "Great Expectations": check_with_great_expectations,
    "pandera": check_with_pandera,
    "command line": check_with_command_line,
}


def print_report(scored, calibration):
    print(f"{'group':<27}{'rows':>6}{'coverage':>10}{'mean size':>11}  status")
    for row in cp.check(scored, calibration, by=GROUPS).filter(scope="group").iter_rows(named=True):
        print(
            f"{row['sex'] + ' ' + row['race']:<27}{row['n_rows']:>6}{row['coverage']:>10.1%}"
            f"{row['mean_size']:>11.3f}  {row['status']}"
        )
    overall = cp.coverage(scored, calibration, by=[]).row(0, named=True)
    print(
        f"{'all':<27}{overall['n_rows']:>6}{overall['coverage']:>10.1%}"
        f"{overall['mean_size']:>11.3f}\n"
    )
    for name, check in INTERFACES.items():
        holds, groups = check(scored, calibration)
        group_names = "; ".join(" ".join(group) for group in sorted(groups))
        print(f"{name + ':':<20}{'holds' if holds else f'fails for {group_names}'}")


def compare_overlapping_groups(holdout, test, probs):
    """Two ways to a guarantee for each sex, each race and each age band."""
    age_band = (pl.col("age") // 10 * 10).clip(20, 70).alias("age_band")
    holdout, test = holdout.with_columns(age_band), test.with_columns(age_band)
    groupings = [[name] for name in OVERLAPPING_GROUPS]
    print(f"\nSex, race and age band, LAC at alpha {ALPHA}\n")
    print(f"{'':<15}{'thresholds':>10}{'infinite':>10}{'coverage':>10}{'mean size':>11}  lowest")
    for title, options in [
        ("cross product", {"by": OVERLAPPING_GROUPS}),
        ("grouping_sets", {"grouping_sets": groupings}),
    ]:
        calibration = cp.calibrate(holdout, "label", probs, prefix="p_", alpha=ALPHA, **options)
        scored = cp.sets(test, calibration)
        overall = cp.coverage(scored, calibration, by=[]).row(0, named=True)
        lowest = min(cp.coverage(scored, calibration, by=by)["coverage"].min() for by in groupings)
        print(
            f"{title:<15}{calibration.height:>10}{calibration['threshold'].is_infinite().sum():>10}"
            f"{overall['coverage']:>10.1%}{overall['mean_size']:>11.3f}{lowest:>8.1%}"
        )


def main(path):
    holdout, test = split_and_predict(read_adult(path))
    probs = pl.selectors.starts_with("p_")
    for title, by in [("Pooled calibration", None), ("Calibration by sex and race", GROUPS)]:
        calibration = cp.calibrate(holdout, "label", probs, prefix="p_", alpha=ALPHA, by=by)
        print(f"\n{title}, LAC at alpha {ALPHA}\n")
        print_report(cp.sets(test, calibration), calibration)
    compare_overlapping_groups(holdout, test, probs)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("path", type=Path, help="the Adult file")
    path = parser.parse_args().path
    if not path.is_file():
        parser.error(f"no Adult file at {path}.\n\n{__doc__}")
    main(path)
