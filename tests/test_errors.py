"""Every error and warning has a code and one template, and keeps them wherever it is raised."""

import ast
import inspect
import pickle
import re
from collections import defaultdict
from pathlib import Path

import polars as pl
import pytest
from samples import ABC, NINE

import cp_frames as cp

ROOT = Path(__file__).parents[1]
SQL_ONLY_CODES = {
    *("calibrated_by_without_calibration", "clustered_needs_python", "group_by_mismatch"),
    *("invalid_output_name", "invalid_position", "mask_needs_classes", "non_binary_collation"),
    *("recorded_dependents", "unit_required", "weight_required"),
    *("adaptation_needs_python", "multi_label_mismatch", "time_required"),
    "unsupported_duckdb_version",
}
CALIBRATION = cp.calibrate(NINE, "label", ABC)


def find_calls(*function_names):
    """The (location, node) of each call of these functions, outside their own module."""
    for path in sorted((ROOT / "cp_frames").rglob("*.py")):
        if path != ROOT / "cp_frames" / "errors.py":
            for node in ast.walk(ast.parse(path.read_text())):
                if isinstance(node, ast.Call):
                    name = getattr(node.func, "id", None) or getattr(node.func, "attr", None)
                    if name in function_names:
                        yield f"{path.relative_to(ROOT)}:{node.lineno}", node


@pytest.fixture(scope="module")
def locations_by_code():
    """Where each code gets a template. Calls without a literal code and t-string are under None."""
    locations = defaultdict(list)
    for location, call in find_calls("InputError", "emit_warning"):
        match call.args:
            case [ast.Constant(str(code)), ast.TemplateStr()]:
                locations[code].append(location)
            case [ast.Attribute(attr="code"), ast.Attribute(attr="template")]:
                pass  # Forwards an existing error.
            case [ast.Subscript(), ast.Call(ast.Name("Template"))] if "duckdb" in location:
                pass  # Forwards the code and text of a SQL error.
            case _:
                locations[None].append(location)
    return dict(locations)


def test_every_message_has_literal_code_and_template(locations_by_code):
    assert locations_by_code.get(None, []) == []
    assert [code for code in locations_by_code if not re.fullmatch(r"[a-z][a-z0-9_]+", code)] == []
    assert "missing_column" in locations_by_code


def test_every_code_has_one_template(locations_by_code):
    assert {
        code: sites for code, sites in locations_by_code.items() if code and len(sites) > 1
    } == {}


def test_no_calibration_warning_bypasses_emit_warning():
    calls = find_calls("warn", "warn_explicit", "CalibrationWarning")
    assert [location for location, call in calls if "CalibrationWarning" in ast.unparse(call)] == []


def test_sql_codes_are_python_codes(locations_by_code):
    sql = "".join(path.read_text() for path in (ROOT / "sql").rglob("*.sql"))
    codes = set(re.findall(r" \[([a-z][a-z0-9_]+)\]'", sql))
    assert "missing_column" in codes
    assert codes - {*locations_by_code, cp.CoverageError.code} == SQL_ONLY_CODES


@pytest.mark.parametrize("engine_name", ["streaming", "in-memory"])
def test_lazy_sets_error_keeps_code_and_parameters(engine_name):
    rows = NINE.with_columns(b=-0.5)
    with pytest.raises(cp.InputError) as eager:
        cp.sets(rows, CALIBRATION)
    plan = cp.sets(rows.lazy(), CALIBRATION).select(pl.col("prediction_set").list.len())
    with pytest.raises(cp.InputError) as lazy:
        plan.collect(engine=engine_name)
    assert (lazy.value.code, lazy.value.parameters["value"]) == ("invalid_probability", -0.5)
    assert (str(lazy.value), lazy.value.parameters) == (str(eager.value), eager.value.parameters)


def assert_survives_pickling(original):
    restored = pickle.loads(pickle.dumps(original))
    assert type(restored) is type(original)
    assert (restored.code, str(restored)) == (original.code, str(original))
    assert restored.parameters == original.parameters != {}


@pytest.mark.parametrize(
    "options", [{"alpha": 10}, {"by": "absent"}, {"method": "apss"}, {"u": "a"}], ids=str
)
def test_error_survives_pickling(options):
    with pytest.raises(cp.InputError) as raised:
        cp.calibrate(NINE, "label", ABC, **options)
    assert_survives_pickling(raised.value)


WARNING_CALLS = {
    "function": lambda rows: cp.calibrate(rows, "label", ABC),
    "method": lambda rows: rows.cp.calibrate("label", ABC),
    "lazy": lambda rows: rows.lazy().cp.calibrate("label", ABC),
}


@pytest.mark.parametrize("call", WARNING_CALLS.values(), ids=WARNING_CALLS)
def test_warning_points_at_calling_line(call):
    with pytest.warns(cp.CalibrationWarning) as records:
        call(NINE.head(4)).lazy().collect()
    (record,) = records
    assert (record.filename, record.lineno) == (inspect.getfile(call), call.__code__.co_firstlineno)
    assert record.message.code == "too_few_calibration_rows"
    assert_survives_pickling(record.message)
