"""The thresholds that applied to a group of a report over time."""

import polars as pl

from cp_frames._calibration.table import Calibration
from cp_frames._core.columns import find_column, select_column
from cp_frames._core.periods import align_times
from cp_frames.plot.tables import select_local_time

_BEFORE_ALL_TIMES = -(2**62)


class ThresholdHistory:
    """A calibration's thresholds, each with the time `cp_start` from which it applies."""

    def __init__(self, table: pl.DataFrame, time: pl.Series) -> None:
        stored = Calibration(table)
        self.settings = stored.settings
        keys = table.columns[: table.get_column_index("for_class") + 1]
        start, manual_times = (
            pl.Series([_BEFORE_ALL_TIMES] * table.height),
            pl.Series([], dtype=pl.Int64),
        )
        if stored.instants is not None:
            keys.remove("valid_from")
            start = _convert_to_local_time(table["valid_from"], time)
            is_manual = [item.window is None for item in stored.levels[0].dated_settings]
            manual_times = _convert_to_local_time(stored.instants.filter(is_manual), time)
        if self.settings.grouping_sets:  # The columns that are not null identify the grouping.
            keys.remove("grouping")
        self._keys = keys
        self._rows = table.select(*map(select_column, keys), "alpha", "threshold").with_columns(
            cp_start=start
        )
        self._manual_times = manual_times.implode()

    def select_group(self, keys: pl.DataFrame) -> pl.DataFrame:
        """Return the thresholds that may apply to the group in the single row `keys`."""
        rows = self._rows.filter(alpha=keys["alpha"].item())
        for name in self._keys:
            column = find_column(name, keys.schema)
            is_pooled = name == "for_class" and not (rows[name].count() and keys[name].count())
            if column is not None and not is_pooled:
                rows = rows.filter(
                    rows[name].cast(keys[column].dtype, strict=False).eq_missing(keys[column])
                )
        return rows

    def list_recalibrations(self, rows: pl.DataFrame) -> pl.Series:
        """Return the times at which a manual calibration replaced thresholds of `rows`."""
        starts = rows["cp_start"].unique().sort().slice(1)
        return starts.filter(starts.is_in(self._manual_times))

    def build_steps(self, rows: pl.DataFrame, first: int, last: int) -> pl.DataFrame:
        """Return the finite range, `low` to `high`, at both ends of each step in the time span."""
        keys, start = list(map(select_column, self._keys)), pl.col("cp_start")
        threshold = pl.col("threshold")
        finite = threshold.filter(threshold.is_finite())
        # A stratum that a later calibration lacks keeps its last threshold.
        grid = rows.select(keys).unique().join(rows.select(start.unique()), how="cross")
        return (
            grid.join(rows, on=[*keys, start], how="left", nulls_equal=True, coalesce=True)
            .sort(start)
            .with_columns(threshold.forward_fill().over(keys))
            .group_by(start, maintain_order=True)
            .agg(low=finite.min(), high=finite.max(), has_infinite=threshold.is_infinite().any())
            .with_columns(cp_end=start.shift(-1).fill_null(last + 1))
            .filter(pl.col("cp_end") > first, start <= last)
            .select("low", "high", "has_infinite", time=pl.concat_list(start, "cp_end"))
            .explode("time")
            .with_columns(pl.col("time").clip(first, last))
            .with_row_index("index")
        )


def _convert_to_local_time(instants: pl.Series, time: pl.Series) -> pl.Series:
    aligned = align_times(instants, time.dtype, time.name).to_frame("time")
    return aligned.select(select_local_time(aligned, "time")).to_series()
