"""Both engines behind one set of calls, so that one test runs on each.

Every call takes and returns DataFrames, has the arguments of the `cp_frames` function of its name,
and raises `cp.InputError` or `cp.CoverageError`.
"""

import inspect
import re
from collections.abc import Mapping
from datetime import date, datetime
from functools import cached_property, partial
from string.templatelib import Template

import duckdb
import polars as pl

import cp_frames as cp
from cp_frames.integrations.duckdb import install

_ERROR_PREFIX = "cp_frames: "
_INTERVAL_INPUTS = ("prediction", "lower", "upper", "scale")
_ROW_OPTIONS = ("by", "weight", "alpha", "time", "grouping_sets")
_REPORT_OPTIONS = ("label", "calibrated_by", "unit", "history_time", "grouping_sets")
# For each function that reads a stored table: the stored options that its macro takes as arguments.
_REPEATED_OPTIONS = {
    "sets": ("probs", *_ROW_OPTIONS),
    "p_values": ("probs", "by"),
    "predict_intervals": (*_INTERVAL_INPUTS, *_ROW_OPTIONS),
    "predict_decisions": ("probs", *_ROW_OPTIONS),
    "coverage": _REPORT_OPTIONS,
    "check": _REPORT_OPTIONS,
    "assert_coverage": _REPORT_OPTIONS,
    "monitor_coverage": (*_REPORT_OPTIONS, "time"),
    "detect_drift": ("probs", *_INTERVAL_INPUTS, "by", "unit", "time", "history_time"),
}


class Eager:
    name = "polars"

    def __getattr__(self, function):
        return getattr(cp, function)


class Lazy:
    name = "lazy"

    def __getattr__(self, function):
        return partial(self._collect, getattr(cp, function))

    @staticmethod
    def _collect(function, frame, *args, **options):
        plan = function(frame.lazy(), *args, **options)
        result = plan.collect()
        assert result.schema == plan.collect_schema()
        return result


class Sql:
    name = "sql"

    @cached_property
    def connection(self):
        connection = duckdb.connect()
        install(connection)
        return connection

    @cached_property
    def parameters(self):
        """The parameter names of each public table macro."""
        query = """SELECT function_name, parameters FROM duckdb_functions()
            WHERE function_type = 'table_macro' AND starts_with(function_name, 'cp_')"""
        return dict(self.connection.sql(query).fetchall())

    def call(self, macro, frame, stored=None, **options):
        """Run a table macro on real tables, with exactly these options."""
        tables = {"rows": frame} if stored is None else {"rows": frame, "stored": stored}
        arguments = [format_sql_literal(name) for name in tables]
        if isinstance(options.get("previous"), pl.DataFrame):
            tables["previous_result"], options["previous"] = options["previous"], "previous_result"
        for name, table in tables.items():
            self.connection.from_arrow(table.to_arrow()).query(
                "given", f"CREATE OR REPLACE TABLE {name} AS FROM given"
            )
        arguments += [f'"{name}" := {format_sql_literal(value)}' for name, value in options.items()]
        try:
            return self.connection.sql(f"FROM {macro}({', '.join(arguments)})").pl()
        except duckdb.InvalidInputException as error:
            _, prefix, message = str(error).partition(_ERROR_PREFIX)
            if not prefix:
                raise
            text, code = re.fullmatch(r"(?s)(.*) \[(\w+)\]", message).groups()
            if code == cp.CoverageError.code:
                raise cp.CoverageError(text) from error
            raise cp.InputError(code, Template(text)) from error

    def sets(self, frame, calibration, **options):
        stored_options = _get_stored_options(calibration, *_REPEATED_OPTIONS["sets"])
        if options.get("output") == "mask" and "probs" not in options:
            stored_options |= _get_stored_options(calibration, "classes")
        return self.call(
            "cp_sets", frame, calibration, **_to_sql_options(**stored_options | options)
        )

    def from_long(self, frame, **options):
        options = {name.rstrip("_"): value for name, value in options.items()}
        return self.call("cp_from_long", frame, **options)

    def _call_function(self, function, frame, *args, **options):
        """Call `cp_<function>`, adding the repeated options that the macro has parameters for."""
        macro = f"cp_{function}"
        names = list(inspect.signature(getattr(cp, function)).parameters)[1:]
        options = dict(zip(names, args, strict=False)) | options
        if function not in _REPEATED_OPTIONS:
            return self.call(macro, frame, **_to_sql_options(**options))
        stored = options.pop(names[0], None)
        repeated = _get_stored_options(stored, *_REPEATED_OPTIONS[function])
        repeated = {
            name: value
            for name, value in repeated.items()
            if name == "by" or name in self.parameters[macro]
        }
        return self.call(macro, frame, stored, **_to_sql_options(**repeated | options))

    def __getattr__(self, function):
        if function not in cp.__all__:
            raise AttributeError(function)
        return partial(self._call_function, function)


def _get_stored_options(stored, *names):
    """What Polars reads from a stored table, and a macro takes as arguments."""
    if stored is None:
        return {}
    is_valid = isinstance(stored.schema.get("cp_settings"), pl.Struct)
    stored_settings = stored["cp_settings"].drop_nulls().to_list() if is_valid else []
    if not stored_settings:
        return {}
    settings = stored_settings[0]
    classes = settings["classes"]
    if settings["probs_positions"]:
        classes = [
            name for _, name in sorted(zip(settings["probs_positions"], classes, strict=True))
        ]
    stored_options = {
        "probs": settings["probs_column"] or settings["probs_names"],
        "by": settings["group_by"],
        "calibrated_by": settings["group_by"],
        "weight": settings["weight"],
        "label": settings["label"],
        "unit": settings.get("unit"),
        "classes": classes,
        "history_time": settings.get("time"),
        **{name: settings.get(name) for name in ("time", "grouping_sets", *_INTERVAL_INPUTS)},
    }
    if settings.get("grouping_sets"):
        stored_options |= {"by": None, "calibrated_by": None}
    if len(stored_settings) > 1 and "alpha" in stored.columns:
        stored_options["alpha"] = stored["alpha"].unique().sort().to_list()
    return {name: stored_options[name] for name in names if stored_options.get(name)}


def _to_sql_options(**options):
    """The options under their SQL names."""
    if isinstance(probs := options.get("probs"), Mapping):
        options |= {"probs": list(probs.values()), "classes": list(probs)}
    if isinstance(options.get("by"), str):
        options["by"] = [options["by"]]
    return {"group_by" if name == "by" else name: value for name, value in options.items()}


def format_sql_literal(value):
    """A Python value as a user would type it in SQL."""
    if value is None:
        return "NULL"
    if isinstance(value, list | tuple | range):
        return f"[{', '.join(map(format_sql_literal, value))}]"
    if isinstance(value, str):
        return "'" + value.replace("'", "''") + "'"
    if isinstance(value, datetime):
        return f"{'TIMESTAMPTZ' if value.tzinfo else 'TIMESTAMP'} '{value}'"
    if isinstance(value, date):
        return f"DATE '{value}'"
    if isinstance(value, float) and not abs(value) < float("inf"):
        return f"'{value}'::DOUBLE"
    return str(value)


POLARS, LAZY, SQL = Eager(), Lazy(), Sql()
ENGINES = {engine.name: engine for engine in (POLARS, LAZY, SQL)}
