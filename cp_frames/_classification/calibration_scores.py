"""The table of calibration scores that p-values need. It has a row for each calibration row."""

from dataclasses import replace
from typing import Unpack

import numpy as np
import polars as pl
from numpy.typing import NDArray

from cp_frames._calibration.assembly import validate_row_count
from cp_frames._calibration.formats.format_2 import get_format_types, write_format_columns
from cp_frames._calibration.formats.reader import TableReader
from cp_frames._calibration.thresholds import STORAGE_INDEX
from cp_frames._classification.labelled_rows import LabelledRows
from cp_frames._classification.options import ScoreOptions, parse_options
from cp_frames._classification.scoring import score_rows
from cp_frames._classification.table_builder import create_settings, validate_statistics
from cp_frames._core.arrays import Floats, Integers
from cp_frames._core.columns import (
    get_key_names,
    resolve_columns,
    resolve_group_columns,
    select_column,
)
from cp_frames._core.frames import AnyFrame, Frame, accept_foreign_frames, get_schema, map_summary
from cp_frames._core.limits import validate_group_count, validate_table_size
from cp_frames._core.matching import GroupMatcher
from cp_frames._core.options import Names, validate_choice, validate_option_names
from cp_frames._core.probabilities.classes import find_class_index
from cp_frames._core.probabilities.layouts import Probs
from cp_frames._core.probabilities.observed_classes import resolve_classes
from cp_frames._core.sorted_runs import BucketedRuns
from cp_frames.errors import InputError, Option

_READER = TableReader(
    "table of calibration scores", "calibration_scores", ["for_class", "cp_score"]
)


@accept_foreign_frames
def calibration_scores(
    frame: Frame,
    label: str,
    probs: Probs,
    *,
    by: Names = None,
    per_class: bool = False,
    allow_worse_than_chance: bool = False,
    **arguments: Unpack[ScoreOptions],
) -> Frame:
    """The sorted scores that `calibrate` takes its thresholds from, for `p_values`.

    Args:
        frame: Labelled rows that the model was not trained on.
        label: As in `calibrate`, like `probs`, `by` and `allow_worse_than_chance`.
        per_class: Compare each label only with the scores of its class.
        **arguments: The options of `calibrate` that define the score. `alpha` is one value,
            and matters only where parameters are tuned.

    Returns:
        A row for each calibration row that tuning did not use; eager or lazy like `frame`.

    Raises:
        InputError: As in `calibrate`, where a null label or probability is an error; or the
            method is not calibrated.
    """
    validate_option_names(arguments, ScoreOptions.__annotations__)
    validate_choice("per_class", per_class, [True, False])
    options = parse_options(
        by=by, per_class=per_class, allow_worse_than_chance=allow_worse_than_chance, **arguments
    )
    if not options.score.calibrated or len(options.alphas) > 1:
        raise InputError(
            "unsupported_p_value_options",
            t"p-values need a calibrated method and at most one alpha to tune for; got "
            t"{Option('method', options.score.name)} and {Option('alpha', options.alphas)}.",
        )
    schema = get_schema(frame)
    options = replace(options, classes=resolve_classes(frame, label, probs, options.classes))
    rows = LabelledRows(schema, label, probs, options)
    groups = resolve_group_columns(options.by, schema, ["for_class"])
    keys: list[str] = get_key_names(len(groups))
    scored, input_statistics = score_rows(rows, frame, groups)
    class_type = rows.layout.classes.dtype
    columns = {name: schema[name] for name in groups}
    columns |= {"for_class": class_type, "cp_score": pl.Float64(), **get_format_types(class_type)}

    def build_table(summary: pl.DataFrame) -> pl.DataFrame:
        statistics, collected = summary.row(-1, named=True), summary.head(-1)
        validate_row_count(collected.height)
        if statistics["cp_may_be_invalid"]:
            rows.validate_values(frame.lazy())
        validate_statistics(rows, statistics)
        if keys:
            validate_group_count(groups, collected.select(keys).n_unique(), collected.height)
        labels = pl.lit(rows.probabilities.stored_classes).gather(STORAGE_INDEX)
        by_class: list[pl.Expr] = (
            [find_class_index(labels, rows.layout.classes)] if per_class else []
        )
        order = [*keys, *by_class, "cp_score_0"]
        kept = collected.select(*keys, *[STORAGE_INDEX] * per_class, "cp_score_0")
        kept = kept.drop_nulls("cp_score_0").sort(order, nulls_last=True)
        validate_row_count(kept.height)
        settings = create_settings(rows, groups, statistics, 0)
        return kept.select(
            *(pl.col(key).alias(name) for key, name in zip(keys, groups, strict=True)),
            for_class=labels if per_class else pl.lit(None, class_type),
            cp_score="cp_score_0",
            **write_format_columns(settings, kept.height),
        )

    summary = pl.concat([scored, input_statistics], how="diagonal")
    return map_summary(frame, summary, build_table, columns)


class StoredScores:
    """A validated table of calibration scores, ready for binary search."""

    def __init__(self, table: AnyFrame) -> None:
        stored = _READER.read_table(table)
        table, self.settings, expected_count = stored.rows, stored.settings[0], stored.row_counts[0]
        if len(stored.settings) > 1 or table.height != expected_count:
            _READER.raise_corrupt_error(f"it has {table.height:,} rows of {expected_count:,}")
        self.layout = self.settings.layout
        by = resolve_columns(self.settings.group_by, table.columns, "group")
        self.groups = (
            table.select(map(select_column, by)).unique(maintain_order=True)
            if by
            else pl.DataFrame()
        )
        self._strata_per_group = self.settings.strata_per_group
        stratum = (
            pl.col("_cp_group").cast(pl.Int64) * self._strata_per_group
            if by
            else pl.lit(0, pl.Int64)
        )
        if self._strata_per_group > 1:
            stratum += find_class_index(pl.col("for_class"), self.layout.classes).cast(pl.Int64)
        rows = (
            GroupMatcher(self.groups, table.schema)
            .attach(table.lazy())
            .with_columns(cp_stratum=stratum)
            .select("cp_stratum", pl.col("cp_score").cast(pl.Float64))
            .collect()
        )
        if any(values.has_nulls() for values in rows) or not rows["cp_score"].is_finite().all():
            _READER.raise_corrupt_error("a score is missing, or belongs to an unknown class")
        strata, scores = (values.to_numpy() for values in rows)
        steps = np.diff(strata)
        if not ((steps > 0) | ((steps == 0) & (scores[1:] >= scores[:-1]))).all():
            strata, scores = (values.to_numpy() for values in rows.sort(rows.columns))
        validate_table_size(self.groups.height, self._strata_per_group)
        # The strata of an unseen group come last, and are empty.
        run_count = (self.groups.height + 1) * self._strata_per_group
        self._runs = BucketedRuns(scores, strata, run_count)

    def count_scores_at_least(
        self, group: NDArray[np.intp] | None, scores: Floats
    ) -> tuple[Integers, Integers]:
        """The count of stratum scores ≥ each of `scores`, and the stratum size."""
        stratum = np.arange(self._strata_per_group) + (
            0 if group is None else group[:, None] * self._strata_per_group
        )
        start, end = self._runs.run_offsets[stratum], self._runs.run_offsets[stratum + 1]
        return end - self._runs.find_positions(stratum, scores), end - start
