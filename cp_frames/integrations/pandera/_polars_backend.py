"""Running a `TableCheck` on Polars frames."""

from typing import Any

import polars as pl
from pandera.api.polars.container import DataFrameSchema
from pandera.backends.polars.container import DataFrameSchemaBackend
from pandera.constants import CHECK_OUTPUT_KEY
from pandera.errors import SchemaDefinitionError

from cp_frames.integrations.pandera._table_backend import (
    TableCheckMixin,
    find_failed_checks,
)
from cp_frames.integrations.pandera._table_check import CheckFailure

_ROW_INDEX = "cp_row_index"


class _Backend(TableCheckMixin, DataFrameSchemaBackend):
    def select_rows(self, table: Any, *subsample_options: int | None) -> Any:
        indexed = table.with_row_index(_ROW_INDEX)
        rows = DataFrameSchemaBackend.subsample(self, indexed, *subsample_options)
        return rows.lazy().sort(_ROW_INDEX).drop(_ROW_INDEX)

    def format_failure(self, failure: CheckFailure, table: Any) -> dict[str, Any]:
        output = pl.select(pl.repeat(False, failure.cases.height).alias(CHECK_OUTPUT_KEY))
        return {"check_output": output, "failure_cases": failure.cases}

    def failure_cases_metadata(self, schema_name: str, schema_errors: list[Any]) -> Any:
        """pandera numbers failure cases as if they were input rows, which these are not."""
        metadata = super().failure_cases_metadata(schema_name, schema_errors)
        check_names = [check.name for check in find_failed_checks(schema_errors)]
        if not check_names:
            return metadata
        index = pl.when(~pl.col("check").is_in(check_names).fill_null(False)).then("index")
        return metadata._replace(failure_cases=metadata.failure_cases.with_columns(index))


def register_backend(schema: DataFrameSchema) -> None:
    if schema.drop_invalid_rows:
        raise SchemaDefinitionError(
            "drop_invalid_rows would hide the failure of a table-level check. "
            "Drop the rows with one schema, and check the table with another."
        )
    schema.register_default_backends(pl.LazyFrame)
    for frame_type in (pl.DataFrame, pl.LazyFrame):
        schema.register_backend(frame_type, _Backend, force=True)
