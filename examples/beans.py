"""Every method on the UCI Dry Bean data: coverage and set size, overall and for each variety.

The data is by Koklu and Ozkan (2020, doi:10.1016/j.compag.2020.105507), under CC BY 4.0. Get it
from https://archive.ics.uci.edu/dataset/602/dry+bean+dataset, and pass the path of
Dry_Bean_Dataset.xlsx or of a Parquet copy.
"""

import argparse
import warnings
from pathlib import Path

import numpy as np
import polars as pl
import polars.selectors as cs
from sklearn.model_selection import train_test_split
from sklearn.naive_bayes import GaussianNB

import cp_frames as cp
from cp_frames.integrations.sklearn import add_probabilities

ALPHA = 0.05
APS = {"method": "aps", "u": "u"}
RANDOMIZED = {"include_last_label": "randomized", "u": "u"}
# A name, then the options of calibrate and those of sets.
SETTINGS = [
    ("naive", {"method": "naive"}, {}),
    ("LAC", {}, {}),
    ("APS, last label kept", APS, {}),
    ("APS, last label dropped", APS, {"include_last_label": False}),
    ("APS, randomized", APS, RANDOMIZED),
    ("top-k", {"method": "top_k"}, {}),
    ("RAPS, randomized", {"method": "raps", "u": "u", "penalty": 0.01, "k_reg": 3}, RANDOMIZED),
    ("LAC by size", {"by": "small"}, {}),
    ("LAC per class", {"per_class": True}, {}),
    ("APS per class, randomized", {**APS, "per_class": True}, RANDOMIZED),
    ("CCAPS, randomized", {**APS, "per_class": "max"}, RANDOMIZED),
    ("SAPS, randomized", {"method": "saps", "u": "u"}, RANDOMIZED),
    ("margin", {"method": "margin"}, {}),
]


def read_beans(path):
    return pl.read_excel(path) if path.suffix.lower() == ".xlsx" else pl.read_parquet(path)


def split_rows(rows, row_count, seed):
    selected, rest = train_test_split(
        np.arange(rows.height), train_size=row_count, random_state=seed
    )
    return rows[selected], rows[rest]


def add_model_output(rows, model):
    u = 1 - np.random.RandomState(1).uniform(size=rows.height)
    return add_probabilities(rows, model).with_columns(u=u, small=pl.col("Area") < 70_000)


def evaluate_method(holdout, test, name, calibrate, sets):
    """The overall report row, then one for each variety."""
    probs = cs.starts_with("p_")
    calibration = holdout.cp.calibrate("Class", probs, prefix="p_", alpha=ALPHA, **calibrate)
    scored = test.cp.sets(calibration, **sets)
    reports = [
        scored.cp.coverage(calibration, by=[], per_class=per_class) for per_class in (False, True)
    ]
    return pl.concat(reports).select(
        method=pl.lit(name),
        variety=pl.col("for_class").fill_null("all"),
        coverage=pl.col("coverage").map_elements("{:.2%}".format, pl.String),
        size=pl.col("mean_size").map_elements("{:.3f}".format, pl.String),
    )


def main(path):
    train, rest = split_rows(read_beans(path), 10_000, seed=2)
    validation, rest = split_rows(rest, 1_000, seed=42)
    holdout, test = split_rows(rest, 1_000, seed=42)
    model = GaussianNB().fit(train.drop("Class"), train["Class"])
    accuracy = model.score(validation.drop("Class"), validation["Class"])
    print(f"Gaussian naive Bayes, accuracy {accuracy:.3f}")
    holdout, test = add_model_output(holdout, model), add_model_output(test, model)
    results = pl.concat(evaluate_method(holdout, test, *setting) for setting in SETTINGS)
    with pl.Config(
        tbl_rows=-1,
        tbl_cols=-1,
        tbl_width_chars=200,
        tbl_formatting="ASCII_MARKDOWN",
        tbl_hide_column_data_types=True,
        tbl_hide_dataframe_shape=True,
    ):
        for values, title in [
            ("coverage", f"Coverage at alpha {ALPHA}"),
            ("size", "Mean set size"),
        ]:
            print(f"\n{title}\n{results.pivot('variety', index='method', values=values)}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("path", type=Path, nargs="?", help="the Dry Bean file")
    path = parser.parse_args().path
    if path is None or not path.is_file():
        parser.error(f"no Dry Bean file at {path or 'any given path'}.\n\n{__doc__}")
    # One setting drops the last label on purpose, to show what that costs.
    warnings.filterwarnings("ignore", "include_last_label", cp.CalibrationWarning)
    main(path)
