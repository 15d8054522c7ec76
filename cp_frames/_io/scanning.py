"""Scan a location in its format. CSV columns are text, and the others keep their stored types."""

from collections.abc import Collection, Sequence
from pathlib import Path
from typing import NamedTuple

import polars as pl

from cp_frames._core.extras import import_extra
from cp_frames._io.csv_files import scan_csv
from cp_frames._io.databases import scan_database
from cp_frames._io.locations import Location
from cp_frames._io.text_files import TextFile
from cp_frames.errors import InputError


class Scan(NamedTuple):
    frame: pl.LazyFrame
    is_semicolon_separated: bool = False


def scan_location(
    location: Location, expected: Collection[str] = (), encoding: str | None = None
) -> Scan:
    """`expected` names columns by which to find the header of a CSV file."""
    if location.format == "csv" and not location.matches:
        frame, delimiter = scan_csv(TextFile(location, encoding), expected)
        return Scan(frame, delimiter == ";")
    if location.format == "jsonl" and not location.matches:
        return Scan(_scan_json_lines(TextFile(location, encoding)))
    if location.format == "duckdb":
        return Scan(scan_database(location))
    try:
        if location.matches:
            scans = [scan_location(match, expected, encoding) for match in location.matches]
            frame = pl.concat((scan.frame for scan in scans), how="diagonal")
            frame.collect_schema()
            return Scan(frame, all(scan.is_semicolon_separated for scan in scans))
        return Scan(_scan_typed_file(location))
    except (pl.exceptions.PolarsError, OSError) as error:
        format_name = location.format.capitalize()
        raise InputError(
            "invalid_file", t"{location.address!r} cannot be read as {format_name}. {error}"
        ) from error


def _scan_typed_file(location: Location) -> pl.LazyFrame:
    if location.format == "json":
        return pl.read_json(location.path, infer_schema_length=None).lazy()
    if location.format == "xlsx":
        return _read_workbook(location).lazy()
    if location.format == "arrow":
        frame = pl.scan_ipc(location.path, glob=False)
    elif location.path.is_dir():
        frame = _scan_partitions(_list_partitions(location))
    else:
        frame = pl.scan_parquet(location.path, glob=False, hive_partitioning=False)
    frame.collect_schema()
    return frame


def _list_partitions(location: Location) -> list[Path]:
    files = [
        file
        for file in sorted(location.path.rglob("*.parquet"))
        if not any(part.startswith((".", "_")) for part in file.relative_to(location.path).parts)
    ]
    if not files:
        raise InputError(
            "no_parquet_files",
            t"The directory {location.address!r} contains no .parquet file. Name a file instead.",
        )
    return files


def _scan_partitions(files: Sequence[Path]) -> pl.LazyFrame:
    """A column that only some files have is null in the others."""
    schema: dict[str, pl.DataType] = {}
    for file in files:
        schema |= {
            name: dtype
            for name, dtype in pl.scan_parquet(file, glob=False).collect_schema().items()
            if name not in schema
        }
    return pl.scan_parquet(
        list(files), glob=False, hive_partitioning=True, schema=schema, missing_columns="insert"
    )


def _read_workbook(location: Location) -> pl.DataFrame:
    excel = import_extra("fastexcel", "excel")
    try:
        sheets = pl.read_excel(
            location.path, sheet_id=0, infer_schema_length=None, raise_if_empty=False
        )
    except excel.FastExcelError as error:
        raise pl.exceptions.ComputeError(str(error).splitlines()[0]) from error
    names = [name for name, rows in sheets.items() if rows.height]
    if len(names) != 1:
        raise InputError(
            "workbook_sheet_count",
            t"{location.address!r} must have rows in exactly one sheet, and has them in "
            t"[{names:list}]. Save the sheet as a file of its own.",
        )
    return sheets[names[0]]


def _scan_json_lines(file: TextFile) -> pl.LazyFrame:
    """Use Polars' reader, which leaves date-like strings as text."""
    try:
        # Inference reads all rows, or a key that first occurs late would be dropped.
        schema = pl.scan_ndjson(file.glob_pattern, infer_schema_length=None).collect_schema()
    except pl.exceptions.PolarsError as error:
        cause = str(error).splitlines()[0]
        raise InputError(
            "invalid_json_lines",
            t"{file.address!r} is not JSON Lines, which has one complete object on each line and "
            t"no enclosing array, comment, trailing comma or NaN. {cause}",
        ) from error
    # The plan references `file`, which keeps its temporary copy from being deleted.
    return pl.scan_ndjson(file.glob_pattern, schema=schema).map_batches(
        lambda rows: (rows, file)[0], streamable=True, projection_pushdown=True, slice_pushdown=True
    )
