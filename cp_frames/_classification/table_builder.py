"""What classification supplies to a calibration table: its scores, checks and settings."""

from collections.abc import Mapping, Sequence
from typing import override

import polars as pl

from cp_frames._calibration.assembly import validate_row_count
from cp_frames._calibration.builder import InputStatistics, TableBuilder
from cp_frames._calibration.dating import Dating
from cp_frames._calibration.drift_reference import DRIFT_VALUE
from cp_frames._calibration.rolling import create_rolling_error
from cp_frames._calibration.settings import Settings
from cp_frames._classification.chance import validate_better_than_chance
from cp_frames._classification.labelled_rows import LabelledRows
from cp_frames._classification.scores.true_label import StoredFeatures
from cp_frames._classification.scoring import get_score_column, score_rows
from cp_frames._classification.strategies import select_strategy
from cp_frames._classification.tuning import TUNING_FRACTION
from cp_frames._core.columns import Schema
from cp_frames._core.frames import AnyFrame


class SetTableBuilder(TableBuilder):
    def __init__(self, rows: LabelledRows, schema: Schema, dating: Dating | None) -> None:
        self._rows, options = rows, rows.options
        if dating and dating.window and options.needs_tuning:
            raise create_rolling_error(
                "tuning, which would read later labels (give the parameters)"
            )
        strategy = select_strategy(
            options.score,
            options.per_class,
            options.weight,
            len(rows.layout.classes),
            TUNING_FRACTION if options.needs_tuning else 0.0,
        )
        super().__init__(options, strategy, rows.layout, schema, dating)
        self.label = rows.label
        self.score_columns = [
            get_score_column(options, level) for level in range(len(options.alphas))
        ]

    @override
    def score_rows(
        self, frame: AnyFrame, kept: Mapping[str, pl.Expr]
    ) -> tuple[pl.LazyFrame, pl.LazyFrame]:
        columns = {DRIFT_VALUE: StoredFeatures.max_probability, **kept}
        return score_rows(self._rows, frame, self.assembler.by, columns)

    @override
    def validate_values(self, frame: pl.LazyFrame) -> None:
        self._rows.validate_values(frame)

    @override
    def validate_statistics(self, statistics: InputStatistics) -> None:
        validate_statistics(self._rows, statistics)

    @override
    def create_settings(self, statistics: InputStatistics, level: int) -> Settings:
        return create_settings(self._rows, self.assembler.by, statistics, level)


def validate_statistics(rows: LabelledRows, statistics: InputStatistics) -> None:
    validate_row_count(statistics["cp_rows"])
    if not rows.options.allow_worse_than_chance:
        validate_better_than_chance(rows.layout, statistics)


def create_settings(
    rows: LabelledRows, by: Sequence[str], statistics: InputStatistics, level: int
) -> Settings:
    """The settings of the `level`-th alpha."""
    options, auxiliary = rows.options, rows.auxiliary
    penalty = statistics.get(f"_cp_penalty_{level}", options.penalty)
    k_reg = statistics.get(f"_cp_k_reg_{level}", options.k_reg)
    return Settings(
        method=options.score.name,
        per_class=options.per_class,
        group_by=list(by),
        label=rows.label,
        layout=rows.layout,
        penalty=None if penalty is None else float(penalty),
        k_reg=None if k_reg is None else int(k_reg),
        ties=options.ties,
        seed=int(options.seed),
        delta=options.delta,
        weight=auxiliary["weight"].name if "weight" in auxiliary else None,
        weight_max=statistics.get("_cp_weight_max"),
        precision=rows.probabilities.precision,
        unit=auxiliary["unit"].name if "unit" in auxiliary else None,
        design_effect=statistics.get(f"_cp_design_effect_{level}"),
        fingerprints=statistics.get("_cp_fingerprints"),
    )
