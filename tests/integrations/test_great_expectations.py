import json
import shutil
import subprocess
import sys
from html.parser import HTMLParser
from pathlib import Path

import duckdb
import great_expectations as gx
import numpy as np
import pandas as pd
import polars as pl
import pytest
from adapter_cases import CALIBRATION, DRIFTED, FORMS, GOOD, REASONS, TASKS, UNCHECKABLE, run_script
from great_expectations.core import ExpectationSuiteValidationResult
from great_expectations.expectations.registry import get_expectation_impl
from great_expectations.expectations.row_conditions import Column
from samples import ABC, make_scored_rows, make_synthetic_rows

import cp_frames as cp
from cp_frames.integrations._gate_runners import create_gate_runner
from cp_frames.integrations._serialization import OPTION_NAMES
from cp_frames.integrations.great_expectations import (
    ExpectCoverageToHold,
    coverage_suite,
    explain,
    validate,
)
from cp_frames.integrations.great_expectations._format_1_guard import GUARD_ARGUMENT


@pytest.fixture
def context(tmp_path):
    return gx.get_context(mode="file", project_root_dir=tmp_path)


def add_frame_batch(context):
    asset = context.data_sources.add_pandas("frames").add_dataframe_asset("scored")
    return asset.add_batch_definition_whole_dataframe("all")


def add_checkpoint(context, suite, data):
    definition = gx.ValidationDefinition(name="run", data=data, suite=context.suites.add(suite))
    return context.checkpoints.add(
        gx.Checkpoint(
            name="gate",
            validation_definitions=[context.validation_definitions.add(definition)],
            actions=[gx.checkpoint.UpdateDataDocsAction(name="docs")],
        )
    )


def get_details(result):
    return [outcome.result["details"] for outcome in result.results if "details" in outcome.result]


def sort_by_group(records):
    return sorted(records, key=lambda row: str(list(row.values())[:3]))


@pytest.mark.parametrize("form", FORMS)
def test_the_suite_has_the_report_of_check(form):
    assert validate(FORMS[form](GOOD), CALIBRATION).success
    result = validate(FORMS[form](DRIFTED), CALIBRATION, per_class=True)
    assert isinstance(result, ExpectationSuiteValidationResult)
    assert not result.success
    (actual,) = get_details(result)
    report = cp.check(DRIFTED, CALIBRATION, per_class=True)
    assert sort_by_group(actual["report"]) == sort_by_group(report.to_dicts())
    assert explain(result) == f"Checked for each group of 'region' and class. {cp.explain(report)}"
    assert result.results[-1].result["observed_value"] == (
        "blocking overall, 3 of 6 blocking; 2,000 of 2,000 rows checked"
    )


def test_a_lazy_plan_is_executed_as_often_as_by_check():
    batch_sizes = []

    def record_size(batch):
        batch_sizes.append(len(batch))
        return batch

    plan = GOOD.lazy().with_columns(pl.col("label").map_batches(record_size, pl.String))
    cp.check(plan, CALIBRATION, per_class=True).collect()
    expected, batch_sizes[:] = sum(batch_sizes), []
    validate(plan, CALIBRATION, per_class=True)
    assert sum(batch_sizes) == expected


def test_the_groups_default_to_what_the_calibration_guarantees():
    def get_groups(**options):
        suite = coverage_suite(cp.calibrate(make_synthetic_rows(500), "label", ABC, **options))
        return [(each.by, each.per_class) for each in suite.expectations[1:]]

    assert get_groups() == [([], False)]
    assert get_groups(per_class=True) == [([], True)]
    assert get_groups(by="region") == [(["region"], False)]


def test_a_suite_with_a_format_1_calibration_still_runs(context, tmp_path):
    saved = Path(__file__).parents[1] / "data" / "suite_format_1.json"
    shutil.copy(saved, tmp_path / "gx" / "expectations" / "coverage.json")
    definition = gx.ValidationDefinition(
        name="run", data=add_frame_batch(context), suite=context.suites.get("coverage")
    )
    definition = context.validation_definitions.add(definition)
    for rows, expected in ((GOOD, [True, True, True]), (DRIFTED, [True, False, False])):
        result = definition.run(batch_parameters={"dataframe": rows.to_pandas()})
        assert [outcome.success for outcome in result.results] == expected
    assert "region='south': broken guarantee" in explain(result)


