"""Each command's result equals that of its Python call, and is printed legibly."""

import inspect
import shlex
from pathlib import Path

import duckdb
import polars as pl
import pytest
from cli_support import (  # noqa: F401
    EXTERNAL_SETS_OPTIONS,
    MODEL_OPTIONS,
    ROWS,
    assert_parquet_equal,
    get_cli_error,
    run_cli,
    working_directory,
)
from samples import ABC, make_scored_rows, make_synthetic_rows

import cp_frames as cp
from cp_frames._io.locations import parse_location
from cp_frames._io.writing import write_table
from cp_frames.cli import scan_table
from cp_frames.cli.app import COMMANDS
from cp_frames.cli.messages import STYLE
from cp_frames.cli.process import run_command_line
from cp_frames.errors import Option
from cp_frames.integrations.duckdb import script


@pytest.mark.parametrize("source", ["rows.parquet", "rows.csv"])
@pytest.mark.parametrize(
    ("arguments", "options"),
    [
        ("--alpha 0.05,0.2 --alpha 0.3", {"alpha": [0.05, 0.2, 0.3]}),
        ("--method aps --id id --seed 3", {"method": "aps", "id": "id", "seed": 3}),
        (
            "--method raps --u u --penalty 0.1 --k-reg 2",
            {"method": "raps", "u": "u", "penalty": 0.1, "k_reg": 2},
        ),
        ("--method top_k --ties break", {"method": "top_k", "ties": "break"}),
        ("--by region --per-class", {"by": "region", "per_class": True}),
        ("--per-class-mode max --delta 0.1", {"per_class": "max", "delta": 0.1}),
        ("--per-class-mode clustered", {"per_class": "clustered"}),
        ("--weight weight", {"weight": "weight"}),
    ],
)
def test_calibrate_and_sets_match_python(source, arguments, options):
    ROWS.write_csv("rows.csv")
    run_cli(f"calibrate {source} {MODEL_OPTIONS} {arguments} --out made.parquet")
    run_cli(f"sets {source} --calibration made.parquet --out sets.parquet")
    calibration = cp.calibrate(ROWS, "label", ABC, **options)
    assert_parquet_equal("made.parquet", calibration)
    assert_parquet_equal("sets.parquet", cp.sets(ROWS, calibration))


def test_options_of_sets():
    calibration = cp.calibrate(ROWS, "label", ABC, method="aps", alpha=[0.1, 0.6])
    calibration.write_parquet("cal.parquet")
    renamed = ROWS.rename({name: f"p_{name}" for name in ABC})
    renamed.write_parquet("rows.parquet")
    run_cli(
        "sets rows.parquet --calibration cal.parquet --out sets.parquet --prefix p_ --alpha 0.6 "
        "--include-last-label randomized --id id --non-empty --output mask --name in"
    )
    options = {"include_last_label": "randomized", "id": "id", "non_empty": True, "alpha": 0.6}
    expected = cp.sets(ROWS, calibration, output="mask", name="in", **options)
    assert_parquet_equal("sets.parquet", expected.rename({name: f"p_{name}" for name in ABC}))


def test_scores_and_p_values():
    run_cli(f"scores rows.parquet {MODEL_OPTIONS} --method margin --out scores.parquet")
    assert_parquet_equal("scores.parquet", cp.scores(ROWS, "label", ABC, method="margin"))
    run_cli(
        f"calibration-scores rows.parquet {MODEL_OPTIONS} --by region --per-class "
        "--out db.duckdb:scores"
    )
    run_cli("p-values rows.parquet --scores db.duckdb:scores --smoothed --u u --out p.parquet")
    stored = cp.calibration_scores(ROWS, "label", ABC, by="region", per_class=True)
    assert_parquet_equal("p.parquet", cp.p_values(ROWS, stored, smoothed=True, u="u"))


