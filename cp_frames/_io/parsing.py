"""Parse text fields. An unparsable value is an error, never a null."""

import re
from collections.abc import Callable

import polars as pl

from cp_frames._core.periods import localize_time
from cp_frames._io.duckdb_scans import connect
from cp_frames.errors import InputError, Option

_TIME_OFFSET = r":\d\d(\.\d+)? ?(Z|UTC|[+-]\d\d(:?\d\d)?)$"
_YEAR_FIRST = r"^\s*\d{4}[-/]\d\d?[-/]\d"
_YEAR_LAST_DATES = [
    *(mark.join(fields) for mark in "/-." for fields in (("%d", "%m", "%Y"), ("%m", "%d", "%Y"))),
    *("%d %B %Y", "%d-%B-%Y", "%B %d, %Y"),
]
_YEAR_LAST_FORMATS = [
    date + time for date in _YEAR_LAST_DATES for time in ("", " %H:%M", " %H:%M:%S")
]
_OFFSET_DIRECTIVE = re.compile(r"%(?:[:#]*z|[+s])")

# The types that text can be inferred as, in order of preference.
TYPE_PARSERS: dict[pl.DataType, Callable[[pl.Expr], pl.Expr]] = {
    pl.Int64(): lambda text: text.cast(pl.Int64, strict=False),
    pl.Float64(): lambda text: text.cast(pl.Float64, strict=False).fill_nan(None),
    pl.Boolean(): lambda text: text.str.to_lowercase().replace_strict(
        {"true": True, "false": False}, default=None
    ),
    pl.Date(): lambda text: text.str.to_date("%Y-%m-%d", strict=False),
}


def is_round_trip(text: pl.Expr, dtype: pl.DataType) -> pl.Expr:
    """Whether every value converts to `dtype` and back unchanged, as 7 does and 007 does not."""
    normalized = text.str.to_lowercase() if dtype == pl.Boolean else text
    return TYPE_PARSERS[dtype](text).cast(pl.String).eq_missing(normalized).all()


def normalize_text(text: pl.Expr) -> pl.Expr:
    """Strip whitespace, apply NFC normalization, and replace empty strings with null."""
    return text.str.strip_chars().str.normalize("NFC").replace("", None)


def parse_numbers(text: pl.Series, *, decimal_comma: bool, allow_decimal_comma: bool) -> pl.Series:
    if not decimal_comma:
        numbers = text.cast(pl.Float64, strict=False)
        if numbers.null_count() == text.null_count():
            return numbers
        decimal_comma = allow_decimal_comma and text.str.contains(",", literal=True).any()
    column, text = text.name, _strip_to_null(text)
    normalized = text.str.replace(",", ".", literal=True) if decimal_comma else text
    # An exponent gives exactly the float of the equivalent decimal fraction.
    numbers = normalized.str.replace(r"\s*%$", "e-2").cast(pl.Float64, strict=False)
    if decimal_comma and (value := text.filter(text.str.contains(".", literal=True)).first()):
        raise InputError(
            "ambiguous_decimal_point",
            t"Column {column!r} holds {value!r}, whose point may separate thousands or decimals. "
            t"Save the numbers with one decimal separator and no others. For points, drop "
            t"{Option('decimal_comma', True)}.",
        )
    if (value := _find_unparsed_value(text, numbers)) is not None:
        remedy = t"Correct it, or remove rows that hold no data, such as units and totals."
        if "," in value and not decimal_comma:
            remedy = t"If that is a decimal comma, pass {Option('decimal_comma', True)}."
        raise InputError(
            "unparsable_number",
            t"Column {column!r} holds {value!r}, which is not a number. {remedy}",
        )
    return numbers


def convert_percentages(numbers: pl.Series) -> pl.Series:
    """Divide by 100 in decimal notation, which avoids a floating-point rounding error."""
    digits, exponent = numbers.cast(pl.String).str.splitn("e", 2).struct.unnest()
    shifted = digits + "e" + (exponent.cast(pl.Int32).fill_null(0) - 2).cast(pl.String)
    return shifted.cast(pl.Float64, strict=False).fill_null(numbers).alias(numbers.name)


def has_time_offset(text: pl.Series, time_format: str | None) -> bool:
    if time_format is not None:
        return bool(_OFFSET_DIRECTIVE.search(time_format))
    return text.str.strip_chars().str.contains(_TIME_OFFSET).any()


def is_year_first(text: pl.Series) -> bool:
    return _strip_to_null(text).str.contains(_YEAR_FIRST).all()


def find_time_format(text: pl.Series) -> str | None:
    """The one format with the year last that parses every value, or None."""
    text = _strip_to_null(text).drop_nulls()
    # %Y would read the 24 of 01/02/24 as that year.
    if not text.str.contains(r"\D\d{4}( |$)").all():
        return None
    formats = [
        time_format
        for time_format in _YEAR_LAST_FORMATS
        if not text.str.to_datetime(time_format, strict=False).has_nulls()
    ]
    return formats[0] if len(formats) == 1 else None


