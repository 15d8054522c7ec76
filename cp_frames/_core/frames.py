"""Eager in gives eager out, and lazy in gives lazy out."""

import sys
from collections.abc import Callable, Sequence
from functools import wraps
from pathlib import PurePath
from typing import Any, TypeVar

import polars as pl

from cp_frames._core.columns import Schema
from cp_frames.errors import InputError, bind_call_site

Frame = TypeVar("Frame", pl.DataFrame, pl.LazyFrame)
AnyFrame = pl.DataFrame | pl.LazyFrame

_MAX_SMALL_ROW_COUNT = 20_000
_MAX_SMALL_BYTES = 2_000_000


def get_schema(frame: AnyFrame) -> Schema:
    _validate_frame(frame)
    return frame.collect_schema()


def get_column_names(frame: AnyFrame) -> list[str]:
    """Faster than `get_schema` for a stored table, whose Struct type is slow to convert."""
    _validate_frame(frame)
    return frame.columns if isinstance(frame, pl.DataFrame) else frame.collect_schema().names()


def _validate_frame(frame: AnyFrame) -> None:
    if not isinstance(frame, AnyFrame):
        is_path = isinstance(frame, str | PurePath)
        remedy = (
            "Read it first, for example with pl.read_parquet."
            if is_path
            else "Convert it first, for example with pl.from_pandas."
        )
        type_name = f"{type(frame).__module__}.{type(frame).__name__}"
        raise InputError(
            "not_a_frame", t"Expected a Polars DataFrame or LazyFrame, not {type_name}. {remedy}"
        )


def aggregate_by_keys(rows: pl.LazyFrame, keys: Sequence[str], *values: pl.Expr) -> pl.LazyFrame:
    """A row for each combination of `keys`; one row if there are none."""
    return rows.group_by(keys).agg(values) if keys else rows.select(values)


def join_by_keys(rows: pl.LazyFrame, aggregates: pl.LazyFrame, keys: Sequence[str]) -> pl.LazyFrame:
    """`rows` with the columns of a result of `aggregate_by_keys`."""
    if keys:
        return rows.join(aggregates, on=keys, how="left", nulls_equal=True)
    return rows.join(aggregates, how="cross")


def collect_in_memory(plan: pl.LazyFrame) -> pl.DataFrame:
    """Collect a plan over a table of strata, where streaming only adds its start-up time."""
    return plan.collect(engine="in-memory")


def collect_plan(frame: pl.DataFrame, plan: pl.LazyFrame) -> pl.DataFrame:
    """Collect a `plan` over `frame`, in the engine that is fastest for its size."""
    is_small = frame.height <= _MAX_SMALL_ROW_COUNT and frame.estimated_size() <= _MAX_SMALL_BYTES
    return collect_in_memory(plan) if is_small else plan.collect()


def collect_if_eager(frame: Frame, plan: pl.LazyFrame) -> Frame:
    return collect_plan(frame, plan) if isinstance(frame, pl.DataFrame) else plan


def map_summary(
    frame: Frame,
    summary: pl.LazyFrame,
    finish: Callable[[pl.DataFrame], pl.DataFrame],
    schema: Schema,
) -> Frame:
    """Apply `finish`, which may raise or warn, to the aggregated result of a native plan."""
    if isinstance(frame, pl.DataFrame):
        return finish(collect_plan(frame, summary))
    return summary.map_batches(bind_call_site(finish), schema=schema)


def defer_if_lazy(frame: Frame, compute: Callable[[], pl.DataFrame], schema: Schema) -> Frame:
    """Compute now for an eager frame, and at `collect` for a lazy one."""
    if isinstance(frame, pl.DataFrame):
        return compute()
    # Unlike a deferred scan, a map node is opaque: no later filter or slice can reach into it.
    return pl.LazyFrame({"cp_start": [0]}).map_batches(
        bind_call_site(lambda _: compute()), schema=schema
    )


def attach_constants(
    frame: AnyFrame, plan: pl.LazyFrame, compute: Callable[[], pl.DataFrame], schema: Schema
) -> pl.LazyFrame:
    """`plan` with the one row of `compute`, which runs before `plan` yields anything.

    As a query of its own, `compute` can read the frame without `plan` having to hold its rows.
    """
    if isinstance(frame, pl.DataFrame):
        return plan.with_columns(
            pl.lit(value[0], value.dtype).alias(value.name) for value in compute()
        )
    constants = defer_if_lazy(frame, compute, schema)
    return plan.join(
        constants, how="cross", maintain_order="left", build_side="force_right"
    ).cache()


def attach_precondition(check: Callable[[], object], plan: pl.LazyFrame) -> pl.LazyFrame:
    """`plan`, which yields no row until `check` has run without raising."""

    def run_check() -> pl.DataFrame:
        check()
        return pl.DataFrame({"_cp_passed": [True]})

    return attach_constants(plan, plan, run_check, {"_cp_passed": pl.Boolean()}).drop("_cp_passed")


def accept_foreign_frames[**P, R](function: Callable[P, R]) -> Callable[P, R]:
    """Let `function` take a pandas frame or an Arrow table wherever it takes a Polars frame."""

    @wraps(function)
    def call(*args: P.args, **kwargs: P.kwargs) -> R:
        positional: Any = map(_convert_foreign_frame, args)
        keywords: Any = {name: _convert_foreign_frame(value) for name, value in kwargs.items()}
        return function(*positional, **keywords)

    return call


def _convert_foreign_frame(value: Any) -> Any:
    """Neither library is imported here: a value of its type implies that it is loaded."""
    pandas, arrow = sys.modules.get("pandas"), sys.modules.get("pyarrow")
    try:
        if pandas and isinstance(value, pandas.DataFrame):
            return pl.from_pandas(value)
        if arrow and isinstance(value, arrow.Table | arrow.RecordBatch):
            return pl.DataFrame(value)
    except (ValueError, TypeError, OverflowError, pl.exceptions.PolarsError) as error:
        cause = str(error)
        raise InputError(
            "unconvertible_frame",
            t"The frame cannot be converted to Polars: {cause}. Give each column a distinct name "
            t"and values of one type.",
        ) from error
    return value
