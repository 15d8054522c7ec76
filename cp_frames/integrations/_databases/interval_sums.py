"""The counts of `IntervalOutcomes` in SQL, since bounds have too many values to group by."""

import math
import sys

import sqlalchemy as sa

from cp_frames._regression.interval_outcomes import IntervalOutcomes
from cp_frames.integrations._databases.dialects import Sql, build_constant
from cp_frames.integrations._databases.tables import DatabaseTable


def build_interval_terms(
    table: DatabaseTable, outcomes: IntervalOutcomes, level: int
) -> dict[str, Sql]:
    """Each row's term of every count at one alpha. A null term counts as 0."""
    calibration, label = outcomes.table.calibration, table.select_number(outcomes.table.label)
    limits = [-math.inf, math.inf]
    lower, upper = (
        sa.literal(default, sa.Double) if name is None else table.select_number(name)
        for name, default in zip(outcomes.bounds[level], limits, strict=True)
    )
    if calibration is not None:
        stored = (calibration.settings.lower_limit, calibration.settings.upper_limit)
        limits = [limits[index] if limit is None else limit for index, limit in enumerate(stored)]
    is_labelled, is_finite = label.is_not(None), sa.func.abs(label) <= sys.float_info.max
    covered = (lower <= label) & (label <= upper) & is_finite
    conditions = {
        "n_rows": is_labelled,
        "covered": covered,
        "n_below": label < lower,
        "n_above": (label > upper) & (label >= lower),
        "cp_unbounded": (lower <= limits[0]) & (upper >= limits[1]) & covered,
        "cp_crossed": lower > upper,
    }
    below, above = (
        sa.case((low > high, low - high), (low <= high, build_constant(0)))
        for low, high in ((lower, label), (label, upper))
    )
    return {
        **{name: sa.case((value, build_constant(1))) for name, value in conditions.items()},
        "cp_width": sa.case((is_labelled & (upper > lower), upper - lower)),
        "cp_excess": below + above,
    }
