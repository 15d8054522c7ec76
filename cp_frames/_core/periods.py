"""Calendar periods in a column's own time zone, across clock changes."""

from datetime import timedelta

import polars as pl

from cp_frames._core.columns import Schema, resolve_column
from cp_frames._core.limits import MAX_TABLE_ROWS, validate_limit
from cp_frames._core.options import validate_choice
from cp_frames.errors import InputError

PERIODS = {"hour": "1h", "day": "1d", "week": "1w", "month": "1mo", "quarter": "1q", "year": "1y"}
_MAX_DAYS = {"day": 1, "week": 7, "month": 31, "quarter": 92, "year": 366}


def truncate_time(values: pl.Expr, dtype: pl.DataType, period: str) -> pl.Expr:
    """Map each Date or Datetime to the first instant of its local `period`, such as '1d'.

    An hour that the clock repeats is two periods. A day whose midnight repeats is one.
    """
    if not isinstance(dtype, pl.Datetime) or dtype.time_zone in (None, "UTC"):
        return values.dt.truncate(period)
    if period != "1h":
        local_start = values.dt.replace_time_zone(None).dt.truncate(period)
        return localize_time(local_start, dtype)
    start = values - _get_time_since_hour(values)
    # After a 30-minute clock change, `start` precedes the change, which begins the period.
    remainder = _get_time_since_hour(start)
    hour = pl.duration(hours=1, time_unit=dtype.time_unit)
    return pl.when(remainder.to_physical() == 0).then(start).otherwise(start - remainder + hour)


def localize_time(local_times: pl.Expr, dtype: pl.Datetime) -> pl.Expr:
    """Convert naive times to `dtype`. A repeated or skipped time takes the earlier UTC offset."""

    def attach_zone(times: pl.Expr) -> pl.Expr:
        return times.dt.replace_time_zone(
            dtype.time_zone, ambiguous="earliest", non_existent="null"
        )

    local_times = local_times.cast(pl.Datetime(dtype.time_unit), strict=False)
    day = pl.duration(hours=24, time_unit=dtype.time_unit)
    return attach_zone(local_times).fill_null(attach_zone(local_times - day) + day)


def _get_time_since_hour(values: pl.Expr) -> pl.Expr:
    local_times = values.dt.replace_time_zone(None)
    return local_times - local_times.dt.truncate("1h")


def resolve_time_column(name: str, schema: Schema) -> str:
    column = resolve_column(name, schema, "time")
    if not isinstance(dtype := schema[column], pl.Date | pl.Datetime):
        raise InputError(
            "invalid_time_type",
            t"Time column {column!r} has type {dtype}. Parse it to Date or Datetime first.",
        )
    return column


def parse_period(every: str | None, time: str | None) -> str:
    """The name of the period: a key of `PERIODS`, by default "day"."""
    if time is None and every is not None:
        raise InputError(
            "every_without_time",
            t"{'every':option} has no effect without {'time':option}, the column of dates. "
            t"Add that.",
        )
    every = "day" if every is None else every
    validate_choice("every", every, [*PERIODS, *PERIODS.values()])
    return next(name for name, interval in PERIODS.items() if every in (name, interval))


def create_null_time_error(column: str) -> InputError:
    return InputError(
        "null_time",
        t"Time column {column!r} holds null, so those rows belong to no period or calibration. "
        t"Fill in or filter out those rows.",
    )


def align_times(times: pl.Series, dtype: pl.DataType, column: str) -> pl.Series:
    """`times` in the type of `column`. For a Date, that is the first date not before them."""
    zones = [kind.time_zone for kind in (times.dtype, dtype) if isinstance(kind, pl.Datetime)]
    if len(zones) == 2 and zones.count(None) == 1:
        other_type = times.dtype
        raise InputError(
            "mixed_time_zones",
            t"Time column {column!r} has type {dtype}, but is compared with times of type "
            t"{other_type}. Give both a time zone, or neither.",
        )
    values = pl.first()
    if dtype == pl.Date and times.dtype != pl.Date:
        local = values.dt.replace_time_zone(None)
        is_after_midnight = local != local.dt.truncate("1d")
        values = local.dt.date() + pl.duration(days=is_after_midnight.cast(pl.Int32))
    elif isinstance(dtype, pl.Datetime) and dtype.time_zone and times.dtype == pl.Date:
        values = localize_time(values, dtype)
    return times.to_frame().select(values.cast(dtype)).to_series()


def list_periods(first: pl.Series, last: pl.Series, every: str) -> pl.Series:
    """The start of each period from that of the time `first` to the one after that of `last`."""
    dtype, interval = first.dtype, PERIODS[every]
    if every == "hour" and dtype == pl.Date:
        every, interval = "day", PERIODS["day"]
    # Steps of at most a quarter of a period reach every period, whatever the clock does.
    step = timedelta(minutes=15) if every == "hour" else timedelta(hours=6)
    start, stop = (pl.lit(time).cast(pl.Datetime("us")).first() for time in (first, last))
    margin = timedelta(hours=2) if every == "hour" else timedelta(days=_MAX_DAYS[every] + 2)
    span = pl.select(stop + margin - start).item()
    validate_limit(span // step // 4, MAX_TABLE_ROWS, "hours or days", "Filter out wrong times.")
    times = pl.select(pl.datetime_range(start, stop + margin, step).cast(dtype)).to_series()
    starts, last_start = (
        values.to_frame().select(truncate_time(pl.first(), dtype, interval)).to_series()
        for values in (times, last)
    )
    starts = starts.unique().sort()
    return starts.head(int((starts <= last_start).sum()) + 1)


def find_time_index(times: pl.Expr, instants: pl.Series) -> pl.Expr:
    """How many of the ascending `instants`, which have the type of `times`, are not after it."""
    distinct = instants.to_physical().unique(maintain_order=True)
    index = times.to_physical().bin_intervals(distinct, labels=False).cast(pl.Int64)
    if len(distinct) == len(instants):
        return index
    counts = [0, *instants.to_physical().search_sorted(distinct, side="right")]
    return index.replace_strict(range(len(counts)), counts, return_dtype=pl.Int64)
