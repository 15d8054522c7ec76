"""Text files as UTF-8 for DuckDB and Polars, through a temporary copy if necessary."""

import csv
import glob
import gzip
import threading
from collections import deque
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import IO

from cp_frames._io.atomic import create_temporary_directory
from cp_frames._io.locations import Location
from cp_frames.errors import InputError, Option

_SAMPLE_CHARACTERS = 65_536
_CHUNK_BYTES = 1 << 20
_MAX_LINE_BYTES = 2_000_000  # DuckDB's maximum.
_ORDINARY_BYTES = bytes(set(range(256)) - set(b'"\r\n'))


class TextFile:
    """A text file. Its temporary copies exist as long as this object."""

    def __init__(self, location: Location, encoding: str | None) -> None:
        self.location, self._path, self._file_encoding = (
            location,
            location.path,
            encoding or "utf-8",
        )
        self.address, self.is_normalized = location.address, False
        self._directories: list[object] = []
        self._lock = threading.Lock()
        try:
            with self._open_text() as text:
                if encoding is None:
                    text.read(_SAMPLE_CHARACTERS)
                else:
                    self._write_copy(text)
        except LookupError as error:
            raise InputError(
                "unknown_encoding", t"{encoding!r} is not a known encoding. Try cp1252 or utf-16."
            ) from error
        except UnicodeError as error:
            raise self.build_encoding_error() from error

    @property
    def glob_pattern(self) -> str:
        """The path, escaped for readers that expand glob patterns."""
        return glob.escape(str(self._path))

    def build_encoding_error(self) -> InputError:
        return InputError(
            "wrong_encoding",
            t"{self.address!r} is not in {self._file_encoding}. "
            t"Pass {Option('encoding', 'cp1252')} for Windows in western Europe and the Americas, "
            t"or {Option('encoding', 'utf-16')} for Unicode text.",
        )

    def has_valid_multiline_fields(self, delimiter: str) -> bool:
        """Whether a quoted field contains a line break, and every quote is terminated."""
        with (gzip.open if self._path.suffix.lower() == ".gz" else open)(self._path, "rb") as raw:
            chunks = iter(lambda: raw.read(_CHUNK_BYTES) + raw.readline(_CHUNK_BYTES), b"")
            if not any(map(_has_odd_quotes, chunks)):
                return False
        csv.field_size_limit(max(csv.field_size_limit(), _MAX_LINE_BYTES))
        try:
            with self._open_text() as text:
                deque(csv.reader(text, delimiter=delimiter, skipinitialspace=True, strict=True), 0)
        except csv.Error, UnicodeError:
            return False
        return True

    def normalize_line_ends(self) -> None:
        """Switch to a copy with uniform line ends and no whitespace-only lines.

        DuckDB accepts those only in modes that also accept malformed rows.
        """
        with self._lock:
            if not self.is_normalized:
                try:
                    with self._open_text() as text:
                        self._write_copy(_normalize_lines(text))
                except UnicodeError as error:
                    raise self.build_encoding_error() from error
                self.is_normalized = True

    def _open_text(self) -> IO[str]:
        if self.location.is_compressed:
            return gzip.open(self.location.path, "rt", encoding=self._file_encoding, newline="")
        return self.location.path.open(encoding=self._file_encoding, newline="")

    def _write_copy(self, lines: Iterable[str]) -> None:
        directory = create_temporary_directory()
        self._directories.append(directory)
        path = Path(directory.name, "rows")
        with path.open("w", encoding="utf-8", newline="") as copy:
            copy.writelines(lines)
        self._path = path


def _has_odd_quotes(lines: bytes) -> bool:
    return b'"' in lines and b'"' in lines.translate(None, _ORDINARY_BYTES).replace(b'""', b"")


def _normalize_lines(lines: Iterable[str]) -> Iterator[str]:
    in_quotes = False
    for line in lines:
        in_quotes ^= line.count('"') % 2 == 1
        yield line if in_quotes else "\n" if line.isspace() else line.rstrip("\r\n") + "\n"