def test_new_column_never_replaces_input_column():
    error = get_cli_error(f"scores rows.parquet {MODEL_OPTIONS} --name weight --out scores.parquet")
    assert "already has the column 'weight'" in error


def test_long_form_goes_through_csv_to_a_calibration():
    long = ROWS.unpivot(ABC, index=["id", "label"], variable_name="kind", value_name="p")
    long.write_csv("long.csv")
    run_cli("from-long long.csv --class kind --probability p --out wide.csv")
    result = run_cli("calibrate wide.csv --label label --probs p --json").json
    assert result["rows"][0]["threshold"] == cp.calibrate(ROWS, "label", ABC)["threshold"].item()


def test_calibration_size():
    assert run_cli("calibration-size --delta 0.05").out == "29\n"
    assert run_cli("calibration-size --alpha 0.01 --json").json["n_rows"] == 99


def test_sql_prints_or_installs_the_macros():
    assert run_cli("sql").out == script()
    for _ in range(2):
        run_cli("sql new.duckdb")
    with duckdb.connect("new.duckdb") as connection:
        assert connection.sql("SELECT cp_calibration_size(0.1)").fetchall() == [(9,)]


def test_sql_rejects_non_database_file():
    assert "not a valid DuckDB database" in get_cli_error("sql rows.parquet")


def test_compare_recommends_options_that_calibrate_takes():
    line = f"compare rows.parquet {MODEL_OPTIONS} --by region --need fixed_size,per_group"
    result = run_cli(f"{line} --methods lac --splits 2 --out compared.parquet --json").json
    needs = ["fixed_size", "per_group"]
    expected = cp.compare(ROWS, "label", ABC, by="region", need=needs, methods="lac", splits=2)
    assert_parquet_equal("compared.parquet", expected)
    run_cli(
        f"calibrate rows.parquet {MODEL_OPTIONS} {shlex.join(result['recommended'])} "
        "--out made.parquet"
    )
    assert_parquet_equal(
        "made.parquet", cp.calibrate(ROWS, "label", ABC, method="top_k", ties="break", by="region")
    )


def test_report_writes_its_page_and_exits_like_check():
    make_scored_rows({"north": (90, 100), "<south>": (50, 100)}).write_parquet("scored.parquet")
    run_cli(
        f"report scored.parquet {EXTERNAL_SETS_OPTIONS} --by region --title Nightly "
        "--out page.html",
        status=1,
    )
    page = Path("page.html").read_text(encoding="utf-8")
    assert "Nightly" in page
    assert "&lt;south&gt;" in page


@pytest.mark.parametrize(
    ("arguments", "status"),
    [
        ("", 0),
        ("--rule observed", 1),
        ("--rule observed --tolerance 0.04", 0),
        ("--false-alarm 0.5", 1),
        ("--min-rows 101", 1),
        ("--by region --strict --min-rows 60", 1),
        ("--by region --min-rows 60", 0),
        ("--max-mean-size 0.5", 1),
    ],
)
def test_exit_status_is_the_verdict(arguments, status):
    make_scored_rows({"north": (52, 60), "south": (35, 40)}).write_parquet("scored.parquet")
    assert (
        run_cli(f"check scored.parquet {EXTERNAL_SETS_OPTIONS} {arguments} --json", status).json[
            "holds"
        ]
        is not status
    )
    blocked = "Coverage is unverified" if "--min-rows" in arguments else "Coverage fails"
    output = run_cli(f"check scored.parquet {EXTERNAL_SETS_OPTIONS} {arguments}", status).out
    assert (blocked if status else "Coverage holds") in output


