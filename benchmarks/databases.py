"""The gate on a table in each database, against the bare GROUP BY that counts its coverage."""

from contextlib import contextmanager, nullcontext
from functools import partial

import duckdb
import numpy as np
import polars as pl
import sqlalchemy as sa

import cp_frames as cp
from benchmarks.timing import format_ratio, measure_milliseconds, print_header, print_row
from cp_frames.integrations._databases.sources import DuckDBSource, SQLAlchemySource
from cp_frames.integrations._gate_runners import create_database_runner
from tests.database_tables import start_postgresql, store_rows

CLASSES = [f"class_{index}" for index in range(5)]
# The rows that Python inserts. The database copies them up to the full size.
_INSERTED_ROWS = 20_000
_ARRAY_SUMS = "sum((label = ANY(prediction_set))::int), sum(cardinality(prediction_set))"
_INTERVAL_SUMS = (
    "count(CASE WHEN y BETWEEN interval_lower AND interval_upper THEN 1 END), "
    "sum(interval_upper - interval_lower)"
)
SET_SUMS = {
    "PostgreSQL, arrays": _ARRAY_SUMS,
    "PostgreSQL, JSON": "sum((prediction_set::jsonb @> to_jsonb(label))::int), "
    "sum(json_array_length(prediction_set))",
    "SQLite, JSON": "sum(EXISTS (SELECT 1 FROM json_each(prediction_set) WHERE value = label)), "
    "sum(json_array_length(prediction_set))",
    "DuckDB, lists": "count_if(list_contains(prediction_set, label)), sum(len(prediction_set))",
}


def make_rows(row_count, seed):
    random = np.random.default_rng(seed)
    p = random.dirichlet(np.full(len(CLASSES), 0.4), row_count)
    labels = (p.cumsum(axis=1) < random.random((row_count, 1))).sum(axis=1)
    guess = random.normal(size=row_count)
    return pl.DataFrame(p, CLASSES).with_columns(
        label=pl.Series(CLASSES).gather(labels.clip(max=len(CLASSES) - 1)),
        region=pl.Series(random.integers(20, size=row_count)).cast(pl.String),
        guess=guess,
        y=guess + random.normal(size=row_count),
    )


@contextmanager
def open_table(name, url, rows, copy_count):
    """Yield the `Source` of the table `scored`, and a function that runs SQL text on it."""
    if name.startswith("DuckDB"):
        with duckdb.connect() as connection:
            connection.from_arrow(pl.concat([rows] * copy_count).to_arrow()).create("scored")
            yield (
                DuckDBSource(connection, sa.table("scored")),
                lambda q: connection.sql(q).fetchall(),
            )
        return
    is_sqlite = name.startswith("SQLite")
    engine = sa.create_engine("sqlite://" if is_sqlite else url, isolation_level="AUTOCOMMIT")
    with engine.connect() as connection:
        execute = connection.exec_driver_sql
        table = store_rows(connection, rows, is_json=name.endswith("JSON"))
        execute("CREATE TEMPORARY TABLE inserted AS SELECT * FROM scored")
        for _ in range(copy_count - 1):
            execute("INSERT INTO scored SELECT * FROM inserted")
        execute("ANALYZE" if is_sqlite else "VACUUM ANALYZE scored")
        yield SQLAlchemySource(connection, table), lambda query: execute(query).all()
        table.drop(connection)
    engine.dispose()


def time_databases(row_count=1_000_000):
    holdout = make_rows(20_000, seed=0)
    sets = cp.calibrate(holdout, "label", CLASSES, by="region")
    intervals = cp.calibrate_intervals(holdout, "y", "guess", by="region")
    rows = cp.predict_intervals(cp.sets(make_rows(_INSERTED_ROWS, seed=1), sets), intervals)
    # Copied rows are dependent, so the literal rule stands in for the test.
    options = {"rule": "observed", "tolerance": 0.1}
    title = f"A check of {row_count:,} rows in 20 groups (ms); the target is 2× the bare GROUP BY"
    print_header(title, "database", "predictions", "bare GROUP BY", "check", "ratio")
    with start_postgresql() as url:
        for name, set_sums in SET_SUMS.items():
            with open_table(name, url, rows, row_count // _INSERTED_ROWS) as (source, run_query):
                run_gate = create_database_runner(partial(nullcontext, source))
                tasks = {
                    "sets": (set_sums, sets, {}),
                    "sets, no calibration": (set_sums, None, {"label": "label", "alpha": 0.1}),
                    "intervals": (_INTERVAL_SUMS, intervals, {}),
                }
                for task, (sums, calibration, task_options) in tasks.items():
                    query = f"SELECT region, count(*), {sums} FROM scored GROUP BY region"
                    bare = measure_milliseconds(partial(run_query, query))
                    arguments = options | task_options | {"by": "region"}
                    check = measure_milliseconds(partial(run_gate, calibration, arguments))
                    print_row(name, task, bare, check, format_ratio(check / bare))
