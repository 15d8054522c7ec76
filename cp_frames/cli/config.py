"""Default values of options from a TOML file."""

import tomllib
from collections.abc import Collection
from pathlib import Path
from typing import Any

import typer

from cp_frames.cli.options import join_items
from cp_frames.errors import InputError


def load_config(context: typer.Context, path: str, command_names: Collection[str]) -> None:
    """Make the table of the context's command in the file `path` that command's defaults."""
    try:
        tables = tomllib.loads(Path(path).read_text(encoding="utf-8-sig"))
    except (OSError, ValueError) as error:
        raise InputError("invalid_config", t"{path!r} cannot be read as TOML. {error}") from error
    command = context.info_name
    # A misspelled name would otherwise weaken the gate without notice.
    if unknown := [name for name in tables if name not in command_names]:
        raise InputError(
            "unknown_config_table",
            t"{path!r} has {unknown:list}, which is no command. Put options under [{command}].",
        )
    if not isinstance(values := tables.get(command or ""), dict):
        raise InputError("missing_config_table", t"{path!r} has no table [{command}]. Add it.")
    parameters = {
        flag.removeprefix("--"): parameter
        for parameter in context.command.params
        for flag in parameter.opts
        if flag.startswith("--") and flag not in ("--config", "--json")
    }
    defaults = {}
    for key, value in values.items():
        if (parameter := parameters.get(key.replace("_", "-"))) is None:
            raise InputError(
                "unknown_config_option",
                t"{path!r} has {key!r}, which [{command}] does not take. See --help.",
            )
        defaults[parameter.name or key] = (
            _format_items(value) if parameter.multiple else _format_value(value)
        )
    context.default_map = defaults


def _format_items(value: Any) -> list[str]:
    """The values of a repeatable option: one for a list, and one each for a list of lists."""
    if not isinstance(value, list):
        return [_format_value(value)]
    rows = value if value and all(isinstance(item, list) for item in value) else [value]
    return [join_items(map(_format_value, row)) for row in rows]


def _format_value(value: object) -> str:
    return str(value).lower() if isinstance(value, bool) else str(value)
