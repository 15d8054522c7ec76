"""The calls of cp_frames on a Spark DataFrame, whose rows stay on the executors."""

from cp_frames._core.extras import import_extra

import_extra("pyspark.sql", "spark")

from cp_frames.integrations.spark._calibration import calibrate  # noqa: E402
from cp_frames.integrations.spark._intervals import calibrate_intervals  # noqa: E402
from cp_frames.integrations.spark._prediction import (  # noqa: E402
    predict_decisions,
    predict_intervals,
    sets,
)
from cp_frames.integrations.spark._reports import (  # noqa: E402
    assert_coverage,
    check,
    coverage,
    monitor_coverage,
)
from cp_frames.integrations.spark._risk import calibrate_risk  # noqa: E402

__all__ = [
    "assert_coverage",
    "calibrate",
    "calibrate_intervals",
    "calibrate_risk",
    "check",
    "coverage",
    "monitor_coverage",
    "predict_decisions",
    "predict_intervals",
    "sets",
]
