"""Importing the libraries of an optional extra."""

import importlib
from types import ModuleType


def import_extra(module: str, extra: str) -> ModuleType:
    """Import an optional library, or raise an ImportError that names the extra to install."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        # These need Python 3.14 or an override, which the Makefile supplies.
        needs_other_python = extra in ("dagster", "great-expectations", "dbt")
        command = (
            f"make install EXTRAS={extra}" if needs_other_python else f'pip install ".[{extra}]"'
        )
        raise ImportError(
            f"This needs {error.name}, which comes with the '{extra}' extra. "
            f"In the cp_frames checkout, run: {command}"
        ) from error
