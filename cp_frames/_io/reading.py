"""Scan a table from any location, and type its text columns by their role."""

import os
from collections.abc import Callable, Collection, Iterable, Sequence
from functools import cached_property, partial

import polars as pl

from cp_frames._core.columns import find_column, resolve_columns, select_column
from cp_frames._core.frames import AnyFrame
from cp_frames._core.matching import MISSING_LABEL_MARKERS, find_missing_label_markers
from cp_frames._io import parsing
from cp_frames._io.locations import Location, resolve_input
from cp_frames._io.scanning import scan_location
from cp_frames.errors import InputError, Option

_SAMPLE_ROWS = 1_000
_SPARK_VECTOR_FIELDS: dict[str, pl.DataType] = {
    "type": pl.Int8(),
    "size": pl.Int32(),
    "indices": pl.List(pl.Int32),
    "values": pl.List(pl.Float64),
}
_PROBABILITIES_EXAMPLE = '[0.2, 0.8] or {"cat": 0.2, "dog": 0.8}'


def scan_table(
    source: str | os.PathLike[str],
    *,
    probs: Sequence[str] = (),
    keys: Sequence[str] = (),
    numbers: Sequence[str] = (),
    sets: Sequence[str] = (),
    time: str | None = None,
    time_format: str | None = None,
    time_zone: str | None = None,
    encoding: str | None = None,
    decimal_comma: bool = False,
    percent: bool = False,
) -> pl.LazyFrame:
    """Read a file or `database.duckdb:table` as the command line does.

    Any other CSV column gets a type only if that preserves the text of every value.

    Args:
        source: The file, glob pattern, directory of Parquet files, or table.
        probs: Columns of probabilities, as numbers, percentages with a sign, or JSON.
        keys: Label and group columns. Surrounding whitespace is stripped.
        numbers: Other columns of numbers, such as weights.
        sets: Columns of prediction sets as JSON lists.
        time: A column of dates or times.
        time_format: The `strptime` format of `time`. Required where day and month are ambiguous.
        time_zone: The zone to convert `time` and every zoned column to.
        encoding: The encoding of a text file that is not UTF-8.
        decimal_comma: Whether the decimal separator is a comma.
        percent: Whether `probs` run from 0 to 100 with no sign.

    Returns:
        A streaming frame. An empty CSV field is null.

    Raises:
        InputError: The source or a column is missing, or, on collection, a value is unparsable.
    """
    columns = [*probs, *keys, *numbers, *sets, *([time] if time else [])]
    reader = TableReader(resolve_input(source), columns, encoding, decimal_comma, time_zone)
    resolve_columns(columns, reader.schema, "such")
    reader.parse_probabilities(probs, percent=percent)
    reader.parse_numbers(numbers)
    reader.parse_sets(sets)
    for name in keys:
        reader.parse_key(name, infer_type=True)
    if time is not None:
        reader.parse_time(time, time_format)
    reader.infer_types(reader.schema)
    return reader.build_frame()


def convert_time_zones(frame: pl.LazyFrame, time_zone: str | None) -> pl.LazyFrame:
    """Convert every zoned Datetime column of `frame` to `time_zone`, unless that is None."""
    if time_zone is None:
        return frame
    try:
        pl.Series(dtype=pl.Datetime).dt.replace_time_zone(time_zone)
    except pl.exceptions.PolarsError as error:
        raise InputError(
            "unknown_time_zone",
            t"{Option('time_zone', time_zone)} is not a time zone. Pass an IANA name such as "
            t"Europe/Berlin.",
        ) from error
    return frame.with_columns(pl.selectors.datetime(time_zone="*").dt.convert_time_zone(time_zone))


