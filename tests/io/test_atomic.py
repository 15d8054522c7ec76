"""A replaced output keeps its owner, group and permissions, and the rename is durable."""

import os
import stat
import sys

import pytest
from cli_support import run_cli
from samples import make_scored_rows

import cp_frames as cp
from cp_frames._io.atomic import replace_atomically

requires_root = pytest.mark.skipif(
    not hasattr(os, "geteuid") or os.geteuid() != 0, reason="only root can change a file's owner"
)
USER_ID, GROUP_ID, MODE = 1234, 5678, 0o640


def assign_to_other_user(path):
    os.chown(path, USER_ID, GROUP_ID)
    path.chmod(MODE)
    os.utime(path, (0, 0))


def assert_replaced_with_same_ownership(path):
    status = path.stat()
    assert (status.st_uid, status.st_gid, stat.S_IMODE(status.st_mode)) == (USER_ID, GROUP_ID, MODE)
    assert status.st_mtime > 0


@requires_root
@pytest.mark.parametrize(
    ("command", "address"),
    [
        ("check", "out.parquet"),
        ("check", "out.csv"),
        ("check", "out.jsonl"),
        ("check", "out.duckdb:report"),
        ("report", "out.html"),
    ],
)
def test_command_line_keeps_ownership(tmp_path, command, address):
    make_scored_rows({"north": (91, 100)}).write_parquet(tmp_path / "rows.parquet")
    line = f"{command} {tmp_path}/rows.parquet --label label --alpha 0.1 --out {tmp_path}/{address}"
    path = tmp_path / address.partition(":")[0]
    run_cli(line)
    assign_to_other_user(path)
    run_cli(line)
    assert_replaced_with_same_ownership(path)


@requires_root
def test_report_keeps_ownership_through_a_symlink(tmp_path):
    path, link = tmp_path / "out.html", tmp_path / "link.html"
    path.touch()
    link.symlink_to(path)
    assign_to_other_user(path)
    cp.report(make_scored_rows({"north": (91, 100)}), None, link, label="label", alpha=0.1)
    assert_replaced_with_same_ownership(path)


@pytest.mark.skipif(os.name != "posix", reason="Windows cannot sync a directory")
def test_file_is_synced_before_the_rename_and_directory_after(tmp_path):
    calls = []

    def record_call(frame, event, function):
        if event == "c_return" and function in (os.fsync, os.replace):
            calls.append(function.__name__)

    sys.setprofile(record_call)
    try:
        with replace_atomically(tmp_path / "out.txt") as temporary_path:
            temporary_path.write_text("new")
    finally:
        sys.setprofile(None)
    assert calls == ["fsync", "replace", "fsync"]
