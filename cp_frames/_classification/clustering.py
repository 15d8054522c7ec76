"""Clustered calibration (Ding et al. 2023): classes with similar scores share a threshold."""

import numpy as np
import polars as pl

from cp_frames._calibration.thresholds import STORAGE_INDEX
from cp_frames._classification.labelled_rows import SPLIT
from cp_frames._core.extras import import_extra
from cp_frames._core.order_statistics import calibration_size, quantile

RARE_CLUSTER = 0

_QUANTILE_LEVELS = (0.5, 0.6, 0.7, 0.8, 0.9)
# The paper's heuristic aims at 150 threshold rows and two clustering rows for each cluster.
_THRESHOLD_TO_CLUSTERING_RATIO = 75


def assign_clusters(
    scored: pl.LazyFrame, score: str, alpha: float, seed: int, used_fraction: float
) -> pl.LazyFrame:
    """Add `cp_cluster`, and null the scores of the rows that the clustering has used."""
    import_extra("sklearn.cluster", "sklearn")
    values, count = pl.col(score), pl.col("cp_count")
    # The paper requires enough rows to estimate both the 1 − alpha and the 0.9 quantile.
    min_row_count = calibration_size(min(alpha, 0.1))
    typical_count = count.min().clip(min_row_count)
    common = (count >= typical_count).sum()
    fraction = common / (_THRESHOLD_TO_CLUSTERING_RATIO + common)
    plan = (
        scored.group_by(STORAGE_INDEX)
        .agg(cp_count=values.count())
        .select(
            cp_fraction=fraction,
            cp_cluster_count=(fraction * typical_count / 2).floor().cast(pl.Int64),
        )
    )
    is_held_out = SPLIT < used_fraction + (1 - used_fraction) * pl.col("cp_fraction")
    planned = scored.join(plan, how="cross")
    sample = pl.when(is_held_out).then(values)
    score_quantiles = planned.group_by(STORAGE_INDEX).agg(
        pl.col("cp_cluster_count").first(),
        cp_count=sample.count(),
        cp_quantiles=pl.concat_list(
            quantile(sample, round(1 - level, 1)) for level in _QUANTILE_LEVELS
        ),
    )
    clusters = score_quantiles.with_columns(STORAGE_INDEX.cast(pl.Int64)).map_batches(
        lambda classes: _cluster_classes(classes, min_row_count, seed),
        schema={"_cp_storage_index": pl.Int64, "cp_cluster": pl.Int64},
    )
    return (
        planned.with_columns(pl.when(~is_held_out).then(values), STORAGE_INDEX.cast(pl.Int64))
        .join(clusters, on="_cp_storage_index", how="left")
        .drop("cp_fraction", "cp_cluster_count")
    )


def _cluster_classes(classes: pl.DataFrame, min_row_count: int, seed: int) -> pl.DataFrame:
    """Weighted k-means on each class's score quantiles. Clusters count from 1."""
    classes = classes.sort("_cp_storage_index")
    common = (classes["cp_count"] >= min_row_count).to_numpy()
    cluster = np.full(classes.height, RARE_CLUSTER, dtype=np.int64)
    if common.any():
        score_quantiles = np.array(classes["cp_quantiles"].filter(common).to_list())
        # Invalid input raises a specific error when the table is assembled.
        score_quantiles = np.nan_to_num(score_quantiles, posinf=0.0, neginf=0.0)
        cluster_count = max(
            1, min(classes["cp_cluster_count"][0], len(np.unique(score_quantiles, axis=0)))
        )
        k_means = import_extra("sklearn.cluster", "sklearn").KMeans(
            cluster_count, n_init=10, random_state=seed % 2**32
        )
        weights = np.sqrt(classes["cp_count"].to_numpy()[common])
        cluster[common] = 1 + k_means.fit_predict(score_quantiles, sample_weight=weights)
    return classes.select("_cp_storage_index", cp_cluster=cluster)
