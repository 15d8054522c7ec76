"""The plan from scored rows to the threshold of each stratum."""

from collections.abc import Sequence

import polars as pl

from cp_frames._calibration.design_effects import estimate_design_effect
from cp_frames._calibration.score_sources import ScoreSource
from cp_frames._calibration.split import Strategy
from cp_frames._core.frames import join_by_keys

IS_POOLED = pl.col("cp_is_pooled")
# The index of the true label's probability within its stored row.
STORAGE_INDEX = pl.col("_cp_storage_index")


def compute_strata(
    strategy: Strategy, scores: ScoreSource, group_keys: Sequence[str]
) -> tuple[pl.LazyFrame, list[pl.LazyFrame]]:
    """Apply a strategy at every alpha.

    Returns:
        The strata that have rows; with groups, further rows marked `cp_is_pooled` hold the
        thresholds over all groups. With a unit, also one row for each level, with its overall
        `_cp_design_effect_{level}`.
    """
    options, keys = scores.options, [*group_keys, *strategy.stratum_keys]
    levels = list(range(len(options.alphas)))
    # Levels share one aggregation unless each needs the rows again.
    is_separate = strategy.sets_rows_aside or options.has_design_effect
    results, overall_effects = [], []
    for batch in [[level] for level in levels] if is_separate else [levels]:
        level = batch[0]
        source = strategy.prepare_scores(scores, level)
        strata = strategy.compute_thresholds(source, keys, batch)
        if options.has_design_effect:
            strata = strata.cache()
            thresholds = strata.select(*keys, "threshold")
            if options.unit is not None:
                moments = source.sum_miss_moments(thresholds, keys, [], level)
                name = f"_cp_design_effect_{level}"
                overall_effects.append(moments.select(estimate_design_effect().alias(name)))
            moments = source.sum_miss_moments(thresholds, keys, keys, level)
            effects = moments.select(*keys, cp_design_effect=estimate_design_effect())
            strata = join_by_keys(strata, effects, keys)
        if group_keys and strategy.has_pooled_thresholds:
            pooled = strategy.compute_thresholds(source, strategy.stratum_keys, batch)
            strata = pl.concat([strata, pooled.with_columns(cp_is_pooled=True)], how="diagonal")
        results.append(strategy.expand_strata(source, strata))
    return pl.concat(results), overall_effects
