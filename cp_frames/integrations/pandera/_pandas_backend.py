"""Running a `TableCheck` on pandas frames."""

import json
from typing import Any

import pandas as pd
from pandera.api.pandas.container import DataFrameSchema
from pandera.backends.pandas.container import DataFrameSchemaBackend
from pandera.errors import SchemaErrors

from cp_frames.integrations._report_rows import convert_to_records
from cp_frames.integrations.pandera._table_backend import (
    TableCheckMixin,
    find_failed_checks,
)
from cp_frames.integrations.pandera._table_check import CheckFailure


class _Backend(TableCheckMixin, DataFrameSchemaBackend):
    def select_rows(self, table: Any, *subsample_options: int | None) -> Any:
        indexed = table.reset_index(drop=True)
        return DataFrameSchemaBackend.subsample(self, indexed, *subsample_options).sort_index()

    def format_failure(self, failure: CheckFailure, table: Any) -> dict[str, Any]:
        cases = [json.dumps(case, ensure_ascii=False) for case in convert_to_records(failure.cases)]
        return {
            "check_output": pd.Series(False, table.index),
            "failure_cases": pd.DataFrame({"column": None, "index": None, "failure_case": cases}),
        }

    def drop_invalid_rows(self, check_obj: Any, error_handler: Any) -> Any:
        """Dropping rows cannot correct a table-level failure, so that is raised."""
        errors = error_handler.schema_errors
        for error in errors:
            if find_failed_checks([error]):
                raise SchemaErrors(schema=error.schema, schema_errors=errors, data=check_obj)
        return super().drop_invalid_rows(check_obj, error_handler)


def register_backend(schema: DataFrameSchema) -> None:
    schema.register_default_backends(pd.DataFrame)
    schema.register_backend(pd.DataFrame, _Backend, force=True)
