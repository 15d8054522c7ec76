from pathlib import Path

import dagster as dg
import duckdb
import polars as pl
import pytest
from adapter_cases import CALIBRATION, DRIFTED, FORMS, GOOD, REASONS, UNCHECKABLE, run_python
from samples import make_scored_rows

import cp_frames as cp
from cp_frames.integrations.dagster import check_result, coverage_check


@dg.asset
def stored():
    return CALIBRATION.lazy()


def run_pipeline(rows, calibration=CALIBRATION, partitions=None, **options):
    """The evaluation of the check, and whether the downstream asset was materialized."""

    @dg.asset(partitions_def=partitions)
    def scored():
        return rows

    @dg.asset(deps=[scored], partitions_def=partitions)
    def published():
        return None

    result = dg.materialize_to_memory(
        [stored, scored, published, coverage_check(scored, calibration, **options)],
        raise_on_error=False,
        partition_key="monday" if partitions else None,
    )
    (evaluation,) = result.get_asset_check_evaluations()
    return evaluation, bool(result.asset_materializations_for_node("published"))


@pytest.mark.parametrize("form", FORMS)
def test_a_failure_stops_downstream_assets(form):
    evaluation, published = run_pipeline(FORMS[form](GOOD))
    assert (evaluation.passed, published) == (True, True)
    evaluation, published = run_pipeline(FORMS[form](DRIFTED))
    assert (evaluation.passed, published) == (False, False)
    report = cp.check(DRIFTED, CALIBRATION)
    metadata = evaluation.metadata
    assert [row.data for row in metadata["report"].records] == report.reverse().to_dicts()
    assert metadata["verdict"].value == cp.explain(report)
    assert (metadata["groups"].value, metadata["blocking_groups"].value) == (2, 1)


@pytest.mark.parametrize("calibration", [stored, stored.key, "stored"])
def test_the_calibration_may_be_an_asset(calibration):
    evaluation, published = run_pipeline(DRIFTED, calibration)
    assert "region='south'" in evaluation.metadata["verdict"].value
    assert not published


PARTITIONS = dg.StaticPartitionsDefinition([f"p{index:02}" for index in range(40)])
SETS_ONLY = {"label": "label", "alpha": 0.1}


@dg.asset(partitions_def=PARTITIONS)
def daily(context):
    """Partition p07 covers 83%, and the others 91%."""
    tables = {
        key: make_scored_rows({"north": (830 if key == "p07" else 910, 1000)})
        for key in context.partition_keys
    }
    return tables if len(tables) > 1 else tables[context.partition_key]


class TableIOManager(dg.IOManager):
    """Loads the requested partitions as one table, as database I/O managers do."""

    def __init__(self):
        self.tables = {
            key: make_scored_rows({"north": (910, 1000)}) for key in PARTITIONS.get_partition_keys()
        }

    def handle_output(self, context, obj):
        self.tables |= obj if isinstance(obj, dict) else {context.partition_key: obj}

    def load_input(self, context):
        return pl.concat([self.tables[key] for key in context.asset_partition_keys])


class PartitionIOManager(TableIOManager):
    """Loads a partition range as a dict, as file I/O managers do."""

    def load_input(self, context):
        return {key: self.tables[key] for key in context.asset_partition_keys}


@pytest.fixture(params=["default", "table"])
def resources(request):
    return {"io_manager": TableIOManager()} if request.param == "table" else {}


def evaluate_daily(check, resources, **run_options):
    result = dg.materialize(
        [daily, check], resources=resources, raise_on_error=False, **run_options
    )
    (evaluation,) = result.get_asset_check_evaluations()
    assert result.success == evaluation.passed
    return evaluation


@pytest.mark.parametrize(
    ("asset", "options"), [(daily, {}), ("daily", {"partitions_def": PARTITIONS})]
)
def test_a_partitioned_run_checks_its_own_partition(resources, asset, options):
    check = coverage_check(asset, **SETS_ONLY, **options)
    assert evaluate_daily(check, resources, partition_key="p06").passed
    evaluation = evaluate_daily(check, resources, partition_key="p07")
    assert (evaluation.passed, evaluation.partition) == (False, "p07")
    assert "83.0% of 1,000 rows" in evaluation.metadata["verdict"].value


