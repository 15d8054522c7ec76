"""Seeded uniform draws, in integer arithmetic that the SQL macros repeat exactly.

A draw is a cubic polynomial of the row's id modulo a prime. With coefficients that look random,
any four rows draw independently, and so do the streams of one row.
"""

from enum import IntEnum
from hashlib import md5

import polars as pl

from cp_frames._core.matching import is_text

_PRIME = 2**31 - 1


class Stream(IntEnum):
    CALIBRATION = 0
    PREDICTION = 1
    SPLIT = 2
    SMOOTHING = 3


def _compute_coefficient(seed: int, stream: Stream, power: int) -> int:
    state = (seed % _PRIME * 1_103_515_245 + (4 * stream + power + 1) * 506_952_113) % _PRIME
    for _ in range(3):
        state = (state * state + 1_234_567_891) % _PRIME
    return state


def reduce_id(ids: pl.Expr, dtype: pl.DataType) -> pl.Expr:
    """An integer or string id as the UInt64 below the prime that `draw_uniform` takes.

    The quotient is mixed in non-linearly, so ids that pack a partition and a row number do not
    collide systematically. An id below the prime has quotient 0, and is unchanged.
    """
    if is_text(dtype):
        return ids.map_batches(_reduce_text_ids, pl.UInt64, is_elementwise=True)
    if dtype not in (pl.Int64, pl.UInt64, pl.Int128, pl.UInt128):
        ids = ids.cast(pl.Int64)
    quotient = ids // _PRIME
    low, middle, high = (
        (digit % _PRIME).cast(pl.UInt64) for digit in (ids, quotient, quotient // _PRIME)
    )
    mixed = (middle * 1_103_515_245 + high * 506_952_113) % _PRIME
    square = mixed * mixed % _PRIME
    return (low + square * square % _PRIME * mixed) % _PRIME


def _reduce_text_ids(ids: pl.Series) -> pl.Series:
    """A string stands for the first 32 bits of its MD5, a hash that DuckDB also has."""
    hashes = [
        None if text is None else int.from_bytes(md5(text, usedforsecurity=False).digest()[:4])
        for text in ids.cast(pl.String).cast(pl.Binary).to_list()
    ]
    frame = pl.Series(hashes, dtype=pl.Int64).to_frame()
    return frame.select(reduce_id(pl.first(), pl.Int64())).to_series()


def reduce_position(positions: pl.Expr) -> pl.Expr:
    """`reduce_id` for row positions, which are consecutive and so need no costly mixing."""
    return (positions % _PRIME).cast(pl.UInt64)


def draw_uniform(reduced_id: pl.Expr, seed: int, stream: Stream) -> pl.Expr:
    """A number in (0, 1) for each row."""
    state = pl.lit(_compute_coefficient(seed, stream, 3), pl.UInt64)
    for power in (2, 1, 0):
        state = (state * reduced_id + _compute_coefficient(seed, stream, power)) % _PRIME
    return (state.cast(pl.Float64) + 0.5) * 2.0**-31
