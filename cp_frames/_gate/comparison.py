"""`compare` and `recommend`, which take their task from the model outputs that they are given."""

from collections.abc import Mapping, Sequence

from cp_frames._calibration.recommendations import Needs, Recommendation
from cp_frames._calibration.trials import FOLD_COUNT, Splitter
from cp_frames._classification.comparison import compare_sets
from cp_frames._classification.options import Method, validate_integer
from cp_frames._classification.recommendation import recommend_sets
from cp_frames._core.frames import AnyFrame, Frame, accept_foreign_frames, defer_if_lazy
from cp_frames._core.limits import validate_limit
from cp_frames._core.options import Names
from cp_frames._core.probabilities.classes import Classes
from cp_frames._core.probabilities.layouts import Probs, Transform
from cp_frames._gate.tasks import create_task_option_error
from cp_frames._regression.comparison import COMPARISON_SCHEMA, IntervalComparison
from cp_frames._regression.inputs import IntervalMethod
from cp_frames.errors import InputError

MAX_SPLITS = 1_000


@accept_foreign_frames
def compare(
    frame: Frame,
    label: str,
    probs: Probs | None = None,
    *,
    prediction: str | None = None,
    scale: str | None = None,
    lower: str | None = None,
    upper: str | None = None,
    need: Needs = None,
    by: Names = None,
    alpha: float = 0.1,
    methods: Method | IntervalMethod | Sequence[Method | IntervalMethod] | None = None,
    splits: int = FOLD_COUNT,
    seed: int = 0,
    min_rows: int = 10,
    classes: Classes | None = None,
    prefix: str = "",
    transform: Transform | None = None,
    allow_worse_than_chance: bool = False,
) -> Frame:
    """Measure each method on held-out rows, and mark the one that `recommend` chooses.

    Each split calibrates on four fifths of the rows and tests the rest. Five splits test every
    row once, and further ones shuffle again. The recommended row comes first, with its `reason`.
    Interval methods are chosen by these splits, and the other rows follow from the narrowest.

    Args:
        frame: Labelled rows that the model was not trained on. The columns in use are collected.
        label: As in `recommend`, like `probs`, `prediction`, `scale`, `lower`, `upper`, `need`,
            `alpha`, `classes`, `prefix`, `transform` and `allow_worse_than_chance`.
        by: The columns of the known groups, of which the worst is reported.
        methods: For sets, the methods to try beside the recommended one; for intervals, those to
            choose from. The default is all.
        splits: The number of splits.
        seed: Seeds the splits.
        min_rows: Smaller groups, classes and size bands count as worst only if all are so small.

    Returns:
        A row for each configuration, eager or lazy like `frame`. `reason` is null except in the
        recommended row, and the `worst_group` columns are null without `by`. Intervals have
        `mean_width` for `mean_size`, and their size bands are the quintiles of the prediction.

    Raises:
        InputError: As in `recommend`, or there are fewer than five rows.

    >>> import polars as pl
    >>> rows = pl.DataFrame({"p": [0.2, 0.7] * 100, "label": [0, 1] * 100})
    >>> compare(rows, "label", "p", methods=["top_k"]).select("name", "guarantee").rows()
    [('lac', 'overall'), ('lac, per class', 'per class'), ('top_k', 'overall')]
    """
    validate_integer("splits", splits, 1)
    validate_integer("seed", seed, 0)
    validate_integer("min_rows", min_rows, 1)
    validate_limit(splits, MAX_SPLITS, "splits", "Fewer give nearly the same results.")
    splitter = Splitter(splits, seed, min_rows)
    columns = _select_given(prediction=prediction, scale=scale, lower=lower, upper=upper)
    _validate_task_options(columns, probs, classes, prefix, transform, allow_worse_than_chance)
    if probs is None:
        comparison = IntervalComparison(
            frame, label, columns, need=need, by=by, alpha=alpha, methods=methods
        )
        return defer_if_lazy(frame, lambda: comparison.build_table(splitter), COMPARISON_SCHEMA)
    return compare_sets(
        frame,
        label,
        probs,
        splitter,
        need=need,
        by=by,
        alpha=alpha,
        methods=methods,
        classes=classes,
        prefix=prefix,
        transform=transform,
        allow_worse_than_chance=allow_worse_than_chance,
    )


@accept_foreign_frames
def recommend(
    frame: AnyFrame,
    label: str,
    probs: Probs | None = None,
    *,
    prediction: str | None = None,
    scale: str | None = None,
    lower: str | None = None,
    upper: str | None = None,
    need: Needs = None,
    by: Names = None,
    alpha: float = 0.1,
    classes: Classes | None = None,
    prefix: str = "",
    transform: Transform | None = None,
    allow_worse_than_chance: bool = False,
) -> Recommendation:
    """Choose the options of `calibrate` or `calibrate_intervals` for a need.

    For sets, the choice follows from how many rows and classes there are. For intervals, it is the
    method with the narrowest intervals at valid coverage on five splits of the rows.

    Args:
        frame: The labelled rows that you will calibrate on. A LazyFrame is read now.
        label: As in `calibrate`, like `probs`, `classes`, `prefix`, `transform` and
            `allow_worse_than_chance`.
        prediction: In place of `probs`, as in `calibrate_intervals`, like `scale`, `lower` and
            `upper`. Every method whose columns are given is tried.
        need: "smallest", "fixed_size" or "adaptive" sets or intervals; a guarantee "per_group" or,
            for sets, "per_class"; or a list, with at most one of the first three. The default is
            "per_group" with `by`, else "smallest".
        by: The columns of the known groups.
        alpha: The accepted fraction of misses.

    Returns:
        The options of the calibration, their guarantee, and the reason for the choice.

    Raises:
        InputError: The needs conflict, the columns are of neither or both tasks, or calibration
            rejects the rows, as it does for a null probability or prediction.

    >>> import polars as pl
    >>> rows = pl.DataFrame({"p": [0.2, 0.7] * 100, "label": [0, 1] * 100})
    >>> recommend(rows, "label", "p", need="per_class").options
    {'method': 'lac', 'per_class': True, 'alpha': 0.1}
    """
    columns = _select_given(prediction=prediction, scale=scale, lower=lower, upper=upper)
    _validate_task_options(columns, probs, classes, prefix, transform, allow_worse_than_chance)
    if probs is None:
        comparison = IntervalComparison(frame, label, columns, need=need, by=by, alpha=alpha)
        return comparison.choose_configuration()
    return recommend_sets(
        frame,
        label,
        probs,
        need=need,
        by=by,
        alpha=alpha,
        classes=classes,
        prefix=prefix,
        transform=transform,
        allow_worse_than_chance=allow_worse_than_chance,
    )


def _select_given(**columns: str | None) -> dict[str, str]:
    return {role: name for role, name in columns.items() if name is not None}


def _validate_task_options(
    columns: Mapping[str, str],
    probs: Probs | None,
    classes: Classes | None,
    prefix: str,
    transform: Transform | None,
    allow_worse_than_chance: bool,
) -> None:
    if probs is not None:
        if columns:
            raise create_task_option_error(next(iter(columns)), "sets")
        return
    if not columns:
        raise InputError(
            "nothing_to_compare",
            t"No model output is named. Pass {'probs':option} for sets; or, for intervals, "
            t"{'prediction':option}, or {'lower':option} and {'upper':option}.",
        )
    set_options = {
        "classes": classes is not None,
        "prefix": bool(prefix),
        "transform": transform is not None,
        "allow_worse_than_chance": allow_worse_than_chance,
    }
    for option, is_given in set_options.items():
        if is_given:
            raise create_task_option_error(option, "intervals")
