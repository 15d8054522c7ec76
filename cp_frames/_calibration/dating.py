"""The options that date a calibration, or make it a rolling history."""

import math
from contextlib import suppress
from dataclasses import dataclass
from datetime import date, datetime
from numbers import Integral, Real
from typing import TypedDict, Unpack

import polars as pl

from cp_frames._core.columns import Schema, find_column
from cp_frames._core.frames import AnyFrame
from cp_frames._core.periods import align_times, parse_period, resolve_time_column
from cp_frames.errors import InputError, Option


class TimeOptions(TypedDict, total=False):
    """The keyword arguments of `calibrate` that concern time."""

    time: str | None
    valid_from: date | str | None
    every: str | None
    window: int | None
    learning_rate: float | None
    label_time: str | None
    previous: AnyFrame | None


@dataclass(frozen=True)
class Dating:
    """Either one `valid_from`, or the `window` of a rolling history."""

    time: str
    dtype: pl.DataType
    valid_from: pl.Series | None = None
    every: str | None = None
    window: int | None = None
    learning_rate: float | None = None
    label_time: str | None = None
    previous: AnyFrame | None = None


def parse_dating(schema: Schema, **options: Unpack[TimeOptions]) -> Dating | None:
    """None for an undated calibration."""
    given = [name for name, value in options.items() if value is not None]
    if not given:
        return None
    time, valid_from, window = options.get("time"), options.get("valid_from"), options.get("window")
    if not isinstance(time, str) or (valid_from is None) == (window is None):
        raise InputError(
            "incomplete_dating",
            t"A dated calibration needs {'time':option} and exactly one of {'valid_from':option} "
            t"(one calibration) and {'window':option} (a rolling history); got {given:list}.",
        )
    if window is not None:
        return _parse_rolling(schema, time, options)
    if unused := [name for name in given if name not in ("time", "valid_from")]:
        option = unused[0]
        raise InputError(
            "option_without_window",
            t"{option:option} has no effect without {'window':option}. Drop it, or add that.",
        )
    instant = _parse_instant(valid_from)
    if find_column(time, schema) is None:
        return Dating(time, instant.dtype, instant)
    time = resolve_time_column(time, schema)
    return Dating(time, schema[time], align_times(instant, schema[time], time))


def _parse_instant(value: object) -> pl.Series:
    instant = value
    if isinstance(value, str):
        with suppress(ValueError):
            instant = (date if len(value) <= 10 else datetime).fromisoformat(value)
    if not isinstance(instant, date):
        raise InputError(
            "invalid_valid_from",
            t"{Option('valid_from', value)} must be a date or a datetime, or ISO text such as "
            t"'2025-03-31'.",
        )
    return pl.Series("valid_from", [instant])


def _parse_rolling(schema: Schema, time: str, options: TimeOptions) -> Dating:
    window, learning_rate = options.get("window"), options.get("learning_rate")
    learning_rate = 0.1 if learning_rate is None else learning_rate
    if isinstance(window, bool) or not isinstance(window, Integral) or not 1 <= int(window) < 2**31:
        raise InputError(
            "invalid_window", t"{Option('window', window)} must be a number of periods, from 1."
        )
    if not (isinstance(learning_rate, Real) and 0 <= float(learning_rate) < math.inf):
        raise InputError(
            "invalid_learning_rate",
            t"{Option('learning_rate', learning_rate)} must be a finite number of at least 0.",
        )
    time, label_time = resolve_time_column(time, schema), options.get("label_time")
    return Dating(
        time,
        schema[time],
        every=parse_period(options.get("every"), time),
        window=int(window),
        learning_rate=float(learning_rate),
        label_time=None if label_time is None else resolve_time_column(label_time, schema),
        previous=options.get("previous"),
    )
