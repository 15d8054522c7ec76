"""From the threshold of each stratum to the calibration table."""

from collections.abc import Sequence

import numpy as np
import polars as pl

from cp_frames._calibration.dating import Dating
from cp_frames._calibration.formats import format_2
from cp_frames._calibration.formats.format_1 import CALIBRATION_COLUMNS
from cp_frames._calibration.settings import CalibrationOptions, Settings
from cp_frames._calibration.split import StoredColumns, Strategy
from cp_frames._calibration.thresholds import IS_POOLED, STORAGE_INDEX
from cp_frames._core.columns import Schema, get_key_names, resolve_group_columns
from cp_frames._core.formatting import format_group
from cp_frames._core.frames import collect_in_memory
from cp_frames._core.limits import validate_group_count, validate_table_size
from cp_frames._core.probabilities.layouts import Layout
from cp_frames.errors import InputError, emit_warning

_MAX_LISTED_STRATA = 8
_SINGLE_GROUP = pl.LazyFrame({"cp_all": [0]})


def validate_row_count(row_count: int) -> None:
    if not row_count:
        raise InputError(
            "empty_calibration_data",
            t"The calibration data is empty. Pass labelled rows that the model was not trained on.",
        )


class Assembler:
    """Builds a table of `schema` from the result of `compute_strata` over the group `keys`."""

    def __init__(
        self,
        options: CalibrationOptions,
        strategy: Strategy,
        layout: Layout,
        input_schema: Schema,
        dating: Dating | None,
    ) -> None:
        self._options, self._strategy, self._layout = options, strategy, layout
        self._valid_from = dating.valid_from if dating else None
        dates = {"valid_from": dating.dtype} if dating else {}
        self.by = resolve_group_columns(options.by, input_schema, [*CALIBRATION_COLUMNS, *dates])
        self.keys = get_key_names(len(self.by))
        self.schema = {
            **{name: input_schema[name] for name in self.by},
            **dates,
            "for_class": layout.classes.dtype,
            **format_2.STRATUM_TYPES,
            **format_2.get_format_types(layout.classes.dtype),
        }

    def assemble_table(
        self,
        strata: pl.DataFrame,
        drift: pl.DataFrame,
        settings: Sequence[Settings],
        input_row_count: int,
    ) -> pl.DataFrame:
        """`drift` has each group's `cp_drift`, and `settings` an item for each alpha."""
        if settings[0].weight_max == 0:
            raise InputError(
                "all_weights_zero",
                t"Weight column {self._options.weight!r} is 0 in every row. Correct it.",
            )
        strata = self._complete_strata(strata, input_row_count)
        if self.keys:
            strata = strata.join(drift, self.keys, "left", nulls_equal=True, maintain_order="left")
        else:
            strata = strata.with_columns(drift["cp_drift"].new_from_index(0, strata.height))
        if self._valid_from is not None:
            strata = strata.with_columns(self._valid_from.new_from_index(0, strata.height))
        size = strata.height // len(settings)
        table = pl.concat(
            self._assemble_level(strata.slice(level * size, size), alpha, settings[level])
            for level, alpha in enumerate(self._options.alphas)
        )
        self.warn_of_small_strata(table)
        return table

    def _complete_strata(self, strata: pl.DataFrame, input_row_count: int) -> pl.DataFrame:
        """Every level × group × class in that order, with `cp_pooled` and `for_class`."""
        has_classes = self._strategy.has_class_strata
        if not self.keys and not has_classes:
            return strata.sort("cp_level") if strata.height > 1 else strata
        plan = strata.lazy().with_columns([STORAGE_INDEX.cast(pl.Int64)] if has_classes else [])
        if not self.keys:
            return collect_in_memory(self._fill_grid(plan, _SINGLE_GROUP, []))
        grouped = plan.filter(IS_POOLED.is_null())
        groups = collect_in_memory(
            grouped.select(self.keys).unique().sort(self.keys, nulls_last=True)
        )
        validate_group_count(self.by, groups.height, input_row_count)
        class_count = len(self._layout.classes) if has_classes else 1
        validate_table_size(groups.height, class_count, len(self._options.alphas))
        grid = self._fill_grid(grouped, groups.lazy(), self.keys)
        if not self._strategy.has_pooled_thresholds:
            return collect_in_memory(grid)
        on = ["cp_level", "_cp_storage_index"] if has_classes else ["cp_level"]
        # A group may lack a class, so the class's stratum key comes from the pooled rows.
        shared = [key for key in self._strategy.stratum_keys if key not in on]
        pooled = self._fill_grid(plan.filter(IS_POOLED), _SINGLE_GROUP, [])
        pooled = pooled.select(*on, *shared, cp_pooled="threshold")
        return collect_in_memory(
            grid.drop(shared).join(pooled, on=on, how="left", maintain_order="left")
        )

    def _fill_grid(
        self, strata: pl.LazyFrame, groups: pl.LazyFrame, keys: list[str]
    ) -> pl.LazyFrame:
        """Order the strata, and add those of the classes that a group has no rows of."""
        layout = self._layout
        levels = pl.LazyFrame({"cp_level": np.arange(len(self._options.alphas))})
        grid = levels.join(groups, how="cross", maintain_order="left_right")
        on = ["cp_level", *keys]
        threshold = self._strategy.complete_thresholds(list(on))
        if self._strategy.has_class_strata:
            indices = layout.positions if layout.kind == "list" else range(len(layout.classes))
            classes = {"_cp_storage_index": np.array(indices), "for_class": layout.classes}
            grid = grid.join(pl.LazyFrame(classes), how="cross", maintain_order="left_right")
            on.append("_cp_storage_index")
        filled = grid.join(strata, on=on, how="left", nulls_equal=True, maintain_order="left")
        return filled.with_columns(threshold, pl.col("n_cal").fill_null(0))

    def _assemble_level(
        self, strata: pl.DataFrame, alpha: float, settings: Settings
    ) -> pl.DataFrame:
        columns: StoredColumns = {
            **{name: strata[name] for name in strata.columns if name in self.schema},
            **{name: strata[key] for name, key in zip(self.by, self.keys, strict=True)},
            "alpha": pl.lit(alpha, pl.Float64),
            **self._strategy.get_stored_columns(strata, alpha, self._options.delta),
            **format_2.write_format_columns(settings, strata.height),
        }
        if self._options.has_design_effect:
            columns["cp_design_effect"] = strata["cp_design_effect"].fill_null(1.0)
        return strata.select(
            (columns[name] if name in columns else pl.lit(None, dtype)).alias(name)
            for name, dtype in self.schema.items()
        )

    def warn_of_small_strata(self, table: pl.DataFrame) -> None:
        if table["cp_rows_needed"].null_count() == table.height:
            return
        strata = table.drop_nulls("cp_rows_needed")
        names = self.by + (["for_class"] if self._strategy.has_class_strata else [])
        details = "".join(
            f"\n  {format_group(names, [row[name] for name in names])}: {row['n_cal']} rows, and "
            f"alpha={row['alpha']} needs {row['cp_rows_needed']}"
            for row in strata.head(_MAX_LISTED_STRATA).iter_rows(named=True)
        )
        if strata.height > _MAX_LISTED_STRATA:
            details += (
                f"\n  and {strata.height - _MAX_LISTED_STRATA:,} more: see column cp_rows_needed"
            )
        effect = self._strategy.infinite_threshold_effect
        emit_warning(
            "too_few_calibration_rows",
            t"Too few calibration rows give a threshold of +inf, so {effect}:{details}\nAdd rows, "
            t"merge groups, or raise alpha. Rows set aside for tuning or clustering do not count.",
        )