def test_full_sets_fail_max_mean_size():
    full = GOOD.select("label", "region", prediction_set=pl.lit(ABC))
    assert validate(full, CALIBRATION).success
    assert validate(GOOD, CALIBRATION, max_mean_size=2.5).success
    result = validate(full, CALIBRATION, max_mean_size=2.5)
    assert not result.success
    assert "sets too large" in explain(result)


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("case", UNCHECKABLE)
def test_what_cannot_be_checked_never_passes(form, case):
    result = validate(FORMS[form](UNCHECKABLE[case]), CALIBRATION)
    assert not result.success
    assert [REASONS[case] in each["explanation"] for each in get_details(result)] == [True]


@pytest.fixture(scope="module")
def connection():
    with duckdb.connect() as connection:
        yield connection


def store_table(connection, rows, name="scored"):
    connection.register("given", rows)
    connection.execute(f"CREATE OR REPLACE TABLE {name} AS FROM given")
    connection.unregister("given")


def assert_reports_agree(actual, expected):
    for actual_details, expected_details in zip(
        get_details(actual), get_details(expected), strict=True
    ):
        assert actual_details["explanation"] == expected_details["explanation"]
        assert actual_details["report"] == [
            pytest.approx(row, abs=1e-9) for row in expected_details["report"]
        ]


def test_duckdb_tables_and_relations_get_the_reports_of_polars(connection):
    store_table(connection, DRIFTED, '"it\'s scored"')
    options = {"per_class": True, "max_mean_size": 1.9, "rule": "certified", "tolerance": 0.1}
    result = validate('"it\'s scored"', CALIBRATION, connection=connection, **options)
    assert_reports_agree(result, validate(DRIFTED, CALIBRATION, **options))
    north = connection.sql("""FROM "it's scored" WHERE region = 'north'""")
    assert validate(north, CALIBRATION, connection=connection).success
    assert validate(north, connection=connection, label="label", alpha=0.1).success
    assert connection.sql("SHOW TABLES").fetchall() == [("it's scored",)]
    with pytest.raises(cp.InputError) as caught:
        validate(north, CALIBRATION)
    assert caught.value.code == "unsupported_table_type"
    assert caught.value.parameters["type_name"] == "DuckDBPyRelation"


@pytest.mark.parametrize("case", ["no label column", "sets of another alpha"])
def test_duckdb_errors_have_the_code_of_python(connection, case):
    store_table(connection, UNCHECKABLE[case])
    with pytest.raises(cp.InputError) as expected:
        cp.check(UNCHECKABLE[case], CALIBRATION)
    with pytest.raises(cp.InputError) as actual:
        create_gate_runner("scored", connection)(CALIBRATION, {})
    assert actual.value.code == expected.value.code


@pytest.mark.parametrize("case", UNCHECKABLE)
def test_a_duckdb_table_that_cannot_be_checked_never_passes(connection, case):
    store_table(connection, UNCHECKABLE[case])
    result = validate("scored", CALIBRATION, connection=connection)
    assert not result.success
    assert [REASONS[case] in each["explanation"] for each in get_details(result)] == [True]


def test_a_read_only_database_needs_no_macros_and_names_stay_names(tmp_path):
    group = 'a "b"; --'
    with duckdb.connect(tmp_path / "store.duckdb") as writer:
        store_table(writer, DRIFTED.rename({"region": group, "label": "truth"}))
    with duckdb.connect(tmp_path / "store.duckdb", read_only=True) as reader:
        result = validate("scored", connection=reader, label="truth", alpha=0.1, by=group)
        assert f"{group}='south': broken guarantee" in explain(result)
        missing = validate("scored; SELECT 1", CALIBRATION, connection=reader)
        assert not missing.success


def test_a_checkpoint_checks_each_kind_of_duckdb_batch(context, tmp_path):
    dated = DRIFTED.with_columns(
        day=pl.when(region="north").then(pl.date(2024, 1, 1)).otherwise(pl.date(2025, 1, 1)),
        text=pl.col("region") + "'s 5% :a $1",
    )
    with duckdb.connect(tmp_path / "store.duckdb") as writer:
        store_table(writer, dated)
    url = f"duckdb:///{tmp_path / 'store.duckdb'}"
    database = context.data_sources.add_sql("store", connection_string=url)
    table = database.add_table_asset("scored", table_name="scored")
    all_rows = table.add_batch_definition_whole_table("all")
    (result,) = (
        add_checkpoint(context, coverage_suite(CALIBRATION), all_rows).run().run_results.values()
    )
    assert [outcome.success for outcome in result.results] == [True, False]
    assert_reports_agree(result, validate(DRIFTED, CALIBRATION))

    expectation = ExpectCoverageToHold(CALIBRATION)
    # Without these, Great Expectations' own query for the years comes back empty.
    kwargs = {"isolation_level": "AUTOCOMMIT", "skip_autocommit_rollback": True}
    database = context.data_sources.add_sql("autocommit", connection_string=url, kwargs=kwargs)
    table = database.add_table_asset("scored", table_name="scored")
    yearly = table.add_batch_definition_yearly("yearly", column="day")
    assert yearly.get_batch({"year": 2024}).validate(expectation).success
    query = database.add_query_asset("north", "SELECT * FROM scored WHERE region = 'north'")
    assert query.add_batch_definition_whole_table("all").get_batch().validate(expectation).success
    north = ExpectCoverageToHold(CALIBRATION, row_condition=Column("text") == "north's 5% :a $1")
    assert all_rows.get_batch().validate(north).success


