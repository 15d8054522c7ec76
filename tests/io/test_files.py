"""Each file variant gives the result of the clean file, or an error that names the cause."""

import gzip
import unicodedata
from datetime import date, datetime
from pathlib import Path

import duckdb
import polars as pl
import pytest
import xlsxwriter
from cli_support import (  # noqa: F401
    EXTERNAL_SETS_OPTIONS,
    MODEL_OPTIONS,
    ROWS,
    assert_parquet_equal,
    get_cli_error,
    run_cli,
    working_directory,
)
from polars.testing import assert_frame_equal
from samples import ABC, make_synthetic_rows

import cp_frames as cp
from cp_frames.cli import scan_table

SMALL = ROWS.head(200).select(
    pl.col("region").replace("north", "Zürich"), "label", pl.col(ABC).round(4), "id"
)
CLEAN = SMALL.write_csv()
HEADER, FIRST, *REST = CLEAN.splitlines(keepends=True)
BODY = FIRST + "".join(REST)
PERCENT = SMALL.with_columns((pl.col(ABC) * 100).round(2))
TEXT_FORMATS = ["csv", "tsv", "jsonl"]


def write_input(text, name="input.csv"):
    Path(name).parent.mkdir(exist_ok=True)
    Path(name).write_bytes(text if isinstance(text, bytes) else text.encode())


def assert_clean_result(name="input.csv", options=""):
    calibration = cp.calibrate(SMALL, "label", ABC, by="region")
    run_cli(f"calibrate '{name}' {MODEL_OPTIONS} --by region --out made.parquet {options}")
    assert pl.read_parquet("made.parquet")["threshold"].equals(calibration["threshold"])
    # The gate rejects the rows that calibrated, so the file is checked against other rows.
    holdout = make_synthetic_rows(200, seed=1).with_columns(
        pl.col("region").replace("north", "Zürich")
    )
    calibration = cp.calibrate(holdout, "label", ABC, by="region")
    calibration.write_parquet("cal.parquet")
    run_cli(f"sets '{name}' --calibration cal.parquet --out sets.csv {options}")
    actual = run_cli("check sets.csv --calibration cal.parquet --json").json["rows"]
    expected = cp.check(cp.sets(SMALL, calibration), calibration)
    assert [list(row.values()) for row in actual] == [list(row) for row in expected.rows()]


VARIANTS = {
    "semicolons": CLEAN.replace(",", ";"),
    "semicolons and decimal commas": SMALL.write_csv(separator=";", decimal_comma=True),
    "tabs": CLEAN.replace(",", "\t"),
    "byte-order mark": "\ufeff" + CLEAN,
    "mark and quotes": "\ufeff" + SMALL.write_csv(quote_style="always"),
    "CRLF": CLEAN.replace("\n", "\r\n"),
    "CR": CLEAN.replace("\n", "\r"),
    "mixed line ends": HEADER.replace("\n", "\r\n") + BODY,
    "quotes and mixed line ends": SMALL.write_csv(quote_style="always").replace("\n", "\r\n", 9),
    "no last line end": CLEAN.rstrip(),
    "title": "Scores of May\n\n" + CLEAN,
    "title with a comma": "Scores, May\r\n\r\n" + CLEAN.replace(",", ";").replace("\n", "\r\n"),
    "padded title": "Scores,,,,,\n,,,,,\n" + CLEAN,
    "two header rows": "Facts,,Model,,,\n" + CLEAN,
    "separator line": "sep=;\n" + CLEAN.replace(",", ";"),
    "empty rows": "\n" + HEADER + "\n" + FIRST + "\n   \n,,,,,\n" + "".join(REST) + ",,,,,\n\n",
    "reordered": SMALL.select(reversed(SMALL.columns)).write_csv(),
    "extra columns": SMALL.with_columns(note=pl.lit('a "b",\nc')).write_csv(),
    "unnamed index": SMALL.with_row_index("").write_csv().replace('""', "", 1),
    "trailing separator": CLEAN.replace("\n", ",\n"),
    "header case": HEADER.upper() + BODY,
    "spaces": CLEAN.replace(",", " , "),
    "separate accents": HEADER + unicodedata.normalize("NFD", BODY[:2000]) + BODY[2000:],
    "percent signs": PERCENT.with_columns(pl.col(ABC).cast(pl.String) + "%").write_csv(),
}


