"""Commands that apply a stored table to new rows."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Annotated, Any, Literal

import polars as pl
import typer

import cp_frames as cp
from cp_frames._calibration.table import Calibration
from cp_frames._classification.calibration_scores import StoredScores
from cp_frames._io.locations import resolve_input
from cp_frames._io.reading import TableReader
from cp_frames._io.writing import resolve_output
from cp_frames._regression.prediction import get_bound_columns
from cp_frames.cli import options
from cp_frames.cli.inputs import (
    get_group_values,
    match_groups,
    open_new_rows,
    open_rows,
    parse_class_lists,
    parse_time_columns,
    read_stored_table,
    validate_no_percent,
)
from cp_frames.cli.options import define_flag, define_option, parse_alphas
from cp_frames.cli.outputs import print_write_summary, stream_rows, validate_new_columns
from cp_frames.cli.terminal import Terminal

_SAMPLE_ROWS = 1_000
_LAST_LABEL = (
    "For aps, raps and saps: score new rows with u = 0 (true, the largest sets), u = 1 (false) or "
    "a random draw (randomized)."
)


@dataclass
class DrawOptions:
    include_last_label: Annotated[
        Literal["true", "false", "randomized"], typer.Option(case_sensitive=False, help=_LAST_LABEL)
    ] = "true"
    u: options.U = None
    id: options.Id = None

    def get_arguments(self) -> dict[str, Any]:
        mode = self.include_last_label
        return vars(self) | {"include_last_label": {"true": True, "false": False}.get(mode, mode)}


class PredictionRun:
    """The steps that the prediction commands of all tasks share."""

    def __init__(
        self,
        task: str,
        source: str,
        calibration: str,
        reading: options.ReadOptions,
        destination: options.OutputOptions,
    ) -> None:
        self.location, self._destination = resolve_input(source), destination
        table_location, self._table = read_stored_table(calibration, "calibration", reading)
        self._target = resolve_output(destination.out, [self.location, table_location])
        self.stored = Calibration(self._table, task)
        self.settings = self.stored.settings
        self.groups = get_group_values(self._table, self.settings)

    def predict(
        self,
        terminal: Terminal,
        function: Callable[..., Any],
        reader: TableReader,
        timing: options.TimeOptions,
        **arguments: Any,
    ) -> None:
        """Stream the rows of `reader` through `function`, which takes the calibration."""
        predict_rows = partial(function, calibration=self._table, time=timing.time, **arguments)
        with terminal.show_progress(f"Making {self.settings.task}") as progress:
            reader.parse_numbers([arguments.get("weight") or self.settings.weight])
            time = timing.time or self.settings.time
            parse_time_columns(reader, [time], timing.time_format, self._table)
            try:
                stream_rows(progress, reader, predict_rows, self._target, self._destination)
            except pl.exceptions.InvalidOperationError:
                # A native plan reports an invalid row as a failed cast, with a truncated value.
                # An eager call on that row raises the InputError.
                for batch in reader.build_frame().collect_batches():
                    predict_rows(batch)
                raise
        print_write_summary(terminal, progress.row_count, self._target)


def run_sets(
    terminal: Terminal,
    source: options.Source,
    calibration: options.CalibrationPath,
    destination: options.OutputOptions,
    model: options.LayoutOptions,
    reading: options.ReadOptions,
    draws: DrawOptions,
    timing: options.TimeOptions,
    alpha: options.CalibratedAlphas = None,
    non_empty: Annotated[
        bool, define_flag("--non-empty", "Add the top label to a set that would be empty.")
    ] = False,
    unseen: options.Unseen = "all",
    weight: options.Weight = None,
    name: options.Name = "prediction_set",
    output: Annotated[
        Literal["list", "mask"],
        define_option("A list of labels, or a Boolean column for each class."),
    ] = "list",
) -> None:
    """Add each row's prediction set. The columns are resolved as at calibration."""
    run = PredictionRun("sets", source, calibration, reading, destination)
    reader, arguments = open_new_rows(run.location, reading, model, run.settings, run.groups)
    reader.parse_numbers([draws.u])
    validate_new_columns(reader, [name])
    reader.infer_types([draws.id])
    arguments |= {"alpha": parse_alphas(alpha), "non_empty": non_empty, "unseen": unseen}
    arguments |= {"name": name, "output": output, "weight": weight, **draws.get_arguments()}
    run.predict(terminal, cp.sets, reader, timing, **arguments)