def test_the_key_of_a_partitioned_asset_requires_partitions_def():
    check = coverage_check("daily", **SETS_ONLY)
    evaluation = evaluate_daily(check, {"io_manager": TableIOManager()}, partition_key="p07")
    assert not evaluation.passed
    assert "partitions_def=" in evaluation.metadata["verdict"].value


@pytest.mark.parametrize(("end", "expected"), [("p06", True), ("p20", False)])
def test_a_partition_range_is_checked_partition_by_partition(end, expected):
    tags = {"dagster/asset_partition_range_start": "p00", "dagster/asset_partition_range_end": end}
    check = coverage_check(daily, **SETS_ONLY)
    evaluation = evaluate_daily(check, {"io_manager": PartitionIOManager()}, tags=tags)
    assert evaluation.passed == expected
    assert evaluation.metadata["checked_rows"].value == 1000 * (int(end[1:]) + 1)
    first_line = (
        "Partition 'p00': Coverage holds" if expected else "Partition 'p07': Coverage fails"
    )
    assert evaluation.metadata["verdict"].value.startswith(first_line)


def test_a_partitioned_check_loads_an_unpartitioned_calibration():
    partitions = dg.StaticPartitionsDefinition(["monday", "tuesday"])
    assert run_pipeline(GOOD, stored, partitions)[1]
    evaluation, published = run_pipeline(DRIFTED, stored, partitions)
    assert "region='south'" in evaluation.metadata["verdict"].value
    assert not published


def test_the_monitor_of_a_partitioned_asset_keeps_its_counts_in_a_file(tmp_path):
    options = {**SETS_ONLY, "monitor": True, "time": "day"}
    with pytest.raises(cp.InputError) as caught:
        coverage_check(daily, **options)
    assert caught.value.code == "monitor_needs_report_path"
    options["report_path"] = tmp_path / "monitor.parquet"
    partitions = dg.StaticPartitionsDefinition(["monday"])
    rows = make_scored_rows({"north": (80, 100)})
    runs = [
        run_pipeline(rows.with_columns(day=pl.date(2025, 3, day)), None, partitions, **options)
        for day in range(1, 6)
    ]
    assert (runs[0][1], runs[-1][1]) == (True, False)
    metadata = runs[-1][0].metadata
    assert (metadata["groups"].value, metadata["checked_rows"].value) == (1, 500)


def test_a_calibration_file_is_read_at_each_run(tmp_path):
    path = tmp_path / "calibration.parquet"
    assert not run_pipeline(GOOD, path)[1]
    CALIBRATION.write_parquet(path)
    assert run_pipeline(GOOD, path)[1]


def test_a_check_that_does_not_block_still_reports():
    evaluation, published = run_pipeline(DRIFTED, None, label="label", alpha=0.1, blocking=False)
    assert (evaluation.passed, published) == (False, True)


@pytest.mark.parametrize("case", UNCHECKABLE)
def test_what_cannot_be_checked_never_passes(case):
    evaluation, published = run_pipeline(UNCHECKABLE[case])
    assert REASONS[case] in evaluation.metadata["verdict"].value
    assert (evaluation.passed, published) == (False, False)


def test_a_long_report_keeps_its_failing_groups_and_dates():
    rows = make_scored_rows({f"r{i:03}": (36, 40) for i in range(300)} | {"z": (0, 40)})
    rows = rows.with_columns(day=pl.date(2024, 2, 29))
    result = check_result(rows, label="label", alpha=0.1, by="region", time="day")
    records = result.metadata["report"].records
    assert (len(records), result.metadata["groups"].value) == (200, 301)
    assert (records[0].data["region"], records[0].data["day"]) == ("z", "2024-02-29")


def test_a_duckdb_table_is_checked_through_its_connection():
    with duckdb.connect() as connection:
        connection.register("scored", DRIFTED)
        result = check_result("scored", CALIBRATION, connection=connection)
    assert not result.passed
    assert result.metadata["verdict"].value == cp.explain(cp.check(DRIFTED, CALIBRATION))


def test_the_example_publishes_until_the_drift():
    process = run_python(Path(__file__).parents[2] / "examples" / "dagster_pipeline.py")
    assert process.returncode == 0, process.stderr
    assert "drifted: False, published: True\nCoverage holds" in process.stdout
    assert "published: False\nCoverage fails overall and in 1 of 2 groups:" in process.stdout
    assert "region='south': broken guarantee" in process.stdout
