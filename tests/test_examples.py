import json
import subprocess
import sys
from pathlib import Path

import polars as pl
import pytest

EXAMPLES = Path(__file__).parents[1] / "examples"


def run_example(name, *arguments):
    command = [sys.executable, EXAMPLES / name, *arguments]
    return subprocess.run(command, capture_output=True, text=True, encoding="utf-8")


def test_demo_prints_sets_and_coverage_and_ends_with_the_suite():
    result = run_example("demo.py")
    assert result.returncode == 0, result.stderr
    assert "tuned to penalty" in result.stdout
    assert "prediction_set" in result.stdout
    assert "Coverage of each digit\nshape: (10," in result.stdout
    assert "Coverage holds in 10 groups" in result.stdout.splitlines()[-2]


def parse_tables(printed):
    """The rows of each printed table as lists of fields, the header first."""
    sections = printed.split("\n\n")[1:]
    rows = [
        [line for line in section.splitlines()[1:] if "---" not in line] for section in sections
    ]
    return [[[field.strip() for field in row.split("|")[1:-1]] for row in table] for table in rows]


@pytest.mark.parametrize("suffix", [".parquet", ".xlsx"])
def test_beans_prints_the_expected_table(shared_data, tmp_path, suffix):
    path = shared_data / "dry_bean.parquet"
    if suffix == ".xlsx":
        pl.read_parquet(path).write_excel(path := tmp_path / "Dry_Bean_Dataset.xlsx")
    result = run_example("beans.py", path)
    assert result.returncode == 0, result.stderr
    (header, *coverage), (_, *sizes) = parse_tables(result.stdout)
    labels = pl.read_parquet(shared_data / "beans_test.parquet")["label"].to_list()
    expected = json.loads((shared_data / "beans_expected.json").read_text())
    assert len(coverage) > len(expected)
    for line, coverages, size in zip(expected, coverage, sizes, strict=False):
        by_class = [line["covered_by_class"][name] / labels.count(name) for name in header[2:]]
        assert coverages[1:] == [
            f"{fraction:.2%}" for fraction in [line["covered"] / len(labels), *by_class]
        ]
        assert size[1] == f"{line['labels'] / len(labels):.3f}"


def test_beans_error_names_data_source(tmp_path):
    result = run_example("beans.py", tmp_path / "missing.xlsx")
    assert result.returncode == 2
    assert "archive.ics.uci.edu" in result.stderr
