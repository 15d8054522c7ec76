"""The options of a calibration, validated against each other."""

import math
from dataclasses import dataclass
from numbers import Integral, Real
from typing import TYPE_CHECKING, Literal, NoReturn, TypedDict, Unpack

from cp_frames._calibration.settings import CalibrationOptions
from cp_frames._classification.scores import SCORES
from cp_frames._classification.scores.base import Score
from cp_frames._core.columns import parse_names
from cp_frames._core.options import (
    Alphas,
    Names,
    parse_alphas,
    validate_choice,
    validate_option_names,
)
from cp_frames._core.order_statistics import validate_fraction
from cp_frames._core.probabilities.classes import Classes
from cp_frames._core.probabilities.layouts import Transform
from cp_frames.errors import InputError, Option

if TYPE_CHECKING:
    Method = str
else:  # The command line reads its choices from this annotation.
    Method = Literal[*SCORES]
PerClass = bool | Literal["max", "clustered"]
Ties = Literal["keep", "break"]

_STRATEGY_NAMES: dict[object, str] = {
    False: "none",
    True: "class",
    "max": "max",
    "clustered": "clustered",
}


class ScoreOptions(TypedDict, total=False):
    """The keyword arguments of `calibrate` that define the score."""

    classes: Classes | None
    prefix: str
    transform: Transform | None
    alpha: Alphas
    method: Method
    u: str | None
    id: str | None
    seed: int
    penalty: float | None
    k_reg: int | None
    ties: Ties


class CalibrateOptions(ScoreOptions, total=False):
    """All keyword arguments of `calibrate`."""

    by: Names
    per_class: PerClass
    delta: float | None
    weight: str | None
    unit: str | None
    allow_worse_than_chance: bool


@dataclass(frozen=True, kw_only=True)
class ClassificationOptions(CalibrationOptions):
    score: Score
    classes: Classes | None
    prefix: str
    transform: Transform | None
    per_class: str
    u: str | None
    id: str | None
    penalty: float | None
    k_reg: int | None
    ties: str
    allow_worse_than_chance: bool

    @property
    def needs_tuning(self) -> bool:
        missing_penalty = bool(self.score.penalties) and self.penalty is None
        return missing_penalty or (self.score.takes_k_reg and self.k_reg is None)

    @property
    def sets_rows_aside(self) -> bool:
        """Whether some rows are held out from the thresholds, for tuning or clustering."""
        return self.needs_tuning or self.per_class == "clustered"


def parse_options(**arguments: Unpack[CalibrateOptions]) -> ClassificationOptions:
    validate_option_names(arguments, CalibrateOptions.__annotations__)
    method, per_class = arguments.get("method", "lac"), arguments.get("per_class", False)
    ties, delta = arguments.get("ties", "keep"), arguments.get("delta")
    validate_choice("method", method, list(SCORES))
    validate_choice("per_class", per_class, list(_STRATEGY_NAMES))
    validate_choice("ties", ties, ["keep", "break"])
    allow_worse_than_chance = arguments.get("allow_worse_than_chance", False)
    validate_choice("allow_worse_than_chance", allow_worse_than_chance, [True, False])
    options = ClassificationOptions(
        score=SCORES[method],
        classes=arguments.get("classes"),
        prefix=arguments.get("prefix", ""),
        transform=arguments.get("transform"),
        alphas=parse_alphas(arguments.get("alpha", 0.1)),
        by=parse_names(arguments.get("by"), "by"),
        per_class=_STRATEGY_NAMES[per_class],
        u=arguments.get("u"),
        id=arguments.get("id"),
        seed=arguments.get("seed", 0),
        penalty=arguments.get("penalty"),
        k_reg=arguments.get("k_reg"),
        ties=ties,
        delta=None if delta is None else validate_fraction("delta", delta),
        weight=arguments.get("weight"),
        unit=arguments.get("unit"),
        allow_worse_than_chance=allow_worse_than_chance,
    )
    _validate_options_used(options)
    _validate_numbers(options)
    return options


def raise_unused_option_error(option: str, method: str) -> NoReturn:
    raise InputError(
        "option_unused_by_method",
        t"{option:option} has no effect with {Option('method', method)}. Omit it, or calibrate "
        t"with a method that uses it.",
    )


def validate_integer(name: str, value: object, minimum: int, maximum: float = math.inf) -> None:
    if not (isinstance(value, Integral) and minimum <= int(value) <= maximum):
        upper_bound = t"" if maximum == math.inf else t" and at most {maximum}"
        raise InputError(
            "invalid_integer",
            t"{Option(name, value)} must be an integer of at least {minimum}{upper_bound}.",
        )


def _validate_options_used(options: ClassificationOptions) -> None:
    score = options.score
    uses_hashed_draws = options.sets_rows_aside or (score.randomized and options.u is None)
    given_and_used = {
        "u": (options.u is not None, score.randomized),
        "id": (options.id is not None, score.randomized or uses_hashed_draws),
        "seed": (options.seed != 0, score.randomized or uses_hashed_draws),
        "penalty": (options.penalty is not None, bool(score.penalties)),
        "k_reg": (options.k_reg is not None, score.takes_k_reg),
        "ties": (options.ties != "keep", score.breaks_ties),
        "by": (bool(options.by), score.calibrated),
        "per_class": (options.per_class != "none", score.calibrated),
        "delta": (options.delta is not None, score.calibrated),
        "weight": (options.weight is not None, score.calibrated),
        "unit": (options.unit is not None, score.calibrated),
    }
    for option, (given, used) in given_and_used.items():
        if given and not used:
            raise_unused_option_error(option, score.name)
    if options.id is not None and not uses_hashed_draws:
        raise InputError(
            "id_with_u",
            t"{'id':option} has no effect when {'u':option} gives the draws. Omit one of them.",
        )
    if options.weight is not None and (options.delta is not None or options.per_class != "none"):
        raise InputError(
            "weight_with_incompatible_option",
            t"{'weight':option} cannot be combined with {'delta':option} or {'per_class':option}. "
            t"Omit one of them.",
        )


def _validate_numbers(options: ClassificationOptions) -> None:
    validate_integer("seed", options.seed, 1 - 2**63, 2**63 - 1)
    if options.k_reg is not None:
        validate_integer("k_reg", options.k_reg, 0, 2**53 - 1)
    if (penalty := options.penalty) is None:
        return
    allows_zero = options.score.allows_zero_penalty
    is_valid = isinstance(penalty, Real) and math.isfinite(penalty) and float(penalty) >= 0
    if not is_valid or (penalty == 0 and not allows_zero):
        relation = "of at least" if allows_zero else "greater than"
        raise InputError(
            "invalid_penalty",
            t"{Option('penalty', penalty)} must be a finite number {relation} 0. Omit it to have "
            t"it tuned.",
        )
