"""The columns that the gate may read, for a source in which each costs a conversion or a query."""

from collections.abc import Iterable, Mapping
from typing import Any

import polars as pl

from cp_frames._calibration.table import Calibration
from cp_frames._core.columns import parse_names

# Each of these columns may have a suffix, for an alpha or a class.
_PREDICTION_DEFAULTS = {
    "sets": "prediction_set",
    "lower": "interval_lower",
    "upper": "interval_upper",
    "decision": "decision",
}


class RequiredColumns:
    """Names match in any letter case."""

    def __init__(self, calibration: pl.DataFrame | None, options: Mapping[str, Any]) -> None:
        names = [options.get("unit"), *parse_names(options.get("by"), "by")]
        times, lists = [options.get("time")], [options.get("label")]
        if calibration is not None:
            settings = Calibration(calibration).settings
            names += [settings.unit, settings.weight, *settings.group_by, *settings.inputs.values()]
            names += [name for grouping in settings.grouping_sets or [] for name in grouping]
            times.append(settings.time)
            lists += [settings.label, *settings.layout.columns]
        self._times, self._lists = _fold_case(times), _fold_case(lists)
        self._names = _fold_case(names) | self._times | self._lists
        self._prefixes = {
            option: str(options.get(option) or default).lower()
            for option, default in _PREDICTION_DEFAULTS.items()
        }

    def __contains__(self, name: str) -> bool:
        return name.lower() in self._names or name.lower().startswith((*self._prefixes.values(),))

    def is_time(self, name: str) -> bool:
        return name.lower() in self._times

    def is_set(self, name: str) -> bool:
        return name.lower().startswith(self._prefixes["sets"]) and name.lower() not in self._names

    def may_be_list(self, name: str) -> bool:
        prefixes = (self._prefixes["sets"], self._prefixes["decision"])
        return name.lower() in self._lists or name.lower().startswith(prefixes)


def _fold_case(names: Iterable[object]) -> set[str]:
    return {str(name).lower() for name in names if name is not None}
