"""Print results to stdout, and warnings, errors and progress to stderr."""

import json
import math
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

import polars as pl

_PROGRESS_DELAY_SECONDS = 1.0
_LOG_INTERVAL_SECONDS = 10.0


def escape_control_codes(text: str) -> str:
    r"""Escape control codes, so that a terminal does not interpret them.

    >>> print(escape_control_codes("Zürich\x1b[2J"))
    Zürich\x1b[2J
    """
    if text.isprintable():
        return text
    return "".join(
        character if character.isprintable() else ascii(character)[1:-1] for character in text
    )


def _escape_lines(message: str) -> str:
    return "\n".join(map(escape_control_codes, message.split("\n")))


@dataclass
class Terminal:
    """With `as_json`, stdout carries exactly one JSON object, whatever happens."""

    as_json: bool = False
    warnings: list[str] = field(default_factory=list)

    def warn(self, message: str) -> None:
        if (text := _escape_lines(message)) not in self.warnings:
            self.warnings.append(text)
            self._print_stderr(f"Warning: {text}")

    def fail(self, message: str) -> None:
        self._print_stderr(f"Error: {_escape_lines(message)}")
        if self.as_json:
            self._print_json({"error": _escape_lines(message)})

    def finish(self, message: str, **fields: object) -> None:
        """Print the result of a completed command. `fields` appear only in JSON."""
        if self.as_json:
            self._print_json({**fields, "message": _escape_lines(message)})
        elif message:
            print(_escape_lines(message))

    @contextmanager
    def show_progress(self, activity: str) -> Iterator[Progress]:
        progress, done = Progress(activity), threading.Event()
        thread = threading.Thread(target=_print_progress, args=(progress, done), daemon=True)
        thread.start()
        try:
            yield progress
        finally:
            done.set()
            thread.join()

    def _print_stderr(self, text: str) -> None:
        print(("\r\x1b[K" if sys.stderr.isatty() else "") + text, file=sys.stderr, flush=True)

    def _print_json(self, fields: dict[str, object]) -> None:
        print(
            json.dumps(_to_json_value({**fields, "warnings": self.warnings}), default=str),
            flush=True,
        )


def _to_json_value(value: object) -> object:
    """Convert frames to records, and non-finite floats to text that JavaScript and Python parse."""
    if isinstance(value, pl.DataFrame):
        return _to_json_value(value.to_dicts())
    if isinstance(value, dict):
        return {key: _to_json_value(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_to_json_value(item) for item in value]
    if isinstance(value, float) and not math.isfinite(value):
        return json.dumps(value)
    return value


class Progress:
    def __init__(self, activity: str) -> None:
        self._activity, self._start_time = activity, time.monotonic()
        self._batch_sizes: list[int] = []

    @property
    def row_count(self) -> int:
        return sum(self._batch_sizes)

    def count_rows(self, frame: pl.LazyFrame) -> pl.LazyFrame:
        def count_batch(batch: pl.DataFrame) -> pl.DataFrame:
            self._batch_sizes.append(batch.height)
            return batch

        return frame.map_batches(count_batch, streamable=True)

    def __str__(self) -> str:
        rows = f"{self.row_count:,} rows, " if self._batch_sizes else ""
        return f"{self._activity}: {rows}{time.monotonic() - self._start_time:.0f} s"


def _print_progress(progress: Progress, done: threading.Event) -> None:
    """Update one line on a terminal, or append a line periodically to a log."""
    if not sys.stderr.isatty():
        while not done.wait(_LOG_INTERVAL_SECONDS):
            print(progress, file=sys.stderr, flush=True)
    elif not done.wait(_PROGRESS_DELAY_SECONDS):
        while not done.wait(0.2):
            print(f"\r{progress}\x1b[K", end="", file=sys.stderr, flush=True)
        print("\r\x1b[K", end="", file=sys.stderr, flush=True)
