"""The options of a scheduled job: a labels table, row selection, a TOML file and a history."""

import subprocess
import sys
from datetime import date
from pathlib import Path

import polars as pl
import pytest
from cli_support import get_cli_error, run_cli, working_directory  # noqa: F401
from samples import make_synthetic_rows

import cp_frames as cp

CHECK = "--calibration cal.parquet --json"


@pytest.fixture
def scored():
    """1,000 rows with sets, 100 on each of the first ten days of March."""
    rows = make_synthetic_rows(1_000, seed=3).with_columns(key=pl.int_range(pl.len()))
    rows = rows.with_columns(day=pl.date(2025, 3, pl.col("key") // 100 + 1))
    rows = cp.sets(rows, pl.read_parquet("cal.parquet"))
    rows.write_parquet("scored.parquet")
    rows.drop("label").write_parquet("predictions.parquet")
    return rows


def test_labels_table_gives_the_report_of_joined_rows_and_counts_unmatched_rows(scored):
    labels = scored.select("key", "label").slice(100).reverse()
    pl.concat([labels, labels.head(7).with_columns(pl.col("key") + 5_000)]).write_csv("labels.csv")
    result = run_cli(f"check predictions.parquet --labels labels.csv --on key {CHECK}").json
    joined = scored.with_columns(pl.when(pl.col("key") >= 100).then("label"))
    assert result["rows"] == cp.check(joined, pl.read_parquet("cal.parquet")).to_dicts()
    assert (result["n_unmatched_rows"], result["n_unmatched_labels"]) == (100, 7)
    assert result["message"].endswith("100 rows match no label, and 7 labels match no row.")


def test_labels_that_match_no_row_leave_the_run_unverified(scored):
    scored.select(pl.col("key") + 5_000, "label").write_parquet("labels.parquet")
    line = f"check predictions.parquet --labels labels.parquet --on key {CHECK}"
    assert run_cli(line, status=1).json["unverified"]


@pytest.mark.parametrize(
    ("options", "row_count"),
    [
        ("--row-time day --since 2025-03-03 --until 2025-03-08", 500),
        ("--row-time day --since 2025-03-03T00:01", 700),
        ("--time day --every year --until 2025-03-05", 400),
        ("--where 'key >= 250'", 750),
        ("--where 'key < 250' --row-time day --since 2025-03-02", 150),
    ],
)
@pytest.mark.parametrize("source", ["scored.parquet", "scored.csv"])
def test_selection_keeps_the_named_rows(scored, source, options, row_count):
    run_cli("sets scored.parquet --calibration cal.parquet --name other --out scored.csv")
    rows = run_cli(f"coverage {source} {options} {CHECK}").json["rows"]
    assert sum(row["n_rows"] for row in rows) == row_count


@pytest.mark.parametrize(
    ("since", "row_count"), [("2025-03-02", 900), ("2025-03-01T23:00:01Z", 800)]
)
def test_time_bound_without_an_offset_is_local_time(scored, since, row_count):
    local_time = pl.col("day").cast(pl.Datetime).dt.replace_time_zone("Europe/Berlin")
    scored.with_columns(local_time).write_parquet("zoned.parquet")
    result = run_cli(f"coverage zoned.parquet --row-time day --since {since} {CHECK}").json
    assert sum(row["n_rows"] for row in result["rows"]) == row_count


def test_empty_selection_is_unverified(scored):
    assert run_cli(f"check scored.parquet --where 'key < 0' {CHECK}", status=1).json["unverified"]


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ("--since 2025-03-01", "--row-time"),
        ("--row-time day --since March", "must be a time such as"),
        ("--row-time gaps --since 2025-03-01", "'gaps'"),
        ("--where 'regoin = 1'", "Did you mean 'region'?"),
        ("--where 'key >'", "no SQL condition"),
        ("--where key", "no SQL condition"),
        ("--on key", "without --labels"),
        ("--labels scored.parquet", "--on must name"),
        ("--labels scored.parquet --on key", "already have the column 'label'"),
    ],
)
def test_invalid_selection_is_an_error(scored, options, expected):
    scored.with_columns(gaps=pl.when(pl.col("key") > 0).then("day")).write_parquet("gaps.parquet")
    assert expected in get_cli_error(f"check gaps.parquet --calibration cal.parquet {options}")


def test_config_gives_defaults_that_the_command_line_overrides(scored):
    Path("job.toml").write_text(
        """
        [check]
        calibration = "cal.parquet"
        by = []
        strict = true
        min-rows = 5000
        row_time = "day"
        since = 2025-03-06

        [calibrate]
        label = "label"
        probs = ["a", "b", "c"]
        alpha = [0.1, 0.2]
        grouping-set = [["region"], ["day", "region"]]
        """
    )
    line = "check scored.parquet --config job.toml --json"
    assert run_cli(line, status=1).json["unverified"]
    assert [row["n_rows"] for row in run_cli(f"{line} --min-rows 30").json["rows"]] == [500]
    run_cli("calibrate scored.parquet --config job.toml --out made.parquet")
    groupings = pl.read_parquet("made.parquet").select("grouping", "alpha").unique()
    assert sorted(groupings.rows()) == [
        (grouping, alpha) for grouping in ("day, region", "region") for alpha in (0.1, 0.2)
    ]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("[check]\nstict = true", "'stict'"),
        ("strict = true\n[check]", "'strict', which is no command"),
        ("[sets]", "no table [check]"),
        ("[check]\nmin-rows = 'many'", "'--min-rows'"),
        ("[check", "cannot be read as TOML"),
    ],
)
def test_invalid_config_is_an_error(text, expected):
    Path("job.toml").write_text(text)
    assert expected in get_cli_error("check rows.parquet --config job.toml")


def test_history_keeps_the_periods_of_concurrent_and_repeated_runs(scored):
    line = "monitor-coverage scored.parquet --calibration cal.parquet --time day"
    line += " --history history.parquet"
    ranges = ["--until 2025-03-04", "--since 2025-03-04 --until 2025-03-08", "--since 2025-03-08"]
    processes = [
        subprocess.Popen([sys.executable, "-m", "cp_frames", *f"{line} {times}".split()])
        for times in ranges
    ]
    assert [process.wait() for process in processes] == [0, 0, 0]
    run_cli(f"{line} {ranges[1]}")
    expected = cp.monitor_coverage(scored, pl.read_parquet("cal.parquet"), time="day")
    columns = ["region", "day", "n_rows", "covered", "status"]
    assert pl.read_parquet("history.parquet").select(columns).equals(expected.select(columns))
    assert expected["day"].max() == date(2025, 3, 10)


def test_report_names_its_sources_as_text(scored):
    line = "report scored.parquet --calibration cal.parquet --time day --every week --out page.html"
    run_cli(f"""{line} --where "region <> '<b>'" """)
    assert (
        "Input: scored.parquet · Calibration: cal.parquet · Where: region &lt;&gt; &#39;&lt;b&gt;"
        "&#39; · Periods: 2025-02-24 to 2025-03-10 · cp_frames: 0."
    ) in Path("page.html").read_text()
