"""Exceptions and warnings, each with a code, parameters and one message template.

A template is a t-string. Its interpolated names become the parameters, and it may use:

| interpolation | renders as |
|---|---|
| `{classes:list}` | the first few values, quoted |
| `{'by':option}` | `by=`, or `--by` on the command line |
| `{Option('alpha', alpha)}` | `alpha=0.1`, or `--alpha 0.1` |
| `{'calibrate':call}` | `calibrate`, or the command's name |
| another template | that template |
"""

import os
import re
import sys
import warnings
from collections import deque
from collections.abc import Callable, Iterable
from contextvars import ContextVar
from itertools import islice
from string.templatelib import Interpolation, Template, convert
from typing import Any, NamedTuple

import polars as pl

_LIBRARY_DIRECTORIES = tuple(os.path.dirname(file) + os.sep for file in (__file__, pl.__file__))
_POLARS_CONTEXT = "\n\nThis error occurred in the following"

type _CallSite = tuple[str, int, dict[str, Any]]

_deferred_call_site: ContextVar[_CallSite | None] = ContextVar("call_site", default=None)


class Option(NamedTuple):
    """An option with its value, in a template."""

    name: str
    value: object


class MessageStyle:
    """How a message names options and functions: as in Python, unless a subclass overrides it."""

    def format_option_name(self, name: str) -> str:
        return f"{name}="

    def format_option(self, option: Option) -> str:
        return f"{option.name}={option.value!r}"

    def format_call(self, name: str) -> str:
        return name

    def render(self, template: Template) -> str:
        return "".join(
            part if isinstance(part, str) else self._format_interpolation(part) for part in template
        )

    def _format_interpolation(self, part: Interpolation[Any]) -> str:
        match part.value, part.format_spec:
            case Template() as template, _:
                return self.render(template)
            case Option() as option, _:
                return self.format_option(option)
            case name, "option":
                return self.format_option_name(name)
            case name, "call":
                return self.format_call(name)
            case values, "list":
                return format_values(values)
        return format(convert(part.value, part.conversion), part.format_spec)


PYTHON_STYLE = MessageStyle()


def format_values(values: Iterable[object], max_count: int = 12) -> str:
    """Quote the first `max_count` values."""
    quoted = [repr(value) for value in islice(values, max_count + 1)]
    return ", ".join(quoted[:max_count]) + (", ..." if len(quoted) > max_count else "")


class _CodedMessage(Exception):
    """`code` identifies the condition, and `template` renders it for an interface."""

    def __init__(self, code: str, template: Template) -> None:
        super().__init__(PYTHON_STYLE.render(template))
        self.code, self.template = code, template

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.code, self.template)

    @property
    def parameters(self) -> dict[str, Any]:
        """The values that the message names."""
        return _collect_parameters(self.template)


def _collect_parameters(template: Template) -> dict[str, Any]:
    parameters: dict[str, Any] = {}
    for part in template.interpolations:
        if isinstance(part.value, Template):
            parameters |= _collect_parameters(part.value)
            if part.expression.isidentifier() and part.expression.islower():
                parameters[part.expression] = PYTHON_STYLE.render(part.value)
        elif isinstance(part.value, Option):
            parameters[part.value.name] = part.value.value
        elif name := re.fullmatch(r"(?:\w+\.)*_?(\w+)", part.expression):
            parameters[name[1]] = list(part.value) if part.format_spec == "list" else part.value
    return parameters


class InputError(_CodedMessage, ValueError):
    """The data or an argument cannot be used. The message names the cause and the remedy."""

    # Polars raises a batch function's error anew, from its type and text alone.
    _recent: deque[tuple[str, str, Template]] = deque(maxlen=32)  # noqa: RUF012

    def __init__(self, code: str, template: Template | None = None) -> None:
        if template is None:
            message = code.partition(_POLARS_CONTEXT)[0]
            originals = (entry[1:] for entry in self._recent.copy() if entry[0] == message)
            code, template = next(originals, ("invalid_input", Template(message)))
        super().__init__(code, template)
        self._recent.appendleft((str(self), code, template))


class CalibrationWarning(_CodedMessage, UserWarning):
    """The result is valid, but weaker than it may look."""


class CoverageError(Exception):
    """The coverage gate blocked the run. `report` is the table that `check` returns."""

    code = "coverage_blocked"

    def __init__(self, message: str, report: pl.DataFrame | None = None) -> None:
        super().__init__(message)
        self.report = report

    @property
    def parameters(self) -> dict[str, Any]:
        """The values that the message names."""
        return {"report": self.report}


def emit_warning(code: str, template: Template) -> None:
    """Warn at the line that called the library."""
    filename, line_number, module_globals = _find_call_site()
    warnings.warn_explicit(
        CalibrationWarning(code, template),
        CalibrationWarning,
        filename,
        line_number,
        module_globals.get("__name__", "<unknown>"),
        module_globals.setdefault("__warningregistry__", {}),
    )


def bind_call_site[T, R](function: Callable[[T], R]) -> Callable[[T], R]:
    """Attribute the warnings of a callback, which Polars runs later, to the current caller."""
    call_site = _find_call_site()

    def call(argument: T) -> R:
        with _deferred_call_site.set(call_site):
            return function(argument)

    return call


def _find_call_site() -> _CallSite:
    if call_site := _deferred_call_site.get():
        return call_site
    frame = sys._getframe()
    while frame.f_back and frame.f_code.co_filename.startswith(_LIBRARY_DIRECTORIES):
        frame = frame.f_back
    return frame.f_code.co_filename, frame.f_lineno, frame.f_globals
