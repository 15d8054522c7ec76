"""Conformal sets, intervals and decisions, and their gate. Importing this adds `.cp` to Polars."""

from importlib import import_module
from typing import TYPE_CHECKING

from cp_frames import namespace as namespace
from cp_frames._calibration.recommendations import Recommendation
from cp_frames._classification.calibration import calibrate
from cp_frames._classification.calibration_scores import calibration_scores
from cp_frames._classification.expressions import covers, score
from cp_frames._classification.long_form import from_long
from cp_frames._classification.p_values import p_values
from cp_frames._classification.prediction import sets
from cp_frames._classification.scoring import scores
from cp_frames._core.order_statistics import calibration_size, quantile
from cp_frames._gate.comparison import compare, recommend
from cp_frames._gate.coverage import coverage
from cp_frames._gate.drift import detect_drift
from cp_frames._gate.evaluation import assert_coverage, check
from cp_frames._gate.explanation import explain, holds
from cp_frames._gate.label_join import join_labels
from cp_frames._gate.monitor import monitor_coverage
from cp_frames._regression.calibration import calibrate_intervals
from cp_frames._regression.expressions import interval_covers, regression_score
from cp_frames._regression.prediction import predict_intervals
from cp_frames._report import report
from cp_frames._risk.calibration import calibrate_risk
from cp_frames._risk.prediction import predict_decisions
from cp_frames._serving.predictor import Predictor
from cp_frames.errors import CalibrationWarning, CoverageError, InputError

__all__ = [
    "CalibrationWarning",
    "CoverageError",
    "InputError",
    "Predictor",
    "Recommendation",
    "assert_coverage",
    "calibrate",
    "calibrate_intervals",
    "calibrate_risk",
    "calibration_scores",
    "calibration_size",
    "check",
    "compare",
    "coverage",
    "covers",
    "detect_drift",
    "explain",
    "from_long",
    "holds",
    "interval_covers",
    "join_labels",
    "monitor_coverage",
    "p_values",
    "predict_decisions",
    "predict_intervals",
    "quantile",
    "recommend",
    "regression_score",
    "report",
    "score",
    "scores",
    "sets",
]

if TYPE_CHECKING:
    from cp_frames import plot as plot
else:

    def __getattr__(name):
        """Load `cp.plot`, and Altair with it, on first use."""
        if name == "plot":
            return import_module("cp_frames.plot")
        raise AttributeError(f"module 'cp_frames' has no attribute {name!r}")
