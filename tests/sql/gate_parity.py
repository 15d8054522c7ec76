"""Compares the SQL gate's reports with those of Polars."""

import warnings

from engines import SQL
from polars.testing import assert_frame_equal

import cp_frames as cp

# The options that Polars takes from the calibration.
SQL_ONLY_OPTIONS = ("calibrated_by", "history_time", "grouping_sets")


def call_sql(function, rows, calibration=None, previous=None, **options):
    if previous is not None:
        SQL.connection.from_arrow(previous.to_arrow()).query(
            "given", "CREATE OR REPLACE TABLE previous_report AS FROM given"
        )
        options["previous"] = "previous_report"
    if "by" in options:
        options["group_by"] = options.pop("by")
    return SQL.call(f"cp_{function}", rows, calibration, **options)


def assert_reports_equal(actual, expected):
    assert actual.columns == expected.columns
    assert_frame_equal(actual, expected.cast(actual.schema), rel_tol=1e-9, abs_tol=1e-12)


def compare_engines(function, rows, calibration=None, **options):
    """Assert that both engines give the same report, and return it."""
    actual = call_sql(function, rows, calibration, **options)
    options = {name: value for name, value in options.items() if name not in SQL_ONLY_OPTIONS}
    with warnings.catch_warnings(action="ignore", category=cp.CalibrationWarning):
        assert_reports_equal(actual, getattr(cp, function)(rows, calibration, **options))
    return actual
