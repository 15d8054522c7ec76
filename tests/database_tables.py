"""A temporary PostgreSQL server, and Polars frames stored in SQL tables."""

import json
import os
import shutil
import socket
import subprocess
import tempfile
from contextlib import contextmanager
from pathlib import Path

import polars as pl
import sqlalchemy as sa


def find_postgresql():
    """The directory of the server's programs, which Debian keeps out of PATH; or None."""
    candidates = [shutil.which("initdb"), *Path("/usr/lib/postgresql").glob("*/bin/initdb")]
    return next((Path(path).resolve().parent for path in candidates if path), None)


@contextmanager
def start_postgresql():
    """Yield the URL of a new server on 127.0.0.1. It refuses to run as root."""
    programs, user = find_postgresql(), "nobody" if os.geteuid() == 0 else None
    with tempfile.TemporaryDirectory() as directory, socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        port = listener.getsockname()[1]
        listener.close()
        if user:
            shutil.chown(directory, user)

        def run_program(name, *arguments):
            command = [programs / name, "-D", f"{directory}/data", *arguments]
            subprocess.run(command, user=user, cwd=directory, check=True, stdout=subprocess.DEVNULL)

        run_program("initdb", "--no-sync", "--no-locale", "-EUTF8", "-Atrust", "-Utester")
        settings = f"-h 127.0.0.1 -p {port} -k '' -F -c TimeZone=Asia/Kolkata"
        run_program("pg_ctl", "start", "-w", "-l", f"{directory}/log", "-o", settings)
        try:
            yield f"postgresql+psycopg://tester@127.0.0.1:{port}/postgres"
        finally:
            run_program("pg_ctl", "stop", "-w", "-m", "immediate")


def store_rows(connection, rows, *, is_json):
    """Create the table `scored`, whose lists are JSON or arrays, and return it."""
    is_sqlite = connection.dialect.name == "sqlite"

    def get_sql_type(dtype):
        if dtype == pl.List:
            return sa.JSON(none_as_null=True) if is_json else sa.ARRAY(get_sql_type(dtype.inner))
        if dtype == pl.Datetime:
            return sa.Text() if is_sqlite else sa.DateTime(timezone=bool(dtype.time_zone))
        types = {pl.Date: sa.Date, pl.Boolean: sa.Boolean, pl.Float64: sa.Double}
        return sa.BigInteger() if dtype.is_integer() else types.get(dtype.base_type(), sa.Text)()

    columns = [
        sa.Column(name, get_sql_type(dtype), key=f"column_{index}")
        for index, (name, dtype) in enumerate(rows.schema.items())
    ]
    table = sa.Table("scored", sa.MetaData(), *columns)
    table.create(connection)
    if is_sqlite:
        rows = rows.with_columns(pl.selectors.datetime().dt.to_string("iso:strict"))
    for batch in rows.iter_slices():
        records = [dict(zip(table.c.keys(), row, strict=True)) for row in batch.rows()]
        connection.execute(table.insert(), records)
    return table


def encode_lists(rows):
    """The rows with each list as JSON text."""
    return rows.with_columns(
        pl.col(name).map_elements(lambda values: json.dumps(values.to_list()), pl.String)
        for name, dtype in rows.schema.items()
        if dtype == pl.List
    )
