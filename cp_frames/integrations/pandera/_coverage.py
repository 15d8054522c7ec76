"""The gate as a pandera check."""

from typing import Any, Unpack

from cp_frames._gate.explanation import explain, get_blocking_rows, holds
from cp_frames.integrations._gate_runners import create_gate_runner
from cp_frames.integrations._report_rows import get_summary_columns
from cp_frames.integrations._serialization import (
    CalibrationSource,
    ValidatorOptions,
    decode_calibration,
    encode_calibration,
    normalize_options,
)
from cp_frames.integrations.pandera._table_check import CheckFailure, TableCheck, register_check


def coverage_check(
    calibration: CalibrationSource | None = None, **options: Unpack[ValidatorOptions]
) -> TableCheck:
    """A check that `cp_frames.check` holds with these arguments, for Polars or pandas.

    Put it in the `checks` of a DataFrameSchema, or assign it in the body of a DataFrameModel. It
    also runs on a LazyFrame, during `validate`. Nulls are treated as in `cp_frames.check`.

    Args:
        calibration: A table, or the path of its file, which is then read at each validation.
        **options: As for `cp_frames.check`. With `monitor=True`, `cp_frames.monitor_coverage` runs
            in its place, and `report_path` names a file that keeps its report between runs.

    Returns:
        A check whose failure cases are the blocking rows of the report.

    Raises:
        InputError: The calibration or an option is invalid.
    """
    gate_options = normalize_options(options, has_calibration=calibration is not None)
    return TableCheck(
        "coverage_check", _find_failure, calibration=encode_calibration(calibration), **gate_options
    )


def _find_failure(table: Any, calibration: str | None, **options: Any) -> CheckFailure | None:
    report = create_gate_runner(table)(decode_calibration(calibration), options)
    if holds(report):
        return None
    return CheckFailure(explain(report), get_blocking_rows(report)[get_summary_columns(report)])


register_check(coverage_check)
