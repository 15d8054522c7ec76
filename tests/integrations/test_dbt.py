"""Runs examples/dbt with the real dbt."""

import json
import re
import shutil
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import duckdb
import pytest
from backups import assert_backup_restores_database

# dbt is imported only by subprocesses, so a broken installation fails these tests and no others.
pytestmark = pytest.mark.skipif(find_spec("dbt") is None, reason="needs the 'dbt' extra")

ROOT = Path(__file__).parents[2]
SPECIAL_NAME = "it's'); drop table scored; --"
CALIBRATED = {"calibration": "ref('calibration')", "label": "species", "group_by": ["region"]}
SCORED = "{{ ref('scored') }}"
MOSTLY_UNLABELLED = f"select * replace (if(id < 5200, species, null) as species) from {SCORED}"
# 100 units of 50 identical rows, with a coverage of 87%.
REPEATED_ROWS = (
    "select i // 50 as id, 'cat' as species, if(id < 87, ['cat'], ['dog']) as prediction_set "
    "from range(5000) as ids (i)"
)

# For each further model: its query, the arguments and configuration of its test, and the outcome.
CASES = {
    "no_rows": (f"select * from {SCORED} limit 0", CALIBRATED, {}, "fail"),
    "no_labels": (
        f"select * replace (null::varchar as species) from {SCORED}",
        CALIBRATED,
        {},
        "fail",
    ),
    "no_label_column": (f"select * exclude (species) from {SCORED}", CALIBRATED, {}, "error"),
    "no_sets": (f"select * exclude (prediction_set) from {SCORED}", CALIBRATED, {}, "error"),
    "no_group_column": (f"select * exclude (region) from {SCORED}", CALIBRATED, {}, "error"),
    "other_sets": (
        f"select * replace (['cat', 'dog'] as prediction_set) from {SCORED}",
        CALIBRATED,
        {"store_failures": False},
        "error",
    ),
    "misspelled_option": (f"select * from {SCORED}", CALIBRATED | {"stritc": True}, {}, "error"),
    "filtered_away": (f"select * from {SCORED}", CALIBRATED, {"where": "id < 0"}, "fail"),
    "filtered": (f"select * from {SCORED}", CALIBRATED, {"where": "id < 9000"}, "pass"),
    "only_warned": (
        f"select * from {SCORED}",
        CALIBRATED | {"max_mean_size": 1.0},
        {"severity": "warn"},
        "warn",
    ),
    "against_a_file": (
        "{{ config(pre_hook=\"copy {{ ref('calibration') }} to 'it''s.parquet'\") }}"
        f"select * from {SCORED}",
        CALIBRATED | {"calibration": "it's.parquet"},
        {},
        "pass",
    ),
    "ephemeral": (
        "{{ config(materialized='ephemeral') }}" + f"select * from {SCORED}",
        CALIBRATED,
        {},
        "pass",
    ),
    "mostly_unlabelled": (MOSTLY_UNLABELLED, CALIBRATED, {}, "fail"),
    "unlabelled_allowed": (MOSTLY_UNLABELLED, CALIBRATED | {"max_unchecked": 0.9}, {}, "pass"),
    "small_groups": (
        "select i // 20 as group_id, 'cat' as species, "
        "if(i % 10 < 8, ['cat'], ['dog']) as prediction_set from range(4000) as ids (i)",
        {"label": "species", "alpha": 0.1, "group_by": ["group_id"], "min_rows": 10},
        {},
        "fail",
    ),
    "repeated_rows": (REPEATED_ROWS, {"label": "species", "alpha": 0.1}, {}, "fail"),
    "repeated_units": (REPEATED_ROWS, {"label": "species", "alpha": 0.1, "unit": "id"}, {}, "pass"),
    "special_names": (
        "{{ config(materialized='view', schema='other', alias='odd names') }}"
        f'select species, prediction_set, region as "{SPECIAL_NAME}", '
        f"date '2026-01-01' + (id % 40)::int as day from {SCORED}",
        {"label": "species", "alpha": 0.1, "group_by": [SPECIAL_NAME], "time": "day"}
        | {"every": "month", "strict": True, "tolerance": None, "false_alarm": 1e-05},
        {},
        "pass",
    ),
    "narrow_intervals": (
        "select i % 100 as y, 0 as low, 79 as high from range(1000) as ids (i)",
        {"label": "y", "lower": "low", "upper": "high", "alpha": 0.1},
        {},
        "fail",
    ),
}

# The cases of cp_monitor. In DAILY_ROWS, coverage falls from 90% to 50% on the 11th of 20 days.
DAILY_ROWS = (
    "select date '2026-01-01' + (i // 100)::int as day, 'cat' as species, "
    "if(i % 10 < if(i < 1000, 9, 5), ['cat'], ['dog']) as prediction_set "
    "from range(2000) as ids (i)"
)
MONITORED = {"label": "species", "alpha": 0.1, "time": "day"}
MONITOR_CASES = {
    "monitor_holds": (
        f"select *, date '2026-01-01' + (id // 1000)::int as day from {SCORED}",
        CALIBRATED | {"time": "day"},
        {},
        "pass",
    ),
    # The model has one day at the target, so only the previous report can make it fail.
    "monitor_continues": (
        f"select * replace (date '2026-01-21' as day) from ({DAILY_ROWS}) where day = '2026-01-01'",
        MONITORED | {"previous": "ref('daily_report')"},
        {},
        "fail",
    ),
}
DAILY_REPORT = (
    f"with daily as ({DAILY_ROWS}) select * from "
    "cp_monitor_coverage('daily', label := 'species', alpha := 0.1, \"time\" := 'day')"
)


