"""Open a table of predictions and labels, with the column types that its task needs."""

from dataclasses import dataclass
from typing import Annotated, Any

import polars as pl

from cp_frames._calibration.table import Calibration
from cp_frames._classification.set_columns import get_alpha_column, get_mask_columns
from cp_frames._gate.label_join import LabelJoin, plan_label_join
from cp_frames._io.locations import Location, resolve_input
from cp_frames._io.reading import TableReader
from cp_frames._regression.prediction import get_bound_columns
from cp_frames.cli import inputs, options
from cp_frames.cli.options import StringList, define_option, parse_alphas, split_items
from cp_frames.cli.selection import SelectionOptions
from cp_frames.errors import InputError


@dataclass
class ReportingOptions:
    calibration: Annotated[
        str | None,
        define_option("The table that made the predictions. Without it, pass --label.", "TABLE"),
    ] = None
    by: Annotated[
        StringList,
        define_option("Any columns, or '' to pool. Default: the calibration's.", "COLUMNS"),
    ] = None
    per_class: Annotated[
        bool | None, define_option("A row for each true class. Default: as calibrated.", " ")
    ] = None
    label: Annotated[
        str | None,
        define_option("The column of true labels. Default: the calibration's.", "COLUMN"),
    ] = None
    sets: Annotated[str, define_option("The column of sets.", "COLUMN")] = "prediction_set"
    lower: Annotated[
        str | None, define_option("The column of lower bounds. Default: interval_lower.", "COLUMN")
    ] = None
    upper: Annotated[
        str | None, define_option("The column of upper bounds. Default: interval_upper.", "COLUMN")
    ] = None
    decision: Annotated[
        str | None, define_option("The column of decisions. Default: decision.", "COLUMN")
    ] = None
    alpha: Annotated[
        StringList, define_option("Which alphas. Default: the calibration's.", "LEVELS")
    ] = None
    time: Annotated[str | None, define_option("A column of dates to split by.", "COLUMN")] = None
    every: options.Every = None
    unit: options.CalibratedUnit = None
    time_format: options.TimeFormat = None


