"""A checksum of the calibration rows, by which the gate recognizes them in any row order."""

from collections import Counter

import polars as pl

from cp_frames._calibration.table import Level
from cp_frames.errors import InputError

FINGERPRINT_COUNT = 256
# With more repeated values than this leaves, new rows would match the fingerprints by chance.
_MIN_UNIQUE_FRACTION = 0.9
_MIN_MATCHED_COUNT = 10


def compute_fingerprint(probability: pl.Expr) -> pl.Expr:
    """A hash in [0, 1) of a probability or residual, in arithmetic that SQL repeats exactly."""
    scaled = (probability + 1.0) * 1000003.97
    return scaled - scaled.floor()


def select_fingerprints(rows: pl.LazyFrame, probability: pl.Expr) -> pl.LazyFrame:
    """One row with `_cp_fingerprints`: the smallest ones as an ascending list, repeats kept."""
    fingerprints = rows.select(_cp_fingerprints=compute_fingerprint(probability))
    # The frame's bottom_k streams, whereas the expression's holds every row.
    smallest = fingerprints.bottom_k(FINGERPRINT_COUNT, by="_cp_fingerprints")
    return smallest.select(pl.all().sort().implode())


class FingerprintMatcher:
    """Counts the rows that calibrated the thresholds which apply to them.

    In a history, a fingerprint is offset by its instant, so that one list serves all.
    """

    def __init__(self, level: Level) -> None:
        self._is_history = level.settings.time is not None
        self._single: list[float] = []
        self._repeated: list[float] = []
        self._maxima = [-1.0] * self._is_history
        for instant, settings in enumerate(level.dated_settings, self._is_history):
            repeats = Counter(settings.fingerprints or [])
            single = [value + instant for value, count in repeats.items() if count == 1]
            is_usable = bool(single) and len(single) >= _MIN_UNIQUE_FRACTION * len(repeats)
            self._maxima.append(max(repeats) if is_usable else -1.0)
            if is_usable:
                self._single += single
                self._repeated += [value + instant for value, count in repeats.items() if count > 1]

    def __bool__(self) -> bool:
        return bool(self._single)

    def build_totals(self, fingerprint: pl.Expr) -> dict[str, pl.Expr]:
        """Each row's `cp_matched` and `cp_comparable`. A history needs the key `cp_instant`."""
        is_comparable = fingerprint <= self._maxima[0]
        if self._is_history:
            instant = pl.col("cp_instant")
            is_comparable = fingerprint <= pl.lit(pl.Series(self._maxima)).gather(instant)
            fingerprint += instant
        if self._repeated:
            is_comparable &= ~fingerprint.is_in(self._repeated)
        is_matched = is_comparable & fingerprint.is_in(self._single)
        return {"cp_matched": is_matched, "cp_comparable": is_comparable}


def find_calibration_rows(counts: pl.DataFrame) -> InputError | None:
    """The mismatch, if the totals of `FingerprintMatcher` show that most rows calibrated."""
    if "cp_matched" not in counts:
        return None
    matched_count, comparable_count = counts.select(pl.sum("cp_matched", "cp_comparable")).row(0)
    if matched_count < _MIN_MATCHED_COUNT or 2 * matched_count <= comparable_count:
        return None
    fraction = matched_count / comparable_count
    return InputError(
        "calibration_rows_checked",
        t"About {fraction:.0%} of the labelled rows have the model outputs of calibration rows. "
        t"The thresholds were fitted to those rows, so the check cannot fail on them. Check rows "
        t"that calibration did not use.",
    )
