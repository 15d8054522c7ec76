"""Print a table with as many columns as fit, and no truncated value."""

import shutil
import sys
from collections.abc import Sequence

import polars as pl

from cp_frames._core.formatting import is_first_midnight
from cp_frames.cli.terminal import Terminal, escape_control_codes

_COLUMN_GAP = 2
_DEFAULT_WIDTH = 160
_STYLES = {
    **dict.fromkeys(("fail", "drift"), "bold red"),
    **dict.fromkeys(("too_few_rows", "within_noise"), "yellow"),
    **dict.fromkeys(("pass", "stable"), "green"),
}


def print_table(
    terminal: Terminal,
    table: pl.DataFrame,
    required: Sequence[str],
    optional: Sequence[str],
    max_rows: int,
) -> None:
    """Print `max_rows` rows (0 for all), with each non-null `optional` column that still fits."""
    if terminal.as_json:
        return
    from rich.cells import cell_len
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

    rows = table.head(max_rows or table.height)
    free_width = shutil.get_terminal_size((_DEFAULT_WIDTH, 0)).columns + _COLUMN_GAP
    columns = {}
    non_null = [name for name in optional if name in table.columns and table[name].count()]
    for name in dict.fromkeys([*required, *non_null]):
        texts = [escape_control_codes(name), *_format_values(rows[name])]
        width = max(map(cell_len, texts)) + _COLUMN_GAP
        if name in required or width <= free_width:
            styles = _STYLES if name == "status" else {}
            columns[name] = [Text(text, styles.get(text, "")) for text in texts]
            free_width -= width
    names = [name for name in table.columns if name in columns]
    headers, *records = zip(*(columns[name] for name in names), strict=True)
    grid = Table(box=None, pad_edge=False, show_header=free_width >= 0)
    if free_width >= 0:
        for name, header in zip(names, headers, strict=True):
            grid.add_column(header, justify="right" if table[name].dtype.is_numeric() else "left")
    for record in records:
        if free_width >= 0:
            grid.add_row(*record)
        else:  # The required columns do not fit, so print one value per line.
            lines = (
                header + ": " + text + "\n" for header, text in zip(headers, record, strict=True)
            )
            grid.add_row(Text().join(lines))
    console = Console(width=sys.maxsize)
    # On a closed stdout, Rich would exit with status 1, which means that coverage fails.
    with console.capture() as capture:
        console.print(grid)
    print(*map(str.rstrip, capture.get().splitlines()), sep="\n")
    if rows.height < table.height:
        print(f"and {table.height - rows.height:,} more: see --max-rows 0, --out or --json")


def _format_values(column: pl.Series) -> list[str]:
    values = column.to_list()
    if column.dtype.is_float() and column.name != "alpha":
        return [
            "-" if value is None else format(value, ".1e" if 0 < abs(value) < 1e-4 else ".4f")
            for value in values
        ]
    if all(value is None or is_first_midnight(value) for value in values):
        values = [value and value.date() for value in values]
    return ["-" if value is None else escape_control_codes(str(value)) or "''" for value in values]