def copy_example(directory):
    """Copy the example and sql/ to `directory`, with the repository's relative paths."""
    shutil.copytree(ROOT / "sql", directory / "sql")
    build_artifacts = shutil.ignore_patterns("target", "logs", "*.duckdb*")
    return shutil.copytree(
        ROOT / "examples/dbt", directory / "examples/dbt", ignore=build_artifacts
    )


def run_dbt(directory, *arguments):
    command = [sys.executable, "-m", "dbt.cli.main", *arguments]
    return subprocess.run(command, cwd=directory, capture_output=True, text=True)


def run_build(project, **variables):
    return run_dbt(project, "build", "--vars", json.dumps(variables))


def read_statuses(project):
    results = json.loads((project / "target/run_results.json").read_text())["results"]
    return {result["unique_id"].split(".")[2]: result["status"] for result in results}


def run_query(project, sql):
    with duckdb.connect(project / "example.duckdb", read_only=True) as connection:
        return connection.sql(sql).fetchall()


def test_the_example_builds_and_then_stops_on_drift(tmp_path):
    project = copy_example(tmp_path)
    process = run_build(project)
    assert process.returncode == 0, process.stdout
    assert read_statuses(project)["coverage_by_region"] == "pass"
    assert run_query(project, "SELECT count(*) FROM published") == [(6000,)]
    assert "coverage_by_region: 6,000 of 6,000 rows were checked." in process.stdout

    process = run_build(project, drift=True)
    assert process.returncode == 1, process.stdout
    assert read_statuses(project)["coverage_by_region"] == "fail"
    assert read_statuses(project)["published"] == "skipped"
    failures = "SELECT region, reason FROM main_dbt_test__audit.coverage_by_region ORDER BY scope"
    assert run_query(project, failures) == [
        ("south", "broken guarantee"),
        (None, "broken guarantee"),
    ]
    assert_backup_restores_database(project / "example.duckdb", tmp_path / "backup")


def test_only_checked_rows_pass(tmp_path):
    project = copy_example(tmp_path)
    (project / "models/daily_report.sql").write_text(DAILY_REPORT)
    models, cases = [], CASES | MONITOR_CASES
    for name, (sql, arguments, config, _) in cases.items():
        (project / f"models/{name}.sql").write_text(sql)
        test = {"name": f"test_{name}", "arguments": arguments, "config": config}
        test_name = "cp_monitor" if name in MONITOR_CASES else "cp_coverage"
        models.append({"name": name, "data_tests": [{test_name: test}]})
    (project / "models/cases.yml").write_text(json.dumps({"models": models}))
    process = run_build(project)
    statuses = read_statuses(project)
    expected = {name: case[-1] for name, case in cases.items()}
    assert {name: statuses[f"test_{name}"] for name in cases} == expected, process.stdout
    for expected_text in (
        "no label column",
        "no prediction-set column",
        "another alpha",
        "Candidate macros",
    ):
        assert expected_text in process.stdout
    assert "test_mostly_unlabelled: 1,200 of 6,000 rows were checked." in process.stdout
    assert "test_no_rows: 0 of 0 rows were checked." in process.stdout
    since = "SELECT since::VARCHAR FROM main_dbt_test__audit.test_monitor_continues"
    assert run_query(project, since) == [("2026-01-11",)]
    failures = "SELECT scope, reason, n_checked FROM main_dbt_test__audit.test_{}"
    assert run_query(project, failures.format("mostly_unlabelled")) == [
        ("run", "too many unchecked rows", 1200)
    ]
    assert run_query(project, failures.format("small_groups")) == [
        ("run", "broken guarantee", 4000)
    ]


def test_a_wrong_path_to_the_macros_stops_the_run(tmp_path):
    process = run_build(copy_example(tmp_path), cp_frames_sql="it's not here/*.sql")
    assert process.returncode != 0
    assert "No file matches it's not here/*.sql" in process.stdout


def create_git_package(directory):
    """Commit the package's files to a repository in `directory`, and return its packages entry."""
    if not shutil.which("git"):
        pytest.skip("needs git")
    copy_example(directory)
    shutil.copy(ROOT / "dbt_project.yml", directory)
    commit = ["-c", "user.name=test", "-c", "user.email=", "commit", "-qm", "Copy"]
    for arguments in (["init", "-q"], ["add", "."], commit, ["tag", "release"]):
        subprocess.run(["git", *arguments], cwd=directory, check=True)
    return {"git": directory.as_uri(), "revision": "release"}


@pytest.mark.parametrize("source", ["git", "local"])
def test_example_builds_with_installed_package(source, tmp_path):
    package = create_git_package(tmp_path / "package") if source == "git" else {"local": str(ROOT)}
    project = copy_example(tmp_path / "user")
    shutil.rmtree(project / "macros")
    shutil.rmtree(tmp_path / "user/sql")
    (project / "packages.yml").write_text(json.dumps({"packages": [package]}))
    configuration, schema = project / "dbt_project.yml", project / "models/schema.yml"
    configuration.write_text(re.sub(r"on-run-start:\n.*\n", "", configuration.read_text()))
    schema.write_text(schema.read_text().replace("cp_coverage", "cp_frames.cp_coverage"))
    process = run_dbt(project, "deps")
    assert process.returncode == 0, process.stdout

    if source == "git":
        process = run_build(project)
        expected = {"coverage_by_region": "pass", "published": "success"}
    else:
        # A relative --project-dir must not change where the package finds sql/.
        options = ["--project-dir", "dbt", "--profiles-dir", project, "--vars", "drift: true"]
        process = run_dbt(project.parent, "build", *options)
        expected = {"coverage_by_region": "fail", "published": "skipped"}
    assert "coverage_by_region: 6,000 of 6,000 rows were checked." in process.stdout, process.stdout
    assert read_statuses(project).items() >= expected.items()
