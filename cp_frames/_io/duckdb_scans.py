"""DuckDB queries as streaming Polars scans."""

import atexit
import threading
from collections.abc import Callable, Generator, Iterator
from contextlib import closing
from pathlib import Path
from typing import TYPE_CHECKING
from weakref import WeakSet

import polars as pl
from polars.io.plugins import register_io_source

from cp_frames._core.columns import Schema, select_column

if TYPE_CHECKING:
    from duckdb import DuckDBPyConnection

type Batches = Generator[pl.DataFrame]

_VALUES_PER_BATCH = 500_000


def connect(path: Path | None = None, *, read_only: bool = False) -> DuckDBPyConnection:
    import duckdb

    # Without the prefix, a CSV or Parquet file would open as an in-memory database.
    connection = duckdb.connect(
        f"duckdb:{path}" if path else ":memory:",
        read_only,
        config={"autoinstall_known_extensions": False},
    )
    connection.execute("SET enable_progress_bar = false; SET TimeZone = 'UTC'")
    return connection


def quote_identifier(name: str) -> str:
    return '"' + name.replace('"', '""') + '"'


def quote_literal(value: object) -> str:
    """Quote `value` as a SQL string. Binding a parameter would make DuckDB import pandas."""
    return "'" + str(value).replace("'", "''") + "'"


def iter_batches(connection: DuckDBPyConnection, query: str) -> Batches:
    relation = connection.sql(query)
    batch_size = max(2_048, _VALUES_PER_BATCH // len(relation.columns))
    with closing(relation.to_arrow_reader(batch_size)) as reader:
        yield from map(pl.DataFrame, reader)


class _Stream(Iterator[pl.DataFrame]):
    """Closed at exit: Polars keeps reading after an error, and a DuckDB call would abort Python."""

    def __init__(self, source: Batches) -> None:
        self._source, self.lock = source, threading.RLock()
        _streams.add(self)

    def __next__(self) -> pl.DataFrame:
        with self.lock:
            return next(self._source)

    def close(self) -> None:
        with self.lock:
            self._source.close()


_streams: WeakSet[_Stream] = WeakSet()


@atexit.register
def _close_streams() -> None:
    for stream in list(_streams):
        stream.lock.acquire()
        stream.close()


def scan_batches(schema: Schema, read_batches: Callable[[list[str]], Batches]) -> pl.LazyFrame:
    """Build a frame that calls `read_batches` with the projected columns on each scan."""

    def generate_batches(
        columns: list[str] | None, predicate: pl.Expr | None, limit: int | None, _: int | None
    ) -> Iterator[pl.DataFrame]:
        names = list(schema) if columns is None else columns
        with closing(_Stream(read_batches(names or list(schema)[:1]))) as stream:
            for batch in stream:
                if limit is not None:
                    batch = batch.head(limit)
                    limit -= batch.height
                batch = batch if predicate is None else batch.filter(predicate)
                yield (
                    batch.select(map(select_column, names)) if names else batch.drop(batch.columns)
                )
                if limit == 0:
                    return

    return register_io_source(generate_batches, schema=dict(schema), is_pure=True)
