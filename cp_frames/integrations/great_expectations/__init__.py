"""The coverage gate in Great Expectations. Importing this lets saved suites load."""

import sys
from unittest import mock

from cp_frames._core.extras import import_extra

# The library imports pyspark if that is installed, and pyspark ends a process that has no main file
# (`python -c`, many workers) with status 0, unless the process has a prompt.
with mock.patch.object(sys, "ps1", getattr(sys, "ps1", ""), create=True):
    import_extra("great_expectations", "great-expectations")

from cp_frames.integrations.great_expectations._expectation import ExpectCoverageToHold
from cp_frames.integrations.great_expectations._suites import coverage_suite, explain, validate

__all__ = ["ExpectCoverageToHold", "coverage_suite", "explain", "validate"]
