"""Runs the examples of the README and of each page under docs/, in an empty directory."""

import contextlib
import io
import os
import re
import subprocess
import sys
from pathlib import Path

import duckdb
import pytest

from cp_frames.integrations.duckdb import install

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md"))]
BLOCK = re.compile(r"^```(python|sql|sh)\n(.*?)^```\n(?:\s*```text\n(.*?)^```\n)?", re.M | re.S)
# Its example needs the Spark session of tests/integrations/test_spark.py, which runs it.
RUNNABLE = [page for page in PAGES if page.name != "spark.md" and BLOCK.search(page.read_text())]


def get_page_name(page):
    return page.name


def split_lines(text):
    return [line.rstrip() for line in text.strip().splitlines()]


@pytest.mark.parametrize("page", RUNNABLE, ids=get_page_name)
def test_examples_run_and_print_what_the_page_shows(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}")
    namespace = {"__name__": "__main__"}
    with duckdb.connect() as connection:
        install(connection)
        for language, code, expected_output in BLOCK.findall(page.read_text()):
            if language == "sql":
                connection.execute(code).fetchall()
            elif language == "sh":
                result = subprocess.run(["bash", "-ec", code], capture_output=True, text=True)
                assert result.returncode == 0, f"{code}\n{result.stdout}\n{result.stderr}"
            else:
                with contextlib.redirect_stdout(io.StringIO()) as printed:
                    exec(compile(code, page.name, "exec"), namespace)
                if expected_output:
                    assert split_lines(printed.getvalue()) == split_lines(expected_output), code


def get_anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.M)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=get_page_name)
def test_relative_links_resolve(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#\s]*)#?([^)\s]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in get_anchors(target), f"{path}#{anchor}"


def test_readme_lists_every_page():
    readme = (ROOT / "README.md").read_text()
    assert [page.name for page in PAGES[2:] if f"docs/{page.name}" not in readme] == []
