"""The gate or the monitor on each type of table that a validator receives."""

import sys
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from functools import partial
from typing import TYPE_CHECKING, Any

import polars as pl

from cp_frames._gate.backends import CountBackend, PolarsBackend
from cp_frames._gate.evaluation import Gate
from cp_frames._gate.monitor import Monitor
from cp_frames._io.stored_reports import update_stored_report
from cp_frames.errors import InputError

if TYPE_CHECKING:
    from duckdb import DuckDBPyConnection

    from cp_frames.integrations._databases.sources import Source

# Returns the report on one table, for a calibration and `ValidatorOptions`.
type GateRunner = Callable[[pl.DataFrame | None, Mapping[str, Any]], pl.DataFrame]


def create_gate_runner(table: Any, connection: DuckDBPyConnection | None = None) -> GateRunner:
    """Bind the gate to a Polars, pandas or Spark frame, or to a DuckDB table name or relation."""
    if connection is not None:
        from cp_frames.integrations._databases.sources import open_duckdb_source

        return create_database_runner(partial(open_duckdb_source, connection, table))
    if isinstance(table, pl.DataFrame | pl.LazyFrame):
        return partial(_run_gate, PolarsBackend(table))
    if _is_frame_of(table, "pyspark.sql"):
        from cp_frames.integrations.spark._partitions import Partitions
        from cp_frames.integrations.spark._reports import SparkBackend

        return lambda *arguments: _run_gate(SparkBackend(Partitions(table)), *arguments)
    if not _is_frame_of(table, "pandas"):
        type_name = type(table).__name__
        raise InputError(
            "unsupported_table_type",
            t"Expected a Polars, pandas or Spark frame, not {type_name}. "
            t"For a DuckDB table or relation, pass its {'connection':option}.",
        )
    from cp_frames.integrations._pandas_columns import PandasColumns

    convert_required = PandasColumns(table).convert_required
    return lambda *arguments: _run_gate(PolarsBackend(convert_required(*arguments)), *arguments)


def create_database_runner(open_source: Callable[[], AbstractContextManager[Source]]) -> GateRunner:
    from cp_frames.integrations._databases.backend import DatabaseBackend

    def run_gate(calibration: pl.DataFrame | None, options: Mapping[str, Any]) -> pl.DataFrame:
        with open_source() as source:
            return _run_gate(DatabaseBackend(source, calibration, options), calibration, options)

    return run_gate


def _is_frame_of(table: object, module_name: str) -> bool:
    """A library that is not imported has no frames, and may not be installed."""
    return module_name in sys.modules and isinstance(table, sys.modules[module_name].DataFrame)


def _run_gate(
    backend: CountBackend, calibration: pl.DataFrame | None, options: Mapping[str, Any]
) -> pl.DataFrame:
    gate_options = dict(options)
    is_monitor, path = gate_options.pop("monitor", False), gate_options.pop("report_path", None)
    if not is_monitor:
        return Gate(backend, calibration, **gate_options).evaluate()
    if path is None:
        return Monitor(backend, calibration, **gate_options).evaluate()
    return update_stored_report(
        path, lambda previous: Monitor(backend, calibration, previous, **gate_options).evaluate()
    )
