"""What the tasks share in `recommend`: the needs, the result and the required row counts."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Literal, Protocol

import polars as pl

from cp_frames._calibration.table import Calibration
from cp_frames._core.formatting import format_group
from cp_frames._core.options import validate_choice
from cp_frames._core.order_statistics import calibration_size
from cp_frames.errors import InputError, Option

Need = Literal["smallest", "fixed_size", "adaptive", "per_group", "per_class"]
Needs = Need | Sequence[Need] | None

# What a threshold of +inf gives, as a plural noun and its predicate.
type InfiniteEffect = tuple[str, str]

_SIZE_NEEDS = ("smallest", "fixed_size", "adaptive")


class _Configuration(Protocol):
    @property
    def method(self) -> str: ...

    @property
    def guarantee(self) -> str: ...


@dataclass(frozen=True)
class Recommendation[C: _Configuration = Any]:
    """What `recommend` chose.

    Use it as `calibrate(frame, label, probs, **choice.options)`, or for a regressor as
    `calibrate_intervals(frame, label, **choice.options)`.
    """

    configuration: C
    options: dict[str, Any]
    reason: str

    @property
    def method(self) -> str:
        return self.configuration.method

    @property
    def guarantee(self) -> str:
        return self.configuration.guarantee

    def __str__(self) -> str:
        formatted_options = ", ".join(
            f"{k}={v!r}" for k, v in self.options.items() if k != "classes"
        )
        return f"Calibrate with {formatted_options}. Guarantee: {self.guarantee}.\n{self.reason}"


def parse_choices(name: str, value: object, choices: Sequence[str]) -> list[str]:
    """One or several of `choices`, as a list."""
    values = list(value) if isinstance(value, Iterable) and not isinstance(value, str) else [value]
    for item in values:
        validate_choice(name, item, choices)
    return [str(item) for item in values]


def parse_needs(need: Needs, choices: Sequence[str], *, grouped: bool) -> list[str]:
    needs = [] if need is None else parse_choices("need", need, choices)
    if len(size_needs := [size_need for size_need in _SIZE_NEEDS if size_need in needs]) > 1:
        raise InputError(
            "conflicting_needs",
            t"The needs {size_needs:list} are mutually exclusive. Pass one of them.",
        )
    if "per_group" in needs and not grouped:
        raise InputError(
            "by_required",
            t"{Option('need', 'per_group')} requires {'by':option}, the group columns. Add it.",
        )
    return needs or ["per_group" if grouped else "smallest"]


@dataclass(frozen=True)
class RequiredRowCounts:
    """The row counts at which a threshold is finite, and its coverage is near the target."""

    finite: int
    stable: int

    @classmethod
    def compute(cls, alpha: float, usable_fraction: float = 1) -> RequiredRowCounts:
        # Nine calibrations in ten then have a miss rate of at most 1.5 × alpha.
        tolerance = max(0.001, min(alpha / 2, 0.05))
        stable = calibration_size(min(alpha, 0.5), delta=0.1, tolerance=tolerance)
        return cls(
            round(calibration_size(alpha) / usable_fraction), round(stable / usable_fraction)
        )


def choose_groups(
    needs: Sequence[str],
    groups: Calibration,
    required: RequiredRowCounts,
    effect: InfiniteEffect,
    quantity: str = "threshold",
) -> tuple[tuple[str, ...], str]:
    """The columns to calibrate by and the reason, given a calibration by all known groups."""
    by, strata = groups.settings.group_by, groups.levels[0].strata
    if "per_group" not in needs:
        reason = "The groups get no guarantee of their own: that takes the need 'per_group'."
        return (), reason if by else ""
    counts, (noun, predicate) = strata["n_cal"], effect
    if 2 * int(counts.filter(counts < required.finite).sum()) > int(counts.sum()):
        return (), (
            f"There are too few rows for a guarantee per group: most are in groups of under "
            f"{required.finite:,} rows, whose {noun} would {predicate}. Merge groups, add rows "
            "or raise alpha."
        )
    note = describe_row_counts(strata, by, "groups", required, f"their {noun} {predicate}")
    return tuple(by), f"Each group gets its own {quantity}. {note}"


def describe_row_counts(
    strata: pl.DataFrame,
    names: Sequence[str],
    subject: str,
    required: RequiredRowCounts,
    effect: str,
) -> str:
    counts = strata["n_cal"]
    smallest = strata.sort("n_cal", maintain_order=True).row(0, named=True)
    stratum = format_group(names, [smallest[name] for name in names])
    minimum = f"the smallest, {stratum}, has {smallest['n_cal']:,}"
    unstable_count = (counts < required.stable).sum()
    if not unstable_count:
        return f"All {subject} have the {required.stable:,} rows that this takes: {minimum}."
    text = (
        f"In {unstable_count:,} of the {len(counts):,} {subject}, under {required.stable:,} rows "
        f"let coverage deviate from the target; {minimum}."
    )
    if infinite_count := (counts < required.finite).sum():
        text += f" In {infinite_count:,} of them there are under {required.finite:,}, so {effect}."
    return text


def describe_total_row_count(
    groups: Calibration, required: RequiredRowCounts, effect: InfiniteEffect
) -> str:
    row_count = int(groups.levels[0].strata["n_cal"].sum())
    if row_count >= required.stable:
        return ""
    result = " ".join(effect) if row_count < required.finite else "coverage may deviate"
    return f"With only {row_count:,} rows, {result}: gather at least {required.stable:,}."
