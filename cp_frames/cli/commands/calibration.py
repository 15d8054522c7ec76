"""Commands that read labelled calibration rows."""

from collections.abc import Callable
from functools import partial
from typing import Annotated, Any, Literal

import polars as pl

import cp_frames as cp
from cp_frames._calibration.table import Calibration
from cp_frames._core.periods import align_times
from cp_frames._io.locations import resolve_input
from cp_frames._io.reading import TableReader
from cp_frames._io.writing import resolve_output, validate_lossless_format, write_table
from cp_frames._regression.inputs import IntervalMethod, Side
from cp_frames._risk.rules import RISKS, Risk
from cp_frames.cli import options
from cp_frames.cli.inputs import (
    open_labelled_numbers,
    open_labelled_rows,
    parse_time_columns,
    read_previous,
)
from cp_frames.cli.options import define_flag, define_option, parse_alphas, split_items
from cp_frames.cli.outputs import print_write_summary, stream_rows, validate_new_columns
from cp_frames.cli.tables import print_table
from cp_frames.cli.terminal import Terminal
from cp_frames.errors import InputError

PerClassFlag = Annotated[bool, define_flag("--per-class", "A threshold for each true class.")]


class CalibrationRun:
    """The steps that the calibrate commands of all tasks share."""

    def __init__(
        self,
        terminal: Terminal,
        source: str,
        reading: options.ReadOptions,
        dating: options.DatingOptions,
        output: options.TableOptions,
    ) -> None:
        self._terminal, self._dating, self._output = terminal, dating, output
        self.location = resolve_input(source)
        self._target = None if output.out is None else resolve_output(output.out, [self.location])
        if self._target is not None:
            validate_lossless_format(self._target, "calibration")
        self._previous = read_previous(dating.previous, "calibration", reading)

    def calibrate(
        self, function: Callable[..., pl.LazyFrame], reader: TableReader, **arguments: Any
    ) -> None:
        """Call `function` on the rows of `reader`, then write and print its table."""
        dating, previous = self._dating, self._previous
        with self._terminal.show_progress("Calibrating"):
            reader.parse_numbers([arguments.get("weight")])
            arguments |= vars(dating)
            time_format, _ = arguments.pop("time_format"), arguments.pop("previous")
            times = [dating.time, arguments.get("label_time")]
            parse_time_columns(reader, times, time_format, previous)
            if (unit := arguments.get("unit")) is not None:
                reader.parse_key(unit, infer_type=False)
            rows = reader.build_frame()
            if previous is None:
                table = function(rows, **arguments).collect()
            elif arguments.get("window") is not None:
                table = function(rows, previous=previous, **arguments).collect()
            else:
                table = _stack_calibrations(previous, function(rows, **arguments).collect())
            if self._target is not None:
                write_table(table.lazy(), self._target)
        self._print_thresholds(table, is_dated=dating.time is not None)

    def _print_thresholds(self, table: pl.DataFrame, *, is_dated: bool) -> None:
        target, displayed = self._target, table
        message = f"Wrote the calibration to {target}." if target else "Not saved: pass --out."
        if is_dated and (date_count := table["valid_from"].n_unique()) > 1:
            displayed = table.filter(pl.col("valid_from") == pl.col("valid_from").max())
            message = f"The latest of {date_count:,} dated calibrations is shown.\n{message}"
        keys = table.columns[: table.columns.index("for_class")]
        keys += ["for_class"] if table["for_class"].count() else []
        optional = ["cp_rows_needed", "cp_adapted_alpha", "cp_n_effective", "cp_cluster"]
        print_table(
            self._terminal,
            displayed,
            [*keys, "alpha", "n_cal", "threshold"],
            [*optional, "cp_design_effect"],
            self._output.max_rows,
        )
        rows = table.drop("cp_steps", "cp_settings", "cp_format", "cp_drift")
        self._terminal.finish(message, out=self._output.out, rows=rows)


def _stack_calibrations(previous: pl.DataFrame, table: pl.DataFrame) -> pl.DataFrame:
    """Append the dated `table` to the history `previous`, and validate the result."""
    if Calibration(previous).instants is None or previous.columns != table.columns:
        raise InputError(
            "previous_not_stackable",
            t"The table in {'previous':option} and the new calibration must both be dated, with "
            t"{'time':option} and {'valid_from':option}, and have the same {'by':option}.",
        )
    dates = align_times(table["valid_from"], previous.schema["valid_from"], "valid_from")
    history = pl.concat([previous, table.with_columns(dates)], how="vertical_relaxed")
    Calibration(history)
    return history


def run_calibrate(
    terminal: Terminal,
    source: options.Source,
    label: options.Label,
    model: options.LabelledLayoutOptions,
    scoring: options.ScoringOptions,
    reading: options.ReadOptions,
    groups: options.GroupOptions,
    dating: options.RollingOptions,
    output: options.TableOptions,
    per_class: PerClassFlag = False,
    per_class_mode: Annotated[
        Literal["max", "clustered"] | None,
        define_option(
            "The largest class threshold for all, or one for each cluster of similar classes."
        ),
    ] = None,
    delta: options.Delta = None,
    weight: options.Weight = None,
    unit: options.Unit = None,
    allow_worse_than_chance: options.AllowWorseThanChance = False,
) -> None:
    """Compute thresholds for sets, from labelled rows that the model was not trained on."""
    run = CalibrationRun(terminal, source, reading, dating, output)
    reader, arguments = open_labelled_rows(
        run.location, reading, model, label, groups.columns, scoring
    )
    arguments |= {"delta": delta, "weight": weight, "unit": unit, **groups.get_arguments()}
    arguments["per_class"] = per_class_mode or per_class
    arguments["allow_worse_than_chance"] = allow_worse_than_chance
    run.calibrate(cp.calibrate, reader, label=label, **arguments)


