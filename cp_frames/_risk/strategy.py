"""What the shared table and the gate need to know about thresholds for decisions."""

from typing import override

import numpy as np
import polars as pl

from cp_frames._calibration.assembly import Assembler
from cp_frames._calibration.split import StoredColumns, Strategy
from cp_frames._calibration.table import Level
from cp_frames._core.arrays import Floats
from cp_frames._core.formatting import format_group
from cp_frames._core.order_statistics import get_coverage_target
from cp_frames.errors import emit_warning

_MAX_LISTED_GROUPS = 8


class RiskStrategy(Strategy):
    has_pooled_thresholds = False

    @override
    def get_stored_columns(
        self, strata: pl.DataFrame, alpha: float, delta: float | None
    ) -> StoredColumns:
        return {}

    @override
    def get_null_distribution(self, level: Level, design_effects: Floats) -> tuple[Floats, Floats]:
        """Binomial at alpha. Without `delta`, only the mean over calibrations is bounded."""
        mean, spread = super().get_null_distribution(level, design_effects)
        bounds_mean = np.isnan(level.get_segment_setting("delta"))
        is_order_statistic = bounds_mean & (not level.settings.multi_label)
        target = get_coverage_target(level.alpha)
        return np.where(is_order_statistic, mean, target), spread * bounds_mean


class RiskAssembler(Assembler):
    @override
    def warn_of_small_strata(self, table: pl.DataFrame) -> None:
        groups = table.filter(pl.col("threshold").is_infinite())
        if not groups.height:
            return
        details = ""
        for row in groups.head(_MAX_LISTED_GROUPS).iter_rows(named=True):
            required_count = row["cp_rows_needed"]
            details += (
                f"\n  {format_group(self.by, [row[name] for name in self.by])}: {row['n_cal']} "
                f"rows, and alpha={row['alpha']} "
            )
            details += (
                f"needs about {required_count}"
                if required_count
                else "is below the observed risk at every threshold"
            )
        if groups.height > _MAX_LISTED_GROUPS:
            details += f"\n  and {groups.height - _MAX_LISTED_GROUPS:,} more: see cp_rows_needed"
        emit_warning(
            "no_valid_threshold",
            t"No threshold controls the risk, so it is +inf and no row is decided:{details}\nAdd "
            t"rows, merge groups, or raise alpha. For a rate within one true class, only the rows "
            t"of that class count.",
        )
