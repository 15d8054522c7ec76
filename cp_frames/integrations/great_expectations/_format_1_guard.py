"""The one patch of Great Expectations, which lets suites with the first guard format load.

That guard is a built-in expectation with an additional argument, which the built-in rejects.
"""

import logging
from typing import Any

from great_expectations.expectations import registry
from great_expectations.expectations.core import expect_table_column_count_to_be_between as built_in

GUARD_ARGUMENT = "import_cp_frames_integrations_great_expectations_first"

_log = logging.getLogger(registry.__name__)
_was_disabled, _log.disabled = _log.disabled, True  # It warns that a name is registered twice.


class ExpectTableColumnCountToBeBetween(built_in.ExpectTableColumnCountToBeBetween):
    """The built-in of this name, which here also takes the guard's argument."""

    import_cp_frames_integrations_great_expectations_first: bool = False

    def dict(self, **options: Any) -> Any:
        # Any other use of the built-in has to equal its reloaded self, which has this class.
        fields = super().dict(**options)
        return {name: value for name, value in fields.items() if name != GUARD_ARGUMENT or value}


_log.disabled = _was_disabled
