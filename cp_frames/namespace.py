"""`.cp` on DataFrame, LazyFrame and Expr. Each method is the function of the same name."""

from collections.abc import Callable
from functools import wraps
from typing import Any

import polars as pl

from cp_frames._classification.calibration import calibrate
from cp_frames._classification.calibration_scores import calibration_scores
from cp_frames._classification.expressions import covers, score
from cp_frames._classification.long_form import from_long
from cp_frames._classification.p_values import p_values
from cp_frames._classification.prediction import sets
from cp_frames._classification.scoring import scores
from cp_frames._core.order_statistics import quantile
from cp_frames._gate.comparison import compare, recommend
from cp_frames._gate.coverage import coverage
from cp_frames._gate.drift import detect_drift
from cp_frames._gate.evaluation import assert_coverage, check
from cp_frames._gate.label_join import join_labels
from cp_frames._gate.monitor import monitor_coverage
from cp_frames._regression.calibration import calibrate_intervals
from cp_frames._regression.expressions import interval_covers, regression_score
from cp_frames._regression.prediction import predict_intervals
from cp_frames._report import report
from cp_frames._risk.calibration import calibrate_risk
from cp_frames._risk.prediction import predict_decisions


class _Namespace:
    def __init__(self, subject: pl.DataFrame | pl.LazyFrame | pl.Expr) -> None:
        self.subject = subject


def _method(function: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(function)
    def method(namespace: _Namespace, /, *args: Any, **kwargs: Any) -> Any:
        return function(namespace.subject, *args, **kwargs)

    return method


@pl.api.register_dataframe_namespace("cp")
@pl.api.register_lazyframe_namespace("cp")
class FrameNamespace(_Namespace):
    from_long = _method(from_long)
    scores = _method(scores)
    calibrate = _method(calibrate)
    calibration_scores = _method(calibration_scores)
    sets = _method(sets)
    p_values = _method(p_values)
    join_labels = _method(join_labels)
    coverage = _method(coverage)
    check = _method(check)
    assert_coverage = _method(assert_coverage)
    calibrate_intervals = _method(calibrate_intervals)
    predict_intervals = _method(predict_intervals)
    calibrate_risk = _method(calibrate_risk)
    predict_decisions = _method(predict_decisions)
    monitor_coverage = _method(monitor_coverage)
    detect_drift = _method(detect_drift)
    recommend = _method(recommend)
    compare = _method(compare)
    report = _method(report)


@pl.api.register_expr_namespace("cp")
class ExprNamespace(_Namespace):
    score = _method(score)
    quantile = _method(quantile)
    interval_covers = _method(interval_covers)
    regression_score = _method(regression_score)
    covers = _method(covers)
