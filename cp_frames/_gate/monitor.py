"""The gate over time, which spends `false_alarm` once however often it runs."""

from typing import Unpack, override

import polars as pl

from cp_frames._calibration.table import Calibration
from cp_frames._core.columns import select_column
from cp_frames._core.frames import (
    AnyFrame,
    Frame,
    accept_foreign_frames,
    collect_in_memory,
    defer_if_lazy,
)
from cp_frames._gate.absent_groups import add_absent_groups
from cp_frames._gate.backends import CountBackend, PolarsBackend
from cp_frames._gate.coverage import add_coverage
from cp_frames._gate.evaluation import GROUP_FRACTION, OVERALL_FRACTION, Gate, GateOptions
from cp_frames._gate.explanation import IS_GROUP_ROW
from cp_frames._gate.period_counts import (
    OVERALL_COLUMNS,
    count_periods,
    get_state_schema,
    merge_periods,
)
from cp_frames._gate.sequential_tests import apply_sequential_tests
from cp_frames._gate.sums import ALL_ROWS, COVERED, N_CHECKED, N_ROWS
from cp_frames.errors import InputError, Option

# The rules for unchecked rows and missing labels look at this many of the latest periods, so that
# a long labelled past cannot hide that labels have stopped.
RECENT_PERIODS = 30

_SERIES = "cp_series"


@accept_foreign_frames
def monitor_coverage(
    frame: Frame,
    calibration: AnyFrame | None = None,
    *,
    previous: AnyFrame | None = None,
    **options: Unpack[GateOptions],
) -> Frame:
    """Test coverage period after period, with a chance of `false_alarm` to ever alarm falsely.

    Args:
        frame: As in `check`, like `calibration`, which may be a history.
        previous: An earlier report, or several stacked in order. Its periods count too, so `frame`
            needs only the new rows. A group's period in `frame` replaces the stored one.
        **options: As in `check`. `time` is required unless the history names it, and the only
            `rule` is "test".

    Returns:
        A row for each group and period, with the columns of `check` and `since`: the period in
        which a failing group's shortfall most likely began. Only a group's latest labelled period
        blocks. The last columns, which start with cp_, are for `previous`.

    Raises:
        InputError: As in `check`; or a time is null; or `frame` has only part of a stored period.

    >>> rows = pl.DataFrame({"label": [1, 1, 0, 0] * 100, "prediction_set": [[1]] * 400})
    >>> rows = rows.with_columns(day=pl.date(2025, 3, pl.int_range(400) % 4 + 1))
    >>> report = monitor_coverage(rows, label="label", alpha=0.1, time="day")
    >>> report.filter("blocks").select(pl.col("day", "since").dt.day()).rows()
    [(4, 3)]
    """
    monitor = Monitor(PolarsBackend(frame), calibration, previous, **options)
    return defer_if_lazy(frame, monitor.evaluate, monitor.schema)


