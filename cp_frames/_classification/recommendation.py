"""The guide of docs/choosing.md as code: from a need and the row counts to one configuration."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Unpack, get_args

from cp_frames._calibration.recommendations import (
    Need,
    Needs,
    Recommendation,
    RequiredRowCounts,
    choose_groups,
    describe_row_counts,
    describe_total_row_count,
    parse_needs,
)
from cp_frames._calibration.table import Calibration
from cp_frames._calibration.trials import ignore_small_strata
from cp_frames._classification.calibration import calibrate
from cp_frames._classification.options import CalibrateOptions, Method, PerClass
from cp_frames._classification.scores import SCORES
from cp_frames._classification.tuning import TUNING_FRACTION
from cp_frames._core.frames import AnyFrame, get_schema
from cp_frames._core.options import Names
from cp_frames._core.order_statistics import validate_fraction
from cp_frames._core.probabilities.classes import Classes
from cp_frames._core.probabilities.layouts import Probs, Transform

MANY_CLASSES = 50

_FULL_SETS = ("sets", "hold every label")
_PER_CLASS_NAMES = {True: "per class", "max": "class max", "clustered": "clustered"}


@dataclass(frozen=True)
class Configuration:
    """A method, and what its thresholds are split by."""

    method: Method
    by: tuple[str, ...] = ()
    per_class: PerClass = False

    @property
    def name(self) -> str:
        components = [
            self.method,
            "by group" if self.by else "",
            _PER_CLASS_NAMES.get(self.per_class),
        ]
        return ", ".join(part for part in components if part)

    @property
    def options(self) -> CalibrateOptions:
        options: CalibrateOptions = {"method": self.method}
        if SCORES[self.method].breaks_ties:
            options["ties"] = "break"
        if self.by:
            options["by"] = list(self.by)
        if self.per_class:
            options["per_class"] = self.per_class
        return options

    @property
    def guarantee(self) -> str:
        if not SCORES[self.method].calibrated:
            return "none"
        scopes = ["group"] if self.by else []
        if self.per_class:
            scopes.append("cluster of classes" if self.per_class == "clustered" else "class")
        return f"per {' and '.join(scopes)}" if scopes else "overall"


def recommend_sets(
    frame: AnyFrame,
    label: str,
    probs: Probs,
    *,
    need: Needs,
    by: Names,
    alpha: float,
    classes: Classes | None,
    prefix: str,
    transform: Transform | None,
    allow_worse_than_chance: bool,
) -> Recommendation[Configuration]:
    """`recommend` for probabilities."""
    get_schema(frame)
    needs = parse_needs(need, get_args(Need), grouped=bool(by))
    shared_options: CalibrateOptions = {"alpha": validate_fraction("alpha", alpha)}
    if classes is not None:
        shared_options["classes"] = classes
    if prefix:
        shared_options["prefix"] = prefix
    if transform is not None:
        shared_options["transform"] = transform
    if allow_worse_than_chance is not False:
        shared_options["allow_worse_than_chance"] = allow_worse_than_chance

    def calibrate_trial(**options: Unpack[CalibrateOptions]) -> Calibration:
        with ignore_small_strata():
            return Calibration(
                calibrate(frame.lazy(), label, probs, **(shared_options | options)).collect()
            )

    groups = calibrate_trial(by=by)
    method, reason = _choose_method(needs, len(groups.layout.classes))
    configuration, reasons, required = (
        Configuration(method),
        [reason],
        RequiredRowCounts.compute(alpha, 1 - TUNING_FRACTION if SCORES[method].penalties else 1),
    )
    quantity = "size" if method == "top_k" else "threshold"
    group_columns, reason = choose_groups(needs, groups, required, _FULL_SETS, quantity)
    configuration = replace(configuration, by=group_columns)
    reasons.append(reason)
    if "per_class" in needs:
        configuration, reason = _choose_per_class(
            configuration, calibrate_trial(by=configuration.by, per_class=True), required
        )
        reasons.append(reason)
    if not configuration.by and not configuration.per_class:
        reasons.append(describe_total_row_count(groups, required, _FULL_SETS))
    return Recommendation(
        configuration, dict(configuration.options | shared_options), " ".join(filter(None, reasons))
    )


def _choose_method(needs: Sequence[str], class_count: int) -> tuple[Method, str]:
    if "fixed_size" in needs:
        return "top_k", "Top-k with broken ties gives a fixed number of labels."
    if "adaptive" not in needs:
        return "lac", "LAC gives the smallest sets on average when the probabilities are accurate."
    if class_count < MANY_CLASSES:
        return "aps", f"APS gives hard rows larger sets, and {class_count} classes need no penalty."
    return "raps", (
        f"RAPS gives hard rows larger sets, and with {class_count:,} classes its penalty keeps out "
        "the long tail of unlikely labels that APS would let in, at some cost in adaptivity."
    )


def _choose_per_class(
    configuration: Configuration, stored: Calibration, required: RequiredRowCounts
) -> tuple[Configuration, str]:
    strata, class_count = stored.levels[0].strata, len(stored.layout.classes)
    counts, within = strata["n_cal"].sort(), " in a group" if configuration.by else ""
    median_count, is_fixed_size = counts[len(counts) // 2], configuration.method == "top_k"
    if class_count >= MANY_CLASSES and median_count < required.stable and not is_fixed_size:
        return replace(configuration, per_class="clustered"), (
            f"The {class_count:,} classes typically have {median_count:,} rows each{within}, and a "
            f"steady threshold takes {required.stable:,}, so like classes share one. That covers "
            "each cluster, not each class; classes too rare to compare form one more cluster."
        )
    if (counts[0] if is_fixed_size else median_count) < required.finite:
        return configuration, (
            f"There are too few rows for a guarantee per class: "
            f"{'some' if is_fixed_size else 'most'} classes have under {required.finite:,} "
            f"rows{within}, which would fill the sets. Merge classes, add rows or raise alpha."
        )
    names, subject = (
        [*configuration.by, "for_class"],
        "pairs of group and class" if configuration.by else "classes",
    )
    note = describe_row_counts(
        strata, names, subject, required, "those classes are always in the set"
    )
    if is_fixed_size:
        return replace(
            configuration, per_class="max"
        ), f"The size is the largest of any class. {note}"
    return replace(configuration, per_class=True), f"Each class gets its own threshold. {note}"
