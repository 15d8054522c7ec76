"""Validating the options that several calls share."""

from collections.abc import Iterable, Mapping, Sequence

from cp_frames._core.limits import MAX_ALPHAS, validate_limit
from cp_frames._core.order_statistics import to_billionths, validate_fraction
from cp_frames.errors import InputError, Option, format_values

type Alphas = float | Sequence[float]
type Names = str | Sequence[str] | None


def validate_text(name: str, value: object) -> None:
    if not isinstance(value, str):
        raise InputError(
            "option_not_text", t"{Option(name, value)} must be text. Omit it for the default."
        )


def validate_choice(name: str, value: object, choices: Sequence[object]) -> None:
    if not any(value == choice and isinstance(value, type(choice)) for choice in choices):
        raise InputError(
            "invalid_choice", t"{Option(name, value)} is not known. Use one of {choices:list}."
        )


def validate_option_names(options: Iterable[str], known: Iterable[str]) -> None:
    if unknown := sorted(set(options) - set(known)):
        raise TypeError(f"Unknown option {format_values(unknown)}. Use {format_values(known, 30)}.")


def parse_alphas(alpha: Alphas) -> list[float]:
    """The distinct levels of `alpha`, ascending."""
    if isinstance(alpha, Mapping):
        raise InputError(
            "alpha_for_each_class",
            t"{'alpha':option} takes a number or a list, not one for each class. Call "
            t"{'calibrate_risk':call} for each class with a Boolean label column, or "
            t"{'calibrate':call} with {Option('per_class', True)} for one alpha in every class.",
        )
    values = list(alpha) if isinstance(alpha, Iterable) and not isinstance(alpha, str) else [alpha]
    validate_limit(len(values), MAX_ALPHAS, "alphas", "Use a coarser grid, or p-values.")
    alphas = sorted(validate_fraction("alpha", value) for value in values)
    if not alphas or len(set(map(to_billionths, alphas))) < len(alphas):
        raise InputError(
            "repeated_alpha",
            t"{Option('alpha', alphas)} must name at least one level, and each once.",
        )
    return alphas
