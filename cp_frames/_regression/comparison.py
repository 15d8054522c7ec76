"""Ranking the interval methods by their width at valid coverage."""

import math
from collections.abc import Mapping, Sequence
from typing import get_args

import polars as pl

from cp_frames._calibration.recommendations import (
    Needs,
    Recommendation,
    RequiredRowCounts,
    choose_groups,
    describe_total_row_count,
    parse_choices,
    parse_needs,
)
from cp_frames._calibration.table import Calibration
from cp_frames._calibration.trials import (
    BANDS_TYPE,
    Splitter,
    Summary,
    build_comparison_table,
    ignore_small_strata,
    validate_splittable,
)
from cp_frames._core.columns import parse_names, resolve_columns, select_column
from cp_frames._core.frames import AnyFrame, get_schema
from cp_frames._core.options import Names
from cp_frames._core.order_statistics import validate_fraction
from cp_frames._regression.calibration import calibrate_intervals
from cp_frames._regression.inputs import (
    METHOD_ROLES,
    IntervalInputs,
    IntervalMethod,
    choose_method,
    resolve_numeric_column,
    select_number,
)
from cp_frames._regression.trial import IntervalConfiguration, IntervalTrial, PredictionBands
from cp_frames.errors import InputError, Option

COMPARISON_SCHEMA: dict[str, pl.DataType] = {
    "name": pl.String(),
    "method": pl.String(),
    "by_group": pl.Boolean(),
    "guarantee": pl.String(),
    **dict.fromkeys(("target", "coverage", "coverage_min", "coverage_max"), pl.Float64()),
    "mean_width": pl.Float64(),
    "fraction_infinite": pl.Float64(),
    "worst_group": pl.String(),
    "worst_group_coverage": pl.Float64(),
    "worst_size": pl.String(),
    "worst_size_coverage": pl.Float64(),
    "coverage_by_size": BANDS_TYPE,
    "recommended": pl.Boolean(),
    "reason": pl.String(),
}

_METHODS_BY_NEED = {"fixed_size": ("absolute", "signed"), "adaptive": ("normalized", "cqr")}
_INFINITE_INTERVALS = ("intervals", "have no finite bound")
_MAX_STANDARD_ERRORS = 3


class IntervalComparison:
    """`columns` maps the roles prediction, scale, lower and upper to the frame's columns."""

    def __init__(
        self,
        frame: AnyFrame,
        label: str,
        columns: Mapping[str, str],
        *,
        need: Needs,
        by: Names,
        alpha: float,
        methods: str | Sequence[str] | None = None,
    ) -> None:
        schema = get_schema(frame)
        self._frame, self._alpha = frame.lazy(), validate_fraction("alpha", alpha)
        self._label = resolve_numeric_column(label, schema, "label")
        self._by = resolve_columns(parse_names(by, "by"), schema, "group")
        self._columns = {
            role: resolve_numeric_column(name, schema, role) for role, name in columns.items()
        }
        self._needs = parse_needs(
            need, ["smallest", *_METHODS_BY_NEED, "per_group"], grouped=bool(self._by)
        )
        self._methods = _select_methods(set(columns), methods)
        self._candidates = _select_candidates(self._methods, self._needs)

    def build_table(self, splitter: Splitter) -> pl.DataFrame:
        summaries, reason = self._rank_configurations(splitter, with_alternatives=True)
        return build_comparison_table(summaries, reason, COMPARISON_SCHEMA)

    def choose_configuration(self) -> Recommendation[IntervalConfiguration]:
        summaries, reason = self._rank_configurations(Splitter(), with_alternatives=False)
        configuration = summaries[0]["configuration"]
        return Recommendation(configuration, configuration.options | {"alpha": self._alpha}, reason)

    def _create_configuration(self, method: str, by: Sequence[str]) -> IntervalConfiguration:
        columns = tuple((role, self._columns[role]) for role in METHOD_ROLES[method])
        return IntervalConfiguration(method, columns, tuple(by))

    def _choose_groups(self, rows: pl.DataFrame) -> tuple[tuple[str, ...], str]:
        """The groups that get thresholds, and why. This also validates every method's inputs."""
        # The signed method reads the same column as absolute, but has two strata in each group.
        methods = dict.fromkeys("absolute" if name == "signed" else name for name in self._methods)
        configurations = [self._create_configuration(method, self._by) for method in methods]
        with ignore_small_strata():
            tables = [
                calibrate_intervals(rows, self._label, alpha=self._alpha, **configuration.options)
                for configuration in configurations
            ]
        groups, required = Calibration(tables[0]), RequiredRowCounts.compute(self._alpha)
        by, reason = choose_groups(self._needs, groups, required, _INFINITE_INTERVALS)
        note = "" if by else describe_total_row_count(groups, required, _INFINITE_INTERVALS)
        return by, f"{reason} {note}".strip()

    def _rank_configurations(
        self, splitter: Splitter, *, with_alternatives: bool
    ) -> tuple[list[Summary], str]:
        """The summaries, with the chosen one first and then the best, and the reason."""
        names = dict.fromkeys([self._label, *self._by, *self._columns.values()])
        rows = self._frame.select(map(select_column, names)).collect()
        rows = rows.filter(select_number(self._label).is_not_nan())
        by, group_reason = self._choose_groups(rows)
        validate_splittable(rows.height)
        candidates = [self._create_configuration(method, by) for method in self._candidates]
        alternatives = [
            self._create_configuration(method, groups)
            for method in (self._methods if with_alternatives else [])
            for groups in ((), self._by)
        ]
        first = self._create_configuration(self._methods[0], ())
        center = IntervalInputs(first.method, "both", dict(first.columns)).center
        bands = PredictionBands.compute(rows, center)
        trials = [
            IntervalTrial(configuration, self._label, self._by, self._alpha, bands)
            for configuration in dict.fromkeys([*candidates, *alternatives])
        ]
        summaries = splitter.run_trials(rows, trials, self._alpha)
        summaries.sort(key=lambda summary: _get_rank_key(summary, rows.height))
        ranked = [summary for summary in summaries if summary["configuration"] in candidates]
        others = [summary for summary in summaries if summary is not ranked[0]]
        return [ranked[0], *others], f"{_describe_choice(ranked)} {group_reason}".strip()


