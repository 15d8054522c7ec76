"""Parse and validate table addresses."""

import glob
import os
import re
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

from cp_frames.errors import InputError

type TableFormat = Literal["parquet", "csv", "jsonl", "json", "arrow", "xlsx", "duckdb", "html"]

_FORMATS: dict[str, TableFormat] = {
    **dict.fromkeys((".parquet", ".pq"), "parquet"),
    **dict.fromkeys((".csv", ".tsv", ".txt", ".csv.gz", ".tsv.gz"), "csv"),
    **dict.fromkeys((".jsonl", ".ndjson", ".jsonl.gz"), "jsonl"),
    **dict.fromkeys((".arrow", ".ipc", ".feather"), "arrow"),
    ".json": "json",
    ".xlsx": "xlsx",
    **dict.fromkeys((".duckdb", ".ddb", ".db"), "duckdb"),
}
_TABLE_ADDRESS = re.compile(r"(.+?\.(?:duckdb|ddb|db)):(.+)", re.IGNORECASE | re.DOTALL)


@dataclass(frozen=True)
class Location:
    address: str
    path: Path
    format: TableFormat
    table: str = ""
    # The files that `address` matches, if it is a glob pattern.
    matches: tuple[Location, ...] = ()

    def __str__(self) -> str:
        return repr(self.address)

    @property
    def is_text(self) -> bool:
        return self.format in ("csv", "jsonl")

    @property
    def is_compressed(self) -> bool:
        return self.path.suffix.lower() == ".gz"


def parse_location(source: str | os.PathLike[str]) -> Location:
    """Parse a file path, a directory of Parquet files, or `database.duckdb:table`."""
    address = os.fspath(source)
    if match := _TABLE_ADDRESS.fullmatch(address):
        return Location(address, Path(match[1]).absolute(), "duckdb", match[2])
    path = Path(address).absolute()
    if address and path.is_dir():
        return Location(address, path, "parquet")
    table_format = next(
        (name for suffix, name in _FORMATS.items() if path.name.lower().endswith(suffix)), None
    )
    if table_format == "duckdb":
        raise InputError(
            "database_table_required",
            t"{address!r} is a database. Name a table in it: {address + ':rows'!r}.",
        )
    if table_format is None:
        raise InputError(
            "unknown_file_format",
            t"{address!r} has no known format. Use a file that ends in .parquet, .csv, .tsv, "
            t".jsonl, .json, .arrow or .xlsx, or a table such as 'data.duckdb:rows'.",
        )
    return Location(address, path, table_format)


def resolve_input(source: str | os.PathLike[str]) -> Location:
    location = parse_location(source)
    if not location.path.exists():
        # An existing file is never a pattern, whatever characters its name has.
        paths = sorted(glob.glob(location.address, recursive=True))
        if paths and location.format != "duckdb":
            return replace(location, matches=tuple(map(resolve_input, paths)))
        raise InputError("input_not_found", t"{location.address!r} does not exist. Check the path.")
    if location.path.is_file() and not location.path.stat().st_size:
        raise InputError(
            "empty_input_file", t"{location.address!r} is empty. Check the step that wrote it."
        )
    if not (location.path.is_file() or (location.path.is_dir() and location.format == "parquet")):
        raise InputError(
            "input_not_regular_file",
            t"{location.address!r} is not a regular file, and inputs are read more than once. "
            t"Save it to a file first.",
        )
    return location
