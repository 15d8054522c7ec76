"""Report rows for what was calibrated but is not in the data, so that it cannot go unseen."""

import polars as pl

from cp_frames._calibration.history import SegmentMatcher
from cp_frames._calibration.table import Level, format_grouping
from cp_frames._core.columns import select_column
from cp_frames._core.limits import validate_table_size
from cp_frames._core.matching import convert_values
from cp_frames._gate.aggregation import AggregationSpec
from cp_frames._gate.coverage import get_key_schema


def add_absent_groups(spec: AggregationSpec, sums: pl.DataFrame) -> pl.DataFrame:
    """Add rows of zeros to the result of `sum_counts`, and at least one for each alpha."""
    alphas = pl.DataFrame({"alpha": spec.alphas})
    expected = pl.DataFrame()
    if spec.matcher is not None:
        expected = _list_expected_groups(spec, spec.matcher, spec.levels[0])
    if spec.matcher is not None and spec.has_groupings:
        levels = [spec.levels[0], *spec.levels[0].others]
        groupings = (
            _list_expected_groups(spec, matcher, level).with_columns(
                grouping=pl.lit(format_grouping(level.settings.group_by))
            )
            for matcher, level in zip(spec.matcher.groupings, levels, strict=True)
        )
        expected = pl.concat(groupings, how="diagonal")
    expected = expected.join(alphas, how="cross") if expected.width else alphas
    on = [select_column(name) for name in expected.columns]
    absent = expected.join(sums, on=on, how="anti", nulls_equal=True)
    if not absent.height:
        return sums
    keys = get_key_schema(spec)
    counts = [name for name, dtype in sums.schema.items() if dtype == pl.Int64 and name not in keys]
    zeros = absent.with_columns(pl.lit(0, pl.Int64).alias(name) for name in counts)
    return pl.concat([sums, zeros], how="diagonal")


def _list_expected_groups(
    spec: AggregationSpec, matcher: SegmentMatcher, level: Level
) -> pl.DataFrame:
    """The calibrated groups and classes, as far as the report is split by them."""
    groups = pl.DataFrame([keys for keys in matcher.get_segment_keys() if keys.name in spec.by])
    if not spec.per_class or spec.outcomes.classes is None:
        return groups.unique() if groups.width else groups
    classes = convert_values(spec.outcomes.classes, spec.schema[spec.label]).to_frame("for_class")
    has_class_strata = spec.outcomes.strategy.has_class_strata
    if not groups.width:
        has_rows = level.get_matrix("n_cal").any(axis=0)
        return (classes.filter(pl.Series(has_rows)) if has_class_strata else classes).drop_nulls()
    groups = groups if has_class_strata else groups.unique()
    validate_table_size(groups.height, classes.height, len(spec.alphas))
    strata = groups.join(classes, how="cross", maintain_order="left_right")
    if has_class_strata:
        strata = strata.filter(level.strata["n_cal"] > 0)
    return strata.drop_nulls("for_class").unique()
