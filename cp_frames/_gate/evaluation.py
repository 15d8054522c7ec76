"""The coverage gate: a status for each group, and whether the run may go on."""

from dataclasses import replace
from typing import Any, Unpack

import polars as pl

from cp_frames._core.columns import select_column
from cp_frames._core.frames import (
    AnyFrame,
    Frame,
    accept_foreign_frames,
    attach_precondition,
    collect_in_memory,
    defer_if_lazy,
)
from cp_frames._core.options import Alphas, Names, validate_option_names
from cp_frames._core.order_statistics import get_coverage_target
from cp_frames._gate.absent_groups import add_absent_groups
from cp_frames._gate.aggregation import AggregationSpec, ReportOptions
from cp_frames._gate.backends import CountBackend, PolarsBackend
from cp_frames._gate.coverage import add_fractions, find_mismatch, get_key_schema, get_report_schema
from cp_frames._gate.explanation import explain, holds
from cp_frames._gate.rules import RuleName, apply_rule, parse_rule
from cp_frames._gate.statuses import assign_statuses
from cp_frames._gate.sums import N_CHECKED, expand_alphas, sum_counts
from cp_frames._gate.tasks import create_task_option_error
from cp_frames.errors import CoverageError, InputError, Option, emit_warning

# How `false_alarm` is divided between the tests of the groups and the test of all rows together.
GROUP_FRACTION, OVERALL_FRACTION = 0.9, 0.1
_GATE_COLUMNS = {
    **dict.fromkeys(("target", "p_value", "shortfall_p_value", "lowest_passing"), pl.Float64()),
    **dict.fromkeys(("status", "reason"), pl.String()),
    "blocks": pl.Boolean(),
    "n_checked": pl.Int64(),
    "scope": pl.String(),
}


class GateOptions(ReportOptions, total=False):
    """The keyword arguments of `check`."""

    rule: RuleName
    tolerance: float | None
    false_alarm: float
    min_rows: int
    max_mean_size: float | None
    strict: bool
    max_unchecked: float
    max_mean_width: float | None


@accept_foreign_frames
def check(
    frame: Frame,
    calibration: AnyFrame | None = None,
    *,
    by: Names = None,
    per_class: bool | None = None,
    label: str | None = None,
    sets: str = "prediction_set",
    alpha: Alphas | None = None,
    time: str | None = None,
    every: str | None = None,
    unit: str | None = None,
    lower: str | None = None,
    upper: str | None = None,
    decision: str | None = None,
    rule: RuleName = "test",
    tolerance: float | None = None,
    false_alarm: float = 0.01,
    min_rows: int = 30,
    max_mean_size: float | None = None,
    strict: bool = False,
    max_unchecked: float = 0.5,
    max_mean_width: float | None = None,
) -> Frame:
    """The report of `coverage`, with a status for each group.

    `status` is pass, within_noise, too_few_rows or fail. The run holds when no row has `blocks`.
    The report is never empty, so an empty table does not hold. A finding about all rows together
    adds a row with scope="run".

    Args:
        frame: As in `coverage`, like the arguments up to `decision`. Without a calibration, pass
            `label` and `alpha`.
        rule: "test" fails a group whose coverage is too low to be chance, "observed" one that is
            below 1 − alpha − tolerance, and "certified" one that is not surely above that.
        tolerance: How far coverage may fall short: 0.05 under "test" (for decisions, alpha / 2),
            else 0.
        false_alarm: The accepted chance of a wrong verdict, over all groups together.
        min_rows: With fewer checked rows, a group that does not fail has too_few_rows.
        max_mean_size: Fail groups with larger sets, since full sets cover trivially.
        strict: Let too_few_rows block the run too.
        max_unchecked: The largest fraction of rows that may have no label or no chance to be a
            miss. Pass 1 where only a random sample is labelled.
        max_mean_width: Fail groups with wider intervals.

    Returns:
        The report, lazy if `frame` is.

    Raises:
        InputError: As in `coverage`; or the run would hold, but its sets do not come from this
            calibration, or its rows are the calibration rows.

    >>> rows = pl.DataFrame({"label": [1] * 100, "prediction_set": [[1]] * 87 + [[0]] * 13})
    >>> check(rows, label="label", alpha=0.1).select("status", "blocks").row(0)
    ('within_noise', False)
    """
    gate = Gate(
        PolarsBackend(frame),
        calibration,
        by=by,
        per_class=per_class,
        label=label,
        sets=sets,
        alpha=alpha,
        time=time,
        every=every,
        unit=unit,
        lower=lower,
        upper=upper,
        decision=decision,
        rule=rule,
        tolerance=tolerance,
        false_alarm=false_alarm,
        min_rows=min_rows,
        max_mean_size=max_mean_size,
        strict=strict,
        max_unchecked=max_unchecked,
        max_mean_width=max_mean_width,
    )
    return defer_if_lazy(frame, gate.evaluate, gate.schema)


