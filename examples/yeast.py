"""A recall floor for multi-label rows: list at least 90% of each gene's functions, on average.

Pass a Parquet file of held-out rows with the list column `labels` and a probability column for
each class, such as a model's outputs on the Yeast data (Elisseeff and Weston 2001).
"""

import argparse
from pathlib import Path

import polars as pl
import polars.selectors as cs

import cp_frames as cp


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("path", type=Path)
    path = parser.parse_args().path
    if not path.is_file():
        parser.error(f"{path} is not a file")
    rows = pl.read_parquet(path).sample(fraction=1, shuffle=True, seed=0)
    holdout, new_rows = rows[: rows.height // 2], rows[rows.height // 2 :]

    print("| guarantee | threshold | recall | labels in a row | status |")
    print("|---|---|---|---|---|")
    for guarantee, delta in (("with probability 95%", 0.05), ("in the mean", None)):
        calibration = cp.calibrate_risk(
            holdout, "labels", cs.float(), risk="false_negative_rate", alpha=0.1, delta=delta
        )
        decided = cp.predict_decisions(new_rows, calibration)
        risk, status = cp.check(decided, calibration).select("risk", "status").row(0)
        threshold, size = calibration["threshold"].item(), decided["decision"].list.len().mean()
        print(f"| {guarantee} | {threshold:.3f} | {1 - risk:.1%} | {size:.2f} | {status} |")


if __name__ == "__main__":
    main()
