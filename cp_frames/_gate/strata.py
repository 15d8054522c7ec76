"""Counts set against a calibration: the stratum of each, and how sure its threshold is."""

import numpy as np
import polars as pl
from numpy.typing import ArrayLike

from cp_frames._calibration.history import SEGMENT, SegmentMatcher
from cp_frames._calibration.split import Strategy
from cp_frames._calibration.table import Level
from cp_frames._core.columns import select_column
from cp_frames._core.frames import collect_in_memory
from cp_frames._core.order_statistics import get_coverage_target
from cp_frames._gate.aggregation import AggregationSpec


def attach_strata(
    spec: AggregationSpec, counts: pl.DataFrame, matcher: SegmentMatcher | None
) -> pl.DataFrame:
    """Add `cp_calibrated`, `cp_segment`, and `cp_stratum`: the index into a level's strata."""
    if matcher is None:
        return counts.with_columns(cp_calibrated=True)
    segment = pl.lit(0, pl.Int64)
    if matcher.added:
        groups = counts.select(
            *(
                select_column(name if name in spec.by else f"cp_stratum_key_{index}").alias(name)
                for index, name in enumerate(spec.calibration_groups)
            ),
            *(["cp_instant"] if matcher.time else []),
        )
        matched = collect_in_memory(matcher.attach(groups.lazy(), pl.col("cp_instant")))
        matcher.validate_matches(matched, "all")
        segment = pl.lit(matched.select(SEGMENT.cast(pl.Int64)).to_series())
    stratum = (
        segment * spec.levels[0].settings.strata_per_group + spec.outcomes.find_class_indices()
    )
    return counts.with_columns(
        cp_calibrated=segment.is_not_null(), cp_segment=segment, cp_stratum=stratum
    )


def describe_strata(strategy: Strategy, level: Level, stratum: pl.Series) -> dict[str, pl.Series]:
    """The null distribution (`cp_mean`, `cp_spread`) at each of these indices into the strata.

    The `cp_joint_` columns allow for units that span strata, and strata with one `cp_source`
    share their calibration rows. A null index is held to the target, with no allowance.
    """
    own_effects = np.nan_to_num(level.get_matrix("cp_design_effect"), nan=1.0)
    joint_effects = np.fmax(own_effects, level.get_segment_setting("design_effect")[:, None])
    columns = {"cp_source": strategy.get_sample_ids(level, stratum)}

    def gather_values(values: ArrayLike, default: float) -> pl.Series:
        return pl.Series(np.asarray(values)).gather(stratum).fill_null(default)

    for prefix, effects in (("cp", own_effects), ("cp_joint", joint_effects)):
        mean, spread = strategy.get_null_distribution(level, effects.ravel())
        columns[f"{prefix}_mean"] = gather_values(mean, get_coverage_target(level.alpha))
        columns[f"{prefix}_spread"] = gather_values(spread, 0.0)
    return columns | {"cp_is_infinite": gather_values(np.isposinf(level.thresholds.ravel()), False)}
