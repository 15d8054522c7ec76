"""One configuration of prediction sets, calibrated and tested on the folds of shuffled rows."""

from collections.abc import Mapping
from typing import override

import polars as pl

from cp_frames._calibration.trials import Summary, Trial, select_worst
from cp_frames._classification.calibration import calibrate
from cp_frames._classification.expressions import covers
from cp_frames._classification.options import CalibrateOptions, parse_options
from cp_frames._classification.prediction import sets
from cp_frames._classification.recommendation import Configuration
from cp_frames._core.columns import select_column
from cp_frames._core.matching import cast_to_text
from cp_frames._core.probabilities.layouts import Probs

# Each band of set sizes by its minimum size. Empty sets alone would always show a coverage of 0.
_SIZE_BANDS = {0: "0-1", 2: "2", 3: "3", 4: "4-5", 6: "6-10", 11: "11-100", 101: "101+"}


class SetTrial(Trial):
    breakdowns = ("for_class",)
    measures = ("set_size",)

    def __init__(
        self,
        configuration: Configuration,
        label: str,
        probs: Probs,
        by: list[str],
        shared_options: CalibrateOptions,
    ) -> None:
        super().__init__(by, _SIZE_BANDS)
        self._configuration, self._label, self._probs = configuration, label, probs
        self._options = configuration.options | shared_options

    @override
    def evaluate_split(
        self, calibration_rows: pl.DataFrame, test_rows: pl.DataFrame
    ) -> pl.DataFrame:
        calibration = calibrate(calibration_rows, self._label, self._probs, **self._options)
        size = pl.col("cp_set").list.len()
        return sets(test_rows, calibration, name="cp_set").select(
            **self.keys,
            for_class=select_column(self._label),
            covered=covers("cp_set", self._label),
            set_size=size.cast(pl.Int64),
            band=pl.max_horizontal(
                pl.when(size >= min_size).then(min_size) for min_size in _SIZE_BANDS
            ),
        )

    @override
    def describe_results(self, totals: Mapping[str, float], min_row_count: float) -> Summary:
        configuration = self._configuration
        worst_class = select_worst(self.sum_reports("for_class"), min_row_count)
        return {
            "name": configuration.name,
            "method": configuration.method,
            "by_group": bool(configuration.by),
            "per_class": parse_options(**configuration.options).per_class,
            "guarantee": configuration.guarantee,
            "mean_size": totals["set_size"] / totals["n_rows"],
            "worst_class": cast_to_text(worst_class["for_class"]).item(),
            "worst_class_coverage": worst_class["coverage"].item(),
        }
