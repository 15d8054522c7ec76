"""Drift of the model's outputs from those at calibration, which needs no labels."""

import numpy as np
import polars as pl

from cp_frames._calibration.history import SEGMENT, SegmentMatcher
from cp_frames._calibration.outcomes import ScoredTable
from cp_frames._calibration.table import Calibration
from cp_frames._core.arrays import Floats
from cp_frames._core.auxiliary_columns import find_auxiliary_columns
from cp_frames._core.columns import Schema, resolve_group_columns, select_column
from cp_frames._core.frames import AnyFrame, Frame, accept_foreign_frames, defer_if_lazy, get_schema
from cp_frames._core.options import validate_choice
from cp_frames._core.order_statistics import TIE_SLACK, validate_fraction
from cp_frames._core.periods import (
    PERIODS,
    create_null_time_error,
    parse_period,
    resolve_time_column,
    truncate_time,
)
from cp_frames._gate.evidence import (
    ChangeDetector,
    compute_beta_likelihood,
    compute_binomial_likelihood,
    find_run_starts,
    scale_odds,
)
from cp_frames._gate.period_counts import bound_design_effect
from cp_frames._gate.sequential_tests import flag_changes
from cp_frames._gate.sums import estimate_unit_effect
from cp_frames._gate.tasks import select_drift_value, select_sizes
from cp_frames.errors import InputError

_ODDS_FACTORS = (1 / 4, 1 / 1.5, 1.5, 4)
_FRACTIONS = ("fraction_below_p10", "fraction_below_p50", "fraction_below_p90")
_BELOW = [f"cp_below_{index}" for index in range(3)]
_RESERVED = (
    "n_rows",
    *_FRACTIONS,
    "mean_size",
    "mean_width",
    "p_value",
    "status",
    "since",
    "blocks",
)


@accept_foreign_frames
def detect_drift(
    frame: Frame,
    calibration: AnyFrame,
    *,
    time: str | None = None,
    every: str | None = None,
    unit: str | None = None,
    alpha: float | None = None,
    false_alarm: float = 0.01,
    block: bool = False,
) -> Frame:
    """Test whether the top probability, or the prediction, is distributed as at calibration.

    Args:
        frame: Rows with the model's outputs. Labels are not read.
        calibration: A calibration or a history, in format 2 and without weights.
        time: A Date or Datetime column, by default the history's. Without one, all rows are one
            period.
        every: The period: hour, day (the default), week, month, quarter or year.
        unit: A column whose rows are dependent. The default is the calibration's.
        alpha: Whose sets or intervals to measure, if the calibration has several alphas.
        false_alarm: The chance of ever reporting drift in any group where there is none.
        block: Whether drift in a group's latest period blocks the run.

    Returns:
        A row for each calibration group and period: `n_rows`, the fractions below the stored 10%,
        50% and 90% points, `mean_size` or `mean_width` if the table has predictions, `p_value`,
        `status`, `since` and `blocks`. `status` is "stable" or "drift"; or "too_few_rows" where
        the calibration has no rows of the group.

    Raises:
        InputError: The calibration has no drift reference, or an output or a time is null or NaN.
    """
    validate_choice("block", block, [True, False])
    validate_fraction("false_alarm", false_alarm)
    detector = _DriftDetector(get_schema(frame), Calibration(calibration), time, every, unit, alpha)
    return defer_if_lazy(
        frame, lambda: detector.build_report(frame.lazy(), false_alarm, block), detector.schema
    )