def run_calibrate_intervals(
    terminal: Terminal,
    source: options.Source,
    label: options.Label,
    model: options.IntervalColumnOptions,
    reading: options.ReadOptions,
    groups: options.GroupOptions,
    dating: options.RollingOptions,
    output: options.TableOptions,
    method: Annotated[
        IntervalMethod | None, define_option("The score. Default: as the columns imply.")
    ] = None,
    side: Annotated[Side, define_option("Which bounds to compute.")] = "both",
    alpha: options.Alphas = None,
    delta: options.Delta = None,
    weight: options.Weight = None,
    unit: options.Unit = None,
    lower_limit: Annotated[float | None, define_option("The smallest possible true value.")] = None,
    upper_limit: Annotated[float | None, define_option("The largest possible true value.")] = None,
) -> None:
    """Compute thresholds for intervals, from labelled rows that the model was not trained on."""
    run = CalibrationRun(terminal, source, reading, dating, output)
    reader = open_labelled_numbers(run.location, reading, model, label, groups.columns)
    arguments = vars(model) | groups.get_arguments()
    arguments |= {"method": method, "side": side, "alpha": parse_alphas(alpha or ["0.1"])}
    arguments |= {"delta": delta, "weight": weight, "unit": unit}
    arguments |= {"lower_limit": lower_limit, "upper_limit": upper_limit}
    run.calibrate(cp.calibrate_intervals, reader, label=label, **arguments)


def run_calibrate_risk(
    terminal: Terminal,
    source: options.Source,
    label: options.Label,
    model: options.LabelledLayoutOptions,
    reading: options.ReadOptions,
    dating: options.DatingOptions,
    output: options.TableOptions,
    risk: Annotated[
        Risk, define_option(f"The error rate to bound: {', '.join(RISKS)}.", "NAME")
    ] = "selective_error",
    alpha: Annotated[
        options.StringList, define_option("One or more accepted risks. Default: 0.1.", "LEVELS")
    ] = None,
    delta: Annotated[
        str,
        define_option(
            "The probability that the risk exceeds alpha, or none to bound its mean.", "PROBABILITY"
        ),
    ] = "0.05",
    by: options.By = None,
    positive: Annotated[
        str | None, define_option("The positive class of a two-class risk.", "CLASS")
    ] = None,
    unit: options.Unit = None,
) -> None:
    """Compute the probability that a decision needs for its risk to be at most alpha."""
    run, groups = CalibrationRun(terminal, source, reading, dating, output), split_items(by) or []
    reader, arguments = open_labelled_rows(
        run.location, reading, model, label, groups, allow_label_lists=risk == "false_negative_rate"
    )
    arguments |= {"risk": risk, "alpha": parse_alphas(alpha or ["0.1"]), "by": groups}
    arguments |= {"delta": _parse_delta(delta), "positive": positive, "unit": unit}
    run.calibrate(cp.calibrate_risk, reader, label=label, **arguments)


def _parse_delta(text: str) -> float | None:
    try:
        return None if text.lower() == "none" else float(text)
    except ValueError as error:
        raise InputError(
            "delta_not_numeric", t"{'delta':option} takes a number or none; got {text!r}."
        ) from error


def run_scores(
    terminal: Terminal,
    source: options.Source,
    label: options.Label,
    model: options.LabelledLayoutOptions,
    scoring: options.ScoringOptions,
    reading: options.ReadOptions,
    output: options.OutputOptions,
    name: options.Name = "score",
) -> None:
    """Add the true label's score to each row."""
    location = resolve_input(source)
    target = resolve_output(output.out, [location])
    with terminal.show_progress("Scoring") as progress:
        reader, arguments = open_labelled_rows(location, reading, model, label, (), scoring)
        validate_new_columns(reader, [name])
        add_scores = partial(cp.scores, label=label, name=name, **arguments)
        stream_rows(progress, reader, add_scores, target, output)
    print_write_summary(terminal, progress.row_count, target)


def run_calibration_scores(
    terminal: Terminal,
    source: options.Source,
    label: options.Label,
    model: options.LabelledLayoutOptions,
    scoring: options.ScoringOptions,
    reading: options.ReadOptions,
    out: options.Out,
    by: options.By = None,
    per_class: PerClassFlag = False,
    allow_worse_than_chance: options.AllowWorseThanChance = False,
) -> None:
    """Store the sorted scores of labelled rows, which p-values needs."""
    location, groups = resolve_input(source), split_items(by) or []
    target = resolve_output(out, [location])
    validate_lossless_format(target, "table of calibration scores")
    with terminal.show_progress("Scoring"):
        reader, arguments = open_labelled_rows(location, reading, model, label, groups, scoring)
        arguments |= {"per_class": per_class, "allow_worse_than_chance": allow_worse_than_chance}
        table = cp.calibration_scores(reader.build_frame(), label, by=groups, **arguments).collect()
        write_table(table.lazy(), target)
    print_write_summary(terminal, table.height, target)