def test_validate_preserves_the_current_context_and_prints_nothing(context, capsys):
    suite = context.suites.add(gx.ExpectationSuite("own"))
    validate(GOOD, CALIBRATION)
    assert gx.data_context.project_manager.get_current_project() is context
    assert [each.name for each in context.suites.all()] == [suite.name]
    assert capsys.readouterr() == ("", "")


def make_rows_with_nulls(classes):
    """A calibration and scored rows, with null labels, groups and sets."""

    def make_rows(seed):
        region = pl.when(pl.col("id") % 5 > 0).then("region")
        return make_synthetic_rows(1500, classes, seed).with_columns(region)

    probs = {name: str(name) for name in classes}
    calibration = cp.calibrate(make_rows(0), "label", probs, by="region", per_class=True)
    return calibration, cp.sets(make_rows(1), calibration).with_columns(
        pl.when(pl.col("id") % 7 > 0).then("label"),
        pl.when(pl.col("id") % 99 > 0).then("prediction_set"),
    )


def convert_sets(kind):
    return lambda frame: frame.assign(
        prediction_set=frame["prediction_set"].map(kind, na_action="ignore").fillna(np.nan)
    )


PANDAS_FORMS = {
    "arrays": lambda frame: frame,
    "lists": convert_sets(list),
    "python sets": convert_sets(set),
    "objects": lambda frame: frame.astype({"label": object, "region": object}),
    "categories": lambda frame: frame.astype({"label": "category", "region": "category"}),
    "nullable types": lambda frame: frame.convert_dtypes(),
    "arrow types": lambda frame: frame.convert_dtypes(dtype_backend="pyarrow"),
    "another index": lambda frame: frame.set_index("id").sort_index(),
    "a mixed column": lambda frame: frame.assign(note=[1, "x", object()] * (len(frame) // 3)),
}


@pytest.mark.parametrize("classes", [ABC, [1, 2, 10], [False, True]], ids=str)
@pytest.mark.parametrize("form", PANDAS_FORMS)
def test_pandas_frames_get_the_report_of_polars(form, classes):
    calibration, scored = make_rows_with_nulls(classes)
    actual = get_details(validate(PANDAS_FORMS[form](scored.to_pandas()), calibration))[-1]
    assert sort_by_group(actual["report"]) == sort_by_group(
        cp.check(scored, calibration).to_dicts()
    )


def test_pandas_bins_serve_as_groups_and_a_mixed_label_is_named():
    frame = GOOD.to_pandas()
    binned = frame.assign(band=pd.cut(frame["u"], [0, 0.5, 1]))
    report = get_details(validate(binned, CALIBRATION, by="band"))[-1]["report"]
    assert [row["band"] for row in report] == ["(0.0, 0.5]", "(0.5, 1.0]"]
    mixed = validate(frame.assign(label=["a", 1] * 1000), CALIBRATION)
    assert "Column 'label' cannot be read" in explain(mixed)


def test_a_saved_suite_runs_in_a_checkpoint_on_each_new_batch(context, tmp_path):
    add_checkpoint(context, coverage_suite(CALIBRATION, rule="test"), add_frame_batch(context))
    checkpoint = gx.get_context(mode="file", project_root_dir=tmp_path).checkpoints.get("gate")
    tables = (GOOD, DRIFTED, GOOD, GOOD.clear())
    verdicts = [checkpoint.run({"dataframe": rows.to_pandas()}).success for rows in tables]
    assert verdicts == [True, False, True, False]


@pytest.mark.parametrize("is_parameter", [False, True])
def test_a_saved_suite_reads_its_calibration_file_at_each_run(context, tmp_path, is_parameter):
    path = tmp_path / "calibration.parquet"
    suite = coverage_suite({"$PARAMETER": "calibration"} if is_parameter else path)
    add_checkpoint(context, suite, add_frame_batch(context))
    checkpoint = gx.get_context(mode="file", project_root_dir=tmp_path).checkpoints.get("gate")

    def run_checkpoint(rows):
        run = checkpoint.run({"dataframe": rows.to_pandas()}, {"calibration": str(path)})
        (result,) = run.run_results.values()
        return result

    missing = run_checkpoint(GOOD)
    assert (missing.success, "calibration.parquet" in explain(missing)) == (False, True)
    CALIBRATION.write_parquet(path)
    assert run_checkpoint(GOOD).success
    recalibrated = cp.calibrate(make_synthetic_rows(4000), "label", ABC, alpha=0.02)
    recalibrated.write_parquet(path)
    assert not run_checkpoint(GOOD).success
    assert run_checkpoint(cp.sets(GOOD, recalibrated)).success


def test_a_suite_parameter_without_a_value_raises(context):
    batch = add_frame_batch(context).get_batch({"dataframe": GOOD.to_pandas()})
    with pytest.raises(gx.exceptions.SuiteParameterError, match="calibration"):
        batch.validate(coverage_suite({"$PARAMETER": "calibration"}))


def test_a_saved_monitor_remembers_earlier_batches(context, tmp_path):
    path = tmp_path / "monitor.parquet"
    suite = coverage_suite(label="label", alpha=0.1, time="day", monitor=True, report_path=path)
    add_checkpoint(context, suite, add_frame_batch(context))
    checkpoint = gx.get_context(mode="file", project_root_dir=tmp_path).checkpoints.get("gate")
    days = [
        make_scored_rows({"north": (80, 100)}).with_columns(day=pl.date(2025, 3, day))
        for day in range(1, 6)
    ]
    verdicts = [checkpoint.run({"dataframe": rows.to_pandas()}).success for rows in days]
    assert (verdicts[0], verdicts[-1]) == (True, False)
    expected = cp.monitor_coverage(pl.concat(days), label="label", alpha=0.1, time="day")
    assert pl.read_parquet(path)["status"].equals(expected["status"])
    pages = tmp_path.glob("gx/uncommitted/data_docs/**/*.html")
    assert "Since" in {text for page in pages for text in Page(page).texts}


def test_every_option_is_a_field_of_the_expectation():
    assert set(OPTION_NAMES) <= ExpectCoverageToHold.__fields__.keys()


@pytest.mark.parametrize(
    ("task", "headings"),
    [("one-sided intervals", {"Mean width", "Above", "inf"}), ("decisions", {"Risk", "Decided"})],
)
def test_data_docs_have_the_columns_of_the_task(context, tmp_path, task, headings):
    rows, calibration, options = TASKS[task]
    suite = coverage_suite(calibration, **options)
    checkpoint = add_checkpoint(context, suite, add_frame_batch(context))
    assert checkpoint.run({"dataframe": rows.to_pandas()}).success
    pages = tmp_path.glob("gx/uncommitted/data_docs/**/*.html")
    texts = {text for page in pages for text in Page(page).texts}
    assert headings <= texts
    assert "Mean size" not in texts


RUN_SAVED = """
import sys, great_expectations as gx, pandas as pd
context = gx.get_context(mode="file", project_root_dir=".")
rows = {"dataframe": pd.read_parquet("rows.parquet")}
asset = context.data_sources.get("frames").get_asset("scored")
batch = asset.get_batch_definition("all").get_batch(rows)

def print_results():
    (checkpoint,) = context.checkpoints.all()
    results = [batch.validate(suite) for suite in context.suites.all()] + [checkpoint.run(rows)]
    for result in results:
        print(result.success, "import cp_frames.integrations.great_exp" in result.describe())
    context.build_data_docs()

print_results()
assert "cp_frames" not in sys.modules
import cp_frames.integrations.great_expectations
print_results()
"""


def test_no_saved_suite_passes_in_a_process_without_cp_frames(context, tmp_path):
    checkpoint = add_checkpoint(context, coverage_suite(CALIBRATION), add_frame_batch(context))
    assert checkpoint.run({"dataframe": GOOD.to_pandas()}).success
    checkpoint.validation_definitions[0].suite.save()
    context.suites.add(gx.ExpectationSuite("built", [ExpectCoverageToHold(CALIBRATION)]))
    extended = gx.ExpectationSuite("extended")
    extended.add_expectation(ExpectCoverageToHold(CALIBRATION))
    context.suites.add(extended)
    saved_first = context.suites.add(gx.ExpectationSuite("saved first"))
    saved_first.add_expectation(ExpectCoverageToHold(CALIBRATION))
    GOOD.write_parquet(tmp_path / "rows.parquet")
    process = run_script(RUN_SAVED, tmp_path)
    assert process.stdout.splitlines() == ["False True"] * 5 + ["True False"] * 5, process.stderr
    assert process.returncode == 0, process.stderr
    assert "Overwriting" not in process.stderr


def test_deleting_the_last_coverage_expectation_deletes_the_guard(context):
    suite = context.suites.add(coverage_suite(CALIBRATION))
    second = suite.add_expectation(ExpectCoverageToHold(label="label", alpha=0.1))
    suite.delete_expectation(second)
    assert len(context.suites.get("coverage").expectations) == 2
    suite.delete_expectation(suite.expectations[1])
    assert context.suites.get("coverage").expectations == []


def test_library_contract_of_the_guards(context):
    """Review the guards, and raise the version cap, if this fails."""
    assert gx.__version__.startswith("1.25.")
    built_in = gx.expectations.ExpectTableColumnCountToBeBetween
    registered = get_expectation_impl(built_in.expectation_type)
    assert registered.__bases__ == (built_in,)
    assert registered.__fields__.keys() - built_in.__fields__.keys() == {GUARD_ARGUMENT}
    with pytest.raises(ValueError, match=GUARD_ARGUMENT):
        built_in(min_value=1, **{GUARD_ARGUMENT: True})
    unknown = {"type": "expect_unknown", "kwargs": {}}
    assert gx.ExpectationSuite("unknown", [unknown]).expectations == []


def test_the_expectation_joins_an_existing_suite(context):
    suite = gx.ExpectationSuite("own")
    suite.add_expectation(gx.expectations.ExpectTableColumnCountToBeBetween(min_value=3))
    north = Column("region") == "north"
    suite.add_expectation(ExpectCoverageToHold(CALIBRATION, row_condition=north))
    checkpoint = add_checkpoint(context, suite, add_frame_batch(context))
    batch = {"dataframe": DRIFTED.to_pandas()}
    assert checkpoint.run(batch).success
    suite.add_expectation(ExpectCoverageToHold(label="label", alpha=0.1, by="region"))
    (result,) = context.checkpoints.get("gate").run(batch).run_results.values()
    assert [outcome.success for outcome in result.results] == [True, True, True, False]


def test_a_long_report_is_truncated_unless_the_format_is_complete(context):
    rows = make_scored_rows({f"r{i}": (36, 40) for i in range(300)} | {"z": (0, 40)}).to_pandas()
    batch = add_frame_batch(context).get_batch({"dataframe": rows})
    expectation = ExpectCoverageToHold(label="label", alpha=0.1, by="region")
    for result_format, length in (("SUMMARY", 200), ("COMPLETE", 301)):
        outcome = batch.validate(expectation, result_format=result_format)
        report = json.loads(json.dumps(outcome.result, allow_nan=False))["details"]["report"]
        assert (len(report), report[0]["region"]) == (length, "z")
    assert not batch.validate(expectation, result_format="BOOLEAN_ONLY").success


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.texts = set(), []
        self.feed(path.read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attrs):
        self.tags.add(tag)

    def handle_data(self, data):
        self.texts.append(data.strip())


def test_data_docs_show_each_group_with_its_name_as_text(context, tmp_path):
    name, column = "<marquee>$text & $$ {{1}}</marquee>", "<blink>"
    rows = make_scored_rows({name: (60, 100), "north": (93, 100)}).rename({"region": column})
    suite = coverage_suite(label="label", alpha=0.1, by=column)
    checkpoint = add_checkpoint(context, suite, add_frame_batch(context))
    checkpoint.run({"dataframe": rows.to_pandas()})
    checkpoint.run({"dataframe": rows.drop("label").to_pandas()})
    pages = [Page(path) for path in sorted(tmp_path.glob("gx/uncommitted/data_docs/**/*.html"))]
    assert not any(page.tags & {"marquee", "blink"} for page in pages)
    texts = [text for page in pages for text in page.texts if text]
    start = texts.index(name)
    assert texts[start : start + 6] == [name, "fail", "100", "100", "60.0%", "90.0%"]
    start = texts.index("all")
    assert texts[start : start + 5] == ["all", "fail", "200", "200", "76.5%"]
    assert "200 of 200 rows were checked." in texts
    assert {column, "north", "93.0%"} <= set(texts)
    assert any(text.startswith("The table has no label column") for text in texts)


def test_import_returns_in_a_process_without_a_main_file():
    code = "import cp_frames.integrations.great_expectations; print('still here')"
    process = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert process.stdout.strip() == "still here", process.stderr
