"""Per-class thresholds, the further methods, and the gate through each interface."""

import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

import polars as pl

import cp_frames as cp
from benchmarks.libraries import Database, run_polars
from benchmarks.timing import format_ratio, measure_milliseconds, print_header, print_row
from benchmarks.workloads import METHODS, SHAPES, make_group_codes, make_softmax_rows


def benchmark_per_class():
    """Per-class thresholds against the time for pooled thresholds."""
    print_header(
        "Per class (ms, and time over pooled)", "rows × classes", *METHODS, "SQL: lac", "SQL: aps"
    )
    for shape in SHAPES[1:]:
        rows, fields = make_softmax_rows(*shape), []
        for method in METHODS:
            options = rows.as_array | {"method": method}
            pooled, per_class_time = (
                measure_milliseconds(
                    lambda r=rows, o=options, per_class=per_class: run_polars(
                        r.array, **o, per_class=per_class
                    )
                )
                for per_class in (False, True)
            )
            fields.append(f"{per_class_time:.0f} ({format_ratio(per_class_time / pooled)})")
        database = Database(rows.array)
        for method in ("lac", "aps"):
            calls = (
                partial(
                    database.calibrate_and_sets, shape[1], method, f", per_class := {per_class}"
                )
                for per_class in (False, True)
            )
            pooled, per_class_time = map(measure_milliseconds, calls)
            fields.append(f"{per_class_time:,.0f} ({format_ratio(per_class_time / pooled)})")
        print_row(rows.shape, *fields)


def benchmark_methods():
    """What MAPIE does not offer for classification."""
    shapes = [make_softmax_rows(*shape) for shape in SHAPES[:2]]
    columns = [f"{engine}, {rows.shape}" for engine in ("Polars", "SQL") for rows in shapes]
    print_header("Further methods, calibrate + sets (ms)", "option", *columns)
    frames = [rows.array.with_columns(w=0.5 + rows.p[:, 0]) for rows in shapes]
    databases = [Database(frame) for frame in frames]
    for option, value in [
        ("method", "lac"),
        ("method", "saps"),
        ("method", "margin"),
        ("delta", 0.05),
        ("weight", "w"),
        ("per_class", "clustered"),
    ]:
        in_polars, in_sql = [], []
        for rows, frame, database in zip(shapes, frames, databases, strict=True):
            options = rows.as_array | {option: value}
            in_polars.append(measure_milliseconds(lambda f=frame, o=options: run_polars(f, **o)))
            in_sql.append(_measure_sql(database, len(rows.names), option, value))
        print_row(f"`{option}={value!r}`", *in_polars, *in_sql)
    print_row(
        "`calibration_scores` + `p_values`",
        *map(_measure_p_values, shapes),
        *map(_measure_sql_p_values, shapes, databases, strict=True),
    )
    compared = (
        measure_milliseconds(lambda r=rows: cp.compare(r.array, **r.as_array)) for rows in shapes
    )
    print_row("`compare`", *compared, "", "")
    quantile = (1 - pl.col("w")).cp.quantile(0.1)
    alone = {
        "`calibrate` alone": lambda rows, frame: cp.calibrate(frame, **rows.as_array),
        "`.cp.quantile` alone": lambda _, frame: frame.select(quantile),
    }
    for name, call in alone.items():
        calls = (partial(call, *arguments) for arguments in zip(shapes, frames, strict=True))
        print_row(name, *map(measure_milliseconds, calls), "", "")
    print_header("`sets` with `output='mask'` on 1,000 rows (ms)", "classes", "Polars", "SQL")
    for class_count in (500, 5_000):
        rows = make_softmax_rows(1_000, class_count)
        calibration, database = cp.calibrate(rows.array, **rows.as_array), Database(rows.array)
        database.connection.from_arrow(calibration.to_arrow()).create("cal")
        arguments = f"classes := range({class_count}), output := 'mask'"
        calls = (
            partial(cp.sets, rows.array, calibration, output="mask"),
            partial(database.run, "result", f"FROM cp_sets('holdout', 'cal', 'p', {arguments})"),
        )
        print_row(f"{class_count:,}", *map(measure_milliseconds, calls))


