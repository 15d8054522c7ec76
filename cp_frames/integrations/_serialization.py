"""A calibration and the gate's options as JSON values, for a saved suite or schema."""

import base64
import io
import os
import zlib
from collections.abc import Iterable, Mapping
from functools import lru_cache
from typing import Any

import numpy as np
import polars as pl

from cp_frames._calibration.table import Calibration
from cp_frames._core.columns import parse_names
from cp_frames._core.frames import AnyFrame
from cp_frames._core.options import parse_alphas, validate_choice, validate_option_names
from cp_frames._gate.aggregation import ReportOptions
from cp_frames._gate.evaluation import GateOptions
from cp_frames._gate.rules import parse_rule
from cp_frames._io.locations import resolve_input
from cp_frames._io.scanning import scan_location
from cp_frames.errors import InputError, Option

# A table, the path of its Parquet file, or the result of `encode_calibration`.
type CalibrationSource = AnyFrame | str | os.PathLike[str]


class ValidatorOptions(GateOptions, total=False):
    """The keyword arguments of `check`, and those that run `monitor_coverage` in its place."""

    monitor: bool
    report_path: str | os.PathLike[str] | None


OPTION_NAMES = tuple(ValidatorOptions.__annotations__)


def is_path(text: str) -> bool:
    """Base64 has no dot."""
    return "." in text


def encode_calibration(calibration: CalibrationSource | None) -> str | None:
    """A path as it is, and a table as compressed Parquet in Base64, which keeps every bit."""
    if calibration is None:
        return None
    if isinstance(calibration, os.PathLike):
        path = os.fspath(calibration)
        return path if is_path(path) else os.path.join(path, os.curdir)
    if isinstance(calibration, str):
        if not is_path(calibration):
            _decode_table(calibration)
        return calibration
    table = calibration.collect() if isinstance(calibration, pl.LazyFrame) else calibration
    Calibration(table)
    parquet = io.BytesIO()
    table.write_parquet(parquet, statistics=False)
    return base64.b64encode(zlib.compress(parquet.getvalue())).decode()


def decode_calibration(text: str | None) -> pl.DataFrame | None:
    """The table of `encode_calibration`. A path is read at each call."""
    if text is None:
        return None
    return read_stored_table(text) if is_path(text) else _decode_table(text)


def read_stored_table(path: str) -> pl.DataFrame:
    """A local Parquet file or directory, or `database.duckdb:table`."""
    try:
        return scan_location(resolve_input(path)).frame.collect()
    except (OSError, pl.exceptions.PolarsError) as error:
        raise InputError(
            "unreadable_stored_table",
            t"{path!r} cannot be read: {error}. Write the table again with write_parquet.",
        ) from error


@lru_cache(maxsize=8)
def _decode_table(text: str) -> pl.DataFrame:
    try:
        parquet = zlib.decompress(base64.b64decode(text, validate=True))
    except (ValueError, zlib.error) as error:
        prefix = text[:40]
        raise InputError(
            "invalid_serialized_calibration",
            t"The text {prefix!r} is not a serialized calibration. Pass the table or the path of "
            t"its .parquet file, or save the suite or schema again if it was edited.",
        ) from error
    return pl.read_parquet(parquet)


def normalize_options(options: Mapping[str, Any], *, has_calibration: bool) -> dict[str, Any]:
    """The options that are set, in JSON's types. Raises the errors that do not depend on data."""
    validate_option_names(options, OPTION_NAMES)
    normalized = {
        name: value.item() if isinstance(value, np.generic) else value
        for name, value in options.items()
        if value is not None
    }
    if not (has_calibration or {"label", "alpha"} <= normalized.keys()):
        raise InputError(
            "missing_label_or_alpha",
            t"Without a calibration, pass {'label':option} and {'alpha':option}.",
        )
    if "by" in normalized:
        normalized["by"] = parse_names(normalized["by"], "by")
    if "alpha" in normalized:
        alphas = parse_alphas(normalized["alpha"])
        normalized["alpha"] = alphas if isinstance(normalized["alpha"], Iterable) else alphas[0]
    validate_choice("monitor", normalized.get("monitor", False), [True, False])
    if "report_path" in normalized:
        normalized["report_path"] = path = os.fspath(normalized["report_path"])
        if not (normalized.get("monitor") and path.endswith(".parquet")):
            raise InputError(
                "invalid_report_path",
                t"{Option('report_path', path)} must end in .parquet, and needs "
                t"{Option('monitor', True)}.",
            )
    rule_names = GateOptions.__annotations__.keys() - ReportOptions.__annotations__.keys()
    parse_rule(**{name: normalized[name] for name in normalized.keys() & rule_names})
    return normalized
