"""Each way of storing a model's outputs, against an Array column."""

from functools import partial

import numpy as np
import polars as pl

from benchmarks.libraries import Database, run_polars
from benchmarks.timing import format_ratio, measure_milliseconds, print_header, print_row
from benchmarks.workloads import make_softmax_rows

_CLASS_COUNT = 7


def benchmark_layouts():
    rows = make_softmax_rows(1_000_000, _CLASS_COUNT)
    frame, lists = rows.array, pl.col("p").arr.to_list()
    vector = pl.struct(
        type=pl.lit(1, pl.Int8),
        size=pl.lit(None, pl.Int32),
        indices=pl.lit(None, pl.List(pl.Int32)),
        values=lists,
    )
    entries = pl.concat_list(
        pl.struct(label=pl.lit(str(index)), score=pl.col("p").arr.get(index))
        for index in reversed(range(_CLASS_COUNT))
    )
    inputs = {
        "Array": (frame, None),
        "Spark ML vector": (frame.with_columns(p=vector), None),
        "label-and-score list": (frame.with_columns(p=entries), None),
        "logits, `softmax`": (frame.with_columns(p=np.log(rows.p)), "softmax"),
        "scores, `normalize`": (frame.with_columns(p=rows.p * 3), "normalize"),
    }
    print_header(f"Layouts, LAC on {rows.shape} (ms)", "layout", "Polars", "", "SQL", "")
    baselines = None
    for name, (table, transform) in inputs.items():
        argument = f", transform := '{transform}'" if transform else ""
        calls = (
            partial(run_polars, table, **rows.as_array, transform=transform),
            partial(Database(table).calibrate_and_sets, _CLASS_COUNT, calibrate=argument),
        )
        times = list(map(measure_milliseconds, calls))
        baselines = baselines or times
        ratios = [format_ratio(ratio) for ratio in np.divide(times, baselines)]
        print_row(name, times[0], ratios[0], times[1], ratios[1])
    sources = {
        "Arrow table": (frame.to_arrow(), rows.as_array),
        "pandas columns": (rows.wide.to_pandas(), {"label": "y", "probs": rows.names}),
    }
    for name, (table, options) in sources.items():
        time = measure_milliseconds(partial(run_polars, table, **options))
        print_row(name, time, format_ratio(time / baselines[0]), "", "")
