"""The count backend gives the reports of Polars, on PostgreSQL, SQLite and DuckDB."""

from contextlib import nullcontext

import duckdb
import great_expectations as gx
import polars as pl
import pytest
import sqlalchemy as sa
from adapter_cases import CALIBRATION, DRIFTED, GOOD, REASONS, TASKS, UNCHECKABLE
from database_tables import encode_lists, find_postgresql, start_postgresql, store_rows
from great_expectations.expectations.row_conditions import Column
from polars.testing import assert_frame_equal
from samples import ABC, make_synthetic_rows

import cp_frames as cp
from cp_frames.integrations._databases.dialects import Dialect
from cp_frames.integrations._databases.sources import DuckDBSource, SQLAlchemySource
from cp_frames.integrations._gate_runners import create_database_runner
from cp_frames.integrations.great_expectations import ExpectCoverageToHold, explain, validate

pytestmark = [
    pytest.mark.filterwarnings("ignore::cp_frames.CalibrationWarning"),
    pytest.mark.xdist_group("postgresql"),
]

INDEX = pl.int_range(pl.len())
HOLDOUT, NEW = make_synthetic_rows(4000), make_synthetic_rows(1500, seed=1)
TIMES = pl.datetime(2025, 3, 1) + pl.duration(minutes=7 * INDEX)
ODD_NAME = 'a "b"; -- 5% :c $1 ?'


def create_case(calibration_options, transform=lambda rows: rows, **options):
    calibration = cp.calibrate(transform(HOLDOUT), "label", **{"probs": ABC} | calibration_options)
    return cp.sets(transform(NEW), calibration), calibration, options


def create_history_case(times, **options):
    rows = NEW.with_columns(time=times)
    history = pl.concat(
        cp.calibrate(
            make_synthetic_rows(500, seed=index).with_columns(time=times),
            "label",
            ABC,
            by="region",
            time="time",
            valid_from=rows["time"][index],
        )
        for index in (10, 333, 900)
    )
    return cp.sets(rows, history), history, options


def create_multi_label_case():
    holdout, rows = (
        frame.with_columns(label=pl.concat_list("label", pl.lit(ABC[0])).list.unique())
        for frame in (HOLDOUT, NEW)
    )
    calibration = cp.calibrate_risk(holdout, "label", ABC, risk="false_negative_rate", alpha=0.4)
    return cp.predict_decisions(rows, calibration), calibration, {}


def number_labels(rows):
    return rows.with_columns(pl.col("label").replace_strict(ABC, [1, 2, 10]))


def create_binary_rows(rows):
    return rows.select(label=pl.col("label") == ABC[0], p=ABC[0])


def pack_probabilities(rows):
    return rows.select("label", p=pl.concat_list(ABC))


