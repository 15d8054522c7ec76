"""Open each kind of input, with the column types that the command needs."""

from collections.abc import Iterable, Sequence
from typing import Any

import polars as pl

from cp_frames._calibration.settings import Settings
from cp_frames._calibration.table import Calibration
from cp_frames._core.columns import resolve_columns
from cp_frames._core.matching import is_text
from cp_frames._gate.tasks import create_task_option_error
from cp_frames._io.locations import Location, resolve_input
from cp_frames._io.reading import TableReader, convert_time_zones
from cp_frames._io.scanning import scan_location
from cp_frames._io.writing import validate_lossless_format
from cp_frames.cli.options import (
    IntervalColumnOptions,
    LabelledLayoutOptions,
    LayoutOptions,
    ReadOptions,
    ScoringOptions,
    split_items,
)
from cp_frames.errors import InputError, Option


def open_rows(
    location: Location, reading: ReadOptions, expected: Iterable[str | None]
) -> TableReader:
    names = [name for name in expected if name is not None]
    return TableReader(location, names, reading.encoding, reading.decimal_comma, reading.time_zone)


def read_stored_table(
    address: str, content: str, reading: ReadOptions
) -> tuple[Location, pl.DataFrame]:
    location = resolve_input(address)
    validate_lossless_format(location, content)
    return location, convert_time_zones(scan_location(location).frame, reading.time_zone).collect()


def read_previous(address: str | None, content: str, reading: ReadOptions) -> pl.DataFrame | None:
    """Read the table of --previous into memory, so that --out may replace it."""
    return None if address is None else read_stored_table(address, content, reading)[1]


def parse_time_columns(
    reader: TableReader,
    names: Sequence[str | None],
    time_format: str | None,
    history: pl.DataFrame | None,
) -> None:
    """Parse the time columns `names` to be comparable with the `valid_from` of `history`."""
    validate_time_format(time_format, names)
    dtype = None if history is None else history.schema.get("valid_from")
    for name in filter(None, names):
        reader.parse_typed_time(name, time_format, getattr(dtype, "time_zone", None) or "UTC")


def validate_time_format(time_format: str | None, names: Sequence[str | None]) -> None:
    if time_format is not None and not any(names):
        raise InputError(
            "time_format_without_time",
            t"{'time_format':option} has no effect without {'time':option}. Pass both.",
        )


def get_group_values(table: pl.DataFrame, settings: Settings) -> pl.DataFrame:
    """Return the group columns of a calibration `table`, of all its groupings."""
    groupings = settings.grouping_sets or [settings.group_by]
    names = dict.fromkeys(name for grouping in groupings for name in grouping)
    return pl.DataFrame([table[name] for name in resolve_columns([*names], table.schema, "group")])


def open_labelled_rows(
    location: Location,
    reading: ReadOptions,
    model: LabelledLayoutOptions,
    label: str,
    by: Sequence[str] = (),
    scoring: ScoringOptions | None = None,
    *,
    allow_label_lists: bool = False,
) -> tuple[TableReader, dict[str, Any]]:
    """Open calibration rows. Returns the reader and the layout and scoring arguments."""
    if model.probs is None and not model.prefix:
        raise InputError(
            "probs_required",
            t"Name the probability columns with {'probs':option}, or select them with "
            t"{'prefix':option}.",
        )
    reader = open_rows(location, reading, [label, *by, *(split_items(model.probs) or [])])
    probs = _resolve_probs(reader, model, [label, *by]) or []
    classes = split_items(model.classes)
    reader.parse_probabilities(probs, percent=reading.percent)
    if allow_label_lists:
        reader.parse_label_lists(label)
    reader.parse_key(label, classes or probs, infer_type=True)
    for name in by:
        reader.parse_key(name, infer_type=True)
    arguments = {"probs": probs, "classes": classes, "prefix": model.prefix or ""}
    arguments["transform"] = model.transform
    if scoring is None:
        return reader, arguments
    reader.parse_numbers([scoring.u])
    reader.infer_types([scoring.id])
    return reader, arguments | scoring.get_arguments()


