"""The batch as a gate runner, which the expectations of one run share."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import pandas as pd
from great_expectations.execution_engine.pandas_execution_engine import PandasExecutionEngine
from great_expectations.execution_engine.sparkdf_execution_engine import SparkDFExecutionEngine
from great_expectations.execution_engine.sqlalchemy_execution_engine import (
    SqlAlchemyExecutionEngine,
)
from great_expectations.expectations.metrics.metric_provider import metric_value
from great_expectations.expectations.metrics.table_metric_provider import TableMetricProvider

from cp_frames.integrations._databases.sources import DuckDBSource, Source, SQLAlchemySource
from cp_frames.integrations._gate_runners import (
    GateRunner,
    create_database_runner,
    create_gate_runner,
)


@dataclass(frozen=True, repr=False)
class _RunnerReference:
    runner: GateRunner


def create_proxy_batch(runner: GateRunner) -> pd.DataFrame:
    """A batch of one value that references `runner`, so that the rows are not copied or hashed."""
    return pd.DataFrame({"cp_gate_runner": [_RunnerReference(runner)]})


class GateRunnerMetric(TableMetricProvider):
    metric_name = "table.cp_frames_source"

    @metric_value(engine=PandasExecutionEngine)
    def _bind_pandas_batch(
        cls, execution_engine: PandasExecutionEngine, metric_domain_kwargs: dict[str, Any], **_: Any
    ) -> GateRunner:
        batch = execution_engine.get_domain_records(metric_domain_kwargs)
        if batch.shape == (1, 1) and isinstance(value := batch.iat[0, 0], _RunnerReference):
            return value.runner
        return create_gate_runner(batch)

    @metric_value(engine=SqlAlchemyExecutionEngine)
    def _bind_sql_batch(
        cls,
        execution_engine: SqlAlchemyExecutionEngine,
        metric_domain_kwargs: dict[str, Any],
        **_: Any,
    ) -> GateRunner:
        batch = execution_engine.get_domain_records(metric_domain_kwargs)
        return create_database_runner(partial(_open_source, execution_engine, batch))

    @metric_value(engine=SparkDFExecutionEngine)
    def _bind_spark_batch(
        cls,
        execution_engine: SparkDFExecutionEngine,
        metric_domain_kwargs: dict[str, Any],
        **_: Any,
    ) -> GateRunner:
        return create_gate_runner(execution_engine.get_domain_records(metric_domain_kwargs))


@contextmanager
def _open_source(engine: SqlAlchemyExecutionEngine, batch: Any) -> Iterator[Source]:
    with engine.get_connection() as connection:
        if engine.dialect_name == "duckdb":
            native: Any = connection.connection.driver_connection
            yield DuckDBSource(native, batch)
        else:
            yield SQLAlchemySource(connection, batch)
