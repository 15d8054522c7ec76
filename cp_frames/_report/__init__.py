"""The gate's verdict as one HTML page."""

import os
from collections.abc import Mapping
from typing import Unpack

import polars as pl

from cp_frames._core.extras import import_extra
from cp_frames._core.frames import AnyFrame, accept_foreign_frames
from cp_frames._core.options import validate_choice, validate_option_names
from cp_frames._gate.backends import PolarsBackend
from cp_frames._gate.evaluation import Gate, GateOptions
from cp_frames._gate.monitor import Monitor
from cp_frames._io.atomic import replace_atomically
from cp_frames.errors import InputError, Option


@accept_foreign_frames
def report(
    frame: AnyFrame,
    calibration: AnyFrame | None,
    path: str | os.PathLike[str],
    *,
    title: str = "Coverage report",
    sources: Mapping[str, str] | None = None,
    monitor: bool = False,
    previous: AnyFrame | None = None,
    **options: Unpack[GateOptions],
) -> pl.DataFrame:
    """Run `check`, write its verdict as a self-contained page, and return its report.

    On any error, an existing file at `path` is unchanged.

    Args:
        frame: Rows with sets, intervals or decisions, and true labels. A LazyFrame is read now.
        calibration: The table that made them. With None, pass `label` and `alpha`.
        path: The HTML file to write.
        title: The page's title.
        sources: Where the data came from, such as {"Input": "scored.parquet"}, for the page.
        monitor: Run `monitor_coverage` instead of `check`, and chart every period.
        previous: As in `monitor_coverage`. It needs `monitor`.
        options: As in `check`. Rows with a null label count as unchecked.

    Returns:
        The report of `check` or of the monitor. A failure raises nothing: pass it to `holds`.

    Raises:
        InputError: `check` rejects the input, or `path` cannot be written.
        ImportError: The `plot` extra is not installed.
    """
    validate_option_names(options, GateOptions.__annotations__)
    validate_choice("monitor", monitor, [True, False])
    if previous is not None and not monitor:
        raise InputError(
            "previous_without_monitor",
            t"{'previous':option} has no effect without {Option('monitor', True)}. Pass both.",
        )
    for module in ("altair", "vl_convert", "jinja2"):
        import_extra(module, "plot")
    from cp_frames._report.figures import build_figures
    from cp_frames._report.page import render_page

    if isinstance(calibration, pl.LazyFrame):
        calibration = calibration.collect()
    with replace_atomically(path) as temporary_path:
        backend = PolarsBackend(frame)
        gate = (
            Monitor(backend, calibration, previous, **options)
            if monitor
            else Gate(backend, calibration, **options)
        )
        checked = gate.evaluate()
        mismatch = str(gate.mismatch) if gate.mismatch else None
        charts = build_figures(checked, frame, calibration, gate.spec, options)
        temporary_path.write_text(
            render_page(checked, gate, calibration, mismatch, charts, title, sources or {}),
            encoding="utf-8",
        )
    return checked
