"""Exit status, error reporting and signal handling."""

import contextlib
import io
import os
import signal
import sys
import threading
import warnings
from collections.abc import Sequence
from typing import NoReturn

from cp_frames._io.atomic import remove_temporary_directories
from cp_frames.cli.messages import format_exception
from cp_frames.cli.terminal import Terminal
from cp_frames.errors import InputError

EXIT_ERROR = 2


def main() -> NoReturn:
    """Exit with 0 on success, 1 if the gate blocks, and 2 on any error."""
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")
    terminal, status = Terminal(), [EXIT_ERROR]

    def handle_signal(signal_number: int, _: object) -> None:
        try:
            terminal.fail(f"Stopped by {signal.Signals(signal_number).name}.")
        finally:
            _exit_process(EXIT_ERROR)

    for signal_number in signal.Signals:
        is_handled = signal_number.name in ("SIGINT", "SIGTERM", "SIGHUP")
        if is_handled and signal.getsignal(signal_number) != signal.SIG_IGN:
            signal.signal(signal_number, handle_signal)
    # Python handles a signal only between the main thread's calls, and one query can take minutes.
    worker = threading.Thread(
        target=lambda: status.append(run_command_line(sys.argv[1:], terminal))
    )
    worker.start()
    while worker.is_alive():
        worker.join(0.1)
    _exit_process(status[-1])


def _exit_process(status: int) -> NoReturn:
    """Exit without joining threads: after an error or a signal, a query may still be running."""
    try:
        remove_temporary_directories()
    finally:
        os._exit(status)


def run_command_line(arguments: Sequence[str], terminal: Terminal | None = None) -> int:
    """Run one command line, and return its exit status."""
    terminal = terminal or Terminal()
    terminal.as_json = "--json" in arguments
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("always", UserWarning)
            warnings.showwarning = lambda message, *_: terminal.warn(format_exception(message))
            status = _invoke_command(arguments, terminal)
        sys.stdout.flush()
    except BaseException as error:  # A panic in Polars is not an Exception.
        with contextlib.suppress(OSError):
            terminal.fail(format_exception(error))
        return EXIT_ERROR
    return status


def _invoke_command(arguments: Sequence[str], terminal: Terminal) -> int:
    import typer

    from cp_frames.cli.app import build_app

    command = build_app(arguments[0] if arguments else "")
    # Typer's own main loop would exit with 1, which means "fails", on a closed pipe.
    try:
        with command.make_context("cp-frames", list(arguments), obj=terminal) as context:
            return int(command.invoke(context) or 0)
    except typer.Exit as exit:
        return exit.exit_code
    except typer.TyperException as error:
        cause = error.format_message()
        raise InputError("invalid_usage", t"{cause} See --help.") from error
