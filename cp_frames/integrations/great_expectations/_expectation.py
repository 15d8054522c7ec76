"""The gate as an Expectation."""

from collections.abc import Callable
from typing import Any, ClassVar

from great_expectations import ExpectationSuite
from great_expectations.core.suite_parameters import SuiteParameterDict
from great_expectations.expectations.expectation import BatchExpectation, Expectation
from great_expectations.expectations.model_field_types import ConditionParser
from great_expectations.expectations.row_conditions import RowConditionType
from great_expectations.render.components import LegacyDiagnosticRendererType, LegacyRendererType
from great_expectations.render.renderer.renderer import renderer

from cp_frames._gate.explanation import (
    IS_GROUP_ROW,
    count_checked_rows,
    explain,
    get_group_columns,
    holds,
)
from cp_frames.errors import InputError
from cp_frames.integrations._report_rows import (
    MAX_DISPLAYED_ROWS,
    convert_to_records,
    count_groups,
    sort_blocking_first,
)
from cp_frames.integrations._serialization import (
    OPTION_NAMES,
    CalibrationSource,
    decode_calibration,
    encode_calibration,
    normalize_options,
)
from cp_frames.integrations.great_expectations import _data_docs
from cp_frames.integrations.great_expectations._guard import attach_guard
from cp_frames.integrations.great_expectations._metric import GateRunnerMetric


class ExpectCoverageToHold(BatchExpectation):
    """Expect `cp_frames.check` to hold. Takes its arguments, and stores the calibration.

    `calibration` may also be the path of its file, or a suite parameter that holds the path. With
    `monitor=True`, `cp_frames.monitor_coverage` runs in place of `check`, and `report_path` names
    a file that keeps its report between runs.

    The result's `details` has the verdict text as `explanation`, and the `report` with
    blocking rows first: its first 200 rows, or all of them in the COMPLETE result format. A table
    that cannot be checked fails, and `explanation` says why.

    A suite that takes this expectation also gets a guard, which fails in a
    process that has not imported this package.
    """

    # None stands for the default of `check`.
    calibration: str | SuiteParameterDict | None = None  # type: ignore[type-arg]
    by: list[str] | None = None
    per_class: bool | None = None
    label: str | None = None
    sets: str | None = None
    alpha: float | list[float] | None = None
    time: str | None = None
    every: str | None = None
    rule: str | None = None
    tolerance: float | None = None
    false_alarm: float | None = None
    min_rows: int | None = None
    max_mean_size: float | None = None
    strict: bool | None = None
    max_unchecked: float | None = None
    unit: str | None = None
    lower: str | None = None
    upper: str | None = None
    max_mean_width: float | None = None
    decision: str | None = None
    monitor: bool | None = None
    report_path: str | None = None
    row_condition: RowConditionType = None
    condition_parser: ConditionParser | None = None

    metric_dependencies: ClassVar[tuple[str, ...]] = (GateRunnerMetric.metric_name,)
    domain_keys: ClassVar[tuple[str, ...]] = ("batch_id", "row_condition", "condition_parser")
    success_keys: ClassVar[tuple[str, ...]] = ("calibration", *OPTION_NAMES)

    def __init__(
        self, calibration: CalibrationSource | dict[str, str] | None = None, **arguments: Any
    ) -> None:
        gate_arguments = {name: arguments.pop(name, None) for name in OPTION_NAMES}
        options = normalize_options(gate_arguments, has_calibration=calibration is not None)
        stored = calibration if isinstance(calibration, dict) else encode_calibration(calibration)
        arguments |= options | {"calibration": stored}
        super().__init__(**arguments)

    def get_gate_options(self) -> dict[str, Any]:
        return self.dict(include=set(OPTION_NAMES), exclude_none=True)

    def register_save_callback(self, save_callback: Callable[[Expectation], Expectation]) -> None:
        """A suite calls this, with a bound method, on each expectation that it receives."""
        super().register_save_callback(save_callback)
        suite = getattr(save_callback, "__self__", None)
        if isinstance(suite, ExpectationSuite):
            attach_guard(suite, self)

    def _validate(
        self,
        metrics: dict[str, Any],
        runtime_configuration: dict[str, Any] | None = None,
        execution_engine: Any = None,
    ) -> dict[str, Any]:
        # Great Expectations has replaced a suite parameter by now, or raised.
        assert not isinstance(self.calibration, dict)
        run_gate = metrics[GateRunnerMetric.metric_name]
        try:
            report = run_gate(decode_calibration(self.calibration), self.get_gate_options())
        except InputError as error:
            details = {"explanation": str(error), "groups": [], "report": []}
            return {
                "success": False,
                "result": {"observed_value": "not checked", "details": details},
            }
        is_complete = "COMPLETE" in str(self._get_result_format(runtime_configuration))
        rows = sort_blocking_first(report)
        checked_count, row_count = count_checked_rows(report)
        blocking_count, group_count = count_groups(report)
        blocking = f"{blocking_count:,} of {group_count:,} blocking"
        if report.filter("blocks", ~IS_GROUP_ROW).height:
            blocking = f"blocking overall, {blocking}"
        return {
            "success": holds(report),
            "result": {
                "observed_value": f"{blocking}; {checked_count:,} of {row_count:,} rows checked",
                "element_count": report.height,
                "details": {
                    "explanation": explain(report),
                    "checked_rows": checked_count,
                    "rows": row_count,
                    "groups": get_group_columns(report),
                    "report": convert_to_records(
                        rows if is_complete else rows.head(MAX_DISPLAYED_ROWS)
                    ),
                },
            },
        }

    @classmethod
    @renderer(renderer_type=LegacyRendererType.PRESCRIPTIVE)
    def _prescriptive_renderer(
        cls, configuration: Any = None, result: Any = None, runtime_configuration: Any = None
    ) -> Any:
        return [_data_docs.render_requirement((configuration or result.expectation_config).kwargs)]

    @classmethod
    @renderer(renderer_type=LegacyDiagnosticRendererType.UNEXPECTED_TABLE)
    def _diagnostic_unexpected_table_renderer(
        cls, configuration: Any = None, result: Any = None, runtime_configuration: Any = None
    ) -> Any:
        return _data_docs.render_result(result.result or {})
