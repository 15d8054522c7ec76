"""The monitor's report as a file that successive and concurrent runs extend."""

import os
from collections.abc import Callable
from pathlib import Path

import polars as pl
from filelock import FileLock

from cp_frames._io.atomic import replace_atomically, validate_output_path
from cp_frames._io.locations import resolve_input
from cp_frames._io.scanning import scan_location


def update_stored_report(
    path: str | os.PathLike[str], run_monitor: Callable[[pl.DataFrame | None], pl.DataFrame]
) -> pl.DataFrame:
    """Replace the Parquet file `path` with the result of `run_monitor` on its content, if any.

    Without the lock, the later of two concurrent runs would discard the other's periods.
    """
    target = Path(path).resolve()
    validate_output_path(os.fspath(path), target, allow_read_only=True)
    with FileLock(target.with_name(f".{target.name}.lock")):
        previous = scan_location(resolve_input(path)).frame.collect() if target.exists() else None
        report = run_monitor(previous)
        with replace_atomically(path) as temporary_path:
            report.write_parquet(temporary_path)
    return report
