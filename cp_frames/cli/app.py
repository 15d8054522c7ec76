"""The Typer application."""

import dataclasses
import inspect
from collections.abc import Callable
from typing import Annotated, Any

import typer
from typer.core import TyperGroup

from cp_frames.cli.commands import calibration, comparison, drift, gate, prediction, tools
from cp_frames.cli.config import load_config
from cp_frames.cli.options import OUTPUT_PANEL, define_flag
from cp_frames.cli.terminal import Terminal

type Command = Callable[..., int | None]

COMMANDS: dict[str, Command] = {
    "calibrate": calibration.run_calibrate,
    "sets": prediction.run_sets,
    "calibrate-intervals": calibration.run_calibrate_intervals,
    "predict-intervals": prediction.run_predict_intervals,
    "calibrate-risk": calibration.run_calibrate_risk,
    "predict-decisions": prediction.run_predict_decisions,
    "coverage": gate.run_coverage,
    "check": gate.run_check,
    "monitor-coverage": gate.run_monitor_coverage,
    "detect-drift": drift.run_detect_drift,
    "report": gate.run_report,
    "compare": comparison.run_compare,
    "scores": calibration.run_scores,
    "calibration-scores": calibration.run_calibration_scores,
    "p-values": prediction.run_p_values,
    "calibration-size": tools.run_calibration_size,
    "from-long": tools.run_from_long,
    "sql": tools.run_sql,
}

_Json = Annotated[bool, define_flag("--json", "Print one JSON object.", OUTPUT_PANEL)]


def _apply_config(context: typer.Context, path: str | None) -> None:
    if path is not None:
        load_config(context, path, COMMANDS)


_Config = Annotated[
    str | None,
    typer.Option(
        help="Read options from this command's table in a TOML file.",
        metavar="FILE.toml",
        callback=_apply_config,
        is_eager=True,
    ),
]


def build_app(command_name: str = "") -> TyperGroup:
    """Build the application. For a fast start, a valid `command_name` is the only command."""
    app = typer.Typer(
        add_completion=False, context_settings={"help_option_names": ["-h", "--help"]}
    )
    app.callback()(_run_root_command)
    for name in [command_name] if command_name in COMMANDS else COMMANDS:
        app.command(name)(_expand_option_groups(COMMANDS[name]))
    return typer.main.get_group(app)


def _print_version(is_requested: bool) -> None:
    if is_requested:
        from importlib.metadata import version

        print(version("cp-frames"))
        raise typer.Exit


def _run_root_command(
    version: Annotated[
        bool,
        typer.Option("--version", callback=_print_version, metavar=" ", help="Print the version."),
    ] = False,
) -> None:
    """Conformal sets, intervals and decisions from stored predictions, and a gate on them.

    A table is a .parquet, .csv, .tsv or .jsonl file, or database.duckdb:table. An input may also
    be a .json, .arrow or .xlsx file, or a glob pattern.

    Exit status: 0 holds, 1 fails or is unverified, 2 bad input or any other error.
    """


def _expand_option_groups(command: Command) -> Command:
    """Typer has no shared options, so each field of a dataclass argument becomes an option."""
    declared = inspect.signature(command).parameters
    groups = {
        name: inspect.signature(declared[name].annotation).parameters
        for name, parameter in declared.items()
        if dataclasses.is_dataclass(parameter.annotation) and parameter.annotation is not Terminal
    }

    def run_command(
        context: typer.Context, json: bool, config: str | None, **values: Any
    ) -> int | None:
        for name, fields in groups.items():
            values[name] = declared[name].annotation(
                **{field: values.pop(field) for field in fields}
            )
        return command(terminal=context.obj, **values)

    keyword = inspect.Parameter.KEYWORD_ONLY
    parameters = [
        inspect.Parameter("context", keyword, annotation=typer.Context),
        *(
            parameter.replace(kind=keyword)
            for name in declared
            if name != "terminal"
            for parameter in groups.get(name, {name: declared[name]}).values()
        ),
        inspect.Parameter("config", keyword, annotation=_Config, default=None),
        inspect.Parameter("json", keyword, annotation=_Json, default=False),
    ]
    run_command.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    run_command.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    run_command.__doc__ = command.__doc__
    return run_command
