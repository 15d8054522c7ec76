"""Running Polars code on the partitions of a Spark DataFrame."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator

import polars as pl
import pyarrow as pa
from pyspark.errors import PySparkTypeError
from pyspark.ml.functions import vector_to_array
from pyspark.ml.linalg import VectorUDT
from pyspark.sql import Column, DataFrame
from pyspark.sql import functions as sf
from pyspark.sql.pandas.functions import arrow_udf
from pyspark.sql.types import ArrayType, DataType, DoubleType, StructType

from cp_frames._core.columns import Schema, find_column
from cp_frames.errors import InputError
from cp_frames.integrations.spark._tables import (
    ERROR_MARKER,
    attach_serialized_error,
    convert_to_arrow_schema,
    convert_to_polars_schema,
    convert_to_spark_schema,
)

type BatchFunction = Callable[[pl.DataFrame], pl.DataFrame]

# Spark sends 10,000 rows at a time, too few to outweigh the cost of planning a Polars query.
_BATCH_BYTES = 32 * 2**20


class Partitions:
    """A Spark DataFrame as Polars sees it.

    Columns are addressed by position, since Spark parses dots and backticks in a name.
    """

    def __init__(self, frame: DataFrame) -> None:
        if not isinstance(frame, DataFrame):
            type_name = f"{type(frame).__module__}.{type(frame).__name__}"
            raise InputError(
                "not_a_spark_frame",
                t"Expected a Spark DataFrame, not {type_name}. "
                t"For a Polars frame, use the function of the same name in cp_frames.",
            )
        if columns := [name for name, count in Counter(frame.columns).items() if count > 1]:
            raise InputError(
                "duplicate_spark_columns",
                t"The table has more than one column {columns:list}. Drop or rename one.",
            )
        self._types = {field.name: field.dataType for field in frame.schema}
        self._aliases = {name: f"cp_column_{i}" for i, name in enumerate(self._types)}
        self._frame = frame.toDF(*self._aliases.values())
        self.schema = {name: _convert_to_polars_type(dtype) for name, dtype in self._types.items()}

    def find_columns(self, names: Iterable[str | None]) -> list[str]:
        """Those of `names` that the table has, in its letter case."""
        matches = (find_column(name, self.schema) for name in names if name is not None)
        return list(dict.fromkeys(name for name in matches if name is not None))

    def create_empty_plan(self, names: Iterable[str]) -> pl.LazyFrame:
        return pl.LazyFrame(schema={name: self.schema[name] for name in names})

    def map_batches(
        self,
        input_names: list[str],
        function: BatchFunction,
        outputs: Schema,
        sample_size: int | None = None,
    ) -> DataFrame:
        """Apply `function` to each batch of the columns `input_names`, or to a sample."""
        if self._frame.isStreaming:
            raise InputError(
                "streaming_frame", t"A stream is unbounded. Make this call inside foreachBatch."
            )
        source = self._frame.select(self._select_inputs(input_names))
        arrow_function = _ArrowFunction(input_names, source.schema, function, outputs)
        if sample_size is not None:
            source = source.orderBy(sf.rand(seed=0)).limit(sample_size).coalesce(1)
        return source.mapInArrow(arrow_function, arrow_function.output_type)

    def add_columns(
        self, input_names: list[str], function: BatchFunction, outputs: Schema
    ) -> DataFrame:
        """Add `outputs`, computed row by row. The other columns never leave the JVM."""
        inputs = self._select_inputs(input_names)
        fields = {f"cp_{i}": dtype for i, dtype in enumerate(outputs.values())}
        arrow_function = _ArrowFunction(
            input_names, self._frame.select(inputs).schema, function, fields
        )

        def compute_columns(rows: Iterator[pa.Array]) -> Iterator[pa.Array]:
            for batch in arrow_function(map(pa.RecordBatch.from_struct_array, rows)):
                yield batch.to_struct_array()

        udf = arrow_udf(compute_columns, arrow_function.output_type)  # type: ignore[call-overload]
        added = self._frame.withColumn("_cp_result", udf(sf.struct(*inputs)))
        columns = {name: sf.col(alias) for name, alias in self._aliases.items()}
        columns |= {name: sf.col("_cp_result")[f"cp_{i}"] for i, name in enumerate(outputs)}
        return added.select([value.alias(name) for name, value in columns.items()])

    def _select_inputs(self, names: list[str]) -> list[Column]:
        inputs = []
        for name in names:
            alias, dtype = self._aliases[name], self._types[name]
            if self.schema[name] == pl.Object:
                type_name = dtype.simpleString()
                raise InputError(
                    "unreadable_spark_column",
                    t"Column {name!r} has type {type_name}, which Polars cannot read. "
                    t"Cast it to a primitive type.",
                )
            values = sf.col(alias)
            if isinstance(dtype, VectorUDT):
                # vector_to_array fails on null, and the Polars checks say what to do about one.
                values = sf.when(values.isNotNull(), vector_to_array(values))
            inputs.append(values.alias(alias))
        return inputs


def _convert_to_polars_type(dtype: DataType) -> pl.DataType:
    if isinstance(dtype, VectorUDT):
        dtype = ArrayType(DoubleType())
    try:
        return convert_to_polars_schema(StructType().add("values", dtype))["values"]
    except PySparkTypeError:
        return pl.Object()


class _ArrowFunction:
    """A `BatchFunction`, adapted to map Spark's Arrow batches to Spark's Arrow batches."""

    def __init__(
        self, names: list[str], input_type: StructType, function: BatchFunction, outputs: Schema
    ) -> None:
        self._names, self._function = names, function
        self._error_marker = ERROR_MARKER  # The driver's, which an executor does not have.
        self.output_type = convert_to_spark_schema(outputs)
        self._input_schema, self._output_schema = (
            convert_to_arrow_schema(input_type),
            convert_to_arrow_schema(self.output_type),
        )

    def __call__(self, batches: Iterable[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
        for table in _merge_batches(batches):
            rows = pl.DataFrame(table.cast(self._input_schema).rename_columns(self._names))
            try:
                result = self._function(rows).to_arrow().rename_columns(self._output_schema.names)
            except InputError as error:
                attach_serialized_error(error, self._error_marker)
                raise
            yield from result.cast(self._output_schema).to_batches()


def _merge_batches(batches: Iterable[pa.RecordBatch]) -> Iterator[pa.Table]:
    buffered, byte_count = [], 0
    for batch in batches:
        buffered.append(batch)
        byte_count += batch.nbytes
        if byte_count >= _BATCH_BYTES:
            yield pa.Table.from_batches(buffered)
            buffered, byte_count = [], 0
    if buffered:
        yield pa.Table.from_batches(buffered)