@pytest.mark.parametrize("variant", VARIANTS)
def test_ordinary_variants(variant):
    write_input(VARIANTS[variant])
    assert_clean_result()


@pytest.mark.parametrize(
    ("text", "option"),
    [
        (SMALL.write_csv(decimal_comma=True), "--decimal-comma"),
        (PERCENT.write_csv(), "--percent"),
        (CLEAN.encode("cp1252"), "--encoding cp1252"),
        (CLEAN.replace(",", "\t").encode("utf-16"), "--encoding utf-16"),
    ],
    ids=["quoted decimal comma", "percent", "cp1252", "utf-16"],
)
def test_ambiguous_variants_name_their_option(text, option):
    write_input(text)
    assert option in get_cli_error(f"calibrate input.csv {MODEL_OPTIONS}")
    assert_clean_result(options=option)


@pytest.mark.parametrize("name", ["x=1/it is [1]*.CSV", "x=1/[1].jsonl", "[1].parquet", "a.csv.gz"])
def test_file_names_are_not_patterns(name):
    write_input("other", name.replace("[1]", "1"))
    if name.endswith("parquet"):
        with Path(name).open("wb") as file:
            SMALL.write_parquet(file)
    else:
        text = SMALL.write_ndjson() if name.endswith("jsonl") else CLEAN
        write_input(gzip.compress(text.encode()) if name.endswith("gz") else text, name)
    assert_clean_result(name)
    assert scan_table(name).collect_schema().names() == SMALL.columns


@pytest.mark.parametrize(
    ("name", "write"),
    [("input.json", pl.DataFrame.write_json), ("input.arrow", pl.DataFrame.write_ipc)],
)
def test_other_input_formats(name, write):
    write(SMALL, name)
    assert_clean_result(name)
    assert "only read" in get_cli_error(f"sets rows.parquet --calibration cal.parquet --out {name}")
    write_input("neither", name)
    assert "cannot be read as" in get_cli_error(f"calibrate {name} {MODEL_OPTIONS}")


def test_workbook_needs_exactly_one_sheet_with_rows():
    SMALL.write_excel("input.xlsx")
    assert_frame_equal(scan_table("input.xlsx").collect(), SMALL, rel_tol=1e-15)
    with xlsxwriter.Workbook("input.xlsx") as workbook:
        SMALL.write_excel(workbook, "May")
        SMALL.write_excel(workbook, "June")
    assert "'May', 'June'" in get_cli_error(f"calibrate input.xlsx {MODEL_OPTIONS}")


@pytest.mark.parametrize("suffix", ["csv", "parquet"])
def test_glob_reads_every_match(suffix):
    for index, rows in enumerate([SMALL.head(50), SMALL.slice(50)]):
        getattr(rows, f"write_{suffix}")(f"part_{index}.{suffix}")
    assert_clean_result(f"part_*.{suffix}")
    line = f"sets part_*.{suffix} --calibration cal.parquet --out part_2.{suffix}"
    assert "would change the input" in get_cli_error(line)
    assert "does not exist" in get_cli_error(f"check other_*.{suffix}")


def test_column_of_one_partition_is_null_in_the_others():
    Path("parts").mkdir()
    SMALL.head(2).write_parquet("parts/1.parquet")
    SMALL.head(1).with_columns(note=pl.lit("new")).write_parquet("parts/2.parquet")
    assert scan_table("parts").collect()["note"].to_list() == [None, None, "new"]


def test_one_late_day_above_twelve_decides_the_date_format():
    write_input("id,day\n" + "1,01/02/2024\n" * 2_000 + "2,13/02/2024\n")
    days = scan_table("input.csv", time="day").collect()["day"]
    assert days.unique().sort().to_list() == [datetime(2024, 2, 1), datetime(2024, 2, 13)]


