"""The steps from labelled rows to a calibration table, which every task and engine shares."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import polars as pl

from cp_frames._calibration.assembly import Assembler, validate_row_count
from cp_frames._calibration.dating import Dating
from cp_frames._calibration.drift_reference import (
    DRIFT_VALUE,
    collect_drift_values,
    summarize_drift_values,
)
from cp_frames._calibration.rolling import RollingCalibration
from cp_frames._calibration.score_sources import FrameScores, ScoreSource
from cp_frames._calibration.settings import CalibrationOptions, Settings
from cp_frames._calibration.split import Strategy
from cp_frames._calibration.thresholds import compute_strata
from cp_frames._core.columns import Schema
from cp_frames._core.frames import AnyFrame, Frame, defer_if_lazy, map_summary
from cp_frames._core.probabilities.layouts import Layout

# One row of aggregates over all input rows: `cp_rows`, `cp_may_be_invalid`, and the task's own.
type InputStatistics = Mapping[str, Any]


class TableBuilder(ABC):
    """A task supplies the scores, the checks of its inputs, and its settings."""

    # For each alpha, the column of the scored rows that its thresholds come from.
    score_columns: list[str]
    label: str
    # With overlapping groups, all groupings, of which this table is one.
    grouping_sets: list[list[str]] | None = None

    def __init__(
        self,
        options: CalibrationOptions,
        strategy: Strategy,
        layout: Layout,
        schema: Schema,
        dating: Dating | None,
    ) -> None:
        self._strategy, self._layout, self._dating = strategy, layout, dating
        self.assembler = Assembler(options, strategy, layout, schema, dating)
        self._options = options
        # What a `ScoreSource` for this table takes.
        self.source_options = replace(
            options, alphas=list(map(strategy.get_stratum_alpha, options.alphas))
        )

    @abstractmethod
    def score_rows(
        self, frame: AnyFrame, kept: Mapping[str, pl.Expr]
    ) -> tuple[pl.LazyFrame, pl.LazyFrame]:
        """The scored rows, and their `InputStatistics`.

        The rows have the assembler's keys, `score_columns`, the columns that the strategy reads,
        `DRIFT_VALUE`, and `kept`.
        """

    @abstractmethod
    def validate_values(self, frame: pl.LazyFrame) -> None:
        """Read the rows again to name an invalid value."""

    @abstractmethod
    def validate_statistics(self, statistics: InputStatistics) -> None:
        """Raise for what only all rows together show."""

    @abstractmethod
    def create_settings(self, statistics: InputStatistics, level: int) -> Settings:
        """The settings of the `level`-th alpha."""

    def expand_scores(self, scored: pl.LazyFrame) -> pl.LazyFrame:
        """The scored rows once for each stratum that they count in."""
        return scored

    def calibrate(self, frame: Frame) -> Frame:
        if self._dating and self._dating.window:
            return self._calibrate_rolling(frame, self._dating)
        scored, statistics = self.score_rows(frame, {})
        scores = FrameScores(self.source_options, self.score_columns, self.expand_scores(scored))
        drift_values = collect_drift_values(scored, self.assembler.keys)
        summary = pl.concat([drift_values, self.plan_summary(scores, statistics)], how="diagonal")

        def build_table(collected: pl.DataFrame) -> pl.DataFrame:
            group_count = collected.height - collected[DRIFT_VALUE].null_count()
            rest = collected.drop(DRIFT_VALUE).slice(group_count)
            self._validate_inputs(frame.lazy(), rest.row(-1, named=True))
            drift = summarize_drift_values(collected.head(group_count), self.assembler.keys)
            return self.build_table(rest, drift)

        return map_summary(frame, summary, build_table, self.assembler.schema)

    def plan_summary(self, scores: ScoreSource, statistics: pl.LazyFrame) -> pl.LazyFrame:
        """The strata, and `statistics` as the last row: it holds a list too long to repeat."""
        strata, design_effects = compute_strata(self._strategy, scores, self.assembler.keys)
        for design_effect in design_effects:
            statistics = statistics.join(design_effect, how="cross")
        return pl.concat([strata, statistics], how="diagonal")

    def build_table(self, summary: pl.DataFrame, drift: pl.DataFrame) -> pl.DataFrame:
        """The table for the collected `plan_summary` of valid rows, and each group's `cp_drift`."""
        statistics = summary.row(-1, named=True)
        settings = [
            self._create_dated_settings(statistics, level)
            for level in range(len(self._options.alphas))
        ]
        strata, row_count = summary.head(-1), statistics["cp_rows"]
        return self.assembler.assemble_table(strata, drift, settings, row_count)

    def _validate_inputs(self, frame: pl.LazyFrame, statistics: InputStatistics) -> None:
        if statistics["cp_may_be_invalid"]:
            self.validate_values(frame)
        validate_row_count(statistics["cp_rows"])
        self.validate_statistics(statistics)

    def _create_dated_settings(self, statistics: InputStatistics, level: int) -> Settings:
        settings, dating = self.create_settings(statistics, level), self._dating
        if dating is None:
            return replace(settings, grouping_sets=self.grouping_sets)
        return replace(
            settings,
            time=dating.time,
            every=dating.every,
            window=dating.window,
            learning_rate=dating.learning_rate,
            label_time=dating.label_time,
            # Later periods are calibrated on the rows that earlier ones are checked on.
            fingerprints=None if dating.window else settings.fingerprints,
        )

    def _calibrate_rolling(self, frame: Frame, dating: Dating) -> Frame:
        rolling = RollingCalibration(self._options, self._strategy, self.assembler, dating)

        def build_history() -> pl.DataFrame:
            labelled, period_columns = rolling.prepare_rows(
                frame.lazy().with_row_index("_cp_id"), self.label
            )
            scored, statistics_plan = self.score_rows(labelled, period_columns)
            rows, collected = pl.collect_all([self.expand_scores(scored), statistics_plan])
            statistics = collected.row(0, named=True)
            self._validate_inputs(labelled, statistics)
            settings = self._create_dated_settings(statistics, 0)
            return rolling.build_history(rows, self.score_columns[0], settings)

        return defer_if_lazy(frame, build_history, self.assembler.schema)
