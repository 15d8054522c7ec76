"""A parsed calibration that predicts for one row or a NumPy batch."""

from collections.abc import Mapping
from itertools import compress, pairwise
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from cp_frames._calibration.history import validate_prediction_options
from cp_frames._calibration.table import Calibration, raise_task_error
from cp_frames._classification.kernel import SetKernel, get_level_slack
from cp_frames._classification.membership import Mask
from cp_frames._classification.new_rows import LastLabel, get_last_label_draw, warn_of_last_label
from cp_frames._classification.prediction import Unseen
from cp_frames._classification.scores.all_labels import Block
from cp_frames._core.arrays import Floats
from cp_frames._core.frames import AnyFrame, accept_foreign_frames
from cp_frames._core.options import validate_choice
from cp_frames._core.probabilities.classes import Classes
from cp_frames._core.probabilities.precision import PRECISIONS
from cp_frames._regression.kernel import IntervalKernel
from cp_frames._risk.rules import DecisionKernel, DecisionRule
from cp_frames._serving.arguments import is_sequence, read_numbers, validate_presence
from cp_frames._serving.model_outputs import OutputReader
from cp_frames._serving.segments import SegmentIndex
from cp_frames.errors import InputError

type Group = Mapping[str, Any] | None
type Outputs = ArrayLike | Mapping[Any, float]


