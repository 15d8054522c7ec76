"""The order statistics and sums that tuning and calibration request, computed by Spark."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import override

import polars as pl
from pyspark.sql import DataFrame
from pyspark.sql import functions as sf

from cp_frames._calibration.assembly import validate_row_count
from cp_frames._calibration.design_effects import attach_misses
from cp_frames._calibration.score_sources import ScoreSource
from cp_frames._classification.labelled_rows import LabelledRows
from cp_frames._classification.tuning import IS_TUNING_ROW, select_sizing_rows
from cp_frames.integrations.spark._order_statistics import (
    OrderStatistic,
    compute_order_statistics,
    decode_sortable,
    encode_sortable,
)
from cp_frames.integrations.spark._partitions import Partitions
from cp_frames.integrations.spark._tables import collect_frame, persist_frame


class LabelledPartitions:
    """The labelled rows, validated on the executors at each scan. It is a `TuningSource`."""

    def __init__(self, partitions: Partitions, rows: LabelledRows, by: Sequence[str]) -> None:
        self._partitions, self._rows, self._row_count = partitions, rows, 0
        auxiliary = (column.name for column in rows.auxiliary.values())
        self._inputs = partitions.find_columns([rows.label, *rows.layout.columns, *auxiliary, *by])

    def select_features(self, transform: Callable[[pl.LazyFrame], pl.LazyFrame]) -> DataFrame:
        """Apply `transform` to the rows with their draws and score features."""
        rows = self._rows
        return self._map_plan(lambda plan: transform(rows.attach_features(plan)))

    def compute_quantiles(self, requests: Mapping[str, tuple[pl.Expr, float]]) -> dict[str, float]:
        columns = {
            name: encode_sortable(pl.when(IS_TUNING_ROW).then(values))
            for name, (values, _) in requests.items()
        }
        quantiles = [
            OrderStatistic.create_conformal(name, alpha) for name, (_, alpha) in requests.items()
        ]
        with persist_frame(self.select_features(lambda plan: plan.select(**columns))) as values:
            results = compute_order_statistics(values, quantiles)
        self._row_count = int(results[0]["cp_rows"].sum())
        validate_row_count(self._row_count)
        return {name: row["threshold"].item() for name, row in zip(requests, results, strict=True)}

    def count_rows(self) -> int:
        """Tuning computes quantiles first, and that scan also counts the rows."""
        return self._row_count

    def collect_sizing_rows(self, row_count: int) -> pl.DataFrame:
        rows = self._rows
        return collect_frame(self._map_plan(lambda plan: select_sizing_rows(rows, plan, row_count)))

    def _map_plan(self, transform: Callable[[pl.LazyFrame], pl.LazyFrame]) -> DataFrame:
        rows = self._rows

        def transform_batch(batch: pl.DataFrame) -> pl.DataFrame:
            rows.validate_values(batch.lazy())
            return transform(rows.attach_draws(batch.lazy())).collect()

        empty = rows.attach_draws(self._partitions.create_empty_plan(self._inputs))
        return self._partitions.map_batches(
            self._inputs, transform_batch, transform(empty).collect_schema()
        )


@dataclass(frozen=True)
class SparkScores(ScoreSource):
    """Persisted `rows` with the columns of `build_row_columns`, whose scores are sortable."""

    rows: DataFrame
    by: Sequence[str]
    class_count: int

    @override
    def select_order_statistics(self, keys: Sequence[str], levels: Sequence[int]) -> pl.LazyFrame:
        options, has_classes = self.options, "_cp_storage_index" in keys
        results = compute_order_statistics(
            self.rows,
            [
                OrderStatistic.create_conformal(
                    self.score_columns[i], options.alphas[i], options.delta
                )
                for i in levels
            ],
            keys,
            self.by if len(keys) > has_classes else (),
            class_count=self.class_count if has_classes else 1,
            alpha_count=len(options.alphas),
        )
        return pl.concat(
            strata.drop("cp_rows").with_columns(cp_level=pl.lit(level, pl.Int64))
            for level, strata in zip(levels, results, strict=True)
        ).lazy()

    @override
    def sum_miss_moments(
        self, strata: pl.LazyFrame, stratum_keys: Sequence[str], keys: Sequence[str], level: int
    ) -> pl.LazyFrame:
        """Each row has weight 1, and a unit."""
        partitions, score = Partitions(self.rows), self.score_columns[level]
        thresholds, inputs = strata.collect(), [*stratum_keys, "_cp_unit", score]

        def find_misses(batch: pl.DataFrame) -> pl.DataFrame:
            scored = batch.lazy().with_columns(decode_sortable(pl.col(score)).alias(score))
            misses = attach_misses(scored, thresholds.lazy(), stratum_keys, score)
            return misses.select(*keys, "_cp_unit", "cp_miss").collect()

        schema = find_misses(partitions.create_empty_plan(inputs).collect()).schema
        units = (
            partitions.map_batches(inputs, find_misses, schema)
            .groupBy(*keys, "_cp_unit")
            .agg(sf.count("*").alias("cp_weight"), sf.count_if("cp_miss").alias("cp_misses"))
        )
        weight, miss_count = sf.col("cp_weight"), sf.col("cp_misses")
        terms = dict.fromkeys(("cp_row_count", "cp_weight", "cp_row_squares"), weight) | {
            "cp_misses": miss_count,
            "cp_unit_count": sf.lit(1),
            "cp_miss_squares": miss_count * miss_count,
            "cp_products": miss_count * weight,
            "cp_weight_squares": weight * weight,
        }
        sums = (sf.sum(term).alias(name) for name, term in terms.items())
        return collect_frame(units.groupBy(*keys).agg(*sums)).lazy()
