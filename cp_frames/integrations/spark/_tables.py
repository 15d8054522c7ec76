"""Small tables and errors transferred between Spark and the driver."""

import base64
import pickle
import re
import secrets
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import polars as pl
import pyarrow as pa
from pyspark.errors import PySparkException
from pyspark.sql import DataFrame
from pyspark.sql import functions as sf
from pyspark.sql.pandas.types import from_arrow_schema, to_arrow_schema
from pyspark.sql.types import StructType

from cp_frames._calibration.formats.reader import CALIBRATION_READER
from cp_frames._core.columns import Schema, get_key_names
from cp_frames._core.frames import AnyFrame
from cp_frames._core.limits import validate_group_count, validate_table_size
from cp_frames.errors import InputError

type Table = AnyFrame | DataFrame

# Up to this count, collecting the strata is cheaper than a job that counts them head.
_MAX_UNCHECKED_STRATA = 100_000
# Random, so that no text from the data can pass for a serialized error and be unpickled.
ERROR_MARKER = f"cp_frames error {secrets.token_hex()}: "


def convert_to_arrow_schema(schema: StructType) -> pa.Schema:
    return to_arrow_schema(schema, timezone="UTC")


def convert_to_polars_schema(schema: StructType) -> Schema:
    return pl.DataFrame(convert_to_arrow_schema(schema).empty_table()).schema


def convert_to_spark_schema(schema: Schema) -> StructType:
    return from_arrow_schema(pl.DataFrame(schema=schema).to_arrow().schema)


def attach_serialized_error(error: InputError, marker: str) -> None:
    """Spark returns an executor's error only as the text of its traceback, notes included."""
    error.add_note(marker + base64.b64encode(pickle.dumps(error)).decode())


def collect_frame(frame: DataFrame) -> pl.DataFrame:
    """Run the job, and raise an executor's `InputError` with its code and parameters."""
    try:
        return pl.DataFrame(frame.toArrow())
    except PySparkException as error:
        if match := re.search(rf"{ERROR_MARKER}(\S+)", str(error)):
            raise pickle.loads(base64.b64decode(match[1])) from None
        raise


def collect_strata(
    strata: DataFrame,
    rows: DataFrame,
    by: Sequence[str],
    class_count: int = 1,
    alpha_count: int = 1,
) -> pl.DataFrame:
    """Collect an aggregate, unless it has too many groups.

    `rows` is what was aggregated: the `get_key_names` of `by`, and `cp_rows` to add up.
    """
    head = collect_frame(strata.limit(_MAX_UNCHECKED_STRATA + 1))
    if head.height <= _MAX_UNCHECKED_STRATA:
        return head
    if by:
        groups = sf.count_distinct(sf.struct(*get_key_names(len(by))))
        group_count, row_count = collect_frame(rows.select(groups, sf.sum("cp_rows"))).row(0)
        validate_group_count(by, group_count, row_count)
        validate_table_size(group_count, class_count, alpha_count)
    return collect_frame(strata)


def collect_calibration(calibration: Table) -> AnyFrame:
    if isinstance(calibration, pl.LazyFrame):
        return CALIBRATION_READER.collect_rows(calibration)[0]
    if not isinstance(calibration, DataFrame):
        return calibration
    # The columns distinguish a table of rows from a calibration before any of it is collected.
    names = pl.DataFrame(schema=dict.fromkeys(calibration.columns, pl.Null))
    CALIBRATION_READER.collect_rows(names)
    return collect_frame(calibration)


@contextmanager
def persist_frame(frame: DataFrame) -> Iterator[DataFrame]:
    try:
        yield frame.persist()
    finally:
        frame.unpersist()
