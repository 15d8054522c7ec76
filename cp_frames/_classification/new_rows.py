"""New rows, matched to the classes, groups and draws of a stored table."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from string.templatelib import Template
from typing import Literal

import numpy as np
import polars as pl
from numpy.typing import NDArray

from cp_frames._calibration.history import SegmentMatcher
from cp_frames._calibration.settings import Settings
from cp_frames._classification.options import raise_unused_option_error
from cp_frames._classification.scores import get_score
from cp_frames._classification.scores.all_labels import Block
from cp_frames._classification.scores.base import Values
from cp_frames._core.auxiliary_columns import find_auxiliary_columns
from cp_frames._core.columns import Schema, alias_batch_inputs, select_column, validate_output_names
from cp_frames._core.draws import Stream, draw_uniform
from cp_frames._core.options import validate_choice
from cp_frames._core.probabilities import bind_layout
from cp_frames._core.probabilities.layouts import Layout
from cp_frames.errors import InputError, Option, emit_warning

LastLabel = bool | Literal["randomized"]

RANDOMIZED_LAST_LABEL = Option("include_last_label", "randomized")

_ID = pl.col("_cp_id")


def get_last_label_draw(settings: Settings, include_last_label: LastLabel) -> float | None:
    """The u that a last-label rule gives every row, or None where each row draws its own."""
    validate_choice("include_last_label", include_last_label, [True, False, "randomized"])
    if include_last_label is not True and not get_score(settings.method).randomized:
        raise_unused_option_error("include_last_label", settings.method)
    return None if include_last_label == "randomized" else float(not include_last_label)


def warn_of_last_label(include_last_label: LastLabel) -> None:
    if include_last_label is False:
        emit_warning(
            "no_coverage_guarantee",
            t"{Option('include_last_label', False)} gives sets with no coverage guarantee. "
            t"Use 'randomized' for small sets that keep it.",
        )


@dataclass(frozen=True)
class RowBlock:
    """A block of new rows. `group` holds the lookup indices of `SegmentMatcher`."""

    row_slice: slice
    block: Block
    group: NDArray[np.intp] | None
    auxiliary: Mapping[str, Values]


class NewRows:
    """Runs a NumPy kernel over validated batches, as one elementwise expression."""

    def __init__(
        self,
        schema: Schema,
        settings: Settings,
        layout: Layout,
        matcher: SegmentMatcher,
        unseen: str,
    ) -> None:
        self._schema, self._settings, self._unseen = schema, settings, unseen
        self._probabilities = bind_layout(layout, schema)
        self.precision = self._probabilities.precision
        self._matcher = matcher
        self._input_names = [*layout.columns, *self._matcher.columns, settings.label]
        self._auxiliary: dict[str, tuple[pl.Expr, Callable[[pl.Series], None]]] = {}
        self._reduced_id: dict[str, pl.Expr] = {}

    def use_draws(
        self, streams: Mapping[str, Stream], u: str | None, id: str | None, purpose: Template
    ) -> None:
        """Give the kernel a draw under each of these names, from the column `u` or `id`."""
        if not streams and (u is not None or id is not None):
            option = "u" if u is not None else "id"
            raise InputError(
                "unused_draw_option",
                t"{option:option} has no effect without {purpose}. Omit the former, or add the "
                t"latter.",
            )
        if streams and (u is None) == (id is None):
            raise InputError(
                "one_draw_source_required",
                t"{purpose} needs exactly one of {'u':option} (a column of uniform draws) and "
                t"{'id':option} (integers or text), so that a row draws the same number in any "
                t"batch.",
            )
        for column in find_auxiliary_columns(self._schema, u=u, id=id).values():
            self._input_names.append(column.name)
            if is_id := column.role == "id":
                # In a separate column, since each draw would compute it three times.
                self._reduced_id["_cp_id"] = column.values
            for name, stream in streams.items():
                values = draw_uniform(_ID, self._settings.seed, stream) if is_id else column.values
                self._auxiliary[name] = (values, column.validate_batch)

    def use_weight(self, name: str) -> None:
        column = find_auxiliary_columns(self._schema, weight=name)["weight"]
        self._input_names.append(column.name)
        self._auxiliary["weight"] = (column.values, column.validate_batch)

    def add_columns(
        self,
        frame: pl.LazyFrame,
        kernel: Callable[[int, Iterator[RowBlock]], Sequence[pl.Series]],
        outputs: Schema,
    ) -> pl.LazyFrame:
        """Add `outputs`, which `kernel` computes from a batch's row count and blocks."""
        validate_output_names(outputs, self._input_names)
        inputs, working_names = self._select_inputs(), [*self._matcher.all_added, *self._reduced_id]
        is_single_output = len(outputs) == 1

        def process_batch(batch: Sequence[pl.Series]) -> pl.Series:
            columns = kernel(
                len(batch[0]), self._iterate_blocks(dict(zip(inputs, batch, strict=True)))
            )
            if is_single_output:
                return columns[0]
            return pl.DataFrame(dict(zip(outputs, columns, strict=True))).to_struct()

        dtype = next(iter(outputs.values())) if is_single_output else pl.Struct(outputs)
        result = pl.map_batches(
            alias_batch_inputs(inputs.values()), process_batch, dtype, is_elementwise=True
        )
        plan = self._attach_working_columns(frame)
        if is_single_output:
            return plan.with_columns(result.alias(next(iter(outputs)))).drop(working_names)
        # The expression `struct.unnest` takes quadratic time in the number of fields.
        replaced = [name for name in outputs if name in self._schema]
        plan = plan.with_columns(_cp_result=result).drop(
            *working_names, pl.selectors.by_name(replaced)
        )
        plan = plan.unnest("_cp_result")
        return plan.select(map(select_column, {**self._schema, **outputs})) if replaced else plan

    def iterate_frame_blocks(self, frame: pl.DataFrame) -> Iterator[RowBlock]:
        batch = self._attach_working_columns(frame.lazy()).select(**self._select_inputs()).collect()
        return self._iterate_blocks(batch.to_dict())

    def _attach_working_columns(self, frame: pl.LazyFrame) -> pl.LazyFrame:
        plan = self._matcher.attach_all(frame)
        return plan.with_columns(**self._reduced_id) if self._reduced_id else plan

    def _select_inputs(self) -> dict[str, pl.Expr]:
        inputs = {"cp_probs": self._probabilities.select_batch_input()}
        inputs |= {name: values for name, (values, _) in self._auxiliary.items()}
        return inputs | {name: pl.col(name) for name in self._matcher.all_added}

    def _iterate_blocks(self, batch: Mapping[str, pl.Series]) -> Iterator[RowBlock]:
        for name, (_, validate) in self._auxiliary.items():
            validate(batch[name])
        auxiliary = {name: batch[name].to_numpy()[:, None] for name in self._auxiliary}
        group = self._matcher.find_lookup_indices(batch, self._unseen)
        for span, p in self._probabilities.iterate_blocks(batch["cp_probs"]):
            yield RowBlock(
                span,
                Block(p, break_ties=self._settings.ties == "break"),
                None if group is None else group[span],
                {name: values[span] for name, values in auxiliary.items()},
            )
