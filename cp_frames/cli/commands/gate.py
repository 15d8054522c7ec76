"""Commands that compare predictions with true labels."""

from dataclasses import dataclass
from typing import Annotated

import polars as pl

import cp_frames as cp
from cp_frames._gate.explanation import (
    IS_GROUP_ROW,
    build_explanation,
    count_checked_rows,
    get_blocking_rows,
    get_group_columns,
    is_unverified,
)
from cp_frames._gate.latest_periods import is_monitor_report, select_latest_periods
from cp_frames._gate.rules import RuleName
from cp_frames._io.atomic import replace_atomically
from cp_frames._io.stored_reports import update_stored_report
from cp_frames._io.writing import resolve_html_output, resolve_output
from cp_frames.cli import options
from cp_frames.cli.inputs import read_previous
from cp_frames.cli.messages import STYLE
from cp_frames.cli.options import define_flag, define_option
from cp_frames.cli.outputs import EXIT_BLOCKED, compute_report
from cp_frames.cli.scored_input import ReportingOptions, ScoredInput
from cp_frames.cli.selection import SelectionOptions
from cp_frames.cli.tables import print_table
from cp_frames.cli.terminal import Terminal
from cp_frames.errors import InputError

_GATE_PANEL = "Gate"
_STATUS_ORDER = pl.Enum(["fail", "too_few_rows", "within_noise", "pass"])
_TASK_COLUMNS = ("mean_size", "mean_width")
# Decisions show their risk against alpha, in place of its complement, the coverage.
_COVERAGE_COLUMNS = ("coverage", "coverage_low", "coverage_high", "target", "lowest_passing")

PreviousReport = Annotated[
    str | None,
    define_option(
        "The last report of monitor-coverage, so that TABLE needs only new rows.", "TABLE"
    ),
]


@dataclass
class GatingOptions:
    rule: Annotated[
        RuleName, define_option("The rule that evaluates a group.", panel=_GATE_PANEL)
    ] = "test"
    tolerance: Annotated[
        float | None,
        define_option(
            "How far coverage may fall short. Default: 0.05 under test, else 0.", panel=_GATE_PANEL
        ),
    ] = None
    false_alarm: Annotated[
        float, define_option("The probability of a wrong verdict.", panel=_GATE_PANEL)
    ] = 0.01
    min_rows: Annotated[
        int, define_option("The minimum checked rows per group.", panel=_GATE_PANEL)
    ] = 30
    max_mean_size: Annotated[
        float | None, define_option("Fail groups with larger sets.", panel=_GATE_PANEL)
    ] = None
    max_mean_width: Annotated[
        float | None, define_option("Fail groups with wider intervals.", panel=_GATE_PANEL)
    ] = None
    max_unchecked: Annotated[
        float,
        define_option("Block if a larger fraction of the rows is unchecked.", panel=_GATE_PANEL),
    ] = 0.5
    strict: Annotated[
        bool, define_flag("--strict", "Also fail on groups with too few rows.", _GATE_PANEL)
    ] = False


def run_coverage(
    terminal: Terminal,
    source: options.Source,
    reporting: ReportingOptions,
    selection: SelectionOptions,
    reading: options.ReadOptions,
    output: options.TableOptions,
) -> None:
    """Report how often predictions hold the true label, and their sizes. This gives no verdict."""
    scored = ScoredInput(source, reporting, selection, reading)
    report = compute_report(
        terminal, "Counting", output, scored.locations, lambda: _measure_coverage(source, scored)
    )
    optional = [*_TASK_COLUMNS, "coverage_low", "coverage_high", "n_below", "n_above"]
    optional += ["interval_score", "share_empty", "share_single", "share_full", "design_effect"]
    _print_report(terminal, report, ["coverage"], optional, output.max_rows)
    terminal.finish("", out=output.out, rows=report)


def _measure_coverage(source: str, scored: ScoredInput) -> pl.DataFrame:
    report = cp.coverage(scored.scan_rows(), scored.calibration, **scored.arguments).collect()
    if not (
        report["n_rows"].sum() or (_has_decisions(report) and report["fraction_decided"].count())
    ):
        raise InputError(
            "input_has_no_labels",
            t"{source!r} has no labelled rows, so there is no coverage to report.",
        )
    return report


def run_check(
    terminal: Terminal,
    source: options.Source,
    reporting: ReportingOptions,
    selection: SelectionOptions,
    gating: GatingOptions,
    reading: options.ReadOptions,
    output: options.TableOptions,
) -> int:
    """Gate on coverage: exit with 0 if it holds overall and in every group, and with 1 if not."""
    scored = ScoredInput(source, reporting, selection, reading)
    arguments = scored.arguments | vars(gating)
    report = compute_report(
        terminal,
        "Checking",
        output,
        scored.locations,
        lambda: cp.check(scored.scan_rows(), scored.calibration, **arguments),
    )
    _print_statuses(terminal, report, output.max_rows)
    return _finish_check(terminal, report, scored, output.out)