@accept_foreign_frames
def assert_coverage(
    frame: Frame, calibration: AnyFrame | None = None, **options: Unpack[GateOptions]
) -> Frame:
    """Return the frame if `check` holds, and raise `CoverageError` if not.

    A LazyFrame is checked in full when it is collected or sunk, before it yields a row, whatever
    filter, slice or projection follows. That runs its plan once more.

    Args:
        frame: As in `check`, like `calibration` and `options`.

    Returns:
        The rows of `frame`, unchanged.

    Raises:
        CoverageError: A report row blocks the run.
        InputError: As in `check`.
    """
    report = check(frame, calibration, **options)
    if isinstance(frame, pl.LazyFrame):
        return attach_precondition(lambda: validate_report_holds(report.lazy().collect()), frame)
    validate_report_holds(report)
    return frame


def validate_report_holds(report: pl.DataFrame) -> None:
    if not holds(report):
        raise CoverageError(explain(report), report)


class Gate:
    """The rows of any backend, to be counted and tested with the options of `check`."""

    def __init__(
        self, backend: CountBackend, calibration: AnyFrame | None, **options: Unpack[GateOptions]
    ) -> None:
        validate_option_names(options, GateOptions.__annotations__)
        rule_options: dict[str, Any] = dict(options)
        report_options = {
            name: rule_options.pop(name)
            for name in options
            if name in ReportOptions.__annotations__
        }
        spec = AggregationSpec(backend.schema, calibration, **report_options)
        rule = parse_rule(**rule_options)
        for name, max_size in (
            ("mean_size", rule.max_mean_size),
            ("mean_width", rule.max_mean_width),
        ):
            if max_size is not None and name != spec.outcomes.size_column:
                raise create_task_option_error(f"max_{name}", "these predictions")
        relative = spec.outcomes.relative_tolerance
        if relative is not None and rule.name == "test" and options.get("tolerance") is None:
            rule = replace(rule, tolerance=relative, is_relative=True)
        if spec.alphas == [None]:
            raise InputError(
                "alpha_required",
                t"Without a calibration, {'alpha':option} must say what the predictions promise.",
            )
        target = min(get_coverage_target(alpha) for alpha in spec.alphas if alpha is not None)
        if rule.name != "test" and rule.tolerance > target - 1e-9:
            raise InputError(
                "tolerance_too_large",
                t"{'tolerance':option} must be less than 1 - alpha = {target} when "
                t"{Option('rule', rule.name)}; got {Option('tolerance', rule.tolerance)}.",
            )
        self._backend, self.spec, self.rule = backend, spec, rule
        self.mismatch: InputError | None = None
        self.schema = get_report_schema(spec) | _GATE_COLUMNS

    def evaluate(self) -> pl.DataFrame:
        """Count the rows, and return the report of `check`."""
        counts = self._backend.count_rows(self.spec)
        self.mismatch = mismatch = find_mismatch(self.spec, counts)
        statuses = assign_statuses(self.spec, self.rule, self._test_counts(counts.table).lazy())
        report = collect_in_memory(statuses.select(map(select_column, self.schema)))
        if mismatch:
            # A failing run stops the pipeline anyway, and its report is worth having.
            if holds(report):
                raise mismatch
            emit_warning(mismatch.code, mismatch.template)
        return report

    def _test_counts(self, counts: pl.DataFrame) -> pl.DataFrame:
        """The rows of both scopes, with the columns that `assign_statuses` reads."""
        spec, keys = self.spec, get_key_schema(self.spec)
        by_alpha = expand_alphas(spec, counts, keys)
        groups = add_absent_groups(spec, sum_counts(spec, by_alpha, list(keys)))
        runs = sum_counts(spec, by_alpha.filter(spec.in_first_grouping), ["alpha"])
        # With one checked group, the overall test would repeat that group's.
        checked_alphas = groups.filter(N_CHECKED > 0)["alpha"]
        has_groups = pl.col("alpha").is_in(
            checked_alphas.filter(checked_alphas.is_duplicated()).unique().to_list()
        )
        rows = pl.concat(
            [
                *self._test_rows(groups, "group", N_CHECKED > 0, GROUP_FRACTION),
                *self._test_rows(runs, "run", has_groups, OVERALL_FRACTION),
            ],
            how="diagonal",
        )
        return collect_in_memory(
            add_fractions(spec, rows.lazy()).with_columns(
                cp_is_current=True, cp_is_recent=True, cp_series_checked_rows="cp_calibrated_rows"
            )
        )

    def _test_rows(
        self, sums: pl.DataFrame, scope: str, is_tested: pl.Expr, fraction: float
    ) -> list[pl.DataFrame]:
        sums = sums.with_columns(scope=pl.lit(scope))
        tested = apply_rule(self.rule, sums.filter(is_tested), fraction * self.rule.false_alarm)
        return [tested, sums.filter(~is_tested)]
