"""Tuning `penalty` and `k_reg` on held-out rows that the thresholds do not use."""

from collections.abc import Mapping
from itertools import batched
from typing import Protocol

import numpy as np
import polars as pl

from cp_frames._calibration.thresholds import STORAGE_INDEX
from cp_frames._classification.labelled_rows import DRAW, SPLIT, LabelledRows
from cp_frames._classification.options import ClassificationOptions
from cp_frames._classification.scores.all_labels import TiedFeatures
from cp_frames._classification.scores.base import Parameters
from cp_frames._classification.scores.sorting import sort_descending
from cp_frames._classification.scores.true_label import StoredFeatures
from cp_frames._core.order_statistics import quantile

TUNING_FRACTION = 0.2
IS_TUNING_ROW = SPLIT < TUNING_FRACTION

# Set sizes need every label's score, so they are compared on about this many tuning rows.
_SIZING_ROW_COUNT = 1_000
# Bounds the number of score columns in memory when there are many alphas.
_QUANTILES_PER_QUERY = 5


class TuningSource(Protocol):
    """The queries that tuning runs on the labelled rows, in any engine."""

    def compute_quantiles(self, requests: Mapping[str, tuple[pl.Expr, float]]) -> dict[str, float]:
        """Each expression's conformal quantile at its alpha, over the labelled tuning rows.

        The expressions read the columns of `attach_draws` and `attach_features`.
        """

    def count_rows(self) -> int:
        """The number of labelled rows, including those that are not tuning rows."""

    def collect_sizing_rows(self, row_count: int) -> pl.DataFrame:
        """The result of `select_sizing_rows`, where `row_count` is that of `count_rows`."""


class FrameTuningSource:
    """Tuning rows from a Polars plan that has the draw and feature columns."""

    def __init__(self, rows: LabelledRows, plan: pl.LazyFrame) -> None:
        self._row_count: int = plan.select(STORAGE_INDEX.count()).collect().item()
        tuning_rows = plan.filter(IS_TUNING_ROW, STORAGE_INDEX.is_not_null())
        features = tuning_rows.select(
            DRAW, *(f"_cp_{name}" for name in rows.options.score.features)
        )
        # One scan serves both queries.
        feature_rows, self._sizing_rows = pl.collect_all(
            [features, select_sizing_rows(rows, tuning_rows, self._row_count)]
        )
        self._features = feature_rows.rechunk()

    def compute_quantiles(self, requests: Mapping[str, tuple[pl.Expr, float]]) -> dict[str, float]:
        quantiles: dict[str, float] = {}
        for names in batched(requests, _QUANTILES_PER_QUERY, strict=False):
            values = self._features.select(requests[name][0].alias(name) for name in names)
            aggregates = (quantile(name, requests[name][1]).alias(name) for name in names)
            quantiles |= values.select(aggregates).row(0, named=True)
        return quantiles

    def count_rows(self) -> int:
        return self._row_count

    def collect_sizing_rows(self, row_count: int) -> pl.DataFrame:
        return self._sizing_rows


def select_sizing_rows(rows: LabelledRows, plan: pl.LazyFrame, row_count: int) -> pl.LazyFrame:
    """`cp_probs` of the tuning rows on which set sizes are compared. `plan` has the draws."""
    return plan.filter(IS_TUNING_ROW, SPLIT * row_count < _SIZING_ROW_COUNT).select(
        cp_probs=rows.probabilities.select_batch_input()
    )


def get_level_parameters(options: ClassificationOptions, level: int) -> Parameters:
    """The parameters of the `level`-th alpha: the given values, or the tuned columns."""
    if not options.needs_tuning:
        return Parameters(options.penalty, options.k_reg)
    return Parameters(pl.col(f"_cp_penalty_{level}"), pl.col(f"_cp_k_reg_{level}"))


def get_tuned_columns(options: ClassificationOptions) -> list[str]:
    levels = range(len(options.alphas)) if options.needs_tuning else []
    return [f"_cp_{name}_{level}" for name in ("k_reg", "penalty") for level in levels]


def tune_parameters(rows: LabelledRows, source: TuningSource) -> pl.DataFrame:
    """One row with the columns of `get_tuned_columns`.

    Each alpha gets the candidate penalty with the smallest sets, and the first one on a tie.
    """
    options = rows.options
    penalties = options.score.penalties if options.penalty is None else (float(options.penalty),)
    k_regs = _tune_k_regs(rows, source)
    candidates = [
        {
            f"cp_candidate_{level}_{index}": Parameters(penalty, k_reg)
            for index, penalty in enumerate(penalties)
        }
        for level, k_reg in enumerate(k_regs)
    ]
    thresholds = source.compute_quantiles(
        {
            name: (rows.build_score(parameters), alpha)
            for alpha, level_candidates in zip(options.alphas, candidates, strict=True)
            for name, parameters in level_candidates.items()
        }
    )
    label_counts = dict.fromkeys(thresholds, 0)
    sizing_rows = source.collect_sizing_rows(source.count_rows())
    for _, block in rows.probabilities.iterate_blocks(sizing_rows.to_series()):
        features = TiedFeatures(sort_descending(block))
        for level_candidates in candidates:
            for name, parameters in level_candidates.items():
                scores = options.score.formula(features, 0.0, parameters)
                label_counts[name] += int(np.count_nonzero(scores <= thresholds[name]))
    best_penalties = [
        level_candidates[min(level_candidates, key=label_counts.__getitem__)].penalty
        for level_candidates in candidates
    ]
    schema = dict.fromkeys(get_tuned_columns(options), pl.Float64)
    return pl.DataFrame([[*k_regs, *best_penalties]], schema, orient="row")


def _tune_k_regs(rows: LabelledRows, source: TuningSource) -> list[float | None]:
    """For each alpha, the top-k size that reaches the target; `class_count` if none does."""
    options = rows.options
    if not options.score.takes_k_reg or options.k_reg is not None:
        return [None if options.k_reg is None else float(options.k_reg)] * len(options.alphas)
    requests = {
        f"cp_rank_{level}": (StoredFeatures.rank, alpha)
        for level, alpha in enumerate(options.alphas)
    }
    ranks = source.compute_quantiles(requests)
    return [min(ranks[name], float(rows.probabilities.class_count)) for name in requests]
