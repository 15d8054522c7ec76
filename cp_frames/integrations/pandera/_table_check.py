"""A pandera check that evaluates a table, not each row."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, Self

import polars as pl
from pandera.api.base.checks import CheckResult
from pandera.api.checks import Check
from pandera.api.dataframe.model_components import DATAFRAME_CHECK_KEY, CheckInfo
from pandera.errors import SchemaDefinitionError

from cp_frames.errors import InputError


@dataclass(frozen=True)
class CheckFailure:
    """The cause of a failure, as a message and as pandera's failure cases."""

    message: str
    cases: pl.DataFrame


class TableCheck(Check):
    """Calls `find_failure(table, **statistics)`, which may also raise `InputError` to fail.

    `name` is that of the registered function which makes the check again from its `statistics`.
    """

    def __new__(cls, *_arguments: Any, **_statistics: Any) -> Self:
        """Unlike `__init__`, this also runs when a check is unpickled."""
        from cp_frames.integrations.pandera._patch import patch_schema_classes

        patch_schema_classes()
        return super().__new__(cls)

    def __init__(
        self, name: str, find_failure: Callable[..., CheckFailure | None], **statistics: Any
    ):
        # pandera writes into `statistics` when it saves a schema, so the call has its own copy.
        function = partial(find_failure, **statistics)
        super().__init__(function, name=name, statistics=statistics, ignore_na=False)

    def find_failure(self, table: Any) -> CheckFailure | None:
        try:
            failure: CheckFailure | None = self._check_fn(table)
        except InputError as error:
            return CheckFailure(str(error), pl.DataFrame({"reason": [str(error)]}))
        return failure

    def __call__(self, check_obj: Any, column: str | None = None) -> CheckResult:
        """The back ends call `find_failure`, so only a column or a series calls this."""
        raise self.create_scope_error()

    def create_scope_error(self) -> SchemaDefinitionError:
        return SchemaDefinitionError(
            f"{self.name} is a table-level check. Put it in the checks of a DataFrameSchema."
        )

    def __get__(self, instance: object, owner: type) -> Self:
        """With this, a DataFrameModel does not take an attribute that is a check for a column."""
        return self


class _ModelCheckInfo(CheckInfo):
    def to_check(self, model_cls: type) -> Check:
        assert isinstance(self.check_fn, Check)
        return self.check_fn


# A DataFrameModel finds its checks by this attribute.
setattr(TableCheck, DATAFRAME_CHECK_KEY, property(_ModelCheckInfo))


def register_check(factory: Callable[..., TableCheck]) -> None:
    """Let saved schemas and a model's Config name the check.

    `register_check_method` fills the same registry, but only with checks that evaluate each row.
    """
    Check.REGISTERED_CUSTOM_CHECKS[factory.__name__] = factory
