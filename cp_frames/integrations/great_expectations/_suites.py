"""A ready suite for a calibration, and running it in one call."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING, Any, Unpack

import great_expectations as gx
from great_expectations.core import ExpectationSuiteValidationResult
from great_expectations.data_context.data_context.abstract_data_context import AbstractDataContext
from great_expectations.data_context.data_context.context_factory import project_manager
from great_expectations.data_context.types.base import (
    DataContextConfig,
    InMemoryStoreBackendDefaults,
    ProgressBarsConfig,
)
from great_expectations.exceptions.exceptions import DataContextRequiredError

from cp_frames._calibration.table import Calibration
from cp_frames.integrations._gate_runners import create_gate_runner
from cp_frames.integrations._serialization import (
    CalibrationSource,
    ValidatorOptions,
    decode_calibration,
    encode_calibration,
    is_path,
    normalize_options,
)
from cp_frames.integrations.great_expectations._data_docs import format_scope
from cp_frames.integrations.great_expectations._expectation import ExpectCoverageToHold
from cp_frames.integrations.great_expectations._metric import create_proxy_batch

if TYPE_CHECKING:
    from duckdb import DuckDBPyConnection


def coverage_suite(
    calibration: CalibrationSource | dict[str, str] | None = None,
    *,
    name: str = "coverage",
    **options: Unpack[ValidatorOptions],
) -> gx.ExpectationSuite:
    """A suite that passes exactly when `cp_frames.check` holds with these arguments.

    `check` tests overall coverage and each group within one `false_alarm`, so the suite has one
    coverage expectation, after the guard. `ExpectCoverageToHold` describes the arguments.

    Raises:
        InputError: The calibration or an option is invalid.
    """
    gate_options = normalize_options(options, has_calibration=calibration is not None)
    text = calibration if isinstance(calibration, dict) else encode_calibration(calibration)
    # Data Docs and `explain` name the groups from the expectation's own arguments.
    defaults: dict[str, Any] = {}
    if text is None:
        defaults = {"by": [], "per_class": False}
    elif isinstance(text, str) and not is_path(text):
        settings = Calibration(decode_calibration(text)).settings  # type: ignore[arg-type]
        is_per_class = settings.task == "sets" and settings.per_class in ("class", "max")
        # An explicit `by` would replace the groupings of `grouping_sets`.
        by = None if settings.grouping_sets else settings.group_by
        defaults = {"by": by, "per_class": is_per_class}
    return gx.ExpectationSuite(name, [ExpectCoverageToHold(text, **defaults | gate_options)])


def validate(
    frame: Any,
    calibration: CalibrationSource | None = None,
    *,
    connection: DuckDBPyConnection | None = None,
    **options: Unpack[ValidatorOptions],
) -> ExpectationSuiteValidationResult:
    """Run `coverage_suite` on a table. The result's `success` is the verdict.

    Args:
        frame: A Polars, pandas or Spark frame, or a table name or relation of `connection`.
        calibration: As for `ExpectCoverageToHold`, like `options`.
        connection: The DuckDB connection that holds `frame`. The rows stay in DuckDB.

    Returns:
        The suite's result. A table that cannot be checked fails, and `explain` gives the cause.

    Raises:
        InputError: The calibration, an option or the type of `frame` is invalid.
    """
    suite = coverage_suite(calibration, **options)
    batch = create_proxy_batch(create_gate_runner(frame, connection))
    with _open_temporary_context() as context:
        asset = context.data_sources.add_pandas("cp_frames").add_dataframe_asset("scored")
        rows = asset.add_batch_definition_whole_dataframe("all").get_batch({"dataframe": batch})
        return rows.validate(suite)


def explain(result: ExpectationSuiteValidationResult) -> str:
    """The verdict of each coverage expectation in a result, as text."""
    verdicts = []
    for outcome in result.results:
        configuration = outcome.expectation_config
        if configuration and configuration.type == ExpectCoverageToHold.expectation_type:
            summary = (
                "The expectation is met." if outcome.success else "The expectation is not met."
            )
            message = (outcome.exception_info or {}).get("exception_message") or summary
            message = outcome.result.get("details", {}).get("explanation", message)
            verdicts.append(f"Checked {format_scope(configuration.kwargs)}. {message}")
    return "\n".join(verdicts)


@contextmanager
def _open_temporary_context() -> Iterator[AbstractDataContext]:
    """A context in memory. Creating it replaces the current context, which is restored on exit."""
    current = None
    with suppress(DataContextRequiredError):
        current = project_manager.get_current_project()
    config = DataContextConfig(
        store_backend_defaults=InMemoryStoreBackendDefaults(init_temp_docs_sites=False),
        progress_bars=ProgressBarsConfig(globally=False),
        analytics_enabled=False,
    )
    try:
        yield gx.get_context(config, mode="ephemeral")
    finally:
        if current is not None:
            project_manager.set_project(current)
