"""How many rows have a set of each size."""

import polars as pl

from cp_frames._calibration.table import Calibration
from cp_frames._classification.outcomes import find_sets
from cp_frames._core.frames import AnyFrame, get_schema
from cp_frames._core.options import Alphas, parse_alphas

MAX_BANDS = 50


def count_sizes(
    frame: AnyFrame, calibration: AnyFrame | None, sets: str, alpha: Alphas | None
) -> pl.DataFrame:
    """`n_rows` and `fraction` of all rows for each `alpha` and band, `min_size` to `max_size`.

    A band is one size, unless that would give more than `MAX_BANDS`.
    """
    schema, classes = get_schema(frame), None
    alphas: list[float | None] = [None] if alpha is None else [*parse_alphas(alpha)]
    if calibration is not None:
        stored = Calibration(calibration)
        classes, alphas = (
            stored.layout.classes,
            [level.alpha for level in stored.select_levels(alpha)],
        )
    counts = pl.concat(
        frame.lazy()
        .group_by(size=find_sets(schema, sets, level_alpha, classes, only=len(alphas) == 1).size)
        .len("n_rows")
        .with_columns(alpha=pl.lit(level_alpha, pl.Float64))
        for level_alpha in alphas
    )
    size, row_count = pl.col("size"), pl.col("n_rows")
    band_width = size.max() // MAX_BANDS + 1
    min_size = size // band_width * band_width
    return (
        counts.with_columns(min_size=min_size, max_size=min_size + band_width - 1)
        .group_by("alpha", "min_size", "max_size")
        .agg(row_count.sum())
        .with_columns(fraction=row_count / row_count.sum().over("alpha"))
        .sort("alpha", "min_size")
        .collect()
    )
