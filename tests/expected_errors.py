"""Assertions on an InputError. Snapshots hold the message texts."""

import re
from contextlib import contextmanager

import pytest
from engines import LAZY, POLARS, SQL

import cp_frames as cp

both_engines = pytest.mark.parametrize("engine", [POLARS, SQL], ids=lambda engine: engine.name)


class ExpectedError:
    """A code and some parameters. A compiled pattern as a parameter is searched for in its value.

    SQL errors have the same code but no parameters, so their message must match `sql_pattern`.
    """

    def __init__(self, code, sql_pattern=None, /, **parameters):
        self.code, self.sql_pattern, self.parameters = code, sql_pattern, parameters

    def __repr__(self):
        return self.code

    @contextmanager
    def assert_raised(self, engine=POLARS):
        with pytest.raises(cp.InputError) as raised:
            yield raised
        error = raised.value
        assert error.code == self.code, error
        if engine is SQL:
            assert re.search(f"(?is){self.sql_pattern}", str(error)), error
            return
        for name, expected in self.parameters.items():
            if isinstance(expected, re.Pattern):
                assert expected.search(str(error.parameters[name])), error
            elif isinstance(expected, float):
                assert error.parameters[name] == pytest.approx(expected, rel=1e-9, nan_ok=True)
            else:
                assert error.parameters[name] == expected


def assert_input_error(engine, call, expected):
    """Return the message of the error of `call(engine)`. For Polars, a lazy call must repeat it."""
    messages = set()
    for variant in [POLARS, LAZY] if engine is POLARS else [engine]:
        with expected.assert_raised(variant) as raised:
            call(variant)
        messages.add(str(raised.value))
    (message,) = messages
    return message