def parse_times(text: pl.Series, time_format: str | None, time_zone: str | None) -> pl.Series:
    """Parse to `time_zone`, or to naive UTC. Without `time_format`, the year must come first."""
    column, text = text.name, _strip_to_null(text)
    if time_format is not None:
        times = text.str.to_datetime(time_format, time_unit="us", time_zone="UTC", strict=False)
        has_offset = pl.repeat(bool(_OFFSET_DIRECTIVE.search(time_format)), len(text), eager=True)
    else:
        times = pl.Series(dtype=pl.Datetime("us", "UTC")).extend_constant(None, len(text))
        year_first = text.str.contains(_YEAR_FIRST)
        has_offset = text.str.contains(_TIME_OFFSET)
        for mask in (year_first & has_offset, year_first & ~has_offset):
            if mask.any():
                selected = text.zip_with(mask, text.clear(1)).str.replace(r" ?UTC$", "Z")
                parsed = selected.str.to_datetime(time_unit="us", time_zone="UTC", strict=False)
                times = times.fill_null(parsed)
    if (value := _find_unparsed_value(text, times)) is not None:
        expected = "2024-01-31 or 2024-01-31 13:30" if time_format is None else repr(time_format)
        raise InputError(
            "unparsable_time",
            t"Time column {column!r} holds {value!r}, which is not a date like {expected}. Pass "
            t"{'time_format':option} with a format such as '%d/%m/%Y', '%m/%d/%Y' or '%d %b %Y'. "
            t"Spreadsheet day numbers must be saved as dates.",
        )
    naive_times = times.dt.replace_time_zone(None).alias(text.name)
    if time_zone is None:
        return naive_times
    local_times = localize_time(pl.lit(naive_times), pl.Datetime("us", time_zone))
    instants = (
        pl.when(has_offset).then(times.dt.convert_time_zone(time_zone)).otherwise(local_times)
    )
    return pl.select(instants.alias(text.name)).to_series()


def parse_durations(text: pl.Series, known_values: pl.Series) -> pl.Series:
    """Match ISO 8601 durations with `known_values`, since Polars writes but cannot parse them."""
    known_values, text = known_values.drop_nulls().unique(), _strip_to_null(text)
    durations = text.replace_strict(known_values.dt.to_string(), known_values, default=None)
    if (value := _find_unparsed_value(text, durations)) is not None:
        column = text.name
        raise InputError(
            "unknown_duration",
            t"Column {column!r} holds {value!r}, which is no calibrated duration. Use Parquet, "
            t"which keeps the type.",
        )
    return durations


def parse_lists(text: pl.Series, dtype: pl.DataType) -> pl.Series:
    """Parse JSON lists, or lists as DuckDB writes them: [low, high]."""
    text = _strip_to_null(text)
    if (decoded := _try_decode_json(text, dtype)) is not None:
        return decoded
    # NumPy prints ['a' 'b'], which DuckDB would read as one item.
    if not text.str.contains(r"'\s+'").any():
        with connect() as connection:
            rows = connection.from_arrow(text.to_frame("text").to_arrow())
            lists = rows.project("try_cast(text AS VARCHAR[])").pl().to_series()
        lists = lists.cast(dtype, strict=False).alias(text.name)
        if lists.null_count() == text.null_count() and not lists.list.contains(None).any():
            return pl.Series(lists)
    return parse_json(text, dtype, '["cat", "dog"]')


def parse_json(text: pl.Series, dtype: pl.DataType | None, example: str) -> pl.Series:
    """Parse lists or structs, inferring `dtype` if None. Bisection finds an invalid value."""
    column, text = text.name, _strip_to_null(text)
    if (decoded := _try_decode_json(text, dtype)) is not None:
        return decoded
    while len(text) > 1:
        half = text.head(len(text) // 2)
        text = half if _try_decode_json(half, dtype) is None else text.slice(len(half))
    value = text[0]
    raise InputError(
        "unparsable_json",
        t"Column {column!r} holds {value!r}, which is not JSON like {example}. Write it with "
        t"to_json in SQL or json.dumps in Python, or use Parquet.",
    )


def _try_decode_json(text: pl.Series, dtype: pl.DataType | None) -> pl.Series | None:
    if not text.str.contains(r"(?s)^[\[{].*[\]}]$").all():
        return None
    try:
        decoded = text.str.json_decode(dtype)
    except pl.exceptions.PolarsError:
        return None
    return decoded if len(decoded) == len(text) else None


def _strip_to_null(text: pl.Series) -> pl.Series:
    return text.str.strip_chars().replace("", None)


def _find_unparsed_value(text: pl.Series, values: pl.Series) -> str | None:
    unparsed = text.filter(values.is_null()).drop_nulls()
    return unparsed[0] if len(unparsed) else None