def test_reports_match_python():
    calibration = pl.read_parquet("cal.parquet")
    day = pl.date(2024, 1, 1) + pl.duration(days=pl.col("id") // 10)
    scored = cp.sets(make_synthetic_rows(600, seed=1), calibration).with_columns(day=day)
    scored.write_parquet("scored.parquet")
    common = "scored.parquet --calibration cal.parquet --out report.parquet"
    run_cli(f"coverage {common} --by '' --per-class")
    assert_parquet_equal("report.parquet", cp.coverage(scored, calibration, by=[], per_class=True))
    run_cli(f"check {common} --time day --every month")
    assert_parquet_equal("report.parquet", cp.check(scored, calibration, time="day", every="month"))


@pytest.mark.parametrize("name", ["s.parquet", "s.csv", "s.jsonl", "s.duckdb:rows"])
@pytest.mark.parametrize(
    "corrupt_rows",
    [
        lambda rows: rows.clear(),
        lambda rows: rows.with_columns(label=pl.lit(None, pl.String)),
        lambda rows: rows.drop("label"),
        lambda rows: rows.drop("prediction_set"),
        lambda rows: rows.with_columns(prediction_set=pl.lit(None, pl.List(pl.String))),
    ],
    ids=["empty", "null labels", "no label", "no sets", "null sets"],
)
def test_check_never_passes_without_checkable_rows(name, corrupt_rows):
    write_table(
        corrupt_rows(cp.sets(ROWS, pl.read_parquet("cal.parquet"))).lazy(), parse_location(name)
    )
    assert run_command_line(["check", name, "--calibration", "cal.parquet"]) in (1, 2)
    assert run_command_line(["check", name, *EXTERNAL_SETS_OPTIONS.split()]) in (1, 2)


def test_empty_input_is_rejected():
    ROWS.clear().write_csv("none.csv")
    assert "has no rows" in get_cli_error("sets none.csv --calibration cal.parquet --out sets.csv")
    make_scored_rows({"north": (1, 1)}).clear().write_parquet("none.parquet")
    assert "no labelled rows" in get_cli_error("coverage none.parquet --label label")


def test_alpha_mismatch_is_detected_in_csv():
    run_cli(f"calibrate rows.parquet {MODEL_OPTIONS} --by region --alpha 0.02 --out wide.parquet")
    run_cli("sets rows.parquet --calibration wide.parquet --out sets.csv")
    assert "another alpha" in get_cli_error("check sets.csv --calibration cal.parquet")


def test_json_holds_infinity_and_warnings():
    result = run_cli(f"calibrate rows.parquet {MODEL_OPTIONS} --alpha 0.001 --json")
    assert result.json["rows"][0]["threshold"] == "Infinity"
    (warning,) = result.json["warnings"]
    assert result.err == f"Warning: {warning}\n"


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("", "Missing command"),
        ("check", "Missing argument"),
        ("check rows.parquet --rule guess", "'guess'"),
        ("check missing.parquet", "'missing.parquet' does not exist"),
        ("check rows.docx", "known format"),
        ("check data.duckdb", "'data.duckdb:rows'"),
        ("check rows.parquet", "--label must name"),
        ("check rows.parquet --calibration rows.parquet", "no calibration"),
        ("calibrate rows.parquet --label label", "--probs"),
        (f"calibrate rows.parquet {MODEL_OPTIONS} --alpha 10%", "--alpha takes numbers"),
        (f"calibrate rows.parquet {MODEL_OPTIONS} --u u", "--u has no effect with --method lac."),
        (
            f"calibrate rows.parquet {MODEL_OPTIONS} --out cal.csv",
            "cannot keep a calibration exactly",
        ),
        (
            f"calibrate rows.parquet {MODEL_OPTIONS} --out no/cal.parquet",
            "directory of 'no/cal.parquet' does not exist",
        ),
    ],
)
def test_errors_are_one_line_and_valid_json(line, expected):
    error = get_cli_error(line)
    assert expected in error
    assert error.startswith("Error: ")
    assert error.count("\n") == 1
    if line:
        assert expected in run_cli(f"{line} --json", status=2).json["error"]