def run_monitor_coverage(
    terminal: Terminal,
    source: options.Source,
    reporting: ReportingOptions,
    selection: SelectionOptions,
    gating: GatingOptions,
    reading: options.ReadOptions,
    output: options.TableOptions,
    previous: PreviousReport = None,
    history: Annotated[
        str | None,
        define_option("A report that this run reads and extends, or creates.", "FILE.parquet"),
    ] = None,
) -> int:
    """Gate on coverage period after period, with one false-alarm budget. Exits as check does."""
    scored = ScoredInput(source, reporting, selection, reading)
    arguments = scored.arguments | vars(gating)

    def run_monitor(previous_report: pl.DataFrame | None) -> pl.DataFrame:
        rows = scored.scan_rows()
        return cp.monitor_coverage(
            rows, scored.calibration, previous=previous_report, **arguments
        ).collect()

    def build_report() -> pl.DataFrame:
        if history is None:
            return run_monitor(read_previous(previous, "report of the monitor", reading))
        target = resolve_output(history, scored.locations)
        if previous is not None or target.format != "parquet":
            raise InputError(
                "invalid_history",
                t"{'history':option} takes a .parquet file, and replaces {'previous':option}.",
            )
        if not target.path.exists():
            terminal.warn(f"{target} does not exist, so this run starts a new history.")
        return update_stored_report(target.path, run_monitor)

    report = compute_report(terminal, "Monitoring", output, scored.locations, build_report)
    _print_statuses(terminal, _select_displayed_rows(report), output.max_rows)
    return _finish_check(terminal, report, scored, output.out)


def run_report(
    terminal: Terminal,
    source: options.Source,
    out: Annotated[
        str, define_option("The page to write.", "FILE.html", panel=options.OUTPUT_PANEL)
    ],
    reporting: ReportingOptions,
    selection: SelectionOptions,
    gating: GatingOptions,
    reading: options.ReadOptions,
    title: Annotated[str, define_option("The page's title.", "TEXT")] = "Coverage report",
    monitor: Annotated[
        bool, define_flag("--monitor", "Run monitor-coverage instead of check.")
    ] = False,
    previous: PreviousReport = None,
) -> int:
    """Run check, and write its verdict with charts as one HTML page. Exits as check does."""
    scored = ScoredInput(source, reporting, selection, reading)
    target = resolve_html_output(out, scored.locations)
    with terminal.show_progress("Reporting"), replace_atomically(target.path) as temporary_path:
        arguments = scored.arguments | vars(gating)
        arguments |= {"title": title, "monitor": monitor, "sources": scored.describe_sources()}
        arguments["previous"] = read_previous(previous, "report of the monitor", reading)
        checked = cp.report(scored.scan_rows(), scored.calibration, temporary_path, **arguments)
    return _finish_check(terminal, checked, scored, out, f"\nWrote {target}.")


def _has_decisions(report: pl.DataFrame) -> bool:
    return "fraction_decided" in report.columns[report.get_column_index("for_class") :]


def _select_displayed_rows(report: pl.DataFrame) -> pl.DataFrame:
    """Reduce a report of the monitor to the latest periods, without its stored counts."""
    if not is_monitor_report(report):
        return report
    return select_latest_periods(report)[:, : report.get_column_index("since") + 1]


def _finish_check(
    terminal: Terminal, report: pl.DataFrame, scored: ScoredInput, out: str | None, note: str = ""
) -> int:
    """Print the verdict of `report`, and return the exit status."""
    checked_count, row_count = count_checked_rows(report)
    verdict, join_counts = build_explanation(report), {}
    if join := scored.label_join:
        verdict += t"\n{join.describe_unmatched()}"
        join_counts["n_unmatched_rows"] = join.unmatched_row_count
        join_counts["n_unmatched_labels"] = join.unmatched_label_count
    terminal.finish(
        STYLE.render(verdict) + note,
        **join_counts,
        holds=cp.holds(report),
        unverified=is_unverified(report),
        n_checked=checked_count,
        n_total=row_count,
        out=out,
        rows=_select_displayed_rows(report),
    )
    return 0 if cp.holds(report) else EXIT_BLOCKED


def _print_statuses(terminal: Terminal, report: pl.DataFrame, max_rows: int) -> None:
    sorted_report = report.sort(IS_GROUP_ROW, maintain_order=True)
    if 0 < max_rows < report.height:
        non_blocking = report.filter(~pl.col("blocks"))
        non_blocking = non_blocking.sort(
            pl.col("status").cast(_STATUS_ORDER), "coverage", maintain_order=True
        )
        sorted_report = pl.concat([get_blocking_rows(report), non_blocking])
    optional = ["since", "target", *_TASK_COLUMNS, "p_value", "lowest_passing", "reason"]
    required = ["coverage", "status"]
    if (report["n_checked"] != report["n_rows"]).any():
        required.append("n_checked")
    if (report["scope"] == "run").any():
        required.append("scope")
    _print_report(terminal, sorted_report, required, [*optional, "design_effect"], max_rows)


def _print_report(
    terminal: Terminal,
    report: pl.DataFrame,
    required: list[str],
    optional: list[str],
    max_rows: int,
) -> None:
    excluded_counts = [name for name in ("n_unlabelled", "n_uncalibrated") if report[name].sum()]
    if _has_decisions(report):
        required = ["alpha", "risk", "fraction_decided", *required]
        required, optional = (
            [name for name in names if name not in _COVERAGE_COLUMNS]
            for names in (required, optional)
        )
    print_table(
        terminal,
        report,
        [*get_group_columns(report), "n_rows", *required, *excluded_counts],
        optional,
        max_rows,
    )
