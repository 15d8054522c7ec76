"""Calibrating once against recalibrating daily, on a stream that drifts.

The input is a Parquet file with a row for each half hour: `time`, a binary `label`, and a model's
probability `p` of label 1. It was written for a classifier's outputs on the Elec2 electricity
prices (Harries 1999). The rows of one day are dependent, so `day` is the `unit`.
"""

import argparse
import tempfile
from datetime import timedelta
from pathlib import Path

import polars as pl

import cp_frames as cp

WARM_UP = timedelta(days=40)
REPLAYED_DAYS = 7
WINDOW = 30
OPTIONS = {"label": "label", "probs": "p", "alpha": 0.1, "time": "time", "unit": "day"}
DAY = pl.col("day")


def read_rows(path):
    return pl.read_parquet(path).with_columns(
        day=pl.col("time").dt.date(), label_time=pl.col("time") + timedelta(days=7)
    )


def calibrate_policies(rows, start):
    return {
        "calibrate once": cp.calibrate(rows.filter(start > DAY), valid_from=start, **OPTIONS),
        "window=30, learning_rate=0": cp.calibrate(rows, window=WINDOW, learning_rate=0, **OPTIONS),
        "window=30, learning_rate=0.1": cp.calibrate(rows, window=WINDOW, **OPTIONS),
        "the same, labels 7 days late": cp.calibrate(
            rows, window=WINDOW, label_time="label_time", **OPTIONS
        ),
    }


def print_comparison(rows, policies):
    print("| policy | coverage | mean size | worst 30-day block | worst 30 days | days in alarm |")
    print("|---|---|---|---|---|---|")
    for name, history in policies.items():
        report = cp.monitor_coverage(cp.sets(rows, history), history).filter(scope="group")
        covered, row_count = pl.col("covered"), pl.col("n_rows")
        monthly = covered.rolling_sum(30) / row_count.rolling_sum(30)
        coverage, size, worst_block, worst, alarm_count = report.select(
            coverage=covered.sum() / row_count.sum(),
            size=pl.col("mean_size").dot(row_count) / row_count.sum(),
            worst_block=monthly.gather_every(30, offset=29).min(),
            worst=monthly.min(),
            alarm_count=(pl.col("status") == "fail").sum(),
        ).row(0)
        fields = [name, f"{coverage:.1%}", f"{size:.2f}", f"{worst_block:.1%}", f"{worst:.1%}"]
        print(f"| {' | '.join(fields)} | {alarm_count} |")


def run_daily_job(rows, new_rows, directory):
    """Monitor `new_rows`, and add the next day's threshold from the recent ones of `rows`."""
    history_path, report_path = directory / "history.parquet", directory / "report.parquet"
    history = pl.read_parquet(history_path)
    previous = pl.read_parquet(report_path) if report_path.exists() else None
    report = cp.monitor_coverage(cp.sets(new_rows, history), history, previous=previous)
    report.write_parquet(report_path)
    today = new_rows["day"].max()
    recent = rows.filter(DAY.is_between(today - timedelta(days=WINDOW), today))
    history = cp.calibrate(recent, window=WINDOW, previous=history, **OPTIONS)
    history.write_parquet(history_path)
    return report, history


def replay_last_days(rows, start, expected_history, directory):
    days = rows["day"].unique().sort().tail(REPLAYED_DAYS)
    past = rows.filter(days[0] > DAY)
    history = cp.calibrate(past, window=WINDOW, **OPTIONS)
    history.write_parquet(directory / "history.parquet")
    report = cp.monitor_coverage(cp.sets(past.filter(start <= DAY), history), history)
    report.write_parquet(directory / "report.parquet")
    for day in days:
        report, history = run_daily_job(rows, rows.filter(day=day), directory)
        coverage, status = report.filter(scope="group").select("coverage", "status").row(-1)
        threshold = history["threshold"][-1]
        print(f"{day}: coverage {coverage:.1%}, {status}, next threshold {threshold:.3f}")
    print(cp.explain(report))
    print(f"Equal to the history from one call: {history.equals(expected_history)}")


def main(path):
    rows = read_rows(path)
    start = rows["day"].min() + WARM_UP
    policies, monitored = calibrate_policies(rows, start), rows.filter(start <= DAY)
    print_comparison(monitored, policies)

    fixed = policies["calibrate once"]
    print("\nThe monitor on the single calibration")
    print(cp.explain(cp.monitor_coverage(cp.sets(monitored, fixed), fixed)))
    drift = cp.detect_drift(monitored.drop("label"), fixed).filter(status="drift")
    print(f"First drift without labels: {drift['time'].dt.date().min()}")

    print(f"\nThe daily job on the last {REPLAYED_DAYS} days")
    with tempfile.TemporaryDirectory() as directory:
        replay_last_days(rows, start, policies["window=30, learning_rate=0.1"], Path(directory))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("path", type=Path, help="the Parquet file")
    path = parser.parse_args().path
    if not path.is_file():
        parser.error(f"no file at {path}.\n\n{__doc__}")
    main(path)
