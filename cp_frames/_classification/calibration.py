"""From labelled rows to a calibration table."""

from dataclasses import replace
from datetime import date

from cp_frames._calibration.dating import parse_dating
from cp_frames._calibration.groupings import GroupingSets, calibrate_groupings
from cp_frames._classification.labelled_rows import LabelledRows
from cp_frames._classification.options import (
    Method,
    PerClass,
    Ties,
    parse_options,
    raise_unused_option_error,
)
from cp_frames._classification.table_builder import SetTableBuilder
from cp_frames._core.frames import AnyFrame, Frame, accept_foreign_frames, get_schema
from cp_frames._core.options import Alphas, Names
from cp_frames._core.probabilities.classes import Classes
from cp_frames._core.probabilities.layouts import Probs, Transform
from cp_frames._core.probabilities.observed_classes import resolve_classes


@accept_foreign_frames
def calibrate(
    frame: Frame,
    label: str,
    probs: Probs,
    *,
    classes: Classes | None = None,
    prefix: str = "",
    transform: Transform | None = None,
    alpha: Alphas = 0.1,
    method: Method = "lac",
    by: Names = None,
    per_class: PerClass = False,
    u: str | None = None,
    id: str | None = None,
    seed: int = 0,
    penalty: float | None = None,
    k_reg: int | None = None,
    ties: Ties = "keep",
    delta: float | None = None,
    weight: str | None = None,
    unit: str | None = None,
    allow_worse_than_chance: bool = False,
    time: str | None = None,
    valid_from: date | str | None = None,
    every: str | None = None,
    window: int | None = None,
    learning_rate: float | None = None,
    label_time: str | None = None,
    previous: AnyFrame | None = None,
    grouping_sets: GroupingSets | None = None,
) -> Frame:
    """Find the thresholds that make sets hold the true label with probability 1 − alpha.

    A threshold is the k-th smallest of a stratum's n scores, k = ceil((n + 1)(1 − alpha)). Where
    k > n it is +inf, and a `CalibrationWarning` names the stratum.

    Args:
        frame: Labelled rows that the model was not trained on.
        label: The column of true labels.
        probs: Columns, a selector, a `{class: column}` mapping, a Struct column, an Array or
            List column with `classes`, or one column with the last of two classes' probability.
            Also a Spark ML vector with `classes`, or a list of label-and-score Structs, whose
            classes are read from `frame` now unless `classes` is given.
        classes: The classes, in the order of `probs`.
        prefix: What to strip from column names to get the classes.
        transform: "softmax" for logits or log-probabilities, "sigmoid" for a single or one-vs-rest
            logit, or "normalize" for non-negative scores. Every later call applies it too.
        alpha: The accepted fraction of misses, or several.
        method: The score: lac, aps, raps, saps, margin, top_k, or the uncalibrated naive.
        by: Columns whose groups each get a separate guarantee.
        per_class: True for a threshold per class, "max" for the largest of those, or
            "clustered" for one per cluster of similar classes.
        u: A column of uniform draws for aps, raps and saps.
        id: An integer or string column that seeds the draws instead of the row's position.
        seed: Seeds the draws, here and in `sets`.
        penalty: For raps and saps; tuned on 20% of the rows unless given.
        k_reg: The rank after which raps adds its penalty; tuned likewise.
        ties: Whether top_k keeps the labels tied at the cutoff, or breaks ties by class order.
        delta: Make coverage reach 1 − alpha with probability 1 − delta over these rows.
        weight: A column of likelihood ratios, new data over these rows, for covariate shift.
        unit: A column that identifies dependent rows, such as a patient. Thresholds stay the
            same, and the stored design effect widens the tolerance of `check`.
        allow_worse_than_chance: Accept probabilities that are far worse than chance, which
            usually means that `classes` is in the wrong order.
        time: The Date or Datetime column by which later rows find their thresholds in a history.
        valid_from: When this calibration starts to apply. Dated tables stack into a history.
        every: The period of a rolling history: hour, day (the default), week, month, quarter or
            year.
        window: Build a rolling history, each period from the labelled rows of this many before
            it. Unlabelled rows are then allowed.
        learning_rate: How fast each stratum's alpha adapts to its misses. The default with
            `window` is 0.1, and 0 turns it off.
        label_time: The column with the time when each label arrived.
        previous: A rolling history to extend. `frame` needs the rows of its last `window` + 1
            periods too.
        grouping_sets: Lists of columns, such as [["sex"], ["race"]], instead of `by`. Every group
            of every grouping gets the guarantee, since a row takes its largest threshold.

    Returns:
        The calibration table, with a row for each alpha and stratum; eager or lazy like
        `frame`. A null group is a group like any other.

    Raises:
        InputError: An option is invalid, there are no rows, a label is unknown, or a label or
            probability is null, NaN or out of range. For a LazyFrame, errors in values are
            raised at `collect`.

    >>> import polars as pl
    >>> rows = pl.DataFrame({"p": [0.125, 0.75, 0.25, 0.375], "label": [0, 1, 0, 1]})
    >>> calibrate(rows, "label", "p", alpha=0.2).select("n_cal", "threshold").row(0)
    (4, 0.625)
    """
    options = parse_options(
        classes=classes,
        prefix=prefix,
        transform=transform,
        alpha=alpha,
        method=method,
        by=by,
        per_class=per_class,
        u=u,
        id=id,
        seed=seed,
        penalty=penalty,
        k_reg=k_reg,
        ties=ties,
        delta=delta,
        weight=weight,
        unit=unit,
        allow_worse_than_chance=allow_worse_than_chance,
    )
    schema = get_schema(frame)
    dating = parse_dating(
        schema,
        time=time,
        valid_from=valid_from,
        every=every,
        window=window,
        learning_rate=learning_rate,
        label_time=label_time,
        previous=previous,
    )

    options = replace(options, classes=resolve_classes(frame, label, probs, classes))

    def create_builder(columns: list[str]) -> SetTableBuilder:
        if columns and not options.score.calibrated:
            raise_unused_option_error("grouping_sets", options.score.name)
        rows = LabelledRows(schema, label, probs, replace(options, by=columns))
        return SetTableBuilder(rows, schema, dating)

    if grouping_sets is None:
        return create_builder(options.by).calibrate(frame)
    return calibrate_groupings(
        frame, schema, grouping_sets, create_builder, by=by, weight=weight, time=dating
    )
