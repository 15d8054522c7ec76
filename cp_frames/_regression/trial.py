"""One configuration of intervals, calibrated and tested on the folds of shuffled rows."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, override

import numpy as np
import polars as pl

from cp_frames._calibration.trials import Summary, Trial
from cp_frames._regression.calibration import calibrate_intervals
from cp_frames._regression.expressions import interval_covers
from cp_frames._regression.prediction import predict_intervals

_BAND_COUNT = 5


@dataclass(frozen=True)
class IntervalConfiguration:
    """A method, its columns as (role, name), and what its thresholds are split by."""

    method: str
    columns: tuple[tuple[str, str], ...]
    by: tuple[str, ...] = ()

    @property
    def name(self) -> str:
        return f"{self.method}, by group" if self.by else self.method

    @property
    def guarantee(self) -> str:
        return "per group" if self.by else "overall"

    @property
    def options(self) -> dict[str, Any]:
        options = {"method": self.method, **dict(self.columns)}
        return {**options, "by": list(self.by)} if self.by else options


@dataclass(frozen=True)
class PredictionBands:
    """The quintiles of the prediction: `index` gives each row's key in `names`."""

    index: pl.Expr
    names: Mapping[int, str]

    @classmethod
    def compute(cls, rows: pl.DataFrame, prediction: pl.Expr) -> PredictionBands:
        values = rows.select(prediction).to_series().to_numpy()
        quantiles = np.quantile(values, np.linspace(0, 1, _BAND_COUNT + 1), method="lower")
        edges = [*np.unique(quantiles[:-1]).tolist(), float(quantiles[-1])]
        index = pl.sum_horizontal(pl.lit(0), *(prediction >= edge for edge in edges[1:-1]))
        names = (f"{low:.6g} to {high:.6g}" for low, high in pairwise(edges))
        return cls(index, dict(enumerate(names)))


class IntervalTrial(Trial):
    measures = ("finite_width", "is_infinite")

    def __init__(
        self,
        configuration: IntervalConfiguration,
        label: str,
        by: Sequence[str],
        alpha: float,
        bands: PredictionBands,
    ) -> None:
        super().__init__(by, bands.names)
        self._configuration, self._label, self._alpha = configuration, label, alpha
        self._band = bands.index

    @override
    def evaluate_split(
        self, calibration_rows: pl.DataFrame, test_rows: pl.DataFrame
    ) -> pl.DataFrame:
        calibration = calibrate_intervals(
            calibration_rows, self._label, alpha=self._alpha, **self._configuration.options
        )
        lower, upper = pl.col("cp_bound_lower"), pl.col("cp_bound_upper")
        width = (upper - lower).clip(0.0)
        return predict_intervals(test_rows, calibration, name="cp_bound").select(
            **self.keys,
            covered=interval_covers(self._label, lower, upper),
            finite_width=pl.when(width.is_finite()).then(width),
            is_infinite=width.is_infinite(),
            band=self._band,
        )

    @override
    def describe_results(self, totals: Mapping[str, float], min_row_count: float) -> Summary:
        configuration, infinite_count = self._configuration, totals["is_infinite"]
        finite_width = totals["finite_width"] / max(1, totals["n_rows"] - infinite_count)
        return {
            "configuration": configuration,
            "name": configuration.name,
            "method": configuration.method,
            "by_group": bool(configuration.by),
            "guarantee": configuration.guarantee,
            "n_rows": totals["n_rows"],
            "mean_width": math.inf if infinite_count else finite_width,
            "fraction_infinite": infinite_count / totals["n_rows"],
            "mean_finite_width": finite_width,
        }
