"""The service of docs/serving.md under gunicorn, whose workers are forked after Polars has run."""

import json
import re
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from http.client import HTTPConnection
from pathlib import Path

import numpy as np
import polars as pl
import pytest
from samples import ABC, get_sets, make_synthetic_rows

import cp_frames as cp

PAGE = Path(__file__).parents[2] / "docs" / "serving.md"
CALIBRATION = cp.calibrate(
    make_synthetic_rows(600).with_columns(pl.col(ABC).log()),
    "label",
    ABC,
    method="aps",
    by="region",
    transform="softmax",
)


@pytest.fixture(scope="module")
def post_request(tmp_path_factory):
    directory = tmp_path_factory.mktemp("service")
    CALIBRATION.write_parquet(directory / "cal.parquet")
    source = re.findall(r"(?ms)^```python\n(.*?)^```", PAGE.read_text())[-1]
    (directory / "service.py").write_text(source)
    with socket.create_server(("127.0.0.1", 0)) as listener:
        address = listener.getsockname()
        options = f"--preload --workers 2 --threads 2 --bind fd://{listener.fileno()} service:app"
        server = subprocess.Popen(
            [sys.executable, "-m", "gunicorn", "--no-control-socket", *options.split()],
            cwd=directory,
            pass_fds=[listener.fileno()],
        )

    def post_json(probs, region):
        with closing(HTTPConnection(*address, timeout=60)) as connection:
            body = json.dumps({"probs": probs, "group": {"region": region}})
            connection.request("POST", "/", body)
            response = connection.getresponse()
            return response.status, json.load(response)

    with server:
        yield post_json
        server.terminate()


def test_forked_workers_give_the_sets_of_the_frame_function(post_request):
    new = make_synthetic_rows(5_000, seed=1).with_columns(pl.col(ABC).log())
    expected = get_sets(cp.sets(new, CALIBRATION))
    rows, regions = new.select(ABC).rows(), new["region"].to_list()
    with ThreadPoolExecutor(4) as pool:
        responses = list(pool.map(post_request, rows[:100], regions[:100]))
    assert responses == [(200, labels) for labels in expected[:100]]
    assert post_request(rows, regions) == (200, expected)
    assert post_request(rows[0], "east") == (200, ABC)


@pytest.mark.parametrize(
    ("probs", "region", "message"),
    [
        ([0, 1, np.nan], "north", "NaN"),
        ([0, 1], "north", "3 classes"),
        ([0, 1, 2], "North", "case"),
    ],
)
def test_forked_workers_report_invalid_input(post_request, probs, region, message):
    status, body = post_request(probs, region)
    assert status == 400
    assert message in body["error"]