class ScoredInput:
    """Rows with predictions and labels, and the calibration that made the predictions."""

    def __init__(
        self,
        source: str,
        reporting: ReportingOptions,
        selection: SelectionOptions,
        reading: options.ReadOptions,
    ) -> None:
        self._location, self._reporting, self._reading = resolve_input(source), reporting, reading
        self.locations: list[Location] = [self._location]
        self._selection = selection
        self._labels = None if selection.labels is None else resolve_input(selection.labels)
        self.locations += [self._labels] if self._labels else []
        if selection.on and not self._labels:
            raise InputError(
                "keys_without_labels",
                t"{'on':option} has no effect without {'labels':option}. Pass both.",
            )
        # Set by `scan_rows`, if the labels come from a second table.
        self.label_join: LabelJoin | None = None
        self.calibration = None
        if reporting.calibration is not None:
            location, self.calibration = inputs.read_stored_table(
                reporting.calibration, "calibration", reading
            )
            self.locations.append(location)
        self._stored = None if self.calibration is None else Calibration(self.calibration)
        self.arguments: dict[str, Any] = {
            name: value
            for name, value in vars(reporting).items()
            if value is not None and name not in ("calibration", "time_format")
        }
        self.arguments |= {"by": split_items(reporting.by), "alpha": parse_alphas(reporting.alpha)}

    def scan_rows(self) -> pl.LazyFrame:
        reporting, stored = self._reporting, self._stored
        settings = stored.settings if stored else None
        label = reporting.label or (settings.label if settings else None)
        unit = reporting.unit or (settings.unit if settings else None)
        times = [reporting.time, settings.time if settings else None]
        by, task = self.arguments["by"] or [], self._get_task()
        predictions = self._get_prediction_columns(task)
        expected = [label, *by, *times, unit, *predictions, *self._get_mask_columns(predictions)]
        expected += [stored.settings.weight, *inputs.get_model_columns(stored)] if stored else []
        reader = inputs.open_rows(self._location, self._reading, expected)
        selection = self._selection
        inputs.validate_time_format(reporting.time_format, [*times, selection.row_time])
        if times[1] is not None:
            inputs.parse_time_columns(reader, times, reporting.time_format, self.calibration)
        elif reporting.time is not None:
            reader.parse_time(reporting.time, reporting.time_format)
        if stored is not None and self.calibration is not None:
            inputs.match_groups(reader, inputs.get_group_values(self.calibration, stored.settings))
            # The gate compares the model's outputs with the predictions and the fingerprints.
            inputs.parse_model_outputs(reader, stored, self._reading)
            reader.parse_numbers([stored.settings.weight])
        if label is not None:
            self._parse_outcomes(reader, task, label, predictions)
        for name in by:
            reader.parse_key(name, infer_type=True)
        if unit is not None:
            reader.parse_key(unit, infer_type=False)
        if selection.row_time is not None:
            reader.parse_typed_time(selection.row_time, reporting.time_format, "UTC")
        keys = split_items(selection.on) or []
        for name in keys:
            reader.parse_key(name, infer_type=False)
        reader.infer_types(selection.parse_condition().meta.root_names())
        rows = reader.build_frame()
        if self._labels is not None:
            self.label_join = self._join_labels(rows, self._labels, keys, label or "label")
            rows = self.label_join.rows
        return selection.select_rows(rows, selection.row_time or times[0] or times[1])

    def describe_sources(self) -> dict[str, str]:
        selection = self._selection
        sources = {
            "Input": self._location.address,
            "Labels": selection.labels,
            "Calibration": self._reporting.calibration,
            "Where": selection.where,
            "Since": selection.since,
            "Until": selection.until,
        }
        return {name: value for name, value in sources.items() if value is not None}

    def _join_labels(
        self, rows: pl.LazyFrame, location: Location, keys: list[str], label: str
    ) -> LabelJoin:
        reader = inputs.open_rows(location, self._reading, [label, *keys])
        self._parse_outcomes(reader, self._get_task(), label, [])
        for name in keys:
            reader.parse_key(name, infer_type=False)
        return plan_label_join(rows, reader.build_frame(), keys, label)

    def _get_task(self) -> str:
        if self._stored is not None:
            return self._stored.settings.task
        return "intervals" if self._reporting.lower or self._reporting.upper else "sets"

    def _get_prediction_columns(self, task: str) -> list[str]:
        """Return each name that a column of predictions may have, with or without an alpha."""
        reporting, stored = self._reporting, self._stored
        names = [reporting.sets]
        if task == "intervals":
            lower, upper = get_bound_columns("interval", None)
            names = [reporting.lower or lower, reporting.upper or upper]
        elif task == "decisions":
            names = [reporting.decision or "decision"]
        alphas = [level.alpha for level in stored.levels] if stored else self.arguments["alpha"]
        return names + [get_alpha_column(name, alpha) for name in names for alpha in alphas or []]

    def _get_mask_columns(self, sets: list[str]) -> list[str]:
        if self._stored is None or self._get_task() != "sets":
            return []
        classes = self._stored.layout.classes
        return [mask for name in sets for mask in get_mask_columns(name, classes)]

    def _parse_outcomes(
        self, reader: TableReader, task: str, label: str, predictions: list[str]
    ) -> None:
        if task == "intervals":
            reader.parse_numeric_label(label)
            reader.parse_numbers(predictions)
            return
        if self._stored is None:
            reader.parse_sets(predictions)
            reader.parse_key(label, infer_type=True)
            reader.nullify_missing_labels(label, None, predictions)
            return
        classes = self._stored.layout.classes
        if self._stored.settings.multi_label:
            inputs.parse_class_lists(reader, [label, *predictions], classes)
            return
        if task == "sets":
            reader.parse_sets(predictions)
            reader.infer_types(self._get_mask_columns(predictions))
        for name in [label, *(predictions if task == "decisions" else [])]:
            inputs.match_key(reader, name, classes)
            reader.nullify_missing_labels(name, classes, [])