class Monitor(Gate):
    """A *series* is the periods of one group, class and alpha, or of all rows at one alpha."""

    def __init__(
        self,
        backend: CountBackend,
        calibration: AnyFrame | None,
        previous: AnyFrame | None = None,
        **options: Unpack[GateOptions],
    ) -> None:
        if options.get("time") is None and calibration is not None:
            options["time"] = Calibration(calibration).settings.time
        super().__init__(backend, calibration, **options)
        if (
            self.spec.time is None
            or self.rule.name != "test"
            or "since" in (self.spec.time, *self.spec.by)
        ):
            raise InputError(
                "invalid_monitor_options",
                t"{'monitor_coverage':call} needs {'time':option} and {Option('rule', 'test')}, "
                t"and no group or time column may be named 'since'.",
            )
        self._time, self._previous = self.spec.time, previous
        self.schema |= {"since": self.spec.schema[self._time]}
        self.schema |= get_state_schema(self.spec, self._time)

    @override
    def _test_counts(self, counts: pl.DataFrame) -> pl.DataFrame:
        spec, time = self.spec, self._time
        groups = count_periods(spec, time, counts)
        if self._previous is not None:
            groups = merge_periods(spec, time, groups, self._previous)
        recent_times = groups[time].unique().top_k(RECENT_PERIODS).implode()
        groups = add_absent_groups(spec, groups).with_columns(
            scope=pl.lit("group"),
            cp_is_recent=select_column(time).is_in(recent_times).fill_null(False),
        )
        series = self._order_series(
            pl.concat([groups, self._sum_groups(groups, time)], how="diagonal")
        )
        is_tested = (N_CHECKED > 0) & (IS_GROUP_ROW | (pl.col("cp_group_count") > 1))
        significance = self.rule.false_alarm * (
            pl.when(IS_GROUP_ROW)
            .then(GROUP_FRACTION / pl.col("cp_group_count"))
            .otherwise(OVERALL_FRACTION)
            / len(spec.alphas)
        )
        tested = apply_sequential_tests(self.rule, series.filter(is_tested), time, significance)
        recent = self._sum_groups(groups.filter("cp_is_recent"), None).with_columns(
            cp_is_recent=True,
            cp_is_current=True,
            cp_independent_rows=N_CHECKED,
        )
        rows = pl.concat([tested, series.filter(~is_tested), recent], how="diagonal")
        return rows.with_columns(
            cp_allowed=pl.lit(None, pl.Int64),
            cp_on_target=(N_ROWS - COVERED) <= N_CHECKED * (pl.col("alpha") + 1e-12),
            cp_calibrated_labels=N_ROWS * (pl.col("n_uncalibrated") < ALL_ROWS),
        )

    def _sum_groups(self, groups: pl.DataFrame, time: str | None) -> pl.DataFrame:
        """The rows of scope "run": for each period of `time`, or for all together."""
        types = self.spec.outcomes.report_types
        counts = ("n_rows", "covered", "n_checked", "n_unlabelled", "n_uncalibrated")
        keys = [pl.col("alpha"), *([] if time is None else [select_column(time)])]
        sums = (
            groups.lazy()
            .filter(self.spec.in_first_grouping)
            .sort(select_column(self._time), maintain_order=True)  # `last` is the latest period.
            .group_by(keys)
            .agg(
                pl.col(*counts, "cp_calibrated_rows").sum(),
                pl.col("cp_valid_from", "cp_restarted").max(),
                *(
                    pl.col(name).sum() if dtype == pl.Int64 else _average_by_rows(name)
                    for name, dtype in types.items()
                ),
                **{
                    name: pl.col(stored).filter(N_CHECKED > 0).last()
                    for stored, name in OVERALL_COLUMNS.items()
                },
            )
        )
        runs = add_coverage(sums).with_columns(scope=pl.lit("run"), cp_is_recent=False)
        return collect_in_memory(runs)

    def _order_series(self, rows: pl.DataFrame) -> pl.DataFrame:
        """Sort by series and time, and add what the statuses need of each series' past."""
        time = select_column(self._time)
        keys = [select_column(name) for name in ("scope", "alpha", *self.spec.by, "for_class")]
        rows = rows.sort(*keys, time).with_columns(cp_series=pl.struct(keys).rle_id())
        # A calibrated group may report later, and a class of null holds the unlabelled rows.
        is_group = IS_GROUP_ROW & (pl.col("for_class").is_not_null() | (not self.spec.per_class))
        independent = N_CHECKED / pl.col("design_effect").fill_null(1.0)
        restarted = pl.col("cp_restarted")
        rows = rows.with_columns(
            restarted.cum_max().forward_fill().over(_SERIES),
            cp_group_count=pl.col(_SERIES).filter(is_group).n_unique().over("alpha"),
            cp_independent_rows=independent.cum_sum().over(_SERIES).round().cast(pl.Int64),
            cp_series_checked_rows=pl.col("cp_calibrated_rows").sum().over(_SERIES),
            cp_index=pl.int_range(pl.len()),
        )
        index = pl.col("cp_index")
        is_candidate = (N_CHECKED > 0) & restarted.eq_missing(restarted.last())
        current_index = index.filter(is_candidate).max().fill_null(index.max())
        # A group that has had no rows for `RECENT_PERIODS` no longer blocks.
        is_active = pl.col("cp_is_recent").any() | ~IS_GROUP_ROW | time.is_null()
        return rows.with_columns(cp_is_current=((index == current_index) & is_active).over(_SERIES))


def _average_by_rows(name: str) -> pl.Expr:
    return pl.when(pl.col(name).count() > 0).then(pl.col(name).dot(N_ROWS) / N_ROWS.sum())
