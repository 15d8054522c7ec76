"""Write tables atomically, and never over an input."""

import re
from collections.abc import Iterable, Mapping
from pathlib import Path

import polars as pl

from cp_frames._core.columns import select_column
from cp_frames._core.matching import is_text
from cp_frames._io.atomic import replace_atomically, validate_output_path
from cp_frames._io.databases import depends_on, write_database
from cp_frames._io.locations import Location, parse_location
from cp_frames.errors import InputError, emit_warning

# The prefixes that a spreadsheet evaluates as a formula.
_FORMULA_START = r"^(\s*[=+\-@]|[\t\r])"
_DURATIONS_AS_TEXT = pl.selectors.duration().dt.to_string()


def resolve_output(address: str, inputs: Iterable[Location]) -> Location:
    """Parse and validate `address`, before any computation starts."""
    location = parse_location(address)
    if location.is_compressed:
        raise InputError(
            "compressed_output",
            t"{location.address!r} would be compressed. Write plain text, or Parquet.",
        )
    if location.format in ("json", "arrow", "xlsx"):
        raise InputError(
            "input_only_format",
            t"{location.address!r} has a format that is only read. Write .parquet, .csv or .jsonl.",
        )
    _validate_output(location, inputs)
    return location


def resolve_html_output(address: str, inputs: Iterable[Location]) -> Location:
    location = Location(address, Path(address).absolute(), "html")
    if location.path.suffix.lower() not in (".html", ".htm"):
        raise InputError(
            "report_not_html",
            t"The report is an HTML page, so {location.address!r} must end in .html.",
        )
    _validate_output(location, inputs)
    return location


def _validate_output(location: Location, inputs: Iterable[Location]) -> None:
    for source in inputs:
        if _overwrites_input(location, source):
            raise InputError(
                "output_overwrites_input",
                t"Writing {location.address!r} would change the input {source}. Write elsewhere.",
            )
    validate_output_path(location.address, location.path.resolve())


def _overwrites_input(target: Location, source: Location) -> bool:
    if source.matches:
        return target.path.full_match(source.path) or any(
            _overwrites_input(target, match) for match in source.matches
        )
    if source.path.is_dir():
        return target.path.resolve().is_relative_to(source.path.resolve())
    if not target.path.exists():
        return False
    if source.format == "duckdb":
        return depends_on(source, target)
    return target.path.samefile(source.path)


def validate_lossless_format(location: Location, content: str) -> None:
    if location.is_text or location.format in ("json", "xlsx"):
        raise InputError(
            "lossy_format",
            t"{location.address!r} cannot keep a {content} exactly, as text loses column types, "
            t"nested values and infinities. Use a .parquet file or a DuckDB table.",
        )


def write_table(
    frame: pl.LazyFrame,
    location: Location,
    *,
    spreadsheet: bool = False,
    sql_types: Mapping[str, str] | None = None,
) -> None:
    """Write `frame` to `location`. `spreadsheet` escapes formulas in a CSV file."""
    if location.format == "duckdb":
        write_database(frame, location, sql_types or {})
        return
    with replace_atomically(location.path) as temporary_path:
        if location.format == "parquet":
            frame.sink_parquet(temporary_path, row_group_size=_get_row_group_size(frame))
        elif location.format == "jsonl":
            frame = _widen_floats(frame).with_columns(_DURATIONS_AS_TEXT)
            frame.map_batches(_warn_non_finite, streamable=True).sink_ndjson(temporary_path)
        else:
            frame = _serialize_nested(_widen_floats(frame))
            # Excel needs the BOM for UTF-8, and quotes where it also splits fields at semicolons.
            (_escape_formulas(frame) if spreadsheet else frame).sink_csv(
                temporary_path,
                separator="\t" if location.path.suffix.lower() == ".tsv" else ",",
                include_bom=spreadsheet,
                quote_style="non_numeric" if spreadsheet else "necessary",
            )


def _get_row_group_size(frame: pl.LazyFrame) -> int:
    """Use fewer rows for wide schemas, since the writer buffers several row groups."""
    value_count = sum(
        field_type.size
        if isinstance(field_type, pl.Array)
        else len(getattr(field_type, "fields", [field_type]))
        for field_type in frame.collect_schema().dtypes()
    )
    return max(100, min(120_000, 4_000_000 // max(1, value_count)))


def _warn_non_finite(batch: pl.DataFrame) -> pl.DataFrame:
    for column, values in batch.to_dict().items():
        if values.dtype.is_float() and not values.is_finite().all():
            emit_warning(
                "json_non_finite",
                t"Column {column!r} holds NaN or infinity, which JSON stores as null. Parquet, "
                t"CSV and DuckDB keep them.",
            )
    return batch


def _escape_formulas(frame: pl.LazyFrame) -> pl.LazyFrame:
    """Prefix `'` to the values and column names that start like a formula."""
    return frame.with_columns(
        select_column(name).cast(pl.String).str.replace(_FORMULA_START, "'$1")
        for name, dtype in frame.collect_schema().items()
        if is_text(dtype)
    ).rename(lambda name: "'" + name if re.match(_FORMULA_START, name) else name)


def _widen_floats(frame: pl.LazyFrame) -> pl.LazyFrame:
    """Cast floats to Float64: the shortest text of a Float32 would parse to another Float64."""
    types = frame.collect_schema().items()
    return frame.with_columns(
        select_column(name).cast(_get_widened_type(dtype))
        for name, dtype in types
        if _get_widened_type(dtype) != dtype
    )


def _get_widened_type(dtype: pl.DataType) -> pl.DataType:
    if dtype == pl.Binary:
        raise InputError(
            "binary_column_in_text",
            t"A column holds bytes, which a text format cannot store. Write Parquet or a DuckDB "
            t"table.",
        )
    if isinstance(dtype, pl.Struct):
        return pl.Struct(
            {
                name: _get_widened_type(field_type)
                for name, field_type in pl.Schema(dtype.to_schema()).items()
            }
        )
    if isinstance(dtype, pl.List | pl.Array):
        return pl.List(
            _get_widened_type(
                dtype.inner if isinstance(dtype.inner, pl.DataType) else dtype.inner()
            )
        )
    return pl.Float64() if dtype.is_float() else dtype


def _serialize_nested(frame: pl.LazyFrame) -> pl.LazyFrame:
    """Convert lists and structs to JSON text, and durations to ISO 8601."""

    def encode_json(values: pl.Expr) -> pl.Expr:
        wrapped = pl.struct(v=values).struct.json_encode()
        bare = wrapped.str.strip_prefix('{"v":').str.strip_suffix("}")
        return pl.when(values.is_not_null()).then(bare)

    schema = frame.collect_schema()
    return frame.with_columns(
        *(
            encode_json(select_column(name)).alias(name)
            for name in schema
            if schema[name].is_nested()
        ),
        _DURATIONS_AS_TEXT,
    )
