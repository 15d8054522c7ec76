"""Opening a stored table of any format, without trusting it."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NoReturn

import polars as pl

from cp_frames._calibration.formats import format_1, format_2
from cp_frames._calibration.settings import Settings
from cp_frames._core.frames import AnyFrame, get_column_names
from cp_frames._core.probabilities.classes import get_class_order
from cp_frames._core.probabilities.layouts import TRANSFORMS
from cp_frames._core.probabilities.precision import PRECISIONS
from cp_frames.errors import InputError

_READERS = {1: format_1, 2: format_2}
_FIELD_NAMES = {
    version: module.get_field_types(pl.String()).keys() for version, module in _READERS.items()
}
# The stored fields that are estimated for each alpha, and so may differ within one table.
_ESTIMATED_FIELDS = dict.fromkeys(("penalty", "k_reg", "design_effect"))
# Those that may also differ between the calibrations of a history.
_DATED_FIELDS = _ESTIMATED_FIELDS | dict.fromkeys(
    (
        *("table_rows", "delta", "weight_max", "precision", "fingerprints", "input_positions"),
        *("every", "window", "learning_rate", "label_time"),
    )
)


@dataclass(frozen=True)
class StoredTable:
    """A table's `rows`, with the `settings` and expected `row_counts` from its settings rows."""

    rows: pl.DataFrame
    version: int
    settings: list[Settings]
    row_counts: list[int]


@dataclass(frozen=True)
class TableReader:
    """Reads the tables of one `kind`, which the function `producer` returns."""

    kind: str
    producer: str
    columns: Sequence[str]

    def raise_corrupt_error(self, cause: str) -> NoReturn:
        raise InputError(
            "corrupt_table",
            t"The {self.kind} is corrupt: {cause}. Load the whole table as it was saved (Parquet "
            t"and DuckDB keep it exactly), or create it again.",
        )

    def collect_rows(self, table: AnyFrame) -> tuple[pl.DataFrame, int]:
        """The rows and their format. A table of another kind is refused before it is collected."""
        names, version = get_column_names(table), None
        missing = [
            name for name in (*self.columns, "cp_format", "cp_settings") if name not in names
        ]
        if "cp_format" in names:
            table = table.collect() if isinstance(table, pl.LazyFrame) else table
            version = table["cp_format"].cast(pl.Int64, strict=False).max()
            if isinstance(version, int) and version > format_2.VERSION:
                raise InputError(
                    "newer_format",
                    t"The {self.kind} has format {version}, and this release reads formats up to "
                    t"{format_2.VERSION:d}. Upgrade cp_frames.",
                )
        if missing or isinstance(table, pl.LazyFrame):
            raise InputError(
                "wrong_table_kind",
                t"This table is no {self.kind}: it lacks the columns {missing:list}. Pass the "
                t"result of {self.producer:call}, with all its columns.",
            )
        return table, 1 if version == 1 else format_2.VERSION

    def read_table(self, table: AnyFrame) -> StoredTable:
        rows, version = self.collect_rows(table)
        if not rows.height:
            raise InputError(
                "empty_stored_table",
                t"The {self.kind} is empty. Create it again from labelled rows.",
            )
        column = rows["cp_settings"]
        stored = (
            column.gather(column.is_not_null().arg_true()) if column.has_nulls() else column
        ).to_list()
        self._validate_fields(stored, version)
        layout = format_1.read_layout(stored[0], rows["for_class"].dtype)
        if get_class_order(layout.classes) != list(range(len(layout.classes))):
            self.raise_corrupt_error("its classes are out of order")
        settings = [_READERS[version].read_settings(fields, layout) for fields in stored]
        return StoredTable(rows, version, settings, [fields["table_rows"] for fields in stored])

    def _validate_fields(self, stored: Sequence[Any], version: int) -> None:
        if not stored:
            self.raise_corrupt_error("it is truncated, and has lost the row with its settings")
        names = _FIELD_NAMES[version]
        if not all(isinstance(fields, dict) and fields.keys() >= names for fields in stored):
            self.raise_corrupt_error("column 'cp_settings' has lost its fields")
        if "precision" in names and stored[0]["precision"] not in PRECISIONS:
            self.raise_corrupt_error(f"its precision is {stored[0]['precision']!r}")
        if stored[0].get("transform") not in (None, *TRANSFORMS):
            self.raise_corrupt_error(f"its transform is {stored[0]['transform']!r}")
        is_history = stored[0].get("time") is not None
        variable = _DATED_FIELDS if is_history else _ESTIMATED_FIELDS
        expected = stored[0] | variable
        for fields in stored[1:]:
            if (actual := fields | variable) == expected:
                continue
            if not is_history:
                self.raise_corrupt_error("its rows come from different models or options")
            setting = next(name for name in actual if actual[name] != expected[name])
            first, second = expected[setting], actual[setting]
            raise InputError(
                "mixed_history",
                t"The history's calibrations differ in {setting}: {first!r} and {second!r}. "
                t"Stack only calibrations with the same method, groups, classes and columns.",
            )


CALIBRATION_READER = TableReader("calibration", "calibrate", format_1.CALIBRATION_COLUMNS)
