"""Write result rows and reports to an output table."""

from collections.abc import Callable, Sequence

import polars as pl

from cp_frames._core.frames import AnyFrame
from cp_frames._io.databases import get_sql_types
from cp_frames._io.locations import Location
from cp_frames._io.reading import TableReader
from cp_frames._io.writing import resolve_output, write_table
from cp_frames.cli.options import OutputOptions, TableOptions
from cp_frames.cli.terminal import Progress, Terminal
from cp_frames.errors import InputError

EXIT_BLOCKED = 1

_BUFFERED_ROWS = 60_000
_MIN_BATCH_ROWS = 5_000


def compute_report(
    terminal: Terminal,
    activity: str,
    output: TableOptions,
    inputs: Sequence[Location],
    build_report: Callable[[], AnyFrame],
) -> pl.DataFrame:
    """Validate `output.out`, then collect the report and write it there."""
    target = None if output.out is None else resolve_output(output.out, inputs)
    with terminal.show_progress(activity):
        report = build_report().lazy().collect()
    if target is not None:
        write_table(report.lazy(), target, spreadsheet=True)
    return report


def stream_rows(
    progress: Progress,
    reader: TableReader,
    transform: Callable[[pl.LazyFrame], pl.LazyFrame],
    target: Location,
    output: OutputOptions,
) -> None:
    """Apply `transform` to the rows of `reader`, and stream the result to `target`."""
    if output.spreadsheet and target.format != "csv":
        raise InputError(
            "spreadsheet_not_csv",
            t"{'spreadsheet':option} has no effect on {target.address!r}. Drop it, or write CSV.",
        )
    if target.format != "csv":
        reader.infer_types(reader.schema)
    result = transform(reader.build_frame())
    validate_has_rows(reader)
    types = {}
    if reader.location.format == target.format == "duckdb":
        output_schema = result.collect_schema()
        types = {
            name: sql_type
            for name, sql_type in get_sql_types(reader.location).items()
            if output_schema.get(name) == reader.schema[name]
        }
    # Each thread keeps several batches in flight, so more threads get smaller ones.
    batch_rows = max(_MIN_BATCH_ROWS, _BUFFERED_ROWS // pl.thread_pool_size())
    with pl.Config(streaming_chunk_size=batch_rows):
        write_table(
            progress.count_rows(result), target, spreadsheet=output.spreadsheet, sql_types=types
        )


def validate_has_rows(reader: TableReader) -> None:
    if reader.sample.is_empty():
        raise InputError(
            "input_has_no_rows",
            t"{reader.location.address!r} has no rows. Check the step that wrote it.",
        )


def validate_new_columns(reader: TableReader, names: Sequence[str]) -> None:
    if columns := [name for name in names if name in reader.schema]:
        raise InputError(
            "output_column_in_input",
            t"{reader.location.address!r} already has the column {columns:list}, which would be "
            t"replaced. Rename it, or name the new column with {'name':option}.",
        )


def print_write_summary(terminal: Terminal, row_count: int, target: Location) -> None:
    message = f"Wrote {row_count:,} row{'' if row_count == 1 else 's'} to {target}."
    terminal.finish(message, n_rows=row_count, out=target.address)
