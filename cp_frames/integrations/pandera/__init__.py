"""The coverage gate in pandera, and ready schemas. Importing this lets saved schemas load."""

from cp_frames._core.extras import import_extra

import_extra("pandera.polars", "pandera")

from cp_frames.integrations.pandera._coverage import coverage_check  # noqa: E402
from cp_frames.integrations.pandera._schemas import (  # noqa: E402
    calibration_schema,
    prediction_set_schema,
    probability_schema,
)

__all__ = ["calibration_schema", "coverage_check", "prediction_set_schema", "probability_schema"]
