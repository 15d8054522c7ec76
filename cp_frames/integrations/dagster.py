"""The coverage gate as a Dagster asset check."""

import os
import warnings
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, Unpack

import polars as pl

from cp_frames._core.extras import import_extra
from cp_frames._core.frames import AnyFrame
from cp_frames._gate.explanation import count_checked_rows, explain, holds
from cp_frames.errors import InputError, Option
from cp_frames.integrations._gate_runners import create_gate_runner
from cp_frames.integrations._report_rows import (
    MAX_DISPLAYED_ROWS,
    convert_to_records,
    count_groups,
    sort_blocking_first,
)
from cp_frames.integrations._serialization import (
    CalibrationSource,
    ValidatorOptions,
    decode_calibration,
    encode_calibration,
    normalize_options,
)

if TYPE_CHECKING:
    import dagster as dg
    from duckdb import DuckDBPyConnection
else:
    dg = import_extra("dagster", "dagster")

type Asset = dg.AssetsDefinition | dg.AssetKey | str


def coverage_check(
    asset: Asset,
    calibration: Asset | AnyFrame | os.PathLike[str] | None = None,
    *,
    name: str = "coverage",
    blocking: bool = True,
    partitions_def: dg.PartitionsDefinition | None = None,
    **options: Unpack[ValidatorOptions],
) -> dg.AssetChecksDefinition:
    """An asset check that stops downstream assets unless `cp_frames.check` holds.

    Args:
        asset: The scored rows, which their I/O manager loads as a Polars, pandas or Spark frame.
        calibration: A table; or the asset or `Path` that holds it, which is loaded at each run.
        name: The check's name, which is unique within the asset.
        blocking: With False, a failure is recorded and the run goes on.
        partitions_def: The partitions of `asset`, needed only if `asset` is a key. A run checks
            only its partitions.
        options: As for `cp_frames.check`. With `monitor=True`, `cp_frames.monitor_coverage` runs
            in its place, and `report_path` names a file that keeps its report between runs.

    Returns:
        The check's definition. Its result is that of `check_result`.

    Raises:
        InputError: An option is invalid.
    """
    gate_options = normalize_options(options, has_calibration=calibration is not None)
    asset_key = dg.AssetKey.from_coercible_or_definition(asset)
    partitions_def = partitions_def or getattr(asset, "partitions_def", None)
    if partitions_def and gate_options.get("monitor") and "report_path" not in gate_options:
        raise InputError(
            "monitor_needs_report_path",
            t"A run loads only its own partitions, so {Option('monitor', True)} needs "
            t"{'report_path':option}: the file that keeps the counts of the others.",
        )

    def evaluate_rows(
        context: dg.AssetCheckExecutionContext, rows: Any, table: Any
    ) -> dg.AssetCheckResult:
        if partitions_def is None and context.job_def.asset_layer.get(asset_key).is_partitioned:
            verdict = (
                f"Asset {asset_key.to_user_string()!r} is partitioned, so this check loads all "
                "its partitions. Pass coverage_check the asset's definition, or partitions_def=."
            )
            return dg.AssetCheckResult(passed=False, metadata={"verdict": verdict})
        if partitions_def is not None and isinstance(rows, Mapping) and rows:
            return _check_partitions(rows, table, gate_options)
        return check_result(rows, table, **gate_options)

    def check_with_table(context: dg.AssetCheckExecutionContext, rows: Any) -> dg.AssetCheckResult:
        return evaluate_rows(context, rows, calibration)

    def check_with_asset(
        context: dg.AssetCheckExecutionContext, rows: Any, calibration: Any
    ) -> dg.AssetCheckResult:
        return evaluate_rows(context, rows, calibration)

    inputs = {}
    if isinstance(calibration, dg.AssetsDefinition | dg.AssetKey | str):
        inputs["calibration"] = dg.AssetIn(dg.AssetKey.from_coercible_or_definition(calibration))
    decorator = dg.asset_check(
        asset=asset,
        name=name,
        description="Predictions keep their guarantee in every group.",
        blocking=blocking,
        additional_ins=inputs,
        partitions_def=partitions_def,
    )
    # Dagster marks partitions_def as a preview, but without it a check loads every partition.
    with warnings.catch_warnings(action="ignore", category=dg.PreviewWarning):
        return decorator(check_with_asset if inputs else check_with_table)


def _check_partitions(
    partitions: Mapping[str, Any], calibration: Any, options: Mapping[str, Any]
) -> dg.AssetCheckResult:
    """Check each partition alone. The counts are sums, and the report is the first failure's."""
    results = {
        key: check_result(
            rows, calibration[key] if isinstance(calibration, Mapping) else calibration, **options
        )
        for key, rows in sorted(partitions.items())
    }
    keys = sorted(results, key=lambda key: (results[key].passed, key))
    verdicts = [f"Partition {key!r}: {results[key].metadata['verdict'].value}" for key in keys]
    metadata: list[Mapping[str, Any]] = [result.metadata for result in results.values()]
    totals = {
        name: sum(entries[name].value for entries in metadata if name in entries)
        for name in ("groups", "blocking_groups", "checked_rows", "rows")
    }
    first = results[keys[0]]
    return first.with_metadata({**first.metadata, **totals, "verdict": "\n".join(verdicts)})


def check_result(
    frame: Any,
    calibration: CalibrationSource | None = None,
    *,
    connection: DuckDBPyConnection | None = None,
    **options: Unpack[ValidatorOptions],
) -> dg.AssetCheckResult:
    """The outcome of `cp_frames.check`, for an asset check that loads its own data.

    Args:
        frame: A Polars, pandas or Spark frame, or a table name or relation of `connection`.
        calibration: A table, or the path of its file.
        connection: The DuckDB connection that holds `frame`.
        options: As for `coverage_check`.

    Returns:
        A result whose metadata has the `verdict` text and the `report`: at most 200 rows, blocking
        ones first. A table that cannot be checked fails, and `verdict` gives the cause.

    Raises:
        InputError: An option is invalid.
    """
    gate_options = normalize_options(options, has_calibration=calibration is not None)
    try:
        if isinstance(calibration, str | os.PathLike):
            calibration = decode_calibration(encode_calibration(calibration))
        table = calibration.collect() if isinstance(calibration, pl.LazyFrame) else calibration
        report = create_gate_runner(frame, connection)(table, gate_options)
    except InputError as error:
        return dg.AssetCheckResult(passed=False, metadata={"verdict": str(error)})
    blocking_count, group_count = count_groups(report)
    checked_count, row_count = count_checked_rows(report)
    records = convert_to_records(sort_blocking_first(report).head(MAX_DISPLAYED_ROWS))
    return dg.AssetCheckResult(
        passed=holds(report),
        metadata={
            "verdict": explain(report),
            "groups": group_count,
            "checked_rows": checked_count,
            "rows": row_count,
            "blocking_groups": blocking_count,
            "report": dg.MetadataValue.table([dg.TableRecord(record) for record in records]),
        },
    )
