"""Prediction sets in the gate: whether each holds its label, and how large it is."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import override

import polars as pl

from cp_frames._calibration.fingerprints import FingerprintMatcher, compute_fingerprint
from cp_frames._calibration.history import SEGMENT
from cp_frames._calibration.outcomes import Outcomes, RowOutcomes, ScoredTable
from cp_frames._calibration.split import Strategy
from cp_frames._calibration.weighted import exceeds_last_step
from cp_frames._classification.mismatches import compare_sets, validate_distinct_members
from cp_frames._classification.outcomes import (
    covers,
    find_label_index,
    find_sets,
    has_label,
    raise_mask_error,
)
from cp_frames._classification.set_columns import get_mask_columns
from cp_frames._classification.strategies import get_stored_strategy
from cp_frames._core.columns import select_column
from cp_frames._core.matching import (
    cast_to_text,
    convert_values,
    find_missing_label_markers,
    is_text,
    validate_label_spelling,
)
from cp_frames._core.options import validate_choice, validate_text
from cp_frames._core.probabilities import bind_layout
from cp_frames.errors import InputError

_INDEX, _LABEL = pl.col("_cp_class_index"), pl.col("cp_truth")
_IS_LABELLED, _IS_KNOWN = pl.col("cp_is_labelled"), pl.col("cp_is_known")
# `cp_certain` counts covered rows with a full set, less those known to have a finite threshold.
_COUNTS = ("n_rows", "covered", "cp_labels", "cp_empty", "cp_single", "cp_full", "cp_certain")


class SetOutcomes(Outcomes):
    count_types = dict.fromkeys(_COUNTS, pl.Int64())
    report_types = dict.fromkeys(
        ("mean_size", "share_empty", "share_single", "share_full"), pl.Float64()
    )
    size_column = "mean_size"

    def __init__(self, table: ScoredTable, sets: str, per_class: bool | None) -> None:
        calibration = table.calibration
        super().__init__(
            table, get_stored_strategy(calibration.settings) if calibration else Strategy()
        )
        validate_text("sets", sets)
        validate_choice("per_class", per_class, [True, False, None])
        self.classes = calibration.layout.classes if calibration else None
        self.is_per_class = self.strategy.guarantees_each_class if per_class is None else per_class
        self._label_type = dtype = table.schema[table.label]
        if dtype.is_nested():
            raise InputError(
                "nested_label_column",
                t"Label column {table.label!r} has type {dtype}. Give each row one label.",
            )
        is_only = len(table.alphas) == 1
        self.sets = [
            find_sets(table.schema, sets, alpha, self.classes, only=is_only)
            for alpha in table.alphas
        ]
        if pl.Boolean not in (dtype, None if self.classes is None else self.classes.dtype):
            for column in self.sets:
                if column.dtype == pl.List(pl.Boolean):
                    raise_mask_error(column.name)

    @property
    @override
    def input_columns(self) -> list[str]:
        names = [] if self.table.calibration is None else [*self.table.calibration.layout.columns]
        for sets in self.sets:
            if sets.name in self.table.schema or self.classes is None:
                names.append(sets.name)
            else:
                names += get_mask_columns(sets.name, self.classes)
        return names

    @override
    def select_rows(self, frame: pl.LazyFrame, keys: Mapping[str, pl.Expr]) -> RowOutcomes:
        rows, totals = self._select_inputs(frame, keys)
        flags, levels = {}, []
        for level, sets in enumerate(self.sets):
            lists = pl.col(f"cp_sets_{level}")
            flags[f"cp_contains_{level}"] = covers(lists, sets.dtype, _LABEL, self._label_type)
            size = pl.when(_IS_LABELLED).then(lists.list.len().fill_null(0).cast(pl.Int64))
            covered = pl.col(f"cp_contains_{level}") & _IS_KNOWN
            full = size < 0 if self.classes is None else size >= len(self.classes)
            certain = covered & full
            if self.table.find_weight_column():
                certain &= pl.col(f"cp_is_too_heavy_{level}")
            values = (_IS_LABELLED, covered, size, size == 0, size == 1, full, certain)
            levels.append(dict(zip(_COUNTS, values, strict=True)))
        class_keys, maxima = {}, {}
        if self.is_per_class or self.strategy.has_class_strata:
            class_keys["cp_label"] = pl.when(_IS_LABELLED).then(_LABEL)
        if self.classes is not None:
            is_unknown = _IS_LABELLED & ~_IS_KNOWN
            maxima["cp_unknown_label"] = pl.when(is_unknown).then(_LABEL)
            maxima["cp_predicted_unknown"] = pl.when(is_unknown, pl.any_horizontal(*flags)).then(
                _LABEL
            )
        return RowOutcomes(rows.with_columns(**flags), levels, class_keys, totals, maxima)

    def _select_inputs(
        self, frame: pl.LazyFrame, keys: Mapping[str, pl.Expr]
    ) -> tuple[pl.LazyFrame, dict[str, pl.Expr]]:
        """The working columns, and the totals of the fingerprints."""
        table, label, dtype = self.table, select_column(self.table.label), self._label_type
        inputs = {**keys, "cp_truth": label, "cp_is_labelled": has_label(label, dtype)}
        inputs |= {f"cp_sets_{level}": sets.lists for level, sets in enumerate(self.sets)}
        if table.calibration is None or table.matcher is None:
            return frame.select(**inputs, cp_is_known=True), {}
        fingerprints, probabilities, totals = FingerprintMatcher(table.levels[0]), None, {}
        if fingerprints:
            with suppress(InputError):  # The table need not have its probabilities.
                probabilities = bind_layout(table.calibration.layout, table.schema)
        classes = (
            probabilities.stored_classes if probabilities else table.calibration.layout.classes
        )
        inputs["cp_is_known"] = (_INDEX < len(classes)).fill_null(False)
        if is_text(dtype):
            # One lookup finds both the classes and, after them, the markers of a missing label.
            inputs["cp_is_labelled"] &= (_INDEX < len(classes)).fill_null(True)
            markers = pl.Series(find_missing_label_markers(classes), dtype=pl.String)
            classes = pl.concat([cast_to_text(classes), markers])
        frame = frame.with_columns(_cp_class_index=find_label_index(label, dtype, classes))
        if probabilities:
            frame = probabilities.attach_probability(frame, "_cp_p", _INDEX)
            inputs["cp_fingerprint"] = compute_fingerprint(pl.col("_cp_p"))
            totals = fingerprints.build_totals(pl.col("cp_fingerprint"))
            totals = {name: flag & _IS_KNOWN for name, flag in totals.items()}
        if weight := table.find_weight_column():
            frame, segment = (
                table.matcher.attach(frame),
                SEGMENT if table.matcher.added else pl.lit(0),
            )
            for index, level in enumerate(table.levels):
                is_too_heavy = exceeds_last_step(level, segment, select_column(weight))
                inputs[f"cp_is_too_heavy_{index}"] = is_too_heavy
        return frame.select(**inputs), totals

    @override
    def select_size(self) -> pl.Expr:
        return self.sets[0].size

    @override
    def find_class_indices(self) -> pl.Expr:
        if self.classes is None or not self.strategy.has_class_strata:
            return super().find_class_indices()
        return find_label_index(pl.col("cp_label"), self._label_type, self.classes).cast(pl.Int64)

    @override
    def count_trivial_rows(self, counts: pl.DataFrame, stratum_keys: Sequence[pl.Expr]) -> pl.Expr:
        is_weighted, certain = self.strategy.has_row_thresholds, pl.col("cp_certain")
        from_threshold = certain if is_weighted else pl.col("covered") * pl.col("cp_is_infinite")
        has_thresholds = not is_weighted or self.table.find_weight_column() is not None
        if has_thresholds and counts["cp_calibrated"].all():
            return from_threshold
        # A finite threshold gives some full sets too, and dropping only those would bias the rest.
        is_mostly_full = (2 * pl.col("cp_full") - pl.col("n_rows")).sum().over(stratum_keys) > 0
        is_known = pl.col("cp_calibrated") & has_thresholds
        return pl.when(is_known).then(from_threshold).otherwise(certain * is_mostly_full)

    @override
    def build_report_columns(self, row_count: pl.Expr) -> dict[str, pl.Expr]:
        full_count = pl.lit(None, pl.Int64) if self.classes is None else pl.col("cp_full")
        return {
            "mean_size": pl.col("cp_labels") / row_count,
            "share_empty": pl.col("cp_empty") / row_count,
            "share_single": pl.col("cp_single") / row_count,
            "share_full": full_count / row_count,
        }

    @override
    def find_mismatch(self, counts: pl.DataFrame, sample: pl.DataFrame) -> InputError | None:
        for sets in self.sets:
            validate_distinct_members(sample, sets)
        if self.classes is None:
            return None
        if len(unknown := counts["cp_unknown_label"].drop_nulls().unique()):
            labels = convert_values(unknown, self._label_type)
            validate_label_spelling(labels, self.classes, self.table.label)
        if (label := counts["cp_predicted_unknown"].max()) is not None:
            return InputError(
                "unknown_label_in_own_set",
                t"A set holds the true label {label!r}, which is not among the calibration's "
                t"classes {self.classes:list}. It comes from another model: calibrate again, and "
                t"predict the sets again.",
            )
        mismatches = (
            compare_sets(sample, sets, self.table, level)
            for sets, level in zip(self.sets, self.table.levels, strict=True)
        )
        return next(filter(None, mismatches), None)