def open_labelled_numbers(
    location: Location,
    reading: ReadOptions,
    model: IntervalColumnOptions,
    label: str,
    by: Sequence[str],
) -> TableReader:
    """Open the calibration rows of a regression model."""
    validate_no_percent(reading)
    reader = open_rows(location, reading, [label, *by, *vars(model).values()])
    reader.parse_numeric_label(label)
    reader.parse_numbers(vars(model).values())
    for name in by:
        reader.parse_key(name, infer_type=True)
    return reader


def validate_no_percent(reading: ReadOptions) -> None:
    if reading.percent:
        raise create_task_option_error("percent", "intervals")


def parse_model_outputs(reader: TableReader, stored: Calibration, reading: ReadOptions) -> None:
    """Parse the columns that the calibration read its predictions or probabilities from."""
    if stored.settings.task == "intervals":
        validate_no_percent(reading)
        reader.parse_numbers(stored.settings.inputs.values())
    else:
        reader.parse_probabilities(stored.layout.columns, percent=reading.percent)


def get_model_columns(stored: Calibration) -> list[str]:
    return [*stored.settings.inputs.values()] or stored.layout.columns


def open_new_rows(
    location: Location,
    reading: ReadOptions,
    model: LayoutOptions,
    settings: Settings,
    groups: pl.DataFrame,
) -> tuple[TableReader, dict[str, Any]]:
    """Open rows to predict. Returns the reader and the arguments that override the layout."""
    expected = split_items(model.probs) or settings.layout.columns
    reader = open_rows(location, reading, [*expected, *groups.columns])
    probs = _resolve_probs(reader, model, [settings.label, *groups.columns])
    reader.parse_probabilities(probs or expected, percent=reading.percent)
    if probs is None and settings.layout.prefix:
        # A class that was added to the model is detected as an additional numeric column.
        reader.parse_fractions(_find_prefixed_columns(reader, settings.layout.prefix))
    match_groups(reader, groups)
    if is_text((classes := settings.layout.classes).dtype) and not settings.multi_label:
        match_key(reader, settings.label, classes)
    return reader, {"probs": probs, "classes": split_items(model.classes), "prefix": model.prefix}


def parse_class_lists(reader: TableReader, names: Iterable[str], classes: pl.Series) -> None:
    reader.parse_sets(names, pl.Int64() if classes.dtype.is_integer() else None)


def match_groups(reader: TableReader, groups: pl.DataFrame) -> None:
    for values in groups:
        match_key(reader, values.name, values)


def match_key(reader: TableReader, name: str, known_values: pl.Series) -> None:
    """Parse the label or group column `name` to be comparable with `known_values`."""
    reader.parse_typed_key(name, known_values)
    is_text_key = is_text(known_values.dtype)
    text_values = known_values.drop_nulls().unique().cast(pl.String) if is_text_key else ()
    reader.parse_key(name, text_values, infer_type=not is_text_key)


def _resolve_probs(
    reader: TableReader, model: LayoutOptions, excluded_names: Sequence[str]
) -> list[str] | None:
    if model.probs is not None or not model.prefix:
        return split_items(model.probs)
    excluded = {name.lower() for name in excluded_names}
    prefixed = _find_prefixed_columns(reader, model.prefix)
    columns = [name for name in prefixed if name.lower() not in excluded]
    classes = {name[len(model.prefix) :] for name in columns}
    columns = [
        name
        for name in columns
        if not _is_predicted_class(reader.sample[name], name[len(model.prefix) :], classes)
    ]
    if not columns:
        raise InputError(
            "prefix_matches_no_column",
            t"No column starts with {Option('prefix', model.prefix)}. The columns are "
            t"{reader.schema:list}.",
        )
    return columns


def _is_predicted_class(values: pl.Series, suffix: str, classes: set[str]) -> bool:
    """Whether the column names other columns' classes, as R's `.pred_class` does."""
    if values.dtype.is_float() or values.dtype.is_nested() or suffix.isdecimal():
        return False
    names = set(values.drop_nulls().cast(pl.String).str.strip_chars())
    return bool(names) and names <= classes - {suffix}


def _find_prefixed_columns(reader: TableReader, prefix: str) -> list[str]:
    return [name for name in reader.schema if name.lower().startswith(prefix.lower())]
