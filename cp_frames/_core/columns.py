"""Resolving the user's column names."""

import difflib
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence

import polars as pl

from cp_frames.errors import InputError

Schema = Mapping[str, pl.DataType]
# Maps a name of the schema to its values: `select_column`, except in the Expr namespace.
Source = Callable[[str], pl.Expr]

# The results' own columns may start with cp_, and those that stand beside the user's with _cp_.
_RESERVED_PREFIXES = ("cp_", "_cp_")


def is_pattern(name: str) -> bool:
    """Whether `pl.col` may read this name as a pattern, as it does `*` and `^...$`."""
    return name == "*" or name.startswith("^")


def select_column(name: str) -> pl.Expr:
    """The column with exactly this name."""
    return pl.col(f"^{pl.escape_regex(name)}$" if is_pattern(name) else name)


def parse_names(names: str | Iterable[str] | None, argument: str) -> list[str]:
    if names is None:
        return []
    resolved = (
        list(names) if isinstance(names, Iterable) and not isinstance(names, str) else [names]
    )
    if not all(isinstance(name, str) for name in resolved):
        raise InputError(
            "not_column_names",
            t"{argument:option} takes column names, not {names!r}. Add a computed column with "
            t"with_columns first.",
        )
    if len(set(resolved)) < len(resolved):
        raise InputError(
            "repeated_column",
            t"{argument:option} names a column twice: {resolved:list}. Name each once.",
        )
    return resolved


def find_column(name: str, available: Collection[str]) -> str | None:
    """The column of this name, else the only one that differs from it in letter case."""
    if name in available:
        return name
    matches = [other for other in available if other.lower() == name.lower()]
    return matches[0] if len(matches) == 1 else None


def resolve_columns(names: Sequence[str], available: Collection[str], role: str) -> list[str]:
    """Each name in the table's letter case, or one error that lists every missing column."""
    resolved = [find_column(name, available) for name in names]
    missing = [name for name, match in zip(names, resolved, strict=True) if match is None]
    if missing:
        similar = difflib.get_close_matches(missing[0], list(available), n=1)
        hint = f"Did you mean {similar[0]!r}?" if similar else "Check the name, or add the column."
        raise InputError(
            "missing_column",
            t"The table has no {role} column {missing:list}. Its columns are {available:list}. "
            t"{hint}",
        )
    return [match for match in resolved if match is not None]


def resolve_column(name: str, available: Collection[str], role: str) -> str:
    if not isinstance(name, str):
        raise InputError(
            "not_column_name", t"The {role} column is given by its name, not as {name!r}."
        )
    return resolve_columns([name], available, role)[0]


def resolve_group_columns(
    names: Sequence[str], schema: Schema, reserved: Collection[str]
) -> list[str]:
    """Like `resolve_columns`, for columns that stand beside the result's `reserved` ones."""
    resolved = resolve_columns(names, schema, "group")
    for name in resolved:
        if name.lower() in reserved or name.lower().startswith(_RESERVED_PREFIXES):
            raise InputError(
                "reserved_column_name",
                t"Group column {name!r} has a name that the result uses itself. Rename it.",
            )
        if schema[name].is_nested() or schema[name] == pl.Object:
            dtype = schema[name]
            raise InputError(
                "nested_group_column",
                t"Group column {name!r} has type {dtype}. Group by plain columns.",
            )
    return parse_names(resolved, "by")


def get_key_names(count: int) -> list[str]:
    """The working names of `count` group columns."""
    return [f"_cp_key_{index}" for index in range(count)]


def alias_batch_inputs(inputs: Iterable[pl.Expr]) -> list[pl.Expr]:
    """Inputs for a batch function, where Polars would read some column names as patterns."""
    return [values.alias(f"cp_input_{index}") for index, values in enumerate(inputs)]


def validate_output_names(outputs: Iterable[str], inputs: Iterable[str]) -> None:
    """Raise where a new column would replace one that it is computed from."""
    if overwritten := sorted(set(outputs) & set(inputs)):
        raise InputError(
            "input_overwritten",
            t"The result would overwrite the input column {overwritten:list}. Choose another "
            t"{'name':option}, or rename that column.",
        )
