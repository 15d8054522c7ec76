"""What the Polars and pandas back ends share: running each `TableCheck` of a schema."""

import warnings
from abc import ABC, abstractmethod
from typing import Any

from pandera.backends.base import CoreCheckResult
from pandera.config import ValidationDepth, config_context
from pandera.errors import SchemaErrorReason, SchemaWarning

from cp_frames.integrations.pandera._table_check import CheckFailure, TableCheck


class TableCheckMixin(ABC):
    """Precedes a pandera back end in the MRO, and changes only how it treats a `TableCheck`.

    pandera instantiates the back end for each `validate` call, so it can hold that call's rows.
    """

    @abstractmethod
    def select_rows(self, table: Any, *subsample_options: int | None) -> Any:
        """The rows of `head`, `tail` and `sample`, deduplicated by position only."""

    @abstractmethod
    def format_failure(self, failure: CheckFailure, table: Any) -> dict[str, Any]:
        """The `check_output` and `failure_cases` of a `CoreCheckResult`."""

    def subsample(self, check_obj: Any, *options: int | None) -> Any:
        """pandera drops rows with equal values or index labels, which changes the coverage."""
        self._subsample_arguments = (check_obj, *options)
        subsample = super().subsample(check_obj, *options)  # type: ignore[misc]
        self._is_subsampled = subsample is not check_obj
        return subsample

    def run_checks(self, check_obj: Any, schema: Any) -> Any:
        table_checks = {
            i: check for i, check in enumerate(schema.checks) if isinstance(check, TableCheck)
        }
        results = super().run_checks(check_obj, schema)  # type: ignore[misc]
        if isinstance(results, list) or not table_checks:
            return results
        # pandera skipped every data check: the depth is SCHEMA_ONLY, the default for a LazyFrame.
        return [self.run_check(check_obj, schema, check, i) for i, check in table_checks.items()]

    def run_check(
        self, check_obj: Any, schema: Any, check: Any, check_index: int, *args: Any
    ) -> Any:
        if not isinstance(check, TableCheck):
            return super().run_check(check_obj, schema, check, check_index, *args)  # type: ignore[misc]
        table = self.select_rows(*self._subsample_arguments) if self._is_subsampled else check_obj
        failure = check.find_failure(table)
        if failure is not None and check.raise_warning:
            warnings.warn(failure.message, SchemaWarning, stacklevel=2)
        if failure is None or check.raise_warning:
            return CoreCheckResult(passed=True, check=check, check_index=check_index)
        return CoreCheckResult(
            passed=False,
            check=check,
            check_index=check_index,
            reason_code=SchemaErrorReason.DATAFRAME_CHECK,
            message=failure.message,
            **self.format_failure(failure, table),
        )

    def failure_cases_metadata(self, schema_name: str, schema_errors: list[Any]) -> Any:
        """At SCHEMA_ONLY, pandera omits data errors from the message of `SchemaErrors`."""
        depth = ValidationDepth.SCHEMA_AND_DATA if find_failed_checks(schema_errors) else None
        with config_context(validation_depth=depth):
            return super().failure_cases_metadata(schema_name, schema_errors)  # type: ignore[misc]


def find_failed_checks(schema_errors: list[Any]) -> list[TableCheck]:
    return [error.check for error in schema_errors if isinstance(error.check, TableCheck)]
