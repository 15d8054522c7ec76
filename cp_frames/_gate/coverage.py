"""How often sets hold the true label, and how large they are."""

import polars as pl

from cp_frames._calibration.fingerprints import find_calibration_rows
from cp_frames._core.columns import select_column
from cp_frames._core.frames import (
    AnyFrame,
    Frame,
    accept_foreign_frames,
    collect_in_memory,
    defer_if_lazy,
)
from cp_frames._core.options import Alphas, Names
from cp_frames._gate.aggregation import AggregationSpec
from cp_frames._gate.backends import CountBackend, Counts, PolarsBackend
from cp_frames._gate.sums import COVERED, N_ROWS, expand_alphas, sum_counts
from cp_frames.errors import InputError, emit_warning

_Z_95 = 1.959963984540054
NONZERO_ROWS = pl.when(N_ROWS > 0).then(N_ROWS.cast(pl.Float64))


@accept_foreign_frames
def coverage(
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
) -> Frame:
    """Report coverage, with its 95% Wilson interval, and set sizes: one row for each group.

    Rows with a missing label are left out, and counted in `n_unlabelled`. A null set, or a label
    that is no class, is a miss. `n_uncalibrated` counts rows of groups without a calibration.

    Args:
        frame: Rows with sets, intervals or decisions, and true labels.
        calibration: The table that made the sets. Without it, pass `label`.
        by: Any columns. The default is the calibration's own, and `[]` pools all rows.
        per_class: One row for each true class. The default is the calibration's own.
        label: The column of true labels, if it has another name than at calibration.
        sets: The column of sets.
        alpha: Which alphas to report on. Several need a column `{sets}_{alpha}` each.
        time: A Date or Datetime column to split by.
        every: Its bucket: hour, day (the default), week, month, quarter or year.
        unit: A column whose rows are dependent, such as a user. The default is the calibration's.
        lower: The column of lower bounds, for intervals from another tool or of another name.
        upper: The column of upper bounds. With only one of the two, intervals are one-sided.
        decision: The column of decisions, if it is not `decision`.

    Returns:
        The report, lazy if `frame` is.

    Raises:
        InputError: A column is missing or has the wrong type, an option is invalid, or a group
            or label nearly matches one of the calibration.

    >>> rows = pl.DataFrame({"label": ["a", "b"], "prediction_set": [["a", "b"], ["a"]]})
    >>> coverage(rows, label="label").select("coverage", "mean_size").row(0)
    (0.5, 1.5)
    """
    backend = PolarsBackend(frame)
    spec = AggregationSpec(
        backend.schema,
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
    )
    return defer_if_lazy(frame, lambda: measure_coverage(spec, backend), get_report_schema(spec))


def measure_coverage(spec: AggregationSpec, backend: CountBackend) -> pl.DataFrame:
    """The report of `coverage` for the rows of any backend."""
    counts, keys = backend.count_rows(spec), get_key_schema(spec)
    mismatch = find_mismatch(spec, counts)
    sums = sum_counts(spec, expand_alphas(spec, counts.table, keys), list(keys))
    if mismatch:
        emit_warning(mismatch.code, mismatch.template)
    report = sort_report(spec, add_fractions(spec, sums.lazy()))
    return collect_in_memory(report.select(map(select_column, get_report_schema(spec))))


def find_mismatch(spec: AggregationSpec, counts: Counts) -> InputError | None:
    """Why the rows cannot be checked against the calibration, to be raised or warned of."""
    mismatch = spec.outcomes.find_mismatch(counts.table, counts.sample)
    return mismatch or find_calibration_rows(counts.table)


def get_key_schema(spec: AggregationSpec) -> dict[str, pl.DataType]:
    """The columns that name a report's row. Types are wide enough for the calibration's groups."""
    keys = {name: spec.schema[name] for name in spec.by}
    for matcher in spec.matcher.groupings if spec.matcher else []:
        matched = zip(matcher.groups.columns, matcher.groups.known.dtypes, strict=True)
        keys |= {name: dtype for name, dtype in matched if name in keys}
    if spec.time is not None:
        keys[spec.time] = spec.schema[spec.time]
    label_type = spec.schema[spec.label]
    class_type = pl.String() if label_type.is_nested() else label_type
    return keys | {"for_class": class_type, "alpha": pl.Float64()}


def get_report_schema(spec: AggregationSpec) -> dict[str, pl.DataType]:
    return {
        **get_key_schema(spec),
        **dict.fromkeys(("n_rows", "covered"), pl.Int64()),
        **dict.fromkeys(("coverage", "coverage_low", "coverage_high"), pl.Float64()),
        **spec.outcomes.report_types,
        **dict.fromkeys(("n_unlabelled", "n_uncalibrated"), pl.Int64()),
        "design_effect": pl.Float64(),
    }


def add_fractions(spec: AggregationSpec, sums: pl.LazyFrame) -> pl.LazyFrame:
    """Add the coverage and the task's columns to the result of `sum_counts`."""
    return add_coverage(sums).with_columns(**spec.outcomes.build_report_columns(NONZERO_ROWS))


def add_coverage(sums: pl.LazyFrame) -> pl.LazyFrame:
    """Add `coverage` and its Wilson interval, which are null without rows."""
    fraction, z, effect = COVERED / NONZERO_ROWS, _Z_95, pl.col("design_effect").fill_null(1.0)
    n, covered = NONZERO_ROWS / effect, COVERED / effect
    centre = (covered + z**2 / 2) / (n + z**2)
    radius = z * (covered * (1 - fraction) + z**2 / 4).sqrt() / (n + z**2)
    return sums.with_columns(
        coverage=fraction,
        coverage_low=pl.min_horizontal(fraction, centre - radius).clip(0.0),
        coverage_high=pl.max_horizontal(fraction, centre + radius).clip(upper_bound=1.0),
    )


def sort_report(spec: AggregationSpec, report: pl.LazyFrame, *first: pl.Expr) -> pl.LazyFrame:
    *groups, for_class, alpha = map(select_column, get_key_schema(spec))
    return report.sort(*first, alpha, *groups, for_class, nulls_last=True)
