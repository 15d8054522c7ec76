"""Scan CSV files with DuckDB. Every field is text, and a malformed line is an error."""

import re
import unicodedata
from collections import Counter
from collections.abc import Collection
from typing import TYPE_CHECKING, NamedTuple

import polars as pl

from cp_frames._io.duckdb_scans import Batches, connect, iter_batches, quote_literal, scan_batches
from cp_frames._io.text_files import TextFile
from cp_frames.errors import InputError, emit_warning

if TYPE_CHECKING:
    from duckdb import DuckDBPyConnection

_MAX_HEADER_LINE = 20
_DIALECT = """header = false, quote = '"', escape = '"', comment = ''"""
_LENIENT = "ignore_errors = true, strict_mode = false"

# DuckDB's exceptions have no structured fields, so their messages are parsed.
_LINE_END_ERROR = re.compile(
    r"reached an invalid state|unterminated quote|Original Line:\s*\nExpected Number"
)
_MALFORMED_LINE = re.compile(r"CSV Error on Line: (\d+)\nOriginal Line:\s*(.*)")
_FIELD_COUNTS = re.compile(r"Expected Number of Columns: (\d+) Found: (\d+)")


class _Line(NamedTuple):
    """`arguments` make `read_csv` start at this line, with text columns c0, c1 and so on."""

    number: int
    delimiter: str
    arguments: str
    fields: list[str]

    @property
    def value_count(self) -> int:
        return sum(bool(field.strip()) for field in self.fields)


def scan_csv(file: TextFile, expected: Collection[str]) -> tuple[pl.LazyFrame, str]:
    """Scan the rows below the line that names the `expected` columns. Returns the delimiter too."""
    import duckdb

    try:
        header = _find_header(file, expected)
    except duckdb.Error as error:
        raise _translate_error(file, str(error)) from error
    names = _get_column_names(file.address, header, set(expected))
    columns = {name: f"c{index}" for index, name in enumerate(names)}
    # With one column, an empty line is a null. Otherwise c0 decides nearly every row, cheaply.
    trimmed = f"trim(concat({', '.join(columns.values())}), ' ' || chr(9))"
    has_values = f"CASE WHEN c0 >= '!' THEN true ELSE {trimmed} <> '' END" if names[1:] else "true"
    # The parallel reader may start inside a multiline field and reject a valid file. The
    # sequential reader silently drops all rows after an unterminated quote.
    is_parallel = not file.has_valid_multiline_fields(header.delimiter)

    def read_batches(selected: list[str], skip_count: int = 1) -> Batches:
        """Yield the rows after the first `skip_count`, which include the header."""
        was_normalized, row_count = file.is_normalized, 0
        query = (
            f"SELECT {', '.join(columns[name] for name in selected)} FROM read_csv("
            f"{quote_literal(file.glob_pattern)}, {header.arguments}, parallel = {is_parallel}) "
            f"WHERE {has_values}"
        )
        try:
            with connect() as connection:
                # More threads buffer kilobytes per malformed line before reporting the first.
                connection.execute("SET threads = 1")
                for batch in iter_batches(connection, query):
                    batch.columns = selected
                    yield batch.slice(max(0, skip_count - row_count))
                    row_count += batch.height
        except (duckdb.Error, OSError) as error:  # Arrow raises a mid-stream error as OSError.
            if was_normalized or not _LINE_END_ERROR.search(str(error)):
                raise _translate_error(file, str(error)) from error
            file.normalize_line_ends()
            yield from read_batches(selected, max(skip_count, row_count))

    if (line_number := header.number) > 1:
        emit_warning(
            "csv_lines_skipped",
            t"{file.address!r} has its header on line {line_number}. "
            t"The lines above it were skipped.",
        )
    return scan_batches(dict.fromkeys(names, pl.String()), read_batches), header.delimiter


def _find_header(file: TextFile, expected: Collection[str]) -> _Line:
    """Of the lines with more values than all earlier ones, find the best match of `expected`."""
    names = {_normalize_name(name).lower() for name in expected}

    def score_line(line: _Line) -> tuple[int, bool]:
        matches = names & {_normalize_name(field).lower() for field in line.fields}
        return len(matches), line.value_count > 1

    with connect() as connection:
        best = longest = _read_line(connection, file, 0)
        for index in range(1, _MAX_HEADER_LINE):
            if score_line(best) >= (min(len(names), 2), True):
                break
            line = _read_line(connection, file, index)
            if line.value_count > longest.value_count:
                longest, best = line, max(best, line, key=score_line)
    return best


def _read_line(connection: DuckDBPyConnection, file: TextFile, index: int) -> _Line:
    """Read line `index`, with the delimiter that DuckDB detects from that line on."""
    path, dialect = quote_literal(file.glob_pattern), f"skip = {index}, {_DIALECT}"
    ((delimiter, column_count),) = connection.execute(
        f"SELECT Delimiter, len(Columns) FROM sniff_csv({path}, {dialect}, all_varchar = true, "
        f"sample_size = 2, {_LENIENT})"
    ).fetchall()
    columns = {f"c{column}": "VARCHAR" for column in range(column_count)}
    arguments = (
        f"{dialect}, auto_detect = false, delim = {quote_literal(delimiter)}, columns = {columns}, "
        "allow_quoted_nulls = false, hive_partitioning = false"
    )
    row = connection.execute(f"FROM read_csv({path}, {arguments}, {_LENIENT}) LIMIT 1").fetchone()
    return _Line(index + 1, delimiter, arguments, [field or "" for field in row or [""]])


def _get_column_names(address: str, header: _Line, expected: set[str]) -> list[str]:
    names = [
        field if field in expected else _normalize_name(field) or f"column{index}"
        for index, field in enumerate(header.fields)
    ]
    if len(names) == 1 and (column := names[0]) not in expected and set(column) & set(",;\t"):
        raise InputError(
            "csv_header_not_split",
            t"{address!r} parses as the single column {column[:80]!r}. Look for an unterminated "
            t"quote, and double each quote inside a quoted field.",
        )
    if columns := [name for name, count in Counter(names).items() if count > 1]:
        raise InputError(
            "csv_duplicate_column", t"{address!r} has two columns named {columns:list}. Rename one."
        )
    return names


def _normalize_name(name: str) -> str:
    return unicodedata.normalize("NFC", name.strip())


def _translate_error(file: TextFile, message: str) -> InputError:
    if "Invalid unicode" in message:
        return file.build_encoding_error()
    match, counts = _MALFORMED_LINE.search(message), _FIELD_COUNTS.search(message)
    if match is None or not (counts or "unterminated quote" in message):
        cause = message.splitlines()[0]
        return InputError("invalid_csv", t"{file.address!r} cannot be read as CSV. {cause}")
    if counts is None:
        cause = "an unterminated quote. Double each quote inside a quoted field."
    elif int(counts[2]) < int(counts[1]):
        cause = "fewer fields than the header. Complete it, or remove it."
    else:
        cause = "more fields than the header. Quote fields that contain the separator."
    line_number, line = int(match[1]), match[2][:80]
    return InputError(
        "malformed_csv_line", t"Line {line_number:,} of {file.address!r}, {line!r}, has {cause}"
    )