class _DriftDetector:
    def __init__(
        self,
        schema: Schema,
        calibration: Calibration,
        time: str | None,
        every: str | None,
        unit: str | None,
        alpha: float | None,
    ) -> None:
        settings, levels = calibration.settings, calibration.select_levels(alpha)
        self._level = levels[0]
        self._references = levels[0].strata["cp_drift"].gather_every(settings.strata_per_group)
        if settings.weight is not None or self._references.null_count() == len(self._references):
            raise InputError(
                "no_drift_reference",
                t"{'detect_drift':call} needs a calibration in format 2 and without "
                t"{'weight':option}, which expects a shift. Calibrate again.",
            )
        time, unit = time or settings.time, unit or settings.unit
        self._matcher = SegmentMatcher(calibration.groups, schema, calibration, time)
        self._value, self._value_columns = select_drift_value(calibration, schema)
        self._by = resolve_group_columns(self._matcher.groups.columns, schema, _RESERVED)
        period = PERIODS[parse_period(every, time)]
        self._periods = {}
        if time is not None:
            time = resolve_time_column(resolve_group_columns([time], schema, _RESERVED)[0], schema)
            self._periods[time] = truncate_time(select_column(time), schema[time], period)
        unit_column = find_auxiliary_columns(schema, unit=unit).get("unit")
        self._units = {"cp_unit": unit_column.values} if unit_column else {}
        # Sizes need no labels, so any plain column can stand in for them.
        table = ScoredTable(
            {**schema, "_cp_label": pl.Int8()},
            "_cp_label",
            [level.alpha for level in levels],
            calibration,
            levels,
            self._matcher,
        )
        self._sizes = select_sizes(table, {})
        self.schema: dict[str, pl.DataType] = {
            **{name: schema[name] for name in (*self._by, *self._periods)},
            "n_rows": pl.Int64(),
            **dict.fromkeys((*_FRACTIONS, *self._sizes, "p_value"), pl.Float64()),
            "status": pl.String(),
            "since": pl.Date() if time is None else schema[time],
            "blocks": pl.Boolean(),
        }

    def build_report(self, frame: pl.LazyFrame, false_alarm: float, block: bool) -> pl.DataFrame:
        groups, periods = (
            list(map(select_column, self._by)),
            list(map(select_column, self._periods)),
        )
        rows = self._count_rows(frame).sort(*groups, *periods, SEGMENT, nulls_last=True)
        rows = rows.with_columns(
            cp_series=pl.struct(groups).rle_id() if groups else pl.lit(0),
            cp_index=pl.int_range(pl.len()),
        )
        has_reference = pl.col("cp_reference_rows").is_not_null()
        tested = self._test_rows(rows.filter(has_reference))
        significance = false_alarm / self._matcher.groups.known.height if groups else false_alarm
        has_drift = (pl.col("p_value") <= significance * TIE_SLACK).fill_null(False)
        is_latest = pl.col("cp_index") == pl.col("cp_index").max().over("cp_series")
        report = pl.concat([tested, rows.filter(~has_reference)], how="diagonal").sort("cp_index")
        return report.with_columns(
            *(
                pl.when(has_reference).then(pl.col(count) / pl.col("n_rows")).alias(name)
                for name, count in zip(_FRACTIONS, _BELOW, strict=True)
            ),
            *(pl.col(name) / pl.col("n_rows") for name in self._sizes),
            status=pl.when(has_drift)
            .then(pl.lit("drift"))
            .when(has_reference)
            .then(pl.lit("stable"))
            .otherwise(pl.lit("too_few_rows")),
            since=pl.when(has_drift).then("since"),
            blocks=is_latest & block & (has_drift | ~has_reference.any()),
        ).select(select_column(name).cast(dtype) for name, dtype in self.schema.items())

    def _count_rows(self, frame: pl.LazyFrame) -> pl.DataFrame:
        """For each group, period and segment: the counts, the reference and `design_effect`."""
        matcher, value = self._matcher, pl.col("_cp_value")
        references = self._references.list.to_array(3).arr
        fields = [references.get(index).struct for index in range(3)]
        cuts = pl.DataFrame({f"_cp_cut_{i}": field["cut"] for i, field in enumerate(fields)})
        rows = matcher.attach(frame) if matcher.added else frame.with_columns(_cp_segment=0)
        rows = rows.with_columns(SEGMENT.cast(pl.Int64), _cp_value=self._value)
        rows = rows.with_columns(
            **self._periods,
            **self._units,
            **self._sizes,
            **{
                name: value < pl.lit(cut).gather(SEGMENT)
                for name, cut in zip(_BELOW, cuts, strict=True)
            },
        )
        keys = [
            select_column(name)
            for name in dict.fromkeys([*self._by, *self._periods, "_cp_segment"])
        ]
        counts = (
            rows.group_by(*keys, *self._units)
            .agg(
                pl.col(*_BELOW, *self._sizes).sum().cast(pl.Float64),
                *(pl.col(name).first() for name in matcher.added if name != "_cp_segment"),
                n_rows=pl.len().cast(pl.Int64),
                cp_finite=value.is_finite().sum(),
            )
            .collect()
        )
        self._validate_counts(counts)
        effects = (estimate_unit_effect(pl.col(name), pl.col("n_rows")) for name in _BELOW)
        effect = bound_design_effect(
            pl.max_horizontal(effects), pl.sum("n_rows"), pl.len(), pl.lit(None, pl.Float64)
        )
        sums = counts.group_by(keys).agg(
            pl.col("n_rows", *_BELOW, *self._sizes).sum(),
            design_effect=effect if self._units else pl.lit(1.0),
        )
        return sums.with_columns(
            *(
                pl.lit(field["n_below"]).gather(SEGMENT).alias(f"cp_reference_{i}")
                for i, field in enumerate(fields)
            ),
            cp_reference_rows=pl.lit(fields[0]["n_rows"]).gather(SEGMENT),
        )

    def _validate_counts(self, counts: pl.DataFrame) -> None:
        for time in self._periods:
            if counts[time].has_nulls():
                raise create_null_time_error(time)
        self._matcher.validate_matches(counts, "all")
        if row_count := (counts["n_rows"] - counts["cp_finite"]).sum():
            raise InputError(
                "invalid_drift_value",
                t"Column {self._value_columns:list} holds null, NaN or an infinite value in "
                t"{row_count:,} rows. Score those rows again or filter them out.",
            )

    def _test_rows(self, rows: pl.DataFrame) -> pl.DataFrame:
        is_series_start = flag_changes(rows, "cp_series")
        is_new_segment = is_series_start | flag_changes(rows, "_cp_segment")
        is_manual = np.isnan(self._level.get_segment_setting("window"))[rows["_cp_segment"]]
        starts, effect = find_run_starts(is_new_segment), rows["design_effect"].to_numpy()
        reference_size = rows["cp_reference_rows"].to_numpy()
        log_ratios: list[Floats] = []
        for index, name in enumerate(_BELOW):
            below = rows[name].to_numpy() / effect
            others = rows["n_rows"].to_numpy() / effect - below
            rank = np.minimum(rows[f"cp_reference_{index}"].to_numpy() + 1, reference_size)
            a, b = rank / effect[starts], (reference_size + 1 - rank) / effect[starts]
            # Fixed rates miss a shift that is far from all of them, so two alternatives allow any
            # rate: one for each period, and one since the calibration.
            alternatives = [
                *(
                    compute_binomial_likelihood(below, others, scale_odds(a / (a + b), factor))
                    for factor in _ODDS_FACTORS
                ),
                compute_beta_likelihood(below, others, 1.0, 1.0, np.arange(rows.height)),
                compute_beta_likelihood(below, others, 1.0, 1.0, starts),
            ]
            null = compute_beta_likelihood(below, others, a, b, starts)
            log_ratios += [alternative - null for alternative in alternatives]
        detector = ChangeDetector(is_series_start, is_new_segment & is_manual)
        evidence, since = detector.compute_evidence(log_ratios)
        times = [rows[time].gather(since) for time in self._periods]
        return rows.with_columns(
            p_value=np.exp(-evidence.clip(0)), since=times[0] if times else pl.lit(None, pl.Date)
        )
