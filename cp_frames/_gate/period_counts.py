"""The counts of each group by period, which the monitor's report keeps for its next run."""

import polars as pl

from cp_frames._core.columns import select_column
from cp_frames._core.frames import AnyFrame, collect_in_memory, get_schema
from cp_frames._core.periods import PERIODS, align_times, create_null_time_error, truncate_time
from cp_frames._gate.aggregation import AggregationSpec
from cp_frames._gate.coverage import add_fractions, get_key_schema, get_report_schema
from cp_frames._gate.sums import ALL_ROWS, N_CHECKED, N_ROWS, expand_alphas, sum_counts
from cp_frames.errors import InputError

# What the overall test needs of each period. Every group's row repeats it.
OVERALL_COLUMNS = {
    "cp_overall_mean": "cp_mean",
    "cp_overall_spread": "cp_spread",
    "cp_overall_design_effect": "design_effect",
}
_MIN_UNITS = 30


def get_state_schema(spec: AggregationSpec, time: str) -> dict[str, pl.DataType]:
    """The last columns of the monitor's report."""
    return {
        **dict.fromkeys(("cp_valid_from", "cp_restarted"), spec.schema[time]),
        "cp_calibrated_rows": pl.Int64(),
        **dict.fromkeys(("cp_mean", "cp_spread", *OVERALL_COLUMNS), pl.Float64()),
    }


def get_period_schema(spec: AggregationSpec, time: str) -> dict[str, pl.DataType]:
    return get_report_schema(spec) | {"n_checked": pl.Int64()} | get_state_schema(spec, time)


def count_periods(spec: AggregationSpec, time: str, counts: pl.DataFrame) -> pl.DataFrame:
    """The columns of `get_period_schema` for the result of `count_rows`."""
    if counts[time].has_nulls():
        raise create_null_time_error(time)
    keys, instants, manual = get_key_schema(spec), *_list_instants(spec, time)
    valid_from = restarted = pl.lit(None, spec.schema[time])
    if len(instants) > 1:
        # A period ends at a manual recalibration, so that earlier rows do not count against it.
        latest_manual = pl.lit(manual.forward_fill()).gather("cp_instant")
        counts = counts.with_columns(pl.max_horizontal(select_column(time), latest_manual))
        instant = pl.lit(pl.Series(spec.levels[0].segment_instants + 1)).gather("cp_segment")
        valid_from, restarted = (pl.lit(times).gather(instant) for times in (instants, manual))
    by_alpha = expand_alphas(spec, counts, keys).with_columns(
        cp_valid_from=valid_from, cp_restarted=restarted, cp_stored_effect=_get_stored_effect(spec)
    )
    groups = _sum_period_counts(spec, by_alpha, list(keys))
    overall = _sum_period_counts(spec, by_alpha.filter(spec.in_first_grouping), ["alpha", time])
    on = [pl.col("alpha"), select_column(time)]
    periods = groups.join(overall.select(*on, **OVERALL_COLUMNS), on=on, coalesce=True)
    names = map(select_column, get_period_schema(spec, time))
    return collect_in_memory(add_fractions(spec, periods.lazy()).select(names))


def _sum_period_counts(
    spec: AggregationSpec, counts: pl.DataFrame, keys: list[str]
) -> pl.DataFrame:
    maxima = ["cp_valid_from", "cp_restarted", "cp_stored_effect"]
    if spec.unit is None:
        return sum_counts(spec, counts, keys, maxima)
    units = pl.col("cp_unit").filter(N_CHECKED > 0)
    counts = counts.with_columns(cp_unit_count=units.n_unique().over(map(select_column, keys)))
    effect = bound_design_effect(
        pl.col("design_effect"), N_CHECKED, pl.col("cp_unit_count"), pl.col("cp_stored_effect")
    )
    sums = sum_counts(spec, counts, keys, [*maxima, "cp_unit_count"])
    return sums.with_columns(design_effect=pl.when(N_CHECKED > 0).then(effect))


def bound_design_effect(
    estimate: pl.Expr, row_count: pl.Expr, unit_count: pl.Expr, stored_effect: pl.Expr
) -> pl.Expr:
    """One period's design effect, with a lower bound that does not depend on its outcomes.

    A few units that happen to agree give an `estimate` of 1, however dependent their rows are.
    The bound is the calibration's `stored_effect`, up to the mean unit size; if that is null, the
    mean unit size below `_MIN_UNITS` units.
    """
    unit_size = row_count / unit_count
    default = pl.when(unit_count < _MIN_UNITS).then(unit_size).otherwise(1.0)
    lower_bound = pl.min_horizontal(unit_size, pl.coalesce(stored_effect, default))
    return pl.max_horizontal(lower_bound, pl.when(unit_count > 1).then(estimate))