def test_semicolon_file_with_both_separators_is_rejected():
    write_input("id;weight\n1;1,5\n2;1.500\n")
    with pytest.raises(cp.InputError) as raised:
        scan_table("input.csv", numbers=["weight"]).collect()
    assert raised.value.code == "ambiguous_decimal_point"


@pytest.mark.parametrize("classes", [ABC, ["0", "1", "2"]])
def test_predicted_class_is_no_probability_column(classes):
    rows = SMALL.with_columns(pl.col("label").replace(ABC, classes))
    rows = rows.rename({name: f".pred_{new}" for name, new in zip(ABC, classes, strict=True)})
    rows = rows.with_columns(pl.col("label").reverse().alias(".pred_class")).with_row_index("")
    rows.write_csv("input.csv", quote_style="non_numeric")
    run_cli("calibrate input.csv --label label --prefix .pred_ --out made.parquet")
    expected = cp.calibrate(SMALL, "label", ABC)["threshold"]
    assert pl.read_parquet("made.parquet")["threshold"].equals(expected)
    run_cli("sets input.csv --calibration made.parquet --out sets.parquet")


def test_spaces_around_labels_do_not_reach_a_typed_output():
    write_input(CLEAN.replace(",", ", "))
    run_cli("sets input.csv --calibration cal.parquet --out sets.parquet")
    assert pl.read_parquet("sets.parquet")["label"].equals(SMALL["label"])


def test_sets_as_duckdb_writes_them():
    rows = pl.DataFrame({"id": 1, "sets": [["low", "a, b", "it's", "NULL"], [], None, ["x y"]]})
    duckdb.from_arrow(rows.to_arrow()).write_csv("input.csv")
    assert scan_table("input.csv", sets=["sets"]).collect()["sets"].equals(rows["sets"])


@pytest.mark.parametrize(
    "group",
    [
        pl.lit(0.1, pl.Float32),
        pl.datetime(2024, 1, 1, 3),
        pl.datetime(2024, 1, 1, 3, time_zone="Europe/Berlin"),
        pl.lit("1.50").cast(pl.Decimal(5, 2)),
        pl.duration(hours=3),
    ],
    ids=["Float32", "Datetime", "zoned", "Decimal", "Duration"],
)
@pytest.mark.parametrize("output", ["sets.csv", "sets.jsonl"])
def test_typed_groups_match_after_a_text_output(group, output):
    holdout = make_synthetic_rows(200, seed=1).with_columns(g=group)
    cp.calibrate(holdout, "label", ABC, by="g").write_parquet("cal.parquet")
    SMALL.with_columns(g=group).write_parquet("new.parquet")
    run_cli(f"sets new.parquet --calibration cal.parquet --out {output}")
    (row,) = run_cli(f"coverage {output} --calibration cal.parquet --json").json["rows"]
    assert (row["n_rows"], row["n_uncalibrated"]) == (SMALL.height, 0)


def test_directory_of_parquet_files():
    SMALL.write_parquet("parts", partition_by="region")
    write_input("", "parts/_SUCCESS")
    assert_clean_result("parts")
    error = get_cli_error("sets parts --calibration cal.parquet --out parts/sets.parquet")
    assert "would change the input" in error


