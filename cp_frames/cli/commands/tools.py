"""Commands for sample-size planning, reshaping and SQL installation."""

from pathlib import Path
from typing import Annotated

import polars as pl
import typer

import cp_frames as cp
from cp_frames._io.databases import open_transaction
from cp_frames._io.locations import resolve_input
from cp_frames._io.writing import resolve_output
from cp_frames.cli import options
from cp_frames.cli.inputs import open_rows
from cp_frames.cli.options import OutputOptions, ReadOptions, StringList, define_option, split_items
from cp_frames.cli.outputs import print_write_summary, stream_rows
from cp_frames.cli.terminal import Terminal
from cp_frames.integrations.duckdb import install, script


def run_calibration_size(
    terminal: Terminal,
    alpha: Annotated[float, define_option("The miscoverage rate.")] = 0.1,
    delta: Annotated[float | None, define_option("The probability of a larger shortfall.")] = None,
    tolerance: Annotated[float | None, define_option("How far coverage may fall short.")] = None,
) -> None:
    """Print how many calibration rows a group or class needs."""
    row_count = cp.calibration_size(alpha, delta=delta, tolerance=tolerance)
    terminal.finish(str(row_count), n_rows=row_count)


def run_from_long(
    terminal: Terminal,
    source: options.Source,
    output: OutputOptions,
    reading: ReadOptions,
    id: Annotated[
        StringList, define_option("The columns that name a row. Default: id.", "COLUMNS")
    ] = None,
    class_: Annotated[str, define_option("The column of classes.", "COLUMN", "--class")] = "class",
    probability: Annotated[
        str, define_option("The column of probabilities.", "COLUMN")
    ] = "probability",
    classes: Annotated[
        StringList, define_option("The classes. Default: those in the data.", "NAMES")
    ] = None,
) -> None:
    """Turn a row for each id and class into a row for each id, ready for --probs probability."""
    location, ids = resolve_input(source), split_items(id) or ["id"]
    target = resolve_output(output.out, [location])

    def pivot_rows(rows: pl.LazyFrame) -> pl.LazyFrame:
        return cp.from_long(rows, ids, class_, probability, classes=split_items(classes))

    with terminal.show_progress("Pivoting") as progress:
        reader = open_rows(location, reading, [*ids, class_, probability])
        reader.parse_probabilities([probability], percent=reading.percent)
        reader.parse_key(class_, split_items(classes) or (), infer_type=False)
        stream_rows(progress, reader, pivot_rows, target, output)
    print_write_summary(terminal, progress.row_count, target)


def run_sql(
    terminal: Terminal,
    database: Annotated[
        str | None, typer.Argument(metavar="DATABASE", help="A DuckDB file, new or existing.")
    ] = None,
) -> None:
    """Print the SQL macros, or install them in a DuckDB database."""
    if database is not None:
        with open_transaction(Path(database).absolute()) as connection:
            install(connection)
        terminal.finish(f"Installed the macros in {database!r}.", out=database)
    elif terminal.as_json:
        terminal.finish("", sql=script())
    else:
        print(script(), end="")