def _list_instants(spec: AggregationSpec, time: str) -> tuple[pl.Series, pl.Series]:
    """By `cp_instant`: the history's `valid_from`, and the same with null for rolling ones."""
    before_first = pl.Series([None], dtype=spec.schema[time])
    if spec.calibration is None or spec.calibration.instants is None:
        return before_first, before_first
    instants = pl.concat(
        [before_first, align_times(spec.calibration.instants, spec.schema[time], time)]
    )
    is_manual = pl.Series([True, *(item.window is None for item in spec.levels[0].dated_settings)])
    return instants, pl.select(pl.when(is_manual).then(instants)).to_series()


def _get_stored_effect(spec: AggregationSpec) -> pl.Expr:
    effect = pl.lit(None, pl.Float64)
    for level in spec.levels:
        if level.settings.unit is not None:
            stored = pl.lit(level.strata["cp_design_effect"]).gather("cp_stratum")
            effect = pl.when(alpha=level.alpha).then(stored).otherwise(effect)
    return effect


def merge_periods(
    spec: AggregationSpec, time: str, periods: pl.DataFrame, previous: AnyFrame
) -> pl.DataFrame:
    """Add the periods of earlier reports. For a group's period, the latest counts replace all."""
    schema, names = get_period_schema(spec, time), get_schema(previous).keys()
    expected = [*schema, "scope"]
    if not names >= set(expected) or not _has_same_groups(spec, previous, periods):
        raise InputError(
            "invalid_previous_report",
            t"{'previous':option} must be a report of {'monitor_coverage':call} with the same "
            t"groups and time column, and all of the columns {expected:list}.",
        )
    stored = previous.lazy().filter(select_column(time).is_not_null(), scope="group").collect()
    stored = stored.with_columns(align_times(stored[time], schema[time], time))
    stored = stored.select(select_column(name).cast(dtype) for name, dtype in schema.items())
    if unknown := set(stored["alpha"]) - set(spec.alphas):
        alphas = sorted(unknown)
        raise InputError(
            "previous_report_alpha",
            t"The report in {'previous':option} is for alpha {alphas:list}, which this call does "
            t"not monitor. Pass the report of the same alphas.",
        )
    _validate_period_starts(spec, time, stored)
    keys = [select_column(name) for name in (*spec.by, time, "alpha")]
    latest = stored.unique([*keys, pl.col("for_class")], keep="last", maintain_order=True)
    if spec.per_class and latest.height < stored.height:
        # A period's unlabelled rows come last in a report, so any later row supersedes them.
        is_last = pl.struct(keys).is_last_distinct()
        latest = latest.filter(pl.col("for_class").is_not_null() | is_last)
    old_totals, new_totals = (
        rows.group_by(keys).agg(cp_total=ALL_ROWS.sum(), cp_labelled=N_ROWS.sum())
        for rows in (latest, periods)
    )
    _validate_totals(new_totals.join(old_totals, on=keys, nulls_equal=True, coalesce=True), time)
    kept = latest.join(new_totals, on=keys, how="anti", nulls_equal=True, maintain_order="left")
    return pl.concat([kept, periods])


def _validate_period_starts(spec: AggregationSpec, time: str, stored: pl.DataFrame) -> None:
    """Shorter stored periods would overlap the new ones, and their rows would count twice."""
    times, every = select_column(time), spec.every
    is_start = times == truncate_time(times, spec.schema[time], PERIODS[every])
    # A manual recalibration starts a period too, for every group.
    is_start |= times.is_in(_list_instants(spec, time)[1].implode())
    for period in stored.filter(~is_start & times.ne_missing(pl.col("cp_restarted")))[time].head(1):
        raise InputError(
            "previous_report_period",
            t"The report in {'previous':option} has a period at {period}, which does not start a "
            t"{every}. Pass the {'every':option} that built it.",
        )


def _validate_totals(totals: pl.DataFrame, time: str) -> None:
    """`totals` has each replaced period's new counts, and the stored ones with suffix _right."""
    for name, kind in (("cp_total", "rows"), ("cp_labelled", "labelled rows")):
        smaller = totals.filter(pl.col(name) < pl.col(f"{name}_right"))
        smaller = smaller.sort(select_column(time), pl.col(name)).head(1)
        for row in smaller.to_dicts():
            period, row_count, stored_count = row[time], row[name], row[f"{name}_right"]
            raise InputError(
                "partial_period",
                t"The period {period} has {row_count:,} {kind} of a group, where "
                t"{'previous':option} counted {stored_count:,}. New counts replace stored ones: "
                t"pass all rows of each period, or use a shorter {'every':option}.",
            )


def _has_same_groups(spec: AggregationSpec, previous: AnyFrame, periods: pl.DataFrame) -> bool:
    stored_keys, keys = (
        names[: names.index("for_class")] for names in (list(get_schema(previous)), periods.columns)
    )
    labelled = previous.lazy().filter(N_ROWS > 0, scope="group")
    other_mode = labelled.filter(pl.col("for_class").is_not_null() != spec.per_class)
    return stored_keys == keys and other_mode.head(1).collect().is_empty()
