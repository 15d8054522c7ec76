"""Timing a call, and printing results as Markdown."""

import os
import subprocess
import sys
import time

import numpy as np

_MIN_SECONDS = 1.0


def measure_milliseconds(call):
    """The best of at least 3 runs, and of as many more as fit in a second. Slow calls run twice."""
    durations, total = [], 0.0
    while len(durations) < 2 or total < _MIN_SECONDS * (6 if len(durations) == 2 else 1):
        start = time.perf_counter()
        call()
        durations.append(time.perf_counter() - start)
        total += durations[-1]
    return 1000 * min(durations)


def measure_process(directory, arguments):
    """The seconds, the peak resident MiB and the output lines of a Python process."""
    start = time.perf_counter()
    # A child's peak starts from its parent's, so a small process stands between.
    spawn = (
        "import resource as r, subprocess as s, sys;"
        "s.run(sys.argv[1:], check=True);"
        "print(r.getrusage(r.RUSAGE_CHILDREN).ru_maxrss)"
    )
    *lines, peak = subprocess.check_output(
        [sys.executable, "-c", spawn, sys.executable, *arguments],
        cwd=directory,
        env=os.environ | {"PYTHONWARNINGS": "ignore"},
        text=True,
    ).splitlines()
    unit = 2**20 if sys.platform == "darwin" else 2**10
    return time.perf_counter() - start, int(peak) / unit, lines


def describe_process(directory, arguments):
    seconds, mebibytes, _ = measure_process(directory, arguments)
    return f"{seconds:.1f} s, {mebibytes:,.0f} MiB"


def compute_geometric_mean(values):
    return float(np.exp(np.mean(np.log(list(values)))))


def print_header(title, *columns):
    print(f"\n### {title}\n")
    print_row(*columns)
    print_row(*["---"] * len(columns))


def print_row(*fields):
    print("|", " | ".join(map(_format_field, fields)), "|", flush=True)


def _format_field(field):
    if isinstance(field, float):
        return f"{field:,.0f}" if field >= 100 else f"{field:.3g}"
    return str(field)


def format_ratio(ratio):
    return f"{ratio:.1f}×"