def _measure_sql(database, classes, option, value):
    if option == "per_class":
        return ""
    arguments = (
        {"method": value} if option == "method" else {"calibrate": f", {option} := {value!r}"}
    )
    arguments |= (
        {"calibrate": "", "shared_arguments": arguments["calibrate"]} if option == "weight" else {}
    )
    return measure_milliseconds(lambda: database.calibrate_and_sets(classes, **arguments))


def _measure_p_values(rows):
    frame = rows.array
    return measure_milliseconds(
        lambda: cp.p_values(frame, cp.calibration_scores(frame, **rows.as_array))
    )


def _measure_sql_p_values(rows, database):
    def run_queries():
        classes = f"classes := range({len(rows.names)})"
        database.run("kept", f"FROM cp_calibration_scores('holdout', 'y', 'p', {classes})")
        database.run("result", "SELECT p_values FROM cp_p_values('holdout', 'kept', 'p')")

    return measure_milliseconds(run_queries)


def benchmark_gate():
    """10 million rows in 10,000 groups, against the group-by that any check needs."""
    rows = make_softmax_rows(10_000_000, 7)
    frame = rows.array.with_columns(g=make_group_codes(len(rows.y), 10_000))
    calibration = cp.calibrate(frame, **rows.as_array, by="g")
    scored = cp.sets(frame, calibration).drop("p")
    del rows, frame
    covered = pl.col("prediction_set").list.contains(pl.col("y"))
    baseline = measure_milliseconds(
        lambda: scored.lazy().group_by("g").agg(pl.len(), covered.sum()).collect()
    )
    print_header("The gate on 10,000,000 rows in 10,000 groups", "call", "ms", "over the group-by")
    print_row("Polars: group-by alone", baseline, "")
    with tempfile.TemporaryDirectory() as directory:
        for name, call in _make_gate_calls(scored, calibration, Path(directory)).items():
            elapsed = measure_milliseconds(call)
            print_row(name, elapsed, format_ratio(elapsed / baseline))
    database = Database(scored)
    database.connection.from_arrow(calibration.to_arrow()).create("cal")
    alone = "SELECT g, count(*), count_if(list_contains(prediction_set, y)) FROM holdout GROUP BY g"
    baseline = measure_milliseconds(lambda: database.run("result", alone))
    print_row("SQL: group-by alone", baseline, "")
    for macro in ("cp_coverage", "cp_check"):
        query = f"FROM {macro}('holdout', 'cal', label := 'y', group_by := 'g')"
        elapsed = measure_milliseconds(lambda query=query: database.run("result", query))
        print_row(f"`{macro}`", elapsed, format_ratio(elapsed / baseline))


def _make_gate_calls(scored, calibration, directory):
    import pandera.polars as pandera

    from cp_frames.integrations.great_expectations import validate
    from cp_frames.integrations.pandera import coverage_check

    scored.write_parquet(directory / "scored.parquet")
    calibration.write_parquet(directory / "cal.parquet")
    command = [
        sys.executable,
        "-m",
        "cp_frames",
        "check",
        "scored.parquet",
        "--calibration",
        "cal.parquet",
    ]
    schema = pandera.DataFrameSchema(checks=[coverage_check(calibration)])
    return {
        "`coverage`": lambda: cp.coverage(scored, calibration),
        "`check`": lambda: cp.check(scored, calibration),
        "pandera": lambda: schema.validate(scored),
        "Great Expectations": lambda: validate(scored, calibration),
        "`cp-frames check`, from Parquet": lambda: subprocess.run(
            command, cwd=directory, capture_output=True, check=True
        ),
    }
