"""Memory on files, and growth with rows, groups and classes. Each job has its own process."""

import tempfile
from pathlib import Path

import polars as pl
import pyarrow.parquet as pq

import cp_frames as cp
from benchmarks.libraries import run_polars
from benchmarks.timing import (
    describe_process,
    format_ratio,
    measure_milliseconds,
    print_header,
    print_row,
)
from benchmarks.workloads import make_group_codes, make_softmax_rows

_BATCH_ROWS = 1_000_000
_PRELUDE = "import polars as pl, cp_frames as cp; rows = pl.scan_parquet('rows.parquet'); "
_CALIBRATE = (
    "rows.cp.calibrate('y', 'p', classes=range({classes}), {options})"
    ".collect().write_parquet('cal.parquet')"
)
_SETS = "rows.cp.sets(pl.read_parquet('cal.parquet')).sink_parquet('out.parquet')"
_COMMAND = [
    "-m",
    "cp_frames",
    "sets",
    "rows.parquet",
    "--calibration",
    "cal.parquet",
    "--out",
    "out.parquet",
]


def _write_rows(path, rows, classes, groups):
    batch_size = min(rows, _BATCH_ROWS * 7 // classes)
    writer = None
    for seed in range(rows // batch_size):
        frame = make_softmax_rows(batch_size, classes, seed=seed).array
        table = frame.with_columns(
            g=(pl.int_range(batch_size) + seed * batch_size) % groups
        ).to_arrow()
        writer = writer or pq.ParquetWriter(path, table.schema, use_dictionary=False)
        writer.write_table(table, row_group_size=250_000)
    writer.close()


def make_python_arguments(job):
    return ["-c", _PRELUDE + job]


def benchmark_memory():
    """From Parquet to Parquet, at 5 and 50 million rows."""
    jobs = {
        "`calibrate`, LAC": make_python_arguments(_CALIBRATE.format(classes=7, options="")),
        "`calibrate`, tuned RAPS": make_python_arguments(
            _CALIBRATE.format(classes=7, options="method='raps'")
        ),
        "`calibrate`, LAC in 1,000 groups": make_python_arguments(
            _CALIBRATE.format(classes=7, options="by='g'")
        ),
        "`calibrate`, APS": make_python_arguments(
            _CALIBRATE.format(classes=7, options="method='aps'")
        ),
        "`sets`, APS, scan to sink": make_python_arguments(_SETS),
        "`cp-frames sets`, APS": _COMMAND,
    }
    results = {name: [] for name in jobs}
    for rows in (5_000_000, 50_000_000):
        with tempfile.TemporaryDirectory() as directory:
            _write_rows(Path(directory) / "rows.parquet", rows, 7, 1_000)
            for name, arguments in jobs.items():
                results[name].append(describe_process(directory, arguments))
    print_header("Parquet files (time, peak memory)", "job", "5,000,000 × 7", "50,000,000 × 7")
    for name, fields in results.items():
        print_row(name, *fields)


def benchmark_limits():
    """Sizes far above the usual ones."""
    print_header("Large cases, from Parquet (time, peak memory)", "input", "`calibrate`", "`sets`")
    for name, rows, classes, groups, options in [
        ("20,000,000 × 7 in 1,000,000 groups, LAC", 20_000_000, 7, 1_000_000, "by='g'"),
        ("210,000 × 1,000, APS", 210_000, 1_000, 1, "method='aps'"),
        ("7,000 × 20,000, APS", 7_000, 20_000, 1, "method='aps'"),
    ]:
        with tempfile.TemporaryDirectory() as directory:
            _write_rows(Path(directory) / "rows.parquet", rows, classes, groups)
            jobs = (_CALIBRATE.format(classes=classes, options=options), _SETS)
            print_row(
                name, *(describe_process(directory, make_python_arguments(job)) for job in jobs)
            )


def benchmark_growth():
    """Ten times the rows, or ten times the groups."""
    print_header("Growth (ms)", "work", "base", "10× the rows", "", "10× the groups", "")
    inputs = []
    for size, groups in [(1_000_000, 1_000), (10_000_000, 1_000), (1_000_000, 10_000)]:
        rows = make_softmax_rows(size, 7)
        frame = rows.array.with_columns(g=make_group_codes(size, groups))
        calibration = cp.calibrate(frame, **rows.as_array, by="g")
        # `check` rejects the calibration rows themselves.
        new_rows = make_softmax_rows(size, 7, seed=1).array.with_columns(frame["g"])
        inputs.append((frame, rows.as_array, calibration, cp.sets(new_rows, calibration)))
    for name, work in {
        "LAC, calibrate + sets": lambda frame, options, *_: run_polars(frame, **options, by="g"),
        "APS, calibrate + sets": lambda frame, options, *_: run_polars(
            frame, **options, by="g", method="aps"
        ),
        "`check`": lambda _, __, calibration, scored: cp.check(scored, calibration),
    }.items():
        base, rows, groups = (
            measure_milliseconds(lambda w=work, arguments=arguments: w(*arguments))
            for arguments in inputs
        )
        print_row(name, base, rows, format_ratio(rows / base), groups, format_ratio(groups / base))
