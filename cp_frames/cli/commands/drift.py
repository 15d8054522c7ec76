"""The command that tests unlabelled rows for drift."""

from typing import Annotated

import polars as pl

import cp_frames as cp
from cp_frames._calibration.table import Calibration
from cp_frames._classification.set_columns import get_alpha_column, get_mask_columns
from cp_frames._core.columns import select_column
from cp_frames._gate.explanation import build_explanation
from cp_frames._io.locations import resolve_input
from cp_frames._io.reading import TableReader
from cp_frames._regression.prediction import get_bound_columns
from cp_frames.cli import inputs, options
from cp_frames.cli.messages import STYLE
from cp_frames.cli.options import define_flag, define_option
from cp_frames.cli.outputs import EXIT_BLOCKED, compute_report, validate_has_rows
from cp_frames.cli.tables import print_table
from cp_frames.cli.terminal import Terminal


def run_detect_drift(
    terminal: Terminal,
    source: options.Source,
    calibration: options.CalibrationPath,
    timing: options.TimeOptions,
    reading: options.ReadOptions,
    output: options.TableOptions,
    every: options.Every = None,
    unit: options.CalibratedUnit = None,
    alpha: Annotated[float | None, define_option("Whose sets or intervals to measure.")] = None,
    false_alarm: Annotated[
        float, define_option("The probability of ever reporting drift where there is none.")
    ] = 0.01,
    block: Annotated[
        bool, define_flag("--block", "Exit with 1 on drift in a group's latest period.")
    ] = False,
) -> int:
    """Test whether the model's outputs are distributed as at calibration. Needs no labels."""
    location = resolve_input(source)
    table_location, table = inputs.read_stored_table(calibration, "calibration", reading)
    stored = Calibration(table)
    time, groups = (
        timing.time or stored.settings.time,
        inputs.get_group_values(table, stored.settings),
    )

    def build_report() -> pl.LazyFrame:
        expected = [*inputs.get_model_columns(stored), *groups.columns, time]
        reader = inputs.open_rows(location, reading, expected)
        validate_has_rows(reader)
        inputs.parse_time_columns(reader, [time], timing.time_format, table)
        inputs.parse_model_outputs(reader, stored, reading)
        inputs.match_groups(reader, groups)
        _parse_predictions(reader, stored)
        return cp.detect_drift(
            reader.build_frame(),
            table,
            time=timing.time,
            every=every,
            unit=unit,
            alpha=alpha,
            false_alarm=false_alarm,
            block=block,
        )

    report = compute_report(terminal, "Testing", output, [location, table_location], build_report)
    keys = report.columns[: report.columns.index("n_rows")]
    series = list(map(select_column, keys if time is None else keys[:-1]))
    latest = report.unique(series, keep="last", maintain_order=True) if series else report.tail(1)
    has_drift = pl.col("status") == "drift"
    optional = ["since", "p_value", "mean_size", "mean_width"]
    optional += [f"fraction_below_p{point}" for point in (50, 10, 90)]
    displayed = latest.sort(~has_drift, maintain_order=True)
    print_table(terminal, displayed, [*keys, "n_rows", "status"], optional, output.max_rows)
    terminal.finish(
        STYLE.render(build_explanation(report)),
        drift=latest.select(has_drift.any()).item(),
        holds=cp.holds(report),
        out=output.out,
        rows=latest,
    )
    return 0 if cp.holds(report) else EXIT_BLOCKED


def _parse_predictions(reader: TableReader, stored: Calibration) -> None:
    """Parse any sets or bounds under their default names, whose mean size the report shows."""
    for alpha in [None, *(level.alpha for level in stored.levels)]:
        if stored.settings.task == "intervals":
            reader.parse_numbers(get_bound_columns("interval", alpha))
        else:
            name = "prediction_set" if alpha is None else get_alpha_column("prediction_set", alpha)
            reader.parse_sets([name])
            reader.infer_types(get_mask_columns(name, stored.layout.classes))
