"""The package as users install it. Its dependencies come from the environment of the tests."""

import json
import os
import shutil
import subprocess
import sys
from importlib.metadata import distributions
from pathlib import Path

import polars as pl
import pytest
from packaging.requirements import Requirement

ROOT = Path(__file__).parents[1]
MAIN_JOB = """
import duckdb, pathlib, polars as pl, cp_frames as cp
from cp_frames.integrations.duckdb import install

package = pathlib.Path(cp.__file__).parent
assert package.parent.name == "site" and (package / "py.typed").exists()
rows = pl.DataFrame({"p": [0.2, 0.9, 0.3, 0.6] * 10, "label": [0, 1, 0, 1] * 10})
calibration = rows.cp.calibrate("label", "p")
scored = rows.cp.sets(calibration).cp.assert_coverage(calibration)
assert cp.holds(scored.cp.report(calibration, "report.html"))
scored.write_parquet("scored.parquet")
calibration.write_parquet("cal.parquet")
connection = duckdb.connect()
install(connection)
in_sql = connection.sql("SELECT threshold FROM cp_calibrate('rows', 'label', 'p')")
assert in_sql.fetchall() == [(0.4,)]
"""


def run_command(*command, cwd, env=None):
    result = subprocess.run(command, cwd=cwd, env=env, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr


def copy_source(directory):
    copy = directory / "source"
    for name in ("cp_frames", "sql"):
        shutil.copytree(ROOT / name, copy / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, copy)
    return copy


def build_wheel(source):
    run_command(sys.executable, "-m", "build", "--no-isolation", cwd=source)
    return next((source / "dist").glob("*.whl"))


def create_git_url(source):
    if not shutil.which("git"):
        pytest.skip("needs git")
    run_command("git", "init", "-q", cwd=source)
    run_command("git", "add", ".", cwd=source)
    run_command(
        "git", "-c", "user.name=test", "-c", "user.email=", "commit", "-qm", "Copy", cwd=source
    )
    return f"git+{source.as_uri()}"


@pytest.fixture(scope="module", params=[build_wheel, create_git_url])
def site_directory(request, tmp_path_factory):
    """The directory of an installation whose source tree has been deleted."""
    directory = tmp_path_factory.mktemp("installation")
    source = copy_source(directory)
    pip = [sys.executable, "-m", "pip", "install", "--no-deps", "--no-build-isolation"]
    run_command(*pip, "--no-index", "--target", "site", request.param(source), cwd=directory)
    shutil.rmtree(source)
    return directory / "site"


def test_installed_package_runs_the_main_job(site_directory, tmp_path):
    env = os.environ | {"PYTHONPATH": str(site_directory)}
    run_command(sys.executable, "-c", MAIN_JOB, cwd=tmp_path, env=env)
    command = ["check", "scored.parquet", "--calibration", "cal.parquet"]
    run_command(site_directory / "bin" / "cp-frames", *command, cwd=tmp_path, env=env)


def test_installed_cli_matches_expected_beans_counts(site_directory, shared_data, tmp_path):
    def run_cli(*arguments):
        env = os.environ | {"PYTHONPATH": str(site_directory)}
        run_command(site_directory / "bin" / "cp-frames", *arguments, cwd=tmp_path, env=env)

    cases = json.loads((shared_data / "beans_expected.json").read_text())
    (expected,) = [case for case in cases if case["name"] == "lac"]
    classes = ",".join(expected["covered_by_class"])
    options = ["--label", "label", "--probs", classes, "--alpha", "0.05", "--out", "cal.parquet"]
    run_cli("calibrate", shared_data / "beans_calibration.parquet", *options)
    calibration = ["--calibration", "cal.parquet"]
    run_cli("sets", shared_data / "beans_test.parquet", *calibration, "--out", "scored.parquet")
    run_cli("check", "scored.parquet", *calibration, "--out", "report.parquet")
    set_sizes = pl.read_parquet(tmp_path / "scored.parquet")["prediction_set"].list.len()
    assert set_sizes.sum() == expected["labels"]
    assert pl.read_parquet(tmp_path / "report.parquet")["covered"].to_list() == [
        expected["covered"]
    ]


@pytest.mark.parametrize(
    ("python_version", "excluded_extras"),
    [("3.14", set()), ("3.15", {"great-expectations", "dagster"})],
)
def test_all_extra_includes_supported_extras(site_directory, python_version, excluded_extras):
    (distribution,) = distributions(path=[str(site_directory)])

    def get_requirements(extra):
        environment = {"extra": extra, "python_version": python_version}
        return {
            (requirement.name, requirement.specifier)
            for requirement in map(Requirement, distribution.requires)
            if requirement.marker and requirement.marker.evaluate(environment)
        }

    extras = set(distribution.metadata.get_all("Provides-Extra"))
    extras -= {"all", "dbt", "dev", "spark", "test"} | excluded_extras
    assert get_requirements("all") == set().union(*map(get_requirements, extras))


def test_broken_optional_dependency_fails_only_its_own_tests(tmp_path):
    (tmp_path / "dagster.py").write_text("raise RuntimeError('broken installation')")
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider"]
    result = subprocess.run(
        [*command, "tests/integrations/test_dagster.py", "cp_frames/integrations/duckdb.py"],
        cwd=ROOT,
        env=os.environ | {"PYTHONPATH": str(tmp_path)},
        capture_output=True,
        text=True,
    )
    assert result.returncode == pytest.ExitCode.TESTS_FAILED
    assert "ERROR tests/integrations/test_dagster.py" in result.stdout
    assert "1 passed" in result.stdout
