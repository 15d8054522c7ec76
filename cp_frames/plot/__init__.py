"""Altair charts of the tables that cp_frames returns."""

from cp_frames._core.extras import import_extra

import_extra("altair", "plot")

from cp_frames.plot.groups import against_rows, coverage  # noqa: E402
from cp_frames.plot.methods import comparison  # noqa: E402
from cp_frames.plot.monitoring import timeline  # noqa: E402
from cp_frames.plot.regression import against_prediction, intervals  # noqa: E402
from cp_frames.plot.risk import risk_curve  # noqa: E402
from cp_frames.plot.series import against_alpha, over_time  # noqa: E402
from cp_frames.plot.sizes import set_sizes  # noqa: E402

__all__ = [
    "against_alpha",
    "against_prediction",
    "against_rows",
    "comparison",
    "coverage",
    "intervals",
    "over_time",
    "risk_curve",
    "set_sizes",
    "timeline",
]