CASES = {
    **TASKS,
    "drifted, by class": (DRIFTED, CALIBRATION, {"per_class": True}),
    "nulls": (
        GOOD.with_columns(
            pl.when(INDEX % 7 > 0).then("label"),
            pl.when(INDEX > 150).then("region"),
            pl.when(INDEX % 50 > 0).then("prediction_set"),
        ),
        CALIBRATION,
        {},
    ),
    "odd names and values": (
        GOOD.select("prediction_set", value="label", **{ODD_NAME: pl.col("region") + "'); --"}),
        None,
        {"label": "value", "alpha": 0.1, "by": ODD_NAME},
    ),
    "integer labels and two alphas": create_case(
        {"probs": dict(zip([1, 2, 10], ABC, strict=True)), "alpha": [0.1, 0.5], "per_class": True},
        number_labels,
    ),
    "Boolean labels": create_case({"probs": "p"}, create_binary_rows),
    "label lists": create_multi_label_case(),
    "weights": create_case({"weight": "weight"}),
    "units": create_case({"unit": "user"}, lambda rows: rows.with_columns(user=INDEX // 9)),
    "history by hour": create_history_case(TIMES, time="time", every="hour"),
    "history with a zone, monitored": create_history_case(
        TIMES.dt.replace_time_zone("UTC"), monitor=True
    ),
    "history of dates, monitored": create_history_case(TIMES.dt.date(), monitor=True, every="week"),
}


@pytest.fixture(scope="module")
def postgresql_url():
    if find_postgresql() is None:
        pytest.skip("needs a PostgreSQL server: install Debian's package postgresql")
    with start_postgresql() as url:
        yield url


@pytest.fixture(params=["postgresql", "postgresql json", "sqlite", "duckdb", "duckdb json"])
def store_table(request, tmp_path):
    """A function that stores rows as the table `scored`, and returns its `Source`."""
    name, _, encoding = request.param.partition(" ")
    if name == "duckdb":
        with duckdb.connect(config={"threads": 1}) as connection:
            connection.execute("SET TimeZone = 'UTC'")

            def store_in_duckdb(rows):
                rows = encode_lists(rows) if encoding else rows
                connection.from_arrow(rows.to_arrow()).create("scored")
                return DuckDBSource(connection, sa.table("scored"))

            yield store_in_duckdb
        return
    is_sqlite = name == "sqlite"
    engine = sa.create_engine(
        "sqlite://" if is_sqlite else request.getfixturevalue("postgresql_url")
    )
    with engine.connect() as connection:
        yield lambda rows: SQLAlchemySource(
            connection, store_rows(connection, rows, is_json=is_sqlite or bool(encoding))
        )
    engine.dispose()


def run_gate(source, calibration, options):
    return create_database_runner(lambda: nullcontext(source))(calibration, options)


def assert_report_equals_polars(source, rows, calibration, options):
    actual, options = run_gate(source, calibration, options), dict(options)
    evaluate = cp.monitor_coverage if options.pop("monitor", False) else cp.check
    expected = evaluate(rows, calibration, **options)
    assert expected["n_checked"].sum() > 0
    assert_frame_equal(actual, expected, check_dtypes=False, rel_tol=1e-9, abs_tol=1e-12)


@pytest.mark.parametrize("case", CASES)
def test_the_report_equals_that_of_polars(store_table, case):
    assert_report_equals_polars(store_table(CASES[case][0]), *CASES[case])


@pytest.mark.parametrize("case", ["nulls", "intervals", "drifted, by class"])
def test_standard_sql_gives_the_report_of_polars(case):
    with duckdb.connect() as connection:
        connection.from_arrow(CASES[case][0].to_arrow()).create("scored")
        source = DuckDBSource(connection, sa.table("scored"))
        source.dialect = Dialect()
        assert_report_equals_polars(source, *CASES[case])


@pytest.mark.parametrize(
    "layout", ["columns", "list", "binary", "history", "intervals", "decisions"]
)
def test_calibration_rows_are_recognized(store_table, layout):
    rows, predict = HOLDOUT, cp.sets
    if layout == "intervals":
        rows, predict = rows.with_columns(label=pl.col("u") * -9), cp.predict_intervals
        calibration = cp.calibrate_intervals(rows, "label", ABC[0])
    elif layout == "decisions":
        predict, calibration = (
            cp.predict_decisions,
            cp.calibrate_risk(rows, "label", ABC, alpha=0.3),
        )
    else:
        options = {"probs": ABC}
        if layout == "list":
            rows, options = pack_probabilities(rows), {"probs": "p", "classes": ABC}
        elif layout == "binary":
            rows, options = create_binary_rows(rows), {"probs": "p"}
        elif layout == "history":
            rows = rows.with_columns(time=TIMES)
            options |= {"time": "time", "valid_from": "2025-03-01"}
        calibration = cp.calibrate(rows, "label", **options)
    # The fraction in the message is exact only if every row is compared.
    numbers = pl.selectors.by_name(*ABC, "p", require_all=False)
    others = rows.head(900).with_columns(numbers * (1 - 1e-9))
    mixed = pl.concat([rows, others])
    scored = predict(mixed, calibration)
    options = {"rule": "observed", "tolerance": 0.5}
    with pytest.raises(cp.InputError) as expected:
        cp.check(scored, calibration, **options)
    with pytest.raises(cp.InputError) as actual:
        run_gate(store_table(scored), calibration, options)
    assert actual.value.code == "calibration_rows_checked"
    assert actual.value.parameters == expected.value.parameters


@pytest.mark.parametrize("case", UNCHECKABLE)
def test_what_cannot_be_checked_never_passes(store_table, case):
    try:
        verdict = cp.explain(run_gate(store_table(UNCHECKABLE[case]), CALIBRATION, {}))
    except cp.InputError as error:
        verdict = str(error)
    assert REASONS[case] in verdict
    assert "holds in" not in verdict


def test_one_group_by_runs_and_only_counts_and_a_sample_are_fetched(store_table):
    source = store_table(pl.concat([GOOD] * 3))
    fetch_frame, results = source.fetch_frame, []

    def record_result(query, *names):
        frame = fetch_frame(query, *names)
        results.append(("GROUP BY" in str(query), frame.height))
        return frame

    source.fetch_frame = record_result
    assert cp.holds(run_gate(source, CALIBRATION, {"rule": "observed", "tolerance": 0.05}))
    (cell_count,) = (height for is_grouped, height in results if is_grouped)
    assert cell_count < 100
    assert max(height for _, height in results) <= 1_000


def test_text_among_the_numbers_of_sqlite_is_no_number():
    rows = pl.DataFrame({"y": [0.0] * 200, "low": -1.0, "high": 1.0})
    with sa.create_engine("sqlite://").connect() as connection:
        source = SQLAlchemySource(connection, store_rows(connection, rows, is_json=True))
        connection.exec_driver_sql("UPDATE scored SET y = '' WHERE rowid > 150")
        connection.exec_driver_sql("UPDATE scored SET low = 'NA' WHERE rowid BETWEEN 101 AND 150")
        report = run_gate(
            source, None, {"label": "y", "lower": "low", "upper": "high", "alpha": 0.1}
        )
    assert report.select("n_rows", "covered", "n_unlabelled", "blocks").rows() == [
        (150, 100, 50, True)
    ]


@pytest.mark.parametrize("name", ["postgresql", "sqlite"])
def test_an_expectation_checks_each_kind_of_batch(request, tmp_path, name):
    url = f"sqlite:///{tmp_path / 'store.db'}"
    url = request.getfixturevalue("postgresql_url") if name == "postgresql" else url
    rows = DRIFTED.with_columns(
        day=pl.when(region="north").then(pl.date(2024, 1, 1)).otherwise(pl.date(2025, 1, 1)),
        text=pl.col("region") + "'s 5% :a $1",
    )
    engine = sa.create_engine(url)
    with engine.begin() as connection:
        store_rows(connection, rows, is_json=name == "sqlite")
    sources = gx.get_context(mode="ephemeral").data_sources
    add_source = sources.add_sqlite if name == "sqlite" else sources.add_postgres
    database, expectation = (
        add_source("store", connection_string=url),
        ExpectCoverageToHold(CALIBRATION),
    )
    table = database.add_table_asset("scored", table_name="scored")
    all_rows = table.add_batch_definition_whole_table("all").get_batch()
    outcome = all_rows.validate(expectation)
    assert not outcome.success
    assert outcome.result["details"]["explanation"] == cp.explain(cp.check(rows, CALIBRATION))
    yearly = table.add_batch_definition_yearly("yearly", column="day")
    assert yearly.get_batch({"year": 2024}).validate(expectation).success
    query = database.add_query_asset("north", "SELECT * FROM scored WHERE region LIKE 'n%'")
    assert query.add_batch_definition_whole_table("all").get_batch().validate(expectation).success
    north = ExpectCoverageToHold(CALIBRATION, row_condition=Column("text") == "north's 5% :a $1")
    assert all_rows.validate(north).success
    with engine.begin() as connection:
        connection.exec_driver_sql("DROP TABLE scored")
    engine.dispose()
    assert not all_rows.validate(expectation).success


def test_duckdb_is_checked_after_a_partly_fetched_result(tmp_path):
    with duckdb.connect(tmp_path / "store.duckdb") as connection:
        connection.from_arrow(GOOD.to_arrow()).create("scored")
        for table in ("scored", connection.table("scored")):
            connection.execute("FROM scored").fetchone()
            result = validate(table, CALIBRATION, connection=connection)
            assert result.success, explain(result)
    database = gx.get_context(mode="ephemeral").data_sources.add_sql(
        "store", connection_string=f"duckdb:///{tmp_path / 'store.duckdb'}"
    )
    table = database.add_table_asset("scored", table_name="scored")
    batch = table.add_batch_definition_whole_table("all").get_batch()
    assert batch.validate(ExpectCoverageToHold(CALIBRATION)).success
