"""From the long form that warehouses produce, a row for each id and class, to one for each id."""

import polars as pl

from cp_frames._core.columns import (
    Schema,
    parse_names,
    resolve_column,
    resolve_columns,
    select_column,
)
from cp_frames._core.formatting import format_group
from cp_frames._core.frames import Frame, accept_foreign_frames, defer_if_lazy, get_schema
from cp_frames._core.limits import MAX_COLUMN_CLASSES, validate_limit
from cp_frames._core.matching import build_text_expression, cast_to_text
from cp_frames._core.options import Names
from cp_frames._core.probabilities.classes import Classes, cast_classes, get_class_order
from cp_frames.errors import InputError


@accept_foreign_frames
def from_long(
    frame: Frame,
    id: Names = "id",
    class_: str = "class",
    probability: str = "probability",
    *,
    classes: Classes | None = None,
) -> Frame:
    """One row for each id, in order of appearance, with `probability` as a Struct by class.

    Args:
        frame: A row for each id and class. Other columns are kept, and must be constant within
            an id.
        id: The columns that identify a row of the result.
        class_: The column of classes.
        probability: The column of probabilities.
        classes: All classes. Without it, a LazyFrame is read once to find them.

    Returns:
        The rows, eager or lazy like `frame`; pass the Struct column as `probs`. A null
        probability stays null, and null is an id like any other.

    Raises:
        InputError: An id lacks a class, repeats one, or has a null or unknown one; or another
            column varies within an id.

    >>> long = pl.DataFrame({"id": [7, 7], "class": ["cat", "dog"], "probability": [0.4, 0.6]})
    >>> from_long(long).row(0)
    (7, {'cat': 0.4, 'dog': 0.6})
    """
    schema = get_schema(frame)
    ids: list[str] = resolve_columns(parse_names(id, "id"), schema, "id")
    class_, probability = (
        resolve_column(class_, schema, "class"),
        resolve_column(probability, schema, "probability"),
    )
    parse_names([*ids, class_, probability], "id, class_ and probability")
    if classes is None:
        classes = (
            frame.lazy().select(select_column(class_).drop_nulls().unique()).collect().to_series()
        )
    typed_classes = cast_classes(classes, schema[class_])
    validate_limit(
        len(typed_classes), MAX_COLUMN_CLASSES, "classes", "Aggregate them into one list column."
    )
    fields = cast_to_text(typed_classes.gather(get_class_order(typed_classes)))
    kept_schema = {
        name: dtype for name, dtype in schema.items() if name not in (class_, probability)
    }
    struct_type = pl.Struct(dict.fromkeys(fields, schema[probability]))

    def pivot_rows() -> pl.DataFrame:
        class_index = build_text_expression(select_column(class_), schema[class_]).cast(
            pl.Enum(fields), strict=False
        )
        ordered = (
            frame.lazy()
            .with_row_index("_cp_row")
            .with_columns(
                _cp_row=pl.col("_cp_row").min().over(map(select_column, ids)),
                _cp_class_index=class_index.to_physical(),
            )
            .sort("_cp_row", "_cp_class_index")
            .collect()
        )
        _validate_id_classes(ordered, ids, class_, fields)
        _validate_constant_columns(ordered, ids, kept_schema, len(fields))
        rows = ordered[probability].reshape((-1, len(fields))).arr.to_struct(fields.to_list())
        return ordered[:: len(fields)].select(
            *map(select_column, kept_schema), rows.alias(probability)
        )

    return defer_if_lazy(frame, pivot_rows, kept_schema | {probability: struct_type})


def _validate_id_classes(
    ordered: pl.DataFrame, ids: list[str], class_: str, fields: pl.Series
) -> None:
    class_index = pl.col("_cp_class_index")
    is_complete = (pl.len() == len(fields)) & (class_index.drop_nulls().n_unique() == len(fields))
    incomplete = ordered.filter(~is_complete.over("_cp_row"))
    if not incomplete.height:
        return
    rows = incomplete.filter(pl.col("_cp_row") == pl.col("_cp_row").first())
    if (unknown := rows.filter(class_index.is_null())).height:
        class_name = unknown[class_][0]
        condition = t"has the unknown class {class_name!r}"
    elif (repeats := rows.filter(class_index.is_duplicated())).height:
        class_name = repeats[class_][0]
        condition = t"has class {class_name!r} more than once"
    else:
        missing_indices = set(range(len(fields))) - set(rows["_cp_class_index"])
        class_name = fields[min(missing_indices)]
        condition = t"lacks class {class_name!r}"
    row_id = format_group(ids, [rows[name][0] for name in ids])
    raise InputError(
        "invalid_long_form_classes",
        t"{row_id} {condition} in column {class_!r}. Give each id one row for "
        t"each class, with 0 for an omitted probability.",
    )


def _validate_constant_columns(
    ordered: pl.DataFrame, ids: list[str], kept_schema: Schema, class_count: int
) -> None:
    within_id = pl.int_range(pl.len()) % class_count > 0
    for name in kept_schema:
        changes = ordered.filter(
            within_id & select_column(name).ne_missing(select_column(name).shift())
        )
        if changes.height:
            row_id = format_group(ids, [changes[key][0] for key in ids])
            raise InputError(
                "column_varies_within_id",
                t"Column {name!r} varies within {row_id}. Drop it, or add it to {'id':option}.",
            )
