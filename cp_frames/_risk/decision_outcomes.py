"""Decisions in the gate: the rows that the risk applies to, and the loss of each."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import override

import polars as pl

from cp_frames._calibration.fingerprints import FingerprintMatcher, compute_fingerprint
from cp_frames._calibration.outcomes import Outcomes, RowOutcomes, ScoredTable, compare_sample
from cp_frames._calibration.table import Calibration
from cp_frames._core.columns import find_column, resolve_column, select_column
from cp_frames._core.matching import convert_values, validate_label_spelling
from cp_frames._core.options import validate_text
from cp_frames._core.probabilities import Probabilities, bind_layout
from cp_frames._risk.labelled_rows import create_repeated_label_error
from cp_frames._risk.labels import encode_labels, select_unknown_label
from cp_frames._risk.options import get_class_type
from cp_frames._risk.prediction import add_decisions
from cp_frames._risk.rules import DecisionRule
from cp_frames._risk.strategy import RiskStrategy
from cp_frames.errors import InputError

_TRUTH = pl.col("cp_truth")


class DecisionOutcomes(Outcomes):
    """`n_decided` counts rows where a probability reached the threshold, of `cp_total` rows.

    A rate within one true class applies to undecided rows of that class too. They have no loss
    and could have none, so they are counted as `cp_undecided`, and are not checked.
    """

    report_types: Mapping[str, pl.DataType] = {
        "risk": pl.Float64(),
        "n_decided": pl.Int64(),
        "fraction_decided": pl.Float64(),
    }
    relative_tolerance = 0.5

    def __init__(self, table: ScoredTable, calibration: Calibration, decision: str) -> None:
        super().__init__(table, RiskStrategy())
        validate_text("decision", decision)
        self.rule = DecisionRule.restore(calibration)
        self.count_types = {
            "n_rows": pl.Int64(),
            "covered": pl.Float64() if self.rule.multi_label else pl.Int64(),
            **dict.fromkeys(("n_decided", "cp_excluded", "cp_undecided", "cp_total"), pl.Int64()),
            "cp_loss": pl.Float64(),
        }
        self.columns = [self._find_decisions(decision, alpha) for alpha in table.alphas]
        for name in (table.label, *self.columns):
            self._validate_type(name)
        self._probabilities: Probabilities | None = None
        with suppress(InputError):  # The table need not have its probabilities.
            self._probabilities = bind_layout(calibration.layout, table.schema)

    def _find_decisions(self, name: str, alpha: float | None) -> str:
        """The column `{name}_{alpha}`; with one alpha, also `name`."""
        schema = self.table.schema
        has_suffix = len(self.table.alphas) > 1 or find_column(f"{name}_{alpha}", schema)
        column = resolve_column(f"{name}_{alpha}" if has_suffix else name, schema, "decision")
        if column == self.table.label:
            raise InputError(
                "label_as_decision",
                t"The label column {column!r} is also the decision, so no row could be wrong. "
                t"Name another column.",
            )
        return column

    def _validate_type(self, name: str) -> None:
        dtype = self.table.schema[name]
        is_list = isinstance(dtype, pl.List | pl.Array)
        if get_class_type(dtype).is_nested() or (
            is_list != self.rule.multi_label and dtype != pl.Null
        ):
            expected = "a list of labels" if self.rule.multi_label else "one label"
            raise InputError(
                "invalid_decision_type",
                t"Column {name!r} has type {dtype}, but this calibration needs {expected} in each "
                t"row. Convert the column, or name another.",
            )

    def _encode(self, name: str) -> pl.Expr:
        return encode_labels(select_column(name), self.table.schema[name], self.rule)

    @property
    @override
    def input_columns(self) -> list[str]:
        return [*self.columns, *(self._probabilities.layout.columns if self._probabilities else [])]

    @override
    def select_rows(self, frame: pl.LazyFrame, keys: Mapping[str, pl.Expr]) -> RowOutcomes:
        table, rule = self.table, self.rule
        decisions = {f"cp_decision_{level}": name for level, name in enumerate(self.columns)}
        names = {"cp_truth": table.label, **decisions}
        inputs = {**keys, **{alias: self._encode(name) for alias, name in names.items()}}
        inputs |= {f"{alias}_raw": select_column(name) for alias, name in names.items()}
        unknown = [
            select_unknown_label(pl.col(f"{alias}_raw"), table.schema[name], pl.col(alias), rule)
            for alias, name in names.items()
        ]
        maxima = {"cp_unknown_label": unknown[0], "cp_unknown_decision": pl.coalesce(unknown[1:])}
        totals = {}
        if self._probabilities and (fingerprints := FingerprintMatcher(table.levels[0])):
            inputs["cp_fingerprint"] = compute_fingerprint(self._probabilities.select_top())
            totals = fingerprints.build_totals(pl.col("cp_fingerprint"))
            totals = {name: flag & _TRUTH.is_not_null() for name, flag in totals.items()}
        if rule.multi_label:
            known = _TRUTH.list.filter(pl.element() < len(rule.classes))
            totals["cp_repeated"] = known.list.n_unique() < known.list.len()
        levels = [self._build_counts(pl.col(alias)) for alias in decisions]
        return RowOutcomes(frame.select(**inputs), levels, totals=totals, maxima=maxima)

    def _build_counts(self, decision: pl.Expr) -> dict[str, pl.Expr]:
        """`applies` is null where only the missing label would tell."""
        rule, positive = self.rule, self.rule.positive_index
        if rule.multi_label:
            is_decided, applies = decision.list.len() > 0, _TRUTH.list.len() > 0
            loss = 1 - _TRUTH.list.set_intersection(decision).list.len() / _TRUTH.list.len()
        elif rule.is_among_decided:
            is_decided = (
                decision.is_not_null() if positive is None else decision.eq_missing(positive)
            )
            applies, loss = is_decided, _TRUTH.ne(decision)
        else:
            is_decided = decision.eq(positive)
            applies = (
                _TRUTH.eq(positive) if rule.risk == "false_negative_rate" else _TRUTH.ne(positive)
            )
            loss = is_decided != _TRUTH.eq(positive)
        is_counted = applies & _TRUTH.is_not_null()
        loss = pl.when(is_counted).then(loss.cast(pl.Float64).fill_null(0.0))
        return {
            "n_rows": is_counted,
            "covered": 1 - loss,
            "n_decided": is_decided,
            "cp_excluded": ~applies,
            "cp_undecided": is_counted & decision.is_null(),
            "cp_total": _TRUTH.is_null() | _TRUTH.is_not_null(),
            "cp_loss": loss,
        }

    @override
    def count_trivial_rows(self, counts: pl.DataFrame, stratum_keys: Sequence[pl.Expr]) -> pl.Expr:
        """A run without a positive decision has no false positive, which verifies nothing."""
        if self.rule.risk != "false_positive_rate":
            return pl.col("cp_undecided")
        has_decisions = pl.col("n_decided").sum().over("alpha") > 0
        return pl.when(has_decisions).then("cp_undecided").otherwise("n_rows")

    @override
    def build_report_columns(self, row_count: pl.Expr) -> dict[str, pl.Expr]:
        decided_rows, total = row_count - pl.col("cp_undecided"), pl.col("cp_total")
        return {
            "risk": pl.when(decided_rows > 0).then(pl.col("cp_loss") / decided_rows),
            "fraction_decided": pl.when(total > 0).then(pl.col("n_decided") / total),
        }

    @override
    def find_mismatch(self, counts: pl.DataFrame, sample: pl.DataFrame) -> InputError | None:
        table, classes = self.table, self.rule.classes
        if self.rule.multi_label and counts["cp_repeated"].sum():
            raise create_repeated_label_error(table.label)
        if len(unknown := counts["cp_unknown_label"].drop_nulls().unique()):
            labels = convert_values(unknown, get_class_type(table.schema[table.label]))
            validate_label_spelling(labels, classes, table.label)
        if (decision := counts["cp_unknown_decision"].max()) is not None:
            return InputError(
                "unknown_decision",
                t"A decision is {decision!r}, which is not among the calibration's classes "
                t"{classes:list}. Write an undecided row as null, or predict the decisions again.",
            )
        return self._compare_decisions(sample)

    def _compare_decisions(self, sample: pl.DataFrame) -> InputError | None:
        probabilities, matcher, rule = self._probabilities, self.table.matcher, self.rule
        if probabilities is None or matcher is None:
            return None
        usable = sample.lazy().filter(probabilities.flag_valid_rows())
        expected = encode_labels(pl.col("_cp_expected"), rule.decision_type, rule)
        for name, level in zip(self.columns, self.table.levels, strict=True):
            rows = add_decisions(
                usable, rule, probabilities, matcher, {"_cp_expected": level}, "all"
            )
            actual = self._encode(name).list.sort() if rule.multi_label else self._encode(name)
            counts = rows.select(actual.ne_missing(expected).sum(), pl.len()).collect().row(0)
            if mismatch := compare_sample(name, counts[0], counts[1], level.alpha):
                return mismatch
        return None
