"""The statistics of a rolling history, as arrays of groups × classes × periods."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import pairwise

import numpy as np
import polars as pl

from cp_frames._calibration.dating import Dating
from cp_frames._calibration.design_effects import estimate_design_effect, sum_window_moments
from cp_frames._calibration.drift_reference import DRIFT_VALUE, build_drift_column, find_cuts
from cp_frames._calibration.windows import Adaptation, Windows
from cp_frames._core.arrays import Floats
from cp_frames.errors import InputError

# What extending a history reads from it.
CARRIED_COLUMNS = ("threshold", "cp_adapted_alpha", "n_cal")


def create_missing_rows_error(dating: Dating) -> InputError:
    period_count, every = (dating.window or 0) + 1, dating.every
    return InputError(
        "missing_window_rows",
        t"The rows lack some that the last calibration in {'previous':option} used. A history "
        t"holds no input rows: pass those of at least its last {period_count} periods of one "
        t"{every} each, with the new ones.",
    )


class HistoryArrays:
    """Computes the periods from `first` on, for scored rows with `_cp_group` and `_cp_class`."""

    def __init__(
        self,
        rows: pl.DataFrame,
        score: str,
        dating: Dating,
        shape: tuple[int, int, int],
        first: int,
    ) -> None:
        self._score, self._dating, self._shape, self._first = score, dating, shape, first
        group, label = pl.col("_cp_group"), pl.col("_cp_class")
        self._strata = list(self._split_rows(rows, group * shape[1] + label, shape[0] * shape[1]))
        self._pooled = (
            list(self._split_rows(rows, label, shape[1])) if shape[0] > 1 else self._strata
        )
        by_group = self._strata if shape[1] == 1 else list(self._split_rows(rows, group, shape[0]))
        self._first_periods = np.array([windows.get_first_period() for _, windows in by_group])
        self._drift = self._summarize_drift(by_group)

    def _split_rows(
        self, rows: pl.DataFrame, key: pl.Expr, key_count: int
    ) -> Iterator[tuple[dict[str, Floats], Windows]]:
        """The columns and windows of each key."""
        period_count = self._shape[2]
        order = (key.cast(pl.Int64) * period_count + pl.col("_cp_period")).cast(pl.UInt32)
        names = (self._score, DRIFT_VALUE, "_cp_known_from", "_cp_unit_index")
        if "_cp_unit" in rows:
            rows = rows.with_columns(_cp_unit_index=pl.col("_cp_unit").rank("dense"))
        rows = rows.select(*(name for name in names if name in rows), _cp_order=order)
        columns = {values.name: values.to_numpy() for values in rows.sort("_cp_order")}
        bounds = columns["_cp_order"].searchsorted(np.arange(key_count + 1) * period_count)
        for index, (start, stop) in enumerate(pairwise(bounds)):
            values = {name: array[start:stop] for name, array in columns.items()}
            periods = values["_cp_order"].astype(np.int64) - index * period_count
            known_from = values.get("_cp_known_from")
            yield (
                values,
                Windows.create(periods, known_from, period_count, self._dating.window or 0),
            )

    def _summarize_drift(self, by_group: list[tuple[dict[str, Floats], Windows]]) -> pl.Series:
        """`cp_drift` for groups × periods."""
        group_count, _, period_count = self._shape
        cuts = np.zeros((group_count, period_count, 3))
        counts, sizes = cuts.astype(np.int64), np.zeros((group_count, period_count), np.int64)
        for group, (columns, windows) in enumerate(by_group):
            for period, rows in windows.iterate_windows(self._first):
                # A row that counts in several strata has its value in one of them.
                values = columns[DRIFT_VALUE][rows]
                values = values[~np.isnan(values)] if self._shape[1] > 1 else values
                if len(values):
                    cuts[group, period], counts[group, period] = find_cuts(values)
                    sizes[group, period] = len(values)
        drift = build_drift_column(cuts, counts, sizes.ravel())
        return pl.select(pl.when(pl.lit(pl.Series(sizes.ravel() > 0))).then(drift)).to_series()

    def compute_strata(
        self, adaptation: Adaptation, previous: pl.DataFrame | None, *, pooled: bool
    ) -> pl.DataFrame:
        """The strata in the table's order. A group starts once one of its labels is known."""
        results = self._create_results(adaptation)
        first_periods = self._first_periods.copy()
        if previous is not None:
            where = tuple(
                previous[name].to_numpy() for name in ("_cp_group", "_cp_class", "_cp_period")
            )
            for name in CARRIED_COLUMNS:
                results[name][where] = previous[name].fill_null(adaptation.alpha).to_numpy()
            np.minimum.at(first_periods, where[0], where[2])
        stored_counts = results["n_cal"][:, :, self._first].copy()
        for index, (columns, windows) in enumerate(self._strata):
            position = divmod(index, self._shape[1])
            first = max(self._first, int(first_periods[position[0]]))
            if first < self._shape[2]:
                stratum = {name: array[position] for name, array in results.items()}
                adaptation.fill_thresholds(columns[self._score], windows, first, stratum)
        if (results["n_cal"][:, :, self._first] < stored_counts).any():
            raise create_missing_rows_error(self._dating)
        period, group, label = np.indices((self._shape[2], *self._shape[:2])).reshape(3, -1)
        is_kept = period >= np.maximum(self._first, first_periods)[group]
        period, group, label = period[is_kept], group[is_kept], label[is_kept]
        strata = pl.DataFrame(
            {name: array[group, label, period] for name, array in results.items()}
            | {"_cp_period": period, "_cp_group": group, "_cp_class": label}
        ).with_columns(cp_drift=self._drift.gather(group * self._shape[2] + period))
        if pooled:
            strata = strata.with_columns(cp_pooled=self._compute_pooled(adaptation)[label, period])
        if "_cp_unit_index" in self._strata[0][0]:
            effects = self._estimate_design_effects(results["threshold"])
            strata = strata.with_columns(cp_design_effect=effects[group, label, period])
        return strata

    def _create_results(self, adaptation: Adaptation, group_count: int = 0) -> dict[str, Floats]:
        shape = (group_count or self._shape[0], *self._shape[1:])
        initial = {
            "threshold": np.nan,
            "cp_adapted_alpha": adaptation.alpha,
            "n_cal": 0,
            "cp_rank": 0,
        }
        return {name: np.full(shape, value, np.float64) for name, value in initial.items()}

    def _compute_pooled(self, adaptation: Adaptation) -> Floats:
        """The thresholds of all groups together, at the fixed alpha, as classes × periods."""
        fixed, results = replace(adaptation, learning_rate=0.0), self._create_results(adaptation, 1)
        for label, (columns, windows) in enumerate(self._pooled):
            stratum = {name: array[0, label] for name, array in results.items()}
            fixed.fill_thresholds(columns[self._score], windows, self._first, stratum)
        return np.asarray(results["threshold"][0])

    def _estimate_design_effects(self, thresholds: Floats) -> Floats:
        moments = [
            sum_window_moments(
                columns["_cp_unit_index"][rows],
                columns[self._score][rows] > stratum_thresholds[period],
            )
            for (columns, windows), stratum_thresholds in zip(
                self._strata, thresholds.reshape(-1, self._shape[2]), strict=True
            )
            for period, rows in windows.iterate_windows(0)
        ]
        effects = pl.DataFrame(moments).select(estimate_design_effect())
        return effects.to_numpy().reshape(self._shape)
