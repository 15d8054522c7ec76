"""Each task through each interface, from Parquet files, with start-up time and peak memory."""

import json
import os
import tempfile
from pathlib import Path

import duckdb
import polars as pl

import cp_frames as cp
from benchmarks import interface_jobs
from benchmarks.interface_jobs import CLASSES, GATE_FUNCTIONS, STARTERS, STEPS, get_sql_options
from benchmarks.timing import measure_process, print_header, print_row
from benchmarks.workloads import make_group_codes, make_softmax_rows
from cp_frames.integrations.duckdb import install

_GATE_STEPS = [name for name, (function, *_) in STEPS.items() if function in GATE_FUNCTIONS]
_SUPPORTED_STEPS = {
    "Polars": list(STEPS),
    "SQL": list(STEPS),
    "Spark": [name for name in STEPS if name not in ("a rolling history", "`detect_drift`")],
}
_PEAK = "peak MiB"


def benchmark_interfaces():
    os.environ.update(DO_NOT_TRACK="1", DAGSTER_DISABLE_TELEMETRY="1")
    for row_count in (10_000, 2_000_000):
        with tempfile.TemporaryDirectory() as name:
            directory = Path(name)
            _write_inputs(directory, row_count)
            results = {interface: _measure_job(directory, interface) for interface in STARTERS}
            results |= {"command": _measure_commands(directory), "dbt": _measure_dbt(directory)}
        print_header(f"{row_count:,} rows in 10 groups and 30 days (s)", "step", *results)
        for step in ("start-up", *STEPS, _PEAK):
            digits = 0 if step == _PEAK else 2
            fields = (
                f"{values[step]:,.{digits}f}" if step in values else ""
                for values in results.values()
            )
            print_row(step, *fields)


def _write_inputs(directory, row_count):
    tables = {}
    for seed, name in enumerate(("holdout", "new")):
        rows = make_softmax_rows(row_count, len(CLASSES), seed=seed)
        tables[name] = pl.DataFrame(rows.p, CLASSES).with_columns(
            label=pl.Series(CLASSES).gather(rows.y),
            guess=rows.p[:, 0],
            y=rows.p[:, 0] + rows.p[::-1, 1] - rows.p[::-1, 2],
            region=make_group_codes(row_count, 10),
            day=pl.date(2025, 3, pl.int_range(row_count) * 30 // row_count + 1),
        )
    scored = tables["new"]
    for task, calibrate, predict in (
        ("sets", "calibrate", cp.sets),
        ("intervals", "calibrate_intervals", cp.predict_intervals),
        ("decisions", "calibrate_risk", cp.predict_decisions),
    ):
        tables[task] = getattr(cp, calibrate)(tables["holdout"], **STEPS[f"`{calibrate}`"][3])
        scored = predict(scored, tables[task])
    for name, table in (tables | {"scored": scored}).items():
        table.write_parquet(directory / f"{name}.parquet")
    with duckdb.connect(directory / "macros.db") as connection:
        install(connection)


def _measure_job(directory, interface):
    steps = _SUPPORTED_STEPS.get(interface, _GATE_STEPS)
    # -P keeps this directory's module names from shadowing the libraries'.
    _, peak, lines = measure_process(directory, ["-P", interface_jobs.__file__, interface, *steps])
    # Spark's memory is that of its JVM and workers, which outlive the process.
    return json.loads(lines[-1]) | ({} if interface == "Spark" else {_PEAK: peak})


def _measure_processes(directory, commands):
    """Each step has its own process, so its time includes the start-up."""
    results = {step: measure_process(directory, command) for step, command in commands.items()}
    seconds = {step: result[0] for step, result in results.items()}
    return seconds | {_PEAK: max(result[1] for result in results.values())}


def _measure_commands(directory):
    commands = {"start-up": ["calibration-size"]}
    for step, (function, source, task, options) in STEPS.items():
        options = options | {"out": "out.parquet"}
        options |= {"calibration": f"{task}.parquet"} if task else {}
        commands[step] = [function.replace("_", "-"), f"{source}.parquet"] + [
            f"--{name.replace('_', '-')}={','.join(value) if isinstance(value, list) else value}"
            for name, value in options.items()
        ]
    prefix = ["-m", "cp_frames"]
    return _measure_processes(directory, {step: prefix + rest for step, rest in commands.items()})


def _measure_dbt(directory):
    tests, commands = [], {"start-up": ["run"]}
    for index, step in enumerate(_GATE_STEPS):
        function, _, task, options = STEPS[step]
        arguments = get_sql_options(function, task, options) | {"calibration": f"{task}.parquet"}
        name = "cp_frames.cp_coverage" if function == "check" else "cp_frames.cp_monitor"
        tests.append({name: {"name": f"step_{index}", "arguments": arguments}})
        commands[step] = ["test", "--select", f"step_{index}"]
    output = {"type": "duckdb", "path": "dbt.duckdb"}
    files = {
        "dbt_project.yml": {"name": "timing", "profile": "timing"},
        "profiles.yml": {"timing": {"target": "local", "outputs": {"local": output}}},
        "packages.yml": {"packages": [{"local": str(Path(__file__).parents[1])}]},
        "models/schema.yml": {"version": 2, "models": [{"name": "scored", "data_tests": tests}]},
    }
    (directory / "models").mkdir()
    (directory / "models/scored.sql").write_text("FROM 'scored.parquet'")
    for name, content in files.items():
        (directory / name).write_text(json.dumps(content))
    prefix = ["-c", "from dbt.cli.main import cli; cli()"]
    for command in ("deps", "parse"):
        measure_process(directory, [*prefix, command])
    return _measure_processes(directory, {step: prefix + rest for step, rest in commands.items()})
