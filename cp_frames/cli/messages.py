"""Render message templates with the command line's option and command names."""

import shlex
from functools import cached_property
from typing import Any, override

from cp_frames.errors import CalibrationWarning, InputError, MessageStyle, Option


class CommandLineStyle(MessageStyle):
    """Names that the Typer application lacks keep their Python form."""

    @cached_property
    def _commands(self) -> dict[str, Any]:
        from cp_frames.cli.app import build_app

        return dict(build_app().commands)

    @cached_property
    def _options(self) -> dict[str, Any]:
        return {
            parameter.name: parameter
            for command in self._commands.values()
            for parameter in command.params
            if parameter.param_type_name == "option"
        }

    @override
    def format_option_name(self, name: str) -> str:
        parameter = self._options.get(name)
        return parameter.opts[0] if parameter else super().format_option_name(name)

    @override
    def format_option(self, option: Option) -> str:
        from cp_frames.cli.options import join_items

        name, value = option
        if name == "per_class" and isinstance(value, str):
            name = "per_class_mode"
        if (parameter := self._options.get(name)) is None:
            return super().format_option(option)
        flag: str = parameter.opts[0]
        if value is None or (parameter.is_flag and not value):
            return f"no {flag}"
        if name == "grouping_sets" and isinstance(value, list):
            return " ".join(f"{flag} {shlex.quote(join_items(names))}" for names in value)
        if isinstance(value, list | tuple):
            value = join_items(value)
        text = str(value).lower() if isinstance(value, bool) else str(value)
        return flag if parameter.is_flag else f"{flag} {shlex.quote(text)}"

    @override
    def format_call(self, name: str) -> str:
        command = name.replace("_", "-")
        return command if command in self._commands else name


STYLE = CommandLineStyle()


def _get_remedy(error: InputError | CalibrationWarning) -> str:
    """Return the remedy that exists only on the command line, or an empty string."""
    match error.code, error.parameters:
        case "invalid_probability", {"cause": str() as cause} if "percentages" in cause:
            return " For percentages, pass --percent. Remove any row of totals."
        case "mixed_time_zones", _:
            return " For times in text, pass --time-zone."
    return ""


def format_exception(error: BaseException | str) -> str:
    """Format an error or a warning. Only an unexpected error shows its type."""
    if isinstance(error, InputError | CalibrationWarning):
        return STYLE.render(error.template) + _get_remedy(error)
    if isinstance(error, ImportError | Warning | str):
        return str(error)
    cause = str(error).strip().partition("\n\n")[0]
    return f"{type(error).__name__}: {cause}" if cause else type(error).__name__
