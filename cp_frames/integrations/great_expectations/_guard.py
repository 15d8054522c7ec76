"""Makes a saved suite fail in a process that has not imported this package.

There, Great Expectations drops the expectations that it does not know, and the rest passes. So a
suite also stores a guard: a built-in expectation that always fails, and names the import. A
coverage expectation that does load makes the guard pass, during validation only.
"""

from typing import Any, override

from great_expectations import ExpectationSuite
from great_expectations.expectations.core.expect_table_columns_to_match_set import (
    ExpectTableColumnsToMatchSet,
)
from great_expectations.expectations.expectation import Expectation
from great_expectations.expectations.expectation_configuration import ExpectationConfiguration

from cp_frames.integrations.great_expectations._format_1_guard import GUARD_ARGUMENT

# Stored in suites. It is a column name because every form of a result shows the arguments.
_MESSAGE = "Run `import cp_frames.integrations.great_expectations` before loading this suite"


class _GuardConfiguration(ExpectationConfiguration):
    @override
    def process_suite_parameters(self, *arguments: Any, **options: Any) -> None:
        """Become a passing expectation. Only validation calls this, so a saved guard fails."""
        super().__init__(
            "expect_table_column_count_to_be_between",
            {"min_value": 1},
            id=self.id,
            description="cp_frames is imported, so no coverage expectation was dropped.",
        )


class _GuardedSuite(ExpectationSuite):
    __slots__ = ()

    @property  # type: ignore[misc]
    @override
    def expectation_configurations(self) -> list[ExpectationConfiguration]:
        configurations = super().expectation_configurations
        for member, configuration in zip(self.expectations, configurations, strict=True):
            if _is_guard(member):
                configuration.__class__ = _GuardConfiguration
        return configurations

    @override
    def delete_expectation(self, expectation: Expectation) -> Expectation:
        """Delete the guard with the last coverage expectation."""
        super().delete_expectation(expectation)
        if all(
            member.expectation_type != "expect_coverage_to_hold" for member in self.expectations
        ):
            for guard in filter(_is_guard, self.expectations):
                super().delete_expectation(guard)
        return expectation


def attach_guard(suite: ExpectationSuite, expectation: Expectation) -> None:
    """Guard a suite that has received, or is about to receive, the coverage `expectation`."""
    if type(suite) is ExpectationSuite:
        suite.__class__ = _GuardedSuite
    if any(_is_guard(each) or getattr(each, GUARD_ARGUMENT, False) for each in suite.expectations):
        return
    guard = ExpectTableColumnsToMatchSet(
        column_set=[_MESSAGE], exact_match=False, description=f"{_MESSAGE}."
    )
    if any(member is expectation for member in suite.expectations):
        suite.add_expectation(guard)
    elif expectation.id is None:  # The suite is being constructed, and not from a store.
        suite.expectations.append(suite._process_expectation(guard))


def _is_guard(expectation: Expectation) -> bool:
    return isinstance(expectation, ExpectTableColumnsToMatchSet) and expectation.column_set == [
        _MESSAGE
    ]