def run_predict_intervals(
    terminal: Terminal,
    source: options.Source,
    calibration: options.CalibrationPath,
    destination: options.OutputOptions,
    model: options.IntervalColumnOptions,
    reading: options.ReadOptions,
    timing: options.TimeOptions,
    alpha: options.CalibratedAlphas = None,
    unseen: options.Unseen = "all",
    weight: options.Weight = None,
    name: Annotated[
        str, define_option("The start of the new columns' names.", "TEXT")
    ] = "interval",
) -> None:
    """Add each row's prediction interval. The columns are resolved as at calibration."""
    validate_no_percent(reading)
    run = PredictionRun("intervals", source, calibration, reading, destination)
    inputs = {**run.settings.inputs, **{role: name for role, name in vars(model).items() if name}}
    reader = open_rows(run.location, reading, [*inputs.values(), *run.groups.columns])
    reader.parse_numbers(inputs.values())
    match_groups(reader, run.groups)
    alphas = parse_alphas(alpha)
    levels = run.stored.select_levels(alphas)
    for level in levels:
        validate_new_columns(reader, get_bound_columns(name, level.alpha if levels[1:] else None))
    arguments = vars(model) | {"alpha": alphas, "unseen": unseen, "weight": weight, "name": name}
    run.predict(terminal, _predict_checked_intervals, reader, timing, **arguments)


def _predict_checked_intervals[F: (pl.DataFrame, pl.LazyFrame)](rows: F, **arguments: Any) -> F:
    """Only an eager call detects swapped quantile columns, so run one on the first rows."""
    cp.predict_intervals(rows.lazy().head(_SAMPLE_ROWS).collect(), **arguments)
    return cp.predict_intervals(rows, **arguments)


def run_predict_decisions(
    terminal: Terminal,
    source: options.Source,
    calibration: options.CalibrationPath,
    destination: options.OutputOptions,
    model: options.LayoutOptions,
    reading: options.ReadOptions,
    timing: options.TimeOptions,
    alpha: options.CalibratedAlphas = None,
    unseen: options.UnseenWithoutPooling = "all",
    name: options.Name = "decision",
) -> None:
    """Add each row's decision, which is null where the row is not decided."""
    run = PredictionRun("decisions", source, calibration, reading, destination)
    reader, arguments = open_new_rows(run.location, reading, model, run.settings, run.groups)
    if run.settings.multi_label:
        parse_class_lists(reader, [run.settings.label], run.stored.layout.classes)
    validate_new_columns(reader, [name])
    arguments |= {"alpha": parse_alphas(alpha), "unseen": unseen, "name": name}
    run.predict(terminal, cp.predict_decisions, reader, timing, **arguments)


def run_p_values(
    terminal: Terminal,
    source: options.Source,
    scores: Annotated[str, define_option("The table that calibration-scores wrote.", "TABLE")],
    destination: options.OutputOptions,
    model: options.LayoutOptions,
    reading: options.ReadOptions,
    draws: DrawOptions,
    smoothed: Annotated[
        bool, define_flag("--smoothed", "Break ties by the draw from --u or --id.")
    ] = False,
    unseen: options.UnseenWithoutPooling = "all",
    name: options.Name = "p_values",
) -> None:
    """Add each label's p-value, and the row's confidence and credibility."""
    location = resolve_input(source)
    table_location, table = read_stored_table(scores, "table of calibration scores", reading)
    target = resolve_output(destination.out, [location, table_location])
    stored = StoredScores(table)
    with terminal.show_progress("Computing p-values") as progress:
        reader, arguments = open_new_rows(location, reading, model, stored.settings, stored.groups)
        reader.parse_numbers([draws.u])
        validate_new_columns(reader, [name, "confidence", "credibility"])
        reader.infer_types([draws.id])
        arguments |= {"smoothed": smoothed, "unseen": unseen, "name": name, **draws.get_arguments()}
        stream_rows(
            progress,
            reader,
            lambda rows: cp.p_values(rows, table, **arguments),
            target,
            destination,
        )
    print_write_summary(terminal, progress.row_count, target)
