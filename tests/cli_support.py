"""Run commands in process, in a directory with sample inputs."""

import contextlib
import io
import json
import shlex
from dataclasses import dataclass

import polars as pl
import pytest
from polars.testing import assert_frame_equal
from samples import ABC, make_synthetic_rows

import cp_frames as cp
from cp_frames.cli.process import run_command_line

ROWS = make_synthetic_rows(600)
MODEL_OPTIONS = "--label label --probs a,b,c"
EXTERNAL_SETS_OPTIONS = "--label label --alpha 0.1"


@dataclass
class Result:
    status: int
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out, parse_constant=lambda name: pytest.fail(f"{name} is no JSON"))


def run_cli(line, status=0):
    out, err = io.StringIO(), io.StringIO()
    with contextlib.redirect_stdout(out), contextlib.redirect_stderr(err):
        result = Result(run_command_line(shlex.split(line)), out.getvalue(), err.getvalue())
    assert result.status == status, result
    return result


def get_cli_error(line):
    return run_cli(line, status=2).err


def assert_parquet_equal(path, expected):
    assert_frame_equal(pl.read_parquet(path), expected, check_exact=True)


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    """Change to a directory with labelled rows and their calibration by region."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("COLUMNS", "120")
    monkeypatch.delenv("FORCE_COLOR", raising=False)
    ROWS.write_parquet("rows.parquet")
    cp.calibrate(ROWS, "label", ABC, by="region").write_parquet("cal.parquet")
    return tmp_path
