"""However a command terminates, its inputs and any existing output are unchanged."""

import json
import os
import pty
import resource
import signal
import subprocess
import sys
import time
from pathlib import Path

import duckdb
import polars as pl
import pytest
from cli_support import (  # noqa: F401
    EXTERNAL_SETS_OPTIONS,
    MODEL_OPTIONS,
    ROWS,
    get_cli_error,
    run_cli,
    working_directory,
)
from samples import make_scored_rows

PROGRAM = [sys.executable, "-m", "cp_frames"]
SETS = "sets rows.parquet --calibration cal.parquet --out"
OUTPUTS = ["sets.parquet", "sets.csv", "sets.jsonl", "sets.duckdb:sets"]


def snapshot_files():
    return {path: path.is_file() and path.read_bytes() for path in Path().rglob("*")}


def build_unbounded_command():
    with duckdb.connect("endless.duckdb") as connection:
        connection.execute(
            "CREATE VIEW rows AS SELECT 'north' AS region, 1.0 AS a, 0.0 AS b, 0.0 AS c "
            "FROM range(1_000_000_000_000)"
        )
    return [*PROGRAM, "sets", "endless.duckdb:rows", "--calibration", "cal.parquet", "--out"]


@pytest.mark.parametrize("input_name", ["rows.parquet", "cal.parquet"])
@pytest.mark.parametrize("link", [None, os.symlink, os.link])
def test_an_input_is_never_overwritten(input_name, link):
    if link is not None:
        link(input_name, "link.parquet")
    before = snapshot_files()
    assert "would change the input" in get_cli_error(
        f"{SETS} {'link.parquet' if link else input_name}"
    )
    assert snapshot_files() == before


@pytest.mark.parametrize(("source", "out"), [("t", "main.T"), ("v", "t"), ("v", "v")])
def test_an_input_table_is_never_overwritten(source, out):
    with duckdb.connect("w.duckdb") as connection:
        connection.execute("CREATE TABLE t AS FROM 'rows.parquet'; CREATE VIEW v AS FROM t")
    error = get_cli_error(f"calibrate w.duckdb:{source} {MODEL_OPTIONS} --out ./w.duckdb:{out}")
    assert "would change the input" in error


def test_a_file_behind_a_view_is_never_overwritten():
    with duckdb.connect("w.duckdb") as connection:
        connection.execute("CREATE VIEW v AS FROM 'rows.parquet'")
    assert "would change" in get_cli_error(
        f"calibrate w.duckdb:v {MODEL_OPTIONS} --out rows.parquet"
    )


def test_an_output_keeps_its_link_and_permissions():
    Path("real.csv").touch(0o600)
    Path("link.csv").symlink_to("real.csv")
    run_cli(f"{SETS} link.csv")
    assert Path("link.csv").is_symlink()
    assert pl.read_csv("real.csv").height == ROWS.height
    assert Path("real.csv").stat().st_mode & 0o777 == 0o600


@pytest.mark.parametrize("out", OUTPUTS)
def test_late_invalid_row_preserves_existing_output(out):
    run_cli(f"{SETS} {out}")
    late = pl.concat([*[ROWS] * 400, ROWS.head(1).with_columns(a=7.0)])
    late.write_parquet("rows.parquet", row_group_size=10_000)
    before = snapshot_files()
    assert "'a' holds 7.0" in get_cli_error(f"{SETS} {out}")
    assert snapshot_files() == before


@pytest.mark.parametrize("out", OUTPUTS)
def test_full_disk_preserves_existing_output(out):
    run_cli(f"{SETS} {out}")
    before = snapshot_files()
    completed = subprocess.run(
        [*PROGRAM, *f"{SETS} {out}".split()],
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (4_096, 4_096)),
        capture_output=True,
        text=True,
    )
    assert (completed.returncode, completed.stderr.count("\n")) == (2, 1)
    assert "too large" in completed.stderr
    assert snapshot_files() == before


@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGTERM])
def test_signal_preserves_existing_output(signal_number):
    run_cli(f"{SETS} sets.parquet")
    command = [*build_unbounded_command(), "sets.parquet", "--json"]
    before = snapshot_files()
    with subprocess.Popen(
        command,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        preexec_fn=lambda: signal.signal(signal_number, signal.SIG_DFL),
    ) as process:
        try:
            while process.poll() is None and not list(Path().glob(".*/sets.parquet")):
                time.sleep(0.02)
            process.send_signal(signal_number)
            out, err = process.communicate(timeout=60)
        finally:
            process.kill()
    assert (process.returncode, err.decode()) == (2, f"Error: Stopped by {signal_number.name}.\n")
    assert "Stopped" in json.loads(out)["error"]
    assert snapshot_files() == before


def test_python_exits_cleanly_after_an_error_in_a_scan():
    Path("bad.csv").write_text("p,q\nn/a,1\n")
    code = "from cp_frames.cli import scan_table; scan_table('bad.csv', probs=['p']).collect()"
    completed = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert completed.returncode == 1
    assert "'p' holds 'n/a'" in completed.stderr.splitlines()[-1]


def test_long_command_shows_progress_on_a_terminal():
    read_descriptor, write_descriptor = pty.openpty()
    with subprocess.Popen(
        [*build_unbounded_command(), "sets.parquet"], stderr=write_descriptor
    ) as process:
        os.close(write_descriptor)
        try:
            output = b""
            while b" rows, " not in output:
                output += os.read(read_descriptor, 1_000)
        finally:
            process.terminate()
    os.close(read_descriptor)
    assert b"Making sets: " in output


def test_the_process_exits_with_the_verdict_but_not_on_a_closed_pipe():
    make_scored_rows({"Zürich": (10, 100)}).write_parquet("scored.parquet")
    command = [
        *PROGRAM,
        "check",
        "scored.parquet",
        "--by",
        "region",
        *EXTERNAL_SETS_OPTIONS.split(),
    ]
    completed = subprocess.run(
        command, capture_output=True, env=os.environ | {"PYTHONIOENCODING": "ascii"}
    )
    assert (completed.returncode, completed.stderr) == (1, b"")
    assert rb"Z\xfcrich" in completed.stdout
    read_descriptor, write_descriptor = os.pipe()
    os.close(read_descriptor)
    assert (
        subprocess.run(command, stdout=write_descriptor, stderr=subprocess.DEVNULL).returncode == 2
    )
    os.close(write_descriptor)