def _select_methods(roles: set[str], methods: str | Sequence[str] | None) -> list[str]:
    """Those of `methods`, or else all that the columns allow. No column may go unused."""
    known = get_args(IntervalMethod)
    available = [method for method in known if roles.issuperset(METHOD_ROLES[method])]
    if unused := roles.difference(*(METHOD_ROLES[method] for method in available)):
        choose_method(None, "both", unused)
    requested = [] if methods is None else parse_choices("methods", methods, known)
    for method in requested:
        choose_method(method, "both", roles.intersection(METHOD_ROLES[method]))
    return [method for method in available if method in requested or not requested]


def _select_candidates(methods: Sequence[str], needs: Sequence[str]) -> list[str]:
    for need in _METHODS_BY_NEED.keys() & needs:
        suitable = _METHODS_BY_NEED[need]
        if candidates := [method for method in methods if method in suitable]:
            return candidates
        raise InputError(
            "need_without_method",
            t"{Option('need', need)} takes one of the methods {suitable:list}, but only "
            t"{methods:list} can be tried. Pass {'prediction':option} for absolute and signed, "
            t"with {'scale':option} for normalized, or {'lower':option} and {'upper':option} for "
            t"cqr.",
        )
    return list(methods)


def _get_rank_key(summary: Summary, row_count: int) -> tuple[bool, float, float]:
    """Valid coverage first, then the fewest infinite intervals, then the smallest finite width."""
    target, tested_count = summary["target"], min(summary["n_rows"], row_count)
    standard_error = math.sqrt(target * (1 - target) / tested_count)
    undercovers = summary["coverage"] < target - _MAX_STANDARD_ERRORS * standard_error
    return undercovers, summary["fraction_infinite"], summary["mean_finite_width"]


def _describe_choice(ranked: Sequence[Summary]) -> str:
    best, *others = ranked
    if best["fraction_infinite"] == 1:
        return "On held-out rows, no method gave a finite interval."
    subject = "finite intervals" if best["fraction_infinite"] else "intervals"
    widths = ", ".join(
        f"{summary['mean_finite_width']:,.5g} for {summary['method']}"
        for summary in others
        if summary["fraction_infinite"] == best["fraction_infinite"]
    )
    contrast = f", against {widths}" if widths else ""
    return (
        f"On held-out rows, {best['method']} covered {best['coverage']:.1%}, and its {subject} had "
        f"a mean width of {best['mean_finite_width']:,.5g}{contrast}."
    )
