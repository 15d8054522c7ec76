import re
from pathlib import Path

import polars as pl
from adapter_cases import run_python

EXAMPLE = Path(__file__).parents[1] / "examples" / "adult.py"
INTERFACES = ["Polars", "SQL", "Great Expectations", "pandera", "command line"]


def test_pooling_fails_a_group_and_groups_hold_on_every_interface(shared_data, monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "1")  # The model's threads spin on a busy machine.
    result = run_python(EXAMPLE, shared_data / "adult.parquet")
    assert result.returncode == 0, result.stderr
    verdicts = re.findall(r"^(.+): +(holds|fails for .*)$", result.stdout, re.MULTILINE)
    assert verdicts == [
        (interface, verdict)
        for verdict in ("fails for Male White", "holds")
        for interface in INTERFACES
    ]
    counts = re.findall(r"^(cross product|grouping_sets) +(\d+) +(\d+)", result.stdout, re.M)
    assert counts == [("cross product", "57", "12"), ("grouping_sets", "13", "0")]


def test_the_text_file_that_uci_distributes_gives_the_same_rows(shared_data, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(EXAMPLE.parent)
    from adult import read_adult

    rows = read_adult(shared_data / "adult.parquet").head(500)
    lines = rows.select(pl.concat_str(pl.all().cast(pl.String).fill_null("?"), separator=", "))
    (tmp_path / "adult.data").write_text("\n".join(lines.to_series()) + "\n\n")
    assert read_adult(tmp_path / "adult.data").equals(rows)
