"""Running totals over each group's scores in order, without sending a group to one task."""

from collections.abc import Sequence

from pyspark.sql import DataFrame, Window
from pyspark.sql import functions as sf

# Scores that differ in only this many low bits share a bucket, which one task sorts.
_BUCKET_SHIFT = 40


def accumulate_by_score(rows: DataFrame, names: Sequence[str]) -> DataFrame:
    """A row for each `cp_group` and distinct `cp_score`, which is sortable.

    For each of `names`, `{name}` is its sum at this score, and `{name}_total` its sum over the
    scores up to and including this one.
    """
    sums = [sf.sum(name).alias(name) for name in names]
    bucket_keys = ["cp_group", "cp_bucket"]
    scores = rows.groupBy("cp_group", "cp_score").agg(*sums)
    scores = scores.withColumn("cp_bucket", sf.shiftright("cp_score", _BUCKET_SHIFT))
    by_bucket = Window.partitionBy("cp_group").orderBy("cp_bucket")
    by_score = Window.partitionBy(*bucket_keys).orderBy("cp_score")
    offsets = (
        scores.groupBy(*bucket_keys)
        .agg(*sums)
        .select(
            *bucket_keys,
            *(
                (sf.sum(name).over(by_bucket) - sf.col(name)).alias(f"{name}_total")
                for name in names
            ),
        )
    )
    return scores.join(offsets, bucket_keys).withColumns(
        {f"{name}_total": sf.col(f"{name}_total") + sf.sum(name).over(by_score) for name in names}
    )
