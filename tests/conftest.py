import os
import sys
from pathlib import Path

import pytest

# Libraries read these when they are imported, and child processes inherit them.
os.environ.update(
    DO_NOT_TRACK="1",
    GX_ANALYTICS_ENABLED="false",
    DAGSTER_DISABLE_TELEMETRY="1",
    DBT_SEND_ANONYMOUS_USAGE_STATS="false",
    SPARK_LOCAL_IP="127.0.0.1",
)

# pyspark exits when it is imported by a process without a main file, as a parallel worker is.
vars(sys.modules["__main__"]).setdefault("__file__", __file__)

from engines import ENGINES  # noqa: E402

SHARED_DATA = Path(__file__).parents[2] / "shared" / "data"


@pytest.fixture(scope="session")
def shared_data():
    """The directory with the Dry Bean and Adult files, which are not part of the project."""
    if not SHARED_DATA.is_dir():
        pytest.skip("needs the Dry Bean and Adult files in ../shared/data")
    return SHARED_DATA


@pytest.fixture(params=ENGINES)
def engine(request):
    """Each engine in turn, behind the calls of `cp_frames`: eager, lazy and SQL."""
    return ENGINES[request.param]