class TableReader:
    """Collects a parser for each column. The first role declared for a column decides its type.

    A missing column is ignored here, and reported by the computation.
    """

    def __init__(
        self,
        location: Location,
        expected: Collection[str],
        encoding: str | None,
        decimal_comma: bool,
        time_zone: str | None,
    ) -> None:
        self.location = location
        self._time_zone = time_zone
        scan = scan_location(location, expected, encoding)
        self._raw = convert_time_zones(scan.frame, time_zone)
        self.schema = self._raw.collect_schema()
        self._parse_numbers = partial(
            parsing.parse_numbers,
            decimal_comma=decimal_comma,
            allow_decimal_comma=scan.is_semicolon_separated,
        )
        self._expressions: dict[str, pl.Expr] = {}
        self._inferred_columns: list[str] = []

    def parse_probabilities(self, names: Iterable[str], *, percent: bool) -> None:
        for name in self._resolve_untyped(names):
            dtype = self.schema[name]
            if dtype == pl.String and (nested := self._infer_nested_type(name)) is not None:
                decode = partial(parsing.parse_json, dtype=nested, example=_PROBABILITIES_EXAMPLE)
                self._add_parser(name, decode, dtype := nested)
            elif dtype == pl.String and percent:
                self._expressions[name] = select_column(name).str.strip_chars_end("% ")
                self._add_parser(name, self._parse_numbers, dtype := pl.Float64())
            elif dtype == pl.String:
                self._add_parser(name, self._parse_numbers, pl.Float64())
            if percent and not dtype.is_numeric():
                raise InputError(
                    "percent_not_numeric",
                    t"{Option('percent', True)} needs numeric columns, but {name!r} is {dtype}.",
                )
            if percent:
                self._add_parser(name, parsing.convert_percentages, pl.Float64())

    def parse_numbers(self, names: Iterable[str | None]) -> None:
        for name in self._resolve_text_columns(names):
            self._add_parser(name, self._parse_numbers, pl.Float64())

    def parse_numeric_label(self, name: str) -> None:
        """Like `parse_numbers`, but `NA` and the like are null."""
        for column in self._resolve_text_columns([name] if self.location.is_text else []):
            text = select_column(column).str.strip_chars()
            self._expressions[column] = pl.when(~text.is_in(MISSING_LABEL_MARKERS)).then(text)
            self._add_parser(column, self._parse_numbers, pl.Float64())

    def parse_sets(self, names: Iterable[str], item_type: pl.DataType | None = None) -> None:
        dtype = pl.List(item_type or pl.String)
        decode = partial(parsing.parse_lists, dtype=dtype)
        for name in self._resolve_text_columns(names):
            self._add_parser(name, decode, dtype)

    def parse_label_lists(self, name: str) -> None:
        """Parse `name` as lists of integers or of text, if its sampled values are JSON lists."""
        for column in self._resolve_text_columns([name]):
            values = self.sample[column].drop_nulls()
            if len(values) and values.str.contains(r"^\s*\[.*\]\s*$").all():
                has_integers = values.str.contains(r"^[\[\]\s,\d-]*$").all()
                self.parse_sets([column], pl.Int64() if has_integers else None)

    def parse_time(self, name: str, time_format: str | None, time_zone: str | None = None) -> None:
        """Parse `name` to a Datetime in `time_zone`, which defaults to the reader's."""
        time_zone = time_zone or self._time_zone
        for column in self._resolve_text_columns([name]):
            if time_format is None and not parsing.is_year_first(self.sample[column]):
                texts = self._raw.select(select_column(column).unique()).collect().to_series()
                time_format = parsing.find_time_format(texts)
            parse = partial(parsing.parse_times, time_format=time_format, time_zone=time_zone)
            self._add_parser(column, parse, pl.Datetime("us", time_zone))

    def parse_typed_time(self, name: str, time_format: str | None, offset_zone: str) -> None:
        """Parse `name` to the type that its text shows: Date, or a naive or a zoned Datetime.

        Times with an offset are converted to the reader's zone, or else to `offset_zone`.
        """
        for column in self._resolve_text_columns([name]):
            is_date = parsing.is_round_trip(select_column(column), pl.Date())
            if parsing.has_time_offset(self.sample[column], time_format):
                self.parse_time(column, time_format, self._time_zone or offset_zone)
            elif time_format is None and all(
                rows.lazy().select(is_date).collect().item() for rows in (self.sample, self._raw)
            ):
                self._expressions[column] = parsing.TYPE_PARSERS[pl.Date()](select_column(column))
            else:
                self.parse_time(column, time_format)

    def parse_key(self, name: str, known_values: Iterable[str] = (), *, infer_type: bool) -> None:
        """Declare a label or group column. It is normalized if all `known_values` are."""
        for column in self._resolve_text_columns([name] if self.location.is_text else []):
            self._expressions[column] = (
                parsing.normalize_text(select_column(column))
                if _is_normalized(known_values)
                else select_column(column)
            )
            if infer_type and self.location.format == "csv":
                self._inferred_columns.append(column)

    def parse_typed_key(self, name: str, known_values: pl.Series) -> None:
        """Parse a key of a text file to a type of `known_values` that text does not show."""
        dtype = known_values.dtype
        for column in self._resolve_untyped([name] if self.location.is_text else []):
            if dtype == pl.Float32 or dtype.is_decimal():
                self.parse_numbers([column])
                values = self._expressions.get(column, select_column(column))
                self._expressions[column] = values.cast(dtype if dtype.is_float() else pl.Float64)
            elif isinstance(dtype, pl.Datetime):
                self.parse_time(column, None, dtype.time_zone)
            elif dtype == pl.Duration and self.schema[column] == pl.String:
                parse = partial(parsing.parse_durations, known_values=known_values)
                self._add_parser(column, parse, dtype)

    def nullify_missing_labels(
        self, name: str, classes: pl.Series | None, set_columns: Iterable[str]
    ) -> None:
        """Read `NA` and the like as null in the CSV key column `name`, unless a class is named so.

        Without `classes`, the classes are the labels that occur in `set_columns`.
        """
        column = find_column(name, self.schema)
        if self.location.format != "csv" or column is None or column not in self._expressions:
            return
        labels = self._expressions[column]
        if classes is None:
            if not self._raw.select(labels.is_in(MISSING_LABEL_MARKERS).any()).collect().item():
                return
            classes = self._collect_set_members(set_columns)
        markers = find_missing_label_markers(classes)
        self._expressions[column] = pl.when(~labels.is_in(markers)).then(labels)

    def _collect_set_members(self, set_columns: Iterable[str]) -> pl.Series:
        columns = (find_column(name, self.schema) for name in set_columns)
        members = [
            self._raw.select(member=self._expressions[name]).explode("member").unique()
            for name in columns
            if name is not None
        ]
        return pl.concat(members).collect().to_series() if members else pl.Series(dtype=pl.String)

    def parse_fractions(self, names: Iterable[str]) -> None:
        """Parse as numbers those CSV columns whose sampled rows contain fractions."""
        for name in self._resolve_text_columns(names if self.location.format == "csv" else []):
            if self.sample[name].str.contains(r"^\s*[01]?[.,]\d+(e-\d+)?\s*$").any():
                self.parse_numbers([name])

    def infer_types(self, names: Iterable[str | None]) -> None:
        """Give each CSV column the first type that preserves the text of all its values."""
        for name in self._resolve_text_columns(names if self.location.format == "csv" else []):
            self._expressions[name] = select_column(name)
            self._inferred_columns.append(name)

    def build_frame(self) -> pl.LazyFrame:
        types = {name: list(parsing.TYPE_PARSERS) for name in self._inferred_columns}
        if types:
            types = self._filter_types(self.sample, types, allow_all_null=True)
        if any(types.values()):
            rows = self.sample if self.sample.height < _SAMPLE_ROWS else self._raw
            types = self._filter_types(rows, types)
        parsers = {
            name: parsing.TYPE_PARSERS[candidates[0]]
            for name, candidates in types.items()
            if candidates
        }
        return self._raw.with_columns(
            value.alias(name) for name, value in self._expressions.items()
        ).with_columns(parse(select_column(name)).alias(name) for name, parse in parsers.items())

    @cached_property
    def sample(self) -> pl.DataFrame:
        return self._raw.head(_SAMPLE_ROWS).collect()

    def _filter_types(
        self, rows: AnyFrame, types: dict[str, list[pl.DataType]], *, allow_all_null: bool = False
    ) -> dict[str, list[pl.DataType]]:
        """Keep those of each column's `types` in which `rows` round-trip."""
        texts = {name: self._expressions.get(name, select_column(name)) for name in types}
        conditions = [
            parsing.is_round_trip(texts[name], dtype)
            & (texts[name].is_not_null().any() | allow_all_null)
            for name in types
            for dtype in types[name]
        ]
        results = rows.lazy().select(
            condition.alias(str(index)) for index, condition in enumerate(conditions)
        )
        passed = iter(results.collect().row(0))
        return {name: [dtype for dtype in types[name] if next(passed)] for name in types}

    def _infer_nested_type(self, name: str) -> pl.DataType | None:
        first = self.sample[name].drop_nulls().head(1)
        if not first.str.contains(r"^\s*[\[{]").any():
            return None
        dtype = parsing.parse_json(first, None, _PROBABILITIES_EXAMPLE).dtype
        if isinstance(dtype, pl.Struct):
            names = [field.name for field in dtype.fields]
            is_vector = set(names) == set(_SPARK_VECTOR_FIELDS)
            return pl.Struct(
                _SPARK_VECTOR_FIELDS if is_vector else dict.fromkeys(names, pl.Float64)
            )
        if isinstance(dtype, pl.List) and isinstance(dtype.inner, pl.Struct):
            fields = dict(dtype.inner.to_schema())
            # Beside a text label, the score is a float even if the first row has only 0 and 1.
            if pl.String in fields.values():
                fields = {
                    key: pl.Float64 if kind.is_numeric() else kind for key, kind in fields.items()
                }
            return pl.List(pl.Struct(fields))
        return pl.List(pl.Float64)

    def _add_parser(
        self, name: str, parse: Callable[[pl.Series], pl.Series], dtype: pl.DataType
    ) -> None:
        values = self._expressions.get(name, select_column(name))
        self._expressions[name] = values.map_batches(
            lambda batch: parse(batch.alias(name)), dtype, is_elementwise=True
        )

    def _resolve_untyped(self, names: Iterable[str | None]) -> list[str]:
        requested = [name for name in names if name is not None]
        lowercase_names = {name.lower() for name in self.schema}
        columns = (
            find_column(name, self.schema) for name in requested if name.lower() in lowercase_names
        )
        return [name for name in dict.fromkeys(columns) if name and name not in self._expressions]

    def _resolve_text_columns(self, names: Iterable[str | None]) -> list[str]:
        return [name for name in self._resolve_untyped(names) if self.schema[name] == pl.String]


def _is_normalized(values: Iterable[str]) -> bool:
    text = pl.Series(values, dtype=pl.String).to_frame()
    return bool(text.select(parsing.normalize_text(pl.first()).eq_missing(pl.first()).all()).item())