class Predictor:
    """Sets, intervals or decisions for a service, equal to those of the frame functions.

    Only the constructor uses Polars. So a predictor works in a forked worker, from many threads,
    and after pickling. Each method takes one row or a batch. In a batch, every other argument is
    one value for all rows, or a sequence with one for each.

    Args:
        calibration: A calibration table or history of any task.
        alpha: Which of its alphas to use, if it has several.
        unseen: As in `sets`, like `include_last_label` and `non_empty`.
        classes: The order of the values in a row. The default is that of `probs` at calibration.

    Raises:
        InputError: An option or the calibration is invalid.

    >>> import polars as pl
    >>> from cp_frames import calibrate
    >>> rows = pl.DataFrame({"dog": [0.9, 0.2, 0.6], "cat": [0.1, 0.8, 0.4], "y": ["dog"] * 3})
    >>> predictor = Predictor(calibrate(rows, "y", ["dog", "cat"], alpha=0.5))
    >>> predictor.predict_sets([0.7, 0.3]), predictor.predict_sets([[0.1, 0.9], [0.5, 0.5]])
    (['dog'], [['cat'], []])
    """

    @accept_foreign_frames
    def __init__(
        self,
        calibration: AnyFrame,
        *,
        alpha: float | None = None,
        unseen: Unseen = "all",
        include_last_label: LastLabel = True,
        non_empty: bool = False,
        classes: Classes | None = None,
    ) -> None:
        parsed = Calibration(calibration)
        settings, (level, *others) = parsed.settings, parsed.select_levels(alpha)
        if others:
            alphas = [level.alpha for level in (level, *others)]
            raise InputError(
                "predictor_needs_alpha",
                t"A Predictor applies one alpha. Pass one of {alphas:list} as {'alpha':option}.",
            )
        validate_prediction_options(parsed, unseen, None, None)
        validate_choice("non_empty", non_empty, [True, False])
        self._task, self._is_weighted = settings.task, settings.weight is not None
        self._segments = SegmentIndex(parsed, unseen)
        if self._task != "sets":
            validate_choice("include_last_label", include_last_label, [True])
            validate_choice("non_empty", non_empty, [False])
        if self._task == "intervals":
            validate_choice("classes", classes, [None])
            self._interval_kernel = IntervalKernel(level, unseen)
            return
        self._outputs = OutputReader(parsed, classes)
        # The kernels are indexed by the size of a float, since their slack depends on it.
        precisions = {np.dtype(name).itemsize: name for name in PRECISIONS}
        if self._task == "decisions":
            validate_choice("unseen", unseen, ["all", "error"])
            rule = DecisionRule.restore(parsed)
            self._decision_kernels = {
                size: DecisionKernel(rule, level, name) for size, name in precisions.items()
            }
            return
        self._fixed_u = get_last_label_draw(settings, include_last_label)
        warn_of_last_label(include_last_label)
        self._break_ties, keep_top = settings.ties == "break", include_last_label is False
        self._set_kernels = {
            size: SetKernel(
                level, unseen, get_level_slack(level, name), keep_top=keep_top, non_empty=non_empty
            )
            for size, name in precisions.items()
        }

    @property
    def classes(self) -> list[Any]:
        """The classes in the order that a row's values must have. Empty for intervals."""
        return [] if self._task == "intervals" else list(self._outputs.input_labels)

    def predict_sets(
        self,
        probs: Outputs,
        *,
        group: Group = None,
        time: Any = None,
        weight: ArrayLike | None = None,
        u: ArrayLike | None = None,
    ) -> list[Any]:
        """The labels in a row's set, or such a list for each row of a batch.

        Args:
            probs: A row in the order of `classes`, a `{class: value}` dict, or rows × classes.
                For a calibration on a single column, also one number, or rows × 1.
            group: A dict with a value for each group column.
            time: For a history: a date, a datetime, or ISO text.
            weight: The likelihood ratio, for a weighted calibration.
            u: A uniform draw, for `include_last_label="randomized"`.

        Returns:
            The labels in class order. An empty set is `[]`.

        Raises:
            InputError: The calibration is of another task, an argument is missing or has no
                effect, or a value is null, NaN or out of range.
        """
        if self._task != "sets":
            raise_task_error(self._task, "sets", for_predictor=True)
        outputs, draws, weights = self._outputs, self._fixed_u, None
        matrix, is_single_row = outputs.read_matrix(probs)
        row_count, kernel = len(matrix), self._set_kernels[matrix.itemsize]
        indices = self._segments.find_lookup_indices(group, time, row_count)
        if self._is_weighted or weight is not None:
            weights = self._read_weights(weight, row_count)
        if draws is None or u is not None:
            reason = "include_last_label is 'randomized'"
            validate_presence("u", u, is_required=draws is None, reason=reason)
            draws = read_numbers("u", u, row_count)[:, None]  # type: ignore[assignment]
        sets: list[list[Any]] = []
        for rows, p in outputs.iterate_blocks(matrix, probs):
            arguments = (indices, draws, weights)
            if len(p) < row_count:
                arguments = tuple(_slice_rows(values, rows) for values in arguments)
            mask = kernel.compute_mask(Block(p, break_ties=self._break_ties), *arguments)
            sets += _list_labels(mask, outputs.labels)
        return sets[0] if is_single_row else sets

    def predict_intervals(
        self,
        prediction: ArrayLike | None = None,
        *,
        lower: ArrayLike | None = None,
        upper: ArrayLike | None = None,
        scale: ArrayLike | None = None,
        group: Group = None,
        time: Any = None,
        weight: ArrayLike | None = None,
    ) -> tuple[Any, Any]:
        """The lower and the upper bound: two floats for one row, and two arrays for a batch.

        Args:
            prediction: A number or a sequence; like `lower`, `upper` and `scale`. Pass those
                that the calibration used.
            group: As in `predict_sets`, like `time` and `weight`.

        Returns:
            The bounds, which are infinite where the threshold is +inf.

        Raises:
            InputError: As in `predict_sets`; or `lower` and `upper` of a batch are swapped.
        """
        if self._task != "intervals":
            raise_task_error(self._task, "intervals", for_predictor=True)
        kernel = self._interval_kernel
        given: dict[str, Any] = {
            "prediction": prediction,
            "lower": lower,
            "upper": upper,
            "scale": scale,
        }
        for role, value in given.items():
            reason = "the calibration used it"
            validate_presence(role, value, is_required=role in kernel.roles, reason=reason)
        lengths = [len(value) for value in given.values() if is_sequence(value)]
        row_count = lengths[0] if lengths else 1
        values = {role: read_numbers(role, given[role], row_count) for role in kernel.roles}
        indices = self._segments.find_lookup_indices(group, time, row_count)
        bounds = kernel.compute_bounds(values, indices, self._read_weights(weight, row_count))
        if lengths:
            lower_bounds, upper_bounds = (np.full(row_count, bound) for bound in bounds)
            return lower_bounds, upper_bounds
        return np.asarray(bounds[0]).item(), np.asarray(bounds[1]).item()

    def predict_decisions(self, probs: Outputs, *, group: Group = None, time: Any = None) -> Any:
        """A row's decision, or a list with that of each row of a batch.

        Args:
            probs: As in `predict_sets`, like `group` and `time`.

        Returns:
            A label; for label lists, a list of labels; and None where the row is not decided.

        Raises:
            InputError: As in `predict_sets`.
        """
        if self._task != "decisions":
            raise_task_error(self._task, "decisions", for_predictor=True)
        matrix, is_single_row = self._outputs.read_matrix(probs)
        kernel, labels = self._decision_kernels[matrix.itemsize], self._outputs.labels
        indices = self._segments.find_lookup_indices(group, time, len(matrix))
        decisions: list[Any] = []
        for rows, p in self._outputs.iterate_blocks(matrix, probs):
            chosen, is_decided = kernel.decide_rows(p, _slice_rows(indices, rows))
            if chosen.ndim == 2:
                values = _list_labels(chosen, labels)
            else:
                values = [labels[index] for index in chosen.tolist()]
            pairs = zip(values, is_decided.tolist(), strict=True)
            decisions += (value if is_valid else None for value, is_valid in pairs)
        return decisions[0] if is_single_row else decisions

    def _read_weights(self, weight: ArrayLike | None, row_count: int) -> Floats | None:
        reason = "the calibration is weighted"
        validate_presence("weight", weight, is_required=self._is_weighted, reason=reason)
        return None if weight is None else read_numbers("weight", weight, row_count)[:, None]


def _slice_rows(values: Any, rows: slice) -> Any:
    """`values` has an item for each row, or applies to all."""
    return values[rows] if isinstance(values, np.ndarray) and len(values) > 1 else values


def _list_labels(mask: Mask, labels: list[Any]) -> list[list[Any]]:
    if len(mask) == 1:
        return [list(compress(labels, mask.tobytes()))]
    rows, columns = mask.nonzero()
    members = np.array(labels, object)[columns].tolist()
    offsets = rows.searchsorted(np.arange(len(mask) + 1)).tolist()
    return [members[start:stop] for start, stop in pairwise(offsets)]
