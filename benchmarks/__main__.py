"""Runs the benchmarks behind docs/speed.md, and prints their tables as Markdown."""

import argparse
import os
import platform
import warnings
from functools import partial
from importlib.metadata import version

from benchmarks import (
    databases,
    features,
    interfaces,
    intervals,
    layouts,
    monitoring,
    peers,
    risk,
    scale,
)

SECTIONS = [
    *(
        peers.benchmark_grid,
        peers.benchmark_shapes,
        peers.benchmark_groups,
        peers.benchmark_small,
        peers.benchmark_other_inputs,
    ),
    *(features.benchmark_per_class, features.benchmark_methods, features.benchmark_gate),
    *(scale.benchmark_growth, scale.benchmark_memory, scale.benchmark_limits),
    *(layouts.benchmark_layouts, interfaces.benchmark_interfaces),
]

sections = {section.__name__.removeprefix("benchmark_"): section for section in SECTIONS}
sections |= {
    "intervals": intervals.time_intervals,
    "risk": risk.time_risk,
    "monitoring": monitoring.time_monitoring,
    "databases": databases.time_databases,
    "monitor_rates": monitoring.simulate_monitor,
}
parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
parser.add_argument("names", nargs="*", metavar="section", help=f"any of {', '.join(sections)}")
parser.add_argument("--chart", help="where to save the chart of the grid, as .svg")
parser.add_argument("--seed", type=int, help="the seed of the shapes; by default a new one")
arguments = parser.parse_args()
if unknown := set(arguments.names) - set(sections):
    parser.error(f"unknown section {', '.join(unknown)}")
sections["grid"] = partial(peers.benchmark_grid, arguments.chart)
sections["shapes"] = partial(peers.benchmark_shapes, arguments.seed)

warnings.simplefilter("ignore")
libraries = ", ".join(f"{name} {version(name)}" for name in ("polars", "numpy", "duckdb", "mapie"))
print(f"{os.cpu_count()} cores, Python {platform.python_version()}, {libraries}")
for name in arguments.names or sections:
    sections[name]()
