"""The nonconformity scores. Each module here that defines `SCORE` adds a method."""

from importlib import import_module
from operator import attrgetter
from pkgutil import iter_modules

from cp_frames._classification.scores.base import Score
from cp_frames.errors import InputError


def _discover_scores() -> dict[str, Score]:
    modules = (import_module(f"{__name__}.{module.name}") for module in iter_modules(__path__))
    scores = [module.SCORE for module in modules if hasattr(module, "SCORE")]
    return {score.name: score for score in sorted(scores, key=attrgetter("sort_order", "name"))}


SCORES = _discover_scores()


def get_score(method: str) -> Score:
    """The score that a stored table names."""
    if method not in SCORES:
        raise InputError(
            "unknown_stored_method",
            t"The table uses method {method!r}, which this release does not have. "
            t"Upgrade cp_frames.",
        )
    return SCORES[method]