@pytest.mark.parametrize("rows_before", [0, 200, 30_000])
@pytest.mark.parametrize(
    ("line", "expected"),
    [
        (b"south,a,0.5\n", "fewer fields"),
        (b"# a comment\n", "fewer fields"),
        (b"south,west,a,0.5,0.5,0,1\n", "more fields"),
        (b'south,a,0.5,0.5,0,"1\n', "quote"),
        (b"south,a,n/a,0.5,0,1\n", "'a' holds 'n/a'"),
        (b"S\xfcd,a,0.5,0.5,0,1\n", "--encoding cp1252"),
    ],
)
def test_malformed_row_is_rejected(line, expected, rows_before):
    write_input((HEADER + BODY * (rows_before // 200)).encode() + line + BODY.encode())
    assert expected in get_cli_error(f"calibrate input.csv {MODEL_OPTIONS}")
    assert expected in get_cli_error("sets input.csv --calibration cal.parquet --out sets.csv")
    assert not Path("sets.csv").exists()


@pytest.mark.parametrize("late", ["\t \n", "\r\n"])
def test_late_line_end_change_preserves_rows(late):
    rows = pl.select(n=pl.int_range(600_000), text=pl.lit("x" * 60))
    write_input(rows.write_csv() + late + '600000,"a\r\n \nb"\r\n600001,c\n')
    actual = scan_table("input.csv").collect()
    assert actual["n"].equals(pl.int_range(600_002, eager=True))
    assert actual["text"][-2] == "a\r\n \nb"


def test_large_file_with_multiline_fields():
    rows = pl.select(n=pl.int_range(200_000), text=pl.lit("one, two\n" * 10 + "3,four"))
    rows.write_csv("input.csv")
    assert_frame_equal(scan_table("input.csv").collect(), rows)
    write_input(rows.head(5).write_csv() + '5,a 5" disk\n6,"open\n7,x\n')
    with pytest.raises(cp.InputError, match="quote") as raised:
        scan_table("input.csv").collect()
    assert raised.value.code == "csv_header_not_split"


def test_unrepresentable_values_are_reported():
    ROWS.with_columns(x=float("inf")).write_parquet("rows.parquet")
    assert (
        "'x' holds NaN or inf"
        in run_cli("sets rows.parquet --calibration cal.parquet --out s.jsonl").err
    )
    ROWS.with_columns(x=b"\0").write_parquet("rows.parquet")
    assert "holds bytes" in get_cli_error(
        "sets rows.parquet --calibration cal.parquet --out s.jsonl"
    )


def test_skipped_lines_warn_and_exclude_data_rows():
    write_input(VARIANTS["title"])
    assert "lines above it were skipped" in run_cli(f"calibrate input.csv {MODEL_OPTIONS}").err
    write_input("x,y\n0.5,0.5\na,b\n0.5,0.5\n")
    with pytest.raises(cp.InputError) as raised:
        scan_table("input.csv", probs=["a", "b"])
    assert raised.value.code == "missing_column"
    assert raised.value.parameters["missing"] == ["a", "b"]


def test_duplicate_column_is_rejected():
    write_input(CLEAN.replace(",id", ",a", 1))
    assert "two columns named 'a'" in get_cli_error(f"calibrate input.csv {MODEL_OPTIONS}")


def test_single_column_keeps_nulls():
    write_input("p\n0.25\n\n0.5\n")
    assert scan_table("input.csv", probs=["p"]).collect()["p"].to_list() == [0.25, None, 0.5]


@pytest.mark.parametrize("codes", [["007", "7"], ["NA", "null"], ["1.1", "1.10"], ["1", "1e0"]])
def test_codes_stay_as_typed_even_when_they_come_late(codes):
    rows = make_synthetic_rows(25_000).select("label", *ABC, region=pl.lit(codes[1]))
    rows = pl.concat([rows, rows.head(20).with_columns(region=pl.lit(codes[0]))])
    rows.with_columns(other="region").write_csv("codes.csv")
    run_cli(f"calibrate codes.csv {MODEL_OPTIONS} --by region --out cal.parquet")
    assert pl.read_parquet("cal.parquet")["region"].to_list() == sorted(codes)
    run_cli("sets codes.csv --calibration cal.parquet --out sets.parquet --unseen error")
    assert pl.read_parquet("sets.parquet")["other"].equals(rows["region"])


def test_other_columns_keep_their_text_in_csv():
    others = ["007", "1.50", "TRUE", " x ", "=1+1", "31/01/2024", "", '""', '"a\r\nb"']
    header = "region,a,b,c," + ",".join(f"x{index}" for index in range(len(others)))
    row = "south,1.0,0.0,0.0," + ",".join(others)
    write_input(f"{header}\n{row}\n")
    run_cli("sets input.csv --calibration cal.parquet --out sets.csv")
    assert Path("sets.csv").read_bytes().decode() == f'{header},prediction_set\n{row},"[""a""]"\n'
    run_cli("sets input.csv --calibration cal.parquet --out sheet.csv --spreadsheet")
    assert "'=1+1" in Path("sheet.csv").read_text(encoding="utf-8")


@pytest.mark.parametrize("kind", TEXT_FORMATS)
@pytest.mark.parametrize("output", ["list", "mask"])
@pytest.mark.parametrize(
    "classes",
    [["a,b", 'say "hi"', "it's\\"], [" a", "a", "[x]\n"], ["007", "7", "NA"], [0, 1, 10]],
    ids=["punctuation", "spaces", "codes", "integers"],
)
def test_sets_round_trip_through_text_formats(kind, output, classes):
    rows = make_synthetic_rows(300, classes)
    holdout = make_synthetic_rows(300, classes, seed=1)
    calibration = cp.calibrate(holdout, "label", list(map(str, classes)), per_class=True)
    rows.write_parquet("rows.parquet")
    calibration.write_parquet("cal.parquet")
    run_cli(f"sets rows.parquet --calibration cal.parquet --output {output} --out sets.{kind}")
    run_cli(f"check sets.{kind} --calibration cal.parquet --out report.parquet")
    assert_parquet_equal("report.parquet", cp.check(cp.sets(rows, calibration), calibration))


@pytest.mark.parametrize("kind", TEXT_FORMATS)
@pytest.mark.parametrize("dtype", [pl.Float64, pl.Float32])
@pytest.mark.parametrize("packed", [False, True])
def test_floats_round_trip_exactly_through_text_formats(kind, dtype, packed):
    rows = ROWS.select("label", pl.col(ABC).cast(dtype))
    rows = rows.select("label", p=pl.concat_arr(ABC)) if packed else rows
    probs = ["p"] if packed else ABC
    rows.write_parquet("rows.parquet")
    cp.calibrate(rows, "label", probs, classes=ABC).write_parquet("cal.parquet")
    run_cli(f"sets rows.parquet --calibration cal.parquet --out sets.{kind}")
    actual = scan_table(f"sets.{kind}", probs=probs).select(probs).collect()
    expected = rows.select(probs).cast(pl.List(pl.Float64) if packed else pl.Float64)
    assert_frame_equal(actual, expected, check_exact=True)


@pytest.mark.parametrize("label", [pl.Int8, pl.Boolean, pl.Float64])
@pytest.mark.parametrize(("first", "second"), [("csv", "parquet"), ("parquet", "csv")])
def test_csv_and_parquet_runs_work_together(label, first, second):
    holdout, rows = (
        make_synthetic_rows(800, [0, 1])
        .select(pl.col("label").cast(label), p="1", shop=(pl.col("id") % 3).cast(pl.Int16))
        .iter_slices(400)
    )
    for name, frame in (("holdout", holdout), ("rows", rows)):
        frame.write_parquet(f"{name}.parquet")
        write_input(
            frame.write_csv().replace("true", "True").replace("false", "False"), f"{name}.csv"
        )
    run_cli(f"calibrate holdout.{first} --label label --probs p --by shop --out cal.parquet")
    run_cli(f"sets rows.{second} --calibration cal.parquet --unseen error --out sets.{second}")
    actual = run_cli(f"check sets.{second} --calibration cal.parquet --json").json["rows"]
    calibration = cp.calibrate(holdout, "label", "p", by="shop")
    expected = cp.check(cp.sets(rows, calibration), calibration)
    assert [(row["shop"], row["covered"]) for row in actual] == expected["shop", "covered"].rows()


def test_added_class_column_is_detected_in_csv():
    rows = SMALL.rename({name: f"p_{name}" for name in ABC})
    rows.write_csv("rows.csv")
    run_cli("calibrate rows.csv --label label --prefix p_ --out cal.parquet")
    rows.with_columns(p_d=0.0).write_csv("rows.csv")
    assert "'p_d' looks like a class" in get_cli_error(
        "sets rows.csv --calibration cal.parquet --out s.csv"
    )


@pytest.mark.parametrize(
    ("text", "time_format", "expected"),
    [
        ("2024-02-01", None, datetime(2024, 2, 1)),
        ("2024/2/1", None, datetime(2024, 2, 1)),
        ("2024-02-01 13:30", None, datetime(2024, 2, 1, 13, 30)),
        ("2024-02-01T00:30:00+02:00", None, datetime(2024, 1, 31, 22, 30)),
        ("2024-02-01 00:30:00 UTC", None, datetime(2024, 2, 1, 0, 30)),
        ("01/02/2024", "%d/%m/%Y", datetime(2024, 2, 1)),
        ("01/02/2024", "%m/%d/%Y", datetime(2024, 1, 2)),
        ("01.02.24", "%d.%m.%y", datetime(2024, 2, 1)),
        ("13.02.24", "%d.%m.%y", datetime(2024, 2, 13)),
        ("1 Feb 2024", None, datetime(2024, 2, 1)),
        ("February 1, 2024", None, datetime(2024, 2, 1)),
        ("13/02/2024", None, datetime(2024, 2, 13)),
        ("02/13/2024 13:30", None, datetime(2024, 2, 13, 13, 30)),
    ],
)
def test_only_an_ambiguous_date_needs_its_format(text, time_format, expected):
    write_input(f'label,prediction_set,day\na,"[""a""]","{text}"\na,[],\n')
    actual = scan_table("input.csv", time="day", time_format=time_format).collect()
    assert actual["day"].to_list() == [expected, None]
    line = "coverage input.csv --label label --time day"
    if time_format is not None:
        assert "--time-format" in get_cli_error(line)
        line += f" --time-format '{time_format}'"
    assert expected.date().isoformat() in run_cli(line).out


@pytest.mark.parametrize("field", ["a", "['a' 'b']", '["a"],["b"]'])
def test_sets_that_are_not_json_are_named(field):
    pl.DataFrame({"label": "a", "prediction_set": ['["a"]'] * 99 + [field]}).write_csv("sets.csv")
    assert f"holds {field!r}, which is not JSON" in get_cli_error(
        f"check sets.csv {EXTERNAL_SETS_OPTIONS}"
    )


def test_json_lines_keep_a_key_that_comes_late():
    write_input('{"n": 1}\n' * 30_000 + '{"n": 1.5, "day": "2024-01-01"}\n', "late.jsonl")
    assert scan_table("late.jsonl").collect().row(-1) == (1.5, "2024-01-01")


def test_pipeline_within_one_database():
    columns = """uuid() AS key, 'x'::ENUM('x', 'y') AS "a ""b"" c", INTERVAL 1 MONTH AS span,
        (2::HUGEINT << 125) AS huge, MAP {'k': 1} AS pairs, 1.50::DECIMAL(5, 2) AS price,
        now() AS seen, DATE '2024-01-01' AS day, '{"k": 1}'::JSON AS doc, [1, 2]::INT[2] AS two"""
    with duckdb.connect("w.duckdb") as connection:
        connection.execute(
            f"CREATE SCHEMA s; CREATE TABLE s.rows AS FROM 'rows.parquet' SELECT *, {columns}"
        )
    name = 'it"s; DROP TABLE rows'
    make_synthetic_rows(600, seed=1).write_parquet("holdout.parquet")
    run_cli(f"scores holdout.parquet {MODEL_OPTIONS} --out w.duckdb:s.holdout")
    run_cli(f"calibrate w.duckdb:s.holdout {MODEL_OPTIONS} --by region --out w.duckdb:cal")
    run_cli(f"sets w.duckdb:s.rows --calibration w.duckdb:cal --out 'w.duckdb:{name}'")
    run_cli(f"check 'w.duckdb:{name}' --calibration w.duckdb:cal")
    with duckdb.connect("w.duckdb") as connection:
        before = connection.sql("FROM s.rows")
        after = connection.sql('SELECT * EXCLUDE prediction_set FROM "it""s; DROP TABLE rows"')
        assert (after.columns, after.types) == (before.columns, before.types)
        assert before.except_(after).count("*").fetchall() == [(0,)]
    assert scan_table("w.duckdb:s.rows").collect()["day"][0] == date(2024, 1, 1)
    assert "'cal'" in get_cli_error("check w.duckdb:other --calibration cal.parquet")
