"""The thresholds of risk control, from running totals of the scores in Spark.

The rows have `cp_group`, which indexes `sizes`, a sortable `cp_score`, and `cp_is_error`.
"""

from collections.abc import Sequence

import numpy as np
import polars as pl
from pyspark.sql import DataFrame
from pyspark.sql import functions as sf

from cp_frames._calibration.settings import CalibrationOptions
from cp_frames._core.arrays import Floats, Integers
from cp_frames._core.order_statistics import compute_threshold_ranks
from cp_frames._risk.learn_then_test import (
    GRID_DENSITY,
    Candidates,
    get_grid_sizes,
    select_thresholds,
)
from cp_frames._risk.rules import DecisionRule
from cp_frames._risk.thresholds import (
    LOSS_UNITS,
    Thresholds,
    compute_loss_budgets,
    get_required_counts,
)
from cp_frames.integrations.spark._cumulative_sums import accumulate_by_score
from cp_frames.integrations.spark._order_statistics import decode_sortable
from cp_frames.integrations.spark._tables import collect_frame

_WEIGHT, _TOTAL = "cp_weight", "cp_weight_total"


def compute_thresholds(
    rule: DecisionRule, rows: DataFrame, sizes: Integers, options: CalibrationOptions
) -> list[Thresholds]:
    """An item for each alpha. `rows` are those that the risk counts, `sizes` in each group."""
    delta = options.delta
    if rule.is_among_decided and delta is not None:
        candidates = _collect_candidates(rows, sizes)
        return [select_thresholds(candidates, alpha, delta) for alpha in options.alphas]
    ranks = [compute_threshold_ranks(sizes, alpha, delta) for alpha in options.alphas]
    weighted, is_positive = rows.withColumn(_WEIGHT, sf.lit(1)), rule.risk == "false_negative_rate"
    if rule.multi_label:
        loss = sf.ceil(sf.lit(LOSS_UNITS) / sf.size("cp_score"))
        weighted = rows.select(
            "cp_group", loss.alias(_WEIGHT), sf.explode("cp_score").alias("cp_score")
        )
        targets = [compute_loss_budgets(sizes, alpha, delta) + 1 for alpha in options.alphas]
    else:
        targets = [sizes - rank + 1 if is_positive else rank for rank in ranks]
    scores = _find_scores(weighted, targets)
    scores = scores if is_positive else np.nextafter(scores, np.inf)
    return [
        Thresholds(sizes, values, rank, get_required_counts(values, alpha, delta))
        for values, rank, alpha in zip(scores, ranks, options.alphas, strict=True)
    ]


def _find_scores(rows: DataFrame, targets: Sequence[Integers]) -> Floats:
    """Alphas × groups: the score at which the running weight reaches its target, else +inf."""
    scores = np.full(np.shape(targets), np.inf)
    levels, groups = np.indices(scores.shape).reshape(2, -1)
    requests = pl.DataFrame(
        {"cp_level": levels, "cp_group": groups, "cp_target": np.ravel(targets)}
    )
    total, target = sf.col(_TOTAL), sf.col("cp_target")
    selected = collect_frame(
        accumulate_by_score(rows, [_WEIGHT])
        .join(sf.broadcast(rows.sparkSession.createDataFrame(requests.to_arrow())), "cp_group")
        .where((total - sf.col(_WEIGHT) < target) & (target <= total))
        .select("cp_level", "cp_group", "cp_score")
    )
    values = selected.select(decode_sortable(pl.col("cp_score"))).to_series().to_numpy()
    scores[selected["cp_level"].to_numpy(), selected["cp_group"].to_numpy()] = values
    return scores


def _collect_candidates(rows: DataFrame, sizes: Integers) -> Candidates:
    """`count_candidates`. Of its grid, floor(sqrt(density · r)) ranks are at most r."""
    descending = rows.select(
        "cp_group",
        (-sf.col("cp_score")).alias("cp_score"),
        sf.lit(1).alias(_WEIGHT),
        sf.col("cp_is_error").cast("long").alias("cp_errors"),
    )
    reached, passed = (
        sf.floor(sf.sqrt(rank * GRID_DENSITY))
        for rank in (sf.col(_TOTAL), sf.col(_TOTAL) - sf.col(_WEIGHT))
    )
    groups = pl.DataFrame({"cp_group": np.arange(len(sizes)), "cp_size": sizes})
    selected = collect_frame(
        accumulate_by_score(descending, [_WEIGHT, "cp_errors"])
        .withColumns({"cp_reached": reached, "cp_passed": passed})
        .join(sf.broadcast(rows.sparkSession.createDataFrame(groups.to_arrow())), "cp_group")
        .where((reached > passed) | (sf.col(_TOTAL) == sf.col("cp_size")))
    ).sort("cp_group", "cp_score")
    decided_counts, row_counts = selected[_TOTAL].to_numpy(), selected["cp_size"].to_numpy()
    is_last = decided_counts == row_counts
    stops = np.where(is_last, get_grid_sizes(row_counts), selected["cp_reached"])
    scores = selected.select(decode_sortable(-pl.col("cp_score"))).to_series().to_numpy()
    columns = (
        np.where(is_last, 0.0, scores),
        decided_counts,
        selected["cp_errors_total"].to_numpy(),
    )
    repeats = stops - selected["cp_passed"].to_numpy()
    return Candidates(sizes, *(values.repeat(repeats) for values in columns))
