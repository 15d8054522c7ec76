"""The one patch of pandera, applied when the first `TableCheck` is created.

pandera has no extension point for a check that must run at every validation depth, on duplicate
rows too. Without the patch, a LazyFrame would pass unchecked.
"""

from collections.abc import Callable
from functools import cache, wraps
from importlib.util import find_spec
from typing import Any

from pandera.api.polars.container import DataFrameSchema as PolarsSchema
from pandera.config import CONFIG
from pandera.errors import SchemaDefinitionError

from cp_frames.integrations.pandera import _polars_backend
from cp_frames.integrations.pandera._table_check import TableCheck


@cache
def patch_schema_classes() -> None:
    _wrap_validate(PolarsSchema, _polars_backend.register_backend)
    if find_spec("pandas"):
        from pandera.api.pandas.container import DataFrameSchema

        from cp_frames.integrations.pandera import _pandas_backend

        _wrap_validate(DataFrameSchema, _pandas_backend.register_backend)


def _wrap_validate(schema_class: Any, register_backend: Callable[[Any], None]) -> None:
    """Make `validate` call `register_backend(schema)` first, if the schema has a `TableCheck`.

    pandera registers its own back ends on first use, and again when its configuration changes.
    """
    validate = schema_class.validate

    @wraps(validate)
    def validate_with_backend(schema: Any, *arguments: Any, **options: Any) -> Any:
        for column in schema.columns.values():
            for check in column.checks:
                if isinstance(check, TableCheck):
                    raise check.create_scope_error()
        if any(isinstance(check, TableCheck) for check in schema.checks):
            if CONFIG.use_narwhals_backend:
                raise SchemaDefinitionError(
                    "pandera's narwhals back end cannot run the checks of cp_frames. "
                    "Unset PANDERA_USE_NARWHALS_BACKEND."
                )
            register_backend(schema)
        return validate(schema, *arguments, **options)

    schema_class.validate = validate_with_backend
