"""Labelled rows before scoring: column resolution, validation, draws and score features."""

from collections.abc import Collection, Sequence
from types import SimpleNamespace

import numpy as np
import polars as pl

from cp_frames._calibration.thresholds import STORAGE_INDEX
from cp_frames._classification.options import ClassificationOptions
from cp_frames._classification.scores.base import Parameters
from cp_frames._classification.scores.true_label import StoredFeatures, TrueLabel
from cp_frames._core.auxiliary_columns import find_auxiliary_columns
from cp_frames._core.columns import (
    Schema,
    Source,
    alias_batch_inputs,
    resolve_column,
    resolve_columns,
    select_column,
)
from cp_frames._core.draws import Stream, draw_uniform, reduce_position
from cp_frames._core.probabilities import bind_layout
from cp_frames._core.probabilities.classes import validate_labels
from cp_frames._core.probabilities.layouts import Probs, find_layout
from cp_frames.errors import InputError, Option

DRAW, SPLIT = pl.col("_cp_u"), pl.col("_cp_split")

_ID = pl.col("_cp_id")


class LabelledRows:
    """Calibration options, resolved against the schema of a table."""

    def __init__(
        self,
        schema: Schema,
        label: str,
        probs: Probs,
        options: ClassificationOptions,
        source: Source = select_column,
    ) -> None:
        self.options = options
        self.label = resolve_column(label, schema, "label")
        if self.label in resolve_columns(options.by, schema, "group"):
            raise InputError(
                "label_in_groups",
                t"{'by':option} names the label column {self.label!r}, so each row's true label "
                t"would select its threshold. Use {Option('per_class', True)}.",
            )
        labels = source(self.label)
        self._labels = labels.fill_nan(None) if schema[self.label].is_float() else labels
        self.layout = find_layout(
            schema, probs, options.classes, options.prefix, schema[self.label]
        ).attach_transform(options.transform)
        self.probabilities = bind_layout(self.layout, schema, source)
        self.auxiliary = find_auxiliary_columns(
            schema, source, u=options.u, id=options.id, weight=options.weight, unit=options.unit
        )

    def attach_draws(self, frame: pl.LazyFrame) -> pl.LazyFrame:
        """Add `_cp_storage_index`, and `_cp_u` and `_cp_split` where the options need them."""
        options = self.options
        columns = {"_cp_storage_index": self.probabilities.find_storage_index(self._labels)}
        if "u" in self.auxiliary:
            columns["_cp_u"] = self.auxiliary["u"].values
        hashes_u = options.score.randomized and not options.u
        if "id" in self.auxiliary:
            frame = frame.with_columns(_cp_id=self.auxiliary["id"].values)
        elif hashes_u or options.sets_rows_aside:
            # A rolling calibration numbers the rows before it drops the unlabelled ones.
            frame = frame if "_cp_id" in frame.collect_schema() else frame.with_row_index("_cp_id")
            frame = frame.with_columns(reduce_position(_ID))
        if options.sets_rows_aside:
            # In a separate step, so that a filter on it can precede the other columns.
            frame = frame.with_columns(_cp_split=draw_uniform(_ID, options.seed, Stream.SPLIT))
        if hashes_u:
            columns["_cp_u"] = draw_uniform(_ID, options.seed, Stream.CALIBRATION)
        return frame.with_columns(**columns)

    def attach_features(self, drawn: pl.LazyFrame) -> pl.LazyFrame:
        """Add the columns of `StoredFeatures` that the score reads, `p` and `max_probability`."""
        names = dict.fromkeys([*self.options.score.features, "p", "max_probability"])
        features = self._select_features(STORAGE_INDEX, names)
        return drawn.with_columns(_cp_features=features).unnest("_cp_features")

    def _select_features(self, storage_index: pl.Expr, names: Collection[str]) -> pl.Expr:
        """A Struct of features. One pass over each block validates it and reads them."""
        probabilities, class_indices = self.probabilities, None
        if self.options.ties == "break":
            is_reordered = probabilities.stored_classes is not self.layout.classes
            positions = self.layout.positions if is_reordered else None
            class_indices = np.argsort(positions or range(probabilities.class_count))

        def read_batch(batch: Sequence[pl.Series]) -> pl.Series:
            inputs, indices = batch
            # Later steps reject or mask the rows that have no index.
            storage_indices = (indices.fill_null(0) if indices.has_nulls() else indices).to_numpy()
            columns = {name: np.empty(len(inputs)) for name in names}
            for rows, block in probabilities.iterate_blocks(inputs, in_class_order=False):
                label = TrueLabel(block, storage_indices[rows], class_indices)
                for name, values in columns.items():
                    values[rows] = getattr(label, name)
            return pl.DataFrame(
                [pl.Series(f"_cp_{name}", values) for name, values in columns.items()]
            ).to_struct()

        return pl.map_batches(
            alias_batch_inputs([probabilities.select_batch_input(), storage_index.cast(pl.Int64)]),
            read_batch,
            pl.Struct({f"_cp_{name}": pl.Float64 for name in names}),
            is_elementwise=True,
        )

    def build_score(self, parameters: Parameters) -> pl.Expr:
        """The true label's score, from the columns that `attach_features` added."""
        score: pl.Expr = self.options.score.formula(StoredFeatures(), DRAW, parameters)
        return score

    def build_inline_score(self) -> pl.Expr:
        """The validated score as one expression, for options with given parameters and draws."""
        options, storage_index = self.options, self.probabilities.find_storage_index(self._labels)
        u = self.auxiliary["u"].values if "u" in self.auxiliary else None
        if "id" in self.auxiliary:
            u = draw_uniform(self.auxiliary["id"].values, options.seed, Stream.CALIBRATION)
        label = SimpleNamespace(
            **{name: pl.field(f"_cp_{name}") for name in options.score.features}
        )
        formula = options.score.formula(label, u, Parameters(options.penalty, options.k_reg))
        features = self._select_features(storage_index, options.score.features)
        score = features.struct.with_fields(formula.alias("_cp_score")).struct.field("_cp_score")
        return self.attach_validation(
            pl.when(storage_index.is_not_null()).then(score), allow_null_labels=True
        )

    def flag_invalid_rows(self) -> pl.Expr:
        """True in the rows with an invalid label or auxiliary value."""
        flags = [STORAGE_INDEX.is_null()]
        flags += [column.flag_invalid(column.unreduced) for column in self.auxiliary.values()]
        return pl.any_horizontal(flags).fill_null(True)

    def attach_validation(self, value: pl.Expr, *, allow_null_labels: bool) -> pl.Expr:
        """The Float64 `value`, evaluated with validation of the labels and auxiliary columns."""

        def validate_batch(batch: Sequence[pl.Series]) -> pl.Series:
            values, labels, *auxiliary_batches = batch
            validate_labels(labels, self.layout.classes, self.label, allow_null=allow_null_labels)
            for column, auxiliary_batch in zip(
                self.auxiliary.values(), auxiliary_batches, strict=True
            ):
                column.validate_batch(auxiliary_batch)
            return values

        inputs = [value, self._labels]
        inputs += [column.unreduced for column in self.auxiliary.values()]
        return pl.map_batches(
            alias_batch_inputs(inputs), validate_batch, pl.Float64, is_elementwise=True
        )

    def validate_values(self, frame: pl.LazyFrame) -> None:
        """Read the rows and raise for an invalid value."""
        storage_index = self.probabilities.find_storage_index(self._labels)
        p = self._select_features(storage_index, ["p"]).struct.field("_cp_p")
        frame.select(self.attach_validation(p, allow_null_labels=False).sum()).collect()
