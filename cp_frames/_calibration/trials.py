"""Calibrating and testing configurations on repeated splits of one labelled table."""

import warnings
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
import polars as pl

from cp_frames._core.columns import select_column
from cp_frames._core.formatting import format_group
from cp_frames._core.order_statistics import get_coverage_target
from cp_frames.errors import CalibrationWarning, InputError

FOLD_COUNT = 5
N_ROWS, COVERED = pl.col("n_rows"), pl.col("covered")
BANDS_TYPE = pl.List(pl.Struct({"size": pl.String, "n_rows": pl.Int64, "coverage": pl.Float64}))

type Summary = dict[str, Any]


@contextmanager
def ignore_small_strata() -> Iterator[None]:
    """For trial calibrations, whose small strata the result itself reports."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Too few calibration rows", CalibrationWarning)
        yield


class Trial(ABC):
    """The coverage of one configuration by fold, group, size band and the task's `breakdowns`."""

    breakdowns: tuple[str, ...] = ()
    # The outcome columns that are summed beside `covered`.
    measures: tuple[str, ...]

    def __init__(self, by: Sequence[str], band_names: Mapping[int, str]) -> None:
        self._by, self._band_names = by, band_names
        # Under these names, no group column can clash with a column of a report.
        self.keys = {f"group_{index}": select_column(name) for index, name in enumerate(by)}
        self._reports: dict[str, list[pl.DataFrame]] = {}

    @abstractmethod
    def evaluate_split(
        self, calibration_rows: pl.DataFrame, test_rows: pl.DataFrame
    ) -> pl.DataFrame:
        """`keys`, `covered`, `band`, `breakdowns` and `measures` for each test row."""

    @abstractmethod
    def describe_results(self, totals: Mapping[str, float], min_row_count: float) -> Summary:
        """The task's own columns, given the sums of `n_rows` and `measures` over all folds."""

    def run_folds(self, shuffled: pl.DataFrame, fold_count: int) -> None:
        outcomes = pl.concat(self._evaluate_fold(shuffled, fold) for fold in range(fold_count))
        breakdowns = {name: [name] for name in ("fold", "band", *self.breakdowns)}
        if self.keys:
            breakdowns["group"] = list(self.keys)
        for breakdown, by in breakdowns.items():
            report = outcomes.group_by(by, maintain_order=True).agg(
                COVERED.cast(pl.Int64).sum(), pl.sum(*self.measures), n_rows=pl.len().cast(pl.Int64)
            )
            self._reports.setdefault(breakdown, []).append(report)

    def _evaluate_fold(self, rows: pl.DataFrame, fold: int) -> pl.DataFrame:
        start, stop = (rows.height * edge // FOLD_COUNT for edge in (fold, fold + 1))
        calibration_rows = pl.concat([rows[:start], rows[stop:]])
        return self.evaluate_split(calibration_rows, rows[start:stop]).with_columns(fold=fold)

    def sum_reports(self, breakdown: str) -> pl.DataFrame:
        keys = list(self.keys) if breakdown == "group" else [breakdown]
        sums = pl.concat(self._reports[breakdown]).group_by(keys).agg(N_ROWS.sum(), COVERED.sum())
        return sums.with_columns(coverage=COVERED / N_ROWS).sort(keys)

    def summarize(self, min_row_count: float) -> Summary:
        folds, coverage = pl.concat(self._reports["fold"]), COVERED / N_ROWS
        overall = folds.select(
            coverage=COVERED.sum() / N_ROWS.sum(),
            coverage_min=coverage.min(),
            coverage_max=coverage.max(),
        )
        bands = self.sum_reports("band").select(
            pl.col("band").replace_strict(self._band_names).alias("size"), N_ROWS, "coverage"
        )
        band = select_worst(bands, min_row_count)
        summary = overall.row(0, named=True) | {
            "worst_size": band["size"].item(),
            "worst_size_coverage": band["coverage"].item(),
            "coverage_by_size": bands.to_dicts(),
        }
        if self.keys:
            group = select_worst(self.sum_reports("group"), min_row_count)
            summary["worst_group"] = format_group(self._by, group.select(*self.keys).row(0))
            summary["worst_group_coverage"] = group["coverage"].item()
        totals = folds.select(pl.sum("n_rows", *self.measures)).row(0, named=True)
        return summary | self.describe_results(totals, min_row_count)


def select_worst(report: pl.DataFrame, min_row_count: float) -> pl.DataFrame:
    return report.sort(N_ROWS < min_row_count, "coverage", maintain_order=True).head(1)


def validate_splittable(row_count: int) -> None:
    if row_count < FOLD_COUNT:
        raise InputError(
            "too_few_rows_to_split",
            t"{row_count} rows are too few to split into {FOLD_COUNT} folds. Add rows.",
        )


@dataclass(frozen=True)
class Splitter:
    """The options `splits`, `seed` and `min_rows` of `compare`."""

    splits: int = FOLD_COUNT
    seed: int = 0
    min_rows: int = 10

    def run_trials(
        self, rows: pl.DataFrame, trials: Sequence[Trial], alpha: float
    ) -> list[Summary]:
        """Each trial's summary. All trials see the same splits."""
        validate_splittable(rows.height)
        generator = np.random.default_rng(self.seed)
        with ignore_small_strata():
            for completed_count in range(0, self.splits, FOLD_COUNT):
                shuffled = rows[generator.permutation(rows.height)]
                for trial in trials:
                    trial.run_folds(shuffled, min(FOLD_COUNT, self.splits - completed_count))
        min_row_count = self.min_rows * max(1, self.splits / FOLD_COUNT)
        target = {"target": get_coverage_target(alpha)}
        return [trial.summarize(min_row_count) | target for trial in trials]


def build_comparison_table(
    summaries: Sequence[Summary], reason: str, schema: Mapping[str, pl.DataType]
) -> pl.DataFrame:
    """The result of `compare`, in which the first summary is the recommended one."""
    table = pl.DataFrame([summaries[0] | {"reason": reason}, *summaries[1:]], schema)
    return table.with_columns(recommended=pl.col("reason").is_not_null())