def test_corrupt_parquet_is_rejected():
    Path("cut.parquet").write_bytes(Path("rows.parquet").read_bytes()[:500])
    assert "'cut.parquet' cannot be read as Parquet" in get_cli_error(
        f"calibrate cut.parquet {MODEL_OPTIONS}"
    )


@pytest.mark.parametrize(
    ("template", "expected"),
    [
        (t"with {'by':option} or {'per_class':option}.", "with --by or --per-class."),
        (t"use {Option('rule', 'test')}.", "use --rule test."),
        (t"{Option('include_last_label', False)}", "--include-last-label false"),
        (t"without {Option('smoothed', True)}", "without --smoothed"),
        (t"{Option('per_class', True)}", "--per-class"),
        (t"{Option('per_class', 'max')}", "--per-class-mode max"),
        (t"{Option('classes', ['other', 'this'])}", "--classes other,this"),
        (t"{Option('by', ['a,b'])}", """--by '"a,b"'"""),
        (t"{Option('tolerance', 0.95)}", "--tolerance 0.95"),
        (t"{'class_':option} of {'from_long':call}", "--class of from-long"),
        (t"{Option('most', 0)} of {'holds':call}", "most=0 of holds"),
        (t"label='Cat' and method='aps' and id=7", "label='Cat' and method='aps' and id=7"),
        (t"Column {'probs='!r} isn't {'by':option}", "Column 'probs=' isn't --by"),
    ],
)
def test_messages_use_command_line_names(template, expected):
    assert STYLE.render(template) == expected


@pytest.mark.parametrize("command", COMMANDS)
def test_help_names_every_option_of_the_python_call(command):
    help_text = run_cli(f"{command} --help").out
    call = getattr(cp, command.replace("-", "_"), script)
    parameters = inspect.signature(call).parameters.values()
    names = {item.name for item in parameters if item.kind != item.VAR_KEYWORD}
    names -= {"frame", "path", "sources"}
    for name in {*names, "json"}:
        flag = "grouping-set" if name == "grouping_sets" else name.strip("_").replace("_", "-")
        assert f"--{flag} " in help_text


def test_a_thousand_groups_show_the_worst_first():
    groups = {f"shop {index}": (45, 50) for index in range(1000)} | {"shop 700": (10, 50)}
    make_scored_rows(groups).write_parquet("scored.parquet")
    lines = run_cli(
        f"check scored.parquet {EXTERNAL_SETS_OPTIONS} --by region", status=1
    ).out.splitlines()
    assert lines[1].startswith("shop 700")
    assert lines[41].startswith("and 960 more")
    full_output = run_cli(
        f"check scored.parquet {EXTERNAL_SETS_OPTIONS} --by region --max-rows 0", status=1
    ).out
    assert all(f"{name} " in full_output for name in groups)


@pytest.mark.parametrize("width", [20, 40, 80])
def test_narrow_terminals_lose_no_essential_value(width, monkeypatch):
    monkeypatch.setenv("COLUMNS", str(width))
    make_scored_rows({"north": (91, 100)}).write_parquet("scored.parquet")
    *table, _, _ = run_cli(
        f"check scored.parquet {EXTERNAL_SETS_OPTIONS} --by region"
    ).out.splitlines()
    assert max(map(len, table)) <= width
    assert {"north", "100", "0.9100", "pass"} <= set(" ".join(table).split())


def test_text_is_not_markup_a_control_code_or_a_formula():
    names = ["[bold]x[/red]", "\x1b[2Jy\nz", "=1+1", ":smile:"]
    make_scored_rows(dict.fromkeys(names, (10, 50))).write_parquet("scored.parquet")
    result = run_cli(
        f"check scored.parquet {EXTERNAL_SETS_OPTIONS} --by region --out report.csv", status=1
    )
    assert "\x1b" not in result.out
    for expected_text in ("[bold]x[/red]", r"\x1b[2Jy\nz", ":smile:"):
        assert f"\n{expected_text} " in result.out
    assert "'=1+1" in scan_table("report.csv").collect()["region"]
