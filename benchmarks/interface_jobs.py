"""Runs each step through one interface, on the files that benchmarks/interfaces.py wrote.

It imports only that interface, so that the start-up time and the peak memory are its own.
"""

import json
import os
import sys
import time

CLASSES = ["a", "b", "c", "d", "e"]
_SETS = {"label": "label", "probs": CLASSES, "by": "region"}
# Each step's function, input file, calibration file and options.
STEPS = {
    "`calibrate`": ("calibrate", "holdout", None, _SETS),
    "`sets`": ("sets", "new", "sets", {}),
    "`check`, sets": ("check", "scored", "sets", {}),
    "`calibrate_intervals`": (
        *("calibrate_intervals", "holdout", None),
        {"label": "y", "prediction": "guess", "by": "region"},
    ),
    "`predict_intervals`": ("predict_intervals", "new", "intervals", {}),
    "`check`, intervals": ("check", "scored", "intervals", {}),
    "`calibrate_risk`": ("calibrate_risk", "holdout", None, _SETS | {"alpha": 0.2}),
    "`predict_decisions`": ("predict_decisions", "new", "decisions", {}),
    "`check`, decisions": ("check", "scored", "decisions", {}),
    "a rolling history": (
        *("calibrate", "holdout", None),
        _SETS | {"time": "day", "window": 7, "learning_rate": 0},
    ),
    "`monitor_coverage`": ("monitor_coverage", "scored", "sets", {"time": "day"}),
    "`detect_drift`": ("detect_drift", "new", "sets", {"time": "day"}),
}
GATE_FUNCTIONS = ("check", "monitor_coverage")
_PREDICT_FUNCTIONS = ("sets", "predict_intervals", "predict_decisions")


def get_sql_options(function, task, options):
    """With the columns that a macro cannot take from the calibration."""
    repeated = {"prediction": "guess"} if task == "intervals" else {"probs": CLASSES}
    if function in GATE_FUNCTIONS:
        repeated = {
            "sets": {"label": "label"},
            "intervals": {"label": "y", "lower": "interval_lower", "upper": "interval_upper"},
            "decisions": {"label": "label", "decision": "decision"},
        }[task]
    arguments = (
        (repeated if task and function != "detect_drift" else {})
        | options
        | {"group_by": ["region"]}
    )
    return {name: value for name, value in arguments.items() if name != "by"}


def start_polars():
    import polars as pl

    import cp_frames as cp

    def run_step(function, source, task, options):
        tables = [pl.read_parquet(f"{task}.parquet")] if task else []
        plan = getattr(cp, function)(pl.scan_parquet(f"{source}.parquet"), *tables, **options)
        return plan.sink_parquet("out.parquet")

    return run_step


def start_sql():
    import duckdb

    connection = duckdb.connect("macros.db", read_only=True)

    def run_step(function, source, task, options):
        arguments = [f"'{name}.parquet'" for name in (source, task) if name]
        pairs = get_sql_options(function, task, options).items()
        arguments += [f'"{name}" := {value!r}' for name, value in pairs]
        connection.execute(f"COPY (FROM cp_{function}({', '.join(arguments)})) TO 'out.parquet'")

    return run_step


def start_spark():
    import polars as pl
    from pyspark.sql import SparkSession

    from cp_frames.integrations import spark as cps

    os.environ.update(SPARK_LOCAL_IP="127.0.0.1", PYSPARK_PYTHON=sys.executable)
    settings = {"spark.ui.enabled": False, "spark.ui.showConsoleProgress": False}
    settings["spark.sql.shuffle.partitions"] = 2
    spark = SparkSession.builder.master("local[2]").config(map=settings).getOrCreate()

    def run_step(function, source, task, options):
        tables = [pl.read_parquet(f"{task}.parquet")] if task else []
        result = getattr(cps, function)(spark.read.parquet(f"{source}.parquet"), *tables, **options)
        if function in _PREDICT_FUNCTIONS:
            result.write.parquet("spark_out", mode="overwrite")

    return run_step


def create_gate_step(validate_frame):
    import polars as pl

    def run_step(function, source, task, options):
        rows, calibration = pl.scan_parquet(f"{source}.parquet"), pl.read_parquet(f"{task}.parquet")
        if not validate_frame(rows, calibration, monitor=function != "check", **options):
            raise SystemExit(f"{function} failed on {task}.")

    return run_step


def start_great_expectations():
    from cp_frames.integrations.great_expectations import validate

    return create_gate_step(lambda *tables, **options: validate(*tables, **options).success)


def start_pandera():
    from pandera.polars import DataFrameSchema

    from cp_frames.integrations.pandera import coverage_check

    def validate_frame(rows, calibration, **options):
        schema = DataFrameSchema(checks=[coverage_check(calibration, **options)])
        return schema.validate(rows) is not None

    return create_gate_step(validate_frame)


def start_dagster():
    from cp_frames.integrations.dagster import check_result

    return create_gate_step(lambda *tables, **options: check_result(*tables, **options).passed)


STARTERS = {
    "Polars": start_polars,
    "SQL": start_sql,
    "Spark": start_spark,
    "Great Expectations": start_great_expectations,
    "pandera": start_pandera,
    "Dagster": start_dagster,
}

if __name__ == "__main__":
    interface, *step_names = sys.argv[1:]
    start = time.perf_counter()
    run_step = STARTERS[interface]()
    seconds = {"start-up": time.perf_counter() - start}
    for step_name in step_names:
        start = time.perf_counter()
        run_step(*STEPS[step_name])
        seconds[step_name] = time.perf_counter() - start
    print(json.dumps(seconds))
